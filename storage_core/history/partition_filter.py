"""Choosing partitions, and with them the manifests and blocks that may mention them."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from storage_core.datafiles.codec import BlockFilter, Known
from storage_core.format.entries import ManifestFile
from storage_core.format.manifest import Block
from storage_core.format.partitions import partition_values
from storage_core.format.schema import TableSchema
from storage_core.merge.key_order import comparable_row
from storage_core.types.datatypes import FLOATS
from storage_core.types.values import Bounds

T = TypeVar("T")
Rank = tuple[tuple[bool, Any], ...]


@lru_cache(maxsize=16_384)
def rank(partition: bytes, schema: TableSchema) -> Rank:
    """What our manifests are sorted by: the partition's values in turn, nulls first."""
    return tuple((value is not None, value) for value in comparable_row(partition_values(partition, schema)))


class Choice:
    """Some `partitions`, or those whose values `keep` lets through, or with neither all."""

    def __init__(
        self,
        schema: TableSchema,
        partitions: Collection[bytes] | None = None,
        keep: BlockFilter | None = None,
    ) -> None:
        self.partitions = None if partitions is None else frozenset(partitions)
        self._schema, self._keep = schema, keep if partitions is None else None
        self._ranks = sorted(rank(partition, schema) for partition in self.partitions or ())
        self._verdicts: dict[bytes, bool] = {}

    def wants(self, partition: bytes) -> bool:
        """Whether a partition is chosen."""
        if self._keep is None:
            return self.partitions is None or partition in self.partitions
        if (verdict := self._verdicts.get(partition)) is None:
            verdict = self._verdicts[partition] = self._keep(_between(partition, partition, self._schema))
        return verdict

    def may_be_in(self, manifest: ManifestFile) -> bool:
        """False if a manifest's statistics rule out every chosen partition."""
        schema = self._schema
        if self.partitions is None:
            return self._keep is None or self._keep(_by_name(schema, _ranges(manifest, schema)))
        ranges = _ordered_ranges(manifest, schema)
        return any(all(map(_within, partition_values(p, schema), ranges)) for p in self.partitions)

    def blocks(self, blocks: Sequence[Block[T]]) -> Iterator[Block[T]]:
        """Those of a file's blocks that may mention a chosen partition, found by halving."""
        first, last = (blocks[0].span, blocks[-1].span) if blocks else (None, None)
        if first is None or last is None or (self.partitions is None and self._keep is None):
            yield from blocks
        elif self._may_be_between(first[0], last[1]):
            if half := len(blocks) // 2:
                yield from self.blocks(blocks[:half])
                yield from self.blocks(blocks[half:])
            else:
                yield blocks[0]

    def _may_be_between(self, first: bytes, last: bytes) -> bool:
        if self._keep is not None:
            return self._keep(_between(first, last, self._schema))
        at = bisect_left(self._ranks, rank(first, self._schema))
        return at < len(self._ranks) and self._ranks[at] <= rank(last, self._schema)


def are_apart(one: ManifestFile, other: ManifestFile, schema: TableSchema) -> bool:
    """Whether their statistics show that two manifests share no partition."""
    return any(
        0 in (a.nulls, b.nulls)
        and None not in (a.low, a.high, b.low, b.high)
        and (a.high < b.low or b.high < a.low)
        for a, b in zip(_ordered_ranges(one, schema), _ordered_ranges(other, schema), strict=True)
    )


def _between(first: bytes, last: bytes, schema: TableSchema) -> Known:
    """What holds of the partitions from one to another. Past a column in which they differ, nothing does."""
    ranges = []
    for low, high in zip(partition_values(first, schema), partition_values(last, schema), strict=True):
        if first == last or (low == high and not isinstance(low, float)):
            ranges.append(Bounds(low, high, nulls=int(low is None), rows=1))
            continue
        if low is not None and not isinstance(low, float):
            ranges.append(Bounds(low, high, nulls=0))
        break
    return _by_name(schema, ranges)


def _by_name(schema: TableSchema, ranges: Sequence[Bounds]) -> Known:
    known = dict(zip(schema.partition_by, ranges, strict=False))
    return lambda name: known.get(name) or Bounds()


def _ranges(manifest: ManifestFile, schema: TableSchema) -> list[Bounds]:
    kinds = enumerate(schema.types(schema.partition_by))
    return [manifest.partition_stats.bounds(index, kind, None) for index, kind in kinds]


@lru_cache(maxsize=4096)
def _ordered_ranges(manifest: ManifestFile, schema: TableSchema) -> Sequence[Bounds]:
    """The same without those of floats, which leave out NaN."""
    pairs = zip(schema.types(schema.partition_by), _ranges(manifest, schema), strict=True)
    return [Bounds() if kind.kind in FLOATS else bounds for kind, bounds in pairs]


def _within(value: object, bounds: Bounds) -> bool:
    if value is None:
        return bounds.nulls != 0
    return bounds.low is None or bounds.high is None or bool(bounds.low <= value <= bounds.high)
