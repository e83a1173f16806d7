"""One table's changes on their way from the log to a commit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.cdc.changes import order, unfit
from lakehouse_assets.cdc.sink import rejects
from lakehouse_assets.cdc.sink.databases import columns, keyless, toast, uniqueness
from lakehouse_assets.cdc.sink.databases.compactor import Compactor
from lakehouse_assets.cdc.sink.databases.current import as_changes, check_rows, keys_of, rows_now
from lakehouse_assets.cdc.sink.databases.keys import key_problem
from lakehouse_assets.cdc.sink.databases.layout import Incompatible, Layout, layout_of
from lakehouse_assets.cdc.sink.databases.mirror import Mirror, MustReload
from lakehouse_assets.cdc.sink.databases.spool import Pending
from lakehouse_assets.cdc.sink.databases.state import Feed
from lakehouse_assets.cdc.sources.database import (
    Altered,
    Broken,
    Database,
    Decoded,
    Decoder,
    Difference,
    Position,
    Rows,
    SourceTable,
    Stale,
    Truncated,
)
from lakehouse_assets.cdc.spec import qualified
from lakehouse_assets.text.tokens import BadRow, Ints, Mask, mask
from storage_core import Table
from storage_core.engine import definition
from storage_core.errors import InvalidInput, LakehouseError, Unavailable
from storage_core.format.schema import (
    DELETE,
    INSERT,
    KIND_NAMES,
    ROW_KIND,
    UPDATE_BEFORE,
    TableSchema,
)
from storage_core.merge.key_order import find_keys

_DECODE_BYTES = 4 << 20
_MOST_MENDS = 100  # rows that one commit reads from the source one by one. With more, a reload is cheaper
_ARRIVAL, _TIME, _LOG = order.STAMP


@dataclass(eq=False)
class Tap:
    """A feed while the log is read. `waiting` are its undecoded changes, `numbers` their arrivals."""

    intake: "Intake"
    feed: Feed
    layout: Layout | None = None
    decoder: Decoder | None = None
    waiting: list[Rows] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    last: tuple[str, int] = ("", 0)  # the last decoded transaction, and how many of its items that was


class Intake:
    """Gathers changes over many transactions, and decodes them a few megabytes at a time.

    Decoded columns are named by field id, so a rename that comes later in the same commit costs nothing.
    """

    def __init__(self, mirror: Mirror, database: Database, compactor: Compactor | None) -> None:
        assert mirror.state is not None
        self.mirror, self.state, self._database = mirror, mirror.state, database
        self._compactor = compactor
        self.taps = [Tap(self, feed) for feed in self.state.feeds]
        self.pending = Pending()
        self.undecoded = 0  # bytes
        self.dirty = False  # whether there is more to commit than the position
        self._arrivals = self._changes = self._mends = 0
        self.truncated = self._incomplete = False

    def apply_declaration(self) -> None:
        """Bring the table in line with its declaration, even if no change comes, and check a load's count."""
        assert self.mirror.table is not None
        if self.state.expected is not None:
            if self.mirror.table.count() != self.state.expected:
                raise MustReload("two rows had the same key during its load")
            self.state.expected, self.dirty = None, True
        if not columns.is_as_declared(self.mirror):
            for tap in self.taps:
                before = tap.feed.fields
                tap.layout = columns.fit(self.mirror, tap.feed)
                self.dirty |= tap.feed.fields != before

    def take(self, tap: Tap, rows: Rows) -> None:
        """Take some changes."""
        if rows.decoder is not tap.decoder:
            self.decode()
            if rows.decoder.columns is not None:
                self.redefine(tap, self._database.compare(tap.feed.table, rows.decoder.columns))
            tap.decoder = rows.decoder
        tap.waiting.append(rows)
        tap.numbers.append(self._arrivals)
        self._arrivals += len(rows.items)
        self.undecoded += rows.size
        self.dirty = True
        if self.undecoded > _DECODE_BYTES:
            self.decode()

    def handle(self, tap: Tap, event: Truncated | Altered | Stale | Broken) -> None:
        """Take any other event."""
        source = tap.feed.table
        if isinstance(event, Stale):
            raise MustReload(event.reason)
        if isinstance(event, Broken):
            raise event.error
        if isinstance(event, Truncated):
            if len(self.taps) > 1:
                raise MustReload(f"{qualified(source.origin)}, one of its shards, was truncated")
            assert self.mirror.table is not None
            if not definition(self.mirror.table).options.ignore_delete:
                self.discard()
                self.dirty = self.truncated = True
            return
        if event.renamed and event.at <= tap.feed.loaded:
            raise MustReload("a column was renamed during its load")

        def after(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(event.renamed.get(name, name) for name in names if name not in event.dropped)

        change = msgspec.structs.replace
        altered = change(
            source,
            columns=tuple(change(it, name=name) for it in source.columns for name in after([it.name])),
            key=after(source.key),
            detail={**source.detail, **event.detail},
            identity=None if source.identity is None else after(source.identity),
        )
        self.redefine(tap, Difference(altered, event.dropped, event.renamed))

    def catch_up(self, tap: Tap, now: SourceTable) -> None:
        """Take the source's definition, as it is at the place that the log has reached."""
        if tap.feed.table != now:
            self.redefine(tap, self._database.catch_up(tap.feed.table, now))

    def redefine(self, tap: Tap, difference: Difference) -> None:
        """Bring a change of the source's definition to the table."""
        if difference == Difference(tap.feed.table):
            return
        self.decode()
        self.dirty, tap.decoder = True, None
        assert self.mirror.table is not None
        enforced = layout_of(self.mirror, tap.feed, definition(self.mirror.table)).enforced
        columns.redefine(self.mirror, tap.feed, difference)
        tap.layout = columns.fit(self.mirror, tap.feed)
        # The reload says what is wrong, if it still is.
        if key_problem(tap.layout) or (enforced and not tap.layout.enforced):
            raise MustReload(f"the key or the replica identity of {qualified(tap.feed.table.origin)} changed")

    def remove(self, tap: Tap) -> None:
        """Forget a shard that the source no longer has. Its rows stay."""
        self.decode()
        self.taps.remove(tap)
        self.state.feeds.remove(tap.feed)
        self.dirty = True

    def discard(self) -> None:
        """Drop the changes that have not been committed."""
        self.pending.close()
        for tap in self.taps:
            tap.waiting, tap.numbers = [], []
        self.undecoded, self._incomplete = 0, False

    def decode(self) -> None:
        """Turn the waiting changes into Arrow."""
        taps = [tap for tap in self.taps if tap.waiting]
        blocks = [block for tap in taps for block in self._blocks(tap)]
        self.undecoded = 0
        if len(taps) > 1 and blocks:  # a row that moves between shards must be deleted first
            assert self.mirror.table is not None
            schema = definition(self.mirror.table)
            joined = pa.concat_tables([_widened(b, schema) for b in blocks], promote_options="default")
            blocks = [joined.take(pc.sort_indices(joined[_ARRIVAL]))]
        for block in blocks:
            self.pending.add(block)

    def add(self, tap: Tap, decoded: Decoded) -> None:
        """Take changes that did not come from the log. They follow all that has been taken so far."""
        self.decode()
        arrivals = self._arrivals + 1 + np.arange(int(decoded.items.max(initial=0)) + 1)
        self._arrivals, self.dirty = int(arrivals[-1]), True
        self.pending.add(self._block(tap, decoded, arrivals, np.full(len(arrivals), self.state.time_ms)))

    def delete(self, rows: pa.Table) -> None:
        """Like `add`, the deletes of some rows that have the table's own names and types."""
        assert self.mirror.table is not None
        self.decode()
        fields = definition(self.mirror.table).by_name
        block = {str(fields[name].id): rows[name] for name in rows.column_names}
        block[order.OP] = np.full(len(rows), DELETE, np.int8)
        block[_ARRIVAL] = self._arrivals + 1 + np.arange(len(rows))
        self._arrivals, self._changes, self.dirty = (
            self._arrivals + len(rows),
            self._changes + len(rows),
            True,
        )
        self.pending.add(pa.table(block))

    def blocks(self, schema: TableSchema) -> Iterator[pa.Table]:
        """The changes that wait for the commit, under the table's names and with the stamps of `order`."""
        self.decode()
        return (_named(block, schema) for block in self.pending)

    def layout(self, tap: Tap) -> Layout:
        """How a feed's rows become the table's."""
        tap.layout = tap.layout or columns.fit(self.mirror, tap.feed)
        return tap.layout

    def commit(self, position: Position) -> None:
        """Commit everything taken so far, as the state at a transaction's end."""
        mirror, feeds = self.mirror, self.state.feeds
        self.decode()
        assert mirror.table is not None
        plan = mirror.plan(overwrite=self.truncated)
        for tap in self.taps:
            tap.layout = layout_of(mirror, tap.feed, plan.schema)
        before = None if self.truncated else mirror.table
        settled = not any(feed.ahead for feed in feeds)
        blocks = self._keyed(plan.schema, before, settled=settled)
        if self._incomplete:
            strict = settled and mirror.spec.unavailable == "fail"
            blocks = toast.filled(blocks, plan.schema.primary_key, before, strict=strict)
        try:
            unfed = self.state.unfed(plan.schema)
            staged = plan.run(_writable(block.drop_columns(unfed)) for block in blocks)
        except BadRow as bad:
            raise InvalidInput(
                f"{bad.reason.partition(':')[0]}: the source left a value out as unchanged, and the "
                "table has no earlier version of that row. Were rows deleted from it? To mend it, "
                f'{mirror.how_to_reload}, or accept null with unavailable="null".'
            ) from None
        for feed in feeds:
            feed.position = max(feed.position, position)
        compactor = self._compactor if mirror.settled and Compactor.suits(plan.schema.options) else None
        mirror.commit(replace(plan, compacts=compactor is None), [staged], rows=self._changes)
        if compactor and staged.data:
            compactor.after_commit(mirror.table)
        self.discard()
        self.dirty, self.truncated, self._changes, self._mends = False, False, 0, 0

    def _keyed(self, schema: TableSchema, before: Table | None, *, settled: bool) -> Iterator[pa.Table]:
        """The waiting changes, fitted to a key that the source does not enforce. `before` has the rows."""
        layouts, blocks = [self.layout(tap) for tap in self.taps], partial(self.blocks, schema)
        if layouts[0].keyless:
            return keyless.number_changes(blocks, before)
        enforced = all(layout.enforced for layout in layouts)
        if not schema.primary_key or (enforced and len(layouts) == 1):
            return blocks()
        if (keys := uniqueness.contested(blocks, schema.primary_key, before)) is None:
            return blocks()
        keeps_deleted = schema.options.ignore_delete
        if settled and not (keeps_deleted or self._incomplete) and all(map(self._has_old_rows, layouts)):
            fed = {it.name for own in layouts for n, it in own.fields.items() if not own.shaping.computes(n)}
            if untangled := uniqueness.untangled(blocks, keys, sorted(fed), before):
                return untangled
        found = rows_now(self._database, layouts, keys, schema.arrow).select(schema.primary_key)
        if len(twice := found.filter(find_keys(found.columns, found.columns) != np.arange(len(found)))):
            raise uniqueness.not_unique(twice, [layout.source for layout in layouts])
        if keeps_deleted or (enforced and not settled):  # the stored row is a deleted one, or a later version
            return blocks()
        raise MustReload("two rows had the same key for a while")

    def _has_old_rows(self, layout: Layout) -> bool:
        """Whether an update goes as a delete and an insert of whole rows, as its key may not be unique."""
        needed = len(self.taps) > 1 or not layout.enforced
        return bool(layout.key) and needed and layout.source.identity is None

    def _blocks(self, tap: Tap) -> Iterator[pa.Table]:
        waiting, firsts, tap.waiting, tap.numbers = tap.waiting, tap.numbers, [], []
        items = [item for rows in waiting for item in rows.items]
        counts = np.array([len(rows.items) for rows in waiting])
        ends = counts.cumsum()
        arrivals = np.arange(1, len(items) + 1) + np.repeat(np.array(firsts) - (ends - counts), counts)
        times = np.repeat(np.array([rows.time_ms for rows in waiting], np.int64), counts)
        refused: list[rejects.Reject] = []

        def place(index: int) -> tuple[str, int]:
            """An item's transaction, and its number among this table's items in that."""
            first = last = int(ends.searchsorted(index, "right"))
            while first and waiting[first - 1].at == waiting[last].at:
                first -= 1
            before = tap.last[1] if tap.last[0] == waiting[last].at else 0
            return waiting[last].at, before + index - int(ends[first] - counts[first]) + 1

        def convert(some: Sequence[Any], owners: Ints, first_row: int = 0) -> Iterator[pa.Table]:
            """`owners` index the items. `first_row` counts from 1 within an item that has been split."""
            try:
                block = self._convert(tap, some, arrivals[owners], times[owners])
            except Incompatible:
                raise
            except (InvalidInput, BadRow) as error:
                reason = f"{error.reason}." if isinstance(error, BadRow) else str(error)
            else:
                yield block
                return
            assert tap.decoder is not None
            if half := len(some) // 2:
                yield from convert(some[:half], owners[:half], first_row)
                yield from convert(some[half:], owners[half:], first_row and first_row + half)
            elif len(parts := tap.decoder.split(some[0])) > 1:
                yield from convert(parts, owners.repeat(len(parts)), 1)
            elif (mended := self._mended(tap, some[0], arrivals[owners], times[owners])) is not None:
                yield mended
            else:
                at, number = place(int(owners[0]))
                change = f"row {first_row} of change {number}" if first_row else f"change {number}"
                refused.append(self._refuse(tap, some[0], at, change, reason))

        if items:
            yield from convert(items, np.arange(len(items)))
            tap.last = place(len(items) - 1)
        if refused:
            assert self.mirror.job.rejects is not None
            self.mirror.rejected(rejects.record(self.mirror.job.catalog, self.mirror.job.rejects, refused))
        self.state.time_ms = max(self.state.time_ms, int(times.max(initial=0)))

    def _mended(self, tap: Tap, item: Any, arrivals: Ints, times: Ints) -> pa.Table | None:
        """In place of a change that cannot be taken, its row as the source has it now, if that can be."""
        layout = self.layout(tap)
        if self.mirror.job.rejects is not None or not layout.key:
            return None
        assert tap.decoder is not None
        self._mends += 1
        try:
            keys = keys_of(tap.decoder, item, layout) if self._mends <= _MOST_MENDS else None
            if keys is None:
                check_rows(self._database, layout)
                raise MustReload("the source held values for a while that the table cannot take")
            now = as_changes(keys, self._database.fetch(layout.source, keys, layout.reading()))
            block = self._block(tap, now, arrivals, times)
        except (InvalidInput, BadRow):
            return None
        tap.feed.fetched = self._database.bookmark()
        return block

    def _refuse(self, tap: Tap, item: Any, at: str, change: str, reason: str) -> rejects.Reject:
        mirror = self.mirror
        reason = mirror.shaping.discreet(reason)
        place = f"{change} of {qualified(tap.feed.table.origin)} at {self._database.describe(at)}"
        if mirror.job.rejects is None:
            raise InvalidInput(f"{place}: {reason} To set such changes aside, name a table with rejects=.")
        message = item if isinstance(item, bytes) else repr(item).encode()
        hidden = bool(mirror.spec.exclude_columns)  # the message would hold their values
        return rejects.Reject(
            mirror.full_name, str(mirror.job.source), place, reason, None if hidden else message
        )

    def _convert(self, tap: Tap, items: Sequence[Any], arrivals: Ints, times: Ints) -> pa.Table:
        assert tap.decoder is not None
        layout = self.layout(tap)
        decoded = tap.decoder(items, reading := layout.reading())
        if layout.source.documents and layout.lacks(decoded.rows.schema):
            # The table may have settled on other types than these documents alone suggest.
            tap.layout = columns.fit(self.mirror, tap.feed, layout.found(decoded.rows.schema))
            decoded = tap.decoder(items, reading := tap.layout.reading())
        block = self._block(tap, decoded, arrivals, times)
        self.mirror.warn(*sorted(reading.warnings))
        return block

    def _block(self, tap: Tap, decoded: Decoded, arrivals: Ints, times: Ints) -> pa.Table:
        layout = self.layout(tap)
        changes = int((decoded.kinds != UPDATE_BEFORE).sum())
        if layout.lacks(decoded.rows.schema):
            layout = tap.layout = columns.fit(self.mirror, tap.feed, layout.found(decoded.rows.schema))
        key = layout.shaping.source_key(layout.key)
        decoded, moved = _as_upserts(
            _with_texts(decoded, layout), None if self._has_old_rows(layout) else key
        )
        needy = np.logical_or.reduce([np.zeros_like(moved), *decoded.unsent.values()])
        feed = tap.feed
        if feed.ahead and (moved & needy).any():
            # The stored row of the old key may be from later than this change: gone, or another row.
            decoded = toast.from_source(decoded, moved & needy, key, lambda keys: self._fetch(layout, keys))
            feed.fetched = self._database.bookmark()
        stamps = {
            order.OP: decoded.kinds,
            _ARRIVAL: arrivals[decoded.items],
            _TIME: times[decoded.items],
            **{
                order.UNSENT + name.casefold(): flags for name, flags in decoded.unsent.items() if flags.any()
            },
        }
        events = pa.table(
            {**dict(zip(decoded.rows.column_names, decoded.rows.columns, strict=True)), **stamps}
        )
        block = _numbered(layout.cast(layout.shape(events)), layout)
        self._incomplete |= any(name.startswith(order.UNSENT) for name in block.column_names)
        self._changes += changes
        return block

    def _fetch(self, layout: Layout, keys: pa.Table) -> pa.Table:
        try:
            return self._database.fetch(layout.source, keys, layout.reading())
        except Unavailable:
            raise
        except LakehouseError as error:
            raise MustReload(f"a row that moved during its load could not be read ({error})") from None


def _with_texts(decoded: Decoded, layout: Layout) -> Decoded:
    """Where the log leaves a value out as unchanged, its text column is unchanged too."""
    rows, unsent = decoded.rows, dict(decoded.unsent)
    for name, flags in decoded.unsent.items():
        if (text := unfit.text_column(name)) in layout.fields:
            unsent[text] = flags
            if text not in rows.column_names:
                rows = rows.append_column(text, pa.nulls(len(rows), pa.string()))
    return decoded._replace(rows=rows, unsent=unsent)


def _as_upserts(decoded: Decoded, key: Sequence[str] | None) -> tuple[Decoded, Mask]:
    """Without updates' old halves, except as a delete where the key changed; and the rows that moved.

    With no `key`, every row that is updated counts as moved.
    """
    rows, kinds = decoded.rows, decoded.kinds.copy()
    moved, old = np.zeros(len(kinds), bool), np.flatnonzero(kinds == UPDATE_BEFORE)
    if not len(old):
        return decoded, moved
    same = np.full(len(old), key is not None)
    for name in key or ():
        same &= mask(pc.equal(rows[name].take(old), rows[name].take(old + 1)))
    kinds[old[~same]], kinds[old[~same] + 1], moved[old[~same] + 1] = DELETE, INSERT, True
    keep = kinds != UPDATE_BEFORE
    unsent = {name: flags[keep] for name, flags in decoded.unsent.items()}
    return Decoded(rows.filter(keep), kinds[keep], decoded.items[keep], unsent), moved[keep]


def _numbered(events: pa.Table, layout: Layout) -> pa.Table:
    names = {order.OP: order.OP, _ARRIVAL: _ARRIVAL}
    for name, stored in layout.fields.items():
        names |= {name: str(stored.id), order.UNSENT + name.casefold(): f"{order.UNSENT}{stored.id}"}
    return pa.table({names[name]: events[name] for name in events.column_names if name in names})


def _widened(block: pa.Table, schema: TableSchema) -> pa.Table:
    types = {str(field.id): field.type.arrow for field in schema.fields}
    try:
        return block.cast(pa.schema([(it.name, types.get(it.name, it.type)) for it in block.schema]))
    except pa.ArrowInvalid:
        raise MustReload("a column became DOUBLE, which would round a value that was on its way") from None


def _named(block: pa.Table, schema: TableSchema) -> pa.Table:
    """A block with every column of the table, and the stamps that `unsent` expects."""
    block, zeros = _widened(block, schema), np.zeros(len(block), np.int64)
    named = {order.OP: block[order.OP], _ARRIVAL: block[_ARRIVAL], _TIME: zeros, _LOG: zeros}
    has = set(block.column_names)
    for stored in schema.fields:
        number = str(stored.id)
        named[stored.name] = block[number] if number in has else pa.nulls(len(block), stored.type.arrow)
        if order.UNSENT + number in has:
            named[order.UNSENT + stored.name.casefold()] = block[order.UNSENT + number]
    return pa.table(named)


def _writable(events: pa.Table) -> pa.Table:
    rows = events.select([name for name in events.column_names if not name.startswith(order.PREFIX)])
    return rows.append_column(ROW_KIND, pa.array(KIND_NAMES).take(events[order.OP]))
