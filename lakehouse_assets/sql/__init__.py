"""SQL on a catalog's tables, in Spark's dialect. Importing this starts no JVM.

`statements` finds a statement's handler, `planner` looks up its tables, and `queries` runs it on Spark.
A statement reads one snapshot of each table. It commits only if the rows that it read have not changed since.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame, SparkSession

    from storage_core import Catalog

__all__ = ["execute", "run"]


def execute(
    spark: "SparkSession",
    catalog: "Catalog",
    sql: str,
    *,
    args: Mapping[str, Any] | Sequence[Any] | None = None,
    database: str | None = None,
) -> "DataFrame":
    """Run statements, and return the last one's result.

    A query's DataFrame has not run yet, and stays on the snapshots that were chosen now. Any other statement
    is done. `args` are the values of `:name` or `?` parameters. `database` is that of names which have none.
    """
    import pyarrow as pa

    from lakehouse_assets.spark.frames import from_arrow
    from lakehouse_assets.sql.session import Session
    from lakehouse_assets.sql.statements import run_script
    from storage_core import InvalidInput

    if not hasattr(spark, "createDataFrame"):
        raise InvalidInput("`execute` takes a SparkSession first. Without one, use run(catalog, sql).")
    (result,) = deque(run_script(Session(catalog, spark, database), sql, args), maxlen=1)
    if not isinstance(result, pa.Table):
        return result
    return from_arrow(spark, result) if result.num_columns else spark.range(0).select()


def run(
    catalog: "Catalog",
    sql: str,
    *,
    args: Mapping[str, Any] | Sequence[Any] | None = None,
    database: str | None = None,
) -> "pa.Table":
    """The same as `execute`, with the result in memory. Spark is started only if a statement needs it."""
    import pyarrow as pa

    from lakehouse_assets.sql.errors import reported
    from lakehouse_assets.sql.session import Session
    from lakehouse_assets.sql.statements import run_script

    (result,) = deque(run_script(Session(catalog, None, database), sql, args), maxlen=1)
    if isinstance(result, pa.Table):
        return result
    from lakehouse_assets.spark.frames import to_arrow

    with reported():
        return to_arrow(result)
