"""The way out that an error of `import` names is one that works."""

import datetime as dt
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

DAY, SECOND = dt.date(2025, 1, 31), dt.date(2025, 1, 2)


@pytest.fixture
def attempt(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(files, flags=""):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            if isinstance(content, dict):
                pq.write_table(pa.table(content), name)
            else:
                (tmp_path / name).write_bytes(content.encode("cp1252"))
        return cli("import", "db.t", *files, *shlex.split(flags))

    return run


@pytest.mark.parametrize(
    ("files", "columns", "advice", "flags", "values"),
    [
        ({"a.csv": "a;b\n1,5;1"}, None, "--decimal", "--decimal ,", [1.5]),
        ({"a.csv": "a;b\n1.200;1"}, "a INT, b INT", "--thousands", "--decimal , --thousands .", [1200]),
        ({"a.csv": "a;b\n1’500;1"}, None, "--thousands", '--encoding cp1252 --thousands "\'"', [1500]),
        ({"a.csv": "a,b\n-,1"}, "a INT, b INT", "--null", "--null -", [None]),
        ({"a.csv": "a\né"}, None, "--encoding", "--encoding cp1252", ["é"]),
        ({"a.csv": "a\n1\n$5"}, None, "--column a=TYPE", "--column a=STRING", ["1", "$5"]),
        ({"a.csv": 'a b\n"1,5"'}, None, "--column 'a b=TYPE'", "--column 'a b=STRING'", ["1,5"]),
        ({"a.csv": "a\n" + "9" * 50}, None, "or DOUBLE", "--column a=DOUBLE", [1e50]),
        ({"a.csv": "a\n02/01/2025"}, None, "--date-format %d/%m/%Y", "--date-format %d/%m/%Y", [SECOND]),
        ({"a.csv": "a\n2025-02-30"}, None, "--column a=TYPE", "--column a=STRING", ["2025-02-30"]),
        ({"a.csv": "Title\na;b\n1;2"}, None, "--skip", "--skip 1", [1]),
        ({"a.csv": "a\nx;y"}, None, "--delimiter", "--delimiter ,", ["x;y"]),
        ({"a.csv": "1,1\n2,3"}, None, "--header", "--header a,b", [1, 2]),
        ({"a.csv": 'a,"b,c"\n1,2'}, "a INT", "--exclude-columns 'b?c'", "--exclude-columns 'b?c'", [1]),
        ({"a.dat": "a\n1"}, None, "--format", "--format csv", [1]),
        ({"b=1,5/a.csv": "a\n1"}, None, "Declare the column as STRING", "--column b=STRING", [1]),
        ({"a.json": '{"a":1}\n{"a":"x"}'}, None, "as STRING", "--column a=STRING", ["1", "x"]),
        ({"a.pq": {"a": [1]}, "b.pq": {"a": [DAY]}}, None, "as STRING", "--column a=STRING", ["1", str(DAY)]),
        ({"a.pq": {"a": [1], "b": [dt.timedelta(1)]}}, None, "--exclude-columns", "--exclude-columns b", [1]),
        (
            {"a.csv": "a\n1970-01-01 00:00"},
            "a TIMESTAMP(3) WITH LOCAL TIME ZONE",
            "--timezone UTC",
            "--timezone UTC",
            [dt.datetime.fromtimestamp(0, dt.UTC)],
        ),
    ],
)
def test_following_the_advice_imports_the_file(attempt, catalog, files, columns, advice, flags, values):
    if columns:
        catalog.create_table("db.t", columns)
    failed = attempt(files, "--encoding cp1252" if "--encoding cp1252 " in flags else "")
    assert (failed.code, advice in failed.err) == (1, True), failed.err
    assert (done := attempt(files, flags)).code == 0, done.err
    assert catalog.table("db.t").read()[0].to_pylist() == values


@pytest.mark.parametrize(
    ("files", "columns", "ending"),
    [
        ({"a.json": '{"a":"twelve"}'}, "a DECIMAL(5, 2)", "Mend it."),
        ({"a.pq": {"a": ["1,5"]}}, "a DOUBLE", "Mend it."),
        ({"a=x/a.csv": "b\n1"}, "a INT, b INT", "Mend it."),
        ({"a.csv": "a\nhello"}, "a VARIANT", "Mend it)."),
        ({"a.csv": "a\n2025-01-31 10:00"}, "a DATE", "(for a new table, with --column a=TYPE)."),
    ],
)
def test_no_flag_is_offered_that_would_be_refused(attempt, catalog, files, columns, ending):
    catalog.create_table("db.t", columns)
    assert attempt(files).err.strip().endswith(ending)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("files", [{"a.csv": "a,password\n1,x"}, {"a.json": '{"a":1,"password":"x"}'}])
def test_a_misspelt_exclusion_stores_nothing(attempt, catalog, tmp_path, files, exists):
    if exists:
        catalog.create_table("db.t", "a INT, password STRING")
    assert "Did you mean 'password'?" in attempt(files, "--exclude-columns pasword").err
    assert not list(tmp_path.rglob("*.parquet"))
    assert attempt(files, "--exclude-columns 'password,to_come*'").code == 0
    assert catalog.table("db.t").read().to_pylist()[0].get("password") is None
