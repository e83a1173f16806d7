"""The three chores. Each says what it did or, in a dry run, what it would do.

They follow the table's options. Those of a policy, given as `options`, are stored first.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise

from lakehouse_assets import engines
from lakehouse_assets.positions import READER, Seen
from lakehouse_assets.upkeep.crowding import crowding, relieve
from lakehouse_assets.upkeep.policy import PolicyOptions, overlaid, unstored
from storage_core import Cleanup, Commit, NotFound, Table
from storage_core.engine import (
    Outlook,
    Runner,
    Supposed,
    history_of,
    mend,
    on_threads,
    preview_expiry,
    preview_orphans,
    preview_partitions,
    preview_tags,
    retention,
)
from storage_core.format.options import Options

STEPS = ("tags", "partitions", "rows", "snapshots", "orphans")


@dataclass(frozen=True)
class Compacted:
    """`engine` is None if nothing was rewritten."""

    files_compacted: int
    bytes_compacted: int
    files_reshredded: int
    engine: engines.Used | None


@dataclass(frozen=True)
class Tagged:
    """The names of automatic tags."""

    tags_created: tuple[str, ...]
    tags_deleted: tuple[str, ...]


@dataclass(frozen=True)
class Expired(Tagged):
    """`held_back_by` are the consumers that keep snapshots beyond their time.

    `deleted_paths` are those of the snapshots, the expired files and the orphans.
    """

    partitions_expired: tuple[str, ...]
    files_of_expired_partitions: int
    rows_expired: int
    files_with_expired_rows: int
    snapshots_expired: int
    expired_through_snapshot: int | None
    files_expired: int
    orphan_files: int
    held_back_by: tuple[str, ...]
    deleted_paths: tuple[str, ...]


def compact(
    table: Table,
    *,
    options: PolicyOptions | None = None,
    full: bool = False,
    where: str | None = None,
    dry_run: bool = False,
    engine: str = "auto",
    spark: engines.Sessions | None = None,
    threads: Runner = on_threads,
) -> Compacted:
    """Merge sorted runs and small files, and shred variants anew. Rows do not change.

    `threads` runs the tasks unless Spark does.
    """
    _store(table, options, dry_run=dry_run)
    due, used = crowding(table, options, full=full, where=where), None
    files, size = due.files_due, due.bytes_due
    if files and not dry_run:
        used, runner = _engine(engine, spark, size, f"Compacting {table.name}")
        commits = relieve(table, runner if used == "spark" else threads, full=full, where=where)
        files, size = sum(it.files_removed for it in commits), sum(it.bytes_removed for it in commits)
    elif full and not dry_run:
        mend(table, runner=threads)
    stale = table.reshred(where=where, dry_run=True)
    if stale.files_removed and not dry_run:
        used, runner = _engine(engine, spark, stale.bytes_removed, f"Reshredding {table.name}")
        stale = table.reshred(where=where, runner=runner if used == "spark" else threads)
    return Compacted(files, size, stale.files_removed, used)


def tag(table: Table, *, options: PolicyOptions | None = None, dry_run: bool = False) -> Tagged:
    """Create the tags that are due, and delete those that have run out."""
    _store(table, options, dry_run=dry_run)
    return _tag(table, options, dry_run=dry_run)[0]


def expire(
    table: Table,
    *,
    options: PolicyOptions | None = None,
    retain_last: int | None = None,
    older_than: timedelta | None = None,
    orphans_after: timedelta | None = None,
    only: Collection[str] = STEPS,
    dry_run: bool = False,
    engine: str = "auto",
    spark: engines.Sessions | None = None,
) -> Expired:
    """Delete old tags, partitions, rows, snapshots and orphan files, or `only` some of these.

    `retain_last` and `older_than` overrule the options for this once, as in `Table.expire_snapshots`.
    """
    _store(table, options, dry_run=dry_run)
    # Tags come first: the snapshot that one is due for may be about to expire.
    tags, outlook = _tag(table, options, dry_run=dry_run) if "tags" in only else (Tagged((), ()), Outlook())
    dropped = preview_partitions(table) if "partitions" in only else []
    partitions = table.expire_partitions(dry_run=dry_run) if dropped else Commit(snapshot=None)
    rows = table.expire_rows(dry_run=True) if "rows" in only else Commit(snapshot=None)
    if rows.files_removed and not dry_run:
        _, runner = _engine(engine, spark, rows.bytes_removed, f"Expiring rows of {table.name}")
        rows = table.expire_rows(runner=runner)
    laggards: tuple[str, ...] = ()
    expired, orphans = Cleanup(snapshot=None), list[str]()
    if "snapshots" in only:
        commits = bool(partitions.files_removed) + bool(rows.files_removed) if dry_run else 0
        # Readers stay where they are once rows have changed.
        supposed = Supposed({} if commits else _idle_readers(table), commits, outlook)
        expired, laggards = _expire_snapshots(
            table, options, supposed, retain_last, older_than, dry_run=dry_run
        )
    if "orphans" in only and dry_run:
        orphans = preview_orphans(table, orphans_after, outlook, expired)
    elif "orphans" in only:
        orphans = list(table.remove_orphan_files(older_than=orphans_after).files)
    snapshot_files = [history_of(table).layout.path("snapshot", number) for number in expired.snapshots]
    return Expired(
        tags_created=tags.tags_created,
        tags_deleted=tags.tags_deleted,
        partitions_expired=tuple(dropped),
        files_of_expired_partitions=partitions.files_removed,
        rows_expired=rows.rows,
        files_with_expired_rows=rows.files_removed,
        snapshots_expired=len(expired.snapshots),
        expired_through_snapshot=max(expired.snapshots, default=None),
        files_expired=len(expired.files),
        orphan_files=len(orphans),
        held_back_by=laggards,
        deleted_paths=(*snapshot_files, *expired.files, *orphans),
    )


def _tag(table: Table, options: PolicyOptions | None, *, dry_run: bool) -> tuple[Tagged, Outlook]:
    changes, outlook = (
        preview_tags(table, overlaid(table, options)) if dry_run else (table.maintain_tags(), Outlook())
    )
    return Tagged(tuple(changes.created), tuple(changes.deleted)), outlook


def _store(table: Table, options: PolicyOptions | None, *, dry_run: bool) -> None:
    if not dry_run and (changed := unstored(table, options)):
        table.alter(options=changed)


def _engine(
    engine: str, spark: engines.Sessions | None, size: int, doing: str
) -> tuple[engines.Used, Runner]:
    from lakehouse_assets.spark.engine_choice import AUTO_BYTES

    return engines.choose(engine, large=size >= AUTO_BYTES, spark=spark, doing=doing)


def _expire_snapshots(
    table: Table,
    options: PolicyOptions | None,
    supposed: Supposed,
    retain_last: int | None,
    older_than: timedelta | None,
    *,
    dry_run: bool,
) -> tuple[Cleanup, tuple[str, ...]]:
    rules = overlaid(table, options)
    least, _, age = retention(Options(rules), retain_last, older_than)
    if dry_run:
        expired = preview_expiry(table, rules, supposed, retain_last=retain_last, older_than=older_than)
    else:
        for name, snapshot in supposed.consumers.items():
            with suppress(NotFound):
                table.set_consumer(name, snapshot)
        expired = table.expire_snapshots(retain_last=retain_last, older_than=older_than)
    return expired, _laggards(table, {**table.consumers(), **supposed.consumers}, least, age)


def _idle_readers(table: Table) -> dict[str, int]:
    """Where readers can move, past commits that changed no rows, so that a quiet table's can expire."""
    latest, moved = Seen.latest(table), {}
    for name, held in table.consumers().items():
        if name.startswith(READER) and held < latest.snapshot:
            with suppress(NotFound):
                if table.data_version(snapshot=held) == latest.data_version:
                    moved[name] = latest.snapshot
    return moved


def _laggards(table: Table, consumers: Mapping[str, int], least: int, age: timedelta) -> tuple[str, ...]:
    """The consumers that are further behind than snapshots are kept. An abandoned one is, for ever."""
    snapshots, cutoff = table.snapshots(), datetime.now(UTC) - age
    due = {
        old.id for old, new in pairwise(snapshots) if new.time < cutoff and old.id <= snapshots[-1].id - least
    }
    return tuple(f"{name} (snapshot {at})" for name, at in consumers.items() if at in due)
