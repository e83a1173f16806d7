"""Predicates that compare an operand with constants, in the forms by which files can be skipped."""

import math
import re
from collections.abc import Sequence
from functools import partial

import pyarrow.compute as pc

from storage_core.errors import InvalidInput
from storage_core.expr.predicate import (
    Call,
    Compare,
    In,
    Inner,
    Junction,
    Leaf,
    Operand,
    Predicate,
)
from storage_core.expr.sql_text import literal
from storage_core.format.literals import COUNTED, from_units, parse_value, unit_range, units_of
from storage_core.types.datatypes import BINARIES, FLOATS, Type


def comparison(operand: Operand, kind: Type, operator: str, constant: str | bytes) -> Compare:
    """Comparing with a constant that may lie between two values of the type, or beyond them all."""
    if isinstance(constant, bytes):
        if kind.kind not in BINARIES:
            raise InvalidInput(f"{literal(constant)} is not a {kind}.")
        return Compare(operand, operator, constant, kind)
    if kind.kind not in COUNTED:
        return Compare(operand, operator, parse_value(constant, kind), kind)
    units, (low, high) = units_of(constant, kind), unit_range(kind)
    nearest = math.ceil(units) if operator in ("<", ">=") else math.floor(units)
    if operator in ("=", "!=") and (nearest != units or not low <= nearest <= high):
        always = operator == "!="
    elif low <= nearest <= high:
        return Compare(operand, operator, from_units(nearest, kind), kind)
    else:
        always = (nearest > high) == (operator in ("<", "<="))
    return Compare(operand, ">=" if always else "<", from_units(low, kind), kind)  # null stays null


def as_list(tests: Sequence[Predicate], *, negated: bool) -> In | None:
    """Tests for equality as one `IN`, if all have one operand, and values that can be listed."""
    exact = [t for t in tests if isinstance(t, Compare) and t.operator == "=" and t.type.kind not in FLOATS]
    if not exact or len(exact) < len(tests):
        return None
    # A variant is cast to suit each literal, so its tests may have different operands.
    if any(test.operand != exact[0].operand for test in exact if isinstance(test.operand, Inner)):
        return None
    return In(exact[0].operand, frozenset(test.value for test in exact), exact[0].type, negated)


def like(operand: Operand, kind: Type, pattern: str, *, negated: bool, folded: bool = False) -> Predicate:
    """`LIKE`, or `ILIKE` if `folded`. A pattern's fixed beginning also becomes a range, which skips files."""
    matches = Call("match_like", (operand,), partial(pc.MatchSubstringOptions, pattern, ignore_case=folded))
    if negated:
        return Leaf(Call("invert", (matches,)))
    prefix = re.split(r"[%_\\]", pattern)[0]
    if folded or not prefix or prefix[-1] >= "\ud7ff":
        return Leaf(matches)
    ends = ((">=", prefix), ("<", prefix[:-1] + chr(ord(prefix[-1]) + 1)))
    return Junction(True, (*(Compare(operand, *end, kind) for end in ends), Leaf(matches)))
