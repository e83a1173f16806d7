"""The `levels` command."""

import sys
from collections import defaultdict
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lakehouse_assets.cli import arguments
from lakehouse_assets.cli.arguments import AtSnapshot, AtTag, AtTime, Output, Partitions, TableName, Warehouse
from lakehouse_assets.cli.output import Format, counted, say
from lakehouse_assets.cli.report import byte_size, report
from storage_core.errors import about

if TYPE_CHECKING:
    from storage_core.engine.reads import Bucket, DataFile
    from storage_core.engine.versions import View

_BAR_WIDTH = 28
_EIGHTHS = "▏▎▍▌▋▊▉█"


class Group(StrEnum):
    """What each line stands for."""

    LEVEL = "level"
    PARTITION = "partition"
    BUCKET = "bucket"


def levels(
    name: TableName,
    *,
    warehouse: Warehouse,
    by: Annotated[Group, typer.Option(help="What each line stands for.")] = Group.LEVEL,
    where: Partitions = None,
    snapshot: AtSnapshot = None,
    tag: AtTag = None,
    timestamp: AtTime = None,
    output: Output = Format.TABLE,
) -> None:
    """Draw a table's files by level, partition or bucket.

    New files are in level 0, and compaction merges them into higher ones. A read merges a bucket's sorted
    runs, so fewer are faster. Only metadata is read.

    Examples:
      lakehouse levels shop.orders
      lakehouse levels shop.orders --by bucket --where "day = '2025-01-31'"
    """
    version = arguments.version(snapshot, tag, timestamp)
    from storage_core.engine import maintenance_of
    from storage_core.engine.reads import buckets_where, partition_filter
    from storage_core.engine.versions import view_of

    table = arguments.existing(warehouse).table(name)
    with about(name):
        view = view_of(table, **version)
        buckets = buckets_where(view, partition_filter(where, view.schema))
    records = _records(view, buckets, by)
    keys = {Group.LEVEL: ["level"], Group.PARTITION: ["partition"], Group.BUCKET: ["partition", "bucket"]}[by]
    fields = [*keys, *["sorted_runs"] * (by != Group.LEVEL), "files", "records", "bytes"]
    if output != Format.TABLE:
        report(fields, records, output)
        return
    total, files = (sum(record[field] for record in records) for field in ("bytes", "files"))
    say(
        f"{name} at snapshot {view.id}: {byte_size(total)} in {counted(files, 'file')} "
        f"and {counted(len(buckets), 'bucket')}."
    )
    if not files:
        return
    largest = max(record["bytes"] for record in records)
    shown = [field for field in fields if any(record[field] not in (None, "") for record in records)]
    say("")
    report([*shown, "share"], (it | {"share": _bar(it["bytes"], largest, total)} for it in records), output)
    runs = [_runs(view, bucket) or 0 for bucket in buckets]
    due = (
        None if any(it is not None for it in version.values()) else maintenance_of(table).backlog(where=where)
    )
    say("")
    if view.schema.primary_key:
        say(f"Sorted runs in a bucket: {sum(runs) / len(runs):.1f} on average, {max(runs)} at most.")
    if due and due.files_due:
        say(f"Compaction is due for {counted(due.files_due, 'file')}, of {byte_size(due.bytes_due)}.")
    elif due:
        say("No compaction is due.")


def _records(view: "View", buckets: "list[Bucket]", by: Group) -> list[dict[str, Any]]:
    from storage_core.engine.rows import describe

    files: dict[tuple[Any, ...], list[DataFile]] = defaultdict(list)
    runs: dict[tuple[Any, ...], int] = defaultdict(int)
    for bucket in buckets:
        partition = describe(bucket.partition, view.schema) if view.schema.partition_by else ""
        place = (partition, bucket.bucket if by == Group.BUCKET else 0)
        runs[place] = max(runs[place], _runs(view, bucket) or 0)
        for file in bucket.files:
            files[("", file.level) if by == Group.LEVEL else place].append(file)
    return [
        {
            "partition": partition or None,
            "level" if by == Group.LEVEL else "bucket": number,
            "sorted_runs": runs.get((partition, number)) or None,
            "files": len(own),
            "records": sum(file.rows for file in own),
            "bytes": sum(file.size for file in own),
        }
        for (partition, number), own in sorted(files.items(), key=lambda item: item[0])
    ]


def _runs(view: "View", bucket: "Bucket") -> int | None:
    from storage_core.engine.reads import sorted_runs

    return len(sorted_runs(bucket.files, view.schema)) if view.schema.primary_key else None


def _bar(size: int, largest: int, total: int) -> str:
    whole, part = divmod(max(round(size / largest * _BAR_WIDTH * 8), 1) - 1, 8)
    drawn = _EIGHTHS[-1] * whole + _EIGHTHS[part]
    return (
        f"{size / total:4.0%} {drawn if sys.stdout.encoding.lower().startswith('utf') else '#' * len(drawn)}"
    )
