"""The Table's ways of reading."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any, BinaryIO

import pyarrow as pa

from storage_core.blob.files import Descriptor
from storage_core.blob.reader import Blobs
from storage_core.errors import InvalidInput
from storage_core.read.changes import plan_changelog, plan_changes
from storage_core.read.follow import Cursor, Update, follow
from storage_core.read.scan import chosen_columns, plan_scan
from storage_core.read.system import system_table
from storage_core.table.base import TableBase, named
from storage_core.write.conform import conform_keys


class Reading(TableBase):
    """Each call reads one snapshot: the latest, or the one chosen by `snapshot`, `tag` or `timestamp`."""

    @named
    def read(
        self,
        *,
        columns: Sequence[str] | None = None,
        where: str | None = None,
        snapshot: int | None = None,
        tag: str | None = None,
        timestamp: datetime | str | None = None,
    ) -> pa.Table:
        """The rows that pass `where`, a condition in Spark's SQL. A time with no zone is UTC.

        `columns` may hold paths, such as "address.city" or "payload.tags[0]::string".
        """
        view = self._history.at(snapshot=snapshot, tag=tag, timestamp=timestamp)
        return plan_scan(view, columns, where).to_table()

    @named
    def batches(
        self,
        *,
        columns: Sequence[str] | None = None,
        where: str | None = None,
        snapshot: int | None = None,
        tag: str | None = None,
        timestamp: datetime | str | None = None,
    ) -> pa.RecordBatchReader:
        """The same as `read`, in bounded memory."""
        view = self._history.at(snapshot=snapshot, tag=tag, timestamp=timestamp)
        return plan_scan(view, columns, where).to_batches()

    @named
    def count(
        self,
        *,
        where: str | None = None,
        snapshot: int | None = None,
        tag: str | None = None,
        timestamp: datetime | str | None = None,
    ) -> int:
        """How many rows `read` would give."""
        return plan_scan(self._history.at(snapshot=snapshot, tag=tag, timestamp=timestamp), [], where).count()

    @named
    def lookup(
        self,
        keys: Any,
        *,
        columns: Sequence[str] | None = None,
        snapshot: int | None = None,
        tag: str | None = None,
        timestamp: datetime | str | None = None,
        cache: bool | None = None,
    ) -> pa.Table:
        """The row of each primary key in `keys` that exists, in the order asked for.

        Buckets that are asked for often are copied to the local disk. `cache=True` copies them at once, and
        False reads only the table's files. The answer is the same.
        """
        from storage_core.lookup.finder import check_cache, finder_of  # most programs start without it

        check_cache(cache)
        view = self._history.at(snapshot=snapshot, tag=tag, timestamp=timestamp)
        wanted = conform_keys(keys, view.schema)
        return finder_of(self._history, view, chosen_columns(view.schema, columns)).rows(wanted, cache=cache)

    @named
    def open_blob(self, reference: bytes | pa.Scalar) -> BinaryIO:
        """A blob as a seekable file. References come from reading "<column>.reference"."""
        given = reference.as_py() if isinstance(reference, pa.Scalar) else reference
        try:
            value = Descriptor.decode(bytes(given) if isinstance(given, bytes | bytearray) else b"")
        except ValueError:
            raise InvalidInput(
                f"`open_blob` takes a value of '<column>.reference' that is not null, not {given!r:.60}."
            ) from None
        schemas = self._history.schemas
        return Blobs(self._history.layout, schemas.last_seen or schemas.latest()).open(value)

    @named
    def changes(
        self, start: int | str, end: int | str | None = None, *, columns: Sequence[str] | None = None
    ) -> pa.Table:
        """The net changes after `start` up to `end`: snapshot ids or tag names, with 0 for the empty table.

        "_row_kind" is +I, -D, or -U followed by +U. Rows come in the schema of `end`, by default the latest.
        """
        return plan_changes(self._history, start, end, columns).to_table()

    @named
    def change_batches(
        self, start: int | str, end: int | str | None = None, *, columns: Sequence[str] | None = None
    ) -> pa.RecordBatchReader:
        """The same as `changes`, a block at a time."""
        return plan_changes(self._history, start, end, columns).to_batches()

    @named
    def changelog(self, start: int | str, end: int | str | None = None) -> pa.Table:
        """What the table's changelog producer stored after `start` up to `end`."""
        return plan_changelog(self._history, start, end).to_table()

    @named
    def follow(
        self,
        *,
        after: int | str | None = None,
        since: datetime | str | None = None,
        consumer: str | None = None,
        columns: Sequence[str] | None = None,
        wait: timedelta | None = None,
    ) -> Iterator[Update]:
        """An update for each commit after a snapshot or tag (0: from the beginning), a time, or now.

        A named `consumer` resumes where it stopped instead, and holds back expiry. It moves past an update
        when the next is asked for. The iterator ends once nothing has come for `wait`, if that is given.
        """
        return follow(
            [Cursor(self._history, after=after, since=since, consumer=consumer, columns=columns)], wait
        )

    @named
    def system(self, name: str, *, snapshot: int | None = None, tag: str | None = None) -> pa.Table:
        """A system table, such as "snapshots", "files" or "partitions"."""
        return system_table(self._history, name, self._history.at(snapshot=snapshot, tag=tag))
