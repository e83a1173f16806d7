"""Completing the updates from which the log leaves out large, unchanged values."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.cdc.changes import order
from lakehouse_assets.cdc.sink import toast
from lakehouse_assets.cdc.sink.databases.spool import Pending
from lakehouse_assets.cdc.sources.database import Decoded
from lakehouse_assets.text.tokens import Mask
from storage_core import Table
from storage_core.engine.reads import gathered
from storage_core.engine.rows import find_keys
from storage_core.format.schema import DELETE

_BLOCK_BYTES = 32 << 20


def from_source(
    decoded: Decoded, chosen: Mask, key: Sequence[str], fetch: Callable[[pa.Table], pa.Table]
) -> Decoded:
    """The changes with the values that the chosen rows lack taken from the source as it is now.

    If a row is no longer there they are null, and a later change in the log moves or deletes it.
    """
    rows, flags = decoded.rows, dict(decoded.unchanged)
    found = fetch(rows.select(key).filter(chosen))
    at = find_keys([rows[name] for name in key], [found[name].cast(rows[name].type) for name in key])
    for name, flagged in decoded.unchanged.items():
        if name not in found.column_names:  # a text column, for which these rows have no use
            found = found.append_column(name, pa.nulls(len(found)))
        values = found[name].cast(rows[name].type).take(pa.array(at, mask=at < 0))
        both = pa.chunked_array([*rows[name].chunks, *values.chunks], values.type)
        picks = np.arange(len(rows)) + len(rows) * (flagged & chosen)
        rows = rows.set_column(rows.column_names.index(name), name, both.take(picks))
        flags[name] = flagged & ~chosen
    return decoded._replace(rows=rows, unchanged=flags)


def filled(
    blocks: Iterable[pa.Table], key: Sequence[str], table: Table | None, *, strict: bool
) -> Iterator[pa.Table]:
    """The blocks with each such value from the row's previous version: in an earlier block, or the table."""
    earlier = Pending()

    def lookup(keys: pa.Table, columns: list[str]) -> pa.Table:
        versions = []
        for block in earlier:
            mentioned = find_keys([block[name] for name in key], [keys[name] for name in key]) >= 0
            versions.append(block.filter(mentioned).select([*columns, order.OP]))
        if not versions:
            return table.lookup(keys, columns=columns) if table else empty.select(columns)
        found = pa.concat_tables(versions)
        found = found.take(np.arange(len(found))[::-1])
        at = find_keys([keys[name] for name in key], [found[name] for name in key])
        found = found.take(at[at >= 0])
        found = found.filter(pc.not_equal(found[order.OP], DELETE)).select(columns)
        if table is None or (at >= 0).all():
            return found
        return pa.concat_tables(
            [found, table.lookup(keys.filter(at < 0), columns=columns).cast(found.schema)]
        )

    try:
        for events in gathered(blocks, _BLOCK_BYTES):  # each takes a look-up
            empty, block = events.slice(0, 0), events
            if toast.has_any(block):
                block = toast.fill(block, key, lookup, strict=strict)[0]
            yield block
            earlier.spill()
            earlier.add(block)
    finally:
        earlier.close()
