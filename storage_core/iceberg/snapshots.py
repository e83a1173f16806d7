"""One version of a table as an Iceberg snapshot: the plan, its tasks, and the manifests of their results."""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from storage_core import ambient
from storage_core.errors import Corrupt, SnapshotExpired
from storage_core.format.entries import Place
from storage_core.format.snapshot import to_millis
from storage_core.history.view import View
from storage_core.iceberg import manifests
from storage_core.iceberg.manifests import DATA, DELETES, Item
from storage_core.iceberg.schema import IcebergSchema, Json, promotes
from storage_core.iceberg.task import Task, is_current
from storage_core.merge.engines import keeps_whole_rows
from storage_core.tasks import Runner

log = logging.getLogger("storage_core")

TABLE_SNAPSHOT = "lakehouse.snapshot-id"
_RULES = "lakehouse.rules"
# The entries of a full manifest, and how many manifests of one kind of content may be under half full.
MANIFEST_ENTRIES = 1024
MAX_SMALL_MANIFESTS = 6


class Published(NamedTuple):
    """An Iceberg snapshot and its schema."""

    snapshot: Json
    schema: Json


def snapshot_id(view: View) -> int:
    """Unlike the table's own ids, it changes with the schema and is never used again. It has 52 bits."""
    identity = (view.layout.home, view.snapshot and view.snapshot.uuid, view.schema.id, view.schema.time_ms)
    return int(_digest(identity)[:13], 16) + 1


def build(view: View, base: Published | None, sequence: int, stem: str, runner: Runner) -> Published:
    """Write a snapshot's files, reusing those of any other snapshot. Their paths begin with `stem`."""
    schema = IcebergSchema(view.schema)
    if base and base.snapshot["summary"][_RULES] == _rules(view) and promotes(base.schema, schema.json):
        try:
            lines = manifests.read_list(view.layout, base.snapshot["manifest-list"])
            return _build(view, schema, lines, sequence, stem, runner)
        except (Corrupt, SnapshotExpired) as error:
            log.warning("%s: the Iceberg view is made anew, since %s", view.layout.name, error)
    return _build(view, schema, [], sequence, stem, runner)


def _build(
    view: View, schema: IcebergSchema, lines: list[Json], sequence: int, stem: str, runner: Runner
) -> Published:
    layout, own = view.layout, snapshot_id(view)
    earlier = layout.store.each(lambda line: manifests.read_manifest(layout, line), lines)
    before: dict[Place, list[Item]] = defaultdict(list)
    for item in (item for items in earlier for item in items):
        before[item.source.place].append(item)
    items, tasks = [], []
    for place, bucket in view.buckets().items():
        if is_current(bucket, before[place]):
            items += before[place]
        else:
            tasks.append(Task(view, schema, bucket, before[place], stem))
    items += (item for result in (runner(tasks) if tasks else []) for item in result)

    written, listed = {}, []
    for content in (DATA, DELETES):
        old = [pair for pair in zip(lines, earlier, strict=True) if pair[0]["content"] == content]
        for part in _manifests(old, [item for item in items if item.file["content"] == content]):
            if isinstance(part, dict):
                listed.append(part)
            else:
                path = f"{stem}manifest-{ambient.new_id()}.avro"
                written[path], line = manifests.encode_manifest(path, schema, part, (own, sequence))
                listed.append(line)
    path = f"{stem}list-{ambient.new_id()}.avro"
    layout.store.put_fresh(written | {path: manifests.encode_list(listed, own, sequence)})
    snapshot = {
        "snapshot-id": own,
        "sequence-number": sequence,
        "timestamp-ms": to_millis(view.snapshot.time) if view.snapshot else view.schema.time_ms,
        "manifest-list": path,
        "schema-id": view.schema.id,
        "summary": {
            "operation": "overwrite",
            TABLE_SNAPSHOT: str(view.id),
            _RULES: _rules(view),
            **_totals(items),
        },
    }
    return Published(snapshot, schema.json)


def _manifests(old: Sequence[tuple[Json, list[Item]]], items: Sequence[Item]) -> Iterator[Json | list[Item]]:
    """The lines of the manifests that still hold, and the entries of new ones."""
    left = {item.path: item for item in items}
    whole = [pair for pair in old if all(i.path in left and left[i.path].source == i.source for i in pair[1])]
    large = [pair for pair in whole if len(pair[1]) >= MANIFEST_ENTRIES // 2]
    for line, entries in whole if len(whole) - len(large) < MAX_SMALL_MANIFESTS else large:
        yield line
        for item in entries:
            del left[item.path]
    rest = list(left.values())
    yield from (rest[start : start + MANIFEST_ENTRIES] for start in range(0, len(rest), MANIFEST_ENTRIES))


def _totals(items: Sequence[Item]) -> dict[str, str]:
    data, deletes = (
        [item for item in items if item.file["content"] == content] for content in (DATA, DELETES)
    )
    totals = {
        "total-data-files": len(data),
        "total-records": sum(item.rows for item in data),
        "total-delete-files": len(deletes),
        "total-position-deletes": sum(item.rows for item in deletes),
        "total-equality-deletes": 0,
        "total-files-size": sum(item.file["file_size_in_bytes"] for item in items),
        "lakehouse.copied-files": sum(bool(item.source.path) for item in data),
    }
    return {key: str(value) for key, value in totals.items()}


def _rules(view: View) -> str:
    """What decides, besides the files, which rows there are. Snapshots share files only under the same."""
    schema = view.schema
    folds = not keeps_whole_rows(schema)
    decisive = {*schema.primary_key, *schema.partition_by, *schema.options.sequence_field}
    # Nested columns count too: readers cannot follow every series of changes inside one.
    fields = [
        (f.id, f.name, str(f.type)) for f in schema.fields if folds or f.name in decisive or f.type.nested
    ]
    options = sorted(pair for pair in schema.options.raw.items() if not pair[0].startswith("lakehouse."))
    return _digest((view.layout.home, fields, options))[:16]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
