"""Reading a step's inputs: which rows, as of which snapshot, as which kind of frame."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import dagster as dg
import pyarrow as pa

from lakehouse_assets.common.positions import Seen
from lakehouse_assets.orchestration import specs
from lakehouse_assets.orchestration.declarations import In, selected
from lakehouse_assets.orchestration.partitions import PartitionLayout
from lakehouse_assets.orchestration.resource import Lakehouse
from lakehouse_assets.orchestration.steps import frames
from lakehouse_assets.orchestration.steps.ledger import WHOLE, Ledger, progress_name
from lakehouse_assets.orchestration.steps.target import Target
from storage_core import NotFound, SnapshotExpired, Table, Unavailable, Unsupported
from storage_core.engine import definition
from storage_core.engine.versions import frozen
from storage_core.expr.filters import Where, all_of, bind, not_null
from storage_core.expr.predicate import passes

LEASE = timedelta(hours=24)
# A sensor that compared changes for longer would be timed out, again and again.
LONGEST_COMPARISON = timedelta(seconds=20)
_PLACED_AT_ONCE = 1_000_000  # rows


@dataclass(frozen=True)
class Window:
    """How an input's rows fall into partitions: the reader's own, or those of the `upstream` asset."""

    layout: PartitionLayout
    read: In
    upstream: dg.AssetKey | None = None
    readers_of: Callable[[str], Iterable[str]] | None = None

    def touched(self, source: Table, start: int, end: int, candidates: Sequence[str]) -> set[str] | None:
        """The reader's partitions in which a changed row was or is. None if that cannot be told."""
        wanted = bind(self.read.where, definition(source)) if self.read.where else None
        deciding = [*self.layout.columns, *sorted(wanted.columns if wanted else ())]
        columns = (own := selected(self.read)) and list(dict.fromkeys([*own, *deciding]))
        deadline = time.monotonic() + LONGEST_COMPARISON.total_seconds()
        found: set[str] = set()
        values: list[pa.Table] = []

        def place() -> None:
            """Its cost follows the number of partitions, so it takes many batches at once."""
            if values:
                among = self.layout.defined(_written(source, start, end) if self.readers_of else candidates)
                found.update(self.layout.count(pa.concat_tables(values), among))
                values.clear()

        try:
            for batch in frozen(source, end).change_batches(start, columns=columns):
                rows = pa.table(batch)
                rows = rows.filter(passes(wanted, rows)) if wanted else rows
                values.append(
                    rows.select([name for name in rows.column_names if name in self.layout.columns])
                )
                if sum(map(len, values)) > _PLACED_AT_ONCE:
                    place()
                if time.monotonic() > deadline:
                    return None
            place()
        except NotFound:
            return None
        return {key for parent in found for key in self.readers_of(parent)} if self.readers_of else found


def _written(source: Table, *snapshots: int) -> set[str]:
    """The partitions that the source's own asset had written by any of these snapshots."""
    texts = (source.progress(progress_name(None), snapshot=snapshot) for snapshot in snapshots if snapshot)
    return {key for text in texts for key in Ledger.parse(source.name, text).by_key()}


def window_of(one: In, reader: dg.AssetKey, graph: Any, instance: dg.DagsterInstance) -> Window | None:
    """None if each partition of the reader takes the whole input."""
    node = graph.get(reader)
    if one.window is not None:
        return Window(PartitionLayout.of(one.table, "window", node.partitions_def, one.window), one)
    if node.partitions_def is None and one.partition_mapping is None:
        return None
    for key in node.parent_keys:
        parent = graph.get(key)
        columns = specs.settings_of(parent.metadata).get("partition_by")
        if parent.partitions_def and columns and specs.table_of(key, parent.metadata) == one.table:

            def readers_of(partition: str, key: dg.AssetKey = key) -> Iterable[str]:
                with dg.partition_loading_context(dynamic_partitions_store=instance):
                    return list(graph.get_child_partition_keys_of_parent(partition, key, reader))

            return Window(
                PartitionLayout.of(one.table, "partition_by", parent.partitions_def, columns),
                one,
                key,
                readers_of,
            )
    return None


class Reads(ExitStack):
    """The inputs of one step. Each table is read at one snapshot, which is kept until this is closed."""

    def __init__(self, lakehouse: Lakehouse) -> None:
        super().__init__()
        self.lakehouse = lakehouse
        self.catalog = lakehouse.catalog()
        self.seen: dict[str, Seen] = {}
        self.consumed: list[str] = []
        self._ledgers: dict[str, Ledger] = {}
        self._frozen: dict[str, Table] = {}

    def ledger(self, target: Target) -> Ledger:
        """The target's ledger as it was when this step first asked."""
        if target.label not in self._ledgers:
            self._ledgers[target.label] = Ledger.of(target.stored(self.catalog), target.feed)
        return self._ledgers[target.label]

    def pin(self, name: str) -> Table:
        """The table, frozen at the snapshot that this step reads."""
        if name not in self._frozen:
            table = self.catalog.table(name)
            snapshot = table.latest_snapshot()
            with suppress(Unavailable, Unsupported):  # Another team's table may be ours to read only.
                snapshot = self.enter_context(table.pin(lease=LEASE)).snapshot
            self.seen[name] = Seen.at(table, snapshot.id if snapshot else 0)
            self._frozen[name] = frozen(table, self.seen[name].snapshot)
        return self._frozen[name]

    def rows(
        self, one: In, kind: frames.Kind, layout: PartitionLayout | None = None, keys: Sequence[str] = ()
    ) -> Any:
        """The input's rows, within the partitions `keys` of `layout` if there is one."""
        table = self.pin(one.table)
        where: Where | None = one.where or None
        if layout:
            where = all_of([where, layout.where(keys, table.schema)])
            if one.window is not None:
                layout.check_spelling(_sample(table, layout.columns))
        if kind == "spark":
            from lakehouse_assets.spark import read

            return read(self.lakehouse.spark_session, table, columns=selected(one), where=where)
        return frames.from_arrow(table.read(columns=selected(one), where=where), kind)

    def changes(self, one: In, kind: frames.Kind, target: Target) -> Any:
        """What has changed in the input since the last write of `target` read it."""
        last = self.ledger(target).by_key().get(WHOLE)
        table = self.pin(one.table)
        seen = last.inputs.get(one.table, Seen()) if last else Seen()
        start = seen.resume_from(table, target.consumer)
        if start is None:
            raise SnapshotExpired(
                f"{target.table} last read snapshot {seen.snapshot} of {one.table}, which is gone, so the "
                f"changes since cannot be found. Drop {target.table} and materialize it again."
            )
        self.consumed.append(one.table)
        if kind == "spark":
            from lakehouse_assets.spark import read_changes

            return read_changes(self.lakehouse.spark_session, table, start, columns=selected(one))
        return frames.from_arrow(table.changes(start, columns=selected(one)), kind)

    def hold_consumed(self, target: Target) -> None:
        """After the commit: keep what the next read of changes will start from."""
        for name in self.consumed:
            if snapshot := self.seen[name].snapshot:
                self.catalog.table(name).set_consumer(target.consumer, snapshot)


def _sample(table: Table, columns: list[str]) -> pa.Table:
    schema = table.schema
    if not any(
        pa.types.is_string(schema.field(c).type) or pa.types.is_integer(schema.field(c).type) for c in columns
    ):
        return schema.empty_table()
    batches = table.batches(columns=columns, where=not_null(columns))
    return next((pa.table(batch.slice(0, 1)) for batch in batches if batch.num_rows), schema.empty_table())
