"""Sending a table's rows to a topic, and then each commit's changes, from wherever that last stopped."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec
import pyarrow as pa

from lakehouse_assets.clients.address import Address
from lakehouse_assets.common import checksums
from lakehouse_assets.common.positions import Seen
from lakehouse_assets.publish.messages import Encoder
from lakehouse_assets.publish.topic import Topic
from storage_core import Table
from storage_core.engine import plan_changes
from storage_core.engine.versions import READER, view_at
from storage_core.errors import NotFound, SnapshotExpired, Unsupported, about
from storage_core.format.schema import ROW_KIND

TRANSACTION_SECONDS = 5.0  # far below the minute after which the brokers abort one
BLOCK_ROWS = 8192

_RENEW_SECONDS = 3600.0  # the brokers forget an offset that is not committed for a week
_VERSION = 1


class _Note(msgspec.Struct, frozen=True):
    """The topic has everything up to `done`, and the first `rows` of the changes from there to `next`."""

    version: int = _VERSION
    done: Seen = Seen()
    next: Seen | None = None
    rows: int = 0
    checksum: int = 0  # of those rows, in case they come in another order next time


@dataclass(frozen=True, kw_only=True)
class Published:
    """What a call sent to a topic."""

    messages: int  # without tombstones
    snapshot: int  # the topic holds every change up to this one
    warnings: tuple[str, ...] = ()


class Publisher:
    """One table's way to one topic. After an error, close it and make another."""

    def __init__(
        self, table: Table, address: Address, *, columns: Sequence[str] | None, schemas: bool
    ) -> None:
        self._table, self._schemas = table, schemas
        columns = [columns] if isinstance(columns, str) else columns
        self._columns = None if columns is None else list(dict.fromkeys([*table.primary_key, *columns]))
        table.batches(columns=self._columns).close()
        self._topic = Topic(address, table.name)
        self._note: _Note | None = None
        self._stored: _Note | None = None
        self._stored_at = 0.0
        self._consumer = ""
        self._result = Published(messages=0, snapshot=0)

    def close(self) -> None:
        """Disconnect."""
        self._topic.close()

    def catch_up(self) -> Published:
        """Publish all that has been committed so far."""
        with about(self._table.name):
            self._result = Published(messages=0, snapshot=0)
            note = self._note = self._note or self._resume()
            at, end = self._found(note.done, self._consumer), Seen.latest(self._table).snapshot
            if note.next:
                at = self._send(at, self._found(note.next, self._consumer + "-first"), note)
            while at < end:
                at = self._send(at, at + 1 if at else end, _Note())
            self._commit(due=True)
            return replace(self._result, snapshot=at)

    def _resume(self) -> _Note:
        topic, table = self._topic, self._table
        place, incarnation = topic.identity()
        family = f"{READER}kafka-{topic.name[:100]}-{place:08x}-"
        self._consumer = f"{family}{incarnation:08x}"
        text, held = topic.claim(), table.consumers()
        for name in held:  # of a topic that was deleted and made again
            if name.startswith(family) and not name.startswith(self._consumer):
                table.delete_consumer(name)
        if text is not None:
            with suppress(msgspec.DecodeError):
                if (note := msgspec.json.decode(text, type=_Note)).version == _VERSION:
                    return note
            raise Unsupported(
                f"the position in {topic.address} is not one that this release stores. Upgrade, or if the "
                "group's offsets were reset, delete the group."
            )
        if self._consumer not in held:
            return _Note()
        self._warn(
            f"Kafka has forgotten the position, so changes after snapshot {held[self._consumer]} may repeat."
        )
        return _Note(done=Seen.at(table, held[self._consumer]))

    def _found(self, seen: Seen, consumer: str) -> int:
        if (snapshot := seen.resume_from(self._table, consumer)) is None:
            raise SnapshotExpired(
                f"{self._topic.address} has the changes up to snapshot {seen.snapshot}, which has expired or "
                "was another table's. Publish to a new topic, or delete this one and create it again."
            )
        return snapshot

    def _send(self, start: int, end: int, begun: _Note) -> int:
        """Send the changes between two snapshots, but for those that `begun` says were sent."""
        table = self._table
        done, target = Seen.at(table, start), Seen.at(table, end)
        if not start:
            table.set_consumer(self._consumer + "-first", end)
        if done.data_version != target.data_version:
            schema = view_at(table, end).schema
            # A column that was chosen may be younger than the snapshot.
            known = {name.casefold() for name in schema.by_name}
            columns = self._columns and [name for name in self._columns if name.casefold() in known]
            plan = plan_changes(table, start, end, columns=columns)
            fields, snapshot = schema.select(plan.schema.names[:-1]), table.snapshot(end)
            encode = Encoder(
                table.name, fields, schema.primary_key, snapshot, initial=not start, schemas=self._schemas
            )
            rows = checksum = 0
            for block in _blocks(plan.to_batches(), cut=begun.rows):
                if rows >= begun.rows:
                    sent = self._topic.send(encode(block))
                    self._result = replace(self._result, messages=self._result.messages + sent)
                rows += len(block)
                checksum = (checksum + int(checksums.of_rows(pa.table(block)).sum())) % 2**64
                if rows - len(block) < begun.rows <= rows and (rows, checksum) != (
                    begun.rows,
                    begun.checksum,
                ):
                    break
                if rows >= begun.rows:
                    begun, self._note = _Note(), _Note(_VERSION, done, target, rows, checksum)
                    self._commit()
            if begun.rows:
                self._warn(
                    f"Snapshot {end} was sent in part and now reads differently, so all of it is sent."
                )
                return self._send(start, end, _Note())
        self._note = _Note(done=target)
        self._commit()
        return end

    def _commit(self, *, due: bool = False) -> None:
        assert self._note is not None
        waited = time.monotonic() - self._stored_at
        if self._note == self._stored and waited < _RENEW_SECONDS:
            return
        if not due and self._topic.open_seconds < TRANSACTION_SECONDS:
            return
        self._topic.commit(msgspec.json.encode(self._note).decode())
        first = not (self._stored and self._stored.done.snapshot)
        self._stored, self._stored_at = self._note, time.monotonic()
        if snapshot := self._note.done.snapshot:
            if self._table.consumers().get(self._consumer, 0) < snapshot:
                self._table.set_consumer(self._consumer, snapshot)
            if first:
                with suppress(NotFound):
                    self._table.delete_consumer(self._consumer + "-first")

    def _warn(self, warning: str) -> None:
        self._result = replace(self._result, warnings=(*self._result.warnings, warning))


def _blocks(batches: pa.RecordBatchReader, *, cut: int) -> Iterator[pa.RecordBatch]:
    """Small blocks that part no update from its old row, one of which ends after `cut` rows."""
    held = None
    for batch in batches:
        rest = pa.concat_batches([held, batch]) if held else batch
        while len(rest):
            size = min(len(rest), cut if 0 < cut < BLOCK_ROWS else BLOCK_ROWS)
            size += rest[ROW_KIND][size - 1].as_py() == "-U"
            if size > len(rest):
                break
            yield rest[:size]
            rest, cut = rest[size:], cut - size
        held = rest
