"""Iceberg's manifests and manifest lists. A key in a manifest's header says where its files come from."""

import io
import json
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import fastavro
import msgspec

from storage_core.files.cache import METADATA
from storage_core.format import containers
from storage_core.format.entries import Place
from storage_core.format.layout import Layout
from storage_core.iceberg.schema import FIRST_PARTITION_ID, IcebergSchema, Json, avro_name, bound, primitive

DATA, DELETES = 0, 1
_EXISTING, _ADDED = 0, 1
_SOURCES = "lakehouse.sources.v1"
_BYTES_IN_MEMORY = 20  # for each byte of a file, roughly


class Source(msgspec.Struct, frozen=True, array_like=True):
    """The bucket of a file of the view. If it is one of the table's, or a copy of one, also which.

    `path` is None for the view's own files, and "" where the file is listed as it is.
    """

    partition: bytes
    bucket: int
    path: str | None = None
    size: int = 0
    schema_id: int = 0
    level: int = 0
    vector: str = ""

    @property
    def place(self) -> Place:
        """The LSM tree."""
        return self.partition, self.bucket


class Item(NamedTuple):
    """A manifest entry. `added` is the id and the sequence number of the snapshot that first listed it."""

    file: Json
    source: Source
    added: tuple[int, int] | None = None

    @property
    def path(self) -> str:
        """What readers open."""
        return str(self.file["file_path"])

    @property
    def rows(self) -> int:
        """The file's records."""
        return int(self.file["record_count"])


def read_list(layout: Layout, path: str) -> list[Json]:
    """The lines of a manifest list."""
    return _load(layout, path)[0]


def read_manifest(layout: Layout, line: Json) -> list[Item]:
    """The entries of the manifest that a line of a list names."""
    return [
        Item(entry["data_file"], source, (entry["snapshot_id"], entry["sequence_number"]))
        for entry, source in zip(*_load(layout, line["manifest_path"]), strict=True)
    ]


def encode_list(lines: Sequence[Json], snapshot_id: int, sequence: int) -> bytes:
    """A manifest list."""
    return _encode(_LIST, lines, {"snapshot-id": str(snapshot_id), "sequence-number": str(sequence)})


def encode_manifest(
    path: str, schema: IcebergSchema, items: Sequence[Item], snapshot: tuple[int, int]
) -> tuple[bytes, Json]:
    """A manifest of files with one kind of content, and its line in the list of a snapshot."""
    content = items[0].file["content"]
    entries = [
        {"status": _EXISTING if item.added else _ADDED, "snapshot_id": added[0], "data_file": item.file}
        | {"sequence_number": added[1], "file_sequence_number": added[1]}
        for item in items
        for added in [item.added or snapshot]
    ]
    notes = {
        "schema": json.dumps(schema.json),
        "schema-id": str(schema.table.id),
        "partition-spec": json.dumps(schema.spec),
        "partition-spec-id": "0",
        "content": "deletes" if content == DELETES else "data",
        _SOURCES: msgspec.json.encode([item.source for item in items]).decode(),
    }
    types = tuple((avro_name(field.name), primitive(field.type)) for field in schema.partition_fields)
    data = _encode(_manifest_schema(types), entries, notes)
    summaries = []
    for field, (name, _) in zip(schema.partition_fields, types, strict=True):
        values = {item.file["partition"][name] for item in items}
        low, high = (bound(end(values - {None}, default=None), field.type) for end in (min, max))
        summaries.append({"contains_null": None in values, "lower_bound": low, "upper_bound": high})
    line = {
        "manifest_path": path,
        "manifest_length": len(data),
        "partition_spec_id": 0,
        "content": content,
        "sequence_number": snapshot[1],
        "min_sequence_number": min((item.added or snapshot)[1] for item in items),
        "added_snapshot_id": snapshot[0],
        "partitions": summaries,
    }
    new, old = ([item.rows for item in items if bool(item.added) == was] for was in (False, True))
    for status, rows in (("added", new), ("existing", old), ("deleted", [])):
        line |= {f"{status}_files_count": len(rows), f"{status}_rows_count": sum(rows)}
    return data, line


def _encode(schema: str, records: Sequence[Json], notes: Mapping[str, str]) -> bytes:
    sink, parsed = io.BytesIO(), _parsed(schema)
    for record in records:
        fastavro.schemaless_writer(sink, parsed, record)
    notes = {"avro.schema": schema, "avro.codec": "deflate", "format-version": "2", **notes}
    blocks = [(len(records), zlib.compress(sink.getvalue(), 1, wbits=-15))] if records else []
    return containers.pack({key: text.encode() for key, text in notes.items()}, blocks)


def _load(layout: Layout, path: str) -> tuple[list[Json], list[Source]]:
    def decode(data: bytes) -> tuple[Any, list[Source], int]:
        notes, blocks, _ = containers.unpack(data)
        parsed = _parsed(notes["avro.schema"].decode())
        streams = [(count, io.BytesIO(zlib.decompress(block, -15))) for count, block in blocks]
        records = [
            fastavro.schemaless_reader(stream, parsed) for count, stream in streams for _ in range(count)
        ]
        weight = _BYTES_IN_MEMORY * sum(stream.tell() for _, stream in streams) + len(data)
        return records, msgspec.json.decode(notes.get(_SOURCES, b"[]"), type=list[Source]), weight

    return METADATA.get(path, lambda: layout.require(path, decode), lambda found: found[2])[:2]


@lru_cache(maxsize=64)
def _parsed(schema: str) -> Any:
    """Without logical types, so that dates stay the numbers that they are stored as."""
    return fastavro.parse_schema(
        json.loads(schema, object_hook=lambda part: {k: v for k, v in part.items() if k != "logicalType"})
    )


def _record(name: str, *fields: tuple[str, int, Any]) -> Json:
    """A name that ends in ? is optional."""
    spelled = [
        {"name": own.rstrip("?"), "field-id": number}
        | ({"type": ["null", kind], "default": None} if own.endswith("?") else {"type": kind})
        for own, number, kind in fields
    ]
    return {"type": "record", "name": name, "fields": spelled}


def _by_column(key_id: int, kind: str) -> Json:
    pair = _record(f"k{key_id}_v{key_id + 1}", ("key", key_id, "int"), ("value", key_id + 1, kind))
    return {"type": "array", "items": pair, "logicalType": "map"}


@lru_cache(maxsize=64)
def _manifest_schema(partition: tuple[tuple[str, str], ...]) -> str:
    values = (
        (f"{name}?", number, {"type": "int", "logicalType": "date"} if kind == "date" else kind)
        for number, (name, kind) in enumerate(partition, FIRST_PARTITION_ID)
    )
    file = _record(
        "r2",
        ("content", 134, "int"),
        ("file_path", 100, "string"),
        ("file_format", 101, "string"),
        ("partition", 102, _record("r102", *values)),
        ("record_count", 103, "long"),
        ("file_size_in_bytes", 104, "long"),
        ("value_counts?", 109, _by_column(119, "long")),
        ("null_value_counts?", 110, _by_column(121, "long")),
        ("lower_bounds?", 125, _by_column(126, "bytes")),
        ("upper_bounds?", 128, _by_column(129, "bytes")),
        ("referenced_data_file?", 143, "string"),
    )
    numbers = (
        ("snapshot_id?", 1, "long"),
        ("sequence_number?", 3, "long"),
        ("file_sequence_number?", 4, "long"),
    )
    return json.dumps(_record("manifest_entry", ("status", 0, "int"), *numbers, ("data_file", 2, file)))


_SUMMARY = _record(
    "r508",
    ("contains_null", 509, "boolean"),
    ("contains_nan?", 518, "boolean"),
    ("lower_bound?", 510, "bytes"),
    ("upper_bound?", 511, "bytes"),
)
_LIST = json.dumps(
    _record(
        "manifest_file",
        ("manifest_path", 500, "string"),
        ("manifest_length", 501, "long"),
        ("partition_spec_id", 502, "int"),
        ("content", 517, "int"),
        ("sequence_number", 515, "long"),
        ("min_sequence_number", 516, "long"),
        ("added_snapshot_id", 503, "long"),
        ("added_files_count", 504, "int"),
        ("existing_files_count", 505, "int"),
        ("deleted_files_count", 506, "int"),
        ("added_rows_count", 512, "long"),
        ("existing_rows_count", 513, "long"),
        ("deleted_rows_count", 514, "long"),
        ("partitions?", 507, {"type": "array", "items": _SUMMARY, "element-id": 508}),
    )
)
