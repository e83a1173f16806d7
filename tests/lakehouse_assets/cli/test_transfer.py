"""`import` and `export`. Expected values are written out here, or come from DuckDB."""

import csv
import gc
import gzip
import io
import json
import sys
from datetime import UTC, date, datetime, time
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lakehouse_assets.transfer import readers
from storage_core import Catalog, variant
from storage_core.engine import definition

JSON = ("-o", "json")
TEXTS = [
    "",
    "007",
    "NULL",
    "\\N",
    " a ",
    '"',
    'a"b\\"',
    "a,b;c\td",
    "x\r\ny\rz\n",
    "\0\x1a",
    "\ufeffé\u2028😀",
    "s",
]
VALUES = {
    "s STRING": TEXTS,
    "code VARCHAR(3)": ["001", ""],
    "ok BOOLEAN": [True, False],
    "i BIGINT": [-(2**63), 2**63 - 1, 0],
    "f FLOAT": [0.1, 3.4e38, float("-inf")],
    "d DOUBLE": [0.1, -0.0, 5e-324, 1e22, 1.0, float("nan"), float("inf")],
    "m DECIMAL(38, 10)": [Decimal("9" * 28 + "." + "9" * 10), Decimal("-0.0000000001"), Decimal(0)],
    "day DATE": [date(1, 1, 1), date(9999, 12, 31)],
    "t TIME(3)": [time(0, 0), time(23, 59, 59, 999000)],
    "ts TIMESTAMP(6)": [datetime(1, 1, 1), datetime(2025, 3, 30, 2, 30, 0, 10)],
    "ns TIMESTAMP(9)": [1, -1, 1_700_000_000_123_456_789],
    "at TIMESTAMP(3) WITH LOCAL TIME ZONE": [datetime(1969, 12, 31, 23, 59, 59, 100000, UTC)],
    "b BYTES": [b"", b"\0\xff", b"\x9e\xe9e", b"6\x89\xde"],  # the last two are "null" and "None" in base64
    "a ARRAY<STRING>": [[], [None], TEXTS],
    "map MAP<INT, ARRAY<DOUBLE>>": [[], [(1, None), (2, [float("nan"), None, 1.5])]],
    "r ROW<x DECIMAL(5, 2), y BYTES, z DATE>": [{"x": Decimal("1.50"), "y": b"", "z": date(2025, 1, 31)}, {}],
    "v VARIANT": ["null", '"null"', '""', '{"a":[1,null,{"b":"\\n"}],"n":12345678901234567890.5}', "7"],
}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def load(cli, catalog, tmp_path):
    """Imports a text or some bytes, and gives the table's rows, or the error."""

    def run(content, *flags, name="in.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        before = {it: catalog.table(it).latest_snapshot() for it in catalog.tables()}
        done = cli("import", "db.t", name, *flags)
        run.err = done.err
        if done.code == 0:
            return catalog.table("db.t").read().to_pylist()
        assert done.code in (1, 2), done.err
        assert {it: catalog.table(it).latest_snapshot() for it in catalog.tables()} == before
        return done.err

    return run


def types(table):
    return {field.name: str(field.type) for field in definition(table).fields}


def exactly(table):
    rows = table.read().sort_by("n")
    rows = rows.set_column(rows.num_columns - 1, "v", variant.to_json(rows["v"]))
    return {
        name: repr((it.cast(pa.int64()) if name == "ns" else it).to_pylist())
        for name, it in zip(rows.column_names, rows.columns, strict=True)
    }


@pytest.mark.parametrize("name", ["o.csv", "o.tsv.gz", "o.jsonl", "o.json.zst", "o.parquet"])
def test_every_type_comes_back_as_it_was(cli, catalog, monkeypatch, name):
    columns, count = ", ".join(["n INT", *VALUES]), len(TEXTS) + 1
    table = catalog.create_table("db.all", columns)
    given = {"n": range(count)}
    for text, values in VALUES.items():
        column = text.split()[0]
        kind = pa.string() if column == "v" else table.schema.field(column).type
        given[column] = pa.array(values + [None] * (count - len(values)), kind)
    table.write(pa.table(given))
    if "parquet" not in name:
        catalog.create_table("db.back", columns)
        monkeypatch.setattr(readers, "CHUNK_BYTES", 1000)

    assert cli("export", "db.all", name, *JSON).rows[0]["rows"] == count
    done = cli("import", "db.back", name, *JSON)

    assert (done.rows[0]["rows"], done.err) == (count, "")
    assert exactly(catalog.table("db.back")) == exactly(table)
    assert types(catalog.table("db.back")) == types(table)


@pytest.mark.parametrize("name", ["o.csv", "o.jsonl", "o.parquet"])
def test_duckdb_reads_our_files_and_we_read_its(cli, catalog, name):
    query = """SELECT * FROM (VALUES (1, '', '007', 1.5::DOUBLE, DATE '2025-01-31',
               TIMESTAMP '2025-01-31 08:00:00.5', true),
               (2, NULL, 'a,"b"' || chr(10), NULL, NULL, NULL, false)) t(id, e, s, x, d, ts, ok)"""
    with duckdb.connect() as db:
        wanted = db.sql(query).fetchall()
        db.sql(f"COPY ({query}) TO 'their{name}'")
        assert cli("import", "db.t", f"their{name}").code == 0
        assert [tuple(row.values()) for row in catalog.table("db.t").read().to_pylist()] == wanted
        assert cli("export", "db.t", name).code == 0
        source = f"read_csv('{name}', allow_quoted_nulls = false)" if "csv" in name else f"'{name}'"
        assert db.sql(f"SELECT * REPLACE (ts::TIMESTAMP AS ts) FROM {source}").fetchall() == wanted


CLEAN = 'id,name,zip,amount,day\n1,"Zuse, K",08001,1234.5,2025-01-31\n2,Zürich,10001,-0.25,2025-02-01\n'
ROWS = [
    {"id": 1, "name": "Zuse, K", "zip": "08001", "amount": 1234.5, "day": date(2025, 1, 31)},
    {"id": 2, "name": "Zürich", "zip": "10001", "amount": -0.25, "day": date(2025, 2, 1)},
]
GERMAN = "id;name;zip;amount;day\r\n1;Zuse, K;08001;1.234,5;31.01.2025\r\n2;Zürich;10001;-0,25;01.02.2025\r\n"
AS_GERMAN = ["--decimal", ",", "--thousands", ".", "--date-format", "%d.%m.%Y", "--encoding", "cp1252"]
OBJECTS = json.loads(json.dumps(ROWS, default=str))


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (CLEAN, []),
        (CLEAN.replace("\n", "\r").rstrip(), []),
        (("\ufeff" + CLEAN.replace("\n", ",\r\n") + ",,,,,\r\n\r\n\x1a"), []),
        (CLEAN.encode("utf-16"), ["--encoding", "utf-16"]),
        ("sep=|\n" + CLEAN.replace(",", "|").replace("| K", ", K"), []),
        (CLEAN.replace(",", ", ").replace(",  K", ", K"), []),
        (CLEAN.replace("\n2", "\n  \nid,name,zip,amount,day\n2"), []),
        ('Orders "2025\n\n' + CLEAN, ["--skip", 1]),
        (CLEAN.partition("\n")[2], ["--header", "id,name,zip,amount,day"]),
        (GERMAN.encode("cp1252"), AS_GERMAN),
        (json.dumps(OBJECTS, indent=2), ["--format", "json"]),
        ("\r\n\r\n".join(json.dumps(it, indent=1) for it in OBJECTS), ["--format", "json"]),
        ("\ufeff" + "".join(json.dumps(it) + "\n" for it in OBJECTS), ["--format", "json"]),
    ],
)
def test_a_file_however_it_was_saved(load, content, flags):
    assert load(content, *flags) == ROWS


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (
            GERMAN,
            "line 2: column 'amount': \"1.234,5\" looks like a number in another style",
        ),
        (GERMAN, "with --decimal and --thousands"),
        (GERMAN.encode("cp1252"), "line 3: this is not UTF-8"),
        ("a;b\n1;1.200\n", "may have a point for thousands"),
        (
            "a,d\n1,2025-01-31\n2,01/02/2025\n",
            "line 3: column 'd': '01/02/2025' is ambiguous",
        ),
        ("a,d\n1,2025-02-30\n", "line 2: column 'd': '2025-02-30' does not fit DATE"),
        ("Orders\n" + CLEAN, "--skip"),
        ("Orders\n" + GERMAN.replace(",", "."), "--skip"),
        ("Orders,,\na,b,c\n1,2,3\n", "--skip"),
        (CLEAN + "Total,,,1234.25,\n", "line 4: column 'id': \"Total\" stands among plain numbers"),
        ('a,b\n"x\ny",1\n2\n', "line 4: the row has 1 fields"),
        ('a,b\n1,2\n3,"cut', "line 3: a quote opens"),
        ('a,b\n1,"x"y\n', "line 2: the quoting is broken"),
        ("a,A\n1,2\n", "names the column 'A' twice"),
        ("", "is empty"),
        ('[{"a": 1},\n{"a": 2}', "line 2: the file ends within its array"),
        ('{"a": 1}\n{"a": 2,\n "b": }', "line 3: this is not valid JSON"),
        ('{"a": 1}\n{"a": "007"}\n', "line 2: column 'a': \"007\" is text, but an earlier value is a number"),
        ('{"a": 1}\n{"A": 2}\n', "spelled in two ways"),
        ('{"a": "\\ud800"}\n', "line 1"),
        ("[1, 2]", "Each row is a JSON object"),
        pytest.param('{"a": ' + "[" * 100_000, "nest at most", id="deep"),
    ],
)
def test_what_is_unclear_is_refused_by_its_line(load, content, reason):
    assert reason in load(content, name="in.json" if content[:1] in ("[", "{") else "in.csv")


@pytest.mark.parametrize("size", [24, 25, 26, 27, 61])
def test_rows_and_types_do_not_depend_on_where_a_read_ends(load, catalog, monkeypatch, size):
    monkeypatch.setattr(readers, "CHUNK_BYTES", size)
    rows = [[str(n), str(2**53 + 1), "7", "", f'é"\r\n{n}'] for n in range(6)]
    rows.append(["6", "0.5", "007", "2025-01-31T08:00:00.123456789", "x"])
    text = io.StringIO()
    csv.writer(text).writerows([list("abcde"), *rows])
    wanted = {"a": "BIGINT", "b": "DECIMAL(17, 1)", "c": "STRING", "d": "TIMESTAMP(9)", "e": "STRING"}

    found = load(text.getvalue(), "--exclude-columns", "d")
    assert [[str(row["b"].normalize()), row["c"], row["e"]] for row in found] == [
        [*it[1:3], it[4]] for it in rows
    ]
    catalog.drop_table("db.t")
    load(text.getvalue())
    assert types(catalog.table("db.t")).keys() == wanted.keys()
    assert [types(catalog.table("db.t"))[it] for it in "acde"] == [wanted[it] for it in "acde"]
    assert "line 15: the row has 1" in load(text.getvalue() + "x")

    catalog.drop_table("db.t")
    objects = [{"n": -1.5e-7, "s": f'é"\\\n{n}😀', "t": True} for n in range(4)]
    assert load(json.dumps(objects), name="in.json") == objects


def test_json_values_keep_their_kinds(load, catalog):
    load('{"n": NaN, "s": "NaN 1", "o": {"a": [1]}, "z": null}\n{"n": 1, "o": null}\n{}\n', name="in.json")
    table = catalog.table("db.t")
    assert types(table) == {"n": "DOUBLE", "s": "STRING", "o": "VARIANT", "z": "STRING"}
    assert repr(table.read(columns=["n", "s"]).to_pydict()) == repr(
        {"n": [float("nan"), 1.0, None], "s": ["NaN 1", None, None]}
    )
    assert variant.to_json(table.read()["o"]).to_pylist() == ['{"a":[1]}', "null", None]
    assert "'z' has no values" in load.err


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        (
            "in.csv",
            "zip,placed_on\n45688,45688.5\n",
            "'placed_on' became a DOUBLE, but may hold a spreadsheet's",
        ),
        ("in.csv", "id,price\n1,$5\n", "'price' became a STRING"),
        ("in.csv", "a,7\nb,8\n", "give --header"),
        ("in.csv", "name,n\na,1\nTotal,1\n", "line 3: this looks like a row of totals"),
        ("in.json", '{"zip": "08001", "n": "1.50"}', "'n' became a STRING, since its numbers are in quotes"),
    ],
)
def test_what_is_doubtful_is_taken_as_written_with_a_warning(load, name, content, warning):
    assert isinstance(load(content, name=name), list)
    assert (load.err.count("\n"), warning in load.err) == (1, True), load.err


def test_a_header_in_words_fills_the_columns_that_it_can_only_mean(load, catalog):
    catalog.create_table("db.t", "order_id INT, a_b INT, `a-b` INT")
    assert load("Order ID,A_B\n1,2\n") == [{"order_id": 1, "a_b": 2, "a-b": None}]
    assert "in.csv: the table has no column 'a b'" in load("a b\n1\n")


def test_values_are_cast_into_a_table_that_exists(load, catalog):
    columns = "id INT, price DECIMAL(5, 2), at TIMESTAMP WITH LOCAL TIME ZONE, note STRING"
    catalog.create_table("db.t", columns, primary_key=["id"])
    berlin = ["--timezone", "Europe/Berlin"]
    text = "Price, ID ,at\n1.5,007,2025-07-01 12:00\nN/A,8,2025-07-01T12:00Z\n"
    assert "line 2: column 'at': 2025-07-01 12:00 has no time zone" in load(text)
    assert load(text, *berlin) == [
        {"id": 7, "price": Decimal("1.50"), "at": datetime(2025, 7, 1, 10, tzinfo=UTC), "note": None},
        {"id": 8, "price": None, "at": datetime(2025, 7, 1, 12, tzinfo=UTC), "note": None},
    ]
    assert "get no value: note" in load.err
    assert "change of the clocks" in load("id,at\n1,2025-10-26 02:30\n", *berlin)
    assert "line 3: column 'price': 1.555 does not fit" in load("id,price\n1,1\n2,1.555\n")
    assert "line 3: column 'id' is part of the primary key" in load("id,price\n1,1\n,2\n")
    assert "no column 'prize'. Did you mean 'price'?" in load("id,prize\n1,1\n")
    assert "has the primary key id" in load("id\n1\n", "--primary-key", "price")
    assert "has id as INT" in load("id\n1\n", "--column", "id=STRING")
    changed = load(
        '{"id": "7", "_row_kind": "-D"}\n{"id": 8, "price": "2.5", "_row_kind": "+U"}', name="in.json"
    )
    assert [(row["id"], row["price"]) for row in changed] == [(8, Decimal("2.50"))]

    pq.write_table(pa.table({"id": [1, 2, 2**40]}), "wide.parquet")
    assert "row 3: column 'id': it is INT" in load(open("wide.parquet", "rb").read(), name="in.parquet")  # noqa: PTH123, SIM115
    assert "cannot be read as Parquet" in load("id\n1\n", name="in.parquet")


def test_sparks_timestamps_are_instants(cli, catalog):
    moment = datetime(2025, 1, 31, 8, tzinfo=UTC)
    pq.write_table(
        pa.table({"at": [moment]}), "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert cli("import", "db.t", "in.parquet").code == 0
    assert catalog.table("db.t").read().to_pylist() == [{"at": moment}]


def test_several_files_are_one_commit_or_none(cli, catalog, tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("p,n\n1,1\n2,2\n")
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(b'{"p": 1, "n": 3.5, "more": true}\n'))
    (tmp_path / "cut.csv.gz").write_bytes(gzip.compress(b"p,n\n1,1\n" * 100)[:-12])
    command = ["import", "db.t", "a.csv", "b.json.gz", "--partition-by", "p", *JSON]
    (planned,) = cli(*command, "--dry-run").rows
    assert (planned["columns"], catalog.tables()) == ({"p": "BIGINT", "n": "DOUBLE", "more": "BOOLEAN"}, [])
    assert [cli(*command, "--commit-id", "job:1").rows[0]["rows"] for _ in range(2)] == [3, 0]
    table, files = catalog.table("db.t"), set(tmp_path.rglob("*.parquet"))

    cut = cli("import", "db.t", "a.csv", "cut.csv.gz")
    assert (cut.code, "cut.csv.gz" in cut.err) == (1, True)
    assert cli("import", "db.t", "a.csv", "--overwrite", "--where", "p = 1", "--yes").code == 1
    (tmp_path / "none.json").touch()
    assert "failed export" in cli("import", "db.t", "none.json", "--overwrite", "--yes").err
    assert (len(table.snapshots()), set(tmp_path.rglob("*.parquet"))) == (1, files)

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"p,n\n1,9\n")))
    assert cli("import", "db.t", "-", "--format", "csv", "--overwrite", "--where", "p = 1", "--yes").code == 0
    assert sorted(table.read()["n"].to_pylist()) == [2, 9]


@pytest.mark.parametrize("name", ["o.csv", "o.json.gz", "o.parquet"])
def test_a_failed_export_leaves_the_old_file(cli, catalog, tmp_path, name):
    table = catalog.create_table("db.t", "p INT, n INT", partition_by=["p"])
    table.write(pa.table({"p": [1, 2], "n": [1, 2]}))
    (out := tmp_path / "out").mkdir()
    (out / name).write_text("old")
    assert "--overwrite" in cli("export", "db.t", out / name).err
    next(tmp_path.rglob("p=2/*/*.parquet")).unlink()
    assert cli("export", "db.t", out / name, "--overwrite").code == 4
    assert {path.name: path.read_text() for path in out.iterdir()} == {name: "old"}
    assert (
        cli("export", "db.t", out / name, "--overwrite", "--where", "p = 1", *JSON).rows[0]["bytes"]
        == (out / name).stat().st_size
    )


def test_a_failed_export_into_a_pipe_is_no_parquet_file(cli, catalog, tmp_path):
    catalog.create_table("db.t", "n INT").write(pa.table({"n": [1]}))
    next(tmp_path.rglob("*.parquet")).unlink()
    run = cli("export", "db.t", "-", "--format", "parquet")
    gc.collect()  # a writer adds its footer as it is destroyed
    assert (run.code, run.out + cli("--version").out[:9]) == (4, "PAR1lakehouse")


def test_duckdbs_variants_stay_variants(cli):
    with duckdb.connect() as db:
        db.sql("COPY (SELECT {'a': [1, 2], 'b': 'x'}::VARIANT AS v) TO 'in.parquet'")
    assert cli("import", "db.t", "in.parquet", *JSON).rows[0]["columns"] == {"v": "VARIANT"}
    assert cli("show", "db.t", *JSON).rows == [{"v": {"a": [1, 2], "b": "x"}}]


def test_rows_of_only_nulls_need_a_word_for_null(cli, catalog):
    rows = pa.table({"s": [None, "", "NULL", "s", "a;b"]})
    catalog.create_table("db.t", rows.schema).write(rows)
    piped = cli("export", "db.t", "-", "--format", "csv")
    assert (piped.out, "only nulls are in 1 row" in piped.err) == ('s\n\n""\nNULL\n"s"\n"a;b"\n', True)
    assert cli("export", "db.t", "o.csv", "--null", "NULL").err == ""
    assert cli("import", "db.back", "o.csv", "--null", "NULL").code == 0
    assert catalog.table("db.back").read() == rows


def test_files_on_s3(cli, catalog, minio, monkeypatch, table):
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)
    bucket = minio.new_bucket()
    for name in ("o.csv.gz", "o.parquet"):
        assert cli("export", table.name, f"{bucket}/out/{name}").code == 0
        assert cli("export", table.name, f"{bucket}/out/{name}").code == 1
        assert cli("import", "db.back", f"{bucket}/out/{name}", "-w", f"{bucket}/lake").code == 0
    assert Catalog(f"{bucket}/lake").table("db.back").read().to_pylist() == [{"id": 1, "v": "c"}] * 2
    assert cli("import", "db.back", f"{bucket}/out/none.csv").code == 3


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize(
    ("arguments", "code", "reason"),
    [
        (["import", "db.t", "none.csv"], 3, "no file none.csv"),
        (["import", "db.t", "warehouse"], 1, "its name tells no format"),
        (["import", "db.t", "a.xlsx"], 1, ".xlsx files are not supported"),
        (["import", "db.t", "-"], 1, "--format"),
        (["import", "db.t", "a.json", "--skip", 1], 2, "for CSV files"),
        (["import", "db.t", "a.csv", "--decimal", ";"], 2, "--decimal is . or ,"),
        (["import", "db.t", "a.csv", "--encoding", "hex"], 2, "not an encoding"),
        (["import", "db.t", "a.csv", "--date-format", "dd/MM/yyyy"], 1, "%d/%m/%Y"),
        (["import", "db.t", "a.csv", "--where", "id = 1"], 2, "--overwrite"),
        (["export", "db.t", "no/folder.csv"], 3, "no folder"),
        (["export", "db.t", "a.parquet", "--null", "x"], 2, "for CSV files"),
    ],
)
def test_errors(cli, arguments, code, reason):
    run = cli(*arguments)
    assert (run.code, reason in run.err) == (code, True), run.err
