"""One column's cells, cut from a buffer of rows without a loop over them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Numbers = NDArray[np.int64]
Matrix = NDArray[np.uint8]


@dataclass(frozen=True)
class Cells:
    """Where each cell starts and ends. Cells lie in order, and a null one is empty."""

    data: Matrix
    starts: Numbers
    ends: Numbers
    null: NDArray[np.bool_]

    def matrix(self, width: int) -> Matrix:
        """A row of `width` bytes for each cell. Those of null cells mean nothing."""
        return gather(self.data, self.starts, width)

    def binary(self) -> pa.Array:
        """The cells' bytes."""
        bounds = np.stack([self.starts, self.ends], axis=1).ravel()
        if not len(bounds):
            return pa.array([], pa.binary())
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(self.data)]
        with_gaps = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
        return with_gaps.take(self.array(np.arange(0, len(bounds), 2))).cast(pa.binary())

    def array(self, values: NDArray[Any]) -> pa.Array:
        """A value for each cell, null where the cell is."""
        return pa.array(values, mask=self.null)


def gather(data: Matrix, starts: Numbers, width: int) -> Matrix:
    """The `width` bytes at each start."""
    return data.take(starts[:, None] + np.arange(width), mode="clip")


def little_endian(matrix: Matrix) -> Numbers:
    """Each row of up to 8 bytes as a number. It is unsigned unless it has all 8."""
    wide = np.zeros((len(matrix), 8), np.uint8)
    wide[:, : matrix.shape[1]] = matrix
    return wide.view("<i8").ravel()


def big_endian(matrix: Matrix) -> Numbers:
    """The same, with the highest byte first."""
    return little_endian(matrix[:, ::-1])


def digits(numbers: Numbers, count: int) -> Matrix:
    """The last `count` digits of each number, as characters."""
    return (numbers[:, None] // 10 ** np.arange(count - 1, -1, -1) % 10 + ord("0")).astype(np.uint8)


def texts(parts: list[Matrix | str], null: NDArray[np.bool_]) -> pa.Array:
    """For each row, the characters of the parts side by side."""
    count = len(null)
    blocks = [np.full((count, 1), ord(part), np.uint8) if isinstance(part, str) else part for part in parts]
    joined = np.hstack(blocks)
    offsets = np.arange(count + 1, dtype=np.int32) * joined.shape[1]
    buffers = [pa.array(~null).buffers()[1], pa.py_buffer(offsets), pa.py_buffer(joined.ravel())]
    return pa.Array.from_buffers(pa.string(), count, buffers)
