"""Restores and failovers, after which the server's log is no longer the one that the tables have read."""

import signal
import time
from contextlib import closing

import pytest

from lakehouse_assets import cdc
from lakehouse_assets.cdc import TableSpec
from lakehouse_assets.cdc.api import make_job
from lakehouse_assets.cdc.runners import databases
from lakehouse_assets.cdc.sources.postgresql import connect, select
from lakehouse_assets.cdc.sources.postgresql.replication import Slot, number
from lakehouse_assets.clients.address import parse
from tests.support.postgresql import Shop, reloaded, running_server

pytestmark = pytest.mark.postgresql
NOISE = "SELECT pg_logical_emit_message(true, 'noise', repeat('x', 500000));"


class Interrupted(BaseException):
    pass


@pytest.fixture(scope="module")
def private_server():
    with running_server() as server:
        yield server


@pytest.fixture
def shop(private_server, catalog):
    with closing(Shop(private_server, catalog)) as pg:
        pg("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
        yield pg


def after(pg, event, *arguments):
    event(*arguments)
    pg.reconnect()


def tagged(pg, name="t"):
    table = pg.catalog.table(f"ods.{name}")
    return [sorted(table.read(tag=tag.name)["id"].to_pylist()) for tag in table.tags()]


@pytest.mark.parametrize("how", ["at once", "outgrown", "in time", "before the slot"])
def test_a_restore_tags_the_lost_rows_and_reloads(shop, how):
    pg = shop
    if how != "before the slot":
        pg.sync()
    after(pg, pg.server.back_up)
    pg("INSERT INTO t VALUES (2)")
    pg.admin("SELECT pg_create_restore_point('good')")
    pg("INSERT INTO t VALUES (3)")
    pg.sync()
    after(pg, pg.server.restore, "good" if how == "in time" else None)
    pg("INSERT INTO t VALUES (4)")
    pg("" if how == "at once" else NOISE)
    assert cdc.poll(pg.catalog, pg.url(), "ods", {"t": TableSpec()}).tables == ("t",)
    assert reloaded(pg.sync()["t"])
    pg.assert_mirrored("t")
    pg("INSERT INTO t VALUES (5)")
    assert not reloaded(pg.sync()["t"])
    pg.assert_mirrored("t")
    assert tagged(pg) == [[1, 2, 3]]


def test_a_restore_that_loses_no_row_but_writes_new_ones_before_the_position_is_noticed(shop):
    pg = shop
    pg.sync()
    after(pg, pg.server.back_up)
    pg("CREATE TABLE noise AS SELECT generate_series(1, 2000)")
    pg.sync({"t": TableSpec()})
    after(pg, pg.server.restore)
    pg("INSERT INTO t VALUES (2)")
    pg(NOISE)
    pg.sync({"t": TableSpec()})
    pg.assert_mirrored("t")


def test_a_following_sync_notices_a_restore(shop):
    pg, deadline = shop, time.monotonic() + 60
    pg.sync()
    after(pg, pg.server.back_up)
    with closing(databases.follow(make_job(pg.catalog, pg.url(), "ods", {"t": TableSpec()}), 0.02)) as rounds:
        for key in (2, 3):
            pg(f"INSERT INTO t VALUES ({key})")
            pg(NOISE * key)
            while pg.rows("t") != pg.source_rows("t"):
                assert time.monotonic() < deadline
                next(rounds)
            pg.server.stop(signal.SIGQUIT)
            after(pg, pg.server.restore)
    assert tagged(pg) == [[1, 2]]


def test_a_table_that_is_not_synced_after_a_restore_is_reloaded_when_it_is(shop):
    pg, tables = shop, {"t": TableSpec(), "u": TableSpec()}
    pg("CREATE TABLE u (id int PRIMARY KEY)")
    pg.sync(tables)
    after(pg, pg.server.back_up)
    pg("INSERT INTO u VALUES (1)")
    pg("CREATE TABLE noise AS SELECT generate_series(1, 2000)")
    pg.sync(tables)
    after(pg, pg.server.restore)
    pg("CREATE TABLE noise AS SELECT generate_series(1, 500)")
    pg.sync(tables, only=["t"])
    pg(NOISE)
    pg.sync(tables, only=["t"])
    pg.sync(tables)
    assert (pg.rows("u"), tagged(pg, "u")) == ([], [[1]])


@pytest.mark.parametrize("event", ["restart", "restore"])
def test_a_load_resumes_only_in_the_history_that_its_rows_came_from(shop, monkeypatch, event):
    pg, real, calls = shop, select.read, []
    pg("INSERT INTO t SELECT generate_series(2, 6)")

    def read(*arguments):
        calls.append(arguments)
        if len(calls) in (1, 3):
            raise Interrupted
        return real(*arguments)

    monkeypatch.setattr(select, "read", read)
    options = {"chunk_rows": 2, "connections": 1}
    with pytest.raises(Interrupted):
        pg.sync(options=options)
    after(pg, pg.server.back_up)
    pg("DELETE FROM t WHERE id = 1")
    with pytest.raises(Interrupted):
        pg.sync(options=options)
    after(pg, getattr(pg.server, event))
    pg(NOISE)
    assert reloaded(pg.sync(options=options)["t"]) == (event == "restore")
    pg.assert_mirrored("t")


def test_restarts_and_crashes_cost_no_reload_though_the_slot_lags(shop, monkeypatch):
    pg = shop
    monkeypatch.setattr(Slot, "acknowledge", lambda *_: None)
    pg("CREATE TABLE clicks (id int)")
    tables = {"t": TableSpec(), "clicks": TableSpec(append_only=True)}
    pg.sync(tables)
    for key, how in enumerate([signal.SIGINT, signal.SIGQUIT], 2):
        pg(f"INSERT INTO t VALUES ({key}); INSERT INTO clicks VALUES (1)")
        after(pg, pg.server.restart, how)
        with closing(connect(parse(pg.url()), slot := pg.slots()[0][0])) as other:
            start = pg.admin("SELECT confirmed_flush_lsn::text FROM pg_replication_slots")[0][0]
            with closing(other._slot.messages(number(start), [slot])) as messages:
                next(messages)  # the check must not need the slot to itself
                assert not cdc.poll(pg.catalog, pg.url(), "ods", tables).errors
        assert not any(map(reloaded, pg.sync(tables).values()))
    pg.assert_mirrored("t")
    pg.assert_mirrored("clicks")


@pytest.mark.parametrize("lagging", [False, True], ids=["switchover", "failover"])
def test_a_promoted_standby_costs_a_reload_only_if_it_lacks_changes(catalog, lagging):
    with running_server() as primary, primary.standby() as standby:
        pg = Shop(primary, catalog)
        pg.needs(17)
        pg("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
        pg.sync()
        copied = "SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary"
        with closing(standby.admin()) as admin:
            for key in range(100, 150):  # the standby keeps a copy once the slot has passed its own horizon
                pg(f"INSERT INTO t VALUES ({key})")
                pg.admin("SELECT pg_log_standby_snapshot()")
                pg.sync()
                caught_up(pg, standby)
                admin("SELECT pg_sync_replication_slots()")
                if admin(copied) == [(1,)]:
                    break
        if lagging:
            standby.promote()
        pg("INSERT INTO t VALUES (2)")
        pg.sync()
        if not lagging:
            caught_up(pg, standby)
            standby.promote()
        pg.close_sessions()
        primary.stop()
        pg.server = standby
        pg.reconnect()
        pg("INSERT INTO t VALUES (3)")
        pg(NOISE)
        assert reloaded(pg.sync()["t"]) == lagging
        pg.assert_mirrored("t")
        assert [2 in rows for rows in tagged(pg)] == [True] * lagging
        pg.close()


def caught_up(pg, standby):
    standby.wait_for(f"pg_last_wal_replay_lsn() >= '{pg('SELECT pg_current_wal_flush_lsn()')[0][0]}'")


def test_a_database_that_is_made_again_from_a_dump_stops_its_tables_and_their_reload_tags_them(shop):
    pg = shop
    pg.sync()
    pg.close_sessions()
    with closing(pg.server.admin()) as admin:
        admin(f"CREATE DATABASE dumped TEMPLATE {pg.name} OWNER {pg.owner}")
        pg.reconnect()
        pg("INSERT INTO t VALUES (2)")
        pg.sync()
        pg.close_sessions()
        admin(f"DROP DATABASE {pg.name} WITH (FORCE)")
        admin(f"ALTER DATABASE dumped RENAME TO {pg.name}")
    pg.reconnect()
    pg("INSERT INTO t VALUES (3)")
    for _ in range(2):
        assert "--reload t" in str(pg.attempt()["t"].error)
        pg(NOISE)
    pg.sync(reload="t")
    pg.assert_mirrored("t")
    assert tagged(pg) == [[1, 2]]
