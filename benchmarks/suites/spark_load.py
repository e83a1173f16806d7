"""Spark reads a Parquet file and writes it to a new primary-key table, or as plain Parquet, in the session
of [the headline](#spark_headline). "No byte limit" has
[that setting](../docs/guides/tuning.md#writes-on-spark).

The load misses its target because of two steps that plain Parquet does without. Reading the rows and
shuffling them into buckets takes a third of the tasks' time. Then Spark turns them into Arrow, and measures
the whole batch again after each row, to keep it under a limit of bytes. In a profile of `lineitem`, that
measuring alone is a third of the JVM's samples.

| Tried, in single runs | `lineitem` | `string-key` |
|---|---:|---:|
| No byte limit | 22% less time | |
| No shuffle, which leaves three or four runs in each bucket for later reads to merge | 15% less | 18% less |
| Batches of 65,536 rows and a write buffer of 1 GB | 3% less | 3% less |

On `orders`, shuffling Arrow batches in place of rows saved a tenth, which is what two runs differ by.
"""

from functools import partial

from benchmarks.harness.data import digest
from benchmarks.harness.journal import long_race
from benchmarks.suites._formats import Ours
from benchmarks.suites._spark import parquet, session, small
from lakehouse_assets.spark.actions import session_settings

UNLIMITED, NO_BYTE_LIMIT = "no byte limit", {"spark.sql.execution.arrow.maxBytesPerBatch": str(2**31 - 1)}


def load(spark, data, settings, lap):
    with session_settings(spark, settings), lap.timed("load"):
        ours = Ours(spark, data, lap.folder)
        ours.load()
    return digest(ours.table.batches())


def save(spark, data, lap):
    with lap.timed("load"):
        parquet(spark, data).write.parquet(str(lap.folder / "rows"))
    return digest(lap.folder / "rows/*.parquet")


def contenders(spark, data):
    tuned = {UNLIMITED: partial(load, spark, data, NO_BYTE_LIMIT)} if data.name == "orders" else {}
    return {"ours": partial(load, spark, data, {}), "Parquet": partial(save, spark, data)} | tuned


def run(bench):
    spark = session(bench)
    for name in ("orders", "lineitem", "string-key"):
        if not bench.wants(case := f"`{name}`"):
            continue
        data = bench.dataset(name)
        times = long_race(
            bench,
            f"load, {case}",
            contenders(spark, data),
            expected=digest(data.path),
            warm_up=contenders(spark, small(bench, data)),
        )["load"]
        bench.record("spark-load", case, times, against=["Parquet"])
        if UNLIMITED in times:
            bench.record("spark-load", f"{case}, {UNLIMITED}", times, against=["Parquet"], ours=UNLIMITED)
