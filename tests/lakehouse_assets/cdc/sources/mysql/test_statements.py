"""DDL in the log. The server is the oracle: unless a table is called stale, its rows must be as they were."""

import pytest

from lakehouse_assets.cdc.sources.database import Altered, Stale, Truncated
from tests.support.source_logs import Watcher, loaded

TABLE = """CREATE TABLE t (id INT PRIMARY KEY, Name VARCHAR(9), n INT, d DECIMAL(6,3), e ENUM('a','b'),
    s SET('x','y'), w DATETIME(3), f FLOAT, `a``b, c` TEXT, b BINARY(2), KEY i (n)) PARTITION BY RANGE (id)
    (PARTITION p0 VALUES LESS THAN (2), PARTITION p1 VALUES LESS THAN (9));
    INSERT INTO t VALUES (1, 'x ', 300, 1.255, 'b', 'x,y', '2020-01-01 00:00:00.555', 1.255, '{"a":1}', 'a'),
    (2, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)"""
LAX, TWIN, UNCHECKED = "SET sql_mode = ''; ", "CREATE TABLE u LIKE t; ", " WITHOUT VALIDATION"

HARMLESS = {
    "ALTER TABLE t ADD x INT": ({}, ()),
    "alter table `t` add column (x int default null, y text comment 'NOT NULL,'), add key (n)": ({}, ()),
    "ALTER TABLE t ADD x TIMESTAMP NULL FIRST, ALGORITHM=COPY": ({}, ()),
    "ALTER TABLE t MODIFY n BIGINT, MODIFY d DECIMAL(9,4), MODIFY w DATETIME(6), MODIFY f DOUBLE": ({}, ()),
    "ALTER TABLE t MODIFY e ENUM('c','b','a'), MODIFY s SET('x','y','z')": ({}, ()),
    "ALTER TABLE t MODIFY name TEXT": ({"Name": "name"}, ()),
    LAX + "ALTER TABLE t MODIFY n BIGINT": ({}, ()),
    "ALTER TABLE t CONVERT TO CHARACTER SET latin1": ({}, ()),
    "ALTER TABLE t DROP INDEX i, ALTER n SET DEFAULT 4, COMMENT 'DROP n', ENGINE = InnoDB": ({}, ()),
    "ALTER TABLE t ADD CONSTRAINT c CHECK (n > 0), RENAME INDEX i TO j": ({}, ()),
    "ALTER TABLE t REORGANIZE PARTITION p0, p1 INTO (PARTITION p VALUES LESS THAN (20))": ({}, ()),
    "ALTER TABLE t ADD PARTITION (PARTITION p2 VALUES LESS THAN (20))": ({}, ()),
    "CREATE INDEX j ON t (d); OPTIMIZE TABLE t; CREATE TABLE IF NOT EXISTS t (x INT)": ({}, ()),
    "CREATE TEMPORARY TABLE t (x INT); ALTER TABLE t DROP x, ADD y INT; TRUNCATE t; DROP TABLE t": ({}, ()),
    "CREATE TABLE T AS SELECT id FROM t; TRUNCATE T; DROP TABLE T": ({}, ()),
    "CREATE PROCEDURE p() BEGIN TRUNCATE t; DROP TABLE t; END": ({}, ()),
    "ALTER TABLE t RENAME COLUMN NAME TO title": ({"Name": "title"}, ()),
    "ALTER TABLE t RENAME COLUMN n TO d, RENAME COLUMN d TO n": ({"n": "d", "d": "n"}, ()),
    "ALTER TABLE t CHANGE n m BIGINT AFTER id, DROP COLUMN `a``b, c`, DROP E": ({"n": "m"}, ("a`b, c", "e")),
    "/* tool */ ALTER TABLE {db}.t -- DROP n\n /*!80000 DROP d, */ /*!99999 DROP e, */ # x\n DROP f":
        ({}, ("d", "f")),
    """SET sql_mode = ANSI_QUOTES; ALTER TABLE "t" RENAME COLUMN "n" TO "a\\" """: ({"n": "a\\"}, ()),
    "SET sql_mode = NO_BACKSLASH_ESCAPES; ALTER TABLE t COMMENT 'a\\', DROP n": ({}, ("n",)),
    "SET NAMES latin1; ALTER TABLE t RENAME COLUMN n TO `é`": ({"n": "Ã©"}, ()),
}  # fmt: skip
REWRITING = [
    "ALTER TABLE t ADD x INT DEFAULT 7",
    "ALTER TABLE t ADD (y INT, x INT NOT NULL)",
    "ALTER TABLE t ADD x INT AS (n + 1)",
    "SET explicit_defaults_for_timestamp = OFF; ALTER TABLE t ADD x TIMESTAMP",
    "ALTER TABLE t MODIFY d DECIMAL(6,2)",
    "ALTER TABLE t MODIFY w DATETIME",
    "ALTER TABLE t MODIFY w TIMESTAMP(3) NULL",
    "ALTER TABLE t MODIFY f DOUBLE(5,2)",
    "ALTER TABLE t MODIFY Name CHAR(9)",
    "ALTER TABLE t MODIFY Name VARCHAR(9) CHARACTER SET binary",
    "ALTER TABLE t MODIFY b BINARY(3)",
    "ALTER TABLE t MODIFY `a``b, c` JSON",
    "ALTER TABLE t MODIFY e ENUM('A','B')",
    "ALTER TABLE t MODIFY s SET('y','x')",
    "ALTER TABLE t MODIFY n VARCHAR(9)",
    "ALTER TABLE t RENAME COLUMN d TO x; ALTER TABLE t MODIFY x DECIMAL(6,1)",
    LAX + "ALTER TABLE t MODIFY n TINYINT",
    LAX + "ALTER TABLE t MODIFY n INT NOT NULL",
    LAX + "ALTER TABLE t MODIFY Name VARCHAR(1)",
    "ALTER TABLE t DROP PARTITION p0",
    "ALTER TABLE t TRUNCATE PARTITION p0, p1",
    TWIN + "ALTER TABLE u REMOVE PARTITIONING; ALTER TABLE t EXCHANGE PARTITION p0 WITH TABLE u",
    TWIN + "ALTER TABLE t REMOVE PARTITIONING; ALTER TABLE u EXCHANGE PARTITION p0 WITH TABLE t" + UNCHECKED,
    "CREATE TABLE _t_gho LIKE t; RENAME TABLE t TO _t_del, _t_gho TO t",
    "ALTER TABLE t RENAME TO u; CREATE TABLE t LIKE u",
    "CREATE TABLE u LIKE t; DROP TABLE IF EXISTS nothing, t; CREATE TABLE t LIKE u",
    "DROP DATABASE {db}; CREATE DATABASE {db}; CREATE TABLE {db}.t (id INT PRIMARY KEY)",
]


def run(shop, statements):
    shop(TABLE)
    watcher, before = Watcher(shop.url), loaded(shop.url)
    for statement in [statements] if "PROCEDURE" in statements else statements.split("; "):
        shop(statement.format(db=shop.name))
    return watcher.events(), before, loaded(shop.url)


def values(rows):
    return {name: it for name, it in rows.to_pydict().items() if it != [None] * len(rows) or not len(rows)}


@pytest.mark.parametrize("statements", HARMLESS)
def test_a_change_that_leaves_the_rows_alone_costs_no_load(shop, statements):
    events, before, after = run(shop, statements)
    renamed, dropped = HARMLESS[statements]
    assert [(type(it), it.renamed, it.dropped) for it in events] == [(Altered, renamed, dropped)] * bool(
        renamed or dropped
    )
    assert values(after) == {
        renamed.get(name, name): it for name, it in values(before).items() if name not in dropped
    }


@pytest.mark.parametrize("statements", REWRITING)
def test_a_change_that_rewrites_rows_unlogged_makes_the_table_stale(shop, statements):
    events, before, after = run(shop, statements)
    assert values(after) != values(before)
    assert isinstance(events[-1], Stale)


@pytest.mark.parametrize("statement", ["TRUNCATE t", "USE mysql; truncate table `{db}`.`t` /* nightly */"])
def test_a_truncate_is_an_event_however_it_is_spelt(any_shop, statement):
    (event,), _, _ = run(any_shop, statement)
    assert (type(event), event.origin) == (Truncated, (any_shop.name, "", "t"))


def test_a_table_whose_name_is_a_keyword(shop):
    shop("CREATE TABLE tables (id INT PRIMARY KEY, n INT)")
    watcher = Watcher(shop.url)
    shop("ALTER TABLE tables DROP n; TRUNCATE tables")
    assert [type(event) for event in watcher.events()] == [Altered, Truncated]
