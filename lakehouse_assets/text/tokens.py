"""JSON values as Arrow arrays of their own text, called tokens. JSON's null is Arrow's.

A number keeps every digit until its column's type is known, and Arrow kernels do the converting.
Only `columns` and `elements` split JSON; both take text that msgspec has already parsed once.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Raw
from numpy.typing import NDArray

from lakehouse_assets.text import flat

MAX_COLUMNS = 2000
MAX_DEPTH = 64
TOO_DEEP = f"JSON may nest at most {MAX_DEPTH} deep. Send the value as text"
NO_OBJECT = "the row is not a JSON object"

NULL = Raw(b"null")
NOTHING, TEXT, NUMBER, BOOLEAN, OBJECT, ARRAY = range(6)
KIND_NAMES = ("null", "text", "a number", "a boolean", "an object", "an array")

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

_KIND_OF_BYTE = np.full(256, NUMBER, np.int8)
_KIND_OF_BYTE[list(b'n"tf{[')] = NOTHING, TEXT, BOOLEAN, BOOLEAN, OBJECT, ARRAY
_MANY = 200  # objects, which pay for the fixed cost of splitting them with NumPy
_CELLS_AT_ONCE = 10_000  # the Python objects of so many cells stay in the processor's cache
_ENCODER = msgspec.json.Encoder()
_MEMBERS = msgspec.json.Decoder(dict[str, Raw]).decode
_ELEMENTS = msgspec.json.Decoder(list[Raw]).decode
_STRINGS = re.compile(r'"(?:[^"\\]++|\\.)*+"')


class BadRow(Exception):
    """The value at an index cannot be taken. The caller knows the file and line behind the index."""

    def __init__(self, row: int, reason: str) -> None:
        super().__init__(row, reason)
        self.row, self.reason = int(row), reason


class BadTable(BadRow):
    """The fault lies with the table or its declaration, so setting the message aside would mend nothing."""


@contextmanager
def rows_of(parents: Sequence[int] | Ints | None = None, prefix: str = "") -> Iterator[None]:
    """Restate a `BadRow` of a subset or of children in the terms of the rows they came from."""
    try:
        yield
    except BadRow as bad:
        raise type(bad)(bad.row if parents is None else int(parents[bad.row]), prefix + bad.reason) from None


def columns(objects: Sequence[Any], *, only: Collection[str] | None = None) -> dict[str, pa.Array]:
    """The members of some JSON objects, by name. `only` holds case-folded names."""
    if not objects:
        return {}
    with suppress(ValueError):  # a later object has more members, or msgspec refuses a name
        names = tuple(name for name in _MEMBERS(objects[0]) if only is None or name.casefold() in only)
        if 0 < len(names) <= MAX_COLUMNS:
            many = only is None and len(objects) >= _MANY and not isinstance(objects[0], str)
            if many and (alike := flat.split(objects, names)):
                return alike
            quick = _by_struct(objects, names, closed=only is None)
            # A chosen member that seems absent may be there in another letter case.
            if only is None or (len(names) == len(only) and not any(it.null_count for it in quick.values())):
                return quick
    members = _members(objects)
    found = dict.fromkeys(chain.from_iterable(members))
    names = tuple(name for name in found if only is None or name.casefold() in only)
    if len(names) > MAX_COLUMNS:
        row = next(row for row, member in enumerate(members) if names[MAX_COLUMNS] in member)
        raise BadRow(row, f"a table may have at most {MAX_COLUMNS} columns")
    return {name: from_raw([member.get(name, NULL) for member in members]) for name in names}


def _by_struct(objects: Sequence[Any], names: tuple[str, ...], *, closed: bool) -> dict[str, pa.Array]:
    decode, step = _struct_decoder(names, closed), _CELLS_AT_ONCE // len(names)
    rows = (map(decode, objects[at : at + step]) for at in range(0, len(objects), step))
    cells = (list(chain.from_iterable(map(msgspec.structs.astuple, some))) for some in rows)
    joined = _from_lines(b"".join(map(_ENCODER.encode_lines, cells)))
    return {name: joined.take(np.arange(at, len(joined), len(names))) for at, name in enumerate(names)}


@lru_cache(maxsize=1024)
def _struct_decoder(names: tuple[str, ...], closed: bool) -> Callable[[Any], msgspec.Struct]:
    renamed = {f"f{at}": name for at, name in enumerate(names)}
    fields = [(field, Raw, NULL) for field in renamed]
    row = msgspec.defstruct("Row", fields, rename=renamed, forbid_unknown_fields=closed, gc=False)
    return msgspec.json.Decoder(row).decode


def _members(objects: Sequence[Any]) -> list[dict[str, Raw]]:
    members: list[dict[str, Raw]] = []
    try:
        members.extend(map(_MEMBERS, objects))
    except ValueError:
        raise BadRow(len(members), NO_OBJECT) from None
    return members


def elements(tokens: pa.Array) -> tuple[pa.Array, Ints]:
    """The elements of some JSON arrays, and how many each has."""
    lists = [[] if token is None else _ELEMENTS(token) for token in tokens.to_pylist()]
    return from_raw(list(chain.from_iterable(lists))), np.fromiter(map(len, lists), np.int64, len(lists))


def from_raw(values: Sequence[Raw | str]) -> pa.Array:
    """Tokens for raw JSON, or for Python strings."""
    return _from_lines(_ENCODER.encode_lines(values))


def _from_lines(lines: bytes) -> pa.Array:
    ends = np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n"))
    offsets = np.zeros(len(ends) + 1, np.int32)
    offsets[1:] = ends - np.arange(len(ends))
    data = lines.replace(b"\n", b"")
    valid = np.packbits(np.frombuffer(data, np.uint8)[offsets[:-1]] != ord("n"), bitorder="little")
    return pa.Array.from_buffers(pa.string(), len(ends), list(map(pa.py_buffer, (valid, offsets, data))))


def kinds(tokens: pa.Array) -> NDArray[np.int8]:
    """What each token is: NOTHING, TEXT, NUMBER and so on."""
    if tokens.null_count == len(tokens):
        return np.zeros(len(tokens), np.int8)
    _, offsets, data = tokens.buffers()
    starts = np.frombuffer(offsets, np.int32, len(tokens), 4 * tokens.offset)
    found: NDArray[np.int8] = _KIND_OF_BYTE[np.frombuffer(data, np.uint8).take(starts, mode="clip")]
    if tokens.null_count:
        found[mask(tokens.is_null())] = NOTHING
    return found


def mask(flags: pa.Array | pa.ChunkedArray) -> Mask:
    """Arrow booleans as NumPy's, with null as false."""
    return np.asarray(flags.fill_null(False).to_numpy(zero_copy_only=False), bool)


def only(tokens: pa.Array, keep: Mask) -> pa.Array:
    """The tokens, with null wherever `keep` is false."""
    return tokens if keep.all() else pc.if_else(keep, tokens, None)


def refuse(tokens: pa.Array, wrong: Mask, reason: str) -> None:
    """Fail at the first wrong token, if there is one. The reason follows the token's text."""
    if wrong.any():
        row = int(wrong.argmax())
        raise BadRow(row, f"{shown(tokens, row)} {reason}")


def shown(tokens: pa.Array, row: int) -> str:
    """A token, cut to the length of a message."""
    text: str = tokens[row].as_py()
    return text if len(text) <= 60 else text[:57] + "..."


def each(tokens: pa.Array, convert: Callable[[str], object], to: pa.DataType, reason: str) -> pa.Array:
    """Convert tokens one at a time, for what Arrow has no kernel. Equal tokens are converted once."""
    distinct = tokens.dictionary_encode()
    values: list[object] = []
    try:
        values.extend(map(convert, distinct.dictionary.to_pylist()))
    except (ValueError, ArithmeticError):
        refuse(tokens, mask(pc.equal(distinct.indices, len(values))), reason)
    return pa.array(values, to).take(distinct.indices)


def cast(tokens: pa.Array, values: pa.Array, to: pa.DataType, reason: str) -> pa.Array:
    """A checked cast of the values made from some tokens."""
    with suppress(pa.ArrowInvalid):
        return values.cast(to)
    low, high = 0, len(values)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            values[low:middle].cast(to)
            low = middle
        except pa.ArrowInvalid:
            high = middle
    raise BadRow(low, f"{shown(tokens, low)} {reason}")


def unquoted(tokens: pa.Array) -> pa.Array:
    """The text of string tokens."""
    plain = pc.binary_slice(tokens.view(pa.binary()), 1, -1).view(pa.string())
    if not may_hold(tokens, [b"\\"]):
        return plain
    escaped = mask(pc.match_substring(tokens, "\\"))
    texts = msgspec.json.decode(f"[{','.join(tokens.filter(escaped).to_pylist())}]")
    return pc.replace_with_mask(plain, escaped, pa.array(texts, pa.string()))


def may_hold(tokens: pa.Array, needles: Iterable[bytes]) -> bool:
    """False only if no token holds any of the needles. Far quicker than a kernel, so it goes first."""
    data = tokens.buffers()[2]
    text = b"" if data is None else data.to_pybytes()
    return any(needle in text for needle in needles)


def check_depth(tokens: pa.Array) -> None:
    """Refuse values that nest deeper than MAX_DEPTH."""
    nested = kinds(tokens) >= OBJECT
    if not nested.any():
        return
    opened = pc.add(pc.count_substring(tokens, "["), pc.count_substring(tokens, "{"))
    for row in np.flatnonzero(nested & mask(pc.greater(opened, MAX_DEPTH))):
        text = np.frombuffer(_STRINGS.sub("", tokens[row].as_py()).encode(), np.uint8)
        steps = np.isin(text, list(b"[{")).astype(np.int8) - np.isin(text, list(b"]}"))
        if steps.cumsum().max() > MAX_DEPTH:
            raise BadRow(int(row), TOO_DEEP)
