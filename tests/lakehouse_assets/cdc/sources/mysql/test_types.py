"""Each type gives the right value, and the same from the full load as from the log."""

import json
import random
import struct
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from lakehouse_assets.cdc.sources.database import Reading
from storage_core.types.datatypes import STRING
from tests.support.seeds import seeds
from tests.support.source_logs import Watcher, loaded, opened

MANY = ",".join(f"'m{n}'" for n in range(64))
LAST = datetime(9999, 12, 31, 23, 59, 59, 999999)
NINES = "9" * 35 + "." + "9" * 30
# MySQL's type, ours, and literals with the values that they must give.
CASES = [
    ("TINYINT(1)", "TINYINT", {"-128": -128, "2": 2}),
    ("TINYINT UNSIGNED", "SMALLINT", {"255": 255}),
    ("YEAR", "SMALLINT", {"0": 0, "1901": 1901, "2155": 2155}),
    ("SMALLINT", "SMALLINT", {"-32768": -32768}),
    ("SMALLINT UNSIGNED", "INT", {"65535": 65535}),
    ("BIT(1)", "BOOLEAN", {"1": True, "0": False}),
    ("MEDIUMINT", "INT", {"-8388608": -8388608, "8388607": 8388607}),
    ("MEDIUMINT UNSIGNED", "INT", {"16777215": 16777215}),
    ("INT", "INT", {"-2147483648": -(2**31)}),
    ("INT(12) ZEROFILL", "BIGINT", {"4294967295": 2**32 - 1, "7": 7}),
    ("BIGINT", "BIGINT", {"-9223372036854775808": -(2**63)}),
    ("BIGINT UNSIGNED", "DECIMAL(20, 0)", {"18446744073709551615": Decimal(2**64 - 1)}),
    ("BIT(13)", "BIGINT", {"b'1000000000101'": 4101}),
    ("BIT(64)", "DECIMAL(20, 0)", {"18446744073709551614": Decimal(2**64 - 2)}),
    ("DECIMAL(10,2)", "DECIMAL(10, 2)", {"7.90": Decimal("7.90"), "-0.01": Decimal("-0.01")}),
    ("DECIMAL(38,10)", "DECIMAL(38, 10)", {f"-{NINES[7:46]}": Decimal(f"-{NINES[7:46]}")}),
    ("DECIMAL(65,30)", "DECIMAL(38, 18)", {NINES: None, "-0.5": Decimal("-0.5"), "1e-19": None}),
    ("DECIMAL(40,0) ZEROFILL", "DECIMAL(38, 0)", {"12": 12, "0": 0, "1e38": None}),
    ("FLOAT", "FLOAT", {"3.14": 3.140000104904175, "16777215": 16777215.0, "1e-45": 1.401298464324817e-45}),
    ("DOUBLE", "DOUBLE", {"0.1e0 + 0.2e0": 0.30000000000000004, "-1.7e308": -1.7e308}),
    ("FLOAT(7,2)", "FLOAT", {"1.1": 1.100000023841858}),
    ("DATE", "DATE", {"'1000-01-01'": date(1000, 1, 1), "'9999-12-31'": date.max, "'0000-00-00'": None}),
    ("DATE", "DATE", {"'2020-00-00'": None, "'2023-02-29'": None, "'2024-02-29'": date(2024, 2, 29)}),
    ("DATETIME", "TIMESTAMP(0)", {"'2024-01-01 08:00'": datetime(2024, 1, 1, 8), "'0000-00-00'": None}),
    ("DATETIME(1)", "TIMESTAMP(1)", {"'1969-12-31 23:59:59.9'": datetime(1969, 12, 31, 23, 59, 59, 900000)}),
    ("DATETIME(6)", "TIMESTAMP(6)", {"'9999-12-31 23:59:59.999999'": LAST, "'2020-01-00'": None}),
    (
        "TIMESTAMP(4) NULL",
        "TIMESTAMP(4) WITH LOCAL TIME ZONE",
        {"'2024-01-01 08:00:00.1234'": datetime(2024, 1, 1, 0, 0, 0, 123400, UTC), "'0000-00-00'": None},
    ),
    ("TIME", "STRING", {"'-838:59:59'": "-838:59:59", "'1:02:03'": "01:02:03", "0": "00:00:00"}),
    ("TIME(1)", "STRING", {"'-00:00:00.1'": "-00:00:00.1", "'100:00:00.9'": "100:00:00.9"}),
    ("TIME(6)", "STRING", {"'-12:00:01.000001'": "-12:00:01.000001"}),
    ("CHAR(4)", "STRING", {"'a  '": "a", "''": ""}),
    ("POINT", "BYTES", {"POINT(1, 2)": struct.pack("<IBIdd", 0, 1, 1, 1, 2)}),
    ("CHAR(255)", "STRING", {"REPEAT('😀', 255)": "😀" * 255}),
    ("VARCHAR(9) CHARSET latin1", "STRING", {"'é€ '": "é€ ", "X'81'": "\x81", "'plain'": "plain"}),
    ("VARCHAR(300) CHARSET gbk", "STRING", {"'中文'": "中文"}),
    ("TINYTEXT CHARSET sjis", "STRING", {"'表示'": "表示"}),
    ("CHAR(3) CHARSET utf16", "STRING", {"'a😀'": "a😀", "'b'": "b"}),
    ("LONGTEXT", "STRING", {"REPEAT('x', 70000)": "x" * 70000, r"'a\0b'": "a\0b"}),
    ("TEXT", "STRING", {"REPEAT('y', 251)": "y" * 251, "REPEAT('y', 250)": "y" * 250}),
    ("BINARY(4)", "BYTES", {"X'61000000'": b"a\0\0\0", "X'20'": b" \0\0\0", "''": b"\0\0\0\0"}),
    ("VARBINARY(4)", "BYTES", {"X'FF00'": b"\xff\0"}),
    ("MEDIUMBLOB", "BYTES", {"X'FB'": b"\xfb", "''": b""}),
    ("ENUM('a','é','it''s') CHARSET latin1", "STRING", {"'é'": "é", "3": "it's", "'typo'": ""}),
    ("SET('z','a','😀')", "STRING", {"'a,z'": "z,a", "''": "", "4": "😀"}),
    (f"SET({MANY})", "STRING", {"'m63,m0'": "m0,m63"}),
    ("JSON", "STRING", {"'null'": "null", """'{"bb":1.0,"a":["é"]}'""": '{"a": ["é"], "bb": 1.0}'}),
    ("INT AS (id + 1) VIRTUAL", "INT", {}),
]  # fmt: skip


def both(shop, fill):
    """The rows that `fill` inserts into t, on which log and load agree, and the texts of unfit values."""
    watcher, reading = Watcher(shop.url), Reading()
    fill()
    logged = watcher.decoded().rows
    assert logged.to_pylist() == loaded(shop.url, reading=reading).to_pylist()
    texts = {name: logged[name].to_pylist() for name in logged.column_names if name.endswith("__text")}
    logged = logged.drop_columns(list(texts))
    assert logged.schema == watcher.tables[0].schema
    return logged, {name.removesuffix("__text"): it for name, it in texts.items()}


def test_every_type_keeps_its_values(any_shop):
    cases = list(CASES)
    if any_shop.server.version >= (9,):
        cases.insert(31, ("VECTOR(3)", "ARRAY<FLOAT>", {"TO_VECTOR('[1,-2.5]')": [1.0, -2.5]}))
    invisible, names = "/*!80023 INVISIBLE */", ", ".join(f"c{at}" for at in range(len(cases)))
    columns = ", ".join(f"c{at} {kind}" for at, (kind, *_) in enumerate(cases))
    any_shop(
        f"CREATE TABLE t (id INT PRIMARY KEY, {columns}, hidden INT DEFAULT 5 {invisible}, KEY ((id * 2)))"
    )
    any_shop("SET sql_mode = 'ALLOW_INVALID_DATES'")
    rows = [[str(n), *([*values, *["DEFAULT"] * 4][n] for *_, values in cases)] for n in range(4)]
    listed = ", ".join(f"({', '.join(row)})" for row in rows)

    found, texts = both(any_shop, lambda: any_shop(f"INSERT INTO t (id, {names}) VALUES {listed}"))

    described = Watcher(any_shop.url).tables[0].columns
    for at, (kind, ours, values) in enumerate(cases[:-1]):
        assert described[at + 1].type == ours, kind
        assert found[f"c{at}"].to_pylist() == [*values.values(), *[None] * 4][:4], kind
    assert found.columns[-2].to_pylist() == [1, 2, 3, 4]
    assert found["hidden"].to_pylist() == [5] * 4
    assert [[it for it in own if it] for own in texts.values()] == [
        [NINES, "0." + "1".rjust(19, "0").ljust(30, "0")],
        ["1" + "0" * 38],
        ["0000-00-00"],
        ["2020-00-00", "2023-02-29"],
        ["0000-00-00 00:00:00"],
        ["2020-01-00 00:00:00.000000"],
        ["0000-00-00 00:00:00.0000"],
    ]
    assert all(
        (it is None) or (found[name][at].as_py() is None)
        for name in texts
        for at, it in enumerate(texts[name])
    )


def test_dates_off_the_calendar_are_kept_in_a_string_column(shop):
    shop("CREATE TABLE t (id INT PRIMARY KEY, a DATE, b DATETIME(2), c TIMESTAMP NULL)")
    watcher = Watcher(shop.url)
    watcher.reading = Reading(types=dict.fromkeys("abc", STRING))
    shop("SET sql_mode = 'ALLOW_INVALID_DATES'")
    shop(
        "INSERT INTO t VALUES (1, '2020-00-00', '2023-02-31 01:02:03.4', 0), (2, NULL, 0, '2024-03-01 07:00')"
    )
    expected = [
        {"id": 1, "a": "2020-00-00", "b": "2023-02-31 01:02:03.40", "c": "0000-00-00 00:00:00"},
        {"id": 2, "a": None, "b": "0000-00-00 00:00:00.00", "c": "2024-02-29 23:00:00"},
    ]
    assert watcher.decoded().rows.to_pylist() == expected
    assert loaded(shop.url, reading=watcher.reading).to_pylist() == expected
    assert not watcher.reading.warnings


@pytest.mark.parametrize("seed", seeds(2))
def test_random_decimals_and_times_of_every_width(shop, seed):
    rng = random.Random(seed)
    shapes = [(size, rng.randint(0, min(size, 30))) for size in range(1, 66)]
    columns = [f"d{size} DECIMAL({size},{scale})" for size, scale in shapes] + [
        f"t{n} TIME({n})" for n in range(7)
    ]
    shop(f"CREATE TABLE t (id INT PRIMARY KEY, {', '.join(columns)})")

    def number(size, scale):
        return Decimal(f"{rng.choice('+-')}{rng.randrange(1, 10 ** rng.randint(1, size))}e-{scale}")

    def duration(digits):
        text = (
            f"{rng.choice(['', '-'])}{rng.randrange(838):02}:{rng.randrange(60):02}:{rng.randrange(1, 60):02}"
        )
        return f"{text}.{rng.randrange(10**digits):0{digits}}" if digits else text

    rows = [(n, *(number(*shape) for shape in shapes), *map(duration, range(7))) for n in range(40)]
    found, texts = both(shop, lambda: shop(f"INSERT INTO t VALUES {', '.join(['%s'] * len(rows))}", *rows))
    assert min(int(name[1:]) for name in texts) > 38
    assert rows == [
        tuple(Decimal(texts[name][at]) if it is None else it for name, it in row.items())
        for at, row in enumerate(found.to_pylist())
    ]


def document(rng, depth=0):
    kind = rng.randrange(7 if depth < 4 else 5)
    if kind > 4:
        items = [document(rng, depth + 1) for _ in range(rng.randrange(5))]
        return (
            items if kind == 5 else {rng.choice(["", "a", "é", 'q"', "b c", "long key"]): it for it in items}
        )
    return [
        rng.choice([None, True, False, 0.0, -0.0, 2**64 - 1, -(2**63)]),
        rng.choice([-1, 1]) * rng.getrandbits(rng.randrange(1, 63)),
        round(rng.uniform(-9, 9), rng.randrange(18)) * 10.0 ** rng.randint(-20, 20),
        float(f"{rng.randrange(1, 999)}e{rng.randint(-300, 300)}"),
        "".join(rng.choices('a"\\/\0\b\n\x1f\x7fé😀\u2028', k=rng.choice([0, 3, 200]))),
    ][kind]


@pytest.mark.parametrize("seed", seeds(1))
def test_json_from_the_log_is_the_text_that_the_server_writes(any_shop, seed):
    rng = random.Random(seed)
    any_shop("CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, j JSON)")
    documents = [document(rng) for _ in range(1500)]
    documents += [["x" * 70_000, 70_000, -5, {"k": None}], {"big": "y" * 70_000, "n": 2**31}]

    def fill():
        any_shop(
            f"INSERT INTO t (j) VALUES {', '.join(['(%s)'] * len(documents))}", *map(json.dumps, documents)
        )
        any_shop(
            """INSERT INTO t (j) VALUES (JSON_ARRAY(1.50, -0.001, -12345678901234567890.1234567890, NOW(6),
            CURDATE(), TIME '-100:00:01.5', TIMESTAMP '2020-01-01 00:00:00', X'01',
            CAST(REPEAT('z', 57) AS BINARY),
            CAST(REPEAT('z', 200) AS BINARY), b'1', CAST(5 AS UNSIGNED), 1e15, 1e14, 1e-15, 1e-16))"""
        )
        any_shop("INSERT INTO t (j) VALUES (%s)", "[" * 99 + "]" * 99)

    found, _ = both(any_shop, fill)
    assert found["j"].to_pylist() == [text for (text,) in any_shop("SELECT j FROM t ORDER BY id")]


@pytest.mark.parametrize("seed", seeds(1))
def test_partial_json_updates_give_whole_documents(any_shop, seed):
    rng = random.Random(seed)
    any_shop("CREATE TABLE t (id INT PRIMARY KEY, n JSON, j JSON, k JSON)")
    start = json.dumps({"pad": "x" * 500, "a": ["long text"] * 40, 'b "c': {"d": "long text", "é": 1}})
    any_shop("INSERT INTO t VALUES (1, NULL, %s, %s), (2, '1', %s, NULL)", start, start, start)
    any_shop("SET binlog_row_value_options = PARTIAL_JSON")
    watcher, expected = Watcher(any_shop.url), []
    paths = [
        "$.a[0]",
        "$.a[last]",
        "$.a[last-2]",
        "$.a[99]",
        r'$."b \"c".d',
        r'$."b \"c"."é"',
        "$.z",
        "$.a[1][0]",
    ]
    for _ in range(60):
        edit = rng.choice(
            ["JSON_SET({}, %s, %s)", "JSON_REPLACE({}, %s, %s)", "JSON_REMOVE({}, %s) /* %s */"]
        )
        column = rng.choice("jk")
        before = any_shop("SELECT * FROM t")
        value = rng.choice(["v", 1.5, 7, None, "longer than it was"])
        any_shop(f"UPDATE t SET {column} = {edit.format(column)}", rng.choice(paths), value)
        expected += [("+U", *row) for row in any_shop("SELECT * FROM t") if row not in before]
    events = watcher.events()
    items = [item for event in events for item in event.items]
    rows = events[0].decoder(items, Reading()).rows.to_pylist()
    assert [("+U", *row.values()) for row in rows[1::2]] == expected
    assert sum(kind == 39 for kind, _ in items) > 10


def test_every_character_set_gives_the_servers_text(shop):
    names = [name for name, *_ in shop("SHOW CHARACTER SET") if name != "binary"]
    shop(f"CREATE TABLE t (id INT PRIMARY KEY, {', '.join(f'`{it}` TEXT CHARSET {it}' for it in names)})")
    text = "".join(
        map(chr, [*range(1, 0x700), *range(0x2000, 0x2300), *range(0x3000, 0x3100), 0x4E2D, 0x1F600])
    )
    converted = ", ".join(f"CONVERT(@text USING {name})" for name in names)
    shop("SET sql_mode = ''; SET @text = %s", text)
    found, _ = both(shop, lambda: shop(f"INSERT INTO t VALUES (1, {converted})"))
    assert [tuple(row.values()) for row in found.to_pylist()] == shop("SELECT * FROM t")


def test_bytes_that_are_not_utf8_are_written_out_beside_the_column(shop):
    shop("CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(5) CHARSET ucs2)")
    found, texts = both(shop, lambda: shop("INSERT INTO t VALUES (1, X'0061D83D'), (2, 'é')"))
    assert (found["s"].to_pylist(), texts) == ([None, "é"], {"s": [r"a\xed\xa0\xbd", None]})


def test_a_value_larger_than_a_packet(shop):
    shop("CREATE TABLE t (id INT PRIMARY KEY, b LONGBLOB, n INT)")
    found, _ = both(shop, lambda: shop("INSERT INTO t VALUES (1, REPEAT('ab', 9000000), 7), (2, 'c', 8)"))
    assert found.to_pylist() == [{"id": 1, "b": b"ab" * 9_000_000, "n": 7}, {"id": 2, "b": b"c", "n": 8}]


KEYS = {
    "BIGINT UNSIGNED": [1, 2, 3, 2**63, 2**63 + 1, 2**64 - 2, 2**64 - 1],
    "INT": list(range(-3, 4)),
    "DECIMAL(30,20)": [Decimal(f"1.{n:020}") for n in range(7)],
    "VARCHAR(9) COLLATE utf8mb4_0900_ai_ci": ["a", "B", "c", "É", "f'--", "G\\", "%s"],
    "VARCHAR(9) CHARSET latin1": ["a", "Z", "å", "ä", "ö", "é", ""],
    "VARBINARY(9)": [b"", b"\0", b"\0\0", b"'", b"A", b"a", b"\xff"],
    "DATETIME(6)": [datetime(2020, 1, 1, microsecond=n) for n in range(7)],
    "TIMESTAMP(3)": [datetime(2020, 1, 1, n) for n in range(7)],
}


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("key", ["k", "part, k"])
def test_chunks_cover_each_row_once_and_keys_find_their_rows(shop, kind, key):
    shop(f"CREATE TABLE t (part INT, k {kind}, n INT, PRIMARY KEY ({key}))")
    for n, value in enumerate(KEYS[kind]):
        shop("INSERT INTO t VALUES (%s, %s, %s)", n // 5, value, n)
    with opened(shop.url) as source:
        (table,) = source.tables()
        parts = [next(source.read(table, chunk, Reading())) for chunk in source.chunks(table, 2)]
        assert [len(part) for part in parts] == [2, 2, 2, 1]
        assert sorted(n for part in parts for n in part["n"].to_pylist()) == list(range(7))
        for part in parts:
            assert source.fetch(table, part.select(table.key), Reading()).sort_by("n") == part.sort_by("n")


def test_a_key_that_only_the_collation_makes_equal_is_not_fetched(shop):
    shop("CREATE TABLE t (k VARCHAR(5) PRIMARY KEY); INSERT INTO t VALUES ('A'), ('b')")
    with opened(shop.url) as source:
        assert source.fetch(source.tables()[0], pa.table({"k": ["a", "b"]}), Reading()).to_pylist() == [
            {"k": "b"}
        ]
