"""Messages that show a key not to identify the source's rows, and healthy ones that look alike."""

import json
import random

import pyarrow as pa
import pytest

from lakehouse_assets.cdc import Record, TableSpec, sync
from tests.support.changes import SKIP, canal, maxwell, message, mongo
from tests.support.seeds import seeds


def send(feed, together, *lines):
    (feed.add if together else feed.sync)(*lines)


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(
    "insert",
    [
        lambda row, at: message("c", row, table=f"t_{at}", pos=at),
        lambda row, at: message("c", row, table=f"t_{at}"),
        lambda row, at: message("r", row, table=f"t_{at}", pos=7, snapshot="true"),
        lambda row, at: canal("INSERT", row, table=f"t_{at}"),
        lambda row, at: maxwell("insert", row, table=f"t_{at}"),
    ],
)
def test_merged_tables_that_share_a_key_stop_the_table(feed, together, insert):
    feed.declare(source="t_*")
    send(feed, together, insert({"id": 1, "v": 1}, 1))
    assert "two of the merged tables" in feed.error(insert({"id": 1, "v": 2}, 2))
    feed.catalog.drop_table("ods.t")
    feed.declare(source="t_*", computed={"shard": "source_table()"}, primary_key=["shard", "id"])
    feed.sync()
    assert [row["v"] for row in feed.rows()] == [1, 2]


@pytest.mark.parametrize("together", [True, False])
def test_merged_servers_that_share_a_key_stop_the_table(feed, together):
    feed.declare(source="*.t")
    send(feed, together, message("c", {"id": 1, "v": "eu"}, name="eu", lsn=900))
    assert "two of the merged tables" in feed.error(message("c", {"id": 1, "v": "us"}, name="us", lsn=5))
    feed.sync(source_options=SKIP)
    assert feed.values() == {1: "us"}


@pytest.mark.parametrize("placed", [True, False])
def test_merged_tables_take_repeats_and_rows_that_move(feed, placed):
    def change(op, shard, at, key, value):
        row = {"id": key, "v": value}
        return message(op, *((None, row) if op == "d" else (row,)), table=f"t_{shard}", pos=placed and at)

    feed.declare(source="t_*")
    first = [change("c", 1, 1, 1, "a"), change("c", 2, 2, 2, "b"), change("u", 1, 3, 1, "c")]
    feed.sync(*first)
    feed.sync(*first)
    feed.sync(change("d", 1, 4, 1, "c"), change("c", 2, 5, 1, "moved"))
    assert feed.values() == {1: "moved", 2: "b"}


@pytest.mark.parametrize(
    ("op", "second", "own", "together"),
    [("c", 20, "id", True), ("c", 20, "id", False), ("r", 10, "id", False), ("r", 10, "line", True)],
)
def test_a_declared_key_that_two_rows_have_stops_the_table(feed, op, second, own, together):
    feed.declare(primary_key="email")
    send(feed, together, message(op, {own: 1, "email": "a"}, lsn=10, snapshot=op == "r"))
    other = message(op, {own: 2, "email": "a"}, lsn=second, snapshot=op == "r")
    assert "another row with the key (email)" in feed.error(other)
    feed.catalog.drop_table("ods.t")
    feed.declare(primary_key=own)
    feed.sync()
    assert len(feed.rows()) == 2


@pytest.mark.parametrize("together", [True, False])
def test_a_declared_key_may_pass_from_a_deleted_row_to_a_new_one(feed, together):
    feed.declare(primary_key="email")
    old, new = {"id": 1, "email": "a"}, {"id": 2, "email": "a"}
    lines = [message("c", old, pos=1), message("d", before=old, pos=2), message("c", new, pos=3)]
    send(feed, together, lines[0])
    feed.sync(*lines[1:])
    feed.sync(lines[0])
    feed.sync(*lines)
    assert feed.rows() == [new]


@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("declared", [{"source": "t_*"}, {"source": "t_0", "primary_key": "email"}])
def test_a_healthy_feed_with_reused_keys_and_repeats_never_stops(feed, seed, declared):
    rng, shards = random.Random(seed), 1 if "primary_key" in declared else 3
    live = {key: (key % shards, {"id": key, "email": f"e{key}", "v": 0}) for key in range(4)}
    log = [message("r", row, table=f"t_{shard}", pos=1, snapshot="true") for shard, row in live.values()]
    feed.declare(**declared)
    sent = 0
    for at in range(2, 63):
        if (key := rng.randrange(6)) not in live:
            row = {"id": key if shards > 1 else at + 9, "email": f"e{key}", "v": at}
            live[key], change = (rng.randrange(shards), row), ("c", row)
        elif rng.random() < 0.5:
            live[key] = live[key][0], (old := live[key][1]) | {"v": at}
            change = ("u", live[key][1], old)
        else:
            change = ("d", None, live[key][1])
        shard, _ = live.pop(key) if change[0] == "d" else live[key]
        log.append(message(*change, table=f"t_{shard}", pos=at))
        if at % 10 == 2:  # the connector starts again from an earlier place, and is cut off within the repeat
            again = log[rng.randint(0, sent) :]
            feed.sync(*again[: (cut := rng.randint(1, len(again)))])
            feed.sync(*again[cut:])
            sent = len(log)
    assert feed.rows() == [row for _, (_, row) in sorted(live.items())]


def test_an_update_of_dms_that_changes_a_key_stops_the_table(feed):
    feed.add("Op,id,v", "I,1,a", "I,2,b", name="t/LOAD00000001.csv")
    feed.add("Op,id,v", "U,7,gone", "D,7,gone", "U,2,c", name="t/20250101-000000000.csv")
    feed.sync()
    feed.add("Op,id,v", "U,10,a", name="t/20250102-000000000.csv")
    assert "updates a row that the table lacks" in feed.error()
    feed.sync(source_options=SKIP)
    feed.table().write(pa.table({"id": [1], "_row_kind": ["-D"]}))
    feed.sync()
    assert feed.values() == {2: "c", 10: "a"}


def test_an_update_of_dms_waits_for_the_file_with_its_insert(feed):
    feed.add("Op,id,v", "I,1,a", name="t/LOAD00000001.csv")
    feed.add("Op,id,v", "U,2,new", name="t/20250102-000000000.csv")
    assert "updates a row that the table lacks" in feed.error()
    feed.add("Op,id,v", "I,2,old", name="t/20250101-000000000.csv")
    feed.sync()
    assert feed.values() == {1: "a", 2: "new"}


def test_updates_of_dms_without_a_full_load_are_upserts(feed):
    feed.add("Op,id,v", "U,2,new", name="t/20250102-000000000.csv")
    feed.sync()
    assert feed.values() == {2: "new"}


class Documents:
    def __init__(self, catalog):
        self.catalog, self.name, self.records = catalog, "dbz.shop.t", []

    def partitions(self):
        return {"0": range(len(self.records))}

    def read(self, partition, start, stop):
        return self.records[start:stop]

    def send(self, *changes, **options):
        for op, key, value in changes:
            described = {"updateDescription": {"updatedFields": "{}"} if op == "u" else None}
            line = mongo(op, value and {"_id": key, "v": value}, **described)
            self.records.append(Record(len(self.records), line, json.dumps({"id": str(key)})))
        return sync(self.catalog, self, "ods", {"t": TableSpec()}, **options)["t"].error

    def values(self):
        return {row["_id"]: row["v"] for row in self.catalog.table("ods.t").read().to_pylist()}


@pytest.mark.parametrize(
    ("then", "options", "want"),
    [
        ([("d", 1, None)], {}, {2: "b"}),
        ([("r", 1, "new")], {}, {1: "new", 2: "b"}),
        ([], {"source_options": SKIP}, {1: "a", 2: "b"}),
    ],
)
def test_an_update_without_its_document_stops_the_table_until_it_is_outdated(catalog, then, options, want):
    topic = Documents(catalog)
    assert topic.send(("c", 1, "a"), ("c", 2, "b")) is None
    assert "capture.mode=change_streams_update_full" in str(topic.send(("u", 1, None)))
    assert topic.send() is not None
    assert topic.send(*then, **options) is None
    assert topic.values() == want


def test_where_updates_have_documents_one_without_is_of_a_deleted_document(catalog):
    topic = Documents(catalog)
    assert topic.send(("c", 1, "a"), ("u", 1, "b"), ("u", 1, None)) is None
    assert topic.values() == {1: "b"}


def test_an_update_that_names_no_document_stops_the_table_if_no_delete_explains_it(feed):
    later = json.loads(mongo("c", {"_id": 2}))
    later["source"]["ts_ms"] += 3_600_000
    feed.tables = {"t": TableSpec()}
    error = feed.error(mongo("c", {"_id": 1}), mongo("u"), json.dumps(later))
    assert "line 2: the change has no document" in error
