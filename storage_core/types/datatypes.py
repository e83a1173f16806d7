"""Paimon's data types, and their Arrow twins."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import pyarrow as pa

from storage_core.errors import InvalidInput

MAX_LENGTH = 2**31 - 1
MAX_NESTING = 32

INTEGERS = ("TINYINT", "SMALLINT", "INT", "BIGINT")
FLOATS = ("FLOAT", "DOUBLE")
TEXTS = ("CHAR", "VARCHAR")
BINARIES = ("BINARY", "VARBINARY")
TIMESTAMPS = ("TIMESTAMP", "TIMESTAMP_LTZ")
NESTED = ("ARRAY", "VECTOR", "MAP", "MULTISET", "ROW")


def _variant(**tags: str) -> pa.DataType:
    return pa.struct([("value", pa.binary()), pa.field("metadata", pa.binary(), metadata=tags)])


# The tag is how Spark tells a variant from a struct.
VARIANT_ARROW = _variant(variant="true")
# Variants that Spark's own code has just encoded, which a write need not check again.
CHECKED_VARIANT = _variant(variant="true", lakehouse_checked="true")

_FIXED = {
    "BOOLEAN": pa.bool_(),
    "TINYINT": pa.int8(),
    "SMALLINT": pa.int16(),
    "INT": pa.int32(),
    "BIGINT": pa.int64(),
    "FLOAT": pa.float32(),
    "DOUBLE": pa.float64(),
    "DATE": pa.date32(),
}
_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}


@dataclass(frozen=True, slots=True)
class Type:
    """A type. `size` is its length or precision; `items` its element, or its key and value."""

    kind: str
    nullable: bool = True
    size: int = 0
    scale: int = 0
    items: tuple["Type", ...] = ()
    fields: tuple["Field", ...] = ()

    def __str__(self) -> str:
        return self._spelling() + ("" if self.nullable else " NOT NULL")

    def _spelling(self) -> str:
        match self.kind:
            case "VARCHAR" | "VARBINARY" if self.size == MAX_LENGTH:
                return "STRING" if self.kind == "VARCHAR" else "BYTES"
            case "CHAR" | "VARCHAR" | "BINARY" | "VARBINARY" | "TIME" | "TIMESTAMP":
                return f"{self.kind}({self.size})"
            case "TIMESTAMP_LTZ":
                return f"TIMESTAMP({self.size}) WITH LOCAL TIME ZONE"
            case "DECIMAL":
                return f"DECIMAL({self.size}, {self.scale})"
            case "ARRAY" | "MAP" | "MULTISET":
                return f"{self.kind}<{', '.join(map(str, self.items))}>"
            case "VECTOR":
                return f"VECTOR<{self.items[0]}, {self.size}>"
            case "ROW":
                return f"ROW<{', '.join(f'{field.name} {field.type}' for field in self.fields)}>"
        return self.kind

    @property
    def nested(self) -> bool:
        """Whether values hold other values."""
        return self.kind in NESTED

    @property
    def ordered(self) -> bool:
        """Whether values have an order, and so can be keys and have statistics."""
        return not self.nested and self.kind not in ("VARIANT", "BLOB")

    def holds(self, kind: str) -> bool:
        """Whether this type, or any inside it, is of a kind."""
        return any(inner.kind == kind for inner in self.walk())

    @property
    def unit(self) -> str:
        """The Arrow unit of a timestamp. Java infers the stored unit from the precision in the same way."""
        return "ms" if self.size <= 3 else "us" if self.size <= 6 else "ns"

    @property
    def arrow(self) -> pa.DataType:
        """The Arrow type that values have in memory."""
        match self.kind:
            case "CHAR" | "VARCHAR":
                return pa.string()
            case "BINARY" | "VARBINARY" | "BLOB":
                return pa.binary()
            case "DECIMAL":
                return pa.decimal128(self.size, self.scale)
            case "TIME":
                return pa.time32("ms")
            case "TIMESTAMP" | "TIMESTAMP_LTZ":
                return pa.timestamp(self.unit, "UTC" if self.kind == "TIMESTAMP_LTZ" else None)
            case "ARRAY" | "VECTOR":
                return pa.list_(pa.field("element", self.items[0].arrow, self.items[0].nullable))
            case "MAP" | "MULTISET":
                key, value = self.entry
                return pa.map_(key.arrow, pa.field("value", value.arrow, value.nullable))
            case "ROW":
                return pa.struct([field.arrow for field in self.fields])
            case "VARIANT":
                return VARIANT_ARROW
        return _FIXED[self.kind]

    @property
    def entry(self) -> tuple["Type", "Type"]:
        """The key and value of a map. A multiset maps each element to its count."""
        return self.items[0], self.items[1] if self.kind == "MAP" else Type("INT", nullable=False)

    def walk(self) -> Iterator["Type"]:
        """This type and every type inside it."""
        yield self
        for child in (*self.items, *(field.type for field in self.fields)):
            yield from child.walk()


@dataclass(frozen=True, slots=True)
class Field:
    """A column, or a member of a ROW. Its id outlives renames."""

    id: int
    name: str
    type: Type
    description: str | None = None
    default: str | None = None

    @property
    def arrow(self) -> pa.Field:
        """The Arrow field."""
        return pa.field(self.name, self.type.arrow, self.type.nullable)


STRING = Type("VARCHAR", size=MAX_LENGTH)
BYTES = Type("VARBINARY", size=MAX_LENGTH)
VARIANT = Type("VARIANT")


def arrow_schema(fields: Iterable[Field]) -> pa.Schema:
    """The Arrow schema of some fields."""
    return pa.schema([field.arrow for field in fields])


def numbered(field: Field, next_id: Callable[[], int]) -> Field:
    """The field with fresh ids, issued depth first."""

    def inside(kind: Type) -> Type:
        items = tuple(map(inside, kind.items))
        return replace(kind, items=items, fields=tuple(numbered(child, next_id) for child in kind.fields))

    return replace(field, id=next_id(), type=inside(field.type))


def field_from_arrow(field: pa.Field, depth: int = 0) -> Field:
    """The field, not yet numbered, that holds every value of an Arrow field."""
    try:
        kind = type_from_arrow(field.type, depth)
    except InvalidInput as error:
        if depth:
            raise
        raise InvalidInput(f"column {field.name!r}: {error}") from None
    comment = (field.metadata or {}).get(b"description")
    return Field(-1, field.name, replace(kind, nullable=field.nullable), comment and comment.decode())


def type_from_arrow(kind: pa.DataType, depth: int = 0) -> Type:
    """The type that holds every value of an Arrow type."""
    types = pa.types
    if depth > MAX_NESTING:
        raise InvalidInput(f"types may nest at most {MAX_NESTING} deep. Store the value as JSON text.")
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return type_from_arrow(kind.value_type, depth)
    if isinstance(kind, pa.BaseExtensionType):
        return type_from_arrow(kind.storage_type, depth)
    if is_variant(kind):
        return VARIANT
    if types.is_map(kind):
        value = field_from_arrow(kind.item_field, depth + 1).type
        return Type("MAP", items=(type_from_arrow(kind.key_type, depth + 1), value))
    if is_any_list(kind):
        return Type("ARRAY", items=(field_from_arrow(kind.value_field, depth + 1).type,))
    if types.is_struct(kind):
        return Type("ROW", fields=tuple(field_from_arrow(child, depth + 1) for child in kind))
    return _scalar_from_arrow(kind)


def _scalar_from_arrow(kind: pa.DataType) -> Type:
    types = pa.types
    if is_any_text(kind):
        return STRING
    if is_any_binary(kind):
        return BYTES
    if types.is_decimal(kind) and 0 <= kind.scale <= kind.precision <= 38:
        return Type("DECIMAL", size=kind.precision, scale=kind.scale)
    if types.is_timestamp(kind):
        return Type("TIMESTAMP_LTZ" if kind.tz else "TIMESTAMP", size=_DIGITS[kind.unit])
    if types.is_time(kind):
        return Type("TIME", size=min(_DIGITS[kind.unit], 3))
    if kind == pa.uint64():
        return Type("DECIMAL", size=20)
    wider = {
        pa.uint8(): "SMALLINT",
        pa.uint16(): "INT",
        pa.uint32(): "BIGINT",
        pa.float16(): "FLOAT",
        pa.date64(): "DATE",
    }
    if name := {**{arrow: name for name, arrow in _FIXED.items()}, **wider}.get(kind):
        return Type(name)
    raise InvalidInput(f"Paimon has no type for Arrow's {kind}. Cast it to another type first.")


def is_variant(kind: pa.DataType, *, tagged: bool = True) -> bool:
    """Whether this is a struct of a binary `value` and `metadata` that, if `tagged`, calls itself one."""
    return (
        isinstance(kind, pa.StructType)
        and sorted(field.name for field in kind) == ["metadata", "value"]
        and all(is_any_binary(field.type) for field in kind)
        and (not tagged or (kind.field("metadata").metadata or {}).get(b"variant") == b"true")
    )


def is_any_text(kind: pa.DataType) -> bool:
    """Whether this is one of Arrow's string layouts."""
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_any_binary(kind: pa.DataType) -> bool:
    """Whether this is one of Arrow's binary layouts."""
    layouts = (pa.binary(), pa.large_binary(), pa.binary_view())
    return kind in layouts or (isinstance(kind, pa.FixedSizeBinaryType) and not pa.types.is_decimal(kind))


def is_any_list(kind: pa.DataType) -> bool:
    """Whether this is one of Arrow's list layouts."""
    types = pa.types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def widens(old: Type, new: Type) -> bool:
    """Whether every value of one scalar type is held exactly by the other."""
    if old.nested or new.nested:
        return False
    if old.kind in INTEGERS:
        digits = (3, 5, 10, 19)[INTEGERS.index(old.kind)]
        if new.kind in INTEGERS:
            return INTEGERS.index(new.kind) >= INTEGERS.index(old.kind)
        if new.kind == "DECIMAL":
            return new.size - new.scale >= digits
        return digits <= {"FLOAT": 5, "DOUBLE": 10}.get(new.kind, 0)
    if old.kind == new.kind == "DECIMAL":
        return new.scale >= old.scale and new.size - new.scale >= old.size - old.scale
    if old.kind == new.kind and old.kind in TIMESTAMPS:
        # Nanoseconds in 64 bits span only the years 1677 to 2262.
        return new.size >= old.size and (new.unit != "ns" or old.unit == "ns")
    if old.kind == new.kind or (old.kind, new.kind) in (("CHAR", "VARCHAR"), ("BINARY", "VARBINARY")):
        return new.size >= old.size
    return (old.kind, new.kind) == ("FLOAT", "DOUBLE")
