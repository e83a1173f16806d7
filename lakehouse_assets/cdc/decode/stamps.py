"""Where a change stands in its source's log, by what each connector says of that."""

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from lakehouse_assets.cdc import order
from lakehouse_assets.cdc.decode.messages import NO_SOURCE, Message, Source
from lakehouse_assets.cdc.decode.tokens import Ints

# The kinds of change. READ is a snapshot's row from a connector that does not say which kind of snapshot.
CHANGE, READ, SNAPSHOT, FIRST_OF_SNAPSHOT = range(4)
SHARED, NAMELESS = -1, -2  # as a row: several changes may have this position, or it identifies none

WAL = "the write-ahead log"
GTIDS = "the GTIDs"

_SNAPSHOTS = dict.fromkeys((True, "true", "last", "last_in_data_collection"), SNAPSHOT)
_SNAPSHOTS |= dict.fromkeys(("first", "first_in_data_collection"), FIRST_OF_SNAPSHOT)
_SEQUENCE = re.compile(r'\[\s*"?(\d{1,18})\b')
_MARIADB = re.compile(r"(\d+)-\d+-(\d{1,18})")
_INTERVAL = re.compile(r":(\d{1,15})(?:-(\d{1,15}))?(?=[:,\s]|$)")
_SQL_SERVER = re.compile(r"([0-7][0-9a-f]{7}):([0-9a-f]{8}):([0-9a-f]{4})")
_NOWHERE = ("", 0, 0, 0, NAMELESS)


class Stamps(NamedTuple):
    """One array for each thing that is known of some changes. 0 is unknown."""

    position: Ints  # rises with the order of commits, within one log
    time: Ints  # by the source's clock, in ms
    log: Ints  # a number for the server's name and the name of its log
    step: Ints  # orders the changes of one position and one scope
    scope: Ints
    row: Ints  # tells apart the changes of one step
    sent: Ints  # by the connector's clock
    kind: Ints

    @classmethod
    def of(cls, events: pa.Table) -> Self:
        """The stamps that some events carry."""
        return cls(*(events[name].to_numpy() for name in COLUMNS))

    def take(self, rows: Ints | slice) -> Self:
        """Those of some of the changes."""
        return type(self)(*(column[rows] for column in self))


COLUMNS = (*order.STAMP, *(order.PREFIX + name for name in Stamps._fields[3:]))


class Log(NamedTuple):
    """Positions can be compared only within one of these. Either name may be empty."""

    server: str
    name: str

    @property
    def number(self) -> int:
        """What stamps know it by."""
        return _number(self.server) << 31 | _number(self.name)


def stamps_of(messages: Sequence[Message]) -> tuple[Stamps, dict[int, Log]]:
    """The stamps of some changes, and what their logs' numbers mean."""
    found: list[int] = []
    numbers: dict[tuple[str | None, str], int] = {}
    for message in messages:
        source, kind = message.source or NO_SOURCE, CHANGE
        name, position, step, scope, row = _place(source)
        if message.op == "r" or source.snapshot in _SNAPSHOTS:  # old connectors send those as inserts
            kind, position = _SNAPSHOTS.get(source.snapshot or "", READ), max(position, step)
            if source.snapshot == "incremental":  # the connector has put these in order
                name, position, step, scope, row = _NOWHERE
        elif message.transaction and message.transaction.total_order and position:
            row = message.transaction.total_order
        if (log := numbers.get((source.name, name))) is None:
            log = numbers[source.name, name] = Log(source.name or "", name).number
        found += position, source.ts_ms or 0, log, step, scope, row, message.ts_ms or 0, kind
    logs = {number: Log(server or "", name) for (server, name), number in numbers.items()}
    return Stamps(*np.array(found, np.int64).reshape(-1, len(COLUMNS)).T), logs


def _place(source: Source) -> tuple[str, int, int, int, int]:
    """The name of a change's log, and its position, step, scope and row."""
    pos, lsn = source.pos, source.lsn
    if source.file or source.gtid:
        first = _binlog_start(source.file or "")
        at = first | pos if first >= 0 and type(pos) is int and 0 < pos < 2**36 else 0
        row = NAMELESS if not at else SHARED if source.row is None else source.row
        # A transaction keeps its GTID on every server, but its file and offset only on one.
        if source.gtid and (gtid := _gtid(source.gtid)):
            return *gtid, at, _number(source.file or ""), row
        return (_binlog(source.server_id), at, at, 0, row) if at else _NOWHERE
    if type(lsn) is int and lsn > 0:
        # Records of transactions interleave. `sequence` begins with the end of the commit before this one.
        commit = _SEQUENCE.match(source.sequence or "")
        scope = source.txid if type(source.txid) is int else 0
        return WAL, (commit and int(commit[1])) or lsn, lsn, scope, SHARED if source.ts_ms else NAMELESS
    if source.commit_lsn and (parts := _SQL_SERVER.fullmatch(source.commit_lsn)):
        row = _number(f"{source.change_lsn} {source.event_serial_no}")
        return "the transaction log", int(parts[1] + parts[2], 16), int(parts[3], 16), 0, row
    if scn := _decimal(source.commit_scn or (source.scn if source.snapshot in _SNAPSHOTS else None)):
        return "the redo log", scn, _decimal(source.scn), _number(str(source.txid)), NAMELESS
    if source.ord and 0 < source.ord < 2**32 and 0 < (seconds := (source.ts_ms or 0) // 1000) < 2**31:
        return "the oplog", seconds << 32 | source.ord, 0, 0, SHARED
    return _NOWHERE


@lru_cache(maxsize=256)
def _gtid(text: str) -> tuple[str, int] | None:
    """The series that a GTID belongs to, and its number. Canal gives all so far, which only ever grow."""
    if found := _MARIADB.fullmatch(text):
        return f"{GTIDS} of the domain {found[1]}", int(found[2])
    origin, _, number = text.rpartition(":")
    if "," not in origin and (own := _decimal(number)):
        return f"{GTIDS} of {origin}", own
    count = sum(int(last or first) - int(first) + 1 for first, last in _INTERVAL.findall(text))
    return (GTIDS, count) if 0 < count < 2**62 else None


@lru_cache(maxsize=256)
def _binlog_start(file: str) -> int:
    suffix = file.rpartition(".")[2]
    return int(suffix) << 36 if suffix.isdecimal() and len(suffix) <= 8 else -1


@lru_cache(maxsize=256)
def _binlog(server: int | str | None) -> str:
    return f"the binary log of server {server}" if server else "the binary log"


@lru_cache(maxsize=1024)
def _number(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1


def _decimal(given: int | str | None) -> int:
    return int(text) if (text := str(given)).isdecimal() and len(text) < 19 else 0
