"""A scan's filter in Spark SQL.

The text of a `where` is never handed to Spark, which would read its literals in the session's time zone and
by the session's casting rules. The core's typed predicate is spelled out again instead, and only where both
are sure to agree.
"""

import datetime as dt
from collections.abc import Mapping
from typing import Any

from lakehouse_assets.spark.types import sql_type
from storage_core.engine.paths import Path
from storage_core.expr.predicate import Column, Compare, In, Inner, IsNull, Junction, Predicate
from storage_core.types.datatypes import BINARIES, FLOATS, INTEGERS, TEXTS, Type
from storage_core.types.values import to_array

# Spark pushes dates down to Parquet through a calendar that was Julian until 1582.
_YEARS = range(1600, 10_000)


def filter_sql(predicate: Predicate, columns: Mapping[str | Path, str]) -> str | None:
    """The same condition over the SQL in `columns`, or None if only the core can evaluate it."""
    if isinstance(predicate, Junction):
        parts = [filter_sql(part, columns) for part in predicate.parts]
        return _joined([part for part in parts if part], predicate.every) if all(parts) else None
    if not isinstance(predicate, Compare | In | IsNull):
        return None
    if not isinstance(predicate.operand, Column | Inner):
        return None
    column = columns[next(iter(predicate.reads))]
    if isinstance(predicate, Compare):
        literal = _literal(predicate.value, predicate.type)
        return literal and f"{column} {predicate.operator} {literal}"
    negation = "NOT " if predicate.negated else ""
    if isinstance(predicate, IsNull):
        return f"{column} IS {negation}NULL"
    literals = [_literal(value, predicate.type) for value in predicate.values]
    return f"{column} {negation}IN ({', '.join(filter(None, literals))})" if all(literals) else None


def _joined(parts: list[str], every: bool) -> str:
    """A balanced tree, since Spark recurses once for each level."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    return f"({_joined(parts[:half], every)} {'AND' if every else 'OR'} {_joined(parts[half:], every)})"


def _literal(value: Any, kind: Type) -> str | None:
    if kind.kind in TEXTS:
        # In hex, text is out of reach of escapes and of ${variable} substitution.
        return f"CAST(X'{value.encode().hex()}' AS STRING)"
    if kind.kind in BINARIES:
        return f"X'{value.hex()}'"
    if kind.kind in FLOATS:
        # Through the column's own width, as the core compares.
        return f"CAST('{to_array([value], kind)[0].as_py()!r}' AS DOUBLE)"
    if kind.kind in (*INTEGERS, "DECIMAL", "BOOLEAN"):
        return f"CAST('{value}' AS {sql_type(kind.arrow)})"
    if kind.kind == "TIME" or kind.unit == "ns":
        return None
    try:
        moment: dt.date = to_array([value], kind)[0].as_py()
    except (OverflowError, ValueError):
        return None
    if moment.year not in _YEARS:
        return None
    keyword = {"DATE": "DATE", "TIMESTAMP": "TIMESTAMP_NTZ", "TIMESTAMP_LTZ": "TIMESTAMP_LTZ"}[kind.kind]
    return f"{keyword} '{moment.isoformat()}'"
