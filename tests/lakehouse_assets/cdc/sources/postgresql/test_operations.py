"""Grants, publications, the slot, and servers that fail."""

import signal
import threading
import time
from contextlib import closing

import pyarrow as pa
import pytest

from lakehouse_assets import cdc
from lakehouse_assets.cdc import TableSpec
from lakehouse_assets.cdc.api import make_job
from lakehouse_assets.cdc.runners import databases
from lakehouse_assets.cdc.runners.databases import follower
from lakehouse_assets.cdc.sink.databases import compactor
from lakehouse_assets.cdc.sink.databases.change_buffer import ChangeBuffer
from lakehouse_assets.cdc.sources.postgresql import pgoutput, select
from storage_core import InvalidInput, NotFound, Unavailable
from tests.support.postgresql import PASSWORD, Shop, running_server
from tests.support.tools import free_port

ORDERS = """CREATE TABLE orders (id int PRIMARY KEY, v numeric(9, 2));
            INSERT INTO orders SELECT n, n FROM generate_series(1, 20) n"""
NOISE = "CREATE TABLE noise AS SELECT repeat('x', 1000) FROM generate_series(1, 3000)"
ONE = {"orders": TableSpec()}


def job(pg, tables=None, **options):
    return make_job(pg.catalog, pg.url(**options), "ods", tables or {}, discover=not tables)


def mend(pg, tables=None, **options):
    """Run the statements that the pre-flight check gives, and return its problems."""
    findings = [it for it in databases.preflight(job(pg, tables, **options)) if it.fatal]
    for finding in findings:
        pg.admin(finding.fix)
    return [finding.problem for finding in findings]


def until(rounds, condition):
    """Follow until something holds, and return the results on the way."""
    seen, deadline = [], time.monotonic() + 30
    while not condition(seen):
        assert time.monotonic() < deadline, seen
        seen += next(rounds).values()
        assert not any("p@ss" in str(result) for result in seen)
    return seen


def has(pg, name):
    return lambda _: (
        pg.catalog.has_table(f"ods.{name}") and pg.rows(name) == pg.source_rows(f"{name} ORDER BY 1")
    )


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(follower, "SURVEY_SECONDS", 0.1)
    monkeypatch.setattr(follower, "RELEASE_SECONDS", 0.1)
    monkeypatch.setattr(follower, "RETRY_SECONDS", (0.2, 0.2))


def test_a_user_who_owns_nothing_reads_a_publication_that_someone_else_made(pg):
    pg(f"""{ORDERS}; CREATE SCHEMA s; CREATE TABLE s.parts (id int PRIMARY KEY) PARTITION BY HASH (id);
           CREATE TABLE s.part PARTITION OF s.parts FOR VALUES WITH (MODULUS 1, REMAINDER 0);
           ALTER TABLE orders ENABLE ROW LEVEL SECURITY""")
    pg.admin(f"REVOKE {pg.owner} FROM {pg.user}; ALTER ROLE {pg.user} NOREPLICATION")
    with pytest.raises(InvalidInput, match=f'ALTER ROLE "{pg.user}" REPLICATION'):
        pg.sync()
    assert any("add ?publication=lakehouse" in it.fix for it in databases.preflight(job(pg)))
    assert "There is no publication Theirs." in [
        it.problem for it in databases.preflight(job(pg, publication="Theirs"))
    ]
    pg("""CREATE PUBLICATION "Theirs" FOR TABLE orders WITH (publish = 'insert')""")
    assert len(mend(pg, publication="Theirs")) == 7
    assert mend(pg, publication="Theirs") == []
    assert not pg.slots()
    pg.sync(options={"publication": "Theirs"})
    pg("DELETE FROM orders WHERE id = 1; INSERT INTO s.parts VALUES (1)")
    pg.sync(options={"publication": "Theirs"})
    pg.assert_mirrored("orders")
    pg.assert_mirrored("parts", "s.parts")

    pg('ALTER PUBLICATION "Theirs" DROP TABLE orders; DELETE FROM orders WHERE id = 2')
    pg('ALTER PUBLICATION "Theirs" ADD TABLE orders')
    assert "its publication changed" in pg.sync(options={"publication": "Theirs"})["orders"].warnings[0]
    pg.assert_mirrored("orders")
    assert len(databases.remove(job(pg, publication="Theirs"))) == 1
    assert pg("SELECT pubname FROM pg_publication") == [("Theirs",)]


def test_a_publications_row_filter_and_column_list_hold_for_the_load_too(pg):
    pg.needs(15)
    pg(f"{ORDERS}; ALTER TABLE orders ADD secret text")
    pg("CREATE PUBLICATION p FOR TABLE orders (id, v) WHERE (id % 2 = 0)")
    assert "secret" in pg.sync(options={"publication": "p", "chunk_rows": 7})["orders"].warnings[0]
    pg("UPDATE orders SET id = id + 101 WHERE id < 5")
    pg.sync(options={"publication": "p"})
    pg.assert_mirrored("orders", "(SELECT id, v FROM orders WHERE id % 2 = 0) sent")


def test_a_stored_generated_column_is_mirrored(pg):
    pg.needs(18)
    pg(f"{ORDERS}; ALTER TABLE orders ADD twice int GENERATED ALWAYS AS (id * 2) STORED")
    pg.sync()
    pg("UPDATE orders SET id = 50 WHERE id = 1")
    pg.sync()
    pg.assert_mirrored("orders")


def test_no_table_is_published_in_a_way_that_would_break_its_application(pg):
    pg.needs(18)
    pg("""CREATE TABLE keyless (n int, v text); INSERT INTO keyless VALUES (1, 'a');
          CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE);
          CREATE UNLOGGED TABLE fast (id int PRIMARY KEY);
          CREATE TABLE virtual (id int PRIMARY KEY, v int GENERATED ALWAYS AS (id) VIRTUAL);
          ALTER TABLE virtual REPLICA IDENTITY FULL;
          CREATE TABLE parts (id int PRIMARY KEY) PARTITION BY HASH (id);
          CREATE TABLE part PARTITION OF parts FOR VALUES WITH (MODULUS 1, REMAINDER 0);
          ALTER TABLE part REPLICA IDENTITY NOTHING""")
    errors = {name: str(result.error) for name, result in pg.attempt().items()}
    assert 'ALTER TABLE "public"."keyless" REPLICA IDENTITY FULL' in errors["keyless"]
    assert "SET LOGGED" in errors["fast"]
    assert "virtual column" in errors["virtual"]
    assert "REPLICA IDENTITY" in errors["parts"]
    keyed = {"keyless": TableSpec(primary_key="N")}
    assert 'ALTER TABLE "public"."keyless" REPLICA IDENTITY FULL' in str(pg.attempt(keyed)["keyless"].error)
    assert "deferrable" in errors["deferred"]
    assert pg("SELECT * FROM pg_publication_tables") == pg.slots() == pg.catalog.tables() == []

    pg("ALTER TABLE keyless REPLICA IDENTITY FULL")
    pg.sync(keyed)
    pg("UPDATE keyless SET n = 2; INSERT INTO keyless VALUES (3, 'b'); UPDATE keyless SET v = 'c'")
    pg.sync(keyed)
    pg.assert_mirrored("keyless")


def test_an_append_only_table_that_gets_a_key_is_published_in_full(pg):
    pg("CREATE TABLE t (n int); CREATE TABLE other (n int); INSERT INTO t VALUES (1)")
    pg.sync(dict.fromkeys(["t", "other"], TableSpec(append_only=True)))
    pg("ALTER TABLE t ADD PRIMARY KEY (n)")
    pg.catalog.drop_table("ods.t")
    pg.sync({"t": TableSpec()})
    pg("UPDATE t SET n = 2; DELETE FROM other")
    assert pg.sync({"t": TableSpec()})["t"].rows == 1
    pg.assert_mirrored("t")


def test_the_slot_moves_on_while_the_tables_are_idle(pg):
    pg(ORDERS)
    pg.sync(ONE)
    pg(NOISE)
    assert pg.unacknowledged_bytes() > 3_000_000
    pg.sync(ONE)
    assert pg.unacknowledged_bytes() < 10_000


def test_a_stopped_table_holds_the_log_up_to_a_limit_and_is_then_loaded_again(pg):
    pg(f"{ORDERS}; CREATE TABLE other (id int PRIMARY KEY)")
    pg("ALTER TABLE orders ALTER v TYPE text USING id")
    tables = {"orders": TableSpec(columns={"v": "INT"}), "other": TableSpec()}
    pg.sync(tables)
    pg("UPDATE orders SET v = 'NaN' WHERE id = 1")
    pg(f"INSERT INTO other VALUES (1); {NOISE}")
    assert pg.attempt(tables)["orders"].error
    pg.assert_mirrored("other")
    assert pg.unacknowledged_bytes() > 3_000_000
    assert "Marked for reload" in pg.attempt(tables, options={"max_retained": "1 mb"})["orders"].warnings[0]
    assert pg.unacknowledged_bytes() < 10_000
    pg("UPDATE orders SET v = 0")
    assert "max_retained" in pg.sync(tables)["orders"].warnings[0]
    pg.assert_mirrored("orders", "(SELECT id, v::int FROM orders) numbers")


def test_a_table_that_cannot_be_read_holds_the_log_up_to_the_limit(pg, tmp_path):
    pg(ORDERS)
    pg.sync(ONE)
    pg.catalog.create_table("ods.damaged", "id INT").write(pa.table({"id": [1]}))
    (tmp_path / "warehouse/ods.db/damaged/snapshot/snapshot-2").write_text("{")
    pg(NOISE)
    assert "ods.damaged" in pg.sync(ONE)["orders"].warnings[0]
    assert pg.unacknowledged_bytes() > 3_000_000
    pg.sync(ONE, options={"max_retained": "1 mb"})
    assert pg.unacknowledged_bytes() < 10_000


@pytest.mark.parametrize("cause", ["is gone", "begins at"])
def test_a_lost_position_is_loud_and_a_reload_mends_it(pg, cause):
    pg(ORDERS)
    first = pg.sync()["orders"].commit.snapshot.id
    pg("DELETE FROM orders WHERE id = 1")
    if cause == "is gone":
        pg.admin("SELECT pg_drop_replication_slot(%s)", pg.slots()[0][0])
    else:
        pg.sync()
        pg.catalog.table("ods.orders").rollback(first)
    error = pg.attempt()["orders"].error
    assert isinstance(error, NotFound)
    assert cause in str(error)
    assert "--reload orders" in str(error)
    assert list(cdc.poll(pg.catalog, pg.url(), "ods", ONE).errors) == ["orders"]
    pg.sync(reload="orders")
    pg.assert_mirrored("orders")


def test_removing_a_sync_leaves_nothing_at_the_source(pg):
    pg(ORDERS)
    pg.sync(options={"slot": "mine"})
    assert "another server, database or slot" in str(pg.attempt()["orders"].error)
    assert databases.remove(job(pg, slot="mine")) == [
        "replication slot mine",
        "publication mine",
        "publication mine_inserts",
    ]
    assert pg.slots() == pg("SELECT * FROM pg_publication") == databases.remove(job(pg, slot="mine")) == []
    pg("DELETE FROM orders WHERE id = 1")
    pg.sync()
    pg.assert_mirrored("orders")


def test_mistakes_in_the_address_are_named_without_the_password(pg):
    def refused(error, text, url):
        with pytest.raises(error, match=text) as raised:
            cdc.sync(pg.catalog, url, "ods", ONE)
        assert "p@ss" not in str(raised.value)
        assert "p%40ss" not in str(raised.value)

    refused(InvalidInput, "password authentication failed", pg.url(password=PASSWORD + "x"))
    refused(InvalidInput, "pg_hba.conf", pg.url(sslmode="disable"))
    refused(InvalidInput, "certificate", pg.url(sslrootcert="/nowhere"))
    refused(InvalidInput, "Did you mean 'sslmode'", pg.url(ssl_mode="require"))
    refused(InvalidInput, "Did you mean 'chunk_rows'", pg.url(chunkrows="5"))
    refused(InvalidInput, "'connections' takes", pg.url(connections="0"))
    refused(InvalidInput, "a slot's name", pg.url(slot="A; b"))
    refused(NotFound, "does not exist", pg.url().replace(f"/{pg.name}?", "/nothing?"))
    refused(InvalidInput, "names no database", pg.url().replace(f"/{pg.name}?", "/?"))
    refused(Unavailable, "refused", pg.url().replace(str(pg.server.port), str(free_port())))
    pg(ORDERS)
    assert "Did you mean 'orders'" in str(pg.attempt({"order": TableSpec()})["order"].error)


def test_a_row_past_the_limit_stops_its_table(pg, monkeypatch):
    for module in (pgoutput, select):
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 2_000_000)
    pg("CREATE TABLE t (id int PRIMARY KEY, v text)")
    pg.sync()
    pg("INSERT INTO t VALUES (1, ''), (2, repeat('x', 2000000))")
    assert "the limit is" in str(pg.attempt()["t"].error)
    assert "the limit is" in str(pg.attempt(reload="t")["t"].error)


def test_following_takes_changes_ddl_and_new_tables_while_a_load_is_stuck(pg, impatient):
    pg(ORDERS)
    with closing(databases.follow(job(pg), 0.02)) as rounds:
        until(rounds, has(pg, "orders"))
        pg("CREATE TABLE late (id int PRIMARY KEY)")
        writer = pg.session()
        writer("BEGIN; INSERT INTO late VALUES (1)")
        until(rounds, lambda _: pg("SELECT 1 FROM pg_publication_tables WHERE tablename = 'late'"))
        pg("UPDATE orders SET v = 0; ALTER TABLE orders RENAME v TO w")
        until(rounds, has(pg, "orders"))
        writer("COMMIT")
        until(rounds, has(pg, "late"))
        pg("ALTER TABLE orders ADD n int DEFAULT 7; INSERT INTO late VALUES (2)")
        until(rounds, has(pg, "orders"))
        until(rounds, has(pg, "late"))
        pg("INSERT INTO late VALUES (3)")
        until(rounds, has(pg, "late"))
        pg("INSERT INTO late VALUES (4)")
        with pytest.raises(Unavailable, match="Another sync"):
            pg.sync(options={"wait": "200 ms"})
        pg("SELECT pg_logical_emit_message(true, 'noise', repeat('x', 1000000))")
        until(rounds, lambda _: pg.unacknowledged_bytes() < 10_000)


def test_a_slow_compaction_delays_no_change_until_too_many_wait_for_it(pg, monkeypatch):
    pg(ORDERS)
    pg.sync()
    table, real, go = pg.catalog.table("ods.orders"), compactor._compact, threading.Event()
    monkeypatch.setattr(compactor, "MAX_COMMITS_AHEAD", 7)
    monkeypatch.setattr(compactor, "_compact", lambda table: go.wait(30) and real(table))
    with closing(databases.follow(job(pg), 0.01)) as rounds:
        for number in range(9):
            if number == 8:
                assert len(table.system("files")) == 9
                threading.Timer(0.3, go.set).start()
            pg(f"UPDATE orders SET v = {number}")
            until(rounds, has(pg, "orders"))
        assert len(table.system("files")) < 5


def test_following_ends_at_once_though_a_load_is_waiting(pg):
    pg(ORDERS)
    pg.session()("BEGIN; DELETE FROM orders")
    with closing(databases.follow(job(pg), 0.02)) as rounds:
        until(rounds, lambda _: pg.slots())
    assert pg.catalog.tables() == []


def test_following_resumes_a_stopped_table_once_it_is_mended(pg, impatient):
    pg(f"{ORDERS}; CREATE TABLE other (id int PRIMARY KEY); REVOKE SELECT ON orders FROM {pg.owner}")
    with closing(databases.follow(job(pg), 0.02)) as rounds:
        until(rounds, lambda seen: any(result.error for result in seen))
        pg("INSERT INTO other VALUES (1)")
        until(rounds, has(pg, "other"))
        pg(f"GRANT SELECT ON orders TO {pg.owner}")
        until(rounds, has(pg, "orders"))


@pytest.mark.postgresql
def test_a_server_that_is_set_up_restarted_crashed_and_gives_up_the_slot(catalog, impatient):
    with (
        running_server(wal_level=None, max_slot_wal_keep_size="32MB") as server,
        closing(Shop(server, catalog)) as pg,
    ):
        pg(ORDERS)
        assert mend(pg) == ["wal_level is replica."]
        server.stop()
        server.start()
        pg.reconnect()
        with closing(databases.follow(job(pg, ONE), 0.02)) as rounds:
            for how in (signal.SIGINT, signal.SIGQUIT):
                until(rounds, has(pg, "orders"))
                pg("UPDATE orders SET id = id + 100")
                server.send(how)
                until(rounds, lambda _: not server.running)  # a follower must not hold up a shutdown
                next(rounds)
                server.start()
                pg.reconnect()
            until(rounds, has(pg, "orders"))
        for _ in range(4):
            pg.admin("UPDATE orders SET v = v + 1; SELECT pg_switch_wal()")
        pg.admin("CHECKPOINT")
        assert "was invalidated" in str(pg.attempt()["orders"].error)
        pg.sync(reload="orders")
        pg.assert_mirrored("orders")


def test_the_next_sync_does_not_have_the_server_decode_the_same_log_again(pg):
    pg(ORDERS)
    pg.sync(ONE)
    for turn in range(3):  # each checkpoint is a place at which decoding can restart
        pg(NOISE.replace("noise", f"noise{turn}"))
        pg("UPDATE orders SET v = v + 1")
        pg.admin("CHECKPOINT")

    pg.sync(ONE)

    assert cdc.poll(pg.catalog, pg.url(), "ods", ONE).retained_bytes < 1_000_000


def test_a_log_that_breaks_while_it_is_read_ahead_loses_and_repeats_nothing(pg, monkeypatch):
    pg("CREATE TABLE t (n int); ALTER TABLE t REPLICA IDENTITY FULL")
    tables = {"t": TableSpec(append_only=True)}
    pg.sync(tables)
    for n in range(30):
        pg(f"INSERT INTO t SELECT generate_series({n * 10}, {n * 10 + 9})")
    events, commit, writing, broken = pgoutput.events, ChangeBuffer.commit, threading.Event(), []

    def slowly(*arguments):
        writing.set()
        time.sleep(0.05)
        commit(*arguments)
        writing.clear()

    def breaking(*arguments):
        for number, event in enumerate(events(*arguments)):
            time.sleep(0.001)
            if writing.is_set() and number > 25 and not broken:
                broken.append(event)
                raise Unavailable("The connection was cut.")
            yield event

    monkeypatch.setattr(ChangeBuffer, "commit", slowly)
    monkeypatch.setattr(pgoutput, "events", breaking)
    pg.sync(tables, batch_bytes=3000)

    assert broken
    assert sorted(pg.catalog.table("ods.t").read()["n"].to_pylist()) == list(range(300))


def test_a_catalog_server_and_the_folder_behind_it_share_one_sync(pg, server):
    def through_the_server(**arguments):
        assert cdc.sync(server.catalog(), pg.url(), "ods", ONE, **arguments)["orders"].error is None
        assert has(pg, "orders")(None)

    pg(ORDERS)
    through_the_server()
    pg("DELETE FROM orders WHERE id < 5")
    assert pg.sync(ONE)["orders"].rows == 4
    pg("ALTER TABLE orders RENAME v TO w; UPDATE orders SET w = 0 WHERE id = 9")
    through_the_server()
    pg("ALTER TABLE orders ADD note text DEFAULT 'only a reload brings this'")
    through_the_server()
    assert len(pg.slots()) == 1
