"""Partitions as statements name them."""

from collections.abc import Mapping, Sequence
from typing import Any

from lakehouse_assets.sql.cursor import Cursor, as_text
from lakehouse_assets.sql.pushdown import find_field
from lakehouse_assets.sql.session import Session
from storage_core.engine.schemas import parse_value
from storage_core.errors import InvalidInput, suggest
from storage_core.expr.filters import Where, matching
from storage_core.format.schema import TableSchema
from storage_core.types.datatypes import Field
from storage_core.types.values import to_array

# In PARTITION (a = 1, b), the value of b: it comes with each row.
DYNAMIC = object()

Spec = Sequence[tuple[str, Any]]


def read_spec(cursor: Cursor) -> Spec:
    """PARTITION (a = 1, b), if that comes next."""

    def pair(inner: Cursor) -> tuple[str, Any]:
        return inner.identifier("a partition column"), inner.value() if inner.take("=") else DYNAMIC

    if not cursor.take("PARTITION"):
        return []
    start = cursor.at
    return cursor.each(pair) or Cursor(cursor.tokens, start + 1).fail("a partition column")


def listed_specs(text: str) -> list[Spec]:
    """Paimon's list of partitions: 'day=1,hour=2;day=2'."""
    specs = [[pair.partition("=") for pair in part.split(",")] for part in text.split(";") if part.strip()]
    if not specs or not all(sign for spec in specs for _, sign, _ in spec):
        raise InvalidInput(f"{text!r} is no list of partitions such as 'day=1,hour=2;day=2'.")
    return [[(name.strip(), value.strip()) for name, _, value in spec] for spec in specs]


def spec_values(session: Session, schema: TableSchema, spec: Spec) -> dict[str, Any]:
    """The values that a spec gives, each of its column's type."""
    values: dict[str, Any] = {}
    for name, value in spec:
        field = find_field(schema.select(schema.partition_by), name)
        if field is None:
            raise InvalidInput(f"{name!r} is no partition column. {suggest(name, schema.partition_by)}")
        if field.name in values:
            raise InvalidInput(f"the partition column {name!r} is given twice.")
        values[field.name] = value if value is None or value is DYNAMIC else _typed(session, field, value)
    return {name: value for name, value in values.items() if value is not DYNAMIC}


def spec_filter(session: Session, schema: TableSchema, specs: Sequence[Spec]) -> Where | None:
    """The filter for the partitions that any of the specs names."""
    if name := next((name for spec in specs for name, value in spec if value is DYNAMIC), None):
        raise InvalidInput(f"give the partition column {name!r} a value.")
    chosen: list[Mapping[str, object]] = [spec_values(session, schema, spec) for spec in specs if spec]
    return matching(chosen) if chosen else None


def _typed(session: Session, field: Field, value: Any) -> Any:
    text = as_text(session.moment(value) if field.type.kind == "TIMESTAMP_LTZ" else value)
    try:
        return to_array([parse_value(text, field.type)], field.type)[0].as_py()
    except InvalidInput as error:
        raise InvalidInput(f"the partition column {field.name!r}: {error}") from None
