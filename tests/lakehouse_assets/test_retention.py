"""One retention policy for every interface, and dry runs that say what the real ones do."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import lakehouse_assets as lh
from lakehouse_assets import cdc, sql
from storage_core import Progress, ambient
from storage_core.history.carried import UNFINISHED
from tests.support.cli import run
from tests.support.tables import contents, data

DAILY = {"tag.automatic-creation": "process-time"}


@pytest.fixture
def ago(monkeypatch):
    """Does something so many days ago."""

    def then(days, action, *arguments):
        real = ambient.now_ms
        with monkeypatch.context() as patch:
            patch.setattr(ambient, "now_ms", lambda: real() - int(days * 86_400_000))
            action(*arguments)

    return then


def in_dagster(catalog, **policy):
    upkeep = lh.maintenance("upkeep", tables="d.*", **policy)
    defs = lh.definitions(upkeep, lakehouse=lh.Lakehouse(warehouse=catalog.warehouse))
    assert defs.resolve_job_def("upkeep_expire").execute_in_process().success


@pytest.fixture(params=["python", "sql", "expire", "maintain", "dagster"])
def expire(request, catalog, capsys):
    def work():
        if request.param == "python":
            catalog.table("d.t").expire_snapshots()
            catalog.table("d.t").remove_orphan_files()
        elif request.param == "sql":
            sql.run(catalog, "CALL sys.expire_snapshots('d.t'); CALL sys.remove_orphan_files('d.t')")
        elif request.param == "dagster":
            in_dagster(catalog)
        else:
            assert run(capsys, request.param, "--yes", "-w", catalog.warehouse).code == 0

    return work


@pytest.mark.parametrize(("stored", "oldest"), [("nothing", 3), ("default", 3), ("90 d", 2)])
def test_snapshots_stay_a_week_or_as_the_table_says_and_orphans_three_days(
    catalog, expire, ago, stored, oldest
):
    options = {"snapshot.num-retained.min": 1} | (
        {"snapshot.time-retained": stored} if stored == "90 d" else {}
    )
    table = catalog.create_table("d.t", "n INT", options=options)
    if stored == "nothing":  # as other engines and earlier releases leave it
        path = Path(table.location, "schema/schema-0")
        path.write_text(path.read_text().replace('"snapshot.time-retained": "7 d",', ""))
        assert "snapshot.time-retained" not in table.options
    for days in (100, 91, 7.1, 6.9, 0):
        ago(days, table.overwrite, data(n=[1]))
    orphans = {days: Path(table.location, f"manifest/manifest-{days}") for days in (2.9, 3.1)}
    for days, path in orphans.items():
        path.touch()
        os.utime(path, ((datetime.now(UTC) - timedelta(days)).timestamp(),) * 2)
    expire()
    assert table.snapshots()[0].id == oldest
    assert [path.exists() for path in orphans.values()] == [True, False]


def test_java_keeps_a_week_of_a_table_that_we_made(catalog, java, ago):
    table = catalog.create_table("d.t", "n INT", options={"snapshot.num-retained.min": 1})
    table.alter(options={"snapshot.time-retained": None})
    for days in (9, 8, 2, 1):
        ago(days, table.write, data(n=[1]))
    java.table(catalog.warehouse, "d.t").write(data(n=[2]))
    assert table.snapshots()[0].id == 2


@pytest.mark.parametrize("way", ["dagster", "command"])
@pytest.mark.parametrize("own", [{}, {"tag.num-retained-max": "365"}])
def test_a_policys_defaults_leave_a_tables_own_tags_alone(catalog, capsys, way, own):
    options = DAILY | own | {"sink.process-time-zone": "Asia/Tokyo", "tag.creation-delay": "1 h"}
    table, plain = catalog.create_table("d.t", "n INT", options=options), catalog.create_table("d.u", "n INT")
    if way == "dagster":
        in_dagster(catalog, tags=lh.Tags())
    else:
        assert run(capsys, "maintain", "--tag-every", "day", "--yes", "-w", catalog.warehouse).code == 0
    assert options.items() <= table.options.items()
    assert table.options.get("tag.num-retained-max") == own.get("tag.num-retained-max")
    assert (DAILY | {"tag.num-retained-max": "30"}).items() <= plain.options.items()


def test_the_first_automatic_tag_waits_for_the_first_load(catalog):
    table = catalog.create_table("d.t", "n INT", options=DAILY)
    table.write(data(n=[1])[:0], progress=[Progress("log", "0", None)])
    table.write(data(n=[1]), progress=[Progress(UNFINISHED, "1", None)])
    assert table.maintain_tags().created == table.tags() == []
    table.write(data(n=[2]), progress=[Progress(UNFINISHED, None, "1")])
    assert [contents(table, tag=tag.name) for tag in table.tags()] == [[(1,), (2,)]]


def test_a_postgresql_tables_first_automatic_tag_has_its_rows(catalog, pg):
    pg("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    pg.sync({"t": cdc.TableSpec(options=DAILY)})
    table = catalog.table("ods.t")
    assert [contents(table, tag=tag.name) for tag in table.tags()] == [[(1,), (2,)]]


def test_a_dry_run_lists_the_very_files_that_go(catalog, capsys, ago):
    options = DAILY | {"write-only": True, "tag.num-retained-max": 1, "partition.expiration-time": "30 d"}
    options |= {"snapshot.time-retained": "1 min", "snapshot.num-retained.min": 2}
    table = catalog.create_table("d.t", "day STRING, n INT", partition_by=["day"], options=options)
    for days in (6, 5, 4, 3, 0, 0, 0):
        ago(days or 0.001, table.overwrite, data(day=["2001-01-01", "2999-01-01"], n=[days, days]))
        if days == 5:
            ago(days, table.maintain_tags)
            table.expire_snapshots(retain_last=1)
    before = {str(path) for path in Path(table.location).rglob("*") if path.is_file()}
    command = ["expire", "--orphans-after", "0s", "-w", catalog.warehouse]

    shown = run(capsys, *command, "--dry-run").out
    (planned,) = run(capsys, *command, "--dry-run", "--output", "json").rows
    (done,) = run(capsys, *command, "--yes", "--output", "json").rows

    gone = {p for p in before if not Path(p).exists() and Path(p).parent.name not in ("tag", "floor")}
    assert set(planned["deleted_paths"]) == gone
    assert planned | {"status": "updated"} == done
    assert planned["partitions_expired"] == ["day=2001-01-01"]
    assert all(planned[field] for field in ("tags_created", "tags_deleted", "orphan_files"))
    assert f"would delete {table.location}/snapshot/snapshot-2\n" in shown
