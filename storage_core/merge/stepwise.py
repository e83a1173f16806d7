"""Aggregates that are worked out one step at a time, and those of them that hold text or bytes."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyroaring import BitMap

from storage_core.format.options import Options
from storage_core.merge.arrays import lists_of, offsets_of
from storage_core.merge.steps import ADD, ADD_OLDER, Aggregate, Steps
from storage_core.types.arrays import Column, Mask, mask_of
from storage_core.types.datatypes import MAX_LENGTH
from storage_core.types.values import contiguous

T = TypeVar("T")

# What Java's Character.isWhitespace accepts: no-break spaces are not among them.
_SPACES = (
    "".join(map(chr, [*range(9, 14), *range(28, 33), 0x1680, *range(0x2000, 0x2007), *range(0x2008, 0x200B)]))
    + "\u2028\u2029\u205f\u3000"
)


def step_by_step(
    steps: Steps,
    given: Sequence[T | None],
    add: Callable[[T | None, T | None], T | None],
    retract: Callable[[T, T], T] | None = None,
) -> list[T | None]:
    """Each key's value, from one value per step. The functions may change and return their arguments."""
    results: list[T | None] = [None] * steps.count
    for key, action, value in zip(steps.keys.tolist(), steps.actions.tolist(), given, strict=True):
        held = results[key]
        if action == ADD:
            results[key] = add(held, value)
        elif action == ADD_OLDER:
            results[key] = add(value, held)
        elif retract and held is not None and value is not None:
            results[key] = retract(held, value)
    return results


class ListAgg(Aggregate):
    """Joins the texts that are not blank."""

    settings = ("list-agg-delimiter", "distinct")
    neutral = ""

    def configure(self, options: Options) -> None:
        self.require(self.field.type.kind == "VARCHAR" and self.field.type.size == MAX_LENGTH, "a STRING")
        self.delimiter = Options.list_delimiter.value(options, self.field.name)
        self.distinct = Options.distinct.value(options, self.field.name)

    def fold(self, values: Column, steps: Steps) -> pa.Array:
        texts = contiguous(values.take(steps.rows))
        if self.distinct or not steps.only_adds:
            return pa.array(step_by_step(steps, texts.to_pylist(), self._add), values.type)
        filled = mask_of(pc.not_equal(pc.utf8_ltrim(texts, _SPACES), ""))
        steps = steps.where(filled)
        offsets = offsets_of(steps.keys, steps.count)
        lists = lists_of(pa.list_(values.type), texts.filter(filled), offsets, steps.touched)
        return pc.binary_join(lists, self.delimiter)

    def _add(self, held: str | None, given: str | None) -> str | None:
        if given is None or not given.lstrip(_SPACES):
            return held
        if held is None or not held.lstrip(_SPACES):
            return given
        if not self.distinct:
            return held + self.delimiter + given
        separator = self.delimiter or " "
        known = set(held.split(separator))
        tokens = dict.fromkeys(given.split(separator))
        return self.delimiter.join([held, *(t for t in tokens if t not in known and t.lstrip(_SPACES))])


class Bitmap32(Aggregate):
    """The union of 32-bit Roaring bitmaps in their portable form."""

    def configure(self, options: Options) -> None:
        self.require(self.field.type.kind == "VARBINARY", "BYTES")

    def associative(self, *, retractions: bool, reordered: bool) -> bool:
        return True

    def check(self, values: Column, retracted: Mask) -> None:
        super().check(values, retracted)
        for data in values.drop_null().to_pylist():
            self._parsed(data)

    def fold(self, values: Column, steps: Steps) -> pa.Array:
        steps = steps.with_values(values)
        given = values.take(steps.rows).to_pylist()
        offsets = offsets_of(steps.keys, steps.count).tolist()
        unions: list[bytes | None] = [None] * steps.count
        for key in np.flatnonzero(steps.touched).tolist():
            unions[key] = self._union(given[offsets[key] : offsets[key + 1]])
        return pa.array(unions, values.type)

    def _union(self, bitmaps: list[bytes]) -> bytes:
        if len(bitmaps) == 1:
            return bitmaps[0]
        union = BitMap.union(*map(self._parsed, bitmaps))
        union.run_optimize()
        return union.serialize()

    def _parsed(self, data: bytes) -> BitMap:
        try:
            return BitMap.deserialize(data)
        except (ValueError, IndexError):
            raise self.error("was given bytes that are not a portable Roaring bitmap.") from None
