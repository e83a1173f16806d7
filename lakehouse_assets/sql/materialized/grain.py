"""The result columns by which a refresh replaces rows.

They must be known of a row before it is aggregated. Then the rows that have some values in them can be
recomputed apart from all others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from lakehouse_assets.spark.session import is_classic
from lakehouse_assets.sql.assignment import null_of, spark_type
from lakehouse_assets.sql.errors import unlogged
from lakehouse_assets.sql.materialized.shape import NeedsFull, Origin, Select
from lakehouse_assets.sql.planner import frame
from lakehouse_assets.sql.sources import ROW_KEY, Reads, TableSource
from lakehouse_assets.sql.tokens import Tokens, compose, joined, quoted
from storage_core.expr.sql_text import identifier
from storage_core.types.datatypes import BINARIES, FLOATS, Field

HASH_LENGTH = 32


@dataclass(frozen=True)
class Grain:
    """`origins[s][n]` is where select s takes column n of the grain from, if it takes it unchanged."""

    positions: Sequence[int]
    fields: Sequence[Field]
    origins: Sequence[Sequence[Origin | None]]

    @property
    def names(self) -> list[str]:
        return [field.name for field in self.fields]


def find_grain(reads: Reads, selects: Sequence[Select], fields: Sequence[Field], key: Sequence[str]) -> Grain:
    """The primary key or, if the table has none, whichever columns will do."""
    origins = [_origins(select, fields) for select in selects]
    names = [field.name for field in fields]
    wanted = [names.index(name) for name in key] or _own_key(selects, origins) or range(len(fields))
    positions = [at for at in wanted if _comparable(fields[at])]
    for select in selects:
        positions = _before_aggregation(reads, select, positions, len(fields))
    if key and len(positions) < len(key):
        name = next(names[at] for at in wanted if at not in positions)
        raise NeedsFull(f"the primary key's column {name!r} is an aggregate or a floating-point number")
    if not positions:
        raise NeedsFull("the result has no column that tells its groups apart")
    return Grain(
        positions, [fields[at] for at in positions], [[each[at] for at in positions] for each in origins]
    )


def check_deterministic(reads: Reads, query: Tokens, inputs: Mapping[str, TableSource]) -> None:
    """Raise `NeedsFull` for a user's function that is declared otherwise. Spark Connect does not tell."""
    spark = reads.session.spark
    if is_classic(spark):
        df = frame(reads, query, {key: no_rows(spark, source) for key, source in inputs.items()})
        if not df._jdf.queryExecution().analyzed().deterministic():
            raise NeedsFull("the query has a function that is not deterministic")


def has_key_of(source: TableSource, origins: Sequence[Origin | None]) -> bool:
    """Whether the origins include the whole primary key of a select's first relation."""
    key = set(source.view.schema.primary_key)
    return bool(key) and key <= {origin[1].name for origin in origins if origin and origin[0] == 0}


def hash_sql(fields: Sequence[Field]) -> str:
    """The part of ROW_KEY that all rows with the same values in these columns share."""

    def text(field: Field) -> str:
        name = identifier(field.name)
        if field.type.kind in BINARIES:
            return f"hex({name})"
        return f"CAST({f'unix_micros({name})' if field.type.kind == 'TIMESTAMP_LTZ' else name} AS STRING)"

    return f"left(sha2(to_json(array({', '.join(map(text, fields))})), 256), {HASH_LENGTH})"


def with_row_key(df: DataFrame, grain: Grain | None) -> DataFrame:
    """The rows with a primary key of our own making."""
    if grain is None:
        return df.selectExpr("*", f"CAST(monotonically_increasing_id() AS STRING) AS {ROW_KEY}")
    hashed = df.selectExpr("*", f"{hash_sql(grain.fields)} AS {ROW_KEY}")
    number = f"row_number() OVER (PARTITION BY {ROW_KEY} ORDER BY {ROW_KEY})"
    return hashed.selectExpr(*map(identifier, df.columns), f"concat({ROW_KEY}, '-', {number}) AS {ROW_KEY}")


def no_rows(spark: SparkSession, source: TableSource) -> DataFrame:
    columns = ", ".join(f"{null_of(field.type)} AS {identifier(field.name)}" for field in source.fields)
    return spark.sql(f"SELECT {columns} WHERE false")


def _comparable(field: Field) -> bool:
    return not field.type.nested and field.type.kind not in (*FLOATS, "VARIANT")


def _origins(select: Select, fields: Sequence[Field]) -> list[Origin | None]:
    outputs = select.outputs()
    if outputs is None or len(outputs) != len(fields):
        return [None] * len(fields)
    return [
        origin if origin and spark_type(origin[1].type) == spark_type(field.type) else None
        for (_, origin), field in zip(outputs, fields, strict=True)
    ]


def _own_key(selects: Sequence[Select], origins: Sequence[Sequence[Origin | None]]) -> list[int]:
    source = selects[0].relations[0].source
    if len(selects) > 1 or not has_key_of(source, origins[0]):
        return []
    key = source.view.schema.primary_key
    return [at for at, origin in enumerate(origins[0]) if origin and origin[0] == 0 and origin[1].name in key]


def _before_aggregation(reads: Reads, select: Select, positions: Sequence[int], width: int) -> list[int]:
    """Those of the positions whose expressions hold no aggregate."""
    outputs = select.outputs()
    outputs = outputs if outputs and len(outputs) == width else None
    unsure = [at for at in positions if not (outputs and outputs[at][1])]
    if not unsure or (not select.grouping and _row_wise(reads, select, select.items)):
        return list(positions)
    return [
        at for at in positions if at not in unsure or (outputs and _row_wise(reads, select, [outputs[at][0]]))
    ]


def _row_wise(reads: Reads, select: Select, items: Sequence[Tokens]) -> bool:
    """Only Spark knows every aggregate, users' own too. It refuses one beside an ungrouped column."""
    given = {relation.key: no_rows(reads.session.spark, relation.source) for relation in select.relations}
    first = [quoted(select.relations[0].alias)]
    try:
        with unlogged():
            frame(reads, compose("SELECT ?, ?.* FROM ?", joined(items, ","), first, select.tables), given)
    except AnalysisException:
        return False
    return True
