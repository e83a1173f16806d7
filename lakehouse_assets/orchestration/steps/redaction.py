"""Keeping the values of rows out of the messages that Dagster stores."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from lakehouse_assets.orchestration.resource import Lakehouse
from storage_core import LakehouseError

_HIDDEN = "<value>"
_ADVICE = "To see the value, set `preview_rows` on the Lakehouse resource."

# JSON text, which may be cut short, or one word.
_JSON = r'(?:"(?:[^"\\\n]|\\.){0,80}"|[\[{].{0,79}[\]}]|["\[{].{56}\.\.\.|[-+]?\d\S*)'
# What comes before a value in a message, and the value.
_VALUES = [
    re.compile(f"({before}){value}")
    for before, value in (
        (r"computed column '[^']*' = [^\n]*?: ", r"[^\n]*?(?=\. [A-Z]|\.?$)"),
        (r"(?:column|field) '[^\n]*?': ", _JSON),
        (r"cannot hold its value ", r"(?s:.{0,80})(?=\. Change that row)"),
        (r"which cannot hold (?!every |its value )", rf"(?:{_JSON}(?=\.)|[^\n]{{80}}(?=\. ))"),
        (r"(?: given| cannot hold| does not fit VARIANT) \(", r"[^\n]*(?=\))"),
        (r"its query gives \d+ rows for (?!one value)", r"(?s:.*)(?=, which is its primary)"),
        (r"the key (?=\S+ ?=|[{(])", r"[^\n]*?(?= lives in | is | has )"),
        (r"several rows of [^\n]*? have ", r"(?s:.*)(?=, so one would replace)"),
        (r"holds values like ", r"[^\n]*(?=, but the partitions)"),
        (r"The value ", r"(?s:.*?)(?= of the type )"),  # Spark's casts
    )
]


def redacted(lakehouse: Lakehouse, text: str) -> str:
    """A message without the values that it quotes, unless previews are asked for."""
    if lakehouse.preview_rows:
        return text
    shown = text
    for pattern in _VALUES:
        shown = pattern.sub(rf"\1{_HIDDEN}", shown)
    return text if shown == text or _ADVICE in text else f"{shown} {_ADVICE}"


@contextmanager
def redacting(lakehouse: Lakehouse) -> Iterator[None]:
    """The same for our errors. Dagster would also store their causes, which may quote whole rows."""
    try:
        yield
    except LakehouseError as error:
        notes = getattr(error, "__notes__", [])
        told, shown = [str(error), *notes], [redacted(lakehouse, text) for text in (str(error), *notes)]
        if shown == told:
            raise
        error.args, error.__notes__ = (shown[0],), shown[1:]
        raise error from None
