"""MySQL's SQL as tokens. A server has run the statement, so its syntax is not checked."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

ANSI_QUOTES, NO_BACKSLASH_ESCAPES, STRICT = 1 << 2, 1 << 20, 3 << 21  # bits of sql_mode

_ESCAPES = {"0": "\0", "b": "\b", "n": "\n", "r": "\r", "t": "\t", "Z": "\x1a", "%": r"\%", "_": r"\_"}


class Token(NamedTuple):
    """`word` is upper case, and empty for anything quoted. Parentheses are one token, with `inside`."""

    text: str
    word: str
    inside: Sequence["Token"] = ()


@cache
def _pattern(escaping: str) -> re.Pattern[str]:
    quoted = [
        rf"{mark}(?:[^{mark}\\]|\\.|{mark}{mark})*+(?:{mark}|\\?\Z)"
        if mark in escaping
        else rf"(?:{mark}[^{mark}]*{mark})++"
        for mark in "`'\""
    ]
    # The server runs what stands in /*!80016 ... */, and logs it as a plain comment if it did not.
    skipped = r"/\*!(?:\d{5,6})?|\*/(?!\*)|/\*.*?(?:\*/|\Z)|(?:#|--(?=[\0- ]))[^\n]*|[\0- ;]"
    return re.compile(rf"{skipped}|({'|'.join(quoted)})|([\w$\x80-\U0010ffff]+|.)", re.DOTALL)


def tokens(sql: str, mode: int = 0) -> list[Token]:
    """The tokens of a statement that ran with this sql_mode."""
    escaping = "" if mode & NO_BACKSLASH_ESCAPES else "'" if mode & ANSI_QUOTES else "'\""
    levels: list[list[Token]] = [[]]
    for quoted, bare in _pattern(escaping).findall(sql):
        if quoted:
            levels[-1].append(Token(_unquoted(quoted, escaping), ""))
        elif bare == "(":
            levels.append([])
            levels[-2].append(Token("", "(", levels[-1]))
        elif bare == ")" and len(levels) > 1:
            levels.pop()
        elif bare:
            levels[-1].append(Token(bare, bare.upper()))
    return levels[0]


def _unquoted(text: str, escaping: str) -> str:
    mark = text[0]
    if mark not in escaping:
        return text[1:-1].replace(mark * 2, mark)
    return re.sub(
        rf"\\(.)|{mark}{mark}", lambda it: _ESCAPES.get(it[1], it[1] or mark), text[1:-1], flags=re.DOTALL
    )


def split(sequence: Sequence[Token]) -> list[list[Token]]:
    """The parts between commas."""
    return [list(part) for comma, part in groupby(sequence, lambda token: token.word == ",") if not comma]


def quoted(*names: str) -> str:
    """A name, perhaps qualified, for use in SQL."""
    return ".".join("`" + name.replace("`", "``") + "`" for name in names if name)
