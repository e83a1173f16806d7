"""A loaded table takes 50 upserts of 0.5% of its keys, each from a Parquet file, and is then scanned whole.
The upserts, their compaction and the scan are timed. The rows must then equal DuckDB's.

Spark has `local[cores]`, 8 GiB, twice as many shuffle partitions as cores, and zstd at level 1. Tables with
buckets have that many. Iceberg and Delta share our session. No build of Paimon's connector or of Hudi for
Spark 4.1 resolves from Maven Central, so they run on Spark 4.0, in a second process with the same settings
and Kryo. On `orders` they have a race of their own against us. The other data sets race only the two quickest
peers, so a win in bytes there is not held against the target.

| Contender | [Set-up](#spark_set_ups) | Compaction |
|---|---|---|
| Ours, Paimon | The defaults; Paimon with its V2 writer | When a write finds it due |
| Iceberg, Delta | `MERGE INTO` with deletion vectors; Iceberg in buckets | Small files, every tenth upsert |
| Hudi | Merge-on-read with a bucket index and Parquet logs | Log files, every tenth upsert |

Nobody rewrites the loaded files. Peers that never compact do better over so few upserts. In single laps on
`orders`, beside our 34 s, Iceberg then took 101 s in place of 121, which is 3.0 times ours, and Hudi 192 s.
They wrote 1.69 and 1.02 bytes per byte, and stored 383 and 386 MB.

Bytes written are the growth of the table's folder, over the size of the upserts' files. Bytes stored are
what remains after 30 of the versions were tagged and the others expired. Delta and Hudi have no tags, and
keep all 50 versions.

Our bytes written miss their target because of compaction. On `orders`, the upserts' own files come to 0.8 of
the input, and metadata to under 0.01. The other 2.15 are the 43 compactions that keep a bucket at five sorted
runs, which is Paimon's default. Iceberg and Delta compact five times. On `string-key`, the format also stores
each key twice, and the second copy is 28% of the loaded table.

| With the same upserts | `orders`, written | `string-key`, written | `string-key`, stored |
|---|---:|---:|---:|
| `num-sorted-run.compaction-trigger` at 8 | 2.02 | | |
| The same at 10 | 1.93 | 3.10 | 907 MB |
| `data-file.thin-mode` | 2.73 | 2.97 | 676 MB |
| Both of the last two | | 2.18 | 647 MB |
| zstd at level 3 | 2.86 | | |

Finished laps are kept, so the same command resumes a run. `LAKEHOUSE_BENCH_LAPS=1` stops after each lap.
"""

from functools import partial

from benchmarks.harness.journal import long_race
from benchmarks.harness.targets import TARGETS
from benchmarks.suites._formats import PEERS, Ours, peer_session
from benchmarks.suites._spark import checksum, parquet, small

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
