"""The times of snapshots, which rise with their ids, so that time travel and expiry can search them.

A writer whose clock is slow takes its parent's time. One whose clock is fast is found out by the store's own
clock. The next commit then goes back in time, and says so in the property `CORRECTED`.
"""

from contextlib import suppress

from storage_core import ambient
from storage_core.format.layout import Layout
from storage_core.format.snapshot import Snapshot, no_later_than, properties, recorded_ms, to_millis

# The id of the last snapshot that is dated before its parent. It is carried forward.
CORRECTED = "lakehouse.clock"
# Clocks that differ by less are all taken to be right.
TOLERANCE_MS = 5 * 60_000


def corrected_in(snapshot: Snapshot) -> int:
    """The last snapshot up to this one that went back in time, or 0."""
    return int(properties(snapshot).get(CORRECTED, 0))


def dated(layout: Layout, snapshot: Snapshot) -> Snapshot:
    """A snapshot that was just read. One from the future takes the time of its file."""
    if recorded_ms(snapshot) > ambient.now_ms() + TOLERANCE_MS:
        with suppress(FileNotFoundError):
            written = layout.store.modified_ms(layout.path("snapshot", snapshot.id))
            if recorded_ms(snapshot) > written + TOLERANCE_MS:
                return no_later_than(snapshot, written)
    return snapshot


def stamp(layout: Layout, parent: Snapshot | None, now_ms: int) -> tuple[int, dict[str, str]]:
    """The time of the next snapshot, whose writer's clock says `now_ms`, and the properties to set."""
    if parent is None:
        return now_ms, {}
    earliest = to_millis(parent.time)
    if earliest > now_ms + TOLERANCE_MS:
        earliest = _by_the_store(layout, parent)
    time_ms = max(now_ms, earliest)
    return time_ms, {CORRECTED: str(parent.id + 1)} if time_ms < recorded_ms(parent) else {}


def store_time_ms(layout: Layout) -> int:
    """What the store's own clock says now."""
    probe = f"{layout.home}/lakehouse/clock"
    layout.store.put(probe, b"now", durable=False)
    return layout.store.modified_ms(probe)


def _by_the_store(layout: Layout, parent: Snapshot) -> int:
    """The parent's time, unless the store says that it has not come yet."""
    store, claimed = layout.store, to_millis(parent.time)
    with suppress(FileNotFoundError):
        now_ms = store_time_ms(layout)
        # A disk shares its machine's clock, which is wrong itself if it puts now before the table's creation.
        if claimed > now_ms + TOLERANCE_MS and now_ms >= store.modified_ms(layout.path("schema", 0)):
            return now_ms
    return claimed
