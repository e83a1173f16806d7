"""Types and column lists written as SQL, in Paimon's spelling or Spark's."""

import re
from dataclasses import replace
from typing import NoReturn

from storage_core.errors import InvalidInput, suggest
from storage_core.types.datatypes import BYTES, MAX_LENGTH, MAX_NESTING, STRING, Field, Type

_TOKEN = re.compile(r"`(?:[^`]|``)*`|\"(?:[^\"]|\"\")*\"|'(?:[^']|'')*'|-?\d+(?:\.\d+)?\b|\w+|\S")
_PLAIN = ("BOOLEAN", "TINYINT", "SMALLINT", "INT", "BIGINT", "FLOAT", "DOUBLE", "DATE", "VARIANT", "BLOB")
_OTHER = ("STRING", "BYTES", "DECIMAL", "CHAR", "VARCHAR", "BINARY", "VARBINARY", "TIME", "TIMESTAMP")
_NESTED = ("ARRAY", "MAP", "MULTISET", "ROW", "VECTOR")
_ALIASES = {
    "BOOL": "BOOLEAN",
    "BYTE": "TINYINT",
    "SHORT": "SMALLINT",
    "INTEGER": "INT",
    "LONG": "BIGINT",
    "REAL": "FLOAT",
    "DEC": "DECIMAL",
    "NUMERIC": "DECIMAL",
    "TEXT": "STRING",
    "STRUCT": "ROW",
    "TIMESTAMP_NTZ": "TIMESTAMP",
}


def parse_type(text: str) -> Type:
    """The type that text such as `MAP<STRING, DECIMAL(10, 2)>` spells."""
    parser = _Parser(text)
    kind = parser.type(0)
    parser.end()
    return kind


def parse_columns(text: str) -> tuple[Field, ...]:
    """The fields, not yet numbered, of `name TYPE [NOT NULL] [DEFAULT value] [COMMENT 'text'], ...`."""
    parser = _Parser(text)
    fields = parser.fields(0)
    parser.end()
    return fields


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = list(_TOKEN.finditer(text))
        self._at = 0

    def fields(self, depth: int) -> tuple[Field, ...]:
        fields = [self._field(depth)]
        while self._take(",") and self._peek():
            fields.append(self._field(depth))
        return tuple(fields)

    def type(self, depth: int) -> Type:
        if depth > MAX_NESTING:
            self._fail(f"types may nest at most {MAX_NESTING} deep")
        word = self._peek().upper()
        word = _ALIASES.get(word, word)
        if word not in (*_PLAIN, *_OTHER, *_NESTED, "TIMESTAMP_LTZ"):
            self._fail("expected a type", suggest(word, (*_PLAIN, *_OTHER, *_NESTED)))
        self._at += 1
        kind = self._nested(word, depth + 1) if word in _NESTED else self._scalar(word)
        if self._take("NOT", "NULL"):
            return replace(kind, nullable=False)
        self._take("NULL")
        return kind

    def end(self) -> None:
        if self._peek():
            self._fail("expected a comma or the end")

    def _field(self, depth: int) -> Field:
        token = self._peek()
        if not (re.fullmatch(r"\w+", token) or (len(token) > 2 and token[0] in '`"')):
            self._fail("expected a column name")
        self._at += 1
        self._take(":")
        field = Field(-1, _unquoted(token), self.type(depth))
        while True:
            if self._take("NOT", "NULL"):
                field = replace(field, type=replace(field.type, nullable=False))
            elif self._take("DEFAULT"):
                field = replace(field, default=None if self._take("NULL") else self._value())
            elif self._take("COMMENT") or self._peek().startswith("'"):
                field = replace(field, description=self._value())
            else:
                return field

    def _value(self) -> str:
        token = self._peek()
        if token.upper() in ("DATE", "TIME", "TIMESTAMP"):
            self._at += 1
            token = self._peek()
        if not re.fullmatch(r"'.*'|-?[\d.]+|true|false", token, re.DOTALL | re.IGNORECASE):
            self._fail("expected a number, TRUE, FALSE or 'quoted text'")
        self._at += 1
        return _unquoted(token)

    def _scalar(self, word: str) -> Type:
        match word:
            case "STRING" | "BYTES":
                return STRING if word == "STRING" else BYTES
            case "CHAR":
                return Type(word, size=self._size(1, MAX_LENGTH, default=1))
            case "VARCHAR" | "BINARY" | "VARBINARY":
                if self._peek() != "(":
                    return STRING if word == "VARCHAR" else BYTES
                return Type(word, size=self._size(1, MAX_LENGTH, default=1))
            case "DECIMAL":
                if not self._take("("):
                    return Type(word, size=10)
                precision = self._number(1, 38)
                scale = self._number(0, precision) if self._take(",") else 0
                self._expect(")")
                return Type(word, size=precision, scale=scale)
            case "TIME" | "TIMESTAMP" | "TIMESTAMP_LTZ":
                size = self._size(0, 9, default=0 if word == "TIME" else 6)
                if word == "TIMESTAMP" and self._take("WITH", "LOCAL", "TIME", "ZONE"):
                    return Type("TIMESTAMP_LTZ", size=size)
                self._take("WITHOUT", "TIME", "ZONE")
                return Type(word, size=size)
            case "DOUBLE":
                self._take("PRECISION")
        return Type(word)

    def _nested(self, word: str, depth: int) -> Type:
        closer = ")" if word == "ROW" and self._take("(") else ">"
        if closer == ">":
            self._expect("<")
        if word == "ROW":
            kind = Type(word, fields=self.fields(depth))
        else:
            kind = Type(word, items=(self.type(depth),))
        if word == "MAP":
            self._expect(",")
            kind = replace(kind, items=(*kind.items, self.type(depth)))
        elif word == "VECTOR":
            self._expect(",")
            kind = replace(kind, size=self._number(1, MAX_LENGTH))
        self._expect(closer)
        return kind

    def _size(self, low: int, high: int, *, default: int) -> int:
        if not self._take("("):
            return default
        size = self._number(low, high)
        self._expect(")")
        return size

    def _number(self, low: int, high: int) -> int:
        token = self._peek()
        if not (token.isdecimal() and len(token) <= 10 and low <= int(token) <= high):
            self._fail(f"expected a number from {low} to {high}")
        self._at += 1
        return int(token)

    def _peek(self, ahead: int = 0) -> str:
        at = self._at + ahead
        return self._tokens[at].group() if at < len(self._tokens) else ""

    def _take(self, *words: str) -> bool:
        found = all(self._peek(i).upper() == word for i, word in enumerate(words))
        self._at += len(words) * found
        return found

    def _expect(self, word: str) -> None:
        if not self._take(word):
            self._fail(f"expected {word!r}")

    def _fail(self, problem: str, advice: str = "") -> NoReturn:
        start = self._tokens[self._at].start() if self._peek() else len(self._text)
        found = repr(self._peek()[:40]) if self._peek() else "the end"
        before = self._text[max(start - 40, 0) : start].strip()
        raise InvalidInput(f"{problem}, but found {found} after {before!r}. {advice}".rstrip())


def _unquoted(token: str) -> str:
    return token[1:-1].replace(token[0] * 2, token[0]) if token[0] in "`\"'" else token
