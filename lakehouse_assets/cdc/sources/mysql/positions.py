"""Positions: the number of transactions so far, which sorts, and the GTID set that names them.

A server that is restored or reset gives the same GTIDs to other transactions. So a position that is stored
also has a witness: its last transaction with the microsecond of its commit, which replicas pass on unchanged.
The witness's file and offsets spare the same server a search through a file of up to a gigabyte.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from lakehouse_assets.cdc.sources.database import Diverged, Position, PositionLost
from lakehouse_assets.cdc.sources.mysql import binlog
from lakehouse_assets.cdc.sources.mysql.binlog import Binlog, RawEvent
from lakehouse_assets.cdc.sources.mysql.connection import Connection, Control
from lakehouse_assets.cdc.sources.mysql.gtids import Gtids, spelled
from storage_core.errors import Corrupt, LakehouseError

# What follows the GTID set, in the order in which it sorts: the end of the log, the end of a load, and a
# place that a table has reached. Positions without any of these are from before witnesses, and sort first.
NOW, READ, SEEN = "now", "read", "seen"
_NONE = "-"
_NEAR_BYTES = 16 << 20  # of log that we read in about the time in which a server searches a file


class Witness(NamedTuple):
    """A transaction. If the log had none, it is the oldest file with the time of its creation."""

    gtid: str = _NONE
    micros: int = 0
    server: str = ""
    start: int = 0
    end: int = 0
    file: str = ""


@dataclass(frozen=True)
class Place:
    """A parsed position."""

    gtids: Gtids
    mark: str = ""
    witness: Witness = Witness()  # noqa: RUF009

    def __str__(self) -> Position:
        witness = self.witness if self.mark != NOW else ()
        return " ".join([f"{self.gtids.count():020d}", *map(str, (self.gtids, self.mark, *witness))])


def place_of(position: Position) -> Place:
    """Parse `count gtids mark witness`, or the older `count gtids`, which `server end file` may follow."""
    try:
        _, gtids, *rest = position.split(" ", 3)
        if rest in ([], [NOW]):
            return Place(Gtids(gtids), "".join(rest))
        if rest[0] in (READ, SEEN):
            gtid, micros, server, start, end, file = rest[1].split(" ", 5)
            return Place(
                Gtids(gtids), rest[0], Witness(gtid, int(micros), server, int(start), int(end), file)
            )
        end, file = rest[1].split(" ", 1)
        return Place(Gtids(gtids), "", Witness(server=rest[0], end=int(end), file=file))
    except (ValueError, IndexError):
        raise Corrupt(f"{position!r:.100} is not a position in a MySQL log. Reload the table.") from None


def current(session: Control | Connection) -> Position:
    """The transactions that a read can see. The log's last offset may be ahead of those."""
    return str(Place(Gtids(session.query("SELECT @@GLOBAL.gtid_executed")[0][0]), NOW))


def witnessed(control: Control, position: Position, mark: str, near: Position | None = None) -> Position:
    """A position that the server has just given, with its witness. A reading has reached `near`."""
    gtids = place_of(position).gtids
    return str(Place(gtids, mark, (near and _after(control, gtids, place_of(near))) or _last(control, gtids)))


def check(control: Control, position: Position) -> Place:
    """Raise `PositionLost` or `Diverged` unless the server's log goes on from here.

    The place that is returned has an `end` only if the log can be read from that offset.
    """
    place, address = place_of(position), control.settings.address
    ((*sets, server),) = control.query("SELECT @@GLOBAL.gtid_executed, @@GLOBAL.gtid_purged, @@server_uuid")
    gtids, witness, (executed, purged) = place.gtids, place.witness, map(Gtids, sets)
    if not gtids <= executed:
        raise _lacking(control, place, executed, server)
    if not purged <= gtids:
        raise PositionLost(
            f"{address} has purged its binary log up to {purged}, and only {gtids} had been applied. "
            "Raise binlog_expire_logs_seconds, or sync more often."
        )
    if place.mark == NOW:
        return place
    if not place.mark:
        found = _last(control, gtids)
        same = witness.server != server or found.gtid == _NONE or found[-2:] == witness[-2:]
        place = Place(gtids, SEEN, found if _is_in_place(control, found) else found._replace(end=0))
    elif witness.gtid == _NONE:
        oldest = _oldest(control, server)
        same = witness.server != server or oldest == witness or _is_later(oldest, witness)
    elif witness.server == server and _is_in_place(control, witness):
        same = True
    else:
        wanted = Gtids(witness.gtid)
        same = wanted <= purged or _find(control, gtids, wanted, server).micros == witness.micros
        place = replace(place, witness=witness._replace(end=0))
    if not same:
        raise Diverged(
            f"{address} has been restored or reset, and its log is no longer the one that the table had read"
        )
    return place


def _lacking(control: Control, place: Place, executed: Gtids, server: str) -> PositionLost:
    """What it means that a server lacks some transactions that a table has."""
    lacks = (
        f"{control.settings.address} has the transactions {str(executed) or 'none'}, which do not include "
        f"all of {place.gtids}"
    )
    if not {server, *executed.servers()} & {place.witness.server, *place.gtids.servers()}:
        return PositionLost(f"{lacks}. It is another server, which shares no history with the table's.")
    if executed <= place.gtids and (
        control.query("SELECT @@read_only")[0][0] or control.query("SHOW REPLICA STATUS")
    ):
        return PositionLost(
            f"{lacks}. It is a replica that is behind. The table goes on by itself once that has caught up, "
            "and is loaded again if it takes writes without having done so."
        )
    return Diverged(f"{lacks}, as after a restore or a failover to a replica that was behind")


def _is_later(file: Witness, earlier: Witness) -> bool:
    return (len(file.file), file.file) > (len(earlier.file), earlier.file) and file.micros >= earlier.micros


def _oldest(control: Control, server: str) -> Witness:
    file = control.query("SHOW BINARY LOGS")[0][0]
    with Connection(control.settings, timeout=60) as connection:
        log = Binlog(connection)
        next(log.at(file))
    return Witness(_NONE, log.created[file] * 1_000_000, server, file=file)


def _is_in_place(control: Control, witness: Witness) -> bool:
    sizes = {file: size for file, size, *_ in control.query("SHOW BINARY LOGS")}
    if not 0 < witness.end <= sizes.get(witness.file, 0) < 2**32:  # events state their offsets in 32 bits
        return False
    # In another history the offset may be in the middle of an event.
    with suppress(LakehouseError), Connection(control.settings, timeout=60) as connection:
        log = Binlog(connection, waits=False)
        return next(_witnesses(log, log.at(witness.file, witness.start), witness.server)) == witness
    return False


def _last(control: Control, gtids: Gtids) -> Witness:
    """The witness of a set of transactions that the server has."""
    ((server,),) = control.query("SELECT @@server_uuid")
    for file, *_ in reversed(control.query("SHOW BINARY LOGS")):
        # A file's second event lists the transactions of all before it.
        before = Gtids(control.query("SHOW BINLOG EVENTS IN %s LIMIT 1, 1", file)[0][-1])
        if (wanted := gtids.lasts(beyond=before)).count():
            return _find(control, gtids, wanted, server)
    oldest = _oldest(control, server)
    # That time is in seconds, and a log that is reset later must not get the same.
    ((now,),) = control.query("SELECT UNIX_TIMESTAMP(NOW(6))")
    time.sleep(min(max(oldest.micros / 1e6 + 1 - float(now), 0), 1))
    return oldest


def _after(control: Control, gtids: Gtids, near: Place) -> Witness | None:
    """The same, if the log ends a little after a known place."""
    (file, size, *_), known = control.query("SHOW BINARY LOGS")[-1], near.witness
    if not (known.end and known.file == file and size < min(known.end + _NEAR_BYTES, 2**32)):
        return None
    wanted = gtids.lasts(beyond=near.gtids)
    return _find(control, gtids, wanted, known.server, known) if wanted.count() else known


def _find(
    control: Control, gtids: Gtids, wanted: Gtids, server: str, known: Witness | None = None
) -> Witness:
    """The last in the log of some of `gtids`, no two of which have the same writer."""
    left = set(str(wanted).split(","))
    with Connection(control.settings, timeout=60) as connection:
        log = Binlog(connection, waits=False)
        events = log.at(known.file, known.end) if known else log.after(gtids.without(wanted))
        witnesses = _witnesses(log, events, server)
        while True:
            left.discard((witness := next(witnesses)).gtid)
            if not left:
                return witness


def _witnesses(log: Binlog, events: Iterator[RawEvent], server: str) -> Iterator[Witness]:
    for kind, body in events:
        if kind in (binlog.GTID, binlog.TAGGED_GTID):
            head = binlog.head_of(kind, body)
            start = log.offset - log.size
            yield Witness(
                spelled(head.writer, head.number), head.micros, server, start, start + head.size, log.file
            )
