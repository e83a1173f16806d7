"""What a statement in the log did to the tables that are mirrored.

Whatever is not known to leave the rows alone makes a table stale, which costs a load but is never wrong.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from lakehouse_assets.cdc.sources.database import Altered, SourceTable, Stale, Truncated
from lakehouse_assets.cdc.sources.mysql.columns import Column, column_of, columns_of
from lakehouse_assets.cdc.sources.mysql.foreign_keys import Ancestry
from lakehouse_assets.cdc.sources.mysql.tokens import STRICT, Token, split, tokens
from lakehouse_assets.cdc.spec import Origin

Effect = Altered | Stale | Truncated

_AS_STATEMENT = "a session with binlog_format other than ROW may have changed it"
_NOT_COLUMNS = {
    "CHECK",
    "CONSTRAINT",
    "FOREIGN",
    "FULLTEXT",
    "INDEX",
    "KEY",
    "PARTITION",
    "SPATIAL",
    "UNIQUE",
}
_HARMLESS = {
    "ALGORITHM", "ALTER", "AUTOEXTEND_SIZE", "AUTO_INCREMENT", "AVG_ROW_LENGTH", "CHARACTER", "CHARSET",
    "CHECKSUM", "COLLATE", "COMMENT", "COMPRESSION", "DEFAULT", "DELAY_KEY_WRITE", "DISABLE", "ENABLE",
    "ENCRYPTION", "FORCE", "KEY_BLOCK_SIZE", "LOCK", "MAX_ROWS", "MIN_ROWS", "PACK_KEYS", "PARTITION",
    "REMOVE", "ROW_FORMAT", "STATS_AUTO_RECALC", "STATS_PERSISTENT", "STATS_SAMPLE_PAGES", "TABLESPACE",
    "WITH", "WITHOUT",
}  # fmt: skip
_HARMLESS_TO_THE_END = {"ANALYZE", "CHECK", "COALESCE", "OPTIMIZE", "ORDER", "REBUILD", "REORGANIZE"}
_COMPUTING = {"AS", "AUTO_INCREMENT", "SERIAL"}
_MODIFIERS = {"LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "IGNORE", "INTO", "TABLE", "IF", "EXISTS"}


@dataclass(frozen=True)
class Statement:
    """A statement, its session's default database and sql_mode, and the databases it `used`, if known."""

    sql: str
    database: str
    mode: int
    used: tuple[str, ...] = ()


class _Rewritten(Exception):
    """Rows may have changed. The argument says why."""


class Definitions:
    """The mirrored tables, and every definition that each of their columns is known to have had.

    The log may start before the moment of a table's stored definition. Asking whether a change keeps the
    values of all those definitions errs on the safe side wherever it starts.
    """

    def __init__(self, tables: Sequence[SourceTable], ancestry: Ancestry, *, fold: bool) -> None:
        self._fold, self._ancestry = str.lower if fold else str, ancestry
        self._columns = {it.origin: {c.name.lower(): {c} for c in columns_of(it)} for it in tables}
        watched = (*ancestry.descendants, *self._columns)
        self._origins = {(self._fold(it[0]), self._fold(it[2])): it for it in watched}

    def origin(self, database: str, table: str) -> Origin | None:
        """The table of this name, if it is mirrored or its changes cascade into one that is."""
        return self._origins.get((self._fold(database), self._fold(table)))

    def all_stale(self, at: str, reason: str) -> list[Stale]:
        """Every mirrored table, as stale."""
        return [Stale(origin, at, reason) for origin in self._columns]

    def stale(
        self, origins: Iterable[Origin | None], at: str, reason: str, *, dropped: bool = False
    ) -> list[Stale]:
        """Those of some tables that are mirrored, and then the others that they cascade into."""
        found = {it: Stale(it, at, reason, dropped) for it in origins if it}
        for stale in [it for origin in found for it in self._ancestry.stale(origin, at, reason)]:
            found.setdefault(stale.origin, stale)
        return [it for it in found.values() if it.origin in self._columns]

    def effects(self, statement: Statement, at: str) -> Iterator[Effect]:
        """What the statement did."""
        parts = tokens(statement.sql, statement.mode)
        words = [token.word for token in parts]

        def stale(sequence: Sequence[Token], reason: str, *, only_first: bool = False) -> list[Stale]:
            return self.stale(
                self._named(sequence, statement.database)[: 1 if only_first else None], at, reason
            )

        match words:
            case ["TRUNCATE", *_]:
                named = self._named(parts[1:], statement.database)
                yield from (Truncated(it, at) for it in named if it and it in self._columns)
            case ["DROP", "TABLE" | "TABLES", *_]:
                named = self._named(parts[2:], statement.database)
                yield from self.stale(named, at, "it was dropped", dropped=True)
            case ["DROP", "DATABASE" | "SCHEMA", *_]:
                inside = (it for key, it in self._origins.items() if key[0] == self._fold(parts[-1].text))
                yield from self.stale(inside, at, "its database was dropped", dropped=True)
            case ["RENAME", "TABLE" | "TABLES", *_]:
                yield from stale(
                    [it for it in parts[2:] if it.word != "TO"], "a table of its name was renamed"
                )
            case ["ALTER", "TABLE", *_]:
                clauses = split(parts[5 if words[3:4] == ["."] else 3 :])
                if origin := self._named(parts[2:], statement.database)[0]:
                    yield from self._ancestry.altered(origin, clauses, at)
                if origin and origin in self._columns:
                    yield from self._altered(origin, clauses, at, strict=bool(statement.mode & STRICT))
                for first, *rest in clauses:
                    if first.word == "EXCHANGE":
                        yield from stale(rest[3:], "it was exchanged with a partition", only_first=True)
            case ["REPLACE", *_] if _has(words, "SELECT", "COUNT") or _has(words, "AS", "CRC"):
                yield from stale(parts[1:], _AS_STATEMENT, only_first=True)  # as from pt-table-checksum
            case ["INSERT" | "REPLACE" | "LOAD" | "UPDATE" | "DELETE" | "WITH" | "SELECT" | "DO", *_]:
                # Through triggers, views and functions it can reach tables that it does not name.
                used = {*map(self._fold, statement.used)}
                reached = (it for key, it in self._origins.items() if key[0] in used or not used)
                yield from self.stale(reached, at, _AS_STATEMENT)

    def _named(self, sequence: Sequence[Token], database: str) -> list[Origin | None]:
        """Each name taken as a table's."""
        found, at = [], 0
        while at < len(sequence):
            if at + 2 < len(sequence) and sequence[at + 1].word == ".":
                found.append(self.origin(sequence[at].text, sequence[at + 2].text))
                at += 2
            elif sequence[at].word not in _MODIFIERS:
                found.append(self.origin(database, sequence[at].text))
            at += 1
        return found or [None]

    def _altered(self, origin: Origin, clauses: list[list[Token]], at: str, *, strict: bool) -> list[Effect]:
        change = _Alteration(self._columns[origin], strict)
        try:
            for clause in clauses:
                if clause[0].word in _HARMLESS_TO_THE_END:  # their lists have commas of their own
                    break
                change.read(clause)
        except _Rewritten as reason:
            return [Stale(origin, at, str(reason))]
        change.apply()
        return [Altered(origin, at, tuple(change.dropped), change.renamed)] * bool(
            change.dropped or change.renamed
        )


class _Alteration:
    """The clauses of one ALTER TABLE, which all name the columns as they were before it."""

    def __init__(self, columns: dict[str, set[Column]], strict: bool) -> None:
        self._columns, self._strict = columns, strict
        self._defined: dict[str, set[Column]] = {}
        self.dropped: list[str] = []
        self.renamed: dict[str, str] = {}

    def read(self, clause: list[Token]) -> None:
        verb, *rest = clause
        words = [token.word for token in rest]
        body = rest[1:] if words[:1] == ["COLUMN"] else rest
        match [verb.word, *words]:
            case ["ADD" | "DROP", *_] if "PRIMARY" in words:
                raise _Rewritten("its primary key changed")
            case ["DROP" | "TRUNCATE" | "EXCHANGE", "PARTITION", *_]:
                raise _Rewritten(f"of {verb.word} PARTITION")
            case ["ADD" | "DROP" | "RENAME", second, *_] if second in _NOT_COLUMNS:
                pass
            case ["ADD", _, *_] if body:
                for definition in split(body[0].inside) or [body]:
                    self._add(definition)
            case ["DROP", _, *_] if body:
                self.dropped.append(self._spelled(body[0].text))
            case ["RENAME", "COLUMN", _, "TO", _, *_]:
                self._rename(body[0].text, body[2].text)
            case ["MODIFY", _, _, *_] if len(body) > 1:
                self._change(body[0].text, body[0].text, body[1:])
            case ["CHANGE", _, _, _, *_] if len(body) > 2:
                self._change(body[0].text, body[1].text, body[2:])
            case ["CONVERT", *_] if self._strict and not any(it.text.upper() == "BINARY" for it in rest):
                pass
            case ["ENGINE", *_] if any(token.text.upper() == "INNODB" for token in rest):
                pass
            case [word, *_] if word not in _HARMLESS:
                raise _Rewritten(f"ALTER TABLE ... {verb.word} may have changed its rows")

    def apply(self) -> None:
        for name in (*self.dropped, *self.renamed):
            self._columns.pop(name.lower(), None)
        self._columns.update(self._defined)

    def _spelled(self, name: str) -> str:
        return next((column.name for column in self._columns.get(name.lower(), ())), name)

    def _add(self, definition: list[Token]) -> None:
        name, words = definition[0].text, [token.word for token in definition[1:]]
        if definition[0].word in _NOT_COLUMNS:
            return
        if (
            _COMPUTING & set(words)
            or _has(words, "NOT", "NULL")
            or ("DEFAULT" in words and not _has(words, "DEFAULT", "NULL"))
            or (words[:1] == ["TIMESTAMP"] and "NULL" not in words)  # on some servers that implies a default
            or {"PRIMARY", "KEY"} & {definition[0].word, *words}
        ):
            raise _Rewritten(f"the new column {name} has values in the old rows")
        column = column_of(name, definition[1:]) if words else None
        self._defined[name.lower()] = {column} if column else set()

    def _rename(self, old: str, new: str) -> None:
        if self._spelled(old) != new:
            self.renamed[self._spelled(old)] = new
        known = (*self._columns.get(old.lower(), ()), *self._columns.get(new.lower(), ()))
        self._defined[new.lower()] = {replace(it, name=new) for it in known}

    def _change(self, old: str, new: str, definition: list[Token]) -> None:
        column, before = column_of(new, definition), self._columns.get(old.lower())
        words = [token.word for token in definition]
        if (
            not (column and before and all(it.survives(column, strict=self._strict) for it in before))
            or _COMPUTING & set(words)
            or "PRIMARY" in words
            or any(token.text.upper() in ("BINARY", "BYTE") for token in definition[1:])
            or (column.kind in ("float", "double") and "(" in words)  # DOUBLE(8,2) rounds
            or (
                not self._strict
                and (_has(words, "NOT", "NULL") or (column.kind != "integer" and "UNSIGNED" in words))
            )
            or (column.kind == "timestamp" and ("NULL" not in words or _has(words, "NOT", "NULL")))
        ):
            raise _Rewritten(f"the change to column {new} may have changed its values")
        self._rename(old, new)
        self._defined[new.lower()].add(column)


def _has(words: list[str], first: str, second: str) -> bool:
    return (first, second) in pairwise(words)
