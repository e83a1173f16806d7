"""A server's URL as the warehouse of the command line, SQL, a sync, Spark and Dagster."""

import json
import signal
import socket
import subprocess
import sys

import pytest

from lakehouse_assets.cli import main
from storage_core import Catalog
from tests.support import pages
from tests.support.changes import Feed, insert
from tests.support.rest import TOKEN, network_to, send
from tests.support.tables import contents, data


@pytest.fixture
def network(server, catalog, monkeypatch):
    """Checks afterwards that each snapshot in the warehouse came through the server."""
    monkeypatch.setenv("LAKEHOUSE_TOKEN", TOKEN)
    with network_to(server) as network:
        yield network
    snapshots = sum(
        latest.id for name in catalog.tables() if (latest := catalog.table(name).latest_snapshot())
    )
    assert sum(path.endswith("/commit") for path in network.paths) == snapshots > 0


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_the_command_serves_the_manual_s_example_until_it_is_stopped(tmp_path, monkeypatch):
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    command = [sys.executable, "-m", "lakehouse_assets.cli", "serve", "--port", "0", "--token-file", "token"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
    with subprocess.Popen([*command, "--warehouse", "warehouse"], **pipes) as process:
        try:
            url = (greeting := process.stdout.readline()).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            monkeypatch.setenv("LAKEHOUSE_TOKEN", TOKEN)
            example = pages.blocks("docs/guides/rest-catalog.md", "python")[0]
            pages.run(pages.replaced(example, {"http://127.0.0.1:8181": url}))
            assert send(url, "GET", f"/v1/config?token={TOKEN}").status == 401
            process.send_signal(signal.SIGTERM)
            log = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert process.returncode == 0, log
    assert Catalog(tmp_path / "warehouse").table("shop.orders").count() == 2
    assert "tables/orders/commit' 200" in log
    assert TOKEN not in greeting + log


def test_the_command_refuses_before_it_listens(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It would have listened."))
    (tmp_path / "empty").touch()
    for arguments, message in (
        (["--host", "192.0.2.1"], "needs a token"),
        (["--token-file", tmp_path / "empty"], "must hold 1 to"),
        (["--tls-key", tmp_path / "empty"], "needs its certificate"),
        (["--tls-cert", tmp_path / "empty"], "cannot be used"),
        (["--warehouse", "http://127.0.0.1:1"], "not another server"),
    ):
        code, said = cli("serve", "--warehouse", tmp_path, *arguments)
        assert (code, message in said) == (1, True), said


def test_a_port_that_is_taken_is_an_error(cli, server, tmp_path):
    code, said = cli("serve", "--warehouse", tmp_path, "--port", server.url.rpartition(":")[2])
    assert (code, "Cannot listen" in said) == (75, True)


def test_the_command_line_ingests_and_looks_after_tables(cli, network, catalog, tmp_path, monkeypatch):
    monkeypatch.setenv("LAKEHOUSE_WAREHOUSE", network.url)
    (source := tmp_path / "source").mkdir()
    for number in range(2):
        row = {
            "before": None,
            "after": {"id": number},
            "op": "c",
            "source": {"db": "shop", "table": "orders"},
        }
        (source / f"{number}.jsonl").write_text(json.dumps(row) + "\n")
        code, said = cli("ingest", source, "--database", "ods", "--primary-key", "orders=id")
        assert code == 0, said
    statements = (
        "CREATE DATABASE e; CREATE TABLE e.t (id INT); ALTER TABLE e.t ADD COLUMN v INT; SHOW TABLES IN e"
    )
    for command in (
        ["sql", statements],
        ["compact", "ods.orders", "--full"],
        ["verify", "ods.orders"],
        ["tables"],
    ):
        code, said = cli(*command)
        assert code == 0, said
    assert "ods.orders" in said
    assert (contents(catalog.table("ods.orders"), columns=["id"]), catalog.table("e.t").schema.names) == (
        [(0,), (1,)],
        ["id", "v"],
    )


def test_dagster_s_sensors_sync_derive_and_index(network, catalog, tmp_path):
    import lakehouse_assets as lh
    from tests.support.project import Project

    feed, orders = Feed(catalog, tmp_path / "source"), {"orders": lh.Table(primary_key="id")}
    feed.add(insert(1, "orders", amount=3), insert(2, "orders", amount=4))

    @lh.table(key="dws.total", ins={"rows": "ods.orders"}, freshness="15m", engine="threads")
    def total(rows):
        return data(amount=[sum(rows["amount"].to_pylist())])

    Project(tmp_path).define(
        lh.cdc_sync("shop", source=feed.folder, database="ods", tables=orders, engine="threads"),
        total,
        lh.lookup_index("idx.by_amount", table="ods.orders", columns="amount"),
        lakehouse=lh.Lakehouse(warehouse=network.url),
    ).settle()
    assert (contents(catalog.table("dws.total")), catalog.table("idx.by_amount").count()) == ([(7,)], 2)


def test_spark_writes_and_sql_merges(spark, network, catalog):
    from lakehouse_assets.spark import read, write
    from lakehouse_assets.sql import execute

    remote = Catalog(network.url)
    table = remote.create_table("d.t", "id BIGINT, v BIGINT", primary_key=["id"], options={"bucket": 1})
    write(spark.range(3).selectExpr("id", "id AS v"), table)
    execute(spark, remote, "UPDATE d.t SET v = 10 WHERE id = 1")
    expected = [(0, 0), (1, 10), (2, 2)]
    assert sorted(map(tuple, read(spark, table).collect())) == contents(catalog.table("d.t")) == expected
