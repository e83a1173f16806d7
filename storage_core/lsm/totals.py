"""Whether the sums and products in a bucket's files fit their columns."""

import math
from collections.abc import Iterator, Sequence

import pyarrow as pa

from storage_core.datafiles.data_files import DataFiles
from storage_core.errors import about
from storage_core.format.entries import DataFile
from storage_core.lsm.bucket import Bucket, Run, sorted_runs
from storage_core.lsm.reader import BucketReader
from storage_core.lsm.windows import windows
from storage_core.merge.arithmetic import Arithmetic
from storage_core.merge.key_order import group_starts, sort_order
from storage_core.types.values import Bounds


def doubtful_totals(files: DataFiles, some: Sequence[DataFile], totals: Sequence[Arithmetic]) -> list[str]:
    """The columns of which statistics cannot show that a merge of these files fits."""
    runs = sorted_runs(some, files.schema) if totals else []
    return [total.field.name for total in totals if total.may_fail(magnitudes(files, runs, total.field.name))]


def magnitudes(files: DataFiles, runs: Sequence[Run], name: str) -> list[float]:
    """For each run, a number that none of its values in this column exceeds in size."""
    return [max(_magnitude(files.bounds(file)(name), file) for file in run) for run in runs]


def check_totals(files: DataFiles, bucket: Bucket, added: Sequence[DataFile], names: Sequence[str]) -> None:
    """Merge these columns of the keys in the bucket's `added` files, which fails if one does not fit."""
    reader, key = BucketReader(files, bucket, exact=True), files.schema.key

    def keys_of(run: Run) -> Iterator[pa.Table]:
        for file in run:
            yield from reader.blocks(file, key)

    with about(files.layout.name):
        for keys in windows([keys_of(run) for run in sorted_runs(added, files.schema)], key):
            order = sort_order(keys.columns, runs=True)
            reader.rows_of(keys.take(order[group_starts(keys.columns, order)]), names)


def _magnitude(bounds: Bounds, file: DataFile) -> float:
    if bounds.low is None or bounds.high is None:
        return 0 if bounds.nulls == file.rows else math.inf
    return float(max(-bounds.low, bounds.high))
