"""What a batch does to a table's place in its source's history, from the stamps of its events alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from lakehouse_assets.cdc.changes import order
from lakehouse_assets.cdc.changes.unfit import owner_of
from lakehouse_assets.cdc.decode.stamps import CHANGE, LOOSE, XIDS, Stamps
from lakehouse_assets.cdc.sink.messages import duplicates, epochs
from lakehouse_assets.cdc.sink.messages.epochs import Gap, Key, Places
from lakehouse_assets.cdc.sink.messages.offsets import Head
from lakehouse_assets.cdc.sink.messages.read_task import Part
from lakehouse_assets.cdc.sink.messages.target import MessageTarget
from lakehouse_assets.cdc.sources.ledger import Mark
from lakehouse_assets.cdc.sources.messages import Input
from lakehouse_assets.cdc.spec import Origin, Routes
from lakehouse_assets.text import dms
from lakehouse_assets.text.tokens import BadRow
from storage_core.errors import InvalidInput, NotFound, Unsupported
from storage_core.files.store import FileInfo


@dataclass
class Advance:
    """`head` is the table's after the batch, and `marks` are what the batch adds to those of its files."""

    head: Head
    known: tuple[epochs.Epoch, ...]  # the history before the batch
    marks: dict[str, Mark]
    overwrite: bool = False
    cutoff: Key | None = None  # what precedes this is void
    late: tuple[Key, int] | None = None  # the first key and time among events that applied ones may outdate
    surely_late: bool = False  # some of those have positions that a healthy log never goes back to
    doubt: tuple[int, str] | None = None  # an epoch, and the error unless its snapshot has every row
    merged: bool = False  # several tables or servers feed the table
    loaded_by_dms: bool = False  # the events are DMS's, and follow its full load


class Rewind(NamedTuple):
    """A change of another table shows that the log went back to before some of this table's."""

    server: str
    time: int
    cause: str

    def noted(self, head: Head, member: MessageTarget, *, skips_lost: bool) -> Head:
        """The head with this gap, unless a later snapshot of the table has closed it."""
        if any(it.snapshot and it.first >= self.time for it in head.epochs):
            return head
        error = head.gap or _gap_error(self.cause, member.name, alone=True)
        head = msgspec.structs.replace(head, gap=error, rewound=(self.server, self.time))
        if skips_lost:
            member.warn(f"Went on although changes may be missing: {self.cause}.")
        return head.settled() if skips_lost else head


def rewinds(parts: Mapping[MessageTarget, Sequence[Part]], source: Input) -> dict[MessageTarget, Rewind]:
    """The tables that a restore concerns although their own messages may never show it."""
    members = [it for it in parts if it.spec.order == "position"]
    logs = {log for it in members for part in parts[it] for log in part.logs.values() if log.name}
    if len(members) < 2 or not logs:
        return {}
    files = {number: file for it in members for part in parts[it] for number, file in part.files.items()}
    events = pa.concat_tables(
        part.stamps.append_column("member", pa.repeat(at, len(part.stamps)))
        for at, it in enumerate(members)
        for part in parts[it]
    )
    events = events.sort_by([(order.FILE, "ascending"), (order.BYTE, "ascending")])
    events = order.interleaved(events, {number: it.path for number, it in files.items()})
    stamps, owners, found = Stamps.of(events), events["member"].to_numpy(), dict[MessageTarget, Rewind]()
    for log in logs:
        known = [epochs.latest(it.offset.head.epochs, log) for it in members]
        if (row := epochs.rewound(known, stamps, log)) is None:
            continue
        position, place = stamps.position[row], _place(events, row, files, source)
        beyond = (stamps.log == log.number) & (stamps.kind == CHANGE) & (stamps.position >= position)
        losers = {
            *owners[:row][beyond[:row]].tolist(),
            *(at for at, it in enumerate(known) if it.high[0] >= position),
        }
        cause = f"{place}: {log.name} went back to an earlier position, as after a restore or a switchover"
        found |= {members[at]: Rewind(log.server, int(stamps.time[row]), cause) for at in losers}
    return found


def advance(
    member: MessageTarget, parts: Sequence[Part], source: Input, routes: Routes, origins: Sequence[Origin]
) -> Advance:
    """Place a table's new events. A history that cannot be followed is an error."""
    files = {number: file for part in parts for number, file in part.files.items()}
    events = pa.concat_tables([part.stamps for part in parts])
    events = order.interleaved(events, {number: it.path for number, it in files.items()})
    stamps, before, spec = Stamps.of(events), member.offset.head, member.spec
    truncates = (events[order.OP].to_numpy() == order.TRUNCATE) & (not member.keeps_deleted)
    merging, by_position = routes.merges(member.name), spec.order == "position"

    place = partial(_place, events, files=files, source=source)
    try:
        logs = {number: log for part in parts for number, log in part.logs.items()}
        history, gaps = epochs.unordered(before.epochs, stamps), list[Gap]()
        if by_position:
            history, gaps = epochs.advanced(before.epochs, stamps, logs, merging=merging)
    except BadRow as bad:
        raise InvalidInput(f"{place(bad.row)}: {bad.reason}.") from None
    head = msgspec.structs.replace(
        before,
        epochs=history,
        excluded=tuple(sorted(member.excluded)),
        time=max(before.time, int(stamps.time.max())),
    )
    found = Advance(
        head, before.epochs, _marks(parts, history, files, mutable=source.mutable), bool(truncates.any())
    )
    from_dms = all(dms.position(it.path) for it in files.values()) and bool(stamps.position.all())
    found.loaded_by_dms = from_dms and dms.FULL_LOAD in map(dms.position, (*found.marks, *member.marks()))
    if not by_position:
        found.head = msgspec.structs.replace(head, truncated=None, gap="")
        return found

    names = [name for name in epochs.servers(history) if name]
    _check_servers(names, origins, merging=merging, truncating=found.overwrite)
    alone, gap, found.cutoff = len(names) < 2 and len(origins) < 2, before.gap, before.truncated
    found.merged = not alone
    places, rewound = epochs.placed(history, stamps), member.former.rewound
    if member.reloading and rewound and not (member.superseded or source.skips_lost):
        gap = gap or member.former.gap * bool(((stamps.time < rewound[1]) & (stamps.kind == CHANGE)).any())
    if found.cutoff:
        truncates &= ~places.before((*found.cutoff[:2], found.cutoff[2] + 1))
    found.overwrite = bool(truncates.any())
    for it in (it for it in gaps if not (it.snapshot and member.keeps_deleted and not gap)):
        if it.snapshot and member.reloading and alone and (gap or it.reason) and not source.skips_lost:
            found.cutoff, found.overwrite, gap = (it.epoch, 0, 0), True, ""
            member.superseded = True
        elif it.reason and source.skips_lost:
            member.warn(f"Went on although changes may be missing: {place(it.row)}: {it.reason}.")
        elif it.reason and not gap:
            gap = _gap_error(f"{place(it.row)}: {it.reason}", member.name, alone=alone)
            if it.snapshot and alone and len(gaps) == 1 and not spec.append_only:
                found.doubt, gap = (it.epoch, gap), ""
    if gap and not member.reloading:
        raise NotFound(gap)

    last = places.extreme(truncates & places.known, last=True) if (truncates & places.known).any() else None
    found.head = msgspec.structs.replace(
        head, gap=gap, truncated=max(filter(None, (last, found.cutoff)), default=None)
    )
    late = epochs.late(before.epochs, places) & (truncates if found.overwrite else not spec.append_only)
    if (unordered := epochs.is_of(stamps, XIDS) | spec.append_only).any() and not found.overwrite:
        again = epochs.late(before.epochs, places, stamps) & duplicates.identifiable(stamps)
        late = np.where(unordered, again, late)
    loose = stamps.scope == LOOSE
    late &= ~loose | (stamps.time <= max((it.last for it in before.epochs), default=0))
    if found.head.truncated:
        late &= ~places.before(found.head.truncated)
    if late.any():
        found.late = places.extreme(late, last=False), int(stamps.time[late].min())
        found.surely_late = bool((late & ~loose).any())
    return found


def note_dropped(member: MessageTarget, parts: Sequence[Part], step: Advance) -> None:
    """Put in the head the columns that the source's latest row lacks, and report the new ones among them."""
    named = next((part.named for part in reversed(parts) if part.named), None)
    if not named or step.late or step.merged:  # an old message lacks the newer columns, and so may a shard
        return
    known = step.head.dropped or ()
    met = {name: it.name for part in parts for name, it in part.layout.columns.items()}
    columns = {name: it.name for name, it in member.wanted().layout.columns.items()} | met
    gone = [name for name in columns if not {name, owner_of(name)} & named]
    news = (name for name in gone if name not in known and (member.offset.stored or name in met))
    member.changed(*(f"dropped {columns[name]} at the source" for name in news))
    step.head = msgspec.structs.replace(step.head, dropped=tuple(gone) or msgspec.UNSET)


def _place(events: pa.Table, row: int, files: Mapping[int, FileInfo], source: Input) -> str:
    return source.place(files[events[order.FILE][row].as_py()], events[order.BYTE][row].as_py())


def _gap_error(cause: str, name: str, *, alone: bool) -> str:
    afresh = f"Have the connector take a new snapshot unless it has, and then reload (--reload {name})"
    if not alone:
        afresh = f"Reload it from new topics or files with snapshots of all its sources (--reload {name})"
    return (
        f"{cause}. So the table may have rows that the source has lost. {afresh}. If nothing was lost, go on "
        "with the source option lost=skip. To merge several servers, use --merge-shards."
    )


def _check_servers(
    names: Sequence[str], origins: Sequence[Origin], *, merging: bool, truncating: bool
) -> None:
    if len(names) < 2:
        return
    if not merging:
        table = origins[0][2] if origins and origins[0][2] else "*"
        raise InvalidInput(
            f"the messages come from several servers: {', '.join(names[:5])}. Ingest each one's into a "
            f"database of its own or, if their keys never meet, merge them with source='*.{table}' "
            "(--merge-shards)."
        )
    if truncating:
        raise Unsupported(
            f"the table was truncated on one of the servers {', '.join(names[:5])}, and this table merges "
            "them. Delete that server's rows by hand, and remove the truncate message."
        )


def _marks(
    parts: Sequence[Part], history: Sequence[epochs.Epoch], files: Mapping[int, FileInfo], *, mutable: bool
) -> dict[str, Mark]:
    """How far in the history each file's new messages go."""
    marks: dict[str, Mark] = {}
    for part in parts:
        stamps, numbers = Stamps.of(part.stamps), part.stamps[order.FILE].to_numpy()
        places, rows = epochs.placed(history, stamps), numbers.argsort(kind="stable")
        for own in np.split(rows, np.flatnonzero(np.diff(numbers[rows])) + 1):
            number = int(numbers[own[0]])
            (start, end), mark = part.spans[number], marks.get(files[number].path, Mark())
            position = _highest(places, own[places.known[own]])
            if position and not (mark.steps or mutable):  # what lies before may be deleted
                mark += Mark(steps=((start, 0),))
            steps = ((end, position),) if position else ()
            marks[files[number].path] = mark + Mark(time=int(stamps.time[own].max()), steps=steps)
    return marks


def _highest(places: Places, rows: order.Ints) -> int:
    return epochs.linear(places.extreme(rows, last=True)) if len(rows) else 0
