"""What a database's table keeps through a reload, and how it gets going again after a bad value."""

from decimal import Decimal

import pytest

from lakehouse_assets import cdc
from lakehouse_assets.cdc import Discover, TableSpec
from lakehouse_assets.cdc.sink.databases import feed_decoder

TABLE = "CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 10), (2, 20)"
UNLOGGED = "ALTER TABLE t ADD flag int DEFAULT 7"  # a change that only a reload brings
NARROW = {"t": TableSpec(columns={"v": "TINYINT"})}


def rows(pg, *columns, **version):
    found = pg.catalog.table("ods.t").read(columns=columns, **version).to_pylist()
    return sorted((tuple(row.values()) for row in found), key=repr)


def reloaded(result):
    return any("Loaded again" in warning for warning in result.warnings)


def test_deleted_rows_that_the_table_keeps_survive_every_reload_but_an_asked_one(pg):
    options = {"ignore-delete": True}
    pg(TABLE)
    pg.sync(tables := {"t": TableSpec(options=options)})
    pg(f"DELETE FROM t WHERE id = 1; {UNLOGGED}")
    assert reloaded(pg.sync(tables)["t"])
    assert rows(pg, "id", "v", "flag") == [(1, 10, None), (2, 20, 7)]
    pg("ALTER TABLE t ALTER v TYPE text USING 'x' || v")
    pg.sync(tables)
    assert rows(pg, "id", "v", "v_old") == [(1, None, 10), (2, "x20", 20)]
    pg("TRUNCATE t; INSERT INTO t VALUES (3, 'x30')")
    pg.sync(tables := {"t": TableSpec(options=options, exclude_columns="v")})
    assert rows(pg, "id", "v") == [(1, None), (2, None), (3, None)]
    pg.sync(tables, reload=["t"])
    assert rows(pg, "id") == [(3,)]


def test_a_truncate_deletes_nothing_from_a_table_that_ignores_deletes(pg):
    pg(TABLE)
    pg.sync(tables := {"t": TableSpec(options={"ignore-delete": True})})
    pg("TRUNCATE t; INSERT INTO t VALUES (3, 30)")
    pg.sync(tables)
    assert rows(pg, "id") == [(1,), (2,), (3,)]


def test_the_rows_that_were_purged_from_an_append_only_source_stay_in_a_tag(pg):
    pg(TABLE.replace(" PRIMARY KEY", ""))
    pg.sync(tables := {"t": TableSpec(append_only=True)})
    pg(f"DELETE FROM t WHERE id = 1; {UNLOGGED}")
    warnings = pg.sync(tables)["t"].warnings
    (tag,) = pg.catalog.table("ods.t").tags()
    assert any(tag.name in warning for warning in warnings)
    assert (rows(pg, "id"), rows(pg, "id", tag=tag.name)) == ([(2,)], [(1,), (2,)])


@pytest.mark.parametrize("together", [False, True], ids=["dropped-earlier", "dropped-unseen"])
def test_a_dropped_column_holds_the_same_after_a_reload_and_a_repair(pg, together):
    pg("CREATE TABLE t (id int PRIMARY KEY, v int, n int); INSERT INTO t VALUES (1, 10, 0), (2, 20, 0)")
    pg.sync()
    pg("ALTER TABLE t DROP v")
    pg.sync(reload=["t"] if together else [])
    pg("UPDATE t SET n = 1 WHERE id = 2")
    pg.sync()
    table = pg.catalog.table("ods.t")
    table.write(table.read(where="id = 1").set_column(2, "n", [[9]]))
    assert cdc.reconcile(pg.catalog, pg.url(), "ods", {}, discover=True, repair=True)["t"].repaired == 1
    assert rows(pg, "id", "v", "n") == [(1, 10, 0), (2, None, 1)]
    before = table.latest_snapshot().id
    pg.sync(reload=["t"])
    assert not len(table.changes(before))


def test_a_column_whose_type_changes_to_any_other_is_replaced(pg):
    pg(TABLE)
    pg.sync()
    pg("ALTER TABLE t ALTER v TYPE date USING date '2025-01-01' + v; INSERT INTO t VALUES (3, '2030-01-01')")
    pg.sync()
    pg.assert_mirrored("t")


def test_shards_with_different_types_stop_the_table_until_they_agree(pg):
    pg("CREATE TABLE t_1 (id int PRIMARY KEY, v int); CREATE TABLE t_2 (LIKE t_1 INCLUDING ALL)")
    pg("INSERT INTO t_1 VALUES (1, 1); INSERT INTO t_2 VALUES (2, 2)")
    pg.sync(tables := {"t": TableSpec(source="t_*")})
    pg("ALTER TABLE t_1 ALTER v TYPE text")
    assert "Give the shards one type" in str(pg.attempt(tables)["t"].error)
    assert rows(pg, "id", "v") == [(1, 1), (2, 2)]
    pg("ALTER TABLE t_2 ALTER v TYPE text")
    pg.sync(tables, reload=["t"])
    assert rows(pg, "id", "v") == [(1, "1"), (2, "2")]


@pytest.mark.parametrize(
    ("mend", "expected"),
    [
        ("UPDATE t SET v = 5 WHERE id = 3", [(3, 5)]),
        ("DELETE FROM t WHERE id = 3", []),
        ("UPDATE t SET id = 9, v = 5 WHERE id = 3", [(9, 5)]),
    ],
    ids=["updated", "deleted", "moved"],
)
def test_a_bad_value_stops_the_table_only_until_it_is_mended_at_the_source(pg, mend, expected):
    pg(TABLE)
    pg.sync(NARROW)
    pg("INSERT INTO t VALUES (3, 1000), (4, 40)")
    assert "change 1 of" in str(pg.attempt(NARROW)["t"].error)
    pg(mend)
    assert not reloaded(pg.sync(NARROW)["t"])
    assert rows(pg, "id", "v") == sorted([(1, 10), (2, 20), (4, 40), *expected])


@pytest.mark.parametrize("case", ["many", "no key", "in the key"])
def test_where_single_rows_cannot_be_read_again_a_mended_table_is_reloaded(pg, monkeypatch, case):
    monkeypatch.setattr(feed_decoder, "_MOST_MENDS", 2 if case == "many" else 100)
    key = {"many": ", PRIMARY KEY (id)", "no key": "", "in the key": ", PRIMARY KEY (v)"}[case]
    pg(
        f"CREATE TABLE t (id int, v int{key}); ALTER TABLE t REPLICA IDENTITY FULL; "
        "INSERT INTO t VALUES (0, 0)"
    )
    pg.sync(NARROW)
    pg("INSERT INTO t SELECT i, 1000 + i FROM generate_series(1, 4) i")
    assert pg.attempt(NARROW)["t"].error
    pg("UPDATE t SET v = id")
    assert reloaded(pg.sync(NARROW)["t"])
    pg.assert_mirrored("t")


def test_a_text_column_goes_where_its_column_goes(pg):
    pg(
        "CREATE TABLE t (id int PRIMARY KEY, n numeric(5, 2), m numeric(5, 2)); "
        "INSERT INTO t VALUES (1, 'NaN', 'NaN')"
    )
    pg.sync(tables := {"t": TableSpec(exclude_columns="m")})
    assert pg.rows("t") == [{"id": 1, "n": None, "n__text": "NaN"}]
    pg(
        "ALTER TABLE t RENAME n TO price; INSERT INTO t VALUES (2, 'NaN'), (3, 1); "
        "UPDATE t SET price = 2 WHERE id = 1"
    )
    pg.sync(tables)
    assert rows(pg, "id", "price", "price__text") == [
        (1, Decimal(2), None),
        (2, None, "NaN"),
        (3, Decimal(1), None),
    ]


def test_a_misspelt_exclusion_stores_nothing_until_it_is_corrected(pg):
    pg("CREATE TABLE t (id int PRIMARY KEY, password text); INSERT INTO t VALUES (1, 'secret')")
    for wrong in ("pasword", "pw"):
        assert "exclude_columns names" in str(pg.attempt({"t": TableSpec(exclude_columns=wrong)})["t"].error)
    assert not pg.catalog.has_table("ods.t")
    pg.sync(tables := {"t": TableSpec(exclude_columns=["PASSWORD", "ss[n]"])})
    pg("ALTER TABLE t DROP password; ALTER TABLE t ADD ssn text; INSERT INTO t VALUES (2, 'secret')")
    for reload in ([], ["t"], []):
        pg.sync(tables, reload=reload)
    assert pg.rows("t") == [{"id": 1}, {"id": 2}]


def test_an_exclusion_for_all_tables_need_match_in_only_one(pg):
    pg(
        f"{TABLE}; CREATE TABLE users (id int PRIMARY KEY, password text); "
        "CREATE TABLE admins (id int PRIMARY KEY, passwd text)"
    )
    results = pg.attempt(discover=Discover(like=TableSpec(exclude_columns="pasword")))
    assert all(result.error for result in results.values())
    own = TableSpec(exclude_columns="password")
    results = pg.attempt({"users": own, "admins": own, "t": own})
    assert [name for name, result in results.items() if result.error] == ["admins"]
    pg.sync(discover=Discover(like=own))


def test_a_result_counts_the_files_of_all_its_commits_and_names_its_engine(pg):
    pg(TABLE)
    for _ in range(2):
        result = pg.sync()["t"]
        assert (result.engine, result.commit.files_added) == ("threads", 1)
        pg("UPDATE t SET v = v + 1")


def test_the_first_automatic_tag_holds_the_whole_load(pg):
    pg("CREATE TABLE t AS SELECT i AS id FROM generate_series(1, 2000) i; ALTER TABLE t ADD PRIMARY KEY (id)")
    tables = {"t": TableSpec(options={"tag.automatic-creation": "process-time"})}
    pg.sync(tables, options={"chunk_rows": 100, "connections": 1})
    table = pg.catalog.table("ods.t")
    table.maintain_tags()
    assert [table.count(tag=tag.name) for tag in table.tags()] == [2000]


def test_a_column_that_the_source_lacks_gets_its_default_from_the_load_and_from_the_log(pg):
    pg(TABLE)
    pg.catalog.create_table(
        "ods.t", "id INT, v INT DEFAULT 5, origin STRING DEFAULT 'shop'", primary_key=["id"]
    )
    pg.sync()
    pg("INSERT INTO t VALUES (3, NULL)")
    pg.sync()
    assert rows(pg, "id", "v", "origin") == [(1, 10, "shop"), (2, 20, "shop"), (3, None, "shop")]
