"""Manifests' blocks and merges: they save work, and never change which files a snapshot has."""

import io
import math
import random
from pathlib import Path

import fastavro
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from storage_core import caches, engine
from storage_core.format import manifest
from storage_core.format.binary_row import encode_row
from storage_core.format.entries import HASH_INDEX, DataFile, Entry, IndexFile, ManifestFile
from storage_core.format.manifest_records import MANIFEST
from storage_core.format.snapshot import document
from storage_core.format.stats import Stats, stats_of_rows
from storage_core.history import manifest_writer, tiers
from storage_core.history.commit import Change, commit
from storage_core.history.manifests import load_manifests
from tests.simulation.memory import MemoryStore
from tests.support import rust


def entry(partition, name):
    return Entry(partition, 0, 1, DataFile(name, 1, 1, b"", b"", Stats(), Stats(), 0, 0, 0, 0))


def stored_records(table, name):
    """As fastavro reads the whole file."""
    store = table._history.layout.store
    return list(fastavro.reader(io.BytesIO(store.read(f"{table.location}/manifest/{name}"))))


@pytest.mark.parametrize("compression", ["zstd", "snappy", "deflate", "null"])
def test_other_readers_take_our_blocks(catalog, compression):
    options = {"manifest.compression": compression}
    table = catalog.create_table(
        "d.t", "p INT, id INT", primary_key=["p", "id"], partition_by="p", options=options
    )
    table.write(pa.table({"p": range(70), "id": range(70)}))
    (name,) = table.system("manifests")["file_name"].to_pylist()
    assert len(manifest.decode(MANIFEST, Path(table.location, "manifest", name).read_bytes())) == 2
    assert len(stored_records(table, name)) == rust.read(catalog.warehouse, "d.t").num_rows == 70
    caches.clear()
    assert table.read(where="p = 69")["id"].to_pylist() == [69]


@pytest.mark.parametrize("codec", ["zstandard", "snappy", "deflate", "bzip2", "xz", "null"])
def test_we_take_other_writers_blocks(codec):
    entries, sink = [entry(b"", f"file-{n}") for n in range(50)], io.BytesIO()
    records = [{"_VERSION": 2, **MANIFEST.to_record(one)} for one in entries]
    fastavro.writer(sink, MANIFEST.schema, records, codec=codec, sync_interval=1000)
    blocks = manifest.decode(MANIFEST, sink.getvalue())
    assert len(blocks) > 1
    assert [one for block in blocks for one in block.items] == entries
    with pytest.raises(ValueError, match="cut short"):
        manifest.decode(MANIFEST, sink.getvalue()[:-1])


VALUES = {"a": [None, -1, 0, 1, 2], "b": [None, "", "x", "xy", "é"], "c": [None, -0.0, 0.0, 1.5, math.nan]}
FILTERS = ["a = 1", "a IS NULL", "a > 0 AND b = 'x'", "b IS NULL", "b >= 'xy'", "c > 1", "c = 0", "a <> 0"]


@settings(max_examples=20)
@given(columns=st.permutations(list(VALUES)), seed=st.integers())
def test_any_choice_of_partitions_finds_exactly_their_files(columns, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest_writer, "_BLOCK_ITEMS", 2)
        patch.setattr(tiers, "_CHEAP", 8)
        _commit_and_choose(columns[: 1 + seed % 3], random.Random(seed))


def _commit_and_choose(columns, chance):
    options = {"manifest.merge-min-count": 3, "manifest.target-file-size": "2 kb"}
    table = (
        MemoryStore()
        .catalog()
        .create_table("d.t", "a INT, b STRING, c DOUBLE, v INT", partition_by=columns, options=options)
    )
    history, types = table._history, engine.definition(table).types(columns)
    files, indexes, values = set(), set(), {}
    for number in range(12):
        rows = [[chance.choice(VALUES[name]) for name in columns] for _ in range(chance.choice([1, 4, 25]))]
        values |= {encode_row(row, types): row for row in rows}
        added = [entry(encode_row(row, types), f"{number}-{n}") for n, row in enumerate(rows)]
        new = [IndexFile(*one.place, HASH_INDEX, one.file.name, 1, 1) for one in added]
        removed = chance.sample(sorted(files, key=repr), chance.randrange(len(files) // 3 + 1))
        old = [index for index in indexes if index.name in {one.file.name for one in removed}]
        change = Change("OVERWRITE", added, removed, indexes_added=new, indexes_removed=old)
        commit(history, lambda _, change=change: change)
        files, indexes = files - set(removed) | set(added), indexes - set(old) | set(new)
        if number % 5 == 0:
            caches.clear()
        view = history.current()
        for chosen in (list(values)[:2], chance.sample(sorted(values), 1), None):
            for found, all_ in ((view.entries(chosen), files), (view.indexes(chosen), indexes)):
                assert sorted(found, key=repr) == sorted(
                    (one for one in all_ if chosen is None or one.partition in chosen), key=repr
                )
    listed = stored_records(table, document(view.snapshot)["indexManifest"])
    assert sorted(record["_FILE_NAME"] for record in listed) == sorted(index.name for index in indexes)
    for where in (text for text in FILTERS if set(text) & set(VALUES) <= set(columns)):
        planned = {file.name for split in engine.plan_scan(table, where=where).splits for file in split.files}
        assert planned == {
            one.file.name
            for one in files
            if _passes(where, dict(zip(columns, values[one.partition], strict=True)))
        }


def _passes(where, row):
    a, b, c = (row.get(name) for name in "abc")
    return [
        a == 1,
        a is None,
        a is not None and a > 0 and b == "x",
        b is None,
        b is not None and b >= "xy",
        c is not None and not c <= 1,
        c == 0,
        a not in (None, 0),
    ][FILTERS.index(where)]


def test_a_read_of_one_partition_decodes_little(monkeypatch):
    table = MemoryStore().catalog().create_table("d.t", "p INT, v INT", partition_by="p")
    history, types, chance = table._history, engine.definition(table).types("p"), random.Random(1)
    for number in range(60):
        added = [entry(encode_row([chance.randrange(3000)], types), f"{number}-{n}") for n in range(100)]
        commit(history, lambda _, added=added: Change("APPEND", added))
    assert len(load_manifests(history.layout, table.latest_snapshot())) < 10
    decoded, decode = [], manifest.decode_items
    monkeypatch.setattr(manifest, "decode_items", lambda *given: decoded.append(given[2]) or decode(*given))
    caches.clear()
    assert engine.plan_scan(table, where="p BETWEEN 1500 AND 1502").splits
    assert sum(decoded) < 300


@pytest.mark.parametrize(
    ("runs", "merged_from"),
    [
        ("5 5", None),  # too few runs
        ("5 5 5", 0),
        ("F F 900 | 5 5", 3),  # the large run waits for more
        ("F F 900 | 900 900", 0),
        ("F<  F< 900 | 900 900", 2),  # nothing later touches its first partitions
        ("F F 900 | 1500 5", None),
        ("F F -2000", 0),  # a third is cancelled
        ("F " * 200 + "5 | " + "F " * 100 + "5 5", None),  # too dear for one commit
    ],
)
def test_which_manifests_are_merged(runs, merged_from):
    table = (
        MemoryStore()
        .catalog()
        .create_table("d.t", "p INT, v INT", partition_by="p", options={"manifest.merge-min-count": 3})
    )
    schema, manifests = engine.definition(table), []
    for word in runs.replace("|", "").split():
        count = tiers.full_size(schema.options) if word[0] == "F" else int(word)
        stats = stats_of_rows([(0,), (1,)] if "<" in word else [(2,), (9,)], schema.types("p"))
        manifests.append(ManifestFile("m", 1, max(count, 0), max(-count, 0), stats, 0))
    assert tiers.first_to_merge(manifests, schema) == (len(manifests) if merged_from is None else merged_from)
