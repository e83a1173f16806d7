"""The files that the flight database's connector leaves in the landing folder.

Each file appears whole and is never rewritten, and the folder alone says how far the feed has got. So any
of these methods can be interrupted, and called again.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.demo import data, debezium, flight_log
from storage_core.files.locations import open_store

FILES_PER_DAY = 6  # of a replay: one takes the day back to its timetable, and the others fly it

_SUFFIX = ".jsonl.gz"
_REPLAY = re.compile(rf"3-replay-(\d+){re.escape(_SUFFIX)}")
_FIRST_REPLAY_BINLOG = 100


@dataclass(frozen=True)
class Replayed:
    """One file of a replay."""

    day: int
    part: int
    changes: int


class Feed:
    def __init__(self, landing: str | Path) -> None:
        self._store = open_store(landing)

    def snapshot(self) -> None:
        """The dimension tables, and the flights of January to November that were not cancelled."""
        for name in ("airlines", "airports", "planes"):
            self._publish(f"0-snapshot-{name}", debezium.snapshot(name, data.read(name)))
        for month in range(1, 12):
            if not self._has(name := f"1-snapshot-flights-{month:02}"):
                rows = self._flights.filter((pc.field("month") == month) & flight_log.FLEW)
                self._publish(name, debezium.snapshot("flights", rows, ends=month == 11))

    def december(self, *, until: int = 31) -> None:
        """December as it happened, a file a day. The first and last reach a little beyond the month."""
        events = flight_log.events(self._december)
        days = (events["minute"].to_numpy() // flight_log.DAY + 1).clip(1, 31)
        for day in range(1, until + 1):
            if not self._has(name := f"2-december-{day:02}"):
                self._publish(name, debezium.changes("flights", events.filter(days == day), binlog=1 + day))

    def replay(self) -> Replayed:
        """The next file of an endless replay of December's days. After each day, the data is true again."""
        number = self._next_replay()
        turn, part = divmod(number, FILES_PER_DAY)
        day = turn % 31 + 1
        flights = self._december.filter(pc.field("day") == day)
        if part == 0:
            events = flight_log.rewind(flights)
        else:
            events = flight_log.outcomes(flights)
            start, end = (len(events) * edge // (FILES_PER_DAY - 1) for edge in (part - 1, part))
            events = events[start:end]
        messages = debezium.changes("flights", events, binlog=_FIRST_REPLAY_BINLOG + number)
        self._publish(f"3-replay-{number:06}", messages)
        return Replayed(day, part, len(events))

    def finish_day(self) -> None:
        """Send the rest of a day whose replay has begun."""
        while self._next_replay() % FILES_PER_DAY:
            self.replay()

    @cached_property
    def _flights(self) -> pa.Table:
        return data.read("flights")

    @cached_property
    def _december(self) -> pa.Table:
        return self._flights.filter(pc.field("month") == 12)

    def _next_replay(self) -> int:
        replays = map(_REPLAY.fullmatch, self._store.names(self._store.root))
        return max((int(found[1]) for found in replays if found), default=-1) + 1

    def _has(self, name: str) -> bool:
        return self._store.exists(self._path(name))

    def _publish(self, name: str, messages: bytes) -> None:
        packed = pa.Codec("gzip", compression_level=1).compress(messages, asbytes=True)
        with suppress(FileExistsError):
            self._store.create(self._path(name), packed)

    def _path(self, name: str) -> str:
        return f"{self._store.root}/{name}{_SUFFIX}"
