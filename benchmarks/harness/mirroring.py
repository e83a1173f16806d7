"""The measurements that the suites of mirrored databases share. Each mirrors one table, `t`."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from benchmarks.harness.processes import peak_megabytes
from lakehouse_assets import cdc
from lakehouse_assets.cdc.sources.database import Boundary, Reading
from storage_core import Catalog

TABLES = {"t": cdc.TableSpec()}
RATE = 1000
_SPAWN = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Source:
    """An empty table with a column `at`, the time of each row's insert."""

    name: str
    url: str
    catalog: Catalog
    session: Callable  # opens a function that runs SQL; picklable
    insert: Callable[[int, int], str]  # the statement that inserts the ids from one number to another
    mix: Callable[[int, int], None]  # commits the transactions of 100 changes from one number up to another
    unread: Callable  # a context that gives the log from the table's position, and its end
    is_followed: Callable[[], bool]


def run(bench, open_source):
    for case, measure in {"backlog": _backlog, "memory": _memory, "follow": _follow}.items():
        if bench.wants(case):
            with open_source(bench.folder()) as source:
                _sync(source.catalog.warehouse, source.url)
                measure(bench, source)


def _sync(warehouse, url, **options):
    result = cdc.sync(Catalog(warehouse), url, "ods", TABLES, **options)["t"]
    assert result.error is None, result.error
    return result.rows


def _decode(log, end):
    """The log as Arrow, in blocks of the sync's size. Nothing is written or acknowledged."""
    items, size, count = [], 0, 0
    for event in log:
        if not isinstance(event, Boundary):
            items += event.items
            size, decoder = size + event.size, event.decoder
        done = isinstance(event, Boundary) and event.position >= end
        if items and (done or size > 4 << 20):
            count += len(decoder(items, Reading()).rows)
            items, size = [], 0
        if done:
            return count
    raise AssertionError("the log ended")


def _backlog(bench, source):
    count, turns = bench.scaled(5000), iter(range(bench.rounds + 1))

    def both(lap):
        turn = next(turns)
        source.mix(turn * count, (turn + 1) * count)
        with lap.timed("only decoding"), source.unread() as (log, end):
            decoded = _decode(log, end)
        with lap.timed("ours"):
            synced = _sync(source.catalog.warehouse, source.url)
        assert source.catalog.table("ods.t").count() == (turn + 1) * count * 50
        assert decoded >= synced  # some logs have each update's old row too
        return synced

    times = bench.race({"both": both}, expected=count * 100)
    values = {name: by_name["both"] for name, by_name in times.items()}
    bench.record("backlog", f"{source.name}, {count * 100:,} changes", values)
    start = time.perf_counter()
    rows = _sync(source.catalog.warehouse, source.url, reload=["t"])
    bench.report(f"{source.name}: a full load", f"{rows:,} rows", {"ours": time.perf_counter() - start})


def _memory(bench, source):
    rows = bench.scaled(5_000_000)
    source.session()(source.insert(1, rows))
    peak = peak_megabytes(_sync, source.catalog.warehouse, source.url)
    assert source.catalog.table("ods.t").count() == rows
    bench.report(
        f"{source.name}: peak memory", f"One transaction of {rows:,} inserts", {"ours": peak}, unit="MB"
    )


def _keep_following(warehouse, url):
    for results in cdc.follow(Catalog(warehouse), url, "ods", TABLES):
        assert not any(result.error for result in results.values()), results


def _write_steadily(open_session, insert, first, count):
    session, start = open_session(), time.perf_counter()
    for number in range(count):
        time.sleep(max(start + number / RATE - time.perf_counter(), 0))
        session(insert(first + number, first + number))
    return count / (time.perf_counter() - start)


def _follow(bench, source):
    stored, count = bench.scaled(1_000_000), bench.scaled(30 * RATE)
    source.session()(source.insert(1, stored))
    _sync(source.catalog.warehouse, source.url)
    table, delays, seen = source.catalog.table("ods.t"), [], stored
    work = f"{source.name}: from commit to readable"
    while source.is_followed():
        time.sleep(0.1)
    with closing(
        _SPAWN.Process(target=_keep_following, args=(source.catalog.warehouse, source.url))
    ) as follower:
        follower.start()
        try:
            while not source.is_followed():
                assert follower.is_alive()
                time.sleep(0.01)
            # Before it sends anything, PostgreSQL decodes the log since the slot's restart point again.
            connected = time.perf_counter()
            source.session()(source.insert(-1, -1))
            while not table.count(where="id = -1"):
                assert follower.is_alive()
                time.sleep(0.05)
            bench.report(work, "The first after connecting", {"ours": time.perf_counter() - connected})
            with ProcessPoolExecutor(1, _SPAWN) as pool:
                rate = pool.submit(_write_steadily, source.session, source.insert, stored + 1, count)
                while seen < stored + count:
                    assert follower.is_alive()
                    assert not (rate.done() and rate.exception())
                    times = table.read(columns=["at"], where=f"id > {seen}")["at"].cast("int64").to_numpy()
                    delays.append(time.time() - times / 1e6)
                    seen += len(times)
                    time.sleep(0.05)
        finally:
            follower.kill()
            follower.join()
    assert bench.quick or rate.result() > 0.95 * RATE, f"only {rate.result():.0f} commits a second were made"
    bench.report_delays(work, np.concatenate(delays))
