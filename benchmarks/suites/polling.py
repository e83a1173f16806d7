"""A folder holds 100,000 files of one Debezium message each, for 500 tables. After a first sync, it is
polled with nothing new, polled with one new file, and synced. Each poll starts with cold caches, as a
sensor's tick in a new process does. One round.
"""

from benchmarks.harness.bench import Lap
from lakehouse_assets.cdc import TableSpec, poll, sync
from storage_core import Catalog
from storage_core.files.cache import METADATA
from tests.support.changes import insert


def run(bench):
    files, count = (200, 5) if bench.quick else (100_000, 500)
    if not bench.wants(case := f"{count} tables, {files:,} files"):
        return
    source, lap = bench.folder(), Lap(bench.folder())
    catalog, tables = Catalog(lap.folder), {f"t{n}": TableSpec(primary_key="id") for n in range(count)}
    for n in range(files):
        (source / f"{n:08}.jsonl").write_text(insert(n, f"t{n * count // files}") + "\n")

    def step(name, action, **options):
        METADATA.clear()
        with lap.timed(name):
            return action(catalog, source, "ods", tables, **options)

    step("first sync", sync, engine="threads", batch_bytes=2**32)
    step("quiet poll", poll)
    (source / "new.jsonl").write_text(insert(-1, "t0") + "\n")
    step("poll with one new file", poll)
    step("sync of that file", sync, engine="threads")
    assert sum(catalog.table(f"ods.{name}").count() for name in tables) == files + 1
    for name, seconds in lap.values.items():
        bench.report(f"Message files: {name}", case, {"ours": seconds})
