"""Values and types, from message text to Arrow, without a table."""

import base64
import datetime as dt
import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lakehouse_assets.cdc import TableSpec
from lakehouse_assets.cdc.decode import events
from lakehouse_assets.cdc.envelopes.debezium import Debezium
from lakehouse_assets.cdc.envelopes.pieces import Records
from lakehouse_assets.cdc.sink.messages.target import declared_layout
from lakehouse_assets.text.tokens import BadRow
from tests.support.changes import Number, decimal, logical, message

UTC = dt.UTC
SCALED = logical("struct", "io.debezium.data.VariableScaleDecimal")
POINT = {"type": "struct", "fields": [{"field": "x", "type": "double"}, {"field": "wkb", "type": "bytes"}]}


def time(name):
    return logical("int64", f"io.debezium.time.{name}")


def connect(name):
    return logical("int64", f"org.apache.kafka.connect.data.{name}")


def decode(values, schema=None, declared=None):
    fields = schema and {"id": "int32", "v": schema}
    lines = [message("c", {"id": at, "v": value}, fields=fields).encode() for at, value in enumerate(values)]
    spec = TableSpec(primary_key="id", columns=declared and {"v": declared})
    parsed = Debezium().parse(Records(lines, range(len(lines))), ())
    decoded = events.decode(parsed.messages, declared_layout(spec), Debezium.dialect)
    decoded.table.validate(full=True)
    return str(decoded.layout.columns["v"].type), decoded.table["v"].to_pylist()


@pytest.mark.parametrize(
    ("schema", "sent", "kind", "want"),
    [
        ("int8", -128, "TINYINT", -128),
        ("int16", 300, "SMALLINT", 300),
        ("int32", 2**31 - 1, "INT", 2**31 - 1),
        ("int64", -(2**63), "BIGINT", -(2**63)),
        ("float", 1.5, "FLOAT", 1.5),
        ("double", "-Infinity", "DOUBLE", float("-inf")),
        ("double", 3, "DOUBLE", 3.0),
        ("boolean", False, "BOOLEAN", False),
        ("string", 'a "b"\n\\ é 😀', "STRING", 'a "b"\n\\ é 😀'),
        ("string", "", "STRING", ""),
        ("string", "null", "STRING", "null"),
        ("bytes", "AP8=", "BYTES", b"\x00\xff"),
        (decimal(2, 5), "AxY=", "DECIMAL(5, 2)", Decimal("7.90")),
        (decimal(2, 5), "/Oo=", "DECIMAL(5, 2)", Decimal("-7.90")),
        (decimal(0), "AP//////////", "DECIMAL(38, 0)", Decimal(2**64 - 1)),
        (decimal(-2, 3), "ew==", "DECIMAL(5, 0)", Decimal(12300)),
        (
            decimal(10, 38),
            Number("9" * 28 + ".0123456789"),
            "DECIMAL(38, 10)",
            Decimal("9" * 28 + ".0123456789"),
        ),
        (decimal(3, 65), Number("1E+2"), "DECIMAL(38, 3)", Decimal(100)),
        (SCALED, {"scale": 2, "value": "AxY="}, "DECIMAL(38, 18)", Decimal("7.9")),
        (time("Date"), -1, "DATE", dt.date(1969, 12, 31)),
        (connect("Date"), 19439, "DATE", dt.date(2023, 3, 23)),
        (connect("Time"), 3_723_004, "TIME(3)", dt.time(1, 2, 3, 4000)),
        (time("MicroTime"), 3_723_000_004, "STRING", "01:02:03.000004"),
        (time("MicroTime"), -3_020_399_000_000, "STRING", "-838:59:59.000000"),
        (time("NanoTime"), 1, "STRING", "00:00:00.000000001"),
        (connect("Timestamp"), -1, "TIMESTAMP(3)", dt.datetime(1969, 12, 31, 23, 59, 59, 999000)),
        (
            time("MicroTimestamp"),
            1679581805123456,
            "TIMESTAMP(6)",
            dt.datetime(2023, 3, 23, 14, 30, 5, 123456),
        ),
        (time("NanoTimestamp"), 10**9, "TIMESTAMP(9)", dt.datetime(1970, 1, 1, 0, 0, 1)),
        (
            time("ZonedTimestamp"),
            "2024-01-01T08:00:00.000001000+08:00",
            "TIMESTAMP(6) WITH LOCAL TIME ZONE",
            dt.datetime(2024, 1, 1, 0, 0, 0, 1, UTC),
        ),
        (logical("string", "io.debezium.data.Json"), '{"a": 1}', "STRING", '{"a": 1}'),
        (POINT, {"x": 1, "wkb": "AQ=="}, "ROW<x DOUBLE, wkb BYTES>", {"x": 1.0, "wkb": b"\x01"}),
        (
            {"type": "array", "items": decimal(2, 5)},
            ["AxY=", None],
            "ARRAY<DECIMAL(5, 2)>",
            [Decimal("7.9"), None],
        ),
        ({"type": "array", "items": {"type": "string"}}, [], "ARRAY<STRING>", []),
        (
            {"type": "map", "keys": {"type": "string"}, "values": {"type": "string"}},
            {"a": None, "b": "c"},
            "MAP<STRING, STRING>",
            [("a", None), ("b", "c")],
        ),
        (
            {"type": "map", "keys": {"type": "int32"}, "values": {"type": "boolean"}},
            [[1, True]],
            "MAP<INT, BOOLEAN>",
            [(1, True)],
        ),
    ],
)
def test_a_connect_schema_gives_the_type(schema, sent, kind, want):
    assert decode([None, sent], schema) == (kind, [None, want])


@pytest.mark.parametrize(
    ("sent", "kind", "want"),
    [
        ([1, None, -(2**63)], "BIGINT", None),
        ([1, 2.5, 0.1 + 0.2, 1e300], "DOUBLE", None),
        ([Number("0.10000000000000001")], "DOUBLE", [0.1]),
        (["Infinity", 1], "DOUBLE", [float("inf"), 1.0]),
        ([1, 2**64 - 1], "DECIMAL(20, 0)", None),
        ([2**53 + 1, 0.5], "DECIMAL(20, 1)", None),
        ([Number("12345678901234567890.123")], "DECIMAL(23, 3)", [Decimal("12345678901234567890.123")]),
        ([True, False], "BOOLEAN", None),
        (["2024-01-01", "AxY=", "12", "NaN"], "STRING", None),
        ([{"a": [1, Number("1.10")]}, [1], "x"], "STRING", ['{"a": [1, 1.10]}', "[1]", "x"]),
    ],
)
def test_without_a_schema_the_values_give_the_type(sent, kind, want):
    assert decode(sent) == (kind, want or sent)


@pytest.mark.parametrize(
    ("declared", "sent", "want"),
    [
        ("INT", [1, 2.0, Number("3e2")], [1, 2, 300]),
        ("BOOLEAN", [0, 1, True], [False, True, True]),
        ("STRING", [Number("1.50"), True, "a"], ["1.50", "true", "a"]),
        ("DOUBLE", [2**53 + 1], [float(2**53)]),
        ("DECIMAL(5, 2)", ["7.90", 1, {"scale": 1, "value": "Tw=="}], [Decimal("7.9"), 1, Decimal("7.9")]),
        ("DATE", [1, "1970-01-03"], [dt.date(1970, 1, 2), dt.date(1970, 1, 3)]),
        ("TIME(3)", [1000, "10:13:23.500000"], [dt.time(0, 0, 1), dt.time(10, 13, 23, 500_000)]),
        ("TIMESTAMP(3)", [1704067200000, "2024-01-01 00:00:00"], [dt.datetime(2024, 1, 1)] * 2),
        ("TIMESTAMP(6)", [1704067200000000], [dt.datetime(2024, 1, 1)]),
        (
            "TIMESTAMP(3) WITH LOCAL TIME ZONE",
            ["2024-01-01T01:00+01:00"],
            [dt.datetime(2024, 1, 1, tzinfo=UTC)],
        ),
        ("ROW<a INT, b ARRAY<DATE>>", [{"b": [0]}], [{"a": None, "b": [dt.date(1970, 1, 1)]}]),
    ],
)
def test_a_declared_type_takes_what_converts(declared, sent, want):
    assert decode(sent, declared=declared) == (declared, want)


@pytest.mark.parametrize(
    ("schema", "declared", "good", "bad", "reason"),
    [
        (None, None, 1, "one", "is text, but the column is BIGINT"),
        (None, None, "one", 1, "is a number, but the column is STRING"),
        (None, None, True, 2, "does not fit BOOLEAN"),
        (None, None, 1, Number("1e" + "9" * 30), "does not fit"),
        (None, None, [], json.loads("[" * 65 + "]" * 65), "at most 64 deep"),
        ("int32", None, 1, 2**31, "does not fit INT"),
        ("int32", None, 1, 1.5, "does not fit INT"),
        ("float", None, 1, 1e39, "does not fit FLOAT"),
        ("bytes", None, "", "no base64", "is not base64"),
        (decimal(2, 5), None, 1, 1.234, "does not fit DECIMAL(5, 2)"),
        (decimal(2, 5), None, 1, 1000, "does not fit DECIMAL(5, 2)"),
        (time("ZonedTimestamp"), None, "2024-01-01T00:00Z", "2024-01-01T00:00", "does not fit"),
        (time("MicroTime"), "TIME(3)", 1000, 1001, "does not fit TIME(3)"),
        (time("Timestamp"), "DATE", None, 0, "by the message's schema"),
        (POINT, None, {}, {"x": "a"}, "member 'x'"),
        (POINT, None, {}, {"z": 1}, "has the member 'z'"),
        (None, "DECIMAL(5, 2)", 1, "AxY=", "only the schema knows its scale"),
        (None, "TIMESTAMP(6)", 0, 1704067200000, "January 1970"),
        (None, "TIMESTAMP(3)", 0, 1704067200000000, "years 1 to 9999"),
        (None, "DATE", "2024-01-01", "01/02/2024", "is not a date"),
        (None, "VARCHAR(2)", "éé", "abc", "too long"),
        (None, "ARRAY<INT>", [1, 2], [3, "4"], "is text"),
    ],
)
def test_what_does_not_fit_is_refused_at_its_message(schema, declared, good, bad, reason):
    with pytest.raises(BadRow) as caught:
        decode([good, good, bad, good], schema, declared)
    assert caught.value.row == 2
    assert caught.value.reason.startswith("column 'v'")
    assert reason in caught.value.reason


def test_brackets_within_text_are_not_nesting():
    value = {"a": '\\"' + "[" * 100}
    assert decode([value])[1] == [json.dumps(value)]


@settings(max_examples=60)
@given(st.lists(st.integers(-(10**38) + 1, 10**38 - 1), min_size=1, max_size=4), st.integers(0, 38))
def test_decimals_are_exact_in_both_spellings(unscaled, scale):
    want = [Decimal(f"{number}E-{scale}") for number in unscaled]
    encoded = [base64.b64encode(number.to_bytes(17, signed=True)).decode() for number in unscaled]
    assert decode(encoded, decimal(scale))[1] == want
    assert decode([Number(str(value)) for value in want], decimal(scale))[1] == want


@settings(max_examples=60)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
def test_every_double_stays_a_double(values):
    assert decode(values) == ("DOUBLE", values)
