"""Four writes of 500,000 records of 7 columns, with about 3 records for each key and 30% of the values
null, then a read that merges them, then a full compaction. `aggregation` has `sum`, `max`, `min`,
`bool_or` and `last_value`. Each engine's rows are checked against DuckDB's.
"""

from functools import partial

import duckdb
import numpy as np
import pyarrow as pa

from benchmarks.harness.data import digest
from storage_core import Catalog

COLUMNS = (
    "id BIGINT, version BIGINT, clicks BIGINT, score DOUBLE, price DECIMAL(18, 2), label STRING, ok BOOLEAN"
)
VALUES = ["version", "clicks", "score", "price", "label", "ok"]
FUNCTIONS = dict(zip(VALUES, ["max", "sum", "min", "sum", "last_value", "bool_or"], strict=True))
LAST, LAST_KNOWN, NEWEST = "arg_max_null({}, turn)", "arg_max({}, turn)", "arg_max_null({}, version)"
# Each engine's options, and the same in SQL for the columns in VALUES.
ENGINES = {
    "`deduplicate`": ({}, [LAST] * 6),
    "`partial-update`": ({"merge-engine": "partial-update"}, [LAST_KNOWN] * 6),
    "`partial-update` with a sequence group": (
        {"merge-engine": "partial-update", "fields.version.sequence-group": "clicks,score,price,label"},
        [NEWEST] * 5 + [LAST_KNOWN],
    ),
    "`aggregation`": (
        {"merge-engine": "aggregation"} | {f"fields.{n}.aggregate-function": f for n, f in FUNCTIONS.items()},
        [LAST if function == "last_value" else function + "({})" for function in FUNCTIONS.values()],
    ),
}


def commits(count):
    rng = np.random.default_rng(0)

    def some(values):
        return pa.array(values, mask=rng.random(count) < 0.3)

    for _ in range(4):
        yield pa.table(
            {
                "id": rng.integers(0, count * 4 // 3, count),
                "version": rng.integers(0, 10**15, count),
                "clicks": some(rng.integers(0, 100, count)),
                "score": some(rng.random(count)),
                "price": some(rng.integers(0, 10**5, count, np.int32)).cast(pa.decimal128(18, 2)),
                "label": some(rng.integers(0, 10**9, count)).cast(pa.string()),
                "ok": some(rng.random(count) < 0.5),
            }
        )


def contenders(count):
    batches = list(commits(count))
    records = pa.concat_tables(batches).append_column("turn", pa.arange(0, 4 * count))

    def expected(terms):
        columns = [f"{term.format(name)} AS {name}" for name, term in zip(VALUES, terms, strict=True)]
        rows = duckdb.from_arrow(records).aggregate(", ".join(["id", *columns]), "id")
        return digest(rows.to_arrow_table().cast(batches[0].schema))

    def life(options, wanted, lap):
        options = options | {"bucket": "2", "write-only": "true"}
        table = Catalog(lap.folder).create_table("bench.t", COLUMNS, primary_key=["id"], options=options)
        with lap.timed("write"):
            for batch in batches:
                table.write(batch)
        with lap.timed("read"):
            rows = table.read()
        with lap.timed("compact"):
            table.compact(full=True)
        return digest(rows) == digest(table.read()) == wanted

    return {name: partial(life, options, expected(terms)) for name, (options, terms) in ENGINES.items()}


def run(bench):
    count = bench.scaled(500_000)
    warm_up = None if bench.quick else contenders(count // 20)
    times = bench.race(contenders(count), expected=True, warm_up=warm_up)
    plain, *others = ENGINES
    for engine in others:
        for stage, values in times.items():
            bench.record("arrow-engines", f"{engine}: {stage}", values, ours=engine, against=[plain])
