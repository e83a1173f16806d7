"""An index's entries as of any version of its source, however far the index itself has come."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.common.positions import reader_of
from lakehouse_assets.index.definition import Index, Reflected, as_built, defined_by, entry_fields
from storage_core import Corrupt, InvalidInput, NotFound, Table
from storage_core.engine.lookups import Finder, Matches, match, together
from storage_core.engine.reads import METADATA, plan_between
from storage_core.engine.rows import find_keys
from storage_core.engine.versions import View, view_of
from storage_core.format.schema import ROW_KIND

# The corrections are held in memory, and travel to every task of a join.
LARGEST_CORRECTION_BYTES = 16 * 2**20


class Unusable(Exception):
    """The index cannot answer, for the reason given. Its source still can."""


@dataclass(frozen=True)
class Entries:
    """Those of the index table at `view`, less the `removed` and with the `added`. Picklable."""

    view: View
    removed: pa.Table
    added: pa.Table

    @cached_property
    def _finder(self) -> Finder:
        return Finder(self.view, self.view.schema.key, self.view.schema.bucket_key)

    def find(self, values: pa.Table, *, cache: bool | None, threads: bool = True) -> Matches:
        """Each row of values of the indexed columns with each of its entries, in no order."""
        found = self._finder.find(values, cache=cache, threads=threads)
        if self.removed.num_rows and len(found.asked):
            found = found.where(find_keys(found.rows.columns, self.removed.columns) < 0)
        if not self.added.num_rows:
            return found
        new = match(values, self.added, self.view.schema.bucket_key)
        return together([found, new], self.added.schema)


def entries_at(index: Index, table: Table, source: Table, wanted: View) -> Entries:
    """The entries of the rows in `wanted`, a version of `source`. `table` is the index's own."""
    try:
        (view, reflected), now = as_built(table), view_of(source)
        if defined_by(table.name, view.schema) != index:
            raise Unusable("it was built on other columns, or of another table")
        if reflected is None:
            raise Unusable("it has not been built")
        if not reflected.is_intact(view):
            raise Unusable("another writer has changed its rows")
        _check_columns(index, reflected, view, wanted)
        view.entries()
        if reflected.seen.data_version == wanted.data_version():
            return Entries(view, view.schema.arrow.empty_table(), view.schema.arrow.empty_table())
        _check_columns(index, reflected, view, now)
        if (start := reflected.seen.resume_from(source, reader_of(index.name))) is None:
            raise Unusable("the snapshot that it reflects is gone")
        built = replace(now, snapshot=source.snapshot(start) if start else None, tag=None)
        ends = sorted([built, replace(wanted, schema=now.schema)], key=lambda end: end.id)
        name = ("corrections", now.layout.home, *(end.snapshot and end.snapshot.uuid for end in ends))
        changes = METADATA.get(
            (*name, view.schema.key, reflected.columns),
            partial(_changes, source, ends[0], ends[1], view.schema.arrow),
            lambda found: sum(part.get_total_buffer_size() for part in found),
        )
    except (Corrupt, NotFound) as error:
        raise Unusable(str(error).rstrip(".")) from None
    if not changes:
        raise Unusable("too much has changed since the snapshot that it reflects")
    return Entries(view, *(changes if ends[0] is built else changes[::-1]))


def _check_columns(index: Index, reflected: Reflected, own: View, source: View) -> None:
    try:
        fields = entry_fields(index, source.schema)
    except InvalidInput:
        fields = ()
    if not reflected.has_columns(fields) or own.schema.key != tuple(field.name for field in fields):
        raise Unusable("the source's columns have changed")


def changed_entries(changes: pa.RecordBatchReader, most_bytes: int) -> tuple[pa.Table, ...]:
    """Of the source's changes, the entries that go and those that come. Nothing if they are too many."""
    batches, size = [], 0
    for batch in changes:
        batches.append(batch.drop_null())
        if (size := size + batch.nbytes) > most_bytes:
            return ()
    rows = pa.Table.from_batches(batches, changes.schema)
    gone, entries = pc.starts_with(rows[ROW_KIND], "-"), rows.drop_columns(ROW_KIND)
    return entries.filter(gone), entries.filter(pc.invert(gone))


def _changes(source: Table, old: View, new: View, schema: pa.Schema) -> tuple[pa.Table, ...]:
    changes = plan_between(source, old, new, schema.names).to_batches()
    parts = changed_entries(changes, LARGEST_CORRECTION_BYTES)
    return tuple(part.cast(schema).combine_chunks() for part in parts)
