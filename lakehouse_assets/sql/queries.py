"""Running a planned query on Spark."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.functions import monotonically_increasing_id

from lakehouse_assets.spark import read_changes
from lakehouse_assets.spark.actions import run_action
from lakehouse_assets.spark.frames import from_arrow, from_tasks
from lakehouse_assets.spark.reader import read_paths
from lakehouse_assets.spark.session import is_classic
from lakehouse_assets.sql.errors import unlogged
from lakehouse_assets.sql.path_pushdown import Narrowed
from lakehouse_assets.sql.plan import Plan
from lakehouse_assets.sql.pushdown import Need
from lakehouse_assets.sql.sources import Reads, TableSource
from storage_core.engine.paths import Path
from storage_core.engine.reads import Bucket, system_rows
from storage_core.engine.versions import View
from storage_core.expr.sql_text import identifier
from storage_core.format.schema import ROW_KIND

ROW_NUMBER = "lakehouse_row"


def planned_frame(reads: Reads, plan: Plan, *, prefix: str = "") -> DataFrame:
    """The plan's DataFrame, which Spark has checked and not run. `prefix` goes before the query."""
    spark = reads.session.spark
    needs = plan.needs(reads)

    def analysed(needs: Mapping[str, Need], paths: Narrowed | None = None) -> DataFrame:
        further = paths.paths if paths else {}
        frames: dict[str, Any] = {
            key: source_frame(spark, each, needs[key], further.get(key))
            if isinstance(each, TableSource)
            else each
            for key, each in plan.inputs.items()
        }
        text = "".join(
            token.lead + (f"{{{token.text}}}" if token.text in frames else _unformatted(token.text, frames))
            for token in (paths or plan).tokens
        )
        return spark.sql(prefix + text, **frames)

    def narrowest() -> DataFrame:
        if paths := plan.narrowed(reads):
            # If this fails, Spark's message is to be about the query as it was written.
            with suppress(AnalysisException), unlogged():
                return analysed(paths.needs, paths)
        return analysed(needs)

    try:
        df = narrowest()
    except AnalysisException as error:
        for reference in plan.foreign if "TABLE_OR_VIEW_NOT_FOUND" in str(error) else ():
            if ".".join(map(identifier, reference.name)) in str(error):
                reads.session.table(reads.session.name(reference.name))  # which suggests a name
        if all(need.columns is None for need in needs.values()):
            raise
        df = analysed({key: Need(None, need.where) for key, need in needs.items()})  # so that Spark can, too
    for key, each in plan.inputs.items():
        if isinstance(each, TableSource):
            reads.note(each, needs[key].where)
    return df


def source_frame(
    spark: SparkSession, source: TableSource, need: Need, paths: Mapping[str, Path] | None = None
) -> DataFrame:
    """The rows of one source, with a further column for each of the `paths`."""
    names = [field.name for field in source.fields]
    if source.is_metadata:
        return from_arrow(spark, source.metadata())
    if source.since is not None:
        start, end = (view.tag or view.id for view in (source.since, source.view))
        changes = read_changes(spark, source.table, start, end)
        if source.system:
            return changes.selectExpr(f"{ROW_KIND} AS rowkind", *map(identifier, names))
        return changes.where(f"{ROW_KIND} IN ('+I', '+U')").selectExpr(*map(identifier, names))
    if source.system and source.view.schema.primary_key:
        return _bucket_by_bucket(spark, source.view, source.system)
    # A relation with no column at all is more than some of Spark's rules expect.
    columns = names if need.columns is None else need.columns or source.view.schema.key[:1] or names[:1]
    df = read_paths(spark, source.table, need.columns or () if paths else columns, need.where, paths or {})
    if source.system == "audit_log":
        return df.selectExpr("'+I' AS rowkind", "*")
    return df.withColumn(ROW_NUMBER, monotonically_increasing_id()) if source.numbered else df


def rows_of(df: DataFrame) -> list[Any]:
    """Collect a few rows, interruptibly."""
    return run_action(df.sparkSession, df.collect)


def streamed(df: DataFrame) -> Iterator[pa.Table]:
    """The rows in their order, with one partition at a time in the driver's memory."""

    def lakehouse_pack(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            yield pa.record_batch({"rows": [sink.getvalue().to_pybytes()]})

    for row in df.mapInArrow(lakehouse_pack, "rows BINARY").toLocalIterator():
        yield pa.ipc.open_stream(row[0]).read_all()


def computed_once(df: DataFrame, scope: ExitStack) -> DataFrame:
    """The rows, kept on the executors until the scope ends. If some are lost, their readers fail."""
    kept = run_action(df.sparkSession, df.localCheckpoint)

    def release() -> None:
        with suppress(Exception):  # Spark's own cleaner gets there in the end.
            kept._jdf.queryExecution().analyzed().rdd().unpersist(False)

    if is_classic(df.sparkSession):
        scope.callback(release)
    return kept


def _unformatted(text: str, frames: Collection[str]) -> str:
    return text.replace("{", "{{").replace("}", "}}") if frames else text


def _system_rows(name: str, view: View, buckets: tuple[Bucket, ...]) -> list[pa.Table]:
    return [system_rows(view, name, buckets)]


def _bucket_by_bucket(spark: SparkSession, view: View, name: str) -> DataFrame:
    tasks = [partial(_system_rows, name, view, (bucket,)) for bucket in view.buckets().values()]
    return from_tasks(spark, tasks, _system_rows(name, view, ())[0].schema)
