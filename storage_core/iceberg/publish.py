"""Publishing a table's latest commit with its tags, or one earlier version by itself."""

import json
import threading
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from weakref import WeakValueDictionary

from storage_core.errors import CommitConflict, SnapshotExpired, Unsupported
from storage_core.format.snapshot import to_millis
from storage_core.history import consumers
from storage_core.history.features import check_readable
from storage_core.history.history import History
from storage_core.history.view import View
from storage_core.iceberg import versions
from storage_core.iceberg.cleanup import clean_up
from storage_core.iceberg.schema import FIRST_PARTITION_ID, IcebergSchema, Json, field_ids, promotes, spelled
from storage_core.iceberg.snapshots import Published, build, log, snapshot_id
from storage_core.iceberg.versions import CONSUMER, LEASE, LEFT_OUT, TAGS_LEFT_OUT, Version
from storage_core.tasks import Runner, on_threads
from storage_core.types.datatypes import TIMESTAMPS

_ATTEMPTS = 32
_CLEAN_UP_EVERY = 256

# The threads of a server would otherwise all do the same work, and all but one in vain.
_turns: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
_turns_lock = threading.Lock()


def publish(history: History, runner: Runner = on_threads) -> Version:
    """The version that shows the table's latest commit, which is made if need be."""
    with _turns_lock:
        turn = _turns.setdefault(history.layout.home, threading.Lock())
    with turn:
        for _ in range(_ATTEMPTS):
            with suppress(SnapshotExpired):
                if version := _attempt(history, runner):
                    return version
    raise CommitConflict(f"others changed the Iceberg view during each of {_ATTEMPTS} attempts. Try again.")


def publish_version(history: History, snapshot: int | None, tag: str | None, runner: Runner) -> Version:
    """The same, or metadata outside the line that shows one snapshot or tag, and lasts as long as that."""
    if snapshot is None and tag is None:
        version = publish(history, runner)
    else:
        version = _publish_earlier(history, history.at(snapshot=snapshot, tag=tag), runner)
    if version.left_out:
        why = "%s: the Iceberg view leaves out %s, for which format version 2 has no type."
        log.warning(why, history.layout.name, spelled(version.left_out))
    return version


def _publish_earlier(history: History, view: View, runner: Runner) -> Version:
    layout, schema = view.layout, IcebergSchema(view.schema)
    schema.check()
    if view.tag is None:  # the lease is left to run out, for the sake of queries
        consumers.pin(layout, view.id, history.current().schema.options.iceberg_retention)
    # ClickHouse takes only names of the forms that Iceberg's own catalogs give.
    path = f"{layout.home}/iceberg/{view.id:05}-{uuid.UUID(int=snapshot_id(view))}.metadata.json"
    while not layout.store.exists(path):
        base = versions.newest(layout)
        sequence = (base.metadata.get("last-sequence-number", 0) if base else 0) + 1
        made = build(
            view, base.current if base else None, sequence, f"{layout.home}/iceberg/s{view.id}-", runner
        )
        if base is None or layout.store.exists(base.path):  # or else what was reused may have gone
            with suppress(FileExistsError):
                layout.store.create(path, json.dumps(_metadata(view, schema, made, {}, [])).encode())
    return versions.read_version(layout, 0, path)


def keep_current(history: History, runner: Runner = on_threads) -> None:
    """Publish after a change, if the table asks for that. The change stands, so a failure is only logged."""
    try:
        if (history.schemas.last_seen or history.schemas.latest()).options.iceberg:
            publish(history, runner)
    except Exception as error:  # noqa: BLE001 - a caller that saw an error would write the rows again
        log.warning("%s: the Iceberg view is behind the table: %s", history.layout.name, error)


def lag(view: View) -> tuple[Version, timedelta] | None:
    """The newest version, if there is a view, and by how much the last commit is later than what it shows."""
    version = versions.newest(view.layout)
    if version is None or version.current is None:
        return None
    behind = to_millis(view.snapshot.time) - version.current.snapshot["timestamp-ms"] if view.snapshot else 0
    return version, timedelta(milliseconds=max(behind, 0) if version.table_snapshot < view.id else 0)


def move_on(history: History, floor: int) -> None:
    """Publish if the view would otherwise keep a snapshot below `floor`, or a deleted tag, for ever.

    So too if the table has moved. A view whose folders were deleted gives up its hold.
    """
    layout = history.layout
    if (version := versions.newest(layout)) is None:
        if consumers.read_consumer(layout, CONSUMER) is not None:
            layout.store.delete(layout.path("consumer", CONSUMER))
        keep_current(history)
        return
    moved = version.metadata.get("location", layout.home) != layout.home
    gone = set(version.metadata.get("refs", ())) - {"main", *layout.listed("tag")}
    if moved or gone or version.table_snapshot < floor or history.current().schema.options.iceberg:
        try:
            publish(history)
        except Unsupported as error:
            log.warning("%s: the Iceberg view is withdrawn: %s", layout.name, error)
            if version.metadata:
                for folder in ("metadata", "iceberg"):
                    layout.store.delete_tree(f"{layout.home}/{folder}")
            layout.store.delete(layout.path("consumer", CONSUMER))


def _attempt(history: History, runner: Runner) -> Version | None:
    layout = history.layout
    base = versions.newest(layout, mend_hint=True)  # first, so that the line never goes back
    view = history.current()
    schema = IcebergSchema(view.schema)
    schema.check()
    tags, left_out = _tags(history, view, schema)
    wanted = {"main": view, **tags}
    whole = base and base.current and layout.store.exists(base.current.snapshot["manifest-list"])
    if base and whole:
        refs = {name: ref["snapshot-id"] for name, ref in base.metadata["refs"].items()}
        same_tags = json.loads(base.metadata["properties"].get(TAGS_LEFT_OUT, "[]")) == left_out
        if same_tags and refs == {name: snapshot_id(each) for name, each in wanted.items()}:
            return base
    number, held = (base.number if base else 0) + 1, consumers.read_consumer(layout, CONSUMER)
    with ExitStack() as stack:
        if unheld := base is None or held is None or held > max(view.id, 1):
            stack.callback(consumers.unpin, layout, consumers.pin(layout, view.id or None, LEASE)[1])
        made, last = (base.published, base.current) if base and whole else ({}, None)
        sequence = base.metadata.get("last-sequence-number", 0) if base else 0
        for each in [*tags.values(), view]:
            if (own := snapshot_id(each)) not in made:
                sequence += 1
                made[own] = last = build(each, last, sequence, f"{layout.home}/iceberg/v{number}-", runner)
        tagged = {name: made[snapshot_id(each)] for name, each in tags.items()}
        metadata = _metadata(view, schema, made[snapshot_id(view)], tagged, left_out)
        version = versions.create_version(layout, number, metadata | {"last-sequence-number": sequence})
        if version is None:
            winner = versions.newest(layout, mend_hint=True)
            return winner if winner and winner.table_snapshot > view.id else None
        if unheld:
            consumers.write_consumer(layout, CONSUMER, max(view.id, 1))
    if number % _CLEAN_UP_EVERY == 0:
        clean_up(history)
    return version


def _tags(history: History, view: View, schema: IcebergSchema) -> tuple[dict[str, View], list[str]]:
    """The tags that fit into one Iceberg table with today's schema, and the names of the others."""
    fitting, others = {}, []
    for tag in history.tags():
        then = IcebergSchema(view.schemas.get(tag.snapshot.schema_id))
        with suppress(Unsupported):
            check_readable(then.table)
            then.check()
            if tag.name != "main" and then.spec == schema.spec and promotes(then.json, schema.json):
                fitting[tag.name] = View(view.schemas, then.table, tag.snapshot, tag.name)
                continue
        others.append(tag.name)
    return fitting, sorted(others)


def _metadata(
    view: View,
    schema: IcebergSchema,
    current: Published,
    tags: Mapping[str, Published],
    tags_left_out: list[str],
) -> Json:
    listed = {each.snapshot["snapshot-id"]: each for each in (*tags.values(), current)}
    own, time_ms = (
        current.snapshot["snapshot-id"],
        max(each.snapshot["timestamp-ms"] for each in listed.values()),
    )
    ids = [number for field in schema.arrow for number in field_ids(field)]
    properties = {
        "gc.enabled": "false",  # Iceberg's own clean-up would delete the table's files
        # Iceberg's vectorized reader for Spark can take milliseconds for microseconds.
        "read.parquet.vectorization.enabled": _may_hold_milliseconds(view) and "false",
        "comment": view.schema.comment,
        LEFT_OUT: schema.left_out and json.dumps(schema.left_out),
        TAGS_LEFT_OUT: tags_left_out and json.dumps(tags_left_out),
    }
    identity = f"{view.layout.home}:{view.schemas.get(0).time_ms}"
    return {
        "format-version": 2,
        "table-uuid": str(uuid.uuid5(uuid.NAMESPACE_URL, identity)),
        "location": view.layout.home,
        "last-sequence-number": current.snapshot["sequence-number"],
        "last-updated-ms": time_ms,
        "last-column-id": max(view.schema.highest_field_id, *ids),
        "current-schema-id": view.schema.id,
        "schemas": list({each.schema["schema-id"]: each.schema for each in listed.values()}.values()),
        "default-spec-id": 0,
        "partition-specs": [{"spec-id": 0, "fields": schema.spec}],
        "last-partition-id": FIRST_PARTITION_ID + len(schema.spec) - 1,
        "default-sort-order-id": 0,
        "sort-orders": [{"order-id": 0, "fields": []}],
        "properties": {key: text for key, text in properties.items() if text},
        "current-snapshot-id": own,
        "refs": {"main": {"snapshot-id": own, "type": "branch"}}
        | {name: {"snapshot-id": each.snapshot["snapshot-id"], "type": "tag"} for name, each in tags.items()},
        "snapshots": [each.snapshot for each in listed.values()],
        "snapshot-log": [{"snapshot-id": own, "timestamp-ms": time_ms}],
        "metadata-log": [],
    }


def _may_hold_milliseconds(view: View) -> bool:
    """Whether a timestamp column is stored so, or was before it was widened."""
    moments = {field.id for field in view.schema.fields if field.type.kind in TIMESTAMPS}
    earlier = map(view.schemas.get, range(view.schema.id + 1) if moments else ())
    return any(f.id in moments and f.type.unit == "ms" for schema in earlier for f in schema.fields)
