"""INSERT and TRUNCATE."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from lakehouse_assets.sql import results
from lakehouse_assets.sql.cursor import Cursor
from lakehouse_assets.sql.parameters import spark_literal
from lakehouse_assets.sql.partitions import Spec, read_spec, spec_filter, spec_values
from lakehouse_assets.sql.planner import frame
from lakehouse_assets.sql.pushdown import exact_filter
from lakehouse_assets.sql.references import QUERY_STARTS
from lakehouse_assets.sql.session import Name, Session
from lakehouse_assets.sql.targets import Target, attempts, column_named, open_target, read_target
from lakehouse_assets.sql.tokens import Tokens, compose, joined, split, top_level
from storage_core.errors import InvalidInput, about
from storage_core.expr.filters import Where, all_of, matching
from storage_core.expr.sql_text import identifier
from storage_core.types.datatypes import Field

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


@dataclass(frozen=True)
class Insert:
    """`replaced` is the condition of a REPLACE WHERE. See `_with_defaults` for `defaulted`."""

    table: Name
    overwrite: bool
    spec: Spec
    columns: Sequence[str] | None
    by_name: bool
    replaced: Tokens
    query: Tokens
    defaulted: Collection[int] = ()


def read_insert(session: Session, cursor: Cursor, definitions: Tokens = ()) -> Insert:
    """From after the word INSERT. `definitions` is a WITH clause that came before it."""
    overwrite = cursor.expect("INTO", "OVERWRITE") == "OVERWRITE"
    if cursor.sees("DIRECTORY", "LOCAL DIRECTORY") and cursor.peek(1).key != ".":
        cursor.fail("a table (write files with df.write)")
    cursor.take("TABLE")
    table, spec = read_target(session, cursor), read_spec(cursor)
    columns = cursor.names() if cursor.sees("(") and cursor.peek(1).key not in (*QUERY_STARTS, "(") else None
    by_name = columns is None and bool(cursor.take("BY NAME"))
    replaced = cursor.some("a condition", *QUERY_STARTS) if cursor.take("REPLACE WHERE") else ()
    if not cursor.sees(*QUERY_STARTS, "("):
        cursor.fail("VALUES or a query")
    query, defaulted = _with_defaults(cursor.until()) if cursor.sees("VALUES") else (cursor.until(), set())
    if definitions:
        query = compose("? SELECT * FROM (?)", definitions, query)
    return Insert(table, overwrite or bool(replaced), spec, columns, by_name, replaced, query, defaulted)


def insert(session: Session, cursor: Cursor, definitions: Tokens = ()) -> pa.Table:
    statement = read_insert(session, cursor, definitions)
    return attempts(session, statement.table, lambda target: _insert(statement, target))


def truncate(session: Session, cursor: Cursor) -> pa.Table:
    cursor.take("TABLE")
    name, spec = read_target(session, cursor), read_spec(cursor)
    cursor.end()
    target = open_target(session, name)
    with about(name.table):
        return emptied(target, spec_filter(session, target.schema, [spec]))


def emptied(target: Target, where: Where | None) -> pa.Table:
    """Drop partitions, or all rows. No data file is read."""
    commit = target.table.overwrite(target.schema.arrow.empty_table(), where=where)
    return results.changed(results.snapshot_of(commit), deleted=None)


def is_default(value: Tokens) -> bool:
    """Whether a value is the word DEFAULT."""
    return [token.key for token in value] == ["DEFAULT"]


def _with_defaults(tokens: Tokens) -> tuple[Tokens, set[int]]:
    """A VALUES list, and its columns that say DEFAULT in some row.

    Each value of those becomes a pair: whether it is the default, and else the value.
    """
    outer = list(top_level(tokens))
    # What follows the last row's bracket is the list's alias.
    closes = [at for (at, token), (_, after) in pairwise(outer) if token.key == ")" and after.name]
    end = closes[0] + 1 if closes else len(tokens)
    rows = [
        split(row[1:-1]) if [token.key for _, token in top_level(row)] == ["(", ")"] else [row]
        for row in split(tokens[1:end])
    ]
    defaulted = {at for row in rows for at, value in enumerate(row) if is_default(value)}

    def paired(value: Tokens) -> Tokens:
        given = compose("NULL") if is_default(value) else value
        return compose(f"named_struct('is_default', {is_default(value)}, 'given', ?)", given)

    if not defaulted:
        return tokens, defaulted
    cells = (joined((paired(v) if at in defaulted else v for at, v in enumerate(row)), ",") for row in rows)
    template = "(?)" if len(rows[0]) > 1 else "struct(?)"  # Spark would take a lone pair for the row
    return compose(
        "VALUES ? ?", joined((compose(template, row) for row in cells), ","), tokens[end:]
    ), defaulted


def in_columns(df: "DataFrame", fields: Sequence[Field], defaulted: Collection[int]) -> "DataFrame":
    """The DataFrame's columns, by position, under the names and in the types of the fields."""
    from lakehouse_assets.sql.assignment import assigned, default_sql

    def converted(at: int, given: Any, field: Field) -> str:
        if at not in defaulted:
            return assigned((f"c{at}", given), field.type, field.name)
        value = assigned((f"c{at}.given", given["given"].dataType), field.type, field.name)
        return f"IF(c{at}.is_default, {default_sql(field)}, {value})"

    columns = enumerate(zip(df.schema, fields, strict=True))
    plain = df.toDF(*(f"c{at}" for at in range(len(fields))))
    values = [converted(at, given.dataType, field) for at, (given, field) in columns]
    return plain.selectExpr(*values).toDF(*(field.name for field in fields))


def _insert(statement: Insert, target: Target) -> pa.Table:
    session, schema = target.reads.session, target.schema
    with about(target.table.name):
        fixed = spec_values(session, schema, statement.spec)
        where = all_of([matching([fixed]), _replaced(statement, target)])
    from lakehouse_assets.spark.frames import to_arrow
    from lakehouse_assets.sql.queries import computed_once

    df = frame(target.reads, statement.query)
    with about(target.table.name), ExitStack() as scope:
        df = in_columns(df, _fields(statement, target, df.columns, fixed), statement.defaulted)
        for name, value in fixed.items():
            df = df.selectExpr("*", f"{spark_literal(value)} AS {identifier(name)}")
        if not statement.overwrite:
            commit = target.commit(df)
            return results.changed(results.snapshot_of(commit), inserted=commit.rows)
        mode = session.setting("spark.sql.sources.partitionOverwriteMode") or ""
        if mode.lower() == "dynamic" and len(fixed) < len(schema.partition_by) and not statement.replaced:
            if absent := [name for name in schema.partition_by if name not in df.columns]:
                raise InvalidInput(f"a dynamic overwrite needs the partition column {absent[0]!r}.")
            df = computed_once(df, scope)
            written = to_arrow(df.select(*map(identifier, schema.partition_by)).distinct())
            if not written.num_rows:
                return results.changed(target.view.id)
            where = partitions_filter(written, schema.select(schema.partition_by))
        commit = target.commit(df, overwrite=True, where=where)
        return results.changed(results.snapshot_of(commit), inserted=commit.rows, deleted=None)


def partitions_filter(values: pa.Table, fields: Sequence[Field]) -> Where | None:
    """The filter for the partitions whose values Spark has found."""
    columns = {f.name: column.cast(f.type.arrow) for f, column in zip(fields, values.columns, strict=True)}
    return matching(pa.table(columns).to_pylist())


def _replaced(statement: Insert, target: Target) -> Where | None:
    if not statement.replaced:
        return None
    fields = target.schema.select(target.schema.partition_by)
    alias, zone = statement.table.table.partition(".")[2], target.reads.session.zone
    if where := exact_filter(statement.replaced, alias, fields, zone):
        return where
    raise InvalidInput("REPLACE WHERE compares partition columns with constants. For other rows, use MERGE.")


def _fields(statement: Insert, target: Target, given: Sequence[str], fixed: dict[str, Any]) -> list[Field]:
    """The column that each of the query's goes into."""
    names = given if statement.by_name else statement.columns
    if names is None:
        fields = [field for field in target.schema.fields if field.name not in fixed]
    else:
        fields = [column_named(target.schema.fields, name) for name in names]
    listed = [field.name for field in fields]
    if twice := next((name for name in listed if listed.count(name) + (name in fixed) > 1), None):
        raise InvalidInput(f"the column {twice!r} is given twice.")
    if len(fields) != len(given):
        raise InvalidInput(
            f"the INSERT gives {len(given)} values a row for {len(fields)} columns ({', '.join(listed)}). "
            "To fill only some, list them after the table's name."
        )
    return fields
