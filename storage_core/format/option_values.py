"""How option values are spelled. Each parser raises ValueError with what it expected."""

import re
from collections.abc import Callable
from datetime import timedelta
from zoneinfo import ZoneInfo

_SIZE_UNITS = {"": 0, "b": 0, "bytes": 0} | {
    spelling: power
    for power, name in enumerate(("kibi", "mebi", "gibi", "tebi"), start=1)
    for spelling in (name[0], f"{name[0]}b", f"{name[0]}ib", f"{name}bytes")
}
_MILLIS = {
    spelling: millis
    for millis, spellings in (
        (1, ("", "ms", "milli", "millis", "millisecond", "milliseconds")),
        (1000, ("s", "sec", "secs", "second", "seconds")),
        (60_000, ("m", "min", "mins", "minute", "minutes")),
        (3_600_000, ("h", "hour", "hours")),
        (86_400_000, ("d", "day", "days")),
    )
    for spelling in spellings
}
# Java's date patterns, as strptime's.
_DIRECTIVES = {"yyyy": "%Y", "uuuu": "%Y", "yy": "%y", "uu": "%y", "%": "%%"} | {
    letter * count: f"%{code}" for letter, code in zip("MdHms", "mdHMS", strict=True) for count in (1, 2)
}
_AMOUNT = re.compile(r"\s*(\d{1,18})\s*([a-z]*)\s*")


def text(value: str) -> str:
    """Any text."""
    return value


def boolean(value: str) -> bool:
    """true or false."""
    if value.strip().lower() not in ("true", "false"):
        raise ValueError("true or false")
    return value.strip().lower() == "true"


def at_least(low: int) -> Callable[[str], int]:
    """A parser of 32-bit whole numbers from `low` up."""

    def integer(value: str) -> int:
        if not re.fullmatch(r"\s*-?\d{1,10}\s*", value) or not low <= int(value) < 2**31:
            raise ValueError(f"a whole number from {low} up")
        return int(value)

    integer.__doc__ = f"A whole number from {low} up."
    return integer


def share(value: str) -> float:
    """A number from 0 to 1."""
    if not re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)([eE]-\d+)?\s*", value) or float(value) > 1:
        raise ValueError("a number from 0 to 1")
    return float(value)


def one_of(*choices: str) -> Callable[[str], str]:
    """A parser of fixed words, in any letter case."""

    def choice(value: str) -> str:
        if value.strip().lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return value.strip().lower()

    choice.__doc__ = f"One of {', '.join(choices)}."
    return choice


def compression(value: str) -> str:
    """One of zstd, snappy, gzip (or zlib, deflate), lz4, none (or null, uncompressed)."""
    others = {"zlib": "gzip", "deflate": "gzip", "null": "none", "uncompressed": "none"}
    return one_of("zstd", "snappy", "gzip", "lz4", "none")(others.get(value.strip().lower(), value))


def size(value: str) -> int:
    """A size such as 128 mb."""
    match = _AMOUNT.fullmatch(value.lower())
    if not match or match[2] not in _SIZE_UNITS or not int(match[1]):
        raise ValueError("a size such as '128 mb'")
    return int(match[1]) << 10 * _SIZE_UNITS[match[2]]


def duration(value: str) -> timedelta:
    """A duration such as 30 s, 5 min, 1 h or 7 d."""
    match = _AMOUNT.fullmatch(value.lower())
    if not match or match[2] not in _MILLIS:
        raise ValueError("a duration such as '30 s', '5 min', '1 h' or '7 d'")
    # Java users write "for ever" as a huge number; a thousand years serves, and keeps dates in range.
    return timedelta(milliseconds=min(int(match[1]) * _MILLIS[match[2]], 365_000 * 86_400_000))


def spell_duration(span: timedelta) -> str:
    """A duration in its largest whole unit, from seconds to days, as `duration` reads it."""
    millis = max(round(span.total_seconds()), 0) * 1000
    unit = next((unit for unit in "dhm" if millis and millis % _MILLIS[unit] == 0), "s")
    return f"{millis // _MILLIS[unit]}{unit}"


def names(value: str) -> tuple[str, ...]:
    """Column names, separated by commas."""
    return tuple(name.strip() for name in value.split(",") if name.strip())


def zone(value: str) -> ZoneInfo:
    """A time zone such as Europe/Berlin."""
    try:
        return ZoneInfo(value.strip())
    except (KeyError, OSError, ValueError):
        raise ValueError("a time zone such as 'Europe/Berlin'") from None


def time_format(value: str) -> str:
    """A pattern of yyyy or yy, MM, dd, HH, mm, ss and 'quoted text'."""

    def directive(match: re.Match[str]) -> str:
        if match[0].startswith("'"):
            return match[0].strip("'").replace("%", "%%")
        if match[0] not in _DIRECTIVES:
            raise ValueError(f"a pattern of yyyy or yy, MM, dd, HH, mm and ss, with no {match[0]}")
        return _DIRECTIVES[match[0]]

    translated = re.sub(r"'[^']*'|([A-Za-z])\1*|%", directive, value)
    used = re.findall("%(.)", translated.replace("%%", "").replace("%y", "%Y"))
    if "Y" not in used or len(set(used)) < len(used):
        raise ValueError("a pattern with a year, and no part twice")
    return translated


def stats_mode(value: str) -> tuple[str, int]:
    """One of none, counts, truncate(n), full."""
    match = re.fullmatch(r"none|counts|full|truncate\(([1-9]\d{0,8})\)", value.strip().lower())
    if not match:
        raise ValueError("one of none, counts, truncate(n), full")
    return match[0].partition("(")[0], int(match[1] or 0)


def file_prefix(value: str) -> str:
    """Letters, digits, - and _."""
    if not re.fullmatch(r"[\w-]*", value):
        raise ValueError("letters, digits, '-' and '_'")
    return value
