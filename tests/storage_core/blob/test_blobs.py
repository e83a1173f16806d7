import io
import random
import shutil
import tracemalloc
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import pytest

from storage_core import Catalog, Corrupt, InvalidInput, Unsupported
from storage_core.engine import commit_write, plan_write
from storage_core.history.commit import Change, commit
from tests.support.counting import bytes_read
from tests.support.seeds import seeds

LAYOUTS = {
    "append": {},
    "partitioned": {"partition_by": ["part"]},
    "keyed": {"primary_key": ["id"], "options": {"bucket": 2}},
    "vectors": {"primary_key": ["id"], "options": {"deletion-vectors.enabled": True}},
    "moving": {"primary_key": ["id"], "partition_by": ["part"]},
}
COLUMNS = "id BIGINT, part STRING, img BLOB"


@pytest.fixture(params=["append", "keyed"])
def table(request, catalog):
    return catalog.create_table("db.t", COLUMNS, **LAYOUTS[request.param])


def images(table, **arguments):
    return dict(zip(*table.read(columns=["id", "img"], **arguments).to_pydict().values(), strict=True))


def blob_files(table):
    return sorted(Path(table.location).rglob("*.blob"))


def data_files(table):
    return list(Path(table.location).rglob("data-*"))


@pytest.mark.parametrize("seed", seeds(5))
def test_blobs_survive_a_tables_life(catalog, seed):
    rng, definition = random.Random(seed), list(LAYOUTS.values())[seed % len(LAYOUTS)]
    options = definition.get("options", {}) | {"blob.target-file-size": "200 b"}
    table = catalog.create_table("db.t", COLUMNS, **definition | {"options": options})
    keyed, model, versions = "primary_key" in definition, {}, {}
    for step in range(10):
        action = (
            rng.choice(["write"] * 4 + ["compact", "overwrite", "rollback", "delete"])
            if versions
            else "write"
        )
        if action in ("write", "overwrite"):
            ids = [rng.randrange(8) for _ in range(5)] if keyed else list(range(5 * step, 5 * step + 5))
            values = [
                rng.choice([None, b"", b"\xfd", b"\xfe", rng.randbytes(rng.randrange(300))]) for _ in ids
            ]
            rows, write = pa.table({"id": ids, "part": rng.choices("ab", k=5)}), getattr(table, action)
            if rng.random() < 0.5:
                write(rows.append_column("img", pa.array(values, pa.binary())))
            else:
                write(rows, blobs={"img": (None if v is None else io.BytesIO(v) for v in values)})
            model = (model if action == "write" else {}) | dict(zip(ids, values, strict=True))
        elif action == "compact":
            table.compact(full=True)
        elif action == "rollback":
            table.rollback(back := rng.choice(list(versions)))
            model = versions[back]
        elif keyed:
            table.write(pa.table({"id": [3], "part": ["a"], "_row_kind": ["-D"]}))
            model = {key: value for key, value in model.items() if key != 3}
        assert images(table) == model
        versions[table.latest_snapshot().id] = model
    start, replayed = rng.choice(list(versions.items()))
    replayed = dict(replayed)
    changes = table.changes(start).to_pylist()
    for row in (row for row in changes if row["_row_kind"][0] == "-"):
        assert replayed.pop(row["id"]) == row["img"]
    assert replayed | {row["id"]: row["img"] for row in changes if row["_row_kind"][0] == "+"} == model
    table.expire_snapshots(retain_last=1)
    assert table.remove_orphan_files(older_than=timedelta(0)).files == []
    assert (images(table), table.count(), table.verify().problems) == (model, len(model), [])


def test_only_a_read_that_asks_for_blobs_opens_their_files(table):
    for start in (0, 2):
        table.write(pa.table({"id": [start, start + 1], "img": [b"x" * 100_000, None]}))
    written = blob_files(table)
    with bytes_read() as counts:
        assert table.read(columns=["id"]).num_rows == table.count() == 4
        assert table.read(where="id = 99").num_rows == 0
        table.compact(full=True)
    assert [name for name in counts if name.endswith(".blob")] == []
    assert blob_files(table) == written
    with bytes_read() as counts:
        assert table.read(columns=["img.length"], where="img IS NOT NULL")[0].to_pylist() == [100_000] * 2
        assert images(table, where="id = 2") == {2: b"x" * 100_000}
    assert 100_000 < sum(counts.values()) < 150_000


def test_a_large_blob_is_a_stream_both_ways(table, tmp_path):
    size, source = 48 << 20, tmp_path / "film"
    with source.open("wb") as file:
        file.seek(size - 3)
        file.write(b"end")
    tracemalloc.start()
    try:
        table.write(pa.table({"id": [1, 2, 3]}), blobs={"img": [source, None, b"small"]})
        (reference,) = table.read(columns=["img.reference"], where="img.length > 1000")[0]
        with table.open_blob(reference) as stream:
            assert sum(map(len, iter(lambda: stream.read(1 << 20), b""))) == size
            stream.seek(-3, io.SEEK_END)
            assert (stream.read(), stream.tell()) == (b"end", size)
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()
    assert min(batch.num_rows for batch in table.batches()) == 1


def test_blob_files_that_no_row_needs_are_reclaimed(catalog):
    table = catalog.create_table("db.t", COLUMNS, primary_key=["id"], options={"bucket": 1})
    for value in (b"tagged", b"dropped", b"live"):
        table.write(pa.table({"id": [1], "img": [value]}))
    table.create_tag("first", snapshot=1)
    table.rescale(3)
    table.expire_snapshots(retain_last=1)
    assert len(blob_files(table)) == 2
    assert (images(table, tag="first"), table.lookup(pa.table({"id": [1]}))["img"].to_pylist()) == (
        {1: b"tagged"},
        [b"live"],
    )
    next(Path(table.location).rglob("*.blobref")).unlink()
    table.verify()  # which forgets what was cached
    with pytest.raises(Corrupt, match="blobref is missing"):
        table.remove_orphan_files(older_than=timedelta(0))


def test_a_write_that_is_overtaken_keeps_its_blobs(table):
    plan = plan_write(table)
    staged = plan.run([pa.table({"id": [1], "img": [b"slow"]})])
    table.write(pa.table({"id": [1, 2], "img": [b"quick"] * 2}))
    commit_write(table, plan, [staged])
    assert images(table) == {1: b"slow", 2: b"quick"}
    assert table.verify().ok


def test_columns_come_and_go_and_the_table_moves(table, tmp_path):
    table.write(pa.table({"id": [1], "img": [b"one"]}))
    table.alter(add={"thumb": "BLOB"}, rename={"img": "old"})
    for key in (2, 3):
        table.write(pa.table({"id": [key], "old": [b"two"], "thumb": [b"t"]}))
    table.alter(rename={"old": "img"})
    table.compact(full=True)
    shutil.move(tmp_path / "warehouse", tmp_path / "moved")
    table = Catalog(tmp_path / "moved").table("db.t")
    assert table.read().sort_by("id").select(["img", "thumb"]).to_pydict() == {
        "img": [b"one", b"two", b"two"],
        "thumb": [None, b"t", b"t"],
    }
    table.alter(drop=["img"])
    assert table.read(columns=["thumb"])[0].null_count == 1


def test_deleting_rows_and_buffering_them(catalog, table, tmp_path):
    table.alter(options={"record-level.expire-time": "1 d", "record-level.time-field": "id"})
    with table.buffered_writer(log=tmp_path / "log") as writer:
        writer.write(pa.table({"id": [1, 4_000_000_000], "img": [b"old", b"new"]}))
        assert sorted(writer.read()["img"].to_pylist()) == [b"new", b"old"]
    before = table.latest_snapshot().id
    table.expire_rows()
    assert table.changes(before, columns=["img"]).to_pylist() == [{"img": b"old", "_row_kind": "-D"}]
    table.expire_snapshots(retain_last=1)
    assert images(table) == {4_000_000_000: b"new"}


@pytest.mark.parametrize("damage", [lambda data: data.replace(b"value", b"valve"), lambda data: data[:8]])
def test_damage_is_noticed(table, damage):
    table.write(pa.table({"id": [1], "img": [b"a value"]}))
    reference, (file,) = table.read(columns=["img.reference"])[0][0], blob_files(table)
    file.write_bytes(damage(file.read_bytes()))
    for read in (table.read, lambda: table.open_blob(reference).read()):
        with pytest.raises(Corrupt, match=file.name):
            read()
    assert file.name in table.verify().problems[0]


@pytest.mark.parametrize(
    ("blobs", "message"),
    [
        ({"img": [b"1"]}, "has 1 sources, and there are more rows"),
        ({"img": [b"1"] * 3}, "more sources than the 2 rows"),
        ({"img": [b"1", "name.png"]}, "a str for row 1"),
        ({"img": [b"1", Path("/nonexistent/name.png")]}, "cannot be read for row 1"),
        ({"img": b"12"}, "a source for each row"),
        ({"imgs": [b"1", b"2"]}, "Did you mean 'img'"),
    ],
)
def test_bad_sources_leave_nothing_behind(table, blobs, message):
    with pytest.raises(InvalidInput, match=message):
        table.write(pa.table({"id": [1, 2]}), blobs=blobs)
    assert data_files(table) == []


def test_rows_that_lie_in_two_files_are_refused(catalog):
    table = catalog.create_table("db.t", COLUMNS)
    table.write(pa.table({"id": [1], "img": [b"one"]}))
    (bucket,) = table._history.current().buckets().values()
    update = replace(bucket.files[0], name="update.parquet", write_columns=("part",), blobs=())
    commit(table._history, lambda _: Change("APPEND", added=bucket.entries([update])))
    with pytest.raises(Unsupported, match="files of their own"):
        table.read()


def test_references_lead_only_into_the_table(table):
    table.write(pa.table({"id": [1], "img": [b"one"]}))
    reference = table.read(columns=["img.reference"])[0][0].as_py()
    with pytest.raises(Unsupported, match="outside the table"):
        table.open_blob(reference.replace(b"/bucket-", b"/../../."))
    with pytest.raises(InvalidInput, match="takes a value of"):
        table.open_blob(b"one")
    with pytest.raises(InvalidInput, match="reads no blobs"):
        table.read(where="img = X'00'")


@pytest.mark.parametrize(
    ("columns", "definition", "message"),
    [
        ("img BLOB", {}, "a column that is no BLOB"),
        (COLUMNS, {"primary_key": ["img"]}, "no order"),
        (COLUMNS, {"primary_key": ["id"], "options": {"merge-engine": "first-row"}}, "merge-engine"),
        (COLUMNS, {"options": {"bucket": 2, "bucket-key": "id"}}, "no buckets"),
        (COLUMNS, {"options": {"file.format": "avro"}}, "parquet"),
        (COLUMNS, {"options": {"clustering.columns": "id"}}, "clustering.columns"),
        (COLUMNS, {"options": {"row-tracking.enabled": False}}, "row-tracking"),
        ("id INT", {"options": {"row-tracking.enabled": True}}, "row-tracking"),
    ],
)
def test_definitions_that_cannot_work_are_refused(catalog, columns, definition, message):
    with pytest.raises((InvalidInput, Unsupported), match=message):
        catalog.create_table("db.t", columns, **definition)


@pytest.mark.parametrize("layout", ["partitioned", "keyed"])
def test_blobs_and_variants_on_s3(minio, layout):
    catalog = Catalog(f"{minio.new_bucket()}/warehouse", storage_options=minio.storage_options)
    table = catalog.create_table("db.t", f"{COLUMNS}, v VARIANT", **LAYOUTS[layout])
    large = random.Random(0).randbytes(3 << 20)
    rows = pa.table({"id": [2, 1], "part": ["b c", "a"], "v": ['{"n": 1}', '{"n": 2}']})
    table.write(rows, blobs={"img": [io.BytesIO(large), b"small"]})
    table.alter(options={"variant.inferShreddingSchema": True})
    assert table.reshred().committed
    table.expire_snapshots(retain_last=1)
    assert images(table) == {1: b"small", 2: large}
    with table.open_blob(table.read(columns=["img.reference"], where="v.n = 1")[0][0]) as stream:
        assert (stream.seek(2 << 20), stream.read(5)) == (2 << 20, large[2 << 20 :][:5])
