"""Changes that do not hold their row's old key: PostgreSQL's updates and deletes, and lone tombstones."""

import json
import random

import pytest

from lakehouse_assets.cdc import Record, TableSpec, sync
from tests.support.changes import SKIP, UNSENT, insert, message, postgres
from tests.support.seeds import seeds

BY_DAY = {"primary_key": ["day", "id"], "partition_by": "day"}


class Topic:
    def __init__(self, catalog, spec, name="dbz.public.t"):
        self.catalog, self.spec, self.name, self.records = catalog, spec, name, []

    def partitions(self):
        return {"0": range(len(self.records))}

    def read(self, partition, start, stop):
        return self.records[start:stop]

    def send(self, *messages, **options):
        for key, value in messages:
            text = json.dumps(key if isinstance(key, dict | str) else {"id": key})
            self.records.append(Record(len(self.records), value, text))
        return sync(self.catalog, self, "ods", {"t": self.spec}, **options)["t"].error

    def rows(self):
        return sorted(self.catalog.table("ods.t").read().to_pylist(), key=lambda row: row["id"])


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(
    ("change", "want"),
    [
        (postgres("d", {"id": 1, "day": ""}, lsn=20), []),
        (postgres("d", {"id": 1, "day": "its default"}, lsn=20), []),
        (postgres("u", {"id": 1, "day": "tue"}, lsn=20), [{"id": 1, "day": "tue"}]),
        (message("u", {"id": 2, "day": "mon"}, {"id": 1, "day": ""}), [{"id": 2, "day": "mon"}]),
    ],
)
def test_a_change_that_may_mean_a_row_of_another_partition_stops_the_table(feed, together, change, want):
    feed.declare(**BY_DAY)
    (feed.add if together else feed.sync)(postgres("c", {"id": 1, "day": "mon"}, lsn=10))
    assert "Drop the table and ingest it again with primary_key=['id']" in feed.error(change)
    feed.catalog.drop_table("ods.t")
    feed.declare(partition_by="day")
    feed.sync()
    assert feed.rows() == want


def test_a_key_that_the_source_has_too_is_taken_as_it_is(feed):
    feed.declare(**BY_DAY)
    feed.sync(*(postgres("c", {"id": 1, "day": day, "v": 1}, lsn=10) for day in ("mon", "tue", "wed")))
    delete = postgres("d", {"id": 1, "day": "mon", "v": 0}, lsn=30)
    feed.sync(postgres("u", {"id": 1, "day": "tue", "v": 2}, lsn=20), delete, insert(2, day="mon"))
    feed.sync(delete)
    assert "lost=skip" in feed.error(postgres("u", {"id": 1, "day": "thu", "v": 4}, lsn=40))
    feed.sync(source_options=SKIP)
    assert [(it["day"], it["v"]) for it in feed.rows()] == [("mon", None), ("thu", 4), ("tue", 2), ("wed", 1)]


def test_a_flattened_update_has_no_old_row_either(feed):
    feed.declare(**BY_DAY)
    feed.sync('{"id": 1, "day": "mon", "__op": "c"}')
    assert "old day" in feed.error('{"id": 1, "day": "tue", "__op": "u"}')


def test_a_delete_whose_whole_key_is_made_up_stops_the_table(feed):
    feed.declare(primary_key="email")
    feed.sync(postgres("c", {"id": 1, "email": "a@example.org"}, lsn=10))
    assert "the source's own primary key" in feed.error(postgres("d", {"id": 1, "email": ""}, lsn=20))


def test_a_made_up_value_does_not_lose_to_the_sequence_field(feed):
    feed.declare(options={"sequence.field": "v"})
    feed.sync(postgres("c", {"id": 1, "v": 5}, lsn=10))
    assert "sequence.field" in feed.error(postgres("d", {"id": 1, "v": 0}, lsn=20))


@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("layout", [BY_DAY, {"primary_key": "email"}], ids=["partition", "other key"])
def test_with_the_sources_key_from_kafka_rows_move_and_go(catalog, layout, seed):
    rng, model, sent, topic = random.Random(seed), {}, [], Topic(catalog, TableSpec(**layout))
    for n in range(1, 13):
        lot = []
        for lsn in range(n * 10, n * 10 + rng.randint(1, 9)):
            key = rng.randrange(5)
            email = rng.choice(sorted(set("abcdefg") - {it["email"] for it in model.values()}))
            new = {"id": key, "day": rng.choice("xyz"), "email": email, "big": f"text {lsn}"}
            if key not in model:
                model[key], line = new, postgres("c", new, lsn=lsn)
            elif rng.random() < 0.25:
                del model[key]
                line = postgres(
                    "d", {"id": key, "day": rng.choice(["", None]), "email": "", "big": ""}, lsn=lsn
                )
            else:
                model[key], line = (
                    new | {"big": model[key]["big"]},
                    postgres("u", new | {"big": UNSENT}, lsn=lsn),
                )
            sent.append((key, line))
            lot.append((key, line))
        lot += sent[-rng.randint(1, 12) :] * (rng.random() < 0.3)
        assert topic.send(*lot) is None
        assert topic.rows() == [model[key] for key in sorted(model)]


def test_a_lone_tombstone_finds_its_row_in_any_partition(catalog):
    topic = Topic(catalog, TableSpec(**BY_DAY))
    topic.send((1, insert(1, day="mon")), (2, insert(2, day="mon")))
    assert topic.send((1, None)) is None
    assert topic.rows() == [{"id": 2, "day": "mon"}]


def test_a_declared_key_that_two_source_rows_share_stops_the_table(catalog):
    topic = Topic(catalog, TableSpec(primary_key="email"))
    assert topic.send((1, insert(1, email="a"))) is None
    assert "is not unique" in str(topic.send((2, insert(2, email="a"))))
    assert topic.send((1, message("u", {"id": 1, "email": "b"}))) is None, "mended at the source"
    assert topic.rows() == [{"id": 1, "email": "b"}, {"id": 2, "email": "a"}]


@pytest.mark.parametrize("name", ["dbz.shop.t", "renamed-by-a-router"])
def test_a_tombstone_without_its_delete_removes_the_row(catalog, name):
    topic = Topic(catalog, TableSpec(), name)
    topic.send(*((n, insert(n)) for n in range(1, 5)), (1, None))
    assert topic.send((2, None)) is None
    assert topic.rows() == [{"id": 3}, {"id": 4}]
    assert "which columns its key has" in str(topic.send(("3", None)))


def test_a_tombstone_in_a_topic_of_several_tables_must_say_whose_it_is(catalog):
    topic = Topic(catalog, TableSpec(primary_key="id"), "all")
    topic.send((1, insert(1)), (2, insert(2)), (1, insert(1, "other")))
    routed = [
        ({"id": n, "__dbz__physicalTableIdentifier": f"dbz.shop.{it}"}, None)
        for n, it in ((1, "other"), (2, "t"))
    ]
    assert topic.send(*routed) is None
    assert topic.rows() == [{"id": 1}]
    assert "which table it is of" in str(topic.send((1, None)))
    assert topic.send(rejects="rejects") is None
