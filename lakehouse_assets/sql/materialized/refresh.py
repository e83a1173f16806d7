"""Bringing a materialized table up to its inputs, in one commit that also records their snapshots."""

import time
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import pyarrow as pa
from pyspark.sql import DataFrame

from lakehouse_assets.common.positions import reader_of, release
from lakehouse_assets.spark.actions import run_action, stop_if_cancelled
from lakehouse_assets.spark.failures import is_spark_failure
from lakehouse_assets.spark.writer import commit_runner, stage
from lakehouse_assets.sql.create import Definition, fields_of
from lakehouse_assets.sql.errors import as_lakehouse_error
from lakehouse_assets.sql.materialized.grain import Grain, check_deterministic, find_grain, with_row_key
from lakehouse_assets.sql.materialized.incremental import Delta, Incremental
from lakehouse_assets.sql.materialized.result import alterations, check_keys, null_key, repeated_key
from lakehouse_assets.sql.materialized.shape import NeedsFull, Select, outline
from lakehouse_assets.sql.materialized.status import (
    changed_inputs,
    check_layout,
    check_no_cycle,
    input_states,
    outdated,
    plan_of,
    used_columns,
    written_by_others,
)
from lakehouse_assets.sql.materialized.stored import MaterializedQuery, Reflected, stored_in, zone_text
from lakehouse_assets.sql.queries import planned_frame
from lakehouse_assets.sql.session import ZONE, Name, Session
from lakehouse_assets.sql.sources import ROW_KEY, Reads
from lakehouse_assets.sql.targets import column_named
from storage_core import (
    AlreadyExists,
    Commit,
    CommitConflict,
    InvalidInput,
    LakehouseError,
    Progress,
    SnapshotExpired,
    Table,
    Unsupported,
)
from storage_core.engine import commit_write, definition, plan_write
from storage_core.engine.schemas import PROGRESS, QUERY_OPTION
from storage_core.engine.versions import View
from storage_core.errors import about
from storage_core.format.schema import ROW_KIND
from storage_core.types.datatypes import STRING, Field

_ATTEMPTS = 5
_ANSI = "spark.sql.ansi.enabled"
_OTHER_SETTINGS = "Spark's ANSI mode is not that of the last refresh"


@dataclass(frozen=True, kw_only=True)
class Refreshed:
    """`reason` says why a refresh was a full one. `inputs` are the snapshots that the table now reflects."""

    action: Literal["none", "incremental", "full"]
    reason: str | None = None
    commit: Commit | None = None
    written: int = 0
    deleted: int | None = 0
    inputs: Mapping[str, int] = field(default_factory=dict)


def refresh(
    session: Session,
    name: str,
    *,
    stored: MaterializedQuery | None = None,
    layout: Definition | None = None,
    full: bool = False,
) -> Refreshed:
    """Refresh a table. With `stored` that becomes its definition, and with `layout` it is made if need be."""
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            with ExitStack() as scope, about(name):
                return _Refresh(session, name, stored, layout, scope).run(full=full)
        except (CommitConflict, AlreadyExists):
            # Another refresh came first, and may have left nothing to do.
            if attempt == _ATTEMPTS:
                raise
    raise AssertionError


class _Refresh:
    def __init__(
        self,
        session: Session,
        name: str,
        stored: MaterializedQuery | None,
        layout: Definition | None,
        scope: ExitStack,
    ) -> None:
        self._caller, self._name, self._layout = session, name, layout
        catalog = session.catalog
        self._table = session.table(Name(name)) if layout is None or catalog.has_table(name) else None
        self._old = stored_in(self._table) if self._table else None
        # Read before the inputs, so that it is never ahead of them.
        self._text = self._table.progress(PROGRESS) if self._table else None
        self._reflected = Reflected.parse(self._text)
        stored = stored or self._old or MaterializedQuery("")
        check_no_cycle(catalog, name, stored)
        self._check_layout()
        # A definition that names no time zone keeps that of its rows, and a new one takes the caller's.
        zone = next((it.zone for it in (stored, self._old, self._reflected) if it and it.zone), None)
        if zone is None:
            plan_of(Reads(session), stored)  # which refuses a bad query before Spark is started
            zone = zone_text(str(session.spark.conf.get(ZONE)))
        self._stored, self._session = replace(stored, zone=zone), session.in_zone(zone, scope)
        self._options = self._stored.options_since(self._old)
        self._reads = Reads(self._session)
        self._plan, self._sources = plan_of(self._reads, self._stored)
        self._tables = {source.name: source for source in self._sources.values()}
        for source in self._tables.values():
            scope.enter_context(catalog.table(source.name).pin(snapshot=source.view.id or None))
        self._columns = used_columns(self._reads, self._plan, self._sources)
        self._inputs = input_states(self._sources, self._columns)

    def run(self, *, full: bool) -> Refreshed:
        done = self._refreshed("a full refresh was asked for" if full else self._outdated())
        catalog = self._session.catalog
        if self._table and (self._options or self._layout):  # which makes no new schema if nothing differs
            layout = self._layout or Definition()
            self._table.alter(options={**layout.options, **self._options}, comment=layout.comment)
        for name, source in self._tables.items():
            if source.view.id:
                catalog.table(name).set_consumer(reader_of(self._name), source.view.id)
        earlier = self._reflected.inputs if self._reflected else {}
        release(catalog, self._name, earlier.keys() - self._tables.keys())
        return replace(done, inputs={name: source.view.id for name, source in self._tables.items()})

    def _refreshed(self, reason: str | None) -> Refreshed:
        changed = changed_inputs(self._reflected, self._inputs) if self._reflected and not reason else []
        if not (reason or changed):
            return Refreshed(action="none")

        def work() -> Refreshed:
            try:
                return self._incremental(changed) if reason is None else self._full(reason)
            except NeedsFull as needed:
                why = str(needed)
            return self._full(why)

        return run_action(self._session.spark, work, description=f"Refresh {self._name}")

    def _outdated(self) -> str | None:
        if reason := outdated(self._reflected, self._stored, self._inputs):
            return reason
        assert self._reflected is not None
        if self._table and (reason := written_by_others(self._table)):
            return reason
        # Before Spark has started it is unknown, and starting Spark is too much for a table that is current.
        if self._caller.setting(_ANSI) and self._reflected.settings != self._settings:
            return _OTHER_SETTINGS
        return self._stored.volatile and f"its query uses {self._stored.volatile}"

    @cached_property
    def _frame(self) -> DataFrame:
        return planned_frame(self._reads, self._plan)

    @cached_property
    def _fields(self) -> list[Field]:
        fields = fields_of(self._frame)
        names = [field.name.lower() for field in fields]
        if twice := next((name for name in names if [*names, ROW_KEY].count(name) > 1), None):
            raise InvalidInput(f"its query has a column {twice!r} too many. Rename it with AS.")
        return fields

    @property
    def _key(self) -> list[str]:
        """The primary key as declared, in the letter case of the query's columns."""
        declared = (
            self._table.primary_key if self._table else self._layout.primary_key if self._layout else []
        )
        fields = tuple(self._fields)
        return [] if list(declared) == [ROW_KEY] else [column_named(fields, name).name for name in declared]

    @property
    def _settings(self) -> str:
        return f"{self._stored.zone} {str(self._caller.spark.conf.get(_ANSI)).lower()}"

    def _analysis(self) -> tuple[list[Select], Grain]:
        selects = outline(self._plan.tokens, self._sources)
        return selects, find_grain(self._reads, selects, self._fields, self._key)

    def _progress(self, grain: Grain | None) -> list[Progress]:
        names, now = grain.names if grain and not self._key else [], int(time.time() * 1000)
        state = Reflected(1, self._stored.fingerprint, self._inputs, self._settings, names, now)
        return [Progress(PROGRESS, state.text(), self._text)]

    def _incremental(self, changed: list[str]) -> Refreshed:
        assert self._table is not None
        assert self._reflected is not None
        if self._stored.refresh_mode == "full":
            raise NeedsFull("its refresh mode is FULL")
        selects, grain = self._analysis()
        check_deterministic(self._reads, self._plan.tokens, self._sources)
        if self._reflected.settings != self._settings:
            raise NeedsFull(_OTHER_SETTINGS)
        if alterations(self._table, self._fields) or self._reflected.grain != (
            [] if self._key else grain.names
        ):
            raise NeedsFull("the columns of its result have changed")
        before = {name: self._earlier(name) for name in changed}
        work = Incremental(self._reads, self._plan.tokens, selects, grain, before, self._columns, self._table)
        try:
            delta = work.delta()
        except SnapshotExpired as error:
            raise NeedsFull(f"a snapshot that it needs has expired ({error})") from None
        except Exception as failure:
            if is_spark_failure(failure) and "spark.driver.maxResultSize" in str(failure):
                raise NeedsFull("the affected rows exceed spark.driver.maxResultSize") from None
            # An old row may meet a new one that it never does in the result, and divide by zero, say.
            if is_spark_failure(failure) and isinstance(cause := as_lakehouse_error(failure), InvalidInput):
                raise NeedsFull(f"tracing the changes failed ({cause})") from None
            raise
        records = self._records(delta) if delta else self._table.schema.empty_table()
        stop_if_cancelled()
        commit = self._table.write(records, progress=self._progress(grain))
        written, deleted = (delta.rows.num_rows, delta.gone.num_rows) if delta else (0, 0)
        return Refreshed(action="incremental", commit=commit, written=written, deleted=deleted)

    def _earlier(self, name: str) -> View:
        assert self._reflected is not None
        table, now = self._session.catalog.table(name), self._tables[name].view
        start = self._reflected.inputs[name].seen.resume_from(table, reader_of(self._name))
        if start is None or start > now.id:
            raise NeedsFull(f"the snapshot of {name} that it reflected is gone")
        return replace(now, snapshot=table.snapshot(start) if start else None)

    def _records(self, delta: Delta) -> pa.Table:
        if self._key:
            check_keys(delta.rows, self._key)
        kinds = [(delta.rows, "+I"), (delta.gone, "-D")]
        parts = [rows.append_column(ROW_KIND, pa.repeat(kind, rows.num_rows)) for rows, kind in kinds]
        return pa.concat_tables(parts, promote_options="permissive")

    def _full(self, reason: str) -> Refreshed:
        grain = None
        if not self._key and not self._stored.volatile:
            with suppress(NeedsFull):
                grain = self._analysis()[1]
        df = self._frame if self._key else with_row_key(self._frame, grain)
        progress = self._progress(grain)
        if self._table is None:
            commit = self._first(df, progress)
        elif alterations(self._table, self._fields) or self._stored.fingerprint != (
            self._old and self._old.fingerprint
        ):
            commit = self._redefined(self._table, df, progress)
        else:
            commit = self._overwrite(self._table, df, progress)
        return Refreshed(action="full", reason=reason, commit=commit, written=commit.rows, deleted=None)

    def _first(self, df: DataFrame, progress: list[Progress]) -> Commit:
        assert self._layout is not None
        own = [] if self._key else [Field(-1, ROW_KEY, STRING)]
        options = self._layout.options | {key: value for key, value in self._stored.options.items() if value}
        made = replace(
            self._layout, fields=[*self._fields, *own], primary_key=self._key or [ROW_KEY], options=options
        )
        table = made.create(self._session, self._name)
        try:
            return self._overwrite(table, df, progress)
        except BaseException:
            if table.latest_snapshot() is None:
                self._session.catalog.drop_table(self._name)
            raise

    def _redefined(self, table: Table, df: DataFrame, progress: list[Progress]) -> Commit:
        """A new definition and its rows are prepared on a branch, so that a failure changes nothing."""
        name = f"refresh-{uuid.uuid4().hex}"
        branch = table.create_branch(name)
        try:
            # The columns of a table that has a query cannot be altered.
            branch.alter(**alterations(branch, self._fields), options={QUERY_OPTION: None})
            branch.alter(options=self._options | {QUERY_OPTION: self._stored.query})
            rows = self._overwrite(branch, df, progress).rows
            return replace(table.fast_forward(name, force=True), rows=rows)
        finally:
            with suppress(LakehouseError):
                table.delete_branch(name)

    def _overwrite(self, table: Table, df: DataFrame, progress: list[Progress]) -> Commit:
        plan = plan_write(table, overwrite=True, progress=progress)
        try:
            staged = stage(df, table, plan)
        except InvalidInput as error:
            nulls = [
                name
                for name in self._key
                if f"{name!r} is part of the primary key, but is null" in str(error)
            ]
            raise null_key(nulls[0]) if nulls else error from None
        try:
            # The rows of one key meet in one task, which stores one of them.
            stored = sum(entry.file.rows for part in staged for entry in part.data)
            if stored < sum(sum(part.rows.values()) for part in staged):
                raise repeated_key(df, self._key)
            stop_if_cancelled()
            return commit_write(table, plan, staged, runner=commit_runner(df.sparkSession, table))
        except (CommitConflict, InvalidInput):
            plan.abort(staged)
            raise

    def _check_layout(self) -> None:
        layout = self._layout
        if layout is None:
            return
        check_layout(layout)
        key = [name.lower() for name in layout.primary_key]
        if self._table is not None:
            schema = definition(self._table)
            now = [[name.lower() for name in names] for names in (schema.primary_key, schema.partition_by)]
            if now != [key or [ROW_KEY], [name.lower() for name in layout.partition_by]]:
                raise Unsupported("its primary key and its partitions cannot change. Drop the table first.")
