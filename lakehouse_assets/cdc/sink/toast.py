"""Filling in the values that a source leaves out of an update because they are large and unchanged."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from lakehouse_assets.cdc.changes import order
from lakehouse_assets.text.tokens import BadRow, Ints, Mask, mask
from storage_core.format.schema import DELETE, INSERT

Lookup = Callable[[pa.Table, list[str]], pa.Table]


def has_any(events: pa.Table) -> bool:
    """Whether some value may be left out."""
    return any(name.startswith(order.UNCHANGED) for name in events.column_names)


def fill(
    events: pa.Table, key: Sequence[str], lookup: Lookup | None, *, strict: bool
) -> tuple[pa.Table, Ints]:
    """The events with each such value taken from the row's previous version, and the rows in order.

    That version is an earlier event, or what `lookup` finds in the table. After a key change it belongs to
    the old key. If there is none the value is null, which `strict` refuses unless a later event replaces it.
    """
    count = len(events)
    rows, keys = order.by_key(events, key)
    flags = {
        name.removeprefix(order.UNCHANGED): mask(events[name])
        for name in events.column_names
        if name.startswith(order.UNCHANGED)
    }
    names = [name for name in events.column_names if name.casefold() in flags and name not in key]

    needy = np.logical_or.reduce(list(flags.values()))
    old_key = order.old_key_rows(events)
    needy[old_key[needy & (old_key >= 0)]] = True
    key_of, first = np.empty(count, np.int64), np.diff(keys, prepend=-1) != 0
    key_of[rows] = keys

    # Versions are numbered through the events and on through the stored rows; -1 is none.
    stored, stored_version = events.select([*key, *names]).slice(0, 0), np.full(first.sum(), -1)
    asked = np.unique(key_of[needy])
    if lookup and len(asked):
        wanted = events.select(key).take(rows[first][asked])
        stored = lookup(wanted, [*key, *names]).cast(stored.schema)
        found = _positions(wanted, stored.select(key))
        stored_version[asked] = np.where(found < 0, -1, count + found)
    previous = stored_version[key_of]
    previous[rows[~first]] = rows[np.flatnonzero(~first) - 1]
    ops = events[order.OP].to_numpy()
    live = np.concatenate([ops != DELETE, np.ones(len(stored), bool), [False]])
    # The key's own version goes first: a new key has one only when the key change is a duplicate.
    before_move = np.where(old_key >= 0, previous[old_key], -1)
    parent = np.where(live[previous], previous, np.where(live[before_move], before_move, -1))
    if order.APPLIED in events.column_names:
        # An applied key change has moved its value already, and the old key may hold another row by now.
        parent = np.where(mask(events[order.APPLIED]) & (ops == INSERT), stored_version[key_of], parent)

    last = np.zeros(count, bool)
    last[rows[np.diff(keys, append=-1) != 0]] = True
    spelled = {name.casefold(): name for name in names}
    for folded, unchanged in flags.items():
        origin = _follow(np.where(unchanged, parent, np.arange(count)), unchanged, len(stored))
        if strict and (lost := last & (origin < 0)).any():
            raise BadRow(
                int(lost.argmax()),
                f"column {spelled.get(folded, folded)!r}: the source left the value out as unchanged, and "
                "the table has no earlier version of the row. Supply its earlier messages or a snapshot, "
                'or accept null with unavailable="null" (--unavailable null)',
            )
        if name := spelled.get(folded):
            versions = pa.chunked_array([*events[name].chunks, *stored[name].chunks], events[name].type)
            filled = versions.take(pa.array(origin, mask=origin < 0))
            events = events.set_column(events.column_names.index(name), name, filled)
    return events, rows


def _follow(step: Ints, unchanged: Mask, stored: int) -> Ints:
    """Where each chain of steps ends. Doubling the step takes a logarithm of the longest chain's length."""
    count = len(step)
    step = np.concatenate([step, np.arange(count, count + stored), [-1]])
    for _ in range(count.bit_length()):
        step, before = step[step], step
        if (step == before).all():
            break
    unresolved = np.concatenate([unchanged, np.zeros(stored + 1, bool)])[step]  # a cycle of key changes
    return np.where(unresolved, -1, step)[:count]


def _positions(wanted: pa.Table, stored: pa.Table) -> Ints:
    """For each of some distinct keys, its row among the stored ones, or -1."""
    rows, keys = order.grouped(pa.concat_tables([wanted, stored]), wanted.column_names)
    second = np.flatnonzero(np.diff(keys) == 0) + 1
    found = np.full(len(wanted), -1)
    found[rows[second - 1]] = rows[second] - len(wanted)
    return found
