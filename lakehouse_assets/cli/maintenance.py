"""The commands that look after tables: `compact`, `auto-tag`, `expire`, `maintain` and `verify`."""

from contextlib import suppress
from dataclasses import asdict
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lakehouse_assets.cli import arguments, consent
from lakehouse_assets.cli.arguments import (
    AtSnapshot,
    AtTag,
    AtTime,
    DryRun,
    Engine,
    EngineOption,
    Output,
    Partitions,
    Tables,
    Warehouse,
    Yes,
    chosen,
    duration,
    existing,
)
from lakehouse_assets.cli.output import Format, complain
from lakehouse_assets.cli.progress import Meter
from lakehouse_assets.cli.report import Record
from lakehouse_assets.cli.table_loop import TableLoop, outcome

if TYPE_CHECKING:
    from storage_core import Table
    from storage_core.engine import Maintenance, Policy

_COMPACTED = ("files_compacted", "bytes_compacted", "files_reshredded", "engine")
_TAGGED = ("tags_created", "tags_deleted")
_EXPIRED = (
    *_TAGGED,
    *("files_of_expired_partitions", "files_with_expired_rows", "snapshots_expired", "files_expired"),
    *("orphan_files", "held_back_by"),
)
# After the others, since programs may count the columns of the CSV output.
_DETAILS = ("partitions_expired", "rows_expired", "expired_through_snapshot", "deleted_paths")

OrphansAfter = Annotated[
    str | None,
    typer.Option(
        metavar="DURATION",
        help="The age at which a file that no commit names goes, by default 3d. No write may take longer.",
    ),
]


class Step(StrEnum):
    """What `expire` deletes, in its order."""

    TAGS = "tags"
    PARTITIONS = "partitions"
    ROWS = "rows"
    SNAPSHOTS = "snapshots"
    ORPHANS = "orphans"


class Period(StrEnum):
    """How often a tag is made."""

    HOUR = "hour"
    DAY = "day"


def compact(
    tables: Tables = None,
    *,
    warehouse: Warehouse,
    full: Annotated[bool, typer.Option("--full", help="Merge every bucket completely, due or not.")] = False,
    where: Partitions = None,
    engine: EngineOption = Engine.AUTO,
    dry_run: DryRun = False,
    output: Output = Format.TABLE,
) -> None:
    """Merge small files. The rows stay as they are.

    Examples:
      lakehouse compact
      lakehouse compact shop.orders --full --where "day < '2025-01-01'"
    """

    catalog = existing(warehouse)

    def work(name: str, dry: bool, meter: Meter) -> Record:
        steps = _steps(catalog.table(name), dry, meter, engine)
        return _record(steps.compact(full=full, where=where), dry=dry)

    TableLoop("Compacting", _COMPACTED, work).run(chosen(catalog, tables), output, dry_run=dry_run)


def auto_tag(
    tables: Tables = None,
    *,
    warehouse: Warehouse,
    dry_run: DryRun = False,
    yes: Yes = False,
    output: Output = Format.TABLE,
) -> None:
    """Create the tags that are due, and delete those that have run out.

    The tables' tag.* options decide. `maintain --tag-every` sets them.

    Examples:
      lakehouse auto-tag --dry-run
      lakehouse auto-tag ods --yes
    """
    ask = consent.must_ask("auto-tag deletes tags", yes=yes, dry_run=dry_run)

    catalog = existing(warehouse)
    loop = TableLoop(
        "Tagging",
        _TAGGED,
        lambda name, dry, meter: _record(_steps(catalog.table(name), dry, meter).tag(), dry=dry),
    )
    loop.run(chosen(catalog, tables), output, dry_run=dry_run, ask=ask)


def expire(
    tables: Tables = None,
    *,
    warehouse: Warehouse,
    only: Annotated[list[Step] | None, typer.Option(help="Delete only these. Repeatable.")] = None,
    retain_last: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Keep the last N snapshots, and only those unless --older-than."
        ),
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Keep the snapshots that are younger, as in 7d.")
    ] = None,
    orphans_after: OrphansAfter = None,
    engine: EngineOption = Engine.AUTO,
    dry_run: DryRun = False,
    yes: Yes = False,
    output: Output = Format.TABLE,
) -> None:
    """Delete old tags, partitions, rows, snapshots and orphan files.

    The tables' options decide what is old. --retain-last and --older-than overrule them for this run.
    A table with no retention of its own keeps its snapshots for 7 days, and the last ten.

    Examples:
      lakehouse expire --dry-run
      lakehouse expire shop.orders --only snapshots --older-than 7d --retain-last 10
      lakehouse expire ods --only orphans --orphans-after 7d --yes
    """
    steps = [step.value for step in only or Step]
    for flag, given, step in (
        ("--retain-last", retain_last, Step.SNAPSHOTS),
        ("--older-than", older_than, Step.SNAPSHOTS),
        ("--orphans-after", orphans_after, Step.ORPHANS),
    ):
        if given is not None and step not in steps:
            raise typer.BadParameter(f"it concerns {step}, which --only leaves out.", param_hint=flag)
    rules: dict[str, Any] = {
        "only": steps,
        "retain_last": retain_last,
        "older_than": duration(older_than, "--older-than"),
        "orphans_after": duration(orphans_after, "--orphans-after"),
    }
    ask = consent.must_ask("expire deletes files", yes=yes, dry_run=dry_run)

    catalog = existing(warehouse)

    def work(name: str, dry: bool, meter: Meter) -> Record:
        return _record(_steps(catalog.table(name), dry, meter, engine).expire(**rules), dry=dry)

    TableLoop("Expiring", _EXPIRED, work, _DETAILS).run(
        chosen(catalog, tables), output, dry_run=dry_run, ask=ask
    )


def maintain(
    tables: Tables = None,
    *,
    warehouse: Warehouse,
    keep_snapshots: Annotated[
        str | None, typer.Option(metavar="DURATION", help="How far back time travel reaches, as in 7d.")
    ] = None,
    compact_at: Annotated[
        int | None,
        typer.Option(
            min=2, metavar="N", help="The sorted runs, or small files, at which a bucket is merged."
        ),
    ] = None,
    tag_every: Annotated[Period | None, typer.Option(help="Make a tag for each such period.")] = None,
    keep_tags: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="How many of those stay: as the table has it, or 30."),
    ] = None,
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="That of the tags' periods: the table's, or UTC.")
    ] = None,
    orphans_after: OrphansAfter = None,
    engine: EngineOption = Engine.AUTO,
    dry_run: DryRun = False,
    yes: Yes = False,
    output: Output = Format.TABLE,
) -> None:
    """Compact, tag and expire: all the maintenance that tables need.

    A policy given here is stored in the tables' options, which writers and later runs follow too. A table
    that has none keeps its snapshots for 7 days, and the last ten.

    Examples:
      lakehouse maintain --dry-run
      lakehouse maintain --keep-snapshots 7d --tag-every day --keep-tags 30 --yes --output json
    """
    policy = _policy(keep_snapshots, compact_at, tag_every, keep_tags, timezone)
    age = duration(orphans_after, "--orphans-after")
    ask = consent.must_ask("maintain deletes files", yes=yes, dry_run=dry_run)

    catalog = existing(warehouse)

    def work(name: str, dry: bool, meter: Meter) -> Record:
        steps = _steps(catalog.table(name), dry, meter, engine, policy)
        changed = bool(steps.unstored())
        return _record(steps.compact(), steps.expire(orphans_after=age), dry=dry, policy_changed=changed)

    loop = TableLoop("Maintaining", (*_COMPACTED, *_EXPIRED, "policy_changed"), work, _DETAILS)
    loop.run(chosen(catalog, tables), output, dry_run=dry_run, ask=ask)


def verify(
    tables: Tables = None,
    *,
    warehouse: Warehouse,
    snapshot: AtSnapshot = None,
    tag: AtTag = None,
    timestamp: AtTime = None,
    engine: EngineOption = Engine.AUTO,
    output: Output = Format.TABLE,
) -> None:
    """Read every file, and check it against the metadata.

    The exit status is 4 if anything is damaged.

    Examples:
      lakehouse verify
      lakehouse verify shop.orders --tag 2025-01-31 --output json
    """
    version = arguments.version(snapshot, tag, timestamp)
    from lakehouse_assets.spark import engines
    from storage_core.engine.versions import view_of
    from storage_core.errors import Corrupt, about

    catalog = existing(warehouse)

    def work(name: str, _dry: bool, meter: Meter) -> Record:
        table, size = catalog.table(name), 0
        at = snapshot
        with about(name), suppress(Corrupt):  # which `verify` reports
            view = view_of(table, **version)
            at = snapshot if timestamp is None else view.id
            size = sum(entry.file.size for entry in view.entries())
        _, runner = engines.by_size(engine.value, arguments.spark, meter.on_threads)(
            size, f"Verifying {name}"
        )
        found = table.verify(snapshot=at, tag=tag, runner=runner)
        for problem in found.problems:
            complain(f"error: {name}: {problem}")
        return {
            "status": "sound" if found.ok else "damaged",
            "snapshot": found.snapshot and found.snapshot.id,
            "files": found.files,
            "records": found.records,
            "problems": found.problems,
        }

    loop = TableLoop("Verifying", ("snapshot", "files", "records", "problems"), work)
    loop.run(chosen(catalog, tables), output, dry_run=False)


def _steps(
    table: "Table",
    dry_run: bool,
    meter: Meter,
    engine: Engine = Engine.THREADS,
    policy: "Policy | None" = None,
) -> "Maintenance":
    from lakehouse_assets.spark import engines
    from storage_core.engine import maintenance_of

    choice = engines.by_size(engine.value, arguments.spark, meter.on_threads)
    return maintenance_of(
        table, policy.options(table.options) if policy else None, dry_run=dry_run, engine=choice
    )


def _record(*done: Any, dry: bool, **more: object) -> Record:
    record = {field: value for each in done for field, value in asdict(each).items()} | more
    return record | {"status": outcome(any(record[it] for it in record.keys() - {"held_back_by"}), dry)}


def _policy(
    keep_snapshots: str | None,
    compact_at: int | None,
    every: Period | None,
    keep: int | None,
    zone: str | None,
) -> "Policy":
    if every is None and (keep or zone):
        raise typer.BadParameter(
            "it goes with --tag-every.", param_hint="--keep-tags" if keep else "--timezone"
        )
    age = duration(keep_snapshots, "--keep-snapshots")
    from storage_core.engine import Policy, TagSchedule

    tags = TagSchedule(every.value, keep) if every else None
    return Policy(keep_snapshots=age, compact_at=compact_at, tags=tags, timezone=arguments.zone(zone))
