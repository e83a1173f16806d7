"""The buffered writer."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow as pa

from storage_core.errors import (
    CommitConflict,
    CommitUnknown,
    Fenced,
    InvalidInput,
    Unavailable,
    about,
)
from storage_core.files.store import is_url
from storage_core.format.materialized import check_write
from storage_core.history.commit import Commit
from storage_core.history.history import History
from storage_core.history.view import View
from storage_core.lookup.finder import Finder
from storage_core.read.scan import chosen_columns, plan_scan
from storage_core.wal.buffer import Buffer
from storage_core.wal.flush import Flusher, last_position, mark_at
from storage_core.wal.frames import Batch
from storage_core.wal.headroom import Headroom
from storage_core.wal.log import Log
from storage_core.wal.overlay import Overlaid
from storage_core.wal.records import Admission, OtherTable, check_same_table
from storage_core.write.conform import as_reader, conform_keys
from storage_core.write.plan import WritePlan

logger = logging.getLogger("storage_core")

_MAX_POSITION = 65_536
_MAX_LAYERS = 8
_LONGEST_PAUSE = 30.0


class _Layers(NamedTuple):
    """The overlay of the last read, which the next extends while the table's `base` stays the same."""

    base: object
    batches: int
    depth: int
    view: Overlaid


class BufferedWriter:
    """Many small writes to one table, from `Table.buffered_writer`. Threads may share it; processes may not.

    The table ends up with the same rows as if each batch had been committed by itself, in order.
    """

    def __init__(
        self,
        history: History,
        finish: Callable[[WritePlan, Commit], Commit],
        *,
        log: str | os.PathLike[str],
        flush_bytes: int,
        flush_after: timedelta,
        max_bytes: int | None,
        timeout: timedelta,
    ) -> None:
        layout = history.layout
        _check_limits(flush_bytes, max_bytes, flush_after=flush_after, timeout=timeout)
        self._history, self._name, self._pid = history, layout.name, os.getpid()
        self._flush_bytes, self._flush_after = flush_bytes, flush_after.total_seconds()
        self._timeout = timeout.total_seconds()
        self._admission, self._schema_seen = Admission(history.current().schema), time.monotonic()
        check_write(self._admission.schema)
        self._log = Log(
            _folder(log, layout.root),
            layout.name if layout.branch is None else f"{layout.name}, branch {layout.branch}",
            lambda log_id: mark_at(history.current(), log_id)[0].batch,
        )
        try:
            check_same_table(history.current(), self._log.recovered)
        except BaseException:
            self._log.close()
            raise
        self._flusher = Flusher(history, self._log, finish)
        self._buffer = Buffer(self._log, max_bytes or 4 * flush_bytes, flush_bytes)
        self._flushing, self._reading = threading.Lock(), threading.Lock()
        self._layers: _Layers | None = None
        self._headroom = Headroom(self._view)
        self._thread = threading.Thread(target=self._flush_when_due, name="lakehouse-flush", daemon=True)
        self._thread.start()

    def __repr__(self) -> str:
        return f"BufferedWriter({self._name!r}, log={self._log.folder!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def write(self, data: Any, *, position: str | None = None) -> int:
        """Take rows as `Table.write` does, and return the batch's number once it is durable in the log.

        `position` is any text, such as a source's offset, that is stored with the rows. After any error but
        `CommitUnknown` the batch was not taken.
        """
        with about(self._name):
            self._check_open()
            if position is not None and not (isinstance(position, str) and len(position) <= _MAX_POSITION):
                raise InvalidInput(f"`position` is text of up to {_MAX_POSITION} characters.")
            if (failure := self._buffer.failure) is not None and not _may_pass(failure):
                self._log.check_owner()
                raise Unavailable(
                    f"no batch is taken while flushing fails: {failure} Those acknowledged stay in the log."
                ) from failure
            batch = self._admitted(as_reader(data).read_all(), position)
            with self._headroom.taking(batch, self._admission.totals):
                return self._buffer.add(batch, self._timeout)

    def read(self, *, columns: Sequence[str] | None = None, where: str | None = None) -> pa.Table:
        """As `Table.read`, with every acknowledged batch applied."""
        with about(self._name):
            return plan_scan(self._view(), columns, where).to_table()

    def lookup(self, keys: Any, *, columns: Sequence[str] | None = None) -> pa.Table:
        """As `Table.lookup`, with every acknowledged batch applied."""
        with about(self._name):
            view = self._view()
            wanted = conform_keys(keys, view.schema)
            return Finder(view, chosen_columns(view.schema, columns)).rows(wanted, cache=False)

    def position(self) -> str | None:
        """The last `position` that is durable, in the log or the table: where to resume after a crash."""
        with about(self._name):
            self._check_open()
            flushed, batches = self._buffer.unflushed()
            mark, _ = mark_at(self._history.current(), self._log.id)
            return last_position(self._flusher.lacking(mark, flushed, batches)[1], mark.position)

    @property
    def buffered_bytes(self) -> int:
        """The size of what awaits a flush."""
        return self._buffer.size

    @property
    def flush_error(self) -> Exception | None:
        """Why the last flush failed, or None if it did not."""
        return self._buffer.failure

    def flush(self) -> Commit:
        """Commit all that has been acknowledged. If this raises, the rows stay in the log."""
        with about(self._name):
            self._check_open()
            return self._flush()

    def close(self) -> None:
        """Flush, and stop. If this raises, the rows stay in the log for its next owner."""
        if self._buffer.closed or os.getpid() != self._pid:
            return
        self._buffer.close()
        try:
            self._thread.join()
            with about(self._name):
                self._flush()
        except Fenced:
            if not self._log.replaced():
                raise
        finally:
            self._log.close()

    def _check_open(self) -> None:
        if os.getpid() != self._pid:
            raise InvalidInput(
                "a buffered writer cannot cross a fork. Open one, with its own log, in each process."
            )
        if self._buffer.closed:
            raise InvalidInput("the buffered writer is closed. Open another.")

    def _admitted(self, rows: pa.Table, position: str | None) -> Batch:
        """A remote table is asked for its schema only after a pause, or for rows that do not fit."""
        schemas = self._history.schemas
        idle = not self._buffer.size and time.monotonic() - self._schema_seen > self._flush_after
        if idle or "://" not in schemas.layout.root:
            with suppress(Unavailable):
                schemas.latest()
            self._schema_seen = time.monotonic()
        if (known := schemas.last_seen) is not None and known is not self._admission.schema:
            self._admission = Admission(known)
        admission = self._admission
        try:
            return admission(rows, position)
        except InvalidInput:
            if (latest := schemas.latest()) is admission.schema:
                raise
        self._admission = admission = Admission(latest)
        return admission(rows, position)

    def _view(self) -> View:
        self._check_open()
        with self._reading:
            # In this order, a batch that is flushed meanwhile is seen twice and dropped once, never missed.
            flushed, batches = self._buffer.unflushed()
            view = self._history.current()
            self._log.check_owner()
            number, rest = self._flusher.lacking(mark_at(view, self._log.id)[0], flushed, batches)
            if not rest:
                return view
            base, layers = (view.snapshot and view.snapshot.uuid, view.schema.id, number), self._layers
            if layers is None or layers.base != base or layers.depth >= _MAX_LAYERS:
                layers = _Layers(base, 0, 0, Overlaid.on(view))
            if new := rest[layers.batches :]:
                layers = self._layers = _Layers(base, len(rest), layers.depth + 1, layers.view.after(new))
            return layers.view

    def _flush(self) -> Commit:
        with self._flushing:
            try:
                self._log.check_owner()
                began = time.monotonic()
                flushed, batches = self._buffer.cut()
                result = self._flusher.flush(flushed, batches)
            except Exception as error:
                self._buffer.failure = error
                raise
            self._buffer.failure, self._layers, self._schema_seen = None, None, began
            self._headroom.forget()
            self._log.release(flushed + len(batches))
            self._buffer.drop(flushed + len(batches), began=began)
            return result

    def _flush_when_due(self) -> None:
        buffer, pause = self._buffer, 0.0
        while True:
            with buffer.changed:
                buffer.changed.wait_for(lambda: buffer.closed, pause)
                while not buffer.closed and (wait := self._time_to_flush()) != 0:
                    buffer.changed.wait(wait)
                if buffer.closed:
                    return
            try:
                self._flush()
                pause = 0.0
            except Fenced:
                return
            except Exception as error:  # noqa: BLE001 (kept in `failure`, and raised to callers from there)
                pause = min(max(2 * pause, 0.25), _LONGEST_PAUSE)
                logger.warning(
                    "%s: cannot flush the log, and will retry in %g s: %s", self._name, pause, error
                )

    def _time_to_flush(self) -> float | None:
        buffer = self._buffer
        if buffer.since is None:
            return None
        if buffer.size >= self._flush_bytes or buffer.waiting:
            return 0
        return min(max(buffer.since + self._flush_after - time.monotonic(), 0), threading.TIMEOUT_MAX)


def _may_pass(failure: Exception) -> bool:
    return isinstance(failure, Unavailable | CommitUnknown | CommitConflict) and not isinstance(
        failure, OtherTable
    )


def _check_limits(flush_bytes: object, max_bytes: object, **durations: object) -> None:
    limit = flush_bytes if max_bytes is None else max_bytes
    if type(flush_bytes) is not int or type(limit) is not int or not 0 < flush_bytes <= limit:
        raise InvalidInput(
            f"flush_bytes and max_bytes are whole numbers with 0 < flush_bytes <= max_bytes, "
            f"not {flush_bytes!r} and {max_bytes!r}."
        )
    for name, duration in durations.items():
        if not isinstance(duration, timedelta) or not timedelta(0) <= duration <= timedelta(days=365):
            raise InvalidInput(f"{name} is a timedelta from zero to a year, not {duration!r}.")


def _folder(log: object, table_root: str) -> str:
    text = os.fspath(log) if isinstance(log, str | os.PathLike) else ""
    if not text.strip() or is_url(text):
        raise InvalidInput("`log` is a folder on a local disk.")
    folder = Path(text).expanduser().resolve()
    if "://" not in table_root and folder.is_relative_to(Path(table_root).resolve()):
        raise InvalidInput(
            f"the log {folder} lies in the table's folder, where upkeep deletes. Put it elsewhere."
        )
    return str(folder)
