"""Connections: their options, their session settings, their errors, and results read in bulk."""

import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import pymysql

from lakehouse_assets.clients.address import Address
from storage_core.errors import InvalidInput, LakehouseError, NotFound, Unavailable, suggest

QUERY = 0x03
_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")
_OPTIONS = ("ssl-mode", "ssl-ca", "ssl-cert", "ssl-key", "ssl-key-password", "connect-timeout")
_FULL_PACKET = 0xFFFFFF
_DENIED = {1044, 1045, 1130, 1142, 1143, 1227, 1251, 1820, 1862, 3118, 3159}
_MISSING = {1049, 1054, 1146}
# Server-wide defaults must not decide which rows we get, or how their values are written.
_SESSION = """SET SESSION time_zone = '+00:00', sql_mode = 'ALLOW_INVALID_DATES',
    sql_select_limit = 18446744073709551615, sql_big_selects = 1, net_write_timeout = 3600
    /*!80003 , max_execution_time = 0, information_schema_stats_expiry = 0,
    transaction_isolation = 'REPEATABLE-READ' */
    /*!80030 , show_gipk_in_create_table_and_information_schema = ON */"""


class Denied(InvalidInput):
    """The server refused the user, or a statement for want of a privilege."""


class Settings:
    """How to connect, by the option names of the mysql command."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._options = {name.lower().replace("_", "-"): str(it) for name, it in address.options.items()}
        replace(address, options=self._options).only(_OPTIONS)
        usual = "VERIFY_CA" if "ssl-ca" in self._options else "PREFERRED"
        self._mode = self._options.get("ssl-mode", usual).upper().replace("-", "_")
        self._timeout = self._options.get("connect-timeout", "10")
        if problem := self._problem():
            raise InvalidInput(f"{address}: {problem}")

    def _problem(self) -> str | None:
        if len(self.address.hosts) != 1 or not self.address.user:
            return "give a user and one host, as in mysql://user:password@host:3306/database."
        if self._mode not in _MODES:
            return f"there is no ssl-mode {self._mode!r}. {suggest(self._mode, _MODES)}"
        if "ssl-ca" in self._options and not self._mode.startswith("VERIFY"):
            return f"ssl-mode={self._mode} would not use ssl-ca. Choose VERIFY_CA or VERIFY_IDENTITY."
        if {"ssl-key", "ssl-key-password"} & self._options.keys() and "ssl-cert" not in self._options:
            return "ssl-key needs ssl-cert."
        if "ssl-cert" in self._options and self._mode == "DISABLED":
            return "ssl-mode=DISABLED would not use ssl-cert."
        if not (self._timeout.isdecimal() and 0 < int(self._timeout) <= 3600):
            return "connect-timeout must be a number of seconds from 1 to 3600."
        return None

    def arguments(self) -> dict[str, Any]:
        """PyMySQL's arguments."""
        ((host, port),) = self.address.hosts
        return {
            "host": host,
            "port": port or 3306,
            "user": self.address.user,
            "password": (self.address.password or "").encode(),  # as text it would be sent in Latin-1
            "connect_timeout": int(self._timeout),
            "read_timeout": int(self._timeout),
            **self._tls(),
        }

    def _tls(self) -> dict[str, Any]:
        if self._mode in ("DISABLED", "PREFERRED") and "ssl-cert" not in self._options:
            return {"ssl_disabled": self._mode == "DISABLED"}
        context, option = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), self._options.get
        context.check_hostname = self._mode == "VERIFY_IDENTITY"
        try:
            if not self._mode.startswith("VERIFY"):
                context.verify_mode = ssl.CERT_NONE
            elif option("ssl-ca"):
                context.load_verify_locations(option("ssl-ca"))
            else:
                context.load_default_certs()
            if certificate := option("ssl-cert"):
                context.load_cert_chain(certificate, option("ssl-key"), option("ssl-key-password", ""))
        except OSError as error:
            files = ", ".join(filter(None, map(option, ("ssl-ca", "ssl-cert", "ssl-key"))))
            raise InvalidInput(f"{self.address}: cannot load {files}: {error}. Give PEM files.") from None
        return {"ssl": context}


class Connection:
    """One session. It raises only our errors, and waits `timeout` seconds for a silent server."""

    _client: Any

    def __init__(self, settings: Settings, *, timeout: int = 600) -> None:
        self._address = settings.address
        with self._translating():
            self._client = pymysql.connect(
                **settings.arguments(), charset="utf8mb4", autocommit=True, program_name="lakehouse"
            )
        client: Any = self._client
        client._read_timeout = timeout
        try:
            if "MariaDB" not in client.server_version:
                self.query(_SESSION)
        except LakehouseError:
            self.close()
            raise

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect, leaving any result unread."""
        with suppress(pymysql.Error):
            self._client.close()

    def query(self, sql: str, *arguments: object, raw: bool = False) -> list[tuple[Any, ...]]:
        """The rows of a small result. With `raw`, text stays UTF-8 bytes."""
        with self._translating(), self._client.cursor() as cursor:
            self._client.use_unicode = not raw
            cursor.execute(sql, arguments or None)
            return list(cursor.fetchall())

    def packets(self, command: int, request: bytes) -> Iterator[list[bytes]]:
        """The packets that answer a command, as many at a time as have arrived. The caller knows the last.

        PyMySQL makes several calls and objects for each packet, which costs more than all our decoding.
        """
        with self._translating():
            self._client._execute_command(command, request)
            self._client._sock.settimeout(self._client._read_timeout)
            read, data = self._client._rfile, b""
            pieces: list[bytes] = []
            while True:
                if not (arrived := read.read1(1 << 20)):
                    raise ConnectionError("the server closed the connection")
                data += arrived
                found, at = [], 0
                while at + 4 <= len(data):
                    size = data[at] | data[at + 1] << 8 | data[at + 2] << 16
                    end = at + 4 + size
                    if end > len(data):
                        data += read.read(end - len(data))
                        if end > len(data):
                            raise ConnectionError("the server closed the connection")
                    packet, at = data[at + 4 : end], end
                    if size == _FULL_PACKET or pieces:
                        pieces.append(packet)
                        if size == _FULL_PACKET:
                            continue
                        packet, pieces = b"".join(pieces), []
                    if packet[0] == 0xFF:
                        pymysql.err.raise_mysql_exception(packet)
                    found.append(packet)
                data = data[at:]
                yield found

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (pymysql.Error, OSError) as error:
            code = error.args[0] if isinstance(error, pymysql.Error) and error.args else 0
            message = f"{self._address}: {self._address.scrub(error.args[-1] if code else error)}"
            if code in _DENIED:
                raise Denied(f"{message}. Check the user, its password, its grants and ssl-mode.") from None
            if code == 2026 or "CERTIFICATE_VERIFY_FAILED" in message:
                raise InvalidInput(f"{message}. Check ssl-mode and ssl-ca.") from None
            raise (NotFound if code in _MISSING else Unavailable)(message) from None


class Control:
    """The connection for small queries, shared between threads and opened when needed."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._connection: Connection | None = None
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Control, (self.settings,)

    def query(self, sql: str, *arguments: object, raw: bool = False) -> list[tuple[Any, ...]]:
        """The rows of a small result."""
        with self._lock:
            if self._connection:
                try:
                    return self._connection.query(sql, *arguments, raw=raw)
                except Unavailable:  # servers and firewalls drop idle connections
                    self.close()
            self._connection = Connection(self.settings)
            return self._connection.query(sql, *arguments, raw=raw)

    def close(self) -> None:
        """Disconnect until the next query."""
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None
