"""Which written partitions no longer stand for their inputs and code.

What the tables cannot tell is noted in Dagster's instance, where the sensor and the steps both see it.
"""

from collections.abc import Collection, Mapping
from typing import Any

import dagster as dg
import msgspec

from lakehouse_assets.common.positions import Seen
from lakehouse_assets.orchestration.steps import ranges
from lakehouse_assets.orchestration.steps.derived_table import Derived
from lakehouse_assets.orchestration.steps.expiry import Expired
from lakehouse_assets.orchestration.steps.inputs import Window, window_of
from lakehouse_assets.orchestration.steps.ledger import Ledger

# The snapshot that a write must have read to hold the change, and perhaps the uuid of one that does not.
_Note = int | tuple[int, str | None]


class LateChanges:
    """The partitions whose inputs have changed, or may have, and that are not rerun."""

    def __init__(self, instance: dg.DagsterInstance, label: str, ledger: Ledger) -> None:
        self._storage, self._slot = instance.daemon_cursor_storage, f"lakehouse/late_changes/{label}"
        self._written, self._forgot = ledger.by_key(), ledger.forgot
        self._stored = self._storage.get_cursor_values({self._slot}).get(self._slot)
        self._notes = msgspec.json.decode(self._stored or "{}", type=dict[str, dict[str, _Note]])

    @property
    def kept(self) -> bool:
        """Whether this instance has taken notes for the table before."""
        return self._stored is not None

    def note(self, source: str, found: Mapping[str, int]) -> None:
        """`found` has, by partition, the snapshot of `source` that it lacks."""
        for key, snapshot in found.items():
            read = self._written[key].inputs.get(source, Seen()) if key in self._written else Seen()
            self._notes.setdefault(source, {})[key] = (snapshot, read.uuid)

    def save(self) -> None:
        if (text := msgspec.json.encode(self._open()).decode()) != self._stored:
            self._storage.set_cursor_values({self._slot: text})

    def keys(self) -> set[str]:
        return {key for notes in self._open().values() for key in notes}

    def _open(self) -> dict[str, dict[str, _Note]]:
        return {
            source: {key: note for key, note in notes.items() if self._lacks(key, source, note)}
            for source, notes in self._notes.items()
        }

    def _lacks(self, key: str, source: str, note: _Note) -> bool:
        if key not in self._written:
            return self._forgot
        if (read := self._written[key].inputs.get(source)) is None:  # It is no longer an input.
            return False
        return (
            read.snapshot < note if isinstance(note, int) else read.snapshot < note[0] or read.uuid == note[1]
        )


def windows_of(
    table: Derived, key: dg.AssetKey, graph: Any, instance: dg.DagsterInstance
) -> dict[str, list[Window | None]]:
    """How each input is read. None stands for all of it."""
    found: dict[str, list[Window | None]] = {}
    for one in table.ins.values():
        window = window_of(one, key, graph, instance)
        # Every change touches every partition, which would rerun all of history unless a limit is set.
        if window and window.upstream and table.repair_late is None:
            whole = isinstance(graph.get_partition_mapping(key, window.upstream), dg.AllPartitionMapping)
            window = None if whole else window
        found.setdefault(one.table, []).append(window)
    return found


def outdated_partitions(
    table: Derived,
    ledger: Ledger,
    whole: Mapping[str, tuple[Seen, Expired | None]],
    instance: dg.DagsterInstance,
    now: float,
) -> tuple[set[str], set[str]]:
    """Those built by older code or from an older version of a `whole` input, and those of them to rerun."""
    definition = table.target.partitions_def
    assert definition is not None
    if not table.target.repeatable:
        return set(), set()
    versions = {
        name: {head.data_version, *(lost.versions if lost else ())} for name, (head, lost) in whole.items()
    }
    repairing = {one.table for one in table.ins.values() if one.repair}
    codes = table.current_codes({write.code for write in ledger.writes}, instance)
    outdated, to_repair = set[str](), set[str]()
    for write in ledger.writes:
        changed = {n for n, same in versions.items() if write.inputs.get(n, Seen()).data_version not in same}
        outdated.update(write.keys if changed or write.code not in codes else ())
        to_repair.update(write.keys if changed & repairing else ())

    def within(keys: Collection[str], reach: Any) -> set[str]:
        return {*keys} & {*ranges.cells(ranges.recent(definition, reach, instance, now))} if keys else set()

    due = within(to_repair, table.repair_late) | within(outdated if table.automatic else (), None)
    return within(outdated, ranges.ALL), due
