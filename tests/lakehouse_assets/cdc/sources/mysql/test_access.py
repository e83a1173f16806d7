"""Connecting, and the pre-flight check. Each fix that it names is run, and must end its finding."""

import pickle
import traceback

import pytest

from lakehouse_assets.cdc.sources.database import Wanted
from storage_core.errors import InvalidInput, Unavailable
from tests.support.mysql import PASSWORD, Shop, self_signed
from tests.support.source_logs import Watcher, loaded, opened
from tests.support.tools import free_port


def findings(url):
    with opened(url) as source:
        found = source.check_server()
        return found or [
            it for some in source.check_tables(list(map(Wanted, source.tables()))).values() for it in some
        ]


def mend(shop, finding):
    *statements, _ = finding.fix.removeprefix("Check the URL, or ").split(";")
    for statement in statements:
        shop(statement)
    shop("RESET PERSIST")


def test_the_documented_grants_are_enough(any_shop):
    any_shop("CREATE TABLE t (id INT PRIMARY KEY); CREATE VIEW v AS SELECT 1")
    assert findings(any_shop.url) == []
    assert [table.origin for table in Watcher(any_shop.url).tables] == [(any_shop.name, "", "t")]


@pytest.mark.parametrize(
    ("breaking", "named", "fatal"),
    [
        ("SET GLOBAL binlog_format = MIXED", "binlog_format is MIXED", True),
        ("SET GLOBAL binlog_row_image = MINIMAL", "binlog_row_image is MINIMAL", True),
        ("SET GLOBAL binlog_row_metadata = MINIMAL", "binlog_row_metadata is MINIMAL", True),
        ("SET GLOBAL binlog_order_commits = OFF", "binlog_order_commits is OFF", True),
        (
            "SET GLOBAL gtid_mode = ON_PERMISSIVE; SET GLOBAL gtid_mode = OFF_PERMISSIVE",
            "gtid_mode is OFF_P",
            True,
        ),
        ("SET GLOBAL binlog_expire_logs_seconds = 3600", "3,600 s", False),
        ("REVOKE REPLICATION SLAVE ON *.* FROM {db}", "lacks REPLICATION SLAVE.", True),
        ("REVOKE REPLICATION CLIENT ON *.* FROM {db}", "lacks REPLICATION CLIENT.", True),
        ("REVOKE SELECT ON {db}.* FROM {db}", "may not see it", True),
        ("REVOKE SELECT ON {db}.* FROM {db}; GRANT SELECT (id) ON t TO {db}", "may not read all of", True),
    ],
)
def test_each_finding_names_its_fix(any_shop, breaking, named, fatal):
    any_shop(f"CREATE TABLE t (id INT PRIMARY KEY, v INT); {breaking.format(db=any_shop.name)}")
    (finding,) = findings(any_shop.url)
    mend(any_shop, finding)
    assert named in finding.problem
    assert finding.fatal == fatal
    assert findings(any_shop.url) == []


def test_keys_are_found_as_innodb_finds_them(shop):
    shop(
        """CREATE TABLE a (x INT, y INT, z INT NOT NULL UNIQUE, PRIMARY KEY (y, x));
        CREATE TABLE b (x INT UNIQUE, y INT NOT NULL UNIQUE); CREATE TABLE c (x INT UNIQUE);
        CREATE TABLE d (x TEXT, PRIMARY KEY (x(5))); SET sql_generate_invisible_primary_key = ON;
        CREATE TABLE e (x INT); CREATE TABLE E (y INT PRIMARY KEY)"""
    )
    with shop.server.setting("show_gipk_in_create_table_and_information_schema", "OFF"):
        keys = {table.origin[2]: table.key for table in Watcher(shop.url).tables}
    assert keys == {"a": ("y", "x"), "b": ("y",), "c": (), "d": ("x",), "e": ("my_row_id",), "E": ("y",)}


def test_a_database_that_the_server_does_not_log(mysql):
    shop = Shop(mysql, "unlogged")
    shop("CREATE TABLE t (id INT PRIMARY KEY)")
    (finding,) = findings(shop.url)
    assert finding.fatal
    assert "binlog-ignore-db" in finding.fix


def test_server_wide_defaults_do_not_cut_a_load_short(shop):
    shop("CREATE TABLE t (id INT PRIMARY KEY, c CHAR(3)); INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    writer = shop.session()
    writer("BEGIN; INSERT INTO t VALUES (3, 'c')")
    with (
        shop.server.setting("sql_select_limit", 1),
        shop.server.setting("sql_mode", "'PAD_CHAR_TO_FULL_LENGTH,ANSI_QUOTES,NO_BACKSLASH_ESCAPES'"),
        shop.server.setting("transaction_isolation", "'READ-UNCOMMITTED'"),
    ):
        assert loaded(shop.url).to_pydict() == {"id": [1, 2], "c": ["a", "b"]}
    writer("ROLLBACK")


@pytest.mark.parametrize(
    "query", ["", "ssl-mode=required", "ssl_ca={pem}", "ssl-mode=REQUIRED&ssl-cert={pem}"]
)
def test_each_tls_mode_connects(shop, query):
    shop(f"ALTER USER {shop.name} REQUIRE {'X509' if 'cert' in query else 'SSL'}")
    with opened(shop.server.url(shop.name, shop.name, query.format(pem=shop.server.pem))) as source:
        assert source.position() == pickle.loads(pickle.dumps(source)).position()


def test_a_password_without_tls(shop):
    shop(f"ALTER USER {shop.name} REQUIRE NONE")
    assert findings(shop.server.url(shop.name, shop.name, "ssl-mode=DISABLED")) == []


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("%40", "%41", InvalidInput, "Access denied"),
        ("{pem}", "{other}", InvalidInput, "CERTIFICATE_VERIFY_FAILED"),
        ("@127.0.0.1", "@localhost", InvalidInput, "CERTIFICATE_VERIFY_FAILED"),
        ("{pem}", "{other}.missing", InvalidInput, "cannot load"),
        ("VERIFY_IDENTITY&ssl-ca={pem}", "DISABLED", InvalidInput, "Access denied"),
        ("VERIFY_IDENTITY", "REQUIRED", InvalidInput, "would not use ssl-ca"),
        ("VERIFY_IDENTITY", "verify-full", InvalidInput, "Did you mean"),
        ("ssl-mode", "sslmode", InvalidInput, "Did you mean 'ssl-mode'"),
        ("?", "?connect-timeout=soon&", InvalidInput, "number of seconds"),
        ("@127.0.0.1", "@127.0.0.1:1,127.0.0.1", InvalidInput, "one host"),
        (":{port}", ":{closed}", Unavailable, "Can't connect"),
    ],
)
def test_a_failure_to_connect_says_why_and_shows_no_password(shop, tmp_path, old, new, error, message):
    other = self_signed(tmp_path) if "other" in new else None
    names = {"pem": shop.server.pem, "other": other, "port": shop.server.port, "closed": free_port()}
    with pytest.raises(error, match=message) as caught:
        findings(shop.url.replace(old.format(**names), new.format(**names)))
    shown = "".join(traceback.format_exception(caught.value))
    assert PASSWORD not in shown
    assert "w%23rd" not in shown
