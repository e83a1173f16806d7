"""Avro data files.

fastavro is given dates, times and timestamps as plain integers. Its own conversion would be slower, would
stop at the years 1 and 9999, and would apply the machine's time zone.
"""

import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, cast

import fastavro
import pyarrow as pa
from fastavro.write import Writer

from storage_core.datafiles.codec import BlockFilter, FileWriter
from storage_core.errors import InvalidInput
from storage_core.format.options import Options
from storage_core.types.datatypes import BINARIES, TEXTS, TIMESTAMPS, Field, Type, arrow_schema
from storage_core.types.leaves import map_leaves

# Rows are Python objects on their way, ten times their encoded size, so few are held at once.
BLOCK_BYTES = 1 << 20
BLOCK_ROWS = 16_384

_RECORD = "org.apache.paimon.avro.generated.record"
_CODECS = {"zstd": "zstandard", "snappy": "snappy", "gzip": "deflate", "none": "null"}
_SCALARS: dict[str, Any] = {
    "BOOLEAN": "boolean",
    **dict.fromkeys(("TINYINT", "SMALLINT", "INT"), "int"),
    "BIGINT": "long",
    "FLOAT": "float",
    "DOUBLE": "double",
    **dict.fromkeys(TEXTS, "string"),
    **dict.fromkeys(BINARIES, "bytes"),
    "DATE": {"type": "int", "logicalType": "date"},
    "TIME": {"type": "int", "logicalType": "time-millis"},
}
_NAME = re.compile(r"[^\W\d]\w*")


def check(fields: Sequence[Field], options: Options) -> None:
    """Refuse the columns and the compression that Java cannot use with Avro."""
    if (options.compression or "zstd") not in _CODECS:
        raise InvalidInput(
            f"Avro files cannot be compressed with {options.compression}. "
            f"Set 'file.compression' to one of {', '.join(_CODECS)}."
        )
    for field in fields:
        if problem := next(_problems(field), None):
            raise InvalidInput(
                f"column {field.name!r}: Avro cannot hold {problem}. Change it, or use Parquet."
            )


def _problems(column: Field) -> Iterator[str]:
    for kind in Type("ROW", fields=(column,)).walk():
        for field in kind.fields:
            if not _NAME.fullmatch(field.name):
                yield f"the name {field.name!r}, since its names are letters, digits and underscores"
        if (kind.kind in TIMESTAMPS and kind.size > 6) or (kind.kind == "TIME" and kind.size > 3):
            yield f"the precision of {kind}"
        if kind.kind == "MULTISET" and kind.items[0].kind not in TEXTS:
            yield "a MULTISET of anything but text"


class _Writer:
    def __init__(self, writer: Writer, fields: Sequence[Field]) -> None:
        self._writer = writer
        self._fields = fields

    def write(self, rows: pa.Table) -> None:
        step = min(max(rows.num_rows * BLOCK_BYTES // max(rows.nbytes, 1), 1), BLOCK_ROWS)
        names = [field.name for field in self._fields]
        for start in range(0, rows.num_rows, step):
            columns = [_to_python(rows[field.name].slice(start, step), field) for field in self._fields]
            for values in zip(*columns, strict=True):
                self._writer.write(dict(zip(names, values, strict=True)))

    def close(self) -> None:
        self._writer.flush()


def open_writer(
    sink: pa.NativeFile, fields: Sequence[Field], options: Options, sorted_by: Sequence[str]
) -> FileWriter:
    """Start a file with the schema that Java derives from these fields."""
    del sorted_by  # Avro has one encoding
    check(fields, options)
    names = itertools.chain([_RECORD], (f"{_RECORD}_{number}" for number in itertools.count(1)))
    codec = _CODECS[options.compression or "zstd"]
    writer = Writer(
        cast(BinaryIO, sink),
        _schema(Type("ROW", nullable=False, fields=tuple(fields)), names),
        codec=codec,
        compression_level=options.zstd_level if codec == "zstandard" else None,
        sync_interval=64_000,
    )
    return _Writer(writer, fields)


def read(
    source: pa.NativeFile,
    fields: Sequence[Field],
    wanted: Sequence[Field],
    options: Options,
    keep: BlockFilter | None,
) -> Iterator[tuple[int, pa.Table]]:
    """Every row, in blocks. Avro has no statistics, so nothing is skipped."""
    del fields, options, keep
    source.seek(0)
    blocks = fastavro.block_reader(io.BufferedReader(_Borrowed(source), BLOCK_BYTES))
    stored = fastavro.parse_schema(
        json.loads(blocks.metadata["avro.schema"], object_hook=_without_time_types)
    )
    # Nested values are converted by Arrow, which accepts maps both as dicts and as key-value records.
    schema = arrow_schema(wanted)
    rows: list[Any] = []
    position = size = 0
    for block in blocks:
        encoded = cast(Any, block).bytes_  # missing from fastavro's stubs
        rows += [fastavro.schemaless_reader(encoded, stored) for _ in range(block.num_records)]
        size += encoded.tell()
        if size >= BLOCK_BYTES or len(rows) >= BLOCK_ROWS:
            yield position, pa.Table.from_pylist(rows, schema)
            position, size, rows = position + len(rows), 0, []
    if rows:
        yield position, pa.Table.from_pylist(rows, schema)


class _Borrowed(io.RawIOBase):
    """A file that a buffer can read ahead in without closing it."""

    def __init__(self, source: pa.NativeFile) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return int(self._source.readinto(buffer))

    def tell(self) -> int:
        return int(self._source.tell())


def _without_time_types(node: dict[str, Any]) -> dict[str, Any]:
    if node.get("logicalType") != "decimal":
        node.pop("logicalType", None)
    return node


def _schema(kind: Type, names: Iterator[str]) -> Any:
    schema = _not_null_schema(kind, names)
    return ["null", schema] if kind.nullable else schema


def _not_null_schema(kind: Type, names: Iterator[str]) -> Any:
    match kind.kind:
        case "DECIMAL":
            return {"type": "bytes", "logicalType": "decimal", "precision": kind.size, "scale": kind.scale}
        case "TIMESTAMP" | "TIMESTAMP_LTZ":
            # Paimon has these two the other way round from Avro's specification.
            prefix = "local-" if kind.kind == "TIMESTAMP_LTZ" else ""
            unit = "millis" if kind.unit == "ms" else "micros"
            return {"type": "long", "logicalType": f"{prefix}timestamp-{unit}"}
        case "ARRAY" | "VECTOR":
            return {"type": "array", "items": _schema(kind.items[0], names)}
        case "MAP" | "MULTISET" if kind.items[0].kind in TEXTS:
            # Java reads a multiset's counts as nullable.
            value = kind.items[1] if kind.kind == "MAP" else Type("INT")
            return {"type": "map", "values": _schema(value, names)}
        case "MAP":
            pair = (Field(0, "key", kind.items[0]), Field(1, "value", kind.items[1]))
            entry = _schema(Type("ROW", nullable=False, fields=pair), names)
            return {"type": "array", "logicalType": "map", "items": entry}
        case "ROW":
            name = next(names)
            members = [
                {
                    "name": f.name,
                    "type": _schema(f.type, names),
                    **({"default": None} if f.type.nullable else {}),
                }
                for f in kind.fields
            ]
            return {"type": "record", "name": name, "fields": members}
    return _SCALARS[kind.kind]


def _to_python(column: pa.ChunkedArray, field: Field) -> list[Any]:
    array = map_leaves(column, field.type, _as_integers)
    try:
        return list(array.view(_with_entry_lists(array.type)).to_pylist(maps_as_pydicts="strict"))
    except KeyError:
        raise InvalidInput(f"column {field.name!r} has a map with the same key twice. Keep one.") from None


def _as_integers(values: pa.Array, kind: Type) -> pa.Array:
    if kind.kind in TIMESTAMPS:
        return values.view(pa.int64())
    return values.view(pa.int32()) if kind.kind in ("DATE", "TIME") else values


def _with_entry_lists(kind: pa.DataType) -> pa.DataType:
    """The same layout, in which maps whose keys are not text are lists of key-value records."""
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _with_entry_lists(field.type)) for field in kind])
    if pa.types.is_map(kind) and kind.key_type == pa.string():
        return pa.map_(pa.string(), _with_entry_lists(kind.item_type))
    if pa.types.is_map(kind) or pa.types.is_list(kind):
        return pa.list_(_with_entry_lists(kind.field(0).type))
    return kind
