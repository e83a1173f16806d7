"""Paimon's key hash as a Spark SQL expression.

Paimon hashes a key's binary row with Murmur3 and seed 42, and so does Spark's `hash` of a BINARY value.
The expression therefore spells out the binary row: a header with null bits, an 8-byte little-endian slot per
field, and then the values that fit no slot. Nothing in it depends on the session's time zone or ANSI mode.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from storage_core.errors import Unsupported

_TWO_TO_64 = "18446744073709551616BD"
_NIBBLES = 0x0F0F0F0F0F0F0F0F
_EVERY_BYTE = f"X'{bytes(range(256)).hex()}'"


@dataclass(frozen=True)
class _Field:
    """One field's SQL: its slot, the bytes that it adds to the variable area, and how many those are."""

    slot: str
    tail: str | None = None
    tail_size: str | None = None


def hash_sql(columns: Sequence[tuple[str, pa.DataType]], *, nulls: bool = True) -> str:
    """The signed 32-bit hash of a key, given each column's SQL and its Arrow type in the table."""
    return f"hash({binary_row_sql(columns, nulls=nulls)})"


def bucket_sql(columns: Sequence[tuple[str, pa.DataType]], buckets: int, *, nulls: bool = True) -> str:
    """The key's bucket under the default bucket function. It is shorter for a key that has no `nulls`."""
    return f"abs({hash_sql(columns, nulls=nulls)} % {buckets})"


def binary_row_sql(columns: Sequence[tuple[str, pa.DataType]], *, nulls: bool = True) -> str:
    """The key's binary row, without the field count that manifests put before it."""
    header = _header([value for value, _ in columns])
    offset = f"{len(header) + 8 * len(columns)}L"
    header = header if nulls else [f"X'{'00' * len(header)}'"]
    slots, tails = [], []
    for value, kind in columns:
        field = _field(value, kind, f"shiftleft({offset}, 32)")
        slots.append(field.slot)
        if field.tail:
            tails.append(field.tail)
            offset = f"{offset} + {field.tail_size}"
    return f"concat({', '.join(header + slots + tails)})"


def _header(values: Sequence[str]) -> list[str]:
    """One expression a byte: the row kind, then a null bit per field, padded to whole words."""
    header = ["X'00'"] * ((len(values) + 71) // 64 * 8)
    for start in range(0, len(values), 8):
        bits = " + ".join(f"if({v} IS NULL, {1 << i}, 0)" for i, v in enumerate(values[start : start + 8]))
        any_null = " OR ".join(f"{value} IS NULL" for value in values[start : start + 8])
        header[1 + start // 8] = f"if({any_null}, unhex(lpad(hex({bits}), 2, '0')), X'00')"
    return header


def _field(value: str, kind: pa.DataType, pointer: str) -> _Field:
    if pa.types.is_string(kind) or pa.types.is_binary(kind):
        return _bytes_field(f"CAST({value} AS BINARY)", pointer)
    if pa.types.is_decimal(kind) and kind.precision > 18:
        digits = _twos_complement(value, kind)
        return _Field(
            _word(f"{pointer} + coalesce(length({digits}) div 2, 0)"),
            f"unhex(rpad(coalesce({digits}, ''), 32, '0'))",
            "16",
        )
    if pa.types.is_timestamp(kind):
        micros = f"coalesce({_epoch_micros(value, kind)}, 0L)"
        millis = _word(f"({micros} - pmod({micros}, 1000)) div 1000")
        if kind.unit in ("s", "ms"):
            return _Field(millis)
        return _Field(_word(f"{pointer} + pmod({micros}, 1000) * 1000"), millis, "8")
    if pa.types.is_integer(kind) or pa.types.is_date(kind):
        width = kind.bit_width // 8
        number = f"coalesce({_bits(value, kind)}, 0L)"
        return _Field(f"{_low_bytes(number, width)}, X'{'00' * (8 - width)}'")
    return _Field(_word(f"coalesce({_bits(value, kind)}, 0L)"))


def _bytes_field(value: str, pointer: str) -> _Field:
    size = f"length({value})"
    padded = f"if({size} > 7, ({size} + 7) & -8, 0)"
    return _Field(
        f"CASE WHEN {value} IS NULL THEN X'0000000000000000' "
        f"WHEN {size} > 7 THEN concat({_low_bytes(size, 4)}, substr({_word(pointer)}, 5)) "
        f"ELSE concat(rpad({value}, 7, X'00'), substr(X'8081828384858687', {size} + 1, 1)) END",
        f"rpad(coalesce({value}, X''), {padded}, X'00')",
        padded,
    )


def _bits(value: str, kind: pa.DataType) -> str:
    """A fixed-width value as the BIGINT in its slot. Narrow values are not sign-extended."""
    if pa.types.is_boolean(kind) or pa.types.is_int64(kind):
        return f"CAST({value} AS BIGINT)"
    if pa.types.is_integer(kind) or pa.types.is_time(kind):
        return f"CAST({value} AS BIGINT) & {2**kind.bit_width - 1}L"
    if pa.types.is_date(kind):
        return _bits(f"unix_date({value})", pa.int32())
    if pa.types.is_decimal(kind):
        return f"CAST({value} * {10**kind.scale}BD AS BIGINT)"
    # SQL has no other way to a float's bits that tells -0.0 from 0.0. All NaNs get the same.
    if pa.types.is_float64(kind):
        call = f"reflect('java.lang.Double', 'doubleToLongBits', coalesce({value}, 0D))"
        return _bits(call, pa.int64())
    if pa.types.is_float32(kind):
        return _bits(f"reflect('java.lang.Float', 'floatToIntBits', coalesce({value}, 0F))", pa.int32())
    raise Unsupported(f"A column of type {kind} cannot be part of a bucket key.")


def _epoch_micros(value: str, kind: pa.DataType) -> str:
    if kind.tz:
        return f"unix_micros({value})"
    # Spark's shorter ways all pass through the session's time zone.
    minutes = f"unix_date(CAST({value} AS DATE)) * 1440L + hour({value}) * 60 + minute({value})"
    return f"({minutes}) * 60000000L + CAST(extract(SECOND FROM {value}) * 1000000 AS BIGINT)"


def _twos_complement(value: str, kind: pa.DataType) -> str:
    """The shortest big-endian two's complement of a decimal's unscaled value, in hex."""
    if kind.scale:
        # Multiplying by a power of ten could overflow 38 digits, so the point is dropped from the text.
        pattern = f"S{'0' * (kind.precision - kind.scale)}.{'0' * kind.scale}"
        value = f"replace(to_char({value}, '{pattern}'), '.', '')"
    number = f"CAST({value} AS DECIMAL(38, 0))"
    high = f"hex({number} div {_TWO_TO_64} - if({number} % {_TWO_TO_64} < 0, 1, 0))"
    low = f"conv(CAST(pmod({number}, {_TWO_TO_64}) AS STRING), 10, 16)"
    digits = f"concat(lpad({high}, 16, '0'), lpad({low}, 16, '0'))"
    return f"regexp_replace({digits}, '^(00)+(?=[0-7])|^(FF)+(?=[89A-F])', '')"


def _low_bytes(number: str, count: int) -> str:
    """Arguments for `concat`: a number's lowest bytes, in little-endian order.

    Several times quicker than `_word`, but it repeats the number for each byte, so it is for cheap ones.
    """
    places = (f"CAST(shiftright({number}, {8 * n}) & 255 AS INT) + 1" for n in range(count))
    return ", ".join(f"substr({_EVERY_BYTE}, {place}, 1)" for place in places)


def _word(number: str) -> str:
    """A BIGINT as 8 little-endian bytes. Only text reverses, so each byte's digits are swapped first."""
    swapped = f"shiftleft(({number}) & {_NIBBLES}L, 4) | (shiftrightunsigned({number}, 4) & {_NIBBLES}L)"
    return f"unhex(reverse(lpad(hex({swapped}), 16, '0')))"
