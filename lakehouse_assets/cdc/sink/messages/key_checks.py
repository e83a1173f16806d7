"""What messages show of a key that does not identify the source's rows. Each finding stops the table.

Rows do not record where they came from. But a source never inserts a row that it has, so an insert onto a
live row is another row with the same key, unless it is a repeat.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from lakehouse_assets.cdc.changes import order
from lakehouse_assets.cdc.decode.stamps import CHANGE, SNAPSHOT, Stamps
from lakehouse_assets.common import checksums
from lakehouse_assets.text.tokens import BadRow, Mask, mask
from storage_core import Table
from storage_core.engine.rows import find_keys
from storage_core.format.schema import DELETE, INSERT, UPDATE_AFTER

_SHARED = (
    "two of the merged tables or servers have a row with this key, so one would replace the other. Drop the "
    'table, and ingest it again with computed={"shard": "source_table()"} or source_database() in its '
    "primary_key, or each server into a database of its own. If they are one row, go on with the source "
    "option lost=skip"
)
_REPEATED = (
    "this inserts another row with the key ({}) of a live one, and would replace it. Drop the table, and "
    "ingest it again with the source's own primary key. If the key is right and a delete or a truncate is "
    "missing, go on with the source option lost=skip"
)


def check_shards(
    events: pa.Table, key: Sequence[str], columns: Sequence[str], table: Table | None, *, snapshots: bool
) -> None:
    """Refuse a key that two merged sources use at once. `columns` are those that the source fills.

    With `snapshots`, no source has been read twice, so the rows of a snapshot count as inserts.
    """
    rows, first, live = _in_order(events, key)
    stamps, origins = Stamps.of(events).take(rows), events[order.ORIGIN].fill_null(0).to_numpy()[rows]
    other = np.zeros(len(rows), bool)
    for names in (origins, stamps.log >> 31):  # a tombstone names no server
        other |= (names != np.roll(names, 1)) & (names != 0) & (np.roll(names, 1) != 0)
    _refuse(rows[live & other], _SHARED)
    new = first & (origins != 0) & (events[order.OP].to_numpy()[rows] == INSERT) & ~_applied(events)[rows]
    new &= (stamps.kind == CHANGE) | (snapshots & (stamps.position > 0))
    if table is not None:
        _refuse(_onto_stored(events, rows[new], key, columns, table), _SHARED)


def check_declared(events: pa.Table, key: Sequence[str], columns: Sequence[str], table: Table | None) -> None:
    """Refuse a declared key that two rows of one source table have, where messages do not name its own.

    A delete may arrive late, so two inserts prove that only in one snapshot, or if they differ in a column
    `id` outside the key, which is likely the source's key.
    """
    ids = [name for name in columns if name.casefold() == "id" and name not in key]
    stamps, reason = Stamps.of(events), _REPEATED.format(", ".join(key))
    inserts = (events[order.OP].to_numpy() == INSERT) & mask(events[order.ORIGIN].is_valid())
    if not ids:
        inserts &= (stamps.kind >= SNAPSHOT) & (stamps.position > 0)
        if len(events.select(key).filter(inserts).group_by(list(key)).aggregate([])) == inserts.sum():
            return
    rows, first, live = _in_order(events, key)
    at = np.flatnonzero(live & inserts[rows] & np.roll(inserts[rows], 1))
    earlier, later, values = rows[at - 1], rows[at], events.select(ids or columns)
    differ = checksums.of_rows(values.take(earlier)) != checksums.of_rows(values.take(later))
    _refuse(later[differ & (bool(ids) | (stamps.position[earlier] == stamps.position[later]))], reason)
    if ids and table is not None:
        new = rows[first & (inserts & ~_applied(events))[rows]]
        _refuse(_onto_stored(events, new, key, ids, table), reason)


def check_updates(events: pa.Table, key: Sequence[str], table: Table | None) -> None:
    """Refuse an update of a row that a full load of DMS's did not have, since the update changed its key."""
    rows, first, _ = _in_order(events, key)
    ops = events[order.OP].to_numpy()
    starts, ends = rows[first], rows[np.roll(first, -1)]
    # A row that is deleted while the load runs has changes, and is not in the load.
    starts = starts[(ops[starts] == UPDATE_AFTER) & (ops[ends] != DELETE) & ~_applied(events)[starts]]
    if table is not None and len(starts):
        wanted = events.select(key).take(starts)
        found = table.lookup(wanted, columns=list(key)).cast(wanted.schema)
        starts = starts[find_keys(wanted.columns, found.columns) < 0]
    _refuse(
        starts,
        "this updates a row that the table lacks. If it changed the row's key, DMS does not name the old "
        "one: go on with the source option lost=skip, and delete the old row with SQL. If an earlier file is "
        "yet to come, the table goes on once it has",
    )


def without_incomplete(events: pa.Table, key: Sequence[str], *, strict: bool) -> pa.Table:
    """Drop MongoDB's updates that have no document. With `strict`, a later change must outdate each."""
    incomplete = mask(events[order.INCOMPLETE])
    if strict:
        rows, first, _ = _in_order(events, key)
        last = rows[np.roll(first, -1)]
        _refuse(
            last[(incomplete & ~_applied(events))[last]],
            "the update has no document. Set the connector's capture.mode=change_streams_update_full, and "
            "have it take a new snapshot. If the document was deleted right after, the table goes on once "
            "the delete arrives, or with the source option lost=skip",
        )
    return events.filter(~incomplete)


def _in_order(events: pa.Table, key: Sequence[str]) -> tuple[order.Ints, Mask, Mask]:
    """The rows by key; which of those are their key's first; and which follow a live row of their key."""
    rows, numbers = order.by_key(events, key)
    first = np.diff(numbers, prepend=-1) != 0
    return rows, first, ~first & np.roll(events[order.OP].to_numpy()[rows] != DELETE, 1)


def _applied(events: pa.Table) -> Mask:
    known = order.APPLIED in events.column_names
    return mask(events[order.APPLIED]) if known else np.zeros(len(events), bool)


def _onto_stored(
    events: pa.Table, inserts: order.Ints, key: Sequence[str], columns: Sequence[str], table: Table
) -> order.Ints:
    """Those inserts whose key has a stored row that no event equals in `columns`, as a repeat would."""
    if not len(inserts) or table.latest_snapshot() is None:
        return inserts[:0]
    values = events.select(list(dict.fromkeys((*key, *columns))))
    wanted = values.select(key).take(inserts)
    if not len(stored := table.lookup(wanted, columns=values.column_names).cast(values.schema)):
        return inserts[:0]
    others = stored.filter(~np.isin(checksums.of_rows(stored), checksums.of_rows(values)))
    return inserts[find_keys(wanted.columns, others.select(key).columns) >= 0]


def _refuse(rows: order.Ints, reason: str) -> None:
    if len(rows):
        raise BadRow(int(rows.min()), reason)
