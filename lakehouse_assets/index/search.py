"""Finding a table's rows through an index."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.index.definition import Index, entry_fields, stored_index
from lakehouse_assets.index.entries import Unusable, entries_at
from storage_core import Catalog, Corrupt, InvalidInput, NotFound
from storage_core.engine.lookups import Finder, check_cache, firsts, match, together
from storage_core.engine.reads import chosen_columns, plan_view_scan
from storage_core.engine.rows import as_reader, cast_column
from storage_core.engine.versions import View, view_of
from storage_core.errors import about
from storage_core.expr.filters import Where, all_of, one_of
from storage_core.types.datatypes import Field
from storage_core.types.values import contiguous

_log = logging.getLogger(__name__)

_LISTED_VALUES = 2_000  # Beyond this a filter costs more to check than it saves.


def lookup(
    catalog: Catalog,
    index: str | Index,
    values: Any,
    *,
    columns: Sequence[str] | None = None,
    snapshot: int | None = None,
    tag: str | None = None,
    timestamp: datetime | str | None = None,
    cache: bool | None = None,
) -> pa.Table:
    """The rows of the indexed table that match a row of `values`, a frame of the indexed columns.

    They come in the order of the values, and nulls match nothing. The other arguments are `Table.lookup`'s.
    An index that reflects another snapshot is corrected from the table's changes, and one that is unusable is
    replaced by a scan, so the answer is always right. Given as an `Index`, it need not even exist.
    """
    declared = index if isinstance(index, Index) else stored_index(catalog.table(index))
    source = catalog.table(declared.source)
    with about(source.name):
        check_cache(cache)
        view = view_of(source, snapshot=snapshot, tag=tag, timestamp=timestamp)
        shown = chosen_columns(view.schema, columns)
    wanted = _cast(declared, as_reader(values).read_all(), entry_fields(declared, view.schema))
    if not wanted.num_rows:
        return view.files.empty(shown)
    wanted = wanted.filter(firsts(wanted.columns))
    try:
        entries = entries_at(declared, catalog.table(declared.name), source, view)
        keys = entries.find(wanted, cache=cache).in_order().rows.select(view.schema.primary_key)
    except (Unusable, Corrupt, NotFound) as why:
        _log.warning("%s is scanned, as its index %s cannot be used: %s", source.name, declared.name, why)
        with about(source.name):
            return _scanned(view, wanted, shown)
    with about(source.name):
        return Finder(view, shown).rows(keys, cache=cache)


def _cast(index: Index, given: pa.Table, fields: tuple[Field, ...]) -> pa.Table:
    with about(index.name):
        if sorted(given.column_names) != sorted(index.columns):
            raise InvalidInput(f"give values of {list(index.columns)}, not of {given.column_names}.")
        chosen = fields[: len(index.columns)]
        return pa.table(
            {f.name: cast_column(contiguous(given[f.name]), f.type, f.name) for f in chosen}
        ).drop_null()


def _scanned(view: View, wanted: pa.Table, shown: Sequence[str]) -> pa.Table:
    by = wanted.column_names
    blocks = plan_view_scan(view, list(dict.fromkeys([*shown, *by])), _about(wanted)).to_batches()
    found = [match(wanted, pa.table(block), by) for block in blocks]
    return together(found, blocks.schema).in_order().rows.select(shown)


def _about(wanted: pa.Table) -> Where | None:
    """A filter that lets at least the matching rows through."""
    terms = []
    for name in wanted.column_names:
        if len(values := pc.unique(wanted[name])) <= _LISTED_VALUES:
            # Python has no value for some years, and none for nanoseconds.
            with suppress(OverflowError, ValueError):
                terms.append(one_of(name, values.to_pylist()))
    return all_of(terms)
