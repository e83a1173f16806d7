"""Positions that say which history they belong to.

A restored server numbers its log as the lost one did, and may keep its timeline and its slots. So a position
also names the server's start, and a witness: a commit or a bookmark in the log, which no other history has.
"""

from typing import NamedTuple

from lakehouse_assets.cdc.sources.database import Position

_COMMIT, _MESSAGE = b"CM"
WITNESS_BYTES = 8  # the end of its message: a commit's time in microseconds, or a bookmark's random content


class Place(NamedTuple):
    """A position's parts. Those of release 0.1 have only the first."""

    lsn: int
    started: str = ""
    witness: str = ""  # the last before `lsn`, or a bookmark after it

    @classmethod
    def of(cls, position: Position) -> "Place":
        """Take a position apart."""
        lsn, *rest = position.split("/")
        return cls(int(lsn, 16), *rest)

    @property
    def witnessed(self) -> int:
        """Where the witness ends."""
        return int(self.witness.partition(".")[0] or "0", 16)


def position_of(lsn: int, started: str = "", witness: str = "") -> Position:
    """A log sequence number as a position. Alone, it sorts before every other position with that number."""
    return f"{lsn:016X}/{started}/{witness}" if started else f"{lsn:016X}"


def witness_at(lsn: int, content: bytes) -> str:
    """The witness for a record that ends at `lsn`."""
    return f"{lsn:X}.{content[-WITNESS_BYTES:].hex()}"


def witness_in(message: bytes) -> str | None:
    """The witness that one of pgoutput's messages is: a commit, or a message outside any transaction."""
    if message[0] == _COMMIT:
        return witness_at(int.from_bytes(message[10:18]), message)
    if message[0] == _MESSAGE and not message[1]:
        return witness_at(int.from_bytes(message[2:10]), message)
    return None
