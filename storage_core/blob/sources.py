"""Values on their way into blob files: bytes that came with the rows, and streams that came beside them."""

import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from storage_core.blob.reader import CHUNK_BYTES
from storage_core.errors import InvalidInput
from storage_core.format.schema import TableSchema

# Until it is written, a new value stands among descriptors behind a first byte that none of those has.
INLINE, STREAMED = b"\xfd", b"\xfe"

_END = object()


def as_new(records: pa.Table, schema: TableSchema, streams: Mapping[str, "Streams"]) -> pa.Table:
    """Records whose BLOB columns hold bytes, or `row_numbers`, with these marked as yet to be written."""
    for name in schema.blob_columns:
        marked = pc.binary_join_element_wise(STREAMED if name in streams else INLINE, records[name], b"")
        records = records.set_column(records.column_names.index(name), records.field(name), marked)
    return records


def row_numbers(first: int, count: int) -> pa.Array:
    """What stands in the rows for the values of a `Streams`."""
    return pa.array(np.arange(first, first + count, dtype="<i8")).view(pa.binary(8)).cast(pa.binary())


class Streams:
    """A source for each row of one column: bytes, a path, a binary file or None.

    Sources are drawn only as they are needed, so that one file is open at a time. Those that are passed over,
    because rows are written in another order, wait in the temporary folder.
    """

    def __init__(self, name: str, sources: Iterable[Any], cleanup: ExitStack) -> None:
        if isinstance(sources, str | bytes) or hasattr(sources, "read") or not isinstance(sources, Iterable):
            raise InvalidInput(
                f"blobs[{name!r}] takes a source for each row, not one {type(sources).__name__}."
            )
        self._name, self._sources, self._cleanup = name, iter(sources), cleanup
        self._drawn = 0
        self._waiting: dict[int, os.PathLike[str] | range | None] = {}
        self._spool: IO[bytes] | None = None
        self._lock = threading.Lock()

    @contextmanager
    def taken(self, row: int) -> Iterator[Iterator[bytes] | None]:
        """A row's value. The next is drawn only after the block."""
        with self._lock:
            while self._drawn < row:
                self._set_aside(self._drawn, self._draw())
            source = self._waiting.pop(row) if row < self._drawn else self._draw()
            yield None if source is None else self._chunks(source, row)

    def finish(self, rows: int) -> None:
        """Refuse too few sources, or too many."""
        while self._drawn < rows:
            self._draw()
        if next(self._sources, _END) is not _END:
            raise InvalidInput(f"blobs[{self._name!r}] has more sources than the {rows} rows.")

    def _draw(self) -> Any:
        try:
            source = next(self._sources, _END)
        except OSError as error:
            raise self._unreadable(self._drawn, error) from error
        if source is _END:
            raise InvalidInput(f"blobs[{self._name!r}] has {self._drawn} sources, and there are more rows.")
        if not (isinstance(source, bytes | bytearray | os.PathLike | None) or hasattr(source, "read")):
            raise InvalidInput(
                f"blobs[{self._name!r}] has a {type(source).__name__} for row {self._drawn}. Give bytes, a "
                "pathlib.Path, a file opened with 'rb', or None."
            )
        self._drawn += 1
        return source

    def _set_aside(self, row: int, source: Any) -> None:
        if not isinstance(source, os.PathLike | None):
            self._spool = self._spool or self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            start = self._spool.seek(0, os.SEEK_END)
            self._spool.writelines(self._chunks(source, row))
            source = range(start, self._spool.tell())
        self._waiting[row] = source

    def _chunks(self, source: Any, row: int) -> Iterator[bytes]:
        try:
            if isinstance(source, bytes | bytearray):
                yield bytes(source)
            elif isinstance(source, range):
                assert self._spool is not None
                self._spool.seek(source.start)
                yield from (
                    self._spool.read(min(CHUNK_BYTES, source.stop - at)) for at in source[::CHUNK_BYTES]
                )
            elif hasattr(source, "read"):
                yield from map(_binary, iter(partial(source.read, CHUNK_BYTES), b""))
            else:
                with Path(source).open("rb") as file:
                    yield from iter(partial(file.read, CHUNK_BYTES), b"")
        except (OSError, ValueError) as error:
            raise self._unreadable(row, error) from error

    def _unreadable(self, row: int, error: Exception) -> InvalidInput:
        return InvalidInput(f"blobs[{self._name!r}] cannot be read for row {row}: {error}.")


def _binary(chunk: object) -> bytes:
    if not isinstance(chunk, bytes):
        raise ValueError(f"it gives {type(chunk).__name__}, not bytes; open it with 'rb'")
    return chunk
