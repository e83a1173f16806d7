import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pytest

from lakehouse_assets import index
from lakehouse_assets.index import builder, entries
from lakehouse_assets.sql import run
from storage_core import InvalidInput, Unavailable, Unsupported
from storage_core.files.cache import METADATA
from storage_core.write.plan import WritePlan
from tests.support import rust
from tests.support.seeds import seeds
from tests.support.tables import Clock, files_opened

BY_V = index.Index("idx.i", "d.t", ("v",))


@pytest.fixture
def source(catalog):
    table = catalog.create_table("d.t", "id INT, v STRING, more ARRAY<INT>", primary_key="id")
    table.write(pa.table({"id": [1, 2, 3], "v": ["a", "b", None], "more": [[1], [2], [3]]}))
    return table


def found(catalog, **values):
    return sorted(index.lookup(catalog, "idx.i", pa.table(values))["id"].to_pylist())


@pytest.mark.parametrize("seed", seeds(4))
def test_entries_and_lookups_follow_a_dictionary_through_any_history(catalog, seed, caplog):
    draw = random.Random(seed)
    moving = seed % 2  # Rows move between partitions.
    table = catalog.create_table(
        "d.t", "id INT, v STRING, w INT, part INT", primary_key="id", partition_by=["part"] * moving
    )
    declared, model, versions, actions = index.Index("idx.i", "d.t", ("v", "w")), {}, {}, set()
    index.refresh(catalog, declared)

    for _ in range(25):
        step = draw.choice(["write"] * 5 + ["delete", "overwrite", "compact", "rollback"])
        rows = {
            key: {
                "id": key,
                "v": draw.choice(["a", "it's", None]),
                "w": draw.choice([0, 1, 1, None]),
                "part": draw.randrange(2),
            }
            for key in draw.sample(range(8), 3)
        }
        data = pa.Table.from_pylist(list(rows.values()), table.schema)
        if step == "write":
            table.write(data)
            model |= rows
        elif step == "delete":
            table.write(data.append_column("_row_kind", pa.repeat("-D", 3)))
            model = {key: row for key, row in model.items() if key not in rows}
        elif step == "overwrite":
            table.overwrite(data)
            model = rows
        elif step == "compact":
            table.compact(full=True)
        elif versions:
            back = draw.choice(list(versions))
            table.rollback(back)
            model = dict(versions[back])
        if latest := table.latest_snapshot():
            versions[latest.id] = dict(model)

        if draw.random() < 0.5:
            actions.add(index.refresh(catalog, declared).action)
            stored = {tuple(row.values()) for row in catalog.table("idx.i").read().to_pylist()}
            assert stored == {
                (r["v"], r["w"], key) for key, r in model.items() if None not in (r["v"], r["w"])
            }
            assert index.lag(catalog, declared) is None
        expected = sorted(
            key for key, row in model.items() if (row["v"], row["w"]) in (("a", 0), ("it's", 1))
        )
        assert found(catalog, v=["a", "it's", None, "a"], w=[0, 1, 1, None]) == expected
        if versions:
            past, values = draw.choice(list(versions)), pa.table({"v": ["a", "it's"], "w": [1, 1]})
            rows = index.lookup(catalog, "idx.i", values, snapshot=past, cache=draw.random() < 0.7)
            assert sorted(rows.to_pylist(), key=lambda row: row["id"]) == [
                row for _, row in sorted(versions[past].items()) if row["v"] and row["w"] == 1
            ]
    assert "is scanned" not in caplog.text
    assert "updated" in actions
    assert "rebuilt" not in actions


def test_a_year_that_python_lacks_is_found(catalog):
    days = pa.array([3_000_000, 0], pa.date32())
    catalog.create_table("d.t", "id INT, v DATE", primary_key="id").write(pa.table({"id": [1, 2], "v": days}))
    index.refresh(catalog, BY_V)

    assert found(catalog, v=days[:1]) == [1]


def test_a_change_to_other_columns_writes_no_entry(catalog, source):
    index.refresh(catalog, BY_V)
    source.write(pa.table({"id": [1], "v": ["a"], "more": [[9]]}))
    assert index.lag(catalog, BY_V) is not None

    assert index.refresh(catalog, BY_V).commit.rows == 0
    assert index.refresh(catalog, BY_V).action == "none"
    assert index.lookup(catalog, "idx.i", pa.table({"v": ["a"]}), columns=["more"]).to_pylist() == [
        {"more": [9]}
    ]


def test_a_lookup_reads_the_source_by_key_unless_the_index_is_unusable(catalog, source, caplog):
    index.refresh(catalog, BY_V)
    assert (found(catalog, v=["b"]), caplog.text) == ([2], "")
    shutil.rmtree(f"{catalog.table('idx.i').location}/bucket-0")
    assert found(catalog, v=["b"]) == [2]
    assert "d.t is scanned, as its index idx.i cannot be used" in caplog.text


def test_a_warm_lookup_opens_no_data_file_and_keeps_the_order_of_the_values(catalog, source, monkeypatch):
    index.refresh(catalog, BY_V)
    source.write(pa.table({"id": [3], "v": ["c"]}))
    values = pa.table({"v": ["b", "c", "none", "a", "b"]})
    index.lookup(catalog, "idx.i", values, cache=True)
    opened = files_opened(monkeypatch)
    assert (index.lookup(catalog, "idx.i", values)["id"].to_pylist(), opened) == ([2, 3, 1], [])


def test_an_index_that_is_missing_or_far_behind_is_no_obstacle(catalog, source, monkeypatch, caplog):
    def ids():
        return index.lookup(catalog, index.Index("idx.i", "d.t", ["v"]), pa.table({"v": ["b", "a"]}))[
            "id"
        ].to_pylist()

    assert ids() == [2, 1]
    index.refresh(catalog, BY_V)
    source.write(pa.table({"id": [1, 3], "v": ["c", "a"]}))
    monkeypatch.setattr(entries, "LARGEST_CORRECTION_BYTES", 1)
    assert ids() == [2, 3]
    assert "too much has changed" in caplog.text


def test_an_index_that_reflects_nothing_lags_too(catalog, monkeypatch):
    clock = Clock(monkeypatch, datetime.now(UTC) - timedelta(hours=3))
    source = catalog.create_table("d.t", "id INT, v INT", primary_key="id")
    assert index.lag(catalog, BY_V) == timedelta(0)
    for _ in range(2):
        source.write(pa.table({"id": [1], "v": [1]}))
        clock.moment += timedelta(hours=1)
    assert index.lag(catalog, BY_V) // timedelta(hours=1) == 3

    index.refresh(catalog, BY_V)
    source.evolve(pa.schema([("v", pa.int64())]))
    assert index.lag(catalog, BY_V) // timedelta(hours=1) == 1
    Path(catalog.table("idx.i").location, "snapshot/snapshot-1").write_text("{")
    assert index.lag(catalog, BY_V) // timedelta(hours=1) == 3


def made_anew(catalog, source):
    catalog.drop_table("d.t")
    catalog.create_table("d.t", "id INT, v STRING", primary_key="id").write(pa.table({"id": [7], "v": ["a"]}))


def expired(catalog, source):
    source.delete_consumer("reader.idx.i")
    source.overwrite(pa.table({"id": [7], "v": ["a"]}))
    source.expire_snapshots(retain_last=1)


def swapped(catalog, source):
    source.alter(add={"other": "STRING"})
    source.write(pa.table({"id": [7], "other": ["a"]}))
    index.refresh(catalog, BY_V)
    source.alter(drop=["v"], rename={"other": "v"})


@pytest.mark.parametrize("change", [made_anew, expired, swapped])
def test_what_changes_cannot_tell_is_scanned_and_then_rebuilt_in_one_commit(catalog, source, change):
    index.refresh(catalog, BY_V)
    change(catalog, source)
    before = catalog.table("idx.i").latest_snapshot().id
    assert found(catalog, v=["a"]) == [7]
    assert index.lag(catalog, BY_V) is not None

    done = index.refresh(catalog, BY_V)

    assert (done.action, done.commit.snapshot.id) == ("rebuilt", before + 1)
    assert catalog.table("idx.i").read().to_pylist() == [{"v": "a", "id": 7}]


def emptied(own):
    own.overwrite(own.schema.empty_table())


def added_to(own):
    own.write(pa.table({"v": ["a"], "id": [2]}))


def added_to_by_another_engine(own):
    added_to(own)
    path = Path(own.location, f"snapshot/snapshot-{own.latest_snapshot().id}")
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "properties"}))
    METADATA.clear()


@pytest.mark.parametrize("change", [emptied, added_to, added_to_by_another_engine])
def test_an_index_refuses_writes_and_is_not_believed_after_one_from_elsewhere(
    catalog, source, change, monkeypatch
):
    index.refresh(catalog, BY_V)
    with pytest.raises(Unsupported, match=r"idx.i: it is a lookup index, whose rows come from d.t"):
        change(catalog.table("idx.i"))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("storage_core.write.plan.check_write", lambda *_: None)
        change(catalog.table("idx.i"))
    assert found(catalog, v=["a"]) == [1]
    assert index.lag(catalog, BY_V) is not None

    assert index.refresh(catalog, BY_V).reason == "another writer has changed its rows"
    assert catalog.table("idx.i").read().to_pylist() == [{"v": "a", "id": 1}, {"v": "b", "id": 2}]
    assert index.refresh(catalog, BY_V).action == "none"


def test_upkeep_and_empty_rebuilds_are_not_taken_for_another_writer(catalog, source):
    index.refresh(catalog, BY_V)
    source.write(pa.table({"id": [1], "v": ["c"]}))
    index.refresh(catalog, BY_V)
    own = catalog.table("idx.i")
    own.compact(full=True)
    own.rescale(3)
    own.expire_snapshots(retain_last=1)
    own.remove_orphan_files(older_than=timedelta(0))
    assert index.refresh(catalog, BY_V).action == "none"
    emptied(source)
    for _ in range(2):
        index.refresh(catalog, BY_V, rebuild=True)
        assert index.refresh(catalog, BY_V).action == "none"


def test_a_large_change_is_a_rebuild_with_more_buckets(catalog, source, monkeypatch):
    index.refresh(catalog, BY_V)
    monkeypatch.setattr(builder, "LARGEST_UPDATE_BYTES", 100)
    monkeypatch.setattr(builder, "_ROWS_PER_BUCKET", 30)
    source.write(pa.table({"id": range(100), "v": [str(n % 10) for n in range(100)]}))

    assert index.refresh(catalog, BY_V).reason == "too much has changed"
    assert catalog.table("idx.i").options["bucket"] == "4"
    assert found(catalog, v=["3"]) == list(range(3, 100, 10))


def test_it_holds_the_snapshot_that_it_reflects(catalog, source):
    index.refresh(catalog, BY_V)
    source.write(pa.table({"id": [1], "v": ["c"]}))

    assert not source.expire_snapshots(retain_last=1).snapshots
    assert index.refresh(catalog, BY_V).action == "updated"
    assert list(source.expire_snapshots(retain_last=1).snapshots) == [1]


def test_refreshes_may_race(catalog, source):
    for value in "xyz":
        source.write(pa.table({"id": [1], "v": [value]}))
        with ThreadPoolExecutor(3) as pool:
            actions = sorted(
                done.action for done in pool.map(lambda _: index.refresh(catalog, BY_V), range(3))
            )
        assert actions[:2] == ["none", "none"]
    assert sorted(catalog.table("idx.i").read()["v"].to_pylist()) == ["b", "z"]


@pytest.mark.parametrize("columns", [("w",), ("v", "id"), ("w", "v")])
@pytest.mark.parametrize("failing", [(WritePlan, "run"), (builder, "commit_write")])
def test_other_columns_take_the_place_of_the_old_in_one_commit(
    catalog, source, monkeypatch, caplog, columns, failing
):
    source.alter(add={"w": "BIGINT"})
    source.write(pa.table({"id": [2], "v": ["b"], "w": [5]}))
    index.refresh(catalog, BY_V)
    table, other = catalog.table("idx.i"), index.Index("idx.i", "d.t", columns)
    table.alter(options={"snapshot.time-retained": "3 d"})

    def fail(*_, **__):
        raise Unavailable("the store is down.")

    with monkeypatch.context() as patch:
        patch.setattr(*failing, fail)
        with pytest.raises(Unavailable):
            index.refresh(catalog, other)
    assert (found(catalog, v=["b"]), index.lag(catalog, BY_V)) == ([2], None)
    assert index.lag(catalog, other) is not None
    if failing[1] == "commit_write":  # The new schema is there, and must not be applied to the old files.
        with pytest.raises(Unsupported, match="another primary key"):
            table.read()

    done = index.refresh(catalog, other)

    assert (done.action, done.commit.snapshot.id) == ("rebuilt", 2)
    values = source.read(columns=list(columns), where="id = 2")
    assert (found(catalog, **values.to_pydict()), caplog.text) == ([2], "")
    assert rust.read(catalog.warehouse, "idx.i").to_pylist() == table.read().to_pylist()
    assert table.read(snapshot=1).to_pylist() == [{"v": "a", "id": 1}, {"v": "b", "id": 2}]
    source.write(pa.table({"id": [2], "v": ["c"], "w": [6]}))
    assert index.refresh(catalog, other).action == "updated"
    table.compact(full=True)
    assert table.verify().problems == []
    table.expire_snapshots(retain_last=1)
    assert (found(catalog, **values.to_pydict()), table.options["snapshot.time-retained"]) == ([], "3 d")


def test_a_source_that_is_indexed_no_more_is_let_go(catalog, source):
    other = catalog.create_table("d.other", "k STRING, v STRING", primary_key="k")
    other.write(pa.table({"k": ["x"], "v": ["a"]}))
    index.refresh(catalog, BY_V)
    index.refresh(catalog, index.Index("idx.i", "d.other", "v"))
    assert index.lookup(catalog, "idx.i", pa.table({"v": ["a"]}))["k"].to_pylist() == ["x"]
    assert (source.consumers(), other.consumers()) == ({}, {"reader.idx.i": 1})
    run(catalog, "DROP TABLE idx.i")
    assert other.consumers() == {}


def test_a_real_table_is_never_replaced(catalog, source):
    precious = catalog.create_table("d.precious", "v STRING")

    with pytest.raises(InvalidInput, match="not a lookup index"):
        index.refresh(catalog, index.Index("d.precious", "d.t", ("v",)))
    assert precious.schema.names == ["v"]


@pytest.mark.parametrize(
    ("table", "column", "message"),
    [
        ("d.t", "vv", "Did you mean 'v'"),
        ("d.t", "more", "has no order"),
        ("d.keyless", "v", "has no primary key"),
    ],
)
def test_what_cannot_be_indexed(catalog, source, table, column, message):
    catalog.create_table("d.keyless", "v STRING")

    with pytest.raises(InvalidInput, match=f"idx.i: .*{message}"):
        index.refresh(catalog, index.Index("idx.i", table, (column,)))
    assert not catalog.has_table("idx.i")
