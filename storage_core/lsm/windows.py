"""Walking several sorted streams together in bounded memory."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from storage_core.merge.key_order import key_at
from storage_core.types.dictionaries import joined
from storage_core.types.values import Row


def windows(streams: Sequence[Iterable[pa.Table]], key: Sequence[str]) -> Iterator[pa.Table]:
    """Stretches of the key space in ascending order, each holding every stream's rows in that stretch.

    A window is the streams' parts one after another, so a stable sort keeps equal keys in stream order. A key
    may repeat within a stream; all its rows still come in one window.
    """
    cursors = [_Cursor(iter(stream), key) for stream in streams]
    while cursors := [cursor for cursor in cursors if cursor.fill()]:
        limit = min((cursor.last for cursor in cursors if not cursor.finished), default=None)
        parts = [cursor.take_below(limit) for cursor in cursors]
        if any(part.num_rows for part in parts):
            yield joined([part for part in parts if part.num_rows])


def key_span(rows: pa.Table, key: Sequence[str], first: Row, last: Row) -> pa.Table:
    """The rows of a sorted table whose keys lie from `first` to `last`."""
    positions = range(rows.num_rows)
    start = bisect_left(positions, first, key=lambda index: key_at(rows, key, index))
    stop = bisect_right(positions, last, lo=start, key=lambda index: key_at(rows, key, index))
    return rows.slice(start, stop - start)


def _narrowed(rows: pa.Table, key: Sequence[str], wanted: Sequence[object]) -> tuple[int, int]:
    """Bounds on where a key belongs in a sorted table, from as many columns as Arrow orders like Java."""
    start, stop = 0, rows.num_rows
    for name, value in zip(key, wanted, strict=True):
        column = rows[name][start:stop]
        searchable = not (pa.types.is_floating(column.type) or pa.types.is_decimal(column.type))
        if len(column) < 2 or value is None or column.null_count or not searchable:
            break
        needle = pa.scalar(value, column.type)
        start, stop = (start + pc.search_sorted(column, needle, side).as_py() for side in ("left", "right"))
    return start, stop


class _Cursor:
    """The unread rows of one stream. One block is read ahead, to know whether the stream has finished."""

    def __init__(self, blocks: Iterator[pa.Table], key: Sequence[str]) -> None:
        self._blocks = (block for block in blocks if block.num_rows)
        self._key = key
        self._rows = next(self._blocks, None)
        self._ahead = next(self._blocks, None)
        self._first: Row = ()
        self.last: Row = ()

    @property
    def finished(self) -> bool:
        return self._ahead is None

    def fill(self) -> bool:
        """Hold at least two different keys, or all that is left. False if nothing is."""
        while self._rows is not None and self._rows.num_rows:
            self._first, self.last = (self._rank(self._rows, i) for i in (0, self._rows.num_rows - 1))
            if self._ahead is None or self._first != self.last:
                return True
            self._rows = joined([self._rows, self._ahead])
            self._ahead = next(self._blocks, None)
        return False

    def take_below(self, limit: Row | None) -> pa.Table:
        rows = self._rows
        assert rows is not None
        if limit is None or self.last < limit:
            count = rows.num_rows
        elif self._first >= limit:
            count = 0
        else:
            start, stop = _narrowed(rows, self._key, [value for _, value in limit])
            count = bisect_left(range(stop), limit, start, key=lambda index: self._rank(rows, index))
        self._rows = rows.slice(count)
        return rows.slice(0, count)

    def _rank(self, rows: pa.Table, index: int) -> Row:
        """A key with nulls first. Only clustering columns have any."""
        return tuple((value is not None, value) for value in key_at(rows, self._key, index))
