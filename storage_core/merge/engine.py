"""What a merge engine is, and the two that pick one whole row."""

from collections.abc import Collection
from itertools import pairwise
from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from storage_core.errors import InvalidInput
from storage_core.format.schema import KIND
from storage_core.merge.key_order import Indices, group_ends
from storage_core.types.values import contiguous

_LONG_STRETCH = 4096


class Engine(Protocol):
    """Combines the records of each key into one."""

    def also_needs(self, columns: Collection[str]) -> set[str]:
        """The other table columns without which these cannot be merged, or rows' existence be decided."""

    def check_kinds(self, kinds: NDArray[np.int8]) -> None:
        """Refuse, before they are written, kinds of row that a later merge could not take."""

    def check_records(self, records: pa.Table) -> None:
        """Refuse whatever in a write's merged records, kinds included, a later merge could not take."""

    def associative(self, *, retractions: bool) -> bool:
        """Whether a key's newest records can be merged without its older ones, and give the same row later.

        `retractions` says whether there may be -U or -D records among the newest.
        """

    def merge(self, rows: pa.Table, order: Indices, starts: Indices) -> pa.Table:
        """One record per key, in the schema of `rows`.

        `rows.take(order)` has each key's records together, oldest first, beginning at `starts`. `order` may
        leave rows out. Besides KIND and some table columns, `rows` may hold bookkeeping columns; these and
        the key take the value of the last record. A lone record is returned as it is.
        """


class Deduplicate:
    """The last record wins whole."""

    def also_needs(self, columns: Collection[str]) -> set[str]:
        return set()

    def check_kinds(self, kinds: NDArray[np.int8]) -> None:
        """Every kind is welcome."""

    def check_records(self, records: pa.Table) -> None:
        """So is every value."""

    def associative(self, *, retractions: bool) -> bool:
        return True

    def merge(self, rows: pa.Table, order: Indices, starts: Indices) -> pa.Table:
        return taken(rows, order.take(group_ends(starts, len(order)) - 1))


class FirstRow:
    """The first record wins whole."""

    def also_needs(self, columns: Collection[str]) -> set[str]:
        return set()

    def check_kinds(self, kinds: NDArray[np.int8]) -> None:
        if retracts(kinds).any():
            raise InvalidInput(
                "a first-row table cannot take -U or -D rows. Create it with 'ignore-delete' to discard them."
            )

    def check_records(self, records: pa.Table) -> None:
        self.check_kinds(kinds_of(records))

    def associative(self, *, retractions: bool) -> bool:
        return True

    def merge(self, rows: pa.Table, order: Indices, starts: Indices) -> pa.Table:
        self.check_kinds(kinds_of(rows))
        return taken(rows, order.take(starts))


def taken(rows: pa.Table, positions: Indices) -> pa.Table:
    """The rows at these positions. If they are a few long stretches, nothing is copied."""
    jumps = positions[1:] - positions[:-1] != 1
    if (np.count_nonzero(jumps) + 1) * _LONG_STRETCH > len(positions):
        return rows.take(positions)
    edges = [0, *(np.flatnonzero(jumps) + 1).tolist(), len(positions)]
    return pa.concat_tables(rows.slice(positions[start], stop - start) for start, stop in pairwise(edges))


def kinds_of(rows: pa.Table) -> NDArray[np.int8]:
    """The KIND column."""
    kinds: NDArray[np.int8] = contiguous(rows[KIND]).to_numpy()
    return kinds


def retracts(kinds: NDArray[np.int8]) -> NDArray[np.bool_]:
    """Which kinds are -U or -D."""
    return (kinds & 1).astype(np.bool_)


def without_retractions(rows: pa.Table) -> pa.Table:
    """The records that stand for a row."""
    gone = retracts(kinds_of(rows))
    return rows.filter(~gone) if gone.any() else rows
