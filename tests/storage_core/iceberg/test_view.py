"""What publishing reads, writes, keeps, cleans up and refuses."""

import json
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from storage_core import Catalog, InvalidInput, NotFound, Unavailable, Unsupported, caches, engine
from storage_core.datafiles.data_files import DataFiles
from storage_core.files.local import LocalStore
from storage_core.iceberg import snapshots, task
from storage_core.tasks import on_threads
from storage_core.types.parser import parse_type
from storage_core.write.widen import widen_key
from tests.support.iceberg import assert_same, assert_shows, opened
from tests.support.tables import Clock, data, data_files


def orders(catalog, rows=1000, **options):
    table = catalog.create_table("db.t", "id INT, n INT, note STRING", primary_key=["id"], options=options)
    table.write(data(id=range(rows), n=[1] * rows, note=["first"] * rows))
    return table


def own_files(table, kind=""):
    return {file for file in Path(table.location, "iceberg").glob("*") if kind in file.name}


def listed(path, content):
    """The paths of a view's data files (0) or delete files (1), as PyIceberg sees them."""
    view = opened(path)
    manifests = [it for it in view.current_snapshot().manifests(view.io) if it.content == content]
    return {entry.data_file.file_path for it in manifests for entry in it.fetch_manifest_entry(view.io)}


def later(monkeypatch, hours):
    Clock(monkeypatch, datetime.now(UTC) + timedelta(hours=hours))


@pytest.fixture
def reads(monkeypatch):
    """The name and columns of each read of a data file."""
    seen, real = [], DataFiles.read

    def spy(self, place, file, names, keep=None):
        seen.append((file.name, list(names)))
        return real(self, place, file, names, keep)

    monkeypatch.setattr(DataFiles, "read", spy)
    return seen


def test_the_view_lists_the_data_files_and_reads_only_keys(catalog, reads):
    table = orders(catalog)
    table.to_iceberg()
    assert reads == []
    table.write(data(id=[5, 6, 2000], _row_kind=["+U", "-D", "+I"]))
    path = table.to_iceberg()
    assert {name for _, names in reads for name in names} == {"id", "_VALUE_KIND"}
    assert listed(path, 0) == set(map(str, data_files(table)))
    assert [field.field_id for field in opened(path).schema().fields] == [1, 2, 3]
    assert_shows(path, table.read())
    assert table.to_iceberg() == path


def test_a_change_reads_its_own_bucket_and_keeps_earlier_deletes(catalog, reads):
    table = orders(catalog, bucket=4)
    table.write(data(id=range(40)))
    earlier = listed(table.to_iceberg(), 1)
    table.write(data(id=[500]))
    reads.clear()
    path = table.to_iceberg()
    buckets = {file.parent for file in data_files(table) if file.name in dict(reads)}
    assert (len(earlier), len(buckets)) == (4, 1)
    assert len(listed(path, 1) - earlier) == 1
    assert earlier < listed(path, 1)


def test_an_append_table_needs_only_metadata_and_reuses_manifests(catalog, reads):
    table = catalog.create_table("db.t", "id INT", options={"write-only": True})
    manifests = []
    for number in range(20):
        table.write(data(id=[number]))
        view = opened(table.to_iceberg())
        manifests.append({it.manifest_path for it in view.current_snapshot().manifests(view.io)})
    assert manifests[0] < manifests[1]
    assert max(map(len, manifests)) <= snapshots.MAX_SMALL_MANIFESTS
    assert (reads, own_files(table, ".parquet")) == ([], set())
    assert len(list(view.scan("id >= 18").plan_files())) == 2


def test_deletion_vectors_become_deletes_with_no_read(catalog, reads):
    table = orders(catalog, **{"deletion-vectors.enabled": True})
    table.write(data(id=[3, 4], _row_kind=["+U", "-D"]))
    reads.clear()
    path = table.to_iceberg()
    assert reads == []
    assert_shows(path, table.read())


def test_only_keys_with_several_records_get_merged_rows_and_files_stay_few(catalog):
    options = {"merge-engine": "aggregation", "fields.n.aggregate-function": "sum", "write-only": True}
    table = orders(catalog, **options)
    table.write(data(id=[1, 2, 5000], n=[10, 20, 30]))
    table.to_iceberg()
    assert pq.read_table(*own_files(table, "merged")).to_pydict()["n"] == [11, 21]
    for number in range(10):
        table.write(data(id=[2, 10 + number], n=[1, 1]))
        scan = opened(table.to_iceberg()).scan()
        files = list(scan.plan_files())
        assert sum("merged" in it.file.file_path for it in files) <= task.MAX_MERGED_FILES
        assert max(len(it.delete_files) for it in files) <= task.MAX_DELETE_FILES
    assert_same(scan.to_arrow(), table.read())


def test_tasks_can_run_elsewhere(catalog):
    table = orders(catalog, bucket=2)
    table.to_iceberg()
    table.write(data(id=range(10)))

    def runner(tasks):
        return pickle.loads(pickle.dumps(on_threads(pickle.loads(pickle.dumps(tasks)))))

    assert_shows(table.to_iceberg(runner=runner), table.read())


def test_tags_and_earlier_snapshots(catalog):
    table = orders(catalog, 10)
    table.create_tag("first")
    table.write(data(id=[1], n=[2]))
    latest = table.to_iceberg()
    view = opened(latest)
    assert_same(view.scan(snapshot_id=view.refs()["first"].snapshot_id).to_arrow(), table.read(tag="first"))
    assert_shows(table.to_iceberg(snapshot=1), table.read(snapshot=1))
    assert_shows(table.location, table.read())
    table.alter(widen={"n": "DOUBLE"})
    view = opened(table.to_iceberg())
    assert (list(view.refs()), view.properties["lakehouse.tags-left-out"]) == (["main"], '["first"]')
    assert_shows(table.to_iceberg(tag="first"), table.read(tag="first"))
    with pytest.raises(NotFound, match="Did you mean 'first'"):
        table.to_iceberg(tag="firts")
    with pytest.raises(InvalidInput, match="at most one"):
        table.to_iceberg(1, "first")


def test_a_branch_has_a_view_of_its_own(catalog):
    table = orders(catalog, 10)
    table.to_iceberg()
    branch = table.create_branch("b")
    branch.write(data(id=[1], n=[7]))
    assert_shows(branch.to_iceberg(), branch.read())
    assert_shows(table.to_iceberg(), table.read())


def test_a_widened_key_and_partition(catalog):
    table = catalog.create_table("db.t", "id INT, p INT, n INT", primary_key=["id", "p"], partition_by=["p"])
    for ids in (range(20), [3]):
        table.write(data(id=ids, p=[1] * len(ids), n=[len(ids)] * len(ids)))
        table.to_iceberg()
    widen_key(table._history, {"id": parse_type("BIGINT"), "p": parse_type("DECIMAL(20, 0)")}, on_threads)
    assert_shows(table.to_iceberg(), table.read())


def test_the_option_keeps_the_hint_current(catalog):
    table = orders(catalog, 10, **{"lakehouse.iceberg": True})
    for change in (
        lambda: table.write(data(id=[1], n=[5])),
        lambda: table.alter(add={"more": "INT"}),
        lambda: table.rollback(1),
        lambda: table.overwrite(data(id=[77])),
    ):
        change()
        assert_shows(table.location, table.read())
    table.create_tag("t")
    assert "t" in opened(table.location).refs()


def test_the_option_publishes_a_new_a_widened_and_a_renamed_table(catalog, duck):
    table = catalog.create_table("db.t", "id INT", primary_key=["id"], options={"lakehouse.iceberg": True})
    assert_same(duck.scan(table.location), table.read())
    table.write(data(id=[1]))
    engine.widen_key(table, {"id": parse_type("BIGINT")})
    assert duck.scan(table.location).schema.types == [pa.int64()]
    assert_shows(catalog.rename_table("db.t", "db.u").location, data(id=[1]))


def test_the_option_holds_for_a_table_that_was_just_opened(catalog):
    table = orders(catalog, 10, **{"lakehouse.iceberg": True})
    table.create_tag("t")
    catalog.table("db.t").delete_tag("t")
    assert list(opened(table.location).refs()) == ["main"]


@pytest.mark.parametrize("merge_engine", ["deduplicate", "partial-update"])
@pytest.mark.parametrize(
    "kind", ["DECIMAL(12, 2)", "DECIMAL(20, 0)", "DOUBLE", "STRING", "DATE", "TIME", "TINYINT"]
)
def test_changed_keys_of_any_type_are_found(catalog, kind, merge_engine):
    options = {"merge-engine": merge_engine, "bucket": 1}
    table = catalog.create_table("db.t", f"id {kind}, n INT", primary_key=["id"], options=options)
    for ids in (range(12), [3], [3, 11]):
        keys = pa.array(ids, pa.int32()).cast(table.schema.field("id").type)
        table.write(data(id=keys, n=[len(ids)] * len(ids)))
        path = table.to_iceberg()
    assert_shows(path, table.read())


def test_a_view_that_cannot_be_published_does_not_fail_the_write(catalog, monkeypatch, caplog):
    table, real = orders(catalog, 10, **{"lakehouse.iceberg": True}), LocalStore.create

    def create(self, path, content):
        if "/metadata/" in path:
            raise Unavailable("the disk is full.")
        real(self, path, content)

    with monkeypatch.context() as patched:
        patched.setattr(LocalStore, "create", create)
        assert table.write(data(id=[50])).committed
    assert "view is behind the table: the disk is full" in caplog.text
    table.expire_snapshots()
    assert_shows(table.location, table.read())


def test_a_query_keeps_its_files_and_then_expiry_cleans_up(catalog, monkeypatch):
    table = orders(catalog)
    table.write(data(id=[1], n=[2]))
    old, rows = table.to_iceberg(), table.read()
    table.write(data(id=[2], n=[3]))
    table.compact(full=True)
    table.expire_snapshots(retain_last=1)
    table.remove_orphan_files()
    assert_shows(old, rows)
    later(monkeypatch, 2)
    planned = table.expire_snapshots(retain_last=1, dry_run=True)
    assert Path(old).exists()
    assert table.expire_snapshots(retain_last=1) == planned
    assert old in planned.files
    assert (len(table.snapshots()), len(data_files(table)), len(own_files(table))) == (1, 1, 2)
    assert_shows(table.location, table.read())


def test_a_tag_outlives_expiry_in_the_view_and_leaves_nothing_behind(catalog, monkeypatch):
    table = orders(catalog)
    table.write(data(id=[1], n=[2]))
    table.create_tag("t")
    path, rows = table.to_iceberg(tag="t"), table.read()
    table.overwrite(data(id=[9]))
    table.to_iceberg()
    later(monkeypatch, 2)
    table.expire_snapshots(retain_last=1)
    table.remove_orphan_files(older_than=timedelta(0))
    assert_shows(path, rows)
    table.delete_tag("t")
    table.remove_orphan_files(older_than=timedelta(0))
    assert list(opened(table.location).refs()) == ["main"]
    assert (len(data_files(table)), len(own_files(table))) == (1, 2)


def test_cleaning_up_spares_the_files_of_a_publisher_at_work(catalog):
    table = orders(catalog)
    table.to_iceberg()
    table.write(data(id=[1], n=[2]))

    def runner(tasks):
        results = on_threads(tasks)
        table.remove_orphan_files(older_than=timedelta(0))
        return results

    assert_shows(table.to_iceberg(runner=runner), table.read())


def _write_and_publish(warehouse, writer):
    table = Catalog(warehouse).table("db.t")
    for number in range(8):
        done = table.write(data(id=[number, 100 + writer], n=[writer] * 2))
        metadata = json.loads(Path(table.to_iceberg()).read_text())
        assert int(metadata["snapshots"][-1]["summary"]["lakehouse.snapshot-id"]) >= done.snapshot.id


def test_racing_publishers_form_one_line(catalog, duck):
    table = orders(catalog, bucket=2)
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_write_and_publish, [catalog.warehouse] * 3, range(3)))
    last, shown = int(Path(table.location, "metadata/version-hint.text").read_text()), []
    for number in range(1, last + 1):
        path = f"{table.location}/metadata/v{number}.metadata.json"
        shown.append(int(opened(path).current_snapshot().summary["lakehouse.snapshot-id"]))
        assert_same(duck.scan(path), table.read(snapshot=shown[-1]))
    assert shown == sorted(set(shown))
    assert shown[-1] == table.latest_snapshot().id


@pytest.mark.parametrize(
    "lost", ["metadata/version-hint.text", "metadata/v1*", "iceberg/*list*", "iceberg/*deletes*"]
)
def test_a_damaged_view_is_made_anew(catalog, lost):
    table = orders(catalog)
    table.write(data(id=[1], n=[2]))
    table.to_iceberg()
    (file,) = Path(table.location).glob(lost)
    file.write_text("damaged")
    caches.clear()
    table.write(data(id=[2], n=[3]))
    table.to_iceberg()
    assert_shows(table.location, table.read())


def test_a_renamed_or_copied_table_names_its_own_files(catalog, tmp_path):
    table = orders(catalog)
    table.write(data(id=[1], n=[2]))
    table.to_iceberg()
    shutil.copytree(catalog.warehouse, tmp_path / "copy")
    for moved in (catalog.rename_table("db.t", "db.u"), Catalog(tmp_path / "copy").table("db.t")):
        assert_shows(moved.to_iceberg(), moved.read())


def test_expiry_publishes_a_renamed_table_before_it_cleans_up(catalog):
    orders(catalog, 10).to_iceberg()
    table = catalog.rename_table("db.t", "db.u")
    table.expire_snapshots()
    assert_shows(table.location, table.read())
    table = catalog.rename_table("db.u", "db.t")
    assert_shows(table.to_iceberg(), table.read())


def test_a_view_that_lost_its_files_is_made_anew_with_no_change(catalog):
    table = orders(catalog, 10)
    table.to_iceberg()
    shutil.rmtree(Path(table.location, "iceberg"))
    assert_shows(table.to_iceberg(), table.read())


@pytest.mark.parametrize("asked_for", [False, True])
def test_a_deleted_view_holds_no_snapshot_and_returns_only_if_asked_for(catalog, asked_for):
    table = orders(catalog, 10, **{"lakehouse.iceberg": asked_for})
    table.to_iceberg()
    table.write(data(id=[1], n=[2]))
    for folder in ("metadata", "iceberg"):
        shutil.rmtree(Path(table.location, folder))
    table.expire_snapshots(retain_last=1)
    assert (len(table.snapshots()), Path(table.location, "metadata").exists()) == (1, asked_for)


def test_columns_with_no_iceberg_type_are_left_out_and_reported(catalog, caplog):
    table = catalog.create_table("db.t", "id INT, at TIMESTAMP(9), docs ARRAY<VARIANT>")
    table.write(data(id=[1], at=pa.array([1], "timestamp[ns]")))
    view = opened(table.to_iceberg())
    assert view.scan().to_arrow().to_pylist() == [{"id": 1}]
    assert list(json.loads(view.properties["lakehouse.columns-left-out"])) == ["at", "docs"]
    assert "leaves out at TIMESTAMP(9), docs ARRAY<VARIANT>" in caplog.text
    table.alter(drop=["id"])
    with pytest.raises(Unsupported, match="Add a column of another type"):
        table.to_iceberg()
    table.alter(add={"n": "INT"})
    assert_shows(table.to_iceberg(), table.read(columns=["n"]))


@pytest.mark.parametrize("file_format", ["orc", "avro"])
def test_another_file_format_is_refused_with_a_way_out(catalog, file_format):
    table = orders(catalog, 10, **{"file.format": file_format})
    table.write(data(id=[1], n=[2], note=["second"]))
    with pytest.raises(Unsupported, match=f"db.t: .* {file_format} files .* 'file.format' to parquet"):
        table.to_iceberg()
    assert not Path(table.location, "metadata").exists()
    table.alter(options={"file.format": "parquet"})
    assert_shows(table.to_iceberg(), table.read())


def test_a_view_that_can_no_longer_follow_is_withdrawn_and_holds_nothing(catalog):
    table = orders(catalog, 10)
    table.to_iceberg()
    table.alter(options={"file.format": "orc"})
    table.write(data(id=[1]))
    table.expire_snapshots(retain_last=1)
    assert (len(table.snapshots()), own_files(table)) == (1, set())


@pytest.mark.parametrize("creator", ["java", "ours"])
def test_java_paimon_goes_on_beside_the_view(catalog, java, duck, monkeypatch, creator):
    definition = {"primary_key": ["id", "p"], "partition_by": ["p"], "options": {"bucket": "1"}}
    columns = "id INT, p STRING, at TIMESTAMP(6), tags MAP<STRING, ARRAY<INT>>, s ROW<a DECIMAL(5, 2)>"
    if creator == "java":
        java.create_table(catalog.warehouse, "db.t", columns, **definition)
    else:
        catalog.create_table("db.t", columns, **definition)
    table, theirs = catalog.table("db.t"), java.table(catalog.warehouse, "db.t")
    theirs.write([{"id": n, "p": "a", "at": datetime(2024, 1, 1), "tags": [("k", [n])]} for n in range(9)])
    table.write(data(id=[1], p=["a"]))
    theirs.write([{"id": 2, "p": "a", "_row_kind": "-D"}])
    path, rows = table.to_iceberg(), theirs.read()
    assert own_files(table, "copy") == set()
    theirs.compact(full=True)
    assert theirs.expire_snapshots(retain_last=1) == 2
    theirs.remove_orphan_files()
    assert_same(duck.scan(path), rows)
    assert_shows(table.to_iceberg(), theirs.read())
    later(monkeypatch, 2)
    table.remove_orphan_files()
    assert theirs.expire_snapshots(retain_last=1) == 1
    assert_shows(table.location, theirs.read())
