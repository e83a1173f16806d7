import random
import threading
from contextlib import closing, contextmanager
from datetime import timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from lakehouse_assets import cdc
from lakehouse_assets.cdc import Discover, TableSpec
from lakehouse_assets.cdc.changes import digest
from lakehouse_assets.cdc.reconciliation import compare
from lakehouse_assets.cdc.runners.databases import follower
from lakehouse_assets.cdc.sink.databases import uniqueness
from lakehouse_assets.common import checksums
from storage_core import Unsupported
from tests.support.mysql import Shop

NAN = float("nan")
DISTINCT = [
    pa.array([None, "", "\0", "a", "a\0", "12345678", "123456789", "abcdefgh12345678", "12345678abcdefgh"]),
    pa.array([None, b"", b"\xff", bytes(8), bytes(9)]),
    pa.array([None, 0, 1, -1], pa.int8()),
    pa.array([None, 0.0, -0.0, NAN, 1e-320]),
    pa.array([None, True, False]),
    pa.array([None, 0, Decimal(2**64), Decimal(1), Decimal(-1)], pa.decimal128(38, 0)),
    pa.array([None, 0, 1], pa.timestamp("ns", "UTC")),
    pa.array([None, [], [None], [[]], [[], []], [[1], [2]], [[2], [1]], [[1, 2]], [[1, 2], []]]),
    pa.array([None, {"a": None, "b": None}, {"a": "x", "b": None}, {"a": None, "b": "x"}]),
    pa.array([None, [], [("a", 1)], [("a", 1), ("b", 2)], [("a", 2), ("b", 1)]], pa.map_("string", "int32")),
]


@pytest.mark.parametrize("values", DISTINCT, ids=lambda values: str(values.type))
def test_checksums_tell_values_apart_whatever_their_layout(values):
    whole = checksums.of_rows(pa.table({"v": values})).tolist()
    assert len(set(whole)) == len(values)
    pieces = pa.chunked_array([values[at : at + 1] for at in range(len(values))] + [values[:0], values[2:]])
    assert checksums.of_rows(pa.table({"v": pieces})).tolist() == whole + whole[2:]


def reconcile(pg, tables=None, *, options=None, **arguments):
    arguments.setdefault("discover", tables is None)
    found = cdc.reconcile(pg.catalog, pg.url(**options or {}), "ods", tables or {}, **arguments)
    assert not [str(it.error) for it in found.values() if it.error]
    return found


def differences(comparison):
    return [tuple(row.values()) for row in comparison.keys.to_pylist()] if comparison.keys else []


def tamper(table, rows, kind="+I"):
    rows = pa.Table.from_pylist(rows, table.schema)
    table.write(rows.append_column("_row_kind", pa.array([kind] * len(rows))))


def test_differences_are_named_and_repaired(pg, monkeypatch):
    monkeypatch.setattr(digest, "_BUFFER_BYTES", 10_000)
    monkeypatch.setattr(compare, "_BATCH_KEYS", 3)
    pg("""CREATE TABLE t (k text, id int, price numeric(9, 2), tags text[], f float8, PRIMARY KEY (k, id));
          INSERT INTO t SELECT 'k' || n % 3, n, n / 7.0, ARRAY['a', NULL], 0.5
          FROM generate_series(1, 3000) n""")
    options = {"chunk_rows": 500}
    clean = reconcile(pg, options=options)["t"]
    assert (clean.matches, clean.source_rows, clean.table_rows) == (True, 3000, 3000)

    table = pg.catalog.table("ods.t")
    rows = {row["id"]: row for row in pg.rows("t")}
    swapped = [rows[3] | {"price": rows[6]["price"]}, rows[6] | {"price": rows[3]["price"]}]
    tamper(table, [*swapped, rows[9] | {"tags": [None, "a"]}, rows[12] | {"id": -1}])
    tamper(table, [rows[15]], "-D")
    pg("UPDATE t SET f = 2 WHERE id BETWEEN 100 AND 200")  # only not synced yet

    found = reconcile(pg, options=options)["t"]
    kinds = {-1: "extra", 3: "changed", 6: "changed", 9: "changed", 15: "missing"}
    assert differences(found) == [("k0", key, kind) for key, kind in kinds.items()]
    assert (found.matches, found.source_rows, found.table_rows) == (False, 3000, 3000)
    assert "1 missing, 1 extra and 3 changed rows (k=k0, id=-1; k=k0, id=3;" in str(found)

    assert reconcile(pg, repair=True)["t"].repaired == 5
    pg.assert_mirrored("t")
    pg("DELETE FROM t WHERE id = 15")
    assert reconcile(pg)["t"].differences == 0
    pg.assert_mirrored("t")


def test_writes_that_mysql_did_not_log(mysql, catalog):
    shop = Shop(mysql)
    shop("""CREATE TABLE t (k VARCHAR(9) PRIMARY KEY, n BIGINT UNSIGNED, doc JSON, f FLOAT);
            INSERT INTO t VALUES ('a', 18446744073709551615, '{"x": [1]}', 3.14), ('b', 1, '{"x": 1}', 0)""")
    tables = {"t": TableSpec(columns={"doc": "VARIANT"})}
    assert cdc.reconcile(catalog, shop.url, "ods", tables)["t"].matches
    # To the source, 'A' is the same key as 'a'.
    shop("""SET sql_log_bin = 0; UPDATE t SET k = 'A' WHERE k = 'a';
            UPDATE t SET doc = '{"x": 2}' WHERE k = 'b'""")
    found = cdc.reconcile(catalog, shop.url, "ods", tables, repair=True)["t"]
    assert differences(found) == [("A", "missing"), ("a", "extra"), ("b", "changed")], found
    assert catalog.table("ods.t").read(columns=["k", "doc.x::string"]).sort_by("k").to_pylist() == [
        {"k": "A", "doc.x::string": "[1]"},
        {"k": "b", "doc.x::string": "2"},
    ]


def test_documents_are_compared_and_repaired(mongodb, catalog):
    database, url = mongodb.new_database()
    database.t.insert_many([{"a": 1, "nested": {"b": [1.5]}}, {"c": "x"}, {"_id": "text"}])
    assert cdc.reconcile(catalog, url, "ods", {}, discover=True)["t"].matches
    table = catalog.table("ods.t")
    rows = table.read().to_pylist()
    tamper(table, [row | {"a": 5} for row in rows])
    found = cdc.reconcile(catalog, url, "ods", {}, discover=True, repair=True)["t"]
    assert (found.changed, found.matches, table.read().to_pylist()) == (3, True, rows)


def test_too_many_differences_are_never_called_repaired(pg, monkeypatch):
    monkeypatch.setattr(compare, "MAX_KEYS", 10)
    pg("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 100)")
    pg.sync()
    tamper(pg.catalog.table("ods.t"), pg.rows("t"), "-D")
    found = reconcile(pg, repair=True)["t"]
    assert (found.complete, found.matches) == (False, False)
    assert "Reload it" in str(found)


def test_shaped_tables_are_compared_as_they_are_declared(pg):
    pg("""CREATE TABLE t_1 (id int PRIMARY KEY, at date, secret text);
          CREATE TABLE t_2 (LIKE t_1 INCLUDING ALL);
          INSERT INTO t_1 VALUES (1, '2025-01-01', 'a'); INSERT INTO t_2 VALUES (1, '2025-02-01', 'b')""")
    spec = TableSpec(
        source="t_*",
        primary_key=["shard", "id"],
        partition_by="month",
        computed={"shard": "source_table()", "month": "date_format(at, 'yyyy-MM')", "seen": "source_time()"},
        exclude_columns="secret",
    )
    pg.sync({"t": spec})
    pg("UPDATE t_2 SET at = '2025-03-01'")
    assert reconcile(pg, {"t": spec})["t"].matches
    tamper(pg.catalog.table("ods.t"), [{"shard": "t_2", "id": 1, "month": "never"}])
    assert differences(reconcile(pg, {"t": spec}, repair=True)["t"]) == [("t_2", 1, "changed")]
    assert sorted(row["month"] for row in pg.rows("t")) == ["2025-01", "2025-03"]


def test_shards_that_share_a_key_are_found(pg, monkeypatch):
    pg("""CREATE SCHEMA a; CREATE TABLE a.t (id int PRIMARY KEY); INSERT INTO a.t VALUES (1), (2);
          CREATE SCHEMA b; CREATE TABLE b.t (id int PRIMARY KEY); INSERT INTO b.t VALUES (3)""")
    pg.sync(discover=Discover(merge_shards=True))
    monkeypatch.setattr(uniqueness, "contested", lambda *_: None)  # as with a write that was not logged
    pg("INSERT INTO b.t VALUES (2)")
    found = reconcile(pg, discover=Discover(merge_shards=True), repair=True)["t"]
    assert (differences(found), found.matches) == ([(2, "duplicate")], False)


def test_an_append_only_table_is_compared_by_counts_of_equal_rows(pg):
    pg("CREATE TABLE log (v text); INSERT INTO log VALUES ('a'), ('a'), ('b'), (NULL)")
    tables = {"log": TableSpec(append_only=True)}
    assert reconcile(pg, tables)["log"].matches
    pg.catalog.table("ods.log").overwrite(pa.table({"v": ["a", "b", "b", "b", None]}))
    found = reconcile(pg, tables, repair=True)["log"]
    assert (found.missing, found.extra, found.matches) == (1, 2, False)
    assert "Reload it" in str(found)


@contextmanager
def meanwhile(step):
    done, errors = threading.Event(), []

    def loop():
        try:
            while not done.is_set():
                step()
        except Exception as error:  # noqa: BLE001
            errors.append(error)

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert not errors


@pytest.mark.parametrize("followed", [False, True])
def test_a_busy_source_shows_only_true_differences(pg, followed, monkeypatch):
    monkeypatch.setattr(follower, "RELEASE_SECONDS", 0.5)
    pg("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t SELECT generate_series(1, 500), 0")
    pg.sync()
    tamper(pg.catalog.table("ods.t"), [{"id": 500, "v": 7}])
    session, chance = pg.session(), random.Random(1)

    def write():
        key = chance.randrange(1, 400)
        upsert = "INSERT INTO t VALUES (%s, txid_current()) ON CONFLICT (id) DO UPDATE SET v = excluded.v"
        session(upsert if chance.random() < 0.9 else "DELETE FROM t WHERE id = %s", key)
        session("SELECT pg_sleep(0.005)")

    rounds = cdc.follow(pg.catalog, pg.url(), "ods", {}, discover=True, interval=timedelta(seconds=0.5))
    with closing(rounds), meanwhile(write):
        if followed:
            next(rounds)
        with meanwhile(lambda: next(rounds) if followed else threading.Event().wait(0.1)):
            found = reconcile(pg, repair=True)["t"]
    assert differences(found) == [(500, "changed")]
    pg.sync()
    pg.assert_mirrored("t")


def test_a_table_that_cannot_be_synced_fails_alone(pg):
    pg("CREATE TABLE good (id int PRIMARY KEY); CREATE TABLE keyless (id int)")
    found = cdc.reconcile(pg.catalog, pg.url(), "ods", {}, discover=True)
    assert (found["good"].matches, found["keyless"].matches) == (True, False)
    assert "--append-only keyless" in str(found["keyless"].error)


def test_messages_cannot_be_reconciled(feed):
    with pytest.raises(Unsupported, match="database"):
        cdc.reconcile(feed.catalog, feed.folder, "ods", feed.tables)
