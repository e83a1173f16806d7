import json
import random
from contextlib import closing, suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from lakehouse_assets import cdc
from lakehouse_assets.clients.address import parse
from lakehouse_assets.publish import publisher
from lakehouse_assets.publish.topic import Topic
from storage_core import CommitConflict, InvalidInput, NotFound, SnapshotExpired
from tests.support.kafka import PASSWORD, USER


@pytest.fixture
def table(catalog):
    return catalog.create_table("shop.t", "id BIGINT, v STRING", primary_key=["id"])


def write(table, values):
    kinds = ["-D" if value is None else "+I" for value in values.values()]
    table.write(pa.table({"id": list(values), "v": pa.array(values.values(), "string"), "_row_kind": kinds}))


def payloads(kafka, topic):
    found = [json.loads(it.value(), parse_float=Decimal) for it in kafka.messages(topic) if it.value()]
    return [it.get("payload", it) for it in found]


def replayed(messages):
    """The rows that the messages leave. One that is repeated, lost or out of order fails here."""
    rows = {}
    for message in messages:
        before, after = message["before"], message["after"]
        assert rows.pop((before or after)["id"], None) == before
        rows |= {after["id"]: after} if after else {}
    return rows


def rows_of(table):
    return {row["id"]: row for row in table.read().to_pylist()}


def test_rows_then_each_commit_with_keys_and_tombstones(kafka, table):
    topic = kafka.new_topic()
    assert cdc.publish(table, kafka.url(topic), schemas=False) == cdc.Published(messages=0, snapshot=0)
    write(table, {1: "old", 2: "b"})
    write(table, {1: "a"})
    assert cdc.publish(table, kafka.url(topic), schemas=False).messages == 2
    write(table, {1: "x", 2: None})
    table.compact(full=True)
    write(table, {1: "y", 3: "c"})
    table.expire_snapshots(retain_last=1, older_than=timedelta(0))
    assert cdc.publish(table, kafka.url(topic), schemas=False).snapshot == table.latest_snapshot().id
    assert cdc.publish(table, kafka.url(topic), schemas=False).messages == 0

    found = [(json.loads(it.key()), it.value() and json.loads(it.value())) for it in kafka.messages(topic)]
    assert [(key["id"], value and value["op"]) for key, value in found] == [
        *[(1, "r"), (2, "r")],
        *[(1, "u"), (2, "d"), (2, None)],
        *[(1, "u"), (3, "c")],
    ]
    assert (found[2][1]["before"], found[2][1]["after"]) == ({"id": 1, "v": "a"}, {"id": 1, "v": "x"})
    assert found[2][1]["source"].items() >= {"db": "shop", "table": "t", "snapshot_id": 3}.items()
    table.expire_snapshots(retain_last=1, older_than=timedelta(0))
    assert len(table.snapshots()) == 1


def test_every_type_is_spelled_as_debezium_does_and_comes_back(kafka, catalog):
    cells = {
        "id INT": (1, 1),
        "n DECIMAL(38, 10)": (wide := Decimal("-1234567890123456789012345678.0000000001"), wide),
        "f FLOAT": (0.1, Decimal("0.1")),
        "d DOUBLE": (float("-inf"), "-Infinity"),
        "b BYTES": (b"\xff\0", "/wA="),
        "day DATE": (date(1969, 12, 31), -1),
        "at TIME(3)": (time(0, 0, 1, 5000), 1005),
        "micros TIMESTAMP(6)": (datetime(1970, 1, 1, 0, 0, 1, 1), 1_000_001),
        "z TIMESTAMP(6) WITH LOCAL TIME ZONE": (
            datetime(2025, 1, 2, 3, 4, 5, 6, UTC),
            "2025-01-02T03:04:05.000006Z",
        ),
        "a ARRAY<DATE>": ([date(1970, 1, 3), None], [2, None]),
        "m MAP<STRING, BOOLEAN>": ([("é", True)], {"é": True}),
        "p MAP<INT, STRING>": ([(1, "a")], [[1, "a"]]),
        "r ROW<x SMALLINT, y ARRAY<STRING>>": ({"x": 1, "y": []}, {"x": 1, "y": []}),
    }
    source = catalog.create_table("shop.all", ", ".join(cells), primary_key=["id"])
    given, spelled = (
        dict(zip(source.schema.names, it, strict=True)) for it in zip(*cells.values(), strict=True)
    )
    source.write(pa.Table.from_pylist([{"id": 0}, given], source.schema))
    topic = kafka.new_topic()
    cdc.publish(source, kafka.url(topic))
    assert payloads(kafka, topic)[1]["after"] == spelled

    (result,) = cdc.sync(catalog, kafka.url(topic), "copy", {"all": cdc.TableSpec(primary_key="id")}).values()
    assert result.error is None
    assert rows_of(catalog.table("copy.all")) == rows_of(source)


class Crash(BaseException):
    pass


def test_crashes_around_every_commit_neither_lose_nor_repeat(kafka, catalog, monkeypatch):
    table = catalog.create_table("shop.t", "id BIGINT, v STRING", primary_key=["id"], partition_by=["v"])
    topic, chance, commit = kafka.new_topic(3), random.Random(7), Topic.commit
    monkeypatch.setattr(publisher, "TRANSACTION_SECONDS", 0)
    monkeypatch.setattr(publisher, "BLOCK_ROWS", 5)
    crashes = []

    def flaky(self, note):
        when = chance.choice(["before", "after", "never", "never", "never"])
        if when == "before":
            self._producer.flush(10)
        else:
            commit(self, note)
        if when != "never":
            crashes.append(when)
            self._began = None  # as if killed: nothing is aborted
            raise Crash

    monkeypatch.setattr(Topic, "commit", flaky)
    for step in range(4):
        write(table, {key: chance.choice(["a", "b", "c", None]) for key in chance.sample(range(16), 10)})
        if step == 2:
            table.rollback(2)
        with suppress(Crash):
            cdc.publish(table, kafka.url(topic))
        table.compact(full=True)
    table.expire_snapshots(retain_last=1, older_than=timedelta(0))
    for _ in range(100):
        with suppress(Crash):
            assert not cdc.publish(table, kafka.url(topic)).warnings
            break
    assert set(crashes) == {"before", "after"}
    assert replayed(payloads(kafka, topic)) == rows_of(table)


def test_the_newer_of_two_publishers_fences_the_other(kafka, table):
    topic = kafka.new_topic()
    write(table, {1: "a"})
    with closing(publisher.Publisher(table, parse(kafka.url(topic)), columns=None, schemas=True)) as older:
        older.catch_up()
        write(table, {1: "b"})
        cdc.publish(table, kafka.url(topic))
        with pytest.raises(CommitConflict, match="another publisher"):
            older.catch_up()
    assert replayed(payloads(kafka, topic)) == rows_of(table)


def test_a_forgotten_position_and_a_replaced_table(kafka, catalog, table):
    topic = kafka.new_topic()
    write(table, {1: "a", 2: "b"})
    cdc.publish(table, kafka.url(topic))
    write(table, {2: None})
    for future in kafka.admin.delete_consumer_groups([f"lakehouse.shop.t.{topic}"]).values():
        future.result(30)
    assert "forgotten" in cdc.publish(table, kafka.url(topic)).warnings[0]
    assert replayed(payloads(kafka, topic)) == rows_of(table)

    catalog.drop_table("shop.t")
    other = catalog.create_table("shop.t", "id BIGINT, v STRING", primary_key=["id"])
    for key in range(3):
        write(other, {key: "new"})
    with pytest.raises(SnapshotExpired, match="new topic"):
        cdc.publish(other, kafka.url(topic))


def test_a_topic_that_is_made_again_gets_every_row_again(kafka, table):
    topic = kafka.new_topic()
    write(table, {1: "a"})
    cdc.publish(table, kafka.url(topic))
    kafka.admin.delete_topics([topic])[topic].result(30)
    kafka.new_topic(name=topic)
    write(table, {2: "b"})
    cdc.publish(table, kafka.url(topic))
    assert replayed(payloads(kafka, topic)) == rows_of(table)
    assert list(table.consumers().values()) == [2]


def test_a_table_without_a_key_and_chosen_columns(kafka, catalog):
    log, topic = catalog.create_table("shop.log", "v VARIANT, secret STRING"), kafka.new_topic()
    log.write(pa.table({"v": ["[1]", "[1]"], "secret": ["x", "y"]}))
    cdc.publish(log, kafka.url(topic), columns=["v"])
    log.overwrite(pa.table({"v": ["[1]"]}))
    cdc.publish(log, kafka.url(topic), columns=["v"])
    found = [(it["op"], it["after"] or it["before"]) for it in payloads(kafka, topic)]
    assert found == [(op, {"v": "[1]"}) for op in "rrd"]


def test_with_a_password_and_only_the_documented_rights(kafka, table):
    from confluent_kafka.admin import AclBinding

    topic = kafka.new_topic()
    write(table, {1: "a"})
    kafka.grant(topic, "READ", "WRITE")
    with pytest.raises(InvalidInput, match="Write on the transactional id") as caught:
        cdc.publish(table, kafka.secure_url(topic))
    assert PASSWORD not in str(caught.value)
    rules = [
        AclBinding(kind, "lakehouse.", "PREFIXED", f"User:{USER}", "*", operation, "ALLOW")
        for kind, operation in (("GROUP", "READ"), ("TRANSACTIONAL_ID", "WRITE"))
    ]
    for future in kafka.admin.create_acls(rules).values():
        future.result(30)
    assert cdc.publish(table, kafka.secure_url(topic)).messages == 1


def test_what_cannot_be_sent_is_refused_whole(kafka, table):
    topic = kafka.new_topic()
    write(table, {1: "a", 2: "x" * 2**21})
    with pytest.raises(NotFound, match="no topic"):
        cdc.publish(table, kafka.url("absent"))
    with pytest.raises(InvalidInput, match="not one topic"):
        cdc.publish(table, kafka.url("a,b"))
    with pytest.raises(InvalidInput, match=r"message\.max\.bytes"):
        cdc.publish(table, kafka.url(topic))
    assert cdc.publish(table, kafka.url(topic), options={"message.max.bytes": 2**22}).messages == 2
    assert replayed(payloads(kafka, topic)) == rows_of(table)
