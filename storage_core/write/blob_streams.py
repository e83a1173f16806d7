"""A write whose blobs come beside its rows, as streams."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from storage_core.blob.sources import Streams, row_numbers
from storage_core.errors import InvalidInput, suggest
from storage_core.write.plan import WritePlan
from storage_core.write.stager import Staged


def run_with_streams(
    plan: WritePlan, reader: pa.RecordBatchReader, blobs: Mapping[str, Iterable[Any]]
) -> Staged:
    """Write the rows, each with the next source of every column in `blobs`."""
    if not isinstance(blobs, Mapping):
        raise InvalidInput(f"`blobs` takes a dict by column name, not a {type(blobs).__name__}.")
    for name in blobs:
        if name not in plan.schema.blob_columns:
            known = suggest(str(name), plan.schema.blob_columns)
            raise InvalidInput(f"`blobs` names {name!r}, which is no BLOB column. {known}")
        if name.lower() in map(str.lower, reader.schema.names):
            raise InvalidInput(f"column {name!r} is given twice: in the rows, and in `blobs`.")
    rows = 0

    def numbered() -> Iterator[pa.RecordBatch]:
        nonlocal rows
        for batch in reader:
            columns = [*batch.columns, *[row_numbers(rows, batch.num_rows)] * len(blobs)]
            rows += batch.num_rows
            yield pa.record_batch(columns, names=[*batch.schema.names, *blobs])

    with ExitStack() as cleanup:
        streams = {name: Streams(name, sources, cleanup) for name, sources in blobs.items()}
        staged = plan.run(numbered(), streams=streams)
        try:
            for each in streams.values():
                each.finish(rows)
        except BaseException:
            plan.abort([staged])
            raise
    return staged
