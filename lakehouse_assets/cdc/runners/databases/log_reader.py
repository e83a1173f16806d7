"""Reading the log once for many tables, each from its own position."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

import msgspec

from lakehouse_assets.cdc.sink.databases.cascades import Cascades
from lakehouse_assets.cdc.sink.databases.change_buffer import Intake, Tap
from lakehouse_assets.cdc.sink.databases.compactor import Compactor
from lakehouse_assets.cdc.sink.databases.mirror import Mirror, MustReload
from lakehouse_assets.cdc.sources.database import (
    Boundary,
    Cascaded,
    Database,
    Event,
    Position,
    Rows,
    SourceTable,
    Stale,
)
from lakehouse_assets.cdc.spec import Origin, qualified
from storage_core.errors import LakehouseError
from storage_core.tasks import on_threads

BATCH_BYTES = 128 << 20
# Batches double from this size, so that the writing of a short backlog too begins before its reading ends.
_FIRST_BATCH_BYTES = 32 << 20
# Beyond these, all tables together decode what they have gathered, and spill what they have decoded.
_UNDECODED_BYTES = 16 << 20
_DECODED_BYTES = 64 << 20
_EVENT_BYTES = 200  # in memory, beside its rows


class Stream:
    """The log from the lowest position of some tables. A table that fails leaves it, and the rest go on."""

    def __init__(
        self, database: Database, mirrors: Sequence[Mirror], batch_bytes: int, compactor: Compactor | None
    ) -> None:
        self.intakes = {mirror: Intake(mirror, database, compactor) for mirror in mirrors}
        self._database, self._most_bytes = database, batch_bytes
        self._batch_bytes = min(batch_bytes, _FIRST_BATCH_BYTES)
        self._taps: dict[Origin, list[Tap]] = {}
        for intake in self.intakes.values():
            for tap in intake.taps:
                self._taps.setdefault(tap.feed.table.origin, []).append(tap)
        self._cascades = Cascades(database, self._taps, self._try)
        self.position: Position = self.lowest() or ""
        self._log: Generator[Event, None, None] | None = None
        self._ahead: deque[Event | LakehouseError] = deque()  # read from the log, and not yet taken
        for intake in list(self.intakes.values()):
            self._try(intake, intake.apply_declaration)

    def lowest(self) -> Position | None:
        """Where the log would have to start for the tables that are left."""
        return min((mirror.holds for mirror in self.intakes if mirror.holds), default=None)

    def read(self, *, end: Position | None = None, seconds: float | None = None) -> None:
        """Take changes up to the first transaction's end that is past a full batch, `end` or `seconds`."""
        if (lowest := self.lowest() or "") > self.position:  # those that were behind have failed
            self._close_log()
            self.position = lowest
        if self._log is None:
            self._log = self._database.log([_latest(it) for it in self._taps.values() if it], self.position)
        deadline = None if seconds is None else time.monotonic() + seconds
        taken, checked, tables = 0, 0, len(self.intakes)
        for event in chain(self._taken_ahead(), self._log):
            if isinstance(event, Boundary):
                self.position = max(self.position, event.position)
                if taken >= self._batch_bytes:
                    self._batch_bytes = min(2 * self._batch_bytes, self._most_bytes)
                    return
                if (
                    (end is not None and self.position >= end)
                    or (deadline is not None and time.monotonic() >= deadline)
                    or len(self.intakes) < tables
                ):
                    return
                continue
            for tap in self._taps.get(event.origin, ()):
                if event.at <= tap.feed.position:
                    continue
                try:
                    if isinstance(event, Rows):
                        taken += event.size
                        tap.intake.take(tap, event)
                    elif isinstance(event, Cascaded):
                        taken += self._cascades.take(event)
                    elif isinstance(event, Stale) and event.dropped and not self._exists(event.origin):
                        self._lose(tap)
                    else:
                        tap.intake.handle(tap, event)
                except (LakehouseError, MustReload) as error:
                    self._fail(tap.intake, error)
            if taken - checked > _UNDECODED_BYTES // 4:
                checked = taken
                self._make_room()

    def catch_up(self, now: Mapping[Origin, SourceTable | None]) -> None:
        """Take definitions that held at the place which the log has reached. None is a table that is gone."""
        for origin, table in now.items():
            for tap in self._taps.get(origin, ()):
                if table is None:
                    self._try(tap.intake, partial(self._lose, tap))
                    continue
                if (known := tap.feed.table.foreign_keys) != table.foreign_keys:
                    self._cascades.catch_up(known, table.foreign_keys)
                    self._close_log()  # it must watch other tables
                self._try(tap.intake, partial(tap.intake.catch_up, tap, table))

    def commit(self, *, idle: bool, reading_to: Position | None = None) -> None:
        """Commit the tables that have changes, and with `idle` the positions of the others.

        With `reading_to`, the log is read on meanwhile, at most so far, so that the source need not wait.
        """

        def attempt(intake: Intake) -> LakehouseError | MustReload | None:
            feeds = intake.state.feeds
            becomes_exact = any(feed.position < feed.loaded <= self.position for feed in feeds)
            try:
                if intake.dirty or becomes_exact or (idle and any(f.position < self.position for f in feeds)):
                    intake.commit(self.position)
                intake.mirror.publish()
            except (LakehouseError, MustReload) as error:
                return error
            return None

        self._cascades.settle(self._read_to)
        if reading_to is not None:  # decoding may ask the source, which is for one thread at a time
            self._decode()
        busy = [it for it in self.intakes.values() if idle or it.dirty or not it.mirror.settled]
        attempts = [partial(attempt, it) for it in busy]
        if reading_to is None:
            errors = on_threads(attempts)
        else:
            with ThreadPoolExecutor(1, thread_name_prefix="lakehouse-commit") as pool:
                committing = pool.submit(on_threads, attempts)
                self._read_ahead(reading_to, committing.done)
                errors = committing.result()
        for intake, error in zip(busy, errors, strict=True):
            if error is not None:
                self._fail(intake, error)

    def close(self) -> None:
        """Disconnect. Tables with changes that were not committed must be opened again."""
        for mirror, intake in self.intakes.items():
            mirror.stale |= intake.dirty
            intake.discard()
        self._close_log()

    def _read_to(self, end: Position) -> Position:
        """Read on to `end`, unless a batch is full first."""
        if self.position < end:
            self.read(end=end)
        return self.position

    def _close_log(self) -> None:
        if self._log is not None:
            self._log.close()
        self._log = None
        self._ahead.clear()

    def _read_ahead(self, end: Position, is_done: Callable[[], bool]) -> None:
        """Keep the log's next events. An error is kept in its turn, behind those that came before it."""
        if self._ahead or self._log is None:
            return
        size = 0
        try:
            for event in self._log:
                self._ahead.append(event)
                rows = event.parents if isinstance(event, Cascaded) else event
                size += _EVENT_BYTES + (rows.size if isinstance(rows, Rows) else 0)
                if (
                    size >= self._batch_bytes
                    or is_done()
                    or (isinstance(event, Boundary) and event.position >= end)
                ):
                    return
        except LakehouseError as error:
            self._ahead.append(error)

    def _taken_ahead(self) -> Iterator[Event]:
        while self._ahead:
            if isinstance(event := self._ahead.popleft(), LakehouseError):
                raise event
            yield event

    def _decode(self) -> None:
        for intake in list(self.intakes.values()):
            self._try(intake, intake.decode)

    def _exists(self, origin: Origin) -> bool:
        return any(table.origin == origin for table in self._database.tables())

    def _lose(self, tap: Tap) -> None:
        """Keep the last rows of a source table that is gone."""
        intake, origin = tap.intake, tap.feed.table.origin
        if len(intake.taps) == 1:
            intake.commit(self.position)
            raise MustReload("its source table was dropped or renamed")
        intake.mirror.warn(f"{qualified(origin)} is gone from the source. Its rows stay.")
        self._taps[origin] = [other for other in self._taps[origin] if other is not tap]
        intake.remove(tap)

    def _make_room(self) -> None:
        if sum(intake.undecoded for intake in self.intakes.values()) > _UNDECODED_BYTES:
            self._decode()
        if sum(intake.pending.bytes for intake in self.intakes.values()) > _DECODED_BYTES:
            for intake in self.intakes.values():
                intake.pending.spill()

    def _try(self, intake: Intake, work: Callable[[], None]) -> None:
        try:
            work()
        except (LakehouseError, MustReload) as error:
            self._fail(intake, error)

    def _fail(self, intake: Intake, error: LakehouseError | MustReload) -> None:
        del self.intakes[intake.mirror]
        for tap in intake.taps:
            origin = tap.feed.table.origin
            self._taps[origin] = [other for other in self._taps[origin] if other is not tap]
        intake.discard()
        intake.mirror.fail(error)


def _latest(taps: Sequence[Tap]) -> SourceTable:
    """The newest of a source table's known definitions, with the foreign keys of them all."""
    keys = dict.fromkeys(key for tap in taps for key in tap.feed.table.foreign_keys)
    latest = max((tap.feed for tap in taps), key=lambda feed: feed.position)
    return msgspec.structs.replace(latest.table, foreign_keys=tuple(keys))
