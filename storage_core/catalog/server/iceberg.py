"""The warehouse's Iceberg views, as a catalog in Iceberg's REST protocol that can only be read."""

from collections.abc import Callable

from storage_core import ambient
from storage_core.catalog.server.calls import Answer, Call
from storage_core.catalog.server.replies import ICEBERG, Refusal, concerning
from storage_core.errors import InvalidInput, about
from storage_core.files.store import is_url
from storage_core.iceberg.publish import publish

_BACKDATED_MS = 60_000
READ_ONLY = (
    "This Iceberg catalog can only be read. Change its tables with the lakehouse's own writers, or through "
    "Paimon's REST protocol."
)


def _config(_: Call) -> Answer:
    """It lists no endpoints, so that a write reaches the server and is told why it is refused."""
    return {"defaults": {}, "overrides": {}}


def _namespaces(call: Call) -> Answer:
    if parent := call.query.get("parent"):
        with concerning("DATABASE", parent):
            call.folder.require_database(parent)
    return {"namespaces": [] if parent else [[name] for name in call.folder.databases()]}


def _namespace(call: Call) -> Answer:
    return {"namespace": [call.database()], "properties": {}}


def _tables(call: Call) -> Answer:
    names = (name.partition(".") for name in call.folder.tables(call.database()))
    return {"identifiers": [{"namespace": [database], "name": table} for database, _, table in names]}


def _table(call: Call) -> Answer:
    _has_table(call)
    history = call.history()
    with about(history.layout.name):
        version = publish(history)
    # DuckDB fails on a table that was updated after its query began, as any is beside a running sync.
    time_ms = min(version.metadata["last-updated-ms"], ambient.now_ms() - _BACKDATED_MS)
    log = [{"snapshot-id": version.metadata["current-snapshot-id"], "timestamp-ms": time_ms}]
    metadata = version.metadata | {"last-updated-ms": time_ms, "snapshot-log": log}
    scheme = "file://" * (not is_url(version.path))  # ClickHouse chooses its store by it
    metadata["location"] = scheme + history.layout.home
    return {"metadata-location": scheme + version.path, "metadata": metadata, "config": {}}


def _has_table(call: Call) -> None:
    """Engines look for `db.t.files` as a table before they take it for the metadata of `db.t`."""
    try:
        call.history()
    except InvalidInput as error:
        raise Refusal(404, str(error), ("TABLE", call.names["table"])) from None


def _has_namespace(call: Call) -> None:
    call.database()


_NAMESPACE = f"{ICEBERG}/v1/namespaces/{{database}}"
_TABLE = f"{_NAMESPACE}/tables/{{table}}"

# None is an answer with no content.
ROUTES: dict[str, dict[str, Callable[[Call], Answer | None]]] = {
    f"{ICEBERG}/v1/config": {"GET": _config},
    f"{ICEBERG}/v1/namespaces": {"GET": _namespaces},
    _NAMESPACE: {"GET": _namespace, "HEAD": _has_namespace},
    f"{_NAMESPACE}/tables": {"GET": _tables},
    _TABLE: {"GET": _table, "HEAD": _has_table},
    f"{_TABLE}/metrics": {"POST": lambda _: None},  # Java reports each scan
}
