"""One file of the lookup cache: rows that are read where they lie, and a sorted list of their hashes.

    blocks | hashes | footer | the footer's length | the footer's CRC-32

A block is an uncompressed Arrow record batch. A hash is 8 bytes: the key's hash, then the row's number.
Nothing is synced, so each part has a CRC-32, which a process checks before it first uses the part.
"""

import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from storage_core.format.key_hash import Hashes, hash_columns
from storage_core.lookup.probe import Matches, spans, together
from storage_core.merge.key_order import Indices
from storage_core.types.datatypes import Type
from storage_core.types.values import Row, stored

_BLOCK_ROWS = 65_536
_ALIGNMENT = 64
_TRAILER = struct.Struct("<II")
_ROW_BITS = 32
_ROW_MASK = (1 << _ROW_BITS) - 1
_HALF = 1 << (_ROW_BITS - 1)


class Damaged(Exception):
    """A cached file cannot be trusted. It never reaches a caller, since the table has the same rows."""


class TooLarge(Exception):
    """The rows do not fit the cache."""


class State(msgspec.Struct, frozen=True):
    """One version of a bucket: its files, their highest sequence number, and a snapshot that has them."""

    files: tuple[str, ...]
    sequence: int
    snapshot: int
    uuid: str


class _Part(msgspec.Struct, frozen=True, array_like=True):
    offset: int
    size: int
    rows: int
    crc: int


class _Footer(msgspec.Struct, frozen=True):
    name: str
    state: State
    below: tuple[str, ...]
    blocks: tuple[_Part, ...]
    hashes: _Part


@dataclass(frozen=True)
class Shape:
    """What the segments of one cache hold: columns, KIND last. `by` is hashed, and `key` tells rows apart."""

    schema: pa.Schema
    key: tuple[str, ...]
    by: tuple[str, ...]
    types: tuple[Type, ...]

    def hashes(self, rows: pa.Table | pa.RecordBatch) -> Hashes:
        """The hash of each row."""
        return hash_columns([rows[name] for name in self.by], self.types)


def write_segment(
    path: Path, shape: Shape, rows: Iterable[pa.Table], state: State, below: Sequence[str], *, limit: int
) -> None:
    """Store rows that, on top of the segments `below` (newest first), give a bucket's `state`."""
    draft, blocks, hashes, count = path.with_suffix(".draft"), [], [np.empty(0, np.int64)], 0
    try:
        with draft.open("xb") as file:
            for block in (block for part in rows for block in part.combine_chunks().to_batches(_BLOCK_ROWS)):
                if block.num_rows:
                    blocks.append(_append(file, block.serialize(), block.num_rows))
                    numbers = np.arange(count, count := count + block.num_rows)
                    hashes.append(shape.hashes(block).astype(np.int64) << _ROW_BITS | numbers)
                if file.tell() + 8 * count > limit or count > _ROW_MASK:
                    raise TooLarge
            ranked = np.concatenate(hashes)
            ranked.sort()
            listed = _append(file, pa.py_buffer(ranked), count)
            footer = msgspec.json.encode(_Footer(_name(path), state, tuple(below), tuple(blocks), listed))
            file.write(footer + _TRAILER.pack(len(footer), zlib.crc32(footer)))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Segment:
    """A mapped file. It holds no descriptor, and outlives the file's deletion."""

    def __init__(self, path: Path, shape: Shape) -> None:
        self.path, self.shape = path, shape
        with pa.memory_map(str(path)) as file:
            self._data = file.read_buffer()
        try:
            size, crc = _TRAILER.unpack(self._data[-_TRAILER.size :])
            text = self._checked(_Part(self._data.size - _TRAILER.size - size, size, 0, crc))
            self._footer = footer = msgspec.json.decode(text, type=_Footer)
        except (struct.error, msgspec.DecodeError) as error:
            raise Damaged(path) from error
        if footer.name != _name(path):
            raise Damaged(path)
        self.state, self.below = footer.state, footer.below
        self.rows, self.size = footer.hashes.rows, int(self._data.size)
        self._starts = [0, *accumulate(part.rows for part in footer.blocks)]
        self._blocks: list[pa.RecordBatch | None] = [None] * len(footer.blocks)

    def find(self, keys: pa.Table, hashes: Hashes) -> Matches:
        """The records that equal each key in the hashed columns."""
        asked, numbers = self._candidates(hashes)
        if not len(numbers):
            return together([], self.shape.schema)
        cuts = np.searchsorted(numbers, self._starts)
        rows = pa.Table.from_batches(
            self._block(n).take(numbers[cuts[n] : cuts[n + 1]] - self._starts[n])
            for n in np.flatnonzero(np.diff(cuts)).tolist()
        )
        same = [pc.equal(rows[name], keys[name].take(asked)).to_numpy() for name in self.shape.by]
        return Matches(asked, rows).where(np.logical_and.reduce(same))

    def find_one(self, values: Row, hashed: int) -> pa.RecordBatch | None:
        """The first record with these stored values, as a slice of the mapping."""
        ranked = self._hashes
        for at in range(ranked.searchsorted(hashed << _ROW_BITS), len(ranked)):
            found, number = divmod(int(ranked[at]), 1 << _ROW_BITS)
            if found != hashed:
                break
            n = bisect_right(self._starts, number) - 1
            row = self._block(n).slice(number - self._starts[n], 1)
            if tuple(stored(row.column(name)[0]) for name in self.shape.by) == values:
                return row
        return None

    def records(self) -> Iterator[pa.Table]:
        """Everything that it holds."""
        return (pa.Table.from_batches([self._block(n)]) for n in range(len(self._blocks)))

    def _candidates(self, hashes: Hashes) -> tuple[Indices, Indices]:
        """The position of each hash with the number of each row that has it, in the order of the rows."""
        ranked = self._hashes
        if not len(ranked):
            return np.empty(0, np.int64), np.empty(0, np.int64)
        wanted, order = _sorted_with(hashes, np.arange(len(hashes)))  # searches in order share cache lines
        low = wanted << _ROW_BITS
        starts = np.searchsorted(ranked, low)
        first, second = (ranked.take(starts + n, mode="clip") >> _ROW_BITS == wanted for n in (0, 1))
        stops = starts + first
        # Most hashes are there once at most, so few need a second search.
        stops[second] = np.searchsorted(ranked, low[second] | _ROW_MASK, "right")
        asked, at = spans(starts, stops)
        numbers, asked = _sorted_with((ranked[at] & _ROW_MASK) - _HALF, order[asked])
        return asked, numbers + _HALF

    @cached_property
    def _hashes(self) -> np.ndarray:
        return np.frombuffer(self._checked(self._footer.hashes), np.int64)

    def _block(self, number: int) -> pa.RecordBatch:
        if (block := self._blocks[number]) is None:
            data = self._checked(self._footer.blocks[number])
            block = self._blocks[number] = pa.ipc.read_record_batch(data, self.shape.schema)
        return block

    def _checked(self, part: _Part) -> pa.Buffer:
        if not 0 <= part.offset <= self._data.size - part.size:
            raise Damaged(self.path)
        data = self._data.slice(part.offset, part.size)
        if zlib.crc32(data) != part.crc:
            raise Damaged(self.path)
        return data


def _sorted_with(values: np.ndarray, others: Indices) -> tuple[Indices, Indices]:
    """Signed 32-bit values in order, and unsigned ones that go with them. It is quicker than `argsort`."""
    packed = values.astype(np.int64) << _ROW_BITS | others
    packed.sort()
    return packed >> _ROW_BITS, packed & _ROW_MASK


def _append(file: BinaryIO, data: pa.Buffer, rows: int) -> _Part:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    part = _Part(file.tell(), data.size, rows, zlib.crc32(data))
    file.write(data)
    return part


def _name(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"
