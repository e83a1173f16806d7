"""Reading a file's columns as a later schema declares them. Fields are paired by id."""

import pyarrow as pa

from storage_core.errors import Unsupported
from storage_core.types.datatypes import FLOATS, INTEGERS, TEXTS, TIMESTAMPS, Type, widens
from storage_core.types.nested import item_types, with_fields, with_items
from storage_core.types.values import contiguous
from storage_core.variant_codec.shredder import assembled


def evolved(
    column: pa.Array | pa.ChunkedArray, old: Type, new: Type, name: str
) -> pa.Array | pa.ChunkedArray:
    """A column that was stored as `old`, as `new`."""
    if old == new and column.type.equals(new.arrow, check_metadata=True):
        return column
    if old.kind == new.kind == "VARIANT":
        return assembled(column)
    if not old.nested and not new.nested:
        return _scalar(column, old, new, name)
    if old.kind != new.kind:
        raise _refused(old, new, name)
    values = contiguous(column)
    if new.kind != "ROW":
        before, after = item_types(old), item_types(new)
        return with_items(values, lambda items, i: evolved(items, before[i], after[i], name), new)
    stored = {field.id: field for field in old.fields}
    children = [
        evolved(
            values.field(stored[field.id].name), stored[field.id].type, field.type, f"{name}.{field.name}"
        )
        if field.id in stored
        else pa.nulls(len(values), field.type.arrow)
        for field in new.fields
    ]
    return with_fields(values, children, new)


def same_order(old: Type, new: Type) -> bool:
    """Whether stored values of the two types compare rightly, so that bounds carry over."""
    exact = (*INTEGERS, "DECIMAL")
    return widens(old, new) and (old.arrow == new.arrow or (old.kind in exact and new.kind in exact))


def _scalar(
    column: pa.Array | pa.ChunkedArray, old: Type, new: Type, name: str
) -> pa.Array | pa.ChunkedArray:
    if old.kind in INTEGERS and new.kind == "DECIMAL":
        column = column.cast(pa.decimal128(19, 0))
    # Other engines allow more changes than we make. These few mean the same in Java and in Arrow.
    rounds = old.kind in INTEGERS and new.kind in FLOATS
    prints = old.kind in (*INTEGERS, "BOOLEAN", "DATE") and new.kind in TEXTS and new.size >= 20
    finer = old.kind == new.kind and old.kind in TIMESTAMPS and new.size >= old.size
    if not (widens(old, new) or rounds or prints or finer):
        raise _refused(old, new, name)
    return column.cast(new.arrow, safe=not rounds)


def _refused(old: Type, new: Type, name: str) -> Unsupported:
    return Unsupported(
        f"column {name!r} was changed from {old} to {new}, a cast that can alter values. "
        "Compact the table fully with the engine that changed it, or leave the column out."
    )
