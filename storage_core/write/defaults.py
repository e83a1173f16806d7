"""Column defaults in tables that build a row from several records, where only a new row takes them."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from storage_core.format.literals import default_of
from storage_core.format.schema import SEQUENCE, TableSchema
from storage_core.lsm.reader import BucketReader, merge_order
from storage_core.merge.aggregation import Folding
from storage_core.merge.arrays import take_or_null
from storage_core.merge.engine import kinds_of, retracts
from storage_core.merge.engines import keeps_whole_rows
from storage_core.merge.key_order import group_starts
from storage_core.merge.partial import Group, PartialUpdate
from storage_core.merge.steps import Steps
from storage_core.types.arrays import mask_of
from storage_core.types.datatypes import Field
from storage_core.types.values import contiguous

# Which columns of a record hold their default only because it did not name them, as ",3,7," by field id.
UNNAMED = "_lakehouse_unnamed"


def conditional_defaults(schema: TableSchema) -> list[Field]:
    """The columns whose default waits for a look at the stored row. Those that place a record cannot."""
    if keeps_whole_rows(schema):
        return []
    options = schema.options
    placing = {*schema.primary_key, *schema.partition_by, *options.sequence_field, options.rowkind_field}
    return [field for field in schema.fields if field.default is not None and field.name not in placing]


def unnamed(fields: Collection[Field], count: int) -> pa.Array:
    """The UNNAMED column of records that lack these fields."""
    text = "".join(f"{field.id}," for field in fields)
    return pa.repeat(pa.scalar(f",{text}" if text else None, pa.string()), count)


def with_defaults_settled(records: pa.Table, reader: BucketReader) -> pa.Table:
    """Some of a bucket's new records, in order, with a default left only in the one that begins a row."""
    schema, engine, fields = reader.schema, reader.engine, conditional_defaults(reader.schema)
    assert isinstance(engine, Folding)
    groups: list[Group] = engine.groups if isinstance(engine, PartialUpdate) else []
    group_of = {name: group for group in groups for name in (*group.plain, *group.aggregated)}
    names = reader.merge_columns([field.name for field in fields])
    keys = records.select(schema.key).take(group_starts([records[name] for name in schema.key]))
    stored = reader.probe(keys, [*names, SEQUENCE])
    stored = (reader.merge(stored) if stored.num_rows else stored).select(names)
    given = pa.concat_tables([stored, records.select(names).cast(stored.schema)])
    lacking = {
        field.name: np.append(
            np.zeros(stored.num_rows, np.bool_),
            mask_of(pc.match_substring(records[UNNAMED], f",{field.id},")),
        )
        for field in fields
    }
    own = np.arange(given.num_rows)
    both = {name: given[name] for name in names}
    both |= {name: take_or_null(given[name], np.where(mask, -1, own)) for name, mask in lacking.items()}

    order = merge_order(given, schema, None, runs=True)
    steps = Steps.adding(order, group_starts([given[name] for name in schema.key], order))
    kinds = kinds_of(given)[order]
    living = ~retracts(kinds) & steps.after(engine.removals(pa.table(both), steps, kinds))
    for field in sorted(fields, key=lambda field: field.name in group_of):  # a group's sequence comes first
        # A sequence group's columns begin with the first record that speaks of the group.
        group = group_of.get(field.name)
        speaking = living & group.addressed(pa.table(both))[order] if group else living
        first = steps.first(speaking)
        first = first[(first >= 0) & (steps.first(speaking & (order < stored.num_rows)) < 0)]
        absent = lacking[field.name].copy()
        absent[order[first]] = False
        values, sources = contiguous(given[field.name]), np.where(absent, -1, own)
        if not field.type.nullable:  # its files cannot say that a record has no value
            if (neutral := engine.aggregates[field.name].neutral) is not None:
                values = pa.concat_arrays([values, pa.repeat(default_of(replace(field, default=neutral)), 1)])
                sources[absent] = given.num_rows
            else:
                held = np.maximum.accumulate(np.where((speaking & ~absent[order]) | steps.begins, own, 0))
                sources[order] = np.where(absent[order], order[held], order)
        both[field.name] = take_or_null(values, sources)
        at = records.schema.get_field_index(field.name)
        records = records.set_column(at, records.field(at), both[field.name][stored.num_rows :])
    return records
