"""Moving between Arrow arrays and the bytes and numbers in them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from storage_core.types.arrays import bounds_of, mask_of
from storage_core.types.values import contiguous

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]
# Ascending positions, and the values that stand at them.
Part = tuple[Ints, pa.Array]

# Work on this many bytes at a time keeps the index arrays, several for each value, in the processor's cache.
_PIECE_BYTES = 2 << 20


def present(array: pa.Array) -> Ints:
    """The positions that are not null."""
    return np.flatnonzero(mask_of(array.is_valid())) if array.null_count else np.arange(len(array))


def only(array: pa.Array, keep: pa.Array) -> pa.Array:
    """The array with null wherever `keep` is not true."""
    return array if keep.true_count == len(array) else pc.if_else(keep, array, None)


def cut(data: NDArray[Any], bounds: Ints) -> pa.Array:
    """Bytes as a binary array with these bounds."""
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)


def gather(data: Bytes, start: Ints, size: Ints) -> pa.Array:
    """Any stretches of the bytes, as a binary array."""
    if not len(start):
        return pa.array([], pa.large_binary())
    # The stretches are every other value of an array whose other values, which may run backwards, are never
    # looked at. Arrow trusts these offsets, hence the assertion.
    offsets = np.empty(2 * len(start) + 2, np.int64)
    offsets[0], offsets[1:-1:2], offsets[2:-1:2], offsets[-1] = 0, start, start + size, len(data)
    assert offsets.min() >= 0
    assert offsets.max() <= len(data)
    assert size.min() >= 0
    return cut(data, offsets).take(np.arange(1, 2 * len(start), 2))


def prefixed(heads: NDArray[Any] | int, payload: NDArray[Any], sizes: Ints | int) -> pa.Array:
    """For each number or row of `payload`: a header byte, then that many of its first bytes."""
    count = len(payload)
    width = payload.itemsize * int(np.prod(payload.shape[1:]))
    rows = np.empty((count, 1 + width), np.uint8)
    rows[:, 0], rows[:, 1:] = heads, np.ascontiguousarray(payload).view(np.uint8).reshape(count, width)
    return gather(rows.ravel(), np.arange(count) * (1 + width), np.broadcast_to(sizes, count) + 1)


def packed(numbers: Ints, counts: Ints, widths: Ints) -> pa.Array:
    """Consecutive groups of numbers, each group in little-endian integers of its own width."""
    wide = numbers.astype("<u4").view(np.uint8).reshape(-1, 4)
    if not len(widths) or widths.min() == widths.max():
        data = np.ascontiguousarray(wide[:, : widths.max(initial=1)]).ravel()
    else:
        data = wide[np.arange(4) < np.repeat(widths, counts)[:, None]]
    return cut(data, bounds_of(counts * widths))


def joined(*parts: pa.Array | str) -> pa.Array:
    """Row by row, the parts one after another."""
    kind = next(part.type for part in parts if not isinstance(part, str))
    given = (pa.scalar(part, kind) if isinstance(part, str) else part for part in (*parts, ""))
    return pc.binary_join_element_wise(*given)


def scattered(parts: Sequence[Part], count: int, kind: pa.DataType) -> pa.Array:
    """An array with each part's values at its positions, and null elsewhere."""
    parts = [part for part in parts if len(part[0])]
    if not parts:
        return pa.nulls(count, kind)
    if len(parts[0][0]) == count:
        return parts[0][1]
    index = np.full(count, -1)
    index[np.concatenate([at for at, _ in parts])] = np.arange(sum(len(at) for at, _ in parts))
    values = pa.concat_arrays([values for _, values in parts]) if len(parts) > 1 else parts[0][1]
    return values.take(pa.array(index, mask=index < 0))


def groups(labels: NDArray[Any]) -> Iterator[tuple[int, Ints]]:
    """Each of some small numbers that are not negative, with the positions that hold it."""
    if not len(labels):
        return
    if labels.min() == labels.max():
        yield int(labels[0]), np.arange(len(labels))
        return
    counts = np.bincount(labels)
    order = np.argsort(labels.astype(np.min_scalar_type(len(counts))), kind="stable")
    bounds = bounds_of(counts)
    for label in np.flatnonzero(counts).tolist():
        yield label, order[bounds[label] : bounds[label + 1]]


def pieces(column: pa.Array | pa.ChunkedArray) -> Iterator[tuple[int, pa.Array]]:
    """A column in slices of a convenient size, each with the position of its first row. At least one."""
    step = max(len(column) * _PIECE_BYTES // max(column.nbytes, 1), 1)
    for start in range(0, max(len(column), 1), step):
        yield start, contiguous(column.slice(start, step))
