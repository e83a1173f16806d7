"""A write replaces exactly its partitions."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta

import dagster as dg
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import lakehouse_assets as lh
from tests.support.changes import insert, update
from tests.support.project import Project, frame

DAYS = dg.DailyPartitionsDefinition("2025-01-01")
SPELLINGS = {
    "string": lambda day: day.isoformat(),
    "int": lambda day: int(day.strftime("%Y%m%d")),
    "date": lambda day: day,
    "timestamp": lambda day: datetime(day.year, day.month, day.day),
    "zoned timestamp": lambda day: datetime(day.year, day.month, day.day, tzinfo=UTC),
}


def returning(results, *, partitions_def=DAYS, partition_by="dt", **declared):
    """A table whose runs return the results in turn."""

    @lh.table(
        key="dwd.t", partitions_def=partitions_def, partition_by=partition_by, engine="threads", **declared
    )
    def t():
        return results.pop(0)

    return t


@pytest.mark.parametrize("kind", SPELLINGS)
def test_a_day_replaces_only_itself(project, kind):
    one, two = (SPELLINGS[kind](date(2025, 1, day)) for day in (1, 2))
    results = [frame(dt=[one], v=[1]), frame(dt=[two], v=[2]), frame(dt=[two, one], v=[3, 4])]
    project.define(returning(results))

    project.materialize("dwd.t", partition="2025-01-01")
    project.materialize("dwd.t", partition="2025-01-02")
    message = project.failure("dwd.t", partition="2025-01-02")

    assert "dwd.t" in message
    assert "partition 2025-01-02" in message
    assert project.rows("dwd.t") == [(one, 1), (two, 2)]


@pytest.mark.parametrize("stray", ["2025-01-03", None])
def test_an_append_outside_its_partition_leaves_no_file(project, stray):
    project.define(returning([frame(dt=["2025-01-02", stray], v=[1, 2])], mode="append"))

    assert "1 rows lie outside" in project.failure("dwd.t", partition="2025-01-02")
    assert project.catalog.table("dwd.t").snapshots() == []
    assert not list(project.folder.rglob("*.parquet"))


def test_the_repeated_autumn_hour_is_two_partitions(project):
    hours = dg.HourlyPartitionsDefinition("2025-11-01-00:00", timezone="America/New_York")
    moments = [datetime(2025, 11, 2, hour, 30, tzinfo=UTC) for hour in (4, 5, 6, 7)]
    project.create("ods.events", "at TIMESTAMP WITH LOCAL TIME ZONE", {"at": moments})

    @lh.table(
        key="dwd.t",
        partition_by="hour",
        partitions_def=hours,
        ins={"rows": lh.In("ods.events", window="at")},
        engine="threads",
    )
    def t(context, rows):
        return rows.append_column("hour", pa.repeat(context.partition_key, rows.num_rows))

    project.define(t)
    for partition in ("2025-11-02-01:00-0500", "2025-11-02-01:00"):
        project.materialize("dwd.t", partition=partition)

    assert project.rows("dwd.t") == [(moments[1], "2025-11-02-01:00"), (moments[2], "2025-11-02-01:00-0500")]


def test_a_range_of_two_dimensions_changes_exactly_its_cells(project):
    regions = ["eu", "us", "asia"]
    grid = dg.MultiPartitionsDefinition({"day": DAYS, "region": dg.StaticPartitionsDefinition(regions)})
    cells = [(f"2025-01-0{day}", region) for day in range(1, 5) for region in regions]
    chosen = [(day, region) for day, region in cells if day < "2025-01-04" and region != "asia"]

    def rows(pairs, value):
        return pa.Table.from_pylist([{"dt": day, "area": region, "v": value} for day, region in pairs])

    results = [rows(cells, 0), rows(chosen, 1)]
    project.define(returning(results, partitions_def=grid, partition_by={"day": "dt", "region": "area"}))
    project.materialize("dwd.t", partition=("2025-01-01|eu", "2025-01-04|asia"))
    project.materialize("dwd.t", partition=("2025-01-01|eu", "2025-01-03|us"))

    assert project.rows("dwd.t") == sorted((*cell, int(cell in chosen)) for cell in cells)
    assert project.metadata("dwd.t", "2025-01-02|us")["dagster/partition_row_count"] == 1
    assert "holds no partition" in project.failure("dwd.t", partition=("2025-01-01|us", "2025-01-02|eu"))
    assert project.commits("dwd.t") == 2


@pytest.mark.parametrize(
    "empty", [pd.DataFrame(), pd.DataFrame({"dt": [], "v": []})], ids=["no columns", "guessed types"]
)
def test_an_empty_rerun_clears_only_its_partition(project, empty):
    project.define(returning([pd.DataFrame(), frame(dt=["2025-01-01", "2025-01-02"], v=[1, 2]), empty]))

    project.materialize("dwd.t", partition="2025-01-03")
    project.materialize("dwd.t", partition=("2025-01-01", "2025-01-02"))
    project.materialize("dwd.t", partition="2025-01-01")

    assert project.rows("dwd.t") == [("2025-01-02", 2)]
    assert project.metadata("dwd.t", "2025-01-01")["dagster/partition_row_count"] == 0
    assert project.catalog.table("dwd.t").schema.field("v").type == pa.int64()


def write_a_day(folder, day, barrier):
    @lh.table(key="dwd.t", partition_by="dt", primary_key=["dt", "v"], partitions_def=DAYS, engine="threads")
    def t():
        barrier.wait(120)
        return frame(dt=[day], v=[1])

    Project(folder).define(t).materialize("dwd.t", partition=day)


def test_eight_processes_race_to_create_the_table(project):
    from lakehouse_assets.orchestration.steps.ledger import Ledger

    # A fresh interpreter imports Dagster once, and the eight are forks of it.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["tests.support.project", "lakehouse_assets.orchestration.definitions"])
    days, barrier = [f"2025-01-0{day}" for day in range(1, 9)], processes.Barrier(8)
    writers = [processes.Process(target=write_a_day, args=(project.folder, day, barrier)) for day in days]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()

    assert [writer.exitcode for writer in writers] == [0] * 8
    assert project.rows("dwd.t") == [(day, 1) for day in days]
    assert project.catalog.table("dwd.t").system("schemas").num_rows == 1
    assert sorted(Ledger.of(project.catalog.table("dwd.t"), None).by_key()) == days


def copying(before_returning=lambda: None):
    @lh.table(
        key="dwd.t",
        primary_key=["dt", "id"],
        partition_by="dt",
        partitions_def=dg.DailyPartitionsDefinition("2025-01-01", end_date="2025-01-05"),
        ins={"rows": lh.In("ods.t", window="dt")},
        repair_late="7d",
        engine="threads",
    )
    def t(rows):
        before_returning()
        return rows

    return t


def test_backfills_ingestion_and_compaction_at_once_equal_the_serial_result(project, feed):
    def define(one):
        tables = {"t": lh.Table(primary_key="id")}
        sync = lh.cdc_sync("shop", source=feed.folder, database="ods", tables=tables, engine="threads")
        return one.define(sync, copying(), lh.maintenance("upkeep", compact_at=2, keep_snapshots="0s"))

    feed.add(*(insert(n, dt=f"2025-01-0{n % 4 + 1}", v=0) for n in range(20)))
    define(project).materialize("ods.t")

    def ingest(own):
        for version in (1, 2, 3):
            feed.add(*(update(n, dt=f"2025-01-0{(n + version) % 4 + 1}", v=version) for n in range(20)))
            own.materialize("ods.t")

    def backfill(own):
        for days in (("2025-01-01", "2025-01-04"), "2025-01-02", ("2025-01-02", "2025-01-03")):
            own.materialize("dwd.t", partition=days)

    def look_after(own):
        for job in ("upkeep_compact", "upkeep_expire", "upkeep_compact"):
            own.run(job)

    with ThreadPoolExecutor(4) as pool:
        work = [(duty, define(Project(project.folder))) for duty in (ingest, backfill, backfill, look_after)]
        for running in [pool.submit(*one) for one in work]:
            running.result()
    project.settle("lakehouse_refresh_sensor")

    assert project.rows("dwd.t", "id", "dt", "v") == [
        (n, f"2025-01-0{(n + 3) % 4 + 1}", 3) for n in range(20)
    ]


def test_a_slow_run_never_buries_a_newer_one(project):
    project.create(
        "ods.t", "id INT, dt STRING, v INT", {"id": [1], "dt": ["2025-01-01"], "v": [1]}, primary_key="id"
    )
    other, overtaken = Project(project.folder).define(copying()), threading.Event()

    def overtake():
        if not overtaken.is_set():
            overtaken.set()
            project.write("ods.t", id=[1], dt=["2025-01-01"], v=[2])
            with ThreadPoolExecutor(1) as pool:
                pool.submit(other.materialize, "dwd.t", partition="2025-01-01").result()

    project.define(copying(overtake)).materialize("dwd.t", partition="2025-01-01")

    assert project.rows("dwd.t", "v") == [(2,)]


def test_a_range_is_one_commit_with_each_day_s_own_count(project):
    days = [date(2025, 1, 1) + timedelta(days=offset) for offset in range(30)]
    pairs = [(day, n) for count, day in enumerate(days) for n in range(count)] * 2  # Each key comes twice.
    rows = frame(dt=[day for day, _ in pairs], n=[n for _, n in pairs])
    project.define(returning([rows], primary_key=["dt", "n"]))

    project.materialize("dwd.t", partition=("2025-01-01", "2025-01-30"))

    reported = [project.metadata("dwd.t", str(day)) for day in days]
    assert [one["dagster/partition_row_count"] for one in reported] == list(range(30))
    assert {one["dagster/row_count"] for one in reported} == {sum(range(30))}
    assert project.commits("dwd.t") == 1


def test_dynamic_keys_stay_text(project):
    names = ["O'Hare", "a\\' OR TRUE --", "x/y=z"]
    project.instance.add_dynamic_partitions("names", names)
    results = [frame(dt=[name], v=[1]) for name in names]
    project.define(returning(results, partitions_def=dg.DynamicPartitionsDefinition(name="names")))

    for name in names:
        project.materialize("dwd.t", partition=name)

    assert project.rows("dwd.t") == sorted((name, 1) for name in names)


def test_a_partitioned_input_follows_dagster_s_mapping(project):
    days = ["2025-01-30", "2025-01-31", "2025-02-01"]
    ended = dg.DailyPartitionsDefinition("2025-01-01", end_date="2025-03-01")
    results = [frame(dt=days, v=[1, 2, 4]), frame(dt=days[:1], v=[8])]

    @lh.table(
        key="dws.months",
        partition_by="month",
        partitions_def=dg.MonthlyPartitionsDefinition("2025-01-01", end_date="2025-03-01"),
        ins={"rows": "dwd.t"},
        repair_late="60d",
        engine="threads",
    )
    def months(context, rows):
        return frame(month=[context.partition_key], total=[pc.sum(rows["v"]).as_py()])

    project.define(returning(results, partitions_def=ended), months)
    project.materialize("dwd.t", partition=(days[0], days[-1]))
    for month in ("2025-01-01", "2025-02-01"):
        project.materialize("dws.months", partition=month)
    project.materialize("dwd.t", partition=days[0])

    assert [request.partition_key for request in project.settle()] == ["2025-01-01"]
    assert project.rows("dws.months") == [("2025-01-01", 10), ("2025-02-01", 4)]


@pytest.mark.parametrize(
    ("kind", "value"),
    [("BIGINT", 1_735_732_800_000), ("STRING", "01/01/2025"), ("STRING", "2025-01-01T00:30:00.5+01:00")],
)
def test_a_window_that_could_never_match_is_refused(project, kind, value):
    project.create("ods.t", f"id INT, dt {kind}", {"id": [1], "dt": [value]})

    assert "are spelt like" in project.define(copying()).failure("dwd.t", partition="2025-01-01")


def test_times_in_text_are_refused_where_days_do_not_begin_at_midnight(project):
    project.create("ods.t", "dt STRING", {"dt": ["2025-01-02 03:00:00"]})  # Of the first day.
    shifts = dg.DailyPartitionsDefinition("2025-01-01", hour_offset=6)
    declared = {"partitions_def": shifts, "partition_by": "dt", "engine": "threads"}
    project.define(
        lh.table(key="dwd.t", ins={"rows": lh.In("ods.t", window="dt")}, **declared)(lambda rows: rows)
    )

    assert "are spelt like" in project.failure("dwd.t", partition="2025-01-01")


def test_a_partition_that_always_fails_does_not_hold_up_the_others(project, later):
    days = [f"2025-01-0{day}" for day in (1, 2, 3, 4)]
    project.create("ods.t", "id INT, dt STRING", {"id": [1, 2, 3, 4], "dt": days})

    def fail_on_the_first():
        assert days[0] not in dg.AssetExecutionContext.get().partition_keys

    project.define(copying(fail_on_the_first))
    later(hours=1)
    for _ in range(4):
        project.launch(*project.tick("lakehouse_refresh_sensor").run_requests, fails=None)

    assert project.rows("dwd.t", "id") == [(2,), (3,), (4,)]


def test_partitions_that_a_rollback_took_back_are_repaired_again(project):
    project.create(
        "ods.t", "id INT, dt STRING, v INT", {"id": [1], "dt": ["2025-01-02"], "v": [1]}, primary_key="id"
    )
    project.define(copying()).settle()
    project.write("ods.t", id=[1], dt=["2025-01-02"], v=[2])
    project.settle()

    project.catalog.table("dwd.t").rollback(1)

    assert [request.partition_key for request in project.settle()] == ["2025-01-02"]
    assert project.rows("dwd.t", "v") == [(2,)]
