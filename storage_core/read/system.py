"""A table's metadata as Arrow tables, under Paimon's system table and column names."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from storage_core.datafiles.codec import suffix_of
from storage_core.errors import NotFound, suggest
from storage_core.format.binary_row import decode_row
from storage_core.format.entries import DataFile
from storage_core.format.partitions import describe
from storage_core.format.schema import INSERT, KIND, KIND_NAMES
from storage_core.format.snapshot import Snapshot, document
from storage_core.history.branches import branch_names
from storage_core.history.consumers import user_consumers
from storage_core.history.history import History
from storage_core.history.manifests import load_manifests
from storage_core.history.view import View
from storage_core.lsm.bucket import Bucket, sorted_runs
from storage_core.lsm.picker import top_level
from storage_core.lsm.reader import BucketReader
from storage_core.lsm.writer import is_small
from storage_core.read.scan import Scan, plan_scan, splits_of
from storage_core.read.splits import Split, SplitReader
from storage_core.types.datatypes import arrow_schema
from storage_core.types.parser import parse_columns
from storage_core.types.values import to_python

_TIME = "TIMESTAMP(3) WITH LOCAL TIME ZONE"
_TOTALS = f"record_count BIGINT, file_size_in_bytes BIGINT, file_count BIGINT, last_update_time {_TIME}"


def system_table(history: History, name: str, view: View) -> pa.Table:
    """One system table. Those that describe files or rows do so as of `view`."""
    if name not in _TABLES:
        raise NotFound(f"there is no system table {name!r}. {suggest(str(name), _TABLES)}")
    with view.guarded():
        return _TABLES[name](history, view)


def _table(columns: str, rows: Iterable[Sequence[Any]]) -> pa.Table:
    schema = arrow_schema(parse_columns(columns))
    return pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in rows], schema)


def _snapshots(history: History, _: View) -> pa.Table:
    def row(snapshot: Snapshot) -> list[Any]:
        keys = document(snapshot)
        return [
            *(snapshot.id, snapshot.schema_id, keys.get("commitUser"), keys.get("commitIdentifier")),
            *(snapshot.kind, snapshot.time, snapshot.total_records, snapshot.delta_records),
            *(keys.get("changelogRecordCount") or 0, snapshot.watermark),
        ]

    return _table(
        "snapshot_id BIGINT, schema_id BIGINT, commit_user STRING, commit_identifier BIGINT, "
        f"commit_kind STRING, commit_time {_TIME}, total_record_count BIGINT, delta_record_count BIGINT, "
        "changelog_record_count BIGINT, watermark BIGINT",
        map(row, history.snapshots.all()),
    )


def _schemas(history: History, view: View) -> pa.Table:
    def row(schema_id: int) -> list[Any]:
        keys = json.loads(view.schemas.get(schema_id).to_json())
        parts = (json.dumps(keys[part]) for part in ("fields", "partitionKeys", "primaryKeys", "options"))
        return [schema_id, *parts, keys.get("comment"), keys["timeMillis"]]

    return _table(
        "schema_id BIGINT, fields STRING, partition_keys STRING, primary_keys STRING, options STRING, "
        f"comment STRING, update_time {_TIME}",
        map(row, history.layout.numbered("schema")),
    )


def _options(_: History, view: View) -> pa.Table:
    return _table("key STRING, value STRING", sorted(view.schema.options.raw.items()))


def _files(_: History, view: View) -> pa.Table:
    schema = view.schema

    def key(data: bytes) -> str | None:
        types = schema.types(schema.key)
        return f"[{', '.join(map(str, to_python(decode_row(data, types), types)))}]" if types else None

    def row(bucket: Bucket, file: DataFile) -> list[Any]:
        vector = bucket.vectors.get(file.name)
        return [
            *(describe(bucket.partition, schema), bucket.bucket, view.files.path(bucket.place, file)),
            *(suffix_of(file.name), file.schema_id, file.level, file.rows, file.size),
            *(key(file.min_key), key(file.max_key), file.min_sequence, file.max_sequence, file.created_ms),
            *(file.retractions, vector[1].cardinality if vector else 0),
        ]

    return _table(
        "partition STRING, bucket INT, file_path STRING, file_format STRING, schema_id BIGINT, level INT, "
        "record_count BIGINT, file_size_in_bytes BIGINT, min_key STRING, max_key STRING, "
        f"min_sequence_number BIGINT, max_sequence_number BIGINT, creation_time {_TIME}, "
        "delete_row_count BIGINT, deletion_vector_count BIGINT",
        (row(bucket, file) for bucket in view.buckets().values() for file in bucket.files),
    )


def _manifests(_: History, view: View) -> pa.Table:
    return _table(
        "file_name STRING, file_size BIGINT, num_added_files BIGINT, num_deleted_files BIGINT, "
        "schema_id BIGINT",
        (
            (m.name, m.size, m.added, m.removed, m.schema_id)
            for m in load_manifests(view.layout, view.snapshot)
        ),
    )


def _totals(files: Sequence[DataFile]) -> list[Any]:
    newest = max((file.created_ms for file in files if file.created_ms is not None), default=None)
    return [sum(file.rows for file in files), sum(file.size for file in files), len(files), newest]


def _partitions(_: History, view: View) -> pa.Table:
    groups: dict[bytes, list[Bucket]] = defaultdict(list)
    for bucket in view.buckets().values():
        groups[bucket.partition].append(bucket)
    rows = (
        [
            describe(partition, view.schema),
            *_totals([f for b in group for f in b.files]),
            group[0].total_buckets,
        ]
        for partition, group in groups.items()
    )
    return _table(f"partition STRING, {_TOTALS}, total_buckets INT", rows).sort_by("partition")


def _buckets(_: History, view: View) -> pa.Table:
    schema = view.schema

    def row(bucket: Bucket) -> list[Any]:
        runs = len(sorted_runs(bucket.files, schema)) if schema.primary_key else None
        small = sum(is_small(file, schema) for file in bucket.files)
        return [describe(bucket.partition, schema), bucket.bucket, *_totals(bucket.files), runs, small]

    columns = f"partition STRING, bucket INT, {_TOTALS}, sorted_runs INT, small_files INT"
    return _table(columns, map(row, view.buckets().values()))


def _tags(history: History, _: View) -> pa.Table:
    return _table(
        f"tag_name STRING, snapshot_id BIGINT, schema_id BIGINT, commit_time {_TIME}, record_count BIGINT, "
        f"create_time {_TIME}, time_retained STRING",
        (
            [
                *(t.name, t.snapshot.id, t.snapshot.schema_id, t.snapshot.time, t.snapshot.total_records),
                *(t.created, None if t.retention is None else str(t.retention)),
            ]
            for t in history.tags()
        ),
    )


def _branches(history: History, _: View) -> pa.Table:
    ids = {name: history.layout.on(name).numbered("snapshot") for name in branch_names(history.layout)}
    rows = ((name, max(found, default=None)) for name, found in ids.items())
    return _table("branch_name STRING, latest_snapshot_id BIGINT", rows)


def _consumers(history: History, _: View) -> pa.Table:
    return _table("consumer_id STRING, next_snapshot_id BIGINT", user_consumers(history.layout).items())


def _audit_log(_: History, view: View) -> pa.Table:
    """Each key's merged record with its kind, retractions included."""
    names = list(view.schema.by_name)
    if not view.schema.primary_key:
        rows = plan_scan(view).to_table()
        return rows.add_column(0, "rowkind", pa.repeat(KIND_NAMES[INSERT], rows.num_rows))
    parts = [view.files.empty([*names, KIND])]
    for bucket in view.buckets().values():
        reader = BucketReader(view.files, bucket)
        parts += [
            reader.merge(w).select([*names, KIND]) for w in reader.windows(bucket.files, [*names, KIND])
        ]
    records = pa.concat_tables(view.files.blobs.resolved(pa.concat_tables(parts)))
    return records.select(names).add_column(0, "rowkind", pa.array(KIND_NAMES).take(records[KIND]))


def _read_optimized(_: History, view: View) -> pa.Table:
    """The rows as of each bucket's last full compaction, which need no merging."""
    if not view.schema.primary_key:
        return plan_scan(view).to_table()
    splits: list[Split] = []
    for bucket in view.buckets().values():
        top = top_level(bucket, view.schema.options)
        splits += splits_of(view, replace(bucket, files=tuple(f for f in bucket.files if f.level == top)))
    return Scan(SplitReader(view, tuple(view.schema.by_name), None), splits).to_table()


_TABLES: dict[str, Callable[[History, View], pa.Table]] = {
    "snapshots": _snapshots,
    "schemas": _schemas,
    "options": _options,
    "files": _files,
    "manifests": _manifests,
    "partitions": _partitions,
    "buckets": _buckets,
    "tags": _tags,
    "branches": _branches,
    "consumers": _consumers,
    "audit_log": _audit_log,
    "ro": _read_optimized,
}
