"""What is ordinary in a collection mirrors with no declaration."""

import json

import pytest
from bson import DatetimeMS, MaxKey, ObjectId

from lakehouse_assets import cdc
from lakehouse_assets.cdc import TableSpec

HEX = "65a1b2c3d4e5f60718293a4b"


def attempt(catalog, url, spec=None, **arguments):
    return cdc.sync(catalog, url, "ods", {"t": spec or TableSpec()}, **arguments)["t"]


def mirrored(catalog, url, spec=None, *, reloads=False, **arguments):
    result = attempt(catalog, url, spec, **arguments)
    assert result.error is None
    assert ("Loaded again" in str(result.warnings)) == reloads
    return documents(catalog.table("ods.t").read())


def documents(rows):
    return [
        {name: it for name, it in row.items() if it is not None} for row in rows.sort_by("_id").to_pylist()
    ]


def test_a_field_that_gets_a_second_type_becomes_text_once(catalog, shop, url):
    shop.t.insert_one({"_id": 1, "zip": 10115, "ok": True, "big": 2**53 + 1, "n": 1, "in": {"a": 1}})
    before = mirrored(catalog, url)
    catalog.table("ods.t").create_tag("before")
    shop.t.insert_one({"_id": 2, "zip": "AB1", "ok": {"a": [1]}, "big": 0.5, "n": 0.5, "in": {"a": "x"}})
    assert mirrored(catalog, url, reloads=True) == [
        {"_id": 1, "zip": "10115", "ok": "true", "big": "9007199254740993", "n": 1.0, "in": '{"a":1}'},
        {"_id": 2, "zip": "AB1", "ok": '{"a":[1]}', "big": "0.5", "n": 0.5, "in": '{"a":"x"}'},
    ]
    shop.t.insert_one({"_id": 3, "zip": 7})
    assert mirrored(catalog, url)[-1] == {"_id": 3, "zip": "7"}
    assert documents(catalog.table("ods.t").read(tag="before")) == before
    shop.t.delete_one({"_id": 2})
    assert [row["zip"] for row in mirrored(catalog, url, reload=["t"], reloads=True)] == ["10115", "7"]
    assert cdc.reconcile(catalog, url, "ods", {"t": TableSpec()})["t"].changed == 0


@pytest.mark.parametrize("connections", [1, 4])
def test_a_first_load_whose_ranges_have_different_types(catalog, shop, url, connections):
    shop.t.insert_many([{"_id": n, "v": it} for n, it in enumerate([1, 2, "a", "b", True, False])])
    rows = mirrored(catalog, f"{url}&chunk_rows=2&connections={connections}", reloads=connections == 1)
    assert [row["v"] for row in rows] == ["1", "2", "a", "b", "true", "false"]


def test_rows_that_only_the_table_keeps_do_not_lose_a_field_that_becomes_text(catalog, shop, url):
    spec = TableSpec(options={"ignore-delete": True})
    shop.t.insert_one({"_id": 1, "zip": 10115})
    mirrored(catalog, url, spec)
    shop.t.delete_many({})
    shop.t.insert_one({"_id": 2, "zip": "AB1"})
    assert mirrored(catalog, url, spec, reloads=True) == [
        {"_id": 1, "zip_old": 10115},
        {"_id": 2, "zip": "AB1"},
    ]


def test_merged_collections_whose_fields_have_different_types(catalog, shop, url):
    spec = TableSpec(source="t_*")
    shop.t_1.insert_one({"_id": 1, "a": 1, "b": "x"})
    shop.t_2.insert_one({"_id": 2})
    mirrored(catalog, url, spec)
    shop.t_2.insert_one({"_id": 3, "b": 1.0})
    assert mirrored(catalog, url, spec)[-1] == {"_id": 3, "b": "1.0"}
    shop.t_2.insert_one({"_id": 4, "a": "y"})
    assert [row.get("a") for row in mirrored(catalog, url, spec, reloads=True)] == ["1", None, None, "y"]


def test_fields_that_differ_only_in_case_keep_their_own_columns(catalog, shop, url):
    shop.t.insert_one({"_id": 1, "name": "a", "Name": 1})
    first = {"_id": 1, "name": "a", "Name__d138": 1}
    assert mirrored(catalog, url) == [first]
    shop.t.insert_many([{"_id": 0, "Name": 2, "_ID": "x"}])
    expected = [{"_id": 0, "Name__d138": 2, "_ID__c15a": "x"}, first]
    assert mirrored(catalog, url) == expected
    assert mirrored(catalog, f"{url}&chunk_rows=1&connections=1", reload=["t"], reloads=True) == expected
    shop.t.insert_one({"_id": 2, "Name": "b"})
    assert [row["Name__d138"] for row in mirrored(catalog, url, reloads=True)] == ["2", "1", "b"]
    shop.t.drop()
    shop.t.insert_one({"_id": 3, "NAME": "c"})
    assert mirrored(catalog, url, reloads=True) == [{"_id": 3, "NAME__93b2": "c"}]


def test_dots_in_the_names_of_collections_and_fields(catalog, shop, url):
    for values in ([1], [1, "x"]):
        for name in ("fs.files", "fs_files"):
            shop[name].insert_one({"_id": len(values), "of": name, "a.b": values[-1]})
        results = cdc.sync(catalog, url, "ods", {}, discover=True)
        assert {name: it.error for name, it in results.items()} == {"fs__files": None, "fs_files": None}
    for table, name in (("fs__files", "fs.files"), ("fs_files", "fs_files")):
        expected = [{"_id": 1, "of": name, "a.b": "1"}, {"_id": 2, "of": name, "a.b": "x"}]
        assert documents(catalog.table(f"ods.{table}").read()) == expected


@pytest.mark.parametrize(
    ("ids", "keys"),
    [
        ([1], [1, 7]),
        ([ObjectId(HEX)], [HEX, '{"$numberLong":"7"}']),
        ([1, "1"], ["1", '{"$numberLong":"1"}', '{"$numberLong":"7"}']),
        ([MaxKey()], ['{"$maxKey":1}', '{"$numberLong":"7"}']),
    ],
)
def test_the_first_documents_after_an_empty_load_decide_the_type_of_the_key(catalog, shop, url, ids, keys):
    shop.create_collection("t")
    assert mirrored(catalog, url) == []
    assert not cdc.poll(catalog, url, "ods", {"t": TableSpec()})
    shop.t.insert_many([{"_id": it} for it in ids])
    mirrored(catalog, url)
    shop.t.insert_one({"_id": 7})
    assert [row["_id"] for row in mirrored(catalog, url)] == keys
    assert [row["_id"] for row in mirrored(catalog, url, reload=["t"], reloads=True)] == keys
    shop.t.delete_many({})
    assert mirrored(catalog, url) == []


def test_a_fraction_between_whole_keys_in_a_first_load(catalog, shop, url):
    shop.t.insert_many([{"_id": 1}, {"_id": 2.5}, {"_id": 3}])
    keys = [json.loads(row["_id"]) for row in mirrored(catalog, url, reloads=True)]
    assert keys == [{"$numberDouble": "2.5"}, {"$numberLong": "1"}, {"$numberLong": "3"}]


def test_a_key_of_another_type_among_stored_numbers_stops_the_table_until_its_remedy(catalog, shop, url):
    shop.t.insert_one({"_id": 1})
    mirrored(catalog, url)
    shop.t.insert_one({"_id": "1"})
    for _ in range(2):
        assert "Declare it a STRING, rename or drop the table" in str(attempt(catalog, url).error)
    catalog.rename_table("ods.t", "ods.before")
    rows = mirrored(catalog, url, TableSpec(columns={"_id": "STRING"}))
    assert rows == [{"_id": "1"}, {"_id": '{"$numberLong":"1"}'}]


def test_a_far_date_is_beside_its_column_until_it_is_mended(catalog, shop, url):
    shop.t.insert_one({"_id": 1, "at": DatetimeMS(2**60)})
    assert mirrored(catalog, url) == [{"_id": 1, "at__text": f'{{"$date":{{"$numberLong":"{2**60}"}}}}'}]
    shop.t.update_one({"_id": 1}, {"$set": {"at": DatetimeMS(0)}})
    assert [list(row) for row in mirrored(catalog, url)] == [["_id", "at"]]
    shop.t.insert_one({"_id": 2, "name": DatetimeMS(0), "Name": DatetimeMS(2**60)})
    assert list(mirrored(catalog, url)[1]) == ["_id", "name", "Name__d138__text"]


@pytest.mark.parametrize("loaded", [True, False])
def test_a_misspelt_exclusion_stops_the_table_before_the_field_is_stored(catalog, shop, url, loaded):
    misspelt = TableSpec(exclude_columns="pasword")
    if not loaded:
        shop.t.insert_one({"_id": 0})
        mirrored(catalog, url, misspelt)
    shop.t.insert_one({"_id": 1, "password": "secret"})
    assert "Did you mean 'password'" in str(attempt(catalog, url, misspelt).error)
    assert catalog.table("ods.t").schema.names == ["_id"]
    spec = TableSpec(exclude_columns="password")
    assert mirrored(catalog, url, spec, reloads=True)[-1] == {"_id": 1}
    shop.t.insert_one({"_id": 2, "passwords": 3, "PassWord": "secret"})  # near a name that has matched
    assert mirrored(catalog, url, spec)[-1] == {"_id": 2, "passwords": 3}


def test_a_large_integer_and_a_fraction_in_two_batches_of_one_commit(catalog, shop, url, monkeypatch):
    monkeypatch.setattr("lakehouse_assets.cdc.sink.databases.change_buffer._DECODE_BYTES", 1)
    shop.t.insert_one({"_id": 0, "n": 1})
    mirrored(catalog, url)
    shop.t.insert_many([{"_id": 1, "n": 2**53 + 1}, {"_id": 2, "n": 0.5}])
    assert [row["n"] for row in mirrored(catalog, url, reloads=True)] == ["1", "9007199254740993", "0.5"]
