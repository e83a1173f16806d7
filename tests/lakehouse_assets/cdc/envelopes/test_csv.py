"""CSV as people save it."""

import csv
import datetime as dt
import io
import random
from decimal import Decimal

import pytest

from lakehouse_assets.cdc import TableSpec
from lakehouse_assets.cdc.sources.files import changed, lines
from storage_core.errors import InvalidInput
from tests.support.seeds import seeds

CLEAN = 'id,name,price,zip,ok\n1,"Zoë, jr",1.5,01234,true\n2,5" disk,,99999,false\n'
ROWS = [
    {"id": 1, "name": "Zoë, jr", "price": 1.5, "zip": "01234", "ok": True},
    {"id": 2, "name": '5" disk', "price": None, "zip": "99999", "ok": False},
]


def save(feed, text, name="t.csv", encoding="utf-8"):
    with (feed.folder / name).open("ab") as file:
        file.write(text.encode(encoding))


def separated(sign):
    return CLEAN.replace(",", sign).replace(f"Zoë{sign}", "Zoë,")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.rstrip("\n"), {}),
        ("\n" + CLEAN.replace("\n", "\n\n,,,,\n"), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (CLEAN + CLEAN, {}),
        (separated("\t"), {}),
        (separated("|"), {}),
        (separated(", "), {}),
        ("sep=^\n" + separated("^"), {}),
        (CLEAN.replace("true", "TRUE").replace(",,", ",N/A,").replace("1.5", " 1.50 "), {}),
        (separated(";").replace("1.5", "1,5"), {"csv.decimal": ","}),
        ("Prices\nin euros\n" + CLEAN, {"csv.skip": "2"}),
        (CLEAN.partition("\n")[2], {"csv.columns": "id,name,price,zip,ok"}),
        (CLEAN, {"csv.encoding": "cp1252"}),
    ],
    ids=range(15),
)
def test_each_way_of_saving_gives_the_same_rows(feed, text, options):
    save(feed, text, encoding=options.get("csv.encoding", "utf-8"))
    feed.sync(source_options=options)
    assert feed.rows() == ROWS
    assert not feed.poll()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("id,v\n1,2\n2,3,4\n", "line 3: the row has 3 fields, and the header has 2"),
        ('id,v\n1,"a\nb"\n2,"x"y\n', "line 4: the quoting is broken"),
        ("id;v\n1;1,234\n", "line 2: column 'v': \"1,234\" looks like a number in another style"),
        ("id;v\n1;3\n2;1.200\n", "line 3: column 'v': \"1.200\" may have a point for thousands"),
        ("id,v\n1,3\n2,(4.50)\n", "line 3: column 'v': \"(4.50)\" stands among plain numbers"),
        ("id,v\n1,3\nTotal,3\n", "line 3: column 'id': \"Total\" stands among"),
        ("Report\nid,v\n1,2\n", "csv.skip"),
        ("Report,,\nid,v,w\n1,2,3\n", "csv.skip"),
        ("id,v,V\n1,2,3\n", "names the column 'V' twice"),
        ("key,v\n1,2\n", "lacks the key column 'id'"),
        ("id,v\nNULL,2\n1,2\n", "line 2: the key column 'id' is null"),
        ("id,v\r1,2\r2,3,4\r", "line 3: the row has 3 fields"),
        ("id,v\n1,\udce9\n", "line 2: this is not UTF-8"),
    ],
    ids=range(13),
)
def test_what_is_wrong_or_ambiguous_is_named(feed, text, reason):
    (feed.folder / "t.csv").write_bytes(text.encode(errors="surrogateescape"))
    assert reason in feed.error()


@pytest.mark.parametrize(
    "options",
    [{"csv.delimter": ";"}, {"csv.delimiter": ";;"}, {"csv.encoding": "utf-16"}, {"csv.thousands": "."}],
)
def test_wrong_options_are_refused(feed, options):
    with pytest.raises(InvalidInput, match=r"csv\."):
        feed.attempt(source_options=options)


def test_csv_is_detected_without_its_extension(feed):
    save(feed, separated(";"), "export.txt")
    feed.sync()
    assert feed.rows() == ROWS


def test_numbers_that_become_text_are_told_of(feed):
    save(feed, "id,price,size,version\n1,$5,7,1.2\n2,$6,{big},1.2.3\n")
    assert feed.sync()["t"].warnings == (
        "Column 'price' became a STRING, since \"$5\" is not a plain number.",
        "Column 'size' became a STRING, since \"{big}\" is not a plain number.",
    )


def test_declared_types_convert(feed):
    kinds = {"n": "INT", "money": "DECIMAL(9, 2)", "day": "DATE", "ok": "BOOLEAN", "tags": "ARRAY<INT>"}
    feed.declare(columns=kinds | {"land": "STRING"})
    save(feed, "id;n;money;day;ok;tags;land\n1;007;1.234,50; 2024-01-31;Y;[1, 2];NA\n2;-;-;-;-;-;\n")
    feed.sync(source_options={"csv.decimal": ",", "csv.thousands": ".", "csv.null": "-"})
    assert [list(row.values()) for row in feed.rows()] == [
        [1, 7, Decimal("1234.50"), dt.date(2024, 1, 31), True, [1, 2], "NA"],
        [2, None, None, None, None, None, ""],
    ]


def test_files_of_one_batch_agree_on_types_and_a_stored_type_is_kept(feed):
    save(feed, "id,code,n\n1,1.50,NA\n" + "\n" * 3000, "t-1.csv")
    save(feed, "n,id,code\n7,2,A1\n", "t-2.csv")
    feed.sync(batch_bytes=40_000)
    assert feed.rows() == [{"id": 1, "code": "1.50", "n": None}, {"id": 2, "code": "A1", "n": 7}]
    save(feed, "id,n\n3,007\n", "t-3.csv")
    assert "line 2: column 'n': \"007\" is not a number" in feed.error()


def test_a_bad_file_stops_only_its_own_table(feed):
    feed.declare("t", "u")
    save(feed, "id\n1\n")
    save(feed, "id,id\n1,1\n", "u.csv")
    assert "twice" in feed.error(table="u")
    assert feed.rows() == [{"id": 1}]


@pytest.mark.parametrize("probed", [False, True])
@pytest.mark.parametrize("end", ["\n", "\r"])
def test_a_file_that_grows_by_any_bytes_ends_up_right(feed, monkeypatch, probed, end):
    monkeypatch.setattr(changed, "REREAD_UP_TO_BYTES", 0 if probed else 2**20)
    feed.declare(columns={"id": "INT", "v": "STRING"})
    for character in f'id,v{end}10,ab\r\n2,"\n"""{end}3,c':
        save(feed, character)
        feed.sync()
    assert feed.values() == {10: "ab", 2: '\n"', 3: "c"}


def test_a_row_that_was_appended_half_written_is_not_appended_again(feed):
    feed.tables = {"t": TableSpec(append_only=True)}
    save(feed, "id,v\n1,a")
    feed.sync()
    save(feed, "b\n")
    assert "was rewritten" in feed.error()


def test_a_rotated_file_is_told_from_its_successor_with_the_same_header(feed):
    save(feed, "id,v\n1,a\n")
    feed.sync()
    (feed.folder / "t.csv").rename(feed.folder / "t-1.csv")
    save(feed, "id,v\n2,b\n")
    assert feed.sync()["t"].rows == 1
    assert feed.values() == {1: "a", 2: "b"}


@pytest.mark.parametrize("seed", seeds(4))
def test_whatever_pythons_writer_writes_is_read_back(feed, monkeypatch, seed):
    rng, text = random.Random(seed), io.StringIO()
    monkeypatch.setattr(lines, "_READ_BYTES", 97)
    signs = ['"', ",", ";", "\n", "\r\n", "\r", "\\", " ", "é", "\t", "x", "\ufeff", "\0"]
    rows = [[n, *("".join(rng.choices(signs, k=rng.randint(1, 6))) for _ in "ab")] for n in range(150)]
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text, delimiter=rng.choice(",;\t"), quoting=quoting).writerows([["id", "a", "b"], *rows])
    feed.declare(columns={"a": "STRING", "b": "STRING"})
    feed.add(text.getvalue(), name=rng.choice(["t.csv", "t.csv.gz"]))
    assert feed.sync(batch_bytes=4000)["t"].rows == len(rows)
    assert [list(row.values()) for row in feed.rows()] == rows
