"""What records do to one column of many keys, and the base of the aggregates that work it out."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from storage_core.errors import InvalidInput
from storage_core.format.options import Options
from storage_core.merge.key_order import Indices
from storage_core.types.arrays import Column, Mask, valid
from storage_core.types.datatypes import Field

# ADD aggregates a value and RETRACT takes one back. ADD_OLDER adds a value whose sequence group says that it
# came before those held, so the operands swap.
ADD, RETRACT, ADD_OLDER = range(3)

# One value per key: an array, or the rows to take it from, with -1 for null.
Folded: TypeAlias = pa.Array | Indices


@dataclass(frozen=True, eq=False)
class Steps:
    """Step i applies `actions[i]` with the value in row `rows[i]` to key `keys[i]`.

    Keys are numbered below `count` and ascend, and each key's steps are in the order of applying them.
    A key starts as null, and may have no steps.
    """

    rows: Indices
    keys: Indices
    actions: NDArray[np.int8]
    count: int

    @classmethod
    def adding(cls, rows: Indices, starts: Indices) -> "Steps":
        """An ADD of each of the rows, where each key's begin at `starts`."""
        keys = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(rows)))
        return cls(rows, keys, np.zeros(len(keys), np.int8), len(starts))

    @cached_property
    def only_adds(self) -> bool:
        """Whether every action is ADD."""
        return not self.actions.any()

    @cached_property
    def begins(self) -> Mask:
        """Which steps are their key's first."""
        begins = np.ones(len(self.keys), np.bool_)
        np.not_equal(self.keys[1:], self.keys[:-1], out=begins[1:])
        return begins

    @cached_property
    def touched(self) -> Mask:
        """Which keys have a step."""
        touched = np.zeros(self.count, np.bool_)
        touched[self.keys] = True
        return touched

    def where(self, wanted: Mask) -> "Steps":
        """Some of the steps."""
        if wanted.all():
            return self
        at = np.flatnonzero(wanted)
        return Steps(self.rows.take(at), self.keys.take(at), self.actions.take(at), self.count)

    def with_values(self, values: Column) -> "Steps":
        """The steps that count for an aggregate that skips nulls and has no memory beyond its value."""
        return self.where(valid(values).take(self.rows)) if values.null_count else self

    def last(self, wanted: Mask) -> Indices:
        """For each key, the last of these steps, or -1."""
        at = np.flatnonzero(wanted)
        found = np.full(self.count, -1)
        found[self.keys.take(at)] = at  # of repeated indices, NumPy keeps the last assignment
        return found

    @cached_property
    def newest_rows(self) -> Indices:
        """For each key, the row of its last step that is not ADD_OLDER; -1 for none and for a retraction."""
        return self.rows_of(self.last(self.actions != ADD_OLDER))

    def first(self, wanted: Mask) -> Indices:
        """For each key, the first of these steps, or -1."""
        at = np.flatnonzero(wanted)[::-1].copy()
        found = np.full(self.count, -1)
        found[self.keys[at]] = at
        return found

    def rows_of(self, steps: Indices) -> Indices:
        """The rows of these steps; -1 for none and for a retraction."""
        return self._outcomes.take(steps)

    @cached_property
    def _outcomes(self) -> Indices:
        rows = self.rows if self.only_adds else np.where(self.actions == RETRACT, -1, self.rows)
        return np.append(rows, -1)

    def acting(self, wanted: Mask, actions: NDArray[np.int8]) -> "Steps":
        """Some of the steps, with other actions."""
        return Steps(self.rows, self.keys, actions, self.count).where(wanted)

    def after(self, wanted: Mask) -> Mask:
        """Which steps follow the last of these in their key. All do in a key that has none."""
        return np.arange(len(self.keys)) > self.last(wanted)[self.keys]

    def since(self, wanted: Mask) -> Mask:
        """Which steps are the first of these in their key, or follow it."""
        first = self.first(wanted)[self.keys]
        return (first >= 0) & (np.arange(len(first)) >= first)


class Aggregate:
    """One column's aggregate function. The constructor refuses a type or options that it cannot work with."""

    # The per-column options that it reads, by their last word.
    settings: ClassVar[tuple[str, ...]] = ()
    can_retract: ClassVar[bool] = False
    retracts_to_null: ClassVar[bool] = False
    # The text of a value that changes nothing. None where adding the held value again changes nothing.
    neutral: ClassVar[str | None] = None

    def __init__(self, name: str, field: Field, options: Options) -> None:
        self.name, self.field = name, field
        self.ignores_retractions = Options.ignore_retract.value(options, field.name)
        self.configure(options)

    def configure(self, options: Options) -> None:
        """Check the column's type and read `settings`."""

    def associative(self, *, retractions: bool, reordered: bool) -> bool:
        """As `Engine.associative`. `reordered`: the values merged early may not be neighbours in the end."""
        return not (retractions or reordered)

    @property
    def retracts_in_turn(self) -> bool:
        """Whether retractions must keep their places among the additions, and cannot all come first."""
        return False

    def deleting(self, values: Column) -> Mask:
        """Which values delete from what is held, although they are added."""
        return np.zeros(len(values), np.bool_)

    def check(self, values: Column, retracted: Mask) -> None:
        """Refuse values that a later fold could not take."""
        if not (self.can_retract or self.ignores_retractions) and retracted.any():
            raise self.no_retraction()

    def check_not_cleared(self, retracted: Mask) -> None:
        """Refuse retractions that would leave null where none may be."""
        clears = self.retracts_to_null and not self.ignores_retractions
        if clears and not self.field.type.nullable and retracted.any():
            raise null_refused(self.field)

    def apply(self, values: Column, steps: Steps) -> Folded:
        """Each key's value after its steps."""
        if not steps.only_adds and (self.ignores_retractions or not self.can_retract):
            retracted = steps.actions == RETRACT
            # One that comes first has nothing to take back, and may have been stored before the column was.
            if not self.ignores_retractions and (retracted & ~steps.begins).any():
                raise self.no_retraction()
            steps = steps.where(~retracted)
        return self.fold(values, steps)

    def fold(self, values: Column, steps: Steps) -> Folded:
        """As `apply`, given only retractions that are to be carried out."""
        raise NotImplementedError

    def require(self, fits: bool, wanted: str) -> None:
        """Refuse the column's type unless it fits."""
        if not fits:
            raise self.error(f"needs {wanted}, but the column is {self.field.type}.")

    def error(self, problem: str) -> InvalidInput:
        """An error that names the column and the function."""
        return InvalidInput(f"column {self.field.name!r}: the aggregate {self.name} {problem}")

    def no_retraction(self) -> InvalidInput:
        """The error for a retraction that this function has no rule for."""
        return self.error(
            f"cannot take back a value, as -U and -D rows ask. Set 'fields.{self.field.name}.ignore-retract' "
            "to 'true' to leave the column as it is."
        )


def null_refused(field: Field) -> InvalidInput:
    """The error for a retraction that would break a NOT NULL constraint."""
    return InvalidInput(
        f"column {field.name!r} is NOT NULL, but a -U or -D row would leave it null. Write the row that "
        "replaces it in the same call, or create the column as nullable."
    )
