"""What the log says, also where the server's settings or a session make it hard to read."""

import random
import threading
from contextlib import closing

import pytest

from lakehouse_assets.cdc.sources.database import Boundary, PositionLost, Reading, Rows, Stale
from lakehouse_assets.cdc.sources.mysql.connection import Connection
from lakehouse_assets.cdc.sources.mysql.gtids import Gtids
from storage_core import LakehouseError
from storage_core.errors import Corrupt, Unavailable
from tests.support.mysql import Shop
from tests.support.seeds import seeds
from tests.support.source_logs import Watcher, opened

TABLE = "CREATE TABLE t (id INT PRIMARY KEY, v TEXT)"


def watching(shop):
    shop(TABLE)
    return Watcher(shop.url)


@pytest.mark.parametrize("compression", ["OFF", "ON"])
def test_inserts_updates_and_deletes(any_shop, compression):
    watcher = watching(any_shop)
    any_shop(
        f"""SET binlog_transaction_compression = {compression}, binlog_rows_query_log_events = ON;
        CREATE TABLE other (id INT); BEGIN; INSERT INTO t VALUES (1, 'a'), (2, NULL);
        INSERT INTO other VALUES (1); UPDATE t SET id = id + 10; COMMIT;
        BEGIN; DELETE FROM t; ROLLBACK; DELETE FROM t WHERE id = 11"""
    )
    assert watcher.changes() == [
        ("+I", 1, "a"), ("+I", 2, None), ("-U", 1, "a"), ("+U", 11, "a"), ("-U", 2, None), ("+U", 12, None),
        ("-D", 11, "a"),
    ]  # fmt: skip


def test_a_reading_that_stops_inside_a_statement_has_no_position_there(shop):
    watcher = watching(shop)
    shop(f"INSERT INTO t VALUES {', '.join(f'({n}, REPEAT(1, 3000))' for n in range(10))}")
    with opened(shop.url) as source, closing(source.log(watcher.tables, watcher.position)) as log:
        while isinstance(event := next(log), Boundary):
            watcher.position = event.position
        assert len(event.decoder(event.items, Reading()).rows) < 10
    assert [change[1] for change in watcher.changes()] == list(range(10))


def test_readings_go_on_across_files_and_a_change_of_checksums(any_shop):
    watcher = watching(any_shop)
    for n in (0, 10):
        any_shop(f"INSERT INTO t VALUES ({n}, 'a'); FLUSH BINARY LOGS")
        with any_shop.server.setting("binlog_checksum", "NONE"):
            any_shop(f"INSERT INTO t VALUES ({n + 1}, 'a')")
        any_shop(f"INSERT INTO t VALUES ({n + 2}, 'a')")
        assert [change[1] for change in watcher.changes()] == [n, n + 1, n + 2]


def test_tagged_gtids_are_followed(any_shop):
    if any_shop.server.version < (8, 3):
        pytest.skip("tags came with MySQL 8.3")
    watcher = watching(any_shop)
    writer = f"ffffffff-0000-8080-ffff-fffffffffff{any_shop.server.version[0]}"
    for n in range(2):
        any_shop(f"SET gtid_next = '{writer}:some_tag:{n + 70_000}'")
        any_shop(
            f"INSERT INTO t VALUES ({n}, 'a'); SET gtid_next = AUTOMATIC; INSERT INTO t VALUES ({n + 5}, 'a')"
        )
        assert [change[1] for change in watcher.changes()] == [n, n + 5]
        watcher = Watcher(any_shop.url)


def test_a_rollback_to_a_savepoint(any_shop):
    watcher = watching(any_shop)
    any_shop(
        """BEGIN; INSERT INTO t VALUES (1, 'a'); SAVEPOINT one; INSERT INTO t VALUES (2, 'a');
        CREATE TEMPORARY TABLE scratch (n INT); ROLLBACK TO one; INSERT INTO t VALUES (3, 'a'); COMMIT"""
    )
    assert [change[1] for change in watcher.changes()] == [1, 3]


def test_rows_that_a_rollback_leaves_in_the_log_make_the_table_stale(shop, monkeypatch):
    watcher, real = watching(shop), Connection.packets
    with shop.server.setting("binlog_checksum", "NONE"):
        shop("BEGIN; INSERT INTO t VALUES (1, 'a'); SAVEPOINT one; COMMIT")

    def edited(*arguments):
        for packets in real(*arguments):
            yield [packet.replace(b"SAVEPOINT `one`", b"ROLLBACK TO `o`") for packet in packets]

    monkeypatch.setattr(Connection, "packets", edited)
    assert [type(event) for event in watcher.events()] == [Rows, Stale]


def prepared(shop, name, key):
    session = shop.session()
    session(f"XA START '{name}'; INSERT INTO t VALUES ({key}, 'xa'); XA END '{name}'; XA PREPARE '{name}'")
    return session


def test_xa_changes_count_from_their_commit(any_shop):
    watcher = watching(any_shop)
    prepared(any_shop, "a", 1)("XA ROLLBACK 'a'")
    prepared(any_shop, "b", 2)("XA COMMIT 'b'")
    any_shop("XA START 'c'; INSERT INTO t VALUES (3, 'xa'); XA END 'c'; XA COMMIT 'c' ONE PHASE")
    late, never = prepared(any_shop, "b", 4), prepared(any_shop, "d", 5)
    assert [change[1] for change in watcher.changes()] == [2, 3]

    never("XA ROLLBACK 'd'; FLUSH BINARY LOGS")
    late("XA COMMIT 'b'")
    prepared(any_shop, "b", 6)("XA COMMIT 'b'")
    assert [change[1] for change in watcher.changes()] == [4, 6]


def test_an_xa_commit_whose_changes_were_purged_makes_tables_stale(shop):
    shop(TABLE)
    session = prepared(shop, "gone", 1)
    shop.server.purge()
    watcher = Watcher(shop.url)
    session("XA COMMIT 'gone'")
    (event,) = watcher.events()
    assert "XA" in event.reason


@pytest.mark.parametrize(
    ("setting", "statement"),
    [
        ("binlog_row_image = MINIMAL", "UPDATE t SET v = 'b'"),
        ("binlog_row_image = MINIMAL", "DELETE FROM t"),
        ("binlog_row_image = NOBLOB", "UPDATE t SET id = 2"),
        ("binlog_format = STATEMENT", "/* app */ insert low_priority ignore t values (2, 'b')"),
        ("binlog_format = MIXED", "UPDATE other JOIN `t` AS x SET x.v = 'b'"),
        ("binlog_format = STATEMENT", "WITH a AS (SELECT 1) DELETE FROM t"),
        ("binlog_format = STATEMENT", "LOAD DATA LOCAL INFILE '{file}' INTO TABLE t"),
    ],
)
def test_a_session_that_logs_less_than_whole_rows_makes_the_table_stale(shop, setting, statement, tmp_path):
    (tmp_path / "rows").write_text("2\tb\n")
    shop(f"{TABLE}; CREATE TABLE other (n INT); INSERT INTO t VALUES (1, 'a'); INSERT INTO other VALUES (1)")
    watcher = Watcher(shop.url)
    del watcher.tables[0]
    with shop.server.setting("local_infile", "ON"):
        shop(f"SET {setting}; {statement.format(file=tmp_path / 'rows')}")
    (event,) = watcher.events()
    assert isinstance(event, Stale)
    assert setting.split()[0] in event.reason


@pytest.mark.parametrize(
    ("statement", "stale"),
    [
        ("INSERT INTO {db}.triggering VALUES (2)", True),
        ("UPDATE {db}.viewing SET v = 'b'", True),
        ("INSERT INTO {db}.plain VALUES (2)", False),
    ],
)
def test_a_statement_logged_as_text_makes_stale_what_it_reaches_indirectly(any_shop, statement, stale):
    other = Shop(any_shop.server)
    any_shop(f"{TABLE}; INSERT INTO t VALUES (1, 'a')")
    other(
        f"""CREATE TABLE plain (n INT); CREATE TABLE triggering (n INT);
        CREATE VIEW viewing AS SELECT * FROM {any_shop.name}.t;
        CREATE TRIGGER copy AFTER INSERT ON triggering FOR EACH ROW DELETE FROM {any_shop.name}.t"""
    )
    watcher = Watcher(any_shop.url)
    other(f"SET binlog_format = STATEMENT; {statement.format(db=other.name)}")
    assert [type(event) for event in watcher.events()] == [Stale] * stale


def test_a_checksum_tool_that_only_reads_the_table_leaves_it_alone(shop):
    watcher = watching(shop)
    shop("CREATE TABLE sums (n INT); SET binlog_format = STATEMENT; REPLACE INTO sums SELECT count(*) FROM t")
    assert watcher.events() == []


def test_rows_logged_without_names_and_signs_are_never_guessed_at(shop):
    watcher = watching(shop)
    with shop.server.setting("binlog_row_metadata", "MINIMAL"):
        shop("INSERT INTO t VALUES (1, 'a')")
    (event,) = watcher.events()
    assert "binlog_row_metadata" in event.reason


def test_a_purged_position_is_lost_and_one_at_the_end_is_not(shop):
    behind = watching(shop)
    shop("INSERT INTO t VALUES (1, 'a')")
    level = Watcher(shop.url)
    level.position = behind.position
    level.events()
    shop.server.purge()
    shop("INSERT INTO t VALUES (2, 'a')")
    assert level.changes() == [("+I", 2, "a")]
    with pytest.raises(PositionLost, match=r"purged.*binlog_expire_logs_seconds"):
        behind.events()


def test_a_position_of_another_server_is_lost(shop, shop8):
    with opened(shop.url) as source, pytest.raises(PositionLost, match="another server"):
        source.check_position(Watcher(shop8.url).position)


def test_a_killed_connection_is_an_error_that_may_be_retried(shop):
    watcher = watching(shop)
    with opened(shop.url) as source, closing(source.log(watcher.tables, watcher.position)) as log:
        next(log)
        for (session,) in shop("SELECT id FROM information_schema.processlist WHERE user = %s", shop.name):
            shop(f"KILL {session}")
        with pytest.raises(Unavailable):
            list(log)
        assert source.position() == watcher.position


def test_a_snapshot_is_exactly_at_its_position_while_rows_arrive(shop):
    shop("CREATE TABLE t (n INT)")
    stop, writer = threading.Event(), shop.session()

    def write():
        while not stop.wait(0.0005):
            writer("INSERT INTO t VALUES (1)")

    thread, snapshots = threading.Thread(target=write), []
    thread.start()
    try:
        with opened(shop.url) as source:
            for _ in range(5):
                batches, count = source.snapshot(source.tables()[0], Reading()), 0
                try:
                    while True:
                        count += len(next(batches))
                except StopIteration as end:
                    snapshots.append((count, end.value))
    finally:
        stop.set()
        thread.join()
    for count, position in snapshots:
        watcher = Watcher(shop.url)
        watcher.position = position
        assert [(count + len(watcher.changes()),)] == shop("SELECT count(*) FROM t")


@pytest.mark.parametrize("seed", seeds(20))
def test_gtid_sets_agree_with_sets_of_numbers(seed):
    rng, gtids, model = random.Random(seed), Gtids(), set()
    for _ in range(60):
        before = Gtids(str(gtids))
        transaction = (bytes([rng.randrange(2)]) * 16, rng.choice(["", "tag"])), rng.randint(1, 12)
        new = transaction not in model
        assert (transaction not in gtids, gtids.add(*transaction)) == (new, new)
        model.add(transaction)
        assert (gtids.count(), before <= gtids, gtids <= before) == (len(model), True, not new)


def recorded(shop, monkeypatch):
    """A watcher, and the packets of its log, which a later reading gets in place of the server's."""
    shop("CREATE TABLE t (id INT PRIMARY KEY, v VARCHAR(9), j JSON, d DECIMAL(20,5), e ENUM('a'), w TIME)")
    watcher, packets, real = Watcher(shop.url), [], Connection.packets
    shop(
        """INSERT INTO t VALUES
        (1, 'a', JSON_OBJECT('a', JSON_ARRAY(1.5, REPEAT('x', 40), NOW())), 1, 'a', NOW());
        SET binlog_row_value_options = PARTIAL_JSON; UPDATE t SET j = JSON_SET(j, '$.a[1]', 2);
        ALTER TABLE t CHANGE v w2 VARCHAR(10), ADD x INT, DROP e; SET binlog_transaction_compression = ON;
        BEGIN; UPDATE t SET x = 1; SAVEPOINT a; DELETE FROM t; COMMIT"""
    )

    def recording(*arguments):
        for some in real(*arguments):
            packets.extend(some)
            yield some

    monkeypatch.setattr(Connection, "packets", recording)
    start = watcher.position
    watcher.events()
    watcher.position = start
    return watcher, packets


def replay(source, watcher, packets, monkeypatch):
    monkeypatch.setattr(Connection, "packets", lambda *_: iter([packets]))
    for event in source.log(watcher.tables, watcher.position):
        if isinstance(event, Rows):
            event.decoder(event.items, Reading())


def test_a_flipped_bit_fails_the_checksum(shop, monkeypatch):
    watcher, packets = recorded(shop, monkeypatch)
    damaged = [it[:-9] + bytes([it[-9] ^ 1]) + it[-8:] if it[5] == 30 else it for it in packets]
    with opened(shop.url) as source, pytest.raises(Corrupt, match=r"binlog\.\d+:\d+ is damaged"):
        replay(source, watcher, damaged, monkeypatch)


@pytest.mark.parametrize("seed", seeds(1))
def test_a_damaged_log_without_checksums_gives_only_our_errors(shop, monkeypatch, seed):
    rng, failures = random.Random(seed), 0
    with shop.server.setting("binlog_checksum", "NONE"):
        watcher, packets = recorded(shop, monkeypatch)
    with opened(shop.url) as source:
        source.position()
        monkeypatch.setattr(Connection, "__init__", lambda *_, **__: None)
        monkeypatch.setattr(Connection, "__exit__", lambda *_: None)
        query = Connection.query
        monkeypatch.setattr(
            Connection, "query", lambda it, sql, *a, **k: sql[:3] == "SET" or query(it, sql, *a, **k)
        )
        for _ in range(300):
            damaged = [bytearray(packet) for packet in packets]
            for _ in range(rng.randint(1, 3)):
                (packet,) = rng.choices(damaged, list(map(len, damaged)))
                packet[rng.randrange(1, len(packet))] = rng.choice([0, 1, 255, rng.randrange(256)])
            try:
                replay(source, watcher, list(map(bytes, damaged)), monkeypatch)
            except LakehouseError:
                failures += 1
    assert failures > 50
