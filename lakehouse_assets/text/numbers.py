"""Number tokens as integers, floats and decimals. A decimal never passes through a float."""

import base64
import re
from contextlib import suppress
from decimal import Context, Decimal, Inexact, InvalidOperation
from functools import partial

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.shapes import MAX_DIGITS, Shape
from storage_core.types.datatypes import Type

BIGINT = Type("BIGINT")
NOT_FINITE = pa.array(['"NaN"', '"Infinity"', '"-Infinity"'])  # Connect writes these floats as text

MEND = "Mend the message, or declare the column as STRING"

_EXACT = Context(prec=MAX_DIGITS, traps=[Inexact, InvalidOperation])
_MAX_DECIMAL_BYTES = 1024


class _Scaled(msgspec.Struct):
    scale: int
    value: str


def decoded(tokens: pa.Array, shape: Shape | None, to: Type) -> pa.Array:
    """The tokens, with numbers in place of encoded decimals."""
    if shape and shape.spelling == "decimal":
        return _from_base64(tokens, shape.digits)
    return _from_scaled(tokens) if (shape and shape.spelling == "scaled") or to.kind == "DECIMAL" else tokens


def _from_base64(tokens: pa.Array, scale: int) -> pa.Array:
    """Number tokens for Connect decimals, which are numbers already or base64 of the unscaled integer."""
    encoded = tk.kinds(tokens) == tk.TEXT
    if not encoded.any():
        return tokens
    texts = tk.unquoted(tk.only(tokens, encoded))
    decoded = tk.each(texts, partial(_unscaled, scale=scale), pa.string(), "is not a decimal in base64")
    return pc.coalesce(decoded, tokens)


def _from_scaled(tokens: pa.Array) -> pa.Array:
    """Number tokens for Debezium's `{"scale": 2, "value": "AxY="}`."""

    def number(token: str) -> str:
        scaled = msgspec.json.decode(token, type=_Scaled)
        return _unscaled(scaled.value, scaled.scale)

    objects = tk.only(tokens, tk.kinds(tokens) == tk.OBJECT)
    return pc.coalesce(tk.each(objects, number, pa.string(), "is not a decimal with its scale"), tokens)


def _unscaled(text: str, scale: int) -> str:
    data = base64.b64decode(text, validate=True)
    if not 0 < len(data) <= _MAX_DECIMAL_BYTES or abs(scale) > 2**14:
        raise ValueError(text)
    return format(Decimal(f"{int.from_bytes(data, signed=True)}E{-scale}"), "f")


def integers(tokens: pa.Array, to: Type) -> pa.Array:
    """Whole numbers, however they are spelled."""
    with suppress(pa.ArrowInvalid):
        return tokens.cast(to.arrow)
    reason = f"does not fit {to}"
    plain = tk.each(tokens, lambda token: str(int(_rescaled(token, 0))), pa.string(), reason)
    return tk.cast(tokens, plain, to.arrow, reason)


def floats(tokens: pa.Array, to: Type) -> pa.Array:
    """The nearest floats."""
    named = tk.mask(pc.is_in(tokens, NOT_FINITE))
    values = tk.cast(tokens, pc.ascii_trim(tokens, '"'), to.arrow, f"does not fit {to}")
    tk.refuse(tokens, tk.mask(pc.is_inf(values)) & ~named, f"does not fit {to}")
    return values


def decimals(tokens: pa.Array, to: Type) -> pa.Array:
    """Exact decimals, from numbers and from text that spells one."""
    texts = pc.ascii_trim(tokens, '"')
    wrong = ~tk.mask(pc.match_substring_regex(texts, r"^-?\d+(\.\d+)?([eE][-+]?\d+)?$").fill_null(True))
    if wrong.any() and re.fullmatch(
        r"(?![A-Z]?[a-z]+$)(?=(....)+$)[A-Za-z0-9+/]+=?=?", texts[wrong.argmax()].as_py()
    ):
        advice = "If it is a decimal in base64, only the schema knows its scale. Declare the source's own"
        tk.refuse(tokens, wrong, f"is not a number. {advice}, and give the source option decimals=base64")
    tk.refuse(tokens, wrong, f"is not a number. {MEND}")
    # Arrow's parser wraps around silently at 128 bits, so it gets only what cannot come near that.
    short = pc.max(pc.binary_length(texts)).as_py() + to.scale <= MAX_DIGITS
    if short and not tk.may_hold(texts, [b"e", b"E"]):
        with suppress(pa.ArrowInvalid):
            return texts.cast(to.arrow)

    def exact(text: str) -> Decimal:
        value = _rescaled(text, to.scale)
        if value and value.adjusted() >= to.size - to.scale:
            raise ValueError(text)
        return value

    return tk.each(texts, exact, to.arrow, f"does not fit {to}. Mend the message, or declare a wider DECIMAL")


def _rescaled(text: str, scale: int) -> Decimal:
    return Decimal(text).quantize(Decimal(f"1E{-scale}"), context=_EXACT)


def fits(tokens: pa.Array, to: Type) -> bool:
    """Whether every token is spelled as an integer of this type."""
    try:
        tokens[:16].cast(to.arrow)  # a cast that fails takes long, so a few go first
        tokens.cast(to.arrow)
    except pa.ArrowInvalid:
        return False
    return True


def is_fractional(tokens: pa.Array) -> tk.Mask:
    """Which tokens have a point or an exponent."""
    return tk.mask(pc.match_substring_regex(tokens, "[.eE]"))


def rounded_by_double(tokens: pa.Array) -> tk.Mask:
    """Which tokens a DOUBLE would not give back, printed to as many digits."""
    doubtful = tk.mask(pc.greater(pc.binary_length(tokens), 15))  # 15 digits always survive
    if not doubtful.any():
        return doubtful
    long = tk.only(tokens, doubtful)
    shortest = tk.cast(tokens, long, pa.float64(), "does not fit DOUBLE").cast(pa.string())
    doubtful = doubtful & tk.mask(pc.not_equal(long, shortest))

    def rounded(token: str) -> bool:
        exact, nearest = Decimal(token), float(token)
        digits = len("".join(map(str, exact.as_tuple().digits)).rstrip("0")) or 1
        return exact != Decimal(repr(nearest)) and exact != Decimal(f"{nearest:.{digits - 1}e}")

    return tk.mask(tk.each(tk.only(tokens, doubtful), rounded, pa.bool_(), "does not fit DOUBLE"))


def smallest_decimal(tokens: pa.Array) -> Type:
    """The narrowest DECIMAL that holds the numbers."""

    def digits(token: str) -> tuple[int, int]:
        value = Decimal(token).normalize(_EXACT)
        whole, fraction = max(value.adjusted() + 1, 0), max(-int(value.as_tuple().exponent), 0)
        if whole + fraction > MAX_DIGITS:
            raise ValueError(token)
        return whole, fraction

    reason = f"has more than {MAX_DIGITS} digits. Declare the column as STRING or DOUBLE"
    pairs = np.asarray(tk.each(tokens, digits, pa.list_(pa.int64(), 2), reason).flatten()).reshape(-1, 2)
    return decimal_type(*pairs.max(axis=0, initial=0).tolist())


def decimal_type(whole: int, scale: int) -> Type:
    """A DECIMAL with so many digits before and after the point, as far as its limit allows."""
    return Type("DECIMAL", size=min(max(whole + scale, 1), MAX_DIGITS), scale=scale)
