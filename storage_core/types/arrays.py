"""Arrow's memory as NumPy arrays, and back."""

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from storage_core.types.values import contiguous

Column: TypeAlias = pa.Array | pa.ChunkedArray
Mask = NDArray[np.bool_]


def mask_of(flags: Column) -> Mask:
    """An Arrow boolean column, with null as false."""
    array = contiguous(flags.fill_null(False) if flags.null_count else flags)
    bits = np.frombuffer(array.buffers()[1] or b"", np.uint8)
    return np.unpackbits(bits, count=array.offset + len(array), bitorder="little")[array.offset :].view(
        np.bool_
    )


def valid(column: Column) -> Mask:
    """Which values are not null."""
    return mask_of(column.is_valid()) if column.null_count else np.ones(len(column), np.bool_)


def raw_values(column: Column, dtype: DTypeLike, width: int = 1) -> NDArray[Any]:
    """A fixed-width column's memory, as `width` numbers per value. What stands under a null is undefined."""
    array = contiguous(column)
    numbers = np.frombuffer(array.buffers()[1] or b"", dtype, (array.offset + len(array)) * width)
    return numbers[array.offset * width :]


def from_raw(kind: pa.DataType, numbers: NDArray[Any], present: Mask) -> pa.Array:
    """The inverse of `raw_values`."""
    return pa.Array.from_buffers(kind, len(present), [bitmap(present), pa.py_buffer(numbers)])


def bitmap(present: Mask) -> pa.Buffer | None:
    """Arrow's record of which values are there."""
    return None if present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))


def bounds_of(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where each of some consecutive stretches begins, and where the last ends."""
    bounds = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=bounds[1:])
    return bounds


def laid_out(array: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The bytes of a text or binary array, and the bounds of its values in them."""
    if not len(array):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    _, offsets, data = array.buffers()
    width = "<i8" if array.type in (pa.large_binary(), pa.large_string()) else "<i4"
    bounds = np.frombuffer(offsets, width, array.offset + len(array) + 1)[array.offset :].astype(np.int64)
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]
