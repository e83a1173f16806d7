"""Find the partitions that an input's changes touch.

The sensor reads each stretch of an input's history once, and marks the partitions in which a row was
before or is after. A mark is cleared by a write of that partition which read the input at or after the
stretch's end. A consumer on the input keeps the start of the oldest open stretch, so the marks can be
found again if the cursor is lost.

A run may commit after the sensor has passed the snapshot that it read. The stretch from that snapshot is then
read again: changes are net, so a row that came and went around it has left no mark.
"""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import dagster as dg
import msgspec

from lakehouse_assets.common.positions import Seen
from lakehouse_assets.orchestration.partitions import time_dimension, time_window
from lakehouse_assets.orchestration.steps import ranges
from lakehouse_assets.orchestration.steps.derived_table import Derived
from lakehouse_assets.orchestration.steps.expiry import Expired, between_expiries, examine, goes_by
from lakehouse_assets.orchestration.steps.inputs import Window
from lakehouse_assets.orchestration.steps.ledger import Ledger, Write
from lakehouse_assets.orchestration.steps.staleness import LateChanges
from storage_core import NotFound, Table, Unavailable, Unsupported


class Trail(msgspec.Struct, array_like=True):
    """How far one input has been examined, and the stretch of snapshots that marks each partition."""

    checked: Seen
    marks: dict[str, tuple[int, int]]
    furthest: int = 0  # The latest snapshot that any write had read. It falls when the reader is rolled back.
    writes: int = 0  # How many writes the reader had made.


class _Stretch(NamedTuple):
    start: int
    end: int
    keys: Collection[str]
    compared: bool  # If not, `keys` are all that it may have touched.


class Repair:
    """One partitioned table during one tick. `deadline` is on the monotonic clock."""

    def __init__(
        self, table: Derived, ledger: Ledger, instance: dg.DagsterInstance, now: float, deadline: float
    ) -> None:
        assert table.target.partitions_def is not None
        self.table, self.ledger, self.written = table, ledger, ledger.by_key()
        self.definition, self.instance, self.now = table.target.partitions_def, instance, now
        self.deadline = deadline
        self.recent = set(ranges.cells(ranges.recent(self.definition, table.repair_late, instance, now)))
        self.late = LateChanges(instance, table.target.label, ledger)
        self.expired: dict[str, Expired] = {}

    @cached_property
    def axes(self) -> list[list[str]]:
        return ranges.recent(self.definition, ranges.ALL, self.instance, self.now)

    @cached_property
    def _candidates(self) -> set[str]:
        """The partitions that a change matters to. A full ledger no longer says which are written."""
        defined = set(ranges.cells(self.axes))
        return defined if self.ledger.forgot else self.recent | (defined & self.written.keys())

    def note_expiries(
        self, source: Table, head: Seen, windows: Sequence[Window | None], known: Expired | None
    ) -> None:
        """Learn which partitions have lost rows of an input. It comes before `follow`."""

        @cache
        def touched(start: int, end: int) -> set[str] | None:
            found = set[str]()
            for window in windows:
                keys = window.touched(source, start, end, list(self._candidates)) if window else None
                if keys is None:
                    return None
                found |= keys & self._candidates
            return found

        def reached(snapshot: int) -> float | None:
            if time.monotonic() >= self.deadline or (keys := touched(snapshot - 1, snapshot)) is None:
                return None
            spans = (time_window(self.definition, key) for key in keys)
            return max((span.end.timestamp() for span in spans if span), default=0.0)

        def closes(snapshot: int | None) -> set[str]:
            if time_dimension(self.definition) or None in windows:
                return set()
            keys, at = touched(snapshot - 1, snapshot) if snapshot else None, snapshot or head.snapshot
            if keys is not None and any(goes_by(source, it.layout.columns) for it in windows if it):
                return keys
            keys = {
                key
                for key in (self.written if keys is None else keys)
                if self._predates(key, source.name, at)
            }
            left = touched(0, at) if keys else None
            return set() if left is None else keys - left

        if found := examine(source, head, known, reached, closes):
            closed = {key: at for key, at in found.closed.items() if self._predates(key, source.name, at)}
            self.expired[source.name] = msgspec.structs.replace(found, closed=closed)

    def has_lost_rows(self, key: str, *, touched: bool = False) -> bool:
        """Whether a rerun might lack rows that the partition was built from, because they have expired.

        A partition without a time, such as a region, may roll on with its input, and then follows the changes
        that have `touched` it. An expiry closes it by taking all of its rows, or by going by its own column.
        """
        span = time_window(self.definition, key) if self.expired else None
        return any(
            self._predates(key, name, lost.snapshot)
            and (span.start.timestamp() < lost.until if span else not touched or key in lost.closed)
            for name, lost in self.expired.items()
        )

    def _predates(self, key: str, source: str, snapshot: int) -> bool:
        """Whether the partition was written from an earlier snapshot of that input."""
        inputs = self.written.get(key, Write((), {})).inputs
        return self._is_written(key) and inputs.get(source, Seen()).snapshot < snapshot

    def follow(self, source: Table, head: Seen, windows: Sequence[Window], trail: Trail | None) -> Trail:
        """The trail, taken on towards `head`. Touched partitions that are not to be rerun go to `late`."""
        ledger, consumer = self.ledger, self.table.target.consumer
        read_at = {key: _read_at(write, source.name, head) for key, write in self.written.items()}
        held, furthest = source.consumers().get(consumer), max(read_at.values(), default=0)
        rolled_back = trail is not None and (furthest < trail.furthest or ledger.count < trail.writes)
        resumable = _state(source, held) if held and not rolled_back else None
        # Without notes, a trail and a consumer vouch only for the recent partitions.
        if rolled_back or not (self.late.kept or (trail and self.table.repair_late is not None)):
            trail = None
        elif trail is None and resumable:
            trail = Trail(resumable, {}, writes=ledger.count)
        marks, checked = dict(trail.marks) if trail else {}, head
        stretches = list(self._passed(source, windows, trail, head)) if trail else []
        if trail is None or trail.checked.data_version != head.data_version:
            start = trail.checked.resume_from(source, consumer) if trail else None
            if start is None:
                start, lost = self._oldest(source, head, None if trail else resumable)
                stretches.append(_Stretch(0, head.snapshot, lost, compared=False))
            # Changes are net, so a stretch must not span a snapshot that some partition was computed from.
            stops = {at for at in read_at.values() if start < at < head.snapshot and _state(source, at)}
            for begin, end in pairwise(sorted({start, *stops, head.snapshot})):
                stretches.append(self._compare(source, windows, begin, end, self._candidates))
                if end < head.snapshot and time.monotonic() > self.deadline:
                    checked = Seen.at(source, end)
                    break
        late: dict[str, int] = {}
        for start, end, keys, compared in stretches:
            for key in (key for key in keys if read_at.get(key, 0) < end):
                if compared or (key in self.recent and not self.has_lost_rows(key)):
                    first, last = marks.get(key, (start, end))
                    marks[key] = (min(first, start), max(last, end) if last <= head.snapshot else end)
                else:
                    late[key] = max(end, late.get(key, 0))
        marks = {key: mark for key, mark in marks.items() if read_at.get(key, 0) < mark[1]}
        for key in [key for key in marks if not self._reruns(key)]:
            late[key] = max(marks.pop(key)[1], late.get(key, 0))
        self.late.note(source.name, {key: end for key, end in late.items() if self._is_written(key)})
        needed = min([checked.snapshot, *(start for start, _ in marks.values())])
        if needed and needed != held:
            with suppress(Unavailable, Unsupported):  # Another team's table may be ours to read only.
                _hold(source, consumer, needed, checked.snapshot)
        return Trail(checked, marks, furthest, ledger.count)

    def _is_written(self, key: str) -> bool:
        return key in self.written or self.ledger.forgot

    def _reruns(self, key: str) -> bool:
        if not self.table.repairs or self.has_lost_rows(key, touched=True):
            return False
        return key in self.recent or (self.table.repair_late is None and key in self._candidates)

    def _oldest(self, source: Table, head: Seen, held: Seen | None) -> tuple[int, set[str]]:
        """The oldest kept snapshot that some partition lags from, and the partitions whose own is gone."""
        kept, lost = [held.snapshot if held else head.snapshot], set[str]()
        for write in self.ledger.writes:
            seen = write.inputs.get(source.name, Seen())
            if seen.data_version == head.data_version:
                continue
            if (snapshot := seen.resume_from(source, self.table.target.consumer)) is None:
                lost.update(write.keys)
            else:
                kept.append(snapshot)
        return min(kept), lost and (lost & self._candidates) - (self.recent if held else set())

    def _passed(
        self, source: Table, windows: Sequence[Window], trail: Trail, head: Seen
    ) -> Iterator[_Stretch]:
        """For new writes that read the input before the trail's end, their partitions that changed since."""
        behind: dict[int, set[str]] = {}
        checked = trail.checked
        for write in self.ledger.since(trail.writes):
            seen, start = write.inputs.get(source.name), _read_at(write, source.name, head)
            if (
                seen
                and seen.data_version != checked.data_version
                and start < checked.snapshot <= head.snapshot
            ):
                behind.setdefault(start, set()).update(write.keys)
        for start, keys in behind.items():
            yield self._compare(source, windows, start, checked.snapshot, keys)

    def _compare(
        self, source: Table, windows: Sequence[Window], start: int, end: int, among: set[str]
    ) -> _Stretch:
        found = set[str]()
        try:
            for low, high in between_expiries(source, start, end):
                for window in windows:
                    if (keys := window.touched(source, low, high, list(among))) is None:
                        return _Stretch(start, end, among, compared=False)
                    found |= keys
        except NotFound:
            return _Stretch(start, end, among, compared=False)
        return _Stretch(start, end, found & among, compared=True)


def _state(source: Table, snapshot: int) -> Seen | None:
    try:
        return Seen.at(source, snapshot)
    except NotFound:
        return None


def _hold(source: Table, consumer: str, snapshot: int, head: int) -> None:
    try:
        source.set_consumer(consumer, snapshot)
    except NotFound:  # It has expired already, and the marks stand for what it held.
        source.set_consumer(consumer, head)


def _read_at(write: Write, source: str, head: Seen) -> int:
    """The snapshot that a write read, or 0 if that was of an earlier table of this name."""
    seen = write.inputs.get(source, Seen())
    return seen.snapshot if seen.snapshot < head.snapshot or seen.uuid == head.uuid else 0
