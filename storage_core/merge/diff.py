"""The difference between two sets of rows.

Nulls equal each other, as do NaNs; -0.0 differs from 0.0; the order of a map's entries does not count.
"""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from storage_core.format.schema import DELETE, INSERT, KIND_FIELD, UPDATE_AFTER, UPDATE_BEFORE
from storage_core.merge.arrays import row_codes
from storage_core.merge.key_order import Indices, comparable, differ, group_ends, group_starts, sort_order
from storage_core.types.arrays import Column, Mask
from storage_core.types.values import contiguous


def rows_equal(a: pa.Table, b: pa.Table) -> Mask:
    """Row by row, whether two tables of one schema and length agree."""
    same = np.ones(a.num_rows, np.bool_)
    for left, right in zip(a.columns, b.columns, strict=True):
        if not same.any():
            break
        same &= _values_equal(left, right)
    return same


def diff_by_key(
    before: pa.Table,
    after: pa.Table,
    key: Sequence[str],
    *,
    keep_equal: bool = False,
    ignore: Collection[str] = (),
) -> pa.Table:
    """The changes that turn `before` into `after`, sorted by key, with KIND appended.

    Both have one schema and hold each key at most once. A new key gives +I, a lost one -D with its old
    values, and a changed one -U then +U. Unless `keep_equal`, a key that differs in no column, or only in
    those of `ignore`, gives nothing.
    """
    both = pa.concat_tables([before, after])
    keys = [both[name] for name in key]
    order = sort_order(keys, runs=True)
    starts = group_starts(keys, order)
    pairs = starts[group_ends(starts, len(order)) - starts == 2]
    kinds = np.where(order < before.num_rows, DELETE, INSERT).astype(np.int8)
    kinds[pairs], kinds[pairs + 1] = UPDATE_BEFORE, UPDATE_AFTER
    wanted = np.ones(len(order), np.bool_)
    if not keep_equal:
        compared = both.select([name for name in both.column_names if name not in (*key, *ignore)])
        if compared.num_columns:
            pairs = pairs[rows_equal(compared.take(order[pairs]), compared.take(order[pairs + 1]))]
        wanted[pairs] = wanted[pairs + 1] = False
    return _with_kinds(both.take(order[wanted]), kinds[wanted])


def diff_multisets(before: pa.Table, after: pa.Table) -> pa.Table:
    """The fewest -D rows, then +I rows, that turn `before` into `after`; each part keeps its order."""
    both = pa.concat_tables([before, after])
    if before.num_rows and after.num_rows:
        codes = row_codes(both.columns)
        old, new = codes[: before.num_rows], codes[before.num_rows :]
        wanted = np.concatenate([_surplus(old, new), _surplus(new, old)])
    else:
        wanted = np.ones(both.num_rows, np.bool_)
    kinds = np.where(np.flatnonzero(wanted) < before.num_rows, DELETE, INSERT).astype(np.int8)
    return _with_kinds(both.filter(wanted), kinds)


def _surplus(codes: Indices, others: Indices) -> Mask:
    """Which rows are left once each of `others` has cancelled the first equal row not yet cancelled."""
    size = len(codes) + len(others)
    counts = np.bincount(codes, minlength=size)
    order = np.argsort(codes, kind="stable")
    occurrence = np.empty(len(codes), np.int64)
    occurrence[order] = np.arange(len(codes)) - (np.cumsum(counts) - counts)[codes[order]]
    return occurrence >= np.bincount(others, minlength=size)[codes]


def _values_equal(left: Column, right: Column) -> Mask:
    if pa.types.is_nested(left.type):
        codes = row_codes([pa.chunked_array([contiguous(left), contiguous(right)])])
        same: Mask = codes[: len(left)] == codes[len(left) :]
        return same
    return ~differ(comparable(left), comparable(right))


def _with_kinds(rows: pa.Table, kinds: NDArray[np.int8]) -> pa.Table:
    return rows.append_column(KIND_FIELD.arrow, pa.array(kinds))
