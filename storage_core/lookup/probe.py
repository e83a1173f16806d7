"""Pairing keys with the rows that have them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from storage_core.merge.key_order import Indices, find_keys


class Matches(NamedTuple):
    """Row n of `rows` answers the key at position `asked[n]`."""

    asked: Indices
    rows: pa.Table

    def where(self, keep: np.ndarray) -> "Matches":
        """Some of the pairs."""
        return self if keep.all() else Matches(self.asked[keep], self.rows.filter(keep))

    def in_order(self) -> "Matches":
        """The pairs in the order of their keys."""
        if (self.asked[1:] >= self.asked[:-1]).all():
            return self
        order = np.argsort(self.asked, kind="stable")
        return Matches(self.asked[order], self.rows.take(order))


def together(parts: Sequence[Matches], schema: pa.Schema) -> Matches:
    """The pairs of all parts, whose rows have this schema."""
    if not parts:
        return Matches(np.empty(0, np.int64), schema.empty_table())
    if len(parts) == 1:
        return parts[0]
    return Matches(np.concatenate([p.asked for p in parts]), pa.concat_tables([p.rows for p in parts]))


def spans(starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
    """Every position in some ranges, as (the number of its range, the position)."""
    counts = stops - starts
    numbers = np.repeat(np.arange(len(counts)), counts)
    return numbers, np.arange(len(numbers)) + (starts - (np.cumsum(counts) - counts))[numbers]


def match(keys: pa.Table, rows: pa.Table, by: Sequence[str]) -> Matches:
    """Each key with each row that equals it in the columns `by`."""
    if not keys.num_rows or not rows.num_rows:
        return together([], rows.schema)
    wanted = [keys[name] for name in by]
    of_keys, of_rows = find_keys(wanted, wanted), find_keys([rows[name] for name in by], wanted)
    order = np.argsort(of_rows, kind="stable")
    ranked = of_rows[order]
    asked, at = spans(np.searchsorted(ranked, of_keys), np.searchsorted(ranked, of_keys, "right"))
    return Matches(asked, rows.take(order[at]))


def firsts(columns: Sequence[pa.Array | pa.ChunkedArray]) -> np.ndarray:
    """Which rows are the first with their values."""
    return np.asarray(find_keys(columns, columns) == np.arange(len(columns[0])))
