"""Encoded scalars to and from Arrow arrays of their own type."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from storage_core.errors import Unsupported
from storage_core.types.arrays import laid_out, mask_of, raw_values
from storage_core.variant_codec.binary import (
    BINARY_HEAD,
    LONG_STRING_HEAD,
    Kind,
    Values,
    as_text,
    fail_if,
    numbers,
)
from storage_core.variant_codec.buffers import (
    Ints,
    Part,
    gather,
    groups,
    joined,
    prefixed,
    present,
    scattered,
)

UUID = pa.binary(16)
INSTANT, TIMESTAMP = pa.timestamp("us", "UTC"), pa.timestamp("us")
WHOLE = pa.decimal128(38, 0)

# The type id, the Arrow type and the stored number of the kinds that have one width.
_FIXED = {
    Kind.DOUBLE: (7, pa.float64(), "<f8"),
    Kind.DATE: (11, pa.date32(), "<i4"),
    Kind.INSTANT: (12, INSTANT, "<i8"),
    Kind.TIMESTAMP: (13, TIMESTAMP, "<i8"),
    Kind.FLOAT: (14, pa.float32(), "<f4"),
}
_TRUE = 1 << 2


def decoded(values: Values) -> Iterator[Part]:
    """The scalars other than JSON's null, in an array for each type, and for each scale of decimals."""
    for kind, at in groups(values.kinds):
        if kind == Kind.DECIMAL:
            yield from ((at[part], array) for part, array in _decimals(values[at]))
        elif Kind.NULL < kind < Kind.OBJECT:
            yield at, _decoded(values[at], Kind(kind))


def _decoded(values: Values, kind: Kind) -> pa.Array:
    data, start, size = values.data, values.start, values.size
    match kind:
        case Kind.BOOLEAN:
            return pa.array(values.head == _TRUE)
        case Kind.INTEGER:
            return pa.array(_signed(numbers(data, start + 1, "<i8"), size - 1))
        case Kind.STRING | Kind.BINARY:
            skipped = np.where(values.head & 3, 1, 5)
            found = gather(data, start + skipped, size - skipped)
            return as_text(found) if kind == Kind.STRING else found
        case Kind.UUID:
            return gather(data, start + 1, size - 1).cast(UUID)
    _, arrow, dtype = _FIXED[kind]
    return pa.array(numbers(data, start + 1, dtype)).view(arrow)


def _signed(words: Ints, sizes: Ints) -> Ints:
    spare = 64 - 8 * sizes
    return words << spare >> spare


def _decimals(values: Values) -> Iterator[Part]:
    data, start, width = values.data, values.start, values.size - 2
    scales, low = data[start + 1], _signed(numbers(data, start + 2, "<i8"), np.minimum(width, 8))
    words = np.stack([low, low >> 63], axis=1)
    limit = np.where(width == 4, 10**9, 10**18)
    wrong = (scales > np.where(width == 4, 9, 18)) | (low >= limit) | (low <= -limit)
    if len(wide := np.flatnonzero(width == 16)):
        words[wide, 1] = numbers(data, start[wide] + 10, "<i8")
        whole, most = from_words(words[wide], WHOLE), 10**38 - 1
        beyond = pc.or_(pc.greater(whole, pa.scalar(most, WHOLE)), pc.less(whole, pa.scalar(-most, WHOLE)))
        wrong[wide] = (scales[wide] > 38) | mask_of(beyond)
    fail_if(wrong, values.row, "a decimal has too many digits")
    for scale, at in groups(scales):
        yield at, from_words(words[at], pa.decimal128(38, scale))


def words_of(decimals: pa.Array) -> Ints:
    """The low and the high half of each unscaled value. What stands under a null is undefined."""
    return raw_values(decimals, "<i8", 2).reshape(-1, 2)


def from_words(words: Ints, kind: pa.DataType) -> pa.Array:
    """The inverse of `words_of`."""
    return pa.Array.from_buffers(kind, len(words), [None, pa.py_buffer(np.ascontiguousarray(words))])


def is_small(words: Ints) -> NDArray[np.bool_]:
    """Which unscaled values have at most 18 digits."""
    low = words[:, 0]
    small: NDArray[np.bool_] = (words[:, 1] == low >> 63) & (low < 10**18) & (low > -(10**18))
    return small


def encoded(array: pa.Array) -> pa.Array:
    """Scalars in their shortest encoding. Null stays null."""
    if array.null_count:
        return scattered([(present(array), encoded(array.drop_null()))], len(array), pa.large_binary())
    kind, types = array.type, pa.types
    if types.is_boolean(kind):
        return prefixed(np.where(mask_of(array), _TRUE, 2 << 2), np.empty((len(array), 0), np.uint8), 0)
    if types.is_signed_integer(kind):
        return _integers(array.cast(pa.int64()).to_numpy())
    if types.is_decimal(kind):
        return _encoded_decimals(words_of(array.cast(pa.decimal128(38, kind.scale))), kind.scale)
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return _with_length(array)
    if kind in (UUID, pa.uuid()):
        data, _ = laid_out(array.cast(UUID).cast(pa.binary()))
        return prefixed(20 << 2, data.reshape(-1, 16), 16)
    for type_id, arrow, dtype in _FIXED.values():
        if kind == arrow:
            stored = array.view(pa.from_numpy_dtype(dtype)).to_numpy()
            return prefixed(type_id << 2, stored, stored.itemsize)
    raise Unsupported(f"a variant is shredded into {kind}, a type that is not supported.")


def _integers(integers: Ints) -> pa.Array:
    magnitude: NDArray[Any] = integers ^ (integers >> 63)
    power = (magnitude >= 1 << 7).astype(np.int64) + (magnitude >= 1 << 15) + (magnitude >= 1 << 31)
    return prefixed((3 + power) << 2, integers, 1 << power)


def _encoded_decimals(words: Ints, scale: int) -> pa.Array:
    """Whole numbers become integers, as they most likely were before they were shredded."""
    low, small = words[:, 0], is_small(words) & (scale <= 18)
    unit = 10 ** min(scale, 18)
    whole = small & (low % unit == 0)
    integers, others = np.flatnonzero(whole), np.flatnonzero(~whole)
    power = np.where(small, (np.abs(low) >= 10**9) | (scale > 9), 2)[others]
    payload = np.full((len(others), 17), scale, np.uint8)
    payload[:, 1:] = words[others].view(np.uint8)
    parts = [
        (integers, _integers(low[integers] // unit)),
        (others, prefixed((8 + power) << 2, payload, 1 + (4 << power))),
    ]
    return scattered(parts, len(words), pa.large_binary())


def _with_length(array: pa.Array) -> pa.Array:
    lengths = np.diff(laid_out(array)[1])
    is_text = array.type in (pa.string(), pa.large_string())
    short = (lengths < 64) & is_text
    heads = np.where(short, lengths << 2 | 1, LONG_STRING_HEAD if is_text else BINARY_HEAD)
    return joined(prefixed(heads, lengths.astype("<u4"), 4 * ~short), array.cast(pa.large_binary()))
