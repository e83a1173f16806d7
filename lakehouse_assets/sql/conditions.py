"""From a condition in a query to a scan's filter that keeps at least the same rows.

Spark applies the condition itself afterwards. So only what both are sure to read alike is translated: a
column against a constant of its own type.
"""

import datetime as dt
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import pendulum
import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from storage_core.expr.filters import Not, Term, Where, all_of, any_of, one_of
from storage_core.expr.predicate import MIRRORED
from storage_core.expr.where import OPERATORS
from storage_core.types.datatypes import INTEGERS, TEXTS, TIMESTAMPS, Field, Type

# Stands for a string whose meaning depends on the session's settings.
OPAQUE = "\ue000unknown"
MAX_LISTED = 1000

_DATE = r"(?:1[6-9]|[2-8]\d)\d\d-\d\d-\d\d"
_MOMENT = _DATE + r"(?:[ T]\d\d:\d\d:\d\d(?:\.\d{1,6})?(?:Z|[+-]\d\d:\d\d)?)?"
_LISTABLE = (*INTEGERS, *TEXTS, "DECIMAL", "DATE", "BOOLEAN", *TIMESTAMPS)
_LONGEST_TEXT = 200


@dataclass(frozen=True)
class Condition:
    """A filter. If `exact`, it is true, false and null for the same rows as the original."""

    where: Where
    exact: bool = True


@dataclass(frozen=True)
class Translator:
    """`field_of` tells the table's own columns. `zone` is the session's, if known.

    A `padded` table is on the side of an outer join that gets nulls. Dropping its rows makes more of those,
    so only conditions that no row of nulls passes are translated.
    """

    field_of: Callable[[exp.Column], Field | None]
    zone: dt.tzinfo | None
    padded: bool = False

    def translate(self, node: Any) -> Condition | None:
        found = self._positive(node)
        return _negated(found) if node.args.get("negate") else found

    def _positive(self, node: Any) -> Condition | None:
        match node:
            case exp.Paren():
                return self.translate(node.this)
            case exp.Not():
                return _negated(self.translate(node.this))
            case exp.And():
                return every([self.translate(part) for part in node.flatten()])
            case exp.Or():
                return some([self.translate(part) for part in node.flatten()])
            case exp.Between() if not node.args.get("symmetric"):
                ends = ((">=", node.args["low"]), ("<=", node.args["high"]))
                return every([self._compare(operator, node.this, end) for operator, end in ends])
            case _ if type(node) in OPERATORS:
                return self._compare(OPERATORS[type(node)], node.this, node.expression)
            case exp.Column():
                return self._compare("=", node, exp.true())
            case exp.In() | exp.Is() | exp.Like() if field := self._field(node.this):
                test = self._test(node, field.name, field.type)
                return Condition(test) if test else None
        return None

    def _test(self, node: Any, name: str, kind: Type) -> Term | None:
        if isinstance(node, exp.Is):
            return (
                Term(name, "IS NULL") if isinstance(node.expression, exp.Null) and not self.padded else None
            )
        if isinstance(node, exp.In):
            # Spark finds one type for the whole list, so a member of another kind changes all.
            values = [self._constant(member, kind) for member in node.expressions]
            alike = len({member.is_string for member in node.expressions}) == 1
            return one_of(name, values) if alike and None not in values else None
        pattern = self._constant(node.expression, kind)
        is_prefix = isinstance(pattern, str) and re.fullmatch(r"[^%_\\]+%", pattern)
        return Term(name, "LIKE", pattern) if is_prefix else None

    def _field(self, node: Any) -> Field | None:
        return self.field_of(node) if isinstance(node, exp.Column) else None

    def _compare(self, operator: str, left: Any, right: Any) -> Condition | None:
        if not isinstance(left, exp.Column):
            left, right, operator = right, left, MIRRORED[operator]
        if (field := self._field(left)) is None:
            return None
        if (value := self._constant(right, field.type)) is not None:
            return Condition(Term(field.name, operator, value))
        if operator in (">", ">=") and (earliest := _earliest(right)):
            dated = field.type.kind in ("DATE", *TIMESTAMPS)
            return Condition(Term(field.name, ">=", earliest), exact=False) if dated else None
        return None

    def _constant(self, node: Any, kind: Type) -> Any:
        """The value that a node has when it is compared with a column of this type, if that is certain."""
        node = node.unnest()
        if kind.kind in TEXTS:
            return _string(node)
        if kind.kind == "BOOLEAN":
            return bool(node.this) if isinstance(node, exp.Boolean) else None
        if kind.kind == "DATE":
            return _date(node)
        if kind.kind in TIMESTAMPS:
            return self._moment(node, instant=kind.kind == "TIMESTAMP_LTZ")
        number = _number(node)
        if number is None or kind.kind not in (*INTEGERS, "DECIMAL", "DOUBLE"):
            return None
        # Beyond 38 digits in all, Spark rounds before it compares.
        whole = max(kind.size - kind.scale if kind.kind == "DECIMAL" else 20, number.adjusted() + 1)
        return number if whole + max(kind.scale, -int(number.as_tuple().exponent)) <= 38 else None

    def _moment(self, node: Any, *, instant: bool) -> dt.datetime | None:
        written_as_instant = instant
        if type(node) in (exp.Cast, exp.TryCast) and node.to.this.name.startswith("TIMESTAMP"):
            written_as_instant, node = not node.to.is_type("timestampntz"), node.this
        text = str(_date(node) or _string(node))
        try:
            moment = dt.datetime.fromisoformat(text if re.fullmatch(_MOMENT, text) else "")
        except ValueError:
            return None
        if not (instant or written_as_instant):
            return None if moment.tzinfo else moment
        if self.zone is None or (moment.tzinfo and not written_as_instant):
            return None
        moment = moment if moment.tzinfo else moment.replace(tzinfo=self.zone)
        if moment.utcoffset() != moment.replace(fold=1).utcoffset():
            return None  # the clocks changed just then
        if instant:
            return moment.astimezone(dt.UTC)
        return moment.astimezone(dt.UTC).replace(tzinfo=None) if self.zone is dt.UTC else None


def every(parts: Sequence[Condition | None]) -> Condition | None:
    """AND, of which any part may be unknown."""
    known = [part for part in parts if part]
    exact = len(known) == len(parts) and all(part.exact for part in known)
    where = all_of(part.where for part in known)
    return Condition(where, exact) if where else None


def some(parts: Sequence[Condition | None]) -> Condition | None:
    """OR, which is unknown if any part is."""
    where = any_of(part.where if part else None for part in parts) if parts else None
    return Condition(where, all(part and part.exact for part in parts)) if where else None


def is_listable(field: Field) -> bool:
    """Whether the column's values are equal for Spark just when they are for a scan."""
    return field.type.kind in _LISTABLE


def covering(columns: Iterable[tuple[Field, pa.ChunkedArray]], *, complete: bool = True) -> Where | None:
    """A filter that every row with such values passes: a list of them if they are few, or else their range.

    Unless the values are `complete`, they are only the two ends of a range.
    """
    parts = []
    for field, values in columns:
        if not is_listable(field):
            continue
        name, distinct = field.name, pc.unique(values).drop_null()
        listed = complete and len(distinct) <= MAX_LISTED
        try:
            shown = distinct.to_pylist() if listed else list(pc.min_max(distinct).as_py().values())
        except (OverflowError, ValueError):  # a date that Python lacks
            continue
        if any(isinstance(value, str) and len(value) > _LONGEST_TEXT for value in shown):
            continue
        tests: list[Where | None] = [Term(name, "IS NULL")] if values.null_count or not len(distinct) else []
        if len(distinct) and listed:
            tests.append(one_of(name, shown))
        elif len(distinct):
            tests.append(all_of([Term(name, ">=", shown[0]), Term(name, "<=", shown[1])]))
        parts.append(any_of(tests))
    return all_of(parts)


def _negated(found: Condition | None) -> Condition | None:
    return Condition(Not(found.where)) if found and found.exact else None


def _string(node: Any) -> str | None:
    return (
        str(node.this) if isinstance(node, exp.Literal) and node.is_string and node.this != OPAQUE else None
    )


def _number(node: Any) -> Decimal | None:
    node = node.unnest()
    if isinstance(node, exp.Neg):
        number = _number(node.this)
        return None if number is None else number.copy_negate()
    if isinstance(node, exp.Cast) and node.to.is_type("bigint") and node.this.is_int:  # as in 5L
        return _number(node.this) if len(node.this.name) < 19 else None
    written = isinstance(node, exp.Literal) and not node.is_string
    return Decimal(node.this) if written and re.fullmatch(r"\d{1,38}(\.\d{0,38})?", node.this) else None


def _date(node: Any, today: dt.date | None = None) -> dt.date | None:
    """A date that is written out, perhaps with days, months or years added."""
    node = node.unnest()
    try:
        if isinstance(node, exp.CurrentDate | exp.CurrentTimestamp) and not node.this:
            return today
        if isinstance(node, exp.Add | exp.Sub) and not node.this.unnest().is_string:
            start, step = _date(node.this, today), _step(node.expression, clock=today is not None)
            if start is None or step is None:
                return None
            sign = 1 if isinstance(node, exp.Add) else -1
            moved = pendulum.Date(start.year, start.month, start.day).add(**{step[0]: sign * step[1]})
            return dt.date(moved.year, moved.month, moved.day)
        if type(node) in (exp.Cast, exp.TryCast) and node.to.is_type("date"):
            node = node.this
        text = _string(node) or ""
        return dt.date.fromisoformat(text) if re.fullmatch(_DATE, text) else None
    except (ValueError, OverflowError):
        return None


def _step(node: Any, *, clock: bool) -> tuple[str, int] | None:
    if isinstance(node, exp.Literal) and node.is_int:
        return "days", int(node.this)
    if not isinstance(node, exp.Interval) or not isinstance(node.this, exp.Literal):
        return None
    unit = node.text("unit").lower().removesuffix("s")
    if not re.fullmatch(r"\d{1,6}", node.this.name):
        return None
    if clock and unit in ("hour", "minute"):
        return "days", int(node.this.name) // (24 if unit == "hour" else 1440)
    return (f"{unit}s", int(node.this.name)) if unit in ("day", "week", "month", "year") else None


def _earliest(node: Any) -> dt.date | None:
    """A day that an expression of the current time will not be before, whenever and wherever it is run."""
    if len(list(node.find_all(exp.Add, exp.Sub))) > 1:
        return None
    return _date(node, dt.datetime.now(dt.UTC).date() - dt.timedelta(days=3)) if _uses_clock(node) else None


def _uses_clock(node: Any) -> bool:
    return node.find(exp.CurrentDate, exp.CurrentTimestamp) is not None
