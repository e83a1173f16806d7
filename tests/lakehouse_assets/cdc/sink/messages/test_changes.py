"""What messages do to a table's rows and columns."""

import datetime as dt
import json
from decimal import Decimal

import pyarrow as pa
import pytest

from tests.support.changes import EPOCH_MS, UNSENT, Number, decimal, delete, insert, message, update

BIG = "x" * 10_000


@pytest.fixture(params=["one commit", "a commit each"])
def apply(request, feed):
    """Applies lines together or one by one; the rows must not depend on which."""

    def run(*lines):
        for some in [lines] if request.param == "one commit" else [[line] for line in lines]:
            feed.sync(*some)

    return run


def test_inserts_updates_and_deletes(feed, apply):
    apply(message("r", {"id": 1, "v": "a"}), insert(2, v="b"), update(1, v="c"), delete(2), delete(9))
    assert feed.rows() == [{"id": 1, "v": "c"}]


def test_the_result_describes_the_sync(feed):
    path = feed.add(insert(1, v=1), insert(2, v=2))
    result = feed.sync()["t"]
    assert (result.table, result.rows, result.engine, result.exists) == ("ods.t", 2, "threads", True)
    assert result.commit.snapshot.id == feed.snapshot()
    assert result.offset == f"{path.stat().st_size} bytes of 1 file"
    assert result.schema_changes == ("created with 2 columns",)
    assert result.source_time == dt.datetime.fromtimestamp(EPOCH_MS / 1000, dt.UTC)
    assert abs(result.source_time + result.lag - dt.datetime.now(dt.UTC)) < dt.timedelta(minutes=1)

    again = feed.sync()["t"]
    assert (again.commit, again.rows, again.engine, again.offset) == (None, 0, None, result.offset)
    assert feed.snapshot() == result.commit.snapshot.id


@pytest.mark.parametrize(
    "line",
    [
        "null",
        "",
        '{"schema": null, "payload": null}',
        '{"ts_ms": 1}',
        '{"schema": {}, "payload": {"status": "END", "id": "7:1", "event_count": 2, "ts_ms": 1}}',
        '{"source": {"db": "shop"}, "ddl": "ALTER TABLE t ...", "tableChanges": []}',
        '{"op": "m", "message": {"prefix": "p"}}',
    ],
)
def test_tombstones_and_other_messages_without_rows_are_passed(feed, line):
    feed.sync(insert(1), delete(1), line, insert(2), line)
    assert feed.rows() == [{"id": 2}]
    assert not feed.poll()


def test_an_update_of_the_key_removes_the_old_row(feed, apply):
    apply(insert(1, v="a"), message("u", {"id": 2, "v": "a"}, {"id": 1, "v": "a"}))
    assert feed.values() == {2: "a"}


@pytest.mark.parametrize("before", [None, {"v": "a"}, {"id": None}, {}])
def test_an_update_whose_before_lacks_the_key_keeps_it(feed, apply, before):
    apply(insert(1, v="a"), message("u", {"id": 1, "v": "b"}, before))
    assert feed.values() == {1: "b"}


def test_an_update_moves_a_row_to_the_partition_in_its_key(feed, apply):
    feed.declare(primary_key=["day", "id"], partition_by="day")
    apply(insert(1, day="mon"), message("u", {"id": 1, "day": "a/b"}, {"day": "mon"}))
    assert feed.values("day") == {1: "a/b"}


def test_a_partition_outside_the_key_moves_without_a_before(feed, apply):
    feed.declare(partition_by="day")
    apply(insert(1, day="mon", v=BIG), insert(2, day="mon", v=""), update(1, day="tue", v=UNSENT), delete(2))
    assert feed.rows() == [{"id": 1, "day": "tue", "v": BIG}]


def test_a_truncate_empties_every_partition(feed, apply):
    feed.declare(primary_key=["day", "id"], partition_by="day")
    apply(insert(1, day="mon"), insert(2, day="tue"), message("t"), insert(3, day="mon"))
    assert feed.values("day") == {3: "mon"}
    feed.sync(message("t"))
    assert feed.rows() == []


def test_a_truncate_is_applied_once_and_outdates_late_changes(feed, apply):
    truncate = message("t", pos=20)
    apply(insert(1, pos=10), truncate, insert(3, pos=30), truncate, insert(2, pos=15), insert(1, pos=10))
    assert feed.rows() == [{"id": 3}]


def test_a_late_truncate_is_put_in_place_or_refused(feed):
    feed.sync(insert(1, pos=10), insert(3, pos=30), message("t", pos=20), insert(5, pos=50))
    assert list(feed.values()) == [3, 5]
    feed.sync(message("t", pos=40))
    assert list(feed.values()) == [5]
    feed.sync(insert(7, pos=70))
    (feed.folder / "3.jsonl").unlink()
    assert "3.jsonl, which is gone" in feed.error(message("t", pos=60))


def test_an_unchanged_large_value_is_kept(feed, apply):
    apply(insert(1, n=0, v=BIG), insert(2, n=0, v="b"), update(1, n=1, v=UNSENT), update(1, n=2, v=UNSENT))
    want = [{"id": 1, "n": 2, "v": BIG}, {"id": 2, "n": 0, "v": "b"}]
    assert feed.rows() == want
    feed.table().compact(full=True)
    assert feed.rows() == want


@pytest.mark.parametrize("stored_first", [False, True])
@pytest.mark.parametrize(
    "move",
    [
        [message("u", {"id": 2, "v": UNSENT}, {"id": 1}, lsn=20)],
        [message("d", before={"id": 1}, lsn=20), "null", message("c", {"id": 2, "v": UNSENT}, lsn=20)],
    ],
)
def test_an_unchanged_large_value_follows_a_key_change(feed, move, stored_first):
    feed.add(message("c", {"id": 1, "v": BIG}, lsn=10))
    if stored_first:
        feed.sync()
    feed.sync(*move)
    assert feed.values() == {2: BIG}
    feed.sync(message("c", {"id": 1, "v": "other"}, lsn=30))
    feed.sync(*move)
    assert feed.values() == {1: "other", 2: BIG}


def test_duplicates_around_an_applied_key_change_leave_its_value(feed):
    earlier = [update(1, pos=3, v=UNSENT), delete(2, pos=4)]
    move = message("u", {"id": 2, "v": UNSENT}, {"id": 1}, pos=5)
    feed.sync(
        insert(1, pos=1, v=BIG), insert(2, pos=2, v="gone"), *earlier, move, insert(1, pos=6, v="other")
    )
    feed.sync(*earlier)
    assert feed.values() == {1: "other", 2: BIG}


@pytest.mark.parametrize(
    ("kind", "value", "placeholder"),
    [
        ("bytes", "AP8=", "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ=="),
        ({"type": "array", "items": {"type": "string"}}, ["a"], [UNSENT]),
        ({"type": "array", "items": {"type": "int32"}}, [1], list(UNSENT.encode())),
        (
            {"type": "map", "keys": {"type": "string"}, "values": {"type": "string"}},
            {"a": "b"},
            {UNSENT: UNSENT},
        ),
    ],
)
def test_the_placeholders_of_other_types(feed, kind, value, placeholder):
    fields = {"id": "int32", "v": kind}
    feed.sync(message("c", {"id": 1, "v": value}, fields=fields))
    want = feed.rows()
    feed.sync(message("u", {"id": 1, "v": placeholder}, fields=fields))
    assert feed.rows() == want


def test_a_left_out_value_that_was_never_seen_stops_the_table(feed):
    feed.sync(insert(1, v="a"))
    assert "2.jsonl, line 2: column 'v': the source left" in feed.error(delete(1), update(2, v=UNSENT))
    feed.declare(unavailable="null")
    feed.sync()
    assert feed.values() == {2: None}


def test_changes_apply_in_the_order_of_the_sources_log(feed, apply):
    apply(
        update(1, pos=30, v="new"),
        delete(2, pos=40),
        insert(1, pos=10, v="old"),
        insert(2, pos=20, v="deleted since"),
        insert(3, pos=25, v="only late"),
        message("u", {"id": 3, "v": "next file"}, pos=4, file="bin.000002"),
        update(3, pos=99, v="old"),
    )
    assert feed.values() == {1: "new", 3: "next file"}


def test_a_late_insert_stays_deleted_after_compaction(feed):
    feed.sync(insert(1, pos=5), delete(2, pos=20))
    feed.table().compact(full=True)
    feed.sync(insert(2, pos=10))
    assert list(feed.values()) == [1]


def test_a_late_change_supplies_a_value_that_a_newer_one_left_out(feed, apply):
    apply(insert(1, pos=1, n=1, v="a"), update(1, pos=3, n=3, v=UNSENT), update(1, pos=2, n=2, v="b"))
    assert feed.rows() == [{"id": 1, "n": 3, "v": "b"}]


def test_a_postgres_snapshot_outdates_no_change(feed, apply):
    snapshot = message("r", {"id": 1, "v": "snapshot"}, lsn=50)
    apply(snapshot, message("u", {"id": 1, "v": "began before it"}, lsn=40))
    assert feed.values() == {1: "began before it"}
    apply(message("u", {"id": 1, "v": "later"}, lsn=60), snapshot)
    assert feed.values() == {1: "later"}


def test_late_changes_need_the_files_that_may_outdate_them(feed):
    newer = feed.add(message("u", {"id": 1, "v": "new"}, pos=20, ts_ms=EPOCH_MS + 1))
    feed.sync()
    newer.unlink()
    assert f"{newer}, which is gone" in feed.error(insert(1, pos=10, v="old"))
    feed.declare(order="arrival")
    feed.sync()
    assert feed.values() == {1: "old"}


def test_columns_are_added_and_widened(feed, apply):
    apply(insert(1, n=1, big=1, late=None), insert(2, n=2.5, big=2**64, extra="x"), insert(3, late=7))
    assert feed.table().schema.field("late").type == pa.int64()
    assert feed.rows() == [
        {"id": 1, "n": 1.0, "big": 1, "extra": None, "late": None},
        {"id": 2, "n": 2.5, "big": 2**64, "extra": "x", "late": None},
        {"id": 3, "n": None, "big": None, "extra": None, "late": 7},
    ]


def test_tasks_that_infer_different_types_agree(feed):
    long = "12345678901234567890.5"
    feed.add(insert(1, v=1), insert(2, V=0.25), insert(3, v=Number(long)), *["null"] * 200)
    feed.sync(batch_bytes=4 * len(insert(1, v=1)))
    assert feed.values() == {1: 1, 2: Decimal("0.25"), 3: Decimal(long)}


def test_a_new_schema_widens_and_extends(feed, apply):
    def point(*members):
        return {"type": "struct", "fields": [{"field": name, "type": "int32"} for name in members]}

    old = {"id": "int32", "n": "int16", "d": decimal(1, 3), "p": point("x")}
    new = {"id": "int64", "n": "int64", "d": decimal(2, 9), "p": point("x", "y"), "empty": "boolean"}
    apply(
        message("c", {"id": 1, "n": 1, "d": 1.5, "p": {"x": 1}}, fields=old),
        message("c", {"id": 2, "n": 2**40, "d": 1000.25, "p": {"x": 1, "y": 2}}, fields=new),
    )
    assert feed.rows() == [
        {"id": 1, "n": 1, "d": Decimal("1.5"), "p": {"x": 1, "y": None}, "empty": None},
        {"id": 2, "n": 2**40, "d": Decimal("1000.25"), "p": {"x": 1, "y": 2}, "empty": None},
    ]


def test_a_column_that_is_null_so_far_waits_unless_declared(feed):
    assert "null so far: v" in feed.sync(insert(1, v=None))["t"].warnings[0]
    assert feed.table().schema.names == ["id"]
    feed.declare(columns={"v": "DATE"})
    feed.sync(insert(2, v=1))
    assert feed.values() == {1: None, 2: dt.date(1970, 1, 2)}


def test_stored_integers_are_never_rounded_to_make_room_for_fractions(feed):
    feed.sync(insert(1, v=2**53 + 1))
    assert "a DOUBLE would round integers" in feed.error(insert(2, v=0.5))
    feed.declare(columns={"v": "DECIMAL(38, 10)"})
    feed.sync()
    assert feed.values() == {1: 2**53 + 1, 2: Decimal("0.5")}


def test_names_keep_their_first_spelling(feed, apply):
    apply(
        message("c", {"ID": 1, "UserName": "a"}, table="T"),
        message("c", {"id": 2, "username": "b"}, table="T"),
    )
    assert feed.rows() == [{"ID": 1, "UserName": "a"}, {"ID": 2, "UserName": "b"}]


def test_a_key_change_is_seen_in_any_letter_case(feed):
    feed.sync(insert(1), message("u", {"id": 1}, {"id": 1}), message("u", {"ID": 2}, {"ID": 1}))
    assert feed.rows() == [{"id": 2}]


def test_odd_column_names_are_kept(feed):
    row = {"id": 1, 'say "hi"': 1, "a.b": 2, "größe": 3, "with space": 4, "back`tick": 5}
    feed.sync(message("c", row))
    feed.sync(message("u", row | {"back`tick": 5.5}))
    assert feed.rows() == [row | {"back`tick": 5.5}]


def test_a_key_named_in_the_messages_is_used(feed):
    feed.tables = {}
    feed.sync(json.dumps(json.loads(insert(1)) | {"pkNames": ["id"]}), discover=True)
    assert list(feed.table().primary_key) == ["id"]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"op": "c", "after": {"id": 2', "not valid JSON"),
        (insert(2) + insert(3), "not valid JSON"),
        (insert(2, v=float("nan")), "NaN and Infinity need quotes"),
        (f"[{insert(2)}]", "one message a line"),
        ('{"id": 2, "v": 2}', "has no `op`"),
        ('{"op": "x"}', 'operation "x"'),
        ('{"database": "shop", "table": "t", "type": "insert", "data": {}}', "maxwell-json"),
        ('{"database": "shop", "table": "t", "type": "INSERT", "data": [], "isDdl": false}', "canal-json"),
        (message("c", '{"_id": 1}'), "debezium-bson"),
        (message("c"), "no `after`"),
        (message("d"), "no `before`"),
        (message("u", {"id": 1}, [1]), "in `before`"),
        (insert(None), "key column 'id' is null"),
        (message("c", {"v": 1}), "key column 'id' is null"),
        (insert("two"), "column 'id': \"two\" is text"),
        (insert(2, v="two"), "column 'v': \"two\" is text"),
        (insert(2, a=1, A=2), "differ only in letter case"),
        (insert(2, _row_kind="-D"), "reserved"),
        (insert(2, **{f"c{n}": 1 for n in range(2001)}), "at most 2000 columns"),
        (message("c", {"id": 2, "v": "x"}, fields={"id": "int32", "v": "string"}), "cannot be widened"),
        (message("c", {"id": 2}, fields={"id": "int128"}), "int128"),
        (insert(2, v="@").replace('"@"', "[" * 100_000 + "]" * 100_000), "at most 64 deep"),
        (insert(2, v="@").replace("@", "x" * 2**24), "at most 16 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_message_is_named_and_nothing_moves(feed, line, reason):
    feed.sync(insert(1, v=1))
    offset = feed.table().progress("cdc")
    error = feed.error(insert(5, v=5), "", line, insert(6, v=6))
    assert error.startswith(f"ods.t: {feed.folder / '2.jsonl'}, line 3: ")
    assert reason in error
    assert feed.table().progress("cdc") == offset
    assert feed.values() == {1: 1}


def test_a_delete_that_would_lose_to_the_sequence_field_stops_the_table(feed):
    feed.declare(options={"sequence.field": "v"})
    feed.sync(insert(1, v=5), insert(2, v=5), message("d", None, {"id": 2, "v": 5}))
    assert "sequence.field" in feed.error(delete(1))
    assert feed.values() == {1: 5}
