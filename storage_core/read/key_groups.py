"""Putting keys in the groups and the order in which buckets are searched."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from storage_core.format.binary_row import encode_row
from storage_core.format.schema import TableSchema
from storage_core.merge.key_order import Indices, group_ends, group_starts, sort_order
from storage_core.types.values import stored_row


def by_partition(rows: pa.Table, schema: TableSchema) -> Iterator[tuple[bytes, Indices | None]]:
    """Each partition that the rows belong to, with their positions in order. None stands for all of them."""
    names, types = schema.partition_by, schema.types(schema.partition_by)
    if not rows.num_rows:
        return
    columns = [rows[name] for name in names]
    if not names or len(group_starts(columns)) == 1:
        yield encode_row(stored_row(rows, names, 0), types), None
        return
    order = sort_order(columns)
    starts = group_starts(columns, order)
    for start, stop in zip(starts, group_ends(starts, len(order)), strict=True):
        yield encode_row(stored_row(rows, names, order[start]), types), order[start:stop]


def sorted_distinct(rows: pa.Table, key: Sequence[str]) -> pa.Table:
    """The different keys among some rows, in order."""
    columns = [rows[name] for name in key]
    order = sort_order(columns)
    return rows.select(key).take(order[group_starts(columns, order)]).combine_chunks()
