"""Plans, tasks and commits, for the packages of this project that distribute work. Not a public interface."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from storage_core.datafiles.paths import Path
from storage_core.errors import about
from storage_core.format.options import Options
from storage_core.format.partitions import describe
from storage_core.format.schema import TableSchema
from storage_core.history.carried import Progress
from storage_core.history.commit import Commit, summed
from storage_core.history.history import History
from storage_core.maintenance.expiry import Cleanup, Supposed, expire_snapshots, retention
from storage_core.maintenance.hash_indexes import rebuild_damaged
from storage_core.maintenance.orphans import remove_orphan_files
from storage_core.maintenance.partitions import old_partitions
from storage_core.maintenance.references import Outlook
from storage_core.maintenance.tag_policy import TagChanges, due_snapshot, maintain_tags
from storage_core.read import changes, scan
from storage_core.read.changes import ChangePlan
from storage_core.read.scan import Scan
from storage_core.read.splits import Split, SplitReader
from storage_core.table.table import Table
from storage_core.table.writing import tagged
from storage_core.tasks import Runner, on_threads
from storage_core.types.datatypes import Type
from storage_core.write import committer, plan, widen
from storage_core.write.conform import POSITION, cast_columns
from storage_core.write.plan import Routing, WritePlan
from storage_core.write.stager import Staged

__all__ = [
    "POSITION",
    "ChangePlan",
    "Outlook",
    "Routing",
    "Runner",
    "Scan",
    "Split",
    "SplitReader",
    "Staged",
    "Supposed",
    "WritePlan",
    "cast_columns",
    "commit_write",
    "definition",
    "history_of",
    "mend",
    "on_threads",
    "plan_changes",
    "plan_scan",
    "plan_write",
    "preview_expiry",
    "preview_orphans",
    "preview_partitions",
    "preview_tags",
    "retention",
    "summed",
    "widen_key",
]


def history_of(table: Table) -> History:
    """What lies behind the facade."""
    return table._history


def definition(table: Table) -> TableSchema:
    """The table's current columns, keys and options, read once."""
    with about(table.name):
        return history_of(table).current().schema


def plan_scan(
    table: Table,
    *,
    columns: Sequence[str] | None = None,
    where: str | None = None,
    snapshot: int | None = None,
    tag: str | None = None,
    timestamp: datetime | str | None = None,
    paths: Mapping[str, Path] | None = None,
) -> Scan:
    """The splits of `Table.read`. `paths` are further columns, by their names."""
    with about(table.name):
        return scan.plan_scan(
            history_of(table).at(snapshot=snapshot, tag=tag, timestamp=timestamp), columns, where, paths
        )


def plan_changes(
    table: Table, start: int | str, end: int | str | None = None, *, columns: Sequence[str] | None = None
) -> ChangePlan:
    """The tasks of `Table.changes`."""
    with about(table.name):
        return changes.plan_changes(history_of(table), start, end, columns)


def plan_write(
    table: Table,
    *,
    overwrite: bool = False,
    where: str | None = None,
    commit_id: tuple[str, int] | None = None,
    if_snapshot: int | None = None,
    progress: Sequence[Progress] = (),
    watermark: datetime | int | None = None,
) -> WritePlan:
    """The plan of `Table.write` or `Table.overwrite`."""
    with about(table.name):
        return plan.plan_write(
            history_of(table),
            overwrite=overwrite,
            where=where,
            commit_id=commit_id,
            if_snapshot=if_snapshot,
            progress=progress,
            watermark=watermark,
        )


def commit_write(
    table: Table, planned: WritePlan, staged: Sequence[Staged], *, runner: Runner = on_threads
) -> Commit:
    """Commit what the plan's tasks returned.

    After a `CommitConflict` or a replay the files are still there: commit them under other terms, or `abort`.
    """
    with about(table.name):
        history = history_of(table)
        return tagged(
            history, planned, committer.commit_write(history, planned, staged, runner, retryable=True)
        )


def widen_key(table: Table, types: Mapping[str, Type], *, runner: Runner = on_threads) -> None:
    """Widen key, bucket-key or partition columns by rewriting the rows. Types that they have are a no-op.

    Rows, field ids, progress, tags and consumers stay. A write planned earlier raises `CommitConflict`.
    A table that has never held a row takes any type.
    """
    with about(table.name):
        widen.widen_key(history_of(table), types, runner)


def mend(table: Table, *, runner: Runner = on_threads) -> None:
    """What a full compaction does first: finish widening a key, and build damaged hash indexes again."""
    with about(table.name):
        widen.finish_widening(history_of(table), runner)
        rebuild_damaged(history_of(table))


def preview_expiry(
    table: Table,
    overrides: Mapping[str, str],
    supposed: Supposed,
    *,
    retain_last: int | None = None,
    older_than: timedelta | None = None,
) -> Cleanup:
    """What `Table.expire_snapshots` would do under these options, after what is supposed."""
    with about(table.name):
        return expire_snapshots(
            history_of(table), retain_last, older_than, dry_run=True, overrides=overrides, supposed=supposed
        )


def preview_orphans(table: Table, older_than: timedelta | None, tags: Outlook, expired: Cleanup) -> list[str]:
    """What `Table.remove_orphan_files` would delete after these changes of tags, and this expiry."""
    history, floor = history_of(table), max(expired.snapshots, default=-1) + 1
    with about(table.name):
        outlook = replace(tags, branch=history.layout.branch, floor=floor)
        return sorted(
            {*remove_orphan_files(history, older_than, dry_run=True, outlook=outlook).files}
            - {*expired.files}
        )


def preview_partitions(table: Table) -> list[str]:
    """The partitions that `Table.expire_partitions` would drop."""
    with about(table.name):
        view = history_of(table).current()
        return sorted(describe(partition, view.schema) for partition in old_partitions(view)[1])


def preview_tags(table: Table, overrides: Mapping[str, str]) -> tuple[TagChanges, Outlook]:
    """What `Table.maintain_tags` would do under these options, and what that means for the files in use."""
    with about(table.name):
        history, options = history_of(table), Options({**definition(table).options.raw, **overrides})
        changes = maintain_tags(history, options, dry_run=True)
        tagged = due_snapshot(history, options) if changes.created else None
        return changes, Outlook(tagged=[tagged] if tagged else [], tags_deleted=changes.deleted)
