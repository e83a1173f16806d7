"""Reading the small values of MySQL's binary structures in order."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from storage_core.errors import Corrupt


class Cursor:
    """A place in some bytes. Reading past their end is an IndexError."""

    __slots__ = ("at", "data")

    def __init__(self, data: bytes, at: int = 0) -> None:
        self.data, self.at = data, at

    def __bool__(self) -> bool:
        return self.at < len(self.data)

    def take(self, size: int) -> bytes:
        """The next bytes."""
        start, self.at = self.at, self.at + size
        if self.at > len(self.data):
            raise IndexError("it ends too early")
        return self.data[start : self.at]

    def number(self, size: int) -> int:
        """An unsigned little-endian integer."""
        return int.from_bytes(self.take(size), "little")

    def packed(self) -> int:
        """An integer whose first byte is its value, or tells its width."""
        first = self.number(1)
        return first if first < 251 else self.number({252: 2, 253: 3, 254: 8}[first])

    def counted(self) -> bytes:
        """Bytes that follow their packed length."""
        return self.take(self.packed())

    def varint(self) -> int:
        """An integer whose width is told by the trailing ones of its first byte."""
        first = self.data[self.at]
        width = (~first & (first + 1)).bit_length()
        return self.number(width) >> min(width, 8)


@contextmanager
def decoding(what: Callable[[], str]) -> Iterator[None]:
    """Report bytes that do not have the expected structure as damage."""
    try:
        yield
    except (LookupError, ValueError, OverflowError, struct.error, pa.ArrowException) as error:
        raise Corrupt(
            f"{what()} cannot be decoded ({error!r:.200}). Check the log with mysqlbinlog."
        ) from None
