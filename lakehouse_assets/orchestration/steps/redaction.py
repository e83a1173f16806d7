"""Keeping the values of rows out of the messages that Dagster stores.

A message about a row, and a library's failure to convert something, lose all that they quote but names, so a
new wording leaks nothing. In other messages, what is quoted is mostly a remedy, and values go by pattern.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from lakehouse_assets.orchestration.resource import Lakehouse
from storage_core import InvalidInput

_HIDDEN = "<value>"
_ADVICE = "To see the value, set `preview_rows` on the Lakehouse resource."
_LONGEST_CHAIN = 20

# JSON text, which may be cut short, or one word.
_JSON = r'(?:"(?:[^"\\\n]|\\.){0,80}"|[\[{].{0,79}[\]}]|["\[{].{56}\.\.\.|[-+]?\d\S*)'
# What comes before a value in a message, and the value.
_VALUES = [
    re.compile(f"({before}){value}")
    for before, value in (
        (r"computed column '[^']*' = [^\n]*?: ", r"(?:'(?s:.*)'(?= as a)|[^\n])*?(?=\. [A-Z]|\.?$)"),
        (r"""(?:column|field) ['"][^\n]*?['"]: """, _JSON),
        (r"cannot hold its value ", r"(?s:.{0,80})(?=\. Change that row)"),
        (r"which cannot hold (?!every |its value )", rf"(?:{_JSON}(?=\.)|[^\n]{{80}}(?=\. ))"),
        (r"(?: given| cannot hold| does not fit VARIANT) \(", r"[^\n]*(?=\))"),
        (r"its query gives \d+ rows for (?!one value)", r"(?s:.*)(?=, which is its primary)"),
        (r"the key (?=\S+ ?=|[{(])", r"[^\n]*?(?= lives in | is | has )"),
        (r"several rows of [^\n]*? have ", r"(?s:.*)(?=, so one would replace)"),
        (r"holds values like ", r"[^\n]*(?=, but the partitions)"),
        (r"became a STRING, since ", _JSON),
        (
            r"rows belong to the partition |rows lie outside, the first in ",
            r"(?s:.*?)(?=, which the|\. Nothing)",
        ),
        (r"the row lacks the key column [^\n]*? Known: ", r"[^\n]*(?=\.)"),  # a row, if the header is missing
        (r"(?:Integer|Float) value ", r"\S+"),  # Arrow's casts
        (r"unable to parse: ", r"[^\n]*"),  # pandas's
        (r"The value ", r"(?s:.*?)(?= of the type )"),  # Spark's casts
    )
]
# Where a message begins to speak of one row, or passes on what a library has said of it.
_ABOUT_A_ROW = re.compile(
    r"\b(?:line|offset|row) \d+[:,]|'_row_kind' holds|turned into Arrow:|columns of one type each:"
)
_QUOTED = re.compile(
    r"""(?P<name>\b(?:[Cc]olumn|field|option|table|mean) )?(?<!\w)"""
    r"""(?:"(?:[^"\\]|\\.)*(?:"|$)|'(?:[^'\\]|\\.|'(?=\w))*(?:'|$))""",
    re.DOTALL,
)
_LONGEST_CODE = 4  # characters with their quotes, as in the list of operations "c", "u" and "d"


def redacted(lakehouse: Lakehouse, text: str, *, about_a_row: bool = False) -> str:
    """A message without the values that it quotes, unless previews are asked for."""
    if lakehouse.preview_rows:
        return text
    shown = text
    for pattern in _VALUES:
        shown = pattern.sub(rf"\1{_HIDDEN}", shown)
    place = None if about_a_row else _ABOUT_A_ROW.search(shown)
    if about_a_row or place:
        start = place.end() if place else 0
        shown = shown[:start] + _QUOTED.sub(_unless_harmless, shown[start:])
    return shown if shown == text or _ADVICE in text else f"{shown} {_ADVICE}"


def _unless_harmless(quoted: re.Match[str]) -> str:
    return quoted[0] if quoted["name"] or len(quoted[0]) <= _LONGEST_CODE else _HIDDEN


@contextmanager
def redacting(lakehouse: Lakehouse) -> Iterator[None]:
    """The same for errors. Dagster would also store their causes, which may quote whole rows."""
    try:
        yield
    except Exception as error:
        if lakehouse.preview_rows:
            raise
        link: BaseException | None = error
        for _ in range(_LONGEST_CHAIN):
            if link is None:
                raise
            if isinstance(link, InvalidInput) or _shown(lakehouse, link) != _told(link):
                break
            link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
        message, *notes = _shown(lakehouse, error)
        if message != str(error):
            error.args = (message,)
        if str(error) != message:  # Spark's errors do not take their text from their arguments.
            stand_in = RuntimeError(f"{type(error).__name__}: {message}")
            raise stand_in.with_traceback(error.__traceback__) from None
        error.__notes__ = notes
        raise error from None


def _told(error: BaseException) -> list[str]:
    return [str(error), *getattr(error, "__notes__", [])]


def _shown(lakehouse: Lakehouse, error: BaseException) -> list[str]:
    """Python, Arrow and pandas raise a ValueError for what they cannot convert."""
    return [redacted(lakehouse, text, about_a_row=isinstance(error, ValueError)) for text in _told(error)]
