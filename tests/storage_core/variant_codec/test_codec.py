import json
import random
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pytest
from pyspark.sql.types import VariantVal

from storage_core import InvalidInput, variant
from storage_core.types.parser import parse_type
from storage_core.variant_codec.binary import MAX_BYTES
from storage_core.variant_codec.extraction import extracted
from storage_core.variant_codec.shredder import assembled, shredded
from tests.support import documents
from tests.support.seeds import seeds


def round_trip(*texts):
    return variant.to_json(variant.parse_json(texts)).to_pylist()


@pytest.mark.parametrize("seed", seeds(5))
def test_pysparks_own_decoder_reads_our_bytes(seed):
    rng = random.Random(seed)
    texts = [documents.document(rng) for _ in range(100)]
    variants = variant.parse_json(texts)
    theirs = [VariantVal(v["value"], v["metadata"]).toJson() for v in variants.to_pylist()]
    # It rounds decimals to Python's default of 28 digits.
    assert [json.loads(text, parse_int=float) for text in theirs] == [
        json.loads(t, parse_int=float) for t in texts
    ]
    assert list(map(documents.loads, variant.to_json(variants).to_pylist())) == list(
        map(documents.loads, texts)
    )


@pytest.mark.parametrize("count", [255, 256, 257, 70_000])
def test_every_width_of_offsets_and_ids(count):
    wide = {f"k{i}": i for i in range(count)}
    rows = [wide, list(range(count)), {"a": "x" * count, "z": wide}, {"a": 1}, []]
    variants = variant.parse_json([json.dumps(row) for row in rows])
    assert variant.to_python(variants) == rows
    stored = shredded(variants.combine_chunks(), parse_type("ROW<k7 INT, z ROW<k200 BIGINT>>"))
    assert variant.to_python(assembled(stored)) == rows
    assert variant.get(variants, f"$.z.k{count - 1}", cast="int").to_pylist()[2] == count - 1


def test_numbers_keep_their_digits():
    kept = ["9" * 38, "-0.12345678901234567890123456789012345678", "9007199254740993", "0.0000001"]
    assert round_trip(*kept) == kept
    assert round_trip("1.50", "1e2", "1.2345678901234567890123e5", "1" + "0" * 40) == [
        *("1.5", "100.0", "123456.78901234567890123", "1.0E40")
    ]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"a": 1,}', "malformed"),
        ("", "truncated"),
        ("NaN", "malformed"),
        ("[1] 2", "malformed"),
        ('"\\ud800"', "JSON"),
        ('{"a": 1, "b": {"c": 1, "c": 2}}', "key 'c' twice"),
        ('{"a": 1, "a": "\\u003a"}', "key 'a' twice"),
        ("1" * 39, "38 digits"),
        ("[0." + "1" * 39 + "]", "38 digits"),
        ("1e400", "38 digits"),
        ("1e-400", "38 digits"),
        ("1e" + "9" * 30, "38 digits"),
        ("1" * 5000, "JSON"),
        ("[" * 501 + "]" * 501, "more than 500 deep"),
        ("[" * 100_000, "more than 500 deep"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_json_names_its_row_or_is_null(text, reason):
    with pytest.raises(InvalidInput, match=f"row 2, .*{reason}"):
        variant.parse_json(["1", None, text])
    assert variant.to_json(variant.parse_json(["1", text, "null"], strict=False)).to_pylist() == [
        "1",
        None,
        "null",
    ]


def test_the_limits_are_reached_and_not_passed():
    assert round_trip("[" * 500 + "]" * 500) == ["[" * 500 + "]" * 500]
    with pytest.raises(InvalidInput, match="larger than 128 MiB"):
        variant.parse_json([" " * MAX_BYTES + "1"])


def test_text_as_people_save_it():
    assert round_trip('\ufeff {\r\n\t"b": 1, "a": [ ]\r\n}\r\n') == ['{"a":[],"b":1}']


def test_the_three_nulls_stay_apart():
    found = variant.get(variant.parse_json(['{"a": null}', "{}", None, "null"]), "$.a")
    assert variant.to_json(found).to_pylist() == ["null", None, None, None]


def test_pythons_values():
    row = {
        "day": date(2024, 1, 2),
        "instant": datetime(2024, 1, 2, 3, 4, 5, 120_000, UTC),
        "local": datetime(1960, 1, 2, 3, 4, 50),
        "bytes": b"\xff\x00",
        "id": UUID(int=5),
        "numbers": [Decimal("1.25"), 0.1, 2**70, True, None, float("inf")],
    }
    variants = variant.from_python([row, None])
    assert variant.to_python(variants) == [row, None]
    assert variant.to_json(variants).to_pylist() == [
        (
            '{"bytes":"/wA=","day":"2024-01-02","id":"00000000-0000-0000-0000-000000000005",'
            '"instant":"2024-01-02 03:04:05.12+00:00","local":"1960-01-02 03:04:50",'
            '"numbers":[1.25,0.1,1180591620717411303424,true,null,"Infinity"]}'
        ),
        None,
    ]
    for wrong, reason in (({1: 2}, "key that is no string"), ([{1}], "holds a set")):
        with pytest.raises(InvalidInput, match=f"row 1 .*{reason}"):
            variant.from_python([1, wrong])


def test_a_cast_fails_or_gives_null():
    variants = variant.parse_json(['{"n": 1}', '{"n": null}', '{"n": "many"}'])
    assert variant.get(variants, "n", cast="int", strict=False).to_pylist() == [1, None, None]
    with pytest.raises(InvalidInput, match='"many", which is no INT'):
        variant.get(variants, "n", cast="int")


def test_shared_bytes_cannot_stand_for_a_huge_tree():
    value = b"\x00"
    for _ in range(40):  # each array has the one before it twice
        value = bytes([3, 2, 0, 0, len(value)]) + value
    with pytest.raises(InvalidInput, match="overlap"):
        variant.to_json(pa.array([{"value": value, "metadata": b"\x01\x00\x00"}], variant.TYPE))


@pytest.mark.parametrize("seed", seeds(3))
def test_damaged_bytes_give_only_our_errors(seed):
    rng = random.Random(seed)

    def damaged(data):
        data = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 6])):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 1, 1, 1, 3, 99])] = rng.choice(
                [rng.randbytes(1), b"\xff" * 4, b"", b"\0"]
            )
        return bytes(data)

    outcomes = set()
    for row in variant.parse_json([documents.document(rng) for _ in range(40)]).to_pylist():
        part = rng.choice(["value", "value", "value", "metadata"])
        column = pa.array([row, row | {part: damaged(row[part])}], variant.TYPE)
        shape, kind = parse_type(documents.shape(rng)), parse_type(rng.choice([*documents.LEAVES, "DATE"]))
        for work in (
            lambda: variant.to_json(column).validate(full=True),  # noqa: B023
            lambda: variant.to_python(column),  # noqa: B023
            lambda: extracted(column, documents.steps(rng), kind).validate(full=True),  # noqa: B023
            lambda: variant.to_json(assembled(shredded(column, shape))),  # noqa: B023
        ):
            try:
                work()
                outcomes.add("read")
            except InvalidInput:
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}
