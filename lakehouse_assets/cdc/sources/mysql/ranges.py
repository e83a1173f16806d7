"""Conditions on a table's key: the ranges that a load reads, and lists of keys."""

import re
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from itertools import pairwise
from typing import Any

import msgspec
import pyarrow as pa

from lakehouse_assets.cdc.mysql_dialect.tokens import quoted
from lakehouse_assets.cdc.mysql_dialect.types import MySQLColumn
from lakehouse_assets.cdc.sources.database import SourceTable
from lakehouse_assets.cdc.sources.mysql.columns import columns_of
from lakehouse_assets.cdc.sources.mysql.connection import Control
from lakehouse_assets.cdc.sources.mysql.definitions import key_parts
from storage_core.errors import Corrupt

# An ENUM, for one, sorts by its number but compares by its label.
_COMPARED_AS_SORTED = ("integer", "decimal", "year", "text", "bytes", "date", "datetime", "timestamp")
_LITERAL = re.compile(r"-?[\d.]+|(_utf8mb4 )?X'[\da-f]*'")


class _Range(msgspec.Struct, omit_defaults=True):
    """The keys above `after`, up to and including `last`. Bounds are literals; an empty one is open."""

    columns: list[str] = []
    after: list[str] = []
    last: list[str] = []


def chunks(control: Control, table: SourceTable, rows: int) -> list[str]:
    """Ranges of about so many rows. The server compares the keys, so their collation is respected."""
    known, columns = {column.name: column for column in columns_of(table)}, []
    for name, whole in key_parts(control, table.origin[0], table.origin[2]).get(table.origin, []):
        if not (whole and name in known and known[name].kind in _COMPARED_AS_SORTED):
            break
        columns.append(known[name])
    bounds = (
        (_spaced(control, table, columns, rows) or _walked(control, table, columns, rows)) if columns else []
    )
    names = [column.name for column in columns]
    return [msgspec.json.encode(_Range(names, *pair)).decode() for pair in pairwise([[], *bounds, []])]


def _spaced(control: Control, table: SourceTable, columns: list[MySQLColumn], rows: int) -> list[list[str]]:
    """Even bounds for an integer key that has few gaps. They cost no scan."""
    if [column.kind for column in columns] != ["integer"]:
        return []
    key = quoted(columns[0].name)
    ((low, high),) = control.query(f"SELECT min({key}), max({key}) FROM {quoted(*table.origin)}")
    estimate = control.query(
        "SELECT table_rows FROM information_schema.tables WHERE table_schema = %s AND table_name = %s",
        table.origin[0],
        table.origin[2],
    )
    if low is None or not estimate or high - low > 4 * (estimate[0][0] or 0):
        return []
    return [[str(bound)] for bound in range(low + rows - 1, high, rows)]


def _walked(control: Control, table: SourceTable, columns: list[MySQLColumn], rows: int) -> list[list[str]]:
    """Every so-manyth key of the index."""
    names = [column.name for column in columns]
    listed = ", ".join(
        quoted(it.name) if it.kind == "bytes" else f"CONCAT({quoted(it.name)})" for it in columns
    )
    order = ", ".join(map(quoted, names))
    bounds: list[list[str]] = [[]]
    while found := control.query(
        f"SELECT {listed} FROM {quoted(*table.origin)} WHERE {_above(names, bounds[-1]) or 'TRUE'} "
        f"ORDER BY {order} LIMIT 1 OFFSET {rows - 1:d}",
        raw=True,
    ):
        bound = [_literal(column, value) for column, value in zip(columns, found[0], strict=True)]
        if bound == bounds[-1]:  # a key that does not survive the way to UTF-8 and back
            break
        bounds.append(bound)
    return bounds[1:]


def in_range(chunk: str) -> str:
    """The condition for a stored range."""
    span = msgspec.json.decode(chunk, type=_Range)
    if not all(map(_LITERAL.fullmatch, span.after + span.last)):
        raise Corrupt(f"{chunk:.100} is not a range of keys. Reload the table.")
    sides = [_above(span.columns, span.after), _beside(span.columns, span.last, "<", "<=")]
    return " AND ".join(filter(None, sides)) or "TRUE"


def _above(names: Sequence[str], bound: Sequence[str]) -> str:
    return _beside(names, bound, ">", ">")


def _beside(names: Sequence[str], bound: Sequence[str], strictly: str, finally_: str) -> str:
    """A comparison of rows, spelled out because MySQL uses no index for `(a, b) > (1, 2)`."""
    if not bound:
        return ""
    name = quoted(names[0])
    if len(bound) == 1:
        return f"{name} {finally_} {bound[0]}"
    rest = _beside(names[1:], bound[1:], strictly, finally_)
    return f"({name} {strictly} {bound[0]} OR {name} = {bound[0]} AND {rest})"


def among(table: SourceTable, keys: pa.Table) -> str:
    """The condition for some keys. It also matches keys that only their collation makes equal."""
    known = {column.name: column for column in columns_of(table)}
    rows = [
        ", ".join(_literal(known[name], _text(value)) for name, value in key.items())
        for key in keys.drop_null().to_pylist()
    ]
    return f"({', '.join(map(quoted, keys.column_names))}) IN (({'), ('.join(rows)}))" if rows else "FALSE"


def _text(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, datetime):
        return str(value.replace(tzinfo=None)).encode()
    return (f"{Decimal(value):f}" if isinstance(value, Decimal | int) else str(value)).encode()


def _literal(column: MySQLColumn, text: bytes) -> str:
    if column.kind in ("integer", "decimal", "year", "bit") and re.fullmatch(rb"-?\d+(\.\d+)?", text):
        return text.decode()
    return f"{'' if column.kind == 'bytes' else '_utf8mb4 '}X'{text.hex()}'"
