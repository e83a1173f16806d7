"""The history of a table's source, as its messages tell it, and the order of changes that follows from it.

An epoch is a stretch of one server's log in which positions can be compared. Another begins when the log is
a different one, when a new snapshot is taken, or when a change that is later than all before it by every
clock has a lower position. A message that is delivered again, or late, is never later than all before it.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from lakehouse_assets.cdc.decode.stamps import (
    CHANGE,
    FIRST_OF_SNAPSHOT,
    GTIDS,
    LOOSE,
    SNAPSHOT,
    WAL,
    XIDS,
    Log,
    Stamps,
)
from lakehouse_assets.text.tokens import BadTable, Ints, Mask

ANY = "*"  # as a server: changes that were applied without regard to their logs, and are known by their steps

_MOST_AT_ONCE, _MOST = 32, 1000
_NAME_BITS = 2**31 - 1

Key = tuple[int, int, int]  # an epoch's index, a position and a step


class Epoch(msgspec.Struct, array_like=True, frozen=True):
    """Its log, and how far its changes have gone. Times are in ms."""

    server: str
    log: str = ""  # empty until it has a change
    first: int = 0
    last: int = 0
    sent: int = 0
    high: tuple[int, int, int, int] = (0, 0, 0, 0)  # a position, a step, a row and their scope
    snapshot: int = 0  # the position of the snapshot that it began with


class Gap(NamedTuple):
    """The start of an epoch, before which the source may have lost changes or left some out."""

    row: int
    epoch: int
    reason: str  # empty for a snapshot that gives no cause for doubt
    snapshot: bool


class Places(NamedTuple):
    """Where some changes stand. The rows of a snapshot come first in their epoch."""

    epoch: Ints
    position: Ints
    step: Ints
    known: Mask  # the others apply as they arrive

    def key(self, row: int) -> Key:
        """That of one change."""
        return int(self.epoch[row]), int(self.position[row]), int(self.step[row])

    def before(self, key: Key) -> Mask:
        """Which are known to precede a key."""
        return self.known & _less(self[:3], key)

    def extreme(self, rows: Mask | Ints, *, last: bool) -> Key:
        """The first or the last key among some changes."""
        key, columns = [], [column[rows] for column in self[:3]]
        while columns:
            key.append(int(columns[0].max() if last else columns[0].min()))
            columns = [column[columns[0] == key[-1]] for column in columns[1:]]
        return key[0], key[1], key[2]


def linear(key: Key) -> int:
    """One number that orders the positions of all epochs."""
    return key[0] << 64 | key[1]


def servers(epochs: Sequence[Epoch]) -> list[str]:
    """Those that have sent changes."""
    return sorted({it.server for it in epochs} - {ANY})


def unordered(epochs: Sequence[Epoch], stamps: Stamps) -> tuple[Epoch, ...]:
    """The history after some changes that are applied as they arrive."""
    step = max([int(stamps.step.max(initial=0)), *(it.high[1] for it in epochs)])
    return inherited(step, max([int(stamps.time.max(initial=0)), *(it.last for it in epochs)]))


def inherited(step: int, time: int) -> tuple[Epoch, ...]:
    """The history of a table of which only the highest step and time are known."""
    return (Epoch(ANY, last=time, high=(step, step, 0, 0)),) if step else ()


def advanced(
    known: Sequence[Epoch], stamps: Stamps, logs: Mapping[int, Log], *, merging: bool
) -> tuple[tuple[Epoch, ...], list[Gap]]:
    """The history after some changes, in the order of their arrival, and the gaps that they show.

    With `merging`, each log whose server has no name counts as a server.
    """
    epochs, gaps = list(known), []
    names = {number: it.server or (it.name if merging else "") for number, it in logs.items()}
    new = ~_is_inherited(epochs, stamps)
    for server in dict.fromkeys(names.values()):
        own = np.isin(stamps.log, [number for number, it in names.items() if it == server])
        rows = np.flatnonzero(own & new & (stamps.position > 0))
        if (len(rows) or (server and own.any())) and all(it.server != server for it in epochs):
            epochs.append(Epoch(server))
        for count in range(_MOST_AT_ONCE + 1):
            if not len(rows):
                break
            if count == _MOST_AT_ONCE or sum(it.server == server for it in epochs) > _MOST:
                raise BadTable(
                    rows[0],
                    "the messages keep switching between logs, as when several servers take writes. Apply "
                    'them as they arrive, with order="arrival" (--order arrival)',
                )
            taken, gap = _extend(epochs, server, stamps if len(rows) == len(own) else stamps.take(rows), logs)
            gaps += [gap._replace(row=int(rows[taken]))] if gap else []
            rows = rows[taken:]
    return tuple(epochs), sorted(gaps)


def latest(epochs: Sequence[Epoch], log: Log) -> Epoch:
    """The epoch that a log's next change would extend, or an empty one."""
    found = next((it for it in reversed(epochs) if it.server == log.server), None)
    return found if found and found.log == log.name else Epoch(*log)


def rewound(known: Sequence[Epoch], stamps: Stamps, log: Log) -> int | None:
    """The first change at which a log goes back, among those of several tables with these latest epochs."""
    last, sent = max(it.last for it in known), max(it.sent for it in known)
    joint = Epoch(*log, last=last, sent=sent, high=max(it.high for it in known))
    changes = (stamps.log == log.number) & (stamps.kind == CHANGE) & (stamps.position > 0)
    back = _going_back(joint, stamps, changes & (stamps.time >= max(it.first for it in known)))
    return int(back.argmax()) if back.any() else None


def placed(epochs: Sequence[Epoch], stamps: Stamps) -> Places:
    """The places of changes that the history has seen."""
    at, names = np.zeros(len(stamps.log), np.int64), servers(epochs)
    for server in names:
        own = stamps.log >> 31 == Log(server, "").number >> 31
        own |= stamps.log == Log("", server).number
        if own.all():
            at = _locate(epochs, server, stamps)
        elif len(rows := np.flatnonzero(own)):
            at[rows] = _locate(epochs, server, stamps.take(rows))
    old, changes = _is_inherited(epochs, stamps), stamps.kind == CHANGE
    position = np.where(old, stamps.step, stamps.position) * changes
    return Places(at * ~old, position, np.where(changes, stamps.step, stamps.position), stamps.position > 0)


def late(epochs: Sequence[Epoch], places: Places, stamps: Stamps | None = None) -> Mask:
    """Which changes precede one that the history has. Given their stamps, also those that it may have."""
    found = np.zeros(len(places.known), bool)
    for at in np.unique(places.epoch).tolist():
        if at < len(epochs):
            epoch, later = epochs[at], epochs[at + 1 :]
            closed = any(epoch.server in (ANY, it.server) for it in later)
            behind = _less(places[1:3], epoch.high[:2])
            if stamps:
                behind = _less((*places[1:3], stamps.row), (*epoch.high[:2], epoch.high[2] + 1))
                if epoch.log != WAL:  # the last transaction, from another server
                    behind |= (places.position == epoch.high[0]) & (stamps.scope != epoch.high[3])
            found |= (places.epoch == at) & (closed | behind)
    return found & places.known


def ranks(epochs: Sequence[Epoch], places: Places, scopes: Ints) -> Ints:
    """For each change a number that orders it, or 0. Several servers' changes interleave as they arrived."""
    found, names = np.zeros(len(scopes), np.int64), servers(epochs)
    owners = np.array([names.index(it.server) if it.server in names else 0 for it in epochs] or [0])
    for owner in range(len(names) or 1):
        rows = np.flatnonzero(places.known & (owners[places.epoch] == owner))
        columns, by_key = [column[rows] for column in places[:3]], rows
        if _less([it[1:] for it in columns], [it[:-1] for it in columns]).any():
            group = numbered(*columns[:2], scopes[rows])
            columns.insert(2, np.unique(group, return_index=True)[1][group])  # scopes go by their arrival
            moved = np.lexsort(columns[::-1])
            columns, by_key = [column[moved] for column in columns], rows[moved]
        found[by_key] = np.maximum.accumulate(np.where(_differs(columns), rows + 1, 0))
    return found


def numbered(*columns: Ints) -> Ints:
    """For each row a number that rises with its values, and that equal rows share."""
    rows, found = np.lexsort(columns[::-1]), np.empty(len(columns[0]), np.int64)
    found[rows] = _differs([column[rows] for column in columns]).cumsum() - 1
    return found


def is_of(stamps: Stamps, log: str) -> Mask:
    """Which changes come from a log of this name."""
    return np.asarray(stamps.log & _NAME_BITS == Log("", log).number)


def _extend(
    epochs: list[Epoch], server: str, stamps: Stamps, logs: Mapping[int, Log]
) -> tuple[int, Gap | None]:
    """Take in a server's changes up to the first that needs a new epoch, begin that, and say how many."""
    at = _locate(epochs, server, stamps)
    index = max(number for number, it in enumerate(epochs) if it.server == server)
    epoch, current = epochs[index], at == index
    changes, reads = current & (stamps.kind == CHANGE), current & (stamps.kind != CHANGE)
    log = epoch.log or (logs[int(stamps.log[changes.argmax()])].name if changes.any() else "")

    high = _so_far(stamps.position * changes, epoch.high[0])
    later = stamps.time > _so_far(stamps.time * changes, epoch.last)
    back, other = _going_back(replace(epoch, log=log), stamps, changes), changes & ~is_of(stamps, log)
    reached = _so_far(np.maximum(stamps.position, stamps.step) * changes, max(epoch.high[:2]))
    snapshot = epoch.snapshot or int(stamps.position[reads.argmax()] * (high[reads.argmax()] == 0))
    again = (high > 0) & (later | (stamps.position > reached))
    again |= (stamps.kind == FIRST_OF_SNAPSHOT) & (high == 0)
    again &= reads & (stamps.position != snapshot)
    ends = back | other | again
    count = int(ends.argmax()) if ends.any() else len(ends)
    for number in np.unique(at[:count]).tolist():
        own = stamps.take(np.flatnonzero(at[:count] == number)) if (at != number).any() else stamps
        epochs[number] = _grown(epochs[number], own.take(slice(count)), log)
    if count == len(ends):
        return count, None

    time, name = int(stamps.time[count]), logs[int(stamps.log[count])].name
    epochs.append(Epoch(server, first=time, snapshot=int(stamps.position[count] * again[count])))
    if again[count]:
        doubtful = stamps.kind[count] >= SNAPSHOT or stamps.position[count] < reached[count]
        reason = "the connector has taken a new snapshot, which does not tell what was deleted before it"
        return count, Gap(0, len(epochs) - 1, reason * bool(doubtful), snapshot=True)
    if log == XIDS or stamps.scope[count] == LOOSE:
        return count, None
    if not other[count]:
        reason = f"{log} went back to an earlier position, as after a restore or a switchover"
    elif log.startswith(GTIDS) and name.startswith(GTIDS):
        return count, None  # Debezium follows GTIDs only to a server that has all that it has sent
    else:
        reason = f"this change comes from {name}, and the one before from {log}, as after a switchover"
    return count, Gap(0, len(epochs) - 1, reason, snapshot=False)


def _going_back(epoch: Epoch, stamps: Stamps, changes: Mask) -> Mask:
    """Which changes are later than all before them, and yet stand at a place that the log had passed."""

    def previous(values: Ints, start: int) -> Ints:
        return np.concatenate([[start], values[:-1]])

    high, step = _so_far(stamps.position * changes, epoch.high[0]), previous(stamps.step, epoch.high[1])
    reused = (stamps.step < step) & (stamps.scope == previous(stamps.scope, epoch.high[3]))
    reused |= (stamps.step == step) & (epoch.log == WAL)
    reused &= (stamps.position == high) & (high == previous(stamps.position * changes, epoch.high[0]))
    time, sent = stamps.time * changes, np.maximum(stamps.sent, stamps.time) * changes
    later = (time > _so_far(time, epoch.last)) & (sent > _so_far(sent, epoch.sent))
    return np.asarray(later & (stamps.scope != LOOSE) & ((stamps.position < high) | reused))


def _so_far(values: Ints, start: int) -> Ints:
    return np.maximum.accumulate(np.concatenate([[start], values[:-1]]))


def _grown(epoch: Epoch, stamps: Stamps, log: str) -> Epoch:
    if len(reads := np.flatnonzero(stamps.kind != CHANGE)):
        epoch = replace(epoch, snapshot=epoch.snapshot or int(stamps.position[reads[0]]))
        stamps = stamps.take(np.flatnonzero(stamps.kind == CHANGE))
    if not len(stamps.time):
        return epoch
    top = stamps.take(np.flatnonzero(stamps.position == stamps.position.max()))
    at = np.lexsort((top.row, top.step))[-1]
    high = int(top.position[at]), int(top.step[at]), int(top.row[at]), int(top.scope[at])
    last = max(epoch.last, int(stamps.time.max()))
    sent = max(epoch.sent, int(stamps.sent.max()), last)
    return replace(epoch, log=epoch.log or log, last=last, sent=sent, high=max(epoch.high, high))


def _locate(epochs: Sequence[Epoch], server: str, stamps: Stamps) -> Ints:
    """Each change's epoch: an ended one of its server that it fits, or else the latest."""
    own = [at for at, it in enumerate(epochs) if it.server == server]
    found, reads = np.full(len(stamps.log), own[-1]), stamps.kind != CHANGE
    for at, following in reversed(list(pairwise(own))):
        epoch, then = epochs[at], epochs[following]
        fits = (stamps.position <= epoch.high[0]) & (stamps.time <= epoch.last)
        if not then.snapshot:
            fits |= stamps.time < then.first
        found[np.where(reads, stamps.time <= epoch.last, fits & is_of(stamps, epoch.log))] = at
    for at in own if len(own) > 1 else ():
        # A restored server may take its snapshot at the position of an earlier one.
        since = (
            epochs[at].first
            if any(epochs[it].snapshot == epochs[at].snapshot for it in own if it < at)
            else 0
        )
        found[reads & (stamps.position == epochs[at].snapshot) & (stamps.time >= since)] = at
    return found


def _is_inherited(epochs: Sequence[Epoch], stamps: Stamps) -> Mask:
    if not epochs or epochs[0].server != ANY:
        return np.zeros(len(stamps.log), bool)
    return (stamps.step > 0) & (stamps.step <= epochs[0].high[1]) & (stamps.time <= epochs[0].last)


def _less(columns: Sequence[Ints], others: Sequence[Ints | int]) -> Mask:
    less = np.zeros(len(columns[0]), bool)
    for column, other in zip(reversed(columns), reversed(others), strict=True):
        less = (column < other) | ((column == other) & less)
    return less


def _differs(columns: Sequence[Ints]) -> Mask:
    """Which rows are not equal to the one before."""
    differs = np.ones(len(columns[0]), bool)
    differs[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return differs
