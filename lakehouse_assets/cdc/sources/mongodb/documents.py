"""Documents as rows: a column for each top-level field."""

import json
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc
from bson import Binary, DatetimeMS, Decimal128, Int64, ObjectId, json_util

from lakehouse_assets.cdc.changes.unfit import text_column
from lakehouse_assets.cdc.sources.database import Reading
from lakehouse_assets.cdc.sources.mongodb.connection import BAD_ID, Document
from storage_core.errors import InvalidInput
from storage_core.types.datatypes import BINARIES, BYTES, FLOATS, INTEGERS, STRING, TEXTS, TIMESTAMPS, Type

ID = "_id"
MAX_COLUMNS = 2000
BIGINT, _DOUBLE, _INSTANT = Type("BIGINT"), Type("DOUBLE"), Type("TIMESTAMP_LTZ", size=3)

_UUID = 4  # a subtype of binary
_TYPES: dict[type, Type] = {
    bool: Type("BOOLEAN"), int: BIGINT, Int64: BIGINT, float: _DOUBLE, DatetimeMS: _INSTANT, bytes: BYTES,
}  # fmt: skip
_CONVERTIBLE = {
    "BOOLEAN": ("BOOLEAN",),
    "BIGINT": (*INTEGERS, *FLOATS),
    "DOUBLE": (*INTEGERS, *FLOATS),
    "TIMESTAMP_LTZ": (*TIMESTAMPS, "DATE"),
    "VARBINARY": BINARIES,
}
_YEARS_1_TO_9999 = range(-62_135_596_800_000, 253_402_300_800_000)  # in milliseconds
_OBJECT_ID = re.compile(r"[0-9a-f]{24}")
_BAD_BYTE = re.compile("[\udc80-\udcff]")  # as the client decodes one that is not UTF-8
_OPTIONS = json_util.RELAXED_JSON_OPTIONS.with_options(datetime_conversion=3)
_COMPACT: dict[str, Any] = {"ensure_ascii": False, "separators": (",", ":")}
_quick_json = json.JSONEncoder(
    **_COMPACT, allow_nan=False, default=lambda it: json_util.default(it, _OPTIONS)
)


class _Misfit(InvalidInput):
    """A value is of another type than its column."""


def rows_of(documents: Sequence[Document], reading: Reading) -> pa.Table:
    """The rows. A field that is null throughout has no column.

    Values that a column's stored type cannot hold make it text, unless that type is declared.
    """
    names = [name for name in dict.fromkeys(chain([ID], *documents)) if name == ID or reading.reads(name)]
    if len(names) > MAX_COLUMNS:
        raise InvalidInput(f"the documents have over {MAX_COLUMNS:,} top-level fields. Exclude some columns.")
    declared = {
        name.casefold(): it for name, it in reading.types.items() if name.casefold() in reading.declared
    }
    ids = [document.get(ID) for document in documents]
    try:
        arrays = {ID: _ids(ids, declared.get(ID) or reading.types.get(ID), declared=ID in declared)}
    except UnicodeEncodeError:
        raise InvalidInput(BAD_ID) from None
    for given in names[1:]:
        name, values = _decoded(given, "replace"), [document.get(given) for document in documents]
        if not (classes := set(map(type, values)) - {type(None)}):
            continue
        wanted = declared.get(name.casefold()) or reading.types.get(name)
        column = partial(_column_or_texts, name, wanted, declared=name.casefold() in declared)
        try:
            arrays[name], unfit = column(values, classes)
        except UnicodeEncodeError:
            bad = [bool(_BAD_BYTE.search(_text(it) or "")) for it in values]
            values = [_decoded(_text(it) or "") if own else it for it, own in zip(values, bad, strict=True)]
            array, unfit = column(values, set(map(type, values)) - {type(None)})
            arrays[name] = pc.if_else(pa.array(bad), None, array)
            unfit += [row for row, own in enumerate(bad) if own]
        if unfit and text_column(name) in names:
            raise InvalidInput(
                f"field {name!r} has a value that belongs in {text_column(name)!r}, which is a field too. "
                f"Declare {name!r} a STRING and reload the table."
            )
        if unfit:
            arrays[text_column(name)] = _texts(_only(values, unfit))
    return pa.table(arrays)


def is_whole(value: object) -> bool:
    """Whether an _id is a number that a BIGINT holds. To MongoDB, 1 and 1.0 are one _id."""
    if isinstance(value, float):
        return value.is_integer() and abs(value) < 2**63
    return isinstance(value, int) and not isinstance(value, bool)


def id_of(key: int | str) -> object:
    """The _id that a row's key stands for."""
    if isinstance(key, str) and _OBJECT_ID.fullmatch(key):
        return ObjectId(key)
    if isinstance(key, str) and key.startswith(('"', "{")):
        try:
            value = json_util.loads(key, json_options=_OPTIONS)
        except (ValueError, TypeError):  # not a key that we made
            return key
        return value.get("$literal", value) if isinstance(value, dict) else value
    return key


def _ids(values: list[Any], wanted: Type | None, *, declared: bool) -> pa.Array:
    odd = [value for value in values if not is_whole(value)]
    if odd and declared and wanted and wanted.kind not in TEXTS:
        raise InvalidInput(
            f"field '_id' is declared {wanted}, which cannot hold {_json(odd[0]):.80}. Remove that "
            "declaration, drop the table and ingest again."
        )
    if not (values or wanted):
        return pa.nulls(0)
    if odd or (wanted and wanted.kind in TEXTS):
        return pa.array(list(map(_id_text, values)), pa.string())
    return pa.array(list(map(int, values)), pa.int64())


def _id_text(value: object) -> str:
    """Different _ids give different texts, or one document could overwrite or delete another's row."""
    if isinstance(value, ObjectId):
        return str(value)
    if isinstance(value, str):
        return _json(value) if value.startswith(('"', "{")) or _OBJECT_ID.fullmatch(value) else value
    if isinstance(value, int | float) and not isinstance(value, bool):
        return _json(
            {"$numberLong": str(int(value))} if is_whole(value) else {"$numberDouble": json.dumps(value)}
        )
    return _json({"$literal": value} if value is None or isinstance(value, bool) else value)


def _column_or_texts(
    name: str, wanted: Type | None, values: list[Any], classes: set[type], *, declared: bool
) -> tuple[pa.Array, list[int]]:
    try:
        return _column(name, values, classes, wanted, declared=declared)
    except _Misfit:
        if declared:
            raise
        return _texts(values), []


def _column(
    name: str, values: list[Any], classes: set[type], wanted: Type | None, *, declared: bool
) -> tuple[pa.Array, list[int]]:
    """A field's values, and the rows whose values are of the right type but do not fit, and so are null."""
    if wanted and wanted.kind == "VARIANT":
        return pa.array([it if it is None else _json(it) for it in values], pa.string()), []
    if wanted and wanted.kind == "DECIMAL":
        return _decimals(name, values, wanted)
    kinds = {_TYPES.get(kind, STRING) for kind in classes - {Binary}}
    kinds |= {_type(it) for it in values if isinstance(it, Binary)} if Binary in classes else set()
    if wanted.kind in TEXTS if wanted else kinds == {STRING}:
        return pa.array(values, pa.string()) if classes == {str} else _texts(values), []
    wanted = wanted or _type(next(it for it in values if it is not None))
    if misfits := {kind for kind in kinds if wanted.kind not in _CONVERTIBLE.get(kind.kind, ())}:
        raise _misfit(name, next(it for it in values if it is not None and _type(it) in misfits), wanted)
    if kinds == {_INSTANT}:
        numbers = [it if it is None else int(it) for it in values]
        unfit = [row for row, it in enumerate(numbers) if it is not None and it not in _YEARS_1_TO_9999]
        return pa.array(_without(numbers, unfit), _INSTANT.arrow), unfit
    if declared and wanted.kind in INTEGERS:
        limit = 2 ** (wanted.arrow.bit_width - 1)
        unfit = [row for row, it in enumerate(values) if it and not (is_whole(it) and -limit <= it < limit)]
        return pa.array(
            [it if it is None else int(it) for it in _without(values, unfit)], wanted.arrow
        ), unfit
    if _DOUBLE in kinds or wanted.kind in FLOATS:
        unfit = [row for row, it in enumerate(values) if isinstance(it, int) and float(it) != it]
        if unfit and not declared:
            raise _misfit(name, values[unfit[0]], _DOUBLE)
        return pa.array(
            [it if it is None else float(it) for it in _without(values, unfit)], pa.float64()
        ), unfit
    return pa.array(values, kinds.pop().arrow), []


def _without(values: list[Any], rows: list[int]) -> list[Any]:
    left = values.copy()
    for row in rows:
        left[row] = None
    return left


def _only(values: list[Any], rows: list[int]) -> list[Any]:
    kept = set(rows)
    return [it if row in kept else None for row, it in enumerate(values)]


def _type(value: object) -> Type:
    if isinstance(value, Binary):
        return STRING if value.subtype == _UUID and len(value) == 16 else BYTES
    return _TYPES.get(type(value), STRING)


def _decimals(name: str, values: list[Any], wanted: Type) -> tuple[pa.Array, list[int]]:
    def number(value: object) -> Decimal:
        try:
            return Decimal(_text(value) or "")
        except ArithmeticError:
            raise _misfit(name, value, wanted) from None

    def exact(some: list[Decimal | None]) -> pa.Array | None:
        try:
            return pa.array(some, wanted.arrow)
        except (ArithmeticError, TypeError, ValueError):
            return None

    numbers = [it if it is None else number(it) for it in values]
    if (array := exact(numbers)) is not None:
        return array, []
    unfit = [row for row, it in enumerate(numbers) if exact([it]) is None]
    return pa.array(_without(numbers, unfit), wanted.arrow), unfit


def _misfit(name: str, value: object, wanted: Type) -> _Misfit:
    return _Misfit(
        f"field {name!r} is {wanted}, which cannot hold {_decoded(_json(value)):.80}. To keep values of "
        "every type, declare the column a STRING and reload the table."
    )


def _decoded(text: str, errors: str = "backslashreplace") -> str:
    """A text with its bytes that are not UTF-8 written out."""
    return text.encode(errors="surrogateescape").decode(errors=errors)


def _texts(values: list[Any]) -> pa.Array:
    return pa.array(list(map(_text, values)), pa.string())


def _text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, ObjectId | Decimal128):
        return str(value)
    if isinstance(value, Binary) and _type(value) == STRING:
        return str(UUID(bytes=bytes(value)))
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return _json(value)


def _json(value: object) -> str:
    try:
        return _quick_json.encode(value)
    except ValueError:  # NaN or an infinity
        return json_util.dumps(value, json_options=_OPTIONS, **_COMPACT)
