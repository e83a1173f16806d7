"""The Iceberg REST catalog, and the token that only reads."""

import pytest
from pyiceberg import exceptions
from pyiceberg.catalog import load_catalog

from storage_core import Catalog, InvalidInput, LakehouseError
from storage_core.catalog.server import routes
from tests.support.iceberg import assert_same
from tests.support.rest import TOKEN
from tests.support.tables import data

READ_TOKEN = "a-token-that-only-reads"


@pytest.fixture
def table(catalog):
    table = catalog.create_table("shop.orders", "id INT, status STRING", primary_key=["id"])
    table.write(data(id=[1, 2], status=["new", "new"]))
    return table


@pytest.fixture
def server(serve):
    return serve(read_token=READ_TOKEN)


def client(server, token=READ_TOKEN):
    return load_catalog("lake", type="rest", uri=f"{server.url}/iceberg", token=token)


def test_loading_a_table_gives_its_latest_commit(server, table):
    lake = client(server)
    first = lake.load_table("shop.orders")
    assert lake.load_table("shop.orders").metadata_location == first.metadata_location
    table.write(data(id=[1, 2], status=["paid", None], _row_kind=["+U", "-D"]))
    assert lake.load_table("shop.orders").scan().to_arrow().to_pylist() == [{"id": 1, "status": "paid"}]
    assert first.scan().to_arrow().num_rows == 2


def test_listing_and_what_is_missing(server, catalog, table):
    catalog.create_table("a b.c+d é", "a INT")
    lake = client(server, TOKEN)
    assert lake.list_namespaces() == [("a b",), ("shop",)]
    assert lake.list_namespaces("shop") == []
    assert lake.list_tables("shop") == [("shop", "orders")]
    assert lake.load_table(("a b", "c+d é")).schema().column_names == ["a"]
    assert [lake.table_exists(name) for name in ("shop.orders", "shop.no", "shop.orders.files")] == [1, 0, 0]
    assert [lake.namespace_exists(name) for name in ("shop", "no")] == [True, False]
    with pytest.raises(exceptions.NoSuchTableError, match=r"Did you mean 'shop\.orders'"):
        lake.load_table("shop.order")
    with pytest.raises(exceptions.NoSuchNamespaceError):
        lake.list_tables("no")


@pytest.mark.parametrize("token", [TOKEN, READ_TOKEN])
def test_a_write_is_refused_with_either_token(server, table, token):
    lake = client(server, token)
    for write in (
        lambda: lake.create_namespace("new"),
        lambda: lake.create_table("shop.new", table.schema),
        lambda: lake.drop_table("shop.orders"),
        lambda: lake.rename_table("shop.orders", "shop.new"),
        lambda: lake.load_table("shop.orders").transaction().set_properties(a="b").commit_transaction(),
    ):
        with pytest.raises(exceptions.ForbiddenError, match="can only be read"):
            write()
    assert_same(lake.load_table("shop.orders").scan().to_arrow(), table.read())


def test_a_table_with_no_view_says_why(server, catalog):
    catalog.create_table("db.t", "a INT", options={"file.format": "orc"})
    with pytest.raises(exceptions.BadRequestError, match=r"db\.t: .* orc files"):
        client(server).load_table("db.t")


def test_the_iceberg_catalog_needs_a_token_too(server, table):
    for credential in (None, "Bearer wrong"):
        reply = server.ask("GET", "/iceberg/v1/namespaces/shop/tables/orders", Authorization=credential)
        assert (reply.status, reply.body["error"]["type"]) == (401, "NotAuthorizedException")


def test_the_second_token_only_reads_in_paimons_protocol(server, table):
    reader = Catalog(server.url, token=READ_TOKEN)
    assert reader.table("shop.orders").count() == 2
    with pytest.raises(LakehouseError, match="can only read"):
        reader.table("shop.orders").write(data(id=[3]))
    for path, handlers in routes.ROUTES.items():
        named = path.format(
            database="shop", table="orders", id="x", version="1", tag="x", branch="x", name="x"
        )
        for method in handlers:
            reply = server.ask(method, named, {}, Authorization=f"Bearer {READ_TOKEN}")
            assert (reply.status == 403) == (method != "GET" and "list-by" not in path), (method, path)
    assert table.count() == 2


def test_with_only_the_second_token_nobody_writes(serve, table):
    server = serve(token=None, read_token=READ_TOKEN)
    assert server.ask("DELETE", "databases/shop/tables/orders").status == 401
    assert client(server).table_exists("shop.orders")


@pytest.mark.parametrize(("token", "why"), [(TOKEN, "the same"), ("short", "guessed")])
def test_a_second_token_that_protects_nothing_is_refused(serve, token, why):
    with pytest.raises(InvalidInput, match=why):
        serve(read_token=token)
