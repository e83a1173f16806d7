"""`@lh.table` without partitions: frames, modes, schemas, checks, feeds, and the refresh sensor."""

from datetime import timedelta

import dagster as dg
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import lakehouse_assets as lh
from lakehouse_assets.orchestration.steps import progress_log, report
from storage_core import InvalidInput, Table
from tests.support.project import QUIET, frame, key

SENSOR = "lakehouse_refresh_sensor"
BIG = 2**60 + 1


@pytest.fixture
def source(project):
    return project.create("ods.t", "id INT, v BIGINT", {"id": [1, 2], "v": [BIG, None]}, primary_key="id")


def copy_of(table, name="dwd.t", **declared):
    @lh.table(key=name, ins={"rows": table}, engine="threads", **declared)
    def copy(rows):
        return rows

    return copy


def returning(*results, **declared):
    waiting = list(results)
    return lh.table(key="dwd.t", engine="threads", **declared)(lambda: waiting.pop(0))


def test_a_table_to_look_up_in_stays_at_the_steps_snapshot(project, source):
    @lh.table(key="dwd.t", ins={"known": "ods.t"}, engine="threads")
    def t(known: Table):
        source.write(frame(id=[1], v=[0]))
        return known.lookup(frame(id=[1]))

    project.define(t).materialize("dwd.t")

    assert project.catalog.table("dwd.t").read().to_pylist() == [{"id": 1, "v": BIG}]


def test_a_table_to_look_up_in_cannot_be_narrowed(project):
    def t(known: Table):
        return known.read()

    with pytest.raises(InvalidInput, match="takes the whole Table, so `where` cannot"):
        lh.table(key="dwd.t", ins={"known": lh.In("ods.t", where="v > 0")})(t)

    parts = {
        "partitions_def": dg.StaticPartitionsDefinition(["a", "b"]),
        "partition_by": "p",
        "engine": "threads",
    }
    parent = lh.table(key="ods.p", **parts)(lambda: frame(p=["a"]))
    some = lh.table(key="dwd.some", ins={"known": "ods.p"}, **parts)(t)
    whole = lh.In("ods.p", partition_mapping=dg.AllPartitionMapping())
    project.define(parent, some, lh.table(key="dwd.all", ins={"known": whole}, **parts)(t))
    for name in ("ods.p", "dwd.all"):
        project.materialize(name, partition="a")
    assert project.catalog.table("dwd.all").read().to_pylist() == [{"p": "a"}]
    assert "AllPartitionMapping" in project.failure("dwd.some", partition="a")


@pytest.mark.parametrize("kind", [pa.Table, pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_each_kind_of_frame_goes_in_and_out_exactly(project, source, kind):
    @lh.table(key="dwd.t", ins={"rows": "ods.t"}, engine="auto")
    def t(rows: kind):
        assert isinstance(rows, kind)
        return rows.set_index("id") if kind is pd.DataFrame else rows

    project.define(t).materialize("dwd.t")

    assert project.rows("dwd.t") == [(1, BIG), (2, None)]
    assert project.metadata("dwd.t")["engine"] == "threads"


def test_an_input_is_one_snapshot_for_the_whole_step_and_outlives_expiry(project, source):
    @lh.table(key="dwd.t", ins={"one": lh.In("ods.t", columns="id", where="id > 1 -- why")}, engine="threads")
    def t(one, lakehouse):
        table = lakehouse.table("ods.t")
        table.overwrite(frame(id=[9]))
        assert not table.expire_snapshots(retain_last=1).snapshots
        return one

    project.define(t).materialize("dwd.t")

    assert project.rows("dwd.t") == [(2,)]
    assert project.metadata("dwd.t")["input_snapshots"] == {"ods.t": 1}
    assert list(source.expire_snapshots(retain_last=1).snapshots) == [1]


def test_an_input_has_the_columns_altered_since_its_last_commit(project, source):
    source.alter(rename={"v": "w"}, add={"x": "INT"})

    project.define(copy_of(lh.In("ods.t", columns=["w", "x"]))).materialize("dwd.t")

    assert project.rows("dwd.t") == [(BIG, None), (None, None)]


def test_the_table_follows_added_and_widened_columns_and_says_so(project):
    narrow, wide = pa.array([1], pa.int32()), pa.array([BIG])
    project.define(returning(frame(v=narrow, old=["x"]), frame(v=wide, new=[True]), frame(v=["text"])))

    project.materialize("dwd.t")
    assert project.check("dwd.t", "schema_drift").passed
    project.materialize("dwd.t")

    drift = project.check("dwd.t", "schema_drift").description
    assert all(part in drift for part in ("widened v", "added new", "old is not in the result"))
    assert "dwd.t: column 'v' is BIGINT" in project.failure("dwd.t")
    assert project.rows("dwd.t") == [(BIG, None, True)]


def test_a_changed_declaration_is_applied_if_it_only_adds_and_otherwise_explained(project):
    project.define(returning(frame(id=[1]), schema="id INT, v INT", primary_key="id")).materialize("dwd.t")

    grown = {"schema": "id INT, v BIGINT, w STRING COMMENT 'new'", "options": {"write-only": True}}
    project.define(returning(frame(id=[1], v=[BIG]), frame(id=[1], typo=[1]), primary_key="id", **grown))
    project.materialize("dwd.t")
    assert project.rows("dwd.t") == [(1, BIG, None)]
    assert project.catalog.table("dwd.t").options["write-only"] == "true"
    assert "'typo'" in project.failure("dwd.t")

    project.define(returning(frame(id=[1], v=[1]), schema="id INT, v INT", primary_key="id")).materialize(
        "dwd.t"
    )
    assert "v is declared INT, but stays BIGINT" in project.check("dwd.t", "schema_drift").description

    message = project.define(returning(primary_key="v")).failure("dwd.t")
    assert "dwd.t: `primary_key` is declared as ['v'], but the table has ['id']" in message


@pytest.mark.parametrize(
    "result", [None, [1], pd.DataFrame({"mixed": [1, "a"]})], ids=["None", "list", "mixed"]
)
def test_a_result_that_is_no_frame_is_explained(project, result):
    assert "InvalidInput: dwd.t: the " in project.define(returning(result)).failure("dwd.t")


def test_a_failed_check_keeps_bad_rows_from_being_published(project):
    def positive(rows):
        """No amount is negative."""
        return min(rows["v"].to_pylist()) >= 0

    def plenty(rows):
        return dg.AssetCheckResult(passed=rows.num_rows > 5, severity=dg.AssetCheckSeverity.WARN)

    project.define(returning(frame(v=[1]), frame(v=[-1], extra=[1]), checks=[positive, plenty]))
    project.materialize("dwd.t")
    assert (project.check("dwd.t", "positive").passed, project.check("dwd.t", "plenty").passed) == (
        True,
        False,
    )

    assert "failed positive, so nothing was committed" in project.failure("dwd.t")
    assert not project.check("dwd.t", "positive").passed
    assert project.rows("dwd.t") == [(1,)]


def test_a_retry_after_the_commit_appends_nothing_more_and_reports_it(project, monkeypatch):
    outcome, failures = report.outcome, [OSError("lost between the commit and its event")]

    def failing_once(*arguments):
        if failures:
            raise failures.pop()
        return outcome(*arguments)

    monkeypatch.setattr(report, "outcome", failing_once)
    project.define(returning(frame(v=[1]), frame(v=[2]), mode="append", retry_policy=dg.RetryPolicy(1)))

    project.materialize("dwd.t")
    assert project.rows("dwd.t") == [(1,)]
    assert project.version("dwd.t") == project.catalog.table("dwd.t").data_version()
    project.materialize("dwd.t")
    assert project.rows("dwd.t") == [(1,), (2,)]


def test_changes_are_given_once_and_kept_until_then(project, source):
    changes = lh.In("ods.t", changes=True)
    project.define(
        copy_of(changes, primary_key="id", mode="upsert"), lh.maintenance("upkeep", tables="ods.t")
    )
    project.settle(SENSOR)
    project.write("ods.t", id=[1, 3], v=[0, 3], _row_kind=["-D", "+I"])
    project.write("ods.t", id=[4], v=[4])
    assert not source.expire_snapshots(retain_last=1).snapshots

    project.settle(SENSOR)
    assert project.rows("dwd.t") == [(2, None), (3, 3), (4, 4)]
    assert project.metadata("dwd.t")["rows_written"] == 3

    source.compact(full=True)
    project.run("upkeep_expire")
    assert len(source.expire_snapshots(retain_last=1).snapshots) == 3
    project.write("ods.t", id=[5], v=[5])
    project.materialize("dwd.t")
    assert project.metadata("dwd.t")["rows_written"] == 1

    project.catalog.drop_table("ods.t")
    project.create("ods.t", "id INT, v BIGINT", {"id": [1]}, primary_key="id")
    assert "which is gone" in project.failure("dwd.t")


def test_feeds_fill_one_table_and_a_backfill_spares_the_others_columns(project):
    days = dg.DailyPartitionsDefinition("2025-01-01")
    shape = {"key": "dwd.wide", "primary_key": ["dt", "id"], "partition_by": "dt", "engine": "threads"}
    amounts = [10, 11]

    @lh.table(feed="orders", partitions_def=days, **shape)
    def orders():
        return frame(dt=["2025-01-01"], id=[1], amount=[amounts.pop(0)])

    @lh.table(feed="payments", **shape)
    def payments():
        return frame(dt=["2025-01-01"], id=[1], paid=[True])

    project.define(orders, payments, copy_of("dwd.wide", "dws.all"))
    project.materialize("dwd.wide.orders", partition="2025-01-01")
    project.materialize("dws.all", "dwd.wide", "dwd.wide.payments")
    assert project.rows("dws.all") == [("2025-01-01", 1, 10, True)]

    project.materialize("dwd.wide.orders", partition="2025-01-01")
    project.settle()

    assert project.rows("dws.all") == [("2025-01-01", 1, 11, True)]
    assert project.version("dwd.wide") == project.catalog.table("dwd.wide").data_version()
    parents = project.defs.resolve_asset_graph().get(key("dwd.wide")).parent_keys
    assert parents == {key("dwd.wide.orders"), key("dwd.wide.payments")}


def test_a_chain_refreshes_in_one_run_and_stops_where_nothing_changed(project):
    first = copy_of(lh.In("ods.t", columns="id", changes=True), primary_key="id", mode="upsert")
    project.define(first, copy_of("dwd.t", "dws.t", freshness="1h"))
    assert "its input ods.t does not exist yet" in project.tick(SENSOR).skip_message
    project.create("ods.t", "id INT, v INT", {"id": [1], "v": [1]}, primary_key="id")

    assert len(project.settle(SENSOR)) == 1
    assert project.rows("dws.t") == [(1,)]
    version = project.version("dws.t")

    project.write("ods.t", id=[1], v=[2])
    assert len(project.settle(SENSOR)) == 1
    assert project.metadata("dws.t")["note"] == "Its inputs and code had not changed."
    assert project.version("dws.t") == version


def test_new_code_a_rollback_and_another_engine_s_commit_each_cause_a_refresh(project, source):
    project.define(lh.external_table("ods.t"), copy_of("ods.t")).settle()
    assert project.metadata("ods.t")["dagster/row_count"] == 2

    assert (
        len(project.define(lh.external_table("ods.t"), copy_of(lh.In("ods.t", where="id > 1"))).settle()) == 1
    )
    assert project.rows("dwd.t", "id") == [(2,)]

    for change, ids in (
        (lambda: project.write("ods.t", id=[3]), [(2,), (3,)]),
        (lambda: source.rollback(1), [(2,)]),
    ):
        change()
        assert len(project.settle()) == 1
        assert project.rows("dwd.t", "id") == ids
        assert project.version("ods.t") == source.data_version()


def test_failures_back_off_for_longer_each_time_and_hold_back_no_other_table(project, source, later):
    @lh.table(key="dwd.bad", ins={"rows": "ods.t"}, engine="threads")
    def bad(rows):
        raise ValueError

    project.define(bad, copy_of("ods.t"))
    project.launch(*project.tick(SENSOR).run_requests, fails=True)
    project.write("ods.t", id=[3])
    assert [request.asset_selection for request in project.settle(SENSOR)] == [[key("dwd.t")]]

    later(seconds=61)
    project.launch(*project.tick(SENSOR).run_requests, fails=True)
    assert "dwd.bad: run" in project.tick(SENSOR).skip_message
    assert "(2 in a row)" in project.tick(SENSOR).skip_message
    later(seconds=121)
    assert project.tick(SENSOR).run_requests


def test_a_table_waits_for_a_busy_upstream_but_not_for_ever(project, source, later):
    project.define(copy_of("ods.t"), copy_of("dwd.t", "dws.t")).materialize("dwd.t")
    busy = dg.RunRequest(job_name="lakehouse_refresh", asset_selection=[key("dwd.t")])
    project.begin(busy)

    assert "waits for dwd.t" in project.tick(SENSOR).skip_message
    later(minutes=6)
    assert project.tick(SENSOR).run_requests[0].asset_selection == [key("dws.t")]


@pytest.mark.parametrize(
    "declared",
    [{"mode": "append"}, {"auto_refresh": False}, {"automation_condition": lh.data_changed()}],
    ids=str,
)
def test_the_sensor_leaves_alone_what_is_not_its_to_repeat(project, source, declared):
    project.define(copy_of("ods.t", **declared), copy_of("ods.t", "dwd.other"))

    assert [request.asset_selection for request in project.settle(SENSOR)] == [[key("dwd.other")]]


def test_one_damaged_table_does_not_stop_a_tick(project, source):
    project.define(copy_of("ods.t"), copy_of("ods.t", "dwd.other")).settle(SENSOR)
    (project.folder / "warehouse/dwd.db/t/snapshot/snapshot-2").write_text("{")

    assert "dwd.t: could not be examined" in project.tick(SENSOR).skip_message
    project.write("ods.t", id=[3])
    project.cursors[SENSOR] = "not what we wrote"
    assert project.tick(SENSOR).run_requests[0].asset_selection == [key("dwd.other")]


def test_a_long_step_logs_its_progress(project, monkeypatch):
    monkeypatch.setattr(progress_log, "EVERY", timedelta(milliseconds=20))
    with dg.instance_for_test(temp_dir=str(project.folder)) as instance:

        @lh.table(key="dwd.t", engine="threads", retry_policy=None)
        def t(context):
            while not any(
                "Computing dwd.t: " in line.user_message for line in instance.all_logs(context.run.run_id)
            ):
                pass
            return frame(v=[1])

        resources = {"lakehouse": lh.Lakehouse(warehouse=project.warehouse)}
        assert dg.materialize([t], resources=resources, instance=instance, run_config=QUIET).success
