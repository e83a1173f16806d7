"""A checksum for a Parquet file's footer, which the format leaves without one.

Damaged statistics there hide rows from a filter, and some damage aborts the process inside Arrow. The
checksum lies just before the footer. Nothing in the file points there, so other readers pass over it.
"""

import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

_MARK = b"lakehouse.crc32\x01"
_SEAL = struct.Struct(f"<{len(_MARK)}sI")
_TRAILER = 8  # the footer's length and "PAR1"


class Sealer:
    """A file object for Arrow that passes bytes on to a sink, which it leaves open."""

    closed = False

    def __init__(self, sink: pa.NativeFile) -> None:
        self._sink = sink
        self._tail: bytearray | None = None

    def write(self, data: bytes) -> None:
        """Take bytes."""
        if self._tail is None:
            self._sink.write(data)
        else:
            self._tail += data

    def close(self) -> None:
        """Nothing is held outside `sealing`."""

    @contextmanager
    def sealing(self) -> Iterator[None]:
        """A block in which the footer is written."""
        tail = self._tail = bytearray()
        yield
        if tail:
            start = len(tail) - _footer_size(tail[-_TRAILER:])
            tail[start:start] = _SEAL.pack(_MARK, zlib.crc32(tail[start:]))
            self._sink.write(tail)


def check_footer(source: pa.NativeFile) -> None:
    """Raise ValueError if the footer has a checksum, and fails it."""
    size = source.size()
    length = _footer_size(source.read_at(_TRAILER, max(size - _TRAILER, 0))) + _SEAL.size
    if length <= size:
        tail = source.read_at(length, size - length)
        mark, checksum = _SEAL.unpack_from(tail)
        if mark == _MARK and checksum != zlib.crc32(memoryview(tail)[_SEAL.size :]):
            raise ValueError("its footer fails its checksum")


def _footer_size(trailer: bytes | bytearray) -> int:
    return int.from_bytes(trailer[:4], "little") + _TRAILER
