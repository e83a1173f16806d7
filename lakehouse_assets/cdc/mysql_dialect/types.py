"""MySQL's column types, and the type that holds each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lakehouse_assets.cdc.changes import unfit
from lakehouse_assets.cdc.mysql_dialect.tokens import Token, tokens
from storage_core.types.datatypes import BYTES, INTEGERS, STRING, Type, widens

MAX_DIGITS = 38

Kind = Literal[
    "integer", "decimal", "float", "double", "bit", "year", "date", "datetime", "timestamp", "time",
    "text", "bytes", "enum", "set", "json", "vector",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class MySQLColumn:
    """A column, as MySQL defines it.

    `size` is an integer's bytes, a BIT's bits, a decimal's digits, a time's fraction digits, or the length to
    which a CHAR or BINARY is padded.
    """

    name: str
    kind: Kind
    size: int = 0
    scale: int = 0
    unsigned: bool = False
    labels: tuple[str, ...] = ()

    @property
    def type(self) -> Type:
        """The type of its values in a table."""
        match self.kind:
            case "integer":
                bits = 8 * self.size + self.unsigned
                fitting = [name for at, name in enumerate(INTEGERS) if bits <= 8 << at]
                return Type(fitting[0]) if fitting else Type("DECIMAL", size=20)
            case "bit" if self.size >= 64:
                return Type("DECIMAL", size=20)
            case "bit":
                return Type("BOOLEAN" if self.size == 1 else "BIGINT")
            case "decimal":
                return unfit.decimal_type(self.size, self.scale)
            case "datetime":
                return Type("TIMESTAMP", size=self.size)
            case "timestamp":
                return Type("TIMESTAMP_LTZ", size=self.size)
        return _PLAIN.get(self.kind, STRING)

    @property
    def is_wide(self) -> bool:
        """Whether it is a decimal with more digits than a table's can have."""
        return self.kind == "decimal" and self.size > MAX_DIGITS

    @property
    def spelling(self) -> str:
        """Its type in MySQL's words, from which `column_of` makes it again."""
        match self.kind:
            case "integer":
                word = next(word for word, size in _INTEGER_BYTES.items() if size == self.size)
                return word + " unsigned" * self.unsigned
            case "decimal":
                return f"decimal({self.size},{self.scale})"
            case "text":
                return "char" if self.size else "text"
            case "bytes":
                return f"binary({self.size})" if self.size else "blob"
            case "enum" | "set":
                escaped = (label.replace("\\", "\\\\").replace("'", "''") for label in self.labels)
                return self.kind + "('" + "','".join(escaped) + "')"
        return f"{self.kind}({self.size})" if self.size else self.kind

    def survives(self, new: "MySQLColumn", *, strict: bool) -> bool:
        """Whether ALTER TABLE leaves every value as it is. In strict mode it fails rather than cut one."""
        if self.kind in ("text", "enum", "set") and new.kind == "text":
            return strict and (bool(self.size) or not new.size)
        if self.kind != new.kind:
            return new.kind in ("decimal", "double") and widens(self.type, new.type)
        match self.kind:
            case "integer":
                return strict or (self.unsigned == new.unsigned and self.size <= new.size)
            case "decimal" if self.size <= MAX_DIGITS >= new.size:
                return new.scale >= self.scale and (strict or widens(self.type, new.type))
            case "datetime" | "timestamp":
                return new.size >= self.size
            case "enum":
                return set(self.labels) <= set(new.labels)
            case "set":
                return self.labels == new.labels[: len(self.labels)]
            case "bytes":
                return strict and new.size in (0, self.size)
        return (self.size, self.scale) == (new.size, new.scale)


_PLAIN = {
    "float": Type("FLOAT"),
    "double": Type("DOUBLE"),
    "year": Type("SMALLINT"),
    "date": Type("DATE"),
    "bytes": BYTES,
    "vector": Type("ARRAY", items=(Type("FLOAT"),)),
}
_INTEGER_BYTES = {
    "tinyint": 1, "smallint": 2, "mediumint": 3, "int": 4, "bigint": 8, "integer": 4, "bool": 1, "boolean": 1,
}  # fmt: skip
_SPELLINGS: dict[Kind, str] = {
    "decimal": "decimal numeric dec fixed",
    "double": "double real",
    "text": "char varchar tinytext text mediumtext longtext",
    "bytes": "binary varbinary tinyblob blob mediumblob longblob geometry point linestring polygon "
    "multipoint multilinestring multipolygon geomcollection geometrycollection",
    **{kind: kind for kind in ("float", "bit", "year", "date", "datetime", "timestamp", "time")},
    **{kind: kind for kind in ("enum", "set", "json", "vector")},
}
_KINDS = {spelling: kind for kind, spellings in _SPELLINGS.items() for spelling in spellings.split()}


def column_of(name: str, definition: str | Sequence[Token]) -> MySQLColumn | None:
    """The column that has a type such as `decimal(10,2) unsigned`, or None if we do not know the type."""
    first, *rest = (tokens(definition) if isinstance(definition, str) else definition) or [Token("", "")]
    arguments = [token.text for token in rest[0].inside if token.word != ","] if rest else []
    size, scale = [*(int(text) for text in arguments if text.isdecimal()), 0, 0][:2]
    word, words = first.word.lower(), [token.word for token in rest]
    if word == "serial":
        return MySQLColumn(name, "integer", 8, unsigned=True)
    if word in _INTEGER_BYTES:
        return MySQLColumn(
            name, "integer", _INTEGER_BYTES[word], unsigned="UNSIGNED" in words or "ZEROFILL" in words
        )
    match kind := _KINDS.get(word):
        case None:
            return None
        case "decimal":
            return MySQLColumn(name, kind, size or 10, scale)
        case "enum" | "set":
            return MySQLColumn(name, kind, labels=tuple(arguments))
        case "datetime" | "timestamp" | "time":
            return MySQLColumn(name, kind, size)
        case "float" if size > 24 and len(arguments) == 1:
            return MySQLColumn(name, "double")
    return MySQLColumn(
        name, kind, (size or 1) * (word in ("bit", "char", "binary") and "VARYING" not in words)
    )
