"""Documents as rows: the right values, and the same from the full load as from the change stream."""

from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import bson
import pytest
from bson import (
    Binary,
    Code,
    DatetimeMS,
    DBRef,
    Decimal128,
    Int64,
    MaxKey,
    MinKey,
    ObjectId,
    Regex,
    Timestamp,
)
from bson.raw_bson import RawBSONDocument

from lakehouse_assets.cdc.sources.database import Reading
from lakehouse_assets.cdc.sources.mongodb.documents import rows_of
from storage_core.errors import InvalidInput
from storage_core.types.parser import parse_type
from tests.support.source_logs import Watcher, loaded, opened

HEX, DASHED = "65a1b2c3d4e5f60718293a4b", "12345678-1234-5678-1234-567812345678"
MOMENT = datetime(2024, 1, 1, 8, 0, 0, 123000, UTC)
VALUES = [
    ("é😀\0", "é😀\0"),
    (-(2**31), -(2**31)),
    (Int64(2**63 - 1), 2**63 - 1),
    (0.1, 0.1),
    (float("inf"), float("inf")),
    (True, True),
    (MOMENT, MOMENT),
    (ObjectId(HEX), HEX),
    (Decimal128("1234567890123456789012345678901.230"), "1234567890123456789012345678901.230"),
    (Binary.from_uuid(UUID(DASHED)), DASHED),
    (b"\0\xff", b"\0\xff"),
    (Binary(b"\1", 128), b"\1"),
    ([1, "é", None, 2.0], '[1,"é",null,2.0]'),
    (
        {"z": Int64(2**60), "at": MOMENT},
        '{"z":1152921504606846976,"at":{"$date":"2024-01-01T08:00:00.123Z"}}',
    ),
    ([float("nan"), "é", ObjectId(HEX)], f'[{{"$numberDouble":"NaN"}},"é",{{"$oid":"{HEX}"}}]'),
    ([b"\1", Decimal128("1.0")], '[{"$binary":{"base64":"AQ==","subType":"00"}},{"$numberDecimal":"1.0"}]'),
    ([DatetimeMS(2**62)], '[{"$date":{"$numberLong":"4611686018427387904"}}]'),
    (DBRef("c", 1), '{"$ref":"c","$id":1}'),
    (Regex("^a", "i"), '{"$regularExpression":{"pattern":"^a","options":"i"}}'),
    (Timestamp(5, 1), '{"$timestamp":{"t":5,"i":1}}'),
    (Code("f()"), '{"$code":"f()"}'),
    (MinKey(), '{"$minKey":1}'),
]
IDS = [
    ObjectId(HEX), HEX, f'"{HEX}"', "1", 1, '{"$numberLong":"1"}', 1.5, "1.5", True, "true", None, "null", "",
    {"a": 1, "b": "x"}, MOMENT, Binary.from_uuid(UUID(DASHED)), DASHED, b"1", MinKey(),
    Decimal128("2.5"), MaxKey(),
]  # fmt: skip


def both(shop, url, documents):
    shop.create_collection("t")
    watcher = Watcher(url)
    shop.t.insert_many(documents)
    logged = watcher.decoded().rows
    assert logged.sort_by("_id") == loaded(url).select(logged.column_names).sort_by("_id")
    return logged


def test_every_type_keeps_its_values(shop, url):
    document = {f"f{at}": value for at, (value, _) in enumerate(VALUES)}
    rows = both(shop, url, [{"_id": 1, **document, "nothing": None}, {"_id": 2.0, "f0": None}])
    expected = {f"f{at}": [value, None] for at, (_, value) in enumerate(VALUES)}
    assert rows.to_pydict() == {"_id": [1, 2], **expected}


@pytest.mark.parametrize("ms", [253_402_300_800_000, -62_135_596_800_001, 2**63 - 1])
def test_a_date_outside_the_years_1_to_9999_is_null_and_its_text_is_beside_it(shop, url, ms):
    rows = both(shop, url, [{"_id": 1, "at": DatetimeMS(ms)}, {"_id": 2, "at": MOMENT}])
    assert rows["at"].to_pylist() == [None, MOMENT]
    assert rows["at__text"].to_pylist() == [f'{{"$date":{{"$numberLong":"{ms}"}}}}', None]


def test_ids_of_every_type_stay_apart_and_are_each_loaded_once(shop, url):
    rows = both(shop, url, [{"_id": value, "n": n} for n, value in enumerate(IDS)])
    assert len(rows["_id"].unique()) == len(IDS)
    assert rows["_id"].to_pylist()[:5] == [HEX, f'"{HEX}"', f'"\\"{HEX}\\""', "1", '{"$numberLong":"1"}']
    reading = Reading(types={"_id": parse_type("STRING")})
    for size in (2, 3, len(IDS) - 1, len(IDS)):  # MaxKey inside a range, and where the next would begin
        assert loaded(url, rows=size, reading=reading).sort_by("n") == rows
    with opened(url) as source:
        (table,) = source.tables()
        assert len(source.chunks(table, 2)) == 10
        assert source.fetch(table, rows.select(["_id"]), reading).sort_by("n") == rows


@pytest.mark.parametrize(
    "options",
    [{"collation": {"locale": "de", "strength": 1}}, {"clusteredIndex": {"key": {"_id": 1}, "unique": True}}],
)
def test_chunks_of_collections_with_their_own_order(shop, url, options):
    names = ["a", "B", "c", "Ö", "p", "Q", "z"]
    shop.create_collection("t", **options).insert_many([{"_id": name} for name in names])
    assert sorted(loaded(url, rows=2)["_id"].to_pylist()) == sorted(names)


def spoilt(document):
    """The document with a byte that is not UTF-8 in place of each tilde."""
    return RawBSONDocument(bson.encode(document).replace(b"~", b"\xff"))


def test_bytes_that_are_not_utf8_are_written_out_beside_the_column(shop, url):
    values = ["a~b", {"k": "~"}, "\ufffd"]
    rows = both(shop, url, [spoilt({"_id": n, "n": n, "v": it, "w~": 1}) for n, it in enumerate(values)])
    assert rows["v"].to_pylist() == [None, None, "\ufffd"]
    assert rows["v__text"].to_pylist() == ["a\\xffb", '{"k":"\\xff"}', None]
    assert rows["w\ufffd"].to_pylist() == [1, 1, 1]


@pytest.mark.parametrize("rows", [1, 9])
def test_an_id_that_is_not_utf8_is_refused_until_it_is_replaced(shop, url, rows):
    shop.t.insert_many([{"_id": "a"}, spoilt({"_id": "b~"})])
    with pytest.raises(InvalidInput, match="_id is not valid UTF-8"):
        loaded(url, rows=rows)
    shop.t.delete_one(spoilt({"_id": "b~"}))
    assert loaded(url, rows=rows)["_id"].to_pylist() == ["a"]


def decoded(values, declared=None):
    reading = Reading(types={"V": parse_type(declared)}, declared=frozenset("v")) if declared else Reading()
    return rows_of([{"_id": n, "v": value} for n, value in enumerate(values)], reading).to_pydict()


def column(values, declared=None):
    return decoded(values, declared)["v"]


@pytest.mark.parametrize(
    ("values", "declared", "expected"),
    [
        ([1, 2.5, Int64(2**60)], None, [1.0, 2.5, 2.0**60]),
        (["a", {"b": 1}, ObjectId(HEX)], None, ["a", '{"b":1}', HEX]),
        ([1, "a", True, float("nan")], None, ["1", "a", "true", "NaN"]),
        ([0.5, 2**53 + 1], None, ["0.5", "9007199254740993"]),
        ([1, "a", True, 2.5, None], "STRING", ["1", "a", "true", "2.5", None]),
        ([Decimal128("7.9"), 1, 0.1, None], "DECIMAL(5, 2)", [Decimal("7.90"), 1, Decimal("0.10"), None]),
        (["a", {"b": 1}], "VARIANT", ['"a"', '{"b":1}']),
    ],
)
def test_mixed_and_declared_types(values, declared, expected):
    assert column(values, declared) == expected


@pytest.mark.parametrize(
    ("value", "declared", "text"),
    [
        (2**53 + 1, "DOUBLE", "9007199254740993"),
        (float("nan"), "BIGINT", "NaN"),
        (0.5, "BIGINT", "0.5"),
        (2**31, "INT", "2147483648"),
        (Decimal128("1.005"), "DECIMAL(5, 2)", "1.005"),
        (Decimal128("1E+6000"), "DECIMAL(5, 2)", "1E+6000"),
        (Decimal128("1000"), "DECIMAL(5, 2)", "1000"),
        (Decimal128("NaN"), "DECIMAL(5, 2)", "NaN"),
        (float("-inf"), "DECIMAL(5, 2)", "-Infinity"),
    ],
)
def test_a_number_that_its_declared_column_cannot_hold_is_beside_it(value, declared, text):
    assert decoded([value, 1], declared) == {"_id": [0, 1], "v": [None, 1], "v__text": [text, None]}


@pytest.mark.parametrize("declared", ["BIGINT", "DECIMAL(5, 2)"])
def test_a_value_of_another_type_than_the_declared_one_is_refused(declared):
    with pytest.raises(InvalidInput, match=r"field 'v'.*cannot hold \"a\".*STRING"):
        column(["a"], declared)


def test_documents_that_use_values_as_field_names_are_refused():
    with pytest.raises(InvalidInput, match="2,000 top-level fields"):
        rows_of([{"_id": n, f"user{n}": 1} for n in range(2001)], Reading())
