"""Files with enough rows for the writer to choose encodings, and for text to travel as dictionaries."""

import re

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from storage_core.datafiles import parquet
from tests.support.samples import varied
from tests.support.tables import contents, data_files

ROWS = 6000


def encodings(path):
    group = pq.read_metadata(path).row_group(0)
    chunks = map(group.column, range(group.num_columns))
    return {
        c.path_in_schema: "dictionary" if c.has_dictionary_page else max(c.encodings, key=len) for c in chunks
    }


def test_each_column_gets_the_encoding_that_suits_it(catalog):
    columns, rows = varied()
    table = catalog.create_table("d.t", columns)
    table.write(rows)
    (path,) = data_files(table)
    found = encodings(path)
    by_type = {sql: found[name] for name, sql in re.findall(r"(c\d+) (\w+(?:\(.*?\))?),", columns)}
    assert found["few"] == by_type["TINYINT"] == "dictionary"
    assert {by_type[sql] for sql in ("BIGINT", "DATE", "DECIMAL(18, 0)", "TIMESTAMP(6)")} == {
        "DELTA_BINARY_PACKED"
    }
    assert {by_type[sql] for sql in ("STRING", "BYTES", "DOUBLE", "DECIMAL(38, 10)")} == {"PLAIN"}
    read = duckdb.read_parquet(str(path)).to_arrow_table()
    for name in rows.column_names:
        if not pa.types.is_floating(kind := rows[name].type):
            assert read[name].cast(kind) == rows[name], name


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"merge-engine": "first-row"},
        {"sequence.field": "stamp"},
        {"deletion-vectors.enabled": "true"},
        {"changelog-producer": "full-compaction", "write-only": "true"},
        {"merge-engine": "partial-update"},
        {"write-buffer-size": "256 kb"},
    ],
    ids=str,
)
def test_merges_of_coded_and_plain_files_give_the_rows(catalog, monkeypatch, options):
    monkeypatch.setattr(parquet, "BLOCK_BYTES", 30_000)
    columns = "tag STRING, id INT, stamp STRING, state STRING NOT NULL, note STRING"
    table = catalog.create_table("d.t", columns, primary_key=["tag", "id"], options={"bucket": 1} | options)
    rng, model = np.random.default_rng(0), {}
    for turn, (count, notes) in enumerate([(ROWS, 5), (40, 5), (ROWS // 2, 10**9), (ROWS // 2, 3)]):
        rows = [
            ("ab"[n % 2], n, f"t{turn}", f"{turn}-{n % 3}", f"n{rng.integers(notes)}" if n % 9 else None)
            for n in rng.choice(ROWS * 3 // 2, count, replace=False).tolist()
        ]
        table.write(pa.table(list(zip(*rows, strict=True)), names=table.schema.names))
        for row in rows:
            if options.get("merge-engine") != "first-row" or row[:2] not in model:
                model[row[:2]] = row
    assert table.read().schema == table.schema
    assert contents(table) == sorted(model.values())
    assert table.count(where="state = '3-1'") == sum(row[3] == "3-1" for row in model.values())
    table.alter(rename={"state": "phase"}, options={} if options else {"file.format": "orc"})
    table.compact(full=True)
    assert contents(table) == sorted(model.values())
    assert table.verify().ok


def test_a_value_whose_rows_are_gone_is_in_no_dictionary_and_no_bound(catalog):
    options = {"bucket": 1, "file.compression": "none"}
    table = catalog.create_table("d.t", "id INT, name STRING", primary_key=["id"], options=options)
    table.write(pa.table({"id": range(ROWS), "name": ["zz-erase-me"] + ["kept"] * (ROWS - 1)}))
    table.write(pa.table({"id": [0], "_row_kind": ["-D"]}))
    old = data_files(table)
    table.compact(full=True)
    (new,) = set(data_files(table)) - set(old)
    assert any(b"erase-me" in path.read_bytes() for path in old)
    assert b"erase-me" not in new.read_bytes()
    assert "erase-me" not in str(table.system("files").to_pylist())


def test_text_may_change_its_nature_within_a_file(catalog):
    table = catalog.create_table("d.t", "a STRING, b STRING", options={"write-buffer-size": "256 kb"})
    same, different = ["same"] * 2 * ROWS, [f"text {n}" for n in range(2 * ROWS)]
    rows = pa.table({"a": same + different + [None] * ROWS, "b": different + same + [None] * ROWS})
    for _ in range(2):
        table.write(rows)
    table.compact(full=True)
    assert table.read().to_pydict() == pa.concat_tables([rows, rows]).to_pydict()


def test_row_groups_of_long_repeated_text_stay_small_through_a_compaction(catalog):
    table = catalog.create_table("d.t", "text STRING", options={"write-buffer-size": "8 mb"})
    for _ in range(2):
        table.write(pa.table({"text": ["x" * 500] * ROWS * 2}))
    old = data_files(table)
    table.compact(full=True)
    (new,) = set(data_files(table)) - set(old)
    assert pq.read_metadata(new).row_group(0).num_rows * 500 <= 2 << 20
