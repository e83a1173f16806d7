"""SQL as tokens that remember how they were written.

Spark is given the user's own text, with only table names and parameters replaced. A statement that went
through a syntax tree and back could mean something else.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from storage_core.errors import InvalidInput
from storage_core.expr.sql_text import identifier

MAX_LENGTH = 16 << 20
MAX_NESTING = 100

Kind = Literal["word", "quoted", "string", "binary", "number", "hint", "marker", "value", "symbol"]

_TOKEN = re.compile(
    r"""(?P<space>[\s\ufeff]+|--(?:\\\n|[^\r\n])*+)
    |(?P<hint>/\*\+.*?\*/)
    |(?P<comment>/\*)
    |(?P<binary>[xX]'[^']*+')
    |(?P<string>[rR]'[^']*+'|[rR]"[^"]*+"|'(?:[^'\\]|\\.|'')*+'|"(?:[^"\\]|\\.|"")*+")
    |(?P<quoted>`(?:[^`]|``)*+`)
    |(?P<number>(?:\d++\.?\d*+|(?<![\w`)\]])\.\d++)(?:[eE][+-]?\d++)?(?i:BD|[LSYDF])?(?![\w$]))
    |(?P<word>\w[\w$]*+)
    |(?P<marker>\?|(?<![\w`)\]:]):[^\W\d]\w*+)
    |(?P<symbol>::|=>|.)""",
    re.VERBOSE | re.DOTALL,
)
_COMMENT_EDGE = re.compile(r"/\*(?!\+)|\*/")
_ESCAPE = r"\\(u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[01][0-7]{2}|.)"
_ESCAPED = {"0": "\0", "b": "\b", "n": "\n", "r": "\r", "t": "\t", "Z": "\x1a", "%": "\\%", "_": "\\_"}
_CLOSERS = {"(": ")", "[": "]"}


@dataclass(frozen=True, slots=True)
class Token:
    """`key` is a word in upper case or a symbol, and otherwise empty. `value` is a bound parameter's."""

    kind: Kind
    text: str
    key: str = ""
    lead: str = " "
    line: int = 0
    column: int = 0
    value: Any = None

    @property
    def name(self) -> str | None:
        """What the token says if it can be a name."""
        if self.kind == "quoted":
            return self.text[1:-1].replace("``", "`")
        return self.text if self.kind == "word" else None

    @property
    def place(self) -> str:
        """Where the token stands, to go into a message."""
        return f" (line {self.line}, column {self.column})" if self.line else ""


Tokens = Sequence[Token]


def lex(text: str) -> list[Token]:
    """The tokens of a script. Comments become white space."""
    if not isinstance(text, str) or len(text) > MAX_LENGTH:
        raise InvalidInput("SQL is text of up to 16 MiB. Load larger data with `write`.")
    tokens: list[Token] = []
    at, line, line_start, lead = 0, 1, 0, ""
    while found := _TOKEN.match(text, at):
        kind: Any = found.lastgroup
        end = _comment_end(text, at, line) if kind == "comment" else found.end()
        if kind in ("space", "comment"):
            lead += found[0].replace("\r", "") if found[0].isspace() else " "
        else:
            key = found[0].upper() if kind in ("word", "symbol") else ""
            tokens.append(Token(kind, found[0], key, lead, line, at - line_start + 1))
            lead = ""
            if key in ("'", '"', "`"):
                raise InvalidInput(f"the quote {key}{tokens[-1].place} is never closed.")
        if breaks := text.count("\n", at, end):
            line, line_start = line + breaks, text.rindex("\n", at, end) + 1
        at = end
    return tokens


def statements(tokens: Tokens) -> list[list[Token]]:
    """A script cut at its semicolons. Brackets are checked here, so that nothing later has to."""
    found: list[list[Token]] = [[]]
    unclosed: list[Token] = []
    for token in tokens:
        if token.key == ";" and unclosed:
            break
        if token.key == ";":
            found.append([])
            continue
        found[-1].append(token)
        if token.key in _CLOSERS:
            unclosed.append(token)
            if len(unclosed) > MAX_NESTING:
                raise InvalidInput(f"brackets nest more than {MAX_NESTING} deep{token.place}. Use WITH.")
        elif token.key in (")", "]") and (not unclosed or _CLOSERS[unclosed.pop().key] != token.key):
            raise InvalidInput(f"the {token.key!r}{token.place} closes nothing.")
    if unclosed:
        raise InvalidInput(f"the {unclosed[-1].key!r}{unclosed[-1].place} is never closed.")
    return [statement for statement in found if statement]


def render(tokens: Iterable[Token]) -> str:
    """The tokens as text."""
    return "".join(token.lead + token.text for token in tokens).strip()


def compose(template: str, *parts: Tokens) -> list[Token]:
    """Our own SQL, with the user's tokens in place of each `?`."""
    tokens: list[Token] = []
    remaining = iter(parts)
    for token in lex(template):
        tokens += _spaced(next(remaining)) if token.kind == "marker" else [replace(token, line=0)]
    return _spaced(tokens)


def joined(parts: Iterable[Tokens], separator: str) -> list[Token]:
    """The parts with our own SQL between them."""
    between = compose(separator)
    return [token for at, part in enumerate(parts) for token in (*(between if at else ()), *_spaced(part))]


def quoted(name: str) -> Token:
    """A name, whatever it holds."""
    return Token("quoted", identifier(name))


def top_level(tokens: Tokens) -> Iterator[tuple[int, Token]]:
    """The tokens outside all brackets, with their positions. The outermost brackets are among them."""
    depth = 0
    for at, token in enumerate(tokens):
        depth -= token.key in (")", "]")
        if not depth:
            yield at, token
        depth += token.key in _CLOSERS


def split(tokens: Tokens, key: str = ",") -> list[Tokens]:
    """The parts between the separators that stand outside all brackets."""
    cuts = [-1, *(at for at, token in top_level(tokens) if token.key == key), len(tokens)]
    return [tokens[cuts[i] + 1 : cuts[i + 1]] for i in range(len(cuts) - 1)] if tokens else []


def conjuncts(tokens: Tokens) -> list[Tokens]:
    """Conditions that must all hold for this one to."""
    outer = list(top_level(tokens))
    if [token.key for _, token in outer] == ["(", ")"] and tokens[1].key not in ("SELECT", "WITH"):
        return conjuncts(tokens[1:-1])
    if any(token.key in ("OR", "CASE") for _, token in outer):
        return [tokens]
    parts: list[Tokens] = []
    start, between = 0, False
    for at, token in outer:
        if token.key == "AND" and not between:
            parts.append(tokens[start:at])
            start = at + 1
        between = token.key == "BETWEEN" or (between and token.key != "AND")
    return [*parts, tokens[start:]] if tokens else []


def dotted(tokens: Tokens) -> list[str] | None:
    """The parts of a name such as `t.a`, if that is all that the tokens are."""
    names = [token.name for token in tokens[::2]]
    if len(tokens) % 2 and all(names) and all(token.key == "." for token in tokens[1::2]):
        return [name for name in names if name]
    return None


def string_value(token: Token) -> str:
    """What a string literal says, by Spark's rules."""
    if token.text[0] in "rR":
        return token.text[2:-1]

    def unescaped(found: re.Match[str]) -> str:
        code = found[1]
        if code is None:
            return token.text[0]
        if len(code) == 1:
            return _ESCAPED.get(code, code)
        return chr(int(code[1:], 16) if code[0] in "uU" else int(code, 8))

    text = re.sub(f"{_ESCAPE}|{token.text[0] * 2}", unescaped, token.text[1:-1], flags=re.DOTALL)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _spaced(tokens: Tokens) -> list[Token]:
    return [replace(token, lead=token.lead or " ") for token in tokens[:1]] + list(tokens[1:])


def _comment_end(text: str, start: int, line: int) -> int:
    depth = 1
    for edge in _COMMENT_EDGE.finditer(text, start + 2):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    raise InvalidInput(f"the comment that begins on line {line} is never closed.")
