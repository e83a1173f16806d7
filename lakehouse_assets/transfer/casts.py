"""A block's values as those of a table's columns. What a column cannot hold is refused by its line."""

from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.text import cells, numbers, output, values
from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.columns import DATES, TypedColumn
from lakehouse_assets.text.dates import DateStyle
from lakehouse_assets.transfer.blocks import Block
from storage_core.engine.rows import cast_column
from storage_core.errors import InvalidInput
from storage_core.types.datatypes import (
    BINARIES,
    BYTES,
    FLOATS,
    INTEGERS,
    MAX_LENGTH,
    TEXTS,
    Type,
    is_any_text,
)

_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def cast(block: Block, name: str, to: Type, dates: DateStyle) -> pa.Array:
    """One column of a block."""
    given, to = block.columns[name], BYTES if to.kind == "BLOB" else replace(to, nullable=True)
    if block.spelling == "json":
        return _from_json(_with_nulls(block, name) if to.kind == "VARIANT" else given, to, dates)
    if pa.types.is_dictionary(given.type):
        given = given.dictionary_decode()
    if block.spelling == "text" or (is_any_text(given.type) and to.kind not in BINARIES):
        return _from_text(given.cast(pa.string()), to, block.numbers or cells.NumberStyle(), dates)
    if to.kind == "TIMESTAMP_LTZ" and pa.types.is_timestamp(given.type) and not given.type.tz:
        return _from_text(given.cast(pa.string()), to, cells.NumberStyle(), dates)
    if to.kind in TEXTS and (pa.types.is_primitive(given.type) or pa.types.is_decimal(given.type)):
        return _from_text(output.texts(given), to, cells.NumberStyle(), dates)
    return _from_arrow(given, name, to)


def _from_text(texts: pa.Array, to: Type, style: cells.NumberStyle, dates: DateStyle) -> pa.Array:
    if to.kind in TEXTS and to.size == MAX_LENGTH:
        return texts
    if to.kind in (*TEXTS, *BINARIES):  # "None" is base64 too
        return values.read(cells.quoted(texts), None, to)
    if to.kind == "VARIANT":
        return values.read(tk.only(texts, ~tk.mask(pc.equal(texts, ""))), None, to)
    if to.kind in INTEGERS and pc.all(pc.ascii_is_decimal(texts)).as_py():
        return numbers.integers(texts, to)
    tokens = cells.respell("", cells.quoted(texts), TypedColumn("", to, "declared"), style, dates).tokens
    try:
        return values.read(tokens, None, to)
    except tk.BadRow as bad:
        if to.kind not in DATES:
            raise
        advice = "Mend it, or declare the column with a type that holds it"
        raise tk.BadRow(bad.row, f"{tk.shown(texts, bad.row)!r} does not fit {to}. {advice}") from None


def _from_json(tokens: pa.Array, to: Type, dates: DateStyle) -> pa.Array:
    is_text = tk.kinds(tokens) == tk.TEXT
    if to.kind not in (*DATES, *INTEGERS, *FLOATS, "DECIMAL", "BOOLEAN") or not is_text.any():
        return values.read(tokens, None, to)
    spelled = _from_text(tk.unquoted(tk.only(tokens, is_text)), to, cells.NumberStyle(), dates)
    return pc.coalesce(spelled, values.read(tk.only(tokens, ~is_text), None, to))


def _with_nulls(block: Block, name: str) -> pa.Array:
    """A member that is JSON's null gives a variant of that. Only an absent one is SQL's null."""
    return pc.if_else(unnamed(block, name), None, block.columns[name].fill_null("null"))


def unnamed(block: Block, name: str) -> tk.Mask:
    """Which rows of JSON lack a member, as opposed to having it as null."""
    lacking = tk.mask(block.columns[name].is_null())
    rows = np.flatnonzero(lacking)
    lacking[rows] = [name not in _MEMBERS(block.objects[row]) for row in rows.tolist()]
    return lacking


def _from_arrow(given: pa.Array, name: str, to: Type) -> pa.Array:
    """The core's cast names no row, so the first that it refuses is found by halving."""
    try:
        return cast_column(given, to, name)
    except InvalidInput as error:
        reason = str(error)
    low, high = 0, len(given)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            cast_column(given[low:middle], to, name)
            low = middle
        except InvalidInput as error:
            high, reason = middle, str(error)
    raise tk.BadRow(low, reason.replace(f"column {name!r} is", "it is", 1).rstrip("."))
