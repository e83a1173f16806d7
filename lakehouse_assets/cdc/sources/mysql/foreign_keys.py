"""Foreign keys, whose actions InnoDB keeps out of the log: which there are, and what sets them off."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial

import msgspec

from lakehouse_assets.cdc.mysql_dialect.ddl import Clause
from lakehouse_assets.cdc.mysql_dialect.tokens import quoted
from lakehouse_assets.cdc.sources.database import Broken, Cascaded, ForeignKey, Rows, SourceTable, Stale
from lakehouse_assets.cdc.sources.mysql import binlog
from lakehouse_assets.cdc.sources.mysql.connection import Control, Denied
from lakehouse_assets.cdc.sources.mysql.rows import RowDecoder
from lakehouse_assets.cdc.spec import Origin, qualified
from storage_core.errors import NotFound

_ACTIONS = ("CASCADE", "SET NULL")


def with_foreign_keys(control: Control, tables: Sequence[SourceTable]) -> list[SourceTable]:
    """The tables with their foreign keys. An ancestor that the user may not see is named in `detail`."""
    declared = cache(lambda database: _declared(control, database))
    is_hidden = cache(lambda origin: origin not in declared(origin[0]) and _exists_unseen(control, origin))
    found = []
    for table in tables:
        keys: list[ForeignKey] = []
        ancestors = [table.origin]
        for origin in ancestors:
            for key in declared(origin[0]).get(origin, ()):
                keys.append(key)
                if (key.on_delete or key.on_update) and key.parent not in ancestors:
                    ancestors.append(key.parent)
        hidden = next(filter(is_hidden, ancestors[1:]), None)
        detail = table.detail | {"hidden": quoted(*hidden)} if hidden else table.detail
        found.append(msgspec.structs.replace(table, foreign_keys=tuple(keys), detail=detail))
    return found


def _declared(control: Control, database: str) -> dict[Origin, list[ForeignKey]]:
    """The foreign keys of each table of a database that the user may see."""
    names = control.query(
        "SELECT table_name FROM information_schema.tables WHERE table_schema = %s", database
    )
    keys: dict[Origin, list[ForeignKey]] = {(database, "", name): [] for (name,) in names}
    pairs = defaultdict(list)
    for table, name, _, *pair in sorted(
        control.query(
            "SELECT table_name, constraint_name, ordinal_position, column_name, referenced_column_name "
            "FROM information_schema.key_column_usage "
            "WHERE table_schema = %s AND referenced_table_name IS NOT NULL",
            database,
        )
    ):
        pairs[table, name].append(pair)
    for table, name, schema, parent, *rules in sorted(
        control.query(
            "SELECT table_name, constraint_name, unique_constraint_schema, referenced_table_name, "
            "delete_rule, update_rule FROM information_schema.referential_constraints "
            "WHERE constraint_schema = %s",
            database,
        )
    ):
        if own := pairs.get((table, name)):
            child, (columns, referenced) = (database, "", table), zip(*own, strict=True)
            actions = (rule if rule in _ACTIONS else "" for rule in rules)
            key = ForeignKey(name, child, columns, (schema, "", parent), referenced, *actions)
            keys.setdefault(child, []).append(key)
    return keys


def _exists_unseen(control: Control, origin: Origin) -> bool:
    """With foreign_key_checks off, a parent need not exist."""
    try:
        control.query(f"SELECT 1 FROM {quoted(*origin)} LIMIT 0")
    except Denied:
        return True
    except NotFound:
        pass
    return False


class Ancestry:
    """The tables whose changes cascade into mirrored ones, for one reading of the log.

    A foreign key that is added shows in the table's definition. But one that is gone again by then, or whose
    tables or columns have had other names for a while, can only be noticed here.
    """

    def __init__(self, tables: Sequence[SourceTable], *, logged: bool) -> None:
        self._logged, self._mirrored = logged, {table.origin for table in tables}
        self.descendants: dict[Origin, dict[Origin, list[ForeignKey]]] = {}  # and the keys that lead to them
        self._names: dict[Origin, set[str]] = defaultdict(set)  # of the foreign keys
        self._columns: dict[Origin, set[str]] = defaultdict(set)  # that take part in one with an action
        for table in tables:
            for key in table.foreign_keys:
                self._names[key.child].add(key.name.lower())
                if key.on_delete or key.on_update:
                    self.descendants.setdefault(key.parent, {}).setdefault(table.origin, []).append(key)
                    self._columns[key.child].update(map(str.lower, key.columns))
                    self._columns[key.parent].update(map(str.lower, key.referenced))

    def cascades(self, event: Rows | Stale | Broken, kind: int) -> Iterator[Cascaded | Stale]:
        """What a row event of an ancestor means for the mirrored tables."""
        if kind in binlog.WRITES:
            return
        if not isinstance(event, Rows):
            yield from self.stale(event.origin, event.at, "a change of its rows could not be read")
            return
        assert isinstance(event.decoder, RowDecoder)
        changes = cache(partial(event.decoder.changes, event.items[0][1]))
        for origin, keys in self.descendants[event.origin].items():
            for key in keys:
                if key.on_delete if kind in binlog.DELETES else key.on_update and changes(key.referenced):
                    yield Cascaded(origin, event.at, key, event)

    def stale(self, ancestor: Origin, at: str, reason: str) -> list[Stale]:
        """The tables that an ancestor cascades into, when it is not known what it did to them."""
        reason = f"{qualified(ancestor)} cascades into it, and {reason}"
        return [Stale(origin, at, reason) for origin in self.descendants.get(ancestor, ())]

    def altered(self, origin: Origin, clauses: Sequence[Clause], at: str) -> list[Stale]:
        """The tables that may have missed a cascade because of an ALTER TABLE."""
        for clause in clauses:
            last = clause.tokens[-1].text
            match [token.word for token in clause.tokens]:
                case ["DROP", "FOREIGN" | "CONSTRAINT", *_] if last.lower() in self._names[origin]:
                    self._names[origin].remove(last.lower())
                    continue
                case ["DROP", "FOREIGN" | "CONSTRAINT", *_] if not self._logged:
                    reason = f"its constraint {last}, which may have cascaded, was dropped"
                case _ if self._renames(origin, clause):
                    reason = "it was renamed, or a column of a foreign key was"
                case _:
                    continue
            return [Stale(origin, at, reason)] * (origin in self._mirrored) + self.stale(origin, at, reason)
        return []

    def _renames(self, origin: Origin, clause: Clause) -> bool:
        if clause.action == "rename table":
            return origin in self.descendants
        old, new = clause.name.lower(), (clause.new_name or clause.name).lower()
        return old != new and bool({old, new} & self._columns[origin])
