"""Old partitions follow late changes, keep what their inputs have expired, and never go stale unseen."""

import shutil
from datetime import UTC, datetime, timedelta

import dagster as dg
import pytest

import lakehouse_assets as lh
from lakehouse_assets.orchestration.automation import tick
from lakehouse_assets.orchestration.steps import inputs, ledger
from tests.support.project import errors_of, frame, partitions_of

SENSOR = "lakehouse_refresh_sensor"
DAYS = [(datetime.now(UTC) - timedelta(days=n)).date().isoformat() for n in (5, 4, 3, 2, 1)]
DAILY = {"partitions_def": dg.DailyPartitionsDefinition(DAYS[0]), "partition_by": "dt"}
WINDOW = lh.In("ods.t", window="dt")
PARTITIONS = {"partition.expiration-time": "4 d"}
ROWS = {"record-level.expire-time": "4 d", "record-level.time-field": "at"}


def create(project, **options):
    columns = "id INT, dt STRING, v INT, at TIMESTAMP(3) WITH LOCAL TIME ZONE"
    times = [datetime.fromisoformat(day).replace(tzinfo=UTC) for day in DAYS]
    rows = {"id": range(5), "dt": DAYS, "v": [0] * 5, "at": times}
    return project.create(
        "ods.t", columns, rows, primary_key=["dt", "id"], partition_by="dt", options=options
    )


def copy_of(name="dwd.t", ins=None, **declared):
    @lh.table(key=name, ins=ins or {"rows": WINDOW}, engine="threads", **{**DAILY, **declared})
    def copy(rows, labels=None):
        return rows

    return copy


def backfilled(project, *tables):
    project.define(*tables).materialize("dwd.t", partition=(DAYS[0], DAYS[-1]))
    assert project.settle(SENSOR) == []


def change(project, *days, number=None):
    ids = [day if number is None else number for day in days]
    project.write("ods.t", id=ids, dt=[DAYS[day] for day in days], v=[1] * len(days))


def values(project):
    return [v for _, v in project.rows("dwd.t", "id", "v")]


def named(project, check):
    result = project.check("dwd.t", check)
    assert result.passed == (result.metadata["partitions"].value == 0)
    return [number for number, day in enumerate(DAYS) if day in result.description]


def test_late_changes_rerun_their_partitions_in_one_tick_however_old(project):
    create(project)
    backfilled(project, copy_of())
    change(project, 0, 2, 3)

    requests = project.tick(SENSOR).run_requests

    assert partitions_of(requests) == [DAYS[0], (DAYS[2], DAYS[3])]
    for request in requests:
        project.launch(request)
    assert (values(project), project.settle(SENSOR)) == ([1, 0, 1, 1, 0], [])
    assert named(project, "late_changes") == named(project, "stale_partitions") == []


def test_a_partition_that_the_ledger_has_forgotten_is_still_repaired(project, monkeypatch):
    monkeypatch.setattr(ledger, "_KEPT_KEYS", 2)
    create(project)
    backfilled(project, copy_of())
    project.materialize("dwd.t", partition=DAYS[-1])
    change(project, 0)

    assert partitions_of(project.settle(SENSOR)) == [DAYS[0]]
    assert values(project) == [1, 0, 0, 0, 0]


@pytest.mark.parametrize("limit", [{"auto_refresh": False}, {"mode": "append"}], ids=str)
def test_a_table_that_is_not_rerun_names_what_it_lacks_even_after_a_wipe(project, limit):
    create(project)
    backfilled(project, copy_of(**limit))
    change(project, 1)

    for _ in range(2):
        assert project.settle(SENSOR) == []
        assert named(project, "late_changes") == [1]
        project.wipe()


@pytest.mark.parametrize("options", [PARTITIONS, ROWS], ids=["partitions", "rows"])
@pytest.mark.parametrize("limit", [None, "30d"])
def test_expiry_is_no_change_and_a_late_row_does_not_replace_what_expired(project, options, limit):
    source = create(project, **options)
    backfilled(project, copy_of(repair_late=limit))
    change(project, 3)
    source.expire_partitions()
    source.expire_rows()
    assert source.count() == 3

    assert partitions_of(project.settle(SENSOR)) == [DAYS[3]]
    assert named(project, "late_changes") == []

    source.expire_snapshots(retain_last=1)
    project.cursors.clear()
    change(project, 0, 2, number=9)
    assert partitions_of(project.settle(SENSOR)) == [DAYS[2]]
    assert project.rows("dwd.t", "id") == [(0,), (1,), (2,), (3,), (4,), (9,)]
    assert named(project, "late_changes") == [0]


def test_a_backfill_replaces_a_result_whose_input_has_expired_only_if_told_to(project):
    source = create(project, **PARTITIONS)
    backfilled(project, copy_of())
    source.expire_partitions()

    message = project.failure("dwd.t", partition=(DAYS[0], DAYS[4]))

    assert f"partitions {DAYS[0]} to {DAYS[1]} came from may have expired" in message
    project.materialize("dwd.t", partition=(DAYS[2], DAYS[4]))
    assert values(project) == [0] * 5
    project.materialize("dwd.t", partition=DAYS[0], tags={"lakehouse/replace_expired": "true"})
    assert values(project) == [0] * 4


def test_a_run_that_an_expiry_has_overtaken_commits_nothing(project, later):
    source = create(project, **PARTITIONS)
    backfilled(project, copy_of())
    change(project, 0)
    (request,) = project.tick(SENSOR).run_requests
    source.expire_partitions()

    assert "an input has expired rows" in errors_of(project.launch(request, fails=True))
    later(hours=1)
    assert (project.settle(SENSOR), values(project), named(project, "late_changes")) == ([], [0] * 5, [0])


def test_an_expiry_that_is_not_marked_as_one_empties_nothing(project):
    source = create(project, **PARTITIONS)
    backfilled(project, copy_of())
    source.overwrite(source.read(where=f"dt > '{DAYS[1]}'"))

    assert (project.settle(SENSOR), values(project)) == ([], [0] * 5)


def test_new_code_spares_the_static_partitions_of_an_input_that_has_expired(project):
    source, static = create(project, **PARTITIONS), dg.StaticPartitionsDefinition(DAYS)
    backfilled(project, copy_of(partitions_def=static, code_version="1"))
    source.expire_partitions()
    assert project.settle(SENSOR) == []

    project.define(copy_of(partitions_def=static, code_version="2")).settle(SENSOR)

    assert (values(project), 0 in named(project, "stale_partitions")) == ([0] * 5, True)


@pytest.mark.parametrize("cause", ["expired", "recreated", "slow"])
def test_old_partitions_show_as_stale_where_changes_cannot_be_compared(project, cause, monkeypatch):
    source = create(project)
    change(project, 4)
    backfilled(project, copy_of())
    if cause == "recreated":
        project.catalog.drop_table("ods.t")
        create(project)
    else:
        change(project, 1)
    if cause == "expired":
        source.delete_consumer("reader.dwd.t")
        source.expire_snapshots(retain_last=1)
    if cause == "slow":
        monkeypatch.setattr(inputs, "LONGEST_COMPARISON", timedelta(0))

    assert partitions_of(project.settle(SENSOR)) == [DAYS[4]]
    change(project, 4)
    project.settle(SENSOR)
    assert named(project, "late_changes") == [0, 1, 2, 3]
    project.materialize("dwd.t", partition=(DAYS[0], DAYS[3]))
    project.settle(SENSOR)
    assert named(project, "late_changes") == []


def test_a_long_history_is_compared_over_several_ticks(project, monkeypatch):
    create(project)
    project.define(copy_of())
    for day in range(5):
        project.materialize("dwd.t", partition=DAYS[day])
        change(project, day)
    monkeypatch.setattr(tick, "BUDGET", timedelta(0))

    assert partitions_of(project.settle(SENSOR)) == DAYS
    assert values(project) == [1] * 5


@pytest.mark.parametrize("mapped", [False, True], ids=["unpartitioned", "all partitions"])
def test_partitions_built_from_an_older_whole_input_show_as_stale(project, mapped):
    create(project)
    parts = {"partitions_def": dg.StaticPartitionsDefinition(["a"]), "partition_by": "p"} if mapped else {}
    labels = lh.table(key="ods.labels", engine="threads", **parts)(
        lambda: frame(p=["a"], at=[datetime.now(UTC)])
    )
    whole = lh.In("ods.labels", partition_mapping=dg.AllPartitionMapping() if mapped else None)
    tables = [labels, copy_of(ins={"rows": WINDOW, "labels": whole})]
    project.define(*tables).materialize("ods.labels", partition="a" if mapped else None)
    backfilled(project, *tables)
    project.materialize("ods.labels", partition="a" if mapped else None)

    assert partitions_of(project.settle(SENSOR)) == [DAYS[4]]
    assert named(project, "stale_partitions") == [0, 1, 2, 3]
    project.materialize("dwd.t", partition=(DAYS[0], DAYS[3]))
    assert named(project, "stale_partitions") == []


def test_the_expiry_of_a_whole_input_reruns_nothing_and_makes_nothing_stale(project):
    create(project)
    rows = {"dt": DAYS, "n": range(5)}
    labels = project.create("ods.labels", "dt STRING, n INT", rows, partition_by="dt", options=PARTITIONS)
    ins = {"rows": WINDOW, "labels": lh.In("ods.labels", repair=True)}
    backfilled(project, copy_of(ins=ins, repair_late="30d"))
    labels.expire_partitions()
    assert (project.settle(SENSOR), named(project, "stale_partitions")) == ([], [])

    project.write("ods.labels", dt=DAYS[-1:], n=[9])

    assert partitions_of(project.settle(SENSOR)) == [(DAYS[2], DAYS[4])]
    assert named(project, "stale_partitions") == [0, 1]


def test_a_restored_copy_of_the_warehouse_reruns_nothing(project, tmp_path):
    create(project)
    backfilled(project, copy_of())
    change(project, 4)
    project.settle(SENSOR)
    shutil.copytree(project.warehouse, tmp_path / "copy")
    project.wipe()

    project.define(copy_of(), lakehouse=lh.Lakehouse(warehouse=tmp_path / "copy"))

    assert not (result := project.tick(SENSOR)).run_requests
    assert not result.asset_events


@pytest.mark.parametrize("options", [PARTITIONS, ROWS], ids=["partitions", "rows"])
@pytest.mark.parametrize("marked", [True, False], ids=["by us", "by another engine"])
def test_a_static_partition_is_not_rebuilt_from_what_expiry_left(project, options, marked):
    source = create(project, **options)
    backfilled(project, copy_of(partitions_def=dg.StaticPartitionsDefinition(DAYS)))
    if marked:
        source.expire_partitions()
        source.expire_rows()
    else:
        source.overwrite(source.read(where=f"dt > '{DAYS[1]}'"))
    change(project, 0, 3, number=9)

    assert partitions_of(project.settle(SENSOR)) == [DAYS[3]]
    assert 0 in named(project, "late_changes")
    assert "may have expired" in project.failure("dwd.t", partition=DAYS[0])
    source.delete_consumer("reader.dwd.t")
    source.expire_snapshots(retain_last=1)
    if marked:
        assert "may have expired" in project.failure("dwd.t", partition=DAYS[1])
    assert project.rows("dwd.t", "id") == [(0,), (1,), (2,), (3,), (4,), (9,)]

    project.materialize("dwd.t", partition=DAYS[0], tags={"lakehouse/replace_expired": "true"})
    change(project, 0, number=8)
    assert DAYS[0] in partitions_of(project.settle(SENSOR))


def test_a_static_partition_that_spans_its_inputs_days_rolls_on_with_it(project):
    source = create(project, **PARTITIONS)
    zero = {"partitions_def": dg.StaticPartitionsDefinition(["0"]), "partition_by": "v"}
    project.define(copy_of(ins={"rows": lh.In("ods.t", window="v")}, **zero)).settle(SENSOR)
    source.expire_partitions()
    assert project.settle(SENSOR) == []

    project.write("ods.t", id=[9], dt=DAYS[-1:], v=[0])

    assert partitions_of(project.settle(SENSOR)) == ["0"]
    assert project.rows("dwd.t", "id") == [(2,), (3,), (4,), (9,)]
