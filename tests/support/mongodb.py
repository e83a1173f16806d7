"""A real MongoDB replica set of one member on a loopback port, which takes only passwords over TLS."""

import itertools
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import pytest
from pymongo import MongoClient

from tests.support.mysql import PASSWORD, self_signed
from tests.support.tools import free_port, program

_numbers = itertools.count()


@dataclass
class Cluster:
    port: int
    pem: Path
    root: MongoClient

    def url(self, user, database):
        login = f"{user}:{quote(PASSWORD, safe='')}"
        return f"mongodb://{login}@127.0.0.1:{self.port}/{database}?tls=true&tlsCAFile={self.pem}&authSource=admin"

    def new_database(self):
        """A database as its administrator has it, and the URL for a user with only the documented role."""
        name = f"shop{next(_numbers)}"
        roles = [{"role": "read", "db": name}]
        self.root.admin.command("createUser", name, pwd=PASSWORD, roles=roles, mechanisms=["SCRAM-SHA-256"])
        return self.root[name], self.url(name, name)


@contextmanager
def started(name, folder, port, *options):
    """A mongod or a mongos."""
    command = [program(name, how="install micromamba, then run `make tools`"), "--bind_ip", "127.0.0.1"]
    command += [
        "--port",
        str(port),
        "--nounixsocket",
        "--setParameter",
        "diagnosticDataCollectionEnabled=false",
    ]
    if name == "mongod":
        (folder / "data").mkdir(parents=True, exist_ok=True)
        command += ["--dbpath", folder / "data", "--wiredTigerCacheSizeGB", "0.25"]
    with subprocess.Popen([*command, "--logpath", folder / f"{name}.log", *options]) as process:
        try:
            yield process
        finally:
            process.kill()


def initiate(client, port, **settings):
    client.admin.command(
        "replSetInitiate", {"_id": "rs0", "members": [{"_id": 0, "host": f"127.0.0.1:{port}"}], **settings}
    )
    await_primary(client)


def await_primary(client):
    deadline = time.monotonic() + 60
    while not client.admin.command("hello")["isWritablePrimary"]:
        assert time.monotonic() < deadline, "MongoDB has elected no primary"
        time.sleep(0.1)


class Private(ExitStack):
    """A replica set of one for a test that restarts or restores it. `shop` is its database of that name."""

    def __init__(self, folder, *options):
        super().__init__()
        self._folder, self._port, self._options = folder, free_port(), options
        self.url = f"mongodb://127.0.0.1:{self._port}/shop"
        self.shop = None

    def __enter__(self):
        initiate(self._start("--replSet", "rs0"), self._port)
        self._connect()  # a connection from before the election supports no sessions
        return self

    def _start(self, *options):
        quick = ["--oplogSize", "64"] * ("--oplogSize" not in self._options)
        quick += ["--setParameter", "shutdownTimeoutMillisForSignaledShutdown=0"]
        command = started("mongod", self._folder, self._port, *options, *quick, *self._options)
        self._process = self.enter_context(command)
        return self._connect()

    def _connect(self):
        if self.shop is not None:
            self.shop.client.close()
        client = MongoClient(
            "127.0.0.1", self._port, directConnection=True, tz_aware=True, datetime_conversion="DATETIME_AUTO"
        )
        self.shop = self.enter_context(client).shop
        return client

    def _stop(self):
        self.shop.client.close()
        self._process.terminate()
        self._process.wait(60)

    @contextmanager
    def stopped(self):
        self._stop()
        yield self._folder / "data"
        await_primary(self._start("--replSet", "rs0"))
        self._connect()

    def restart(self):
        with self.stopped():
            pass

    def elect(self):
        self.shop.client.admin.command("replSetStepDown", 1, force=True, secondaryCatchUpPeriodSecs=0)
        self.shop.client.admin.command("replSetFreeze", 0)
        await_primary(self.shop.client)

    def back_up(self, name="backup"):
        with self.stopped() as data:
            shutil.rmtree(self._folder / name, ignore_errors=True)
            shutil.copytree(data, self._folder / name, ignore=shutil.ignore_patterns("*Preplog*", "*Tmplog*"))

    def restore(self, name="backup"):
        with self.stopped() as data:
            shutil.rmtree(data)
            shutil.copytree(self._folder / name, data)

    def begin_new_oplog(self):
        """What MongoDB's manual has operators do with the files of a backup."""
        self._stop()
        self._start().drop_database("local")
        self._stop()
        self.__enter__()


@pytest.fixture(scope="session")
def mongodb(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mongodb"), free_port()
    pem, key = self_signed(folder), folder / "cluster.key"
    key.write_text("dummykey")
    key.chmod(0o600)
    options = ["--replSet", "rs0", "--oplogSize", "256", "--keyFile", key, "--tlsMode", "requireTLS"]
    options += [
        "--tlsCertificateKeyFile",
        pem,
        "--tlsCAFile",
        pem,
        "--tlsAllowConnectionsWithoutCertificates",
    ]
    options += ["--setParameter", "scramSHA256IterationCount=5000"]
    access = {"host": "127.0.0.1", "port": port, "directConnection": True, "tlsCAFile": str(pem), "tls": True}
    with started("mongod", folder, port, *options):
        with MongoClient(**access) as first:
            initiate(first, port)
            first.admin.command("createUser", "root", pwd=PASSWORD, roles=["root"])
        with MongoClient(
            **access, username="root", password=PASSWORD, datetime_conversion="DATETIME_AUTO"
        ) as root:
            yield Cluster(port, pem, root)
