"""Checking what a caller asks of a lookup join, and turning the facts' keys into the table's."""

from collections.abc import Mapping, Sequence

from pyspark.sql import types as st

from lakehouse_assets.spark.types import sql_type, to_spark_schema
from storage_core.errors import InvalidInput, suggest
from storage_core.format.schema import TableSchema
from storage_core.types.datatypes import Field, arrow_schema

Names = str | Sequence[str] | Mapping[str, str]


def is_left(how: object) -> bool:
    """Whether facts without a match are kept. Spark's spellings are accepted."""
    kind = how.lower().replace("_", "") if isinstance(how, str) else None
    if kind not in ("inner", "left", "leftouter"):
        raise InvalidInput(
            f"a lookup join is 'inner' or 'left', not {how!r}. For other kinds, join to `read(spark, table)`."
        )
    return kind != "inner"


def join_columns(on: Names, facts: Sequence[str], schema: TableSchema) -> dict[str, int]:
    """Each column of the table that is joined on, with the position of its column in the facts."""
    pairs = _pairs("on", on)
    found = {_own(own, schema): _position(given, facts, "the facts have") for given, own in pairs}
    if not found or len(found) < len(pairs):
        raise InvalidInput("`on` must name at least one column, and each column of the table only once.")
    return found


def added_columns(
    columns: Names | None, facts: Sequence[str], schema: TableSchema, on: Mapping[str, int]
) -> dict[str, str]:
    """Each column of the table that the result has, with its name there."""
    pairs = _pairs(
        "columns", [name for name in schema.by_name if name not in on] if columns is None else columns
    )
    taken, added = {name.lower() for name in facts}, {}
    for given, name in pairs:
        if (own := _own(given, schema)) in added:
            raise InvalidInput(f"`columns` names {own!r} twice.")
        if name.lower() in taken:
            raise InvalidInput(
                f"the result would have two columns named {name!r}. Choose the table's with `columns`, or "
                f"rename them, as in columns={{{own!r}: {'their_' + own!r}}}."
            )
        taken.add(name.lower())
        added[own] = name
    return added


def key_sql(value: str, given: st.StructField, field: Field) -> str:
    """SQL for the fact's key in the table's type. It is null if no value of that type equals the key."""
    ours, theirs = given.dataType, to_spark_schema(arrow_schema([field]))[0].dataType
    if isinstance(ours, st.CharType | st.VarcharType):
        ours = st.StringType()
    if ours == theirs:
        return value
    target = sql_type(field.type.arrow)
    if isinstance(ours, st.NullType):
        return f"CAST(NULL AS {target})"
    if isinstance(ours, st.NumericType) and isinstance(theirs, st.FloatType | st.DoubleType):
        return value  # these are joined by Spark
    if isinstance(ours, st.NumericType) and isinstance(theirs, st.NumericType):
        cast = f"try_cast({value} AS {target})"
        return f"if(try_cast({cast} AS {ours.simpleString()}) = {value}, {cast}, NULL)"
    raise InvalidInput(
        f"the facts' column {given.name!r} is {ours.simpleString().upper()}, but {field.name!r} is "
        f"{field.type}. Cast it to {target.upper()} first."
    )


def _pairs(argument: str, names: Names) -> list[tuple[str, str]]:
    listed = [names] if isinstance(names, str) else names
    if isinstance(listed, Mapping | Sequence):
        pairs = list(listed.items()) if isinstance(listed, Mapping) else [(name, name) for name in listed]
        if all(isinstance(name, str) for pair in pairs for name in pair):
            return pairs
    raise InvalidInput(f"`{argument}` takes a column's name, a list of names, or a dict of names to names.")


def _own(name: str, schema: TableSchema) -> str:
    names = list(schema.by_name)
    return names[_position(name, names, "the table has")]


def _position(name: str, names: Sequence[str], owner: str) -> int:
    """As in Spark, letter case need not match."""
    found = [at for at, own in enumerate(names) if own == name]
    found = found or [at for at, own in enumerate(names) if own.lower() == name.lower()]
    if len(found) > 1:
        raise InvalidInput(f"{owner} {len(found)} columns named {name!r}. Rename or drop all but one.")
    if not found:
        raise InvalidInput(f"{owner} no column {name!r}. {suggest(name, names)}")
    return found[0]
