"""ORC, Avro and CSV files on their own. tests/interop/ exchanges them with Java."""

import bz2
import csv
import gzip
import io
from datetime import datetime

import fastavro
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from storage_core.datafiles.codec import codec
from storage_core.errors import Corrupt, InvalidInput, Unsupported
from storage_core.format.options import Options
from storage_core.types.datatypes import arrow_schema
from storage_core.types.parser import parse_columns
from tests.support.samples import exact, samples_for, wide

FORMATS = ["orc", "avro", "csv"]
DIALECTS = [
    {"csv.null-literal": r"\N"},
    {"csv.null-literal": "NULL", "csv.include-header": "true", "csv.line-delimiter": "\r\n"},
    {
        "csv.null-literal": "NULL",
        "csv.field-delimiter": " ",
        "csv.quote-character": "'",
        "csv.escape-character": "^",
        "csv.line-delimiter": "¶|",
    },
]


def write(file_format, columns, *tables, options=None):
    sink = pa.BufferOutputStream()
    writer = codec(file_format).open_writer(sink, parse_columns(columns), Options(options or {}), ())
    for table in tables:
        writer.write(table)
    writer.close()
    assert not sink.closed
    return sink.getvalue().to_pybytes()


def blocks(file_format, columns, source, *, wanted=None, options=None):
    fields = parse_columns(columns)
    wanted = [field for name in wanted for field in fields if field.name == name] if wanted else fields
    return codec(file_format).read(source, fields, wanted, Options(options or {}), None)


def read(file_format, columns, data, **arguments):
    tables, count = [], 0
    for position, table in blocks(file_format, columns, pa.BufferReader(data), **arguments):
        assert position == count
        tables.append(table)
        count += table.num_rows
    return pa.concat_tables(tables) if tables else pa.table({})


def one_column(sql, values):
    return pa.table([values], schema=arrow_schema(parse_columns(f"c {sql}")))


@pytest.mark.parametrize("file_format", FORMATS)
def test_every_type_comes_back_from_sliced_and_chunked_input(file_format):
    columns, rows = wide(samples_for(file_format))
    chunked = pa.concat_tables([rows.slice(1, 2), rows.slice(3, 0), rows.slice(3)])
    data = write(file_format, columns, rows.slice(0, 1), rows.slice(0, 0), chunked)
    back = read(file_format, columns, data)
    assert exact(back) == exact(rows)
    assert back["id"] == rows["id"]


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_file_may_have_no_rows(file_format):
    assert read(file_format, "c INT", write(file_format, "c INT")).num_rows == 0


@pytest.mark.parametrize("file_format", FORMATS)
def test_columns_are_picked_by_name(file_format):
    rows = pa.table({"a": [1], "b": ["x"], "é": [2.5]})
    columns = "a BIGINT, b STRING, `é` DOUBLE"
    back = read(file_format, columns, write(file_format, columns, rows), wanted=["é", "a"])
    assert back.to_pylist() == [{"é": 2.5, "a": 1}]


def test_a_dot_in_an_orc_column_name_is_not_a_path():
    columns = "a ROW<b BIGINT>, `a.b` BIGINT"
    data = write("orc", columns, pa.table({"a": [{"b": 1}], "a.b": [2]}))
    assert read("orc", columns, data, wanted=["a.b"]).to_pylist() == [{"a.b": 2}]


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_large_file_is_read_in_small_blocks(file_format):
    rows = pa.table({"id": range(150_000), "text": [f'{n},"{"x" * 80}' for n in range(150_000)]})
    columns, options = "id BIGINT, text STRING", {"file.compression": "none"}
    data = write(file_format, columns, rows, options=options)
    source = pa.BufferReader(data)
    assert max(table.nbytes for _, table in blocks(file_format, columns, source)) < rows.nbytes / 3
    assert not source.closed
    assert read(file_format, columns, data) == rows


@pytest.mark.parametrize(
    ("file_format", "compression"),
    [(name, kind) for name in ("orc", "avro") for kind in ("zstd", "snappy", "gzip")] + [("orc", "lz4")],
)
def test_compression_is_applied(file_format, compression):
    rows = one_column("STRING", [f"{n} {'text ' * 20}" for n in range(500)])
    packed = write(file_format, "c STRING", rows, options={"file.compression": compression})
    assert len(packed) < len(write(file_format, "c STRING", rows, options={"file.compression": "none"})) / 3
    assert read(file_format, "c STRING", packed) == rows


@pytest.mark.parametrize(
    ("file_format", "columns", "options", "message"),
    [
        ("orc", "c VECTOR<FLOAT, 3>", {}, "'c'.*VECTOR"),
        ("avro", "c ARRAY<TIMESTAMP(9)>", {}, "'c'.*precision"),
        ("avro", "c ROW<`a b` INT>", {}, "'c'.*'a b'"),
        ("avro", "`1st` INT", {}, "'1st'"),
        ("avro", "c MULTISET<INT>", {}, "'c'.*MULTISET"),
        ("avro", "c INT", {"file.compression": "lz4"}, "lz4"),
        ("csv", "c ARRAY<INT>", {}, "'c'.*ARRAY"),
        ("csv", "c INT", {"file.compression": "gzip"}, "uncompressed"),
        ("csv", "c INT", {"csv.field-delimiter": "||"}, "three different"),
        ("csv", "c INT", {"csv.escape-character": '"'}, "three different"),
        ("csv", "c INT", {"csv.line-delimiter": ","}, "line-delimiter"),
        ("csv", "c INT", {"csv.null-literal": "\n"}, "null-literal"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(file_format, columns, options, message):
    with pytest.raises(InvalidInput, match=message):
        write(file_format, columns, options=options)


@pytest.mark.parametrize(
    ("file_format", "sql", "value", "message"),
    [
        ("orc", "TIMESTAMP(3)", datetime(9999, 12, 31), "years 1678 to 2261"),
        ("orc", "ARRAY<TIMESTAMP(6)>", [datetime(1, 1, 1)], "years 1678 to 2261"),
        ("orc", "TIMESTAMP(6)", datetime(1969, 1, 1, microsecond=1), "finer than a millisecond"),
        ("orc", "ROW<a CHAR(3)>", {"a": "a "}, "ends in a space"),
        ("avro", "MAP<STRING, INT>", [("a", 1), ("a", 2)], "same key twice"),
        ("csv", "STRING", "", "read back as null"),
        ("csv", "BYTES", b"", "read back as null"),
        ("csv", "STRING", "a\nb", "end the CSV row"),
        ("csv", "STRING", "a\rb", "end the CSV row"),
    ],
)
def test_a_value_that_would_change_is_refused(file_format, sql, value, message):
    with pytest.raises(InvalidInput, match=f"column 'c'.*{message}"):
        write(file_format, f"c {sql}", one_column(sql, [value]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("file_format", "sql", "good", "bad"),
    [
        ("orc", "CHAR(2)", "a", "a "),
        ("avro", "MAP<STRING, INT>", [], [("a", 1)] * 2),
        ("csv", "STRING", "a", ""),
    ],
)
def test_a_refused_value_leaves_the_table_as_it_was(catalog, tmp_path, file_format, sql, good, bad):
    table = catalog.create_table("db.t", f"c {sql}", options={"file.format": file_format})
    table.write(one_column(sql, [good]))
    with pytest.raises(InvalidInput, match=r"db\.t.*column 'c'"):
        table.write(one_column(sql, [good, bad]))
    assert table.read()["c"].to_pylist() == [good]
    assert len(list(tmp_path.rglob("data-*"))) == 1


def test_avro_holds_vectors():
    rows = one_column("VECTOR<FLOAT, 2>", [[0.5, -1], None])
    assert read("avro", "c VECTOR<FLOAT, 2>", write("avro", "c VECTOR<FLOAT, 2>", rows)) == rows


def test_far_timestamps_in_a_foreign_orc_file_are_refused_not_misread():
    from pyarrow import orc

    file = io.BytesIO()
    orc.write_table(one_column("TIMESTAMP(3)", [datetime(9999, 12, 31)]), file)
    with pytest.raises(Unsupported, match="years 1678 to 2261"):
        read("orc", "c TIMESTAMP(3)", file.getvalue())


def test_avro_files_carry_logical_types_for_other_readers():
    data = write("avro", "c TIMESTAMP(6)", one_column("TIMESTAMP(6)", [datetime(2024, 1, 2, 3, 4, 5, 6)]))
    (row,) = fastavro.reader(io.BytesIO(data))
    assert row["c"].isoformat() == "2024-01-02T03:04:05.000006+00:00"


@pytest.mark.parametrize("options", DIALECTS)
@given(rows=st.lists(st.tuples(*[st.none() | st.text(",\"\\' ^|a\t\ufeff\0é", max_size=5)] * 2), min_size=1))
def test_csv_text_survives_any_dialect(options, rows):
    table = pa.table(list(zip(*rows, strict=True)), schema=pa.schema({"a": pa.string(), "b": pa.string()}))
    data = write("csv", "a STRING, b STRING", table, options=options)
    assert read("csv", "a STRING, b STRING", data, options=options) == table


def test_csv_files_are_ordinary_csv():
    rows = pa.table({"n": [1, None], "text": ['say "a,b"', "C:\\"]})
    data = write("csv", "n BIGINT, text STRING", rows, options={"csv.include-header": "true"})
    parsed = list(csv.reader(io.StringIO(data.decode()), escapechar="\\"))
    assert parsed == [["n", "text"], ["1", 'say "a,b"'], ["", "C:\\"]]


@pytest.mark.parametrize("block_bytes", [1, 2, 3, 5, 8])
def test_csv_rows_may_straddle_blocks(monkeypatch, block_bytes):
    monkeypatch.setattr(codec("csv"), "BLOCK_BYTES", block_bytes)
    options = {"csv.include-header": "true", "csv.line-delimiter": "\r\n"}
    data = 'a,b\r\n1,"\\"é,\r\n"\r\n2,C:\\dir\\\r\n,\r\n'.encode()
    rows = read("csv", "a INT, b STRING", data, options=options)
    assert rows.to_pydict() == {"a": [1, 2, None], "b": ['"é,\r\n', "C:\\dir\\", None]}


@pytest.mark.parametrize(
    "pack", [gzip.compress, bz2.compress, lambda data: pa.compress(data, "zstd", asbytes=True)]
)
def test_compressed_csv_is_read(pack):
    assert read("csv", "a INT, b STRING", pack(b"1,x\n")).to_pylist() == [{"a": 1, "b": "x"}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"1,x\n2\n", "row 2 has 1 fields, not 2"),
        (b"1,x\n2,y,z\n", "row 2 has 3 fields, not 2"),
        (b"1,x\n2,y", "row 2 is cut short"),
        (b'1,"x\n2,y\n', "row 1 .* unclosed quote"),
        (b"one,x\n", "column 'a'.*INT.*one"),
        (b"1,\xc3\n", "column 'b'"),
    ],
)
def test_malformed_csv_is_an_error_not_nulls(data, message):
    with pytest.raises(Corrupt, match=message):
        read("csv", "a INT, b STRING", data)
