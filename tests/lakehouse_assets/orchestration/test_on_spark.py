"""What only Spark can show. The session is the test run's own, which the resources find by getOrCreate."""

import os
import signal
import threading
import time
import uuid
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import dagster as dg
import pyarrow as pa
import pytest
from dagster_pyspark import LazyPySparkResource, PySparkResource
from pyspark.sql import DataFrame, functions

import lakehouse_assets as lh
from lakehouse_assets import index
from tests.support.changes import insert, update
from tests.support.project import frame

ZONE = "spark.sql.session.timeZone"


@contextmanager
def spark_jobs(spark):
    """Yields a function that counts the jobs started since."""
    group, context = uuid.uuid4().hex, spark.sparkContext
    context.setJobGroup(group, "")
    try:
        yield lambda: len(context.statusTracker().getJobIdsForGroup(group))
    finally:
        context.setLocalProperty("spark.jobGroup.id", None)


@pytest.mark.parametrize(
    ("first", "last", "hours"), [("2025-03-29", "2025-03-31", 23), ("2025-10-25", "2025-10-27", 25)]
)
def test_zoned_timestamps_land_once_on_days_of_23_and_25_hours(project, spark, first, last, hours):
    start = datetime.fromisoformat(first).replace(tzinfo=UTC) - timedelta(days=1)
    moments = [start + timedelta(hours=hour) for hour in range(5 * 24)]
    project.create("ods.events", "at TIMESTAMP WITH LOCAL TIME ZONE", {"at": moments})

    @lh.table(
        key="dwd.events",
        partition_by="dt",
        partitions_def=dg.DailyPartitionsDefinition("2025-01-01", timezone="Europe/Berlin"),
        ins={"events": lh.In("ods.events", window="at")},
    )
    def events(events: DataFrame, spark):
        spark.conf.set("spark.sql.ansi.doubleQuotedIdentifiers", "true")
        return events.withColumn("dt", functions.to_date("at"))

    lakehouse = lh.Lakehouse(warehouse=project.warehouse, spark=LazyPySparkResource(spark_config={}))
    spark.conf.set(ZONE, "Asia/Tokyo")
    try:
        project.define(events, lakehouse=lakehouse).materialize("dwd.events", partition=(first, last))
        assert spark.conf.get(ZONE) == "Asia/Tokyo"
        assert spark.conf.get("spark.sql.ansi.doubleQuotedIdentifiers") == "false"
    finally:
        spark.conf.set(ZONE, "UTC")

    days = [(at, at.astimezone(ZoneInfo("Europe/Berlin")).date()) for at in moments]
    assert project.rows("dwd.events") == [(at, day) for at, day in days if first <= str(day) <= last]
    middle = project.metadata("dwd.events", str(start.date() + timedelta(days=2)))
    assert (middle["dagster/partition_row_count"], middle["engine"]) == (hours, "spark")
    assert project.commits("dwd.events") == 1


def test_ingestion_indexing_and_compaction_run_as_spark_jobs(project, feed, spark):
    sync = lh.cdc_sync("shop", source=feed.folder, database="ods", tables={"t": lh.Table(primary_key="id")})
    by_v = lh.lookup_index("idx.by_v", table="ods.t", columns="v", engine="spark")
    lakehouse = lh.Lakehouse(warehouse=project.warehouse, spark=PySparkResource(spark_config={}))
    project.define(sync, by_v, lh.maintenance("upkeep", compact_at=2, engine="spark"), lakehouse=lakehouse)

    for lines in ([insert(1, v="a"), insert(2, v="b"), insert(3, v=None)], [update(1, v="b")]):
        feed.add(*lines)
        for name in ("ods.t", "idx.by_v"):
            with spark_jobs(spark) as started:
                project.materialize(name)
                assert started()
            assert project.metadata(name)["engine"] == "spark"
    with spark_jobs(spark) as started:
        project.run("upkeep_compact", tables=["ods.t"])
        assert started()

    assert project.catalog.table("ods.t").system("files").num_rows == 1
    assert project.rows("idx.by_v") == [("b", 1), ("b", 2)]
    assert index.lookup(project.catalog, "idx.by_v", frame(v=["b"])).num_rows == 2


def test_checks_see_the_very_rows_that_are_written(project, spark):
    seen = []

    def remember(rows):
        seen.extend(row.draw for row in rows.collect())
        return True

    @lh.table(key="dwd.draws", checks=[remember])
    def draws(spark):
        return spark.range(3, numPartitions=1).selectExpr("reflect('java.util.UUID', 'randomUUID') AS draw")

    project.define(draws).materialize("dwd.draws")

    assert project.rows("dwd.draws") == [(draw,) for draw in sorted(seen)]


def test_frames_cross_between_spark_and_arrow(project, spark):
    project.create("ods.t", "id BIGINT", {"id": [1, 2]}, primary_key="id")

    @lh.table(key="dwd.copy", ins={"rows": "ods.t"})
    def copy(rows: pa.Table):
        return rows

    @dg.asset(
        key=["dws", "log"],
        ins={"rows": dg.AssetIn(["dwd", "copy"], metadata={"lakehouse": {"changes": True}})},
        io_manager_key="lakehouse_io_manager",
        metadata={"lakehouse": {"mode": "append"}},
    )
    def log(rows: DataFrame) -> DataFrame:
        return rows.withColumnRenamed("_row_kind", "kind")

    project.define(copy, log).materialize("dwd.copy", "dws.log")

    assert project.rows("dws.log") == [(1, "+I"), (2, "+I")]
    assert project.metadata("dwd.copy")["engine"] == project.metadata("dws.log")["engine"] == "spark"


@pytest.mark.parametrize("during", ["the write", "the function"])
def test_terminate_cancels_the_job_and_commits_nothing(project, spark, during):
    """The task takes a minute, and keeps the row that it has reached in a property of the JVM."""

    @lh.table(key="dwd.slow", schema="id BIGINT")
    def slow(spark):
        rows = spark.range(3000, numPartitions=1).where(
            f"concat(reflect('java.lang.System', 'setProperty', '{during}', string(id)), "
            "reflect('java.lang.Thread', 'sleep', 20L)) != ''"
        )
        if during == "the function":
            rows.collect()
        return rows

    def reached():
        return spark._jvm.System.getProperty(during)

    def terminate():
        deadline = time.monotonic() + 60
        while reached() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        project.instance.report_run_canceling(project.instance.get_runs(limit=1)[0])
        os.kill(os.getpid(), signal.SIGINT)

    project.define(slow)
    threading.Thread(target=terminate, daemon=True).start()
    spark.sparkContext.setJobGroup("users' own", "which by default asks not to interrupt tasks")
    try:
        project.materialize("dwd.slow", fails=True)
    finally:
        spark.sparkContext._jsc.clearJobGroup()

    assert project.instance.get_runs(limit=1)[0].status == dg.DagsterRunStatus.CANCELED
    last = None
    while last != (last := reached()):
        time.sleep(0.5)
    assert int(last) < 1500  # half a minute's rows
    assert not project.catalog.has_table("dwd.slow") or not project.catalog.table("dwd.slow").snapshots()
    assert spark.range(3).count() == 3
