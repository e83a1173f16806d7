"""Choosing the shape in which a file's variants are shredded: from a sample, and from wanted paths."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from storage_core.types.datatypes import STRING, VARIANT, Field, Type
from storage_core.variant_codec import scalars
from storage_core.variant_codec.binary import Containers, Keys, Kind, Values, expanded
from storage_core.variant_codec.buffers import Ints, groups
from storage_core.variant_codec.decoder import opened
from storage_core.variant_codec.extraction import Step, member

# Each step is two or three levels of Parquet, whose readers stop at 100.
MAX_STEPS = 24

Steps = tuple[Step, ...]

_SCALARS = {
    Kind.BOOLEAN: Type("BOOLEAN"),
    Kind.DOUBLE: Type("DOUBLE"),
    Kind.FLOAT: Type("FLOAT"),
    Kind.STRING: STRING,
}


@dataclass(frozen=True)
class Sampling:
    """Shred up to `width` leaves, down to `depth`, of the keys that at least `share` of the objects have."""

    width: int
    depth: int
    share: float


def can_name_a_column(key: str) -> bool:
    """Whether every reader takes this key as the name of a field."""
    return bool(key.strip()) and key.isprintable() and len(key) <= 256


def sampled(sample: pa.Array, limits: Sampling) -> Type:
    """The shape that suits these variants. If there are too many leaves, those with most values are kept."""
    _, values, keys = opened(sample)
    leaves = sorted(_leaves(values, keys, (), limits), key=lambda leaf: (-leaf[2], len(leaf[0])))
    shape = VARIANT
    for steps, kind, _ in leaves[: limits.width]:
        shape = _with_leaf(shape, steps, kind)
    return shape


def with_paths(shape: Type, paths: Collection[Steps], sample: pa.Array) -> Type:
    """The shape with a column for each path too, of the type that most of the sample's values there have."""
    _, top, keys = opened(sample)
    for steps in sorted(paths, key=len, reverse=True):  # a path inside another decides that one's type
        values = top
        for step in steps:
            values = member(values, step, _given(keys))[1]
        shape = _with_leaf(shape, steps, _scalar_type(values))
    return shape


def _given(keys: Keys) -> Callable[[], Keys]:
    return lambda: keys


def _with_leaf(shape: Type, steps: Sequence[Step], kind: Type) -> Type:
    """What the shape has already decided stays."""
    if not steps:
        return kind if shape.kind == "VARIANT" else shape
    step, rest = steps[0], steps[1:]
    if shape.kind not in ("VARIANT", "ARRAY" if isinstance(step, int) else "ROW"):
        return shape
    if isinstance(step, int):
        return Type("ARRAY", items=(_with_leaf(shape.items[0] if shape.items else VARIANT, rest, kind),))
    fields = {field.name: field for field in shape.fields}
    field = fields.get(step, Field(len(fields), step, VARIANT))
    fields[step] = replace(field, type=_with_leaf(field.type, rest, kind))
    return Type("ROW", fields=tuple(fields.values()))


def _leaves(values: Values, keys: Keys, steps: Steps, limits: Sampling) -> Iterator[tuple[Steps, Type, int]]:
    """Each place that is worth a column, with its type and its number of values."""
    commonest = _commonest(values)
    inner: list[tuple[Steps, Type, int]] = []
    if commonest >= Kind.OBJECT and len(steps) < min(limits.depth, MAX_STEPS):
        parents = values[values.where(commonest)]
        containers = Containers(parents)
        owner, index = expanded(containers.counts)
        members = containers.members(owner, index)
        chosen: dict[Step, Ints] = {0: np.arange(len(members))} if len(members) else {}
        if commonest == Kind.OBJECT:
            by_code = list(groups(keys.codes(members.row, containers.ids(owner, index))))
            by_code = [(code, at) for code, at in by_code if len(at) >= limits.share * len(parents)]
            by_code = sorted(by_code, key=lambda pair: -len(pair[1]))[: limits.width]
            named = ((keys.names[code].as_py(), at) for code, at in by_code)
            chosen = {name: at for name, at in named if can_name_a_column(name)}
        for step, at in chosen.items():
            inner += _leaves(members[at], keys, (*steps, step), limits)
    rows = len(np.unique(values.row))
    yield from inner or [(steps, _scalar_type(values), rows)]


def _commonest(values: Values) -> Kind:
    counts = np.bincount(values.kinds, minlength=len(Kind))
    counts[Kind.INTEGER] += counts[Kind.DECIMAL]
    counts[Kind.NULL] = counts[Kind.DECIMAL] = 0
    return Kind(int(counts.argmax()))


def _scalar_type(values: Values) -> Type:
    """Of the types that Paimon's readers take, the one for most of the values."""
    if (commonest := _commonest(values)) != Kind.INTEGER:
        return _SCALARS.get(commonest, VARIANT)
    if not len(values.where(Kind.DECIMAL)):
        return Type("BIGINT")
    scales: Counter[int] = Counter()
    largest = 0.0
    for _, array in scalars.decoded(
        values[np.flatnonzero(np.isin(values.kinds, [Kind.INTEGER, Kind.DECIMAL]))]
    ):
        scales[getattr(array.type, "scale", 0)] += len(array)
        largest = max(largest, np.abs(array.cast(pa.float64(), safe=False).to_numpy()).max())
    whole = len(str(int(largest))) + 2  # with room for later rows
    scale = min(max(scales), max(38 - whole, 0))
    return Type("DECIMAL", size=18 if whole + scale <= 18 else 38, scale=scale)
