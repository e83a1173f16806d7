"""The Table's ways of changing rows and columns."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import pyarrow as pa

from storage_core.errors import InvalidInput, LakehouseError
from storage_core.history.alter import Alteration, alter
from storage_core.history.carried import Progress
from storage_core.history.commit import Commit
from storage_core.history.evolve import evolve
from storage_core.history.history import History
from storage_core.iceberg.publish import keep_current
from storage_core.maintenance.tag_policy import maintain_tags
from storage_core.table.base import TableBase, changing, named
from storage_core.tasks import on_threads
from storage_core.write.blob_streams import run_with_streams
from storage_core.write.committer import commit_write
from storage_core.write.conform import as_reader
from storage_core.write.plan import WritePlan, plan_write

log = logging.getLogger("storage_core")


class Writing(TableBase):
    """Each write is one atomic commit.

    `commit_id` is a writer's name and a rising number: a write whose number has been reached is a no-op.
    `if_snapshot` raises `CommitConflict` if rows have changed since that snapshot. `progress` and `watermark`
    (a time, or epoch milliseconds) are committed with the rows. `blobs` gives BLOB columns apart from the
    rows: for each a path, binary file, bytes or None per row, which are copied one at a time.
    """

    @named
    def write(
        self,
        data: Any,
        *,
        commit_id: tuple[str, int] | None = None,
        if_snapshot: int | None = None,
        progress: Sequence[Progress] = (),
        watermark: datetime | int | None = None,
        blobs: Mapping[str, Iterable[Any]] | None = None,
    ) -> Commit:
        """Append, or upsert by primary key, Arrow, pandas or Polars rows.

        Columns go by name, and absent ones are null. An optional "_row_kind" column holds +I, -U, +U or -D.
        """
        plan = plan_write(
            self._history,
            commit_id=commit_id,
            if_snapshot=if_snapshot,
            progress=progress,
            watermark=watermark,
        )
        return self._run(plan, data, blobs)

    @named
    def overwrite(
        self,
        data: Any,
        *,
        where: str | None = None,
        commit_id: tuple[str, int] | None = None,
        if_snapshot: int | None = None,
        progress: Sequence[Progress] = (),
        watermark: datetime | int | None = None,
        blobs: Mapping[str, Iterable[Any]] | None = None,
    ) -> Commit:
        """Replace exactly the partitions that `where` chooses, or the whole table. Other rows fail."""
        plan = plan_write(
            self._history,
            overwrite=True,
            where=where,
            commit_id=commit_id,
            if_snapshot=if_snapshot,
            progress=progress,
            watermark=watermark,
        )
        return self._run(plan, data, blobs)

    @changing
    def alter(
        self,
        *,
        add: Mapping[str, str | pa.DataType] | None = None,
        drop: Sequence[str] = (),
        rename: Mapping[str, str] | None = None,
        widen: Mapping[str, str | pa.DataType] | None = None,
        order: Sequence[str] = (),
        options: Mapping[str, object] | None = None,
        comment: str | None = None,
    ) -> pa.Schema:
        """Change the definition in one step, rewriting no file, and return the new columns.

        Nested fields are named as "address.city" or "lines.element.price". `order` puts the columns it names
        first. An option set to None goes back to its default.
        """
        change = Alteration(drop, rename or {}, widen or {}, add or {}, order, options or {}, comment)
        return alter(self._history, change).arrow

    @changing
    def evolve(self, schema: pa.Schema) -> list[str]:
        """Add and widen columns until data of this schema fits. Returns a line for each change."""
        if not isinstance(schema, pa.Schema):
            raise InvalidInput(f"`evolve` takes a pyarrow.Schema, not a {type(schema).__name__}.")
        return evolve(self._history, schema)

    def _run(self, plan: WritePlan, data: Any, blobs: Mapping[str, Iterable[Any]] | None) -> Commit:
        staged = []
        if not plan.replayed:
            reader = as_reader(data)
            plan.check(reader.schema, types=False)
            staged.append(plan.run(reader) if blobs is None else run_with_streams(plan, reader, blobs))
        return tagged(self._history, plan, commit_write(self._history, plan, staged, on_threads))


def tagged(history: History, plan: WritePlan, result: Commit) -> Commit:
    """Make the tag and the Iceberg view that a write owes. The rows are in, so a failure is only logged."""
    options = plan.schema.options
    if result.committed and not options.write_only and options.tag_creation != "none":
        try:
            maintain_tags(history, options, dry_run=False, only_if_due=True)
        except LakehouseError as error:
            log.warning(
                "%s: the write is committed, but its tag was not made: %s", history.layout.name, error
            )
    keep_current(history)
    return result
