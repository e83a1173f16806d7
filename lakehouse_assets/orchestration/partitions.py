"""Dagster's partition keys as values of a table's columns, and back.

A time partition is a half-open range of its column wherever the column's type has an order that
fits, so a monthly partition also finds daily values. Every other partition is a single value.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Any

import dagster as dg
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lakehouse_assets.common import fields
from storage_core import InvalidInput
from storage_core.errors import suggest
from storage_core.expr.filters import Term, Where, all_of, any_of, one_of

Columns = fields.Names | Mapping[str, str]

# Formats whose keys sort as their times do. Finer ones do not: the repeated autumn hour gets a suffix.
_SORTABLE = re.compile(r"[^%]*%Y([^%]*%m([^%]*%d)?)?[^%]*")
_SHORTEST_DAY_SECONDS = 22 * 3600


def dimensions(definition: dg.PartitionsDefinition[Any]) -> dict[str, dg.PartitionsDefinition[Any]]:
    """By name, in the order of a key's parts. A plain definition is one dimension with an empty name."""
    if isinstance(definition, dg.MultiPartitionsDefinition):
        return {part.name: part.partitions_def for part in definition.partitions_defs}
    return {"": definition}


def time_dimension(
    definition: dg.PartitionsDefinition[Any] | None,
) -> dg.TimeWindowPartitionsDefinition | None:
    parts = dimensions(definition).values() if definition else ()
    return next((part for part in parts if isinstance(part, dg.TimeWindowPartitionsDefinition)), None)


def time_window(definition: dg.PartitionsDefinition[Any], key: str) -> dg.TimeWindow | None:
    """The time that a partition covers, if it has one."""
    parts = list(dimensions(definition).values())
    for part, own in zip(parts, key.split("|") if len(parts) > 1 else [key], strict=True):
        if isinstance(part, dg.TimeWindowPartitionsDefinition):
            return part.time_window_for_partition_key(own)
    return None


@dataclass(frozen=True)
class _Slice:
    """The values of one column that belong to one key: `low` alone, or from `low` up to `high`."""

    key: str
    low: Any
    high: Any = None


@dataclass(frozen=True)
class _Axis:
    owner: str
    column: str
    definition: dg.PartitionsDefinition[Any]

    def slices(self, keys: Iterable[str], schema: pa.Schema) -> list[_Slice]:
        """One for each key, in the column's order."""
        if self.column not in schema.names:
            raise InvalidInput(
                f"{self.owner}: there is no column {self.column!r} to hold the partition. "
                f"{suggest(self.column, schema.names)}"
            )
        kind = schema.field(self.column).type
        if isinstance(self.definition, dg.TimeWindowPartitionsDefinition):
            found = [self._window(self.definition, key, kind) for key in set(keys)]
            return sorted(found, key=lambda one: (one.low, one.high))
        return [_Slice(key, self._value(key, kind)) for key in sorted(set(keys))]

    def _window(self, definition: dg.TimeWindowPartitionsDefinition, key: str, kind: pa.DataType) -> _Slice:
        start, end = definition.time_window_for_partition_key(key)
        if pa.types.is_timestamp(kind):
            if kind.tz:
                return _Slice(key, start.astimezone(UTC), end.astimezone(UTC))
            return _Slice(key, start.replace(tzinfo=None, fold=0), end.replace(tzinfo=None, fold=0))
        if pa.types.is_date(kind) and end.timestamp() - start.timestamp() >= _SHORTEST_DAY_SECONDS:
            return _Slice(key, start.date(), end.date())
        ranged = _SORTABLE.fullmatch(definition.fmt)
        if _is_text(kind):
            return _Slice(key, key, end.strftime(definition.fmt) if ranged else None)
        if pa.types.is_integer(kind):
            return _Slice(key, _digits(key), _digits(end.strftime(definition.fmt)) if ranged else None)
        raise self._cannot_hold(key, kind)

    def _value(self, key: str, kind: pa.DataType) -> Any:
        try:
            if _is_text(kind):
                return key
            if pa.types.is_integer(kind) and (str(int(key)) == key or self._is_only_spelling(key)):
                return int(key)
            if pa.types.is_date(kind):
                return date.fromisoformat(key)
            if pa.types.is_boolean(kind):
                return {"true": True, "false": False}[key.lower()]
        except (ValueError, KeyError):
            pass
        raise self._cannot_hold(key, kind)

    def _is_only_spelling(self, key: str) -> bool:
        """Whether "07" can stand for 7 without sharing its rows with another partition."""
        if not isinstance(self.definition, dg.StaticPartitionsDefinition):
            return False
        keys = self.definition.get_partition_keys()
        return sum(other.isdecimal() and int(other) == int(key) for other in keys) == 1

    def _cannot_hold(self, key: str, kind: pa.DataType) -> InvalidInput:
        return InvalidInput(
            f"{self.owner}: column {self.column!r} of type {kind} cannot hold partition {key!r}. "
            "Use a STRING column, or a TIMESTAMP for time partitions."
        )

    def positions(self, values: pa.ChunkedArray, slices: Sequence[_Slice]) -> NDArray[np.int64]:
        """For each value the index of its slice, or -1."""
        kind = pa.int64() if pa.types.is_integer(values.type) else values.type
        values = values.cast(kind)
        lows = pa.array([one.low for one in slices], kind)
        if slices[0].high is None:
            return np.asarray(pc.index_in(values, lows).fill_null(-1).to_numpy(), np.int64)
        highs = pa.array([one.high for one in slices], kind).to_numpy(zero_copy_only=False)
        filled = values.fill_null(lows[0]).to_numpy()
        found = np.searchsorted(lows.to_numpy(zero_copy_only=False), filled, side="right") - 1
        return np.where(values.is_valid().to_numpy() & (filled < highs[found]), found, -1)

    def where(self, keys: Iterable[str], schema: pa.Schema) -> Where | None:
        slices = self.slices(keys, schema)
        if slices[0].high is None:
            return one_of(self.column, (one.low for one in slices))
        spans: list[list[Any]] = []
        for one in slices:
            if spans and spans[-1][1] == one.low:
                spans[-1][1] = one.high
            else:
                spans.append([one.low, one.high])
        return any_of(
            all_of([Term(self.column, ">=", low), Term(self.column, "<", high)]) for low, high in spans
        )


@dataclass(frozen=True)
class PartitionLayout:
    """Which column holds each dimension of a partitions definition."""

    axes: tuple[_Axis, ...]

    @classmethod
    def of(
        cls, owner: str, field: str, definition: dg.PartitionsDefinition[Any], columns: Columns
    ) -> "PartitionLayout":
        """`columns` maps dimensions to columns, or lists columns.

        Of a list, a single dimension takes the first column, and several take those of their own names.
        """
        parts = dimensions(definition)
        listed = fields.columns(owner, field, columns)
        if not listed:
            raise fields.wrong(owner, field, "must name the column that holds the Dagster partition.")
        if isinstance(columns, Mapping):
            chosen = dict(columns)
        else:
            chosen = {"": listed[0]} if "" in parts else {name: name for name in listed if name in parts}
        if chosen.keys() != parts.keys():
            example = "a column's name" if "" in parts else repr(dict.fromkeys(parts, "<column>"))
            raise fields.wrong(owner, field, f"does not fit the partitions' dimensions. Write {example}.")
        return cls(tuple(_Axis(owner, chosen[name], part) for name, part in parts.items()))

    @property
    def columns(self) -> list[str]:
        return [axis.column for axis in self.axes]

    def check_types(self, schema: pa.Schema) -> None:
        """Refuse columns that cannot hold the keys, as far as those are known when definitions load."""
        for axis in self.axes:
            if isinstance(part := axis.definition, dg.TimeWindowPartitionsDefinition):
                axis.slices([part.get_partition_key_for_timestamp(part.start.timestamp())], schema)
            elif isinstance(part, dg.StaticPartitionsDefinition):
                axis.slices(part.get_partition_keys(), schema)

    def _split(self, key: str) -> list[str]:
        return key.split("|") if len(self.axes) > 1 else [str(key)]

    def defined(self, keys: Iterable[str]) -> list[str]:
        """The keys that still are partitions. A ledger may hold those of an earlier definition."""
        parts = {key: split for key in keys if key and len(split := self._split(key)) == len(self.axes)}
        for place, axis in enumerate(self.axes):
            if not isinstance(axis.definition, dg.DynamicPartitionsDefinition):
                known = set(filter(axis.definition.has_partition_key, {own[place] for own in parts.values()}))
                parts = {key: own for key, own in parts.items() if own[place] in known}
        return list(parts)

    def where(self, keys: Sequence[str], schema: pa.Schema) -> Where | None:
        """The filter for exactly the rows of these partitions."""
        if not keys:
            return any_of([])
        if len(self.axes) == 1:
            return self.axes[0].where(keys, schema)
        seconds: dict[str, set[str]] = defaultdict(set)
        for first, second in map(self._split, keys):
            seconds[first].add(second)
        blocks: dict[frozenset[str], list[str]] = defaultdict(list)
        for first, others in seconds.items():
            blocks[frozenset(others)].append(first)
        one, two = self.axes
        return any_of(
            all_of([one.where(firsts, schema), two.where(others, schema)])
            for others, firsts in blocks.items()
        )

    def count(
        self, rows: pa.Table, keys: Sequence[str], weights: Sequence[int] | None = None
    ) -> dict[str, int]:
        """How many of the rows lie in each of these partitions. Empty partitions are left out."""
        if not keys or not rows.num_rows:
            return {}
        cells = np.zeros(rows.num_rows, np.int64)
        inside = np.ones(rows.num_rows, bool)
        numbers = dict.fromkeys(keys, 0)
        for place, axis in enumerate(self.axes):
            slices = axis.slices((self._split(key)[place] for key in keys), rows.schema)
            positions = axis.positions(rows[axis.column], slices)
            inside &= positions >= 0
            cells = cells * len(slices) + positions
            rank = {one.key: position for position, one in enumerate(slices)}
            numbers = {key: n * len(slices) + rank[self._split(key)[place]] for key, n in numbers.items()}
        totals = np.bincount(cells[inside], None if weights is None else np.asarray(weights)[inside])
        return {key: int(totals[n]) for key, n in numbers.items() if n < len(totals) and totals[n]}

    def check_spelling(self, sample: pa.Table) -> None:
        """Refuse text or numbers that are not spelt like the keys: no window would ever match them."""
        for axis in self.axes:
            values = sample[axis.column].drop_null()
            if not isinstance(axis.definition, dg.TimeWindowPartitionsDefinition) or not len(values):
                continue
            value, example = values[0].as_py(), axis.definition.start.strftime(axis.definition.fmt)
            if isinstance(value, date | datetime):
                continue
            if isinstance(value, str):
                fits = _spelt_like(value, example, axis.definition)
            else:
                example = str(_digits(example))
                fits = len(str(value)) == len(example)
            if not fits:
                raise InvalidInput(
                    f"{axis.owner}: column {axis.column!r} holds values like {value!r}, but the partitions "
                    f"are spelt like {example!r}. Declare the column a TIMESTAMP or DATE where it is "
                    "written, or change the partitions' `fmt`."
                )


def _spelt_like(value: str, example: str, definition: dg.TimeWindowPartitionsDefinition) -> bool:
    key = re.sub(r"\d", r"\\d", re.escape(example))
    if not _SORTABLE.fullmatch(definition.fmt):
        return re.fullmatch(rf"{key}([+-]\d{{4}})?", value) is not None
    # Text is placed by the date that it begins with, which for a zoned time need not be the partitions' date.
    zone = re.search(r"(?<=:\d\d)(?:\.\d+)?(Z|[+-]\d\d:?\d\d)$", value)
    local = zone is None or (definition.timezone == "UTC" and not zone[1].strip("Z+0:"))
    # Nor is it if their days begin at another time than midnight.
    aligned = len(value) == len(example) or definition.cron_schedule.split()[:2] == ["0", "0"]
    return local and aligned and re.match(key, value) is not None


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _digits(key: str) -> int:
    return int(re.sub(r"\D", "", key))
