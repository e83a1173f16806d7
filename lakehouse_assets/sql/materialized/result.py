"""Whether a query's result fits its table: the columns, and the primary key."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame

from lakehouse_assets.sql.assignment import spark_type
from lakehouse_assets.sql.columns import spell_type
from lakehouse_assets.sql.queries import rows_of
from lakehouse_assets.sql.sources import ROW_KEY, TableSource
from storage_core import InvalidInput, Table, Unsupported
from storage_core.engine.versions import view_of
from storage_core.expr.sql_text import identifier
from storage_core.types.datatypes import Field, widens


def alterations(table: Table, fields: Sequence[Field]) -> dict[str, Any]:
    """The arguments of `alter` that give the table the columns of its query."""
    have = {field.name: field for field in TableSource(view_of(table)).fields}
    want = {field.name: field for field in fields}
    retyped = [
        name
        for name in want.keys() & have.keys()
        if spark_type(have[name].type) != spark_type(want[name].type)
    ]
    if list(have) == list(want) and not retyped:
        return {}
    if fixed := [
        name for name in table.primary_key if name != ROW_KEY and (name in retyped or name not in want)
    ]:
        raise Unsupported(
            f"the primary key's column {fixed[0]!r} cannot change. Drop the table, and make it anew."
        )
    widened = {
        name: spell_type(want[name].type, quote=True)
        for name in retyped
        if widens(have[name].type, want[name].type)
    }
    dropped = [name for name in have if name not in want or (name in retyped and name not in widened)]
    added = {
        name: spell_type(f.type, quote=True)
        for name, f in want.items()
        if name not in have or name in dropped
    }
    return {"drop": dropped, "widen": widened, "add": added, "order": list(want)}


def check_keys(rows: pa.Table, key: Sequence[str]) -> None:
    """Refuse rows whose key is null or repeated."""
    keys = rows.select(key)
    if name := next((name for name in key if keys[name].null_count), None):
        raise null_key(name)
    counts = keys.rename_columns([f"k{n}" for n in range(len(key))])
    counts = counts.group_by(counts.column_names).aggregate([([], "count_all")])
    if counts.num_rows < keys.num_rows:
        most = counts.sort_by([("count_all", "descending")]).slice(0, 1).to_pylist()[0]
        raise _repeated(key, list(most.values()))


def repeated_key(df: DataFrame, key: Sequence[str]) -> InvalidInput:
    """The error for rows that are known to repeat a key. It runs them once more to name one."""
    keys = df.select(*map(identifier, key)).toDF(*(f"k{n}" for n in range(len(key))))
    found = rows_of(keys.groupBy(*keys.columns).count().where("count > 1").limit(1))
    return _repeated(key, found[0] if found else ["several"])


def null_key(name: str) -> InvalidInput:
    return InvalidInput(
        f"its query gives NULL for {name!r}, which is part of its primary key. Nothing was committed. "
        "Use coalesce, or declare the table with no primary key."
    )


def _repeated(key: Sequence[str], found: Sequence[object]) -> InvalidInput:
    """`found` are a key's values, if they are known, and then its number of rows."""
    *values, count = found
    shown = ", ".join(f"{name} = {value}" for name, value in zip(key, values, strict=False))
    return InvalidInput(
        f"its query gives {count} rows for {shown or 'one value of ' + ', '.join(key)}, which is its primary "
        "key. Nothing was committed. Group the rows, or declare the table with a longer key or none."
    )
