"""The commands about a table's past: `history`, `changes`, `tag` and `rollback`."""

import sys
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Annotated

import typer

from lakehouse_assets.cli import arguments, consent
from lakehouse_assets.cli.arguments import (
    AtSnapshot,
    AtTag,
    AtTime,
    Columns,
    DryRun,
    Limit,
    Output,
    TableName,
    Warehouse,
    Yes,
    existing,
)
from lakehouse_assets.cli.browse import USUAL_ROWS
from lakehouse_assets.cli.output import Format, complain
from lakehouse_assets.cli.progress import working
from lakehouse_assets.cli.report import Record, report
from lakehouse_assets.cli.rows import print_rows
from storage_core.errors import Corrupt, NotFound, about

if TYPE_CHECKING:
    from storage_core import Table, Tag

_ROLLED_BACK = (
    "table",
    "status",
    "to_snapshot",
    "rows_removed",
    "rows_restored",
    "rows_reverted",
    "snapshot",
)


def history(
    name: TableName, *, warehouse: Warehouse, limit: Limit = None, output: Output = Format.TABLE
) -> None:
    """List a table's snapshots, newest first.

    The counts are of stored records, which include the superseded versions of rows.

    Examples:
      lakehouse history shop.orders --limit 10
    """
    table = existing(warehouse).table(name)
    tags: dict[int, list[str]] = defaultdict(list)
    for each in table.tags():
        tags[each.snapshot.id].append(each.name)
    fields = ("snapshot", "committed_at", "kind", "records_added", "records", "tags")
    values = (
        (it.id, it.time, it.kind, it.delta_records, it.total_records, tags[it.id])
        for it in table.snapshots()[::-1][:limit]
    )
    report(fields, (dict(zip(fields, each, strict=True)) for each in values), output, sparse=True)


def changes(
    name: TableName,
    start: Annotated[
        str, typer.Argument(help="A snapshot or a tag. 0 is the empty table.", show_default=False)
    ],
    end: Annotated[str | None, typer.Argument(help="By default, the latest.", show_default=False)] = None,
    *,
    warehouse: Warehouse,
    columns: Columns = None,
    limit: Limit = None,
    output: Output = Format.TABLE,
) -> None:
    """Print the rows that differ between two snapshots or tags.

    _row_kind is +I for a new row, -D for a deleted one, and -U then +U for one before and after an update.

    Examples:
      lakehouse changes shop.orders 41 42
      lakehouse changes shop.orders 2025-01-31 --columns order_id,status --output csv
    """
    table = existing(warehouse).table(name)
    tags = {each.name for each in table.tags()}

    def version(text: str) -> int | str:
        return int(text) if text.isdecimal() and text not in tags else text

    last = None if end is None else version(end)
    with about(name), table.change_batches(version(start), last, columns=arguments.names(columns)) as reader:
        print_rows(reader.schema.names, reader, output, limit=limit, usual=USUAL_ROWS)


def tag(
    name: TableName,
    tag_name: Annotated[
        str | None, typer.Argument(metavar="TAG", help="Without it, list the tags.", show_default=False)
    ] = None,
    *,
    warehouse: Warehouse,
    snapshot: AtSnapshot = None,
    timestamp: AtTime = None,
    retain: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Let maintenance delete it after, say, 30d.")
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Delete the tag.")] = False,
    yes: Yes = False,
    output: Output = Format.TABLE,
) -> None:
    """Create, list or delete tags, which keep a snapshot readable.

    Examples:
      lakehouse tag shop.orders before-migration --retain 30d
      lakehouse tag shop.orders
      lakehouse tag shop.orders before-migration --delete
    """
    creating = any(given is not None for given in (snapshot, timestamp, retain))
    if tag_name is None and (creating or delete):
        raise typer.BadParameter("name the tag.", param_hint="TAG")
    if delete and creating:
        raise typer.BadParameter("it takes no --snapshot, --timestamp or --retain.", param_hint="--delete")
    version, retention = arguments.version(snapshot, None, timestamp), arguments.duration(retain, "--retain")
    ask = delete and consent.must_ask("this deletes a tag", yes=yes, dry_run=None)
    from storage_core.engine.versions import tag_of, view_of

    table = existing(warehouse).table(name)
    with about(name):
        if tag_name is None:
            tags = table.tags()
        elif delete:
            kept = tag_of(table, tag_name).snapshot.id
            if ask:
                consent.ask(f"Delete the tag {tag_name} of {name}? It may be all that keeps snapshot {kept}.")
            tags = [table.delete_tag(tag_name)]
        else:
            at = snapshot if timestamp is None else view_of(table, **version).id
            tags = [table.create_tag(tag_name, snapshot=at, retention=retention)]
    status = "kept" if tag_name is None else "deleted" if delete else "created"
    fields = ("tag", "status", "snapshot", "committed_at", "expires_at")
    report(fields, ({**_described(each), "status": status} for each in tags), output, sparse=True)


def _described(found: "Tag") -> Record:
    made = found.created or found.snapshot.time
    return {
        "tag": found.name,
        "snapshot": found.snapshot.id,
        "committed_at": found.snapshot.time,
        "expires_at": found.retention and made + found.retention,
    }


def rollback(
    name: TableName,
    *,
    warehouse: Warehouse,
    snapshot: AtSnapshot = None,
    tag: AtTag = None,
    timestamp: AtTime = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    output: Output = Format.TABLE,
) -> None:
    """Bring back a table's rows as they were.

    This is a new commit, so it can be rolled back in turn. A sync's position goes back with the rows.

    Examples:
      lakehouse rollback shop.orders --snapshot 41 --dry-run
      lakehouse rollback shop.orders --timestamp 2025-01-31T08:00Z --yes
    """
    version = arguments.version(snapshot, tag, timestamp)
    if all(choice is None for choice in version.values()):
        raise typer.BadParameter("say where to: give --snapshot, --tag or --timestamp.")
    ask = consent.must_ask("rollback replaces a table's rows", yes=yes, dry_run=dry_run)
    from storage_core.engine.versions import view_of

    table = existing(warehouse).table(name)
    with about(name):
        target = view_of(table, **version).id
    record: Record = {"table": name, "status": "due", "to_snapshot": target}
    if ask or dry_run:
        with working(f"Comparing {name} with snapshot {target}"):
            record = {**record, **_undone(table, tag or target)}
    if ask:
        report(_ROLLED_BACK, [record], Format.TABLE, sparse=True, stream=sys.stderr)
        consent.ask(f"Roll {name} back?")
    if not dry_run:
        with working(f"Rolling back {name}"):
            done = table.rollback(tag or target)
        status = "updated" if done.committed else "unchanged"
        record = {**record, "status": status, "snapshot": done.snapshot and done.snapshot.id}
    report(_ROLLED_BACK, [record], output, sparse=True)


def _undone(table: "Table", since: int | str) -> Record:
    """What a rollback would do to the rows. It is also the way out of damage, which must not stop it."""
    from storage_core.format.schema import ROW_KIND

    kinds: Counter[str] = Counter()
    try:
        for batch in table.change_batches(since):
            kinds.update({it["values"]: it["counts"] for it in batch[ROW_KIND].value_counts().to_pylist()})
    except (Corrupt, NotFound) as error:
        complain(f"warning: the rows cannot be compared: {error}")
        return {}
    return {"rows_removed": kinds["+I"], "rows_restored": kinds["-D"], "rows_reverted": kinds["+U"]}
