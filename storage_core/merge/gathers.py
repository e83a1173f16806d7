"""Aggregates of arrays and maps.

They loop over steps, but move only the positions of elements; Arrow compares and copies the elements.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from storage_core.errors import suggest
from storage_core.format.options import Options
from storage_core.merge.arrays import elements, lists_of, offsets_of, ranks, row_codes, take_or_null
from storage_core.merge.key_order import Indices
from storage_core.merge.steps import ADD, ADD_OLDER, Aggregate, Steps
from storage_core.merge.stepwise import step_by_step
from storage_core.types.arrays import Column, Mask, valid
from storage_core.types.datatypes import TEXTS, Field, Type
from storage_core.types.values import contiguous

# One array or map: the positions of its elements, as written or by the code of what identifies them.
Held: TypeAlias = list[int] | dict[int, int]
Add: TypeAlias = Callable[[Held | None, Held | None], Held | None]
Retract: TypeAlias = Callable[[Held, Held], Held]


class _Gather(Aggregate):
    can_retract = True

    def fold(self, values: Column, steps: Steps) -> pa.Array:
        lists = contiguous(values.take(steps.rows))
        items, owners = elements(lists)
        spans = zip(valid(lists).tolist(), pairwise(offsets_of(owners, len(lists)).tolist()), strict=True)
        given: list[Held | None] = [list(range(*span)) if present else None for present, span in spans]
        return self.gather(items, steps, given)

    def gather(self, items: pa.Array, steps: Steps, given: list[Held | None]) -> pa.Array:
        """Each key's array or map, from each step's positions in `items`."""
        results = step_by_step(steps, given, *self.rules(items))
        return self.packed(results, items.take)

    def rules(self, items: pa.Array) -> tuple[Add, Retract | None]:
        """How to add and to retract, among these elements."""
        raise NotImplementedError

    def packed(self, results: list[Held | None], take: Callable[[Indices], pa.Array]) -> pa.Array:
        """The results as a column."""
        positions = np.array([at for held in results if held for at in _positions(held)], np.int64)
        offsets = np.cumsum([0, *(len(held or ()) for held in results)])
        present = np.array([held is not None for held in results], np.bool_)
        return lists_of(self.field.type.arrow, take(positions), offsets, present)

    def members(self, row: Type, names: Sequence[str], setting: str) -> list[Field]:
        """The fields of a nested row that an option names."""
        by_name = {field.name: field for field in row.fields}
        for name in names:
            if name not in by_name:
                raise self.error(f"has no field {name!r} for its {setting!r}. {suggest(name, by_name)}")
        return [by_name[name] for name in names]


class Collect(_Gather):
    """Concatenates arrays. A retraction removes one occurrence of each of its elements."""

    settings = ("distinct",)

    def configure(self, options: Options) -> None:
        self.require(self.field.type.kind == "ARRAY", "an ARRAY")
        self.distinct = Options.distinct.value(options, self.field.name)

    @property
    def retracts_in_turn(self) -> bool:
        return not self.distinct

    def fold(self, values: Column, steps: Steps) -> pa.Array:
        # Java appends older arrays too, unless the column ignores retractions.
        if not self.ignores_retractions:
            steps = replace(steps, actions=np.where(steps.actions == ADD_OLDER, ADD, steps.actions))
        if self.distinct or not steps.only_adds:
            return super().fold(values, steps)
        steps = steps.with_values(values)
        items, owners = elements(contiguous(values.take(steps.rows)))
        return lists_of(values.type, items, offsets_of(steps.keys[owners], steps.count), steps.touched)

    def rules(self, items: pa.Array) -> tuple[Add, Retract]:
        codes = row_codes([items]).tolist()

        def add(held: Held | None, given: Held | None) -> Held | None:
            if self.distinct and (held is not None or given is not None):
                return _put(_keyed(held or [], codes), given or [], codes)
            if held is None or given is None:
                return given if held is None else held
            return _extended(held, _positions(given))

        def retract(held: Held, given: Held) -> Held:
            owed = Counter(codes[at] for at in _positions(given))
            kept = []
            for at in _positions(held):
                if owed.get(codes[at]):
                    owed[codes[at]] -= 1
                else:
                    kept.append(at)
            return kept

        return add, retract


class MergeMap(_Gather):
    """The newest value of each map key. A retraction removes its keys."""

    def configure(self, options: Options) -> None:
        self.require(self.field.type.kind == "MAP", "a MAP")

    def rules(self, items: pa.Array) -> tuple[Add, Retract]:
        codes = row_codes([items.field(0)]).tolist()

        def add(held: Held | None, given: Held | None) -> Held | None:
            if held is None or given is None:
                return given if held is None else held
            return _put(_keyed(held, codes), given, codes)

        return add, lambda held, given: _without(_keyed(held, codes), given, codes)


class MergeMapByTime(_Gather):
    """For each map key, the row with the highest time, which is text. A null row removes the key."""

    settings = ("ts-field",)
    can_retract = False

    def configure(self, options: Options) -> None:
        kind = self.field.type
        self.require(
            kind.kind == "MAP" and len(kind.items[1].fields) >= 2, "a MAP to ROWs of two or more fields"
        )
        row = kind.items[1]
        self.time = Options.ts_field.given(options, self.field.name) or row.fields[-1].name
        (time,) = self.members(row, [self.time], "ts-field")
        self.require(time.type.kind in TEXTS, f"the field {self.time!r} to be text")

    def associative(self, *, retractions: bool, reordered: bool) -> bool:
        return False

    def deleting(self, values: Column) -> Mask:
        entries, owners = elements(contiguous(values))
        return np.bincount(owners[~valid(entries.field(1))], minlength=len(values)) > 0

    def rules(self, items: pa.Array) -> tuple[Add, None]:
        codes = row_codes([items.field(0)]).tolist()
        (times,) = _fields(items.field(1), [self.time])
        present, timed = valid(items.field(1)).tolist(), valid(times).tolist()
        rank = ranks([times], np.arange(len(times))).tolist()

        def add(held: Held | None, given: Held | None) -> Held | None:
            if held is None or given is None:
                return given if held is None else held
            entries = _keyed(held, codes)
            for at in _positions(given):
                if not present[at]:
                    entries.pop(codes[at], None)
                elif timed[at] and (codes[at] not in entries or rank[at] > rank[entries[codes[at]]]):
                    entries[codes[at]] = at
            return entries

        return add, None


class _NestedRows(_Gather):
    """An array of rows, which `nested-key` may identify."""

    def configure(self, options: Options) -> None:
        kind, column = self.field.type, self.field.name
        self.require(kind.kind == "ARRAY" and kind.items[0].kind == "ROW", "an ARRAY of ROWs")
        self.key = Options.nested_key.value(options, column)
        self.null_keys = Options.nested_null_keys.value(options, column)
        self.members(kind.items[0], self.key, "nested-key")

    def check(self, values: Column, retracted: Mask) -> None:
        super().check(values, retracted)
        if self.null_keys == "error":
            used = values.filter(~retracted) if self.ignores_retractions else values
            self.usable(elements(contiguous(used))[0])

    def usable(self, items: pa.Array) -> Mask:
        """Which elements take part: not null rows, nor those with a null key if these are ignored."""
        rows = valid(items)
        if self.null_keys == "merge":
            return rows
        keyed: Mask = np.logical_and.reduce([valid(field) for field in _fields(items, self.key)])
        if self.null_keys == "error" and (rows & ~keyed).any():
            raise self.error(
                f"was given a row with a null in {', '.join(self.key)}, which its "
                "'nested-key-null-strategy' forbids."
            )
        return keyed

    def needs_key(self, what: str) -> None:
        """Refuse a column with no `nested-key`."""
        if not self.key:
            raise self.error(f"needs the option 'fields.{self.field.name}.nested-key'{what}.")


class NestedUpdate(_NestedRows):
    """Appends rows, or upserts them by key."""

    settings = ("nested-key", "nested-key-null-strategy", "nested-sequence-field", "count-limit")

    def configure(self, options: Options) -> None:
        super().configure(options)
        column = self.field.name
        self.limit = Options.count_limit.value(options, column)
        self.limited = Options.count_limit.given(options, column) is not None
        self.sequence = Options.nested_sequence.value(options, column)
        for field in self.members(self.field.type.items[0], self.sequence, "nested-sequence-field"):
            self.require(field.type.ordered, f"the field {field.name!r} to have an order")
        if self.sequence:
            self.needs_key(" for its 'nested-sequence-field'")
        if Options.nested_null_keys.given(options, column):
            self.needs_key(" for its 'nested-key-null-strategy'")

    def associative(self, *, retractions: bool, reordered: bool) -> bool:
        return not (retractions or reordered or (self.key and self.limited))

    @property
    def retracts_in_turn(self) -> bool:
        return self.limited

    def rules(self, items: pa.Array) -> tuple[Add, Retract]:
        return self._upserting(items) if self.key else self._appending(items)

    def _appending(self, items: pa.Array) -> tuple[Add, Retract]:
        codes, usable = row_codes([items]).tolist(), valid(items).tolist()

        def add(held: Held | None, given: Held | None) -> Held | None:
            room = self.limit - len(held or ())
            if given is None or (held is not None and room <= 0):
                return held
            kept = _only(held or [], usable) if items.null_count else held or []
            return _extended(kept, _only(given, usable)[:room])

        def retract(held: Held, given: Held) -> Held:
            gone = {codes[at] for at in _positions(given)}
            return [at for at in _only(held, usable) if codes[at] not in gone]

        return add, retract

    def _upserting(self, items: pa.Array) -> tuple[Add, Retract]:
        codes, usable = row_codes(_fields(items, self.key)).tolist(), self.usable(items).tolist()
        order = _fields(items, self.sequence)
        rank = ranks(order, np.arange(len(items))).tolist() if order else [0] * len(items)

        def upsert(rows: dict[int, int], given: Held, limit: int) -> dict[int, int]:
            for at in _only(given, usable):
                if rank[at] >= rank[rows[codes[at]]] if codes[at] in rows else len(rows) < limit:
                    rows[codes[at]] = at
            return rows

        def add(held: Held | None, given: Held | None) -> Held | None:
            if given is None:
                return held
            rows = held if isinstance(held, dict) else upsert({}, held or [], len(items))
            return upsert(rows, given, self.limit)

        def retract(held: Held, given: Held) -> Held:
            rows = held if isinstance(held, dict) else _keyed(_only(held, usable), codes)
            return _without(rows, _only(given, usable), codes)

        return add, retract


class NestedPartialUpdate(_NestedRows):
    """Upserts rows by key, field by field: a null leaves the field as it is."""

    settings = ("nested-key", "nested-key-null-strategy")
    can_retract = False

    def configure(self, options: Options) -> None:
        super().configure(options)
        self.needs_key("")

    def gather(self, items: pa.Array, steps: Steps, given: list[Held | None]) -> pa.Array:
        codes, usable = row_codes(_fields(items, self.key)).tolist(), self.usable(items).tolist()
        fields = items.flatten()
        # For each row, where each of its fields comes from. Updating a row in place keeps its position.
        sources = np.stack([np.where(valid(field), np.arange(len(items)), -1) for field in fields], axis=1)

        def update(rows: dict[int, int], more: Held) -> dict[int, int]:
            for at in _only(more, usable):
                known = rows.setdefault(codes[at], at)
                if known != at:
                    np.copyto(sources[known], sources[at], where=sources[at] >= 0)
            return rows

        def add(held: Held | None, more: Held | None) -> Held | None:
            if more is None:
                return held
            return update(held if isinstance(held, dict) else update({}, held or []), more)

        def take(positions: Indices) -> pa.Array:
            parts = [take_or_null(field, sources[positions, i]) for i, field in enumerate(fields)]
            absent = pa.array(~valid(items)[positions])
            return pa.StructArray.from_arrays(parts, fields=list(items.type), mask=absent)

        return self.packed(step_by_step(steps, given, add), take)


def _fields(rows: pa.Array, names: Sequence[str]) -> list[pa.Array]:
    """Some fields of a struct array, null where the row is."""
    fields = rows.flatten()
    return [fields[rows.type.get_field_index(name)] for name in names]


def _positions(held: Held) -> Collection[int]:
    return held.values() if isinstance(held, dict) else held


def _only(held: Held, wanted: list[bool]) -> list[int]:
    return [at for at in _positions(held) if wanted[at]]


def _extended(held: Held, more: Collection[int]) -> list[int]:
    positions = held if isinstance(held, list) else list(held.values())
    positions.extend(more)
    return positions


def _keyed(held: Held, codes: list[int]) -> dict[int, int]:
    return held if isinstance(held, dict) else _put({}, held, codes)


def _put(entries: dict[int, int], given: Held, codes: list[int]) -> dict[int, int]:
    for at in _positions(given):
        entries[codes[at]] = at
    return entries


def _without(entries: dict[int, int], given: Held, codes: list[int]) -> dict[int, int]:
    for at in _positions(given):
        entries.pop(codes[at], None)
    return entries
