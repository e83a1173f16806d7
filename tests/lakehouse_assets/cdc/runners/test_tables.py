"""Many tables from one source: declarations, discovery, failures and races."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pyarrow as pa
import pytest

from lakehouse_assets.cdc import Discover, TableSpec, sync
from lakehouse_assets.cdc.sink import target
from lakehouse_assets.cdc.sources.files import lines
from storage_core import Progress
from storage_core.errors import InvalidInput
from tests.support.changes import insert, message, update


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that are opened."""
    opened, stored = [], lines._stored

    def spy(store, file, *more):
        opened.append(file.path.rpartition("/")[2])
        return stored(store, file, *more)

    monkeypatch.setattr(lines, "_stored", spy)
    return opened


@pytest.mark.parametrize("mend", ["edit the line", "remove the line", "declare a type"])
def test_a_poisoned_table_stops_alone_and_resumes_once_mended(feed, reads, mend):
    feed.declare("a", "b", "c")
    feed.sync(*(insert(1, name, v=1) for name in "abc"))
    bad = insert(2, "b", v=2.5 if mend == "declare a type" else "two")
    feed.tables["b"] = TableSpec(columns={"v": "BIGINT"})
    path = feed.add(insert(2, "a", v=2), bad, insert(2, "c", v=2))
    feed.add(*(update(2, name, v=3) for name in "abc"))

    assert f"ods.b: {path}, line 2: column 'v'" in feed.error(table="b")
    assert [feed.values(name=name) for name in "abc"] == [{1: 1, 2: 3}, {1: 1}, {1: 1, 2: 3}]
    assert feed.poll().tables == ("b",)

    if mend == "declare a type":
        feed.tables["b"] = TableSpec(columns={"v": "DOUBLE"})
    else:
        path.write_text(path.read_text().replace(bad, insert(2, "b", v=2) if mend == "edit the line" else ""))
    results = feed.sync()
    assert [results[name].rows for name in "abc"] == [0, 1 if mend == "remove the line" else 2, 0]
    assert [feed.values(name=name) for name in "abc"] == [{1: 1, 2: 3}] * 3
    assert not feed.poll()

    reads.clear()
    feed.sync(insert(3, "b", v=3))
    assert reads == ["4.jsonl"], "the tables read together again"


def test_a_subset_leaves_the_others_behind(feed):
    feed.declare("a", "b")
    assert list(feed.sync(insert(1, "a"), insert(1, "b"), only=["a"])) == ["a"]
    assert feed.poll().tables == ("b",)
    assert {name: result.rows for name, result in feed.sync().items()} == {"a": 0, "b": 1}


def test_a_quiet_table_moves_its_offset_and_keeps_its_data_version(feed):
    feed.declare("a", "b")
    feed.sync(insert(1, "a"), insert(1, "b"))
    version = feed.table("b").data_version()
    feed.sync(insert(2, "a"))
    assert feed.table("b").data_version() == version
    assert not feed.poll()


def test_a_table_without_messages_is_not_news_and_rereads_nothing(feed, reads):
    feed.declare("orders", "order")
    result = feed.sync(insert(1, "orders"))["order"]
    assert not result.exists
    assert "Did you mean 'orders'?" in result.warnings[0]
    reads.clear()
    assert not feed.poll()
    assert feed.sync(insert(1, "order"))["order"].rows == 1
    assert reads == ["2.jsonl"]


def test_a_declaration_with_the_types_of_its_key_creates_the_table(feed):
    feed.declare(columns={"id": "INT", "v": "VARCHAR(5)"}, options={"bucket": 2}, comment="Mirrored.")
    assert feed.sync()["t"].exists
    assert (feed.table().options["bucket"], feed.table().comment) == ("2", "Mirrored.")
    feed.sync(insert(1, v="a", more=1))
    assert feed.table().schema.types == [pa.int32(), pa.string(), pa.int64()]


def test_an_existing_table_gives_its_key_and_types(feed):
    feed.catalog.create_table("ods.t", "id INT, day DATE NOT NULL", primary_key=["id"])
    feed.tables = {}
    feed.sync(insert(1, day="2024-01-31"), insert(2, day=0), message("d", before={"id": 2}), discover=True)
    assert str(feed.values("day")) == "{1: datetime.date(2024, 1, 31)}"
    assert "line 1: column 'day': the value is null" in feed.error(insert(3, day=None), discover=True)


def test_changed_options_are_applied(feed):
    feed.sync(insert(1))
    feed.declare(options={"write-only": True})
    assert feed.sync()["t"].schema_changes == ("set write-only to true",)
    assert feed.table().options["write-only"] == "true"


def test_discovery_remembers_a_table_that_it_could_not_create(feed):
    feed.declare("a")
    assert "--primary-key" in feed.error(insert(1, "a"), insert(1, "b"), table="b", discover=True)
    assert "1.jsonl, line 2" in feed.error(insert(2, "a"), table="b", discover=True)
    feed.sync(insert(1, "c"), discover=Discover(like=TableSpec(primary_key="id")))
    assert [list(feed.values(name=name)) for name in "abc"] == [[1, 2], [1], [1]]


def test_discovery_leaves_other_sources_tables_alone(feed, tmp_path):
    other = tmp_path / "other.jsonl"
    other.write_text(insert(1, "other"))
    keyed = Discover(like=TableSpec(primary_key="id"))
    sync(feed.catalog, other, "ods", {}, discover=keyed)
    assert list(feed.sync(insert(1), discover=keyed)) == ["t"]
    assert feed.snapshot("other") == 1


def test_a_broken_line_is_raised_when_there_is_no_table_to_report_it(feed):
    feed.tables = {}
    feed.add("not json")
    with pytest.raises(InvalidInput, match="line 1"):
        feed.attempt(discover=True)


def test_a_name_that_cannot_be_a_table_stops_only_that_table(feed):
    feed.add(insert(1), insert(1, "o\0ut"), insert(1, "../../out"))
    results = feed.attempt(discover=Discover(like=TableSpec(primary_key="id")))
    assert results["t"].rows == 1
    assert isinstance(results["o\0ut"].error, InvalidInput)
    assert feed.catalog.tables() == ["ods." + "_" * 12 + "out", "ods.t"]


def test_tables_that_only_share_a_name_are_not_mixed_unasked(feed):
    feed.add(*(message("c", {"id": n}, schema=name) for n, name in enumerate(["public", "audit"])))
    assert "shop.audit.t, shop.public.t" in feed.error()
    feed.tables = {
        "t": TableSpec(primary_key="id", source="public.t"),
        "both": TableSpec(primary_key="id", source="*.t"),
    }
    feed.sync()
    assert (list(feed.values()), list(feed.values(name="both"))) == ([0], [0, 1])
    assert "this table merges them" in feed.error(message("t", schema="audit"), table="both")


def test_messages_that_name_no_table_go_to_the_only_one(feed):
    feed.sync(json.dumps({"op": "c", "after": {"id": 1}}))
    assert feed.rows() == [{"id": 1}]
    feed.declare("t", "u")
    assert "names no table" in feed.error(json.dumps({"op": "c", "after": {"id": 2}}))


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"primary_key": "v"}, "primary key (id), not (v)"),
        ({"partition_by": "v"}, "partition columns (), not (v)"),
        ({"options": {"bucket-key": "v"}}, "bucket-key"),
        ({"options": {"merge-engine": "aggregation"}}, "would not mirror"),
        ({"options": {"changelog-producer": "input"}}, "changelog-producer=lookup"),
        ({"columns": {"v": "BOOLEAN"}}, "'v'"),
    ],
)
def test_a_declaration_that_the_table_contradicts_is_refused(feed, spec, reason):
    feed.sync(insert(1, v=1))
    feed.declare(**spec)
    assert reason in feed.error(insert(2, v=1))


@pytest.mark.parametrize(
    "spec",
    [
        {"primary_key": ["a", "A"]},
        {"primary_key": 1},
        {"columns": {"a": "NUMBR"}},
        {"columns": ["a"]},
        {"order": "x"},
    ],
)
def test_a_wrong_declaration_is_refused_at_once(spec):
    with pytest.raises(InvalidInput):
        TableSpec(**spec)


def test_news_changes_with_the_unread_input_and_opens_no_file(feed, reads):
    assert not feed.poll()
    path = feed.add(insert(1))
    first = feed.poll()
    assert (first.tables, first.files, first.bytes) == (("t",), 1, path.stat().st_size)
    assert first.since["t"].timestamp() == pytest.approx(path.stat().st_mtime, abs=0.01)
    assert feed.poll() == first
    feed.add(insert(2), name=path.name)
    assert feed.poll().bytes > first.bytes
    assert reads == []


@pytest.mark.parametrize(
    ("stored", "reason"),
    [
        ('{"version": 3, "kind": "files"}', "newer release"),
        ('{"version": 1, "kind": "kafka"}', "another kind of source"),
        ('{"version": 1, "kind": "files", "files_base": "00"}', "cannot be read"),
        ("nonsense", "cannot be read"),
    ],
)
def test_an_unreadable_offset_is_never_a_restart_from_zero(feed, stored, reason):
    feed.sync(insert(1))
    table = feed.table()
    table.write(table.schema.empty_table(), progress=[Progress("cdc", stored, table.progress("cdc"))])
    assert reason in feed.error()
    assert reason in str(feed.poll().errors["t"])


def test_a_rollback_takes_the_offset_back_too(feed):
    first = feed.sync(insert(1))["t"].commit.snapshot.id
    feed.sync(insert(2))
    feed.table().rollback(first)
    assert feed.sync()["t"].rows == 1
    assert list(feed.values()) == [1, 2]


def test_a_sync_that_loses_a_race_goes_on_from_the_winners_offset(feed, monkeypatch):
    feed.sync(insert(1, v=0))
    commit_write = target.commit_write

    def overtaken(*arguments, **options):
        monkeypatch.setattr(target, "commit_write", commit_write)
        feed.sync(update(1, v=2))
        feed.add(insert(2, v=3))
        return commit_write(*arguments, **options)

    monkeypatch.setattr(target, "commit_write", overtaken)
    assert feed.sync(update(1, v=1))["t"].rows == 1
    assert feed.values() == {1: 2, 2: 3}


def test_syncs_at_once_double_nothing(feed):
    feed.declare("a", "b")
    for n in range(30):
        feed.add(update(n % 4, "a", v=n), update(n % 4, "b", v=n))
    barrier = threading.Barrier(3)

    def run(batch_bytes):
        barrier.wait()
        return feed.sync(batch_bytes=batch_bytes)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, [1000, 2000, 3000]))
    for name in "ab":
        assert sum(result[name].rows for result in results) == 30
        assert feed.values(name=name) == {n % 4: n for n in range(30)}


def test_a_warehouse_within_the_source_is_refused(catalog, tmp_path):
    with pytest.raises(InvalidInput, match="within the source"):
        sync(catalog, tmp_path, "ods", {"t": TableSpec()})


def test_options_are_read_as_for_any_other_table(feed):
    feed.declare(options={"snapshot.time-retained": timedelta(days=2)})
    feed.sync(insert(1))
    assert feed.table().options["snapshot.time-retained"] == "172800000 ms"
    with pytest.raises(InvalidInput, match="Did you mean 'bucket'"):
        TableSpec(options={"buckets": "4"})
