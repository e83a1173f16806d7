"""Column definitions, read and written."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from lakehouse_assets.sql.cursor import Cursor, as_text
from lakehouse_assets.sql.tokens import Tokens, string_value, top_level
from storage_core.errors import InvalidInput, Unsupported
from storage_core.expr.sql_text import identifier, literal
from storage_core.types.datatypes import Field, Type
from storage_core.types.parser import parse_type

_AFTER_TYPE = ("NOT NULL", "NULL", "DEFAULT", "COMMENT", "PRIMARY KEY", "FIRST", "AFTER")
_COMPUTED = "Add a plain column, and compute it in the statement that writes the table."
_FOREIGN = {
    "AS": f"a table has no computed columns. {_COMPUTED}",
    "GENERATED": f"a table has no generated columns. {_COMPUTED}",
    "METADATA": "a table has no metadata columns. Query `table$audit_log` or `table$files`.",
    "UNIQUE": "only the primary key is unique.",
    "REFERENCES": "a table has no foreign keys.",
    "CHECK": "a table has no CHECK constraints. Give its asset `checks`.",
}


@dataclass(frozen=True)
class ColumnDefinition:
    """A field, which is not yet numbered and may be named by a path, and whether it is the primary key."""

    field: Field
    is_key: bool = False


def definitions(tokens: Tokens) -> Iterator[Tokens]:
    """A list of definitions, cut at the commas that are neither in parentheses nor in <>."""
    start = depth = 0
    for at, token in top_level(tokens):
        depth += (token.key == "<") - (token.key == ">")
        if token.key == "," and depth <= 0:
            yield tokens[start:at]
            start = at + 1
    if tokens[start:]:
        yield tokens[start:]


def read_column(cursor: Cursor) -> ColumnDefinition:
    """name TYPE [NOT NULL] [DEFAULT value] [COMMENT 'text'] [PRIMARY KEY], in any order."""
    name = ".".join(cursor.name("a column"))
    field, is_key = Field(-1, name, read_type(cursor, name)), False
    while word := cursor.take(*_AFTER_TYPE[:5]):
        if word == "NOT NULL":
            field = replace(field, type=replace(field.type, nullable=False))
        elif word == "DEFAULT":
            value = cursor.value()
            field = replace(field, default=None if value is None else as_text(value))
        elif word == "COMMENT":
            field = replace(field, description=cursor.string())
        elif word == "PRIMARY KEY":
            is_key = True
            cursor.take("NOT ENFORCED")
    _refuse_foreign(cursor, name)
    return ColumnDefinition(field, is_key)


def read_type(cursor: Cursor, column: str) -> Type:
    """A bare TIMESTAMP is an instant, as in Spark. With a precision it has no zone, as in Flink."""
    _refuse_foreign(cursor, column)
    place, depth, words = cursor.peek().place, 0, []
    while not cursor.done and (depth or not cursor.sees(*_AFTER_TYPE, *_FOREIGN)):
        token = cursor.next()
        depth += (token.key in ("<", "(")) - (token.key in (">", ")"))
        is_member = cursor.peek(-2).key in ("<", ",", "(") and cursor.peek().key not in (">", ",", "NOT")
        if token.key == "TIMESTAMP" and not (is_member or cursor.sees("(", "WITH", "WITHOUT")):
            words.append("TIMESTAMP_LTZ")
        elif token.kind == "string":
            words.append(core_text(string_value(token)))
        else:
            words.append(token.text.replace(":", ": ") if token.kind == "marker" else token.text)
    try:
        return parse_type(" ".join(words))
    except InvalidInput as error:
        raise InvalidInput(f"the type of {column!r}{place}: {error}") from None


def core_text(text: str) -> str:
    """Text as the core's parser of columns wants it quoted."""
    return "'" + text.replace("'", "''") + "'"


def spell_type(kind: Type, *, quote: bool = False) -> str:
    """A type as CREATE TABLE reads it back, or with `quote` as the core's parser does."""

    def member(field: Field) -> str:
        text = field.description
        comment = f" COMMENT {(core_text if quote else literal)(text)}" if text else ""
        return f"{identifier(field.name)} {spell_type(field.type, quote=quote)}{comment}"

    items = [spell_type(item, quote=quote) for item in kind.items]
    if not kind.nested:
        return str(kind)
    inside = (
        map(member, kind.fields)
        if kind.kind == "ROW"
        else [*items, *[str(kind.size)] * (kind.kind == "VECTOR")]
    )
    name = "STRUCT" if kind.kind == "ROW" else kind.kind
    return f"{name}<{', '.join(inside)}>{'' if kind.nullable else ' NOT NULL'}"


def _refuse_foreign(cursor: Cursor, column: str) -> None:
    if word := cursor.sees(*_FOREIGN):
        raise Unsupported(f"column {column!r}{cursor.peek().place}: {_FOREIGN[word]}")
