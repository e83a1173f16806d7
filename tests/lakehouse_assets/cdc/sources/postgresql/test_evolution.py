"""DDL, which PostgreSQL does not log."""

import itertools
import random

import pytest

from lakehouse_assets.cdc import TableSpec
from lakehouse_assets.cdc.sink.databases.mirror import Mirror
from lakehouse_assets.cdc.sources.postgresql import select
from tests.support.postgresql import reloaded
from tests.support.seeds import seeds

TABLE = """CREATE TYPE mood AS ENUM ('ok');
           CREATE TABLE t (id int PRIMARY KEY, a int, b varchar(5), c numeric(5, 2), m mood);
           INSERT INTO t SELECT n, n, 'b' || n, n + 0.25, 'ok' FROM generate_series(1, 6) n"""
TOUCH = "UPDATE t SET id = id WHERE id = 1"


class Interrupted(BaseException):
    pass


@pytest.fixture
def synced(pg):
    pg(TABLE)
    pg.sync()
    return pg


@pytest.mark.parametrize("touch", [TOUCH, ""], ids=["with changes around it", "with none"])
def test_ddl_that_needs_no_reload(synced, touch):
    pg = synced
    for statements, changes in [
        ("ALTER TABLE t ADD d text", ["added d STRING"]),
        ("ALTER TABLE t ALTER c TYPE numeric(9, 2)", ["widened c from DECIMAL(5, 2) to DECIMAL(9, 2)"]),
        ("ALTER TABLE t ALTER b TYPE text; ALTER TYPE mood ADD VALUE 'sad'", []),
        ("ALTER TABLE t RENAME a TO x", ["renamed a to x"]),
        ("ALTER TABLE t RENAME b TO t; ALTER TABLE t RENAME d TO b; ALTER TABLE t RENAME t TO d", None),
        ("VACUUM FULL t", []),
        ("ALTER TABLE t ALTER c SET DEFAULT 1", []),
        ("ALTER TABLE t DROP x", [f"stopped filling x, which {pg.name}.public.t no longer gives"]),
        (
            "ALTER TABLE t ADD x text",
            ["renamed x to x_old, since another column takes its name", "added x STRING"],
        ),
    ]:
        for statement in (touch, statements, touch):
            pg(statement)
        result = pg.sync()["t"]
        assert not reloaded(result), statements
        assert changes is None or list(result.schema_changes) == changes
        pg.assert_mirrored("t")
    assert pg.rows("t", ["x_old"])[1:] == [{"x_old": n} for n in range(2, 7)]


@pytest.mark.parametrize("touch", [TOUCH, ""], ids=["with changes around it", "with none"])
def test_ddl_that_changes_rows_unlogged_reloads_the_table(synced, touch):
    pg = synced
    for statements in [
        "ALTER TABLE t ADD d int DEFAULT 7; ALTER TABLE t ALTER d DROP DEFAULT",
        "ALTER TABLE t ADD e serial",
        "ALTER TABLE t ALTER c TYPE numeric(5, 1)",
        "ALTER TABLE t ALTER a TYPE int USING a * 100",
        "ALTER TABLE t ALTER a TYPE bigint USING a + 1",
        "ALTER TABLE t ALTER a TYPE bigint USING a + 1; ALTER TABLE t RENAME a TO x",
        "ALTER TABLE t ALTER c TYPE numeric(9, 3) USING c / 8",
        "ALTER TABLE t ALTER id TYPE int USING CASE id WHEN 6 THEN 7 ELSE id END",
        "ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'",
        "ALTER TABLE t DROP e; ALTER TABLE t ADD e int",
        "ALTER TABLE t DROP e; ALTER TABLE t ADD e int; UPDATE t SET e = 1; ALTER TABLE t RENAME e TO f",
        """CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u SELECT * FROM t WHERE id < 5;
           ALTER TABLE t RENAME TO old; ALTER TABLE u RENAME TO t""",
    ]:
        for statement in (touch, statements, touch):
            pg(statement)
        assert reloaded(pg.sync({"t": TableSpec()})["t"]), statements
        pg.assert_mirrored("t")


def test_a_backlog_with_several_renames_survives_a_crash_between_altering_and_committing(synced, monkeypatch):
    pg = synced
    for statements in ("RENAME a TO x", "RENAME b TO a", "ADD b int", "RENAME x TO y"):
        pg(f"ALTER TABLE t {statements}; {TOUCH}")
    pg("UPDATE t SET b = 5 WHERE id = 2")

    def crash(*_, **__):
        raise Interrupted

    with monkeypatch.context() as patch, pytest.raises(Interrupted):  # noqa: PT012
        patch.setattr(Mirror, "commit", crash)
        pg.sync()
    assert not reloaded(pg.sync()["t"])
    pg.assert_mirrored("t")


def test_a_column_of_another_type_is_replaced(synced):
    pg = synced
    pg("ALTER TABLE t ALTER a TYPE text")
    assert "replaced a INT by STRING" in pg.sync()["t"].schema_changes
    assert pg.rows("t") == pg.source_rows("t")
    assert pg.catalog.table("ods.t").branches() == []


def test_a_key_column_keeps_its_name_and_is_widened(synced):
    pg = synced
    pg.catalog.table("ods.t").create_tag("before")
    pg("ALTER TABLE t RENAME id TO key; ALTER TABLE t ALTER key TYPE bigint; DELETE FROM t WHERE key > 1")
    assert any("a key column cannot be renamed" in it for it in pg.sync()["t"].warnings)
    pg("INSERT INTO t VALUES (5000000000)")
    pg.sync()
    assert pg.rows("t") == pg.source_rows("t", "key AS id, a, b, c, m")
    assert pg.catalog.table("ods.t").count(tag="before") == 6


def test_a_new_primary_key_stops_the_table_before_rows_are_confused(synced):
    pg = synced
    before = pg.rows("t")
    pg("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, a); INSERT INTO t VALUES (1, 2)")
    assert "is now (id, a), and the table's is (id)" in str(pg.attempt()["t"].error)
    assert pg.rows("t") == before


def test_renaming_an_excluded_column_does_not_let_it_in(pg):
    pg(TABLE)
    pg.sync({"t": TableSpec(exclude_columns="b")})
    pg(f"ALTER TABLE t RENAME b TO secret; {TOUCH}")
    for reload in ((), "t"):
        result = pg.attempt({"t": TableSpec(exclude_columns="b")}, reload=reload)["t"]
        assert "'b' is gone, and 'secret' has taken its place" in str(result.error)
    pg.sync({"t": TableSpec(exclude_columns="secret")})
    assert pg.catalog.table("ods.t").schema.names == ["id", "a", "c", "m"]


def test_a_dropped_table_keeps_its_last_rows_and_holds_no_log(synced):
    pg = synced
    pg("DELETE FROM t WHERE id > 1")
    last = pg.source_rows("t")
    pg("DROP TABLE t; DROP TYPE mood")
    assert "source table is gone" in pg.sync()["t"].warnings[0]
    assert "source table is gone" in str(pg.attempt({"t": TableSpec()})["t"].error)
    assert pg.rows("t") == last
    assert pg.unacknowledged_bytes() < 1000
    pg(TABLE)
    pg.sync()
    pg.assert_mirrored("t")


@pytest.mark.parametrize(
    ("statements", "restarts"),
    [
        ("ALTER TABLE t ADD d int; UPDATE t SET d = id", False),
        ("ALTER TABLE t RENAME b TO x; ALTER TABLE t RENAME m TO b; ALTER TABLE t RENAME x TO m", True),
        ("ALTER TABLE t DROP b", True),
        ("TRUNCATE t; INSERT INTO t VALUES (1), (6)", False),
    ],
)
def test_ddl_during_a_load(pg, monkeypatch, statements, restarts):
    pg(TABLE)
    real, calls = select.read, []

    def read(*arguments):
        calls.append(arguments)
        pg(statements if len(calls) == 2 else "")
        return real(*arguments)

    monkeypatch.setattr(select, "read", read)
    assert reloaded(pg.sync(options={"chunk_rows": 2, "connections": 1})["t"]) == restarts
    pg.assert_mirrored("t")


@pytest.mark.parametrize("seed", seeds(1))
def test_any_backlog_of_ddl_over_a_few_names_gives_the_sources_rows(pg, seed):
    rng, names, counter = random.Random(seed), ["a", "b"], itertools.count()
    pg("CREATE TABLE t (id int PRIMARY KEY, a int, b int)")
    pg("INSERT INTO t SELECT n, n, -n FROM generate_series(1, 6) n")
    pg.sync()
    reloads = []
    for _ in range(20):
        history = []
        for _ in range(rng.randint(1, 4)):
            old, new = rng.choice(names), rng.choice(sorted(set("abcde") - set(names)))
            kind = rng.choice(["RENAME", *["ADD"] * (len(names) < 4), *["DROP"] * (len(names) > 1)])
            names = [it for it in names if it != old or kind == "ADD"] + [new] * (kind != "DROP")
            what = {"RENAME": f"{old} TO {new}", "ADD": f"{new} int", "DROP": old}[kind]
            history.append(f"ALTER TABLE t {kind} {what}")
            if rng.random() < 0.6:
                history.append(
                    f"UPDATE t SET {rng.choice(names)} = {next(counter)} WHERE id = {rng.randint(1, 6)}"
                )
        for statement in history:
            pg(statement)
        reloads.append(reloaded(pg.sync()["t"]))
        assert pg.rows("t", ["id", *names]) == pg.source_rows("t ORDER BY id"), history
    assert not all(reloads)
