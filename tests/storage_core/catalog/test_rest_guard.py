"""What the server refuses."""

import json
import logging
import socket
import subprocess
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import fastavro
import pytest

from storage_core import Catalog, InvalidInput, Unavailable
from storage_core.catalog.server import guard, routes
from storage_core.catalog.server.listener import Settings
from storage_core.format.entries import IndexFile
from storage_core.format.snapshot import ListFile
from storage_core.history.manifest_writer import ManifestWriter
from storage_core.history.manifests import load_list
from tests.support.rest import TOKEN, prepared
from tests.support.tables import contents, data
from tests.support.tools import program

TABLE = "databases/d/tables/t"
COLUMNS = [{"id": 0, "name": "a", "type": "INT"}]


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def creation(database="d", table="new", fields=COLUMNS, **schema):
    return {"identifier": {"database": database, "object": table}, "schema": {"fields": fields, **schema}}


@pytest.fixture
def table(catalog):
    table = catalog.create_table("d.t", "a INT")
    table.write(data(a=[1]))
    return table


@pytest.mark.parametrize(
    "credential", [None, "Bearer", "Bearer wrong", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", "Bearer \xe9"]
)
def test_every_operation_needs_the_token(server, table, tmp_path, credential):
    before = files(tmp_path)
    for path, handlers in {**routes.ROUTES, "/elsewhere": ["GET"]}.items():
        for method in handlers:
            named = path.format(database="d", table="t", id="x", version="1", tag="x", branch="x", name="x")
            reply = server.ask(method, named, {}, Authorization=credential)
            assert reply.error == (401, None, None)
    assert reply.headers["www-authenticate"] == "Bearer"
    assert files(tmp_path) == before


def test_the_log_holds_changes_and_refusals_but_no_token(server, caplog):
    with caplog.at_level(logging.DEBUG, "storage_core.server"):
        server.ok("POST", f"databases?token={TOKEN}", {"name": "d"})
        server.ask("GET", "databases", Authorization="Bearer another-secret")
    assert "POST '/v1/lakehouse/databases' 200" in caplog.text
    assert "GET '/v1/lakehouse/databases' 401" in caplog.text
    assert TOKEN not in caplog.text + repr(Settings(token=TOKEN))
    assert "another-secret" not in caplog.text


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "lake.example", "127.0.0.1.example"])  # noqa: S104
def test_only_loopback_goes_without_a_token(host):
    """Settings bind nothing."""
    with pytest.raises(InvalidInput, match="needs a token"):
        Settings(host=host)
    with pytest.raises(InvalidInput, match="can be guessed"):
        Settings(host=host, token="short")
    assert Settings(host=host, token=TOKEN).host == host


def test_with_no_token_browsers_and_proxies_are_kept_out(serve, catalog):
    server = serve(token=None)
    for headers in (
        {"Host": "rebound.example:8181"},
        {"Host": "localhost.rebound.example"},
        {"Host": "127.0.0.1@rebound.example"},
        {"Origin": "https://site.example"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Content_Type": "text/plain;charset=UTF-8"},
        {"Content_Type": "application/x-www-form-urlencoded"},
        {"X_Forwarded_For": "192.0.2.1"},
    ):
        reply = server.ask("POST", "databases", {"name": "d"}, **headers)
        assert reply.error == (403, None, None), headers
        assert not any(name.startswith("access-control") for name in reply.headers)
    assert catalog.databases() == []
    for host in ("localhost", "LOCALHOST:1", "127.0.0.1:8181", "[::1]:8181"):
        assert server.ask("GET", "databases", Host=host, Authorization="Bearer any").status == 200


def test_a_body_over_the_limit_is_refused(serve, catalog):
    server = serve(max_body_bytes=1000)
    fits = json.dumps({"name": "d"}).ljust(1000).encode()
    assert server.ask("POST", "databases", fits + b" ").error == (413, None, None)
    assert server.ask("POST", "databases", iter([fits, b" "])).error == (
        413,
        None,
        None,
    )  # of no stated length
    assert server.ask("POST", "databases", b"", Content_Length=str(10**12)).error == (413, None, None)
    assert server.ask("POST", "databases", fits, Content_Encoding="gzip").error == (415, None, None)
    assert catalog.databases() == []
    assert server.ask("POST", "databases", fits).status == 200


def test_a_body_that_stalls_and_endless_headers_are_given_up(server, monkeypatch):
    monkeypatch.setattr(guard, "BODY_SECONDS", 0.05)
    assert server.ask("POST", "databases", b"{", Content_Length="10").error == (408, None, None)
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=10) as connection:
        connection.sendall(b"GET /v1/config HTTP/1.1\r\nX: " + b"x" * 40_000)
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_nesting_is_limited_but_brackets_in_text_do_not_count(server, catalog, table):
    def nested(depth):
        kind = "INT"
        for _ in range(depth):
            kind = {"type": "ROW", "fields": [{"name": "a", "type": kind}]}
        return creation(fields=[{"name": "a", "type": kind}], comment='\\"' + "[" * 500 + "\\")

    assert "128 deep" in server.ask("POST", "databases", b'{"x":' + b"[" * 1_000_000).body["message"]
    assert "32 deep" in server.ask("POST", "databases/d/tables", nested(33)).body["message"]
    server.ok("POST", "databases/d/tables", nested(32))
    assert catalog.table("d.new").comment == nested(0)["schema"]["comment"]


def test_malformed_bodies_are_the_client_s_fault(server, table, tmp_path):
    before = files(tmp_path)
    posts = [path for path, handlers in routes.ROUTES.items() if "POST" in handlers and "forward" not in path]
    for path in posts:
        for body in (b"", b"[]", b"null", b'{"name": "\xff"}x', b'{"name": "\\ud800", "updates": 1}'):
            reply = server.ask("POST", path.format(database="d", table="t", branch="b", name="x"), body)
            assert reply.error[0] in (400, 404, 501), (path, body)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["..", "../../outside", "/outside", "a/b", "..\\outside", "a\x00b", "x" * 300]
)
def test_no_name_reaches_outside_the_warehouse(server, table, tmp_path, name):
    Catalog(tmp_path).create_table("outside.t", "a INT")
    before, escaped = files(tmp_path), "".join(f"%{byte:02X}" for byte in name.encode())
    here, there = {"database": "d", "object": "t"}, {"database": "d", "object": name}
    for method, path, body in (
        ("POST", "databases", {"name": name}),
        ("GET", f"databases/{escaped}/tables", None),
        ("DELETE", f"databases/{escaped}", None),
        ("GET", f"databases/{escaped}/tables/t", None),
        ("DELETE", f"databases/d/tables/{escaped}", None),
        ("GET", f"{TABLE}$branch_{escaped}", None),
        ("POST", "databases/d/tables", creation(table=name)),
        ("POST", "databases/d/tables", creation(database=name)),
        ("POST", "tables/rename", {"source": here, "destination": there}),
        ("POST", "tables/rename", {"source": here, "destination": {"database": name, "object": "t"}}),
        ("POST", "tables/rename", {"source": there, "destination": here}),
        ("POST", f"{TABLE}/tags", {"tagName": name}),
        ("GET", f"{TABLE}/tags/{escaped}", None),
        ("DELETE", f"{TABLE}/tags/{escaped}", None),
        ("GET", f"{TABLE}/snapshots/{escaped}", None),
        ("POST", f"{TABLE}/rollback", {"instant": {"type": "tag", "tagName": name}}),
        ("POST", f"{TABLE}/branches", {"branch": name}),
        ("POST", f"{TABLE}/branches", {"branch": "b", "fromTag": name}),
        ("DELETE", f"{TABLE}/branches/{escaped}", None),
        ("POST", f"{TABLE}/branches/{escaped}/forward", {}),
        ("POST", f"{TABLE}/consumers/reset", {"consumerId": name}),
    ):
        assert server.ask(method, path, body).error == (400, None, None), (method, path, body)
    assert files(tmp_path) == before


def test_a_path_that_a_library_has_tidied_drops_no_database(server, table):
    assert server.ask("DELETE", "databases/d/").error == (404, None, None)
    assert server.ask("DELETE", "databases/d/tables/..").error == (400, None, None)
    assert server.ask("PUT", "databases/d").error == (405, None, None)
    assert contents(table) == [(1,)]


def test_no_option_reaches_outside_the_warehouse(server, table, tmp_path):
    before, place = files(tmp_path), str(tmp_path / "outside")
    for key in (
        "path",
        "data-file.external-paths",
        "data-file.path-directory",
        "global-index.external-path",
        "data-file.prefix",
        "changelog-file.prefix",
        "partition.default-name",
        "metadata.iceberg.storage-location",
        "commit.callbacks",
    ):
        change = {"action": "setOption", "key": key, "value": place}
        assert server.ask("POST", "databases/d/tables", creation(options={key: place})).status == 400, key
        assert server.ask("POST", TABLE, {"changes": [change]}).status == 400, key
    assert server.ask("POST", "databases", {"name": "e", "options": {"location": place}}).status == 400
    assert server.ask("POST", "databases/d", {"updates": {"location": place}}).status == 400
    assert server.ask("POST", "databases/d/register", {"path": place}).status == 501
    assert files(tmp_path) == before


def test_no_file_in_a_commit_lies_outside_its_table(server, table, tmp_path):
    request, view = prepared(table, lambda t: t.write(data(a=[2]))), table._history.current()
    writer, (entry,), outside = ManifestWriter(view.layout, view.schema), view.entries(), "../../../../secret"
    (tmp_path / "secret").write_text("hunter2")

    def listing(manifests, which="delta"):
        name, size = writer.listing(manifests)
        return {f"{which}ManifestList": name, f"{which}ManifestListSize": size}

    def adding(which="delta", **file):
        return listing(writer.manifests([replace(entry, file=replace(entry.file, **file))]), which)

    def carrying(progress):
        return {"properties": request["snapshot"]["properties"] | {"lakehouse.progress": progress}}

    index = IndexFile(entry.partition, 0, "HASH", "index-1", 4, 1)
    keys = ("baseManifestList", "deltaManifestList", "changelogManifestList", "indexManifest", "statistics")
    cases = (
        *(({key: outside}, "cannot name a file") for key in keys),
        (listing([replace(writer.manifests([entry])[0], name=outside)]), "cannot name a file"),
        *((adding(which, name=outside), "cannot name a file") for which in ("base", "delta", "changelog")),
        (adding(name="hdfs:secret"), "holds a colon"),
        (adding(extra_files=(outside,)), "cannot name a file"),
        (adding(external_path=f"file:{tmp_path}/secret"), "external path"),
        (
            {"indexManifest": writer.index_manifest([], [replace(index, name=outside)], [])},
            "cannot name a file",
        ),
        (
            {"indexManifest": writer.index_manifest([], [replace(index, external_path="/x")], [])},
            "external path",
        ),
        (carrying(outside), "cannot name a progress file"),
        (carrying(json.dumps({"x": {"file": outside}})), "cannot name a progress file"),
    )
    writer.store()
    for changed, message in cases:
        reply = server.ask("POST", f"{TABLE}/commit", request | {"snapshot": request["snapshot"] | changed})
        assert reply.error == (400, None, None), changed
        assert message in reply.body["message"]
    assert table.latest_snapshot().id == 1
    assert server.ok("POST", f"{TABLE}/commit", request) == {"success": True}


def test_a_bucket_spelled_as_a_path_is_refused(server, table):
    request, folder = prepared(table, lambda t: t.write(data(a=[2]))), Path(table.location, "manifest")
    view = table._history.current()
    (listed,) = load_list(view.layout, ListFile(request["snapshot"]["deltaManifestList"], None))
    with (folder / listed.name).open("rb") as source, (folder / "other").open("wb") as sink:
        reader = fastavro.reader(source)
        schema = json.loads(reader.metadata["avro.schema"])
        next(field for field in schema["fields"] if field["name"] == "_BUCKET")["type"] = "string"
        fastavro.writer(sink, schema, [record | {"_BUCKET": "0/../../../.."} for record in reader])
    other = replace(listed, name="other", size=(folder / "other").stat().st_size)
    writer = ManifestWriter(view.layout, view.schema)
    request["snapshot"] |= dict(
        zip(("deltaManifestList", "deltaManifestListSize"), writer.listing([other]), strict=True)
    )
    writer.store()
    assert "not a number" in server.ask("POST", f"{TABLE}/commit", request).body["message"]
    assert table.latest_snapshot().id == 1


def test_a_fault_of_the_server_shows_only_in_its_log(server, table, monkeypatch, caplog):
    def fail(_):
        raise RuntimeError("hunter2")

    monkeypatch.setitem(routes.ROUTES["/v1/config"], "GET", fail)
    reply = server.ask("GET", "/v1/config")
    assert (reply.error, "hunter2" in str(reply), "hunter2" in caplog.text) == (
        (500, None, None),
        False,
        True,
    )


def test_tls(serve, tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = [program("openssl", how="install OpenSSL"), "req", "-x509", "-nodes", "-subj", "/CN=lake"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", key, "-out", certificate]
    subprocess.run([*command, "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    with pytest.raises(InvalidInput, match="certificate or key cannot be used"):
        serve(certificate=certificate)
    server = serve(certificate=certificate, key=key)
    assert server.url.startswith("https://")
    with pytest.raises(Unavailable, match=r"not trusted.*SSL_CERT_FILE"):
        server.catalog().databases()
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert server.catalog().create_table("d.t", "a INT").write(data(a=[1])).snapshot.id == 1
