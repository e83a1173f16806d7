"""Splitting variants into typed columns, and putting them together again.

A shape is a `Type`: a ROW for an object's chosen keys, an ARRAY, a scalar, or VARIANT for a value that stays
encoded. A node is the stored form of the values at one place: a struct of `value` and `typed_value`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from storage_core.types.arrays import bounds_of, mask_of
from storage_core.types.datatypes import BYTES, VARIANT, Field, Type
from storage_core.variant_codec import builder, scalars
from storage_core.variant_codec.binary import JSON_NULL, Containers, Keys, Kind, Values, expanded, fail_if
from storage_core.variant_codec.buffers import Ints, Part, groups, pieces, present, scattered
from storage_core.variant_codec.casts import exactly

VALUE, TYPED, METADATA = "value", "typed_value", "metadata"

_REQUIRED_BYTES = replace(BYTES, nullable=False)


def stored_type(shape: Type) -> Type:
    """What a file holds for a column of variants in this shape, with the ids that Paimon gives the parts."""
    if shape.kind == "VARIANT":
        return _row((VALUE, _REQUIRED_BYTES), (METADATA, _REQUIRED_BYTES))
    return _row((METADATA, _REQUIRED_BYTES), *((f.name, f.type) for f in _node_type(shape).fields))


def _node_type(shape: Type) -> Type:
    if shape.kind == "VARIANT":
        return _row((VALUE, BYTES))
    if shape.kind == "ROW":
        shape = _row(*((f.name, replace(_node_type(f.type), nullable=False)) for f in shape.fields))
    elif shape.kind == "ARRAY":
        shape = Type("ARRAY", items=(replace(_node_type(shape.items[0]), nullable=False),))
    return _row((VALUE, BYTES), (TYPED, shape))


def _row(*fields: tuple[str, Type]) -> Type:
    return Type("ROW", fields=tuple(Field(number, *field) for number, field in enumerate(fields)))


def shredded(variants: pa.Array, shape: Type) -> pa.Array:
    """The variants as a file holds them."""
    value, metadata = (pc.struct_field(variants, name) for name in (VALUE, METADATA))
    if shape.kind == "VARIANT":
        children = [value.fill_null(b""), metadata.fill_null(b"")]
    else:
        children = [metadata.fill_null(b""), *_node(*Values.of(value), len(variants), shape, Keys(metadata))]
    nulls = variants.is_null() if variants.null_count else None
    return _struct(children, stored_type(shape), nulls)


def _struct(children: list[pa.Array], kind: Type, nulls: pa.Array | None = None) -> pa.Array:
    fields = [
        pa.field(f.name, child.type, f.type.nullable) for f, child in zip(kind.fields, children, strict=True)
    ]
    return pa.StructArray.from_arrays(children, fields=fields, mask=nulls)


def _node(at: Ints, values: Values, count: int, shape: Type, keys: Keys) -> list[pa.Array]:
    """The parts of a node of `count` rows, which has `values` at these positions and nothing elsewhere."""
    left, rest = np.ones(len(values), np.bool_), []
    if shape.kind == "VARIANT":
        typed = []
    elif shape.nested:
        chosen = values.where(Kind.OBJECT if shape.kind == "ROW" else Kind.ARRAY)
        left[chosen], absent = False, np.ones(count, np.bool_)
        absent[at[chosen]] = False
        nulls = pa.array(absent) if len(chosen) < count else None
        if shape.kind == "ROW":
            nodes, residue = _objects(at[chosen], values[chosen], count, shape, keys)
            fields = [pa.field(name, node.type, nullable=False) for name, node in nodes.items()]
            typed = [pa.StructArray.from_arrays(list(nodes.values()), fields=fields, mask=nulls)]
            rest.append(residue)
        else:
            typed = [_arrays(at[chosen], values[chosen], count, shape.items[0], keys, nulls)]
    else:
        parts = []
        for positions, array in scalars.decoded(values):
            if (held := exactly(array, shape.arrow)) is not None:
                left[positions[present(held)]] = False
                parts.append((at[positions], held))
        typed = [scattered(parts, count, shape.arrow)]
    if len(unmatched := np.flatnonzero(left)):
        rest.append((at[unmatched], values[unmatched].encoded()))
    return [scattered([(where, part.cast(pa.binary())) for where, part in rest], count, pa.binary()), *typed]


def _inner(parts: list[pa.Array]) -> pa.Array:
    return pa.StructArray.from_arrays(parts, [VALUE, TYPED][: len(parts)])


def _objects(
    at: Ints, objects: Values, count: int, shape: Type, keys: Keys
) -> tuple[dict[str, pa.Array], Part]:
    """A node for each chosen key, and the objects that the other keys make."""
    containers = Containers(objects)
    owner, index = expanded(containers.counts)
    members, ids = containers.members(owner, index), containers.ids(owner, index)
    names = pa.array([field.name for field in shape.fields], keys.names.type)
    slots = pc.index_in(keys.names, value_set=names).fill_null(len(names)).to_numpy()
    found, nothing = dict(groups(slots.take(keys.codes(members.row, ids)))), np.empty(0, np.int64)
    nodes = {}
    for slot, field in enumerate(shape.fields):
        own = found.get(slot, nothing)
        owners = owner[own]
        fail_if(owners[1:] == owners[:-1], objects.row[owners], f"an object has the key {field.name!r} twice")
        nodes[field.name] = _inner(_node(at[owners], members[own], count, field.type, keys))
    others = found.get(len(names), nothing)
    counts = np.bincount(owner[others], minlength=len(objects))
    residue = builder.objects(counts[counts > 0], ids[others], members[others].encoded())
    return nodes, (at[counts > 0], residue)


def _arrays(at: Ints, arrays: Values, count: int, item: Type, keys: Keys, nulls: pa.Array | None) -> pa.Array:
    containers, lengths = Containers(arrays), np.zeros(count, np.int64)
    elements = containers.members(*expanded(containers.counts))
    lengths[at] = containers.counts
    nodes = _inner(_node(np.arange(len(elements)), elements, len(elements), item, keys))
    kind = pa.list_(pa.field("element", nodes.type, nullable=False))
    return pa.ListArray.from_arrays(pa.array(bounds_of(lengths), pa.int32()), nodes, kind, mask=nulls)


def part_of(node: pa.Array, name: str) -> pa.Array | None:
    """A struct's field, null wherever the struct is. None if the file lacks it, or it was not read."""
    index = node.type.get_field_index(name)
    return None if index < 0 else pc.struct_field(node, index)


def lazy_keys(stored: pa.Array) -> Callable[[], Keys]:
    """A way to the keys of a stored column, which many reads never need."""
    return cache(lambda: Keys(pc.struct_field(stored, METADATA)))


def assembled(stored: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """The variants of a stored column, shredded or not."""

    def whole(piece: pa.Array) -> pa.Array:
        value = encoded_node(piece, np.arange(len(piece)), lazy_keys(piece))
        if value.null_count > piece.null_count:  # at the top, a missing value counts as JSON's null
            value = pc.if_else(piece.is_valid(), value.fill_null(JSON_NULL), None)
        return builder.variants(value, pc.struct_field(piece, METADATA))

    if stored.type.get_field_index(TYPED) < 0:
        chunks = stored.chunks if isinstance(stored, pa.ChunkedArray) else [stored]
        return pa.chunked_array(map(whole, chunks), VARIANT.arrow)
    return pa.chunked_array([whole(piece) for _, piece in pieces(stored)])


def encoded_node(node: pa.Array, rows: Ints, keys: Callable[[], Keys]) -> pa.Array:
    """A node's values, encoded, and null where there is none. `rows` says whose metadata each goes by."""
    value, typed = part_of(node, VALUE), part_of(node, TYPED)
    value = pa.nulls(len(node), pa.binary()) if value is None else value
    if typed is None or typed.null_count == len(typed):
        return value
    if not pa.types.is_nested(typed.type):
        built = scalars.encoded(typed)
    else:
        at = present(typed)
        typed = typed.drop_null()
        if pa.types.is_struct(typed.type):
            built = _encoded_objects(typed, value.take(at), rows[at], keys)
        else:
            counts = typed.value_lengths().to_numpy().astype(np.int64)
            elements = encoded_node(typed.flatten(), np.repeat(rows[at], counts), keys)
            built = builder.arrays(counts, elements.fill_null(JSON_NULL))
        built = scattered([(at, built)], len(node), built.type)
    built = built.cast(pa.binary())
    return pc.coalesce(built, value) if built.null_count and value.null_count < len(value) else built


def _encoded_objects(typed: pa.Array, residue: pa.Array, rows: Ints, lazy: Callable[[], Keys]) -> pa.Array:
    keys, (at, others) = lazy(), Values.of(residue, rows)
    fail_if(others.kinds != Kind.OBJECT, others.row, "the rest of a shredded object is no object")
    containers = Containers(others)
    owner, index = expanded(containers.counts)
    owners, ids = [at[owner]], [containers.ids(owner, index)]
    members = [containers.members(owner, index).encoded().cast(pa.binary())]
    ranks = [keys.ranks[keys.codes(rows[owners[0]], ids[0])]]
    for field, node in zip(typed.type, typed.flatten(), strict=True):
        member = encoded_node(node, rows, lazy)
        if len(having := np.flatnonzero(mask_of(member.is_valid()))):
            owners.append(having)
            ids.append(keys.ids(field.name, rows[having]))
            ranks.append(np.full(len(having), keys.ranks[keys.code(field.name)]))
            members.append(member.drop_null())
    owner = np.concatenate(owners)
    places = owner * len(keys.names) + np.concatenate(ranks)
    order = np.argsort(places, kind="stable")
    fail_if(np.diff(places[order]) == 0, rows[owner[order]], "an object has a key twice")
    counts = np.bincount(owner, minlength=len(typed))
    return builder.objects(counts, np.concatenate(ids)[order], pa.concat_arrays(members).take(order))
