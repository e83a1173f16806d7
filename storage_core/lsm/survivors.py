"""Telling the records of a bucket that are rows from those that are not, by their keys alone."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from storage_core.datafiles.codec import BlockFilter
from storage_core.datafiles.data_files import DataFiles
from storage_core.format.entries import DataFile
from storage_core.format.index_files import Positions
from storage_core.format.schema import KIND
from storage_core.lsm.bucket import Bucket
from storage_core.lsm.reader import ROW_NUMBER, BucketReader
from storage_core.merge.engine import without_retractions
from storage_core.merge.engines import keeps_whole_rows
from storage_core.types.values import contiguous

_IN_WINDOW = "_lakehouse_in_window"


def superseded(files: DataFiles, bucket: Bucket, keep: BlockFilter | None = None) -> Iterator[Positions]:
    """The records that a merge drops, apart from those in deletion vectors, numbered on through the files.

    `keep` must judge by key and partition columns alone. Nothing is said of the keys that it rejects.
    """
    assert keeps_whole_rows(files.schema)
    reader = _Numbering(files, bucket)
    for window in reader.windows(bucket.files, [*reader.merge_columns(()), ROW_NUMBER], keep):
        records = window.select([KIND]).append_column(_IN_WINDOW, pa.arange(0, window.num_rows))
        rows = without_retractions(reader.engine.merge(records, *reader.by_key(window)))
        dropped = np.ones(window.num_rows, np.bool_)
        dropped[contiguous(rows[_IN_WINDOW]).to_numpy()] = False
        yield contiguous(window[ROW_NUMBER]).to_numpy()[dropped]


class _Numbering(BucketReader):
    """Its row numbers go on from one file to the next."""

    @cached_property
    def _starts(self) -> dict[str, int]:
        starts = np.cumsum([0, *(file.rows for file in self.bucket.files)]).tolist()
        return {file.name: start for file, start in zip(self.bucket.files, starts, strict=False)}

    def blocks(
        self, file: DataFile, columns: Sequence[str], keep: BlockFilter | None = None
    ) -> Iterator[pa.Table]:
        for block in super().blocks(file, columns, keep):
            numbers = pc.add(block[ROW_NUMBER], self._starts[file.name])
            yield block.drop_columns(ROW_NUMBER).append_column(ROW_NUMBER, numbers)
