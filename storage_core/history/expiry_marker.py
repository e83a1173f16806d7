"""The floor: what expiry announces before it deletes a snapshot.

Whoever needs a snapshot to stay writes a hold and then looks at the floor. Expiry writes the floor and then
looks at the holds, so at least one of them sees the other. The floor also lists the snapshots that went
before it, which tells a writer that stalled whether its commit was among them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from storage_core.format.layout import Layout
from storage_core.format.snapshot import Snapshot, decode_snapshot

_LEDGER = 4096
_UNKNOWN = "-"


@dataclass(frozen=True)
class Floor:
    """Snapshots below `id` may be gone. `marks` identify them by id, as far back as is known."""

    id: int
    uuid: str
    marks: Mapping[int, str]


def mark(snapshot: Snapshot) -> str:
    """A snapshot's identity, as its descendants and the floor record it."""
    return snapshot.uuid.replace("-", "")[-14:]


def floor_above(layout: Layout, snapshot_id: int) -> Floor | None:
    """The highest floor, if an expiry may be deleting this snapshot or has done so."""
    ids = _floors(layout)
    while True:
        for floor_id in (n for n in reversed(ids) if n > snapshot_id):
            try:
                floor = layout.load(_path(layout, floor_id), _decode)
                kept = layout.load(layout.path("snapshot", floor_id), decode_snapshot)
            except FileNotFoundError:
                continue
            if kept.uuid == floor.uuid:  # Java's rollback reuses ids, and leaves floors that mean nothing
                return floor
        if max(ids, default=0) <= snapshot_id or (again := _floors(layout)) == ids:
            return None
        ids = again  # a higher floor has replaced those


def announce_floor(layout: Layout, oldest_kept: Snapshot, going: Sequence[Snapshot]) -> None:
    """Say that everything before a snapshot is about to go. `going` must hold only true snapshots."""
    earlier = floor_above(layout, 0)
    if earlier and earlier.id >= oldest_kept.id:
        return
    marks = {**(earlier.marks if earlier else {}), **{snapshot.id: mark(snapshot) for snapshot in going}}
    first = max(min(marks, default=oldest_kept.id), oldest_kept.id - _LEDGER)
    ledger = [marks.get(n, _UNKNOWN) for n in range(oldest_kept.id - 1, first - 1, -1)]
    text = " ".join(["1", str(oldest_kept.id), oldest_kept.uuid, *ledger])
    layout.store.put(_path(layout, oldest_kept.id), text.encode())
    for floor_id in _floors(layout):
        if floor_id < oldest_kept.id:
            layout.store.delete(_path(layout, floor_id))


def _decode(data: bytes) -> Floor:
    """Words: the format's version, the floor's id and uuid, and the marks below it, nearest first."""
    version, number, uuid, *ledger = data.decode().split()
    if version != "1":
        raise ValueError(f"its version is {version[:20]}")
    marks = {int(number) - 1 - i: word for i, word in enumerate(ledger) if word != _UNKNOWN}
    return Floor(int(number), uuid, marks)


def _floors(layout: Layout) -> list[int]:
    names = layout.store.names(f"{layout.home}/lakehouse/floor")
    return sorted(int(name[6:]) for name in names if name.startswith("floor-") and name[6:].isdecimal())


def _path(layout: Layout, snapshot_id: int) -> str:
    return f"{layout.home}/lakehouse/floor/floor-{snapshot_id}"
