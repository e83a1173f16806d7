"""Spark reads a Parquet file and writes it to a new primary-key table, or as plain Parquet, in the session
of [the headline](#spark_headline).

The load misses its target because of the shuffle into buckets, which plain Parquet does without. In a
profile, reading and shuffling the rows took two fifths of the time. The rest is the stage that writes: a
quarter of it is our sorting and encoding, and the remainder is Spark reading the shuffle and turning its
rows into Arrow. Arrow batches of 131,072 rows, a write buffer of 1 GB, and shuffling Arrow batches in place
of rows each saved about a tenth, which is what two runs differ by.
"""

from functools import partial

from lakehouse_assets.spark.actions import session_settings
from tests.benchmarks.harness.data import digest
from tests.benchmarks.harness.journal import long_race
from tests.benchmarks.suites._formats import Ours
from tests.benchmarks.suites._spark import parquet, session, small

CASES = {f"`{name}`": (name, {}) for name in ("orders", "lineitem", "string-key")} | {
    "`orders`, no byte limit": ("orders", {"spark.sql.execution.arrow.maxBytesPerBatch": str(2**31 - 1)})
}


def load(spark, data, lap):
    with lap.timed("load"):
        ours = Ours(spark, data, lap.folder)
        ours.load()
    return digest(ours.table.batches())


def save(spark, data, lap):
    with lap.timed("load"):
        parquet(spark, data).write.parquet(str(lap.folder / "rows"))
    return digest(lap.folder / "rows/*.parquet")


def contenders(spark, data):
    return {"ours": partial(load, spark, data), "Parquet": partial(save, spark, data)}


def measure(bench, spark, case, name):
    data = bench.dataset(name)
    medians = long_race(
        bench,
        f"load, {case}",
        contenders(spark, data),
        expected=digest(data.path),
        warm_up=contenders(spark, small(bench, data)),
    )
    bench.record("spark-load", case, medians["load"])


def run(bench):
    spark = session(bench)
    for case, (name, settings) in CASES.items():
        if bench.wants(case):
            with session_settings(spark, settings):
                measure(bench, spark, case, name)
