"""The base of the engines that build a key's row column by column, and the `aggregation` engine."""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from storage_core.errors import InvalidInput
from storage_core.format.schema import DELETE, INSERT, KIND, TableSchema
from storage_core.merge.arrays import take_or_null
from storage_core.merge.engine import kinds_of, retracts, taken
from storage_core.merge.functions import LAST_NON_NULL, LAST_VALUE, aggregate_for, chosen_function
from storage_core.merge.key_order import Indices, group_ends
from storage_core.merge.steps import RETRACT, Aggregate, Folded, Steps, null_refused
from storage_core.types.arrays import Column, Mask, bounds_of, valid
from storage_core.types.values import contiguous

Kinds = NDArray[np.int8]


class Folding:
    """An engine that folds each column that is not part of the primary key or the partition."""

    def __init__(self, schema: TableSchema) -> None:
        fixed = {*schema.primary_key, *schema.partition_by}
        self.fields = {field.name: field for field in schema.fields if field.name not in fixed}
        self.ordering = schema.options.sequence_field
        self.sequenced = bool(self.ordering)
        self.aggregates: dict[str, Aggregate] = {}
        self.removes = False  # whether every -D removes its row

    def removals(self, rows: pa.Table, records: Steps, kinds: Kinds) -> Mask:
        """Which of the records, given as to `plan`, remove their row."""
        removing: Mask = (kinds == DELETE) & self.removes
        return removing

    def check_records(self, records: pa.Table, *, replaced: bool = False) -> None:
        """As `Engine.check_records`. Retractions that are `replaced` at once may clear a NOT NULL column."""
        raise NotImplementedError

    def plan(self, rows: pa.Table, records: Steps, kinds: Kinds) -> tuple[Mapping[str, Steps], Mask]:
        """The steps of each column in `rows`, and which keys end up deleted.

        `records` has an ADD for each record of the keys that have several, and `kinds` are theirs.
        """
        raise NotImplementedError

    def merge(self, rows: pa.Table, order: Indices, starts: Indices) -> pa.Table:
        ends = group_ends(starts, len(order))
        last, sizes = order[ends - 1], ends - starts
        several = np.flatnonzero(sizes > 1)
        if not len(several):
            return taken(rows, last)
        positions = order if len(several) == len(starts) else order[np.repeat(sizes > 1, sizes)]
        records = Steps.adding(positions, bounds_of(sizes[several])[:-1])
        kinds = kinds_of(rows)
        steps, deleted = self.plan(rows, records, kinds[positions])
        merged_kinds = kinds[last]
        merged_kinds[several] = np.where(deleted, DELETE, INSERT)

        def merged(name: str) -> Column:
            if name == KIND:
                return pa.array(merged_kinds)
            if name not in self.aggregates:
                return rows[name].take(last)
            values = contiguous(rows[name])
            column = _placed(self.aggregates[name].apply(values, steps[name]), values, last, several)
            if column.null_count and not self.fields[name].type.nullable:
                # Without a retraction, only a sequence group that no record spoke of is null.
                cleared = (records.last(retracts(kinds[positions])) >= 0) & ~deleted
                if (cleared & ~valid(column)[several]).any():
                    raise null_refused(self.fields[name])
                return pc.if_else(column.is_valid(), column, values.take(last))
            return column

        return pa.Table.from_arrays([merged(name) for name in rows.column_names], schema=rows.schema)


class Aggregation(Folding):
    """Every column has an aggregate function. Retractions take values back, and the row stays."""

    def __init__(self, schema: TableSchema) -> None:
        super().__init__(schema)
        options = schema.options
        self.removes = options.aggregation_remove_on_delete
        for name, field in self.fields.items():
            function = LAST_VALUE if name in options.sequence_field else chosen_function(options, name)
            aggregate = aggregate_for(LAST_NON_NULL if function is None else function, field, options)
            if self.removes and aggregate.ignores_retractions:
                raise InvalidInput(
                    f"the options 'aggregation.remove-record-on-delete' and 'fields.{name}.ignore-retract' "
                    "contradict each other. Remove one."
                )
            self.aggregates[name] = aggregate

    def also_needs(self, columns: Collection[str]) -> set[str]:
        return set()

    def check_kinds(self, kinds: Kinds) -> None:
        if self._retracting(kinds).any():
            for aggregate in self.aggregates.values():
                if not (aggregate.can_retract or aggregate.ignores_retractions):
                    raise aggregate.no_retraction()

    def check_records(self, records: pa.Table, *, replaced: bool = False) -> None:
        retracting = self._retracting(kinds_of(records))
        for name, aggregate in self.aggregates.items():
            aggregate.check(records[name], retracting)
            aggregate.check_not_cleared(retracting & (not replaced))

    def associative(self, *, retractions: bool) -> bool:
        if retractions and (self.removes or self.sequenced):
            return False
        return all(
            aggregate.associative(retractions=retractions, reordered=self.sequenced)
            for name, aggregate in self.aggregates.items()
            if name not in self.ordering
        )

    def plan(self, rows: pa.Table, records: Steps, kinds: Kinds) -> tuple[Mapping[str, Steps], Mask]:
        steps = Steps(records.rows, records.keys, kinds & RETRACT, records.count)
        return dict.fromkeys(self.aggregates, steps), np.zeros(records.count, np.bool_)

    def merge(self, rows: pa.Table, order: Indices, starts: Indices) -> pa.Table:
        if self.removes and (removals := kinds_of(rows)[order] == DELETE).any():
            records = Steps.adding(order, starts)
            counting = records.after(removals)
            counting[group_ends(starts, len(order)) - 1] = (
                True  # a removal that nothing follows is the result
            )
            records = records.where(counting)
            order, starts = records.rows, np.flatnonzero(records.begins)
        return super().merge(rows, order, starts)

    def _retracting(self, kinds: Kinds) -> Mask:
        return retracts(kinds) & (kinds != DELETE) if self.removes else retracts(kinds)


def _placed(folded: Folded, values: pa.Array, last: Indices, several: Indices) -> pa.Array:
    """Every key's value: what was folded for those at `several`, and the lone record's for the rest."""
    picked = isinstance(folded, np.ndarray)
    if len(several) == len(last):
        return take_or_null(values, folded) if picked else folded
    positions = last.copy()
    positions[several] = folded if picked else np.arange(len(values), len(values) + len(several))
    return take_or_null(values if picked else pa.concat_arrays([values, folded]), positions)
