"""The bearer token that a server and its clients share."""

import os
import re
from pathlib import Path

from storage_core.errors import InvalidInput

TOKEN, READ_TOKEN = "LAKEHOUSE_TOKEN", "LAKEHOUSE_READ_TOKEN"
_LONGEST = 1024


def find_token(file: str | os.PathLike[str] | None = None, variable: str = TOKEN) -> str | None:
    """The token in a file, by default that of the environment."""
    if file is None:
        text, file = os.environ.get(variable), os.environ.get(f"{variable}_FILE") or None
        if text and file:
            raise InvalidInput(f"Both {variable} and {variable}_FILE are set. Unset one.")
        if file is None:
            return check_token(text.strip(), variable) if text else None
    try:
        with Path(file).open(encoding="ascii", errors="replace") as source:
            return check_token(source.read(2 * _LONGEST).strip(), "The token file")
    except OSError as error:  # the path goes unsaid, as it may be a token given in the wrong place
        raise InvalidInput(f"The token file cannot be read: {error.strerror}.") from None


def check_token(token: object, source: str) -> str:
    """A token that fits in an HTTP header. The error does not show it."""
    if not isinstance(token, str) or not re.fullmatch(rf"[!-~]{{1,{_LONGEST}}}", token):
        raise InvalidInput(f"{source} must hold 1 to {_LONGEST} ASCII characters, with no space among them.")
    return token
