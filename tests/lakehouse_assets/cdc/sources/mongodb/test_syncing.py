"""MongoDB into tables, from the URL on. The oracle is what PyMongo reads from the server."""

import json
import random
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from bson import Decimal128, ObjectId
from pymongo import MongoClient
from pymongo.errors import DuplicateKeyError

from lakehouse_assets import cdc
from lakehouse_assets.cdc import TableSpec
from storage_core import Catalog
from tests.support.mirroring import survive_kills
from tests.support.mongodb import initiate, started
from tests.support.seeds import seeds
from tests.support.tools import free_port


def sync(catalog, url, spec=None, **arguments):
    return cdc.sync(catalog, url, "ods", {"t": spec or TableSpec()}, **arguments)["t"]


def documents(catalog, name="t"):
    rows = catalog.table(f"ods.{name}").read().sort_by("_id").to_pylist()
    return [{field: value for field, value in row.items() if value is not None} for row in rows]


def test_fields_become_columns_as_they_appear_and_widen(catalog, shop, url):
    shop.t.insert_many(
        [{"_id": 1, "n": 1}, {"_id": 2, "n": 2}, {"_id": 3, "Name": "a", "price": Decimal128("7.9")}]
    )
    spec = TableSpec(columns={"price": "DECIMAL(5, 2)"})
    assert sync(catalog, f"{url}&chunk_rows=2", spec).error is None
    shop.t.update_one({"_id": 1}, {"$set": {"n": 1.5, "at": datetime(2024, 1, 1), "tags": ["x"]}})
    shop.t.update_one({"_id": 3}, {"$unset": {"Name": 1}})
    assert sync(catalog, url, spec).error is None
    assert documents(catalog) == [
        {"_id": 1, "n": 1.5, "at": datetime(2024, 1, 1, tzinfo=UTC), "tags": '["x"]'},
        {"_id": 2, "n": 2.0},
        {"_id": 3, "price": Decimal("7.90")},
    ]


def test_an_update_and_a_delete_in_one_transaction_leave_no_row(catalog, shop, url):
    shop.t.insert_many([{"_id": 1, "v": "a"}, {"_id": 2, "v": "a"}])
    sync(catalog, url)
    with shop.client.start_session() as session, session.start_transaction():
        shop.t.update_one({"_id": 1}, {"$set": {"v": "b"}}, session=session)
        shop.t.delete_one({"_id": 1}, session=session)
    assert sync(catalog, url).error is None
    assert documents(catalog) == [{"_id": 2, "v": "a"}]


def test_a_value_of_another_type_than_the_declared_one_stops_the_table_until_that_is_text(catalog, shop, url):
    shop.t.insert_one({"_id": 1, "zip": 10115})
    sync(catalog, url, spec := TableSpec(columns={"zip": "BIGINT"}))
    shop.t.insert_one({"_id": 2, "zip": "SW1A"})
    assert 'cannot hold "SW1A"' in str(sync(catalog, url, spec).error)
    assert sync(catalog, url, TableSpec(columns={"zip": "STRING"}), reload=["t"]).error is None
    assert documents(catalog) == [{"_id": 1, "zip": "10115"}, {"_id": 2, "zip": "SW1A"}]


def test_or_that_change_alone_is_rejected(catalog, shop, url):
    shop.t.insert_one({"_id": 1, "zip": 10115})
    sync(catalog, url, spec := TableSpec(columns={"zip": "BIGINT"}))
    shop.t.insert_many([{"_id": 2, "zip": "SW1A"}, {"_id": 3, "zip": 75001}])
    assert sync(catalog, url, spec, rejects="ods.rejects").rejected == 1
    assert [row["_id"] for row in documents(catalog)] == [1, 3]


def test_a_collection_that_is_dropped_and_made_again(catalog, shop, url):
    shop.t.insert_one({"_id": 1, "v": "old"})
    sync(catalog, url)
    shop.t.drop()
    shop.create_collection("t")
    assert sync(catalog, url).error is None
    assert documents(catalog) == []
    shop.t.insert_one({"_id": 3})
    assert cdc.poll(catalog, url, "ods", {"t": TableSpec()})
    sync(catalog, url)
    shop.t.delete_many({})
    sync(catalog, url)
    assert not cdc.poll(catalog, url, "ods", {"t": TableSpec()})
    shop.t.insert_one({"_id": 2})
    assert sync(catalog, url).error is None
    assert documents(catalog) == [{"_id": 2}]


def test_an_empty_collection_takes_the_declared_type_of_id(catalog, shop, url):
    shop.create_collection("t")
    for key in (1, 2):
        assert sync(catalog, url, TableSpec(columns={"_id": "BIGINT"})).error is None
        shop.t.insert_one({"_id": key})
    assert documents(catalog) == [{"_id": 1}]


def test_reconciliation_repairs_rows_that_were_tampered_with(catalog, shop, url):
    shop.t.insert_many([{"_id": ObjectId(f"{n:024x}"), f"f{n}": n} for n in range(3)])
    sync(catalog, url)
    table, expected = catalog.table("ods.t"), documents(catalog)
    table.write(pa.table({"_id": [f"{1:024x}", "stray"], "f0": [7, 7]}))
    cdc.reconcile(catalog, f"{url}&chunk_rows=2", "ods", {"t": TableSpec()}, repair=True)
    assert documents(catalog) == expected


def test_a_load_on_spark(catalog, shop, url, spark):
    shop.t.insert_many(expected := [{"_id": n, f"f{n}": n} for n in range(3)])
    assert sync(catalog, f"{url}&chunk_rows=2", engine="spark", spark=lambda: spark).engine == "spark"
    assert documents(catalog) == expected


def test_a_sharded_cluster_whose_documents_move_or_share_an_id(catalog, mongodb, tmp_path):
    config, shard, router = free_port(), free_port(), free_port()
    beat = ["--setParameter", "periodicNoopIntervalSecs=1"]
    with ExitStack() as stack:
        clients = {}
        for name, port, role in (("config", config, "--configsvr"), ("other", shard, "--shardsvr")):
            stack.enter_context(started("mongod", tmp_path / name, port, role, "--replSet", name, *beat))
            clients[name] = stack.enter_context(MongoClient("127.0.0.1", port, directConnection=True))
        for name, client in clients.items():
            initiate(client, client.address[1], _id=name)
        stack.enter_context(started("mongos", tmp_path, router, "--configdb", f"config/127.0.0.1:{config}"))
        root = stack.enter_context(MongoClient("127.0.0.1", router))
        root.admin.command("transitionFromDedicatedConfigServer")
        root.admin.command("addShard", f"other/127.0.0.1:{shard}")
        root.admin.command("shardCollection", "shop.t", key={"region": "hashed"})
        root.shop.t.insert_many([{"_id": n, "region": n} for n in range(20)])
        url = f"mongodb://127.0.0.1:{router}/shop?chunk_rows=6"
        assert sync(catalog, url).error is None
        for n in range(10):
            root.shop.t.update_one({"_id": n, "region": n}, {"$set": {"region": n + 100}})
        root.shop.t.delete_many({"_id": {"$gt": 15}})
        assert sync(catalog, url).error is None
        assert documents(catalog) == list(root.shop.t.find(sort=[("_id", 1)]))

        for region in range(200, 240):  # until one falls on the shard that lacks this _id
            with suppress(DuplicateKeyError):
                root.shop.t.insert_one({"_id": 12, "region": region})
                break
        assert "several shards of shop.t have a document with the _id 12" in str(sync(catalog, url).error)
        assert "several shards" in str(sync(Catalog(tmp_path / "loaded"), url).error)
        root.shop.t.delete_one({"_id": 12, "region": region})
        assert sync(catalog, url).error is None
        assert documents(catalog) == list(root.shop.t.find(sort=[("_id", 1)]))


class Workload:
    """Transactions and single writes on three collections, new fields, and now and then a new collection."""

    def __init__(self, shop, seed):
        self.shop, self.rng, self.fields = shop, random.Random(seed), ["n"]
        self.ids = [ObjectId(f"{n:024x}") for n in range(150)] + [f"name{n}" for n in range(150)]
        shop.orders.insert_many([{"_id": n, "n": n} for n in range(300)])
        shop.users.insert_many([{"_id": key, "tags": [1]} for key in self.ids])
        shop.visits.insert_one({"n": 0})

    def change(self, session=None):
        rng, shop, own = self.rng, self.shop, {"session": session}
        order, user, field = (
            {"_id": rng.randrange(400)},
            {"_id": rng.choice(self.ids)},
            rng.choice(self.fields),
        )
        rng.choice([
            lambda: shop.orders.update_one(order, {"$inc": {field: 1}}, upsert=True, **own),
            lambda: shop.orders.update_many({"n": order["_id"] % 9}, {"$set": {field: 5}}, **own),
            lambda: shop.orders.update_one(order, {"$unset": {field: 1}}, **own),
            lambda: shop.orders.delete_one(order, **own),
            lambda: shop.users.replace_one(user, {"tags": [rng.random()], "ok": True}, upsert=True, **own),
            lambda: shop.users.update_one(user, {"$push": {"tags": {"é": field}}}, **own),
            lambda: shop.users.delete_one(user, **own),
            lambda: shop.visits.insert_one({"n": 1}, **own),
        ])()  # fmt: skip

    def step(self):
        luck = self.rng.random()
        if luck < 0.002:
            self.shop.users.aggregate([{"$limit": 250}, {"$out": "users"}])
        elif luck < 0.01 and len(self.fields) < 5:
            self.fields.append(f"f{len(self.fields)}")
        elif luck < 0.7:
            self.change()
        else:
            with self.shop.client.start_session() as session, session.start_transaction():
                for _ in range(self.rng.randint(2, 6)):
                    self.change(session)
                if luck > 0.95:
                    session.abort_transaction()


@pytest.mark.parametrize("seed", seeds(1))
def test_tables_equal_the_source_after_a_workload_during_which_the_sync_is_killed(catalog, shop, url, seed):
    workload, images = Workload(shop, seed), seed % 2 == 1
    tables = {"orders": TableSpec(), "users": TableSpec(), "visits": TableSpec(append_only=True)}
    for name in tables:
        shop.command("collMod", name, changeStreamPreAndPostImages={"enabled": images})
    survive_kills(catalog, f"{url}&chunk_rows=120&connections=3", tables, workload.step, seed=seed)
    for name in tables:
        found = [
            row | ({"tags": json.loads(row["tags"])} if "tags" in row else {})
            for row in documents(catalog, name)
        ]
        expected = [
            it | {"_id": it["_id"] if name == "orders" else str(it["_id"])} for it in shop[name].find()
        ]
        assert found == sorted(expected, key=lambda it: it["_id"])
