"""On an executor: facts in, and out again with the rows that their keys lead to."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.spark.types import to_spark_rows
from storage_core.engine.lookups import Matches
from storage_core.engine.rows import Indices, find_keys
from storage_core.types.values import contiguous

_ROUND_BYTES = 32 * 2**20


class Searchable(Protocol):
    """A table by its key, or an index by its columns."""

    def find(self, keys: pa.Table, /, *, cache: bool | None, threads: bool = True) -> Matches:
        """Each key with each of its rows, in no order."""


@dataclass(frozen=True)
class Keys:
    """Where the facts hold their keys, and the names and types that the table has for them."""

    positions: tuple[int, ...]
    schema: pa.Schema

    def of(self, facts: pa.RecordBatch) -> tuple[Indices, pa.Table]:
        """The positions of the facts that can have a match, and their keys."""
        columns = [
            _exactly(facts[at], kind) for at, kind in zip(self.positions, self.schema.types, strict=True)
        ]
        keys = pa.table(columns, names=self.schema.names)
        if not any(column.null_count for column in columns):
            return np.arange(facts.num_rows), keys
        valid = np.logical_and.reduce(
            [column.is_valid().to_numpy(zero_copy_only=False) for column in columns]
        )
        return np.flatnonzero(valid), keys.filter(valid)


@dataclass(frozen=True)
class Probe:
    """Gives the facts' first columns, then `columns` of each match, under `names` and `rows` at a time."""

    keys: Keys
    names: Sequence[str]
    columns: Sequence[str]
    left: bool
    rows: int

    def __call__(self, source: Searchable, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for facts in rounds(batches, self.rows):
            valid, keys = self.keys.of(facts)
            first = find_keys(keys.columns, keys.columns)
            distinct = first == np.arange(len(first))
            asked, rows = source.find(keys.filter(distinct), cache=True, threads=False)
            found = np.bincount(asked, minlength=np.count_nonzero(distinct))
            number = (np.cumsum(distinct) - 1)[first]
            starts, counts = np.zeros((2, facts.num_rows), np.int64)
            firsts = np.cumsum(found) - found
            starts[valid], counts[valid] = firsts[number], found[number]
            values = [contiguous(column) for column in to_spark_rows(rows.select(self.columns)).columns]
            by_key = np.zeros(len(asked) + 1, np.int64)  # the last is for facts without a match to point at
            if found.max(initial=0) > 1:
                by_key[:-1] = np.argsort(asked)
            else:
                by_key[firsts[asked]] = np.arange(len(asked))
            kept = facts.select(range(len(self.names) - len(self.columns)))
            yield from self._paired(kept, values, by_key, starts, counts)

    def _paired(
        self,
        facts: pa.RecordBatch,
        values: Sequence[pa.Array],
        by_key: Indices,
        starts: Indices,
        counts: Indices,
    ) -> Iterator[pa.RecordBatch]:
        """In pieces, since through an index a few facts can match a great many rows."""
        sizes = np.maximum(counts, 1) if self.left else counts
        ends, unchanged = np.cumsum(sizes), (sizes == 1).all()
        for start in range(0, ends[-1], self.rows):
            out = np.arange(start, min(start + self.rows, ends[-1]))
            fact = out if unchanged else np.searchsorted(ends, out, "right")
            row = pa.array(by_key[starts[fact] + out - (ends - sizes)[fact]], mask=counts[fact] == 0)
            own = facts if unchanged else facts.take(fact)
            yield pa.record_batch([*own.columns, *(column.take(row) for column in values)], names=self.names)


def rounds(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """Batches of up to so many rows. Small ones are joined, as each round visits all the task's buckets."""
    waiting: list[pa.RecordBatch] = []
    count = size = 0
    for piece in (batch.slice(at, rows) for batch in batches for at in range(0, batch.num_rows, rows)):
        if waiting and (count + piece.num_rows > rows or size >= _ROUND_BYTES):
            yield pa.concat_batches(waiting)
            waiting, count, size = [], 0, 0
        waiting.append(piece)
        count, size = count + piece.num_rows, size + piece.nbytes
    if waiting:
        yield pa.concat_batches(waiting)


def _exactly(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Spark's values in the table's type. A time that this would change equals no key, and becomes null."""
    if not pa.types.is_timestamp(kind):
        return column.cast(kind)
    cast = column.cast(kind, safe=False)
    return pc.if_else(pc.equal(cast.cast(column.type, safe=False), column), cast, None)
