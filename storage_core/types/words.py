"""Values of any length, read eight bytes at a time for a whole column."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from storage_core.types.arrays import laid_out, valid

Words = NDArray[np.uint64]

_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


class Variable(NamedTuple):
    """Each row's bytes: `lengths` of them from `starts` in `data`."""

    data: Words  # the eight bytes at every byte offset
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]
    step: int  # between starts if they are evenly spaced, as those of hashes and UUIDs are; or else 0

    def word(self, rows: NDArray[np.intp] | slice, number: int) -> Words:
        """One little-endian word of these rows, padded with zeros."""
        left = self.lengths[rows] - 8 * number
        if 8 * number < self.step:
            words: Words = self.data[8 * number : -1 : self.step][rows].copy()
        else:
            words = self.data[np.minimum(self.starts[rows] + 8 * number, len(self.data) - 1)]
        return words if left.min(initial=8) >= 8 else words & _LOW_BYTES[np.clip(left, 0, 8)]


def variable_of(column: pa.Array) -> Variable:
    """A text or binary column's bytes. A null has none."""
    raw, bounds = laid_out(column)
    spans = np.diff(bounds)
    step = int(spans[0]) if len(spans) and spans.min() == spans.max() else 0
    return Variable(_unaligned(raw), bounds[:-1], spans * valid(column) if column.null_count else spans, step)


def of_width(raw: NDArray[np.uint8], width: int) -> Variable:
    """Bytes that hold one value after another."""
    starts = np.arange(0, len(raw), width)
    return Variable(_unaligned(raw), starts, np.full(len(starts), width), width)


def _unaligned(raw: NDArray[np.uint8]) -> Words:
    padded = np.concatenate([raw, np.zeros(8, np.uint8)])
    return np.ndarray((len(raw) + 1,), "<u8", padded, strides=(1,))
