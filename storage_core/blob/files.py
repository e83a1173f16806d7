"""Paimon's blob files, descriptors and reference files."""

import io
import re
import struct
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import pyarrow as pa

from storage_core.errors import Corrupt, Unsupported

SUFFIX, PACK_SUFFIX, REFERENCES_SUFFIX = ".blob", ".managed.blob", ".blobref"

# A record is a magic number, the value, the record's length and a checksum of all those.
_MAGIC = struct.pack("<i", 1481511375)
HEAD, TAIL = 4, 12
_NULL, _PLACEHOLDER = -1, -2
_DESCRIPTOR = b"\x02" + struct.pack("<q", 0x424C4F4244455343)
_REFERENCES = b"PBLR"


class Descriptor(NamedTuple):
    """Where one value lies."""

    uri: str
    offset: int
    length: int

    @property
    def end(self) -> int:
        """Where its record ends."""
        return self.offset + self.length + TAIL

    def encode(self) -> bytes:
        """The stored form."""
        uri = self.uri.encode()
        return _DESCRIPTOR + struct.pack("<i", len(uri)) + uri + struct.pack("<qq", self.offset, self.length)

    @classmethod
    def decode(cls, data: bytes) -> "Descriptor":
        """The inverse of `encode`. Raises ValueError."""
        start = len(_DESCRIPTOR) + 4
        if not data.startswith(_DESCRIPTOR) or len(data) != start + _int(data[start - 4 : start]) + 16:
            raise ValueError("it is no blob descriptor")
        found = cls(data[start:-16].decode(), *struct.unpack("<qq", data[-16:]))
        if found.offset < HEAD or not 0 <= found.length < 2**62 - found.offset:
            raise ValueError("a blob descriptor points nowhere")
        return found


def descriptors(column: pa.Array | pa.ChunkedArray) -> list[Descriptor | None]:
    """A BLOB column, as the layers below the facade have it."""
    try:
        return [None if value is None else Descriptor.decode(value) for value in column.to_pylist()]
    except ValueError as error:
        raise Corrupt(f"a data file is damaged: {error}. Run `verify` to find it.") from None


class BlobWriter:
    """Writes one blob file."""

    def __init__(self, sink: pa.NativeFile) -> None:
        self._sink = sink
        self._lengths: list[int] = []
        self.size = 0

    @property
    def rows(self) -> int:
        """How many values and nulls it has."""
        return len(self._lengths)

    def add(self, chunks: Iterable[bytes] | None) -> tuple[int, int]:
        """Append a value or a null. Returns the value's offset and length."""
        if chunks is None:
            self._lengths.append(_NULL)
            return 0, 0
        self._sink.write(_MAGIC)
        offset, length, checksum = self.size + HEAD, 0, zlib.crc32(_MAGIC)
        for chunk in chunks:
            self._sink.write(chunk)
            length, checksum = length + len(chunk), zlib.crc32(chunk, checksum)
        self._sink.write(_tail(length, checksum))
        self._lengths.append(HEAD + length + TAIL)
        self.size += self._lengths[-1]
        return offset, length

    def close(self) -> None:
        """Write the index, and leave the sink open."""
        index = bytearray()
        for before, length in pairwise([0, *self._lengths]):
            zigzag = (length - before) << 1 ^ (length - before) >> 63
            while zigzag > 127:
                index.append(zigzag & 127 | 128)
                zigzag >>= 7
            index.append(zigzag)
        self._sink.write(index + struct.pack("<iB", len(index), 1))
        self.size += len(index) + 5


def read_index(source: pa.NativeFile, uri: str, size: int) -> list[bytes | None]:
    """The descriptor of each row of a blob file. Raises ValueError."""
    length, version = struct.unpack("<iB", source.read_at(5, max(size - 5, 0)))
    if version != 1 or not 0 <= length <= size - 5:
        raise ValueError("it does not end with an index")
    deltas, number, shift = [], 0, 0
    for byte in source.read_at(length, size - 5 - length):
        number, shift = number | (byte & 127) << shift, min(shift + 7, 70)
        if byte < 128:
            deltas.append(number >> 1 ^ -(number & 1))
            number = shift = 0
    lengths = list(accumulate(deltas))
    if _PLACEHOLDER in lengths:
        raise Unsupported(f"{uri} updates only some of its rows (data-evolution). Use Paimon's own engines.")
    starts = [0, *accumulate(max(each, 0) for each in lengths)]
    if starts[-1] != size - 5 - length or any(each != _NULL and each < HEAD + TAIL for each in lengths):
        raise ValueError("its index does not fit its size")
    return [
        None if each == _NULL else Descriptor(uri, start + HEAD, each - HEAD - TAIL).encode()
        for start, each in zip(starts, lengths, strict=False)
    ]


def value_of(record: memoryview, length: int) -> memoryview:
    """The value in a record. Raises ValueError."""
    if record[HEAD + length :] != _tail(length, zlib.crc32(record[: HEAD + length])):
        raise ValueError("a blob fails its checksum")
    return record[HEAD : HEAD + length]


class BlobStream(io.RawIOBase):
    """One value as a seekable file. Reading it from start to end checks its checksum."""

    def __init__(self, source: pa.NativeFile, value: Descriptor, damaged: Callable[[str], Corrupt]) -> None:
        self._source, self._value, self._damaged = source, value, damaged
        self._at = self._summed = 0
        self._checksum = zlib.crc32(_MAGIC)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (target := offset + (0, self._at, self._value.length)[whence]) < 0:
            raise ValueError(f"negative seek position {target}")
        self._at = target
        return target

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._next(self._value.length)

    def close(self) -> None:
        self._source.close()
        super().close()

    def _next(self, most: int) -> bytes:
        _, offset, length = self._value
        if (count := min(most, length - self._at)) <= 0:
            return b""
        data: bytes = self._source.read_at(count, offset + self._at)
        if len(data) < count:
            raise self._damaged("it ends inside a blob")
        if self._at == self._summed:
            self._summed, self._checksum = self._summed + count, zlib.crc32(data, self._checksum)
            if self._summed == length and self._source.read_at(TAIL, offset + length) != _tail(
                length, self._checksum
            ):
                raise self._damaged("a blob fails its checksum")
        self._at += count
        return data


def encode_references(uris: Collection[str]) -> bytes:
    """The reference file of a data file whose descriptors point into these blob files."""
    pairs = sorted((folder, name) for folder, _, name in (uri.rpartition("/") for uri in uris))
    body = struct.pack(">Bi", 1, len(pairs)) + b"".join(_java_text(text) for pair in pairs for text in pair)
    return _REFERENCES + body + struct.pack(">I", zlib.crc32(body))


def decode_references(data: bytes) -> list[str]:
    """The inverse of `encode_references`. Raises ValueError."""
    body = data[4:-4]
    if data[:4] != _REFERENCES or struct.pack(">I", zlib.crc32(body)) != data[-4:] or len(body) < 5:
        raise ValueError("it fails its checksum")
    if body[0] != 1:
        raise Unsupported(f"blob reference files of version {body[0]} are newer than this release reads.")
    texts = list(_java_texts(body[5:]))
    return [f"{folder}/{name}" for folder, name in zip(texts[::2], texts[1::2], strict=True)]


def _tail(length: int, checksum: int) -> bytes:
    size = struct.pack("<q", HEAD + length + TAIL)
    return size + struct.pack("<I", zlib.crc32(size, checksum))


def _int(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _java_text(text: str) -> bytes:
    """As `DataOutput.writeUTF`, which encodes each half of a surrogate pair by itself."""

    def halves(found: re.Match[str]) -> str:
        return "".join(map(chr, struct.unpack(">2H", found[0].encode("utf-16-be"))))

    data = re.sub("[\U00010000-\U0010ffff]", halves, text).encode(errors="surrogatepass")
    return struct.pack(">H", len(data)) + data


def _java_texts(data: bytes) -> Iterator[str]:
    at = 0
    while at < len(data):
        end = at + 2 + int.from_bytes(data[at : at + 2], "big")
        halves = data[at + 2 : end].decode(errors="surrogatepass")
        yield halves.encode("utf-16", "surrogatepass").decode("utf-16")
        at = end
