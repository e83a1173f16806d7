"""The expression tree. An operand is evaluated on rows; a predicate can also rule them out by statistics.

Negation has been pushed down to the leaves. As in Spark, NaN equals NaN and lies above every other number.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from storage_core.datafiles.codec import Known
from storage_core.datafiles.paths import Path
from storage_core.errors import InvalidInput
from storage_core.types.datatypes import FLOATS, Type
from storage_core.types.values import Bounds, to_array

KERNELS = {
    "=": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
NEGATED = {"=": "!=", "!=": "=", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
MIRRORED = {"=": "=", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}  # with the sides swapped


class Operand(Protocol):
    """Something with a value in each row."""

    @property
    def columns(self) -> frozenset[str]:
        """The table columns that it reads."""

    @property
    def reads(self) -> frozenset[str | Path]:
        """The same, with paths in place of the columns that it reads only through those."""

    def evaluate(self, rows: pa.Table) -> Any:
        """An Arrow array, or a scalar if it reads no column."""


@dataclass(frozen=True)
class Column:
    """A column."""

    name: str

    @property
    def columns(self) -> frozenset[str]:
        return frozenset([self.name])

    @property
    def reads(self) -> frozenset[str | Path]:
        return self.columns

    def evaluate(self, rows: pa.Table) -> Any:
        return rows[self.name]


@dataclass(frozen=True)
class Inner:
    """A path into a column. Rows have either the whole column, or the path's own `field`."""

    path: Path

    @property
    def columns(self) -> frozenset[str]:
        return frozenset([self.path.column])

    @property
    def reads(self) -> frozenset[str | Path]:
        return frozenset([self.path])

    def evaluate(self, rows: pa.Table) -> Any:
        name = self.path.field.name
        return rows[name] if name in rows.column_names else self.path.within(rows[self.path.column])


@dataclass(frozen=True)
class Constant:
    """The same value in every row."""

    value: pa.Scalar
    columns: frozenset[str] = frozenset()
    reads: frozenset[str | Path] = frozenset()

    def evaluate(self, rows: pa.Table) -> Any:
        return self.value


@dataclass(frozen=True)
class Call:
    """An Arrow compute function of other operands."""

    function: str
    arguments: tuple[Operand, ...]
    options: Callable[[], Any] | None = None  # Arrow's own option objects do not pickle

    @property
    def columns(self) -> frozenset[str]:
        return frozenset().union(*(argument.columns for argument in self.arguments))

    @property
    def reads(self) -> frozenset[str | Path]:
        return frozenset().union(*(argument.reads for argument in self.arguments))

    def evaluate(self, rows: pa.Table) -> Any:
        values = [argument.evaluate(rows) for argument in self.arguments]
        return pc.call_function(self.function, values, self.options() if self.options else None)


class Predicate(Operand, Protocol):
    """An operand that is true, false or null."""

    def may_match(self, known: Known) -> bool:
        """False only if no row within the bounds can pass."""

    def choices(self, column: str) -> frozenset[Any] | None:
        """The only stored values that a column can have in a row that passes, if they are few."""


@dataclass(frozen=True)
class Leaf:
    """Any true-or-false operand. It prunes nothing; its subclasses know better."""

    operand: Operand

    @property
    def columns(self) -> frozenset[str]:
        return self.operand.columns

    @property
    def reads(self) -> frozenset[str | Path]:
        return self.operand.reads

    def evaluate(self, rows: pa.Table) -> Any:
        return self.operand.evaluate(rows)

    def may_match(self, known: Known) -> bool:
        return True

    def choices(self, column: str) -> frozenset[Any] | None:
        return None

    def _bounds(self, known: Known) -> Bounds:
        return known(next(iter(self.reads))) if isinstance(self.operand, Column | Inner) else Bounds()


UNKNOWN = Leaf(Constant(pa.nulls(1, pa.bool_())[0]))  # `pa.scalar` would import pandas, which is slow


@dataclass(frozen=True)
class IsNull(Leaf):
    """`IS NULL`, or `IS NOT NULL` if negated."""

    negated: bool

    def evaluate(self, rows: pa.Table) -> Any:
        return (pc.is_valid if self.negated else pc.is_null)(self.operand.evaluate(rows))

    def may_match(self, known: Known) -> bool:
        bounds = self._bounds(known)
        return not _all_null(bounds) if self.negated else bounds.nulls != 0


@dataclass(frozen=True)
class Compare(Leaf):
    """A comparison with a stored value of the operand's own type."""

    operator: str
    value: Any
    type: Type

    def evaluate(self, rows: pa.Table) -> Any:
        return compare(self.operator, self.operand.evaluate(rows), to_array([self.value], self.type)[0])

    def may_match(self, known: Known) -> bool:
        bounds, value = self._bounds(known), self.value
        if _all_null(bounds):
            return False
        if not _usable(bounds):
            return True
        takes_nan = self.operator in (">", ">=", "!=") and not bounds.finite
        if self.type.kind in FLOATS and (math.isnan(value) or takes_nan):
            return True  # Parquet's bounds leave NaN out
        return bool(
            {
                "=": bounds.low <= value <= bounds.high,
                "!=": not bounds.low == value == bounds.high,
                "<": bounds.low < value,
                "<=": bounds.low <= value,
                ">": bounds.high > value,
                ">=": bounds.high >= value,
            }[self.operator]
        )

    def choices(self, column: str) -> frozenset[Any] | None:
        return frozenset([self.value]) if self.operator == "=" and self.operand == Column(column) else None


@dataclass(frozen=True)
class In(Leaf):
    """`IN`, or `NOT IN` if negated, with stored values that are neither null nor floats."""

    values: frozenset[Any]
    type: Type
    negated: bool

    def evaluate(self, rows: pa.Table) -> Any:
        column = self.operand.evaluate(rows)
        found = pc.is_in(column, value_set=to_array(self.values, self.type))
        return pc.if_else(pc.is_valid(column), pc.invert(found) if self.negated else found, None)

    def may_match(self, known: Known) -> bool:
        bounds = self._bounds(known)
        if _all_null(bounds) or not _usable(bounds):
            return not _all_null(bounds)
        if self.negated:
            return bounds.low != bounds.high or bounds.low not in self.values
        return any(bounds.low <= value <= bounds.high for value in self.values)

    def choices(self, column: str) -> frozenset[Any] | None:
        return self.values if not self.negated and self.operand == Column(column) else None


@dataclass(frozen=True)
class Junction:
    """AND of the parts if `every`, else OR."""

    every: bool
    parts: tuple[Predicate, ...]

    @property
    def columns(self) -> frozenset[str]:
        return frozenset().union(*(part.columns for part in self.parts))

    @property
    def reads(self) -> frozenset[str | Path]:
        return frozenset().union(*(part.reads for part in self.parts))

    def evaluate(self, rows: pa.Table) -> Any:
        return reduce(pc.and_kleene if self.every else pc.or_kleene, (p.evaluate(rows) for p in self.parts))

    def may_match(self, known: Known) -> bool:
        return (all if self.every else any)(part.may_match(known) for part in self.parts)

    def choices(self, column: str) -> frozenset[Any] | None:
        sets = [found for part in self.parts if (found := part.choices(column)) is not None]
        if self.every:
            return frozenset.intersection(*sets) if sets else None
        return frozenset().union(*sets) if len(sets) == len(self.parts) else None


def compare(operator: str, left: Any, right: Any) -> Any:
    """Compare arrays or scalars."""
    result = pc.call_function(KERNELS[operator], [left, right])
    if not (pa.types.is_floating(left.type) or pa.types.is_floating(right.type)):
        return result
    nans = [pc.is_nan(side) for side in (left, right)]
    return pc.if_else(pc.or_(*nans), pc.call_function(KERNELS[operator], nans), result)


def evaluated(operand: Operand, rows: pa.Table) -> Any:
    """The values of some part of a filter, or an error that blames the filter."""
    try:
        return operand.evaluate(rows)
    except (InvalidInput, pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise InvalidInput(f"the filter cannot be evaluated: {str(error).rstrip('.')}.") from None


def passes(predicate: Predicate, rows: pa.Table) -> pa.Array | pa.ChunkedArray:
    """True for each row that passes, and False for the others."""
    verdict = evaluated(predicate, rows)
    if isinstance(verdict, pa.Scalar):
        return pa.repeat(bool(verdict.as_py()), rows.num_rows)
    return verdict.fill_null(False)


def part_on(predicate: Predicate, columns: Collection[str]) -> Predicate | None:
    """The conditions that every passing row meets and that read only these columns."""
    if predicate.columns <= set(columns):
        return predicate
    if not (isinstance(predicate, Junction) and predicate.every):
        return None
    parts = tuple(filter(None, (part_on(part, columns) for part in predicate.parts)))
    return Junction(True, parts) if parts else None


def _all_null(bounds: Bounds) -> bool:
    return bounds.nulls is not None and bounds.nulls == bounds.rows


def _usable(bounds: Bounds) -> bool:
    ends = (bounds.low, bounds.high)
    return all(end is not None and not (isinstance(end, float) and math.isnan(end)) for end in ends)
