"""The table that a statement changes, and committing to it as if statements ran one at a time."""

import random
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow.compute as pc

from lakehouse_assets.sql.cursor import Cursor
from lakehouse_assets.sql.pushdown import find_field
from lakehouse_assets.sql.session import Name, Session
from lakehouse_assets.sql.sources import Reads
from storage_core import Commit, CommitConflict, InvalidInput, SnapshotExpired, Table, Unsupported
from storage_core.engine import commit_write, plan_write
from storage_core.engine.reads import plan_between
from storage_core.engine.schemas import check_writable, check_write
from storage_core.engine.versions import View, view_of
from storage_core.errors import about, suggest
from storage_core.expr.filters import Where, bind
from storage_core.expr.predicate import passes
from storage_core.format.schema import TableSchema
from storage_core.types.datatypes import Field

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

T = TypeVar("T")


@dataclass(frozen=True)
class Target:
    """One attempt's view of the table, and what the attempt has read."""

    table: Table
    view: View
    reads: Reads

    @property
    def schema(self) -> TableSchema:
        return self.view.schema

    def commit(self, df: "DataFrame", **terms: Any) -> Commit:
        """Write the rows, unless rows of the table that they were computed from have changed since."""
        from lakehouse_assets.spark.actions import stop_if_cancelled
        from lakehouse_assets.spark.writer import commit_runner, stage

        filters, seen = self.reads.filters_on(self.view), self.view
        plan = plan_write(self.table, if_snapshot=seen.id if filters else None, **terms)
        if _columns(plan.schema) != _columns(self.schema):
            raise CommitConflict(f"{self.table.name}: its columns changed during the statement.")
        staged = stage(df, self.table, plan)
        while True:
            stop_if_cancelled()
            try:
                return commit_write(
                    self.table, plan, staged, runner=commit_runner(df.sparkSession, self.table)
                )
            except CommitConflict:
                latest = view_of(self.table)
                if not filters or latest.id <= seen.id or self._touched(seen, latest, filters):
                    plan.abort(staged)
                    raise
                plan, seen = replace(plan, if_snapshot=latest.id), latest

    def _touched(self, old: View, new: View, filters: Collection[Where | None]) -> bool:
        """Whether a row that passes any filter, before or after, changed between the two versions."""
        if None in filters or new.schema.id != self.schema.id:
            return True
        predicates = [bind(where, self.schema) for where in filters if where]
        try:
            changes = plan_between(self.table, old, new, None)
            blocks = (block for task in changes.tasks for block in task())
            return any(pc.any(passes(each, block)).as_py() for block in blocks for each in predicates)
        except SnapshotExpired:
            return True


def read_target(session: Session, cursor: Cursor) -> Name:
    """The name of the table to change."""
    name = session.name(cursor.name("a table"))
    if cursor.peek().kind == "hint" and "OPTIONS" in cursor.peek().text.upper():
        raise Unsupported(
            f"a write takes no OPTIONS hint{cursor.peek().place}. Set them with ALTER TABLE ... SET "
            "TBLPROPERTIES, and name a branch as table$branch_name."
        )
    return name


def open_target(session: Session, name: Name) -> Target:
    reads = Reads(session)
    target = Target(session.table(name), reads.current(name), reads)
    check_not_derived(name.table, check_writable(target.schema))
    return target


def check_not_derived(name: str, schema: TableSchema) -> None:
    """Refuse to change rows that only a refresh may."""
    with about(name):
        check_write(schema)


def attempts(session: Session, name: Name, attempt: Callable[[Target], T]) -> T:
    """Run a statement, and again on the latest snapshots for as long as other writers get in its way."""
    started, lost = time.monotonic(), 0
    while True:
        began, target = time.monotonic(), open_target(session, name)
        try:
            return attempt(target)
        except CommitConflict:
            options, now = target.schema.options, time.monotonic()
            if lost == options.max_retries or now - started > options.commit_timeout.total_seconds():
                raise CommitConflict(
                    f"{name.table}: other writers changed the rows that the statement reads during each of "
                    f"{lost + 1} attempts. Nothing was committed. Narrow it, or raise 'commit.timeout'."
                ) from None
            lost += 1
            longest = min((now - began) * lost / 2, options.max_retry_wait.total_seconds())
            time.sleep(random.uniform(0, longest))  # noqa: S311 - it only keeps writers out of step


def column_named(fields: tuple[Field, ...], name: str, inside: str = "") -> Field:
    """A column or a member of one, in any letter case."""
    if found := find_field(fields, name):
        return found
    raise InvalidInput(f"there is no column {inside + name!r}. {suggest(name, (f.name for f in fields))}")


def _columns(schema: TableSchema) -> tuple[object, ...]:
    return schema.fields, schema.primary_key, schema.partition_by
