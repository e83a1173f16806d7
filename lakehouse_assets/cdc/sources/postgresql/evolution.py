"""Working out what DDL did. PostgreSQL logs none: only the columns' names and types before the next change.

The catalog has the columns' numbers, which outlive renames, but only as they are now. Where the two together
leave any doubt, or rows have changed without a word in the log, the table is loaded again.
"""

from collections.abc import Callable, Sequence

import msgspec

from lakehouse_assets.cdc.sources.database import Difference, SourceColumn, SourceTable
from lakehouse_assets.cdc.sources.postgresql.catalog import Detail, declared, detail_of, noted_partitions
from lakehouse_assets.cdc.sources.postgresql.storage import Storage
from storage_core.types.datatypes import FLOATS, INTEGERS, widens
from storage_core.types.parser import parse_type

_TEXT, _VARCHAR = 25, 1043
_GROWING = (_VARCHAR, 1015, 1083, 1114, 1184, 1562)  # varchar and its array, times, bit varying
_NEW_VERSION = {
    "attachment": "a table that holds part of its rows was detached and attached again",
    "publication": "its publication changed",
    "label": "a label of an enum was renamed",
    "composite": "the members of a composite type changed",
}


def carried_over(known: SourceTable, now: SourceTable) -> SourceTable:
    """A definition in which the columns that `known` holds as PostgreSQL's own text stay so."""
    as_text = {key: it for it in known.columns for key in ((it.id, it.native), (it.name, it.native))}

    def kept(column: SourceColumn) -> SourceColumn:
        unmarked = column.native.rpartition(":")[0]
        old = as_text.get((column.id, unmarked)) or as_text.get((column.name, unmarked))
        return msgspec.structs.replace(column, type=old.type, native=old.native) if old else column

    return msgspec.structs.replace(now, columns=tuple(map(kept, now.columns)))


def from_log(
    known: SourceTable, seen: Sequence[SourceColumn], current: Callable[[], SourceTable | None]
) -> Difference:
    """Explain the columns of a message. `current` gives the table as it is now, which may be later."""
    now = None
    if list(map(declared, seen)) == list(map(declared, known.columns)):
        numbers: list[int] | None = [column.id for column in known.columns]
    elif now := current():
        numbers = _numbers(known, seen, now)
    else:
        return Difference(known, stale="it was altered, and then dropped")
    if numbers is None:
        return Difference(
            known, stale="the log does not tell which of its columns were dropped, added or renamed"
        )
    columns = tuple(
        SourceColumn(it.name, it.type, it.native, number) for it, number in zip(seen, numbers, strict=True)
    )
    names = {column.id: column.name for column in columns}
    after = {column.name: names.get(column.id) for column in known.columns}

    def followed(old: Sequence[str] | None) -> tuple[str, ...]:
        return tuple(name for it in old or () if (name := after.get(it)))

    # The message describes a partitioned table's root, but each partition logs by its own replica identity.
    identity: tuple[str, ...] | None = tuple(it.name for it in seen if it.identifies)
    key = followed(known.key)
    if detail_of(known).partitioned:
        identity = None if known.identity is None else followed(known.identity)
    elif all(it.identifies for it in seen) and (known.identity is None or len(key) < len(seen)):
        identity = None
    table = carried_over(known, msgspec.structs.replace(known, columns=columns, key=key, identity=identity))
    return _difference(known, table, now or known)


def from_catalog(known: SourceTable, now: SourceTable, storage: Storage) -> Difference:
    """Explain the catalog's definition, after all that the log had."""
    now = carried_over(known, now)
    reason = _redefined(known, now) or _regrouped(known, now, storage) or _rewritten(known, now, storage)
    return Difference(known, stale=reason) if reason else _difference(known, now, now)


def _regrouped(known: SourceTable, now: SourceTable, storage: Storage) -> str | None:
    """Why other tables hold its rows than before, if they do."""
    then, detail, noted = detail_of(known), detail_of(now), noted_partitions(known)
    if not {*then.files, *noted} <= detail.files.keys():
        return "a partition was dropped or detached"
    added, above = detail.files.keys() - then.files.keys(), then.versions.get("attachment", {})
    if not all(storage.began_empty(oid, noted.get(oid), above) for oid in added):
        return "a partition was attached"
    return None


def _rewritten(known: SourceTable, now: SourceTable, storage: Storage) -> str | None:
    """Why new files may hold other rows than the old ones. USING shows only in the column's version."""
    then, detail = detail_of(known), detail_of(now)
    if not (moved := [oid for oid, file in then.files.items() if detail.files[oid] != file]):
        return None
    altered = [it.name for it in now.columns if then.attributes.get(it.id) != detail.attributes[it.id]]
    if altered:
        reason = f"column {altered[0]!r} may have been rewritten, as by ALTER TYPE ... USING"
    elif then.partitioned:
        reason = "a partition was truncated or rewritten"
    elif any(" None " in it for it in then.published):  # only a table that is listed cannot be SET UNLOGGED
        reason = "it was rewritten, and may have been unlogged for a time"
    else:
        return None
    return None if all(storage.kept_rows(oid, _transactions(then)) for oid in moved) else reason


def _transactions(detail: Detail) -> list[str]:
    """Some that had ended when a definition was read."""
    attached = " ".join(detail.versions.get("attachment", {}).values())
    return [*(altered for _, altered, _ in detail.attributes.values()), *attached.split()]


def _redefined(known: SourceTable, now: SourceTable) -> str | None:
    then, detail = detail_of(known), detail_of(now)
    if then.oid != detail.oid:
        return "it was replaced by another table of its name"
    if then.children != detail.children or (then.children and then.files.keys() != detail.files.keys()):
        return "the tables that hold its rows changed"
    if then.children and known.columns != now.columns:
        return "its columns changed, and the log describes only the tables that hold its rows"
    if then.published != detail.published:
        return _NEW_VERSION["publication"]
    if detail.unlogged:
        return "some of its rows are in a table that is not logged"
    if any(detail.labels.get(oid, text) != text for oid, text in then.labels.items()):
        return _NEW_VERSION["label"]
    for kind, versions in then.versions.items():
        if any(detail.versions.get(kind, {}).get(oid, it) != it for oid, it in versions.items()):
            return _NEW_VERSION[kind]
    numbers, names = {it.id for it in known.columns}, {it.name for it in known.columns}
    if reused := next((it for it in now.columns if it.id not in numbers and it.name in names), None):
        return f"a new column has taken the name {reused.name!r}"
    return None


def _numbers(known: SourceTable, seen: Sequence[SourceColumn], now: SourceTable) -> list[int] | None:
    """Each seen column's number. Columns are sent in that order, and new ones get higher numbers."""
    old, live = [it.id for it in known.columns], [it.id for it in now.columns]
    added = [number for number in live if number not in old]
    if min(added, default=2**15) < max(old, default=0):
        return None
    lately_dropped = set(detail_of(now).dropped) - set(detail_of(known).dropped)
    if not any(number in old or number > max(old, default=0) for number in lately_dropped):
        fits = len(old) <= len(seen) <= len(live) and live[: len(old)] == old
        return live[: len(seen)] if fits else None
    numbers = []
    for column in seen:
        bearers = {it.id for it in (*known.columns, *now.columns) if it.name == column.name}
        if len(bearers) != 1:
            return None
        numbers.append(bearers.pop())
    in_order = numbers == sorted(set(numbers))
    return numbers if in_order and set(old) & set(live) <= set(numbers) else None


def _difference(known: SourceTable, table: SourceTable, now: SourceTable) -> Difference:
    before, detail = {column.id: column for column in known.columns}, detail_of(now)
    rewritten = not detail_of(known).files.items() <= detail.files.items()
    renamed, drops = {}, bool(before.keys() - {column.id for column in table.columns})
    for column in table.columns:
        old = before.pop(column.id, None)
        if old is None:
            if rewritten or detail.attributes[column.id][2] or column.id < max(it.id for it in known.columns):
                return Difference(
                    known, stale=f"the new column {column.name!r} has values that the log lacks"
                )
            if drops and column.native == known.columns[-1].native:
                # Under the last column's name it would have left the messages looking just as they did.
                return Difference(known, stale=f"the log cannot tell {column.name!r} from a dropped column")
        elif not _keeps_values(old, column):
            return Difference(known, stale=f"the new type of {column.name!r} may have changed its values")
        elif old.name != column.name:
            renamed[old.name] = column.name
    return Difference(table, tuple(column.name for column in before.values()), renamed)


def _keeps_values(old: SourceColumn, new: SourceColumn) -> bool:
    if old.native == new.native:
        return True
    (_, old_oid, old_modifier), (_, oid, modifier) = declared(old), declared(new)
    if {old_oid, oid} <= {_TEXT, _VARCHAR} or (old_oid == oid and oid in _GROWING):
        return modifier < 0 or 0 <= old_modifier <= modifier
    before, after = parse_type(old.type), parse_type(new.type)
    return before.kind in (*INTEGERS, *FLOATS, "DECIMAL") and widens(before, after)
