"""Finding one's way in encoded values. Every offset is checked before it is followed."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from storage_core.errors import InvalidInput
from storage_core.types.arrays import Mask, bounds_of, laid_out
from storage_core.variant_codec.buffers import Bytes, Ints, gather, present

MAX_BYTES = 128 << 20
MAX_DEPTH = 1000  # Spark's and Paimon's

NO_KEYS = b"\x01\x00\x00"
JSON_NULL = b"\x00"


class Malformed(InvalidInput):
    """The bytes are no variant. `row` is the position of one such, where it is known."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


class Kind(IntEnum):
    """What a value is, whatever its width."""

    NULL, BOOLEAN, INTEGER, DOUBLE, DECIMAL, DATE, INSTANT, TIMESTAMP = range(8)
    FLOAT, BINARY, STRING, UUID, OBJECT, ARRAY, UNKNOWN = range(8, 15)


# By primitive type id: the kind, and the bytes after the header. Text and bytes continue after their length.
_PRIMITIVES = {
    0: (Kind.NULL, 0),
    1: (Kind.BOOLEAN, 0),
    2: (Kind.BOOLEAN, 0),
    **{3 + power: (Kind.INTEGER, 1 << power) for power in range(4)},
    7: (Kind.DOUBLE, 8),
    **{8 + power: (Kind.DECIMAL, 1 + (4 << power)) for power in range(3)},
    11: (Kind.DATE, 4),
    12: (Kind.INSTANT, 8),
    13: (Kind.TIMESTAMP, 8),
    14: (Kind.FLOAT, 4),
    15: (Kind.BINARY, 4),
    16: (Kind.STRING, 4),
    20: (Kind.UUID, 16),
}
BINARY_HEAD, LONG_STRING_HEAD = 15 << 2, 16 << 2


def _described(head: int) -> tuple[Kind, int]:
    others = ((Kind.STRING, head >> 2), (Kind.OBJECT, 0), (Kind.ARRAY, 0))
    return others[(head & 3) - 1] if head & 3 else _PRIMITIVES.get(head >> 2, (Kind.UNKNOWN, 0))


_KINDS = np.array([_described(head)[0] for head in range(256)], np.uint8)
# Zero where the header alone does not tell.
_SIZES = np.array(
    [
        0
        if _KINDS[head] >= Kind.OBJECT or head in (BINARY_HEAD, LONG_STRING_HEAD)
        else 1 + _described(head)[1]
        for head in range(256)
    ]
)
_PADDING = np.zeros(24, np.uint8)  # so that a number can be fetched before its place is known to be sound


def fail_if(wrong: Mask, rows: Ints | None, problem: str) -> None:
    """Refuse the first of the rows that are wrong."""
    if wrong.any():
        _fail(problem, None if rows is None else int(rows[wrong.argmax()]))


def _fail(problem: str, row: int | None = None) -> NoReturn:
    raise Malformed(f"a variant is malformed: {problem}", row)


def numbers(data: Bytes, at: Ints, dtype: str) -> NDArray[Any]:
    """The numbers that begin at any positions."""
    count = len(data) - np.dtype(dtype).itemsize + 1
    found: NDArray[Any] = np.ndarray((count,), dtype, data, strides=(1,))[at]
    return found


def _unsigned(data: Bytes, at: Ints, width: Ints | int) -> Ints:
    if isinstance(width, int) and width < 3:
        return (data.take(at) if width == 1 else numbers(data, at, "<u2")).astype(np.int64)
    found: Ints = numbers(data, at, "<u4").astype(np.int64) & ((1 << 8 * width) - 1)
    return found


def _each(widths: Ints, owner: Ints) -> Ints | int:
    return int(widths[0]) if len(widths) and widths.min() == widths.max() else widths[owner]


def expanded(counts: Ints) -> tuple[Ints, Ints]:
    """For each item of consecutive groups of these sizes: its group, and its place in the group."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - np.repeat(bounds_of(counts)[:-1], counts)


@dataclass(frozen=True)
class Values:
    """Values at any depth, each known to lie within `data`. `row` says whose metadata names its keys."""

    data: Bytes
    start: Ints
    size: Ints
    head: Bytes
    row: Ints

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, at: Ints) -> "Values":
        """Some of them, by ascending position."""
        if len(at) == len(self):
            return self
        return Values(self.data, self.start[at], self.size[at], self.head[at], self.row[at])

    @classmethod
    def of(cls, binary: pa.Array, rows: Ints | None = None) -> tuple[Ints, "Values"]:
        """The positions of a binary array that are not null, and the values there."""
        (data, bounds), at = laid_out(binary), present(binary)
        padded = np.concatenate([data, _PADDING])
        return at, cls.located(padded, bounds[at], bounds[at + 1], at if rows is None else rows[at])

    @classmethod
    def located(cls, data: Bytes, start: Ints, limit: Ints, row: Ints) -> "Values":
        """The values that begin at `start`, and must end by `limit`."""
        fail_if(start >= limit, row, "a value is cut short")
        head = data.take(start)
        size = _SIZES.take(head)
        if len(open_ended := np.flatnonzero(size == 0)):
            kinds = _KINDS.take(head[open_ended])
            fail_if(kinds == Kind.UNKNOWN, row[open_ended], "it has a type that Paimon and Spark lack")
            text, nested = open_ended[kinds < Kind.OBJECT], open_ended[kinds >= Kind.OBJECT]
            size[text] = 5 + _unsigned(data, start[text] + 1, 4)
            room = Values(data, start[nested], (limit - start)[nested], head[nested], row[nested])
            size[nested] = Containers(room).end - room.start
        fail_if(start + size > limit, row, "a value is cut short")
        return cls(data, start, size, head, row)

    @cached_property
    def kinds(self) -> Bytes:
        """What each is."""
        return _KINDS.take(self.head)

    def where(self, kind: Kind) -> Ints:
        """The positions of one kind."""
        return np.flatnonzero(self.kinds == kind)

    def encoded(self) -> pa.Array:
        """Their bytes."""
        return gather(self.data, self.start, self.size)


class Containers:
    """Objects' and arrays' tables of contents. A member is an `owner` among them and an `index` in it."""

    def __init__(self, values: Values) -> None:
        self._values, data, head = values, values.data, values.head.astype(np.int64)
        is_object = head & 3 == 2
        count_width = np.where(head & np.where(is_object, 64, 16), 4, 1)
        self.counts = _unsigned(data, values.start + 1, count_width)
        self._id_width, self._offset_width = ((head >> 4 & 3) + 1) * is_object, (head >> 2 & 3) + 1
        self._ids = values.start + 1 + count_width
        self._offsets = self._ids + self.counts * self._id_width
        self._first = self._offsets + (self.counts + 1) * self._offset_width
        fail_if(self._first > values.start + values.size, values.row, "an object or array is cut short")
        self.end = self._first + _unsigned(data, self._first - self._offset_width, self._offset_width)

    def ids(self, owner: Ints, index: Ints) -> Ints:
        """The numbers that members' keys have in their row's metadata."""
        width = _each(self._id_width, owner)
        return _unsigned(self._values.data, self._ids[owner] + index * width, width)

    def members(self, owner: Ints, index: Ints) -> Values:
        """Some members' values."""
        data, width = self._values.data, _each(self._offset_width, owner)
        start = self._first[owner] + _unsigned(data, self._offsets[owner] + index * width, width)
        found = Values.located(data, start, self.end[owner], self._values.row[owner])
        # Members that share bytes could make a few hundred bytes stand for a tree of any size.
        used = np.bincount(owner, found.size, len(self.end))
        fail_if(used > self.end - self._first, self._values.row, "its members overlap")
        return found


class Keys:
    """The metadata of some rows. A key's code is its place in `names`, which has each key of any row once."""

    def __init__(self, metadata: pa.Array) -> None:
        self.rows = len(metadata)
        distinct = pc.dictionary_encode(metadata.fill_null(NO_KEYS))
        self._of_row = distinct.indices.to_numpy().astype(np.int64)
        try:
            self._counts, names = _dictionaries(distinct.dictionary)
        except Malformed as error:
            error.row = None if error.row is None else int((self._of_row == error.row).argmax())
            raise
        coded = pc.dictionary_encode(names)
        self.names: pa.Array = as_text(coded.dictionary)
        self._codes, self._first = coded.indices.to_numpy(), bounds_of(self._counts)

    def codes(self, rows: Ints, ids: Ints) -> NDArray[np.int32]:
        """The keys that these numbers stand for in these rows."""
        which = 0 if len(self._counts) == 1 else self._of_row[rows]
        fail_if(ids >= self._counts[which], rows, "a key is not in its metadata")
        codes: NDArray[np.int32] = self._codes.take(self._first[which] + ids)
        return codes

    def code(self, name: str) -> int:
        """A key's code, or -1 if no row has it."""
        return int(self.names.index(name).as_py())

    def ids(self, name: str, rows: Ints) -> Ints:
        """The number that a key has in each of these rows."""
        at = np.flatnonzero(self._codes == self.code(name))
        which = np.searchsorted(self._first, at, side="right") - 1
        ids = np.full(len(self._counts), -1)
        ids[which] = at - self._first[which]
        found: Ints = ids[self._of_row[rows]]
        fail_if(found < 0, rows, f"the key {name!r} is not in its metadata")
        return found

    @cached_property
    def ranks(self) -> Ints:
        """By code, each key's place in the order that an object's members must have."""
        return key_ranks(self.names)


def key_ranks(names: pa.Array) -> Ints:
    """Each key's place among them all.

    Spark and Paimon search an object by UTF-16 units, where the specification says UTF-8 bytes. The two
    differ only between emoji and the like and U+E000 to U+FFFF. We write the order those readers need.
    """
    if laid_out(names)[0].max(initial=0) >= 0xF0:
        names = pa.array([name.encode("utf-16-be") for name in names.to_pylist()], pa.large_binary())
    ranks = np.empty(len(names), np.int64)
    ranks[pc.sort_indices(names).to_numpy()] = np.arange(len(names))
    return ranks


def as_text(binary: pa.Array) -> pa.Array:
    """Bytes that must be UTF-8."""
    try:
        return binary.cast(pa.large_string())
    except pa.ArrowInvalid:
        _fail("its text is not UTF-8")


def _dictionaries(metadata: pa.Array) -> tuple[Ints, pa.Array]:
    """How many keys each has, and all their keys end to end."""
    unpadded, bounds = laid_out(metadata)
    data, start, end, rows = (
        np.concatenate([unpadded, _PADDING]),
        bounds[:-1],
        bounds[1:],
        np.arange(len(metadata)),
    )
    fail_if((start == end) | (data[start] & 15 != 1), rows, "its metadata is not of version 1")
    widths = (data[start] >> 6).astype(np.int64) + 1
    counts = _unsigned(data, start + 1, widths)
    text = start + 1 + (counts + 2) * widths
    fail_if(text > end, rows, "its metadata is cut short")
    owner, index = expanded(counts)
    width = _each(widths, owner)
    at: Ints = start[owner] + 1 + (index + 1) * width
    first, last = text[owner] + _unsigned(data, at, width), text[owner] + _unsigned(data, at + width, width)
    fail_if((first > last) | (last > end[owner]), owner, "its metadata is cut short")
    return counts, gather(data, first, last - first)
