"""Finding the message files of a source."""

import re
from pathlib import Path

from lakehouse_assets.text import dms
from storage_core.errors import NotFound
from storage_core.files.store import FileInfo, Store

_UNFINISHED = re.compile(
    r"/\.|/_(?![^/]*=[^/]*/)|(?:~|\.(?:tmp|temp|part|partial|inprogress|crc|swp|crdownload|_COPYING_))$"
)
_NUMBERS = re.compile(r"\d+")


def list_files(store: Store) -> dict[str, FileInfo]:
    """The source's files by path. Hidden and unfinished ones inside a folder are left out."""
    root = store.root
    local = "://" not in root
    if local and Path(root).is_file():
        stat = Path(root).stat()
        return {root: FileInfo(root, stat.st_size, stat.st_mtime_ns // 1_000_000)}
    if local and not Path(root).is_dir():
        raise NotFound(f"The source {root} is not a file or a folder. Check the path, or create the folder.")
    inside = len(root.rstrip("/"))
    found = {file.path: file for file in store.walk(root) if not _UNFINISHED.search(file.path, inside)}
    if not found and not local and root.count("/") > 2 and store.exists(root):
        return {file.path: file for file in store.walk(root.rpartition("/")[0]) if file.path == root}
    return found


def is_under(path: str, root: str) -> bool:
    """Whether a path is the root or lies below it."""
    return path == root or path.startswith(root.rstrip("/") + "/")


def natural(path: str) -> tuple[int, str, str]:
    """A sort key under which part-2 comes before part-10, and DMS's full load before its changes."""
    return dms.position(path), _NUMBERS.sub(lambda number: number[0].zfill(24), path), path
