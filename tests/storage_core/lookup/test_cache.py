"""The lookup cache saves reading the table, follows its changes, and never alters an answer.

tests/storage_core/test_histories.py holds it against a dictionary under every merge engine and option.
"""

import logging
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from storage_core import Corrupt, InvalidInput, caches
from storage_core.files.cache import MAPPED, lookup_folder
from storage_core.format.key_hash import hash_columns, hash_row
from storage_core.lookup import copies, segment
from storage_core.types.parser import parse_type
from storage_core.types.values import stored
from tests.support import samples
from tests.support.seeds import seeds
from tests.support.tables import data, data_files, files_opened, tuples


@pytest.fixture(autouse=True)
def folder(tmp_path):
    stored = lookup_folder()
    before = stored.parent, stored.capacity
    caches.configure(lookup_folder=tmp_path / "cache")
    copies._warn.cache_clear()
    yield stored.folder
    caches.configure(lookup_folder=before[0], lookup_mb=before[1] >> 20)


def make(catalog, rows=100, name="d.t", **options):
    table = catalog.create_table(
        name, "id BIGINT, v STRING", primary_key="id", options={"bucket": "1", "write-only": "true"} | options
    )
    table.write(data(id=range(rows), v=[f"old {n}" for n in range(rows)]))
    return table


def get(table, *ids, cache=True, **arguments):
    return table.lookup(data(id=ids), cache=cache, **arguments)["v"].to_pylist()


def segments(folder):
    return sorted(folder.glob("*/*.rows1"))


def test_a_warm_lookup_opens_no_data_file_in_any_process(catalog, monkeypatch, folder):
    table = make(catalog, bucket="3")
    get(table, *range(100))
    opened = files_opened(monkeypatch)
    assert get(table, 7, 500, 3, 7, cache=None) == ["old 7", "old 3"]
    assert (get(table, 9, cache=None), get(table, 900), opened) == (["old 9"], [], [])

    for path in data_files(table):
        path.unlink()
    code = (
        "import sys, pyarrow as pa; from storage_core import Catalog;"
        "print(Catalog(sys.argv[1]).table('d.t').lookup(pa.table({'id': [4]}))['v'][0])"
    )
    environment = os.environ | {"LAKEHOUSE_CACHE_LOOKUP_FOLDER": str(folder.parent)}
    printed = subprocess.check_output([sys.executable, "-c", code, catalog.warehouse], env=environment)
    assert printed == b"old 4\n"


def test_only_the_buckets_asked_for_are_copied_and_only_once_that_pays(catalog, folder):
    table = make(catalog, bucket="4")
    for _ in range(10):
        get(table, 1, cache=False)
    get(table, 1, cache=None)
    assert not folder.exists()
    for _ in range(4):
        assert get(table, 1, cache=None) == ["old 1"]
    assert len(segments(folder)) == 1


@pytest.mark.parametrize("options", [{}, {"deletion-vectors.enabled": "true", "write-only": "false"}])
@pytest.mark.parametrize("compacts", [False, True])
def test_a_refresh_reads_only_what_was_written(catalog, monkeypatch, folder, options, compacts):
    table = make(catalog, **options)
    get(table, 0)
    (base,) = segments(folder)
    table.write(data(id=[1, 2, 200], v=["new", None, "added"], _row_kind=["+U", "-D", "+I"]))
    if compacts:
        table.compact(full=True)
    opened = files_opened(monkeypatch)

    assert get(table, 0, 1, 2, 200) == ["old 0", "new", "added"]
    assert [get(table, n) for n in (0, 1, 2)] == [["old 0"], ["new"], []]
    assert [pq.read_metadata(path).num_rows for path in list(opened)] == [3]
    assert base in segments(folder)


def test_a_compaction_alone_costs_no_reading(catalog, monkeypatch):
    table = make(catalog)
    table.write(data(id=[1], v=["new"]))
    get(table, 0)
    table.compact(full=True)
    opened = files_opened(monkeypatch)
    assert (get(table, 0, 1), opened) == (["old 0", "new"], [])


def test_other_engines_merge_only_the_changed_keys_again(catalog, folder):
    options = {"merge-engine": "aggregation", "fields.v.aggregate-function": "sum"}
    table = catalog.create_table("d.t", "id INT, v INT", primary_key="id", options=options)
    table.write(data(id=range(1000), v=[1] * 1000))
    get(table, 0)
    table.write(data(id=[5], v=[10]))
    assert get(table, 4, 5) == [1, 11]
    assert [found.rows for found in list(MAPPED._items.values())[-1][0].segments] == [1, 1000]


@pytest.mark.parametrize("seed", seeds(2))
def test_many_small_commits_leave_few_files(catalog, folder, monkeypatch, seed):
    monkeypatch.setattr(segment, "_BLOCK_ROWS", 64)
    table, draw = make(catalog, 500), random.Random(seed)
    model = {n: f"old {n}" for n in range(500)}
    for step in range(40):
        ids = draw.sample(range(520), draw.choice([1, 1, 3, 40]))
        gone = draw.random() < 0.3
        table.write(data(id=ids, v=[str(step)] * len(ids), _row_kind=["-D" if gone else "+I"] * len(ids)))
        model = {k: v for k, v in (model | dict.fromkeys(ids, str(step))).items() if not (gone and k in ids)}
        assert dict(tuples(table.lookup(data(id=range(520)), cache=True))) == model
        assert get(table, ids[0]) == ([] if gone else [str(step)])
        assert len(segments(folder)) <= 9


def test_older_versions_branches_and_new_columns_have_answers_of_their_own(catalog):
    table = make(catalog)
    table.create_tag("first")
    branch = table.create_branch("b", tag="first")
    branch.write(data(id=[1], v=["branch"]))
    table.write(data(id=[1], v=["main"]))
    for _ in range(2):
        assert get(table, 1) + get(branch, 1) == ["main", "branch"]
        assert get(table, 1, snapshot=1) == get(table, 1, tag="first") == ["old 1"]
    table.alter(add={"w": "INT"})
    table.alter(drop=["v"])
    table.alter(add={"v": "STRING"})
    assert get(table, 1) == [None]
    catalog.drop_table("d.t")
    catalog.create_table("d.t", "id BIGINT, v STRING", primary_key="id").write(data(id=[1], v=["anew"]))
    assert get(table, 1) == ["anew"]


def test_expired_changes_mean_a_new_copy(catalog):
    table = make(catalog)
    get(table, 0)
    table.write(data(id=[1], _row_kind=["-D"]))
    table.compact(full=True)
    table.expire_snapshots(retain_last=1)
    assert get(table, 0, 1) == ["old 0"]


def test_keys_with_one_hash_are_told_apart(catalog):
    ids = np.random.default_rng(0).integers(0, 2**62, 300_000)
    hashes = hash_columns([pa.array(ids)], [parse_type("BIGINT")])
    order = np.argsort(hashes)
    (a, b), (c, d) = (
        ids[order[at : at + 2]].tolist() for at in np.flatnonzero(np.diff(hashes[order]) == 0)[:2]
    )
    table = make(catalog)
    table.write(data(id=[a, b, c], v=["a", "b", "c"]))
    assert get(table, d, c, b, a) == ["c", "b", "a"]
    assert [get(table, n) for n in (a, b, c, d)] == [["a"], ["b"], ["c"], []]


@pytest.mark.parametrize("sql", samples.SCALARS)
def test_every_type_can_be_the_key(catalog, sql):
    columns, rows = samples.wide({sql: samples.SCALARS[sql]})
    rows, kind = rows.drop_null(), parse_type(sql)
    hashes = hash_columns([rows["c0"]], [kind]).tolist()
    assert [hash_row((value,), [kind]) for value in map(stored, rows["c0"])] == hashes
    table = catalog.create_table("d.t", columns, primary_key="c0", options={"bucket": "3"})
    table.write(rows[1:])

    assert table.lookup(rows, cache=True)["id"] == rows["id"][1:]
    for n in range(rows.num_rows):
        assert table.lookup(rows[n : n + 1], cache=True)["id"].to_pylist() == ([n] if n else [])


@pytest.mark.parametrize("options", [{}, {"sequence.field": "id"}], ids=["from the files", "merged again"])
def test_every_type_can_be_a_value(catalog, options):
    columns, rows = samples.wide(samples.SCALARS | samples.NESTED)
    rows = rows.append_column("k", rows["id"])
    table = catalog.create_table("d.t", f"{columns}, k INT", primary_key="k", options=options)
    table.write(rows[2:])
    table.lookup(rows, cache=True)
    table.write(rows[:2])
    table.lookup(rows, cache=True)
    table.write(rows[3:4].append_column("_row_kind", [["-D"]]))

    expected = samples.exact(table.read())
    whole = table.lookup(rows, cache=True)
    singly = pa.concat_tables(table.lookup(rows[n : n + 1]) for n in range(rows.num_rows))
    assert samples.exact(whole) == samples.exact(singly) == expected
    assert whole.schema == singly.schema == table.schema
    singly.validate(full=True)


@pytest.mark.parametrize("cache", [True, False])
def test_no_columns_still_count_the_rows(catalog, cache):
    table = make(catalog, bucket="3")
    assert [
        table.lookup(data(id=ids), columns=[], cache=cache).num_rows for ids in ([9, 1, 2, 500], [1])
    ] == [3, 1]


def test_any_damage_to_a_copy_is_noticed(catalog, folder):
    table = make(catalog, 20)
    get(table, 0)
    size = segments(folder)[0].stat().st_size
    for at in range(0, size, 23):
        for ids in (range(20), [7]):
            get(table, 0)
            MAPPED.clear()
            (path,) = segments(folder)
            good = path.read_bytes()
            path.unlink()
            path.write_bytes(good[:at] if at % 2 else good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :])
            assert get(table, *ids) == [f"old {n}" for n in ids]


def test_a_folder_that_is_deleted_meanwhile_is_filled_again(catalog, folder):
    table = make(catalog)
    get(table, 0)
    segments(folder)[0].unlink()
    assert get(table, 1) == ["old 1"]
    table.write(data(id=[1], v=["new"]))
    assert get(table, 0, 1) == ["old 0", "new"]
    assert caches.stats()["lookup"].size > 0
    caches.clear()
    assert (caches.stats()["lookup"].size, get(table, 1)) == (0, ["new"])


def test_a_damaged_data_file_fails_only_the_lookups_that_need_it(catalog):
    table = make(catalog)
    (first,) = data_files(table)
    table.write(data(id=[500], v=["far"]))
    first.write_bytes(b"junk")
    assert get(table, 500) == ["far"]
    with pytest.raises(Corrupt, match=first.name):
        get(table, 1)


def test_the_least_recently_used_buckets_make_room(catalog, folder):
    caches.configure(lookup_mb=1)
    tables = [make(catalog, 12_000, f"d.t{n}") for n in range(4)]
    for table in tables:
        assert get(table, 5) == ["old 5"]
        assert caches.stats()["lookup"].size <= 1 << 20
    assert sorted(path.stat().st_size > 300_000 for path in segments(folder)) == [True, True]
    assert get(tables[0], 6) == ["old 6"]


def test_a_bucket_that_does_not_fit_is_read_from_its_files(catalog, folder, caplog):
    caches.configure(lookup_mb=1)
    table = make(catalog, 50_000)
    assert get(table, 5, 6) == ["old 5", "old 6"]
    assert [path.name for path in folder.glob("*/*")] == ["lock"]
    assert "Raise LAKEHOUSE_CACHE_LOOKUP_MB" in caplog.text


@pytest.mark.parametrize("spoil", [Path.touch, lambda path: path.mkdir() or path.chmod(0o777)])
def test_a_folder_that_others_can_change_is_not_used(catalog, folder, caplog, spoil):
    folder.parent.mkdir()
    spoil(folder)
    table = make(catalog)
    with caplog.at_level(logging.WARNING):
        assert get(table, 1) + get(table, 2) == ["old 1", "old 2"]
    assert caplog.text.count("LAKEHOUSE_CACHE_LOOKUP_FOLDER") == 1
    assert not folder.is_dir() or not list(folder.iterdir())


def test_readers_that_race_copy_a_bucket_once_and_see_whole_commits(catalog, monkeypatch):
    table = make(catalog)
    opened = files_opened(monkeypatch)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: get(catalog.table("d.t"), 1), range(4))) == [["old 1"]] * 4
        assert len(opened) == 1
        table.write(data(id=[1, 2], v=["0", "0"]))
        writer = pool.submit(lambda: [table.write(data(id=[1, 2], v=[str(n)] * 2)) for n in range(1, 20)])

        def read(_):
            last = 0
            while not writer.done():
                first, second = map(int, get(table, 1, 2))
                assert last <= first == second
                last = first

        list(pool.map(read, range(3)))
        writer.result()
    assert get(table, 1) == ["19"]


def test_cache_takes_only_a_flag(catalog):
    with pytest.raises(InvalidInput, match="`cache` is True, False or None"):
        get(make(catalog), 1, cache="off")
