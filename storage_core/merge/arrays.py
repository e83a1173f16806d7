"""Small tools for Arrow arrays of any type, nested ones included."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from storage_core.merge.key_order import Indices, comparable, group_starts, sort_order
from storage_core.types.arrays import Column, Mask, bitmap, bounds_of, from_raw, raw_values, valid
from storage_core.types.datatypes import BINARIES, TEXTS, Type, is_variant
from storage_core.types.values import contiguous
from storage_core.variant_codec.binary import JSON_NULL, NO_KEYS
from storage_core.variant_codec.decoder import canonical

LOWEST = -(2**63)


def take_or_null(column: Column, positions: Indices) -> pa.Array:
    """The values at these positions; a negative one gives null."""
    return contiguous(column.take(from_raw(pa.int64(), np.ascontiguousarray(positions), positions >= 0)))


def elements(lists: pa.Array) -> tuple[pa.Array, Indices]:
    """The elements of lists, or the entries of maps, end to end; and for each, the row that holds it."""
    if pa.types.is_map(lists.type):
        lists = lists.view(pa.list_(lists.type.field(0)))
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return lists.flatten(), np.repeat(np.arange(len(lists)), lengths)


def offsets_of(owners: Indices, count: int) -> Indices:
    """The list offsets of `count` rows, given each element's row in ascending order."""
    return bounds_of(np.bincount(owners, minlength=count))


def row_codes(columns: Sequence[Column]) -> Indices:
    """One integer per row, below the number of rows and equal exactly where the rows are.

    Nulls equal each other, as do NaNs. The order of a map's entries does not count.
    """
    codes = _value_codes(columns[0])
    for column in columns[1:]:
        codes = _value_codes(pa.array(codes * len(codes) + _value_codes(column)))
    return codes


def _value_codes(column: Column) -> Indices:
    kind = column.type
    if is_variant(kind):  # equal values are encoded in many ways
        return _value_codes(canonical(column))
    if pa.types.is_struct(kind):
        return row_codes([column.is_valid(), *column.flatten()])
    if pa.types.is_nested(kind):
        return row_codes([column.is_valid(), _spelled(contiguous(column))])
    encoded = contiguous(pc.dictionary_encode(comparable(column), null_encoding="encode"))
    codes: Indices = encoded.indices.to_numpy().astype(np.int64)
    return codes


def _spelled(lists: pa.Array) -> pa.Array:
    """Each list as the bytes of its elements' codes."""
    items, owners = elements(lists)
    codes = _value_codes(items)
    if pa.types.is_map(lists.type):
        codes = codes[np.lexsort((codes, owners))]
    offsets = offsets_of(owners, len(lists)) * codes.itemsize
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(codes)]
    return pa.Array.from_buffers(pa.large_binary(), len(lists), buffers)


def lists_of(kind: pa.DataType, items: pa.Array, offsets: Indices, present: Mask) -> pa.Array:
    """Lists or maps of this type; the inverse of `elements`."""
    buffers = [bitmap(present), pa.array(offsets, pa.int32()).buffers()[1]]
    return pa.Array.from_buffers(kind, len(present), buffers, children=[items])


def ranks(columns: Sequence[Column], positions: Indices) -> Indices:
    """For the rows at these positions, integers that compare as the rows do. Null is lowest."""
    if len(columns) == 1 and pa.types.is_primitive(columns[0].type):
        column = comparable(columns[0])
        if pa.types.is_boolean(column.type):
            column = column.cast(pa.int8())
        numbers = raw_values(column, f"i{column.type.byte_width}").astype(np.int64, copy=False)
        return (np.where(valid(column), numbers, LOWEST) if column.null_count else numbers).take(positions)
    columns = [column.take(positions) for column in columns]
    order = sort_order(columns)
    rises = np.zeros(len(order), np.int64)
    rises[group_starts(columns, order)] = 1
    dense = np.empty(len(order), np.int64)
    dense[order] = np.cumsum(rises)
    return dense


def filled(values: pa.Array, kind: Type) -> pa.Array:
    """The values with a blank in place of each null, for required slots that nobody reads."""
    if not values.null_count:
        return values
    return pc.coalesce(values, pa.array([_blank(kind)], kind.arrow)[0])


def _blank(kind: Type) -> object:
    if kind.kind == "ROW":
        return {field.name: None if field.type.nullable else _blank(field.type) for field in kind.fields}
    if kind.kind == "VARIANT":
        return {"value": JSON_NULL, "metadata": NO_KEYS}
    if kind.kind == "VECTOR":
        return [_blank(kind.items[0])] * kind.size
    blanks: dict[str, object] = {
        "BOOLEAN": False,
        **dict.fromkeys(TEXTS, ""),
        **dict.fromkeys((*BINARIES, "BLOB"), b""),
    }
    return [] if kind.nested else blanks.get(kind.kind, 0)
