"""Tables with no key, a deferrable one or an inherited one, which may not tell their rows apart."""

import re

import pytest

from lakehouse_assets.cdc import TableSpec
from tests.support.postgresql import reloaded

FAMILY = """CREATE TABLE t (id int PRIMARY KEY, v text);
            CREATE TABLE child (extra int, v text, id int PRIMARY KEY); ALTER TABLE child INHERIT t;
            ALTER TABLE child ALTER v SET STORAGE EXTERNAL;
            CREATE TABLE grandchild (PRIMARY KEY (id)) INHERITS (child);
            INSERT INTO t VALUES (1, 'a'); INSERT INTO child VALUES (7, repeat('x', 5000), 2);
            INSERT INTO grandchild VALUES (8, 'c', 3)"""


def follow_advice(pg, error):
    statements = re.findall(r"ALTER TABLE .*? REPLICA IDENTITY FULL", str(error))
    assert statements, error
    pg("; ".join(statements))


@pytest.mark.parametrize("key", ["", "PRIMARY KEY DEFERRABLE", "UNIQUE DEFERRABLE INITIALLY DEFERRED"])
def test_a_table_without_an_immediate_key_mirrors_once_it_logs_whole_rows(pg, key):
    pg(f"""CREATE TABLE t (id int {key}, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
           INSERT INTO t SELECT n, repeat(n::text, 5000) FROM generate_series(1, 4) n""")
    error = pg.attempt()["t"].error
    assert 'ALTER TABLE "public"."t" REPLICA IDENTITY FULL' in str(error)
    assert pg("SELECT * FROM pg_publication_tables") == []
    follow_advice(pg, error)
    pg.sync()
    repeats = ["INSERT INTO t SELECT * FROM t", "DELETE FROM t WHERE ctid = (SELECT min(ctid) FROM t)"]
    for statement in ["UPDATE t SET id = 5 - id", "UPDATE t SET id = id + 1", *([] if key else repeats)]:
        pg(statement)
        assert not reloaded(pg.sync()["t"])
        pg.assert_mirrored("t")


def test_a_new_partition_of_a_table_without_a_key_never_refuses_updates(pg):
    pg("""CREATE TABLE t (k int, v int) PARTITION BY LIST (k);
          CREATE TABLE p1 PARTITION OF t FOR VALUES IN (1); INSERT INTO t VALUES (1, 0), (1, 0)""")
    for partition in (2, 3):
        follow_advice(pg, pg.attempt()["t"].error)
        pg.sync()
        pg("UPDATE t SET v = v + 1; DELETE FROM t WHERE k = 1 AND ctid = (SELECT min(ctid) FROM p1)")
        assert not reloaded(pg.sync()["t"])
        pg.assert_mirrored("t")
        pg(f"CREATE TABLE p{partition} PARTITION OF t FOR VALUES IN ({partition})")
        pg(f"INSERT INTO t VALUES ({partition}, 0), (1, 0); UPDATE t SET v = v + 1")


@pytest.mark.parametrize("tables", [None, {"t": TableSpec()}], ids=["with its children", "alone"])
def test_a_parent_has_the_rows_of_the_tables_that_inherit_from_it(pg, tables):
    pg(FAMILY)
    for statements, reloads in [
        ("", False),
        ("UPDATE t SET id = id + 10; INSERT INTO grandchild VALUES (9, 'd', 4)", False),
        (
            "DELETE FROM ONLY t; INSERT INTO child (id) VALUES (11); UPDATE t SET v = 'e' WHERE id < 5",
            False,
        ),
        ("ALTER TABLE child ADD own int; UPDATE child SET own = 1", False),
        ("ALTER TABLE t ADD n int; UPDATE t SET n = id", True),
        ("TRUNCATE grandchild", True),
        ("CREATE TABLE late (PRIMARY KEY (id)) INHERITS (t); INSERT INTO late VALUES (20)", True),
        ("UPDATE late SET v = 'f'", False),
        ("ALTER TABLE child NO INHERIT t", True),
    ]:
        pg(statements)
        results = pg.sync(tables)
        assert reloaded(results["t"]) == reloads, statements
        for name in results:
            pg.assert_mirrored(name)


def test_a_child_without_a_key_stops_its_parent_and_is_not_published(pg):
    pg(f"{FAMILY}; CREATE TABLE old () INHERITS (t); INSERT INTO old VALUES (9, 'old')")
    error = pg.attempt({"t": TableSpec()})["t"].error
    pg("UPDATE t SET v = 'x'")
    follow_advice(pg, error)
    pg.sync({"t": TableSpec()})
    pg("UPDATE t SET v = 'y'")
    pg.sync({"t": TableSpec()})
    pg.assert_mirrored("t")


@pytest.mark.parametrize("loaded", [True, False], ids=["in the load", "in the log"])
def test_a_key_that_two_children_share_stops_their_parent_until_one_gives_it_up(pg, loaded):
    pg(FAMILY)
    if not loaded:
        pg.sync()
    pg("INSERT INTO child (id) VALUES (1)")
    for _ in range(2):
        assert "have id=1" in str(pg.attempt()["t"].error)
    pg("DELETE FROM child WHERE id = 1")
    pg.sync()
    pg.assert_mirrored("t")


@pytest.mark.parametrize(
    ("declared", "others"), [("t", ["child", "grandchild"]), ("child", ["grandchild", "t"])]
)
def test_an_excluded_column_is_not_stored_through_a_discovered_parent_or_child(pg, declared, others):
    pg(f"{FAMILY}; CREATE TABLE apart (id int PRIMARY KEY, v text)")
    spec = TableSpec(exclude_columns="v")
    results = pg.attempt({declared: spec}, discover=True)
    assert sorted(name for name, it in results.items() if "exclude_columns" in str(it.error)) == others
    assert sorted(pg.catalog.tables()) == ["ods.apart", f"ods.{declared}"]
    pg.sync(dict.fromkeys([declared, *others], spec), discover=True)
    assert not [name for name in others if "v" in pg.catalog.table(f"ods.{name}").schema.names]
