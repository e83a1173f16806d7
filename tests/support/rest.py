"""A catalog server on a loopback port, plain requests to it, and a network between that misbehaves."""

import http.client
import json
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from storage_core import Catalog, CommitUnknown, Table, caches
from storage_core.catalog.folder import Folder
from storage_core.catalog.rest.protocol import table_id
from storage_core.files.locations import open_store
from storage_core.format.snapshot import document
from storage_core.history.history import History

TOKEN = "a-token-for-the-tests"


@dataclass
class Reply:
    status: int
    body: dict
    headers: dict

    @property
    def error(self):
        """The status, and the resource's type and name, of an error in the protocol's form."""
        assert self.body.keys() == {"message", "resourceType", "resourceName", "code"}
        assert self.body["code"] == self.status
        return self.status, self.body["resourceType"], self.body["resourceName"]


def send(url, method, path, body=None, headers=None):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        response = connection.getresponse()
        return Reply(response.status, json.loads(response.read() or "{}"), dict(response.getheaders()))


@dataclass
class Served:
    url: str
    token: str | None
    stop: object

    def catalog(self, **arguments):
        return Catalog(self.url, token=self.token, **arguments)

    def ask(self, method, path, body=None, **headers):
        """A request below the protocol's prefix, with the right token unless `headers` say otherwise."""
        headers = {"Authorization": self.token and f"Bearer {self.token}"} | {
            name.replace("_", "-"): value for name, value in headers.items()
        }
        path = path if path.startswith("/") else f"/v1/lakehouse/{path}"
        return send(self.url, method, path, body, {name: value for name, value in headers.items() if value})

    def ok(self, method, path, body=None):
        reply = self.ask(method, path, body)
        assert reply.status == 200, reply.body
        return reply.body

    @property
    def paimon_options(self):
        """The settings of Paimon's clients."""
        address = {"metastore": "rest", "uri": self.url, "warehouse": "lakehouse"}
        return address | {"token.provider": "bear", "token": self.token}


@pytest.fixture
def serve(tmp_path):
    """Starts servers, by default on the folder of the `catalog` fixture. They end with the test."""
    from storage_core.catalog.server.listener import Server, Settings

    servers = []

    def start(warehouse=tmp_path / "warehouse", storage_options=None, *, token=TOKEN, **settings):
        server = Server(Folder(open_store(warehouse, storage_options)), Settings(token=token, **settings))
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        servers.append(server)
        return Served(server.url, token, lambda: (server.stop(), thread.join()))

    yield start
    for server in servers:
        server.stop()  # which takes 0.2 s that nothing need wait for


@pytest.fixture
def server(serve):
    return serve()


def prepared(table, change):
    """The commit request that `change(table)` would send. Its files are written, and nothing is committed."""
    requests = []

    class Listener:
        def commit(self, layout, first, base, snapshot):
            request = {"tableId": table_id(layout.name, first), "baseSnapshotUuid": base and base.uuid}
            requests.append(request | {"snapshot": dict(document(snapshot)), "statistics": []})
            raise CommitUnknown

    with pytest.raises(CommitUnknown):
        change(Table(History(replace(table._history.layout, committer=Listener()))))
    caches.clear()  # a server in another process would not have the manifests in its cache
    return requests[0]


@dataclass
class Network:
    """`fault(path, forward)` gives the Reply that the client gets, or None to cut the connection."""

    url: str = ""
    paths: list = field(default_factory=list)
    fault: object = None


@contextmanager
def network_to(target):
    network = Network(fault=lambda path, forward: forward())

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = (target.url, self.command, self.path, body, dict(self.headers))
            network.paths.append(self.path)
            if reply := network.fault(self.path, lambda: send(*request)):
                data = json.dumps(reply.body).encode()
                self.send_response(reply.status)
                for name, value in (reply.headers | {"content-length": len(data)}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(data)

        do_GET = do_POST = do_DELETE = relay  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as relay:
        network.url = f"http://127.0.0.1:{relay.server_port}"
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield network
        finally:
            relay.shutdown()
