"""Paimon's key hash, a column at a time: MurmurHash3 with seed 42 over each key's BinaryRow.

The rows are never built. Each column yields its slot and its variable words, which are fed to the hash in
the order that the row would hold them.
"""

import struct
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from storage_core.format.binary_row import encode_row, header_size, per_milli, reserved_size
from storage_core.format.schema import TableSchema
from storage_core.types.datatypes import BINARIES, FLOATS, TEXTS, Type
from storage_core.types.values import Row, contiguous
from storage_core.types.words import Variable, Words, of_width, variable_of

Hashes = NDArray[np.int32]

_CHUNK = 32_768  # the working arrays of this many rows stay in the processor's cache


def hash_keys(rows: pa.Table, schema: TableSchema) -> Hashes:
    """The hash of each row's bucket key."""
    return hash_columns([rows[name] for name in schema.bucket_key], schema.types(schema.bucket_key))


def fixed_buckets(rows: pa.Table, schema: TableSchema, count: int) -> NDArray[np.int32]:
    """Each row's bucket, of `count`."""
    if count == 1:
        return np.zeros(rows.num_rows, np.int32)
    if schema.options.bucket_function == "mod":
        numbers = contiguous(rows[schema.bucket_key[0]]).fill_null(0).to_numpy()
    else:
        numbers = np.abs(hash_keys(rows, schema).astype(np.int64))
    buckets: NDArray[np.int32] = (numbers % count).astype(np.int32)
    return buckets


def hash_columns(columns: Sequence[pa.Array | pa.ChunkedArray], types: Sequence[Type]) -> Hashes:
    """The hash of each row of these columns, which have the types' Arrow form."""
    hashes = np.empty(len(columns[0]), np.int32)
    for start in range(0, len(hashes), _CHUNK):
        chunk = [contiguous(column.slice(start, _CHUNK)) for column in columns]
        hashes[start : start + _CHUNK] = _hash(chunk, types).view(np.int32)
    return hashes


def hash_row(values: Row, types: Sequence[Type]) -> int:
    """The same for one row of stored values, at a tenth of what arrays cost for it."""
    data, state, mask = encode_row(values, types)[4:], 42, 0xFFFFFFFF
    for (word,) in struct.iter_unpack("<I", data):
        mixed = word * 0xCC9E2D51 & mask
        state ^= (mixed << 15 | mixed >> 17) * 0x1B873593 & mask
        state = (state << 13 | state >> 19) * 5 + 0xE6546B64 & mask
    state ^= len(data)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ state >> shift) * factor & mask
    state ^= state >> 16
    return state - (state >> 31 << 32)


def _hash(columns: Sequence[pa.Array], types: Sequence[Type]) -> NDArray[np.uint32]:
    count = len(columns[0])
    header = np.zeros((header_size(len(types)) // 8, count), np.uint64)
    size = np.full(count, 8 * (len(header) + len(types)), np.uint64)
    slots, variables = [], []
    for index, (column, kind) in enumerate(zip(columns, types, strict=True)):
        null = column.is_null().to_numpy(zero_copy_only=False)
        if column.null_count:
            header[(index + 8) // 64] |= null.astype(np.uint64) << np.uint64((index + 8) % 64)
        slot, variable = _encode(column, kind, null)
        if variable is not None:
            slot = slot | np.where(variable.lengths > 0, size << np.uint64(32), np.uint64(0))
            size += ((variable.lengths + 7) & ~7).astype(np.uint64)
            variables.append(variable)
        slots.append(slot)
    state = np.full(count, 42, np.uint32)
    for word in (*header, *slots):
        state = _mix(state, word)
    for variable in variables:
        shared = (int(variable.lengths.min()) + 7) // 8
        for number in range(shared):
            state = _mix(state, variable.word(slice(None), number))
        number, rows = shared, np.flatnonzero(variable.lengths > 8 * shared)
        while len(rows):
            state[rows] = _mix(state[rows], variable.word(rows, number))
            number += 1
            rows = rows[variable.lengths[rows] > 8 * number]
    state ^= size.astype(np.uint32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ (state >> np.uint32(shift))) * np.uint32(factor)
    return state ^ (state >> np.uint32(16))


def _mix(state: NDArray[np.uint32], word: Words) -> NDArray[np.uint32]:
    for half in (word.astype(np.uint32), (word >> np.uint64(32)).astype(np.uint32)):
        state = _rotate(state ^ (_rotate(half * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)), 13)
        state = state * np.uint32(5) + np.uint32(0xE6546B64)
    return state


def _rotate(values: NDArray[np.uint32], bits: int) -> NDArray[np.uint32]:
    return (values << np.uint32(bits)) | (values >> np.uint32(32 - bits))


def _encode(column: pa.Array, kind: Type, null: NDArray[np.bool_]) -> tuple[Words, Variable | None]:
    """Each row's slot, less its offset, and its variable part."""
    if kind.kind in TEXTS or kind.kind in BINARIES:
        return _encode_bytes(column, null)
    if kind.kind == "BOOLEAN":
        return column.fill_null(False).to_numpy(zero_copy_only=False).astype(np.uint64), None
    width = column.type.byte_width
    raw = np.frombuffer(column.buffers()[1], np.uint8, len(column) * width, column.offset * width)
    if column.null_count:
        raw = np.where(np.repeat(null, width), np.uint8(0), raw)
    if kind.kind in FLOATS:  # NaN is one value, whatever its bits
        floats = raw.view(f"<f{width}")
        raw = np.where(np.isnan(floats), floats.dtype.type(np.nan), floats)
    if kind.kind == "DECIMAL":
        return _encode_wide_decimal(raw, null) if reserved_size(kind) else (raw.view("<u8")[::2], None)
    if reserved_size(kind):
        millis, rest = np.divmod(raw.view("<i8"), per_milli(kind))
        return (rest * (1_000_000 // per_milli(kind))).astype(np.uint64), of_width(millis.view(np.uint8), 8)
    return raw.view(f"<u{width}").astype(np.uint64), None


def _encode_bytes(column: pa.Array, null: NDArray[np.bool_]) -> tuple[Words, Variable]:
    whole = variable_of(column)
    lengths = whole.lengths
    sizes = lengths.astype(np.uint64)
    inline = whole.word(slice(None), 0) | ((sizes + np.uint64(0x80)) << np.uint64(56))
    slot = np.where(null, np.uint64(0), np.where(lengths <= 7, inline, sizes))
    return slot, whole._replace(lengths=np.where(lengths <= 7, 0, lengths))


def _encode_wide_decimal(raw: NDArray[np.uint8], null: NDArray[np.bool_]) -> tuple[Words, Variable]:
    big_endian = raw.reshape(-1, 16)[:, ::-1]
    sign_of_next = np.where(big_endian[:, 1:] >= 0x80, 0xFF, 0)
    spare = np.logical_and.accumulate(big_endian[:, :-1] == sign_of_next, axis=1).sum(axis=1)
    padded = np.concatenate([big_endian, np.zeros_like(big_endian)], axis=1)
    aligned = np.take_along_axis(padded, spare[:, None] + np.arange(16), axis=1)
    return np.where(null, 0, 16 - spare).astype(np.uint64), of_width(aligned.ravel(), 16)
