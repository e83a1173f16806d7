"""Refusing a batch that would make a sum or product overflow, before it is acknowledged."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc

from storage_core.history.view import View
from storage_core.lsm.bucket import sorted_runs
from storage_core.lsm.totals import magnitudes
from storage_core.merge.arithmetic import Arithmetic
from storage_core.types.datatypes import FLOATS
from storage_core.wal.frames import Batch
from storage_core.wal.overlay import Overlaid


class Headroom:
    """Keeps a bound on each total, so that a batch is tried on the `buffered` table only near the limit."""

    def __init__(self, buffered: Callable[[], View]) -> None:
        self._buffered = buffered
        self._bounds: dict[str, float] = {}
        self._lock = threading.Lock()

    def forget(self) -> None:
        """Take the bounds from the table's statistics again, which also know of other writers."""
        self._bounds = {}

    @contextmanager
    def taking(self, batch: Batch, totals: list[Arithmetic]) -> Iterator[None]:
        """The block in which to append a batch that fits."""
        if not (totals := [total for total in totals if total.field.type.kind not in FLOATS]):
            yield
            return
        records = pa.ipc.open_stream(batch.rows).read_all()
        with self._lock:
            bounds, doubtful = self._bounds, False
            for total in totals:
                name = total.field.name
                sizes = pc.abs(records[name].drop_null().cast(pa.float64(), safe=False)).to_numpy()
                parts = [bounds[name] if name in bounds else self._stored(total), total.bound(sizes)]
                bounds[name], doubtful = total.bound(parts), doubtful or total.may_fail(parts)
            if doubtful:  # no other batch may come between the trial and the log
                view = self._buffered()
                (view if isinstance(view, Overlaid) else Overlaid.on(view)).after([batch], checks_totals=True)
                yield
                return
        yield

    def _stored(self, total: Arithmetic) -> float:
        view = self._buffered()
        runs = (sorted_runs(bucket.files, view.schema) for bucket in view.buckets().values())
        return max((total.bound(magnitudes(view.files, some, total.field.name)) for some in runs), default=0)
