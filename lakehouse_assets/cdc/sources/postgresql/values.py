"""PostgreSQL's text for a value, as Arrow. The load and the log both give it, so they cannot differ."""

import binascii
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.cdc.changes import unfit
from lakehouse_assets.cdc.sources.database import Reading, SourceColumn
from lakehouse_assets.cdc.sources.postgresql.catalog import NUMBER, UNPADDED
from storage_core.errors import InvalidInput
from storage_core.types.datatypes import FLOATS, TEXTS, Type
from storage_core.types.parser import parse_type

MAX_ROW_BYTES = 256 << 20

# Stand-ins within an array's text, which can hold no zero byte.
_BACKSLASH, _QUOTE, _SEPARATOR = "\0b", "\0q", "\0s"

_type_of = lru_cache(maxsize=1024)(parse_type)


def table_of(columns: Iterable[tuple[SourceColumn, pa.Array]], reading: Reading) -> pa.Table:
    """Typed rows from each column's text. A column that the table holds as STRING keeps that text.

    A value that its column cannot hold is null, and its text is in a further column.
    """
    typed: dict[str, pa.Array] = {}
    for column, data in columns:
        kind = _held_as(column, reading.types.get(column.name))
        try:
            texts = data.cast(pa.string())
            values = _parsed(texts, kind, unpadded=column.native.endswith(UNPADDED))
        except (pa.ArrowInvalid, binascii.Error) as error:
            raise InvalidInput(
                f"column {column.name!r} has a value that is no {kind} ({str(error)[:200]}). "
                "Mend it in the source."
            ) from None
        typed |= unfit.with_text(column.name, values, texts)
    return pa.table(typed)


def _held_as(column: SourceColumn, held: Type | None) -> Type:
    """The type to parse into. Where ours cannot hold every numeric, the table's digits decide."""
    own = _type_of(column.type)
    if held is None:
        return own
    if held.kind in TEXTS:
        return _type_of("STRING")
    if column.native.endswith(NUMBER) and (held.kind == "ARRAY") == (own.kind == "ARRAY"):
        return held if (held.items or [held])[0].kind in ("DECIMAL", *FLOATS, *TEXTS) else own
    return own


def _parsed(texts: pa.Array, kind: Type, *, unpadded: bool = False) -> pa.Array:
    if texts.null_count == len(texts):
        return pa.nulls(len(texts), kind.arrow)
    if kind.kind == "BOOLEAN":
        return pc.equal(texts, "t")
    if kind.kind == "VARBINARY":
        return _bytes(texts)
    if kind.kind == "ARRAY":
        return _arrays(texts, kind, unpadded=unpadded)
    if kind.kind == "DECIMAL":
        return unfit.decimals(texts, kind)
    try:
        return (pc.utf8_rtrim(texts, " ") if unpadded else texts).cast(kind.arrow)
    except pa.ArrowInvalid:
        if not pa.types.is_temporal(kind.arrow):
            raise
    fits = pc.match_substring_regex(texts, r"^\d{4}-[^B]*$")  # not infinite, past the year 9999, or BC
    return pc.if_else(fits, texts, None).cast(kind.arrow)


def _arrays(texts: pa.Array, kind: Type, *, unpadded: bool) -> pa.Array:
    """Null for one that has several dimensions, does not begin at index 1, or has an unfit element."""
    flat = pc.and_not(pc.starts_with(texts, "{"), pc.starts_with(texts, "{{")).fill_null(False)
    offsets, elements = _elements(
        texts if flat.false_count == texts.null_count else pc.if_else(flat, texts, None)
    )
    values = _parsed(elements, kind.items[0], unpadded=unpadded)
    null = ~flat.to_numpy(zero_copy_only=False)
    if values.null_count > elements.null_count:
        lost = pc.indices_nonzero(pc.and_(values.is_null(), elements.is_valid())).to_numpy()
        null[offsets.to_numpy().searchsorted(lost, "right") - 1] = True
    arrays = pa.ListArray.from_arrays(offsets, values, kind.arrow, mask=pa.array(null))
    # Parquet's writer refuses a null array that has elements, and taking leaves those out.
    return arrays.take(np.arange(len(arrays))) if values.null_count > elements.null_count else arrays


def _bytes(texts: pa.Array) -> pa.Array:
    digits = pc.binary_slice(texts.cast(pa.binary()), 2, 2**31 - 1)
    _, offset_buffer, data = digits.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(digits) + 1)
    if (offsets & 1).any():
        raise pa.ArrowInvalid("an odd number of hexadecimal digits")
    values = pa.py_buffer(binascii.unhexlify(data[: int(offsets[-1])] if data else b""))
    return pa.Array.from_buffers(
        pa.binary(), len(digits), [digits.buffers()[0], pa.py_buffer(offsets >> 1), values]
    )


def _elements(texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The offsets and the elements' texts of arrays such as {1,NULL,"a \\"b\\""}."""
    inner = pc.utf8_slice_codeunits(texts, 1, -1)
    inner = pc.if_else(pc.equal(inner, ""), None, inner)
    quoted = pc.any(pc.match_substring(inner, '"')).as_py()
    if quoted:
        inner = pc.replace_substring(pc.replace_substring(inner, "\\\\", _BACKSLASH), '\\"', _QUOTE)
        inner = pc.replace_substring_regex(inner, r'("[^"]*"|[^,"]+),|("[^"]*"$)', rf"\1\2{_SEPARATOR}")
        inner = pc.replace_substring_regex(inner, r"\x00s$", "")
    lists = pc.split_pattern(inner, _SEPARATOR if quoted else ",")
    elements = pc.if_else(pc.equal(lists.values, "NULL"), None, lists.values)
    if quoted:
        elements = pc.replace_substring(pc.utf8_trim(elements, '"'), _QUOTE, '"')
        elements = pc.replace_substring(elements, _BACKSLASH, "\\")
    return lists.offsets, elements
