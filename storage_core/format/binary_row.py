"""Paimon's BinaryRow, as manifests hold keys, partitions and statistics."""

import math
import struct
from collections.abc import Sequence
from decimal import Context, Decimal
from typing import Any

from storage_core.types.datatypes import BINARIES, FLOATS, TEXTS, TIMESTAMPS, Type
from storage_core.types.values import Row

EMPTY_ROW = bytes(12)

_SLOTS = {
    kind: struct.Struct(f"<{code}")
    for kind, code in {
        "BOOLEAN": "?",
        "TINYINT": "b",
        "SMALLINT": "h",
        "INT": "i",
        "BIGINT": "q",
        "FLOAT": "f",
        "DOUBLE": "d",
        "DATE": "i",
        "TIME": "i",
        "DECIMAL": "q",
        "TIMESTAMP": "q",
        "TIMESTAMP_LTZ": "q",
    }.items()
}
_POINTER = struct.Struct("<II")  # length, then offset
_EXACT = Context(prec=80)


def header_size(count: int) -> int:
    """The bytes of row kind and null bits before the slots."""
    return (count + 71) // 64 * 8


def reserved_size(kind: Type) -> int:
    """The bytes that a type always takes in the variable area, null or not."""
    if kind.kind == "DECIMAL" and kind.size > 18:
        return 16
    return 8 if kind.kind in TIMESTAMPS and kind.size > 3 else 0


def per_milli(kind: Type) -> int:
    """How many of a timestamp's stored units make a millisecond."""
    return {"ms": 1, "us": 1000, "ns": 1_000_000}[kind.unit]


def unscaled(value: Decimal, scale: int) -> int:
    """A decimal's digits as an integer."""
    return int(value.scaleb(scale, _EXACT))


def scaled(digits: int, scale: int) -> Decimal:
    """The decimal with these digits."""
    return Decimal(digits).scaleb(-scale, _EXACT)


def encode_row(values: Sequence[Any], types: Sequence[Type]) -> bytes:
    """Stored values as the one canonical row, with its field count in front. Nested values must be null."""
    start = header_size(len(types))
    row = bytearray(start + 8 * len(types))
    for index, (value, kind) in enumerate(zip(values, types, strict=True)):
        slot = start + 8 * index
        if value is None:
            row[(index + 8) >> 3] |= 1 << (index & 7)
        if reserved := reserved_size(kind):
            length, data = (0, b"") if value is None else _wide(value, kind)
            _POINTER.pack_into(row, slot, length, len(row))
            row += data.ljust(reserved, b"\0")
        elif value is None:
            continue
        elif kind.kind in TEXTS or kind.kind in BINARIES:
            data = value.encode() if kind.kind in TEXTS else value
            if len(data) <= 7:
                row[slot : slot + 8] = data.ljust(7, b"\0") + bytes([0x80 + len(data)])
            else:
                _POINTER.pack_into(row, slot, len(data), len(row))
                row += data + bytes(-len(data) % 8)
        elif kind.kind in FLOATS and math.isnan(value):  # NaN is one value, whatever its bits
            _SLOTS[kind.kind].pack_into(row, slot, math.nan)
        else:
            plain = unscaled(value, kind.scale) if kind.kind == "DECIMAL" else value
            _SLOTS[kind.kind].pack_into(row, slot, plain)
    return struct.pack(">i", len(types)) + row


def decode_row(data: bytes, types: Sequence[Type]) -> Row:
    """Every value of a row, in stored form."""
    return tuple(decode_field(data, index, kind) for index, kind in enumerate(types))


def decode_field(data: bytes, index: int, kind: Type) -> Any:
    """One value of a row. Nested values, and fields past the row's end, come back as None."""
    count = int.from_bytes(data[:4], "big")
    if index >= count or not kind.ordered or data[4 + ((index + 8) >> 3)] >> (index & 7) & 1:
        return None
    slot = 4 + header_size(count) + 8 * index
    if kind.kind in _SLOTS and not reserved_size(kind):
        value = _SLOTS[kind.kind].unpack_from(data, slot)[0]
        return scaled(value, kind.scale) if kind.kind == "DECIMAL" else value
    length, offset = _POINTER.unpack_from(data, slot)
    if kind.kind in TIMESTAMPS:
        millis = struct.unpack_from("<q", data, 4 + offset)[0]
        return millis * per_milli(kind) + length * per_milli(kind) // 1_000_000
    inline = data[slot + 7] & 0x80
    raw = data[slot : slot + data[slot + 7] - 0x80] if inline else data[4 + offset : 4 + offset + length]
    if kind.kind == "DECIMAL":
        return scaled(int.from_bytes(raw, "big", signed=True), kind.scale)
    return raw.decode() if kind.kind in TEXTS else raw


def _wide(value: Any, kind: Type) -> tuple[int, bytes]:
    """The low half of the slot, and the variable part."""
    if kind.kind == "DECIMAL":
        digits = unscaled(value, kind.scale)
        data = digits.to_bytes((digits if digits >= 0 else ~digits).bit_length() // 8 + 1, "big", signed=True)
        return len(data), data
    millis, rest = divmod(value, per_milli(kind))
    return rest * 1_000_000 // per_milli(kind), struct.pack("<q", millis)
