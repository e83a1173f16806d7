"""How far a reader has come in a table, in a form that it can store with its own rows."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Self

import msgspec

from storage_core import Catalog, NotFound, Table
from storage_core.engine.versions import READER


class Seen(msgspec.Struct, frozen=True, array_like=True):
    """One state of a table. The uuid tells its snapshot from another that has had the same id."""

    snapshot: int = 0
    uuid: str | None = None
    data_version: str | None = None

    @classmethod
    def at(cls, table: Table, snapshot_id: int) -> Self:
        if not snapshot_id:
            return cls()
        return cls(snapshot_id, table.snapshot(snapshot_id).uuid, table.data_version(snapshot=snapshot_id))

    @classmethod
    def latest(cls, table: Table) -> Self:
        snapshot = table.latest_snapshot()
        return cls.at(table, snapshot.id if snapshot else 0)

    def resume_from(self, table: Table, consumer: str) -> int | None:
        """A snapshot that is still kept and has the rows of this state. None if there is none."""
        with suppress(NotFound):
            if not self.snapshot or table.snapshot(self.snapshot).uuid == self.uuid:
                return self.snapshot
        with suppress(NotFound):
            held = table.consumers().get(consumer)
            if held and table.data_version(snapshot=held) == self.data_version:
                return held
        return None


def reader_of(name: str) -> str:
    """The consumer that keeps the snapshot of an input which the table `name` reflects."""
    return READER + name


def release(catalog: Catalog, name: str, inputs: Iterable[str]) -> None:
    """Let the inputs' snapshots expire that were kept for the table `name`."""
    for each in inputs:
        with suppress(NotFound):
            catalog.table(each).delete_consumer(reader_of(name))
