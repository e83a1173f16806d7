"""Each value comes out the same from the load and from the log, and as written here."""

import math
import random
import sys
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from lakehouse_assets import cdc
from lakehouse_assets.cdc import TableSpec
from lakehouse_assets.cdc.changes.unfit import text_column
from lakehouse_assets.cdc.sink.databases.mirror import Mirror
from lakehouse_assets.cdc.sources.postgresql import catalog, database, pgoutput
from storage_core import variant
from storage_core.engine import definition
from tests.support.postgresql import reloaded
from tests.support.seeds import seeds

ZONED = "TIMESTAMP(6) WITH LOCAL TIME ZONE"
NUMBER = "DECIMAL(38, 18)"
# PostgreSQL's type, a literal, our type, our value
CASES = [
    ("boolean", "'f'", "BOOLEAN", False),
    ("smallint", "-32768", "SMALLINT", -32768),
    ("integer", "2147483647", "INT", 2**31 - 1),
    ("bigint", "-9223372036854775808", "BIGINT", -(2**63)),
    ("oid", "4294967295", "BIGINT", 2**32 - 1),
    ("real", "16777215", "FLOAT", 16777215.0),
    ("real", "'-Infinity'", "FLOAT", -math.inf),
    ("float8", "0.1::float8 + 0.2", "DOUBLE", 0.1 + 0.2),
    ("float8", "'5e-324'", "DOUBLE", 5e-324),
    ("numeric(38, 10)", f"-{'9' * 28}.{'9' * 10}", "DECIMAL(38, 10)", Decimal(f"-{'9' * 28}.{'9' * 10}")),
    ("numeric(38, 38)", f"0.{'9' * 38}", "DECIMAL(38, 38)", Decimal(f"0.{'9' * 38}")),
    ("numeric(39, 0)", "9" * 38, "DECIMAL(38, 0)", Decimal("9" * 38)),
    ("numeric(65, 30)", "1.5", NUMBER, Decimal("1.5")),
    ("numeric", "1.50", NUMBER, Decimal("1.5")),
    ("numeric", f"-{'9' * 20}.{'9' * 18}{'0' * 30}", NUMBER, Decimal(f"-{'9' * 20}.{'9' * 18}")),
    ("amount[]", "'{10,9.5}'", f"ARRAY<{NUMBER}>", [10, Decimal("9.5")]),
    ("price", "7.9", "DECIMAL(6, 2)", Decimal("7.90")),
    ("money", "1234.5", "STRING", "$1,234.50"),
    ("text", "''", "STRING", ""),
    ("text", r"E'\uFEFFa,\"\"b\"\"\r\n\\.\n\\N 😀'", "STRING", '\ufeffa,""b""\r\n\\.\n\\N 😀'),
    ("text", "'NULL'", "STRING", "NULL"),
    ("char(4)", "' a'", "STRING", " a"),
    ("varchar(3)", "'a '", "STRING", "a "),
    ("code[]", "'{a,NULL,\" \"}'", "ARRAY<STRING>", ["a", None, ""]),
    ("bytea", r"'\x00ff5c'", "BYTES", b"\x00\xff\\"),
    ("bytea", "''", "BYTES", b""),
    ("date", "'0001-02-03'", "DATE", date(1, 2, 3)),
    ("date", "'9999-12-31'", "DATE", date.max),
    ("timestamp", "'2024-01-01 08:00:00.000001'", "TIMESTAMP(6)", datetime(2024, 1, 1, 8, 0, 0, 1)),
    ("timestamp(0)", "'0001-01-01'", "TIMESTAMP(6)", datetime(1, 1, 1)),
    ("timestamptz", "'2024-01-01 08:00+08'", ZONED, datetime(2024, 1, 1, tzinfo=UTC)),
    ("timestamptz", "'9999-12-31 23:59:59.999999Z'", ZONED, datetime.max.replace(tzinfo=UTC)),
    ("time", "'24:00'", "STRING", "24:00:00"),
    ("timetz", "'10:00:00.5+05:30'", "STRING", "10:00:00.5+05:30"),
    ("interval", "'1 month -2 days 3.5 s'", "STRING", "P1M-2DT3.5S"),
    ("uuid", "'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'", "STRING", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
    ("json", """'{"a":  1.10}'""", "STRING", '{"a":  1.10}'),
    ("jsonb", "'null'", "STRING", "null"),
    ("inet", "'10.0.0.1'", "STRING", "10.0.0.1"),
    ("bit(5)", "B'00101'", "STRING", "00101"),
    ("mood", "'ok'", "STRING", "ok"),
    ("int4range", "'[1,3]'", "STRING", "[1,4)"),
    ("pair", "(1, 'a b')", "STRING", '(1,"a b")'),
    ("box[]", "'{(1,1),(0,0);(2,2),(0,0)}'", "STRING", "{(1,1),(0,0);(2,2),(0,0)}"),
    ("int[]", "'{1,NULL}'", "ARRAY<INT>", [1, None]),
    ("int[]", "'{}'", "ARRAY<INT>", []),
    (
        "text[]",
        """ARRAY['NULL', NULL, '', 'a,"b"\\', '{}']""",
        "ARRAY<STRING>",
        ["NULL", None, "", 'a,"b"\\', "{}"],
    ),
    ("bytea[]", r"ARRAY['\x01'::bytea, NULL, '']", "ARRAY<BYTES>", [b"\x01", None, b""]),
    ("price[]", "'{1.5}'", "ARRAY<DECIMAL(6, 2)>", [Decimal("1.50")]),
    ("mood[]", "'{ok}'", "ARRAY<STRING>", ["ok"]),
    ("timestamptz[]", "'{2024-01-01 00:00Z}'", f"ARRAY<{ZONED}>", [datetime(2024, 1, 1, tzinfo=UTC)]),
]


def test_every_type_from_the_load_and_from_the_log(pg):
    cases = list(CASES)
    if pg.admin.connection.info.server_version >= 150_000:
        cases.append(("numeric(2, -3)", "12345", "DECIMAL(5, 0)", Decimal(12000)))
        cases.append(("numeric(2, 4)", "0.0012", "DECIMAL(4, 4)", Decimal("0.0012")))
    names = [f"c{at}" for at in range(len(cases))]
    pg("CREATE TYPE mood AS ENUM ('ok'); CREATE TYPE pair AS (n int, t text)")
    pg("CREATE DOMAIN price AS numeric(6, 2); CREATE DOMAIN amount AS numeric")
    pg("CREATE DOMAIN code AS char(3)")
    pg(f"CREATE TABLE t (id int PRIMARY KEY, {', '.join(f'c{at} {it[0]}' for at, it in enumerate(cases))})")
    for first in (1, 3):
        pg(f"INSERT INTO t VALUES ({first}, {', '.join(it[1] for it in cases)})")
        pg(f"INSERT INTO t VALUES ({first + 1})")
        pg.sync()
    fields = definition(pg.catalog.table("ods.t")).fields[1:]
    assert [str(field.type) for field in fields] == [it[2] for it in cases]
    full, empty = {name: it[3] for name, it in zip(names, cases, strict=True)}, dict.fromkeys(names)
    assert pg.rows("t", names) == [full, empty, full, empty]


@pytest.mark.parametrize("seed", seeds(1))
def test_awkward_text_and_floats(pg, seed):
    rng = random.Random(seed)
    pg("CREATE TABLE t (id text PRIMARY KEY, words text[], blobs bytea[], f float8)")

    def word():
        return rng.choice(
            [None, "NULL", *["".join(rng.choices("a,\"\\{} \n\r'ésbq", k=rng.randrange(5)))] * 6]
        )

    for half in "ab":
        for number in range(150):
            words, blobs = (
                [word() for _ in range(rng.randrange(4))],
                [rng.randbytes(n) for n in range(number % 3)],
            )
            row = (
                f"{word()}{half}{number}",
                rng.choice([None, words, words]),
                blobs,
                rng.random() * 10 ** (number - 75),
            )
            pg("INSERT INTO t VALUES (%s, %s::text[], %s::bytea[], %s)", *row)
        pg.sync(options={"chunk_rows": 20})
    pg.assert_mirrored("t")


UNFIT = [
    ("numeric(5, 2)", "NaN", "1.5"),
    ("numeric", "-Infinity", "1.5"),
    ("numeric", "1" + "0" * 20, "1" + "0" * 19),
    ("numeric", str(2**128 + 1), "0"),
    ("numeric", "0.33333333333333333333", "0.333333333333333333"),
    ("numeric(78, 0)", str(2**256), "7"),
    ("numeric[]", "{1,NaN}", "{1,NULL}"),
    ("int[]", "{{1,2},{3,4}}", "{}"),
    ("text[]", "[0:1]={a,b}", '{"{a}"}'),
    ("date", "12345-01-01", "9999-12-31"),
    ("date", "infinity", "2024-01-01"),
    ("date[]", "{2024-01-01,-infinity}", "{2024-01-01}"),
    ("timestamp", "0044-03-15 00:00:00 BC", "0044-03-15"),
    ("timestamptz", "10000-01-01 00:00:00+00", "2024-01-01"),
]


@pytest.mark.parametrize("loaded", [True, False], ids=["from the load", "from the log"])
def test_a_value_that_its_column_cannot_hold_is_null_with_its_text_beside_it(pg, loaded):
    names = [f"c{at}" for at in range(len(UNFIT))]
    besides = [text_column(name) for name in names]
    pg(f"CREATE TABLE t (id int PRIMARY KEY, {', '.join(f'c{at} {it[0]}' for at, it in enumerate(UNFIT))})")
    if not loaded:
        pg.sync()
    for key, part in ((1, 1), (2, 2), (3, 1)):
        pg(f"INSERT INTO t VALUES ({key}, {', '.join(repr(it[part]) for it in UNFIT)})")
    pg.sync()
    (fit,) = pg.source_rows("t WHERE id = 2", ", ".join(names))
    texts = dict(zip(besides, (it[1] for it in UNFIT), strict=True))
    unfit, fit = dict.fromkeys(names) | texts, fit | dict.fromkeys(besides)
    assert pg.rows("t", names + besides) == [unfit, fit, unfit]
    pg("DELETE FROM t WHERE id = 1; UPDATE t SET id = 1 WHERE id = 2; UPDATE t SET id = 4 WHERE id = 3")
    pg.sync()
    assert pg.rows("t", names + besides) == [fit, unfit]
    assert cdc.reconcile(pg.catalog, pg.url(), "ods", {"t": TableSpec()})["t"].matches


def test_the_text_of_a_large_unfit_value_stays_when_an_update_leaves_it_out(pg):
    pg("""CREATE TABLE t (id int PRIMARY KEY, n int, v int[]); ALTER TABLE t ALTER v SET STORAGE EXTERNAL;
          INSERT INTO t VALUES (1, 0, array_fill(7, ARRAY[50, 50]))""")
    pg.sync()
    pg("UPDATE t SET n = 1")
    pg.sync()
    assert pg.rows("t") == pg.source_rows("t", f"id, n, NULL AS v, v::text AS {text_column('v')}")


def test_a_key_that_its_column_cannot_hold_stops_the_table_until_it_is_declared_text(pg):
    pg("CREATE TABLE t (id numeric PRIMARY KEY); INSERT INTO t VALUES (1)")
    pg.sync()
    pg("INSERT INTO t VALUES (1e30)")
    error = str(pg.attempt()["t"].error)
    assert "drop the table and declare the column as STRING" in error
    pg.catalog.drop_table("ods.t")
    pg.sync({"t": TableSpec(columns={"id": "STRING"})})
    pg.assert_mirrored("t", "(SELECT id::text FROM t) texts")


def test_a_key_of_more_than_38_digits_is_text(pg):
    pg("CREATE TABLE t (id numeric(78, 0) PRIMARY KEY)")
    for key in (2**256, 7):
        pg(f"INSERT INTO t VALUES ({key})")
        assert not reloaded(pg.sync()["t"])
    pg.assert_mirrored("t", "(SELECT id::text FROM t) texts")


def test_a_column_that_is_declared_text_keeps_every_value(pg):
    pg("CREATE TABLE t (id int PRIMARY KEY, v numeric); INSERT INTO t VALUES (1, 'NaN'), (2, 1.50)")
    pg.sync({"t": TableSpec(columns={"v": "STRING"})})
    assert pg.rows("t") == [{"id": 1, "v": "NaN"}, {"id": 2, "v": "1.50"}]


def test_keys_of_numeric_and_char_are_equal_where_the_source_finds_them_so(pg):
    pg("CREATE TABLE t (n numeric, c char(5), v int, PRIMARY KEY (n, c))")
    pg("INSERT INTO t SELECT n, 'a', 0 FROM generate_series(1, 12) n")
    pg.sync(options={"chunk_rows": 5})
    pg("UPDATE t SET n = n * 1.00, v = 1 WHERE n < 4; DELETE FROM t WHERE n = 10")
    pg.sync()
    assert pg.rows("t") == pg.source_rows("t ORDER BY n", "n, c::text, v")


def test_a_table_of_release_0_1_keeps_its_text_and_padding_until_a_reload_is_asked_for(pg, monkeypatch):
    pg("CREATE TABLE t (id char(3) PRIMARY KEY, n numeric, ns numeric[])")
    pg("INSERT INTO t VALUES ('a', 1.50, '{2}')")
    with monkeypatch.context() as patch:
        patch.setattr(catalog, "_PLAIN_NUMERIC", "STRING")
        patch.setattr(catalog, "_versions", lambda *_: {})
        for mark in ("NUMBER", "UNPADDED"):
            patch.setattr(catalog, mark, "")
        for module in (database, pgoutput):
            patch.setattr(module, "position_of", lambda lsn, *_: f"{lsn:016X}")
        pg.sync()
    for statements, reloads in [
        ("INSERT INTO t VALUES ('b', 'NaN', '{}')", False),
        ("ALTER TABLE t RENAME ns TO more; ALTER TABLE t ADD new numeric; UPDATE t SET new = 3", False),
        ("ALTER TABLE t ADD filled int DEFAULT 1", True),
        ("DELETE FROM t WHERE id = 'b'", False),
    ]:
        pg(statements)
        assert reloaded(pg.sync()["t"]) == reloads
        assert pg.rows("t", ["id", "n"]) == pg.source_rows("t", "id, n::text")
    assert pg.rows("t") == [{"id": "a  ", "n": "1.50", "more": ["2"], "new": 3, "filled": 1}]
    assert not cdc.poll(pg.catalog, pg.url(), "ods", {"t": TableSpec()})
    pg.sync(reload="t")
    assert pg.rows("t") == [{"id": "a", "n": Decimal("1.5"), "more": [2], "new": 3, "filled": 1}]


def test_bad_changes_go_to_the_rejects_table_once_despite_a_crash(pg, monkeypatch):
    pg("CREATE TABLE t (id int PRIMARY KEY, v text)")
    tables = {"t": TableSpec(columns={"v": "INT"})}
    pg.sync(tables)
    table = pg.catalog.table("ods.t")
    pg("INSERT INTO t SELECT n, CASE n % 5 WHEN 3 THEN 'NaN' ELSE '1' END FROM generate_series(1, 9) n")
    pg("INSERT INTO t VALUES (10, 'NaN')")
    with monkeypatch.context() as patch:
        patch.setattr(Mirror, "commit", lambda *_, **__: sys.exit())
        with pytest.raises(SystemExit):
            pg.sync(tables, rejects="audit.rejects")
    pg("INSERT INTO t VALUES (11, 'NaN')")
    result = pg.sync(tables, rejects="audit.rejects")["t"]
    assert (result.rows, result.rejected) == (7, 1)
    assert table.count() == 7
    rejected = pg.catalog.table("audit.rejects").read().to_pylist()
    assert sorted(row["place"].split(" of ")[0] for row in rejected) == [f"change {n}" for n in (1, 1, 3, 8)]
    assert all("NaN" in row["reason"] and "NaN" in row["message"] for row in rejected)


def test_a_declared_type_converts_without_rounding(pg):
    pg("CREATE TABLE t (id int PRIMARY KEY, v numeric); INSERT INTO t VALUES (1, 1.5)")
    tables = {"t": TableSpec(columns={"id": "BIGINT", "v": "DECIMAL(10, 2)"})}
    pg.sync(tables)
    pg("INSERT INTO t VALUES (2, 12345678.25)")
    pg.sync(tables)
    pg.assert_mirrored("t")
    pg("INSERT INTO t VALUES (3, 0.125)")
    pg.sync(tables)
    assert pg.rows("t")[2] == {"id": 3, "v": None, text_column("v"): "0.125"}


def test_json_can_be_declared_variant(pg):
    pg("""CREATE TABLE t (id int PRIMARY KEY, v jsonb); ALTER TABLE t ALTER v SET STORAGE EXTERNAL;
          INSERT INTO t VALUES (1, jsonb_build_object('a', repeat('x', 5000))), (2, NULL)""")
    tables = {"t": TableSpec(columns={"v": "VARIANT"})}
    pg.sync(tables)
    pg("UPDATE t SET id = id + 10; INSERT INTO t VALUES (13, '[1.5]')")
    pg.sync(tables)
    texts = variant.to_json(pg.catalog.table("ods.t").read()["v"]).to_pylist()
    assert texts == [f'{{"a":"{"x" * 5000}"}}', None, "[1.5]"]


def test_names_stay_text(pg):
    pg(
        """CREATE SCHEMA "o'; --"; CREATE TABLE "o'; --"."a%s ""b" ("k%s"""
        '''""" int PRIMARY KEY, "select" text)'''
    )
    table = '''"o'; --"."a%s ""b"'''
    pg(f"INSERT INTO {table} SELECT n, 'x' FROM generate_series(1, 5) n")
    tables = {"t": TableSpec(source="*.a*")}
    pg.sync(tables, options={"chunk_rows": 2})
    pg(f"UPDATE {table} SET \"select\" = 'y'")
    pg.sync(tables)
    pg.assert_mirrored("t", table)
    pg('CREATE TABLE twins (id int PRIMARY KEY, a int, "A" int)')
    assert "differ only in letter case" in str(pg.attempt({"twins": TableSpec()})["twins"].error)
