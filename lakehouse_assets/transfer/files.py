"""The files that rows come from and go to: on a disk, in a store or in a pipe, and perhaps compressed."""

import errno
import os
import shutil
import sys
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any, Literal

import pyarrow as pa

from lakehouse_assets.text import dms
from lakehouse_assets.text.hive import folder_columns
from storage_core.errors import AlreadyExists, InvalidInput, LakehouseError, NotFound, Unavailable
from storage_core.files.locations import open_store
from storage_core.files.store import Store, is_url

Format = Literal["csv", "json", "parquet"]
# Told what is being done, and how many of how many bytes or rows are through.
Watcher = Callable[[str, int, int | None], None]

STANDARD = "-"

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".csv", ".tsv", ".psv", ".txt"), "csv"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EIO)


@dataclass(frozen=True)
class FileKind:
    """What a file's name says of it."""

    format: Format
    codec: str | None
    suffix: str

    @classmethod
    def of(cls, path: str, given: Format | None, *, listed: bool = False) -> "FileKind":
        """`given` overrules the name's ending."""
        name = PurePath(path.lower())
        codec = _CODECS.get(name.suffix)
        suffix = PurePath(name.stem).suffix if codec else name.suffix
        found = given or _FORMATS.get(suffix)
        if suffix in (".xlsx", ".xls", ".ods", ".zip"):
            raise InvalidInput(f"{path}: {suffix} files are not supported. Use CSV, JSON or Parquet.")
        if found is None:
            told = (
                "A pipe has no name that tells its format"
                if path == STANDARD
                else f"{path}: its name tells no format"
            )
            stray = " If it holds no rows, move it out of the folder." * listed
            raise InvalidInput(f"{told}. Give --format csv, json or parquet.{stray}")
        if found == "parquet" and codec:
            raise InvalidInput(
                f"{path}: Parquet is compressed inside the file. Use one without {name.suffix}."
            )
        return cls(found, codec, suffix)


@dataclass(frozen=True)
class InputFile:
    """A file that can be read more than once. `open` gives its bytes as they are stored."""

    name: str
    kind: FileKind
    size: int
    open: Callable[[], pa.NativeFile]
    folders: dict[str, str | None]  # the columns that its path holds


@dataclass(frozen=True)
class InputPath:
    """A file to import, and the folder that was named for it, or itself. A listed one has a `store`."""

    path: str
    root: str
    kind: FileKind
    store: Store | None = None
    size: int = 0


def expanded(paths: Sequence[str], given: Format | None) -> list[InputPath]:
    """The files in the order given, but DMS's in their own. A folder stands for the files below it."""
    from lakehouse_assets.cdc.sources.files.lister import list_files, natural

    found = []
    for path in paths:
        with translated("read", path):
            if not (is_url(path) or (path != STANDARD and Path(path).is_dir())):
                found.append(InputPath(path, path, FileKind.of(path, given)))
                continue
        store = open_store(path)
        if not (listed := list_files(store)):
            raise NotFound(f"There is no file {store.root}, and none below it.")
        found += [
            InputPath(it, store.root, FileKind.of(it, given, listed=True), store, listed[it].size)
            for it in sorted(listed, key=natural)
        ]
    if twice := [path for path, count in Counter(_whole(it.path) for it in found).items() if count > 1]:
        raise InvalidInput(f"{twice[0]} is named twice. Name either it or its folder.")
    return sorted(found, key=lambda it: dms.position(it.path))


def opened(named: InputPath, scope: ExitStack) -> InputFile:
    """A file to import. A pipe is copied to the temporary folder, for as long as `scope` lasts."""
    path, kind = named.path, named.kind
    folders = folder_columns(_whole(path), _whole(named.root))
    if named.store and is_url(path):
        return InputFile(path, kind, named.size, partial(named.store.open, path, named.size), folders)
    name = "standard input" if path == STANDARD else path
    with translated("read", name):
        with nullcontext(sys.stdin.buffer) if path == STANDARD else Path(path).open("rb") as stream:
            if path == STANDARD or not Path(path).is_file():
                path = f"{scope.enter_context(tempfile.TemporaryDirectory(prefix='lakehouse-'))}/input"
                with Path(path).open("wb") as copy:
                    shutil.copyfileobj(stream, copy)
        return InputFile(
            name, kind, Path(path).stat().st_size, partial(pa.OSFile, os.fsencode(path)), folders
        )


def _whole(path: str) -> str:
    return path if path == STANDARD or is_url(path) else os.path.abspath(path)  # noqa: PTH100 - follows no link


def destination(path: str, *, overwrite: bool) -> AbstractContextManager[Any]:
    """A stream into a file that appears, whole, only when the block ends without an error."""
    if path == STANDARD:
        return nullcontext(sys.stdout.buffer)
    taken = AlreadyExists(f"{path} already exists. Choose another name, or give --overwrite.")
    if is_url(path):
        store = open_store(path)
        if not overwrite and store.exists(store.root):
            raise taken
        return store.writer(store.root)
    with translated("write", path):
        if Path(path).is_dir():
            raise InvalidInput(f"{path} is a folder. Name a file in it.")
        if Path(path).is_file() and not overwrite:
            raise taken
    return _local(path)


@contextmanager
def _local(path: str) -> Iterator[Any]:
    with translated("write", path):
        if Path(path).exists() and not Path(path).is_file():  # a device or a named pipe is not to be replaced
            with Path(path).open("wb") as stream:
                yield stream
            return
        target = Path(path).resolve()
        draft = target.with_name(f".lakehouse-{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("xb") as stream:
                with suppress(FileNotFoundError):
                    shutil.copymode(target, draft)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def translated(action: str, name: str) -> Iterator[None]:
    """Raise the system's errors, and those of Arrow's decoders, as ours."""
    try:
        yield
    except BrokenPipeError:
        raise
    except FileNotFoundError:
        raise NotFound(f"There is no {'file' if action == 'read' else 'folder for'} {name}.") from None
    except OSError as error:
        kind: type[LakehouseError] = Unavailable if error.errno in _FULL else InvalidInput
        raise kind(f"Cannot {action} {name}: {str(error.strerror or error).strip().rstrip('.')}.") from None
