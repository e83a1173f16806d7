"""No interface but a refresh changes a materialized table."""

import datetime as dt
from functools import partial

import dagster as dg
import pyarrow as pa
import pytest

import lakehouse_assets as lh
from lakehouse_assets import spark as lake
from lakehouse_assets.cdc import TableSpec, sync
from lakehouse_assets.sql.materialized.status import written_by_others
from storage_core import InvalidInput, Progress, Unsupported
from storage_core.format.materialized import PROGRESS, QUERY_OPTION
from tests.support.cli import run

ROWS = pa.table({"id": pa.array([2], pa.int32())})
refused = partial(pytest.raises, match="materialized table")


@pytest.fixture
def table(catalog):
    """One that holds the row 1, and must still when the test ends."""
    made = catalog.create_table(
        "db.m", "id INT", primary_key="id", options={QUERY_OPTION: "SELECT 1 AS id", "bucket": 1}
    )
    made.write(pa.table({"id": [1]}), progress=[Progress(PROGRESS, "refreshed", None)])
    yield made
    assert (made.read().to_pylist(), made.branches()) == ([{"id": 1}], [])


def check_sync_is_refused(catalog, source):
    for reload in ((), ["m"]):
        with refused(Unsupported):
            raise sync(catalog, source, "db", {"m": TableSpec(primary_key="id")}, reload=reload)["m"].error


def test_python_is_refused(table, tmp_path):
    for change in (
        partial(table.write, ROWS),
        partial(table.overwrite, ROWS),
        partial(table.buffered_writer, log=tmp_path / "log"),
        partial(table.alter, add={"v": "INT"}),
        partial(table.evolve, pa.schema({"v": pa.int32()})),
        partial(table.create_branch("b").write, ROWS),
    ):
        with refused(Unsupported):
            change()
    table.delete_branch("b")
    with refused(InvalidInput):
        table.alter(options={"ignore-delete": "true"})


def test_maintenance_works(table):
    table.alter(options={"snapshot.num-retained.min": "1"}, comment="Ours.")
    table.create_tag("first")
    table.compact(full=True)
    table.rescale(3)
    table.rollback("first")
    table.remove_orphan_files()
    table.expire_snapshots(retain_last=1, older_than=dt.timedelta(0))
    assert (len(table.snapshots()), written_by_others(table)) == (1, None)


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize(
    "statement", ["INSERT INTO db.m VALUES (2)", "DELETE FROM db.m", "TRUNCATE TABLE db.m"]
)
def test_sql_is_refused(meta, statement):
    with refused(Unsupported):
        meta(statement)


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize("text", ["id\n2\n", "id,v\n2,a\n"])
def test_files_are_refused(catalog, tmp_path, capsys, text):
    (tmp_path / "m.csv").write_text(text)
    check_sync_is_refused(catalog, tmp_path / "m.csv")
    assert run(capsys, "import", "db.m", tmp_path / "m.csv", "-w", catalog.warehouse).code == 1


@pytest.mark.usefixtures("table")
def test_a_databases_sync_is_refused(catalog, pg):
    pg("CREATE TABLE m (id int PRIMARY KEY, v text); INSERT INTO m VALUES (2, 'a')")
    check_sync_is_refused(catalog, pg.url())


@pytest.mark.usefixtures("table")
def test_an_asset_is_refused(catalog):
    @lh.table(key="db.m", primary_key="id", engine="threads")
    def other() -> pa.Table:
        return ROWS

    with refused(Exception):
        dg.materialize([other], resources={"lakehouse": lh.Lakehouse(warehouse=catalog.warehouse)})


def test_spark_is_refused(spark, catalog, table, tmp_path):
    df, options = spark.createDataFrame(ROWS), {"warehouse": catalog.warehouse}
    with refused(Unsupported):
        lake.write(df, table)
    with refused(Exception):
        df.write.format("lakehouse").options(**options).mode("append").save("db.m")
    df.write.parquet(str(tmp_path / "rows"))
    stream = spark.readStream.schema(df.schema).parquet(str(tmp_path / "rows")).writeStream
    stream = stream.option("checkpointLocation", str(tmp_path / "checkpoint")).trigger(availableNow=True)
    with refused(Exception):
        stream.format("lakehouse").options(**options).start("db.m").awaitTermination()
