"""Mirrors a PostgreSQL table of 10 columns over TLS onto a local disk. The server, the workload and the sync
share the machine. A backlog has transactions of 60 inserts, 30 updates and 10 deletes. Delays are those
of 1,000 commits a second for 30 s, onto a million rows.
"""

from contextlib import closing, contextmanager
from functools import partial

from benchmarks.harness import mirroring
from lakehouse_assets.cdc.api import make_job
from lakehouse_assets.cdc.runners.databases.session import session_of
from lakehouse_assets.cdc.sink.databases.state import StoredState
from storage_core import Catalog
from tests.support.postgresql import Shop, admin_session, running_server

TABLE = """CREATE TABLE t (id bigint PRIMARY KEY, a int, b int, name text, note text, amount numeric(12, 2),
                           ratio float8, at timestamptz, day date, flag boolean)"""
INSERT = """INSERT INTO t SELECT n, n % 1000, n % 99991, 'name ' || n, md5(n::text), n / 100.0, 1.0 / n,
                                 clock_timestamp(), current_date, n % 2 = 0 FROM generate_series({}, {}) n"""


def mix(pg, start, stop):
    for _ in range(3):  # or the server would read the earlier turns' log again
        pg.admin("CHECKPOINT")
        pg.sync(mirroring.TABLES)
    pg(f"""DO $$ BEGIN FOR i IN {start}..{stop - 1} LOOP
               {INSERT.format("i * 60 + 1", "i * 60 + 60")};
               UPDATE t SET a = a + 1 WHERE id BETWEEN i * 60 + 1 AND i * 60 + 30;
               DELETE FROM t WHERE id BETWEEN i * 60 + 51 AND i * 60 + 60; COMMIT;
           END LOOP; END $$""")


@contextmanager
def unread(pg):
    (feed,) = StoredState.read(pg.catalog.table("ods.t")).state().feeds
    with session_of(make_job(pg.catalog, pg.url(), "ods", mirroring.TABLES)) as session:
        end = session.database.position()
        with closing(session.database.log([feed.table], feed.position)) as log:
            yield log, end


@contextmanager
def source(folder):
    with (
        running_server(wal_writer_delay=None, max_wal_size="8GB") as server,
        closing(Shop(server, Catalog(folder))) as pg,
    ):
        pg(TABLE)
        yield mirroring.Source(
            "PostgreSQL",
            pg.url(),
            pg.catalog,
            partial(admin_session, server.port, pg.name),
            INSERT.format,
            partial(mix, pg),
            partial(unread, pg),
            lambda: bool(pg.admin("SELECT 1 FROM pg_replication_slots WHERE active")),
        )


def run(bench):
    mirroring.run(bench, source)
