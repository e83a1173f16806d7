"""Simple queries of one system table, answered without Spark."""

from dataclasses import replace

import pyarrow as pa

from lakehouse_assets.sql.cursor import Cursor, whole
from lakehouse_assets.sql.plan import Plan
from lakehouse_assets.sql.pushdown import exact_filter, find_field
from lakehouse_assets.sql.references import read_alias
from lakehouse_assets.sql.session import Session
from lakehouse_assets.sql.sources import TableSource
from lakehouse_assets.sql.tokens import Tokens, dotted, split
from storage_core.errors import InvalidInput
from storage_core.expr.filters import bind
from storage_core.expr.predicate import passes
from storage_core.types.datatypes import Field, field_from_arrow


def answer(session: Session, plan: Plan) -> pa.Table | None:
    """The rows of SELECT columns FROM `t$system` [WHERE] [ORDER BY] [LIMIT]. None for any other query."""
    source = next(iter(plan.inputs.values()), None)
    if len(plan.inputs) > 1 or plan.foreign or not isinstance(source, TableSource) or not source.is_metadata:
        return None
    found = source.metadata()
    try:
        return whole(plan.tokens, lambda cursor: _select(session, cursor, source, found))
    except InvalidInput:
        return None  # Spark runs it, or says what is wrong with it.


def _select(session: Session, cursor: Cursor, source: TableSource, found: pa.Table) -> pa.Table:
    fields = tuple(map(field_from_arrow, found.schema))
    cursor.expect("SELECT")
    items = split(cursor.until("FROM"))
    cursor.expect("FROM LAKEHOUSE_INPUT_0")
    alias = read_alias(cursor) or ""
    if cursor.take("WHERE"):
        where = exact_filter(cursor.until("ORDER BY", "LIMIT"), alias, fields, session.zone)
        predicate = bind(where or cursor.fail("less"), replace(source.view.schema, fields=fields))
        found = found.filter(passes(predicate, found))
    if cursor.take("ORDER BY"):
        for part in reversed(split(cursor.until("LIMIT"))):
            falling = part and part[-1].key == "DESC"
            name = _column(part[:-1] if part and part[-1].key in ("ASC", "DESC") else part, fields)
            found = found.sort_by(
                [(name, *(("descending", "at_end") if falling else ("ascending", "at_start")))]
            )
    if cursor.take("LIMIT"):
        limit = cursor.value()
        found = found.slice(0, limit) if type(limit) is int and limit >= 0 else cursor.fail("a count")
    if [[token.key for token in item] for item in items] == [["*"]]:
        return found
    names = [_column(item, fields) for item in items] or cursor.fail("columns")
    return found.select(names).rename_columns([item[0].name for item in items])


def _column(tokens: Tokens, fields: tuple[Field, ...]) -> str:
    name = dotted(tokens) if len(tokens) == 1 else None
    field = find_field(fields, name[0]) if name else None
    return field.name if field else Cursor(tokens).fail("a column")
