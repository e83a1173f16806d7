"""Real MySQL servers on loopback ports, which let the sync in as production does: by password, over TLS."""

import itertools
import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from urllib.parse import quote

import pymysql
import pytest

from tests.support.tools import TOOLS, free_port, missing, program

PASSWORD = "p@ss/w#rd-ü"
_numbers = itertools.count()
_OPTIONS = """
    --user=root --innodb-buffer-pool-size=64M --innodb-doublewrite=OFF --innodb-flush-log-at-trx-commit=0
    --innodb-flush-method=nosync --performance-schema=OFF --auto-generate-certs=OFF
    --character-set-server=utf8mb4 --loose-innodb-redo-log-capacity=8M
"""
_SERVING = """
    --bind-address=127.0.0.1 --report-host=127.0.0.1 --mysqlx=OFF --skip-name-resolve --log-bin=binlog
    --sync-binlog=0 --binlog-row-metadata=FULL --gtid-mode=ON --enforce-gtid-consistency=ON
    --default-time-zone=+08:00 --socket=mysql.sock
    --binlog-ignore-db=unlogged
"""


def self_signed(folder):
    """A PEM file with a key and a certificate for 127.0.0.1, which is its own authority."""
    key, certificate, both = (folder / name for name in ("key.pem", "certificate.pem", "server.pem"))
    command = [program("openssl", how="install OpenSSL"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    command += ["-days", "2", "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    both.write_text(key.read_text() + certificate.read_text())
    return both


class Session:
    """An administrator's connection. Calling it runs statements, and gives the rows of the last."""

    def __init__(self, port, database=None):
        flag = pymysql.constants.CLIENT.MULTI_STATEMENTS
        self.connection = pymysql.connect(
            host="127.0.0.1", port=port, user="root", database=database, autocommit=True, client_flag=flag,
            ssl_disabled=True, local_infile=True,
        )  # fmt: skip

    def __call__(self, sql, *arguments):
        with self.connection.cursor() as cursor:
            cursor.execute(sql, arguments or None)
            rows = cursor.fetchall()
            while cursor.nextset():
                rows = cursor.fetchall()
            return list(rows)


class Server:
    def __init__(self, command, port, pem, folder):
        self.command, self.port, self.pem, self.folder = command, port, pem, folder
        self.process = self.root = None

    def start(self):
        self.process, deadline = subprocess.Popen(self.command), time.monotonic() + 120
        while not (root := _connected(self.port)):
            assert self.process.poll() is None, f"MySQL exited:\n{(self.folder / 'log').read_text()}"
            assert time.monotonic() < deadline, f"MySQL is not ready:\n{(self.folder / 'log').read_text()}"
            time.sleep(0.05)
        self.root = root

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    @contextmanager
    def stopped(self):
        """Crash, which is quicker than to shut down, with all that is committed in the files."""
        self.root("FLUSH NO_WRITE_TO_BINLOG ENGINE LOGS")
        self.kill()
        yield
        self.start()

    def restart(self):
        with self.stopped():
            pass

    def back_up(self):
        with self.stopped():
            _copy(self.folder / "data", self.folder / "backup")

    def restore(self):
        with self.stopped():
            _copy(self.folder / "backup", self.folder / "data")

    def reset(self):
        self.root("RESET BINARY LOGS AND GTIDS" if self.version >= (8, 2) else "RESET MASTER")

    @property
    def version(self):
        return tuple(map(int, self.root.connection.server_version.split(".")[:2]))

    def url(self, user, database, query=None):
        query = f"ssl-mode=VERIFY_IDENTITY&ssl-ca={self.pem}" if query is None else query
        return f"mysql://{user}:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/{database}?{query}"

    @contextmanager
    def setting(self, name, value):
        self.root(f"SET @kept_{name} = @@GLOBAL.{name}; SET GLOBAL {name} = {value}")
        try:
            yield
        finally:
            self.root(f"SET GLOBAL {name} = @kept_{name}")

    def purge(self):
        """Discard the log. The server spares a file until it notices that its last reader has left."""
        self.root("FLUSH BINARY LOGS")
        while len(files := self.root("SHOW BINARY LOGS")) > 1:
            self.root("PURGE BINARY LOGS TO %s", files[-1][0])
            time.sleep(0.05)


def _copy(source, target):
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.sock", "*.sock.lock"))


class Shop(Session):
    """A new database, and a user of the same name with only the documented grants."""

    def __init__(self, server, name=None):
        self.server, self.name = server, name or f"shop{next(_numbers)}"
        server.root(
            f"""CREATE DATABASE {self.name}; CREATE USER {self.name} IDENTIFIED BY '{PASSWORD}' REQUIRE SSL;
            GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {self.name};
            GRANT SELECT ON {self.name}.* TO {self.name}"""
        )
        super().__init__(server.port, self.name)
        self.url = server.url(self.name, self.name)

    def reconnect(self):
        super().__init__(self.server.port, self.name)

    def session(self):
        return Session(self.server.port, self.name)


@contextmanager
def running(release, folder, *options):
    """A server of the release that `make tools` put into .tools/mysql<release>."""
    mysqld = TOOLS / f"mysql{release}" / "bin" / "mysqld"
    if not mysqld.exists():
        missing(f"MySQL {release}", "install micromamba, then run `make tools`")
    pem, port, log = self_signed(folder), free_port(), folder / "log"
    command = [
        mysqld,
        "--no-defaults",
        f"--datadir={folder / 'data'}",
        f"--log-error={log}",
        *_OPTIONS.split(),
    ]
    subprocess.run([*command, "--initialize-insecure", *options], check=True)
    (folder / "init.sql").write_text(
        "SET sql_log_bin = 0;\nCREATE USER IF NOT EXISTS root@'127.0.0.1';\n"
        "GRANT ALL ON *.* TO root@'127.0.0.1' WITH GRANT OPTION;\n"
    )
    command += [
        *_SERVING.split(),
        f"--port={port}",
        f"--server-id={port}",
        f"--init-file={folder / 'init.sql'}",
    ]
    command += [f"--ssl-cert={pem}", f"--ssl-key={pem}", f"--ssl-ca={pem}", *options]
    server = Server(command, port, pem, folder)
    try:
        server.start()
        yield server
    finally:
        server.kill()


def _connected(port):
    try:
        return Session(port)
    except pymysql.OperationalError:
        return None


@pytest.fixture(scope="session")
def mysql(tmp_path_factory):
    with running(9, tmp_path_factory.mktemp("mysql9")) as server:
        yield server


@pytest.fixture(scope="session")
def mysql8(tmp_path_factory):
    with running(os.environ.get("LAKEHOUSE_TEST_MYSQL", "8"), tmp_path_factory.mktemp("mysql8")) as server:
        yield server
