"""What a DDL statement of MySQL or MariaDB says. What that means for a table is the caller's to decide."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from lakehouse_assets.cdc.mysql_dialect.tokens import Token, split

TableName = tuple[str, str]  # the database is empty unless the statement names it
COMPUTED = frozenset(["AS", "AUTO_INCREMENT", "SERIAL"])  # words of a column whose values the server makes

_NOT_COLUMNS = {
    "CHECK", "CONSTRAINT", "FOREIGN", "FULLTEXT", "INDEX", "KEY", "PARTITION", "SPATIAL", "UNIQUE",
}  # fmt: skip
_BEFORE_TABLE = {"ONLINE", "IGNORE"}
_MODIFIERS = {"LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "IGNORE", "INTO", "TABLE", "TO", "IF", "EXISTS"}


class Clause(NamedTuple):
    """One change in an ALTER TABLE. All of a statement's clauses name columns as they were before it.

    "index" stands for indexes, constraints and new partitions. `definition` is a column's, from its type on.
    """

    action: Literal[
        "add column", "drop column", "change column", "rename column", "rename table", "primary key",
        "remove partition", "index", "other",
    ]  # fmt: skip
    tokens: Sequence[Token]
    name: str = ""
    new_name: str = ""
    definition: Sequence[Token] = ()

    @property
    def fills_old_rows(self) -> bool:
        """Whether it adds a column that has values in the rows that are already there."""
        words = [token.word for token in self.definition]
        pairs = set(pairwise(words))
        return self.action == "add column" and bool(
            COMPUTED & set(words)
            or ("NOT", "NULL") in pairs
            or ("DEFAULT" in words and ("DEFAULT", "NULL") not in pairs)
            or (words[:1] == ["TIMESTAMP"] and "NULL" not in words)  # on some servers that implies a default
            or any(word == "KEY" and before != "UNIQUE" for before, word in pairs)
        )


class Ddl(NamedTuple):
    """A statement and the tables that it names. CREATE TABLE IF NOT EXISTS is "other"."""

    action: Literal[
        "alter table", "create table", "drop table", "drop database", "rename table", "truncate", "other"
    ]
    tables: Sequence[TableName] = ()
    clauses: Sequence[Clause] = ()


def read_ddl(statement: Sequence[Token]) -> Ddl:
    """What the statement's tokens say."""
    match words := [token.word for token in statement]:
        case ["TRUNCATE", *_]:
            return Ddl("truncate", table_names(statement[1:])[:1])
        case ["DROP", "TABLE" | "TABLES", *_]:
            return Ddl("drop table", table_names(statement[2:]))
        case ["DROP", "DATABASE" | "SCHEMA", *_]:
            return Ddl("drop database", [(statement[-1].text, "")])
        case ["RENAME", "TABLE" | "TABLES", *_]:
            return Ddl("rename table", table_names(statement[2:]))
        case ["CREATE", "TABLE", *_] | ["CREATE", "OR", "REPLACE", "TABLE", *_] if words[2:3] != ["IF"]:
            return Ddl("create table", table_names(statement[words.index("TABLE") :])[:1])
        case ["ALTER", *_] if "TABLE" in words and set(words[1 : words.index("TABLE")]) <= _BEFORE_TABLE:
            rest = _unconditional(statement[words.index("TABLE") + 1 :])
            body = _name(rest)[1]
            body = body[{"NOWAIT": 1, "WAIT": 2}.get(body[0].word, 0) :] if body else body
            clauses = [clause for part in split(body) for clause in _clauses(part)]
            return Ddl("alter table", table_names(rest)[:1], clauses)
    return Ddl("other")


def table_names(sequence: Sequence[Token]) -> list[TableName]:
    """Each name among the tokens, taken as a table's."""
    found, at = [], 0
    while at < len(sequence):
        if at + 2 < len(sequence) and sequence[at + 1].word == ".":
            found.append((sequence[at].text, sequence[at + 2].text))
            at += 2
        elif sequence[at].word not in _MODIFIERS:
            found.append(("", sequence[at].text))
        at += 1
    return found


def _clauses(part: Sequence[Token]) -> Iterator[Clause]:
    words = [token.word for token in part]
    body = part[2:] if words[1:2] == ["COLUMN"] else part[1:]
    name, rest = _name(body[:-2] if words[-2:-1] == ["AFTER"] and len(body) > 3 else body)
    match words:
        case ["ADD" | "DROP", "PRIMARY", *_] | ["ADD", "CONSTRAINT", *_] if "PRIMARY" in words:
            yield Clause("primary key", part)
        case ["DROP" | "TRUNCATE" | "EXCHANGE", "PARTITION", *_]:
            yield Clause("remove partition", part)
        case ["ADD" | "DROP" | "RENAME", second, *_] if second in _NOT_COLUMNS:
            yield Clause("index", part)
        case ["ADD", *_] if body and body[0].inside:
            for each in split(body[0].inside):
                yield from _clauses([part[0], *each]) if not each[0].inside else ()
        case ["ADD", *_] if name:
            yield Clause("add column", part, name, name, rest)
        case ["DROP", *_] if name:
            yield Clause("drop column", part, name)
        case ["RENAME", "COLUMN", *_] if len(rest) > 1 and rest[0].word == "TO":
            yield Clause("rename column", part, name, rest[1].text)
        case ["RENAME", second, *_] if second != "COLUMN":
            yield Clause("rename table", part)
        case ["MODIFY", *_] if rest:
            yield Clause("change column", part, name, name, rest)
        case ["CHANGE", *_] if len(rest) > 1:
            yield Clause("change column", part, name, *_name(rest))
        case _:
            yield Clause("other", part)


def _name(sequence: Sequence[Token]) -> tuple[str, Sequence[Token]]:
    """The last part of the dotted name that comes first, and what follows it."""
    at = 0
    while at + 2 < len(sequence) and sequence[at + 1].word == ".":
        at += 2
    return sequence[at].text if sequence else "", sequence[at + 1 :]


def _unconditional(sequence: Sequence[Token]) -> list[Token]:
    """Without MariaDB's IF EXISTS and IF NOT EXISTS."""
    kept: list[Token] = []
    for token in sequence:
        kept.append(token)
        for phrase in (["IF", "EXISTS"], ["IF", "NOT", "EXISTS"]):
            if [each.word for each in kept[-len(phrase) :]] == phrase:
                del kept[-len(phrase) :]
    return kept
