"""A 64-bit checksum of each row of an Arrow table. It depends on values alone, not on their layout."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from storage_core import variant
from storage_core.types.datatypes import is_variant

Sums = NDArray[np.uint64]

_NULL = np.uint64(0x9E3779B97F4A7C15)


def of_rows(rows: pa.Table) -> Sums:
    """The checksums. Those of tables with the same column types can be compared, and added up."""
    sums = np.zeros(len(rows), np.uint64)
    for column in rows.columns if len(rows) else ():
        sums = _mixed(sums + np.concatenate([_of_values(chunk) for chunk in column.chunks]))
    return sums


def row_hashes(columns: Mapping[int, pa.ChunkedArray], count: int, salt: str) -> pa.Array:
    """128 bits for each row, from columns by their field ids. Tables store them, so they must never change.

    Nulls add nothing, so a row keeps its hash when the table gains a column.
    """
    lanes = np.arange(2, dtype=np.uint64)
    sums = np.tile(_mixed(_of_values(pa.array([salt])) + lanes), (count, 1))
    for number, column in columns.items():
        values = column.combine_chunks()
        present = values.is_valid().to_numpy(zero_copy_only=False)
        sums[present] += _mixed(_of_values(values)[present, None] ^ _mixed(lanes + np.uint64(2 * number)))
    buffers = [None, pa.py_buffer(sums.astype("<u8"))]
    return pa.Array.from_buffers(pa.binary(16), count, buffers).cast(pa.binary())


def _mixed(numbers: Sums) -> Sums:
    """SplitMix64's finalizer, a bijection in which every bit affects every other."""
    numbers = numbers + _NULL
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))


def _of_values(values: pa.Array) -> Sums:
    sums = np.full(len(values), _NULL)
    if values.null_count < len(values):
        present = values.is_valid().to_numpy(zero_copy_only=False)
        sums[present] = _mixed(_of_present(values.drop_null()))
    return sums


def _of_present(values: pa.Array) -> Sums:
    kind, types = values.type, pa.types
    if is_variant(kind):  # one value has many encodings
        return _of_bytes(variant.to_json(values).combine_chunks())
    if types.is_struct(kind):
        return of_rows(pa.Table.from_struct_array(values))
    if types.is_map(kind) or types.is_list(kind):
        offsets = values.offsets.to_numpy().astype(np.int64)
        items = _of_values(values.values[offsets[0] : offsets[-1]])
        return _of_sequences(items, offsets - offsets[0], ordered=types.is_list(kind))
    if types.is_string(kind) or types.is_binary(kind):
        return _of_bytes(values)
    if types.is_boolean(kind):
        values = values.cast(pa.int8())
    elif types.is_floating(kind):  # every NaN is the same value
        values = pc.if_else(pc.is_nan(values), pa.scalar(np.nan, kind), values)
    width = values.type.byte_width
    lanes = max(width // 8, 1)
    words = np.frombuffer(
        values.buffers()[1], f"u{min(width, 8)}", len(values) * lanes, values.offset * width
    ).astype(np.uint64)
    return words if lanes == 1 else _of_sequences(words, np.arange(len(values) + 1) * lanes)


def _of_bytes(values: pa.Array) -> Sums:
    """Each value is padded to whole words, which are then summed as a sequence."""
    values = values.cast(pa.large_binary())
    lengths = pc.binary_length(values).to_numpy()
    paddings = pa.array([bytes(size) for size in range(8)], pa.large_binary()).take(-lengths % 8)
    padded = pc.binary_join_element_wise(values, paddings, pa.scalar(b"", pa.large_binary()))
    offsets = np.concatenate([[0], ((lengths + 7) // 8).cumsum()])
    words = np.frombuffer(padded.buffers()[2] or b"", np.uint64, offsets[-1])
    return _mixed(_mixed(_of_sequences(words, offsets)) + lengths.astype(np.uint64))


def _of_sequences(items: Sums, offsets: NDArray[np.int64], *, ordered: bool = True) -> Sums:
    if ordered:
        places = np.arange(len(items)) - np.repeat(offsets[:-1], np.diff(offsets))
        items = items + _mixed(places.astype(np.uint64))
    running = np.concatenate([np.zeros(1, np.uint64), _mixed(items).cumsum(dtype=np.uint64)])
    return np.diff(running[offsets])
