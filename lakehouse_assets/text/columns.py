"""Choosing each column's type, from what is declared, what is stored, and what the messages hold."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.text import numbers, values
from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.shapes import Shape
from storage_core.types.datatypes import FLOATS, INTEGERS, STRING, TEXTS, TIMESTAMPS, Type, widens

BIGINT, DOUBLE = numbers.BIGINT, Type("DOUBLE")
DATES = ("DATE", *TIMESTAMPS)
_INTEGER_DIGITS = dict(zip(INTEGERS, (3, 5, 10, 19), strict=True))


@dataclass(frozen=True)
class TypedColumn:
    """A column and its nullable type.

    A "declared" type never changes, and takes whatever converts to it. A "fixed" one never changes
    either. A "stored" type may be widened, and so may a "key" except to a float.
    A "guess" holds no rows yet, so it may become any common type.
    """

    name: str
    type: Type
    state: Literal["declared", "fixed", "key", "stored", "guess"] = "guess"
    required: bool = False
    stored: bool = False  # the table has it
    key: bool = False  # the table has it in a key, so its type cannot be replaced
    textual: bool = False  # a guess from text, which becomes STRING if other values contradict it
    weak: bool = False  # a guess that gives way to any other


class Spelled(NamedTuple):
    """A column's values as Debezium's JSON would have them, and what is then known of the column."""

    tokens: pa.Array
    shape: Shape | None
    known: TypedColumn | None
    warning: str | None = None


def choose(name: str, tokens: pa.Array, shape: Shape | None, known: TypedColumn | None) -> TypedColumn | None:
    """The column that holds these values and the known ones. None while nothing tells its type."""
    if known and known.state == "declared":
        return known
    if shape:
        if known is None:
            return TypedColumn(name, shape.type)
        is_text = shape.spelling == "scaled" and known.type.kind in TEXTS
        wanted = known.type if is_text else common(known.type, shape.type)
    elif tokens.null_count == len(tokens):
        return known
    else:
        known = known or TypedColumn(name, _first_guess(tokens))
        wanted = _holding(tokens, known)
    if wanted and known.state == "key" and widens(known.type, wanted) and wanted.kind not in FLOATS:
        return replace(known, type=wanted) if shape or wanted.kind in INTEGERS else known
    if wanted == known.type or (wanted and known.state in ("key", "fixed")):
        return known
    if wanted and (known.state == "guess" or _may_become(known.type, wanted)):
        return replace(known, type=wanted)
    if tokens.null_count == len(tokens):
        return known
    raise tk.BadRow(
        _first_misfit(tokens, shape, known.type),
        f"the values need {shape.type if shape else wanted}, and the column is {known.type}, which cannot be "
        f"widened to that. {numbers.MEND}",
    )


def merged(first: TypedColumn, later: TypedColumn) -> TypedColumn:
    """One guess for two. Where types clash the first stands, and decoding again names what does not fit."""
    if first.weak != later.weak:
        return replace(later if first.weak else first, name=first.name)
    if first.type == later.type:
        return first
    if first.textual and first.type.kind in DATES and later.type.kind in DATES:
        return replace(first, type=widest_date([first.type, later.type]))
    return replace(first, type=common(first.type, later.type) or (STRING if first.textual else first.type))


def widest_date(types: Collection[Type]) -> Type:
    """Of some types of dates and timestamps, the one that says most: with a time, a zone, and more digits."""
    return replace(max(types, key=lambda it: it.kind), size=max(it.size for it in types))


def common(a: Type, b: Type) -> Type | None:
    """A type for the values of both, as far as one exists. Reading still checks each value against it."""
    if a == b or widens(b, a):
        return a
    if widens(a, b):
        return b
    if a.nested or b.nested:
        return _common_nested(a, b) if a.kind == b.kind else None
    kinds = {a.kind, b.kind}
    if kinds <= {*INTEGERS, *FLOATS}:
        return DOUBLE
    if kinds <= {*INTEGERS, "DECIMAL"}:
        whole = max(_INTEGER_DIGITS.get(kind.kind, kind.size - kind.scale) for kind in (a, b))
        return numbers.decimal_type(whole, max(a.scale, b.scale))
    if kinds == {"DOUBLE", "DECIMAL"}:
        return a if a.kind == "DECIMAL" else b
    return None


def _common_nested(a: Type, b: Type) -> Type | None:
    items = [common(x, y) for x, y in zip(a.items, b.items, strict=True)]
    fields = {field.name: field for field in a.fields}
    for field in b.fields:
        first = fields.setdefault(field.name, field)
        if (both := common(first.type, field.type)) is None:
            return None
        fields[field.name] = replace(first, type=both)
    if None in items:
        return None
    return replace(a, items=tuple(filter(None, items)), fields=tuple(fields.values()))


def _may_become(old: Type, new: Type) -> bool:
    # BIGINT to DOUBLE loses nothing as long as the stored values are small, which the table is asked later.
    return old.nested or widens(old, new) or (old, new) == (BIGINT, DOUBLE)


def _first_guess(tokens: pa.Array) -> Type:
    kinds = tk.kinds(tokens)
    if (kinds == tk.NUMBER).any() and (kinds == tk.TEXT).any():
        kinds[tk.mask(pc.is_in(tokens, numbers.NOT_FINITE))] = tk.NUMBER
    first = int(kinds[(kinds != tk.NOTHING).argmax()])
    return {tk.NUMBER: BIGINT, tk.BOOLEAN: Type("BOOLEAN")}.get(first, STRING)


def _holding(tokens: pa.Array, known: TypedColumn) -> Type | None:
    """The type that tokens without a schema need, given the column's type so far."""
    kind = known.type
    if kind.kind in TEXTS:
        advice = "Mend the message, or declare the column as STRING to store any value as text"
        values.expect(tokens, kind, tk.TEXT, tk.OBJECT, tk.ARRAY, advice=advice)
    if kind.kind not in (*INTEGERS, "DOUBLE", "DECIMAL"):
        return kind
    figures = tk.only(tokens, tk.kinds(tokens) == tk.NUMBER)
    if kind.kind == "DECIMAL":
        try:
            numbers.decimals(figures.fill_null("0"), kind)
        except tk.BadRow:
            return common(kind, numbers.smallest_decimal(figures))
        return kind
    if kind.kind in INTEGERS:
        not_finite = (
            figures.null_count > tokens.null_count and pc.any(pc.is_in(tokens, numbers.NOT_FINITE)).as_py()
        )
        if not not_finite:
            for candidate in (kind, BIGINT):
                if numbers.fits(figures, candidate):
                    return candidate
            if not numbers.is_fractional(figures).any():
                return common(kind, numbers.smallest_decimal(figures))
    if numbers.rounded_by_double(figures).any():
        return common(kind, numbers.smallest_decimal(figures))
    return DOUBLE


def _first_misfit(tokens: pa.Array, shape: Shape | None, kind: Type) -> int:
    if shape is None and kind == DOUBLE:
        return int(numbers.rounded_by_double(tk.only(tokens, tk.kinds(tokens) == tk.NUMBER)).argmax())
    try:
        values.read(tokens, shape, kind)
    except tk.BadRow as bad:
        return bad.row
    return int(tk.mask(tokens.is_valid()).argmax())
