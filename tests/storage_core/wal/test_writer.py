"""What a buffered writer takes, shows and flushes."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest

from storage_core import Catalog, CommitUnknown, InvalidInput, Unavailable, Unsupported
from storage_core.wal import flush
from tests.support import merge_tables
from tests.support.forks import Forks
from tests.support.s3_proxy import proxy_for
from tests.support.seeds import seeds


def rows(*ids):
    return pa.table({"id": pa.array(ids, pa.int64())})


def ids(source):
    return source.read()["id"].to_pylist()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def outage(monkeypatch):
    """While the list holds an error, every flush fails with it."""
    errors, commit = [], flush.commit_write

    def commit_or_fail(*arguments):
        for error in errors:
            raise error
        return commit(*arguments)

    monkeypatch.setattr(flush, "commit_write", commit_or_fail)
    return errors


ENGINES = [
    merge_tables.aggregation,
    merge_tables.partial_update,
    merge_tables.deduplicate,
    merge_tables.first_row,
]
LAYOUTS = [
    ({"bucket": "2"}, ()),
    ({"dynamic-bucket.target-row-num": "2"}, ()),
    ({"changelog-producer": "lookup"}, ()),
    ({"deletion-vectors.enabled": "true"}, ()),
    ({}, ("p",)),
]


@pytest.mark.parametrize("seed", seeds(20))
def test_buffering_gives_the_rows_of_one_commit_for_each_batch(catalog, open_writer, seed):
    rng, engine, (options, partition_by) = random.Random(seed), ENGINES[seed % 4], LAYOUTS[seed % 5]
    # Floating sums and products round by the order of merging, which is not what is compared.
    functions = [name for name in merge_tables.FUNCTIONS if name not in ("sum", "product")]
    definition = engine(rng, functions) if seed % 4 < 2 else engine(rng)
    if engine is merge_tables.first_row and "deletion-vectors.enabled" in options:
        options = {}
    if engine is merge_tables.deduplicate and not partition_by and rng.random() < 0.5:
        options = options | {"sequence.field": definition.add("INT")}
    definition.columns["p"] = "INT"
    # Compaction forgets deletes, which Paimon's rules let later records see, so both compact together.
    options = options | {"write-only": "true"}
    direct, table = (
        catalog.create_table(
            name,
            definition.text,
            primary_key=["id"],
            partition_by=partition_by,
            options=definition.options | options,
        )
        for name in ("d.direct", "d.buffered")
    )

    def seen(result):
        return sorted(map(definition.comparable, result.to_pylist()))

    writer, keys = open_writer(table), pa.table({"id": range(4)})
    for _ in range(8):
        records = [
            (rng.choice(definition.kinds), definition.row(rng, rng.randrange(5)) | {"p": rng.randrange(2)})
            for _ in range(rng.randint(1, 4))
        ]
        batch = merge_tables.to_arrow(records, direct.schema)
        try:
            direct.write(batch)
        except InvalidInput:
            with pytest.raises(InvalidInput):
                writer.write(batch)
            continue
        writer.write(batch)
        if rng.random() < 0.6:
            assert seen(writer.read()) == seen(direct.read())
            assert seen(writer.lookup(keys)) == seen(direct.lookup(keys))
        if rng.random() < 0.2:
            writer.flush()
            for each in (direct, table):
                each.compact(full=True)
    writer.close()
    assert seen(table.read()) == seen(direct.read())
    assert table.verify().problems == []


def test_a_delete_and_an_insert_are_not_merged_past_the_stored_row(catalog, open_writer):
    options = {"merge-engine": "aggregation", "fields.n.aggregate-function": "sum"}
    options["aggregation.remove-record-on-delete"] = "true"
    table = catalog.create_table("d.t", "id INT, n INT", primary_key=["id"], options=options)
    table.write(pa.table({"id": [1], "n": [100]}))
    writer = open_writer(table)
    for kind in ("-D", "+I", "+I"):
        writer.write(pa.table({"id": [1], "n": [int(kind == "+I")], "_row_kind": [kind]}))
    assert writer.read()["n"].to_pylist() == [2]
    assert (writer.flush().rows, table.read()["n"].to_pylist()) == (3, [2])


def test_reads_filter_project_and_see_other_writers(catalog, open_writer):
    table = catalog.create_table(
        "d.t", "id INT, p STRING, v INT", primary_key=["p", "id"], partition_by=["p"]
    )
    writer = open_writer(table)
    for n in range(12):
        writer.write(pa.table({"id": [1, n + 2], "p": ["a", "b"], "v": [n, -1]}))
        assert writer.read(columns=["v"], where="p = 'a'").to_pylist() == [{"v": n}]
    table.write(pa.table({"id": [1, 2], "p": ["a", "a"], "v": [100, 200]}))
    assert writer.read(columns=["id"], where="v >= 11").to_pylist() == [{"id": 1}, {"id": 2}]
    assert writer.read(where="v = 100").num_rows == 0
    assert len(list(catalog._store.walk(f"{table.location}/p=b"))) == 0
    assert writer.flush().partition_rows == {("a",): 12, ("b",): 12}


def test_reads_during_flushes_count_each_row_once(table, open_writer):
    writer = open_writer(table, flush_after=timedelta(0))
    for n in range(40):
        writer.write(rows(n))
        assert ids(writer) == list(range(n + 1))


@pytest.mark.parametrize(
    ("columns", "definition", "data"),
    [
        ("id INT", {}, {"id": ["one"]}),
        ("id INT", {}, {"id": [1], "extra": [1]}),
        ("id INT", {}, {"id": [1], "_row_kind": ["-D"]}),
        ("id INT", {}, {"id": [1], "_lakehouse_position": [1]}),
        ("id INT", {"primary_key": ["id"]}, {"id": [1, None]}),
        ("id INT, p STRING", {"partition_by": ["p"]}, {"id": [1], "p": ["/" * 90]}),
        ("id INT, s STRING", {"options": {"file.format": "csv"}}, {"id": [1], "s": ["two\nlines"]}),
        (
            "id INT, v INT",
            {
                "primary_key": ["id"],
                "options": {"merge-engine": "aggregation", "fields.v.aggregate-function": "max"},
            },
            {"id": [1], "v": [1], "_row_kind": ["-U"]},
        ),
    ],
)
def test_a_batch_that_could_not_land_is_never_acknowledged(catalog, open_writer, columns, definition, data):
    table = catalog.create_table("d.t", columns, **definition)
    writer = open_writer(table)
    with pytest.raises(InvalidInput, match=r"^d\.t: "):
        writer.write(pa.table(data))
    assert writer.write(rows(7)) == 1
    writer.close()
    assert ids(table) == [7]


def test_the_callers_memory_may_be_reused(table, open_writer):
    writer, values = open_writer(table), np.array([1, 2])
    writer.write(pa.table({"id": values}))
    values[:] = 0
    writer.close()
    assert ids(table) == [1, 2]


def test_an_empty_batch_carries_a_position(table, open_writer):
    with open_writer(table) as writer:
        writer.write(rows(), position="idle")
        assert ids(writer) == []
    assert (open_writer(table).position(), ids(table)) == ("idle", [])


@pytest.mark.parametrize("crash", [False, True])
def test_schema_changes_reach_buffered_rows_as_they_reach_files(catalog, open_writer, crash):
    table = catalog.create_table("d.t", "id INT, a INT, b STRING, r ROW<x INT>", primary_key=["id"])
    writer, other = open_writer(table), catalog.table("d.t")
    writer.write(pa.table({"id": [1], "a": [1], "b": ["old"], "r": [{"x": 1}]}))
    other.alter(drop=["b"], rename={"a": "c"}, add={"r.y": "INT"})
    other.alter(add={"b": "STRING"}, widen={"c": "BIGINT"})
    writer.write(pa.table({"id": [2], "b": ["new"]}))
    writer.write(pa.table({"id": [3], "c": [2**40]}))
    expected = [
        {"id": 1, "c": 1, "r": {"x": 1, "y": None}, "b": None},
        {"id": 2, "c": None, "r": None, "b": "new"},
        {"id": 3, "c": 2**40, "r": None, "b": None},
    ]
    assert writer.read().to_pylist() == expected
    (open_writer(table) if crash else writer).close()
    assert table.read().to_pylist() == expected


@pytest.mark.parametrize("trigger", [{"flush_after": timedelta(milliseconds=50)}, {"flush_bytes": 8000}])
def test_the_background_flushes_by_age_or_size(table, open_writer, trigger):
    writer = open_writer(table, **trigger)
    for count in (1000, 2000):
        writer.write(rows(*range(1000)))
        eventually(lambda count=count: table.count() == count and not writer.buffered_bytes)


def test_a_flush_makes_the_tag_that_is_due(catalog, open_writer):
    table = catalog.create_table("d.t", "id BIGINT", options={"tag.automatic-creation": "process-time"})
    with open_writer(table) as writer:
        writer.write(rows(1))
    assert len(table.tags()) == 1


def test_an_outage_fills_the_buffer_then_holds_writers_back(table, open_writer, outage, caplog):
    outage.append(Unavailable("the store is down"))
    writer, batch = (
        open_writer(table, flush_bytes=8000, max_bytes=20_000, timeout=timedelta(0)),
        rows(*range(1000)),
    )
    writer.write(batch)
    eventually(lambda: "will retry" in caplog.text)
    writer.write(batch)
    with pytest.raises(Unavailable, match=r"full .* flushing fails \(the store is down\)"):
        writer.write(batch)
    assert (writer.flush_error, writer.read().num_rows) == (outage[0], 2000)
    writer._timeout = 60
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(writer.write, batch)
        eventually(lambda: writer._buffer.waiting)
        outage.clear()
        assert waiting.result() == 3
    writer.close()
    assert (table.count(), writer.flush_error) == (3000, None)


def test_a_lasting_failure_stops_writes_and_keeps_the_rows(table, open_writer, outage):
    outage.append(Unsupported("the table needs a later release."))
    writer = open_writer(table, flush_after=timedelta(0))
    writer.write(rows(1))
    eventually(lambda: writer.flush_error)
    with pytest.raises(Unavailable, match=r"flushing fails: .*later release"):
        writer.write(rows(2))
    with pytest.raises(Unsupported):
        writer.close()
    outage.clear()
    open_writer(table)
    eventually(lambda: ids(table) == [1])


def test_a_flush_whose_outcome_was_unknown_is_not_repeated(table, open_writer, monkeypatch):
    writer, commit = open_writer(table), flush.commit_write

    def lose_reply(*arguments):
        commit(*arguments)
        raise CommitUnknown("no reply")

    writer.write(rows(1))
    with monkeypatch.context() as lossy:
        lossy.setattr(flush, "commit_write", lose_reply)
        with pytest.raises(CommitUnknown):
            writer.flush()
    writer.write(rows(2))
    assert ids(writer) == [1, 2]
    writer.close()
    assert ids(table) == [1, 2]


def test_acknowledging_asks_nothing_of_s3(minio, open_writer):
    with proxy_for(minio) as proxy:
        catalog = Catalog(minio.new_bucket(), storage_options=proxy.storage_options)
        table = catalog.create_table("d.t", "id BIGINT", primary_key=["id"])
        with open_writer(table) as writer:
            with proxy.counting() as made:
                for n in range(20):
                    writer.write(rows(n))
            assert made == []
            catalog.table("d.t").alter(add={"v": "INT"})
            writer.write(pa.table({"id": [0], "v": [1]}))
            assert writer.lookup(rows(0, 1))["v"].to_pylist() == [1, None]
        assert (table.latest_snapshot().id, table.count()) == (1, 20)


def test_a_closed_or_forked_writer_is_refused(table, open_writer):
    writer = open_writer(table)
    with Forks() as forks, pytest.raises(AssertionError, match="cannot cross a fork"):
        forks.start(writer.write, rows(1)).result()
    writer.close()
    writer.close()
    with pytest.raises(InvalidInput, match="is closed"):
        writer.write(rows(1))


@pytest.mark.parametrize(
    "settings",
    [
        {"log": ""},
        {"log": None},
        {"log": "s3://bucket/log"},
        {"flush_bytes": 0},
        {"flush_bytes": "1mb"},
        {"flush_bytes": None},
        {"flush_bytes": 10, "max_bytes": 5},
        {"flush_after": 10},
        {"timeout": timedelta(-1)},
    ],
    ids=str,
)
def test_bad_settings(table, open_writer, settings):
    with pytest.raises(InvalidInput):
        open_writer(table, **settings)


def test_the_log_may_not_lie_in_the_table(table, open_writer):
    with pytest.raises(InvalidInput, match="upkeep deletes"):
        open_writer(table, log=f"{table.location}/log")
