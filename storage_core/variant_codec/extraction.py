"""The values at a path in stored variants, whichever way they are shredded."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from storage_core.types.arrays import mask_of
from storage_core.types.datatypes import VARIANT, Type
from storage_core.variant_codec import builder
from storage_core.variant_codec.binary import JSON_NULL, NO_KEYS, Containers, Keys, Kind, Values, expanded
from storage_core.variant_codec.buffers import Ints, only, pieces, scattered
from storage_core.variant_codec.casts import cast_values, converted
from storage_core.variant_codec.shredder import METADATA, TYPED, VALUE, encoded_node, lazy_keys, part_of

# An object's key, or an index into an array.
Step = str | int


def extracted(
    stored: pa.Array | pa.ChunkedArray, steps: Sequence[Step], kind: Type, *, misfits: bool = False
) -> pa.ChunkedArray:
    """Spark's `try_variant_get`.

    With `misfits`, instead the variants that did not convert, or whose text could depend on a time zone.
    """
    if (
        stored.type.get_field_index(METADATA) < 0
    ):  # then only typed leaves were read, and there is little to do
        parts = stored.chunks if isinstance(stored, pa.ChunkedArray) else [stored]
    else:
        parts = [piece for _, piece in pieces(stored)]
    found = [_extracted(part, steps, kind, misfits) for part in parts]
    return pa.chunked_array(found, (VARIANT if misfits else kind).arrow)


def _extracted(stored: pa.Array, steps: Sequence[Step], kind: Type, misfits: bool) -> pa.Array:
    keys, node = lazy_keys(stored), stored
    for number, step in enumerate(steps):
        if (inner := _shredded_step(node, step)) is None:
            node = _unshredded_steps(node, steps[number:], keys)
            break
        node = inner
    if kind.kind == "VARIANT":
        return _as_variants(node, stored, keys)
    found = _cast(node, kind.arrow, keys)
    return _misfits(node, found, stored, keys) if misfits else found


def _misfits(node: pa.Array, found: pa.Array, stored: pa.Array, keys: Callable[[], Keys]) -> pa.Array:
    value, typed = part_of(node, VALUE), part_of(node, TYPED)
    plain = typed is not None and not (pa.types.is_nested(typed.type) or pa.types.is_timestamp(typed.type))
    if plain and value is None and typed is not None and found.null_count == typed.null_count:
        return pa.nulls(len(node), VARIANT.arrow)
    suspects, as_text = mask_of(found.is_null()), found.type == pa.string()
    if as_text and not plain:
        suspects = np.ones(len(node), np.bool_)
    elif as_text and value is not None:
        suspects |= mask_of(value.is_valid())
    rows = np.flatnonzero(suspects)
    at, values = Values.of(encoded_node(node.take(rows), rows, keys), rows)
    zoned = np.isin(values.kinds, [Kind.INSTANT, Kind.OBJECT, Kind.ARRAY])
    odd = np.flatnonzero((values.kinds != Kind.NULL) & (mask_of(found.is_null())[rows[at]] | zoned))
    left = scattered([(rows[at[odd]], values[odd].encoded().cast(pa.binary()))], len(node), pa.binary())
    return _as_variants(pa.StructArray.from_arrays([left], [VALUE]), stored, keys)


def _shredded_step(node: pa.Array, step: Step) -> pa.Array | None:
    """The node of one member, if it has one. A `value` beside it holds other members, or no container."""
    if (typed := part_of(node, TYPED)) is None:
        return None
    if isinstance(step, str):
        return part_of(typed, step) if pa.types.is_struct(typed.type) else None
    if not pa.types.is_list(typed.type):
        return None
    short = ~mask_of(pc.greater(typed.value_lengths(), step))
    return typed.values.take(pa.array(typed.offsets.to_numpy()[:-1].astype(np.int64) + step, mask=short))


def _unshredded_steps(node: pa.Array, steps: Sequence[Step], keys: Callable[[], Keys]) -> pa.Array:
    value, parts = part_of(node, VALUE), []
    if value is not None:
        at, values = Values.of(value)
        for step in steps:
            having, values = member(values, step, keys)
            at = at[having]
        parts.append((at, values.encoded().cast(pa.binary())))
    return pa.StructArray.from_arrays([scattered(parts, len(node), pa.binary())], [VALUE])


def member(values: Values, step: Step, keys: Callable[[], Keys]) -> tuple[Ints, Values]:
    """Which of the values have this member, and its value in those."""
    at = values.where(Kind.OBJECT if isinstance(step, str) else Kind.ARRAY)
    if not len(at):
        return at, values[at]
    parents = values[at]
    containers = Containers(parents)
    if isinstance(step, str):
        owner, index = expanded(containers.counts)
        hits = np.flatnonzero(
            keys().codes(parents.row[owner], containers.ids(owner, index)) == keys().code(step)
        )
        hits = hits[np.diff(owner[hits], prepend=-1) > 0]
        owner, index = owner[hits], index[hits]
    else:
        owner = np.flatnonzero(containers.counts > step)
        index = np.full(len(owner), step)
    return at[owner], containers.members(owner, index)


def _cast(node: pa.Array, target: pa.DataType, keys: Callable[[], Keys]) -> pa.Array:
    value, typed = part_of(node, VALUE), part_of(node, TYPED)
    if typed is not None and pa.types.is_nested(typed.type):
        if target == pa.string():
            value = encoded_node(node, np.arange(len(node)), keys)
        typed = None
    found = pa.nulls(len(node), target) if typed is None else converted(_plain(typed), target)
    if value is None or value.null_count == len(value):
        return found
    at, values = Values.of(value)
    others = scattered([(at, cast_values(values, keys, target))], len(node), target)
    return others if typed is None else pc.coalesce(found, others)


def _plain(typed: pa.Array) -> pa.Array:
    return typed.storage if isinstance(typed, pa.ExtensionArray) else typed


def _as_variants(node: pa.Array, stored: pa.Array, keys: Callable[[], Keys]) -> pa.Array:
    """Objects and arrays keep their row's metadata. Scalars need none."""
    value = encoded_node(node, np.arange(len(node)), keys)
    if node is stored:
        value = only(value.fill_null(JSON_NULL), stored.is_valid())
    at, values = Values.of(value)
    nested = at[values.kinds >= Kind.OBJECT]
    own = [(nested, pc.struct_field(stored, METADATA).take(nested))] if len(nested) else []
    return builder.variants(value, scattered(own, len(node), pa.binary()).fill_null(NO_KEYS))
