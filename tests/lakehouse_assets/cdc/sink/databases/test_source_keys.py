"""Source tables with no key, with one that is not unique at every moment, and with one that is widened."""

import pickle
import random
from collections import Counter
from contextlib import closing
from decimal import Decimal

import pyarrow as pa
import pytest

from lakehouse_assets import cdc
from lakehouse_assets.cdc import Discover, TableSpec
from lakehouse_assets.common import checksums
from tests.support.mysql import Shop
from tests.support.seeds import seeds

FULL = "ALTER TABLE t REPLICA IDENTITY FULL"
SHARDS = {"t": TableSpec(source="t_*")}


def error(pg, tables=None):
    return str(pg.attempt(tables)["t"].error)


def follows_the_log(pg, tables=None, name="t"):
    """Sync, and check that the table equals its source without having been loaded again."""
    assert not [it for it in pg.sync(tables)[name].warnings if "Loaded again" in it]
    pg.assert_mirrored(name)


@pytest.fixture
def my(mysql):
    shop = Shop(mysql)
    with closing(shop.connection):
        yield shop


@pytest.mark.parametrize("seed", seeds(1))
def test_a_table_with_no_key_keeps_every_copy_of_a_row(pg, seed):
    rng = random.Random(seed)
    pg(f"""CREATE TABLE t (a int, b text); {FULL};
           INSERT INTO t SELECT nullif(i % 3, 0), nullif(chr(97 + i % 2), 'a')
           FROM generate_series(1, 60) i""")
    for _ in range(6):
        follows_the_log(pg)
        for _ in range(rng.randrange(1, 6)):
            shuffled = f"SELECT ctid FROM t ORDER BY md5(ctid::text || {rng.random()})"
            some = f"ctid IN ({shuffled} LIMIT {rng.randrange(9)})"
            insert = (
                f"INSERT INTO t SELECT {rng.randrange(4)}, 'b' FROM generate_series(1, {rng.randrange(20)})"
            )
            pg(
                rng.choice(
                    [insert, f"DELETE FROM t WHERE {some}", f"UPDATE t SET a = mod(a + 1, 4) WHERE {some}"]
                )
            )
    pg("TRUNCATE t; INSERT INTO t VALUES (1, 'b'), (1, 'b'), (NULL, NULL)")
    follows_the_log(pg)


def test_a_reload_of_a_table_with_no_key_changes_only_the_rows_that_differ(pg):
    pg(f"CREATE TABLE t (a int); {FULL}; INSERT INTO t VALUES (1), (1), (2)")
    pg.sync()
    pg("INSERT INTO t VALUES (2), (3); DELETE FROM t WHERE ctid = '(0,1)'")
    pg.sync()
    table = pg.catalog.table("ods.t")
    before = table.latest_snapshot().id
    pg("INSERT INTO t VALUES (2)")
    pg.sync(reload=["t"])
    assert table.changes(before, columns=["a"]).to_pylist() == [{"a": 2, "_row_kind": "+I"}]


def test_a_table_with_no_key_follows_changes_of_its_columns(pg):
    pg(
        f"CREATE TABLE t (a int, b text); {FULL}; "
        "INSERT INTO t VALUES (-1, 'x'), (-1, 'x'), (-2, 'y'), (-3, 'z')"
    )
    pg.sync()
    pg("ALTER TABLE t ADD c int; ALTER TABLE t RENAME b TO name; UPDATE t SET c = 1 WHERE ctid = '(0,1)'")
    follows_the_log(pg)
    for change, gone in (("ALTER a TYPE bigint", -2), ("DROP name", -3)):
        pg(f"ALTER TABLE t {change}; DELETE FROM t WHERE a = {gone}")
        pg.sync()
        pg.assert_mirrored("t")


def test_rows_that_differ_only_in_an_excluded_column_are_told_apart_by_what_is_computed_from_it(pg):
    pg(f"CREATE TABLE t (a int, email text); {FULL}; INSERT INTO t VALUES (1, 'x@a'), (1, 'y@b')")
    computed = {"domain": "substr(email, 3)", "seen": "source_time()"}
    tables = {"t": TableSpec(exclude_columns="email", computed=computed)}
    pg.sync(tables)
    pg("DELETE FROM t WHERE email = 'x@a'")
    assert not pg.sync(tables)["t"].warnings
    assert pg.rows("t", ["a", "domain"]) == [{"a": 1, "domain": "b"}]


def test_a_table_with_no_key_is_reconciled_by_its_counts(pg):
    pg(f"CREATE TABLE t (a int); {FULL}; INSERT INTO t VALUES (1), (1), (2)")
    assert cdc.reconcile(pg.catalog, pg.url(), "ods", {}, discover=True)["t"].matches
    table = pg.catalog.table("ods.t")
    table.write(table.read(where="a = 1 AND _row_copy = 1").set_column(0, "a", pa.array([7], pa.int32())))
    found = cdc.reconcile(pg.catalog, pg.url(), "ods", {}, discover=True)["t"]
    assert (found.missing, found.extra) == (1, 1)


def test_a_mysql_table_with_no_key_is_mirrored(catalog, my):
    my(
        "CREATE TABLE t (a int, b decimal(5, 2)); "
        "INSERT INTO t VALUES (1, 1.5), (1, 1.5), (1, 1.5), (2, NULL)"
    )
    cdc.sync(catalog, my.url, "ods", {}, discover=True)
    my("DELETE FROM t WHERE a = 1 LIMIT 1; UPDATE t SET a = 2, b = NULL LIMIT 1")
    result = cdc.sync(catalog, my.url, "ods", {}, discover=True)["t"]
    assert (result.error, result.warnings) == (None, ())
    rows = catalog.table("ods.t").read(columns=["a", "b"]).to_pylist()
    assert Counter(tuple(row.values()) for row in rows) == {(1, Decimal("1.5")): 1, (2, None): 2}


@pytest.mark.parametrize("columns", ["id int", "id int PRIMARY KEY DEFERRABLE"])
def test_without_whole_old_rows_the_table_stops_until_the_printed_statement_is_run(pg, columns):
    pg(f"CREATE TABLE t ({columns}); INSERT INTO t VALUES (1)")
    problem = error(pg)
    pg("UPDATE t SET id = 2")  # the application goes on working
    pg(problem[problem.index("ALTER TABLE") :].rstrip("."))
    follows_the_log(pg)


def test_the_stored_hash_of_a_row_never_changes():
    columns = {0: pa.chunked_array([[1, None]]), 3: pa.chunked_array([["a", "é"]])}
    assert [it.hex() for it in checksums.row_hashes(columns, 2, "db.t").to_pylist()] == [
        "3b094178421b05db1d3141337b34f1f2",
        "262207b1ad686cd9e59ea65d6a12a4fe",
    ]


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize(
    ("definition", "key"),
    [("id int PRIMARY KEY DEFERRABLE", ()), ("id int NOT NULL UNIQUE DEFERRABLE", "id")],
    ids=["primary", "unique"],
)
def test_rows_may_swap_a_deferrable_key(pg, definition, key, seed):
    rng, tables = random.Random(seed), {"t": TableSpec(primary_key=key)}
    pg(
        f"CREATE TABLE t ({definition}, v int); {FULL}; "
        "INSERT INTO t SELECT i, i % 3 FROM generate_series(0, 9) i"
    )
    for _ in range(5):
        follows_the_log(pg, tables)
        for _ in range(rng.randrange(1, 4)):
            one = rng.randrange(10)
            both = f"SET CONSTRAINTS ALL DEFERRED; INSERT INTO t VALUES ({one}, -1)"
            newest = f"(SELECT max(ctid) FROM t WHERE id = {one})"
            keep_new = f"{both}; DELETE FROM t WHERE id = {one} AND ctid <> {newest}"
            keep_old = f"{both}; DELETE FROM t WHERE ctid = {newest}"
            pg(
                rng.choice(
                    ["UPDATE t SET id = 9 - id", f"UPDATE t SET id = mod(id + {one}, 10)", keep_new, keep_old]
                )
            )
    follows_the_log(pg, tables)


def test_a_declared_key_that_is_not_unique_stores_nothing_and_another_may_be_declared(pg):
    pg(f"CREATE TABLE t (id int PRIMARY KEY, email text); {FULL}; INSERT INTO t VALUES (1, 'a'), (2, 'a')")
    assert "several rows of" in (problem := error(pg, {"t": TableSpec(primary_key="email")}))
    assert "email=a" in problem
    assert not pg.catalog.has_table("ods.t")
    follows_the_log(pg, {"t": TableSpec(primary_key="id")})


@pytest.mark.parametrize(
    ("columns", "identity"),
    [("PRIMARY KEY (id)", FULL), ("PRIMARY KEY (email, id)", "")],
    ids=["full", "part"],
)
def test_a_declared_key_stops_the_table_for_as_long_as_it_is_repeated(pg, columns, identity):
    tables = {"t": TableSpec(primary_key="email")}
    pg(f"CREATE TABLE t (id int, email text, {columns}); INSERT INTO t VALUES (1, 'a'); {identity}")
    pg.sync(tables)
    pg("INSERT INTO t VALUES (2, 'b'); UPDATE t SET id = 5 WHERE id = 2; DELETE FROM t WHERE id = 5")
    follows_the_log(pg, tables)
    pg("INSERT INTO t VALUES (2, 'a')")
    for _ in range(2):
        assert "email=a" in error(pg, tables)
        assert pg.rows("t") == [{"id": 1, "email": "a"}]
    pg("DELETE FROM t WHERE id = 2")
    pg.sync(tables)
    pg.assert_mirrored("t")


def test_a_key_that_is_repeated_between_its_check_and_the_load_is_noticed(pg, monkeypatch):
    from lakehouse_assets.cdc.sink.databases import loader

    check = loader.check_source

    def check_then_repeat(*arguments):
        check(*arguments)
        pg("INSERT INTO t VALUES (2, 'a')")

    monkeypatch.setattr(loader, "check_source", check_then_repeat)
    pg(f"CREATE TABLE t (id int PRIMARY KEY, email text); {FULL}; INSERT INTO t VALUES (1, 'a')")
    assert "email=a" in error(pg, {"t": TableSpec(primary_key="email")})


def test_shards_that_share_a_key_stop_the_table_until_the_shard_is_part_of_it(pg):
    pg("CREATE TABLE t_1 (id bytea PRIMARY KEY); CREATE TABLE t_2 (LIKE t_1 INCLUDING ALL)")
    pg("INSERT INTO t_1 VALUES ('\\xff01'); INSERT INTO t_2 VALUES ('\\xff02')")
    pg.sync(SHARDS)
    pg("DELETE FROM t_1; INSERT INTO t_2 VALUES ('\\xff01')")
    assert not pg.sync(SHARDS)["t"].warnings
    pg("INSERT INTO t_1 VALUES ('\\xff02')")
    assert "id=ff02" in error(pg, SHARDS)
    pg.catalog.drop_table("ods.t")
    assert "id=ff02" in str(pg.attempt(discover=Discover(merge_shards=True), tables=SHARDS)["t"].error)
    pg.sync({"t": TableSpec(source="t_*", computed={"shard": "source_table()"}, primary_key=["shard", "id"])})
    assert len(pg.rows("t")) == 3


def test_a_key_that_loses_its_constraint_is_checked(pg):
    tables = {"t": TableSpec(primary_key="id")}
    pg(f"CREATE TABLE t (id int PRIMARY KEY, v int); {FULL}; INSERT INTO t VALUES (1, 1)")
    pg.sync(tables)
    pg("ALTER TABLE t DROP CONSTRAINT t_pkey; INSERT INTO t VALUES (1, 2)")
    assert "id=1" in error(pg, tables)


def test_a_widened_key_keeps_its_rows_and_tags(catalog, my):
    my("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (-5, 0), (2147483647, 0)")
    tables = {"t": TableSpec(options={"bucket": 7})}
    cdc.sync(catalog, my.url, "ods", tables)
    catalog.table("ods.t").create_tag("before")
    my("UPDATE t SET v = 1; ALTER TABLE t MODIFY id bigint; INSERT INTO t VALUES (2147483648, 1)")
    my("UPDATE t SET v = 2 WHERE id = -5")
    assert cdc.sync(catalog, my.url, "ods", tables)["t"].error is None
    table = catalog.table("ods.t")
    assert table.read().sort_by("id").to_pydict() == {"id": [-5, 2147483647, 2147483648], "v": [2, 1, 1]}
    assert table.read(tag="before")["v"].to_pylist() == [0, 0]
    assert pickle.loads(pickle.dumps(table)).count() == 3  # as a load on Spark's executors needs it
