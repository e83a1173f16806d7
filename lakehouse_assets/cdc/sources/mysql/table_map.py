"""The event that precedes row events, and says how their table's rows are laid out."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import repeat

from lakehouse_assets.cdc.mysql_dialect.types import Kind, MySQLColumn
from lakehouse_assets.cdc.sources.mysql.cursor import Cursor
from storage_core.errors import Unsupported

BINARY = 63  # the collation of bytes

_INTEGERS = {1: 1, 2: 2, 9: 3, 3: 4, 8: 8}
_TIMES: dict[int, tuple[Kind, int]] = {17: ("timestamp", 4), 18: ("datetime", 5), 19: ("time", 3)}
_LARGE: dict[int, Kind] = {242: "vector", 245: "json", 252: "text", 255: "bytes"}
_NUMERIC = ("integer", "float", "double", "decimal", "year")
_SIGNS, _USUAL_COLLATION, _COLLATIONS, _NAMES, _SET_LABELS, _ENUM_LABELS = 1, 2, 3, 4, 5, 6
_USUAL_LABEL_COLLATION, _LABEL_COLLATIONS = 10, 11


@dataclass(frozen=True, slots=True)
class Logged:
    """A column as the log holds it: in `width` bytes, or after a length of `prefix` bytes."""

    column: MySQLColumn
    width: int = 0
    prefix: int = 0
    collation: int = BINARY
    labels: tuple[bytes, ...] = ()


def table_name(body: bytes) -> tuple[str, str]:
    """The database and the table, from what follows the event's table id and flags."""
    cursor = Cursor(body)
    return cursor.take(cursor.packed() + 1)[:-1].decode(), cursor.take(cursor.packed() + 1)[:-1].decode()


def logged_columns(body: bytes) -> tuple[Logged, ...] | None:
    """The columns, from the same bytes. None if they were logged without names, signs and character sets."""
    cursor = Cursor(body)
    for _ in range(2):
        cursor.take(cursor.packed() + 1)
    codes, details = cursor.counted(), Cursor(cursor.counted())
    columns = [_logged(code, details) for code in codes]
    cursor.take((len(codes) + 7) // 8)
    extras = {}
    while cursor:
        tag = cursor.number(1)
        extras[tag] = Cursor(cursor.counted())
    if _NAMES not in extras:
        return None
    signs = iter("".join(f"{byte:08b}" for byte in extras[_SIGNS].data) if _SIGNS in extras else "")
    collations = _collations(extras.get(_USUAL_COLLATION), extras.get(_COLLATIONS))
    label_collations = _collations(extras.get(_USUAL_LABEL_COLLATION), extras.get(_LABEL_COLLATIONS))
    for at, logged in enumerate(columns):
        column = replace(logged.column, name=extras[_NAMES].counted().decode())
        collation, labels = BINARY, []
        if column.kind in _NUMERIC:
            column = replace(column, unsigned=next(signs, "0") == "1" and column.kind == "integer")
        elif column.kind in ("text", "vector"):
            collation = next(collations)
            if column.kind == "text" and collation == BINARY:
                column = replace(column, kind="bytes")
        elif column.kind in ("enum", "set"):
            lists = extras[_ENUM_LABELS if column.kind == "enum" else _SET_LABELS]
            collation, labels = next(label_collations), [lists.counted() for _ in range(lists.packed())]
        columns[at] = replace(logged, column=column, collation=collation, labels=tuple(labels))
    return tuple(columns)


def decimal_bytes(count: int) -> int:
    """The bytes that hold this many digits on one side of a decimal's point."""
    return count // 9 * 4 + (count % 9 + 1) // 2


def _logged(code: int, details: Cursor) -> Logged:
    if code in _INTEGERS:
        return Logged(MySQLColumn("", "integer", _INTEGERS[code]), _INTEGERS[code])
    if code in _TIMES:
        (kind, width), size = _TIMES[code], details.number(1)
        return Logged(MySQLColumn("", kind, size), width + (size + 1) // 2)
    if code in _LARGE:
        return Logged(MySQLColumn("", _LARGE[code]), prefix=details.number(1))
    match code:
        case 4 | 5:
            return Logged(MySQLColumn("", "float" if code == 4 else "double"), details.number(1))
        case 10 | 14:
            return Logged(MySQLColumn("", "date"), 3)
        case 13:
            return Logged(MySQLColumn("", "year"), 1)
        case 15:
            return Logged(MySQLColumn("", "text"), prefix=1 + (details.number(2) > 255))
        case 16:
            bits = details.number(1) + 8 * details.number(1)
            return Logged(MySQLColumn("", "bit", bits), (bits + 7) // 8)
        case 246:
            size, scale = details.take(2)
            return Logged(
                MySQLColumn("", "decimal", size, scale), decimal_bytes(size - scale) + decimal_bytes(scale)
            )
        case 254:
            real, size = details.take(2)
            if real in (247, 248):
                return Logged(MySQLColumn("", "enum" if real == 247 else "set"), size)
            size |= (~real & 0x30) << 4  # two bits of the length are kept, inverted, in the type
            return Logged(MySQLColumn("", "text", size), prefix=1 + (size > 255))
    raise Unsupported(f"a column has the unknown type {code}. Convert it with ALTER TABLE ... FORCE;")


def _numbers(cursor: Cursor | None) -> list[int]:
    found = []
    while cursor:
        found.append(cursor.packed())
    return found


def _collations(usual: Cursor | None, each: Cursor | None) -> Iterator[int]:
    """Each column's collation, from the usual one and its exceptions, or else from a list."""
    if numbers := _numbers(usual):
        exceptions = dict(zip(numbers[1::2], numbers[2::2], strict=True))
        yield from (exceptions.get(at, numbers[0]) for at in range(4096))
    yield from _numbers(each)
    yield from repeat(BINARY)
