"""What the databases share: source tables that move or go, bad rows among good ones, and refused settings."""

from contextlib import closing

import pytest

from lakehouse_assets import cdc
from lakehouse_assets.cdc import TableSpec
from storage_core.format.schema import ROW_KIND
from tests.support.mysql import Shop

SHARDS = TableSpec(source="t*")


def table(name, *keys):
    values = ", ".join(f"({key}, {key})" for key in keys)
    return f"CREATE TABLE {name} (id int PRIMARY KEY, v int); INSERT INTO {name} VALUES {values}"


def sync(catalog, url, spec=None, **arguments):
    return cdc.sync(catalog, url, "ods", {"t": spec or TableSpec()}, **arguments)["t"]


def column(catalog, name="id", of="t"):
    return sorted(catalog.table(f"ods.{of}").read()[name].to_pylist())


@pytest.fixture
def my(mysql):
    shop = Shop(mysql)
    with closing(shop.connection):
        yield shop


@pytest.mark.parametrize(
    ("spec", "statements", "expected"),
    [
        (TableSpec(), "ALTER TABLE t SET SCHEMA app; DELETE FROM app.t WHERE id = 1", [2]),
        (TableSpec(append_only=True), "ALTER TABLE t SET SCHEMA app", [1, 2]),
        (TableSpec(), f"DROP TABLE t; {table('app.t', 3)}", [3]),
        (SHARDS, "ALTER TABLE t RENAME TO t2; DELETE FROM t2 WHERE id = 1", [2]),
        (SHARDS, f"DROP TABLE t; {table('t2', 3)}", [1, 2, 3]),
    ],
    ids=["moved", "moved-append-only", "succeeded", "renamed-shard", "next-shard"],
)
def test_a_table_that_takes_anothers_place_is_not_merged_with_it(pg, catalog, spec, statements, expected):
    pg(f"CREATE SCHEMA app; {table('t', 1, 2)}")
    pg.sync({"t": spec})
    pg(statements)
    pg.sync({"t": spec})
    assert column(catalog) == expected


def test_another_mysql_database_is_refused_and_leaves_the_firsts_tables_alone(catalog, mysql, my):
    other = Shop(mysql)
    my(table("t", 1))
    other(table("u", 7))
    sync(catalog, my.url)
    assert list(cdc.sync(catalog, other.url, "ods", {}, discover=True)) == ["u"]
    other(table("t", 2))
    other.connection.close()
    assert "another server, database" in str(sync(catalog, other.url).error)
    assert (sync(catalog, my.url).warnings, column(catalog)) == ((), [1])
    assert (sync(catalog, other.url, reload=["t"]).error, column(catalog)) == (None, [2])


def test_another_mongodb_database_is_refused(catalog, mongodb):
    (one, url), (other, other_url) = mongodb.new_database(), mongodb.new_database()
    one.t.insert_one({"_id": 1})
    other.t.insert_one({"_id": 2})
    sync(catalog, url)
    assert "another server, database" in str(sync(catalog, other_url).error)
    assert column(catalog, "_id") == [1]


def test_dropped_mysql_tables_keep_their_last_rows(catalog, my):
    my(f"{table('t1', 1)}; {table('t2', 2)}")
    sync(catalog, my.url, SHARDS)
    my("INSERT INTO t1 VALUES (3, 3); DROP TABLE t1; INSERT INTO t2 VALUES (4, 4)")
    assert (sync(catalog, my.url, SHARDS).error, column(catalog)) == (None, [1, 2, 3, 4])
    my("INSERT INTO t2 VALUES (5, 5); DROP TABLE t2")
    assert "source table is gone" in str(sync(catalog, my.url, SHARDS).error)
    assert column(catalog) == [1, 2, 3, 4, 5]


def test_dropped_collections_keep_their_last_rows(catalog, mongodb):
    shop, url = mongodb.new_database()
    shop.t1.insert_one({"_id": 1})
    shop.t2.insert_one({"_id": 2})
    sync(catalog, url, SHARDS)
    for key, collection in ((3, shop.t1), (4, shop.t2)):
        collection.insert_one({"_id": key})
        collection.drop()
        sync(catalog, url, SHARDS)
        assert column(catalog, "_id") == list(range(1, key + 1))


def test_a_bad_row_of_a_mysql_statement_is_rejected_alone(catalog, my):
    spec = TableSpec(columns={"v": "TINYINT"})
    my(table("t", 1, 2, 3))
    sync(catalog, my.url, spec)
    my("INSERT INTO t VALUES (4, 4), (5, 500), (6, 6); UPDATE t SET v = v * 60 WHERE id < 4")
    assert "row 2 of change 1 of" in str(sync(catalog, my.url, spec).error)
    result = sync(catalog, my.url, spec, rejects="bad")
    assert (result.error, result.rows, result.rejected) == (None, 4, 2)
    assert column(catalog, "v") == [3, 4, 6, 60, 120]
    assert [place[:5] for place in column(catalog, "place", of="bad")] == ["row 2", "row 3"]


def test_a_sequence_field_is_refused_since_deletes_would_lose_to_it(pg, catalog):
    pg(table("t", 1))
    assert "sequence.field" in str(sync(catalog, pg.url(), TableSpec(options={"sequence.field": "v"})).error)
    assert (catalog.has_table("ods.t"), pg.slots()) == (False, [])
    catalog.create_table("ods.t", "id INT, v INT", primary_key=["id"], options={"sequence.field": "v"})
    assert "sequence.field" in str(sync(catalog, pg.url()).error)


def test_a_later_field_with_a_reserved_name_stops_the_table(catalog, mongodb):
    shop, url = mongodb.new_database()
    shop.t.insert_one({"_id": 1, "Name": "a"})
    sync(catalog, url)
    shop.t.insert_one({"_id": 2, ROW_KIND: "-D"})
    assert "reserved" in str(sync(catalog, url).error)
    assert column(catalog, "Name") == ["a"]
    assert sync(catalog, url, TableSpec(exclude_columns=ROW_KIND)).error is None
    assert column(catalog, "_id") == [1, 2]
