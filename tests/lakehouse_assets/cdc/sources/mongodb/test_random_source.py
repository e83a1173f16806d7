"""Random documents, DDL, restores and restarts. The oracle is what PyMongo reads from the server."""

import json
import math
from datetime import UTC, datetime

import pytest
from bson import DatetimeConversion, DatetimeMS, Decimal128, ObjectId, json_util

from tests.support.mongodb import Private
from tests.support.random_source import RandomSource, drive
from tests.support.seeds import seeds

IDS = {
    "orders": list(range(12)),
    "users": [*(ObjectId(f"{n:024x}") for n in range(8)), "a", "b"],
    "fs.files": [f"file{n}" for n in range(8)],
}
KINDS = [
    [0, 7, -(2**40)],
    [0.5, 3, math.inf, math.nan],
    ["a", "é", ""],
    [True, False],
    [datetime(2024, 1, 1, tzinfo=UTC), DatetimeMS(2**60)],
    [{"a": 1}, {"a": "x"}, [1, "x"], 2**53 + 1, Decimal128("1.50")],
]
SECOND_COLUMNS = {"Name__d138": "Name", "name__7e06": "name"}


class RandomMongoDB(RandomSource):
    def __init__(self, server, seed):
        super().__init__(seed)
        self.server, self.url, self.backups = server, server.url, []
        self.kinds = {field: self.rng.choice(KINDS) for field in ("a", "b", "c", "name", "Name")}
        server.shop.create_collection("orders")
        for _ in range(3):
            self.replace()

    def steps(self):
        rows = {self.replace: 25, self.update: 15, self.delete: 8, self.transaction: 4, self.change_a_type: 3}
        ddl = {self.empty: 1, self.drop: 1, self.swap: 1, self.keep_images: 1}
        return rows | ddl | {self.elect: 1, self.back_up_or_restore: 3}

    def _some(self):
        name = self.rng.choice(list(IDS))
        return self.server.shop[name], {"_id": self.rng.choice(IDS[name])}

    def _fields(self, count):
        return {it: self.rng.choice(self.kinds[it]) for it in self.rng.sample(list(self.kinds), count)}

    def replace(self, session=None):
        collection, key = self._some()
        collection.replace_one(key, fields := self._fields(3), upsert=True, session=session)
        return f"{collection.name} {key | fields}"

    def update(self, session=None):
        collection, key = self._some()
        change = {self.rng.choice(["$set", "$unset"]): self._fields(1)}
        collection.update_many(self.rng.choice([key, {}]), change, session=session)
        return f"{collection.name} {change}"

    def delete(self, session=None):
        collection, key = self._some()
        collection.delete_one(key, session=session)

    def transaction(self):
        with self.server.shop.client.start_session() as session, session.start_transaction():
            for step in self.rng.choices([self.replace, self.update, self.delete], k=4):
                step(session)
            if self.rng.random() < 0.3:
                session.abort_transaction()

    def change_a_type(self):
        self.kinds[self.rng.choice(list(self.kinds))] = self.rng.choice(KINDS)

    def empty(self):
        self._some()[0].delete_many({})

    def drop(self):
        self._some()[0].drop()

    def swap(self):
        collection, _ = self._some()
        collection.aggregate([{"$limit": 5}, {"$out": collection.name}])

    def keep_images(self):
        for name in self.server.shop.list_collection_names():
            self.server.shop.command("collMod", name, changeStreamPreAndPostImages={"enabled": True})

    def elect(self):
        self.server.elect()

    def back_up_or_restore(self):
        """Both restart the server. A restore may also undo an earlier one."""
        if len(self.backups) < self.rng.choice([1, 2]):
            self.backups.append(f"backup{len(self.backups)}")
            self.server.back_up(self.backups[-1])
            return f"made {self.backups[-1]}"
        self.server.restore(name := self.rng.choice(self.backups))
        return f"restored {name}"

    def source_rows(self):
        shop = self.server.shop
        return {
            name.replace(".", "__"): [
                {field: plain(it) for field, it in row.items()} for row in shop[name].find()
            ]
            for name in sorted(shop.list_collection_names())
        }

    def mirror_rows(self, table, columns):
        """Every column counts, since a field that no document has must be null."""
        rows = table.read().to_pylist()
        return [{field(name): plain(it) for name, it in row.items() if it is not None} for row in rows]


def field(column):
    return SECOND_COLUMNS.get(name := column.removesuffix("__text"), name)


def plain(value):
    """The same for a value and for its text."""
    if isinstance(value, ObjectId | Decimal128):
        value = str(value)
    if isinstance(value, str) and not ObjectId.is_valid(value):
        try:
            value = json_util.loads(
                value, json_options=json_util.JSONOptions(datetime_conversion=DatetimeConversion.DATETIME_MS)
            )
        except json.JSONDecodeError:
            return value
    if isinstance(value, datetime):
        value = DatetimeMS(value)
    return repr(value) if isinstance(value, DatetimeMS) else value


@pytest.mark.parametrize("seed", seeds(1))
def test_every_mirror_equals_its_collection_after_each_round(catalog, mongodb, tmp_path, seed):
    with Private(tmp_path / "server") as server:
        drive(catalog, RandomMongoDB(server, seed), most_stopped=0)
