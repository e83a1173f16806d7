"""A lost newest snapshot and a damaged hash index are errors, whose ways out work."""

import re
import shlex
from datetime import timedelta
from pathlib import Path

import pytest

from storage_core import Corrupt, Progress, caches
from storage_core.format import index_files
from tests.support.cli import run
from tests.support.tables import contents, data, tuples


@pytest.fixture
def lost(catalog):
    """Handles that last saw snapshot 2, snapshot 3 and nothing, after snapshot 3 has gone."""
    behind = catalog.create_table("d.t", "k INT", primary_key=["k"])
    behind.write(data(k=[1]), progress=[Progress("log", "1", None)])
    behind.write(data(k=[2]), progress=[Progress("log", "2", "1")])
    behind.create_tag("two")
    writer = catalog.table("d.t")
    writer.write(data(k=[3]), progress=[Progress("log", "3", "2")])
    writer.set_consumer("c", 4)
    path = Path(writer.location, "snapshot/snapshot-3")
    path.rename(path.with_name("elsewhere"))
    return [behind, writer, catalog.table("d.t")]


def test_no_handle_reads_older_rows_or_takes_the_id_until_the_file_is_back(lost):
    for table in lost:
        calls = (table.read, table.snapshots, table.expire_snapshots, lambda t=table: t.write(data(k=[9])))
        for call in calls:
            with pytest.raises(Corrupt, match=r"d\.t: .*snapshot-3 is missing"):
                call()
        assert contents(table, snapshot=1) == [(1,)]
        assert contents(table, tag="two") == [(1,), (2,)]
    Path(table.location, "snapshot/elsewhere").rename(f"{table.location}/snapshot/snapshot-3")
    assert [contents(table) for table in lost] == [[(1,), (2,), (3,)]] * 3


def test_the_rollback_that_the_error_names_gives_it_up(lost, catalog, capsys):
    table = lost[0]
    with pytest.raises(Corrupt) as error:
        table.read()
    command = re.search(r"\(lakehouse (.*)\)", str(error.value))[1]
    assert run(capsys, *shlex.split(command), "--yes", "-w", catalog.warehouse).code == 0
    assert table.progress("log") == "2"
    assert table.write(data(k=[4])).snapshot.id > 3
    assert contents(table) == [(1,), (2,), (4,)]
    followed = [
        row for update in table.follow(consumer="c", wait=timedelta(0)) for row in tuples(update.read())
    ]
    assert followed == [(4, "+I")]
    assert table.verify().ok


def test_a_table_that_lost_its_only_snapshot_rolls_back_to_nothing(catalog):
    table = catalog.create_table("d.t", "k INT")
    table.write(data(k=[1]))
    Path(table.location, "snapshot/snapshot-1").unlink()
    with pytest.raises(Corrupt, match=r"rollback\(0\)"):
        table.count()
    table.rollback(0)
    assert table.count() == 0


KEYS = data(k=range(-30, 30))
DYNAMIC = {"bucket": -1, "dynamic-bucket.target-row-num": 40}


@pytest.mark.parametrize("damage", ["bit", "zeros without a checksum", "gone", "bit after a rollback"])
def test_a_damaged_hash_index_stops_writes_and_lookups_until_a_full_compaction(
    catalog, damage, monkeypatch, capsys
):
    table = catalog.create_table("d.t", "k BIGINT", primary_key=["k"], options=DYNAMIC)
    with monkeypatch.context() as patch:
        if "without" in damage:
            patch.setattr(index_files, "_checksum", lambda _: "")
            patch.setattr(index_files, "_CHECKSUM", "-")
        table.write(KEYS)
    caches.clear()
    table.write(KEYS)
    if "rollback" in damage:
        table.overwrite(data(k=[1]))
        table.rollback(2)
    table.compact(full=True)
    table.expire_snapshots(retain_last=1)
    path = max(Path(table.location, "index").iterdir(), key=lambda file: file.stat().st_size)
    sound = path.read_bytes()
    path.write_bytes(bytes(16) + sound[16:] if "zeros" in damage else sound[:-1] + bytes([sound[-1] ^ 1]))
    if damage == "gone":
        path.unlink()
    caches.clear()
    for call in (table.write, table.lookup):
        with pytest.raises(Corrupt, match=f"{path.name} is .* compact --full"):
            call(KEYS)
    assert run(capsys, "compact", "--full", "d.t", "-w", catalog.warehouse).code == 0
    table.write(KEYS)
    assert (table.count(), table.verify().ok) == (60, True)


def test_java_and_we_use_each_others_hash_indexes(catalog, java):
    table = catalog.create_table("d.t", "k BIGINT", primary_key=["k"], options=DYNAMIC)
    theirs = java.table(catalog.warehouse, "d.t")
    for writer, count in ((table, 60), (theirs, 90), (table, 120), (theirs, 120)):
        writer.write(data(k=range(count)))
    assert contents(table) == contents(theirs) == [(k,) for k in range(120)]
