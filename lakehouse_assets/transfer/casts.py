"""A block's values as those of a table's columns. What a column cannot hold is refused by its line."""

from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.text import cells as texts
from lakehouse_assets.text import numbers, output, values
from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.columns import TypedColumn
from lakehouse_assets.transfer.blocks import Block
from lakehouse_assets.transfer.moments import Moments
from storage_core.errors import InvalidInput
from storage_core.types.datatypes import (
    BINARIES,
    BYTES,
    FLOATS,
    INTEGERS,
    MAX_LENGTH,
    TEXTS,
    TIMESTAMPS,
    Type,
    is_any_text,
)
from storage_core.write.casts import cast_column

_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_SPACES = " \t\xa0\u202f"


def cast(block: Block, name: str, to: Type, dates: Moments) -> pa.Array:
    """One column of a block."""
    given, to = block.columns[name], BYTES if to.kind == "BLOB" else replace(to, nullable=True)
    if block.spelling == "json":
        return _from_json(_with_nulls(block, name) if to.kind == "VARIANT" else given, to, dates)
    if pa.types.is_dictionary(given.type):
        given = given.dictionary_decode()
    if block.spelling == "text" or (is_any_text(given.type) and to.kind not in BINARIES):
        return _from_text(given.cast(pa.string()), to, block.figures or texts.Figures(), dates)
    if to.kind == "TIMESTAMP_LTZ" and pa.types.is_timestamp(given.type) and not given.type.tz:
        return dates.read(given.cast(pa.string()), to)
    if to.kind in TEXTS and (pa.types.is_primitive(given.type) or pa.types.is_decimal(given.type)):
        return _from_text(output.texts(given), to, texts.Figures(), dates)
    return _from_arrow(given, name, to)


def given_texts(cells: pa.Array) -> pa.Array:
    """Texts without the spaces around them, and null for those that say that there is no value."""
    trimmed = pc.utf8_trim(cells, _SPACES)
    return tk.only(trimmed, ~tk.mask(pc.is_in(pc.ascii_lower(trimmed), texts.MISSING)))


def _from_text(cells: pa.Array, to: Type, figures: texts.Figures, dates: Moments) -> pa.Array:
    if to.kind in TEXTS and to.size == MAX_LENGTH:
        return cells
    if to.kind in (*TEXTS, *BINARIES):  # "None" is base64 too
        return values.read(texts.quoted(cells), None, to)
    if to.kind == "VARIANT":
        return values.read(tk.only(cells, ~tk.mask(pc.equal(cells, ""))), None, to)
    if to.kind in ("DATE", *TIMESTAMPS):
        return dates.read(given_texts(cells), to)
    if to.kind in INTEGERS and pc.all(pc.ascii_is_decimal(cells)).as_py():
        return numbers.integers(cells, to)
    tokens = texts.respell("", texts.quoted(cells), TypedColumn("", to, "declared"), figures).tokens
    return values.read(tokens, None, to)


def _from_json(tokens: pa.Array, to: Type, dates: Moments) -> pa.Array:
    is_text = tk.kinds(tokens) == tk.TEXT
    if to.kind not in ("DATE", *TIMESTAMPS, *INTEGERS, *FLOATS, "DECIMAL", "BOOLEAN") or not is_text.any():
        return values.read(tokens, None, to)
    spelled = _from_text(tk.unquoted(tk.only(tokens, is_text)), to, texts.Figures(), dates)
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
