"""Variants as JSON text and as Python's values, and checking that bytes are variants."""

import base64
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from storage_core.types.arrays import bounds_of, laid_out, mask_of
from storage_core.types.values import java_float
from storage_core.variant_codec import scalars
from storage_core.variant_codec.binary import (
    MAX_BYTES,
    MAX_DEPTH,
    Containers,
    Keys,
    Kind,
    Values,
    expanded,
    fail_if,
)
from storage_core.variant_codec.buffers import Ints, joined, only, pieces, scattered

TEXT = pa.large_string()

_ESCAPES = {code: f"\\u{code:04X}" for code in range(32)} | {
    ord(character): f"\\{letter}" for character, letter in zip('"\\\b\f\n\r\t', '"\\bfnrt', strict=True)
}


@dataclass(frozen=True)
class Level:
    """The values at one depth. The next holds the members of those at `nested`, `counts` of each."""

    values: Values
    nested: Ints
    counts: Ints
    # For each of those members, its key's code, or -1 in an array.
    codes: Ints


def levels(values: Values, keys: Keys) -> Iterator[Level]:
    """Everything in some values, from the top down."""
    for depth in range(MAX_DEPTH + 1):
        nested = np.flatnonzero(values.kinds >= Kind.OBJECT)
        parents = values[nested]
        fail_if(np.full(len(nested), depth == MAX_DEPTH), parents.row, f"it nests more than {MAX_DEPTH} deep")
        containers = Containers(parents)
        owner, index = expanded(containers.counts)
        members, codes = containers.members(owner, index), np.full(len(owner), -1)
        keyed = np.flatnonzero(np.repeat(parents.kinds == Kind.OBJECT, containers.counts))
        codes[keyed] = keys.codes(members.row[keyed], containers.ids(owner[keyed], index[keyed]))
        yield Level(values, nested, containers.counts, codes)
        if not len(values := members):
            return


def opened(variants: pa.Array) -> tuple[Ints, Values, Keys]:
    """The positions of the variants that are not null, their values and their keys."""
    value, metadata = (pc.struct_field(variants, name) for name in ("value", "metadata"))
    if max(value.null_count, metadata.null_count) > variants.null_count:
        lacking = mask_of(variants.is_valid()) & mask_of(pc.or_(value.is_null(), metadata.is_null()))
        fail_if(lacking, np.arange(len(variants)), "its value or its metadata is null")
    return *Values.of(value), Keys(metadata)


def check(variants: pa.Array) -> None:
    """Refuse bytes that any reader would stumble over."""
    _, values, keys = opened(variants)
    fail_if(values.size > MAX_BYTES, values.row, f"it is larger than {MAX_BYTES >> 20} MiB")
    by_bytes = pc.rank(keys.names).to_numpy()
    for level in levels(values, keys):
        for _ in scalars.decoded(level.values):
            pass
        owner = np.repeat(level.nested, level.counts)
        after = np.flatnonzero((owner[1:] == owner[:-1]) & (level.codes[1:] >= 0))
        first, second = level.codes[after], level.codes[after + 1]
        # Readers search an object's keys by halving, in one of two orders.
        falling = [owner[after][ranks[first] >= ranks[second]] for ranks in (keys.ranks, by_bytes)]
        wrong = np.intersect1d(falling[0], falling[1])
        fail_if(wrong >= 0, level.values.row[wrong], "an object's keys repeat, or are out of order")


def to_json(variants: pa.Array) -> pa.Array:
    """Each variant as Spark prints it in UTC. Null stays null."""
    at, values, keys = opened(variants)
    return scattered([(at, json_of(values, keys))], len(variants), TEXT)


def canonical(variants: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Text that is equal exactly where the variants are, however they are encoded."""

    def typed(array: pa.Array) -> pa.Array:
        exact = pa.types.is_integer(array.type) or pa.types.is_decimal(array.type)
        return _json_scalars(array) if exact else joined(str(array.type), _json_scalars(array))

    def spelled(piece: pa.Array) -> pa.Array:
        at, values, keys = opened(piece)
        return scattered([(at, json_of(values, keys, typed))], len(piece), TEXT)

    return pa.chunked_array([spelled(piece) for _, piece in pieces(variants)])


def json_of(values: Values, keys: Keys, spell: Callable[[pa.Array], pa.Array] | None = None) -> pa.Array:
    """The JSON text of some values."""
    labels = pa.concat_arrays([joined(_quoted(keys.names), ":"), pa.array([""], TEXT)])
    lengths, below = np.diff(laid_out(labels)[1]), pa.array([], TEXT)
    found = list(levels(values, keys))
    # A long key that many objects share is stored once, and printed each time.
    printed = sum(
        np.bincount(np.repeat(level.values.row[level.nested], level.counts), lengths[level.codes], keys.rows)
        for level in found
    )
    fail_if(np.asarray(printed) > 8 * MAX_BYTES, np.arange(keys.rows), "its keys print as over 1 GiB")
    for level in reversed(found):
        members = joined(labels.take(level.codes % len(labels)), below)
        inside = pc.binary_join(
            pa.LargeListArray.from_arrays(bounds_of(level.counts), members), pa.scalar(",", TEXT)
        )
        is_object = (level.values.kinds[level.nested] == Kind.OBJECT).astype(np.int8)
        opening, closing = (pa.array(list(pair), TEXT).take(is_object) for pair in ("[{", "]}"))
        parts = [(at, (spell or _json_scalars)(array)) for at, array in scalars.decoded(level.values)]
        parts.append((level.nested, joined(opening, inside, closing)))
        below = scattered(parts, len(level.values), TEXT).fill_null("null")
    return below


def to_python(variants: pa.Array) -> list[Any]:
    """Each variant as dicts, lists and scalars. Both kinds of null are None."""
    at, values, keys = opened(variants)
    names, below = keys.names.to_pylist(), np.empty(0, np.object_)
    for level in reversed(list(levels(values, keys))):
        here = np.full(len(level.values), None, np.object_)
        for positions, array in scalars.decoded(level.values):
            here[positions] = np.fromiter(_python_scalars(array, level.values.row[positions]), np.object_)
        members, codes = iter(below), iter(level.codes.tolist())
        for position, count in zip(level.nested.tolist(), level.counts.tolist(), strict=True):
            items, own = list(islice(members, count)), list(islice(codes, count))
            is_object = level.values.kinds[position] == Kind.OBJECT
            here[position] = (
                dict(zip(map(names.__getitem__, own), items, strict=True)) if is_object else items
            )
        below = here
    documents = np.full(len(variants), None, np.object_)
    documents[at] = below
    return list(documents)


def _python_scalars(array: pa.Array, rows: Ints) -> list[Any]:
    if pa.types.is_temporal(array.type):
        days = array.view(pa.int32() if array.type == pa.date32() else pa.int64()).to_numpy()
        days = days if array.type == pa.date32() else days // 86_400_000_000
        fail_if((days < -719_162) | (days > 2_932_896), rows, "Python has no date for it; use `to_json`")
    if array.type == scalars.UUID:
        return [UUID(bytes=value) for value in array.to_pylist()]
    if pa.types.is_decimal(array.type):
        return [Decimal(text) if "." in text else int(text) for text in text_of(array).to_pylist()]
    return list(array.to_pylist())


def text_of(array: pa.Array) -> pa.Array:
    """Scalars as Spark casts them to a string in UTC. Bytes that are not UTF-8 give null."""
    kind, types = array.type, pa.types
    if types.is_decimal(kind):
        return _decimal_text(array)
    if types.is_timestamp(kind):
        return pc.ascii_rtrim(pc.ascii_rtrim(array.view(scalars.TIMESTAMP).cast(TEXT), "0"), ".")
    if types.is_floating(kind):
        return _each(array, lambda number: java_float(number, single=kind == pa.float32()))
    if kind == scalars.UUID:
        return _each(array, lambda value: str(UUID(bytes=value)))
    if kind in (pa.binary(), pa.large_binary()):
        return _each(
            array, lambda value: text if (text := value.decode(errors="ignore")).encode() == value else None
        )
    return array.cast(TEXT)


def _each(array: pa.Array, spell: Callable[[Any], str | None]) -> pa.Array:
    return pa.array([None if value is None else spell(value) for value in array.to_pylist()], TEXT)


def _decimal_text(array: pa.Array) -> pa.Array:
    """With no exponent, and no zeros at the end of a fraction."""
    scale = array.type.scale
    whole = array.cast(pa.decimal128(38, scale)).view(scalars.WHOLE).cast(TEXT)
    if not scale:
        return whole
    digits = pc.ascii_lpad(pc.ascii_ltrim(whole, "-"), scale + 1, "0").view(pa.large_binary())
    pointed = pc.binary_replace_slice(digits, -scale, -scale, b".").view(TEXT)
    sign = pc.if_else(pc.starts_with(whole, "-"), pa.scalar("-", TEXT), pa.scalar("", TEXT))
    return joined(sign, pc.ascii_rtrim(pc.ascii_rtrim(pointed, "0"), "."))


def _json_scalars(array: pa.Array) -> pa.Array:
    kind = array.type
    if kind == TEXT:
        return _quoted(array)
    if kind == pa.large_binary():
        return _each(array, lambda value: f'"{base64.b64encode(value).decode()}"')
    text = text_of(array)
    if pa.types.is_floating(kind):
        return pc.coalesce(only(text, pc.less(pc.abs(array), math.inf)), joined('"', text, '"'))
    if pa.types.is_temporal(kind) or kind == scalars.UUID:
        return joined('"', text, '+00:00"' if kind == scalars.INSTANT else '"')
    return text


def _quoted(texts: pa.Array) -> pa.Array:
    data, bounds = laid_out(texts)
    special = np.flatnonzero((data < 32) | (data == ord('"')) | (data == ord("\\")))
    quoted = joined('"', texts, '"')
    if not len(special):
        return quoted
    at = np.unique(np.searchsorted(bounds, special, side="right") - 1)
    escaped = _each(texts.take(at), lambda text: f'"{text.translate(_ESCAPES)}"')
    return pc.coalesce(scattered([(at, escaped)], len(texts), TEXT), quoted)
