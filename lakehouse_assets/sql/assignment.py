"""SQL that turns a value into a column's type.

Numbers round as in Spark. Whatever the session's ANSI setting, a value that does not fit is an error and
never a null.
"""

from collections.abc import Mapping, Sequence

import pyarrow as pa
from pyspark.sql import types as st

from lakehouse_assets.spark.types import sql_type, to_spark_rows, to_spark_schema
from lakehouse_assets.sql.parameters import spark_literal
from lakehouse_assets.sql.pushdown import find_field
from storage_core.engine.schemas import default_of
from storage_core.errors import InvalidInput
from storage_core.expr.sql_text import identifier
from storage_core.types.datatypes import TIMESTAMPS, Field, Type, arrow_schema

# An expression, and the type that Spark has found it to have.
Value = tuple[str, st.DataType]

_TEXT = (st.StringType, st.CharType, st.VarcharType)
_DATED = (st.DateType, st.TimestampType, st.TimestampNTZType)


def spark_type(kind: Type) -> st.DataType:
    return to_spark_schema(arrow_schema([Field(0, "value", kind)]))[0].dataType


def null_of(kind: Type) -> str:
    return f"CAST(NULL AS {_spelled(kind)})"


def default_sql(field: Field) -> str:
    """The column's default, or null."""
    if field.default is None:
        return null_of(field.type)
    default = to_spark_rows(pa.table({"value": pa.repeat(default_of(field), 1)}))[0][0].as_py()
    return f"CAST({spark_literal(default)} AS {_spelled(field.type)})"


def assigned(value: Value, kind: Type, path: str) -> str:
    """The value as a `kind`. `path` names the column in messages."""
    text, given = value
    wanted = spark_type(kind)
    if isinstance(given, st.NullType):
        return null_of(kind)
    if kind.nested:
        return _nested(value, kind, path)
    if given != wanted:
        if not _converts(given, wanted):
            raise _mismatch(given, kind, path)
        problem = spark_literal(f"column {path} is {kind}, which cannot hold the value ")
        refusal = f"raise_error(concat({problem}, left(CAST({text} AS STRING), 100), '.'))"
        text = f"IF({text} IS NULL, NULL, coalesce(try_cast({text} AS {_spelled(kind)}), {refusal}))"
    if kind.kind in TIMESTAMPS and kind.unit == "ms":
        return f"({text} - make_dt_interval(0, 0, 0, extract(SECOND FROM {text}) % 0.001))"
    return text


def updated(old: str, kind: Type, path: str, values: Mapping[tuple[str, ...], Value]) -> str:
    """`old` with new values at some paths into it. The empty path is the whole."""
    if not values:
        return old
    if () in values:
        return assigned(values[()], kind, path)

    def member(field: Field) -> str:
        inner = {key[1:]: value for key, value in values.items() if key[0] == field.name}
        return updated(f"{old}.{identifier(field.name)}", field.type, f"{path}.{field.name}", inner)

    return _struct(kind.fields, [member(field) for field in kind.fields])


def _nested(value: Value, kind: Type, path: str) -> str:
    text, given = value
    item = f"lakehouse_item_{len(path)}"
    if kind.kind == "ROW" and isinstance(given, st.StructType):
        # By name if the names are the column's. Otherwise by position, as for (1, 'a').
        by_name = {found.name: part for part in given if (found := find_field(kind.fields, part.name))}
        if len(by_name) < len(given):
            misplaced = any(
                given.fields.index(p) != [f.name for f in kind.fields].index(n) for n, p in by_name.items()
            )
            if len(given) != len(kind.fields) or misplaced:
                raise _mismatch(given, kind, path)
            by_name = {field.name: part for field, part in zip(kind.fields, given, strict=True)}
        members = [
            assigned((f"{text}.{identifier(part.name)}", part.dataType), field.type, f"{path}.{field.name}")
            if (part := by_name.get(field.name))
            else null_of(field.type)
            for field in kind.fields
        ]
        return f"IF({text} IS NULL, NULL, {_struct(kind.fields, members)})"
    if kind.kind in ("ARRAY", "VECTOR") and isinstance(given, st.ArrayType):
        element = assigned((item, given.elementType), kind.items[0], f"{path}.element")
        return text if element == item else f"transform({text}, {item} -> {element})"
    if kind.kind in ("MAP", "MULTISET") and isinstance(given, st.MapType):
        key = assigned((f"{item}.key", given.keyType), kind.entry[0], f"{path}.key")
        entry = assigned((f"{item}.value", given.valueType), kind.entry[1], f"{path}.value")
        if (key, entry) == (f"{item}.key", f"{item}.value"):
            return text
        return f"map_from_entries(transform(map_entries({text}), {item} -> struct({key}, {entry})))"
    raise _mismatch(given, kind, path)


def _struct(fields: Sequence[Field], members: Sequence[str]) -> str:
    pairs = (f"{spark_literal(field.name)}, {member}" for field, member in zip(fields, members, strict=True))
    return f"named_struct({', '.join(pairs)})"


def _converts(given: st.DataType, wanted: st.DataType) -> bool:
    if isinstance(wanted, _TEXT):
        return isinstance(given, (*_TEXT, *_DATED, st.NumericType, st.BooleanType))
    if isinstance(given, _TEXT):
        return isinstance(wanted, (*_DATED, st.NumericType, st.BooleanType))
    return any(
        isinstance(given, family) and isinstance(wanted, family) for family in (st.NumericType, _DATED)
    )


def _mismatch(given: st.DataType, kind: Type, path: str) -> InvalidInput:
    advice = "Use parse_json or to_variant_object." if kind.kind == "VARIANT" else "Convert it first."
    return InvalidInput(f"column {path!r} is {kind}, but the value is {given.simpleString()}. {advice}")


def _spelled(kind: Type) -> str:
    match kind.kind:
        case "ROW":
            return f"STRUCT<{', '.join(f'{identifier(f.name)}: {_spelled(f.type)}' for f in kind.fields)}>"
        case "ARRAY" | "VECTOR":
            return f"ARRAY<{_spelled(kind.items[0])}>"
        case "MAP" | "MULTISET":
            return f"MAP<{', '.join(map(_spelled, kind.entry))}>"
    return sql_type(kind.arrow)
