"""Reading a JSON file whose rows are objects: one a line, one after another, or in one array."""

import json
import re
from contextlib import suppress
from typing import NoReturn

import msgspec

from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.lines import MAX_ROW_BYTES, count
from storage_core.errors import InvalidInput

_SPACE = re.compile(r"\s*")
# Python writes floats that JSON lacks without quotes.
_BARE = re.compile(r'("(?:[^"\\]++|\\.)*+")|(NaN|-?Infinity)')
_SCAN = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode
# For each state, what may come next, and the state after it.
_GRAMMAR = {
    "start": {"[": "opened", "{": "rows"},
    "rows": {"{": "rows"},
    "opened": {"{": "member", "]": "closed"},
    "member": {",": "opened", "]": "closed"},
    "closed": {},
}


class Scanner:
    """Finds the rows in a file, a chunk of UTF-8 at a time. They stay text, so numbers keep every digit."""

    def __init__(self, name: str) -> None:
        self._name, self._state, self._rest, self._line = name, "start", "", 1

    def rows(self, more: bytes, *, last: bool) -> tuple[list[bytes], list[int]]:
        """The objects that end in this text, each valid and on one line, and the lines where they began."""
        text = self._rest + more.decode()
        found = self._by_lines(text + "\n" if last and not text.endswith("\n") else text)
        found = found or self._by_values(text, last=last)
        if last and self._state in ("opened", "member"):
            self._fail(self._line, "the file ends within its array. It may have been cut short")
        if len(self._rest) > MAX_ROW_BYTES:
            self._fail(self._line, f"a row may have at most {MAX_ROW_BYTES >> 20} MiB")
        return found

    def _by_lines(self, text: str) -> tuple[list[bytes], list[int]] | None:
        """The quick way, if each line is an object."""
        *lines, rest = text.encode().split(b"\n")
        if lines and self._state in ("start", "rows") and all(line[:1] == b"{" for line in lines):
            with suppress(ValueError, RecursionError):
                objects = [msgspec.json.format(line, indent=-1) for line in lines]
                numbers = list(range(self._line, self._line + len(lines)))
                self._state, self._rest, self._line = "rows", rest.decode(), self._line + len(lines)
                return objects, numbers
        return None

    def _by_values(self, text: str, *, last: bool) -> tuple[list[bytes], list[int]]:
        objects, lines, at, counted = [], [], 0, 0
        while True:
            at = space.end() if (space := _SPACE.match(text, at)) else at
            self._line, counted = self._line + count(text[counted:at].encode()), at
            if at == len(text):
                break
            if (state := _GRAMMAR[self._state].get(text[at])) is None:
                wanted = " or ".join(map(repr, _GRAMMAR[self._state])) or "nothing more"
                self._fail(
                    self._line,
                    f"expected {wanted}, but found {text[at : at + 20].splitlines()[0]!r}. "
                    "Each row is a JSON object: one a line, or all in one array",
                )
            end = self._end(text, at, last=last) if text[at] == "{" else at + 1
            if end is None:
                break
            if text[at] == "{":
                objects.append(self._compact(text[at:end]))
                lines.append(self._line)
            self._state, at = state, end
        self._rest = text[at:]
        return objects, lines

    def _end(self, text: str, start: int, *, last: bool) -> int | None:
        """Where an object ends, or None if more text is needed."""
        try:
            return _SCAN(text, start)[1]
        except RecursionError:
            self._fail(self._line, f"JSON may nest at most {tk.MAX_DEPTH} deep")
        except json.JSONDecodeError as error:
            # A cut number, word or escape is reported where it begins.
            if not last and (error.msg.startswith("Unterminated") or error.pos > len(text) - 16):
                return None
            problem = error.msg.removesuffix(" at").removesuffix(" starting")
            self._fail(
                self._line + count(text[start : error.pos].encode()), f"this is not valid JSON: {problem}"
            )

    def _compact(self, text: str) -> bytes:
        with suppress(ValueError):
            return msgspec.json.format(text.encode(), indent=-1)
        try:
            return msgspec.json.format(_BARE.sub(lambda it: it[1] or f'"{it[2]}"', text).encode(), indent=-1)
        except ValueError as error:
            self._fail(self._line, str(error))

    def _fail(self, line: int, reason: str) -> NoReturn:
        raise InvalidInput(f"{self._name}, line {line}: {reason}.") from None
