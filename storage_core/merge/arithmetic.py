"""`sum` and `product`. Each key's values are combined in order, so that floats round as they do in Java."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from storage_core.errors import InvalidInput
from storage_core.format.literals import unit_range
from storage_core.format.options import Options
from storage_core.merge.key_order import Indices
from storage_core.merge.steps import RETRACT, Aggregate, Steps
from storage_core.types.arrays import Column, Mask, from_raw, mask_of, raw_values
from storage_core.types.datatypes import FLOATS, INTEGERS

Numbers = NDArray[Any]

_OVERFLOW, _ENDLESS = 1, 2

log = logging.getLogger("storage_core")


class Arithmetic(Aggregate):
    """A result that the column cannot hold is an error.

    Commits refuse those, but other writers do not. So in a table that is `being_read` it is null.
    """

    can_retract = True
    being_read: str | None = None  # the table's name

    def configure(self, options: Options) -> None:
        self.require(self.field.type.kind in (*INTEGERS, *FLOATS, "DECIMAL"), "a number")

    def bound(self, magnitudes: Sequence[float] | Numbers) -> float:
        """How large a result can get from one value up to each of these magnitudes."""
        raise NotImplementedError

    def may_fail(self, magnitudes: Sequence[float]) -> bool:
        """Whether that may be more than the column holds."""
        kind = self.field.type
        if kind.kind in FLOATS or len(magnitudes) < 2:
            return False
        return bool(self.bound(magnitudes) * 1.000001 > unit_range(kind)[1] / 10**kind.scale)

    def present(self, steps: Steps, failed: Mask, problem: str = "") -> Mask:
        """The keys that have a result."""
        if failed.any():
            kind = self.field.type
            error = self.error(
                problem or f"overflows {kind}. Widen the column with `alter`, or overwrite the key's row."
            )
            if self.being_read is None or not kind.nullable:
                raise error
            log.warning(
                "%s: %s Until then it is read as null in %d rows.", self.being_read, error, failed.sum()
            )
        return steps.touched & ~failed


class Sum(Arithmetic):
    """Adds, and subtracts what is retracted."""

    neutral = "0"

    def bound(self, magnitudes: Sequence[float] | Numbers) -> float:
        return float(np.sum(magnitudes))

    def associative(self, *, retractions: bool, reordered: bool) -> bool:
        return True

    def fold(self, values: Column, steps: Steps) -> pa.Array:
        steps = steps.with_values(values)
        if pa.types.is_decimal(values.type):
            return self._decimals(values, steps)
        numbers = _numbers(values)[steps.rows]
        failed = np.zeros(steps.count, np.bool_)
        if numbers.dtype.kind == "i":
            failed[self._overflowing(numbers, steps)] = True
        return from_raw(values.type, _totals(numbers, steps), self.present(steps, failed))

    def _overflowing(self, numbers: Numbers, steps: Steps) -> Indices:
        """The keys whose running total leaves the type, even if a later value would bring it back."""
        largest = max(-int(numbers.min(initial=0)), int(numbers.max(initial=0)))
        if largest * len(numbers) <= np.iinfo(numbers.dtype).max:
            return steps.keys[:0]
        # Totals wrap around, and the first to do so shows it in its sign.
        minus = steps.actions == RETRACT
        signed = np.where(minus, -numbers, numbers)
        running = np.cumsum(signed, dtype=numbers.dtype)
        starts = np.flatnonzero(steps.begins)
        after = running - np.repeat((running - signed)[starts], np.diff(starts, append=len(signed)))
        before = after - signed
        keys: Indices = steps.keys[(before ^ after) & (np.where(minus, ~numbers, numbers) ^ after) < 0]
        return keys

    def _decimals(self, values: Column, steps: Steps) -> pa.Array:
        """Long addition over the four 32-bit digits of each value."""
        digits = raw_values(values, np.uint32, 4).reshape(-1, 4).take(steps.rows, axis=0)
        result = np.empty((steps.count, 4), np.uint32)
        carry = np.zeros(steps.count, np.int64)
        for place in range(4):
            digit = digits[:, place].view(np.int32) if place == 3 else digits[:, place]
            total = _totals(digit.astype(np.int64), steps) + carry
            result[:, place], carry = total, total >> 32
        sums = from_raw(pa.decimal128(38), result, steps.touched)
        low, high = (pa.scalar(end, sums.type) for end in unit_range(self.field.type))
        failed = (carry != total << 32 >> 63) | mask_of(pc.or_(pc.less(sums, low), pc.greater(sums, high)))
        return from_raw(values.type, result, self.present(steps, failed))


class Product(Arithmetic):
    """Multiplies, and divides by what is retracted. Decimals are rounded half up after every step."""

    neutral = "1"

    @property
    def retracts_in_turn(self) -> bool:
        return True

    def bound(self, magnitudes: Sequence[float] | Numbers) -> float:
        if self.field.type.kind == "DECIMAL":  # which grows when a fraction is retracted
            return math.inf
        with np.errstate(over="ignore"):
            return float(np.prod(np.maximum(magnitudes, 1.0)))

    def associative(self, *, retractions: bool, reordered: bool) -> bool:
        return self.field.type.kind != "DECIMAL" and (self.ignores_retractions or not retractions)

    def check(self, values: Column, retracted: Mask) -> None:
        if self.field.type.kind not in FLOATS and not self.ignores_retractions:
            zero = pa.scalar(0, values.type)
            if mask_of(pc.equal(values.filter(retracted), zero)).any():
                raise self._by_zero()

    def fold(self, values: Column, steps: Steps) -> pa.Array:
        steps = steps.with_values(values)
        # Retracting from null leaves null.
        steps = steps.where(steps.since(steps.actions != RETRACT))
        failures = np.zeros(steps.count, np.int8)
        if pa.types.is_decimal(values.type):
            low, high = raw_values(values, np.int64, 2).reshape(-1, 2)[steps.rows].T
            unscaled = high.astype(object) << 64 | low.view(np.uint64).astype(object)
            exact = self._in_rounds(unscaled, steps, failures)
            words = np.stack([exact & (2**64 - 1), exact >> 64 & (2**64 - 1)], axis=1).astype(np.uint64)
            endless = "cannot retract a value whose quotient has no finite decimal expansion."
            exists = self.present(steps, failures == _ENDLESS, endless)
            return from_raw(values.type, words, exists & self.present(steps, failures == _OVERFLOW))
        numbers = _numbers(values)[steps.rows]
        with np.errstate(all="ignore"):
            products = np.ones(steps.count, numbers.dtype)
            np.multiply.at(products, steps.keys, numbers)
            doubtful = np.zeros(steps.count, np.bool_)
            doubtful[steps.keys[steps.actions == RETRACT]] = True
            if numbers.dtype.kind == "i":
                bound = np.ones(steps.count)
                np.multiply.at(bound, steps.keys, np.maximum(np.abs(numbers.astype(np.float64)), 1))
                doubtful |= bound > np.iinfo(numbers.dtype).max / 2
            if doubtful.any():
                again = doubtful[steps.keys]
                operands = numbers[again].astype(object) if numbers.dtype.kind == "i" else numbers[again]
                products[doubtful] = self._in_rounds(operands, steps.where(again), failures)[doubtful]
        return from_raw(values.type, products, self.present(steps, failures > 0))

    def _in_rounds(self, numbers: Numbers, steps: Steps, failures: Numbers) -> Numbers:
        """Take every key's first step at once, then every second one, and so on. Integers are Python's."""
        products = np.zeros(steps.count, numbers.dtype)
        products[steps.keys[steps.begins]] = numbers[steps.begins]
        for at in _later_rounds(steps):
            divides = steps.actions[at] == RETRACT
            for some, divide in ((at[~divides], False), (at[divides], True)):
                if len(some):
                    keys = steps.keys[some]
                    products[keys], failed = self._combine(products[keys], numbers[some], divide)
                    failures[keys] = np.maximum(failures[keys], failed)
        return products

    def _combine(self, held: Numbers, given: Numbers, divide: bool) -> tuple[Numbers, Numbers]:
        """The results, and how each has failed, if it has."""
        kind, failures = self.field.type, np.zeros(len(held), np.int8)
        if kind.kind in FLOATS:
            return held / given if divide else held * given, failures
        if divide and (given == 0).any():
            raise self._by_zero()
        if kind.kind == "DECIMAL":
            # A divisor below 10**38 has fewer than 128 twos or fives in it.
            if divide:
                failures[held * 10**128 % given != 0] = _ENDLESS
            unit = np.full(len(held), 10**kind.scale, object)
            top, bottom = (held * unit, given) if divide else (held * given, unit)
            result = (2 * abs(top) + abs(bottom)) // (2 * abs(bottom)) * np.sign(top) * np.sign(bottom)
        else:
            result = abs(held) // abs(given) * np.sign(held) * np.sign(given) if divide else held * given
        low, high = unit_range(kind)
        failures[(result < low) | (result > high)] = _OVERFLOW
        result[failures > 0] = 0
        return result, failures

    def _by_zero(self) -> InvalidInput:
        return self.error("cannot retract 0, which would be a division by zero.")


def _numbers(values: Column) -> Numbers:
    return raw_values(values, f"{'f' if pa.types.is_floating(values.type) else 'i'}{values.type.byte_width}")


def _totals(numbers: Numbers, steps: Steps) -> Numbers:
    if not steps.only_adds:
        numbers = np.where(steps.actions == RETRACT, -numbers, numbers)
    totals = np.full(steps.count, -0.0).astype(numbers.dtype)  # adding to -0.0 changes nothing, not even -0.0
    with np.errstate(all="ignore"):
        np.add.at(totals, steps.keys, numbers)
    return totals


def _later_rounds(steps: Steps) -> Iterator[Indices]:
    """The second step of each key that has one, then the third, and so on."""
    follows = np.append(~steps.begins, False)
    at = np.flatnonzero(steps.begins) + 1
    while len(at := at[follows[at]]):
        yield at
        at = at + 1
