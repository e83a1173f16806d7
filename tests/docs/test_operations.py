"""Follows the pages about the command line, against warehouses that are really broken."""

import re
import shlex
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest

from lakehouse_assets import index
from tests.support import cli, pages
from tests.support.changes import Feed, insert


class Shell:
    """Types a page's `console` blocks, and compares what they show. Spacing and times may differ."""

    def __init__(self, capsys):
        self.capsys, self.status, self.settings = capsys, 0, []

    def section(self, heading, page="docs/guides/runbook.md"):
        """A function for each block under a heading."""
        text = re.split(r"^#+ ", (pages.ROOT / page).read_text(), flags=re.MULTILINE)
        (own,) = [part for part in text if part.startswith(f"{heading}\n")]
        blocks = re.findall(r"^```console\n(.*?)^```", own, re.MULTILINE | re.DOTALL)
        return [lambda block=block: self.play(block) for block in blocks]

    def follow(self, *place):
        for block in self.section(*place):
            block()

    def play(self, block):
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n|\n)*?)(?=^\$|\Z)", block, re.MULTILINE):
            out, err = self.run(command)
            wanted = ".*".join(re.escape(part.strip()) for part in _plain(shown).split("..."))
            assert any(re.fullmatch(wanted, _plain(it)) for it in (out + err, err + out)), (command, out, err)
            assert not self.status or re.search("error|Repair", shown), (command, err)

    def run(self, command):
        if command.startswith("lakehouse "):
            done = cli.run(self.capsys, *shlex.split(command)[1:])
            self.status = done.code
            return done.out, done.err
        self.settings += [command] * command.startswith("shopt")
        script = "\n".join([*self.settings, f"(exit {self.status})", command])
        done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=False)
        self.status = done.returncode
        return done.stdout, done.stderr


def _plain(text):
    return " ".join(re.sub(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", "TIME", text).replace("─", "").split())


@pytest.fixture
def shell(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAKEHOUSE_WAREHOUSE", "warehouse")
    return Shell(capsys)


@pytest.fixture
def feed(shell, catalog, tmp_path, monkeypatch):
    monkeypatch.setenv("LAKEHOUSE_SOURCE", "landing")
    made = Feed(catalog, tmp_path / "landing")
    made.declare("orders")
    made.add(insert(1, "orders", amount=10), name="0001.jsonl")
    made.sync()
    return made


@pytest.fixture
def shop(shell, pg, monkeypatch):
    monkeypatch.setenv("LAKEHOUSE_SOURCE", pg.url())
    pg("CREATE TABLE orders (id int PRIMARY KEY, amount int); INSERT INTO orders VALUES (1, 10), (2, 20)")
    pg.sync()
    return pg


@pytest.fixture
def prices(catalog):
    table = catalog.create_table("shop.prices", "sku STRING, cents INT", primary_key=["sku"])
    for rows in {"a": 250, "b": 300}, {"c": 99}, {"a": 0, "z": 0}:
        table.write(pa.table({"sku": list(rows), "cents": list(rows.values())}))
    return table


def values(table):
    return dict(sorted(tuple(row.values()) for row in table.read().to_pylist()))


def test_a_stuck_sync(shell, feed):
    amounts = {2: 20, 3: "twelve", 4: 40}
    feed.add(*(insert(key, "orders", amount=it) for key, it in amounts.items()), name="0002.jsonl")
    shell.follow("A stuck sync")
    assert values(feed.table("orders")) == {1: 10, 2: 20, 4: 40}


def test_a_slot_that_was_lost(shell, shop):
    shop.admin("SELECT pg_drop_replication_slot(%s)", shop.slots()[0][0])
    shop("INSERT INTO orders VALUES (3, 30)")
    shell.follow("The log is gone")
    shop.assert_mirrored("orders")


def test_a_bad_write(shell, prices):
    shell.follow("A bad write")
    assert values(prices) == {"a": 250, "b": 300, "c": 99}
    assert prices.count(tag="incident") == 4


def test_a_bad_write_to_a_synced_table(shell, shop, catalog):
    catalog.table("ods.orders").write(pa.table({"id": [1, 9], "amount": [0, 0]}))
    shell.follow("In a synced table")
    shop.assert_mirrored("orders")


def test_a_lost_index(shell, catalog):
    customers = catalog.create_table("shop.customers", "id INT, email STRING", primary_key=["id"])
    customers.write(pa.table({"id": [1, 2], "email": ["ada@x.org", "bo@x.org"]}))
    index.refresh(catalog, index.Index("idx.by_email", "shop.customers", ["email"]))
    folder = Path(catalog.table("idx.by_email").location)
    for lost, cure in zip((folder / "bucket-0", folder), shell.section("A lost index"), strict=True):
        shutil.rmtree(lost)
        cure()
        assert values(catalog.table("idx.by_email")) == {"ada@x.org": 1, "bo@x.org": 2}


def test_a_damaged_table(shell, prices):
    before, now = (set(prices.system("files", snapshot=at)["file_path"].to_pylist()) for at in (2, 3))
    (newest,) = map(Path, now - before)
    newest.write_bytes(newest.read_bytes()[:100])
    shell.follow("A damaged table")
    assert values(prices) == {"a": 250, "b": 300, "c": 99}


def test_snapshots_that_never_expire(shell, prices):
    prices.set_consumer("old-report", 1)
    shell.follow("Snapshots that never expire")
    assert [snapshot.id for snapshot in prices.snapshots()] == [3]


def test_a_backup_beside_writers_and_its_restore(shell, feed, catalog):
    by_amount = index.Index("idx.by_amount", "ods.orders", ["amount"])
    index.refresh(catalog, by_amount)
    versions, the_rest = shell.section("Backing up")
    versions()
    feed.add(insert(2, "orders", amount=20), name="0002.jsonl")
    feed.sync()
    index.refresh(catalog, by_amount)
    the_rest()
    feed.add(insert(1, "orders", amount=11), name="0003.jsonl")
    feed.sync()
    shutil.rmtree("warehouse")

    shell.follow("Restoring")

    assert values(feed.table("orders")) == {1: 11, 2: 20}
    assert values(catalog.table("idx.by_amount")) == {11: 1, 20: 2}


@pytest.mark.parametrize("synced", [False, True])
def test_an_index_that_is_ahead_of_its_restored_table(shell, feed, catalog, synced):
    by_amount = index.Index("idx.by_amount", "ods.orders", ["amount"])
    shutil.copytree("warehouse/ods.db", "backup")
    lost = feed.add(insert(2, "orders", amount=20))
    feed.sync()
    index.refresh(catalog, by_amount)
    shutil.rmtree("warehouse/ods.db")
    shutil.copytree("backup", "warehouse/ods.db")
    lost.unlink()
    if synced:  # the snapshot's id is given out again
        feed.sync(insert(3, "orders", amount=30))
    shell.run("lakehouse reindex")
    assert values(catalog.table("idx.by_amount")) == ({10: 1, 30: 3} if synced else {10: 1})


def test_a_backup_in_the_other_order_is_damaged(shell, prices):
    shutil.copytree("warehouse", "backup", ignore=shutil.ignore_patterns("snapshot"))
    prices.write(pa.table({"sku": ["d"]}))
    shutil.copytree("warehouse/shop.db/prices/snapshot", "backup/shop.db/prices/snapshot")
    shell.run("lakehouse verify --warehouse backup")
    assert shell.status == 4


def test_a_restore_behind_postgresqls_slot(shell, shop):
    shutil.copytree("warehouse", "backup")
    shop("INSERT INTO orders VALUES (3, 30)")
    shop.sync()
    shutil.rmtree("warehouse")
    shutil.copytree("backup", "warehouse")
    shell.follow("The log is gone")
    shop.assert_mirrored("orders")


def test_import_and_export(shell, catalog):
    shell.follow("Importing and exporting files", "docs/guides/import-export.md")
    assert catalog.table("shop.orders").read()["zip"].to_pylist() == ["08001", ""]


class GiveUp(Exception):
    pass


def test_the_airflow_dag(spark, shell, catalog, capsys, monkeypatch, tmp_path):
    """Airflow's stand-in runs each task where it is declared."""

    def task(**_):
        return lambda function: SimpleNamespace(override=lambda task_id: function)

    def in_process(command, **_):
        capsys.readouterr()  # what the task before has printed
        done = cli.run(capsys, *command[1:])
        return subprocess.CompletedProcess(command, done.code, done.out)

    def run_dag():
        results = []
        sdk = SimpleNamespace(
            DAG=lambda *_, **__: nullcontext(), task=task, chain=lambda *it: results.extend(it)
        )
        with monkeypatch.context() as patched:
            patched.setitem(sys.modules, "airflow.sdk", sdk)
            patched.setitem(
                sys.modules, "airflow.sdk.exceptions", SimpleNamespace(AirflowFailException=GiveUp)
            )
            stand_in = SimpleNamespace(run=in_process, PIPE=subprocess.PIPE)
            (code,) = pages.blocks("docs/guides/schedulers.md", "python")
            pages.run(pages.replaced(code, {"import subprocess\n": ""}), subprocess=stand_in)
        return [{record["table"]: record["status"] for record in records} for records in results]

    monkeypatch.setenv("LAKEHOUSE_SOURCE", "landing")
    (orders := tmp_path / "landing/orders").mkdir(parents=True)
    (orders / "1.csv").write_text("order_id,country,amount\n1,NO,30\n")
    for line in pages.blocks("docs/guides/schedulers.md", "sh")[0].splitlines():
        assert (shell.run(line) and shell.status) == 0, line
    (orders / "2.csv").write_text("order_id,country,amount\n2,NO,12\n")

    tables = ["ods.orders", "dws.revenue", "idx.orders_by_country"]
    assert run_dag() == [*({name: "updated"} for name in tables), dict.fromkeys(tables, "updated")]
    assert catalog.table("dws.revenue").read()["revenue"].to_pylist() == [42]
    (orders / "3.csv").write_text("order_id,country,amount\n3,NO,many\n")
    with pytest.raises(GiveUp, match="ingest ended with 1"):
        run_dag()
