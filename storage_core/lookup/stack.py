"""The copy of one bucket: a segment of all its rows, under smaller ones of what has changed since."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from storage_core.format.key_hash import Hashes
from storage_core.format.schema import KIND
from storage_core.lookup.probe import Matches, firsts, together
from storage_core.lookup.segment import Segment, State
from storage_core.merge.engine import kinds_of, retracts
from storage_core.types.values import Row

_FOLD_RATIO = 4
_FOLD_BYTES = 64 << 20


@dataclass(frozen=True)
class Stack:
    """Segments, newest first. A key's newest record stands for it."""

    segments: Sequence[Segment]

    @property
    def state(self) -> State:
        """The version of the bucket that it equals."""
        return self.segments[0].state

    @property
    def size(self) -> int:
        """The bytes in its files."""
        return sum(segment.size for segment in self.segments)

    def find(self, keys: pa.Table, hashes: Hashes) -> Matches:
        """The rows of some keys, with KIND."""
        shape = self.segments[0].shape
        parts = [found for segment in self.segments if len((found := segment.find(keys, hashes)).asked)]
        asked, rows = found = together(parts, shape.schema)
        keep = ~retracts(kinds_of(rows))
        if len(parts) > 1:
            keep &= firsts([pa.array(asked), *(rows[name] for name in shape.key if name not in shape.by)])
        return found.where(np.asarray(keep))

    def find_one(self, values: Row, hashed: int) -> pa.RecordBatch | None:
        """The row of one whole key, with KIND."""
        for segment in self.segments:
            if (record := segment.find_one(values, hashed)) is not None:
                return None if record.column(KIND)[0].as_py() & 1 else record
        return None

    def to_fold(self, rows: int) -> int:
        """How many segments to write again with so many new records, to keep each well below the next."""
        size = 0
        for count, segment in enumerate(self.segments[:-1]):
            size += segment.size
            if segment.rows > _FOLD_RATIO * rows or size > _FOLD_BYTES:
                return count
            rows += segment.rows
        return len(self.segments) - 1
