"""Connections whose values read the same whatever the server's defaults, and their errors as ours."""

import select
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psycopg
from psycopg import pq
from psycopg.rows import namedtuple_row

from lakehouse_assets.cdc.sources.database import Busy
from lakehouse_assets.clients.address import Address
from storage_core.errors import InvalidInput, LakehouseError, NotFound, Unavailable

Connection = psycopg.Connection[Any]

_FROM_THE_URL = {"host", "port", "dbname", "user", "password", "replication", "client_encoding"}
_DEFAULTS = {
    "application_name": "lakehouse",
    "connect_timeout": "20",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
    "tcp_user_timeout": "60000",
}
_SESSION = {
    "DateStyle": "ISO",
    "TimeZone": "UTC0",
    "IntervalStyle": "iso_8601",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "standard_conforming_strings": "on",
    "row_security": "off",  # an error, where the load would otherwise miss rows that the log has
    "default_transaction_isolation": "read committed",
    "statement_timeout": "0",
    "jit": "off",  # compiling a query of the catalogs takes longer than running it
    "idle_in_transaction_session_timeout": "0",
    "lock_timeout": "60s",
    # Nobody answers the server while a large commit is written. A dead client is noticed by TCP instead.
    "wal_sender_timeout": "10min",
    "tcp_keepalives_idle": "30",
    "tcp_keepalives_interval": "10",
    "tcp_keepalives_count": "3",
}
# Classes of SQLSTATE: connection, rollback, resources, operator intervention.
_PASSING = ("08", "40", "53", "57")
_REFUSALS = ("authentication failed", "pg_hba.conf", "permission denied", "must be superuser", "no password")


def client_options() -> set[str]:
    """The settings of libpq that an address may give."""
    return {option.keyword.decode() for option in pq.Conninfo.get_defaults()} - _FROM_THE_URL


def name(*parts: str) -> str:
    """An identifier as SQL."""
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def literal(text: str) -> str:
    """Text as SQL, of whatever type its place needs."""
    if "\0" in text:
        raise InvalidInput("PostgreSQL's text cannot hold a zero byte.")
    return "'" + text.replace("'", "''") + "'"


@dataclass(frozen=True)
class Server:
    """The way to one database. The address has only libpq's options."""

    address: Address

    def connect(self, *, replication: bool = False) -> Connection:
        """A new connection, without a transaction."""
        address = self.address
        settings: dict[str, Any] = _DEFAULTS | {key: str(value) for key, value in address.options.items()}
        settings |= {
            "host": ",".join(host for host, _ in address.hosts),
            "port": ",".join(str(port or 5432) for _, port in address.hosts),
            "dbname": address.path,
            "user": address.user,
            "password": address.password,
            "client_encoding": "UTF8",
            "replication": "database" if replication else None,
        }
        if len(address.hosts) > 1:
            settings.setdefault("target_session_attrs", "primary")
        with self.errors():
            connection = psycopg.connect(
                autocommit=True, prepare_threshold=None, row_factory=namedtuple_row, **settings
            )
            try:
                connection.execute("; ".join(f"SET {key} = '{value}'" for key, value in _SESSION.items()))
            except BaseException:
                connection.close()
                raise
        return connection

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Raise the client's errors as ours, without secrets."""
        try:
            yield
        except psycopg.Error as error:
            raise self.restated(error.sqlstate, error.diag.message_primary or str(error)) from None

    def restated(self, state: str | None, message: str) -> LakehouseError:
        """Our error for an SQLSTATE. A failed connection has none, so there the message decides."""
        text = f"{self.address}: {' '.join(self.address.scrub(message).split()).rstrip('.')}."
        if state == "55006":
            return Busy(f"{text} Another sync of these tables is running.")
        if state == "55P03":
            return Unavailable(f"{text} A long transaction or DDL is in the way: see pg_stat_activity.")
        if state:
            return Unavailable(text) if state.startswith(_PASSING) else InvalidInput(text)
        if any(refusal in message for refusal in _REFUSALS):
            return InvalidInput(
                f"{text} Check the user, the password and sslmode, and the server's pg_hba.conf."
            )
        if "database" in message and "does not exist" in message:
            return NotFound(text)
        if "certificate" in message or "invalid" in message or "does not support SSL" in message:
            return InvalidInput(f"{text} Check the URL's options.")
        return Unavailable(text)

    def start_copy(self, connection: Connection, statement: str) -> None:
        """Run a statement that answers with a stream."""
        link = connection.pgconn
        link.send_query(statement.encode())
        while link.flush():
            wait(connection, 1, select.POLLOUT)
        self._check_result(connection)

    def end_copy(self, connection: Connection) -> None:
        """Raise the error that ended a stream, if one did."""
        while self._check_result(connection):
            pass

    def _check_result(self, connection: Connection) -> bool:
        link = connection.pgconn
        while link.is_busy():
            wait(connection, 1)
            link.consume_input()
        if (result := link.get_result()) is None:
            return False
        if result.status == pq.ExecStatus.FATAL_ERROR:
            state = result.error_field(pq.DiagnosticField.SQLSTATE)
            message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
            raise self.restated(state.decode() if state else None, message.decode(errors="replace"))
        return result.status == pq.ExecStatus.COMMAND_OK


def wait(connection: Connection, seconds: float, event: int = select.POLLIN) -> bool:
    """Whether the server sends something, or can take something, within some time."""
    poller = select.poll()
    poller.register(connection.pgconn.socket, event)
    return bool(poller.poll(seconds * 1000))


class Queries:
    """A connection for short statements, opened when it is first needed. A copy has its own."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._connection: Connection | None = None
        self._interrupted = False

    def __reduce__(self) -> tuple[type, tuple[Server]]:
        return Queries, (self.server,)

    def __call__(self, statement: str, *values: object, ignoring: Sequence[str] = ()) -> list[Any]:
        """A statement's rows, as named tuples. The SQLSTATEs to ignore give none."""
        if self._interrupted:
            raise Unavailable(f"{self.server.address}: the sync is ending.")
        with self.server.errors():
            try:
                cursor = self._connected().execute(statement.encode(), values or None)
            except psycopg.Error as error:
                if error.sqlstate in ignoring:
                    return []
                raise
            return cursor.fetchall() if cursor.description else []

    @property
    def version(self) -> int:
        """The server's major version."""
        return self._connected().info.server_version // 10_000

    def _connected(self) -> Connection:
        if self._connection is None or self._connection.closed:
            self._connection = self.server.connect()
        return self._connection

    def interrupt(self) -> None:
        """From any thread: end the running statement, and refuse all later ones."""
        self._interrupted, connection = True, self._connection
        if connection is not None:
            with suppress(psycopg.Error):
                connection.cancel_safe(timeout=5)

    def close(self) -> None:
        """Disconnect."""
        if self._connection is not None:
            self._connection.close()
        self._connection = None
