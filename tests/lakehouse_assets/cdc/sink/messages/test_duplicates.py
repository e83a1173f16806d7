"""An append-only table knows a message that is delivered twice by its place in the source's log."""

import json

import pytest

from tests.support.changes import EPOCH_MS, maxwell, message, postgres

SAME = {"v": "a"}
TWO_EQUAL_ROWS = {
    "postgresql": [postgres("c", SAME, commit=5, lsn=n, tx=7) for n in (10, 20)],
    "one record": [
        json.dumps(json.loads(postgres("c", SAME, commit=5, lsn=10)) | {"transaction": {"total_order": n}})
        for n in (1, 2)
    ],
    "one event": [message("c", SAME, pos=9, row=n) for n in (0, 1)],
    "maxwell": [maxwell("insert", SAME, position="b.1:4", **it) for it in ({"xoffset": 0}, {"commit": True})],
    "sqlserver": [message("c", SAME, commit_lsn="00000027:00000758:0005", change_lsn=it) for it in "ab"],
}


@pytest.fixture
def log(feed):
    feed.declare(primary_key=(), append_only=True)
    return feed


def values(feed):
    return sorted(feed.table().read()["v"].to_pylist())


@pytest.mark.parametrize("lines", TWO_EQUAL_ROWS.values(), ids=TWO_EQUAL_ROWS)
def test_equal_rows_stay_and_repeats_do_not(log, lines):
    log.sync(lines[0], lines[0])
    log.sync(*lines, *lines)
    log.sync(lines[1])
    assert values(log) == ["a", "a"]


@pytest.mark.parametrize("line", [message("c", SAME), message("r", SAME, pos=9), maxwell("insert", SAME)])
def test_content_alone_never_makes_a_repeat(log, line):
    log.sync(line, line)
    log.sync(line)
    assert values(log) == ["a"] * 3


def test_a_late_message_is_no_repeat(log):
    log.sync(message("c", {"v": "b"}, pos=20))
    log.sync(message("c", SAME, pos=10))
    assert values(log) == ["a", "b"]


def test_the_rows_of_a_copy_share_one_position(log):
    copy = [postgres("c", {"v": it}, commit=5, lsn=10) for it in "aabca"]
    log.sync(*copy, *copy)
    log.sync(*copy[2:])
    assert values(log) == list("aaabc")


def test_a_connector_that_starts_again_may_number_its_commits_otherwise(log):
    log.sync(postgres("c", SAME, commit=400, lsn=500, tx=8))
    log.sync(postgres("c", SAME, commit=50, lsn=500, tx=8))
    assert values(log) == ["a"]


def test_a_transaction_is_the_same_from_another_server(log):
    for file, start in (("a.000001", 100), ("b.000007", 4)):
        log.sync(*(message("c", SAME, gtid="x:1", file=file, pos=start + n, row=0) for n in (0, 50)))
    assert values(log) == ["a", "a"]


def test_a_position_that_a_restored_server_uses_again_is_no_repeat(log):
    log.sync(postgres("c", SAME, commit=5, lsn=10))
    assert "went back" in log.error(postgres("c", SAME, commit=5, lsn=10, at=60))
    log.sync(source_options={"lost": "skip"})
    assert values(log) == ["a", "a"]


def test_a_repeat_of_what_is_gone_cannot_be_told(log):
    log.add(message("c", SAME, pos=10), message("c", SAME, pos=20, ts_ms=EPOCH_MS + 1))
    log.sync()
    (log.folder / "1.jsonl").unlink()
    log.sync(message("c", SAME, pos=30))
    assert "might be repeats" in log.error(message("c", SAME, pos=10))
    (log.folder / "3.jsonl").unlink()
    log.sync()
    assert values(log) == ["a"] * 3
