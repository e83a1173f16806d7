"""Flattened Debezium's added fields, and Maxwell's transaction ids, as positions."""

import json

import pytest

from tests.support.changes import EPOCH_MS, maxwell

PLACES = {
    "lsn": lambda n: {"__lsn": n},
    "source_lsn": lambda n: {"__source_lsn": n, "__source_ts_ms": EPOCH_MS + n},
    "sequence": lambda n: {"__sequence": json.dumps([str(n), str(n + 1)])},
    "binlog": lambda n: {"__file": "b.000001", "__pos": n},
    "gtid": lambda n: {"__gtid": f"x:{n}", "__file": "b.000001", "__pos": n, "__row": 0},
}


def flat(op, key, value, **fields):
    return json.dumps({"id": key, "v": value, "__op": op} | fields)


def row(kind, key, value, xid, second=0, **more):
    place = {"xid": xid, "ts": EPOCH_MS // 1000 + second} | (more or {"commit": True})
    return maxwell(kind, {"id": key, "v": value}, **place)


def values(feed):
    return sorted(feed.table().read()["v"].to_pylist())


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_late_flattened_message_undoes_nothing(feed, place):
    feed.sync(flat("u", 1, "new", **place(30)), flat("d", 2, "x", **place(40)))
    feed.sync(flat("r", 1, "first", **place(5)), flat("u", 1, "old", **place(10)))
    feed.sync(flat("c", 2, "x", **place(20)))
    assert values(feed) == ["new"]


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_flattened_message_is_appended_once_whenever_it_was_sent(feed, place):
    feed.declare(primary_key=(), append_only=True)
    feed.sync(*[flat("r", 1, "read", **place(5))] * 2)
    for sent in (1, 2):
        feed.sync(*(flat("c", 1, "a", **place(n), __ts_ms=EPOCH_MS + sent) for n in (10, 10, 20)))
    assert values(feed) == ["a", "a", "read", "read"]


@pytest.mark.parametrize("timed", [True, False])
def test_interleaved_transactions_do_not_stop_a_flattened_feed(feed, timed):
    for n, lsn in enumerate((50, 20, 60, 30)):
        path = feed.add(flat("c", n, "a", __lsn=lsn, **{"__source_ts_ms": EPOCH_MS + n} if timed else {}))
        feed.sync()
        path.unlink()
    assert values(feed) == ["a"] * 4


def test_flattened_upserts_of_one_key_are_no_clash(feed):
    feed.declare(primary_key="v")
    feed.sync(*(json.dumps({"id": n, "v": "a", "__lsn": n}) for n in (1, 2)))
    assert feed.table().read()["id"].to_pylist() == [2]


def test_a_restore_shows_in_flattened_messages(feed):
    feed.sync(flat("c", 1, "a", **PLACES["binlog"](50), __source_ts_ms=EPOCH_MS))
    assert "went back" in feed.error(flat("c", 2, "b", **PLACES["binlog"](9), __source_ts_ms=EPOCH_MS + 9))


def test_columns_that_only_look_like_positions_are_data(feed):
    feed.sync(flat("c", 1, "a", __file="x.csv", __pos=9), flat("c", 2, "a", __sequence=9))
    feed.sync(flat("c", 1, "b", __file="x.csv", __pos=1), flat("c", 2, "b", __sequence=1))
    assert values(feed) == ["b", "b"]


def test_maxwell_appends_a_change_once(feed):
    feed.declare(primary_key=(), append_only=True)
    lines = [row("insert", 1, "a", 9, xoffset=0), row("insert", 1, "a", 9), row("insert", 1, "a", 7)]
    feed.sync(lines[0], lines[0])
    feed.sync(*lines, *lines)
    feed.sync(lines[2], row("insert", 1, "a", 9, second=60))  # after a restart, an id is used again
    assert values(feed) == ["a"] * 4


def test_maxwell_repeats_undo_nothing_and_its_ids_order_nothing(feed):
    lines = [row("insert", 1, "a", 9, 1, xoffset=0), row("update", 1, "b", 9, 1), row("update", 1, "c", 7)]
    feed.sync(*lines[:2], lines[0])
    feed.sync(lines[0])
    assert values(feed) == ["b"]
    feed.sync(lines[2])
    feed.sync(*lines[:2])
    assert values(feed) == ["c"]
    feed.sync(moved := row("update", 2, "c", 11, 2, commit=True, old={"id": 1}))
    feed.sync(row("delete", 2, "c", 12, 3), row("insert", 1, "d", 10, 2), moved)
    assert feed.values() == {1: "d"}


def test_maxwell_goes_on_without_its_old_files_and_when_it_gains_positions(feed):
    for line in (row("insert", 1, "a", 9, 5), row("update", 1, "b", 3)):
        path = feed.add(line)
        feed.sync()
        path.unlink()
    assert values(feed) == ["b"]
    feed.sync(row("update", 1, "c", 2, 6, commit=True, position="b.000001:4"))
    assert values(feed) == ["c"]
