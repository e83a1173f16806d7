"""Filters that code builds from column names and Python values, and binding any filter to a schema.

They are hashable and picklable. `str()` gives SQL for people to read, which nothing parses again.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, time
from typing import Any, TypeAlias

import pyarrow as pa

from storage_core.datafiles.paths import Path, resolve
from storage_core.errors import InvalidInput
from storage_core.expr.comparisons import as_list, comparison, like
from storage_core.expr.predicate import (
    NEGATED,
    UNKNOWN,
    Column,
    Constant,
    Inner,
    IsNull,
    Junction,
    Leaf,
    Predicate,
)
from storage_core.expr.sql_text import identifier, literal, path_sql
from storage_core.format.schema import TableSchema
from storage_core.types.datatypes import type_from_arrow


@dataclass(frozen=True)
class Term:
    """A test of one column or path: a comparison, `LIKE`, `IS NULL`, or `IN` with a tuple of values."""

    column: str | Path
    operator: str
    value: Any = None

    def __str__(self) -> str:
        column = identifier(self.column) if isinstance(self.column, str) else path_sql(self.column)
        if self.operator == "IS NULL":
            return f"{column} IS NULL"
        if self.operator == "IN":
            return f"{column} IN ({', '.join(map(literal, self.value))})"
        return f"{column} {self.operator} {literal(self.value)}"


@dataclass(frozen=True)
class Not:
    """SQL's NOT, so a row for which the part is null passes neither."""

    part: "Where"

    def __str__(self) -> str:
        return f"NOT ({self.part})"


@dataclass(frozen=True)
class Group:
    """AND of the parts if `every`, else OR. Make one with `all_of` or `any_of`."""

    every: bool
    parts: tuple["Where", ...]

    def __str__(self) -> str:
        texts = [f"({part})" if isinstance(part, str) else str(part) for part in self.parts]
        return " AND ".join(texts) if self.every else f"({' OR '.join(texts) or 'FALSE'})"


# A user's SQL text, or a filter that code has built. Where it is optional, None is every row.
Where: TypeAlias = str | Term | Not | Group


def all_of(parts: Iterable[Where | None]) -> Where | None:
    """The rows that pass every part."""
    given = tuple(part for part in parts if part is not None)
    return Group(True, given) if len(given) > 1 else next(iter(given), None)


def any_of(parts: Iterable[Where | None]) -> Where | None:
    """The rows that pass some part. With no parts, that is no row."""
    listed = list(parts)
    given = tuple(part for part in listed if part is not None)
    if len(given) < len(listed):
        return None
    return given[0] if len(given) == 1 else Group(False, given)


def one_of(column: str, values: Iterable[Any]) -> Term:
    """The rows in which a column has one of the values."""
    return Term(column, "IN", tuple(values))


def not_null(columns: Iterable[str]) -> Where | None:
    """The rows that have a value in each of the columns."""
    return all_of(Not(Term(column, "IS NULL")) for column in columns)


def matching(rows: Iterable[Mapping[str, object]]) -> Where | None:
    """The rows with one of these combinations of values, as of partitions. Here null matches null."""
    return any_of(
        all_of(Term(name, "IS NULL" if value is None else "=", value) for name, value in row.items())
        for row in rows
    )


def with_paths(where: Where, paths: Mapping[str, Path]) -> Where:
    """The filter, with paths in place of the columns that stood for them."""
    match where:
        case Term(str(name)) if name in paths:
            return replace(where, column=paths[name])
        case Not(part):
            return Not(with_paths(part, paths))
        case Group(every, parts):
            return Group(every, tuple(with_paths(part, paths) for part in parts))
    return where


def bind(where: Where, schema: TableSchema, *, negated: bool = False) -> Predicate:
    """The predicate of a filter, checked against the table's columns and their types."""
    match where:
        case Term():
            return _bind_term(where, schema, negated)
        case Not(part):
            return bind(part, schema, negated=not negated)
        case Group(every, parts):
            return _junction(every != negated, [bind(part, schema, negated=negated) for part in parts])
    from storage_core.expr.where import parse_where  # sqlglot is slow to import

    return parse_where(where, schema, negated=negated)


def _bind_term(term: Term, schema: TableSchema, negated: bool) -> Predicate:
    try:
        path = resolve(schema.fields, [term.column]) if isinstance(term.column, str) else term.column
    except InvalidInput as error:
        raise InvalidInput(f"the filter names {error}") from None
    operand = Column(path.column) if isinstance(term.column, str) else Inner(path)
    if term.operator == "IS NULL":
        return IsNull(operand, negated)
    kind = type_from_arrow(path.type.arrow)
    if term.operator == "LIKE":
        return like(operand, kind, term.value, negated=negated)

    def test(operator: str, value: Any, negated: bool) -> Predicate:
        if value is None:
            return UNKNOWN
        if not isinstance(value, bytes):
            value = value.isoformat() if isinstance(value, date | time) else str(value)
        try:
            return comparison(operand, kind, NEGATED[operator] if negated else operator, value)
        except InvalidInput as error:
            raise InvalidInput(f"the filter compares {path.column} wrongly: {error}") from None

    if term.operator != "IN":
        return test(term.operator, term.value, negated)
    listed = as_list([test("=", value, False) for value in term.value], negated=negated)
    return listed or _junction(negated, [test("=", value, negated) for value in term.value])


def _junction(every: bool, parts: Sequence[Predicate]) -> Predicate:
    return Junction(every, tuple(parts)) if parts else Leaf(Constant(pa.scalar(every)))
