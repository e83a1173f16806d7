"""A loaded table takes 50 upserts of 0.5% of its keys, each from a Parquet file, and is then scanned whole.
The upserts, their compaction and the scan are timed. The rows must then equal DuckDB's.

All contenders share one session: `local[cores]`, 8 GiB, twice as many shuffle partitions as cores, and
zstd at level 1. Our table has that many buckets and otherwise the defaults, so writes compact when it is
due. Iceberg and Delta run `MERGE INTO` with deletion vectors, and Iceberg in buckets: the
[set-ups](#spark_set_ups) that were fastest in a trial on 2 million rows. Every tenth upsert they join
their small files. Like us, they leave the loaded files alone. Paimon's connector and Hudi are absent:
the builds for Spark 4 that were tried did not resolve from Maven Central.

Bytes written are the growth of the table's folder, over the size of the upserts' files. Bytes stored are
what remains after 30 of the versions were tagged and the others expired. Delta has no tags, and keeps
all.

Our bytes written miss their target because of compaction. The upserts' own files come to 0.8 of the
input, and metadata to under 0.01. The other 2.15 are the 43 compactions that keep a bucket at five sorted
runs, which is Paimon's default. The peers compact five times. With the same upserts,
`num-sorted-run.compaction-trigger` at 8 gives 2.02, below both peers, and at 10 gives 1.93.
`data-file.thin-mode` gives 2.73, and zstd at level 3 gives 2.86.

Finished laps are kept, so the same command resumes a run. `LAKEHOUSE_BENCH_LAPS=1` stops after each lap.
"""

from functools import partial

from tests.benchmarks.harness.journal import long_race
from tests.benchmarks.harness.targets import TARGETS
from tests.benchmarks.suites._formats import PEERS, Ours, peer_session
from tests.benchmarks.suites._spark import checksum, parquet, small

CASES = {
    "`orders`, uniform": ("orders", "uniform", ["Iceberg", "Delta"], ["Paimon", "Hudi"]),
    "`lineitem`, recent": ("lineitem", "recent", ["Iceberg", "Paimon"]),
    "`string-key`, uniform": ("string-key", "uniform", ["Iceberg", "Paimon"]),
}
SHARE, UPSERTS, TAGS, COMPACT_EVERY = 0.005, 50, 30, 10
FEW_UPSERTS = 5  # enough for all but Hudi to compact


def keep_up_to_date(spark, kind, data, updates, lap):
    table = kind(spark, data, lap.folder)
    table.load()
    loaded = table.size()
    for done, path in enumerate(updates, 1):
        with lap.timed("time"):
            table.upsert(path)
            if done % COMPACT_EVERY == 0 or done == len(updates):
                table.compact()
        if (day := done * TAGS // UPSERTS) > (done - 1) * TAGS // UPSERTS:
            table.tag(f"day{day}")
    with lap.timed("time"), lap.timed("scan"):
        table.scan()
    lap.count("written", (table.size() - loaded) / sum(path.stat().st_size for path in updates))
    table.expire()
    lap.count("stored", table.size() / 10**6)
    return table.checksum()


def contenders(spark, peers, data, updates):
    kinds = {"ours": Ours} | {name: PEERS[name] for name in peers}
    return {name: partial(keep_up_to_date, spark, kind, data, updates) for name, kind in kinds.items()}


def race(bench, spark, case, data, pattern, peers):
    updates, few = data.updates(SHARE, FEW_UPSERTS if bench.quick else UPSERTS, pattern), small(bench, data)
    medians = long_race(
        bench,
        f"headline, {case}",
        contenders(spark, peers, data, updates),
        expected=checksum(parquet(spark, data, data.after(updates))),
        warm_up=contenders(spark, peers, few, few.updates(SHARE, FEW_UPSERTS, pattern)),
    )
    bench.record("headline", case, medians["time"], against=set(peers) - {"Paimon"})
    bench.record("headline-paimon", case, medians["time"], against=["Paimon"])
    return medians


def run(bench):
    spark = peer_session(bench)
    for case in filter(bench.wants, CASES):
        name, pattern, *fields = CASES[case]
        races = [
            race(bench, spark, label, bench.dataset(name), pattern, peers)
            for label, peers in zip((case, f"{case}, second race"), fields, strict=False)
        ]
        for measure, unit in (("written", ""), ("stored", "MB")):
            sizes = {who: size for medians in races for who, size in medians[measure].items()}
            # One peer can show a miss, but it takes them all to meet the target.
            if set(PEERS) <= set(sizes) or sizes["ours"] > min(sizes.values()):
                bench.record(f"bytes-{measure}", case, sizes, unit=unit)
            else:
                bench.report(TARGETS[f"bytes-{measure}"].work, case, sizes, unit=unit)
