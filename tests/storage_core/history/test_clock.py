"""One commit from a clock that is wrong spoils nothing for the others."""

import os
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from storage_core import ambient
from tests.support.tables import contents, data

DAY, HOUR = timedelta(days=1), timedelta(hours=1)


@pytest.fixture
def clock(monkeypatch):
    @contextmanager
    def shifted(by):
        real = ambient.now_ms
        with monkeypatch.context() as patch:
            patch.setattr(ambient, "now_ms", lambda: real() + by // timedelta(milliseconds=1))
            yield

    return shifted


def create(catalog, **options):
    return catalog.create_table(
        "d.t", "k INT, v INT", primary_key=["k"], options={"write-only": True} | options
    )


def put(table, v):
    ambient.sleep(0.003)
    table.write(data(k=[1], v=[v]))
    ambient.sleep(0.003)
    return datetime.now(UTC)


@pytest.mark.parametrize("store_too", [False, True], ids=["the writer's clock", "the disk's too"])
@pytest.mark.parametrize("ahead", [HOUR, 365 * DAY])
def test_time_travel_and_retention_go_on_after_commits_from_a_fast_clock(catalog, clock, ahead, store_too):
    table, after = create(catalog), {}
    for v in range(14):
        with clock(ahead if v in (3, 4, 9) else 0 * DAY):
            after[v] = put(table, v)
        if store_too:
            written = datetime.now(UTC) + (ahead if v in (3, 4, 9) else 0 * DAY)
            os.utime(f"{table.location}/snapshot/snapshot-{v + 1}", (written.timestamp(),) * 2)
    sound = {v: moment for v, moment in after.items() if v not in (3, 4, 9)}
    for later in (0 * DAY, ahead + DAY):  # also once the false times have come
        with clock(later):
            found = {v: contents(catalog.table("d.t"), timestamp=moment) for v, moment in sound.items()}
            assert found == {v: [(1, v)] for v in sound}
            times = [snapshot.time for snapshot in table.snapshots()]
            assert times == sorted(times)
            assert times[-1] <= after[13]
    assert not table.expire_snapshots().snapshots
    with clock(7 * DAY + timedelta(minutes=1)):
        assert table.expire_snapshots().snapshots == [1, 2, 3, 4]


def test_the_latest_commit_counts_from_when_it_was_stored(catalog, clock):
    put(create(catalog), 0)
    with clock(365 * DAY):
        put(catalog.table("d.t"), 1)
    table, soon = catalog.table("d.t"), datetime.now(UTC) + timedelta(seconds=2)
    assert table.latest_snapshot().time < soon
    assert contents(table, timestamp=soon) == [(1, 1)]


def test_a_slow_clock_ages_no_snapshot(catalog, clock):
    table = create(catalog, **{"snapshot.num-retained.min": 1})
    before = put(table, 0)
    with clock(-365 * DAY):
        put(table, 1)
    assert table.latest_snapshot().time > before - HOUR
    assert not table.expire_snapshots().snapshots


def test_a_fast_clock_neither_deletes_tags_nor_leaves_one_for_a_day_to_come(catalog, clock):
    options = {"write-only": False, "tag.automatic-creation": "process-time", "tag.num-retained-max": 1}
    table = create(catalog, **options)
    put(table, 0)
    table.create_tag("audit", retention=30 * DAY)
    before = table.tags()
    with clock(365 * DAY):
        put(table, 1)
    put(table, 2)
    assert [tag.name for tag in table.tags()] == [tag.name for tag in before]
    with clock(DAY):
        (name,) = table.maintain_tags().created
    assert contents(table, tag=name) == [(1, 2)]
    assert Path(table.location, "tag", "tag-audit").exists()
