"""Casting a variant's scalars as Spark's `try_variant_get` does in UTC. What does not convert is null."""

import math
import re
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from storage_core.types.datatypes import is_any_text
from storage_core.variant_codec import scalars
from storage_core.variant_codec.binary import Keys, Kind, Values
from storage_core.variant_codec.buffers import Ints, only, present, scattered
from storage_core.variant_codec.decoder import json_of, text_of

_CONTEXT = Context(prec=100, rounding=ROUND_HALF_UP)
_WIDE = pa.decimal256(76, 0)
_BLANKS = "".join(map(chr, range(33)))
_TRUTHS = dict.fromkeys(("t", "true", "y", "yes", "1"), True) | dict.fromkeys(
    ("f", "false", "n", "no", "0"), False
)
_NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,9})?"
_DAY = r"\+?([0-9]{4})(?:-([0-9]{1,2})(?:-([0-9]{1,2})(?:[ T]%s)?)?)?"
_DATE = re.compile(_DAY % ".*", re.DOTALL)
_MOMENT = re.compile(_DAY % r"([0-9]{1,2})(?::([0-9]{1,2})(?::([0-9]{1,2})(?:\.([0-9]*))? *(.*))?)?")
_OFFSET = re.compile(r"(?:UTC?|GMT)?([+-])([0-9]{1,2})(?::?([0-5][0-9]))?")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ISO = r"^[1-9][0-9]{3}-[0-9]{2}-[0-9]{2}[ T][0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,6})?"


def cast_values(values: Values, keys: Callable[[], Keys], target: pa.DataType) -> pa.Array:
    """Encoded values as `target`. Objects and arrays convert only to text, which is their JSON."""
    parts = [(at, converted(array, target)) for at, array in scalars.decoded(values)]
    if target == pa.string() and len(nested := np.flatnonzero(values.kinds >= Kind.OBJECT)):
        parts.append((nested, json_of(values[nested], keys()).cast(target)))
    return scattered(parts, len(values), target)


def converted(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Scalars of one type as another."""
    given, types = array.type, pa.types
    if given == target:
        return array
    if target == pa.string():
        return text_of(array).cast(target)
    if target == pa.binary() and (is_any_text(given) or given == pa.large_binary()):
        return array.cast(target)
    if target == pa.binary() or given in (pa.binary(), pa.large_binary(), scalars.UUID):
        return pa.nulls(len(array), target)
    if is_any_text(given):
        return _from_text(pc.ascii_trim(array, _BLANKS), target)
    if types.is_temporal(given):
        return _from_time(array, target)
    if target in (pa.date32(), scalars.TIMESTAMP) or (types.is_boolean(given) and target == scalars.INSTANT):
        return pa.nulls(len(array), target)
    return _from_number(array.cast(pa.int64()) if types.is_boolean(given) else array, target)


def exactly(array: pa.Array, target: pa.DataType) -> pa.Array | None:
    """The scalars that a column of this type holds unchanged, and null for others. None if it holds none."""
    given, exact = array.type, (pa.types.is_integer, pa.types.is_decimal)
    if given == target or (is_any_text(given) and target == pa.string()):
        return array.cast(target)
    if not all(any(test(kind) for test in exact) for kind in (given, target)):
        return None
    if pa.types.is_integer(given) and pa.types.is_integer(target):
        return _within(array, target)
    return _rescaled(array, target, "exact")


def _within(integers: pa.Array, target: pa.DataType) -> pa.Array:
    if target.bit_width < integers.type.bit_width:
        most = (1 << target.bit_width - 1) - 1
        integers = only(integers, pc.and_(pc.less_equal(integers, most), pc.greater_equal(integers, ~most)))
    return integers.cast(target)


def _rescaled(array: pa.Array, target: pa.DataType, rounding: str) -> pa.Array:
    """Integers or decimals as either. `rounding` is one of Arrow's modes, or "exact" for null instead."""
    if array.null_count:
        return scattered(
            [(present(array), _rescaled(array.drop_null(), target, rounding))], len(array), target
        )
    is_integer = pa.types.is_integer(target)
    digits, scale = (19, 0) if is_integer else (target.precision, target.scale)
    if pa.types.is_integer(array.type):
        low, shift, small = array.cast(pa.int64()).to_numpy(), scale, True
    else:
        words = scalars.words_of(array)
        low, shift, small = words[:, 0], scale - array.type.scale, bool(scalars.is_small(words).all())
    if small and abs(shift) <= 18 and (digits <= 18 or is_integer):
        low, fits = _shifted(low, shift, rounding)
        if is_integer:
            return _within(pa.array(low, mask=~fits), target)
        fits &= (low < 10**digits) & (low > -(10**digits))
        return only(scalars.from_words(np.stack([low, low >> 63], axis=1), target), pa.array(fits))
    return _rescaled_widely(array, target, rounding)


def _rescaled_widely(array: pa.Array, target: pa.DataType, rounding: str) -> pa.Array:
    """The same in 256 bits, which hold 38 digits on either side of the point."""
    is_integer, own = pa.types.is_integer(target), getattr(array.type, "scale", 0)
    scale = 0 if is_integer else target.scale
    wide = array.cast(pa.decimal256(40, own))
    if own > scale:
        rounded = pc.round(wide, scale, "towards_zero" if rounding == "exact" else rounding)
        wide = only(rounded, pc.equal(rounded, wide)) if rounding == "exact" else rounded
    unscaled = wide.cast(pa.decimal256(76, scale), safe=False).view(_WIDE)
    most = (1 << target.bit_width - 1) - 1 if is_integer else 10**target.precision - 1
    low, high = pa.scalar(-most - is_integer, _WIDE), pa.scalar(most, _WIDE)
    fitting = only(unscaled, pc.and_(pc.greater_equal(unscaled, low), pc.less_equal(unscaled, high)))
    return fitting.cast(target) if is_integer else fitting.cast(scalars.WHOLE).view(target)


def _shifted(low: Ints, shift: int, rounding: str) -> tuple[Ints, Any]:
    unit = 10 ** abs(shift)
    if shift >= 0:
        most = (2**63 - 1) // unit
        return low * unit, (low <= most) & (low >= -most)
    whole, rest = np.divmod(np.abs(low), unit)
    whole += (2 * rest >= unit) & (rounding == "half_towards_infinity")
    return whole * np.sign(low), (rest == 0) | (rounding != "exact")


def _from_number(array: pa.Array, target: pa.DataType) -> pa.Array:
    given, types = array.type, pa.types
    if types.is_boolean(target):
        return pc.not_equal(array.view(scalars.WHOLE) if types.is_decimal(given) else array, 0)
    if types.is_floating(target):
        return (
            _decimals_as_floats(array, target) if types.is_decimal(given) else array.cast(target, safe=False)
        )
    if types.is_floating(given):
        array = array.cast(pa.float64())
        if types.is_decimal(target):
            return _each(array, lambda number: _decimal(repr(number), target), target)
        whole = pc.trunc(pc.multiply(array, 1e6) if target == scalars.INSTANT else array)
        whole = only(whole, pc.less_equal(pc.abs(whole), 2.0**63))
        top = pc.equal(whole, 2.0**63)  # which Spark takes for the largest BIGINT
        integers = pc.if_else(top, 2**63 - 1, pc.if_else(top, 0.0, whole).cast(pa.int64(), safe=False))
        return integers.view(target) if target == scalars.INSTANT else _within(integers, target)
    if target == scalars.INSTANT:
        return _each(array, lambda seconds: _int64(int(_CONTEXT.multiply(seconds, 10**6))), target)
    if types.is_integer(given) and types.is_integer(target):
        return _within(array, target)
    return _rescaled(array, target, "towards_zero" if types.is_integer(target) else "half_towards_infinity")


def _decimals_as_floats(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Rounded once, which Arrow's own cast does not promise."""
    words, scale = scalars.words_of(array), array.type.scale
    low = words[:, 0]
    if target != pa.float64() or scale > 22 or not (scalars.is_small(words) & (np.abs(low) < 2**53)).all():
        return text_of(array).cast(target)
    return only(pa.array(low / float(10**scale)), array.is_valid())


def _from_time(array: pa.Array, target: pa.DataType) -> pa.Array:
    if array.type == pa.date32():
        if not pa.types.is_timestamp(target):
            return pa.nulls(len(array), target)
        return _each(array.view(pa.int32()), lambda days: _int64(days * 86_400_000_000), target)
    if pa.types.is_temporal(target):
        return array.view(scalars.TIMESTAMP).cast(target, safe=False)
    if array.type != scalars.INSTANT or pa.types.is_boolean(target):
        return pa.nulls(len(array), target)
    micros = array.view(pa.int64())
    if pa.types.is_integer(target):
        return _within(_each(micros, lambda count: count // 10**6, pa.int64()), target)
    return _from_number(pc.divide(micros.cast(pa.float64(), safe=False), 1e6), target)


def _from_text(texts: pa.Array, target: pa.DataType) -> pa.Array:
    types = pa.types
    if types.is_boolean(target):
        return _each(texts, lambda text: _TRUTHS.get(text.lower()), target)
    if types.is_integer(target):
        digits = only(texts, pc.match_substring_regex(texts, r"^[+-]?0*[0-9]{1,19}$"))
        return _rescaled(digits.cast(scalars.WHOLE), target, "exact")
    if types.is_decimal(target):
        return _each(texts, lambda text: _decimal(text, target), target)
    if types.is_floating(target):
        plain = only(texts, pc.match_substring_regex(texts, f"^{_NUMBER}[dDfF]?$"))
        words = only(texts, pc.match_substring_regex(texts, r"^([+-]?(?i:inf|infinity)|(?i:nan)|[+-]NaN)$"))
        return pc.coalesce(pc.ascii_rtrim(plain, "dDfF").cast(target), _each(words, float, target))
    if target == pa.date32():
        return _each(texts, _date, target)
    for zone, spelled in (("(Z|[+-]0[0-9]:[0-5][0-9])$", scalars.INSTANT), ("$", scalars.TIMESTAMP)):
        usual = pc.all(pc.match_substring_regex(texts, _ISO + zone)).as_py()
        if usual and spelled in (target, scalars.TIMESTAMP):
            try:
                return texts.cast(spelled).view(target)
            except pa.ArrowInvalid:  # such as February 30
                break
    return _each(texts, lambda text: _micros(text, zoned=target == scalars.INSTANT), target)


def _each(array: pa.Array, convert: Callable[[Any], Any], target: pa.DataType) -> pa.Array:
    """A Python function of each distinct value."""
    coded = pc.dictionary_encode(array)
    return pa.array([convert(value) for value in coded.dictionary.to_pylist()], target).take(coded.indices)


def _int64(number: int) -> int | None:
    return number if -(2**63) <= number < 2**63 else None


def _decimal(text: str, target: pa.DataType) -> Decimal | None:
    if not re.fullmatch(_NUMBER, text) or not math.isfinite(float(text)) or abs(float(text)) > 1e39:
        return None
    rounded = Decimal(text).quantize(Decimal(1).scaleb(-target.scale), context=_CONTEXT)
    return rounded if rounded.copy_abs() < 10 ** (target.precision - target.scale) else None


def _date(text: str) -> date | None:
    try:
        return (
            date(*(int(part or 1) for part in found.groups())) if (found := _DATE.fullmatch(text)) else None
        )
    except ValueError:
        return None


def _micros(text: str, *, zoned: bool) -> int | None:
    if not (found := _MOMENT.fullmatch(text)):
        return None
    year, month, day = (int(part or 1) for part in found.groups()[:3])
    hour, minute, second = (int(part or 0) for part in found.groups()[3:6])
    try:
        zone, fraction = _zone(found[8] or "Z"), int((found[7] or "").ljust(6, "0")[:6])
        moment = datetime(year, month, day, hour, minute, second, fraction, zone if zoned else UTC)
    except (ValueError, KeyError, OSError):
        return None
    return (moment - _EPOCH) // timedelta(microseconds=1)


def _zone(name: str) -> tzinfo:
    if not (found := _OFFSET.fullmatch(name)):
        return UTC if name in ("Z", "UT") else ZoneInfo(name)
    offset = timedelta(hours=int(found[2]), minutes=int(found[3] or 0))
    if offset > timedelta(hours=18):
        raise ValueError(name)
    return timezone(offset if found[1] == "+" else -offset)
