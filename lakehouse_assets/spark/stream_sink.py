"""Structured Streaming into a table, and the Spark format over a catalog of the user's."""

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.streaming.readwriter import DataStreamWriter

from lakehouse_assets.spark.package_archive import ship
from lakehouse_assets.spark.session import is_classic
from lakehouse_assets.spark.stream_ids import QUERY_ID, stream_commit_id
from lakehouse_assets.spark.writer import write
from storage_core import Catalog, Table
from storage_core.engine import plan_write
from storage_core.errors import InvalidInput, Unsupported


def write_stream(df: DataFrame, table: Table, *, overwrite: bool = False) -> DataStreamWriter:
    """A stream's writer that commits each batch once, as `write` does. Give it a checkpoint, and start it.

    It serves every output mode. For "complete", pass `overwrite`, so that each batch replaces the table.
    """
    if not (isinstance(df, DataFrame) and df.isStreaming):
        raise InvalidInput(f"{table.name}: `write_stream` takes a streaming DataFrame. Use `write`.")
    if not is_classic(df.sparkSession):
        raise Unsupported(
            f"{table.name}: Spark Connect does not tell `write_stream` which query it runs in. "
            'Use df.writeStream.format("lakehouse").'
        )

    def commit_batch(batch: DataFrame, number: int) -> None:
        commit_id = stream_commit_id(batch.sparkSession.sparkContext.getLocalProperty(QUERY_ID), number)
        if plan_write(table, commit_id=commit_id).replayed:
            batch.write.format("noop").mode("append").save()  # a stateful query must see every batch
        else:
            write(batch, table, overwrite=overwrite, commit_id=commit_id)

    return (df.writeStream if overwrite else _AddingWriter(df)).foreachBatch(commit_batch)


class _AddingWriter(DataStreamWriter):
    """Refuses the mode whose batches repeat the whole result, which a batch's function cannot see."""

    def outputMode(self, outputMode: str) -> DataStreamWriter:  # noqa: N802, N803 - Spark's names
        if str(outputMode).lower() == "complete":
            raise InvalidInput(
                'In the output mode "complete" each batch is the whole result, so adding it would repeat or '
                'keep old rows. Pass overwrite=True to `write_stream`, or use the mode "update".'
            )
        return super().outputMode(outputMode)


def register_format(spark: SparkSession, name: str, catalog: Catalog) -> None:
    """Register the format "lakehouse" once more under `name`, for the tables of one catalog.

    The catalog's `storage_options` then travel with the tasks, and appear in no Spark option or plan.
    """
    from pyspark_lakehouse import DefaultSource

    if not isinstance(catalog, Catalog):
        raise InvalidInput(f"register_format takes a Catalog, not a {type(catalog).__name__}.")
    ship(spark)
    members = {"catalog": catalog, "name": classmethod(lambda _: name)}
    spark.dataSource.register(type("BoundSource", (DefaultSource,), members))
