"""What a name in a query stands for: a version of a table, its changes, or one of its system tables."""

import datetime as dt
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import pyarrow as pa

from lakehouse_assets.sql.cursor import Cursor, whole
from lakehouse_assets.sql.references import Reference
from lakehouse_assets.sql.session import Name, Session
from lakehouse_assets.sql.tokens import Tokens, compose, dotted
from storage_core import InvalidInput, NotFound, Table, Unsupported
from storage_core.engine.reads import system_rows
from storage_core.engine.schemas import QUERY_OPTION
from storage_core.engine.versions import View, find_tag, frozen_at, view_as_of, view_at, view_of
from storage_core.errors import about, suggest
from storage_core.expr.filters import Where
from storage_core.types.datatypes import Field

# The primary key of a materialized table that was declared with none. `SELECT *` leaves it out.
ROW_KEY = "_row_key"
# The system tables that hold the table's rows, and not facts about them.
OF_ROWS = ("audit_log", "ro")

# Runs a query, and returns its one value.
Scalar = Callable[[Tokens], Any]

_SCAN_OPTIONS = (
    *("scan.snapshot-id", "scan.tag-name", "scan.version", "scan.timestamp-millis", "scan.timestamp"),
    *("incremental-between", "incremental-between-timestamp"),
)


@dataclass(frozen=True)
class TableSource:
    """A table at `view`, or with `since` its changes up to there. `where` drops rows that the query would."""

    view: View
    system: str | None = None
    since: View | None = None
    where: Where | None = None
    numbered: bool = False

    @property
    def name(self) -> str:
        branch = self.view.layout.branch
        suffixes = [*([f"branch_{branch}"] if branch else []), *([self.system] if self.system else [])]
        return "$".join([self.view.name, *suffixes])

    @property
    def table(self) -> Table:
        return frozen_at(self.view)

    @property
    def fields(self) -> tuple[Field, ...]:
        """The table's columns, as SQL shows them."""
        schema = self.view.schema
        hidden = schema.primary_key == (ROW_KEY,) and QUERY_OPTION in schema.options.raw
        return tuple(field for field in schema.fields if not (hidden and field.name == ROW_KEY))

    @property
    def is_metadata(self) -> bool:
        return self.system is not None and self.system not in OF_ROWS

    def metadata(self) -> pa.Table:
        """The rows of a system table."""
        assert self.system is not None
        with about(self.view.name):
            return system_rows(self.view, self.system)


class Reads:
    """What one statement reads. Each table stays at the snapshot that it had when it was first named."""

    def __init__(self, session: Session, views: Mapping[Name, View] | None = None) -> None:
        self.session = session
        self._views = dict(views or {})
        self._filters: list[tuple[View, Where | None]] = []

    def current(self, name: Name) -> View:
        name = replace(name, system=None)
        if name not in self._views:
            with about(name.table):
                self._views[name] = view_of(self.session.table(name))
        return self._views[name]

    def note(self, source: TableSource, where: Where | None) -> None:
        """Remember that the statement's outcome depends on these rows."""
        self._filters.append((source.view, where))

    def filters_on(self, view: View) -> Collection[Where | None]:
        return {where for seen, where in self._filters if seen is view}

    def resolve(self, reference: Reference, scalar: Scalar) -> TableSource | None:
        """None for a name that is left to Spark, such as a temporary view's."""
        name = self.session.ours(reference.name, insist=not reference.plain)
        if name is None:
            return None
        options = dict(reference.options)
        if branch := options.pop("branch", None):
            name = replace(name, branch=None if branch == "main" else branch)
        current = self.current(name)
        with about(name.table):
            source = self._version(TableSource(current, name.system), reference, options, scalar)
            if source.since is not None and name.system not in (None, "audit_log"):
                raise InvalidInput(f"changes are those of a table or of its $audit_log, not ${name.system}.")
            return source

    def _version(
        self, now: TableSource, reference: Reference, options: dict[str, str], scalar: Scalar
    ) -> TableSource:
        for key in options.keys() - set(_SCAN_OPTIONS):
            raise Unsupported(
                f"a query cannot take the option {key!r}{reference.place}. {suggest(key, _SCAN_OPTIONS)} "
                "Set a table's own options with ALTER TABLE ... SET TBLPROPERTIES."
            )
        ways = [reference.version is not None, bool(reference.timestamp), bool(reference.function)]
        if sum(ways) + len(options) > 1:
            raise InvalidInput(f"the version to read is chosen twice{reference.place}. Keep one choice.")
        table = now.table
        key, value = next(iter(options.items()), (reference.function or "", ""))
        if "INCREMENTAL" in key.upper():
            ends = reference.arguments or [end.strip() for end in value.split(",")]
            if len(ends) != 2:
                raise InvalidInput(f"the option {key!r} takes 'start,end', not {value!r}.")
            find = self._before if key.upper().endswith("TIMESTAMP") else version_of
            since, view = (find(table, end) for end in ends)
            return replace(now, view=view, since=since)
        if reference.timestamp:
            return replace(now, view=view_of(table, timestamp=self._time(reference.timestamp, scalar)))
        if key.startswith("scan.timestamp"):
            return replace(now, view=view_of(table, timestamp=self.session.moment(value)))
        if key == "scan.tag-name":
            return replace(now, view=view_of(table, tag=value))
        if key == "scan.snapshot-id" and not value.isdecimal():
            raise InvalidInput(f"the option {key!r} takes a snapshot's id, not {value!r}.")
        version = int(value) if key == "scan.snapshot-id" else value if key else reference.version
        return now if version is None else replace(now, view=version_of(table, version))

    def _before(self, table: Table, time: Any) -> View:
        return view_as_of(table, self.session.moment(time))

    def _time(self, expression: Tokens, scalar: Scalar) -> dt.datetime:
        if len(dotted(expression) or ()) > 1:
            raise Unsupported(
                f"AS OF takes one time for all rows, not a column{expression[0].place}. In place of Flink's "
                "lookup join, leave FOR SYSTEM_TIME AS OF out: a plain JOIN reads the latest snapshot."
            )
        try:
            value = whole(expression, Cursor.value)
        except InvalidInput:
            micros = scalar(compose("SELECT unix_micros(CAST((?) AS TIMESTAMP_LTZ))", expression))
            value = None if micros is None else Decimal(micros).scaleb(-6)
        if isinstance(value, int | float | Decimal):  # As in Spark, a number is seconds.
            value = int(value * 1000)
        return self.session.moment(value)


def version_of(table: Table, version: Any) -> View:
    """A snapshot by its id or its tag. As in Paimon, digits in quotes are a tag if there is one so named."""
    if type(version) not in (int, str):
        raise InvalidInput(f"{version!r} is neither a snapshot's id nor a tag.")
    if isinstance(version, str) and version.isdecimal() and find_tag(table, version) is None:
        return view_at(table, int(version))
    try:
        return view_at(table, version)
    except NotFound:
        if isinstance(version, str) and version in table.branches():
            raise NotFound(f"{version!r} is a branch. Read it as {table.name}$branch_{version}.") from None
        raise
