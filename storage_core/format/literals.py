"""Values written as text, in filters and column defaults."""

import re
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from storage_core.errors import InvalidInput
from storage_core.format.binary_row import per_milli, scaled
from storage_core.types.datatypes import BINARIES, FLOATS, INTEGERS, TEXTS, TIMESTAMPS, Field, Type
from storage_core.types.values import to_array

# Types whose values are whole numbers of some unit.
COUNTED = (*INTEGERS, "DECIMAL", "DATE", "TIME", *TIMESTAMPS)

_FRACTION = re.compile(r"(?<=\d\d:\d\d:\d\d)\.\d+")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def units_of(text: str, kind: Type) -> Fraction:
    """Text as a number of a counted type's units, exactly. It may fall between two values, or outside all."""
    try:
        if kind.kind in (*INTEGERS, "DECIMAL"):
            number = Decimal(text.strip())
            if abs(number.adjusted()) > 400:
                raise ValueError(text)
            return Fraction(number) * Fraction(10) ** kind.scale
        seconds = _seconds(text.strip(), kind)
    except (ValueError, InvalidOperation, OverflowError):
        raise InvalidInput(f"{text!r} is not a {_plain(kind)}.") from None
    if kind.kind == "DATE":
        return seconds / 86_400
    return seconds * 1000 * (1 if kind.kind == "TIME" else per_milli(kind))


def unit_range(kind: Type) -> tuple[int, int]:
    """The least and greatest number of units that a counted type holds."""
    if kind.kind == "DECIMAL":
        return 1 - 10**kind.size, 10**kind.size - 1
    bits = kind.arrow.bit_width - 1
    return -(2**bits), 2**bits - 1


def from_units(units: int, kind: Type) -> Any:
    """The stored value with this many units."""
    return scaled(units, kind.scale) if kind.kind == "DECIMAL" else units


def parse_value(text: str, kind: Type) -> Any:
    """The stored value that text spells. It must be one that the type holds."""
    if kind.kind in TEXTS:
        return text
    if kind.kind in BINARIES:
        return text.encode()
    if kind.kind == "BOOLEAN" and text.strip().lower() in ("true", "false"):
        return text.strip().lower() == "true"
    if kind.kind in FLOATS:
        try:
            with np.errstate(over="ignore"):
                return float(np.float32(text)) if kind.kind == "FLOAT" else float(text)
        except ValueError:
            pass
    if kind.kind in COUNTED:
        units, (low, high) = units_of(text, kind), unit_range(kind)
        if units.denominator == 1 and low <= units <= high:
            return from_units(int(units), kind)
    raise InvalidInput(f"{text!r} is not a {_plain(kind)}.")


def default_of(field: Field) -> pa.Scalar:
    """A column's default value. Java keeps text in the quotes that it was declared with."""
    text = field.default or ""
    quoted = len(text) > 1 and text[0] == text[-1] == "'"
    try:
        return to_array([parse_value(text[1:-1] if quoted else text, field.type)], field.type)[0]
    except InvalidInput as error:
        raise InvalidInput(f"the default of column {field.name!r} cannot be used: {error}") from None


def _seconds(text: str, kind: Type) -> Fraction:
    """Seconds since the epoch, or since midnight for a TIME. A time with no zone is UTC."""
    match = _FRACTION.search(text)
    fraction, whole = Fraction(f"0{match[0]}" if match else 0), _FRACTION.sub("", text)
    if kind.kind == "TIME":
        moment = datetime.combine(date(1970, 1, 1), time.fromisoformat(whole))
    else:
        moment = datetime.fromisoformat(whole)
    if moment.tzinfo and kind.kind != "TIMESTAMP_LTZ":
        raise InvalidInput(f"{text!r} has a time zone, but a {_plain(kind)} has none. Leave the zone out.")
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(seconds=1) + fraction


def _plain(kind: Type) -> str:
    return str(kind).removesuffix(" NOT NULL")
