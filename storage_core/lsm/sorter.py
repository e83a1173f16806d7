"""Grouping and sorting any number of rows in bounded memory."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from storage_core.errors import Unavailable
from storage_core.format.entries import Place
from storage_core.lsm.windows import windows
from storage_core.merge.engine import taken
from storage_core.merge.key_order import Indices, sort_order
from storage_core.tasks import thread_count

# Says which rows, by ascending position, belong in each place. None stands for all of them.
Router = Callable[[pa.Table], Iterable[tuple[Place, Indices | None]]]
Blocks = Callable[[], Iterator[pa.Table]]

_BLOCK_BYTES = 16 << 20
_UNCOMPRESSED_BYTES = 1 << 30  # so much stays in the page cache, and compressing it would only take time
_MAX_BUFFER = 1 << 30  # one Arrow array holds at most 2 GiB of text


class Sorter:
    """Buffers rows, and spills them as sorted runs to the temporary folder when the buffer is full.

    Rows are ordered by `key`, then by `then`, then by arrival. Nothing is merged on the way.
    """

    def __init__(
        self, budget: int, route: Router, key: Sequence[str], then: Sequence[tuple[str, bool]] = ()
    ) -> None:
        self._budget = min(budget // 2, _MAX_BUFFER)  # making the buffer contiguous copies it
        self._route, self._key, self._then = route, key, then
        self._buffer: list[pa.Table] = []
        self._buffered = 0
        self._spilled: dict[Place, list[tuple[str, range]]] = {}
        self._batch_bytes = max(self._budget // 256, 4096)
        self._spills = 0
        self._folder: str | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def add(self, rows: pa.Table) -> None:
        """Take more rows, all in one schema."""
        step = _rows_in(self._budget // 4, rows)
        for start in range(0, rows.num_rows, step):
            if self._buffered >= self._budget:
                self._spill()
            self._buffer.append(rows.slice(start, step))
            self._buffered += self._buffer[-1].nbytes

    def finish(self) -> dict[Place, Blocks]:
        """For each place, a way to get its rows in order. No key is split between two blocks."""
        rows = self._drain()
        # On every thread, a merge holds two blocks of each spill, and two copies of a window of them.
        step = max(self._budget // (8 * thread_count() * max(self._spills, 1) * self._batch_bytes), 1)
        block_bytes = step * self._batch_bytes if self._spills else _BLOCK_BYTES
        runs: dict[Place, list[Blocks]] = {
            place: [partial(_read_back, path, numbers, step) for path, numbers in parts]
            for place, parts in self._spilled.items()
        }
        for place, positions in self._route(rows) if rows.num_rows else ():
            runs.setdefault(place, []).append(partial(self._sorted, rows, positions, block_bytes))
        return {place: partial(self._merged, blocks) for place, blocks in sorted(runs.items())}

    def _drain(self) -> pa.Table:
        rows = pa.concat_tables(self._buffer).combine_chunks() if self._buffer else pa.table({})
        self._buffer, self._buffered = [], 0
        return rows

    def _order(self, rows: pa.Table, positions: Indices | None, *, runs: bool = False) -> Indices | None:
        if not self._key:
            return positions
        terms = [*((name, False) for name in self._key), *self._then]
        columns = [rows[name] if positions is None else rows[name].take(positions) for name, _ in terms]
        order = sort_order(columns, [descending for _, descending in terms], runs=runs)
        if positions is not None:
            return positions[order]
        return None if np.array_equal(order, np.arange(len(order))) else order

    def _sorted(self, rows: pa.Table, positions: Indices | None, block_bytes: int) -> Iterator[pa.Table]:
        order, step = self._order(rows, positions), _rows_in(block_bytes, rows)
        for start in range(0, rows.num_rows if order is None else len(order), step):
            yield rows.slice(start, step) if order is None else rows.take(order[start : start + step])

    def _merged(self, runs: Sequence[Blocks]) -> Iterator[pa.Table]:
        if not self._key:
            yield from (block for run in runs for block in run())
            return
        for window in windows([run() for run in runs], self._key):
            order = self._order(window, None, runs=True) if len(runs) > 1 else None
            yield window if order is None else taken(window, order)

    def _spill(self) -> None:
        rows = self._drain()
        compression = "lz4" if self._spills * self._budget >= _UNCOMPRESSED_BYTES else None
        options = pa.ipc.IpcWriteOptions(compression=compression)
        try:
            self._folder = self._folder or self._cleanup.enter_context(
                tempfile.TemporaryDirectory("-lakehouse")
            )
            path, count = f"{self._folder}/{self._spills}.arrow", 0
            with pa.ipc.new_file(path, rows.schema, options=options) as file:
                for place, positions in self._route(rows):
                    first = count
                    for block in self._sorted(rows, positions, self._batch_bytes):
                        for batch in block.to_batches():
                            file.write_batch(batch)
                            count += 1
                    self._spilled.setdefault(place, []).append((path, range(first, count)))
        except OSError as error:
            raise Unavailable(
                f"cannot spill rows to {tempfile.gettempdir()}: {error}. Point TMPDIR at a disk with room."
            ) from error
        self._spills += 1


def _read_back(path: str, numbers: range, step: int) -> Iterator[pa.Table]:
    for start in range(0, len(numbers), step):
        with pa.OSFile(path) as source:  # not held open: there may be more spills than descriptors
            batches = list(map(pa.ipc.open_file(source).get_batch, numbers[start : start + step]))
        yield pa.Table.from_batches(batches)


def _rows_in(size: int, rows: pa.Table) -> int:
    return max(int(rows.num_rows * size // max(rows.nbytes, 1)), 1)
