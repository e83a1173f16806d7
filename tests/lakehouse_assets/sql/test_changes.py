"""INSERT, UPDATE, DELETE and MERGE."""

import datetime as dt
import os
import random
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

from lakehouse_assets.spark import writer
from lakehouse_assets.spark.actions import session_settings
from storage_core import CommitConflict, InvalidInput
from tests.support.seeds import seeds

KINDS = {
    "keyed": ("id, p", {"bucket": 2}),
    "moving": ("id", {}),
    "vectors": ("id, p", {"deletion-vectors.enabled": True}),
    "summing": ("id, p", {"merge-engine": "aggregation", "fields.v.aggregate-function": "sum"}),
    "first-row": ("id, p", {"merge-engine": "first-row"}),
    "keyless": ("", {}),
}


def rows_of(table):
    return sorted((tuple(row.values()) for row in table.read().to_pylist()), key=repr)


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_table_changes_as_duckdbs_does(sql, catalog, kind, seed):
    chance, (key, options) = random.Random(f"{kind}{seed}"), KINDS[kind]

    def some_rows(ids):
        values = {
            "v": [chance.choice([None, *range(9)]) for _ in ids],
            "s": [chance.choice([None, "a", "b"]) for _ in ids],
        }
        return pa.table({"id": ids, "p": [n % 3 for n in ids], **values})

    stored, offered = some_rows(list(range(24))), some_rows(chance.sample(range(36), 18))
    stored = stored if key else pa.concat_tables([stored, stored.slice(0, 9)])
    table = catalog.create_table(
        "db.t", stored.schema, primary_key=key.split(", ") if key else [], partition_by=["p"], options=options
    )
    table.write(stored)
    catalog.create_table("db.s", offered.schema).write(offered)
    oracle = duckdb.connect()
    oracle.execute("CREATE SCHEMA db; CREATE TABLE db.t AS FROM stored; CREATE TABLE db.s AS FROM offered")
    n, moves = chance.randint(2, 6), ", p = p + 1" if "p" not in key else ""
    for statement in [
        f"""MERGE INTO db.t AS t USING db.s AS o ON t.id = o.id
        WHEN MATCHED AND o.v > {n} THEN UPDATE SET v = t.v + o.v,
            s = CASE WHEN t.s = o.s THEN NULL ELSE 'x' END
        WHEN MATCHED AND t.s = 'a' THEN DELETE
        WHEN NOT MATCHED AND o.v < {n} THEN INSERT (p, id) VALUES (o.p, o.id)
        WHEN NOT MATCHED THEN INSERT VALUES (o.id, o.p, -1, o.s)
        WHEN NOT MATCHED BY SOURCE AND t.v < {n} THEN DELETE
        WHEN NOT MATCHED BY SOURCE AND t.p = 1 THEN UPDATE SET s = 'alone'""",
        f"UPDATE db.t SET v = NULL, s = CAST(v AS STRING){moves} WHERE p = 1 AND id > {n}",
        f"DELETE FROM db.t WHERE v <> {n} AND id NOT IN (SELECT id FROM db.s WHERE p = 0)",
    ]:
        ((count,),) = oracle.execute(statement).fetchall()
        ((snapshot, *counts),) = sql(statement)
        assert rows_of(table) == sorted(oracle.execute("FROM db.t").fetchall(), key=repr), statement
        assert (sum(counts), snapshot) == (count, table.latest_snapshot().id)
    assert table.verify().ok


def test_null_is_not_the_default(sql, catalog):
    sql(
        "CREATE TABLE db.t (id INT DEFAULT 9, d DATE DEFAULT '2024-01-02', x INT, PRIMARY KEY (id))"
        " TBLPROPERTIES ('merge-engine' = 'partial-update')"
    )
    sql(
        "INSERT INTO db.t (id, d) VALUES (1, '2024-01-05'), (2, NULL), (3, DEFAULT), (4, DEFAULT) AS v (a, b)"
    )
    sql("INSERT INTO db.t (id) VALUES (1), (2), (DEFAULT)")
    sql("UPDATE db.t SET d = NULL, x = DEFAULT WHERE id = 4")
    rows = catalog.table("db.t").read().to_pylist()
    assert {row["id"]: row["d"] and row["d"].day for row in rows} == {1: 5, 2: None, 3: 2, 4: None, 9: 2}


def test_inserts(sql, catalog, spark):
    sql("CREATE TABLE db.t (id INT, v STRING DEFAULT 'none', day DATE) PARTITIONED BY (day)")
    table = catalog.table("db.t")

    def after(statement):
        sql(statement)
        return sorted((row["id"], row["v"], row["day"].day) for row in table.read().to_pylist())

    assert sql("INSERT INTO db.t VALUES (1, 'a', '2024-01-01'), (2, DEFAULT, '2024-01-02')") == [(1, 2, 0, 0)]
    one, two = (1, "a", 1), (2, "none", 2)
    assert after("INSERT INTO db.t BY NAME SELECT DATE '2024-01-03' AS DAY, 3 AS id") == [
        one,
        two,
        (3, "none", 3),
    ]
    statement = (
        "WITH c AS (SELECT max(id) m FROM db.t) INSERT OVERWRITE db.t PARTITION (day = '2024-01-03')"
        " (v, id) SELECT 'm', m + 1 FROM c"
    )
    assert after(statement) == [one, two, (4, "m", 3)]
    assert after("INSERT INTO db.t REPLACE WHERE day > '2024-01-01' VALUES (5, 'r', '2024-01-02')") == [
        one,
        (5, "r", 2),
    ]
    with session_settings(spark, {"spark.sql.sources.partitionOverwriteMode": "dynamic"}):
        assert after("INSERT OVERWRITE db.t VALUES (6, 'd', '2024-01-02')") == [one, (6, "d", 2)]
    assert after("INSERT OVERWRITE TABLE db.t VALUES (7, 'o', '2024-01-02')") == [(7, "o", 2)]
    sql("CREATE TABLE db.c (PRIMARY KEY (k)) WITH (bucket = 2) AS SELECT id AS k, array(v) AS vs FROM db.t")
    assert (rows_of(catalog.table("db.c")), catalog.table("db.c").primary_key) == ([(7, ["o"])], ["k"])
    with pytest.raises(InvalidInput, match="part of the primary key"):
        sql("CREATE TABLE db.d (PRIMARY KEY (k)) AS SELECT CAST(NULL AS INT) AS k")
    assert not catalog.has_table("db.d")


def test_values_take_their_columns_types(sql, catalog):
    sql(
        "CREATE TABLE db.t (id BIGINT PRIMARY KEY, `a.b` DECIMAL(6, 2), at TIMESTAMP(3), s"
        " STRUCT<x: INT, y: STRUCT<z: DOUBLE>>,"
        " l ARRAY<STRUCT<n: BIGINT, m: STRING>>, m MAP<STRING, FLOAT>);"
        "INSERT INTO db.t VALUES (1, '10.05', '1969-01-02 03:04:05.678901', (1, struct(2)),"
        " array(named_struct('m', 1, 'n', 2)), map(1, 2));"
        "UPDATE db.t SET db.t.`a.b` = `a.b` * 1.1, s.y.z = s.x + db.t.id + 1"
    )
    moment = dt.datetime(1969, 1, 2, 3, 4, 5, 678000)
    assert rows_of(catalog.table("db.t")) == [
        (1, Decimal("11.06"), moment, {"x": 1, "y": {"z": 3.0}}, [{"n": 2, "m": "1"}], [("1", 2.0)])
    ]


def test_a_default_does_not_reach_rows_that_predate_it(sql, catalog):
    table = catalog.create_table("db.t", "id INT, v VARIANT")
    table.write(pa.table({"id": [1, 2, 3], "v": ['{"a": 1}', None, "2"]}))
    sql(
        """ALTER TABLE db.t ADD COLUMN d DATE DEFAULT '2024-01-02';
        MERGE INTO db.t USING VALUES (2), (3), (4) s (k) ON id = k
        WHEN MATCHED AND k = 2 THEN UPDATE SET id = 20
        WHEN MATCHED THEN UPDATE SET d = DEFAULT, v = parse_json('{"a": 3}')
        WHEN NOT MATCHED THEN INSERT (id) VALUES (k)"""
    )
    found = sql("SELECT id, v:a::int, day(d) FROM db.t ORDER BY id")
    assert found == [(1, 1, None), (3, 3, 2), (4, None, 2), (20, None, None)]


@pytest.fixture
def counters(catalog):
    table = catalog.create_table("db.t", "id INT, n INT", primary_key=["id"], options={"bucket": 2})
    table.write(pa.table({"id": [1, 2], "n": [0, 0]}))
    return table


def test_stars_and_a_source_that_is_random(sql, counters):
    statement = """MERGE INTO db.t USING (SELECT id AS ID, 7 AS n, 0 AS more FROM range(1500)
        WHERE id = 1 OR uuid() < 'e') s ON s.id = t.id
        WHEN MATCHED AND t.id < 2 THEN UPDATE SET * WHEN NOT MATCHED AND id > 2 THEN INSERT *"""
    ((_, inserted, updated, _),) = sql(statement)
    assert (updated, counters.count(), counters.count(where="n = 7")) == (1, inserted + 2, inserted + 1)
    assert inserted > 1000
    before = counters.latest_snapshot().id
    assert sql("UPDATE db.t SET n = 1 WHERE id < 0") == [(before, 0, 0, 0)]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (
            (
                "MERGE INTO db.t USING VALUES (1), (2), (2), (3) s (k) ON id = k WHEN MATCHED THEN"
                " UPDATE SET n = 1"
                " WHEN NOT MATCHED THEN INSERT VALUES (k, 1)"
            ),
            "2 rows of the MERGE's source match the row with id = 2",
        ),
        ("MERGE INTO db.t USING (SELECT 1 id) s ON t.id = s.id WHEN MATCHED THEN UPDATE SET *", "has no 'n'"),
        (
            "MERGE INTO db.t USING (SELECT 5 k) s ON id = k WHEN NOT MATCHED THEN INSERT VALUES (k, t.n)",
            "`t`.`n`",
        ),
        ("UPDATE db.t SET id = 1", "cannot change 'id'"),
        ("UPDATE db.t SET n = 3000000000", "column n is INT, which cannot hold the value 3000000000"),
        ("INSERT INTO db.t VALUES (1, 'x')", "cannot hold the value x"),
        ("INSERT INTO db.t VALUES (1, array(1))", "is INT, but the value is array<int>"),
        ("INSERT INTO db.t VALUES (1)", r"1 values a row for 2 columns \(id, n\)"),
    ],
)
def test_a_bad_change_commits_nothing(sql, spark, counters, statement, message):
    with (
        session_settings(spark, {"spark.sql.ansi.enabled": "false"}),
        pytest.raises(InvalidInput, match=message),
    ):
        sql(statement)
    assert [snapshot.id for snapshot in counters.snapshots()] == [1]


def test_a_keyless_row_may_not_be_matched_twice_either(sql, catalog):
    catalog.create_table("db.t", "id INT").write(pa.table({"id": [1, 1]}))
    with pytest.raises(InvalidInput, match="2 rows of the MERGE's source match one row"):
        sql("MERGE INTO db.t USING VALUES (1), (1) s (k) ON id = k WHEN MATCHED THEN DELETE")


def test_sequence_fields_and_changelogs(sql, catalog):
    options = {"sequence.field": "ver", "changelog-producer": "input"}
    table = catalog.create_table("db.t", "id INT, ver INT, v STRING", primary_key=["id"], options=options)
    table.write(pa.table({"id": [1], "ver": [5], "v": ["a"]}))
    with pytest.raises(InvalidInput, match="would set back ver"):
        sql("UPDATE db.t SET ver = 4")
    sql("UPDATE db.t SET v = 'b'; DELETE FROM db.t")
    logged = table.changelog(1).select(["_row_kind", "v"]).to_pylist()
    assert [tuple(row.values()) for row in logged] == [("-U", "a"), ("+U", "b"), ("-D", "b")]
    assert table.count() == 0


INCREMENT = """MERGE INTO db.t USING (SELECT explode(:ids) AS id) s ON t.id = s.id
    WHEN MATCHED THEN UPDATE SET n = n + 1 WHEN NOT MATCHED THEN INSERT VALUES (id, 1)"""


@pytest.mark.parametrize(
    ("intruder", "attempts", "rows"), [(1, 2, [(1, 11), (2, 0)]), (2, 1, [(1, 1), (2, 10)])]
)
def test_a_statement_is_run_again_only_if_its_rows_changed(
    sql, counters, monkeypatch, intruder, attempts, rows
):
    stage, calls = writer.stage, []

    def stage_and_intrude(*arguments):
        if not calls:
            counters.write(pa.table({"id": [intruder], "n": [10]}))
        calls.append(1)
        return stage(*arguments)

    monkeypatch.setattr(writer, "stage", stage_and_intrude)
    sql(INCREMENT, {"ids": [1]})
    assert (len(calls), rows_of(counters)) == (attempts, rows)
    assert not counters.remove_orphan_files(older_than=dt.timedelta(0), dry_run=True).files
    if attempts > 1:
        calls.clear()
        counters.alter(options={"commit.max-retries": 0})
        with pytest.raises(CommitConflict, match="each of 1 attempts"):
            sql("UPDATE db.t SET n = 0")


def test_concurrent_merges_lose_no_increment(sql, counters):
    each = int(os.environ.get("LAKEHOUSE_TEST_MERGES", "2"))

    def increment(_):
        for _ in range(each):
            sql(INCREMENT, {"ids": [1, 2, 3]})

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(increment, range(3)))
    assert rows_of(counters) == [(1, 3 * each), (2, 3 * each), (3, 3 * each)]
