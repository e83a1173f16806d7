"""Single values in their stored form, as keys, partitions and statistics hold them.

A stored value is a bool, int, float, str, bytes or Decimal. Dates, times and timestamps are the integers
that Arrow keeps, so that they compare cheaply and nanoseconds survive.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from storage_core.types.datatypes import Type

Row = tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class Bounds:
    """What is known of one column over some rows. None means unknown; `finite`, that none is NaN."""

    low: Any = None
    high: Any = None
    nulls: int | None = None
    rows: int | None = None
    finite: bool = False


def stored(scalar: pa.Scalar) -> Any:
    """The stored form of an Arrow scalar."""
    return scalar.value if scalar.is_valid and pa.types.is_temporal(scalar.type) else scalar.as_py()


def stored_row(rows: pa.Table, names: Iterable[str], index: int) -> Row:
    """Some columns of one row, in stored form."""
    return tuple(stored(rows[name][index]) for name in names)


def to_array(values: Iterable[Any], kind: Type) -> pa.Array:
    """Stored values as an Arrow array."""
    return pa.array(list(values), kind.arrow)


def to_python(row: Row, types: Iterable[Type]) -> Row:
    """Stored values as users see them: dates as dates.

    One that Python cannot hold, as year 10000, stays a number.
    """

    def seen(value: Any, kind: Type) -> Any:
        try:
            return to_array([value], kind)[0].as_py()
        except (OverflowError, ValueError):
            return value

    return tuple(seen(value, kind) for value, kind in zip(row, types, strict=True))


def contiguous(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A column as one array, copied only if it has several chunks."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def java_float(value: float, *, single: bool) -> str:
    """A number as Java prints it."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    shortest = Decimal(str(np.float32(value)) if single else repr(value)).normalize()
    plain = value == 0 or 1e-3 <= abs(value) < 1e7
    mantissa, _, exponent = format(shortest, "f" if plain else "E").partition("E")
    return mantissa + ("" if "." in mantissa else ".0") + (f"E{int(exponent)}" if exponent else "")
