"""Tokens as values of a given type. What the type cannot hold exactly is refused."""

import base64
from contextlib import suppress
from functools import partial

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.text import numbers, times
from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.shapes import Shape
from storage_core import variant
from storage_core.errors import InvalidInput
from storage_core.types.datatypes import BINARIES, FLOATS, INTEGERS, MAX_LENGTH, TEXTS, Type

_BOOLEANS = pa.array(["false", "0", "true", "1"])  # MySQL's BOOLEAN is a number
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_PAIRS = msgspec.json.Decoder(list[tuple[msgspec.Raw, msgspec.Raw]]).decode


def read(tokens: pa.Array, shape: Shape | None, to: Type) -> pa.Array:
    """The values of some tokens. `shape` is what the message's schema says of them, if it has one."""
    if tokens.null_count == len(tokens):
        return pa.nulls(len(tokens), to.arrow)
    tokens = numbers.decoded(tokens, shape, to)
    if to.kind == "VARIANT":
        return _variants(_text(tokens, None) if shape and shape.spelling == "json" else tokens, tokens)
    if to.nested:
        return _nested(tokens, shape.children if shape else {}, to)
    if to.kind in TEXTS:
        return _within_length(tokens, _text(tokens, shape), to)
    if to.kind in BINARIES:
        expect(tokens, to, tk.TEXT)
        decode = partial(base64.b64decode, validate=True)
        return _within_length(tokens, tk.each(tk.unquoted(tokens), decode, to.arrow, "is not base64"), to)
    if to.kind == "BOOLEAN":
        found = pc.index_in(tokens, _BOOLEANS)
        tk.refuse(tokens, tk.mask(pc.and_(found.is_null(), tokens.is_valid())), "does not fit BOOLEAN")
        return pc.greater(found, 1)
    if to.kind in INTEGERS:
        expect(tokens, to, tk.NUMBER)
        return numbers.integers(tokens, to)
    if to.kind in FLOATS:
        expect(tk.only(tokens, ~tk.mask(pc.is_in(tokens, numbers.NOT_FINITE))), to, tk.NUMBER)
        return numbers.floats(tokens, to)
    expect(tokens, to, tk.NUMBER, tk.TEXT)
    return numbers.decimals(tokens, to) if to.kind == "DECIMAL" else times.read(tokens, shape, to)


def expect(tokens: pa.Array, to: Type, *allowed: int, advice: str = "Mend the message") -> None:
    """Refuse tokens of any other kind."""
    kinds = tk.kinds(tokens)
    wrong = kinds != tk.NOTHING
    for kind in allowed:
        wrong &= kinds != kind
    if wrong.any():
        tk.refuse(
            tokens, wrong, f"is {tk.KIND_NAMES[kinds[wrong.argmax()]]}, but the column is {to}. {advice}"
        )


def _text(tokens: pa.Array, shape: Shape | None) -> pa.Array:
    """Strings as their text, and any other JSON as it was written."""
    kinds = tk.kinds(tokens)
    texts = tk.unquoted(tk.only(tokens, kinds == tk.TEXT))
    if texts.null_count == tokens.null_count:
        return texts
    if shape and shape.spelling == "time":
        return pc.coalesce(texts, times.clock_text(tk.only(tokens, kinds != tk.TEXT), shape.digits))
    return pc.coalesce(texts, tokens)


def _variants(texts: pa.Array, tokens: pa.Array) -> pa.Array:
    with suppress(InvalidInput):
        return variant.parse_json(texts).combine_chunks()
    low, high = 0, len(texts)
    while True:
        middle = max((low + high) // 2, low + 1)
        try:
            variant.parse_json(texts[low:middle])
            low = middle
        except InvalidInput as error:
            high = middle
            if high - low == 1:
                raise tk.BadRow(low, f"{tk.shown(tokens, low)} does not fit VARIANT ({error})") from None


def _within_length(tokens: pa.Array, values: pa.Array, to: Type) -> pa.Array:
    if to.size < MAX_LENGTH:
        lengths = pc.utf8_length(values) if to.kind in TEXTS else pc.binary_length(values)
        tk.refuse(tokens, tk.mask(pc.greater(lengths, to.size)), f"is too long for {to}")
    return values


def _nested(tokens: pa.Array, shapes: dict[str, Shape], to: Type) -> pa.Array:
    if to.kind == "ROW":
        return _rows(tokens, shapes, to)
    if to.kind in ("MAP", "MULTISET"):
        return _maps(tokens, shapes, to)
    expect(tokens, to, tk.ARRAY)
    elements, counts = tk.elements(tokens)
    with tk.rows_of(np.repeat(np.arange(len(tokens)), counts)):
        values = read(elements, shapes.get("element"), to.items[0])
    return pa.ListArray.from_arrays(_offsets(counts), values, to.arrow, mask=tokens.is_null())


def _rows(tokens: pa.Array, shapes: dict[str, Shape], to: Type) -> pa.Array:
    expect(tokens, to, tk.OBJECT)
    members = tk.columns(tokens.fill_null("{}").to_pylist())
    children = []
    for field in to.fields:
        with tk.rows_of(prefix=f"member {field.name!r}: "):
            found = members.pop(field.name, pa.nulls(len(tokens), pa.string()))
            children.append(read(found, shapes.get(field.name), field.type))
    for name, unknown in members.items():
        tk.refuse(tokens, tk.mask(unknown.is_valid()), f"has the member {name!r}, which {to} lacks")
    return pa.StructArray.from_arrays(children, fields=list(to.arrow), mask=tokens.is_null())


def _maps(tokens: pa.Array, shapes: dict[str, Shape], to: Type) -> pa.Array:
    """Connect writes a map with text keys as an object, and any other as an array of pairs."""
    expect(tokens, to, tk.OBJECT, tk.ARRAY)
    maps: list[list[tuple[str | msgspec.Raw, msgspec.Raw]]] = []
    for row, token in enumerate(tokens.fill_null("[]").to_pylist()):
        try:
            maps.append([*_MEMBERS(token).items()] if token[0] == "{" else [*_PAIRS(token)])
        except msgspec.DecodeError:
            raise tk.BadRow(row, f"{tk.shown(tokens, row)} is not a list of keys and values") from None
    counts = np.fromiter(map(len, maps), np.int64, len(maps))
    with tk.rows_of(np.repeat(np.arange(len(tokens)), counts)):
        keys = read(tk.from_raw([key for pairs in maps for key, _ in pairs]), shapes.get("key"), to.entry[0])
        if keys.null_count:
            raise tk.BadRow(int(tk.mask(keys.is_null()).argmax()), "a map's key is null")
        items = tk.from_raw([value for pairs in maps for _, value in pairs])
        values = read(items, shapes.get("value"), to.entry[1])
    return pa.MapArray.from_arrays(_offsets(counts), keys, values, to.arrow, mask=tokens.is_null())


def _offsets(counts: tk.Ints) -> pa.Array:
    return pa.array(np.concatenate([[0], counts.cumsum()]), pa.int32())
