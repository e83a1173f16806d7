"""MySQL into tables, from the URL on. The oracle is what PyMySQL reads from the server."""

import random
import time
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from pymysql import OperationalError

from lakehouse_assets import cdc
from lakehouse_assets.cdc import TableSpec
from lakehouse_assets.cdc.runners.databases import follower
from lakehouse_assets.cdc.sources.mysql import database, definitions
from lakehouse_assets.cdc.sources.mysql.columns import as_digits
from storage_core import Table
from storage_core.errors import InvalidInput
from tests.support.mirroring import survive_kills
from tests.support.mysql import PASSWORD, Shop, running
from tests.support.seeds import seeds


def sync(catalog, url, *names, **arguments):
    tables = {name: TableSpec() for name in names or ["t"]} | arguments.pop("tables", {})
    results = cdc.sync(catalog, url, "ods", tables, **arguments)
    assert [result.error for result in results.values() if result.error] == []
    return results


def rows(catalog, name="t", columns=None):
    return sorted(
        (tuple(row.values()) for row in catalog.table(f"ods.{name}").read(columns=columns).to_pylist()),
        key=repr,
    )


def assert_mirrored(catalog, shop, name="t"):
    columns = [column for column, *_ in shop(f"SHOW COLUMNS FROM {name}")]
    assert rows(catalog, name, columns) == sorted(shop(f"SELECT * FROM {name}"), key=repr)


def test_a_zero_date_in_a_required_column_is_null_from_the_load_and_from_the_log(catalog, shop):
    shop("SET sql_mode = ''; CREATE TABLE t (id INT PRIMARY KEY, d DATETIME NOT NULL)")
    for key in (1, 2):
        shop(f"INSERT INTO t VALUES ({key}, '0000-00-00 00:00:00')")
        sync(catalog, shop.url)
    assert rows(catalog, columns=["id", "d", "d__text"]) == [
        (it, None, "0000-00-00 00:00:00") for it in (1, 2)
    ]
    shop("UPDATE t SET d = '2020-01-01' WHERE id = 1; DELETE FROM t WHERE id = 2")
    sync(catalog, shop.url)
    assert rows(catalog) == [(1, datetime(2020, 1, 1), None)]


def test_a_wide_decimal_is_a_number_except_in_a_key_or_where_the_table_has_it_as_text(
    catalog, shop, monkeypatch
):
    shop(
        f"CREATE TABLE t (id DECIMAL(65,0) PRIMARY KEY, v DECIMAL(40,1)); INSERT INTO t VALUES ({10**50}, 9)"
    )
    with monkeypatch.context() as patch:  # as such a table was first stored
        patch.setattr(definitions, "as_digits", lambda columns, _: as_digits(columns, ["id", "v"]))
        sync(catalog, shop.url)
    shop("INSERT INTO t VALUES (2, 10)")
    assert sync(catalog, shop.url)["t"].warnings == ()
    assert not cdc.poll(catalog, shop.url, "ods", {"t": TableSpec()})
    shop("ALTER TABLE t ADD n INT DEFAULT 1")
    sync(catalog, shop.url)
    assert rows(catalog) == [(str(10**50), "9.0", 1), ("2", "10.0", 1)]
    sync(catalog, shop.url, reload=["t"])
    shop("UPDATE t SET v = v + 0.5")
    sync(catalog, shop.url)
    assert rows(catalog) == [(str(10**50), Decimal("9.5"), 1), ("2", Decimal("10.5"), 1)]


@pytest.mark.parametrize("engine", ["InnoDB", "MyISAM"])
def test_a_table_with_no_key_keeps_its_repeated_rows(catalog, shop, engine):
    shop(f"CREATE TABLE t (n INT, v JSON) ENGINE {engine}")
    shop("INSERT INTO t VALUES (1, '[1]'), (1, '[1]'), (2, NULL)")
    for statements in (
        "DO 0",
        "INSERT INTO t SELECT * FROM t",
        "DELETE FROM t LIMIT 1; UPDATE t SET n = 2 LIMIT 2",
    ):
        shop(statements)
        assert sync(catalog, shop.url)["t"].warnings == ()
        assert_mirrored(catalog, shop)


def test_a_table_with_no_key_and_no_snapshots_is_not_loaded_while_it_is_written(catalog, shop, monkeypatch):
    shop("CREATE TABLE t (n INT) ENGINE MyISAM")
    select = database.select

    def written(*arguments):
        monkeypatch.undo()
        shop("INSERT INTO t VALUES (1)")
        return select(*arguments)

    monkeypatch.setattr(database, "select", written)
    assert "quieter time" in str(cdc.sync(catalog, shop.url, "ods", {"t": TableSpec()})["t"].error)
    sync(catalog, shop.url)
    assert_mirrored(catalog, shop)


def test_a_key_is_widened_with_its_tags_kept(catalog, shop):
    shop("CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (7, 0)")
    sync(catalog, shop.url)
    catalog.table("ods.t").create_tag("before")
    for kind, key in (("INT UNSIGNED", 2**31), ("BIGINT", 2**40), ("BIGINT UNSIGNED", 2**64 - 1)):
        shop(f"ALTER TABLE t MODIFY id {kind}; INSERT INTO t VALUES ({key}, 0); UPDATE t SET v = v + 1")
        sync(catalog, shop.url)
        assert sorted(rows(catalog)) == shop("SELECT * FROM t ORDER BY id")
    assert catalog.table("ods.t").read(tag="before").to_pylist() == [{"id": 7, "v": 0}]


@pytest.mark.parametrize("kind", ["CHAR(3)", "VARCHAR(3)"])
def test_keys_that_a_collation_makes_equal_leave_one_row(catalog, shop, kind):
    shop(f"CREATE TABLE t (k {kind} COLLATE utf8mb4_general_ci PRIMARY KEY, v INT)")
    shop("INSERT INTO t VALUES ('a', 0)")
    sync(catalog, shop.url)
    for statements in (
        "REPLACE INTO t VALUES ('A ', 1)",
        "INSERT INTO t VALUES ('á', 2) ON DUPLICATE KEY UPDATE k = 'á  ', v = 2",
        "SET sql_mode = PAD_CHAR_TO_FULL_LENGTH; UPDATE t SET v = 3; INSERT INTO t VALUES ('b', 1)",
        "DELETE FROM t WHERE k = 'A'",
    ):
        shop(f"{statements}; SET sql_mode = DEFAULT")
        sync(catalog, shop.url)
        assert_mirrored(catalog, shop)


def test_a_zero_date_in_a_key_stops_the_table_unless_it_is_declared_text(catalog, shop):
    shop("SET sql_mode = ''; CREATE TABLE t (d DATE PRIMARY KEY); INSERT INTO t VALUES (0), ('2020-00-00')")
    tables = {"t": TableSpec(), "text": TableSpec(source="t", columns={"d": "STRING"})}
    results = cdc.sync(catalog, shop.url, "ods", tables)
    assert "'d' is part of the primary key" in str(results["t"].error)
    assert rows(catalog, "text") == [("0000-00-00",), ("2020-00-00",)]


def test_an_unsigned_key_at_its_maximum(catalog, shop):
    shop(f"CREATE TABLE t (id SERIAL PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1), ({2**64 - 1}, 1)")
    sync(catalog, f"{shop.url}&chunk_rows=1")
    shop("UPDATE t SET v = 2 WHERE id > 1")
    sync(catalog, shop.url)
    assert rows(catalog) == [(Decimal(1), 1), (Decimal(2**64 - 1), 2)]


def test_an_updated_key_leaves_no_old_row_even_if_only_its_case_changed(catalog, shop):
    shop("CREATE TABLE t (ID VARCHAR(5) PRIMARY KEY, UserName BINARY(2))")
    shop("INSERT INTO t VALUES ('a', 1), ('b', 2)")
    sync(catalog, shop.url)
    shop("UPDATE t SET id = IF(id = 'a', 'A', 'c')")
    sync(catalog, shop.url)
    assert catalog.table("ods.t").read().sort_by("ID").to_pydict() == {
        "ID": ["A", "c"],
        "UserName": [b"1\0", b"2\0"],
    }


def test_times_depend_on_neither_the_servers_zone_nor_ours(catalog, shop, monkeypatch):
    shop("CREATE TABLE t (id INT PRIMARY KEY, instant TIMESTAMP, wall DATETIME)")
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "America/Los_Angeles")
        time.tzset()
        for key in (1, 2):
            shop(f"INSERT INTO t VALUES ({key}, '2024-01-01 08:00', '2024-01-01 08:00')")
            sync(catalog, shop.url)
    time.tzset()
    assert rows(catalog) == [
        (key, datetime(2024, 1, 1, tzinfo=UTC), datetime(2024, 1, 1, 8)) for key in (1, 2)
    ]


def test_ddl_that_needs_no_load(catalog, any_shop):
    any_shop("CREATE TABLE t (id INT PRIMARY KEY, a INT, b TEXT, c INT); INSERT INTO t VALUES (1, 1, 'b', 1)")
    sync(catalog, any_shop.url)
    for statements in (
        "ALTER TABLE t ADD d DECIMAL(5,2)",
        "ALTER TABLE t CHANGE a wide BIGINT; INSERT INTO t VALUES (2, 1e12, 'b', 2, 1.5)",
        "ALTER TABLE t RENAME COLUMN b TO c, RENAME COLUMN c TO b",
        "ALTER TABLE t DROP b, ADD b DATE; INSERT INTO t (id, b) VALUES (3, '2024-01-01')",
        "ALTER TABLE t DROP d; ALTER TABLE t ADD d DECIMAL(5,2)",
        "INSERT INTO t (id) VALUES (4); TRUNCATE t; INSERT INTO t (id) VALUES (5)",
    ):
        any_shop(statements)
        assert cdc.poll(catalog, any_shop.url, "ods", {"t": TableSpec()})
        assert sync(catalog, any_shop.url)["t"].warnings == (), statements
        assert not cdc.poll(catalog, any_shop.url, "ods", {"t": TableSpec()})
        assert_mirrored(catalog, any_shop)


@pytest.mark.parametrize(
    "statements",
    [
        "ALTER TABLE t ADD n INT NOT NULL DEFAULT 7",
        "ALTER TABLE t MODIFY v DECIMAL(5,1); ALTER TABLE t MODIFY v DECIMAL(5,2)",
        "SET binlog_row_image = MINIMAL; UPDATE t SET v = 2",
        "CREATE TABLE u LIKE t; INSERT INTO u VALUES (5, 5); RENAME TABLE t TO old, u TO t",
        "SET sql_log_bin = 0; ALTER TABLE t RENAME COLUMN v TO w",
    ],
)
def test_changes_that_the_log_lacks_are_loaded(catalog, shop, statements):
    shop("CREATE TABLE t (id INT PRIMARY KEY, v DECIMAL(5,2)); INSERT INTO t VALUES (1, 1.25)")
    sync(catalog, shop.url)
    shop(statements)
    assert "Loaded again" in sync(catalog, shop.url)["t"].warnings[0]
    assert_mirrored(catalog, shop)


def test_a_column_of_another_type_is_replaced(catalog, shop):
    shop("CREATE TABLE t (id INT PRIMARY KEY, v INT); CREATE TABLE u LIKE t; INSERT INTO t VALUES (1, 1)")
    sync(catalog, shop.url, "t", "u")
    shop("ALTER TABLE t MODIFY v TEXT; INSERT INTO u VALUES (1, 1)")
    sync(catalog, shop.url, "t", "u")
    assert (rows(catalog), rows(catalog, "u")) == ([(1, "1")], [(1, 1)])


def test_two_syncs_that_rename_a_column_at_once(catalog, shop, monkeypatch):
    shop("CREATE TABLE t (id INT PRIMARY KEY, a INT); INSERT INTO t VALUES (1, 7)")
    sync(catalog, shop.url)
    shop("ALTER TABLE t RENAME COLUMN a TO b")
    alter = Table.alter

    def after_the_other(table, **changes):
        monkeypatch.undo()
        alter(table, **changes)
        return alter(table, **changes)

    monkeypatch.setattr(Table, "alter", after_the_other)
    sync(catalog, shop.url)
    assert catalog.table("ods.t").read().to_pylist() == [{"id": 1, "b": 7}]


def test_a_purged_position_is_a_loud_error_with_a_way_to_reload(catalog, shop):
    shop("CREATE TABLE t (id INT PRIMARY KEY)")
    sync(catalog, shop.url)
    shop("INSERT INTO t VALUES (1)")
    shop.server.purge()
    error = str(cdc.sync(catalog, shop.url, "ods", {"t": TableSpec()})["t"].error)
    assert "purged" in error
    assert "--reload t" in error
    sync(catalog, shop.url, reload=["t"])
    assert rows(catalog) == [(1,)]


def test_a_server_that_is_not_ready_is_refused_before_any_table_is_made(catalog, shop):
    shop("CREATE TABLE t (id INT PRIMARY KEY)")
    with (
        shop.server.setting("binlog_row_metadata", "MINIMAL"),
        pytest.raises(InvalidInput, match="SET PERSIST"),
    ):
        sync(catalog, shop.url)
    assert not catalog.has_table("ods.t")


def test_same_named_tables_of_two_databases_apart_and_merged(catalog, shop, tmp_path):
    other = Shop(shop.server)
    shop(f"GRANT SELECT ON {other.name}.* TO {shop.name}")
    tables = {"t": TableSpec(source=f"{shop.name}.t"), "u": TableSpec(source=f"{other.name}.t")}
    tables["merged"] = TableSpec(source="shop*.t", exclude_columns=["secret"])
    for at, each in enumerate((shop, other)):
        each(f"CREATE TABLE t (id INT PRIMARY KEY, secret TEXT); INSERT INTO t VALUES ({at}, 'x')")
    sync(catalog, url := shop.server.url(shop.name, ""), tables=tables)
    other("UPDATE t SET id = 5")
    sync(catalog, url, tables=tables)
    assert [rows(catalog, name) for name in tables] == [[(0, "x")], [(5, "x")], [(0,), (5,)]]
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert PASSWORD[:8].encode() not in stored


def test_a_following_sync_outlives_its_connections_and_finds_new_tables(catalog, shop, monkeypatch):
    monkeypatch.setattr(follower, "SURVEY_SECONDS", 0.1)
    shop("CREATE TABLE t (id INT PRIMARY KEY)")
    with closing(
        cdc.follow(catalog, shop.url, "ods", {}, discover=True, interval=timedelta(seconds=0.05))
    ) as rounds:

        def until(name, expected):
            while not (catalog.has_table(f"ods.{name}") and rows(catalog, name) == expected):
                assert not any(result.error for result in next(rounds).values())

        for key in range(3):
            shop(f"DELETE FROM t; INSERT INTO t VALUES ({key})")
            until("t", [(key,)])
            for (session,) in shop(
                "SELECT id FROM information_schema.processlist WHERE user = %s", shop.name
            ):
                with suppress(OperationalError):  # it has just ended
                    shop(f"KILL {session}")
        shop("CREATE TABLE u (PRIMARY KEY (id)) SELECT * FROM t; INSERT INTO t VALUES (3)")
        until("u", [(2,)])
        until("t", [(2,), (3,)])


def test_reconciliation_repairs_what_was_kept_out_of_the_log(catalog, shop8):
    shop8("CREATE TABLE t (code VARCHAR(5) PRIMARY KEY, n INT, j JSON, f FLOAT)")
    sync(catalog, shop8.url)
    shop8("INSERT INTO t VALUES ('a', 1, 'null', 1), ('b', 2, NULL, 2), ('c', 3, '[1e15]', 3.14)")
    shop8("SET sql_log_bin = 0; DELETE FROM t WHERE n = 1; UPDATE t SET n = 9 WHERE n = 2")
    cdc.reconcile(catalog, shop8.url, "ods", {"t": TableSpec()}, repair=True)
    assert rows(catalog) == [("b", 9, None, 2.0), ("c", 3, "[1e15]", 3.140000104904175)]


def test_a_load_on_spark(catalog, shop, spark):
    shop("CREATE TABLE t (id INT PRIMARY KEY, v TEXT); INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, NULL)")
    assert (
        sync(catalog, f"{shop.url}&chunk_rows=2", engine="spark", spark=lambda: spark)["t"].engine == "spark"
    )
    assert_mirrored(catalog, shop)


def test_a_sync_moves_to_a_promoted_replica(catalog, mysql8, tmp_path_factory):
    folders = tmp_path_factory.mktemp("primary"), tmp_path_factory.mktemp("replica")
    folding = "--lower-case-table-names=1"
    with running(8, folders[0], folding) as primary, running(8, folders[1], folding) as replica:
        replica.root(
            f"""CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_USER = 'root',
            SOURCE_PORT = {primary.port}, SOURCE_AUTO_POSITION = 1; START REPLICA"""
        )

        def replicate():
            replica.root(
                "START REPLICA; SELECT WAIT_FOR_EXECUTED_GTID_SET(%s, 60)",
                primary.root("SELECT @@gtid_executed")[0][0],
            )

        shop = Shop(primary)
        shop("CREATE TABLE T (id INT PRIMARY KEY); INSERT INTO T VALUES (1)")
        sync(catalog, shop.url)
        replicate()
        replica.root("STOP REPLICA")
        shop("TRUNCATE T; INSERT INTO T VALUES (2)")
        sync(catalog, shop.url)

        promoted = replica.url(shop.name, shop.name)
        assert "replica that is behind" in str(
            cdc.sync(catalog, promoted, "ods", {"t": TableSpec()})["t"].error
        )
        shop("INSERT INTO T VALUES (3)")
        replicate()
        replica.root(f"STOP REPLICA; INSERT INTO {shop.name}.T VALUES (4)")
        assert sync(catalog, promoted)["t"].rows == 2
        assert rows(catalog) == [(2,), (3,), (4,)]

        shop("INSERT INTO T VALUES (5); INSERT INTO T VALUES (6)")  # on the old primary, which lacks 4
        assert "failover" in str(sync(catalog, shop.url)["t"].warnings)
    assert rows(catalog) == [(2,), (3,), (5,), (6,)]


class Workload:
    """Transactions of every sort on three tables, and now and then some DDL."""

    def __init__(self, shop, seed):
        self.shop, self.rng, self.extras, self.serial = shop, random.Random(seed), [], 0
        shop(
            """CREATE TABLE orders (id INT PRIMARY KEY, n INT, price DECIMAL(12,2), note JSON,
                at DATETIME(3));
            CREATE TABLE items (code VARCHAR(9) CHARSET latin1, line INT, n INT, PRIMARY KEY (code, line))
                PARTITION BY HASH (line) PARTITIONS 3;
            CREATE TABLE visits (n INT)"""
        )
        for _ in range(400):
            shop(self.order(), *self.order_values())
            shop("REPLACE INTO items VALUES (%s, %s, 0)", self.code(), self.rng.randrange(60))

    def code(self):
        return self.rng.choice("aAbBéÉzZ") + self.rng.choice(["", "x", "X"])

    def order(self):
        return "REPLACE INTO orders (id, n, price, note, at) VALUES (%s, 0, %s, JSON_ARRAY(%s, 1), NOW(3))"

    def order_values(self):
        return self.rng.randrange(600), Decimal(self.rng.randrange(-9999, 9999)) / 100, "x" * 40

    def change(self):
        rng = self.rng
        key, line, extra = rng.randrange(600), rng.randrange(60), rng.choice([*self.extras, "n"])
        self.shop(*rng.choice([
            (self.order(), *self.order_values()),
            (self.order(), *self.order_values()),
            (f"UPDATE orders SET {extra} = {rng.randrange(99)} WHERE id BETWEEN {key} AND {key + 9}",),
            (f"UPDATE orders SET note = JSON_SET(note, '$[1]', {line}) WHERE id = {key}",),
            (f"UPDATE IGNORE orders SET id = {rng.randrange(600)} WHERE id = {key}",),
            (f"DELETE FROM orders WHERE id = {key}",),
            ("REPLACE INTO items VALUES (%s, %s, %s)", self.code(), line, key),
            ("UPDATE IGNORE items SET code = %s, line = line DIV 2 WHERE line = %s", self.code(), line),
            ("DELETE FROM items WHERE code = %s AND line = %s", self.code(), line),
            (f"INSERT INTO visits VALUES ({line % 3})",),
        ]))  # fmt: skip

    def transaction(self):
        xid, self.serial = f"'{self.shop.name}-{self.serial}'", self.serial + 1
        begin, end = self.rng.choice([
            *[("BEGIN", "COMMIT")] * 4,
            ("BEGIN", "ROLLBACK"),
            (f"XA START {xid}", f"XA END {xid}; XA PREPARE {xid}; XA COMMIT {xid}"),
            (f"XA START {xid}", f"XA END {xid}; XA PREPARE {xid}; XA ROLLBACK {xid}"),
        ])  # fmt: skip
        self.shop(begin)
        for _ in range(self.rng.randint(1, 6)):
            self.change()
        self.shop(end)

    def ddl(self):
        rng, new = self.rng, f"c{self.serial}"
        (what,) = rng.choices(["add", "default", "rename", "widen", "drop", "other"], [5, 1, 3, 2, 3, 6])
        if what == "other":
            self.shop(rng.choice([
                "FLUSH BINARY LOGS",
                "TRUNCATE items",
                "ALTER TABLE items TRUNCATE PARTITION p1",
                f"SET binlog_transaction_compression = {rng.randrange(2)}",
                f"SET binlog_row_value_options = '{rng.choice(['', 'PARTIAL_JSON'])}'",
            ]))  # fmt: skip
        elif what in ("add", "default") or not self.extras:
            self.shop(f"ALTER TABLE orders ADD {new} SMALLINT {'DEFAULT 7' * (what == 'default')} AFTER n")
            self.extras.append(new)
        else:
            old = self.extras.pop(rng.randrange(len(self.extras)))
            clause = {"rename": f"RENAME COLUMN {old} TO {new}", "widen": f"CHANGE {old} {new} BIGINT"}
            self.shop(f"ALTER TABLE orders {clause.get(what, f'DROP {old}')}")
            self.extras += [new] * (what != "drop")

    def step(self):
        self.transaction()
        if self.rng.random() < 0.015:
            self.ddl()


@pytest.mark.parametrize("seed", seeds(1))
def test_tables_equal_the_source_after_a_workload_during_which_the_sync_is_killed(catalog, any_shop, seed):
    workload = Workload(any_shop, f"{seed} {any_shop.server.version}")
    tables = {"orders": TableSpec(), "items": TableSpec(), "visits": TableSpec(append_only=True)}
    survive_kills(catalog, f"{any_shop.url}&chunk_rows=120&connections=3", tables, workload.step, seed=seed)
    for name in tables:
        assert_mirrored(catalog, any_shop, name)
