"""The rows of what is dropped leave the caches."""

import shutil
import subprocess
import sys

import pytest

from lakehouse_assets import sql
from storage_core import Catalog, NotFound, caches
from storage_core.files.cache import BLOCKS, MAPPED, METADATA, lookup_folder
from tests.support.tables import data

PLAIN = {"file.compression": "none"}


def cached(catalog, name, *, branch=None):
    """A table whose one text, its own name, has been looked up."""
    table = catalog.create_table(name, "k INT, s STRING", primary_key=["k"], options=PLAIN)
    table = table.create_branch(branch) if branch else table
    table.write(data(k=[1], s=[f"secret of {name}"]))
    assert table.lookup(data(k=[1]), cache=True).num_rows == 1
    return table


def holders(folder, name):
    return [
        path
        for path in folder.rglob("*")
        if path.is_file() and f"secret of {name}".encode() in path.read_bytes()
    ]


@pytest.fixture(autouse=True)
def _empty_caches():
    caches.clear()


@pytest.mark.parametrize("way", ["python", "sql", "database", "renamed", "branch", "process", "rest"])
def test_lookup_copies_go_with_their_table_and_no_others(tmp_path, serve, way):
    catalog = serve().catalog() if way == "rest" else Catalog(tmp_path / "w")
    cached(catalog, "e.t")
    cached(catalog, "d.t", branch="b" if way == "branch" else None)
    assert holders(lookup_folder().folder, "d.t")
    program = f"import storage_core; storage_core.Catalog({catalog.warehouse!r}).drop_table('d.t')"
    {
        "sql": lambda: sql.run(catalog, "DROP TABLE d.t"),
        "database": lambda: sql.run(catalog, "DROP DATABASE d CASCADE"),
        "renamed": lambda: catalog.drop_table(catalog.rename_table("d.t", "d.u").name),
        "branch": lambda: catalog.table("d.t").delete_branch("b"),
        "process": lambda: subprocess.run([sys.executable, "-c", program], check=True),
    }.get(way, lambda: catalog.drop_table("d.t"))()
    assert not holders(lookup_folder().folder, "d.t")
    assert holders(lookup_folder().folder, "e.t")
    assert len(MAPPED._items) == 1 + (way == "process")


@pytest.mark.parametrize("noticed_by", ["its handle", "its name", "another table's lookup"])
def test_a_drop_on_another_machine_is_noticed(catalog, noticed_by):
    table = cached(catalog, "d.t")
    shutil.rmtree(table.location)
    if noticed_by.startswith("its"):
        with pytest.raises(NotFound):
            table.read() if noticed_by == "its handle" else catalog.table("d.t")
    else:
        cached(catalog, "d.u")
    assert not holders(lookup_folder().folder, "d.t")


def test_blocks_leave_the_disk_and_memory(lake, tmp_path):
    caches.configure(disk_mb=8, folder=tmp_path)
    try:
        tables = [cached(lake, name) for name in ("d.t", "d.t2")]
        BLOCKS.memory.clear()
        assert [table.read().num_rows for table in tables] == [1, 1]
        assert len(holders(tmp_path, "d.t")) == 2
        lake.drop_table("d.t")
        assert holders(tmp_path, "d.t") == holders(tmp_path, "d.t2") != []
        for cache in (BLOCKS.memory, METADATA):
            assert [any(f"{table.location}/" in str(key) for key in cache._items) for table in tables] == [
                False,
                True,
            ]
    finally:
        caches.configure(disk_mb=0)
