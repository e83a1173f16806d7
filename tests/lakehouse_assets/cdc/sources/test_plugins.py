"""Sources and formats of the user's own, and following a source."""

import datetime as dt
import json
import math
import traceback
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pytest

from lakehouse_assets.cdc import Change, Record, TableSpec, poll, sync
from lakehouse_assets.cdc.api import make_job
from lakehouse_assets.cdc.runners.messages import runner
from storage_core.errors import InvalidInput, NotFound, Unavailable
from tests.support.changes import EPOCH_MS, insert, message, update

TABLES = {"t": TableSpec(primary_key="id")}


class Queue:
    name = "queue"

    def __init__(self, **partitions):
        self.messages, self.first, self.failure = partitions, 0, None

    def partitions(self):
        if self.failure:
            raise self.failure
        return {name: range(self.first, len(own)) for name, own in self.messages.items()}

    def read(self, partition, start, stop):
        return (Record(at, self.messages[partition][at]) for at in range(start, stop))


class Scripted:
    """Each message is the number of some changes."""

    def __init__(self, *changes):
        self.changes = changes

    def decode(self, record):
        return self.changes[int(record.value)]


def values(catalog):
    return {row["id"]: row.get("v") for row in catalog.table("ods.t").read().to_pylist()}


def test_a_source_of_ones_own_is_applied_once(catalog):
    queue = Queue(a=[update(n % 5, v=n) for n in range(300)], b=[insert(9, v=9), None])
    assert poll(catalog, queue, "ods", TABLES).messages == 302
    assert sync(catalog, queue, "ods", TABLES, batch_bytes=20_000)["t"].rows == 301
    assert not poll(catalog, queue, "ods", TABLES)
    queue.messages["b"] += [update(9, v=10), "{oops"]
    assert "queue, partition b, offset 3: this is not valid" in str(
        sync(catalog, queue, "ods", TABLES)["t"].error
    )
    result = sync(catalog, queue, "ods", TABLES, rejects="rejects")["t"]
    assert (result.rows, result.rejected, result.offset) == (1, 1, "queue/a: 300, queue/b: 4")
    assert values(catalog) == {n % 5: n for n in range(300)} | {9: 10}


def test_messages_that_grow_far_beyond_the_guess_are_all_applied(catalog):
    small = [json.dumps({"id": n, "v": "", "n": n}) for n in range(11_000)]
    queue = Queue(
        a=small + [json.dumps({"id": -n, "v": "x" * 10**5, "n": 0.5}) for n in range(1, 100)], b=small[:9]
    )
    assert sync(catalog, queue, "ods", TABLES, batch_bytes=2**22)["t"].rows == 11_108
    assert len(values(catalog)) == 11_099


def test_lost_messages_are_an_error_with_two_ways_out(catalog):
    queue = Queue(a=[insert(1)])
    sync(catalog, queue, "ods", TABLES)
    queue.messages["a"] += [insert(2), insert(3)]
    queue.first = 2
    error = sync(catalog, queue, "ods", TABLES)["t"].error
    assert isinstance(error, NotFound)
    assert "offsets 1 to 1 of queue/a were deleted unread" in str(error)
    assert "Went on" in sync(catalog, queue, "ods", TABLES, source_options={"lost": "skip"})["t"].warnings[0]
    assert list(values(catalog)) == [1, 3]
    sync(catalog, queue, "ods", {}, discover=True, reload="t")
    assert list(values(catalog)) == [3]


def test_a_late_message_needs_nothing_that_was_deleted_before_the_table_began(catalog):
    queue = Queue(
        a=["deleted", message("u", {"id": 1, "v": "new"}, pos=20, ts_ms=EPOCH_MS + 1)], b=["deleted"]
    )
    queue.first = 1
    sync(catalog, queue, "ods", TABLES)
    queue.messages["b"].append(insert(1, pos=10, v="old"))
    assert sync(catalog, queue, "ods", TABLES)["t"].error is None
    assert values(catalog) == {1: "new"}


def test_only_the_syncs_own_tables_can_be_reloaded(feed):
    other = feed.catalog.create_table("ods.other", "id INT", primary_key=["id"])
    other.write(other.schema.empty_table().from_pylist([{"id": 1}]))
    for options in ({"reload": "other"}, {"reload": "other", "discover": True}):
        with pytest.raises(InvalidInput, match="other"):
            feed.attempt(**options)
    assert len(other.read()) == 1


@pytest.mark.parametrize(
    ("read", "kind"),
    [
        (lambda *_: [Record(1, insert(1)), Record(0, insert(2))], InvalidInput),
        (lambda *_: [Record(5, insert(1))], InvalidInput),
        (lambda *_: [insert(1)], InvalidInput),
        (lambda *_: [Record(0, {"id": 1})], InvalidInput),
        (lambda *_: Path("/no/such/file").read_bytes(), Unavailable),
    ],
)
def test_a_source_that_breaks_its_contract_commits_nothing(catalog, read, kind):
    queue = Queue(a=["", ""])
    queue.read = read
    assert isinstance(sync(catalog, queue, "ods", TABLES)["t"].error, kind)
    assert not catalog.tables()


def test_a_format_of_ones_own_keeps_pythons_types(feed):
    row = {
        "money": Decimal("12345678901234567890.10"),
        "raw": b"\0\xff",
        "day": dt.date(2024, 1, 31),
        "local": dt.datetime(2024, 1, 31, 8, 0, 0, 1),
        "at": dt.datetime(2024, 1, 31, 8, tzinfo=dt.timezone(dt.timedelta(hours=8))),
        "far": math.inf,
    }
    own = Scripted(
        [Change("insert", {"id": 9}, primary_key=["id"]), Change("truncate")],
        [Change("insert", {"id": key, **row}) for key in (1, 2)],
        [Change("update", {"id": 3, **row}, before={"id": 1}), Change("delete", {"id": 2})],
        [Change("insert", {"id": 7}, table="db.other")],
    )
    feed.tables = {"t": TableSpec()}
    feed.sync("0", "1", "", "2", "3", format=own)
    assert feed.rows() == [{"id": 3, **row}]
    assert "line 1: invalid literal" in feed.error("x", format=own)
    assert "a format of your own" in feed.error()
    assert feed.sync(format=own, rejects="rejects")["t"].rejected == 1
    assert "IndexError" in feed.error("9", format=own, rejects="rejects")


def test_a_formats_exception_is_not_quoted_while_columns_are_excluded(feed):
    class Failing:
        def decode(self, record):
            raise KeyError(record.value)

    feed.declare(exclude_columns="card")
    feed.add("card=4111")
    text = "".join(traceback.format_exception(feed.attempt(format=Failing())["t"].error))
    assert ("KeyError" in text, "=4111" in text) == (True, False)


def following(catalog, source, tables, **options):
    return closing(runner.follow(make_job(catalog, source, "ods", tables, **options), 0))


def test_following_reports_what_happens_and_spares_quiet_tables(feed):
    feed.declare("t", "quiet")
    feed.add(insert(1), insert(1, "quiet"))
    with following(feed.catalog, feed.folder, feed.tables, discover=True) as rounds:
        assert [result.rows for result in next(rounds).values()] == [1, 1]
        assert next(rounds) == {}
        for key in (2, 3):
            feed.add(insert(key), name="log")
            assert {name: result.rows for name, result in next(rounds).items()} == {"t": 1}
        feed.add(json.dumps(json.loads(insert(1, "new")) | {"pkNames": ["id"]}))
        assert list(next(rounds)) == ["new"]
        assert feed.snapshot("quiet") == 1
    assert list(feed.values()) == [1, 2, 3]
    assert not feed.poll()


def test_following_outlasts_a_source_that_is_down_and_a_table_that_is_stopped(catalog, monkeypatch):
    monkeypatch.setattr(runner, "LONGEST_PAUSE_SECONDS", 0)
    queue = Queue(a=[insert(1, v=1)])
    with following(catalog, queue, TABLES) as rounds:
        next(rounds)
        queue.failure = ConnectionError("down")
        assert isinstance(next(rounds)["t"].error, Unavailable)
        queue.failure = None
        queue.messages["a"].append(insert(2, v=2**70))
        result = next(rounds)["t"]
        assert (result.error, result.rows) == (None, 1)
        queue.messages["a"].append(insert(3, v=3, day="x"))
        catalog.table("ods.t").alter(add={"day": "DATE"})
        assert "offset 2: column 'day'" in str(next(rounds)["t"].error)
        catalog.table("ods.t").alter(drop=["day"])
        assert next(rounds)["t"].rows == 1
    assert values(catalog) == {1: 1, 2: 2**70, 3: 3}


def test_following_goes_on_once_another_sync_has_passed_lost_messages(catalog, monkeypatch):
    monkeypatch.setattr(runner, "LONGEST_PAUSE_SECONDS", 0)
    queue = Queue(a=[insert(1)])
    with following(catalog, queue, TABLES, discover=True) as rounds:
        next(rounds)
        queue.messages["a"] += [insert(2), insert(3)]
        queue.first = 2
        assert isinstance(next(rounds)["t"].error, NotFound)
        sync(catalog, queue, "ods", TABLES, reload="t")
        queue.messages["a"].append(insert(4))
        assert next(rounds)["t"].rows == 1
    assert list(values(catalog)) == [3, 4]
