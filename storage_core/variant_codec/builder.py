"""Encoding objects, arrays and metadata from their encoded parts."""

import numpy as np
import pyarrow as pa

from storage_core.types.arrays import bounds_of, laid_out
from storage_core.types.datatypes import VARIANT_ARROW
from storage_core.variant_codec.buffers import Ints, cut, joined, packed, prefixed


def arrays(counts: Ints, elements: pa.Array) -> pa.Array:
    """Arrays of these lengths, whose elements stand end to end."""
    width, offsets, data = _contents(counts, elements)
    large = counts > 255
    return joined(prefixed(3 | (width - 1) << 2 | large << 4, counts, 1 + 3 * large), *offsets, data)


def objects(counts: Ints, ids: Ints, members: pa.Array) -> pa.Array:
    """Objects of these sizes, whose members stand end to end, in the order of their keys."""
    width, offsets, data = _contents(counts, members)
    large, id_width = counts > 255, np.ones(len(counts), np.int64)
    if ids.max(initial=0) > 255:
        filled = np.flatnonzero(counts)
        id_width[filled] = _width(np.maximum.reduceat(ids, bounds_of(counts)[filled]))
    heads = 2 | (width - 1) << 2 | (id_width - 1) << 4 | large << 6
    return joined(prefixed(heads, counts, 1 + 3 * large), packed(ids, counts, id_width), *offsets, data)


def dictionaries(counts: Ints, names: pa.Array) -> pa.Array:
    """Metadata with these numbers of keys, which stand end to end."""
    width, offsets, data = _contents(counts, names, least=counts)
    return joined(prefixed(1 | (width - 1) << 6, counts, width), *offsets, data)


def variants(value: pa.Array, metadata: pa.Array) -> pa.Array:
    """A column of variants, null where the value is."""
    children = [part.cast(pa.binary()).fill_null(b"") for part in (value, metadata)]  # as Spark needs them
    nulls = value.is_null() if value.null_count else None
    return pa.StructArray.from_arrays(children, fields=list(VARIANT_ARROW), mask=nulls)


def _contents(counts: Ints, items: pa.Array, least: Ints | int = 0) -> tuple[Ints, list[pa.Array], pa.Array]:
    """Each group's offset width, its list of offsets in two parts, and its items' bytes."""
    data, ends = laid_out(items)
    bounds = ends[bounds_of(counts)]
    width = _width(np.maximum(np.diff(bounds), least))
    zero = cut(np.zeros(int(width.sum()), np.uint8), bounds_of(width))
    return width, [zero, packed(ends[1:] - np.repeat(bounds[:-1], counts), counts, width)], cut(data, bounds)


def _width(highest: Ints) -> Ints:
    return np.searchsorted([1 << 8, 1 << 16, 1 << 24], highest, side="right") + 1
