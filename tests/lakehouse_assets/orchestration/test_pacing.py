"""When sensors wait and when they stop waiting, and what they and the steps say meanwhile."""

import threading
import time
from datetime import timedelta

import dagster as dg
import pytest
from dagster._core.execution.backfill import BulkActionStatus, PartitionBackfill

import lakehouse_assets as lh
from lakehouse_assets.orchestration.automation import ingest
from lakehouse_assets.orchestration.steps import progress_log
from lakehouse_assets.orchestration.steps.ingest import Sync
from tests.support.changes import insert
from tests.support.project import key

INGEST, REFRESH = "shop_ingest_sensor", "lakehouse_refresh_sensor"
BY_ID = lh.Table(primary_key="id")
ALL = lh.Discover(like=BY_ID)


def shop(source, **declared):
    declared = declared or {"tables": {"t": BY_ID}}
    return lh.cdc_sync("shop", source=source, database="ods", engine="threads", **declared)


def copy_of(name="dwd.t", source="ods.t", **declared):
    return lh.table(key=name, ins={"rows": source}, engine="threads", **declared)(lambda rows: rows)


def fail(project, sensor):
    project.launch(*project.tick(sensor).run_requests, fails=True)
    assert "trying again" in project.tick(sensor).skip_message


@pytest.mark.parametrize("cure", ["message", "declaration"])
def test_a_sync_that_is_mended_runs_at_once(project, feed, cure):
    project.define(shop(feed.folder))
    feed.add(insert(1, v=1))
    project.settle(INGEST)
    bad = feed.add(insert(2, v="two"))
    fail(project, INGEST)

    if cure == "message":
        bad.write_text(bad.read_text().replace('"two"', "2    "))
    else:
        project.define(shop(feed.folder, tables={"t": BY_ID}, rejects="bad"))

    assert len(project.settle(INGEST)) == 1


def test_new_code_ends_a_back_off_and_new_rows_shorten_it(project, later):
    project.create("ods.t", "id INT", {"id": [1]})
    project.define(lh.table(key="dwd.t", ins={"rows": "ods.t"}, engine="threads")(lambda rows: 1 / 0))
    for _ in range(3):
        later(hours=1)
        project.launch(*project.tick(REFRESH).run_requests, fails=True)
    later(seconds=100)
    assert "(3 in a row)" in project.tick(REFRESH).skip_message

    project.write("ods.t", id=[2])
    assert project.tick(REFRESH).run_requests
    later(seconds=0)
    assert not project.tick(REFRESH).run_requests
    assert len(project.define(copy_of()).settle(REFRESH)) == 1


def test_a_discovered_table_that_fails_holds_back_no_other(project, feed):
    project.define(shop(feed.folder, discover=ALL))
    feed.add(insert(1, "good", v=1), insert(1, "bad", v=1))
    project.settle(INGEST)
    feed.add(insert(2, "bad", v="two"))
    fail(project, INGEST)

    feed.add(insert(2, "good", v=2))
    fail(project, INGEST)

    assert project.rows("ods.good") == [(1, 1), (2, 2)]


@pytest.mark.parametrize("prefix", [None, "lake"])
def test_a_discovered_table_stands_between_its_sync_and_its_readers(project, feed, prefix):
    @dg.asset(ins={"rows": dg.AssetIn([*filter(None, [prefix]), "ods", "u"])})
    def aaa(rows):
        assert rows.num_rows == 1

    sync = shop(feed.folder, discover=lh.Discover(like=BY_ID, exclude="own*"), key_prefix=prefix)
    project.define(sync, aaa, copy_of("a.t"), copy_of("a.own", "ods.own"))
    graph, at = project.defs.resolve_asset_graph(), f"{prefix}." if prefix else ""
    for name in "tu":
        assert graph.get(key(f"{at}ods.{name}")).parent_keys == {key(f"{at}ods.shop_discovered")}
    assert not graph.get(key("ods.own")).parent_keys
    feed.add(insert(1), insert(1, "u"))

    project.materialize("a.t", "aaa", f"{at}ods.shop_discovered")

    assert project.rows("a.t") == [(1,)]
    assert project.settle() == []


def test_sensors_leave_to_a_backfill_what_it_has_yet_to_reach(project, later):
    project.create("ods.t", "id INT, p STRING", {"id": [1], "p": ["a"]})
    parts = {"partitions_def": dg.StaticPartitionsDefinition(["a"]), "partition_by": "p"}
    project.define(copy_of(**parts), copy_of("dws.t", "dwd.t"))
    backfill = PartitionBackfill.from_asset_partitions(
        *("all", project.defs.resolve_asset_graph(), None, [key("dwd.t"), key("dws.t")], time.time(), {}),
        *(project.instance, True, None, None, None),
    )
    project.instance.add_backfill(backfill)
    project.materialize("dwd.t", partition="a")

    assert "dws.t: backfill all is about to write it" in project.tick(REFRESH).skip_message
    later(hours=2)
    assert project.tick(REFRESH).run_requests
    later(seconds=0)
    project.instance.update_backfill(backfill.with_status(BulkActionStatus.CANCELED))
    assert project.tick(REFRESH).run_requests
    data = backfill.asset_backfill_data
    project.instance.update_backfill(
        backfill._replace(asset_backfill_data=data.replace_requested_subset(data.target_subset))
    )
    assert project.tick(REFRESH).run_requests  # Its runs have ended, although it does not know yet.


def test_a_source_that_does_not_answer_holds_no_tick_and_is_left_to_a_run(project, feed, monkeypatch):
    project.define(shop(feed.folder))
    asked, answer = [], threading.Event()
    monkeypatch.setattr(ingest, "LONGEST_POLL", timedelta(milliseconds=50))
    monkeypatch.setattr(Sync, "poll", lambda *_: asked.append(1) or answer.wait(60))
    try:
        project.begin(*project.tick(INGEST).run_requests)
        assert "still in flight" in project.tick(INGEST).skip_message
        assert len(asked) <= 1
    finally:
        answer.set()


def test_a_heartbeat_describes_the_table_as_it_is(project, feed, later):
    project.define(shop(feed.folder))
    for number in (1, 2):
        feed.add(insert(number))
        project.settle(INGEST)
    later(minutes=4)

    for rows, change in ((2, lambda: feed.table().compact(full=True)), (3, lambda: feed.sync(insert(3)))):
        change()
        assert not project.tick(INGEST).run_requests
        found = project.metadata("ods.t")
        assert (found["snapshot_id"], found["dagster/row_count"]) == (feed.table().latest_snapshot().id, rows)
        assert project.version("ods.t") == feed.table().data_version()


def test_a_bucket_that_has_only_reached_compact_at_is_healthy(project, feed):
    project.define(shop(feed.folder), lh.maintenance("upkeep", compact_at=2))
    feed.add(insert(0))
    project.settle()
    project.run("upkeep_compact")
    feed.add(insert(0))

    project.settle(INGEST)

    assert project.tick("upkeep_compact_sensor").run_requests
    assert project.check("ods.t", "small_files").passed


def test_a_misspelt_input_gets_a_suggestion(project):
    project.create("ods.orders", "id INT")

    project.define(lh.lookup_index("idx.i", table="ods.ordres", columns="id"))

    assert "Did you mean 'ods.orders'?" in project.tick("lakehouse_reindex_sensor").skip_message


def test_the_pulse_survives_a_spark_that_is_still_starting(monkeypatch):
    from pyspark import SparkContext

    monkeypatch.setattr(SparkContext, "_active_spark_context", SparkContext.__new__(SparkContext))

    assert progress_log._spark_progress() == ""


def test_a_database_sync_reports_its_files_its_engine_and_a_dropped_column(project, pg):
    pg("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a')")
    project.define(shop(pg.url(), tables={"t": lh.Table()}, reconcile="0 4 * * *")).settle(INGEST)
    assert (project.metadata("ods.t")["files_added"], project.metadata("ods.t")["engine"]) == (1, "threads")

    pg("ALTER TABLE t DROP v; INSERT INTO t VALUES (2)")
    project.run("shop_reconcile")  # It syncs first, and so meets the change before any run of the asset.
    for dropped in (True, False):
        project.run("shop_ingest")
        assert ("v was dropped" in project.check("ods.t", "schema_drift").description) == dropped
