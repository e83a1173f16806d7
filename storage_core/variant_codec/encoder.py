"""Variants from JSON text and from Python's values.

The text is parsed by msgspec. Its objects are then encoded one depth at a time, for all rows together.
"""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from itertools import chain
from typing import Any
from uuid import UUID

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from storage_core.types.arrays import laid_out, mask_of
from storage_core.variant_codec import builder, scalars
from storage_core.variant_codec.binary import JSON_NULL, MAX_BYTES, key_ranks
from storage_core.variant_codec.buffers import Ints, Part, groups, scattered

# Why each row that cannot be a variant is not.
Refusals = dict[int, str]
_Objects = NDArray[np.object_]

# Python's parsers recurse, so we make shallower variants than we read.
MAX_DEPTH = 500

# Numbers with a point or an exponent come as their own text, in bytes, so that no digit is lost.
_DECODER = msgspec.json.Decoder(float_hook=str.encode)
# A subclass counts as the first of these that it derives from.
_TYPES: list[type] = [type(None), dict, list, tuple, str, bool, int, float]
_TYPES += [bytes, Decimal, datetime, date, UUID, object]
_TOO_DEEP = f"it nests more than {MAX_DEPTH} deep"
_TOO_LARGE = f"it is larger than {MAX_BYTES >> 20} MiB"


def from_json(texts: pa.Array) -> tuple[pa.Array, Refusals]:
    """A variant for each text. It is null where the text is, and where it is refused."""
    refusals: Refusals = {}
    documents: list[Any] = [None] * len(texts)
    raw = texts.cast(pa.large_binary()).to_pylist()
    for row, text in enumerate(raw):
        try:
            if text is not None and len(text) > MAX_BYTES:
                refusals[row] = _TOO_LARGE
            elif text is not None:
                documents[row] = _DECODER.decode(text.removeprefix(b"\xef\xbb\xbf"))
        except ValueError as error:
            refusals[row] = str(error)
        except RecursionError:
            refusals[row] = _TOO_DEEP
    encoder = _Encoder(documents, refusals, parsed=True)
    # msgspec lets the last of two equal keys win. Each colon follows a key or is in a string, so one that is
    # left over gives that away, unless an escaped colon makes up for it.
    colons = pc.count_substring(texts, ":").fill_null(0).to_numpy()
    escaped = mask_of(pc.match_substring(texts, "\\u003"))
    for row in np.flatnonzero((colons != encoder.colons) | escaped).tolist():
        if row not in refusals:
            try:
                json.loads(raw[row], object_pairs_hook=_refuse_repeats)
            except ValueError as error:
                refusals[row] = str(error)
    return encoder.finished(mask_of(texts.is_null())), refusals


def from_python(values: Sequence[Any]) -> tuple[pa.Array, Refusals]:
    """A variant for each value. It is null for None, and where the value is refused."""
    refusals: Refusals = {}
    nulls = np.array([value is None for value in values], np.bool_)
    return _Encoder(values, refusals, parsed=False).finished(nulls), refusals


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    seen = set()
    for key, _ in pairs:
        if key in seen:
            raise ValueError(f"an object has the key {key[:80]!r} twice")
        seen.add(key)


class _TypeNumbers(dict[type, int]):
    def __missing__(self, given: type) -> int:
        self[given] = next(number for number, kind in enumerate(_TYPES) if issubclass(given, kind))
        return self[given]


@dataclass
class _Level:
    """The values at one depth. The next holds the members of its objects, then the elements of its arrays."""

    count: int
    parts: list[Part] = field(default_factory=list)
    objects: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    arrays: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    sizes: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    lengths: Ints = field(default_factory=lambda: np.empty(0, np.int64))


class _Encoder:
    def __init__(self, documents: Sequence[Any], refusals: Refusals, *, parsed: bool) -> None:
        self._refusals, self._parsed, self._count = refusals, parsed, len(documents)
        self._types = _TypeNumbers()
        self._levels: list[_Level] = []
        self._keys, self._key_rows = [pa.array([], pa.large_string())], [np.empty(0, np.int64)]
        self.colons = np.zeros(len(documents))
        values, rows = _boxed(documents, len(documents)), np.arange(len(documents))
        while len(values):
            values, rows = self._descend(values, rows)

    def finished(self, nulls: NDArray[np.bool_]) -> pa.Array:
        """The variants, null for the rows that are marked or refused."""
        coded = pc.dictionary_encode(pa.concat_arrays(self._keys))
        ranks, span = key_ranks(coded.dictionary), max(len(coded.dictionary), 1)
        rows = np.concatenate(self._key_rows)
        # Sorting by row and rank lists each row's keys in order, so that ids are in the order of their keys.
        pairs, which = np.unique(rows * span + ranks[coded.indices.to_numpy()], return_inverse=True)
        counts = np.bincount(pairs // span, minlength=self._count)
        metadata = builder.dictionaries(counts, coded.dictionary.take(np.argsort(ranks)[pairs % span]))
        ids, below = which - (np.cumsum(counts) - counts)[rows], pa.array([], pa.large_binary())
        for level in reversed(self._levels):
            ids, own = np.split(ids, [len(ids) - level.sizes.sum()])
            order = np.argsort(
                np.repeat(np.arange(len(level.sizes)) * span, level.sizes) + own, kind="stable"
            )
            parts = [
                *level.parts,
                (level.objects, builder.objects(level.sizes, own[order], below.take(order))),
                (level.arrays, builder.arrays(level.lengths, below.slice(len(own)))),
            ]
            below = scattered(parts, level.count, pa.large_binary()).fill_null(JSON_NULL)
        sizes = np.maximum(np.diff(laid_out(below)[1]), np.diff(laid_out(metadata)[1]))
        self._refuse(np.flatnonzero(sizes > MAX_BYTES), _TOO_LARGE)
        nulls[list(self._refusals)] = True
        return builder.variants(pc.if_else(nulls, None, below) if nulls.any() else below, metadata)

    def _refuse(self, rows: Ints, reason: str) -> None:
        for row in np.unique(rows).tolist():
            self._refusals.setdefault(row, reason)

    def _descend(self, values: _Objects, rows: Ints) -> tuple[_Objects, Ints]:
        level = _Level(len(values))
        self._levels.append(level)
        types = np.fromiter(map(self._types.__getitem__, map(type, values)), np.uint8, len(values))
        types[types == _TYPES.index(tuple)] = _TYPES.index(list)
        for number, at in groups(types):
            kind = _TYPES[number]
            if kind in (dict, list) and len(self._levels) > MAX_DEPTH:
                self._refuse(rows[at], _TOO_DEEP)
            elif kind is dict:
                level.objects, level.sizes = at, np.fromiter(map(len, values[at]), np.int64, len(at))
            elif kind is list:
                level.arrays, level.lengths = at, np.fromiter(map(len, values[at]), np.int64, len(at))
            elif number:
                found = self._scalars(kind, values[at], rows[at])
                level.parts += [(at[part], scalars.encoded(array)) for part, array in found]
        widths = np.bincount(rows[level.arrays], level.lengths, self._count)
        widths = widths + np.bincount(rows[level.objects], level.sizes, self._count)
        if len(huge := np.flatnonzero(widths > MAX_BYTES // 5)):  # such as a list that holds itself twice
            self._refuse(huge, _TOO_LARGE)
            self._levels.pop()
            values[np.isin(rows, huge)] = None
            return self._descend(values, rows)
        objects, key_rows = values[level.objects], np.repeat(rows[level.objects], level.sizes)
        self._keys.append(self._texts(_boxed(chain.from_iterable(objects), len(key_rows)), key_rows))
        self._key_rows.append(key_rows)
        self.colons += np.bincount(rows[level.objects], level.sizes, self._count)
        inner_rows = np.concatenate([key_rows, np.repeat(rows[level.arrays], level.lengths)])
        inner = chain.from_iterable(chain(map(dict.values, objects), values[level.arrays]))
        return _boxed(inner, len(inner_rows)), inner_rows

    def _texts(self, values: _Objects, rows: Ints) -> pa.Array:
        try:
            texts = pa.array(values, pa.large_string())
        except (pa.ArrowException, UnicodeError):
            texts = pa.nulls(len(values))
        if texts.null_count:
            sound = np.array(
                [isinstance(v, str) and v.encode(errors="replace").decode() == v for v in values]
            )
            self._refuse(rows[~sound], "it has a key that is no string, or a string with half a character")
            texts = pa.array(np.where(sound, values, ""), pa.large_string())
        if (laid_out(texts)[0] == ord(":")).any():
            self.colons += np.bincount(rows, pc.count_substring(texts, ":").to_numpy(), self._count)
        return texts

    def _scalars(self, kind: type, values: _Objects, rows: Ints) -> list[Part]:
        every = np.arange(len(values))
        if kind is str:
            return [(every, self._texts(values, rows))]
        if kind is bytes and self._parsed:
            return self._fractions(pa.array(values, pa.binary()).view(pa.string()), rows)
        if kind is int:
            try:
                return [(every, pa.array(values.astype(np.int64)))]
            except OverflowError:
                fits = ((values >= -(2**63)) & (values < 2**63)).astype(np.bool_)
                others = self._long_numbers(every[~fits], map(Decimal, values[~fits]), rows)
                return [(every[fits], pa.array(values[fits].astype(np.int64))), *others]
        if kind is Decimal:
            return self._long_numbers(every, values, rows)
        if kind is datetime:
            zoned = np.array([value.utcoffset() is not None for value in values])
            both = ((zoned, scalars.INSTANT), (~zoned, scalars.TIMESTAMP))
            return [(every[chosen], pa.array(values[chosen], arrow)) for chosen, arrow in both]
        if kind is UUID:
            return [(every, pa.array([value.bytes for value in values], scalars.UUID))]
        if kind is object:
            for row, value in zip(rows.tolist(), values, strict=True):
                self._refusals.setdefault(row, f"it holds a {type(value).__name__}")
            return []
        arrow = {bool: pa.bool_(), float: pa.float64(), bytes: pa.large_binary(), date: pa.date32()}[kind]
        return [(every, pa.array(values, arrow))]

    def _fractions(self, texts: pa.Array, rows: Ints) -> list[Part]:
        """As in Spark, a number with an exponent is a double and one without is a decimal, if it can be."""
        lengths = np.diff(laid_out(texts)[1])
        exponent = np.maximum(*(pc.find_substring(texts, letter).to_numpy() for letter in "eE"))
        plain = np.flatnonzero((exponent < 0) & (lengths <= 38))
        short = texts.take(plain)
        words = scalars.words_of(pc.replace_substring(short, ".", "").cast(scalars.WHOLE))
        scales = lengths[plain] - pc.find_substring(short, ".").to_numpy() - 1
        parts = [(plain[at], scalars.from_words(words[at], pa.decimal128(38, s))) for s, at in groups(scales)]
        floating = np.flatnonzero((exponent >= 0) & (exponent <= 18) & (lengths - exponent <= 4))
        floating = floating[~mask_of(pc.match_substring_regex(texts.take(floating), r"\d{3}$|^\d{18}"))]
        parts.append((floating, texts.take(floating).cast(pa.float64())))
        rest = np.setdiff1d(np.arange(len(texts)), np.concatenate([plain, floating]), assume_unique=True)
        return parts + self._long_numbers(rest, texts.take(rest).to_pylist(), rows)

    def _long_numbers(self, at: Ints, numbers: Iterable[Decimal | str], rows: Ints) -> list[Part]:
        by_type: dict[pa.DataType, dict[int, Decimal | float]] = {}
        for position, given in zip(at.tolist(), numbers, strict=True):
            if held := _held(given):
                by_type.setdefault(held[0], {})[position] = held[1]
            else:
                reason = f"neither 38 digits nor a double hold the number {str(given)[:60]}; put it in quotes"
                self._refusals.setdefault(int(rows[position]), reason)
        return [(np.array(list(held)), pa.array(held.values(), kind)) for kind, held in by_type.items()]


def _held(given: Decimal | str) -> tuple[pa.DataType, Decimal | float] | None:
    """A type that keeps the number's digits, and the number."""
    try:
        number = Decimal(given)
    except ArithmeticError:
        return None
    if not number.is_finite():
        return pa.float64(), math.nan if number.is_nan() else float(number)
    _, digits, exponent = number.as_tuple()
    double, scale = float(number), max(-int(exponent), 0)
    # 17 digits are how a double is printed in full.
    printed = len(digits) <= 17 and math.isfinite(double) and (abs(double) > 2.3e-308 or not number)
    if printed and isinstance(given, str) and "e" in given.lower():
        return pa.float64(), double
    if scale <= 38 and len(digits) + max(int(exponent), 0) <= 38:
        return pa.decimal128(38, scale), number
    return (pa.float64(), double) if printed or number in (Decimal(double), Decimal(repr(double))) else None


def _boxed(values: Iterable[Any], count: int) -> _Objects:
    return np.fromiter(values, np.object_, count)
