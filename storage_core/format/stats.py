"""Column statistics, as manifests hold them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from storage_core.format.binary_row import EMPTY_ROW, decode_field, encode_row
from storage_core.format.options import Options
from storage_core.types.datatypes import FLOATS, Field, Type
from storage_core.types.dictionaries import is_coded
from storage_core.types.values import Bounds, Row, contiguous, stored

KEY_MODE = ("truncate", 128)


@dataclass(frozen=True, slots=True)
class Stats:
    """A row of minima, a row of maxima and the null counts."""

    low: bytes = EMPTY_ROW
    high: bytes = EMPTY_ROW
    nulls: tuple[int | None, ...] | None = ()

    def bounds(self, index: int, kind: Type, rows: int | None) -> Bounds:
        """What is known of one column."""
        nulls = self.nulls[index] if self.nulls and index < len(self.nulls) else None
        try:
            low, high = decode_field(self.low, index, kind), decode_field(self.high, index, kind)
        except UnicodeDecodeError:  # a writer cut the bound inside a character
            low = high = None
        if kind.kind == "CHAR" and low is not None:  # ORC pads its bounds
            low = low.rstrip(" ")
        return Bounds(low, high, nulls, rows)


def stats_of_rows(rows: Iterable[Row], types: Sequence[Type]) -> Stats:
    """The exact statistics of a few rows, such as a manifest's partitions."""
    columns = list(zip(*rows, strict=True))
    if not columns:
        return Stats()
    known = [[value for value in column if value is not None] for column in columns]
    ordered = [[] if any(map(_is_nan, values)) else values for values in known]
    return Stats(
        encode_row([min(values, default=None) for values in ordered], types),
        encode_row([max(values, default=None) for values in ordered], types),
        tuple(len(column) - len(values) for column, values in zip(columns, known, strict=True)),
    )


class StatsCollector:
    """Gathers the statistics of one file as its rows go by."""

    def __init__(self, fields: Sequence[Field], key: Sequence[str], options: Options) -> None:
        self._fields = fields
        self._key = [field for name in key for field in fields if field.name == name]
        self._dense = options.dense_stats
        self._modes = {
            field.name: ("none", 0)
            if not field.type.ordered
            else Options.column_stats_mode.given(options, field.name) or options.stats_mode
            for field in fields
        }
        counted = [name for name, mode in self._modes.items() if mode[0] != "none" or name in key]
        self._nulls = dict.fromkeys(counted, 0)
        self._extremes: dict[str, list[Any]] = {
            name: [] for name in counted if self._modes[name][0] != "counts" or name in key
        }

    def add(self, rows: pa.Table) -> None:
        """Take in more rows. A dictionary among them holds only values that are in use."""
        for name in self._nulls:
            self._nulls[name] += rows[name].null_count
        for name, extremes in self._extremes.items():
            column = rows[name]
            if pa.types.is_floating(column.type) and pc.any(pc.is_nan(column)).as_py():
                extremes.append(math.nan)
            elif column.null_count < len(column):
                values = contiguous(column).dictionary if is_coded(column) else column
                extremes.extend(map(stored, pc.min_max(values).values()))

    def key_stats(self) -> Stats:
        """The statistics of the key columns."""
        return self._stats([(field, KEY_MODE) for field in self._key])

    def value_stats(self) -> tuple[Stats, tuple[str, ...] | None]:
        """The statistics of the table's columns, and which columns they cover unless that is all."""
        kept = [field for field in self._fields if not self._dense or self._modes[field.name][0] != "none"]
        names = None if len(kept) == len(self._fields) else tuple(field.name for field in kept)
        return self._stats([(field, self._modes[field.name]) for field in kept]), names

    def _stats(self, columns: Sequence[tuple[Field, tuple[str, int]]]) -> Stats:
        bounds = [self._bounds(field, *mode) for field, mode in columns]
        types = [field.type for field, _ in columns]
        return Stats(
            encode_row([low for low, _ in bounds], types),
            encode_row([high for _, high in bounds], types),
            tuple(None if mode[0] == "none" else self._nulls[field.name] for field, mode in columns),
        )

    def _bounds(self, field: Field, mode: str, length: int) -> tuple[Any, Any]:
        extremes = self._extremes.get(field.name)
        if mode in ("none", "counts") or not extremes or any(map(_is_nan, extremes)):
            return None, None
        low, high = min(extremes), max(extremes)
        if field.type.kind in FLOATS:  # Java orders -0.0 below 0.0, and Arrow does not tell them apart
            return low or -0.0, high or 0.0
        if mode == "truncate" and isinstance(low, str | bytes):
            high = _round_up(high, length)
            return (None, None) if high is None else (low[:length], high)
        return low, high


def _round_up(value: str | bytes, length: int) -> str | bytes | None:
    """The least value of at most `length` units that is not below this one, if there is any."""
    if len(value) <= length:
        return value
    if isinstance(value, bytes):
        head = value[:length].rstrip(b"\xff")
        return head[:-1] + bytes([head[-1] + 1]) if head else None
    text = value[:length].rstrip("\U0010ffff")
    if not text:
        return None
    return text[:-1] + ("\ue000" if text[-1] == "\ud7ff" else chr(ord(text[-1]) + 1))


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)
