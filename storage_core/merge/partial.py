"""The `partial-update` engine."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from storage_core.errors import InvalidInput, suggest
from storage_core.format.option_values import names
from storage_core.format.options import Options
from storage_core.format.schema import DELETE, TableSchema
from storage_core.merge.aggregation import Folding, Kinds
from storage_core.merge.arrays import LOWEST, ranks
from storage_core.merge.engine import kinds_of, retracts
from storage_core.merge.functions import LAST_NON_NULL, LAST_VALUE, aggregate_for, chosen_function
from storage_core.merge.key_order import Indices
from storage_core.merge.steps import ADD_OLDER, RETRACT, Steps
from storage_core.types.arrays import Mask, valid

_REMOVE_ON_DELETE = Options.partial_remove_on_delete.key
_REMOVE_ON_GROUP = Options.partial_remove_on_group.key
_NO_OPTIONS = Options({})


@dataclass(frozen=True)
class Group:
    """Columns that a record changes only if its `sequence` is not older than the one held.

    `aggregated` columns take older records too. With `removes`, a -D that is not older removes the row.
    """

    sequence: tuple[str, ...]
    plain: tuple[str, ...]
    aggregated: tuple[str, ...]
    removes: bool

    @property
    def columns(self) -> tuple[str, ...]:
        """Every column of the group."""
        return (*self.sequence, *self.plain, *self.aggregated)

    def addressed(self, rows: pa.Table) -> Mask:
        """Which rows speak of this group: those whose sequence is not all null."""
        mask: Mask = np.logical_or.reduce([valid(rows[name]) for name in self.sequence])
        return mask


class PartialUpdate(Folding):
    """Values that are not null overwrite, and sequence groups are replaced as a whole."""

    def __init__(self, schema: TableSchema) -> None:
        super().__init__(schema)
        options = schema.options
        self.groups = _groups(schema)
        self.ignores_deletes = options.ignore_delete
        self.removes = options.partial_remove_on_delete
        self._check_removal(options)
        for group in self.groups:
            for name in (*group.sequence, *group.plain):
                self.aggregates[name] = aggregate_for(LAST_VALUE, self.fields[name], _NO_OPTIONS)
            for name in group.aggregated:
                function = chosen_function(options, name) or ""
                self.aggregates[name] = aggregate_for(function, self.fields[name], options)
        self.ungrouped = [name for name in self.fields if name not in self.aggregates]
        for name in self.ungrouped:
            if (other := chosen_function(options, name)) not in (None, LAST_NON_NULL):
                raise InvalidInput(
                    f"column {name!r}: in a partial-update table the aggregate {other} needs a sequence "
                    "group. List the column in a 'fields.<column>.sequence-group', or use the engine "
                    "'aggregation'."
                )
            self.aggregates[name] = aggregate_for(LAST_NON_NULL, self.fields[name], _NO_OPTIONS)

    def _check_removal(self, options: Options) -> None:
        by_group = options.partial_remove_on_group
        for first, second, both in (
            (_REMOVE_ON_DELETE, "ignore-delete", self.removes and self.ignores_deletes),
            (_REMOVE_ON_GROUP, "ignore-delete", by_group and self.ignores_deletes),
        ):
            if both:
                raise InvalidInput(f"the options {first!r} and {second!r} contradict each other. Remove one.")
        if self.removes and self.groups:
            raise InvalidInput(
                f"option {_REMOVE_ON_DELETE!r} does not go with sequence groups. Use {_REMOVE_ON_GROUP!r}."
            )
        sequences = [name for group in self.groups for name in group.sequence]
        for name in by_group:
            if name not in sequences:
                raise InvalidInput(
                    f"option {_REMOVE_ON_GROUP!r} names {name!r}, which is not the sequence column of a "
                    f"group. {suggest(name, sequences)}"
                )

    def also_needs(self, columns: Collection[str]) -> set[str]:
        wanted = set(columns)
        needed = (group for group in self.groups if group.removes or not wanted.isdisjoint(group.columns))
        return {name for group in needed for name in group.sequence} - wanted

    def check_kinds(self, kinds: Kinds) -> None:
        if not (self.groups or self.removes or self.ignores_deletes) and retracts(kinds).any():
            raise InvalidInput(
                "a partial-update table cannot take -U or -D rows. Create it with 'ignore-delete' to discard "
                f"them, with {_REMOVE_ON_DELETE!r} to let -D remove the row, or with sequence groups to let "
                "them clear a group."
            )

    def check_records(self, records: pa.Table, *, replaced: bool = False) -> None:
        kinds = kinds_of(records)
        self.check_kinds(kinds)
        for group in self.groups:
            retracted = retracts(kinds) & group.addressed(records)
            for name in group.aggregated:
                self.aggregates[name].check(records[name], retracted)
                self.aggregates[name].check_not_cleared(retracted & (not replaced))
            # A -D of a removing group either removes the row or is too old to clear anything.
            clearing = retracted & (kinds != DELETE) if group.removes else retracted
            for name in group.plain:
                self.aggregates[name].check_not_cleared(clearing & (not replaced))

    def associative(self, *, retractions: bool) -> bool:
        if retractions or self.sequenced:
            return False
        aggregated = (self.aggregates[name] for group in self.groups for name in group.aggregated)
        return all(aggregate.associative(retractions=False, reordered=True) for aggregate in aggregated)

    def removals(self, rows: pa.Table, records: Steps, kinds: Kinds) -> Mask:
        if self.removes:
            return super().removals(rows, records, kinds)
        deletes = kinds == DELETE
        removing = [group for group in self.groups if group.removes and deletes.any()]
        return _removals([_Versions(group, rows, records, self._heard(kinds)) for group in removing], deletes)

    def plan(self, rows: pa.Table, records: Steps, kinds: Kinds) -> tuple[Mapping[str, Steps], Mask]:
        self.check_kinds(kinds)
        present, retracting = set(rows.column_names), retracts(kinds)
        removals = self.removals(rows, records, kinds)
        # While a key has no row, its records change nothing but its sequences.
        counting = living = ~retracting
        deleted = np.zeros(records.count, np.bool_)
        if retracting.any():
            counting = records.after(removals)
            living = records.since(counting & ~retracting)
            deleted = records.last(living) < 0
        last_removal = removals & np.append(counting[1:] | records.begins[1:], True)

        steps = dict.fromkeys(self.ungrouped, records.where(living & ~retracting))
        for name in set(self.ordering).intersection(self.ungrouped):
            steps[name] = records.where((living & ~retracting) | (last_removal & deleted[records.keys]))
        for group in (group for group in self.groups if present.issuperset(group.sequence)):
            version = _Versions(group, rows, records, self._heard(kinds))
            current, actions = version.current(removals), kinds & RETRACT
            newest = version.addressed & current
            steps |= dict.fromkeys(group.sequence, records.where((counting & newest) | last_removal))
            steps |= dict.fromkeys(group.plain, records.acting(living & newest, actions))
            if not present.isdisjoint(group.aggregated):
                actions = np.where(current | retracting, actions, ADD_OLDER)
                steps |= dict.fromkeys(group.aggregated, records.acting(living & version.addressed, actions))
        return steps, deleted

    def _heard(self, kinds: Kinds) -> Mask:
        return ~retracts(kinds) | (not self.ignores_deletes)


class _Versions:
    """One group's sequence in each record."""

    def __init__(self, group: Group, rows: pa.Table, records: Steps, heard: Mask) -> None:
        self.begins = records.begins
        self.addressed = group.addressed(rows)[records.rows] & heard
        self.rank = ranks([rows[name] for name in group.sequence], records.rows)
        if not heard.all():
            self.rank = np.where(heard, self.rank, LOWEST)

    def current(self, removals: Mask) -> Mask:
        """Which records are not older than what their key holds. A removal replaces that with its own."""
        held = _running_max(self.rank, self.begins | removals)
        current = self.begins.copy()
        current[1:] |= self.rank[1:] >= held[:-1]
        return current


def _removals(versions: list[_Versions], deletes: Mask) -> Mask:
    """Which -D records remove their row.

    A removal by one group can set another group's sequence back, and so let a later -D through. Each round
    settles at least the next such record of every key; with one group, the first round settles all.
    """
    removals = np.zeros(len(deletes), np.bool_)
    while versions and deletes.any():
        found = deletes & np.logical_or.reduce([v.addressed & v.current(removals) for v in versions])
        if np.array_equal(found, removals):
            break
        removals = found
    return removals


def _running_max(numbers: Indices, begins: Mask) -> Indices:
    """The highest number so far in each stretch. Every pass doubles how far back a position has looked."""
    highest, open_ended, reach = numbers.copy(), ~begins, 1
    while open_ended.any():
        earlier = np.where(open_ended[reach:], highest[:-reach], LOWEST)
        np.maximum(highest[reach:], earlier, out=highest[reach:])
        open_ended[reach:] = open_ended[reach:] & open_ended[:-reach]
        reach *= 2
    return highest


def _groups(schema: TableSchema) -> list[Group]:
    options = schema.options
    groups, owners = [], dict[str, str]()
    for key in options.raw:
        setting, spelled = Options.find(key) or (None, "")
        if setting is not Options.sequence_group:
            continue
        sequence = tuple(dict.fromkeys(names(spelled)))
        members = [name for name in Options.sequence_group.value(options, spelled) if name not in sequence]
        if not sequence:
            raise InvalidInput(f"option {key!r} names no sequence column.")
        for name in (*sequence, *members):
            if name not in schema.by_name:
                raise InvalidInput(
                    f"option {key!r}: there is no column {name!r}. {suggest(name, schema.by_name)}"
                )
            if name in (*schema.primary_key, *schema.partition_by):
                raise InvalidInput(
                    f"option {key!r}: the key or partition column {name!r} cannot be in a group."
                )
            if name in owners:
                raise InvalidInput(f"option {key!r}: column {name!r} is already in {owners[name]!r}.")
            if name in sequence and not schema.by_name[name].type.ordered:
                raise InvalidInput(f"option {key!r}: {schema.by_name[name].type} values have no order.")
            owners[name] = key
        aggregated = tuple(name for name in members if chosen_function(options, name) is not None)
        plain = tuple(name for name in members if name not in aggregated)
        removes = not set(sequence).isdisjoint(options.partial_remove_on_group)
        groups.append(Group(sequence, plain, aggregated, removes))
    return groups
