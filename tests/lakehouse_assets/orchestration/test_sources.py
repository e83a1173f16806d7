"""Syncs of databases and of undeclared tables, and the checks on rejects, retained log and equality."""

import dagster as dg
import pyarrow as pa
import pytest

import lakehouse_assets as lh
from storage_core import LakehouseError
from tests.support.changes import insert
from tests.support.postgresql import PASSWORD
from tests.support.project import errors_of, key

SENSOR = "shop_ingest_sensor"


def shop(source, **arguments):
    return lh.cdc_sync("shop", source=source, database="ods", engine="threads", **arguments)


def selections(requests):
    return [sorted(it.path[-1] for it in request.asset_selection) for request in requests]


def test_a_whole_database(project, pg, monkeypatch):
    monkeypatch.setenv("SHOP_URL", pg.url())
    pg("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    rules = lh.Discover(exclude="tmp_*")
    project.define(
        shop(dg.EnvVar("SHOP_URL"), tables={"t": lh.Table()}, discover=rules, reconcile="0 4 * * *")
    )
    assert selections(project.settle(SENSOR)) == [["t"]]
    assert project.rows("ods.t") == [(1, "a"), (2, "b")]
    whole_job = project.run("shop_ingest").get_asset_check_evaluations()
    assert "matches_source" not in {it.check_name for it in whole_job}  # too costly for every sync
    with pytest.raises(StopIteration):
        project.check("ods.t", "matches_source")

    pg("CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (7); CREATE TABLE tmp_1 (a int)")
    assert selections(project.settle(SENSOR)) == [["shop_discovered"]]
    assert (project.rows("ods.u"), project.metadata("ods.u")["dagster/row_count"]) == ([(7,)], 1)
    assert project.catalog.tables("ods") == ["ods.t", "ods.u"]

    project.write("ods.t", id=[2], v=["wrong"])
    project.run("shop_reconcile")
    differing = project.check("ods.t", "matches_source")
    assert (differing.passed, "1 changed rows. Repair it." in differing.description) == (False, True)
    assert project.check("ods.shop_discovered", "matches_source").passed

    pg("ALTER TABLE t RENAME v TO w; INSERT INTO t VALUES (3, 'c')")
    (request,) = project.tick(SENSOR).run_requests
    results = {it.check_name: it for it in project.launch(request).get_asset_check_evaluations()}
    assert "v was renamed" in results["schema_drift"].description
    assert not results["matches_source"].passed

    project.run("shop_reconcile", repair=True)
    assert project.check("ods.t", "matches_source").passed
    pg.assert_mirrored("t")

    project.write("ods.t", id=[9])
    config = {"ops": {"shop_sync": {"config": {"reload": ["t"]}}}}
    project._execute(project.defs.resolve_job_def("shop_ingest"), config=config)
    pg.assert_mirrored("t")


def test_the_sensor_warns_of_the_log_that_piles_up_without_runs(project, pg):
    pg("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE other (n int)")
    project.define(shop(pg.url(), tables={"t": lh.Table()}, warn_retained="2mb"))
    shown = project.defs.resolve_asset_graph().get(key("sources.shop"))
    assert shown.kinds == {"postgres"}
    assert pg.user not in str(shown.metadata)
    assert PASSWORD not in str(shown.metadata)
    project.settle(SENSOR)
    assert project.check("sources.shop", "retained_log").passed

    pg("INSERT INTO other SELECT generate_series(1, 100000)")
    pg.admin("CHECKPOINT")  # the server lets go of its log only up to such a record
    pg("INSERT INTO t VALUES (1)")
    project.tick(SENSOR)
    piled = project.check("sources.shop", "retained_log")
    assert (piled.passed, piled.metadata["retained_bytes"].value > 2 << 20) == (False, True)
    project.settle(SENSOR)
    assert project.check("sources.shop", "retained_log").passed


def test_a_discovered_table_that_fails_holds_back_no_declared_one(project, feed):
    tables = {"x_t": lh.Table(primary_key="id")}
    project.define(shop(feed.folder, tables=tables, discover=lh.Discover(prefix="x_")))
    feed.add(insert(1), insert(1, "keyless"))
    (request,) = project.tick(SENSOR).run_requests
    assert "ods.x_keyless" in errors_of(project.launch(request, fails=True))
    feed.add(insert(2))
    assert selections(project.settle(SENSOR)) == [["x_t"]]
    assert project.rows("ods.x_t") == [(1,), (2,)]


def test_tables_that_appear_in_messages_are_picked_up_and_then_nothing_runs(project, feed):
    project.define(shop(feed.folder, discover=lh.Discover(like=lh.Table(primary_key="id"))))
    for name in "tu":
        feed.add(insert(1, name))
        assert selections(project.settle(SENSOR)) == [["shop_discovered"]]
        assert project.rows(f"ods.{name}") == [(1,)]
    assert project.check("ods.shop_discovered", "schema_drift").passed
    feed.add(insert(2, "u", v=1))
    project.settle(SENSOR)
    assert "ods.u added" in project.check("ods.shop_discovered", "schema_drift").description


def test_maintenance_covers_what_a_sync_adds_and_nothing_else_in_its_database(project, feed):
    rules = lh.Discover(like=lh.Table(primary_key="id"))
    project.define(
        shop(feed.folder, discover=rules, rejects="bad"), lh.maintenance("upkeep", keep_snapshots="3d")
    )
    project.create("ods.foreign", "id INT", {"id": [1]})
    feed.add(insert(1), "not a message")
    project.settle(SENSOR)
    project.run("upkeep_expire")
    tables = map(project.catalog.table, project.catalog.tables("ods"))
    assert [it.name for it in tables if it.options["snapshot.time-retained"] == "3d"] == ["ods.bad", "ods.t"]


def test_rejected_rows_fail_their_check_until_they_are_deleted(project, feed):
    tables = dict.fromkeys("tu", lh.Table(primary_key="id"))
    project.define(shop(feed.folder, tables=tables, rejects="bad"))
    feed.add(insert(1, v=1), insert("two", v=2), insert(1, "u"))
    project.settle(SENSOR)
    assert project.metadata("ods.t")["rows_rejected"] == 1
    assert [project.check(f"ods.{name}", "rejected_rows").passed for name in "tu"] == [False, True]
    project.materialize("ods.t")
    assert not project.check("ods.t", "rejected_rows").passed
    rejects = project.catalog.table("ods.bad")
    rejects.overwrite(pa.Table.from_pylist([], rejects.schema))
    project.materialize("ods.t")
    assert project.check("ods.t", "rejected_rows").passed


@pytest.mark.parametrize(
    ("source", "arguments", "reason"),
    [
        ("changes", {"reconcile": "0 4 * * *"}, "needs a database"),
        ("mysql://db/shop", {"reconcile": "nightly"}, "reconcile"),
        ("mysql://db/shop", {"format": "csv"}, "no format"),
        ("mysql://db/shop", {"warn_retained": "lots"}, "warn_retained"),
        ("mysql://db/shop", {"freshness": "0s"}, "freshness"),
        ("mysql://me:hunter2/shop", {}, "not of the form"),
    ],
)
def test_wrong_declarations_fail_at_load(source, arguments, reason):
    with pytest.raises(LakehouseError, match=f"shop.*{reason}"):
        shop(source, discover=True, **arguments)
