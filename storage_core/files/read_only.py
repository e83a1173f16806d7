"""Any other fsspec file system. Its atomic create is untested, so it is never written."""

import errno
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from storage_core.errors import Unavailable, Unsupported
from storage_core.files.ranges import open_ranges
from storage_core.files.redaction import scrubbed
from storage_core.files.store import FileInfo, Store

T = TypeVar("T")

_NAMES = {
    **dict.fromkeys(("hdfs", "webhdfs", "viewfs"), "HDFS"),
    **dict.fromkeys(("gs", "gcs"), "Google Cloud Storage (GCS)"),
    **dict.fromkeys(("abfs", "abfss", "az", "adl", "wasb", "wasbs"), "Azure Storage"),
    "oss": "Alibaba Cloud OSS",
}


class ReadOnlyStore(Store):
    """Reads through the protocol's fsspec driver, and refuses every change by the store's name."""

    at_once = 8

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        self.root = root
        self._options = dict(options)
        self._scheme = root.partition("://")[0]
        self._name = _NAMES.get(self._scheme, f"{self._scheme}://")

    def __repr__(self) -> str:
        return f"ReadOnlyStore({self.root!r})"

    def read(self, path: str) -> bytes:
        return self._call("read", path, lambda fs, inner: bytes(fs.cat_file(inner)))

    def exists(self, path: str) -> bool:
        try:  # fsspec's own `exists` takes every failure for a no
            return self._call("look for", path, lambda fs, inner: bool(fs.info(inner)))
        except FileNotFoundError:
            return False

    def open(self, path: str, size: int) -> pa.NativeFile:
        return open_ranges(partial(self._range, path, size), size)

    def open_cached(self, path: str, size: int) -> pa.NativeFile:
        return open_ranges(partial(self._range, path, size), size, cache_as=path)

    def names(self, folder: str) -> list[str]:
        return sorted(self._entries(folder))

    def walk(self, folder: str) -> Iterator[FileInfo]:
        for name, entry in self._entries(folder).items():
            path = f"{folder}/{name}"
            if entry["type"] == "directory":
                yield from self.walk(path)
            else:
                modified: datetime = self._call("look at", path, lambda fs, inner: fs.modified(inner))
                yield FileInfo(path, entry["size"], int(modified.timestamp() * 1000))

    def create(self, path: str, data: bytes) -> None:
        raise self._refusal()

    def put(self, path: str, data: bytes, *, durable: bool = True) -> None:
        raise self._refusal()

    def writer(self, path: str) -> AbstractContextManager[pa.NativeFile]:
        raise self._refusal()

    def copy(self, source: str, target: str) -> None:
        raise self._refusal()

    def delete(self, path: str) -> None:
        raise self._refusal()

    def delete_tree(self, folder: str) -> None:
        raise self._refusal()

    def _refusal(self) -> Unsupported:
        return Unsupported(
            f"Writing to {self._name} is not supported: commits need an atomic create, which is tested on "
            f"local disks and S3. {self.root} can be read; keep tables that you write on those."
        )

    def _range(self, path: str, size: int, start: int, stop: int) -> tuple[bytes, int]:
        data = self._call("read", path, lambda fs, inner: bytes(fs.cat_file(inner, start=start, end=stop)))
        return data, size if len(data) == min(stop, size) - start else start + len(data)

    def _entries(self, folder: str) -> dict[str, Mapping[str, Any]]:
        def listing(fs: Any, inner: str) -> dict[str, Mapping[str, Any]]:
            found = {entry["name"].strip("/"): entry for entry in fs.ls(inner, detail=True)}
            return {name.rpartition("/")[2]: e for name, e in found.items() if name != inner.strip("/")}

        try:
            return self._call("list", folder, listing)
        except FileNotFoundError:
            return {}

    def _call(self, action: str, path: str, operation: Callable[[Any, str], T]) -> T:
        import fsspec

        try:
            fsspec.get_filesystem_class(self._scheme)
        except (ImportError, ValueError) as error:
            raise Unsupported(
                f"{self._name} cannot be written, and reading it needs its fsspec driver: {error}."
            ) from None
        try:
            fs, inner = fsspec.url_to_fs(path, **self._options)  # fsspec keeps one instance for each process
            fs.invalidate_cache()
            return operation(fs, inner)
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(errno.ENOENT, "No such file", path) from None
        except Exception as error:  # noqa: BLE001 (each driver raises its own)
            said = scrubbed(f"{type(error).__name__}: {error}", self._options)[:300]
        raise Unavailable(f"Cannot {action} {path}: {said}.")
