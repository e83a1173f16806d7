import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pytest

from storage_core import InvalidInput
from storage_core.types.parser import parse_columns, parse_type
from tests.support import rust


@pytest.mark.parametrize(
    ("text", "spelled"),
    [
        ("long not null", "BIGINT NOT NULL"),
        ("numeric(10,2)", "DECIMAL(10, 2)"),
        ("TIMESTAMP", "TIMESTAMP(6)"),
        ("timestamp_ltz(3)", "TIMESTAMP(3) WITH LOCAL TIME ZONE"),
        ("binary", "BYTES"),
        ("struct<a: int, `b c`: array<string not null>>", "ROW<a INT, b c ARRAY<STRING NOT NULL>>"),
        ("ROW(a INT)", "ROW<a INT>"),
        ("map<string,multiset<int>>", "MAP<STRING, MULTISET<INT>>"),
    ],
)
def test_spellings_of_paimon_and_spark(text, spelled):
    assert str(parse_type(text)) == spelled


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id BIGNT", "Did you mean 'BIGINT'"),
        ("id INT name STRING", "expected a comma"),
        ("d DECIMAL(39, 2)", "from 1 to 38"),
        ("a ARRAY<INT", "expected '>'"),
        ("", "expected a column name"),
        ("a " + "ARRAY<" * 5000, "at most 32 deep"),
    ],
)
def test_wrong_column_lists_say_where(text, message):
    with pytest.raises(InvalidInput, match=message):
        parse_columns(text)


EVERY_TYPE = {
    "BOOLEAN": [True, False],
    "TINYINT": [-128, 127],
    "SMALLINT": [-32768, 32767],
    "BIGINT": [-(2**63), 2**63 - 1],
    "FLOAT": [1.5, float("-inf")],
    "DOUBLE": [-0.0, 1e308],
    "DECIMAL(5, 2)": [Decimal("-999.99"), Decimal("0.01")],
    "DECIMAL(18, 0)": [Decimal(10**18 - 1), Decimal(-128)],
    "DECIMAL(38, 10)": [Decimal("9" * 28 + "." + "9" * 10), Decimal("-0.0000000128")],
    "CHAR(3)": ["a", "äöü"],
    "STRING": ["", "\U0010ffff" * 200],
    "BYTES": [b"", b"\xff" * 200],
    "DATE": [dt.date(1, 1, 1), dt.date(9999, 12, 31)],
    "TIME(3)": [dt.time(0), dt.time(23, 59, 59, 999000)],
    "TIMESTAMP(0)": [dt.datetime(1969, 12, 31, 23, 59, 59), dt.datetime(9999, 12, 31)],
    "TIMESTAMP(6)": [dt.datetime(1, 1, 1), dt.datetime(1969, 12, 31, 23, 59, 59, 999999)],
    "TIMESTAMP(9)": [-1, 2**62],
    "TIMESTAMP(6) WITH LOCAL TIME ZONE": [dt.datetime(2024, 3, 31, 1, tzinfo=dt.UTC), 0],
    "ARRAY<ARRAY<INT>>": [[], [[1, None], None, []]],
    "MAP<STRING, ARRAY<DECIMAL(4, 1)>>": [[], [("a", [Decimal("1.5")]), ("b", None)]],
    "ROW<a INT, b ROW<c STRING NOT NULL>>": [{"a": None, "b": None}, {"a": 1, "b": {"c": "x"}}],
}


@pytest.mark.parametrize("key", [[], ["id"]], ids=["append", "keyed"])
def test_every_type_survives_writing_merging_and_compaction(catalog, key):
    columns = ", ".join(f"c{i} {kind}" for i, kind in enumerate(EVERY_TYPE))
    table = catalog.create_table("d.t", f"id INT NOT NULL, {columns}", primary_key=key)
    arrays = [[0, 1, 2], *([*values, None] for values in EVERY_TYPE.values())]
    rows = pa.table([pa.array(a, f.type) for a, f in zip(arrays, table.schema, strict=True)], table.schema)
    table.write(rows.take([0, 2]))
    table.write(rows.take([1]))
    for _ in range(2):
        assert table.read().sort_by("id") == rows
        assert rust.read(catalog.warehouse, "d.t").sort_by("id").to_pylist() == rows.to_pylist()
        assert table.verify().ok
        table.compact(full=True)


@pytest.mark.parametrize("kind", [kind for kind in EVERY_TYPE if "<" not in kind])
def test_every_scalar_type_can_be_a_key(catalog, kind):
    table = catalog.create_table("d.t", f"k {kind}, v INT", primary_key=["k"], options={"bucket": 2})
    keys = pa.array(EVERY_TYPE[kind], table.schema.field("k").type)
    table.write(pa.table({"k": keys, "v": [1, 2]}))
    table.write(pa.table({"k": keys[:1], "v": [3]}))
    assert table.lookup(pa.table({"k": keys}))["v"].to_pylist() == [3, 2]
    assert table.count() == 2
    assert table.verify().ok


def test_float_keys_order_as_in_java(catalog):
    table = catalog.create_table("d.t", "k DOUBLE, v INT", primary_key=["k"], options={"bucket": 1})
    keys = [float("nan"), 0.0, -0.0, float("inf"), -1.0]
    table.write(pa.table({"k": keys, "v": [0] * 5}))
    table.write(pa.table({"k": keys, "v": range(5)}))
    assert str(table.read().to_pydict()) == "{'k': [-1.0, -0.0, 0.0, inf, nan], 'v': [4, 2, 1, 3, 0]}"


def test_an_arrow_schema_gets_types_that_hold_its_values(catalog):
    given = pa.table(
        {
            "u": pa.array([2**64 - 1], pa.uint64()),
            "d": pa.array(["a"]).dictionary_encode(),
            "v": pa.array(["b"], pa.string_view()),
            "l": pa.array([[1]], pa.large_list(pa.uint8())),
            "t": pa.array([0], pa.timestamp("s", "Asia/Tokyo")),
        }
    )
    table = catalog.create_table("d.t", given.schema)
    table.write(given)
    assert table.read().to_pylist() == given.to_pylist()
    with pytest.raises(InvalidInput, match=r"d\.u: column 'x': Paimon has no type for Arrow's duration"):
        catalog.create_table("d.u", pa.schema({"x": pa.duration("s")}))
