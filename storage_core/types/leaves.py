"""Changing the scalar values inside a column of any nesting."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from storage_core.types.datatypes import Type
from storage_core.types.values import contiguous


def map_leaves(
    column: pa.Array | pa.ChunkedArray, kind: Type, change: Callable[[pa.Array, Type], pa.Array]
) -> pa.Array:
    """The column with `change` applied to each array of scalars in it. Every inner field becomes nullable.

    `change` sees only values that are part of the column: none from beyond a slice or beneath a null.
    """
    array = contiguous(column)
    if not kind.nested:
        return change(array, kind)
    nulls = array.is_null()
    if kind.kind == "ROW":
        children = dict(zip(array.type.names, array.flatten(), strict=True))
        changed = [map_leaves(children[field.name], field.type, change) for field in kind.fields]
        return pa.StructArray.from_arrays(changed, [field.name for field in kind.fields], mask=nulls)
    is_map = kind.kind in ("MAP", "MULTISET")
    if is_map:
        array = array.view(pa.list_(array.type.field(0)))
    lengths = array.value_lengths().fill_null(0)
    offsets = pc.cumulative_sum(pa.concat_arrays([pa.array([0], lengths.type), lengths]))
    if not is_map:
        return pa.ListArray.from_arrays(
            offsets, map_leaves(array.flatten(), kind.items[0], change), mask=nulls
        )
    keys, values = (
        map_leaves(part, part_kind, change)
        for part, part_kind in zip(array.flatten().flatten(), kind.entry, strict=True)
    )
    return pa.MapArray.from_arrays(offsets, keys, values, mask=nulls)
