"""From a caller's rows to a logged batch, and from logged batches to the records of commits."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa

from storage_core.datafiles.codec import codec
from storage_core.datafiles.evolution import evolved
from storage_core.errors import CommitConflict, InvalidInput
from storage_core.format.layout import MissingFile
from storage_core.format.partitions import check_folders
from storage_core.format.schema import KIND, KIND_FIELD, TableSchema
from storage_core.history.features import check_writable
from storage_core.history.view import View
from storage_core.lsm.reader import merge_order
from storage_core.merge.engine import kinds_of, retracts
from storage_core.merge.engines import arithmetic_of, engine_for
from storage_core.merge.key_order import comparable, group_starts, sort_order
from storage_core.merge.retractions import write_runs
from storage_core.wal.frames import Batch
from storage_core.write.conform import POSITION, check_columns, conformed
from storage_core.write.defaults import UNNAMED, conditional_defaults, unnamed


class Admission:
    """Refuses whatever a write in this schema would: an acknowledged batch that cannot commit blocks all."""

    def __init__(self, schema: TableSchema) -> None:
        self.schema = check_writable(schema)
        self._fingerprint = _fingerprint(schema)
        self._engine = engine_for(schema) if schema.primary_key else None
        self.totals = arithmetic_of(self._engine) if self._engine else []

    def __call__(self, rows: pa.Table, position: str | None) -> Batch:
        """The batch to log. It shares no memory with `rows`."""
        if POSITION in rows.column_names:
            raise InvalidInput(f"a buffered write keeps rows in the order given, and takes no {POSITION!r}.")
        check_columns(rows.schema, self.schema)
        parts = list(conformed([rows], self.schema))
        records = pa.concat_tables(parts).combine_chunks() if parts else _empty(self.schema)
        if records.num_rows:
            self._check(records)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, records.schema) as stream:
            stream.write_table(records)
        return Batch(self.schema.id, self._fingerprint, position, sink.getvalue().to_pybytes())

    def _check(self, records: pa.Table) -> None:
        schema, options = self.schema, self.schema.options
        check_folders(records, schema.partition_by)
        if options.file_format != "parquet":  # which holds every value
            trial = codec(options.file_format).open_writer(pa.MockOutputStream(), schema.fields, options, ())
            trial.write(records.select(list(schema.by_name)))
            trial.close()
        if self._engine is None or options.merge_engine == "deduplicate":
            return
        key = [records[name] for name in schema.primary_key]
        if not any(len(comparable(column).unique()) == len(column) for column in key):  # keys may repeat
            order = merge_order(records, schema, None, runs=False)
            records = records.take(order[sort_order([column.take(order) for column in key])])
        write_runs(records, schema, self._engine)


def commits(view: View, batches: Sequence[Batch]) -> Iterator[tuple[int, pa.Table]]:
    """Records in the view's schema, each with how many of the batches it stands for.

    Committing these in turn gives the same rows as committing each batch by itself.
    """
    parts, sizes = [], []
    for (schema_id, fingerprint), group in groupby(
        batches, lambda batch: (batch.schema_id, batch.fingerprint)
    ):
        decoded = [pa.ipc.open_stream(batch.rows).read_all() for batch in group]
        sizes += [records.num_rows for records in decoded]
        written = _schema_of(view, schema_id, fingerprint)
        joined = pa.concat_tables(decoded, promote_options="default")
        parts.append(_in_schema(joined.combine_chunks(), written, view.schema))
    if not parts:
        return
    records, offsets, start = pa.concat_tables(parts), np.cumsum([0, *sizes]), 0
    for stop in (*_cuts(records, sizes, view.schema), len(sizes)):
        yield stop - start, records.slice(offsets[start], offsets[stop] - offsets[start])
        start = stop


def check_same_table(view: View, batches: Sequence[Batch]) -> None:
    """Refuse batches that were written for an earlier table of this name."""
    for schema_id, fingerprint in {(batch.schema_id, batch.fingerprint) for batch in batches}:
        _schema_of(view, schema_id, fingerprint)


class OtherTable(CommitConflict):
    """Trying again cannot help."""


def _cuts(records: pa.Table, sizes: Sequence[int], schema: TableSchema) -> list[int]:
    """The batches that must begin a commit, as a write merges a key's records without the stored row."""
    if not schema.primary_key or not records.num_rows:
        return []
    retractions = bool(retracts(kinds_of(records)).any())
    # A deleted key may begin again in another partition, which only a later commit finds out.
    rehomes = (
        retractions
        and schema.bucket_mode == "cross-partition"
        and schema.options.merge_engine != "deduplicate"
    )
    if engine_for(schema).associative(retractions=retractions) and not rehomes:
        return []
    key = [records[name] for name in schema.primary_key]
    order = sort_order(key)
    owner = np.repeat(np.arange(len(sizes)), sizes)[order]
    before = np.roll(owner, 1)
    before[group_starts(key, order)] = -1
    shares_with = np.full(len(sizes), -1)
    np.maximum.at(shares_with, owner, np.where(before < owner, before, -1))
    cuts = [0]
    for index, earlier in enumerate(shares_with.tolist()):
        if earlier >= cuts[-1]:
            cuts.append(index)
    return cuts[1:]


def _schema_of(view: View, schema_id: int, fingerprint: int) -> TableSchema:
    try:
        if _fingerprint(schema := view.schemas.get(schema_id)) == fingerprint:
            return schema
    except MissingFile:
        pass
    raise OtherTable(
        "the log holds rows for another table of this name, which was dropped or lies in another warehouse. "
        "Open the log with that table, or delete its folder to discard the rows."
    )


def _in_schema(records: pa.Table, old: TableSchema, new: TableSchema) -> pa.Table:
    """As a file of the old schema would be read."""
    stored = {field.id: field for field in old.fields}
    columns = [
        evolved(records[stored[field.id].name], stored[field.id].type, field.type, field.name)
        if field.id in stored
        else pa.nulls(records.num_rows, field.type.arrow)
        for field in new.fields
    ]
    kinds = [records[KIND]] if new.primary_key else []
    result = pa.Table.from_arrays([*columns, *kinds], schema=_empty(new).schema)
    if not conditional_defaults(new):
        return result
    marks = records[UNNAMED] if UNNAMED in records.column_names else unnamed((), records.num_rows)
    return result.append_column(UNNAMED, marks)


def _empty(schema: TableSchema) -> pa.Table:
    return (schema.arrow.append(KIND_FIELD.arrow) if schema.primary_key else schema.arrow).empty_table()


def _fingerprint(schema: TableSchema) -> int:
    """Tells apart the schemas of one id in two tables. It is stored, so it rests on no formatting."""
    return zlib.crc32("\0".join([str(schema.time_ms), *schema.by_name]).encode())
