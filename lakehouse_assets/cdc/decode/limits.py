"""Values that are ordinary at a source, but that no column can hold. See `cdc.changes.unfit`."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.text import cells, numbers, times
from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.shapes import MAX_DIGITS, Shape
from storage_core.types.datatypes import FLOATS, INTEGERS, Type

_NOT_FINITE = {"nan": "NaN", "infinity": "Infinity", "-infinity": "-Infinity"}
_NOT_FINITE |= {"positive_infinity": "Infinity", "negative_infinity": "-Infinity"}  # Debezium's, in text


def beyond(tokens: pa.Array, shape: Shape | None, to: Type, *, fixed: bool) -> pa.Array:
    """The source's text for each such value, and null for the others. A type can widen unless `fixed`."""
    if to.kind == "ARRAY":
        elements, counts = tk.elements(tk.only(tokens, tk.kinds(tokens) == tk.ARRAY))
        rows = np.repeat(np.arange(len(tokens)), counts)
        with tk.rows_of(rows):
            found = beyond(elements, shape and shape.children.get("element"), to.items[0], fixed=True)
        return tk.only(tokens, np.isin(np.arange(len(tokens)), rows[tk.mask(found.is_valid())]))
    if to.kind in ("DATE", "TIMESTAMP", "TIMESTAMP_LTZ"):
        return times.off_calendar(tokens, shape, to)
    if to.kind not in (*INTEGERS, *FLOATS, "DECIMAL") or (to.kind in INTEGERS and (fixed or shape)):
        return pa.nulls(len(tokens), pa.string())
    plain = pc.ascii_trim(numbers.decoded(tokens, shape, to), '"')
    figures = tk.only(plain, tk.mask(pc.match_substring_regex(plain, cells.NUMBER)))
    named = pa.array(_NOT_FINITE.values()).take(
        pc.index_in(pc.ascii_lower(plain), pa.array(_NOT_FINITE.keys()))
    )
    if to.kind in FLOATS:
        excess = tk.mask(pc.is_inf(figures.cast(pa.float64())))
        if not (fixed or shape):
            excess = excess | numbers.rounded_by_double(tk.only(figures, ~excess))
        named = tk.only(named, ~tk.mask(pc.is_in(tokens, numbers.NOT_FINITE)))
    else:
        room = to.size - to.scale if to.kind == "DECIMAL" else 0
        excess = tk.mask(
            tk.each(figures, lambda it: _too_long(it, room, to.scale), pa.bool_(), "does not fit")
        )
    return (
        pc.coalesce(tk.only(figures, excess), named) if to.kind not in INTEGERS else tk.only(figures, excess)
    )


def _too_long(text: str, whole: int, scale: int) -> bool:
    """Whether no DECIMAL holds both a number and all that one of so many digits holds."""
    value = Decimal(text)
    zeros = len(digits := "".join(map(str, value.as_tuple().digits))) - len(digits.rstrip("0"))
    fraction = -int(value.as_tuple().exponent) - zeros
    return bool(value) and max(value.adjusted() + 1, whole) + max(fraction, scale) > MAX_DIGITS
