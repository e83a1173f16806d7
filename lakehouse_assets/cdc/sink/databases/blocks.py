"""Decoded changes whose columns are named by field id, so that a rename before their commit costs nothing."""

import numpy as np
import pyarrow as pa

from lakehouse_assets.cdc.changes import order
from lakehouse_assets.cdc.sink.databases.layout import FeedLayout
from lakehouse_assets.cdc.sink.databases.mirror import MustReload
from storage_core.format.schema import (
    TableSchema,
)

ARRIVAL, TIME, _LOG = order.STAMP


def numbered(events: pa.Table, layout: FeedLayout) -> pa.Table:
    """Shaped changes as a block."""
    names = {order.OP: order.OP, ARRIVAL: ARRIVAL}
    for name, stored in layout.fields.items():
        names |= {name: str(stored.id), order.UNCHANGED + name.casefold(): f"{order.UNCHANGED}{stored.id}"}
    return pa.table({names[name]: events[name] for name in events.column_names if name in names})


def widened(block: pa.Table, schema: TableSchema) -> pa.Table:
    """A block with the types that the table has now."""
    types = {str(field.id): field.type.arrow for field in schema.fields}
    try:
        return block.cast(pa.schema([(it.name, types.get(it.name, it.type)) for it in block.schema]))
    except pa.ArrowInvalid:
        raise MustReload("a column became DOUBLE, which would round a value that was on its way") from None


def named(block: pa.Table, schema: TableSchema) -> pa.Table:
    """A block with every column of the table, and the stamps that `sink.toast` expects."""
    block, zeros = widened(block, schema), np.zeros(len(block), np.int64)
    columns = {order.OP: block[order.OP], ARRIVAL: block[ARRIVAL], TIME: zeros, _LOG: zeros}
    has = set(block.column_names)
    for stored in schema.fields:
        number = str(stored.id)
        columns[stored.name] = block[number] if number in has else pa.nulls(len(block), stored.type.arrow)
        if order.UNCHANGED + number in has:
            columns[order.UNCHANGED + stored.name.casefold()] = block[order.UNCHANGED + number]
    return pa.table(columns)
