"""Tables whose rows the log sends under the names of others: those that inherit from them, or partitions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from lakehouse_assets.cdc.sources.database import (
    Boundary,
    Broken,
    Decoded,
    Decoder,
    Event,
    Reading,
    Rows,
    SourceColumn,
    SourceTable,
    Stale,
    Truncated,
)
from lakehouse_assets.cdc.sources.postgresql.catalog import declared, detail_of
from lakehouse_assets.cdc.spec import Origin


def origins_of(tables: Sequence[SourceTable]) -> dict[int, Origin]:
    """By oid, every table whose changes these need. One that is not mirrored itself is named by its oid."""
    children = {oid: ("", "", str(oid)) for table in tables for oid in detail_of(table).children}
    return children | {detail_of(table).oid: table.origin for table in tables}


def with_parents(events: Iterable[Event], tables: Sequence[SourceTable]) -> Iterator[Event]:
    """The events of `origins_of(tables)`, with each child's given to its parents too."""
    origins, parents = origins_of(tables), defaultdict[Origin, list[_Parent]](list)
    for table in (it for it in tables if detail_of(it).children):
        parent = _Parent(table, FamilyDecoder({}))
        for oid in (detail_of(table).oid, *detail_of(table).children):
            parents[origins[oid]].append(parent)
    as_they_are = {table.origin for table in tables if not detail_of(table).children}
    for event in events:
        if isinstance(event, Boundary) or event.origin in as_they_are:
            yield event
        if not isinstance(event, Boundary):
            yield from (parent.own(event) for parent in parents.get(event.origin, ()))


@dataclass(frozen=True, eq=False)
class FamilyDecoder:
    """Decodes the changes of several tables, by oid, into the columns that they have from their parent."""

    members: Mapping[bytes, Decoder]

    @property
    def columns(self) -> tuple[SourceColumn, ...] | None:
        """None: the log does not describe the parent, which is loaded again when its columns change."""
        return None

    def __call__(self, items: Sequence[bytes], reading: Reading, /) -> Decoded:
        assert reading.source is not None
        names = {column.name for column in reading.source.columns}
        inherited = replace(reading, reads=lambda name: name in names and reading.reads(name))
        oids, parts, owners = np.array([int.from_bytes(item[1:5]) for item in items]), [], []
        for oid in np.unique(oids):
            own = np.flatnonzero(oids == oid)
            parts.append(self.members[int(oid).to_bytes(4)]([items[at] for at in own.tolist()], inherited))
            owners.append(own[parts[-1].items])
        order = np.concatenate(owners).argsort(kind="stable")
        unchanged = {
            name: np.concatenate([it.unchanged.get(name, np.zeros(len(it.kinds), bool)) for it in parts])[
                order
            ]
            for name in {name for it in parts for name in it.unchanged}
        }
        rows = pa.concat_tables([it.rows for it in parts], promote_options="default").take(order)
        return Decoded(
            rows, np.concatenate([it.kinds for it in parts])[order], np.concatenate(owners)[order], unchanged
        )

    def split(self, item: bytes, /) -> Sequence[bytes]:
        """A message is one row's already."""
        return [item]


@dataclass
class _Parent:
    table: SourceTable
    decoder: FamilyDecoder

    def own(self, event: Event) -> Event:
        """A member's event as the parent's."""
        origin = self.table.origin
        if isinstance(event, Broken):
            return replace(event, origin=origin)
        if isinstance(event, Truncated):
            return Stale(origin, event.at, "a table that holds part of its rows was truncated")
        assert isinstance(event, Rows)
        if self.decoder.members.get(oid := event.items[0][1:5]) is not event.decoder:
            if not self._fits(event.decoder.columns or ()):
                return Stale(origin, event.at, "its columns or a replica identity changed")
            self.decoder = FamilyDecoder({**self.decoder.members, oid: event.decoder})
        return replace(event, origin=origin, decoder=self.decoder)

    def _fits(self, columns: Sequence[SourceColumn]) -> bool:
        sent, identity = {declared(it): it.identifies for it in columns}, self.table.identity
        return all(
            declared(it) in sent
            and (sent[declared(it)] or (identity is not None and it.name not in identity))
            for it in self.table.columns
        )
