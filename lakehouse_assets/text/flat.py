"""Splitting JSON objects that are all spelt alike, without a Python object for each value.

That is how a connector writes one table's rows: the same members in the same order, none of them nested.
"""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_SPACE, _QUOTE, _COMMA, _NULL, _CLOSING = b' ",n}'
_BEGINS_SCALAR = np.isin(np.arange(256), list(b'"-0123456789tfn'))


def split(objects: Sequence[Any], names: Sequence[str]) -> dict[str, pa.Array] | None:
    """The tokens of some valid objects by member, or None unless all have just these `names`.

    A comma before `"name":` cannot be inside a string, since the quote would end that before a letter. Nor is
    it inside a nested value, if the value before it is a scalar. So such commas part the members.
    """
    if not all(re.match(r"\w", name) for name in names):
        return None
    spelled = [msgspec.json.encode(name) + b":" for name in names]
    gap = b" " * bytes(objects[0]).startswith(b"{%b " % spelled[0])
    prefixes = [(b"," + gap if at else b"{") + name + gap for at, name in enumerate(spelled)]
    data = b"".join([*objects, bytes(max(map(len, prefixes)) + 8)])  # nothing below reads past the padding
    octets = np.frombuffer(data, np.uint8)
    sizes = np.fromiter(map(len, objects), np.int64, len(objects))
    commas = _commas(octets, len(objects) * (len(names) - 1))
    if commas is None or len(data) >= 2**31:
        return None

    # For each member, where its prefix begins and where its value ends.
    bounds = np.empty((len(objects), len(names), 2), np.int32)
    begins, ends = bounds[:, :, 0], bounds[:, :, 1]
    ends[:, -1] = sizes.cumsum() - 1
    begins[:, 0] = ends[:, -1] + 1 - sizes
    begins[:, 1:] = ends[:, :-1] = commas.reshape(len(objects), len(names) - 1)
    words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    if not all(_all_have(words, begins[:, at], prefix) for at, prefix in enumerate(prefixes)):
        return None
    begins += np.array(list(map(len, prefixes)), np.int32)
    firsts = octets.take(begins)
    if not (
        (begins < ends).all()
        and _BEGINS_SCALAR.take(firsts).all()
        and (octets.take(ends - 1) > _SPACE).all()
        and (octets.take(ends[:, -1]) == _CLOSING).all()
    ):
        return None

    # The values and the gaps between them are one array over the objects' own bytes.
    both = pa.Array.from_buffers(
        pa.string(), bounds.size - 1, [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    )
    null = firsts == _NULL
    return {
        name: both.take(
            pa.array(np.arange(2 * at, bounds.size, 2 * len(names)), mask=null[:, at] if has_nulls else None)
        )
        for at, (name, has_nulls) in enumerate(zip(names, null.any(axis=0), strict=True))
    }


def _commas(octets: NDArray[np.uint8], count: int) -> NDArray[np.intp] | None:
    """The commas that may stand before a member's name, if there are so many."""
    found = np.flatnonzero(octets == _COMMA)
    if len(found) > count:  # the others must be in text
        first, second = octets.take(found + 1), octets.take(found + 2)
        found = found[(first == _QUOTE) | ((first <= _SPACE) & ((second == _QUOTE) | (second <= _SPACE)))]
    return found if len(found) == count else None


def _all_have(words: NDArray[Any], places: NDArray[np.int32], prefix: bytes) -> bool:
    places_wide = places.astype(np.intp)
    for start in range(0, len(prefix), 8):
        part = prefix[start : start + 8]
        found = words[start:][places_wide] & np.uint64((1 << 8 * len(part)) - 1)
        if (found != np.uint64(int.from_bytes(part, "little"))).any():
            return False
    return True
