"""The Iceberg view through the command, SQL, Dagster's metadata and the guide."""

from pathlib import Path

import pytest

from lakehouse_assets import sql
from lakehouse_assets.orchestration.steps.report import facts
from tests.support import cli, pages
from tests.support.iceberg import assert_same, assert_shows
from tests.support.tables import data

GUIDE = "docs/guides/query-from-anywhere.md"


@pytest.fixture
def table(catalog):
    table = catalog.create_table("shop.orders", "id INT, at TIMESTAMP(9)", primary_key=["id"])
    table.write(data(id=[1]))
    table.create_tag("first")
    table.write(data(id=[1, 2]))
    return table


def test_the_command_prints_the_path(catalog, table, capsys):
    for version, ids in (((), [1, 2]), (("--tag", "first"), [1]), (("--snapshot", "1"), [1])):
        done = cli.run(capsys, "iceberg", table.name, "--warehouse", catalog.warehouse, *version)
        assert_shows(done.out.strip(), data(id=ids))
    done = cli.run(capsys, "iceberg", table.name, "--warehouse", catalog.warehouse, "--output", "json")
    assert done.rows == [{"table": table.name, "metadata_location": table.to_iceberg()}]


def test_the_procedure_gives_the_path(catalog, table):
    for arguments, ids in (("", [1, 2]), (", tag => 'first'", [1])):
        (row,) = sql.run(catalog, f"CALL sys.to_iceberg(table => 'shop.orders'{arguments})").to_pylist()
        assert_shows(row["metadata_location"], data(id=ids))


def test_dagster_shows_where_the_view_is_and_how_far_behind(table):
    assert "iceberg_metadata" not in facts(table, count_up_to=0)
    path = table.to_iceberg()
    assert facts(table, count_up_to=0)["iceberg_lag_seconds"] == 0
    table.write(data(id=[3]))
    found, times = facts(table, count_up_to=0), [snapshot.time for snapshot in table.snapshots()]
    assert (found["iceberg_metadata"].value, found["iceberg_lag_snapshots"]) == (path, 1)
    assert found["iceberg_lag_seconds"] == (times[-1] - times[-2]).total_seconds()
    assert found["iceberg_left_out"] == {"at": "TIMESTAMP(9)"}


def test_the_guide(catalog, serve, duck, clickhouse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    token = "a-token-that-only-reads"
    url = serve(read_token=token).url

    def here(text):
        text = text.replace("http://localhost:8181", url).replace("/data/warehouse", catalog.warehouse)
        return text.replace('"TOKEN"', f'"{token}"').replace("TOKEN'", f"{token}'")

    pages.run(here("".join(pages.blocks(GUIDE, "python"))))
    assert Path(catalog.warehouse, "shop.db/orders/metadata/v1.metadata.json").exists()
    for engine, script in zip((duck, clickhouse), pages.blocks(GUIDE, "sql"), strict=True):
        for statement in filter(None, map(str.strip, here(script).split(";"))):
            rows = engine.sql(statement)
            if statement.startswith("SELECT"):
                assert_same(rows, catalog.table("shop.orders").read())
