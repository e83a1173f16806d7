"""Requests about a table's snapshots, tags, branches and consumers."""

import re
from datetime import timedelta

from storage_core.catalog.server.calls import Answer, Call, Message
from storage_core.catalog.server.replies import concerning
from storage_core.catalog.server.statistics import of_snapshot
from storage_core.errors import AlreadyExists, CommitConflict, InvalidInput, NotFound, Unsupported
from storage_core.format import option_values
from storage_core.format.layout import check_name
from storage_core.format.snapshot import Snapshot, document, to_millis
from storage_core.history import branches, tags
from storage_core.history.consumers import read_consumer, user_consumer
from storage_core.history.history import History
from storage_core.history.view import View
from storage_core.table.table import Table


class _AtSnapshot(Message, frozen=True, tag="snapshot"):
    snapshot_id: int


class _AtTag(Message, frozen=True, tag="tag"):
    tag_name: str


class _Rollback(Message, frozen=True):
    instant: _AtSnapshot | _AtTag
    from_snapshot: int | None = None


class _CreateTag(Message, frozen=True):
    tag_name: str
    snapshot_id: int | None = None
    time_retained: str | None = None
    ignore_if_exists: bool = False


class _CreateBranch(Message, frozen=True):
    branch: str
    from_tag: str | None = None


class _ResetConsumer(Message, frozen=True):
    consumer_id: str
    next_snapshot_id: int | None = None


def latest_snapshot(call: Call) -> Answer:
    history = call.history()
    with concerning("SNAPSHOT", "LATEST"):
        snapshot = _version(history, "LATEST")
    # Outside, since a client takes a missing snapshot for an empty table.
    return {"snapshot": {"snapshot": document(snapshot), **of_snapshot(history.layout, snapshot)}}


def get_snapshot(call: Call) -> Answer:
    history = call.history()
    with concerning("SNAPSHOT", call.names["version"]):
        return {"snapshot": document(_version(history, call.names["version"]))}


def list_snapshots(call: Call) -> Answer:
    snapshots = call.history().snapshots
    latest = snapshots.latest()
    ids = range(snapshots.earliest_id() or 1, latest.id + 1) if latest else ()

    def item(name: str) -> object:
        found = snapshots.find(int(name))
        return found and document(found)

    return call.page("snapshots", (f"{n:019}" for n in ids), item, descending=True)


def rollback(call: Call) -> Answer:
    """A new snapshot with the rows and progress of an earlier one, as `Table.rollback` makes."""
    history, request = call.history(), call.body(_Rollback)
    at, expected = request.instant, request.from_snapshot
    with concerning(*(("TAG", at.tag_name) if isinstance(at, _AtTag) else ("SNAPSHOT", at.snapshot_id))):
        target = (
            history.at(tag=at.tag_name) if isinstance(at, _AtTag) else history.at(snapshot=at.snapshot_id)
        )

    def check(view: View) -> None:
        if expected not in (None, view.id):
            raise CommitConflict(
                f"the latest snapshot is {view.id}, not {expected}. Nothing was rolled back."
            )
        # Paimon's writers ask this to get back files that they conflict on, which a new snapshot cannot give.
        if expected == target.id + 1 and view.snapshot and view.snapshot.kind == "COMPACT":
            raise Unsupported("a compaction cannot be taken back. Read the table again and redo the work.")

    Table(history)._rollback(target, check)
    return {}


def list_tags(call: Call) -> Answer:
    names, prefix = call.history().layout.listed("tag"), call.query.get("tagNamePrefix", "")
    return call.page("tags", (name for name in names if name.startswith(prefix)))


def get_tag(call: Call) -> Answer:
    history, name = call.history(), call.names["tag"]
    with concerning("TAG", name):
        tag = history.tag(name)
    return {
        "tagName": name,
        "snapshot": document(tag.snapshot),
        "tagCreateTime": tag.created and to_millis(tag.created),
        "tagTimeRetained": None if tag.retention is None else _iso(tag.retention),
    }


def create_tag(call: Call) -> Answer:
    history, request = call.history(), call.body(_CreateTag)
    name, wanted = check_name("tag", request.tag_name), request.snapshot_id
    retention = _duration(request.time_retained) or history.schemas.latest().options.tag_retention
    with concerning("SNAPSHOT", "LATEST" if wanted is None else wanted):
        snapshot = _version(history, "LATEST") if wanted is None else history.snapshots.get(wanted)
        try:
            if history.find_tag(name):
                raise AlreadyExists(f"the tag {name!r} already exists.")
            tags.create_tag(history, name, snapshot, retention, manual=True)
        except AlreadyExists:
            if not request.ignore_if_exists:
                with concerning("TAG", name):
                    raise
    return {}


def delete_tag(call: Call) -> Answer:
    history = call.history()
    with concerning("TAG", call.names["tag"]):
        tags.delete_tag(history, call.names["tag"])
    return {}


def list_branches(call: Call) -> Answer:
    return {"branches": branches.branch_names(call.history().layout)}


def create_branch(call: Call) -> Answer:
    """From a tag, or else empty, as in Paimon."""
    history, request = call.history(), call.body(_CreateBranch)
    with concerning("TAG", request.from_tag):
        source = history.version(0 if request.from_tag is None else request.from_tag)
    with concerning("BRANCH", request.branch):
        branches.create_branch(history, request.branch, source)
    return {}


def delete_branch(call: Call) -> Answer:
    history = call.history()
    with concerning("BRANCH", call.names["branch"]):
        branches.delete_branch(history, call.names["branch"])
    return {}


def fast_forward(call: Call) -> Answer:
    """As in Paimon, main's later rows give way. Here its snapshots stay, so a rollback brings them back."""
    table = Table(call.history())
    with concerning("BRANCH", call.names["branch"]):
        table.fast_forward(call.names["branch"], force=True)
    return {}


def list_consumers(call: Call) -> Answer:
    found = Table(call.history()).consumers()
    return call.page("consumers", found, lambda name: {"consumerId": name, "nextSnapshot": found[name]})


def reset_consumer(call: Call) -> Answer:
    """Without a snapshot, the consumer is deleted."""
    history, request = call.history(), call.body(_ResetConsumer)
    name, position = user_consumer(request.consumer_id), request.next_snapshot_id
    if position is not None:
        with concerning("SNAPSHOT", position):
            Table(history).set_consumer(name, position)
    elif read_consumer(history.layout, name) is not None:
        Table(history).delete_consumer(name)
    return {}


def _version(history: History, version: str) -> Snapshot:
    if version == "EARLIEST":
        return history.snapshots.get(history.snapshots.earliest_id() or 1)
    if re.fullmatch(r"[0-9]{1,19}", version):
        return history.snapshots.get(int(version))
    if version != "LATEST":
        return history.tag(version).snapshot
    if (latest := history.snapshots.latest()) is None:
        raise NotFound("the table has never been written.")
    return latest


def _duration(text: str | None) -> timedelta | None:
    if text is None:
        return None
    try:
        if span := option_values.duration(text):
            return span
    except ValueError:
        pass
    raise InvalidInput(f"timeRetained is {text[:40]!r}, but must be a duration such as '12 h' or '7 d'.")


def _iso(span: timedelta) -> str:
    """As Java prints a Duration."""
    minutes, millis = divmod(to_millis(span), 60_000)
    parts = zip((*divmod(minutes, 60), millis / 1000), "HMS", strict=True)
    return "PT" + ("".join(f"{amount:.10g}{unit}" for amount, unit in parts if amount) or "0S")
