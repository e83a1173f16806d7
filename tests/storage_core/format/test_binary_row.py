import json
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from storage_core.format.binary_row import decode_row, encode_row
from storage_core.format.key_hash import hash_columns
from storage_core.format.literals import parse_value
from storage_core.types.parser import parse_type
from storage_core.types.values import to_array

VECTORS = json.loads((Path(__file__).parents[2] / "data/bucket-vectors.json").read_text())


def stored_values(vector):
    types = [parse_type(text) for text in vector["types"]]
    return types, [
        None
        if value is None
        else bytes.fromhex(value)
        if str(kind) == "BYTES"
        else parse_value(str(value), kind)
        for value, kind in zip(vector["values"], types, strict=True)
    ]


def test_there_are_64_vectors():
    assert len(VECTORS) == 64


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: str(vector["values"])[:40])
def test_row_hash_and_bucket_are_javas(vector):
    types, values = stored_values(vector)
    row = encode_row(values, types)
    assert row[4:].hex() == vector["binary_row_hex"]
    assert decode_row(row, types) == tuple(values)
    (hashed,) = hash_columns(
        [to_array([v], kind) for v, kind in zip(values, types, strict=True)], types
    ).tolist()
    assert (hashed, abs(hashed) % 16) == (vector["hash"], vector["bucket_of_16"])


def murmur3(data):
    """The published algorithm, a word at a time, for input of whole words."""

    def rotate(value, bits):
        return (value << bits | value >> 32 - bits) % 2**32

    state = 42
    for at in range(0, len(data), 4):
        word = rotate(int.from_bytes(data[at : at + 4], "little") * 0xCC9E2D51 % 2**32, 15) * 0x1B873593
        state = (rotate(state ^ word % 2**32, 13) * 5 + 0xE6546B64) % 2**32
    state ^= len(data)
    state = (state ^ state >> 16) * 0x85EBCA6B % 2**32
    state = (state ^ state >> 13) * 0xC2B2AE35 % 2**32
    return int.from_bytes((state ^ state >> 16).to_bytes(4, "little"), "little", signed=True)


VALUES = {
    "BOOLEAN": st.booleans(),
    "TINYINT": st.integers(-128, 127),
    "BIGINT": st.integers(-(2**63), 2**63 - 1),
    "FLOAT": st.floats(width=32, allow_nan=False),
    "STRING": st.text(max_size=40),
    "BYTES": st.binary(max_size=20),
    "DECIMAL(18, 0)": st.decimals(-(10**17), 10**17, places=0),
    "DECIMAL(38, 0)": st.decimals(-(10**27), 10**27, places=0),
    "TIMESTAMP(3)": st.integers(-(2**50), 2**50),
    "TIMESTAMP(9)": st.integers(-(2**62), 2**62),
}


@settings(max_examples=60)
@given(st.data())
def test_whole_columns_hash_like_their_rows(draw):
    names = draw.draw(st.lists(st.sampled_from(list(VALUES)), min_size=1, max_size=4))
    rows = draw.draw(st.lists(st.tuples(*(st.none() | VALUES[n] for n in names)), min_size=3, max_size=8))
    types = [parse_type(name) for name in names]
    arrays = [to_array(column, kind) for column, kind in zip(zip(*rows, strict=True), types, strict=True)]
    sliced = [pa.chunked_array([array[1:2], array[2:]]) for array in arrays]
    assert hash_columns(sliced, types).tolist() == [murmur3(encode_row(row, types)[4:]) for row in rows[1:]]


@pytest.mark.parametrize("length", [0, 1, 7, 8, 9, 16, 36])
@pytest.mark.parametrize("nulls", [False, True])
def test_values_of_one_length_hash_like_their_rows(length, nulls):
    types, raw = [parse_type("BYTES")], bytes(range(1, 5 * length + 1))
    offsets = pa.array([n * length for n in range(6)], pa.int32()).buffers()[1]
    validity = pa.py_buffer(b"\x1b") if nulls else None  # the null's bytes stay in the buffer
    column = pa.Array.from_buffers(pa.binary(), 5, [validity, offsets, pa.py_buffer(raw)])[1:]
    expected = [murmur3(encode_row((value,), types)[4:]) for value in column.to_pylist()]
    assert hash_columns([column], types).tolist() == expected
