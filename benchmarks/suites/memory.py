"""Writes 4 GB (20 million rows of 200 bytes, keys scattered) to one bucket in one commit, updates a fifth as
many rows in four more, streams the bucket out, which merges five runs, and compacts it. Each step runs
once, in a process of its own, whose peak resident memory is given.
"""

import numpy as np
import pyarrow as pa

from benchmarks.harness.processes import peak_megabytes
from storage_core import Catalog

ROW_BYTES = 200
BATCH_ROWS = 50_000
TEXT_BYTES = ROW_BYTES - 20
SCHEMA = pa.schema([("id", pa.int64()), ("amount", pa.float64()), ("text", pa.string())])


def batches(rows, share):
    """One key in `share`, in scattered order. The text is random, and compresses to about a half."""
    rng = np.random.default_rng(share)
    for start in range(0, rows // share, BATCH_ROWS):
        numbers = np.arange(start, min(start + BATCH_ROWS, rows // share))
        letters = rng.integers(97, 113, len(numbers) * TEXT_BYTES, np.uint8)
        offsets = np.arange(len(numbers) + 1, dtype=np.int32) * TEXT_BYTES
        text = pa.StringArray.from_buffers(len(numbers), pa.py_buffer(offsets), pa.py_buffer(letters))
        yield pa.record_batch([numbers * 2_654_435_761 % rows, rng.random(len(numbers)), text], schema=SCHEMA)


def write(table, rows):
    table.write(pa.RecordBatchReader.from_batches(SCHEMA, batches(rows, 1)))


def update(table, rows):
    for share in (10, 20, 30, 40):
        table.write(pa.RecordBatchReader.from_batches(SCHEMA, batches(rows, share)))


def stream(table, rows):
    assert sum(batch.num_rows for batch in table.batches()) == rows


def compact(table, rows):
    assert table.compact(full=True).committed
    assert table.latest_snapshot().total_records == rows


def run(bench):
    rows, options = bench.scaled(20_000_000), {"bucket": "1", "write-only": "true"}
    table = Catalog(bench.folder()).create_table("bench.t", SCHEMA, primary_key=["id"], options=options)
    work = f"Peak memory for a bucket of {rows * ROW_BYTES / 10**9:g} GB"
    for step in (write, update, stream, compact):
        bench.report(work, step.__name__, {"ours": peak_megabytes(step, table, rows)}, unit="MB")
