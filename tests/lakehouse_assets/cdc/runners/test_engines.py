"""The same sync on Spark executors, and the choice between engines."""

import pytest

from lakehouse_assets.cdc.runners.messages import runner
from lakehouse_assets.cdc.sources.files import lines
from lakehouse_assets.common.scratch import Scratch
from storage_core.errors import InvalidInput, Unavailable
from storage_core.files.locations import open_store
from tests.support.changes import UNSENT, delete, insert, update


def no_session():
    raise AssertionError("Spark was started")


def test_executors_decode_and_write_and_the_driver_sees_no_row(feed, spark, monkeypatch, tmp_path):
    feed.declare("a", "b", "bad")
    feed.sync(insert(1, "a", pos=5, v="kept", n=0), update(2, "a", pos=9, v="newer", n=0))
    feed.add(*(insert(key, "b", v=key) for key in range(100)))
    feed.add(update(1, "a", pos=10, v=UNSENT, n=0.5), insert(2, "a", pos=6, v="late", n=0), name="3.jsonl.gz")
    feed.add(delete(0, "b"), update(1, "b", v=1.5), insert(None, "bad"), name="4.jsonl")

    def on_the_driver(*_):
        raise AssertionError("rows passed through the driver")

    monkeypatch.setattr(lines, "_stored", on_the_driver)
    monkeypatch.setattr(Scratch, "load", on_the_driver)
    monkeypatch.setattr(runner, "AUTO_BYTES", 1000)
    results = feed.attempt(spark=lambda: spark, batch_bytes=40_000)

    assert [(it.engine, it.rows) for it in results.values()] == [("spark", 2), ("spark", 102), ("spark", 0)]
    assert "4.jsonl, line 3: the key column 'id' is null" in str(results["bad"].error)
    assert feed.rows("a") == [{"id": 1, "v": "kept", "n": 0.5}, {"id": 2, "v": "newer", "n": 0}]
    assert feed.values(name="b") == {key: key for key in range(1, 100)} | {1: 1.5}
    assert not list((tmp_path / "warehouse").rglob("*.arrows"))


def test_no_session_is_asked_for_without_work_or_for_small_work(feed):
    assert feed.sync(insert(1), spark=no_session)["t"].engine == "threads"
    assert feed.sync(engine="spark", spark=no_session)["t"].engine is None


def test_without_java_auto_uses_threads_and_spark_says_so(feed, monkeypatch):
    from lakehouse_assets.spark import session

    monkeypatch.setenv("JAVA_HOME", str(feed.folder))
    monkeypatch.setattr(session, "_jvm_is_running", lambda: False)
    monkeypatch.setattr(runner, "AUTO_BYTES", 1)
    feed.add(insert(1))
    with pytest.raises(Unavailable, match="Spark needs Java"):
        feed.attempt(engine="spark", spark=session.require_java)
    assert feed.sync(spark=session.require_java)["t"].engine == "threads"


def test_scratch_folders_of_killed_syncs_are_removed(catalog):
    store, root = open_store(catalog.warehouse), f"{catalog.warehouse}/_scratch"
    running = Scratch.create(store)
    for folder in (f"{root}/1000-killed", running.folder):
        store.put(f"{folder}/part.arrows", b"")
    Scratch.create(store)
    assert store.names(root) == [running.folder.rpartition("/")[2]]
    assert catalog.databases() == []


@pytest.mark.parametrize("options", [{"engine": "flink"}, {"batch_bytes": 0}, {"only": ["other"]}])
def test_wrong_arguments_are_refused(feed, options):
    with pytest.raises(InvalidInput):
        feed.attempt(**options)
