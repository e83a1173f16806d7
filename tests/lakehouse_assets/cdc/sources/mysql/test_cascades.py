"""Rows that foreign keys change, which MySQL 8 does not log. The oracle is what the server holds."""

from contextlib import closing
from datetime import timedelta

import pytest

from lakehouse_assets import cdc
from lakehouse_assets.cdc import TableSpec
from lakehouse_assets.cdc.runners.databases import follower
from lakehouse_assets.cdc.sources.mysql.database import MySQL
from tests.lakehouse_assets.cdc.sources.mysql.test_syncing import assert_mirrored, rows, sync
from tests.support.mysql import Shop

BOTH = "ON DELETE CASCADE ON UPDATE CASCADE"
NULLS = "ON DELETE SET NULL ON UPDATE SET NULL"
PARENT = "CREATE TABLE p (id INT PRIMARY KEY, v INT); INSERT INTO p VALUES (1, 0), (2, 0), (3, 0);"
CHILD = (
    PARENT
    + """CREATE TABLE t (id INT, p INT, {key}
    CONSTRAINT f FOREIGN KEY (p) REFERENCES p (id) {rules});
    INSERT INTO t VALUES (10, 1), (11, 1), (20, 2), (30, 3);"""
)
PLAIN = CHILD.format(key="PRIMARY KEY (id),", rules=BOTH)
LEVELS = (
    PLAIN
    + f"""CREATE TABLE u (id INT PRIMARY KEY, t INT, FOREIGN KEY (t) REFERENCES t (id) {BOTH});
    CREATE TABLE w (id INT PRIMARY KEY, u INT, FOREIGN KEY (u) REFERENCES u (id) ON DELETE SET NULL);
    INSERT INTO u VALUES (100, 10), (200, 20), (300, 30);
    INSERT INTO w VALUES (1, 100), (2, 200), (3, 300);"""
)
CHANGES = [
    "DELETE FROM p WHERE id = 1",
    "UPDATE p SET id = 5 WHERE id = 2; UPDATE p SET id = 2 WHERE id = 3; UPDATE p SET id = 6 WHERE id = 5",
    "INSERT INTO t VALUES (60, 6); REPLACE INTO p VALUES (6, 1); INSERT INTO t VALUES (61, 6)",
]
SHAPES = {
    "cascade": (PLAIN, CHANGES),
    "set null": (CHILD.format(key="PRIMARY KEY (id),", rules=NULLS), CHANGES),
    "part of the key": (CHILD.format(key="PRIMARY KEY (p, id),", rules=BOTH), CHANGES),
    "levels": (
        LEVELS,
        [
            *CHANGES[:2],
            """INSERT INTO t VALUES (60, 6); INSERT INTO u VALUES (600, 60); UPDATE p SET id = 7 WHERE id = 6;
            DELETE FROM p WHERE id = 7; INSERT INTO p VALUES (6, 0); INSERT INTO t VALUES (20, 6)""",
        ],
    ),
    "tree": (
        """CREATE TABLE t (id INT PRIMARY KEY, up INT, FOREIGN KEY (up) REFERENCES t (id) ON DELETE CASCADE);
        INSERT INTO t VALUES (1, NULL), (2, 1), (3, 2), (4, 3), (5, 1), (6, NULL), (7, 6)""",
        ["INSERT INTO t VALUES (8, 4); DELETE FROM t WHERE id = 2", "DELETE FROM t WHERE id = 6"],
    ),
    "composite keys": (
        PARENT + f"""CREATE TABLE t (p INT, n INT, PRIMARY KEY (p, n),
            FOREIGN KEY (p) REFERENCES p (id) {BOTH});
        CREATE TABLE u (a INT, b INT, c INT, PRIMARY KEY (a, b, c),
            FOREIGN KEY (a, b) REFERENCES t (p, n) {BOTH});
        INSERT INTO t VALUES (1, 1), (1, 2), (2, 1), (3, 1); INSERT INTO u SELECT p, n, 7 FROM t""",
        ["UPDATE t SET n = 9 WHERE p = 1 AND n = 2", *CHANGES[:2]],
    ),
    "collations": (
        f"""CREATE TABLE p (id CHAR(9) PRIMARY KEY) COLLATE utf8mb4_general_ci;
        CREATE TABLE t (id INT, p VARCHAR(9), PRIMARY KEY (p, id), FOREIGN KEY (p) REFERENCES p (id) {BOTH})
            COLLATE utf8mb4_general_ci;
        INSERT INTO p VALUES ('ab'), ('e'), ('o'), ('z');
        INSERT INTO t VALUES (1, 'AB '), (2, 'É'), (3, 'o'), (4, 'Z'), (5, 'ö')""",
        ["DELETE FROM p WHERE id IN ('ab', 'e')", "UPDATE p SET id = 'Y' WHERE id = 'z'"],
    ),
    "unchecked": (PLAIN, ["SET foreign_key_checks = 0; DELETE FROM p; DELETE FROM t WHERE id = 20"]),
}  # fmt: skip


def tables_of(shop):
    return [name for (name,) in shop("SHOW TABLES")]


def assert_followed(catalog, shop, changes, names, **arguments):
    sync(catalog, shop.url, *names, **arguments)
    for statements in changes:
        shop(statements)
        results = sync(catalog, shop.url, *names, **arguments)
        assert [it.warnings for it in results.values() if it.warnings] == [], statements
        for name in names:
            assert_mirrored(catalog, shop, name)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_cascade_reads_only_the_rows_that_it_may_have_changed(catalog, shop8, shape, monkeypatch):
    tables, changes = SHAPES[shape]
    shop8(tables)
    sync(catalog, shop8.url, *tables_of(shop8))
    monkeypatch.setattr(MySQL, "read", None)
    assert_followed(catalog, shop8, changes, tables_of(shop8))


def test_a_server_that_logs_cascades_is_not_asked_for_rows(catalog, shop, monkeypatch):
    shop(LEVELS)
    monkeypatch.setattr(MySQL, "fetch", None)
    assert_followed(catalog, shop, SHAPES["levels"][1], tables_of(shop))


@pytest.mark.parametrize(("shape", "name"), [("levels", "w"), ("composite keys", "u")])
def test_the_tables_between_need_not_be_mirrored(catalog, shop8, shape, name):
    shop8(SHAPES[shape][0])
    assert_followed(catalog, shop8, SHAPES[shape][1], [name])


def test_a_parent_that_was_synced_first_no_longer_tells_what_it_lost(catalog, shop8):
    shop8(LEVELS)
    sync(catalog, shop8.url, "t", "u")
    shop8(CHANGES[0])
    sync(catalog, shop8.url, "t")
    assert_followed(catalog, shop8, ["DO 0"], ["t", "u"])


def test_a_backlog_is_right_though_its_first_commit_reads_rows_from_its_end(catalog, shop8):
    shop8(LEVELS)
    backlog = """INSERT INTO t VALUES (40, 1); UPDATE p SET id = 9 WHERE id = 1;
        UPDATE t SET id = 41 WHERE id = 40; INSERT INTO u VALUES (101, 10), (401, 41);
        INSERT INTO w VALUES (4, 101); DELETE FROM p WHERE id = 9"""
    assert_followed(catalog, shop8, [backlog], ["t", "u", "w"], batch_bytes=1)


def test_a_foreign_key_that_comes_later(catalog, shop8):
    shop8(CHILD.format(key="PRIMARY KEY (p, id),", rules=""))
    replaced = (
        f"ALTER TABLE t DROP FOREIGN KEY f; ALTER TABLE t ADD FOREIGN KEY (p) REFERENCES p (id) {BOTH};"
    )
    assert_followed(catalog, shop8, [replaced + CHANGES[0] + ";" + CHANGES[1], CHANGES[2]], ["t"])


def test_a_following_sync_watches_a_new_foreign_key(catalog, shop8, monkeypatch):
    monkeypatch.setattr(follower, "SURVEY_SECONDS", 0.05)
    shop8(PLAIN + "ALTER TABLE t DROP FOREIGN KEY f")
    sync(catalog, shop8.url)
    interval = timedelta(seconds=0.05)
    with closing(cdc.follow(catalog, shop8.url, "ods", {"t": TableSpec()}, interval=interval)) as rounds:
        for statements in (
            f"ALTER TABLE t ADD FOREIGN KEY (p) REFERENCES p (id) {BOTH};{CHANGES[0]}",
            CHANGES[1],
        ):
            shop8(statements)
            while rows(catalog) != shop8("SELECT * FROM t ORDER BY id"):
                assert not any(it.error or it.warnings for it in next(rounds).values())


@pytest.mark.parametrize(
    "statements",
    [
        f"""ALTER TABLE t DROP FOREIGN KEY f;
        ALTER TABLE t ADD CONSTRAINT g FOREIGN KEY (p) REFERENCES q (id) {BOTH};
        DELETE FROM q WHERE id = 1; ALTER TABLE t DROP FOREIGN KEY g""",
        "RENAME TABLE p TO r; DELETE FROM r WHERE id = 1; ALTER TABLE r RENAME TO p",
        "ALTER TABLE t RENAME COLUMN p TO parent; UPDATE p SET id = 9 WHERE id = 1",
        "SET binlog_format = STATEMENT; DELETE FROM p WHERE id = 1",
        "SET binlog_row_image = MINIMAL; UPDATE p SET id = 9 WHERE id = 1",
    ],
)  # fmt: skip
def test_a_cascade_that_cannot_be_traced_costs_a_load(catalog, shop8, statements):
    shop8(PLAIN + "CREATE TABLE q (PRIMARY KEY (id)) SELECT id FROM p")
    sync(catalog, shop8.url)
    shop8(statements)
    assert "Loaded again" in sync(catalog, shop8.url)["t"].warnings[0]
    assert_mirrored(catalog, shop8)


def test_an_excluded_column_and_what_is_computed_from_it(catalog, shop8):
    shop8(PLAIN)
    tables = {"t": TableSpec(exclude_columns=["p"], computed={"half": "p DIV 2"})}
    sync(catalog, shop8.url, tables=tables)
    shop8(f"{CHANGES[0]}; {CHANGES[1]}")
    assert sync(catalog, shop8.url, tables=tables)["t"].warnings == ()
    assert rows(catalog) == [(20, 3), (30, 1)]


@pytest.mark.parametrize("rules", [BOTH, NULLS])
def test_a_child_with_no_key_is_right_though_it_is_written_meanwhile(catalog, shop8, rules, monkeypatch):
    shop8(CHILD.format(key="", rules=rules) + "INSERT INTO t SELECT * FROM t")
    real, meanwhile = MySQL.snapshot_of, ["INSERT INTO t VALUES (12, NULL), (12, 2), (13, 2)"]

    def late(*arguments):
        while meanwhile:
            shop8(meanwhile.pop() + "; REPLACE INTO p VALUES (2, 2)")
        return real(*arguments)

    monkeypatch.setattr(MySQL, "snapshot_of", late)
    assert_followed(catalog, shop8, CHANGES, ["t"])
    assert not meanwhile


def test_merged_shards_keep_the_rows_of_the_other(catalog, shop8):
    shop8(PLAIN + "CREATE TABLE t2 (PRIMARY KEY (id)) SELECT id + 100 AS id, p FROM t")
    tables = {"t": TableSpec(source="t*")}
    sync(catalog, shop8.url, tables=tables)
    shop8(CHANGES[0])
    assert sync(catalog, shop8.url, tables=tables)["t"].warnings == ()
    assert rows(catalog) == sorted(shop8("TABLE t UNION TABLE t2"), key=repr)


def test_a_parent_in_another_database_must_be_visible_and_need_not_be_readable(catalog, shop8):
    other = Shop(shop8.server)
    other(PARENT)
    shop8("CREATE TABLE t (id INT PRIMARY KEY, p INT); INSERT INTO t VALUES (10, 1), (20, 2), (30, 3)")
    sync(catalog, shop8.url)
    shop8(f"ALTER TABLE t ADD FOREIGN KEY (p) REFERENCES {other.name}.p (id) {BOTH}")
    other(CHANGES[0])
    for _ in range(2):
        results = cdc.sync(catalog, shop8.url, "ods", {"t": TableSpec(), "new": TableSpec(source="t")})
        (grant,) = {str(it.error)[str(it.error).index("GRANT") :] for it in results.values()}
    shop8(grant)
    assert_followed(catalog, shop8, [f"DELETE FROM {other.name}.p WHERE id = 2"], ["t"])


def test_polling_sees_a_cascade_and_no_other_change_of_the_parent(catalog, shop8):
    shop8(LEVELS)
    tables = {"t": TableSpec(), "w": TableSpec()}
    sync(catalog, shop8.url, "t", "w")
    shop8("UPDATE p SET v = 1; INSERT INTO p VALUES (4, 0)")
    assert not cdc.poll(catalog, shop8.url, "ods", tables)
    shop8(CHANGES[0])
    assert cdc.poll(catalog, shop8.url, "ods", tables).tables == ("t", "w")
    sync(catalog, shop8.url, "t", "w")
    assert not cdc.poll(catalog, shop8.url, "ods", tables)
