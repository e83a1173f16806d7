"""Recovery, damage and fencing. A writer that is simply left alone stands for one that crashed."""

import errno
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from storage_core import (
    CommitConflict,
    CommitUnknown,
    Corrupt,
    Fenced,
    InvalidInput,
    Unavailable,
    Unsupported,
)
from storage_core.wal import flush
from storage_core.wal.frames import Batch, decode_segment, encode_frame
from storage_core.wal.log import Log


def rows(*ids):
    return pa.table({"id": pa.array(ids, pa.int64())})


def ids(source):
    return source.read()["id"].to_pylist()


def segments(folder):
    return sorted(folder.glob("*.log"))


def once(monkeypatch, owner, name, replacement):
    """Have the next call of a function go to `replacement(original, *arguments)`."""
    original = getattr(owner, name)

    def call(*arguments):
        monkeypatch.setattr(owner, name, original)
        return replacement(original, *arguments)

    monkeypatch.setattr(owner, name, call)


def fail(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


BATCHES = [Batch(0, 7, None, b"first"), Batch(1, 8, "", b""), Batch(2, 9, "é", b"LHW1 third")]
FRAMES = [encode_frame(5, BATCHES[:2], 1), encode_frame(7, BATCHES[2:], 1)]


def test_the_stored_bytes_of_version_1():
    header = "4c485731 0700000000000000 2400000000000000 102a9fe1 afd8b241"
    batch = "0200000000000000 09000000 02000000 0a00000000000000 c3a9 4c485731207468697264"
    assert FRAMES[1] == bytes.fromhex(header + batch)


def test_every_tear_of_the_last_frame_drops_only_it():
    for kept in range(len(FRAMES[1])):
        missing = bytes(len(FRAMES[1]) - kept)
        for tail in (FRAMES[1][:kept], FRAMES[1][:kept] + missing, missing + FRAMES[1][len(missing) :]):
            found = decode_segment(FRAMES[0] + tail, 5, 1)
            assert (found.batches, found.more_follow) == (BATCHES[:2], False)
    assert decode_segment(b"".join(FRAMES), 5, 1).batches == BATCHES


def test_every_flipped_bit_before_the_last_frame_is_damage():
    for bit in range(8 * len(FRAMES[0])):
        data = bytearray(b"".join(FRAMES))
        data[bit // 8] ^= 1 << bit % 8
        found = decode_segment(bytes(data), 5, 1)
        assert (found.batches, found.more_follow) == ([], True)


def test_acknowledged_rows_are_replayed_once(table, open_writer):
    first = open_writer(table)
    assert [first.write(rows(n), position=f"offset {n}") for n in (1, 2)] == [1, 2]
    first.flush()
    first.write(rows(3), position="offset 3")
    first.write(rows(4))
    second = open_writer(table)
    assert (ids(second), second.position()) == ([1, 2, 3, 4], "offset 3")
    assert second.write(rows(5)) == 5
    second.close()
    third = open_writer(table)
    assert (third.flush().committed, third.position(), ids(table)) == (False, "offset 3", [1, 2, 3, 4, 5])


def test_a_crash_between_the_commit_and_trimming_the_log(table, open_writer, monkeypatch):
    first = open_writer(table)
    first.write(rows(1))
    once(monkeypatch, Log, "release", lambda *arguments: None)
    first.flush()
    first.write(rows(2))
    table.write(rows(9))
    table.compact(full=True)
    table.expire_snapshots(retain_last=1)
    open_writer(table).close()
    assert ids(table) == [1, 9, 2]


def test_flushed_segments_are_deleted(table, open_writer, folder):
    for n in range(3):
        with open_writer(table) as writer:
            writer.write(rows(n))
    assert [path.stat().st_size for path in segments(folder)] == [0]
    assert len(list(folder.iterdir())) == 4


def test_a_torn_tail_is_dropped_and_stays_dropped(table, open_writer, folder, caplog):
    first = open_writer(table)
    for n in (1, 2):
        first.write(rows(n))
    (segment,) = segments(folder)
    segment.write_bytes(segment.read_bytes()[:-3])
    second = Log(str(folder), "d.t", lambda _: 0)
    second.append(second.recovered)  # batch 2 is now the first one again
    second.close()
    open_writer(table).close()
    assert ids(table) == [1, 1]
    assert "never finished" in caplog.text


def _flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda log: _flip(segments(log)[1], 60), "unreadable from byte 0, batch 2"),
        (lambda log: _flip(segments(log)[0], -1), "unreadable from byte 0, batch 1"),
        (lambda log: segments(log)[0].unlink(), "batches 1 to 1 is missing"),
        (lambda log: (log / "head.json").unlink(), "head.json is missing"),
        (lambda log: (log / "head.json").write_text("[]"), "head.json is unreadable"),
        (lambda log: _flip(log / "head.json", 24), "head.json (fails its checksum|is unreadable)"),
    ],
    ids=["middle", "end of an earlier segment", "segment gone", "head gone", "head emptied", "head changed"],
)
def test_other_damage_is_an_error(table, open_writer, folder, damage, message):
    writer = open_writer(table)
    writer.write(rows(1))
    writer._buffer.cut()
    for n in (2, 3):
        writer.write(rows(n))
    damage(folder)
    with pytest.raises(Corrupt, match=message):
        open_writer(table)
    assert table.latest_snapshot() is None


def test_a_log_of_a_later_release_is_refused(table, open_writer, folder):
    open_writer(table).close()
    (folder / "head.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(Unsupported, match="later release"):
        open_writer(table)


def test_a_log_belongs_to_one_table(catalog, table, open_writer):
    writer = open_writer(table)
    with pytest.raises(InvalidInput, match=r"is that of d\.t"):
        open_writer(catalog.create_table("d.other", "id BIGINT"))
    writer.write(rows(1))  # the refused opener fenced nobody
    catalog.drop_table("d.t")
    again = catalog.create_table("d.t", "id BIGINT")
    for attempt in (writer.flush, lambda: open_writer(again)):
        with pytest.raises(CommitConflict, match="another table of this name"):
            attempt()
    assert again.latest_snapshot() is None


def test_a_copy_of_a_log_loses_nothing_silently(table, open_writer, folder, tmp_path):
    original = open_writer(table)
    for name in ("early", "late"):
        shutil.copytree(folder, tmp_path / name)
    early = open_writer(table, log=tmp_path / "early")
    early.write(rows(2))
    original.write(rows(1))
    original.flush()
    for attempt, error in (
        (early.close, Fenced),
        (lambda: open_writer(table, log=tmp_path / "late"), Corrupt),
    ):
        with pytest.raises(error):
            attempt()
    assert ids(table) == [1]


def test_a_rollback_is_not_undone(table, open_writer):
    writer = open_writer(table)
    for n in (1, 2):
        writer.write(rows(n), position=str(n))
        writer.flush()
    writer.write(rows(3))
    table.rollback(1)
    assert (ids(writer), writer.position()) == ([1, 3], "1")
    open_writer(table).close()
    assert ids(table) == [1, 3]


def test_a_new_owner_fences_the_old(table, open_writer):
    old = open_writer(table)
    old.write(rows(1))
    new = open_writer(table)
    for attempt in (lambda: old.write(rows(2)), old.flush, old.read):
        with pytest.raises(Fenced, match=r"d\.t: the log .* taken over"):
            attempt()
    old.close()
    new.close()
    assert ids(table) == [1]


def test_a_removed_log_is_reported(table, open_writer, folder):
    writer = open_writer(table)
    writer.write(rows(1))
    shutil.rmtree(folder)
    with pytest.raises(Fenced, match="removed"):
        writer.close()


def test_a_write_that_stalls_through_a_takeover_is_not_acknowledged(table, open_writer, monkeypatch):
    old, successors = open_writer(table), []
    old.write(rows(1))
    once(
        monkeypatch,
        Log,
        "check",
        lambda check, log: (check(log), successors.append(Log(log.folder, "d.t", lambda _: 0))),
    )
    with pytest.raises(CommitUnknown, match="taken over during this write"):
        old.write(rows(2))
    successors[0].close()
    with open_writer(table) as writer:
        assert writer.write(rows(3)) == 2
    assert ids(table) == [1, 3]


def test_a_fenced_owner_s_late_flush_does_not_break_its_successor_s_log(folder):
    def take_over():
        return Log(str(folder), "d.t", lambda _: 0)

    batches = [Batch(0, 0, None, bytes([n])) for n in range(3)]
    old, successors = take_over(), []
    old.append(batches[:1])
    with pytest.MonkeyPatch.context() as patch:
        once(patch, os, "fsync", lambda fsync, file: (fsync(file), successors.append(take_over())))
        with pytest.raises(CommitUnknown):
            old.append(batches[1:2])
    old.rotate()  # as a flush does that was waiting for that write
    successors[0].append(batches[2:])
    successors.append(take_over())
    for log in (old, *successors):
        log.close()
    assert successors[1].recovered == batches


@pytest.mark.parametrize("winner", ["old", "new"])
def test_a_flush_that_stalls_through_a_takeover_lands_once(table, open_writer, monkeypatch, winner):
    old, staged, go_on = open_writer(table), threading.Event(), threading.Event()
    old.write(rows(1))
    once(
        monkeypatch,
        flush,
        "commit_write",
        lambda commit, *a: (staged.set(), go_on.wait(30), commit(*a))[2],
    )
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(old.flush)
        assert staged.wait(30)
        if winner == "old":
            once(
                monkeypatch,
                flush,
                "commit_write",
                lambda commit, *a: (go_on.set(), late.result(), commit(*a))[2],
            )
        with open_writer(table) as new:
            new.write(rows(2))
        go_on.set()
        assert isinstance(late.exception(), Fenced) == (winner == "new")
    assert ids(table) == [1, 2]


def test_a_batch_is_synced_before_it_is_acknowledged(table, open_writer, folder, monkeypatch):
    writer, synced = open_writer(table), []
    once(monkeypatch, os, "fsync", lambda fsync, file: synced.append(os.fstat(file)) or fsync(file))
    writer.write(rows(1))
    stored = segments(folder)[0].stat()
    assert [(stat.st_ino, stat.st_size) for stat in synced] == [(stored.st_ino, stored.st_size)]


def test_a_full_disk_refuses_one_batch_and_no_more(table, open_writer, monkeypatch):
    writer = open_writer(table)
    writer.write(rows(1))
    once(monkeypatch, os, "fsync", fail)
    with pytest.raises(Unavailable, match="No space left"):
        writer.write(rows(2))
    assert writer.write(rows(3)) == 2
    open_writer(table).close()
    assert ids(table) == [1, 3]


def test_a_failing_disk_stops_the_log_but_not_its_flush(table, open_writer, monkeypatch):
    writer = open_writer(table)
    writer.write(rows(1))
    with monkeypatch.context() as broken:
        broken.setattr(os, "fsync", fail)
        with pytest.raises(CommitUnknown):
            writer.write(rows(2))
    with pytest.raises(Unavailable, match="Open it again"):
        writer.write(rows(3))
    writer.close()
    assert ids(table) == [1]
    assert open_writer(table).write(rows(4)) == 2


def test_threads_share_syncs(table, open_writer, monkeypatch):
    writer, groups, append = open_writer(table), [], Log.append

    def slow_append(log, batches):
        groups.append(len(batches))
        while sum(groups) + len(writer._buffer._queue) < 8:
            threading.Event().wait(0.005)
        append(log, batches)

    monkeypatch.setattr(Log, "append", slow_append)
    with ThreadPoolExecutor(8) as pool:
        numbers = list(pool.map(lambda n: writer.write(rows(n)), range(8)))
    assert (sum(groups), len(groups) <= 2) == (8, True)
    open_writer(table).close()
    assert ids(table) == [numbers.index(number) for number in range(1, 9)]
