"""The local folder of the lookup cache, which one user's processes share. Each bucket has a sub-folder."""

import errno
import fcntl
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from storage_core import ambient
from storage_core.files.locks import locked

# Only folders named so are ever counted or deleted.
_SUBFOLDER = re.compile(r"[0-9a-f]{40}")
_LOCK = "lock"  # its text is the sub-folder's owner
_UNUSED_MS = 7 * 24 * 3600 * 1000
_PAGE_BYTES = 4096


class LookupFolder:
    """Sub-folders that are dropped whole, the least recently used first. Reading them takes no lock.

    Files appear by rename and are never changed, so a mapping stays sound after its file is deleted.
    """

    def __init__(self, capacity: int, parent: Path | None = None) -> None:
        self.capacity, self.parent = capacity, parent
        self.hits = self.misses = 0
        self._uncounted: int | None = None  # bytes that this process has added since it last looked

    @property
    def folder(self) -> Path:
        """Where the sub-folders are."""
        return (self.parent or Path(tempfile.gettempdir())) / f"lakehouse-lookups-{os.getuid()}"

    @property
    def size(self) -> int:
        """The bytes in all sub-folders, whoever put them there."""
        return sum(size for _, size, _ in self._subfolders())

    def names(self, subfolder: str) -> list[str]:
        """The files in a sub-folder."""
        try:
            return [path.name for path in (self._own_folder() / subfolder).iterdir() if path.name != _LOCK]
        except FileNotFoundError:
            return []

    def room(self) -> int:
        """The most that one file may take: the capacity, but never over half of what the disk has left."""
        return min(self.capacity, shutil.disk_usage(self.folder).free // 2)

    @contextmanager
    def holding(self, subfolder: str, owner: str, *, seconds: float) -> Iterator[Path | None]:
        """A sub-folder that nobody else is changing, or None if somebody still is after so long.

        `owner` says whose rows it holds, for `discard`.
        """
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self._own_folder() / subfolder
        path.mkdir(exist_ok=True)
        with _lock(path, seconds) as held:
            if held and not (path / _LOCK).stat().st_size:
                (path / _LOCK).write_bytes(os.fsencode(owner))
            yield path if held else None

    def discard(self, is_gone: Callable[[str], bool]) -> None:
        """Drop the sub-folders whose owner has gone, and those that name none and are not being filled."""
        for _, _, path in self._subfolders():
            with suppress(OSError):
                if owner := os.fsdecode((path / _LOCK).read_bytes()):
                    if is_gone(owner):
                        shutil.rmtree(path, ignore_errors=True)
                    continue
                with _lock(path, 0) as held:
                    if held:
                        shutil.rmtree(path, ignore_errors=True)

    def added(self, size: int) -> None:
        """Make up for new bytes. The folder is measured again after each 32nd of its capacity."""
        if self._uncounted is not None and self._uncounted + size < self.capacity // 32:
            self._uncounted += size
        else:
            self.trim(self.capacity)

    def trim(self, limit: int) -> None:
        """Drop sub-folders until the rest fit, and those unused for a week. One being changed stays."""
        self._uncounted = 0
        subfolders = sorted(self._subfolders())
        total, oldest = sum(size for _, size, _ in subfolders), ambient.now_ms() - _UNUSED_MS
        for used_ms, size, path in subfolders:
            if total <= limit and used_ms >= oldest:
                break
            with suppress(OSError), _lock(path, 0) as held:
                if held:
                    shutil.rmtree(path, ignore_errors=True)
                    total -= size

    def _own_folder(self) -> Path:
        """The temporary folder is open to all, and whoever made this one decides what lookups answer."""
        folder = self.folder
        found = folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
            raise PermissionError(errno.EACCES, "it is not a folder that only this user can open")
        return folder

    def _subfolders(self) -> list[tuple[int, int, Path]]:
        found = []
        with suppress(OSError):
            for path in self._own_folder().iterdir():
                if _SUBFOLDER.fullmatch(path.name):
                    with suppress(OSError):
                        stats = [path.stat(), *_file_stats(path)]
                        size = sum(-(-one.st_size // _PAGE_BYTES) * _PAGE_BYTES for one in stats)
                        found.append((max(one.st_mtime_ns for one in stats) // 1_000_000, size, path))
        return found


def _file_stats(subfolder: Path) -> Iterator[os.stat_result]:
    for path in subfolder.iterdir():
        with suppress(FileNotFoundError):
            yield path.stat()


@contextmanager
def _lock(subfolder: Path, seconds: float) -> Iterator[bool]:
    with ExitStack() as stack:
        descriptor = os.open(subfolder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        stack.callback(os.close, descriptor)
        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # closing would leave it to a forked child
        yield locked(descriptor, seconds=seconds)
