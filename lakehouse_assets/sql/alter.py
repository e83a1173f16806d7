"""ALTER TABLE. Each statement is one new schema or one commit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from lakehouse_assets.index.definition import OF
from lakehouse_assets.sql import procedures, results
from lakehouse_assets.sql.columns import core_text, definitions, read_column, read_type, spell_type
from lakehouse_assets.sql.cursor import Cursor, whole
from lakehouse_assets.sql.insert import emptied
from lakehouse_assets.sql.partitions import read_spec, spec_filter
from lakehouse_assets.sql.properties import check_settable
from lakehouse_assets.sql.pushdown import find_field
from lakehouse_assets.sql.session import Name, Session
from lakehouse_assets.sql.targets import open_target
from lakehouse_assets.sql.tokens import Tokens
from storage_core import InvalidInput, NotFound, Table, Unsupported
from storage_core.engine import definition
from storage_core.engine.reads import buckets_where, partition_filter
from storage_core.engine.schemas import QUERY_OPTION, Alteration, apply_alteration
from storage_core.engine.versions import READER, find_tag
from storage_core.errors import about, suggest
from storage_core.expr.filters import Where
from storage_core.format.schema import TableSchema
from storage_core.types.datatypes import Field, Type

_COPY = "Copy it with CREATE TABLE ... AS SELECT."
_FOREIGN = {
    "ADD PARTITION": "a partition appears with its first rows, so there is none to add.",
    "ADD IF NOT EXISTS PARTITION": "a partition appears with its first rows, so there is none to add.",
    "ADD PRIMARY KEY": f"a table's primary key cannot change. {_COPY}",
    "DROP PRIMARY KEY": f"a table's primary key cannot change. {_COPY}",
    "ADD CONSTRAINT": f"a table's only constraint is its primary key, which cannot change. {_COPY}",
    "SET LOCATION": "a table lies in its catalog's warehouse.",
}


def alter_table(session: Session, cursor: Cursor) -> pa.Table:
    name = session.name(cursor.name("a table"))
    table = session.table(name)
    with about(name.table):
        spec, schema = read_spec(cursor), definition(table)
        if foreign := cursor.sees(*_FOREIGN):
            raise Unsupported(_FOREIGN[foreign])
        if spec or cursor.sees("COMPACT"):
            cursor.expect("COMPACT")
            return _compact(session, table, cursor, spec_filter(session, schema, [spec]))
        if cursor.sees("DROP PARTITION", "DROP IF EXISTS PARTITION"):
            return _drop_partitions(session, name, cursor)
        if cursor.sees("CREATE TAG", "DELETE TAG", "DROP TAG", "RENAME TAG"):
            return _tag(session, table, cursor)
        if cursor.take("RENAME TO"):
            return _rename(session, name, table, cursor)
        change = _Reader(cursor, schema).read()
        cursor.end()
        check_settable(change.options)
        apply_alteration(table, change)
    return results.NOTHING


def comment_on(session: Session, cursor: Cursor) -> pa.Table:
    table = session.table(session.name(cursor.name("a table")))
    cursor.expect("IS")
    comment = "" if cursor.take("NULL") else cursor.string()
    cursor.end()
    table.alter(comment=comment)
    return results.NOTHING


@dataclass(frozen=True)
class _Reader:
    """Reads the clauses that change the definition."""

    cursor: Cursor
    schema: TableSchema

    def read(self) -> Alteration:
        readers: dict[str, Callable[[], Alteration]] = {
            "SET": self._set,
            "UNSET": self._unset,
            "RESET": self._unset,
            "ADD": self._add,
            "DROP": self._drop,
            "RENAME": self._rename,
            "ALTER": self._change,
            "CHANGE": self._change,
            "MODIFY": self._change,
        }
        word = self.cursor.take(*readers) or self.cursor.fail(f"{', '.join(readers)} or COMPACT")
        if word not in ("SET", "UNSET", "RESET"):
            self.cursor.take("COLUMNS", "COLUMN")
        return readers[word]()

    def _set(self) -> Alteration:
        self.cursor.take("TBLPROPERTIES")
        options = self.cursor.properties()
        if "primary-key" in options:
            raise Unsupported(_FOREIGN["ADD PRIMARY KEY"])
        comment = options.pop("comment", None)
        return Alteration(options=options, comment=comment)

    def _unset(self) -> Alteration:
        self.cursor.take("TBLPROPERTIES")
        if_exists, keys = self.cursor.take("IF EXISTS"), self.cursor.each(Cursor.key)
        unset = [
            key for key in keys if key != "comment" and (key in self.schema.options.raw or not if_exists)
        ]
        return Alteration(options=dict.fromkeys(unset), comment="" if "comment" in keys else None)

    def _add(self) -> Alteration:
        if_not_exists = self.cursor.take("IF NOT EXISTS")
        added: dict[str, str] = {}
        orders: dict[str, list[str]] = {}
        for part in self._members():
            cursor = Cursor(part)
            column = read_column(cursor)
            field, (path, existing) = column.field, self._find(Cursor(part).name())
            if column.is_key:
                raise Unsupported(_FOREIGN["ADD PRIMARY KEY"])
            if existing and if_not_exists:
                continue
            if existing or path.lower() in map(str.lower, added):
                raise InvalidInput(f"column {path!r} already exists.")
            added[path] = spell_type(field.type, quote=True) + "".join(
                f" {word} {core_text(text)}"
                for word, text in (("DEFAULT", field.default), ("COMMENT", field.description))
                if text is not None
            )
            parent = Cursor(part).name()[:-1]
            siblings = orders.setdefault(self._find(parent)[0], self._children(parent))
            siblings.append(path)
            _place(cursor, siblings, path)
            cursor.end()
        return Alteration(add=added, order=[path for order in orders.values() for path in order])

    def _drop(self) -> Alteration:
        if_exists = self.cursor.take("IF EXISTS")
        found = [self._find(whole(part, Cursor.name)) for part in self._members()]
        return Alteration(drop=[path for path, field in found if field or not if_exists])

    def _rename(self) -> Alteration:
        path, _ = self._find(self.cursor.name("a column"))
        self.cursor.expect("TO")
        return Alteration(rename={path: self.cursor.identifier("the new name")})

    def _change(self) -> Alteration:
        cursor = self.cursor
        parts = cursor.name("a column")
        path, field = self._find(parts)
        if field is None:
            raise InvalidInput(f"there is no column {path!r}. {suggest(path, self._children(parts[:-1]))}")
        if cursor.sees("SET NOT NULL", "SET DEFAULT", "DROP DEFAULT"):
            raise Unsupported(f"NOT NULL and DEFAULT are set when a column is made. {_COPY}")
        kind: Type | None = None
        if cursor.take("DROP NOT NULL"):
            kind = replace(field.type, nullable=True)
        elif not cursor.sees("COMMENT", "FIRST", "AFTER"):
            cursor.take("TYPE", "SET DATA TYPE")
            kind = replace(
                read_type(cursor, path), nullable=field.type.nullable and not cursor.take("NOT NULL")
            )
            cursor.take("NOT NULL")
        comments = {path: cursor.string()} if cursor.take("COMMENT") else {}
        order = self._children(parts[:-1])
        _place(cursor, order, path)
        widen = {path: spell_type(kind, quote=True)} if kind and kind != field.type else {}
        return Alteration(widen=widen, comments=comments, order=order)

    def _members(self) -> list[Tokens]:
        cursor = self.cursor
        return list(definitions(cursor.group() if cursor.sees("(") else cursor.until())) or cursor.fail(
            "a column"
        )

    def _find(self, parts: Sequence[str]) -> tuple[str, Field | None]:
        """A path in the letter case that the table has for it, and its field if there is one."""
        fields, path, found = self.schema.fields, [], None
        for part in parts:
            found = find_field(fields, part)
            path.append(found.name if found else part)
            fields = _inside(found.type) if found else ()
        return ".".join(path), found

    def _children(self, parts: Sequence[str]) -> list[str]:
        path, parent = self._find(parts)
        if not parts:
            return [field.name for field in self.schema.fields]
        return [f"{path}.{field.name}" for field in parent.type.fields] if parent else []


def _inside(kind: Type) -> tuple[Field, ...]:
    return (
        (Field(-1, "value" if kind.kind == "MAP" else "element", kind.items[-1]),)
        if kind.items
        else kind.fields
    )


def _place(cursor: Cursor, siblings: list[str], path: str) -> None:
    """Move a path among its siblings as FIRST or AFTER says."""
    if not (word := cursor.take("FIRST", "AFTER")):
        return
    siblings[:] = [other for other in siblings if other != path]
    names = [other.rpartition(".")[2].lower() for other in siblings]
    before = cursor.identifier("a column") if word == "AFTER" else None
    if before is not None and before.lower() not in names:
        raise InvalidInput(f"there is no column {before!r} to put {path!r} after. {suggest(before, names)}")
    siblings.insert(0 if before is None else names.index(before.lower()) + 1, path)


def _compact(session: Session, table: Table, cursor: Cursor, where: Where | None) -> pa.Table:
    strategy = cursor.take("FULL", "MINOR") or (cursor.string("FULL or MINOR") if not cursor.done else "full")
    cursor.end()
    strategy = "full" if strategy.lower() == "major" else strategy  # Hive's word
    return procedures.compact(session, table, compact_strategy=strategy, where=where)


def _drop_partitions(session: Session, name: Name, cursor: Cursor) -> pa.Table:
    cursor.expect("DROP")
    if_exists, specs = cursor.take("IF EXISTS"), [read_spec(cursor)]
    while cursor.take(","):
        specs.append(read_spec(cursor) or cursor.fail("PARTITION"))
    cursor.take("PURGE")
    cursor.end()
    target = open_target(session, name)
    for where in () if if_exists else (spec_filter(session, target.schema, [spec]) for spec in specs):
        if not buckets_where(target.view, partition_filter(where, target.schema)):
            raise NotFound(f"there is no partition with {where}. Nothing was dropped; see SHOW PARTITIONS.")
    return emptied(target, spec_filter(session, target.schema, specs))


def _rename(session: Session, name: Name, table: Table, cursor: Cursor) -> pa.Table:
    *database, new = cursor.name("the new name")
    cursor.end()
    readers = [each.removeprefix(READER) for each in table.consumers() if each.startswith(READER)]
    if name.branch or QUERY_OPTION in table.options or OF in table.options:
        raise Unsupported("a branch, a materialized table or an index keeps its name. Make it anew.")
    if readers:
        raise Unsupported(f"{readers[0]} reads it by its name. Drop that first, and make it anew afterwards.")
    databases = list(map(session.database_named, database)) or [name.table.partition(".")[0]]
    session.catalog.rename_table(name.table, ".".join([*databases, new]))
    return results.NOTHING


def _tag(session: Session, table: Table, cursor: Cursor) -> pa.Table:
    verb = cursor.next().key
    cursor.expect("TAG")
    lenient = cursor.take("IF NOT EXISTS" if verb == "CREATE" else "IF EXISTS")
    tag = cursor.identifier() if cursor.peek().name else cursor.string("a tag")
    snapshot = cursor.value() if verb == "CREATE" and cursor.take("AS OF VERSION") else None
    retention = cursor.duration() if verb == "CREATE" and cursor.take("RETAIN") else None
    renamed = (
        verb == "RENAME"
        and cursor.expect("TO")
        and (cursor.identifier() if cursor.peek().name else cursor.string())
    )
    cursor.end()
    if lenient and (find_tag(table, tag) is None) != (verb == "CREATE"):
        return results.NOTHING
    if verb == "CREATE":
        table.create_tag(tag, snapshot=snapshot, retention=retention)
    elif renamed:
        procedures.rename_tag(session, table, tag, renamed)
    else:
        table.delete_tag(tag)
    return results.NOTHING
