"""Dates and times as files spell them. Only ISO 8601 is read unasked: 01/02/2025 has two meanings."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.text import cells as texts
from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text import values
from storage_core.errors import InvalidInput
from storage_core.types.datatypes import Type

DAY = r"\d{4}-\d\d-\d\d"
CLOCK = r"[T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?"
ZONE = r"(Z|[+-]\d\d(:?\d\d)?)"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR = r"(19|20)\d\d"
# What anybody would call a date, in whatever style.
ANY_STYLE = (
    rf"^({DAY}|\d\d?[/.-]\d\d?[/.-]{_YEAR}|{_YEAR}[/.-]\d\d?[/.-]\d\d?|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[ -]{_MONTH}[ -]\d\d(\d\d)?|{_MONTH} \d\d?,? {_YEAR})"
    r"(,?[T ] ?\d\d?:\d\d[\d:.,]* ?[\w:+-]{0,6})?$"
)
ADVICE = "Say how dates are written, as in --date-format %d/%m/%Y or --date-format '%m/%d/%Y %H:%M'"


@dataclass(frozen=True)
class Moments:
    """`formats` are strptime's, tried in order. `zone` is that of times which name none."""

    formats: Sequence[str] = ()
    zone: str | None = None

    def __post_init__(self) -> None:
        sample = datetime(2025, 11, 23, tzinfo=UTC)
        for each in self.formats:
            if not self._parsed(sample.strftime(each), [each]).startswith("2025-11-23") or "%" not in each:
                raise InvalidInput(
                    f"--date-format {each!r} does not give a year, a month and a day. {ADVICE}."
                )

    def in_iso(self, cells: pa.Array) -> pa.Array:
        """The texts, with those that fit one of the formats in ISO 8601."""
        if not self.formats:
            return cells
        return tk.each(cells, lambda text: self._parsed(text, self.formats), pa.string(), "is not a date")

    def read(self, cells: pa.Array, to: Type) -> pa.Array:
        """Values of a DATE or TIMESTAMP type."""
        cells = self.in_iso(cells)
        try:
            if to.kind != "TIMESTAMP_LTZ":
                return _read(cells, to)
            local = tk.mask(pc.match_substring_regex(cells, f"^{DAY}({CLOCK})?$"))
            zoned = _read(tk.only(cells, ~local), to)
        except tk.BadRow as bad:
            value = tk.shown(cells, bad.row)
            in_iso = re.fullmatch(f"{DAY}({CLOCK}{ZONE}?)?", value)
            advice = "Mend it, or declare the column with a type that holds it" if in_iso else ADVICE
            raise tk.BadRow(bad.row, f"{value!r} does not fit {to}. {advice}") from None
        return pc.coalesce(zoned, self._zoned(tk.only(cells, local), to)) if local.any() else zoned

    def _zoned(self, cells: pa.Array, to: Type) -> pa.Array:
        if self.zone is None:
            advice = "Say which it is in, as in --timezone UTC"
            tk.refuse(cells, tk.mask(cells.is_valid()), f"has no time zone, but the column is {to}. {advice}")
        local = _read(cells, Type("TIMESTAMP", size=to.size))
        first, last = (
            pc.assume_timezone(local, self.zone, ambiguous=which, nonexistent=which)
            for which in ("earliest", "latest")
        )
        unclear = tk.mask(pc.not_equal(first, last))
        tk.refuse(cells, unclear, f"falls in a change of the clocks in {self.zone}. Give it an offset")
        return first.cast(to.arrow)

    @staticmethod
    def _parsed(text: str, formats: Sequence[str]) -> str:
        for each in formats:
            with suppress(ValueError):
                moment = datetime.strptime(text, each)  # noqa: DTZ007 - it has a zone if the format does
                return moment.isoformat() if "%H" in each or "%I" in each else moment.date().isoformat()
        return text


def _read(cells: pa.Array, to: Type) -> pa.Array:
    return values.read(texts.quoted(cells), None, to)
