"""Storing -U and -D records so that the rows do not depend on where writes end or when compactions come."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from storage_core.format.schema import DELETE, INSERT, KIND, KIND_FIELD, UPDATE_BEFORE, TableSchema
from storage_core.merge.aggregation import Aggregation, Folding, Kinds
from storage_core.merge.arrays import filled, take_or_null
from storage_core.merge.engine import Engine, kinds_of, retracts, without_retractions
from storage_core.merge.engines import arithmetic_of, engine_for
from storage_core.merge.key_order import Indices, group_starts
from storage_core.merge.partial import PartialUpdate
from storage_core.merge.steps import Steps
from storage_core.types.arrays import Mask
from storage_core.types.dictionaries import all_spelled


def remembers_retractions(schema: TableSchema) -> bool:
    """Whether a retraction can matter to later records, even once its key has no row."""
    engine = engine_for(schema)
    return bool(schema.options.sequence_field or isinstance(engine, Aggregation) or _sequences(engine))


def with_tombstones(records: pa.Table, schema: TableSchema, engine: Engine) -> pa.Table:
    """What to keep of merged records that have no older ones: the rows, and what later records must meet.

    Of a deleted row that is only its key and its sequences.
    """
    kinds = kinds_of(records)
    if not retracts(kinds).any() or not remembers_retractions(schema):
        return without_retractions(records)
    gone = (kinds == DELETE) & engine.removes if isinstance(engine, Aggregation) else retracts(kinds)
    if isinstance(engine, Aggregation) and not engine.sequenced:
        return records.filter(~gone)
    return _blanked(all_spelled(records), gone, _values(schema, _sequences(engine)), schema)


def write_runs(records: pa.Table, schema: TableSchema, engine: Engine) -> list[pa.Table]:
    """A write's records, which are in order, as sorted runs to store, oldest first.

    That is one merged record for each key, unless a retraction has to reach the stored row. It then stands
    in a run of its own, between those of the records before and after it.
    """
    kinds = kinds_of(records)
    engine.check_kinds(kinds)
    starts, merged = group_starts([records[name] for name in schema.primary_key]), records
    if len(starts) < records.num_rows:
        records = records.combine_chunks()
        merged = engine.merge(records, np.arange(records.num_rows), starts)
    engine.check_records(merged)
    if not isinstance(engine, Folding) or engine.associative(retractions=True):
        return [merged]
    apart = np.zeros(len(kinds), np.bool_)
    for name, aggregate in engine.aggregates.items():
        apart |= aggregate.deleting(records[name])
    if not (retracts(kinds).any() or apart.any()):
        return [merged]
    engine.check_records(records.filter(retracts(kinds)), replaced=True)
    keys = Steps.adding(np.arange(records.num_rows), starts)
    removal = engine.removals(records, keys, kinds)
    # The stored sequence decides whether a group's -D removes the row. If the last does not, none does,
    # unless another group's has set the sequence back.
    if not isinstance(engine, PartialUpdate) or sum(group.removes for group in engine.groups) < 2:
        removal = keys.rows == keys.last(removal)[keys.keys]
    alone = keys.begins & _ends(keys)
    records = _as_kinds(records, np.where(retracts(kinds) & ~removal & ~alone, UPDATE_BEFORE, kinds))
    if not len((stretches := _stretches(engine, keys, kinds, removal, apart | removal)).rows):
        return []
    parts = [
        _retractions(records, schema, engine, stretches, removal),
        _additions(records, engine, stretches),
    ]
    numbers = np.concatenate([numbers for _, numbers in parts])
    order = np.argsort(numbers, kind="stable")
    owners = keys.keys[stretches.rows[stretches.begins]][numbers[order]]
    runs = np.arange(len(owners)) - np.searchsorted(owners, owners)
    stored = pa.concat_tables(part for part, _ in parts).take(order[np.argsort(runs, kind="stable")])
    sizes = np.bincount(runs)
    return [stored.slice(end - size, size) for end, size in zip(sizes.cumsum(), sizes, strict=True)]


def _stretches(engine: Folding, keys: Steps, kinds: Kinds, removal: Mask, apart: Mask) -> Steps:
    """The records that count, in stretches that act as their retractions followed by their merged record."""
    retracting = retracts(kinds)
    begins = keys.begins | apart | np.roll(apart, 1)
    if any(each.retracts_in_turn and not each.ignores_retractions for each in engine.aggregates.values()):
        begins |= retracting
    trailing = Steps.adding(keys.rows, np.flatnonzero(begins)).after(~retracting)
    begins |= trailing & (~np.roll(trailing, 1) | _ends(keys))  # two retractions make a row, and one does not
    counting = keys.after(removal) | removal | (not engine.removes)
    if isinstance(engine, PartialUpdate) and not engine.groups:  # which skips -U
        counting &= ~retracting | removal
    return Steps.adding(keys.rows[counting], group_starts([pa.array(begins.cumsum()[counting])]))


def _additions(records: pa.Table, engine: Folding, stretches: Steps) -> tuple[pa.Table, Indices]:
    """Each stretch merged from its first addition on, and its number."""
    return _merged(
        records, engine, stretches.where(stretches.since(~retracts(kinds_of(records))[stretches.rows]))
    )


def _retractions(
    records: pa.Table, schema: TableSchema, engine: Folding, stretches: Steps, removal: Mask
) -> tuple[pa.Table, Indices]:
    """All that each stretch takes back as one retraction, and its number."""
    kinds = kinds_of(records)
    retracting = retracts(kinds)[stretches.rows]
    inner = np.zeros(records.num_rows, np.bool_)
    inner[stretches.rows] = stretches.since(~retracting)
    for total in arithmetic_of(engine):  # the merged additions are net of the retractions among them
        records = _blanked(records, inner | total.ignores_retractions, [total.field.name], schema)
    steps = stretches.where(retracting)
    merged, numbers = _merged(_as_kinds(records, np.full(len(kinds), INSERT)), engine, steps)
    last = steps.rows[_ends(steps)]
    # Java lets the next record start from a retraction's values, so those that mean nothing are left out.
    if isinstance(engine, PartialUpdate):
        meant = [*_sequences(engine), *(name for group in engine.groups for name in group.aggregated)]
        merged = _blanked(merged, np.ones(len(last), np.bool_), _values(schema, meant), schema)
    else:
        merged = _blanked(merged, removal[last], _values(schema, ()), schema)
    return _as_kinds(merged, kinds[last]), numbers


def _merged(records: pa.Table, engine: Folding, steps: Steps) -> tuple[pa.Table, Indices]:
    if not len(steps.rows):
        return records.slice(0, 0), steps.keys
    return engine.merge(records, steps.rows, np.flatnonzero(steps.begins)), steps.keys[steps.begins]


def _ends(steps: Steps) -> Mask:
    return np.roll(steps.begins, -1)


def _sequences(engine: Engine) -> list[str]:
    groups = engine.groups if isinstance(engine, PartialUpdate) else ()
    return [name for group in groups for name in group.sequence]


def _values(schema: TableSchema, but: Iterable[str]) -> list[str]:
    kept = {*schema.primary_key, *schema.partition_by, *schema.options.sequence_field, *but}
    return [name for name in schema.by_name if name not in kept]


def _blanked(records: pa.Table, which: Mask, names: Iterable[str], schema: TableSchema) -> pa.Table:
    positions = np.where(which, -1, np.arange(len(which)))
    for name in names if which.any() else ():
        values, kind = take_or_null(records[name], positions), schema.by_name[name].type
        at = records.schema.get_field_index(name)
        records = records.set_column(at, records.field(at), values if kind.nullable else filled(values, kind))
    return records


def _as_kinds(records: pa.Table, kinds: np.ndarray) -> pa.Table:
    at = records.schema.get_field_index(KIND)
    return records.set_column(at, KIND_FIELD.arrow, pa.array(kinds.astype(np.int8)))
