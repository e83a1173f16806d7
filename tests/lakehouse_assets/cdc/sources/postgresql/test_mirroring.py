"""Loads, changes and positions."""

import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from lakehouse_assets import cdc
from lakehouse_assets.cdc import TableSpec
from lakehouse_assets.cdc.api import make_job
from lakehouse_assets.cdc.reconciliation.source_rows import source_of
from lakehouse_assets.cdc.runners.databases import log_reader
from lakehouse_assets.cdc.sink.databases import change_buffer, loader, toast
from lakehouse_assets.cdc.sources.postgresql import select
from lakehouse_assets.cdc.spec import Discover
from storage_core import Catalog, InvalidInput

ORDERS = """CREATE TABLE orders (id int PRIMARY KEY, status text);
            INSERT INTO orders SELECT n, 'new' FROM generate_series(1, 100) n"""
DOCUMENTS = """CREATE TABLE docs (id int PRIMARY KEY, small text, big text);
               ALTER TABLE docs ALTER big SET STORAGE EXTERNAL"""


class Interrupted(BaseException):
    pass


def between_chunks(monkeypatch, act):
    """Call `act(n)` before the nth chunk is read, counting from 1."""
    real, calls = select.read, []

    def read(*arguments):
        calls.append(arguments[2])
        act(len(calls))
        return real(*arguments)

    monkeypatch.setattr(select, "read", read)
    return calls


def test_a_table_is_loaded_and_then_follows_its_changes(pg):
    pg(ORDERS)
    first = pg.sync()["orders"]
    assert (first.rows, first.engine, first.schema_changes) == (100, "threads", ("created with 2 columns",))
    pg("""UPDATE orders SET status = 'paid' WHERE id < 4; DELETE FROM orders WHERE id = 4;
          UPDATE orders SET id = 200 WHERE id = 5; INSERT INTO orders VALUES (5, 'again')""")
    pg("BEGIN; DELETE FROM orders; ROLLBACK")
    second = pg.sync()["orders"]
    assert second.rows == 6
    assert second.lag.total_seconds() < 60
    pg.assert_mirrored("orders")
    version = pg.catalog.table("ods.orders").data_version()
    assert pg.sync()["orders"].rows == 0
    assert pg.catalog.table("ods.orders").data_version() == version


def test_a_load_resumes_and_misses_nothing_that_happens_meanwhile(pg, monkeypatch):
    pg.needs(15)  # conda-forge's 14 has no ICU
    pg("""CREATE TABLE t (a text COLLATE "und-x-icu", b int, v int, PRIMARY KEY (a, b));
          INSERT INTO t SELECT (ARRAY['a', 'B', 'it''s', 'Ä', '%s'])[n % 5 + 1], n, 0
          FROM generate_series(1, 100) n""")

    def act(number):
        pg(f"UPDATE t SET v = v + 1; UPDATE t SET a = 'a' WHERE b = {number}")
        pg(f"DELETE FROM t WHERE b = 50 + {number}")
        if number == 4:
            raise Interrupted

    calls = between_chunks(monkeypatch, act)
    options = {"chunk_rows": 10, "connections": 1}
    with pytest.raises(Interrupted):
        pg.sync(options=options)
    pg.sync(options=options)
    assert len(set(calls)) == 10
    assert len(calls) == 11
    pg.assert_mirrored("t")


def test_a_load_waits_for_a_transaction_that_wrote_before_the_table_was_published(pg):
    pg(f"{ORDERS}; CREATE TABLE late (id int PRIMARY KEY)")
    pg.sync({"orders": TableSpec()})
    writer = pg.session()
    writer("BEGIN; INSERT INTO late VALUES (1)")
    timer = threading.Timer(0.6, writer, ["COMMIT"])
    timer.start()
    pg.sync()
    timer.join()
    pg.sync()
    assert pg.rows("late") == [{"id": 1}]


def test_a_chunk_that_waits_behind_a_rewrite_still_finds_the_rows(pg, monkeypatch):
    pg(ORDERS)
    writer = pg.session()
    timer = threading.Timer(0.4, writer, ["COMMIT"])

    def act(number):
        if number == 1:
            writer(
                "BEGIN; ALTER TABLE orders ADD serial_number serial; ALTER TABLE orders DROP serial_number"
            )
            timer.start()

    between_chunks(monkeypatch, act)
    pg.sync()
    timer.join()
    pg.assert_mirrored("orders")


def test_connections_are_capped_whatever_the_number_of_tables(pg, monkeypatch):
    for number in range(12):
        pg(ORDERS.replace("orders", f"t{number}"))
    real, counts, lock = select._copy, [], threading.Lock()

    def copy(*arguments):
        time.sleep(0.02)
        with lock:
            counts.append(
                pg.admin(
                    "SELECT count(*) FROM pg_stat_activity "
                    "WHERE usename = %s AND state = 'idle in transaction'",
                    pg.user,
                )[0][0]
            )
        return real(*arguments)

    monkeypatch.setattr(select, "_copy", copy)
    assert len(pg.sync(options={"connections": 2})) == 12
    assert max(counts) == 2


def test_each_table_skips_what_it_has_and_the_slot_waits_for_the_last(pg):
    pg("CREATE TABLE a (n int); CREATE TABLE b (n int)")
    tables = dict.fromkeys("ab", TableSpec(append_only=True))
    pg.sync(tables)
    for number in range(3):
        pg(f"INSERT INTO a VALUES ({number}), ({number}); INSERT INTO b VALUES ({number})")
        assert pg.sync(tables, only=["a"])["a"].rows == 2
    results = pg.sync(tables)
    assert (results["a"].rows, results["b"].rows) == (0, 3)
    pg.assert_mirrored("a")
    pg.assert_mirrored("b")


def test_an_append_only_table_gets_each_row_once_and_its_application_can_still_delete(pg, monkeypatch):
    pg("CREATE TABLE clicks (n int); INSERT INTO clicks VALUES (1), (1), (NULL)")
    real = select.snapshot

    def snapshot(*arguments):
        pg("INSERT INTO clicks VALUES (2)")
        rows = real(*arguments)
        yield next(rows)
        pg("INSERT INTO clicks VALUES (3)")
        return (yield from rows)

    monkeypatch.setattr(select, "snapshot", snapshot)
    result = pg.sync({"clicks": TableSpec(append_only=True)})["clicks"]
    pg.assert_mirrored("clicks")
    assert "would go unnoticed" in result.warnings[0]
    pg("UPDATE clicks SET n = 0; DELETE FROM clicks")
    assert len(pg.slots()) == 1


def test_an_update_stops_an_append_only_table_whose_source_can_tell(pg):
    pg(ORDERS)
    tables = {"orders": TableSpec(append_only=True)}
    pg.sync(tables)
    pg("UPDATE orders SET status = 'paid' WHERE id = 1")
    assert "updated a row of this append-only table" in str(pg.attempt(tables)["orders"].error)


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_an_unchanged_large_value_stays(pg, identity):
    pg(f"{DOCUMENTS}; ALTER TABLE docs REPLICA IDENTITY {identity}")
    pg("INSERT INTO docs SELECT n, 'a', repeat(n::text, 10000) FROM generate_series(1, 3) n")
    pg.sync()
    pg("""UPDATE docs SET small = 'b' WHERE id = 1; UPDATE docs SET id = 20 WHERE id = 2;
          INSERT INTO docs VALUES (2, 'c', repeat('x', 10000)); UPDATE docs SET id = 30 WHERE id = 2""")
    pg("DELETE FROM docs WHERE id = 3; UPDATE docs SET id = 3 WHERE id = 20; UPDATE docs SET small = 'd'")
    pg.sync()
    pg.assert_mirrored("docs")
    pg.catalog.table("ods.docs").compact(full=True)
    pg("UPDATE docs SET small = 'e'")
    pg.sync()
    pg.assert_mirrored("docs")


def test_a_large_value_follows_a_key_that_moves_behind_the_load(pg, monkeypatch):
    pg(f"{DOCUMENTS}; INSERT INTO docs SELECT n, 'a', repeat(n::text, 10000) FROM generate_series(1, 6) n")
    moves = """UPDATE docs SET id = -5 WHERE id = 5; INSERT INTO docs VALUES (5, 'b', repeat('x', 10000));
               UPDATE docs SET id = -1 WHERE id = 6; UPDATE docs SET id = -6 WHERE id = -1"""
    between_chunks(monkeypatch, lambda number: number == 2 and pg(moves))
    pg.sync(options={"chunk_rows": 3, "connections": 1})
    pg.assert_mirrored("docs")


def test_a_large_value_that_the_table_has_lost_is_not_made_null_silently(pg):
    pg(f"{DOCUMENTS}; INSERT INTO docs VALUES (1, 'a', repeat('x', 10000))")
    pg.sync()
    pg.catalog.table("ods.docs").write(pa.table({"id": [1], "_row_kind": ["-D"]}))
    pg("UPDATE docs SET small = 'b'")
    assert "--reload docs" in str(pg.attempt()["docs"].error)
    pg.sync({"docs": TableSpec(unavailable="null")})
    assert pg.rows("docs") == [{"id": 1, "small": "b", "big": None}]


def test_a_transaction_larger_than_memory_is_one_commit(pg, monkeypatch):
    for module, name in [
        (change_buffer, "_DECODE_BYTES"),
        (log_reader, "_UNDECODED_BYTES"),
        (log_reader, "_DECODED_BYTES"),
        (toast, "_BLOCK_BYTES"),
    ]:
        monkeypatch.setattr(module, name, 1000)
    pg(f"{DOCUMENTS}; INSERT INTO docs VALUES (0, 'a', repeat('x', 10000))")
    pg.sync()
    table = pg.catalog.table("ods.docs")
    before = table.latest_snapshot().id
    pg("""INSERT INTO docs SELECT n, 'a', repeat(md5(n::text), 300) FROM generate_series(1, 400) n;
          UPDATE docs SET small = 'b'; ALTER TABLE docs RENAME small TO tiny;
          UPDATE docs SET id = id + 1000 WHERE id % 2 = 0; DELETE FROM docs WHERE id % 3 = 1""")
    pg.sync(batch_bytes=1)
    pg.assert_mirrored("docs")
    assert {table.count(snapshot=it.id) for it in table.snapshots() if it.id > before} == {table.count()}


def test_truncate_empties_the_table(pg):
    pg(ORDERS)
    pg.sync()
    pg("INSERT INTO orders VALUES (101, 'a'); TRUNCATE orders; INSERT INTO orders VALUES (3, 'b'), (4, 'c')")
    pg("DELETE FROM orders WHERE id = 4")
    assert not pg.sync()["orders"].warnings
    assert pg.rows("orders") == [{"id": 3, "status": "b"}]
    pg("TRUNCATE orders")
    pg.sync()
    assert pg.rows("orders") == []


def test_tables_of_one_name_are_refused_kept_apart_or_merged(pg):
    for schema, start in (("eu", 1), ("us", 11)):
        pg(f"""CREATE SCHEMA {schema}; CREATE TABLE {schema}."Users" ("ID" int PRIMARY KEY, "Name" text);
               INSERT INTO {schema}."Users" VALUES ({start}, '{schema}')""")
    assert "several tables of this name" in str(pg.attempt()["Users"].error)
    merged = {"everyone": TableSpec(source="*.Users", computed={"region": "source_schema()"})}

    def check():
        pg.sync(discover=Discover(prefix="{schema}_"))
        pg.sync(merged)
        expected = []
        for (schema,) in pg("SELECT schemaname FROM pg_tables WHERE tablename = 'Users' ORDER BY 1"):
            pg.assert_mirrored(f"{schema}_Users", f'{schema}."Users"')
            expected += pg.source_rows(f'{schema}."Users"', f"*, '{schema}' AS region")
        assert sorted(pg.rows("everyone"), key=str) == sorted(expected, key=str)

    check()
    pg(
        """INSERT INTO eu."Users" VALUES (2, 'stays'); DELETE FROM us."Users";
           INSERT INTO eu."Users" VALUES (11, 'moved')"""
    )
    check()
    pg("""CREATE SCHEMA asia; CREATE TABLE asia."Users" (LIKE eu."Users" INCLUDING ALL);
          INSERT INTO asia."Users" VALUES (21, 'late')""")
    check()
    pg('TRUNCATE eu."Users"')
    check()


def test_computed_and_excluded_columns_and_a_row_that_changes_its_partition(pg):
    pg("""CREATE TABLE t (id int PRIMARY KEY, at timestamp, secret text);
          INSERT INTO t VALUES (1, '2024-01-01 10:00', 's'), (2, '2024-01-01 11:00', 's')""")
    tables = {"t": TableSpec(computed={"day": "to_date(at)"}, partition_by="day", exclude_columns="secret")}
    pg.sync(tables)
    pg("UPDATE t SET at = '2024-02-02' WHERE id = 1; DELETE FROM t WHERE id = 2")
    pg.sync(tables)
    assert pg.rows("t") == pg.source_rows("t", "id, at, at::date AS day")
    more = {
        "t": TableSpec(
            computed={"day": "to_date(at)", "year": "year(at)"}, partition_by="day", exclude_columns="secret"
        )
    }
    assert "computed or excluded columns changed" in pg.sync(more)["t"].warnings[0]
    assert pg.rows("t", ["year"]) == [{"year": 2024}]


def test_a_partitioned_table_is_one_table(pg):
    pg("""CREATE TABLE t (id int, day int, v text, PRIMARY KEY (id, day)) PARTITION BY LIST (day);
          CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1);
          CREATE TABLE t2 (v text, day int NOT NULL, id int NOT NULL);
          ALTER TABLE t ATTACH PARTITION t2 FOR VALUES IN (2);
          INSERT INTO t SELECT n, n % 2 + 1, 'a' FROM generate_series(1, 20) n""")
    assert list(pg.sync(options={"chunk_rows": 7})) == ["t"]
    for statements, reloads in [
        ("UPDATE t SET day = 2 WHERE id < 7; DELETE FROM t2 WHERE id = 9", False),
        ("CREATE TABLE t3 PARTITION OF t FOR VALUES IN (3); INSERT INTO t VALUES (1, 3, 'b')", False),
        ("TRUNCATE t3", True),
        ("ALTER TABLE t DETACH PARTITION t1", True),
        ("ALTER TABLE t ATTACH PARTITION t1 FOR VALUES IN (1)", True),
    ]:
        pg(statements)
        assert bool(pg.sync({"t": TableSpec()})["t"].warnings) == reloads, statements
        pg.assert_mirrored("t")


def test_two_syncs_at_once_double_nothing(pg):
    pg("CREATE TABLE clicks (n int); INSERT INTO clicks SELECT generate_series(1, 50)")
    pg(ORDERS)
    tables = {"clicks": TableSpec(append_only=True), "orders": TableSpec()}
    for _ in range(3):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda _: pg.sync(tables, options={"chunk_rows": 20}), range(2)))
        pg.assert_mirrored("clicks")
        pg.assert_mirrored("orders")
        pg("INSERT INTO clicks SELECT generate_series(1, 50); UPDATE orders SET id = id + 100")
    assert len(pg.slots()) == 1


def test_a_changed_declaration_takes_effect_on_an_idle_table(pg):
    pg(ORDERS)
    pg.sync()
    pg.sync({"orders": TableSpec(options={"target-file-size": "64 mb"}, comment="All of them.")})
    table = pg.catalog.table("ods.orders")
    assert (table.options["target-file-size"], table.comment) == ("64 mb", "All of them.")
    assert "not (status)" in str(pg.attempt({"orders": TableSpec(primary_key="status")})["orders"].error)


def test_a_warehouse_that_has_moved_keeps_its_slot(pg, tmp_path):
    pg(ORDERS)
    pg.sync()
    (tmp_path / "warehouse").rename(tmp_path / "moved")
    pg.catalog = Catalog(str(tmp_path / "moved"))
    pg("DELETE FROM orders WHERE id = 1")
    assert pg.sync()["orders"].rows == 1
    assert len(pg.slots()) == 1


def test_rows_from_elsewhere_are_replaced_only_on_request(pg):
    pg(ORDERS)
    pg.catalog.create_table("ods.orders", "id INT, status STRING", primary_key=["id"]).write(
        pa.table({"id": [0]})
    )
    assert "did not come from this database" in str(pg.attempt()["orders"].error)
    with pytest.raises(InvalidInput, match=r"no table 'order' to reload\. Did you mean 'orders'"):
        pg.sync(reload="order")
    pg.sync(reload="orders")
    pg.assert_mirrored("orders")


def test_readers_keep_the_old_rows_until_a_reload_is_done(pg, monkeypatch):
    pg(ORDERS)
    pg.sync()
    table = pg.catalog.table("ods.orders")
    before = table.read()
    start = table.latest_snapshot().id

    def act(number):
        assert table.read() == before
        pg(f"DELETE FROM orders WHERE id = {number}")
        if number == 3:
            raise Interrupted

    calls = between_chunks(monkeypatch, act)
    options = {"chunk_rows": 20, "connections": 1}
    with pytest.raises(Interrupted):
        pg.sync(options=options, reload=["orders"])
    assert pg.sync(options=options)["orders"].warnings == ("Loaded again, because that was asked for.",)
    assert len(calls) == 6
    pg.assert_mirrored("orders")
    assert table.changes(start)["id"].to_pylist() == [1, 2, 3, 4, 5, 6]
    assert table.branches() == []


def test_the_source_can_be_compared_and_a_table_repaired(pg):
    pg(ORDERS)
    pg.sync()
    table = pg.catalog.table("ods.orders")
    table.write(
        pa.table({"id": [1, 2, 500], "status": ["wrong", None, "extra"], "_row_kind": ["+I", "-D", "+I"]})
    )
    job = make_job(pg.catalog, pg.url(chunk_rows=30), "ods", {"orders": TableSpec()})
    with source_of(job, "orders") as source:
        parts = pickle.loads(pickle.dumps(source.parts()))
        assert len(parts) == 4
        assert [row for part in parts for rows in part() for row in rows.to_pylist()] == pg.source_rows(
            "orders"
        )
        assert source.fetch(pa.table({"id": [2, 500]})).to_pylist() == [{"id": 2, "status": "new"}]
        assert source.repair(pa.table({"id": [1, 2, 500]})).committed
    pg.assert_mirrored("orders")


def test_polling_names_the_tables_that_a_sync_would_change(pg):
    pg(f"{ORDERS}; CREATE TABLE quiet (id int PRIMARY KEY); CREATE TABLE other (n int)")
    tables = {"orders": TableSpec(), "quiet": TableSpec()}

    def poll(**options):
        return cdc.poll(pg.catalog, pg.url(**options), "ods", tables)

    assert poll().tables == ("orders", "quiet")
    assert not pg.slots()
    pg.sync(tables)
    pg("INSERT INTO other SELECT generate_series(1, 1000)")
    assert not poll()
    assert poll(max_retained="10kb").tables == ("orders", "quiet")
    pg("DELETE FROM orders WHERE id = 1")
    news = poll()
    assert (news.tables, list(news.since)) == (("orders",), ["orders"])
    assert news.retained_bytes >= news.bytes > 10_000
    pg("ALTER TABLE quiet ADD note text")
    assert poll().tables == ("orders", "quiet")
    assert pg.sync(tables)["orders"].rows == 1
    assert not poll()


def test_chunks_are_read_on_spark(pg, spark, monkeypatch):
    pg(ORDERS)
    monkeypatch.setattr(loader.ChunkTask, "_rows", None)  # not in this process
    result = pg.sync(options={"chunk_rows": 30, "connections": 2}, engine="spark", spark=lambda: spark)[
        "orders"
    ]
    assert (result.engine, result.rows) == ("spark", 100)
    pg.assert_mirrored("orders")


def test_an_excluded_value_that_its_type_cannot_hold_is_not_shown(pg):
    pg("CREATE TABLE t (id int PRIMARY KEY, born date)")
    tables = {"t": TableSpec(computed={"year": "year(born)"}, exclude_columns="born")}
    pg.sync(tables)
    pg("INSERT INTO t VALUES (1, '0044-03-15 BC')")

    for how in ({}, {"reload": "t"}):
        assert "03-15" not in repr(pg.sync(tables, **how))
        assert pg.rows("t") == [{"id": 1, "year": None}]
