"""Positions are compared only within one history, and a history that breaks off stops the table."""

import json
import random

import pytest

from lakehouse_assets.cdc import Discover, TableSpec
from storage_core import Progress
from tests.support.changes import EPOCH_MS, SKIP, canal, maxwell, message, mongo, postgres
from tests.support.seeds import seeds

A, B = "3e11fa47-71ca-11e1-9e33-c80aa9429562", "9f2d1c00-0000-11ee-8000-0242ac120002"


def row(key, value):
    return {"id": key, "v": value}


def mysql(op, key, value, *, at=0, pos=4, **source):
    images = (None, {"id": key}) if op == "d" else (row(key, value), None)
    return message(op, *images, pos=pos, **{"name": "db1", "row": 0, "ts_ms": EPOCH_MS + at * 1000} | source)


def with_source(line, **source):
    found = json.loads(line)
    return json.dumps(found | {"source": found["source"] | source})


# An update of row 1 by each connector: its value, its place in the log, and its second.
CONNECTORS = {
    "postgresql": lambda v, n, at: postgres("u", row(1, v), commit=n * 10, lsn=n * 10 + 5, at=at),
    "binlog": lambda v, n, at: mysql("u", 1, v, pos=n, at=at),
    "gtid": lambda v, n, at: mysql("u", 1, v, gtid=f"{A}:{n}", pos=1000 - n, at=at),
    "mariadb": lambda v, n, at: mysql("u", 1, v, gtid=f"0-1-{n}", at=at),
    "maxwell": lambda v, n, at: maxwell("update", row(1, v), gtid=f"{A}:{n}", ts=EPOCH_MS // 1000 + at),
    "canal": lambda v, n, at: json.dumps(
        json.loads(canal("UPDATE", row(1, v), types={"v": "text"}, at=EPOCH_MS + at * 1000))
        | {"gtid": f"{B}:1-3,\n{A}:1-{n}"}
    ),
    "sqlserver": lambda v, n, at: message(
        "u", row(1, v), commit_lsn=f"00000027:{n:08x}:0005", ts_ms=EPOCH_MS + at * 1000
    ),
    "oracle": lambda v, n, at: message(
        "u", row(1, v), commit_scn=str(n), scn="1", ts_ms=EPOCH_MS + at * 1000
    ),
}


@pytest.mark.parametrize("update", CONNECTORS.values(), ids=CONNECTORS)
def test_a_late_change_undoes_nothing_and_a_log_that_goes_back_stops_the_table(feed, update):
    feed.sync(update("a", 10, 0), update("c", 30, 2))
    feed.sync(update("b", 20, 1), update("a", 10, 0))
    assert feed.values() == {1: "c"}
    assert "line 1: " in (error := feed.error(update("restored", 25, 3)))
    assert "went back" in error
    assert feed.error(update("past the old end", 40, 4)) == error, "the error stays"

    assert "Went on" in feed.sync(source_options=SKIP)["t"].warnings[0]
    feed.sync(update("c", 30, 2), update("restored", 25, 3))
    assert feed.values() == {1: "past the old end"}


def test_documents_apply_in_the_order_of_the_oplog(feed):
    feed.tables = {"t": TableSpec()}
    first, second = (with_source(mongo("u", {"_id": 1, "v": n}), ord=n) for n in (1, 2))
    feed.sync(first, second)
    feed.sync(first)
    assert feed.rows() == [{"_id": 1, "v": 2}]


@pytest.mark.parametrize("commit_before", [400, 50], ids=["running", "started again"])
def test_postgresql_changes_apply_in_the_order_of_commits(feed, commit_before):
    feed.sync(
        postgres("c", row(1, "a"), commit=50, lsn=100, tx=7),
        postgres("d", row(1, ""), commit=50, lsn=300, tx=7),
    )
    feed.sync(postgres("c", row(1, "waited"), commit=commit_before, lsn=200, tx=8, at=1))
    assert feed.values() == {1: "waited"}


def test_a_statement_that_waited_long_for_a_lock_is_no_switchover(feed):
    began_later, waited = mysql("u", 1, "first", pos=10, at=3600), mysql("u", 1, "second", pos=20, at=0)
    feed.sync(began_later, waited)
    feed.sync(began_later)
    assert feed.values() == {1: "second"}


def test_a_change_from_a_slower_partition_is_no_restore(feed):
    def sent(line, ms):
        return json.dumps(json.loads(line) | {"ts_ms": EPOCH_MS + ms})

    feed.sync(sent(mysql("c", 1, "a", pos=20, at=0), 2001))
    feed.sync(sent(mysql("c", 2, "b", pos=10, at=1), 2000))
    assert feed.values() == {1: "a", 2: "b"}


def test_gtids_carry_a_table_through_a_failover_and_back(feed):
    lines = [
        mysql("c", 1, "a", gtid=f"{A}:900", pos=900, at=10),
        mysql("u", 1, "a clock behind", gtid=f"{B}:1", server_id=2, at=5),
        mysql("u", 1, "back", gtid=f"{A}:901", at=20),
    ]
    for count, want in enumerate(["a", "a clock behind", "back"], 1):
        feed.sync(lines[count - 1])
        feed.sync(*reversed(lines[:count]))
        assert feed.values() == {1: want}


def test_another_server_without_gtids_stops_the_table(feed):
    feed.sync(mysql("c", 1, "a", pos=900))
    assert "binary log of server 2" in feed.error(mysql("u", 1, "b", pos=950, server_id=2))
    feed.declare(order="arrival")
    feed.sync()
    assert feed.values() == {1: "b"}


@pytest.mark.parametrize("batch_bytes", [None, 300])
def test_after_a_restore_a_reload_takes_the_new_snapshot_and_tags_the_lost_rows(feed, batch_bytes):
    feed.sync(*(postgres("c", row(n, "old"), commit=n * 100, lsn=n * 100 + 1) for n in (1, 2, 3)))
    assert "--reload t" in feed.error(postgres("u", row(1, "new"), commit=150, lsn=160, at=60))
    assert "was given up" in feed.error(reload="t", batch_bytes=batch_bytes), "without a snapshot"
    assert feed.table().branches() == []

    feed.add(postgres("r", row(1, "new"), lsn=500, at=120, snapshot="first"))
    feed.add(postgres("r", row(2, "old"), lsn=500, at=120, snapshot="last"))
    feed.add(postgres("c", row(4, "new"), lsn=490, at=121))
    before = feed.snapshot()
    assert "before-source-restore" in feed.sync(reload="t", batch_bytes=batch_bytes)["t"].warnings[0]
    assert (feed.values(), feed.snapshot()) == ({1: "new", 2: "old", 4: "new"}, before + 1)
    assert len(feed.table().read(tag=f"before-source-restore-{before}")) == 3

    feed.sync(postgres("c", row(3, "old"), commit=300, lsn=301))
    assert list(feed.values()) == [1, 2, 4], "a lost row that is delivered again stays out"


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("way_out", ["skip", "reload"])
def test_a_restore_that_one_table_shows_stops_each_table_that_lost_changes(feed, together, way_out):
    feed.declare("t", "lost", "safe")
    old = [mysql("c", 1, "a", table=name, pos=n, at=n) for n, name in enumerate(["safe", "t", "lost"], 10)]
    (feed.add if together else feed.sync)(*old, mysql("c", 2, "lost", table="lost", pos=50, at=50))
    feed.add(mysql("u", 1, "b", pos=20, at=100))
    for _ in range(2):
        errors = {name: str(it.error) for name, it in feed.attempt().items() if it.error}
        assert (list(errors), "went back" in errors["lost"]) == (["lost"], True)
    if way_out == "skip":
        feed.sync(source_options=SKIP)
    else:
        assert "was given up" in feed.error(table="lost", reload="lost"), "without a snapshot"
        feed.sync(mysql("r", 1, "a", table="lost", pos=21, at=101, snapshot="last"), reload="lost")
    feed.sync(mysql("u", 1, "c", table="lost", pos=22, at=102))
    assert feed.values(name="lost") == {1: "c"} | ({2: "lost"} if way_out == "skip" else {})


def test_a_first_load_across_a_restore_stays_stopped(feed):
    feed.add(mysql("c", 1, "lost", pos=900), mysql("c", 2, "b", pos=4, at=1))
    assert "went back" in str(feed.attempt(reload="t")["t"].error)
    assert "went back" in feed.error()
    feed.sync(mysql("c", 3, "c", pos=5, at=2), source_options=SKIP)
    feed.sync()


def test_a_new_snapshot_must_account_for_every_row(feed):
    def snapshot(at, *keys):
        return (mysql("r", key, at, pos=at, at=at, snapshot="true", server_id=0) for key in keys)

    feed.sync(*snapshot(10, 1, 2), mysql("u", 1, 11, pos=11, at=11))
    feed.sync(*snapshot(20, 1, 2), mysql("u", 2, 21, pos=21, at=19))
    feed.sync(*snapshot(10, 1, 2), mysql("r", 3, 22, pos=22, at=22, snapshot="incremental"))
    assert feed.values() == {1: 20, 2: 21, 3: 22}
    assert "new snapshot" in feed.error(*snapshot(30, 1, 3))
    feed.sync(reload="t")
    assert feed.values() == {1: 30, 3: 30}


@pytest.mark.parametrize("asked", ["source", "merge_shards"])
def test_servers_are_merged_only_when_asked_and_each_keeps_its_order(feed, asked):
    feed.sync(mysql("c", 1, "eu", name="eu", pos=900))
    assert "several servers: eu, us" in feed.error(mysql("u", 2, "us", name="us", pos=20, at=1))
    options = {"discover": Discover(merge_shards=True)} if asked == "merge_shards" else {}
    feed.declare(source="*.t" if asked == "source" else None)
    feed.sync(mysql("u", 1, "eu 2", name="eu", pos=901, at=2), **options)
    feed.sync(mysql("c", 2, "late", name="us", pos=10), mysql("c", 1, "eu", name="eu", pos=900), **options)
    assert feed.values() == {1: "eu 2", 2: "us"}
    assert "this table merges" in feed.error(message("t", name="us", pos=30), **options)


@pytest.mark.parametrize(
    "logs",
    [
        [{"server_id": n, "position": "b.1:4"} for n in (1, 2, 1)],
        [{"gtid": it} for it in (f"{A}:1", f"{B}:1", f"{A}:2")],
    ],
)
def test_maxwells_servers_are_not_merged_unasked(feed, logs):
    assert "--merge-shards" in feed.error(*(maxwell("insert", row(n, n), **it) for n, it in enumerate(logs)))
    feed.sync(discover=Discover(merge_shards=True))
    assert list(feed.values()) == [0, 1, 2]


def test_an_offset_of_the_first_version_still_orders_late_changes(feed):
    old, new = (mysql("u", 1, v, gtid=f"{A}:{n}", pos=n, at=n) for v, n in (("old", 10), ("new", 20)))
    feed.declare(order="arrival")  # which marks files with the positions that the first version had
    feed.sync(old, new)
    stored = feed.table().progress("cdc")
    head = {k: v for k, v in json.loads(stored).items() if k not in ("epochs", "gap", "excluded")}
    head |= {"version": 1, "position": 1 << 36 | 20, "truncated": [1 << 36 | 5, EPOCH_MS, 1]}
    feed.table().write(
        feed.table().schema.empty_table(), progress=[Progress("cdc", json.dumps(head), stored)]
    )
    feed.declare()
    feed.sync(old, mysql("c", 7, "truncated", gtid=f"{A}:4", pos=4))
    assert feed.values() == {1: "new"}
    feed.sync(mysql("u", 1, "newer", gtid=f"{A}:21", pos=21, at=21))
    feed.sync(new)
    assert feed.values() == {1: "newer"}


@pytest.mark.parametrize("seed", seeds(3))
def test_failovers_with_repeats_from_any_earlier_server(feed, seed):
    rng, model, sent, numbers, server = random.Random(seed), {}, [], {A: 0, B: 0}, A
    feed.tables["log"] = TableSpec(append_only=True, source="events")
    events = 0
    for second in range(60):
        server = rng.choice([A, B]) if rng.random() < 0.1 else server
        numbers[server] += 1
        where = {"gtid": f"{server}:{numbers[server]}", "at": second * 10}
        start = rng.randrange(1, 10**6)
        for statement in range(rng.randint(1, 3)):
            key, where["pos"] = rng.randrange(6), start + statement
            if rng.random() < 0.3:
                line, events = mysql("c", 0, "the same", table="events", **where), events + 1
            elif key in model and rng.random() < 0.3:
                line = mysql("d", key, model.pop(key), **where)
            else:
                model[key] = f"{second}.{statement}"
                line = mysql("u", key, model[key], **where)
            sent.append(line)
            feed.add(line, *rng.sample(sent, rng.random() < 0.3), name=f"{second // 7}.jsonl")
        if rng.random() < 0.15:
            feed.sync(batch_bytes=rng.choice([None, 2000]))
    feed.sync()
    assert (feed.values(), feed.table("log").count()) == (model, events)
