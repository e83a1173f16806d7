"""Changes of rows that the log does not carry, and the common events that look like them."""

import pytest

from lakehouse_assets.cdc import TableSpec
from tests.support.postgresql import reloaded

ONE = {"t": TableSpec()}
PARTITIONED = """CREATE TABLE t (id int, k int, v int DEFAULT 0, PRIMARY KEY (id, k)) PARTITION BY LIST (k);
                 CREATE TABLE rest PARTITION OF t DEFAULT;
                 INSERT INTO t SELECT n, n % 4 FROM generate_series(1, 12) n"""


def check(pg, cases, *, reloads, **arguments):
    """Each case is the transactions between two syncs."""
    pg.sync(ONE, **arguments)
    for case in cases:
        for statements in [case] if isinstance(case, str) else case:
            (pg.admin if "PUBLICATION" in statements else pg)(statements)
        assert reloaded(pg.sync(ONE, **arguments)["t"]) == reloads, case
        pg.assert_mirrored("t")


def test_common_upkeep_of_partitions_costs_no_reload(pg):
    pg(PARTITIONED)
    alike = (
        "CREATE TABLE p{0} (LIKE t INCLUDING ALL); ALTER TABLE t ATTACH PARTITION p{0} FOR VALUES IN ({0})"
    )
    cases = [
        "CREATE TABLE p5 PARTITION OF t FOR VALUES IN (5)",
        "CREATE TABLE p6 PARTITION OF t FOR VALUES IN (6); INSERT INTO t VALUES (1, 6), (1, 5)",
        alike.format(7),
        [alike.format(8), "INSERT INTO t VALUES (1, 8), (2, 8)", "UPDATE t SET v = 1 WHERE id = 2"],
        """CREATE TABLE p9 PARTITION OF t FOR VALUES IN (9) PARTITION BY LIST (id);
           CREATE TABLE below PARTITION OF p9 DEFAULT; INSERT INTO t VALUES (1, 9)""",
        "VACUUM FULL rest",
        ["ALTER TABLE t RENAME v TO w", "VACUUM FULL rest"],
        ["VACUUM ANALYZE t", "REINDEX TABLE t", "CREATE INDEX ON t (w)"],
    ]
    check(pg, cases, reloads=False)


def test_rows_that_come_or_go_with_a_partition_reload_the_table(pg):
    pg(PARTITIONED)
    fill = """CREATE TABLE p{0} (LIKE t INCLUDING ALL); {1};
              WITH moved AS (DELETE FROM rest WHERE k = {0} RETURNING *) INSERT INTO p{0} SELECT * FROM moved;
              ALTER TABLE t ATTACH PARTITION p{0} FOR VALUES IN ({0})"""
    cases = [
        fill.format(1, ""),
        [f"BEGIN; {fill.format(2, 'SAVEPOINT s')}; COMMIT", "INSERT INTO t VALUES (50, 2)"],
        """ALTER TABLE t DETACH PARTITION p1; UPDATE p1 SET v = 5;
           ALTER TABLE t ATTACH PARTITION p1 FOR VALUES IN (1)""",
        ["CREATE TABLE p9 PARTITION OF t FOR VALUES IN (9)", "INSERT INTO t VALUES (1, 9)", "DROP TABLE p9"],
        ["TRUNCATE p2", "INSERT INTO t VALUES (60, 2)", "VACUUM FULL p2"],
        "ALTER TABLE t ALTER v TYPE int USING v + 1",
        ["ALTER TABLE p1 SET UNLOGGED", "UPDATE t SET v = 9", "ALTER TABLE p1 SET LOGGED"],
        "DROP TABLE p1",
        """CREATE TABLE p7 (LIKE t INCLUDING ALL) PARTITION BY LIST (id);
           CREATE TABLE below PARTITION OF p7 DEFAULT; INSERT INTO p7 VALUES (1, 7);
           ALTER TABLE t ATTACH PARTITION p7 FOR VALUES IN (7)""",
    ]
    check(pg, cases, reloads=True)


def test_an_unlogged_partition_stops_its_table_until_it_is_logged(pg):
    pg(PARTITIONED)
    pg.sync()
    pg("CREATE UNLOGGED TABLE fast PARTITION OF t FOR VALUES IN (9); INSERT INTO t VALUES (1, 9)")
    fix = 'ALTER TABLE "public"."fast" SET LOGGED'
    assert fix in str(pg.attempt()["t"].error)
    pg(fix)
    pg.sync()
    pg.assert_mirrored("t")


def test_using_is_told_from_vacuum_full_in_a_column_that_was_added_with_a_default(pg):
    pg("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    pg("ALTER TABLE t ADD a int DEFAULT 7")
    check(pg, ["VACUUM FULL t"], reloads=False)
    check(pg, ["ALTER TABLE t ADD b int DEFAULT 7", "ALTER TABLE t ALTER b TYPE int USING id"], reloads=True)


@pytest.mark.parametrize("members", ["TABLE t", "TABLES IN SCHEMA public", "ALL TABLES"])
def test_a_gap_in_a_publication_reloads_the_table_though_it_has_been_closed(pg, members):
    pg.needs(15)
    pg("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 0), (2, 0); CREATE SCHEMA away")
    pg.admin(f"CREATE PUBLICATION p FOR {members}")
    change, alter, options = (
        "UPDATE t SET v = v + 1 WHERE id = 1",
        "ALTER PUBLICATION p",
        {"publication": "p"},
    )
    harmless = [
        [change, "VACUUM FULL t"],
        "CREATE TABLE other (id int PRIMARY KEY)",
        "GRANT SELECT ON t TO PUBLIC",
    ]
    check(pg, harmless, reloads=False, options=options)
    everything = "publish = 'insert, update, delete, truncate'"
    cases = [[f"{alter} SET (publish = 'insert')", change, f"{alter} SET ({everything})"]]
    if members != "ALL TABLES":
        cases.append([f"{alter} DROP {members}", change, f"{alter} ADD {members}"])
    if members != "TABLE t":
        cases.append(["ALTER TABLE t SET UNLOGGED", change, "ALTER TABLE t SET LOGGED"])
    if "SCHEMA" in members:
        cases.append(
            [
                "ALTER TABLE t SET SCHEMA away",
                "UPDATE away.t SET v = 9",
                "ALTER TABLE away.t SET SCHEMA public",
            ]
        )
    check(pg, cases, reloads=True, options=options)


def test_a_type_that_spells_its_values_anew_reloads_the_table(pg):
    pg("""CREATE TYPE mood AS ENUM ('ok'); CREATE TYPE pair AS (n int, m mood);
          CREATE TABLE t (id int PRIMARY KEY, p pair); INSERT INTO t VALUES (1, (1, 'ok'))""")
    check(pg, ["ALTER TYPE mood ADD VALUE 'sad'", "ALTER TYPE pair RENAME ATTRIBUTE n TO x"], reloads=False)
    rename = "ALTER TYPE mood RENAME VALUE '{}' TO '{}'"
    cases = [
        rename.format("ok", "fine"),
        [rename.format("sad", "low"), "INSERT INTO t VALUES (2, (2, 'low'))", rename.format("low", "sad")],
        "ALTER TYPE pair ADD ATTRIBUTE more int",
        "ALTER TYPE pair DROP ATTRIBUTE x",
    ]
    check(pg, cases, reloads=True)
