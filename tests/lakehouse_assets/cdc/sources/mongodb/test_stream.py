"""What the change stream says, and the checks before it."""

import traceback
from contextlib import closing

import pytest
from pymongo import MongoClient

from lakehouse_assets.cdc.sources.database import Boundary, PositionLost, Reading, Rows, Stale, Wanted
from storage_core.errors import InvalidInput, Unavailable
from tests.support.mongodb import initiate, started
from tests.support.mysql import PASSWORD, self_signed
from tests.support.source_logs import Watcher, opened
from tests.support.tools import free_port


def watching(shop, url, *, images=False):
    shop.create_collection("t", changeStreamPreAndPostImages={"enabled": images})
    return Watcher(url)


def test_inserts_updates_replacements_and_deletes(shop, url):
    watcher = watching(shop, url)
    shop.t.insert_many([{"_id": 1, "v": "a"}, {"_id": 2, "v": "b"}])
    shop.other.insert_one({"_id": 1})
    shop.t.update_one({"_id": 1}, {"$unset": {"v": 1}, "$set": {"n": 5}})
    shop.t.replace_one({"_id": 2}, {"v": "c"})
    shop.t.delete_one({"_id": 2})
    assert watcher.changes() == [
        ("+I", 1, "a", None), ("+I", 2, "b", None), ("+U", 1, None, 5), ("+U", 2, "c", None),
        ("-D", 2, None, None),
    ]  # fmt: skip
    assert watcher.changes() == []


@pytest.mark.parametrize("images", [False, True])
def test_an_update_whose_document_is_deleted_later_gives_no_empty_row(shop, url, images):
    watcher = watching(shop, url, images=images)
    shop.t.insert_one({"_id": 1, "v": "a"})
    with shop.client.start_session() as session, session.start_transaction():
        shop.t.update_one({"_id": 1}, {"$set": {"v": "b"}}, session=session)
        shop.t.delete_one({"_id": 1}, session=session)
    assert watcher.changes() == [("+I", 1, "a"), *[("+U", 1, "b")] * images, ("-D", 1, None)]


def test_an_update_from_before_images_were_kept_is_looked_up(shop, url):
    start = watching(shop, url).position
    shop.t.insert_one({"_id": 1, "v": "a"})
    shop.t.update_one({"_id": 1}, {"$set": {"v": "b"}})
    shop.command("collMod", "t", changeStreamPreAndPostImages={"enabled": True})
    watcher = Watcher(url)
    watcher.position = start
    assert watcher.changes() == [("+I", 1, "a"), ("+U", 1, "b")]


def test_no_position_lies_inside_a_transaction_of_many_batches(shop, url):
    watcher = watching(shop, url)
    with shop.client.start_session() as session, session.start_transaction():
        shop.t.insert_many([{"_id": n, "v": "x" * 1500} for n in range(12_000)], session=session)
    with opened(url) as source, closing(source.log(watcher.tables, watcher.position)) as log:
        while isinstance(next(log), Boundary):
            pass
        assert all(isinstance(next(log), Rows) for _ in range(11_999))
        assert isinstance(next(log), Boundary)


def test_an_update_of_a_document_near_the_size_limit(shop, url):
    shop.t.insert_one({"_id": 1})
    watcher = Watcher(url)
    shop.t.update_one({"_id": 1}, {"$set": {"v": "x" * 12_000_000}})
    assert [len(value) for *_, value in watcher.changes()] == [12_000_000]


def test_the_position_moves_on_while_the_collections_are_idle(mongodb, shop, url):
    watcher = watching(shop, url)
    start = watcher.position
    mongodb.root.elsewhere.t.insert_one({})
    assert watcher.events() == []
    assert watcher.position > start


@pytest.mark.parametrize("how", ["drop", "rename", "replace", "drop the database"])
def test_a_collection_that_is_dropped_or_renamed_is_stale_and_the_stream_goes_on(shop, url, how):
    watcher = watching(shop, url)
    shop.other.insert_one({})
    {
        "drop": shop.t.drop,
        "rename": lambda: shop.t.rename("old"),
        "replace": lambda: shop.other.aggregate([{"$out": "t"}]),
        "drop the database": lambda: shop.client.drop_database(shop),
    }[how]()
    shop.t.insert_one({"_id": 1})
    assert [(type(event), event.origin[2]) for event in watcher.events()] == [(Stale, "t"), (Rows, "t")]


def test_a_snapshot_is_exactly_at_its_position(shop, url):
    shop.t.insert_many([{"_id": n} for n in range(1500)])
    watcher = Watcher(url)
    with opened(url) as source:
        batches = source.snapshot(watcher.tables[0], Reading())
        count = len(next(batches))
        shop.t.insert_one({"_id": 5000})
        count += len(next(batches))
        with pytest.raises(StopIteration) as end:
            next(batches)
    watcher.position = end.value.value
    assert (count, watcher.changes()) == (1500, [("+I", 5000)])


def test_a_position_that_the_oplog_has_dropped_is_lost(tmp_path, mongodb):
    port = free_port()
    options = ["--replSet", "rs0", "--oplogSize", "1", "--syncdelay", "1"]
    with (
        started("mongod", tmp_path, port, *options),
        MongoClient(port=port, host="127.0.0.1", directConnection=True) as root,
    ):
        initiate(root, port)
        root.shop.t.insert_one({})
        watcher = Watcher(f"mongodb://127.0.0.1:{port}/shop")
        first = root.local.oplog.rs.find_one()["ts"]
        while root.local.oplog.rs.find_one()["ts"].time <= max(first.time, int(watcher.position[:20]) >> 32):
            root.shop.other.insert_one({"v": "x" * 500_000})
            root.admin.command("fsync")
        with pytest.raises(PositionLost, match="oplog"):
            watcher.events()
        with opened(watcher.url) as source, pytest.raises(PositionLost, match="oplog"):
            source.check_position(watcher.position)


def test_a_server_without_a_replica_set_is_told_how_to_get_one(tmp_path, mongodb):
    port = free_port()
    with started("mongod", tmp_path, port), opened(f"mongodb://127.0.0.1:{port}/shop") as source:
        (finding,) = source.check_server()
    assert "--replSet" in finding.fix


def test_a_missing_role_is_named_with_its_grant(mongodb, shop, url):
    with opened(url) as source:
        assert source.check_server() == []
    with opened(mongodb.url(shop.name, "")) as source:
        (finding,) = source.check_server()
        role = '{"role": "readAnyDatabase", "db": "admin"}'
        assert finding.fix == f'db.getSiblingDB("admin").grantRolesToUser("{shop.name}", [{role}])'
        mongodb.root.admin.command("grantRolesToUser", shop.name, roles=["readAnyDatabase"])
        assert source.check_server() == []


def test_views_are_no_tables_and_time_series_are_refused(shop, url):
    shop.create_collection("series", timeseries={"timeField": "at"})
    shop.create_collection("view", viewOn="t", pipeline=[])
    with opened(url) as source:
        (table,) = source.tables()
        assert "time series" in source.check_tables([Wanted(table)])[table.origin][0].problem


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("%40", "%41", InvalidInput, "Authentication failed"),
        ("&authSource=admin", "", InvalidInput, "authSource=admin"),
        ("{pem}", "{other}&serverSelectionTimeoutMS=400", InvalidInput, "CERTIFICATE_VERIFY_FAILED"),
        ("{pem}", "{pem}.missing", InvalidInput, "missing"),
        ("tlsCAFile", "tlsCAFlie", InvalidInput, "Did you mean 'tlscafile'"),
        ("tls=true", "tls=maybe", InvalidInput, "tls"),
        ("tls=true", "readConcernLevel=local", InvalidInput, "no option"),
        (":{port}/{db}?", ":{closed}/{db}?serverSelectionTimeoutMS=100&", Unavailable, "refused"),
    ],
)
def test_a_failure_to_connect_says_why_and_shows_no_password(
    mongodb, shop, url, tmp_path, old, new, error, message
):
    other = self_signed(tmp_path) if "other" in new else None
    names = {"pem": mongodb.pem, "other": other, "port": mongodb.port, "closed": free_port(), "db": shop.name}
    with pytest.raises(error, match=message) as caught:
        Watcher(url.replace(old.format(**names), new.format(**names)))
    shown = "".join(traceback.format_exception(caught.value))
    assert PASSWORD not in shown
    assert "w%23rd" not in shown
