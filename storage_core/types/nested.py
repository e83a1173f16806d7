"""Rebuilding nested Arrow arrays around converted children."""

from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from storage_core.types.datatypes import Type
from storage_core.types.values import contiguous

Convert = Callable[[pa.Array, int], pa.Array]


def with_fields(rows: pa.Array, children: Sequence[pa.Array], target: Type) -> pa.Array:
    """A struct array with the nulls of `rows` and these children."""
    return pa.StructArray.from_arrays(
        list(map(contiguous, children)), fields=list(target.arrow), mask=_nulls(rows)
    )


def with_items(collections: pa.Array, convert: Convert, target: Type) -> pa.Array:
    """Lists or maps of the same shapes. `convert(items, i)` makes elements or keys (0), and values (1)."""
    if pa.types.is_map(collections.type):
        entry = pa.struct([collections.type.key_field, collections.type.item_field])
        collections = collections.view(pa.list_(pa.field("entries", entry, nullable=False)))
    lengths = pc.list_value_length(collections).fill_null(0).cast(pa.int32())
    offsets = pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum_checked(lengths)])
    items = collections.flatten()
    if target.kind in ("ARRAY", "VECTOR"):
        return pa.ListArray.from_arrays(
            offsets, contiguous(convert(items, 0)), target.arrow, mask=_nulls(collections)
        )
    keys, values = (contiguous(convert(items.field(i), i)) for i in range(2))
    return pa.MapArray.from_arrays(offsets, keys, values, target.arrow, mask=_nulls(collections))


def item_types(kind: Type) -> tuple[Type, ...]:
    """The types that `with_items` converts to, by index."""
    return kind.entry if kind.kind in ("MAP", "MULTISET") else kind.items


def _nulls(values: pa.Array) -> pa.Array | None:
    return values.is_null() if values.null_count else None
