"""One CSV file gives the same types and rows through `import` and through `ingest`."""

import datetime as dt
import random

import pytest

from storage_core.engine import definition
from tests.support.seeds import seeds

DAY = dt.date(2025, 1, 31)


@pytest.fixture(params=["import", "ingest"])
def load(request, cli, catalog, tmp_path):
    """Loads texts as the files of ods.t, and gives its last column, or the error. Options are `import`'s."""

    def run(*texts, folder="t", **options):
        (tmp_path / "in" / folder).mkdir(parents=True, exist_ok=True)
        for at, text in enumerate(texts):
            (tmp_path / "in" / folder / f"{at}.csv").write_bytes(
                text.encode(options.get("encoding", "utf-8"))
            )
        given = {name.replace("_", "-"): value for name, value in options.items()}
        if request.param == "import":
            done = cli("import", "ods.t", tmp_path / "in", *(f"--{name}={it}" for name, it in given.items()))
        else:
            flags = [
                f"--encoding={it}" if name == "encoding" else f"--source-option=csv.{name}={it}"
                for name, it in given.items()
            ]
            done = cli("ingest", tmp_path / "in", "--database", "ods", "--append-only", "t", *flags)
        run.err = done.err
        if done.code:
            return done.err
        run.type = str(definition(catalog.table("ods.t")).fields[-1].type)
        return catalog.table("ods.t").read().columns[-1].to_pylist()

    return run


def column(*cells):
    return "id,v\n" + "".join(f'{at},"{cell}"\n' for at, cell in enumerate(cells))


def at(hour, zone=None):
    return dt.datetime(2025, 1, 31, hour, 5, tzinfo=zone)


def test_a_date_with_one_reading_is_a_date(load):
    cells = ["2025-01-31", "2025/01/31", "2025.1.31", "31 Jan 2025", "31-JAN-2025", "January 31st, 2025"]
    cells += ["Fri, 31 Jan 2025", "31.01.2025", "1/31/2025"]
    assert load(column(*cells, "05/05/2025", "N/A")) == [*[DAY] * len(cells), dt.date(2025, 5, 5), None]
    assert load.type == "DATE"


@pytest.mark.parametrize(
    ("cells", "options", "kind", "values"),
    [
        (["2025/01/31 8:05", "31 Jan 2025 12:05 AM", "Jan 31, 2025, 1:05:00 PM"], {}, "", [8, 0, 13]),
        (["2025-01-31T08:05Z", "2025/01/31 09:05 +01:00", "31 Jan 2025 08:05 GMT"], {}, "UTC", [8, 8, 8]),
        (["2025-01-31 09:05", "2025-01-31T08:05Z"], {"timezone": "Europe/Berlin"}, "UTC", [8, 8]),
    ],
)
def test_times_of_day_and_zones(load, cells, options, kind, values):
    assert load(column(*cells), **options) == [at(hour, dt.UTC if kind else None) for hour in values]


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        ("2025/01/31", "2025-01-31 08:05", "TIMESTAMP(6)"),
        ("2025-01-31 08:05:00.123456000", "NA", "TIMESTAMP(6)"),
        ("2025/01/31", "soon", "STRING"),
        ("7", "2025/01/31", "STRING"),
        ("2025-01-31", "2025-01-31T08:05Z", "STRING"),
    ],
)
def test_the_type_holds_the_values_of_every_file(load, first, second, kind):
    found = load(column(first), "v,id\n" + f"{second},1\n")
    assert load.type == kind
    assert kind != "STRING" or found == [first, second]


@pytest.mark.parametrize(
    ("cell", "reason", "date_format"),
    [
        ("01/02/2025", "is ambiguous: it may be 1 February 2025 or 2 January 2025", "%d/%m/%Y"),
        ("2.1.2025", "is ambiguous: it may be 2 January 2025 or 1 February 2025", "%m.%d.%Y"),
        ("01/02/25", "is ambiguous: nothing tells which number is the year", "%d/%m/%y"),
    ],
)
def test_an_ambiguous_date_is_refused_until_its_format_is_given(load, cell, reason, date_format):
    text = column("31 Jan 2025", cell)
    error = load(text)
    assert f"line 3: column 'v': '{cell}' {reason}" in error
    assert date_format in error
    assert load(text, date_format=date_format) == [DAY, dt.date(2025, 2, 1)]


def test_a_date_that_contradicts_the_format_is_refused(load):
    error = load(column("01/02/2025", "01/31/2025"), date_format="%d/%m/%Y")
    assert "'01/31/2025' is not a date of the form %d/%m/%Y" in error


@pytest.mark.parametrize("seed", seeds(1))
def test_whatever_strftime_writes_with_one_reading_is_read_back(load, seed):
    chance = random.Random(seed)
    moments = [dt.datetime(1900, 1, 1) + dt.timedelta(seconds=chance.randrange(2**32)) for _ in range(500)]
    days, clocks = ["%Y/%m/%d", "%d %b %Y", "%B %d, %Y", "%A, %d %B %Y"], [" %H:%M:%S", " %I:%M:%S %p"]
    cells = [it.strftime(chance.choice(days) + chance.choice(clocks)) for it in moments]
    assert load(column(*cells)) == moments


def test_a_folders_date_is_a_date(load):
    assert load("id\n1\n", folder="t/day=2025-01-31") == [DAY]


@pytest.mark.parametrize("end", ["\r", "\r\n", "\r\r\n"])
def test_any_line_ends_and_an_encoding(load, end):
    text = end.join(["Title", "id;v", '1;"a\rb\r\nc"', "2;é", ""])
    assert load(text, skip=1, encoding="cp1252") == ["a\rb\r\nc", "é"]


@pytest.mark.parametrize("text", ["id,v\n1,a\n,\n2,b\n", "v\na\n\nb\n"])
def test_a_row_of_nulls_is_told_of_and_can_be_kept(load, catalog, text):
    assert load(text) == ["a", "b"]
    assert "rows without any value were passed over" in load.err
    catalog.drop_table("ods.t")
    assert load(text, null="") == ["a", None, "b"]


def test_a_repeated_header_is_told_of_and_a_blank_line_is_not(load):
    assert load("id,v\n1,a\n\n\ufeffid,v\n2,b\n") == ["a", "b"]
    assert ("repeat the header" in load.err, "without any value" in load.err) == (True, False)
