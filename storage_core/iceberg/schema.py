"""A table's columns, partitions and statistics in Iceberg's terms."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Context, Decimal
from functools import cached_property
from typing import Any

import pyarrow as pa

from storage_core.datafiles.codec import Known
from storage_core.datafiles.parquet import COLLECTION_IDS
from storage_core.errors import Unsupported
from storage_core.format.partitions import partition_values
from storage_core.format.schema import TableSchema
from storage_core.types.datatypes import TIMESTAMPS, Field, Type

Json = dict[str, Any]

FIELD_ID = b"PARQUET:field_id"
FIRST_PARTITION_ID = 1000

_PRIMITIVES = {
    "boolean": (("BOOLEAN",), pa.bool_(), "<?"),
    "int": (("TINYINT", "SMALLINT", "INT"), pa.int32(), "<i"),
    "long": (("BIGINT",), pa.int64(), "<q"),
    "float": (("FLOAT",), pa.float32(), "<f"),
    "double": (("DOUBLE",), pa.float64(), "<d"),
    "date": (("DATE",), pa.date32(), "<i"),
    "time": (("TIME",), pa.time64("us"), "<q"),
    "timestamp": (("TIMESTAMP",), pa.timestamp("us"), "<q"),
    "timestamptz": (("TIMESTAMP_LTZ",), pa.timestamp("us", "UTC"), "<q"),
    "string": (("CHAR", "VARCHAR"), pa.string(), ""),
    "binary": (("BINARY", "VARBINARY"), pa.binary(), ""),
}
_NAMES = {kind: name for name, (kinds, _, _) in _PRIMITIVES.items() for kind in kinds}
# Readers disagree on partition values of other types. Those columns' bounds skip the same files.
_PARTITION_TYPES = ("int", "long", "string", "date")


@dataclass(frozen=True)
class IcebergSchema:
    """The columns of a table that format version 2 has types for."""

    table: TableSchema

    @cached_property
    def left_out(self) -> dict[str, str]:
        """The other columns, with their types."""
        return {f.name: str(f.type) for f in self.table.fields if any(map(_has_no_twin, f.type.walk()))}

    @cached_property
    def fields(self) -> list[Field]:
        """The columns in the view."""
        return [field for field in self.table.fields if field.name not in self.left_out]

    @cached_property
    def json(self) -> Json:
        """The schema as metadata spells it."""
        fields = [_field(field) | {"required": not field.type.nullable} for field in self.fields]
        return {"type": "struct", "schema-id": self.table.id, "fields": fields}

    @cached_property
    def arrow(self) -> pa.Schema:
        """What the view's own files of rows hold: these columns, and all of the key."""
        own = (
            _arrow(f["name"], f["type"], f["id"]).with_nullable(not f["required"])
            for f in self.json["fields"]
        )
        key = self.table.select(name for name in self.table.key if name in self.left_out)
        return pa.schema([*own, *(field.arrow.with_metadata({FIELD_ID: str(field.id)}) for field in key)])

    @cached_property
    def partition_fields(self) -> list[Field]:
        """The partition columns that the view is partitioned by."""
        fields = self.table.select(self.table.partition_by)
        return [field for field in fields if _NAMES.get(field.type.kind) in _PARTITION_TYPES]

    @cached_property
    def spec(self) -> list[Json]:
        """The fields of the partition spec."""
        return [
            {"name": field.name, "transform": "identity", "source-id": field.id, "field-id": number}
            for number, field in enumerate(self.partition_fields, FIRST_PARTITION_ID)
        ]

    def check(self) -> None:
        """Refuse a table that can have no view."""
        options = self.table.options
        if options.raw.get("metadata.iceberg.storage", "disabled").strip().lower() != "disabled":
            raise Unsupported(
                "Paimon's own engines publish this table's Iceberg metadata. Read theirs, or remove the "
                "option 'metadata.iceberg.storage'."
            )
        if options.file_format != "parquet":
            raise Unsupported(
                f"Iceberg's readers cannot read this table's {options.file_format} files as they are stored. "
                "Set its option 'file.format' to parquet: the view then converts the older files."
            )
        if not self.fields:
            raise Unsupported(
                f"Iceberg's format version 2 has a type for no column ({spelled(self.left_out)}). "
                "Add a column of another type, such as STRING or TIMESTAMP(6)."
            )

    def partition(self, partition: bytes) -> dict[str, Any]:
        """The stored values of the view's partition columns, by their names in a manifest."""
        values = dict(zip(self.table.partition_by, partition_values(partition, self.table), strict=True))
        return {avro_name(field.name): values[field.name] for field in self.partition_fields}

    def statistics(self, known: Known, rows: int) -> Json:
        """The counts and bounds of a manifest entry. What is unknown is left out."""
        columns = [(field, known(field.name)) for field in self.fields if field.type.ordered]

        def pairs(values: Iterator[tuple[Field, Any]]) -> list[Json]:
            return [{"key": field.id, "value": value} for field, value in values if value is not None]

        return {
            "value_counts": pairs((field, rows) for field, _ in columns),
            "null_value_counts": pairs((field, bounds.nulls) for field, bounds in columns),
            "lower_bounds": pairs((field, bound(bounds.low, field.type)) for field, bounds in columns),
            "upper_bounds": pairs((field, bound(bounds.high, field.type)) for field, bounds in columns),
        }


def spelled(columns: dict[str, str]) -> str:
    """Columns and their types, for a message."""
    return ", ".join(f"{name} {kind}" for name, kind in columns.items())


def avro_name(name: str) -> str:
    """A name as Iceberg spells it in Avro."""
    return re.sub(
        r"^[0-9]|[^A-Za-z0-9_]", lambda m: f"_{m[0]}" if m[0] in "0123456789" else f"_x{ord(m[0]):X}", name
    )


def primitive(kind: Type) -> str:
    """Iceberg's name for a type that is not nested."""
    return f"decimal({kind.size}, {kind.scale})" if kind.kind == "DECIMAL" else _NAMES[kind.kind]


def bound(value: Any, kind: Type) -> bytes | None:
    """A stored value in Iceberg's binary form, if it can be a bound."""
    if value is None or value != value:
        return None
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    if kind.kind == "DECIMAL":
        unscaled = int(Decimal(value).scaleb(kind.scale, Context(prec=77)))
        return unscaled.to_bytes(max(unscaled, ~unscaled).bit_length() // 8 + 1, "big", signed=True)
    if kind.kind == "TIME" or (kind.kind in TIMESTAMPS and kind.unit == "ms"):
        value *= 1000
        if abs(value) >= 2**63:
            return None
    return struct.pack(_PRIMITIVES[_NAMES[kind.kind]][2], value)


def promotes(old: Json | str, new: Json | str) -> bool:
    """Whether readers take data of one type, or schema, for the other."""
    if isinstance(old, str) or isinstance(new, str):
        if str(old).startswith("decimal") and str(new).startswith("decimal"):
            (digits, scale), (more, same) = _decimal(str(old)), _decimal(str(new))
            return digits <= more and scale == same
        return old == new or (old, new) in (("int", "long"), ("float", "double"))
    if old["type"] != new["type"]:
        return False
    if new["type"] != "struct":
        return all(promotes(old[part], new[part]) for part in ("element", "key", "value") if part in new)
    stored = {field["id"]: field["type"] for field in old["fields"]}
    shared = [
        promotes(stored[field["id"]], field["type"]) for field in new["fields"] if field["id"] in stored
    ]
    return bool(shared) and all(shared)  # only a stored field tells whether a struct is null


def field_ids(field: pa.Field) -> Iterator[int]:
    """The ids of a field and of all inside it. A missing one is -1."""
    kind = field.type
    yield int((field.metadata or {}).get(FIELD_ID, -1))
    children = (
        [kind.key_field, kind.item_field]
        if pa.types.is_map(kind)
        else map(kind.field, range(kind.num_fields))
    )
    for child in children:
        yield from field_ids(child)


def _has_no_twin(kind: Type) -> bool:
    return kind.kind in ("VARIANT", "BLOB") or (kind.kind in TIMESTAMPS and kind.unit == "ns")


def _decimal(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", name)))


def _field(field: Field) -> Json:
    described = {"doc": field.description} if field.description else {}
    return {
        "id": field.id,
        "name": field.name,
        "required": False,
        "type": _type(field.type, field.id),
        **described,
    }


def _type(kind: Type, owner: int, depth: int = 1) -> Json | str:
    """With the ids that data files have. `owner` is the nearest named field."""
    step = 1024 * owner + depth
    if kind.kind == "ROW":
        return {"type": "struct", "fields": [_field(field) for field in kind.fields]}
    if kind.kind in ("ARRAY", "VECTOR"):
        element = _type(kind.items[0], owner, depth + 1)
        return {
            "type": "list",
            "element-id": COLLECTION_IDS + step,
            "element": element,
            "element-required": False,
        }
    if not kind.nested:
        return primitive(kind)
    key, value = (_type(part, owner, depth + 1) for part in kind.entry)
    ids = {"key-id": COLLECTION_IDS - step, "value-id": COLLECTION_IDS + step}
    return {"type": "map", "key": key, "value": value, "value-required": False, **ids}


def _arrow(name: str, kind: Json | str, field_id: int) -> pa.Field:
    if isinstance(kind, str):
        arrow = _PRIMITIVES[kind][1] if kind in _PRIMITIVES else pa.decimal128(*_decimal(kind))
    elif kind["type"] == "struct":
        arrow = pa.struct([_arrow(field["name"], field["type"], field["id"]) for field in kind["fields"]])
    elif kind["type"] == "list":
        arrow = pa.list_(_arrow("element", kind["element"], kind["element-id"]))
    else:
        key, value = (_arrow(part, kind[part], kind[f"{part}-id"]) for part in ("key", "value"))
        arrow = pa.map_(key.with_nullable(False), value)
    return pa.field(name, arrow, metadata={FIELD_ID: str(field_id)})
