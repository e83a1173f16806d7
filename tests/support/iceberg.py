"""Other people's readers of Iceberg tables, and what they must read."""

import json
import subprocess
from pathlib import Path

import pyarrow as pa
import pytest

from tests.support.samples import exact
from tests.support.tools import TOOLS, missing


class ReaderError(Exception):
    """DuckDB or chdb refused or failed."""


class Engine:
    """DuckDB with its Iceberg extension, or chdb, in another process. Use it as a context manager."""

    def __init__(self, name, scratch):
        if not (TOOLS / "iceberg-readers/installed").exists():
            missing("The environment of DuckDB's Iceberg extension and chdb", "run `make tools`")
        self._result, self.seconds = Path(scratch, f"{name}.arrows"), None
        client = Path(__file__).with_name("iceberg_client.py")
        command = [TOOLS / "iceberg-readers/bin/python", "-P", client, name, self._result]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=scratch
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def sql(self, text):
        print(json.dumps(text), file=self._process.stdin, flush=True)
        reply = json.loads(self._process.stdout.readline())
        if "error" in reply:
            raise ReaderError(reply["error"])
        self.seconds = reply["seconds"]
        return pa.ipc.open_stream(self._result.read_bytes()).read_all()

    def scan(self, path, where="true"):
        return self.sql(f"SELECT * FROM iceberg_scan('{path}') WHERE {where}")


@pytest.fixture(scope="session")
def duck(tmp_path_factory):
    with Engine("duckdb", tmp_path_factory.mktemp("duckdb")) as engine:
        yield engine


@pytest.fixture(scope="session")
def clickhouse(tmp_path_factory):
    with Engine("chdb", tmp_path_factory.mktemp("chdb")) as engine:
        yield engine


def opened(path, properties=None):
    """PyIceberg's table at a metadata file, or at a table's folder."""
    from pyiceberg.table import StaticTable

    return StaticTable.from_metadata(path, properties or {})


def assert_same(got, expected, reader=""):
    """The same columns and rows, in any order. Types may be wider."""
    assert got.column_names == expected.column_names, reader
    nullable = pa.schema([field.with_nullable(True) for field in expected.schema])
    assert exact(got.cast(nullable) if got.num_rows else got) == exact(expected), reader


def assert_shows(path, expected):
    assert_scans(opened(path).scan(), expected)


def assert_scans(scan, expected):
    """PyIceberg 0.12 reads a null list of structs as an empty one, in any table. Others check those."""
    got = scan.to_arrow()
    assert got.column_names == expected.column_names
    sound = [field.name for field in expected.schema if "list<element: struct" not in str(field.type)]
    assert_same(got.select(sound), expected.select(sound), "PyIceberg")
