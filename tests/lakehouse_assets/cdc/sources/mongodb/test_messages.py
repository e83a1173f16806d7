"""Whatever MongoDB allows in a document also arrives through Debezium's messages."""

import math
from datetime import UTC, datetime

import pytest

from lakehouse_assets.cdc import TableSpec
from tests.support.changes import mongo

FAR = {"$date": 300_000_000_000_000}
FAR_TEXT = '{"$date":{"$numberLong":"300000000000000"}}'
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def rows_after(feed, *batches, spec=None, **arguments):
    feed.tables, ids = {"t": spec or TableSpec()}, iter(range(1000))
    for batch in batches:
        feed.sync(*(mongo("c", {"_id": next(ids)} | document) for document in batch), **arguments)
    rows = feed.catalog.table("ods.t").read().sort_by("_id").drop_columns("_id").to_pylist()
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def test_a_new_field_of_several_types_is_text(feed):
    values = [10115, "AB1", True, {"a": 1}, {"a": "x"}, {"$date": 0}, FAR, {"$numberDouble": "NaN"}]
    texts = ["10115", "AB1", "true", '{"a":1}', '{"a":"x"}', "1970-01-01T00:00:00Z", FAR_TEXT, "NaN"]
    assert rows_after(feed, [{"v": it} for it in values], [{"v": 5}]) == [{"v": it} for it in [*texts, "5"]]


@pytest.mark.parametrize(
    ("first", "stored", "other", "text"),
    [
        (10115, 10115, "AB1", "AB1"),
        (10115, 10115, "7", "7"),
        (10115, 10115, {"a": [1]}, '{"a":[1]}'),
        (True, True, 1, "1"),
        (0.5, 0.5, {"$numberLong": str(2**53 + 1)}, str(2**53 + 1)),
        ({"$date": 0}, EPOCH, 5, "5"),
        ({"$date": 0}, EPOCH, FAR, FAR_TEXT),
        ({"$binary": "AP8=", "$type": "00"}, b"\0\xff", "AP8=", "AP8="),
    ],
)
def test_what_a_stored_column_cannot_hold_is_beside_it(feed, first, stored, other, text):
    rows = rows_after(feed, [{"v": first}], [{"v": other}, {"v": first}])
    assert rows == [{"v": stored}, {"v__text": text}, {"v": stored}]
    feed.sync(mongo("u", {"_id": 1, "v": first}))
    assert rows_after(feed) == [{"v": stored}] * 3


def test_a_far_date_and_an_infinity_as_first_values(feed):
    rows = rows_after(feed, [{"at": FAR, "x": {"$numberDouble": "Infinity"}}], [{"at": {"$date": 0}, "x": 1}])
    assert rows == [{"at__text": FAR_TEXT, "x": math.inf}, {"at": EPOCH, "x": 1.0}]


def test_a_document_with_two_spellings_keeps_both(feed):
    rows = rows_after(feed, [{"name": "a"}], [{"Name": "b", "name": "c", "_ID": 7}, {"Name": "d"}])
    assert rows == [{"name": "a"}, {"name": "c", "Name__d138": "b", "_ID__c15a": 7}, {"name": "d"}]


def test_an_excluded_field_is_in_no_further_column(feed):
    spec = TableSpec(exclude_columns="pin", computed={"hashed": "sha2(CAST(pin AS STRING), 256)"})
    rows = rows_after(feed, [{"pin": 1}], [{"pin": 2, "PIN": 3}, {"pin": FAR}], spec=spec)
    assert {name for row in rows for name in row} == {"hashed"}
