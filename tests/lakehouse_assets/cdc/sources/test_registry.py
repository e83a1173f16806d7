"""A new kind of database needs only a package with `connect`, and its name in the list of kinds."""

import sys
from types import SimpleNamespace

import numpy as np
import pyarrow as pa

from lakehouse_assets import cdc
from lakehouse_assets.cdc.sources.database import (
    Altered,
    Boundary,
    Database,
    Decoded,
    Rows,
    SourceColumn,
    SourceTable,
)
from lakehouse_assets.clients import address
from storage_core.format.schema import UPDATE_AFTER

ORIGIN = ("shop", "", "t")


def decode(items, reading):
    kinds = np.full(len(items), UPDATE_AFTER, np.int8)
    return Decoded(pa.Table.from_pylist(items), kinds, np.arange(len(items)))


decode.columns = None


class InMemory(Database):
    def __init__(self):
        self.column, self.values, self.events = "v", {1: "a", 2: "b"}, []

    def upsert(self, key, value):
        self.values[key] = value
        self.events.append(Rows(ORIGIN, self.position(1), 0, decode, [{"id": key, self.column: value}], 1))

    def rename(self, column):
        self.events.append(Altered(ORIGIN, self.position(1), renamed={self.column: column}))
        self.column = column

    def identity(self):
        return "memory"

    def tables(self):
        return [
            SourceTable(ORIGIN, (SourceColumn("id", "BIGINT"), SourceColumn(self.column, "STRING")), ("id",))
        ]

    def check_server(self):
        return []

    def check_tables(self, wanted):
        return {}

    def position(self, ahead=0):
        return f"{len(self.events) + ahead:09}"

    def chunks(self, table, rows):
        return ["all"]

    def read(self, table, chunk, reading):
        yield pa.table({"id": list(self.values), self.column: list(self.values.values())})

    def fetch(self, table, keys, reading):
        return next(self.read(table, "all", reading)).join(keys, "id", join_type="left semi")

    def log(self, tables, start):
        yield from self.events[int(start) :]
        while True:
            yield Boundary(self.position())

    def check_position(self, position):
        assert position <= self.position()

    def close(self):
        pass


def test_a_database_that_knows_nothing_of_tables_is_loaded_followed_and_renamed(catalog, monkeypatch):
    source = InMemory()
    package = SimpleNamespace(connect=lambda address, reader: source)
    monkeypatch.setitem(sys.modules, "lakehouse_assets.cdc.sources.memory", package)
    monkeypatch.setitem(address.DATABASES, "memory", ())

    def synced():
        result = cdc.sync(catalog, "memory://127.0.0.1/shop", "ods", {"t": cdc.TableSpec()})["t"]
        assert (result.error, result.warnings) == (None, ())
        return catalog.table("ods.t").read().sort_by("id").to_pydict()

    assert synced() == {"id": [1, 2], "v": ["a", "b"]}
    source.upsert(2, "c")
    source.rename("w")
    source.upsert(3, "d")
    assert synced() == {"id": [1, 2, 3], "w": ["a", "c", "d"]}
