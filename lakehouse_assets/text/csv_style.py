"""What a user may say of how a CSV file is written: a sync's `csv.*` options, and an import's flags."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from zoneinfo import ZoneInfo

from lakehouse_assets.text.cells import NumberStyle
from lakehouse_assets.text.dates import DateStyle
from storage_core.errors import InvalidInput

_NAMES = "columns", "date-format", "decimal", "delimiter", "encoding", "null", "skip", "thousands", "timezone"
OPTIONS = tuple(f"csv.{name}" for name in _NAMES)


@dataclass(frozen=True)
class CsvStyle:
    """The checked options."""

    delimiter: str = ""  # found from the header
    columns: tuple[str, ...] = ()  # for rows that have no header
    null: str | None = None  # an empty field. If the user says so, a row of those is data too
    skip: int = 0
    encoding: str = "utf-8"
    numbers: NumberStyle = field(default_factory=lambda: NumberStyle(doubtful=True))
    dates: DateStyle = field(default_factory=DateStyle)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "CsvStyle":
        """The style that some options give."""
        given = {name[4:]: value for name, value in options.items() if name in OPTIONS}
        listed, formats = given.pop("columns", ()), given.pop("date-format", ())
        text = {name: str(value) for name, value in given.items()}
        delimiter = {"tab": "\t", "\\t": "\t"}.get(it := text.get("delimiter", ""), it)
        decimal, thousands = text.get("decimal", "."), text.get("thousands", "")
        encoding, skip, zone = text.get("encoding", "utf-8"), text.get("skip", "0"), text.get("timezone")
        for name, valid, wanted in (
            ("delimiter", re.fullmatch(r'[^"\r\n\0\w\x80-\U0010ffff]?', delimiter), "one ASCII sign, or tab"),
            ("decimal", decimal in (".", ","), ". or ,"),
            (
                "thousands",
                thousands in {"", ".", ",", "'", " "} - {decimal},
                "not the decimal sign, but . , ' or a space",
            ),
            ("skip", re.fullmatch("[0-9]{1,4}", skip), "a number of lines"),
            ("encoding", _extends_ascii(encoding), "UTF-8, or of one byte a character, such as cp1252"),
            ("timezone", zone is None or _is_zone(zone), "a zone such as UTC or Europe/Berlin"),
        ):
            if not valid:
                raise InvalidInput(f"The option csv.{name} is {wanted}; {text[name]!r} is not.")
        return cls(
            delimiter,
            tuple(str(it).strip() for it in (listed.split(",") if isinstance(listed, str) else listed)),
            text.get("null"),
            int(skip),
            codecs.lookup(encoding).name,
            NumberStyle(decimal, thousands, doubtful=not given.keys() & {"decimal", "thousands"}),
            DateStyle((formats,) if isinstance(formats, str) else tuple(formats), zone),
        )

    def numbers_beside(self, delimiter: str) -> NumberStyle:
        """How a file with this separator writes numbers. Only a semicolon suggests a decimal comma."""
        return self.numbers if delimiter == ";" else replace(self.numbers, doubtful=False)


def _extends_ascii(encoding: str) -> bool:
    """A sync's positions count a file's own bytes, so it finds line ends and separators before decoding."""
    try:
        name = codecs.lookup(encoding).name
    except (LookupError, ValueError):
        return False
    return bool(re.fullmatch(r"utf-8|ascii|iso8859-\d+|cp(125\d|437|85\d|866)|mac-\w+|koi8-\w", name))


def _is_zone(name: str) -> bool:
    try:
        return bool(ZoneInfo(name))
    except (LookupError, ValueError, OSError):
        return False
