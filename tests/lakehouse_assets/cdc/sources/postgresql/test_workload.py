"""A random workload with DDL, during the load and after it, while the syncs are killed."""

import itertools
import random

import psycopg
import pytest

from lakehouse_assets.cdc import TableSpec
from tests.support.mirroring import survive_kills
from tests.support.seeds import seeds

SETUP = """
    CREATE SCHEMA eu; CREATE SCHEMA us;
    CREATE TABLE eu.orders (id int PRIMARY KEY, n int, big text);
    ALTER TABLE eu.orders ALTER big SET STORAGE EXTERNAL;
    CREATE TABLE us.orders (id int PRIMARY KEY, n int, big text);
    CREATE TABLE parts (id int PRIMARY KEY, n int, big text) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF parts FOR VALUES FROM (MINVALUE) TO (100);
    CREATE TABLE high PARTITION OF parts DEFAULT;
    CREATE TABLE clicks (n int);
    INSERT INTO eu.orders SELECT n, 0, repeat(md5(n::text), 100) FROM generate_series(1, 200, 2) n;
    INSERT INTO us.orders SELECT id, n, left(big, 5) FROM eu.orders;
    INSERT INTO parts SELECT * FROM us.orders"""
SOURCES = {"eu_orders": "eu.orders", "us_orders": "us.orders", "parts": "parts"}
TABLES = {name: TableSpec(source=source) for name, source in SOURCES.items()} | {
    "clicks": TableSpec(append_only=True)
}
# A reload would hide earlier mistakes, so one table gets no DDL that can cause one.
DDL = {
    "eu.orders": ["add", "add", "add", "truncate"],
    "us.orders": ["add", "add", "default", "rename", "rename", "drop", "widen", "truncate"],
    "parts": ["add", "add", "rename", "drop"],
}


class Workload:
    def __init__(self, pg, rng):
        self.rng, self.sessions = rng, [pg.session(), pg.session()]
        self.extra = {table: [] for table in SOURCES.values()}
        self.names = (f"c{number}" for number in itertools.count())
        for session in self.sessions:
            session("SET lock_timeout = '5ms'")

    def __call__(self):
        """One statement in either of two sessions, whose transactions overlap."""
        rng = self.rng
        session, table = rng.choice(self.sessions), rng.choice(list(self.extra))
        try:
            if rng.random() < 0.01:
                self.finish()
                self.alter(session, table)
            elif rng.random() < 0.3:
                idle = session.connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
                session("BEGIN" if idle else rng.choice(["COMMIT"] * 5 + ["ROLLBACK"]))
            else:
                session(self.change(table))
        except (psycopg.errors.UniqueViolation, psycopg.errors.LockNotAvailable):
            session("ROLLBACK")

    def change(self, table):
        rng = self.rng
        key, other, value = rng.randrange(200), rng.randrange(200), rng.randrange(1000)
        column = rng.choice(["n", *self.extra[table]])
        return rng.choice(
            [
                f"INSERT INTO {table} (id, big) VALUES ({key}, repeat(md5('{value}'), 100))",
                f"UPDATE {table} SET {column} = {value} WHERE id BETWEEN {key} AND {key + 9}",
                f"UPDATE {table} SET id = {other} WHERE id = {key}",
                f"UPDATE {table} SET id = {other} WHERE id = (SELECT min(id) FROM {table} WHERE id > {key})",
                f"DELETE FROM {table} WHERE id = {key}",
                f"INSERT INTO clicks VALUES ({value % 3})",
            ]
        )

    def alter(self, session, table):
        rng, extra = self.rng, self.extra[table]
        new = rng.choice([next(self.names), "again"] if "again" not in extra else [next(self.names)])
        kind = rng.choice([it for it in DDL[table] if extra or it in ("add", "default", "truncate")])
        old = rng.choice(extra or [""])
        session(
            {
                "add": f"ALTER TABLE {table} ADD {new} bigint"
                if new == "again"
                else f"ALTER TABLE {table} ADD {new} int",
                "default": f"ALTER TABLE {table} ADD {new} int DEFAULT 7",
                "rename": f"ALTER TABLE {table} RENAME {old} TO {new}",
                "drop": f"ALTER TABLE {table} DROP {old}",
                "widen": f"ALTER TABLE {table} ALTER {old} TYPE bigint",
                "truncate": f"TRUNCATE {table}; INSERT INTO {table} (id, big) "
                "SELECT n, repeat(md5(n::text), 100) FROM generate_series(0, 200, 3) n",
            }[kind]
        )
        if kind in ("rename", "drop"):
            extra.remove(old)
        if kind in ("add", "default", "rename"):
            extra.append(new)

    def finish(self):
        for session in self.sessions:
            session("COMMIT")


@pytest.mark.parametrize("seed", seeds(1))
def test_the_tables_equal_the_source_after_many_kills(pg, seed):
    pg(SETUP)
    workload = Workload(pg, random.Random(seed))
    url = pg.url(chunk_rows=20, connections=2)
    survive_kills(pg.catalog, url, TABLES, workload, seed=seed, finish=workload.finish)
    for name, source in SOURCES.items():
        pg.assert_mirrored(name, source)
    pg.assert_mirrored("clicks")
    assert len(pg.slots()) == 1
