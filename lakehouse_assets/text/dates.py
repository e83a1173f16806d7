"""Dates and times as people write them, turned into ISO 8601.

A value is taken if it can be read in only one way, as 2025/01/31, 31 Jan 2025 and 31.01.2025 can.
01/02/2025 needs a format whatever stands beside it, so no row's meaning depends on which are read with it.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.text import times
from lakehouse_assets.text import tokens as tk
from storage_core.errors import InvalidInput
from storage_core.types.datatypes import Type

_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:size].lower(): at + 1 for at, name in enumerate(_MONTHS) for size in (3, 4, 9)}

_DAY = r"\d{4}-\d\d-\d\d"
_CLOCK = r"[T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?"
_ZONE = r"(Z|[+-]\d\d(:?\d\d)?)"
_ISO = f"^{_DAY}({_CLOCK}{_ZONE}?)?$"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_WEEKDAY = r"((?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_NTH = r"\d\d?(st|nd|rd|th|\.)?"
_YEAR = r"(19|20)\d\d"
# What anybody would call a date, whether or not it has only one reading.
_ANY_STYLE = (
    rf"^({_DAY}|\d\d?[/.-]\d\d?[/.-]{_YEAR}|{_YEAR}[/.-]\d\d?[/.-]\d\d?|\d\d?/\d\d?/\d\d"
    rf"|{_WEEKDAY}({_NTH}[ /-]{_MONTH},?[ /-]\d\d(\d\d)?|{_MONTH} {_NTH},? {_YEAR}))"
    r"(,?[T ] ?\d\d?:\d\d[\d:.,]*[ \x{202f}]?[\w:+-]{0,6})?$"
)
_DAY_AND_CLOCK = r"(?s)^(?P<day>.*?)(?P<clock>(?:,?[T ] ?\d\d?:\d\d.*)?)$"
_ANY_CLOCK = re.compile(
    rf",?[T ] ?(?P<hour>\d\d?)(?P<rest>:\d\d(:\d\d(\.\d+)?)?)\s?(?P<half>[AP]M)? ?(?P<zone>UTC|GMT|{_ZONE})?",
    re.IGNORECASE,
)
_OPTION = "the source option csv.date-format"


@dataclass(frozen=True)
class DateStyle:
    """`formats` are strptime's, tried in order. `zone` is that of times which name none."""

    formats: Sequence[str] = ()
    zone: str | None = None

    def __post_init__(self) -> None:
        sample = datetime(2025, 11, 23, tzinfo=UTC)
        for each in self.formats:
            if not _parsed(sample.strftime(each), [each]).startswith("2025-11-23") or "%" not in each:
                raise InvalidInput(
                    f"The date format {each!r} does not give a year, a month and a day. "
                    "Write it as in %d/%m/%Y or '%m/%d/%Y %H:%M'."
                )

    def recognized(self, texts: pa.Array) -> pa.Array | None:
        """The texts in ISO 8601 if all look like dates, and else None."""
        # Most text is no date, which its first value shows.
        for some in (texts.drop_null()[:1], texts):
            formatted = self._formatted(some)
            if not pc.all(pc.match_substring_regex(formatted, _ANY_STYLE)).as_py():
                return None
        return self._rewritten(formatted)

    def in_iso(self, texts: pa.Array) -> pa.Array:
        """The texts in ISO 8601. One that has no reading, or two, is refused."""
        return self._rewritten(self._formatted(texts))

    def types_of(self, iso: pa.Array) -> set[Type]:
        """The types that the values have, each by itself."""
        timed = tk.mask(pc.greater(pc.binary_length(iso), len("2025-01-31")))
        found = {Type("DATE")} if timed.sum() + iso.null_count < len(iso) else set()
        if timed.any():
            zoned = timed if self.zone else tk.mask(pc.match_substring_regex(iso, f"{_CLOCK}{_ZONE}$"))
            size = 9 if pc.any(pc.match_substring_regex(iso, r"\.\d{6}0*[1-9]")).as_py() else 6
            kinds = {"TIMESTAMP_LTZ": zoned, "TIMESTAMP": timed & ~zoned}
            found |= {Type(kind, size=size) for kind, rows in kinds.items() if rows.any()}
        return found

    def with_zones(self, iso: pa.Array, to: Type) -> pa.Array:
        """For a column of instants, the values with those that name no zone moved to UTC."""
        if to.kind != "TIMESTAMP_LTZ":
            return iso
        is_local = tk.mask(pc.match_substring_regex(iso, f"^{_DAY}({_CLOCK})?$"))
        if self.zone is None:
            advice = "Say which it is in, as in the source option csv.timezone=UTC"
            tk.refuse(iso, is_local, f"has no time zone, but the column is {to}. {advice}")
        if not is_local.any():
            return iso
        unit = "ns" if to.unit == "ns" else "us"
        bare = pc.replace_substring_regex(tk.only(iso, is_local), r"(\.\d+?)0+$", r"\1")
        local = tk.cast(iso, bare, pa.timestamp(unit), f"does not fit {to}")
        first, last = (
            pc.assume_timezone(local, self.zone, ambiguous=which, nonexistent=which)
            for which in ("earliest", "latest")
        )
        unclear = tk.mask(pc.not_equal(first, last))
        tk.refuse(iso, unclear, f"falls in a change of the clocks in {self.zone}. Give it an offset")
        return pc.coalesce(first.cast(pa.timestamp(unit, "UTC")).cast(pa.string()), iso)

    def _formatted(self, texts: pa.Array) -> pa.Array:
        if not self.formats:
            return texts
        return tk.each(texts, lambda text: _parsed(text, self.formats), pa.string(), "is not a date")

    def _rewritten(self, texts: pa.Array) -> pa.Array:
        """Days and times of day are rewritten apart, since few of either are distinct."""
        if pc.all(pc.match_substring_regex(texts, _ISO), min_count=0).as_py():
            return texts
        days, clocks = pc.extract_regex(texts, _DAY_AND_CLOCK).flatten()
        iso = pc.binary_join_element_wise(
            tk.each(days, self._iso_day, pa.string(), "is not a date"),
            tk.each(clocks, _iso_clock, pa.string(), "is not a time"),
            "",
        )
        unread = tk.mask(pc.invert(pc.match_substring_regex(iso, f"^{_DAY}|{times.OFF_CALENDAR}")))
        if unread.any():
            row = int(unread.argmax())
            # Setting such rows aside would lose all that have the same style.
            error = tk.BadTable if pc.match_substring_regex(texts[row], _ANY_STYLE).as_py() else tk.BadRow
            reason = self._why_unread(days[row].as_py())
            raise error(row, f"{tk.shown(texts, row)!r} {reason}, or declare the column as STRING")
        return iso

    def _iso_day(self, day: str) -> str:
        day = _parsed(day, self.formats)
        # Beside a format, 01/31/2025 shows that the format may be wrong for the other values.
        if self.formats and re.match(r"\d\d?\W\d", day):
            return day
        readings = _readings(day)
        return "{:04}-{:02}-{:02}".format(*readings[0]) if len(set(readings)) == 1 else day

    def _why_unread(self, day: str) -> str:
        if self.formats:
            return f"is not a date of the form {' or '.join(self.formats)}. Mend it or {_OPTION}"
        if len(readings := _readings(day)) == 2:
            one, other = (f"{number} {_MONTHS[month - 1]} {year}" for year, month, number in readings)
            sign = day.lstrip("0123456789")[0]
            return (
                f"is ambiguous: it may be {one} or {other}. Say which, with {_OPTION}=%d{sign}%m{sign}%Y "
                f"or csv.date-format=%m{sign}%d{sign}%Y"
            )
        if re.fullmatch(r"\d\d?\W\w+\W\d\d", day):
            return (
                "is ambiguous: nothing tells which number is the year, or its century. "
                f"Say how dates are written, as in {_OPTION}=%d/%m/%y"
            )
        return f"is not a date in a known style. Say how dates are written, as in {_OPTION}=%d/%m/%Y"


def _readings(day: str) -> list[tuple[int, int, int]]:
    """Each year, month and day of the month that a text may mean. One with the day first comes first."""
    parts = re.split(r"[ ,./-]+", re.sub(rf"^{_WEEKDAY}|(?<=\d)(st|nd|rd|th)\b", "", day).lower())
    if len(parts) != 3:
        return []
    first, second, third = parts
    orders = [(first, second, third)] if len(first) == 4 else []
    orders += [(third, second, first), (third, first, second)]
    found = []
    for year, month, number in orders:
        month = str(_MONTH_NUMBERS.get(month, month))  # noqa: PLW2901
        if re.fullmatch(r"\d{4} (0?[1-9]|1[012]) \d\d?", f"{year} {month} {number}", re.ASCII):
            found.append((int(year), int(month), int(number)))
    return found


def _iso_clock(clock: str) -> str:
    """A time of day with the separator before it. One that cannot be read stays, for its type to refuse."""
    if not (found := _ANY_CLOCK.fullmatch(clock)) or (found["half"] and int(found["hour"]) > 12):
        return clock
    hour, zone = int(found["hour"]), (found["zone"] or "").upper()
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"].upper() == "PM")
    return f" {hour:02}{found['rest']}{'Z' if zone in ('UTC', 'GMT') else zone}"


def _parsed(text: str, formats: Sequence[str]) -> str:
    for each in formats:
        with suppress(ValueError):
            moment = datetime.strptime(text, each)  # noqa: DTZ007 - it has a zone if the format does
            return moment.isoformat() if "%H" in each or "%I" in each else moment.date().isoformat()
    return text
