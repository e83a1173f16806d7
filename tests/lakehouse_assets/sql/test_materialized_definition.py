"""A materialized table holds its query's rows, whoever refreshes it and whatever expires."""

import datetime as dt
import logging

import pyarrow as pa
import pytest
from pyspark.logger import PySparkLogger

from lakehouse_assets.sql.materialized.status import staleness
from lakehouse_assets.sql.session import ZONE
from storage_core import InvalidInput

OPTION = "lakehouse.materialized.time-zone"


def test_the_time_zone_is_the_definitions_whoever_refreshes(sql, spark, catalog):
    def arrive(number):  # which is the next day in Tokyo
        events.write(pa.table({"id": [number], "at": [dt.datetime(2025, 1, 1, 20, tzinfo=dt.UTC)]}))

    def refreshed():
        ((_, action, reason, *_),) = sql("ALTER MATERIALIZED TABLE db.m REFRESH")
        return reason or action, {row["day"].day: row["n"] for row in days.read().to_pylist()}

    events = catalog.create_table("db.t", "id INT, at TIMESTAMP(3) WITH LOCAL TIME ZONE", primary_key="id")
    arrive(1)
    query = "SELECT date(at) AS day, count(*) AS n FROM db.t WHERE at > '2025-01-01 19:00' GROUP BY date(at)"
    try:
        sql(f"SET TIME ZONE 'Asia/Tokyo'; CREATE MATERIALIZED TABLE db.m (PRIMARY KEY (day)) AS {query}")
    finally:
        spark.conf.set(ZONE, "UTC")
    days = catalog.table("db.m")
    arrive(2)
    assert refreshed() == ("incremental", {2: 2})
    assert spark.conf.get(ZONE) == "UTC"

    days.alter(options={OPTION: None})  # as an earlier release stored it
    arrive(3)
    assert refreshed() == ("incremental", {2: 3})
    assert "TIME ZONE 'Asia/Tokyo'" in sql("SHOW CREATE TABLE db.m")[0][0]

    with pytest.raises(InvalidInput, match="not a time zone"):
        sql("ALTER MATERIALIZED TABLE db.m SET TIME ZONE 'Asia/Tokio'")
    sql("ALTER MATERIALIZED TABLE db.m SET TIME ZONE '-03:00'")
    assert staleness(catalog, "db.m") == "its time zone has changed"
    assert refreshed() == ("its time zone has changed", {})
    assert staleness(catalog, "db.m") is None


def test_expiry_in_an_input_leaves_the_result_equal_to_its_query(sql, catalog):
    def refreshed():
        assert staleness(catalog, "db.m")
        sql("ALTER MATERIALIZED TABLE db.m REFRESH")
        return {row["g"]: row["n"] for row in catalog.table("db.m").read().to_pylist()}

    def add(*rows):
        table.write(pa.Table.from_pylist([dict(zip(("id", "g", "at"), it, strict=True)) for it in rows]))

    now, old = dt.datetime.now(dt.UTC).replace(microsecond=0), dt.datetime(2001, 1, 1, tzinfo=dt.UTC)
    table = catalog.create_table(
        "db.t", "id INT, g STRING, at TIMESTAMP(3) WITH LOCAL TIME ZONE", primary_key="id"
    )
    add((1, "a", now), (2, "a", old), (3, "b", now))
    sql("CREATE MATERIALIZED TABLE db.m (PRIMARY KEY (g)) AS SELECT g, count(*) AS n FROM db.t GROUP BY g")

    table.delete_consumer("reader.db.m")
    add((4, "b", now))
    add((5, "c", now))
    table.compact(full=True)
    table.expire_snapshots(retain_last=1, older_than=dt.timedelta(0))
    assert len(table.snapshots()) == 1
    assert refreshed() == {"a": 2, "b": 2, "c": 1}

    table.alter(options={"record-level.expire-time": "30 d", "record-level.time-field": "at"})
    table.compact(full=True)
    table.expire_rows()
    assert refreshed() == {"a": 1, "b": 2, "c": 1}


def test_a_refresh_undoes_what_another_engine_wrote(sql, catalog, java, tmp_path):
    catalog.create_table("db.t", "id BIGINT", primary_key="id").write(pa.table({"id": [1]}))
    sql("CREATE MATERIALIZED TABLE db.m (PRIMARY KEY (id)) WITH ('bucket' = '1') AS SELECT id FROM db.t")
    java.table(tmp_path / "warehouse", "db.m").write(pa.table({"id": [2]}))
    catalog.table("db.m").compact(full=True)
    assert staleness(catalog, "db.m") == "another engine has written to it"
    assert sql("ALTER MATERIALIZED TABLE db.m REFRESH; SELECT * FROM db.m") == [(1,)]
    assert staleness(catalog, "db.m") is None


def test_a_table_that_is_made_without_fault_logs_no_error(sql, catalog, monkeypatch):
    # The command disables this logger, and may have run in this process.
    monkeypatch.delitem(logging.Logger.manager.loggerDict, "SQLQueryContextLogger", raising=False)
    catalog.create_table("db.t", "id INT, g STRING", primary_key="id")
    logger, handler, logged = PySparkLogger.getLogger("SQLQueryContextLogger"), logging.Handler(), []
    handler.emit = logged.append
    logger.addHandler(handler)
    try:
        sql("CREATE MATERIALIZED TABLE db.m AS SELECT upper(g) AS g, count(*) AS n FROM db.t GROUP BY 1")
        assert logged == []
        with pytest.raises(InvalidInput, match="MISSING_GROUP_BY"):
            sql("SELECT g, count(*) FROM db.t")
        assert logged
    finally:
        logger.removeHandler(handler)
