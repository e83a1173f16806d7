"""Changed rows as Debezium's JSON messages."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from storage_core import Snapshot, ambient, variant
from storage_core.errors import Unsupported
from storage_core.format.schema import ROW_KIND
from storage_core.types.datatypes import BINARIES, FLOATS, TEXTS, Field, Type

Message = tuple[bytes | None, bytes | None]  # the key and the value

_encode = msgspec.json.Encoder(decimal_format="number").encode
_TIME = "io.debezium.time."
_PLAIN = {
    "BOOLEAN": "boolean",
    "TINYINT": "int8",
    "SMALLINT": "int16",
    "INT": "int32",
    "BIGINT": "int64",
    "FLOAT": "float",
    "DOUBLE": "double",
    **dict.fromkeys(TEXTS, "string"),
    **dict.fromkeys((*BINARIES, "BLOB"), "bytes"),
}
_TIMESTAMPS = {"ms": "Timestamp", "us": "MicroTimestamp", "ns": "NanoTimestamp"}
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_SOURCE = {
    "connector": "string",
    "db": "string",
    "table": "string",
    "ts_ms": "int64",
    "snapshot": "string",
    "snapshot_id": "int64",
}


class Encoder:
    """Makes the messages of one snapshot. The `initial` one's rows are reads, as in Debezium's snapshot."""

    def __init__(
        self,
        table: str,
        fields: Sequence[Field],
        key: Sequence[str],
        snapshot: Snapshot,
        *,
        initial: bool,
        schemas: bool,
    ) -> None:
        self._fields, self._key, self._insert = fields, key, "r" if initial else "c"
        database, _, name = table.partition(".")
        millis = round(snapshot.time.timestamp() * 1000)
        values = ("lakehouse", database, name, millis, str(initial).lower(), snapshot.id)
        self._source = msgspec.Raw(_encode(dict(zip(_SOURCE, values, strict=True))))
        row = _struct(fields) | {"name": f"{table}.Value", "optional": True}
        source = {"type": "struct", "fields": [{"field": n, "type": t} for n, t in _SOURCE.items()]}
        members = [
            row | {"field": "before"},
            row | {"field": "after"},
            source | {"field": "source"},
            {"field": "op", "type": "string"},
            {"field": "ts_ms", "type": "int64", "optional": True},
        ]
        keyed = _struct([field for name in key for field in fields if field.name == name])
        both = (
            keyed | {"name": f"{table}.Key"},
            {"type": "struct", "fields": members, "name": f"{table}.Envelope"},
        )
        self._key_schema, self._value_schema = (msgspec.Raw(_encode(it)) if schemas else None for it in both)

    def __call__(self, changes: pa.RecordBatch) -> Iterator[Message]:
        """One message for each change, and a tombstone after a key's delete. A -U must have its +U here."""
        names = [field.name for field in self._fields]
        columns = [_values(changes[field.name], field.type) for field in self._fields]
        old, now = None, ambient.now_ms()
        for kind, *cells in zip(changes[ROW_KIND].to_pylist(), *columns, strict=True):
            row = dict(zip(names, cells, strict=True))
            if kind == "-U":
                old = row
                continue
            op, before, after = (
                ("u", old, row)
                if kind == "+U"
                else ("d", row, None)
                if kind == "-D"
                else (self._insert, None, row)
            )
            body = {"before": before, "after": after, "source": self._source, "op": op, "ts_ms": now}
            key = _wrapped({name: row[name] for name in self._key}, self._key_schema) if self._key else None
            yield key, _wrapped(body, self._value_schema)
            if key and op == "d":
                yield key, None


def _wrapped(payload: object, schema: msgspec.Raw | None) -> bytes:
    return _encode(payload if schema is None else {"schema": schema, "payload": payload})


def _struct(fields: Sequence[Field]) -> dict[str, Any]:
    return {"type": "struct", "fields": [{"field": it.name, **_schema(it.type)} for it in fields]}


def _schema(kind: Type) -> dict[str, Any]:
    found: dict[str, Any]
    match kind.kind:
        case name if name in _PLAIN:
            found = {"type": _PLAIN[name]}
        case "DECIMAL":
            parameters = {"scale": str(kind.scale), "connect.decimal.precision": str(kind.size)}
            found = {
                "type": "bytes",
                "name": "org.apache.kafka.connect.data.Decimal",
                "parameters": parameters,
            }
        case "DATE" | "TIME":
            found = {"type": "int32", "name": _TIME + kind.kind.title()}
        case "TIMESTAMP":
            found = {"type": "int64", "name": _TIME + _TIMESTAMPS[kind.unit]}
        case "TIMESTAMP_LTZ":
            found = {"type": "string", "name": _TIME + "ZonedTimestamp"}
        case "VARIANT":
            found = {"type": "string", "name": "io.debezium.data.Json"}
        case "ARRAY" | "VECTOR":
            found = {"type": "array", "items": _schema(kind.items[0])}
        case "MAP" | "MULTISET":
            found = {"type": "map", "keys": _schema(kind.entry[0]), "values": _schema(kind.entry[1])}
        case "ROW":
            found = _struct(kind.fields)
        case _:
            raise Unsupported(f"a {kind.kind} column cannot be published. Choose the other columns.")
    return found | {"optional": kind.nullable}


def _values(values: pa.Array, kind: Type) -> list[Any]:
    """Python values that encode as Kafka Connect's JSON does."""
    if kind.nested:
        present = iter(_nested(values.drop_null(), kind))
        return [next(present) if valid else None for valid in values.is_valid().to_pylist()]
    if kind.kind in ("DATE", "TIME", "TIMESTAMP"):
        values = values.cast(pa.int64() if kind.kind == "TIMESTAMP" else pa.int32())
    elif kind.kind == "TIMESTAMP_LTZ":
        values = pc.replace_substring(values.cast(pa.string()), " ", "T")
    elif kind.kind == "VARIANT":
        values = variant.to_json(values)
    elif kind.kind == "FLOAT":  # its shortest digits, not those of the nearest double
        values = values.cast(pa.string()).cast(pa.float64())
    found: list[Any] = values.to_pylist()
    if kind.kind in FLOATS and not pc.all(pc.is_finite(values), min_count=0).as_py():
        return [_NOT_FINITE.get(repr(value), value) for value in found]
    return found


def _nested(values: pa.Array, kind: Type) -> list[Any]:
    if not len(values):
        return []
    if kind.kind == "ROW":
        members = [_values(it, field.type) for it, field in zip(values.flatten(), kind.fields, strict=True)]
        names = [field.name for field in kind.fields]
        return [dict(zip(names, row, strict=True)) for row in zip(*members, strict=True)]
    offsets = values.offsets.to_numpy()
    inner, spans = values.values[offsets[0] : offsets[-1]], pairwise((offsets - offsets[0]).tolist())
    if kind.kind in ("ARRAY", "VECTOR"):
        items = _values(inner, kind.items[0])
        return [items[start:end] for start, end in spans]
    pairs = list(zip(*map(_values, inner.flatten(), kind.entry), strict=True))
    as_object = kind.entry[0].kind in TEXTS
    return [dict(pairs[start:end]) if as_object else pairs[start:end] for start, end in spans]
