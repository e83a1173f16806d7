"""The tables in which gh-ost and pt-online-schema-change rebuild another."""

import json

import pytest

from lakehouse_assets import cdc
from lakehouse_assets.cdc import Discover, TableSpec
from lakehouse_assets.cdc.changes import working_copies

USERS = {"users": TableSpec(exclude_columns=["card"])}
COPIES = ["_users_gho", "_users_ghc", "_users_del", "_users_20240101120000_del", "__users_new", "_users_old"]


def discovered(catalog, source, tables, discover=True):
    results = cdc.sync(catalog, source, "ods", tables, discover=discover)
    assert [it.error for it in results.values() if it.error] == []
    return sorted(name.removeprefix("ods.") for name in catalog.tables("ods"))


def test_a_migration_keeps_the_mirror_right_and_its_exclusions_in_force(catalog, shop):
    shop("CREATE TABLE users (id INT PRIMARY KEY, card TEXT); INSERT INTO users VALUES (1, 'card-4111')")
    for statements in (
        "CREATE TABLE _users_new LIKE users; ALTER TABLE _users_new ADD n INT DEFAULT 7",
        "INSERT INTO users VALUES (2, 'card-4111'); INSERT INTO _users_new (id, card) SELECT * FROM users",
        "RENAME TABLE users TO _users_old, _users_new TO users; INSERT INTO users VALUES (3, 'card-4111', 8)",
    ):
        shop(statements)
        assert discovered(catalog, shop.url, USERS) == ["users"]
    assert catalog.table("ods.users").read().sort_by("id").to_pydict() == {"id": [1, 2, 3], "n": [7, 7, 8]}


def test_a_table_of_such_a_name_is_taken_if_it_has_no_original_or_is_asked_for(catalog, shop, caplog):
    working_copies.report.cache_clear()
    taken = ["_asked_old", "_notes_new", "asked", "orders", "orders_new"]
    for name in [*taken, "_orders_new", "_hidden_old"]:
        shop(f"CREATE TABLE {name} (id INT PRIMARY KEY)")
    assert discovered(catalog, shop.url, {}, Discover(include=["*", "_asked_old"], exclude="hidden")) == taken
    assert f"{shop.name}._orders_new is left out" in caplog.text


@pytest.mark.parametrize(
    "message",
    [
        lambda table, row: {"op": "c", "after": row, "source": {"db": "shop", "table": table, "ts_ms": 1}},
        lambda table, row: {"type": "insert", "database": "shop", "table": table, "ts": 1, "data": row},
        lambda table, row: {
            "type": "INSERT",
            "database": "shop",
            "table": table,
            "isDdl": False,
            "data": [row],
        },
    ],
    ids=["debezium", "maxwell", "canal"],
)
def test_messages_of_working_copies_make_no_table(catalog, tmp_path, message):
    (folder := tmp_path / "in").mkdir()
    lines = [json.dumps(message(name, {"id": "1", "card": "4111"})) for name in [*COPIES, "users", "old"]]
    (folder / "1.jsonl").write_text("\n".join(lines) + "\n")
    tables = {"users": TableSpec(primary_key="id", exclude_columns=["card"])}
    assert discovered(catalog, folder, tables, Discover(like=TableSpec(primary_key="id"))) == ["old", "users"]
