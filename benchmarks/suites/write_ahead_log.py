"""Batches of 10 rows go to two local tables in turns: 100 by commits, and 1,000 through a log. A figure is
the median time of one call.
"""

import statistics
import time
from functools import partial

import numpy as np
import pyarrow as pa

from storage_core import Catalog

COLUMNS = "id BIGINT, amount DOUBLE, status STRING"
TABLES = {
    "Primary key": {"primary_key": ["id"]},
    "Aggregation": {
        "primary_key": ["id"],
        "options": {"merge-engine": "aggregation", "fields.amount.aggregate-function": "sum"},
    },
    "Append": {},
}


def time_each(write, count, lap):
    times = []
    for ids in np.random.default_rng(0).permutation(count * 10).reshape(count, 10):
        batch = pa.table({"id": ids, "amount": ids / 7, "status": ["paid"] * 10})
        start = time.perf_counter()
        write(batch)
        times.append(time.perf_counter() - start)
    lap.count("call", statistics.median(times))


def committed(definition, count, lap):
    table = Catalog(lap.folder).create_table("bench.t", COLUMNS, **definition)
    time_each(table.write, count, lap)
    return table.count() == count * 10


def logged(definition, count, lap):
    table = Catalog(lap.folder / "warehouse").create_table("bench.t", COLUMNS, **definition)
    with table.buffered_writer(log=lap.folder / "log") as writer:
        time_each(writer.write, count, lap)
    return table.count() == count * 10


def run(bench):
    count = bench.scaled(100)
    for case in filter(bench.wants, TABLES):
        contenders = {
            "ours": partial(logged, TABLES[case], count * 10),
            "a commit": partial(committed, TABLES[case], count),
        }
        bench.report(
            "Acknowledging 10 rows through the log", case, bench.race(contenders, expected=True)["call"]
        )
