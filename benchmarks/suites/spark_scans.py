"""Spark sums a hash of each row, in the session of [the headline](#spark_headline). Planning is timed too.
Of a text only the length is hashed; our tables are checked byte for byte outside the timing. A narrow scan
has the first key column and the price, and a wide one every column. Plain Parquet is the same rows as Spark
writes them. Ours are first scanned with three uniform 5% upserts unmerged, beside the peers' merge-on-read
tables after the same upserts, and then after a full compaction. Paimon's connector and Hudi join on `orders`.
There the connector also reads our tables, and we its, with deletion vectors and without.

A figure is the median of seven rounds. "Small tasks" sets `spark.sql.files.maxPartitionBytes` to 32 MB for
both sides.

The compacted wide scan misses by how Spark packs our four files of 62 MB: into three tasks for two cores,
of which the last has half the rows and runs alone. Packed evenly, they take Parquet's time. Plain encoding
in place of deltas, reading without checksums or vectored I/O, and row groups of a million rows each changed
that by a tenth or less.

The unmerged scan runs two jobs. One finds the superseded records from the keys, which Iceberg and Delta have
done while writing. Then Spark's own scan skips them. On `orders` the first job takes 0.6 s, and on
`string-key` twice that, of which decoding the keys is three tenths and ordering them four. That is most of
the gap to Iceberg. Finding the records by a sort alone, with no merge, saved nothing, and merging whole rows
in Arrow in place of both jobs takes 7.7 s.

With deletion vectors there is no first job. In a trial on `orders`, ours took 2.75 s and Iceberg 2.46 s.
Planning and reading the vectors, at 0.14 s, is half of that gap, and the rest lies in Spark's own Parquet
scan, where Iceberg has its own reader. Applying no vectors at all, skipping checksums and batches of 16,384
rows saved nothing. Small tasks saved 5%.
"""

from functools import partial

from benchmarks.suites._formats import PEERS, Ours, peer_session
from benchmarks.suites._older_formats import Paimon
from benchmarks.suites._spark import checksum, parquet, scan, streamed
from lakehouse_assets.spark import read
from lakehouse_assets.spark.actions import session_settings
from storage_core import Catalog

ROUNDS = 7  # single rounds differ by up to a half
SMALL_TASKS = {"spark.sql.files.maxPartitionBytes": "32m"}
VECTORS = {"deletion-vectors.enabled": "true"}
RIVALS = PEERS | {"Paimon with vectors": partial(Paimon, options=VECTORS)}


def timed(work, lap):
    with lap.timed("scan"):
        return work()


def race_scans(bench, scans):
    return bench.race({name: partial(timed, work) for name, work in scans.items()}, rounds=ROUNDS)["scan"]


def race(bench, frames, columns):
    def scan_of(frame):
        return scan(frame().select(columns))

    return race_scans(bench, {name: partial(scan_of, frame) for name, frame in frames.items()})


def beside_parquet(bench, spark, target, case, frames, columns):
    bench.record(target, case, race(bench, frames, columns))
    with session_settings(spark, SMALL_TASKS):
        bench.record(target, f"{case}, small tasks", race(bench, frames, columns))


def written(bench, spark, data, updates, options):
    ours = Ours(spark, data, bench.folder(), options)
    for path in (data.path, *updates):
        ours.table.write(streamed(path))
    return ours


def check_each_reads_the_other(spark, theirs, ours, expected):
    for table in theirs:
        assert checksum(read(spark, Catalog(table.folder).table("db.t"))) == table.checksum() == expected
    for table in ours:
        assert Paimon(spark, table.data, table.folder).checksum() == expected


def measure(bench, spark, data):
    updates, plain = data.updates(0.05, 3), bench.folder() / "rows"
    parquet(spark, data, data.after(updates)).write.parquet(str(plain))
    ours = written(bench, spark, data, updates, {"write-only": "true"})
    frames = {"ours": ours.read, "Parquet": partial(parquet, spark, data, plain)}
    expected = checksum(frames["Parquet"]())
    assert ours.checksum() == expected

    if bench.wants(case := f"`{data.name}`, unmerged"):
        beside_parquet(bench, spark, "spark-deltas", case, frames, data.schema.names)

    if bench.wants(case := f"`{data.name}`, beside the peers"):
        names = RIVALS if data.name == "orders" else ("Iceberg", "Delta")
        peers = {name: RIVALS[name](spark, data, bench.folder()) for name in names}
        for peer in peers.values():
            peer.load()
            for path in updates:
                peer.upsert(path)
        vectors = written(bench, spark, data, updates, VECTORS)
        assert vectors.checksum() == expected
        if connectors := [peer for peer in peers.values() if isinstance(peer, Paimon)]:
            check_each_reads_the_other(spark, connectors, [ours, vectors], expected)
        rivals = {"ours": ours, "ours with vectors": vectors} | peers
        times = race_scans(bench, {name: table.scan for name, table in rivals.items()})
        bench.record("spark-deltas-peers", case, times, against=peers)
        bench.record(
            "spark-deltas-peers", f"{case}, deletion vectors", times, against=peers, ours="ours with vectors"
        )

    if bench.wants(case := f"`{data.name}`, compacted"):
        ours.table.compact(full=True)
        assert ours.checksum() == expected
        bench.record("spark-scan", f"{case}, narrow", race(bench, frames, [data.key[0], data.price]))
        beside_parquet(bench, spark, "spark-scan", f"{case}, wide", frames, data.schema.names)


def run(bench):
    spark = peer_session(bench)
    for name in ("orders", "lineitem", "string-key"):
        if any(bench.wants(f"`{name}`, {state}") for state in ("unmerged", "beside the peers", "compacted")):
            measure(bench, spark, bench.dataset(name))
