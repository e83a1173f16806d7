"""Positions in the oplog.

A position begins with a cluster time, which all changes of a transaction share. A resume token would do too,
but it can point into the middle of a transaction, and none exists for the moment at which a load begins.

Cluster times follow the clock, so a cluster that has been restored passes every one of them again. A position
that is stored therefore goes on with the last change that its table depends on, and with the server that had
it. One without these is a bare time.
"""

import re
from typing import NamedTuple

from bson import Timestamp

from lakehouse_assets.cdc.sources.database import Position
from storage_core.errors import Corrupt

_POSITION = re.compile(r"(\d{20})(?: (\d{20}) (\d+) (\S+))?")


class Change(NamedTuple):
    """What tells a change from any of another history: its cluster time, and its wall time in milliseconds.

    Without a wall time, no change was found, and the oplog began after this cluster time.
    """

    time: int
    wall: int = 0


class Place(NamedTuple):
    """What a position holds. `server` changes with each restart and election."""

    time: int
    last: Change | None = None
    server: str = ""

    @property
    def position(self) -> Position:
        """The position after all that happened up to the time."""
        if self.last is None:
            return f"{self.time:020d}"
        return f"{self.time:020d} {self.last.time:020d} {self.last.wall} {self.server}"


def place_of(position: Position) -> Place:
    """The parts of a position."""
    found = _POSITION.fullmatch(position)
    if not found or max(int(found[1]), int(found[2] or 0)) >= 2**64:
        raise Corrupt(f"{position!r:.100} is not a position in a MongoDB oplog. Reload the table.")
    return Place(int(found[1]), Change(int(found[2]), int(found[3])) if found[2] else None, found[4] or "")


def number_of(time: Timestamp) -> int:
    """A cluster time as a number."""
    return time.time << 32 | time.inc


def timestamp_of(time: int) -> Timestamp:
    """The reverse."""
    return Timestamp(*divmod(time, 2**32))
