"""Aggregates whose result is one of their inputs."""

import numpy as np
import pyarrow as pa

from storage_core.format.options import Options
from storage_core.merge.arrays import LOWEST, ranks, take_or_null
from storage_core.merge.key_order import Indices
from storage_core.merge.steps import ADD, ADD_OLDER, Aggregate, Folded, Steps
from storage_core.types.arrays import Column, Mask, valid


class LastValue(Aggregate):
    """The newest value, null too. A retraction gives null."""

    can_retract = retracts_to_null = True

    def fold(self, values: Column, steps: Steps) -> Indices:
        return steps.newest_rows


class LastNonNull(Aggregate):
    """The newest value that is not null. Retracting such a value gives null."""

    can_retract = retracts_to_null = True

    def associative(self, *, retractions: bool, reordered: bool) -> bool:
        return not reordered and (self.ignores_retractions or not retractions)

    def fold(self, values: Column, steps: Steps) -> Indices:
        if steps.only_adds and not values.null_count:
            return steps.newest_rows
        present = valid(values)
        given = present.take(steps.rows)
        if steps.only_adds:
            return steps.rows_of(steps.last(given))
        older = steps.actions == ADD_OLDER
        written = steps.last(given & ~older)
        rows = steps.rows_of(written)
        # An older value only fills a gap.
        fillers = steps.first(given & older & (np.arange(len(given)) > written[steps.keys]))
        return np.where((rows >= 0) & present[rows], rows, steps.rows_of(fillers))


class FirstValue(Aggregate):
    """The oldest value, null too.

    As in Java, the function remembers that it has chosen, and from then on every ADD_OLDER
    replaces its choice.
    """

    def fold(self, values: Column, steps: Steps) -> Indices:
        choice = steps.first(self.can_choose(values, steps))
        if steps.only_adds:
            return steps.rows_of(choice)
        chooses = np.arange(len(steps.keys)) == choice[steps.keys]
        writes = np.where(chooses, steps.actions == ADD, steps.actions != ADD)
        return steps.rows_of(steps.last(writes))

    def can_choose(self, values: Column, steps: Steps) -> Mask:
        """The steps at which the function chooses, if it has not yet."""
        return np.ones(len(steps.keys), np.bool_)


class FirstNonNull(FirstValue):
    """The oldest value that is not null."""

    def can_choose(self, values: Column, steps: Steps) -> Mask:
        given = valid(values)[steps.rows]
        adds = steps.actions == ADD
        choosing: Mask = given & adds
        # Until the choice only the other actions write, and an ADD_OLDER chooses what the last of them left.
        others = np.flatnonzero(~adds)
        before, at = others[:-1], others[1:]
        choosing[at] = (
            (steps.actions[at] == ADD_OLDER) & (steps.keys[at] == steps.keys[before]) & given[before]
        )
        return choosing


class Extreme(Aggregate):
    """`max` and `min`; and `bool_or` and `bool_and`, which are the same for booleans."""

    def configure(self, options: Options) -> None:
        kind = self.field.type
        if self.name.startswith("bool_"):
            self.require(kind.kind == "BOOLEAN", "a BOOLEAN")
        else:
            self.require(kind.ordered and kind.kind != "BOOLEAN", "a number, a time, text or bytes")
        self.highest = self.name in ("max", "bool_or")

    def associative(self, *, retractions: bool, reordered: bool) -> bool:
        return True

    def fold(self, values: Column, steps: Steps) -> Folded:
        steps = steps.with_values(values)
        if not pa.types.is_primitive(values.type):
            return self._by_grouping(values, steps)
        rank = ranks([values], steps.rows)
        if not self.highest:
            rank = ~rank
        best = np.full(steps.count, LOWEST)
        np.maximum.at(best, steps.keys, rank)
        return steps.rows_of(steps.last(rank == best[steps.keys]))

    def _by_grouping(self, values: Column, steps: Steps) -> pa.Array:
        function = "max" if self.highest else "min"
        pairs = pa.table({"key": steps.keys, "value": values.take(steps.rows)})
        groups = pairs.group_by("key", use_threads=False).aggregate([("value", function)])
        positions = np.full(steps.count, -1)
        positions[groups["key"].to_numpy()] = np.arange(groups.num_rows)
        return take_or_null(groups[f"value_{function}"], positions)
