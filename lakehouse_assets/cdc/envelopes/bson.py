"""Debezium's messages from MongoDB, whose documents are text in Extended JSON."""

import base64
import json
import re
import uuid
from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Raw
from numpy.typing import NDArray

from lakehouse_assets.cdc.changes.letter_case import second_column
from lakehouse_assets.cdc.changes.unfit import owner_of, text_column
from lakehouse_assets.cdc.decode.messages import Dialect, Long, Message, SourceInfo
from lakehouse_assets.cdc.envelopes.debezium import orphaned, why_no_change
from lakehouse_assets.cdc.envelopes.parser import Bad, Parsed, Parser, json_messages, members
from lakehouse_assets.cdc.envelopes.pieces import Records
from lakehouse_assets.cdc.spec import Origin
from lakehouse_assets.text import numbers
from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.columns import BIGINT, DOUBLE, Spelled, TypedColumn
from lakehouse_assets.text.shapes import Shape
from storage_core.types.datatypes import BYTES, STRING, TEXTS, Type

_ID = "_id"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MS = timedelta(milliseconds=1)
_LIKE_OTHERS = re.compile(r'[0-9a-f]{24}\Z|["{]')  # a string `_id` that must be quoted to stay distinct
_FIRST_MS, _LAST_MS = -62_135_596_800_000, 253_402_300_799_999  # of the years 1 to 9999
_DATE, _BINARY = tk.ARRAY + 1, tk.ARRAY + 2  # further kinds of token
_SHAPES = {_DATE: Shape(Type("TIMESTAMP_LTZ", size=3)), _BINARY: Shape(BYTES)}
_WRAPPERS = (
    (tk.NUMBER, r'^\{"\$number(Int|Long|Double)":"[^"]*"\}$'),
    (_DATE, r'^\{"\$date":'),
    (_BINARY, r'^\{"\$binary":'),
    (tk.TEXT, r'^\{"\$binary":.*"(subType|\$type)":"0?4"'),  # a UUID
)
_KIND_OF_TYPE = {"BOOLEAN": tk.BOOLEAN, "TIMESTAMP_LTZ": _DATE, "VARBINARY": _BINARY}
_KIND_OF_TYPE |= dict.fromkeys(("BIGINT", "DOUBLE", "DECIMAL"), tk.NUMBER)
_SKEW_MS = 60_000  # between the clocks of the database and its connector
_NO_DOCUMENT = (
    "Passed over updates that carry no document. That is harmless if it was deleted right after. "
    "Otherwise set the connector's capture.mode=change_streams_update_full, and take a new snapshot."
)


class _Where(msgspec.Struct, gc=False):
    db: str | None = None
    collection: str | None = None
    name: str | None = None
    snapshot: str | bool | None = None
    ord: Long | None = None
    ts_ms: Long | None = None


class _Event(msgspec.Struct, gc=False):
    op: str | None = None
    before: str | None = None
    after: str | None = None
    filter: str | None = None
    patch: str | None = None
    description: Raw = msgspec.field(default=tk.NULL, name="updateDescription")
    source: _Where | None = None
    ts_ms: Long | None = None
    payload: "_Event | None" = None


_DECODE = msgspec.json.Decoder(_Event | None).decode


class _Documents(Dialect):
    adaptive = True

    def arrange(self, tokens: dict[str, pa.Array], columns: Mapping[str, TypedColumn]) -> dict[str, pa.Array]:
        arranged = _cases_apart(tokens, columns)
        for name, own in list(arranged.items()):
            if name == _ID or not (unfit := _unfit(own, columns.get(name.casefold()))).any():
                continue
            arranged[name], texts = tk.only(own, ~unfit), tk.only(own, unfit)
            if (other := arranged.get(text_column(name))) is not None:
                clash = unfit & tk.mask(other.is_valid())
                tk.refuse(own, clash, f"belongs in {text_column(name)!r}. Declare {name!r} as STRING")
                texts = pc.coalesce(texts, other)
            arranged[text_column(name)] = texts
        return arranged

    def respell(
        self, schema: bytes, name: str, tokens: pa.Array, shape: Shape | None, known: TypedColumn | None
    ) -> Spelled:
        if name == _ID:
            return _identities(tokens, known)
        kinds = _kinds(tokens)
        found = set(np.unique(kinds).tolist()) - {tk.NOTHING}
        wrapped = tk.only(tokens, tk.kinds(tokens) >= tk.OBJECT)
        values = pc.coalesce(tk.each(wrapped, _unwrapped, pa.string(), "is not Extended JSON"), tokens)
        if known.type.kind in TEXTS if known else found and (len(found) > 1 or owner_of(name) != name):
            return Spelled(values, Shape(known.type if known else STRING), known)
        if not known and found == {tk.NUMBER} and not (tk.kinds(values) == tk.NUMBER).any():  # only NaN
            return Spelled(values, Shape(DOUBLE), known)
        return Spelled(values, _SHAPES.get(int(kinds[kinds.astype(bool).argmax()])), known)


def _cases_apart(tokens: dict[str, pa.Array], columns: Mapping[str, TypedColumn]) -> dict[str, pa.Array]:
    """One column for a name in any letter case, and a second where one document has two spellings."""
    stored = {_ID, *(column.name for column in columns.values())}
    first: dict[str, str] = {}
    for name in sorted(tokens, key=lambda name: (name != _ID, name not in stored)):
        first.setdefault(name.casefold(), name)
    arranged = {name: own for name, own in tokens.items() if first[name.casefold()] == name}
    for name in [name for name in tokens if name not in arranged]:
        taken = arranged[first[name.casefold()]]
        arranged[first[name.casefold()]] = pc.coalesce(taken, tokens[name])
        if (both := tk.mask(pc.and_(taken.is_valid(), tokens[name].is_valid()))).any():
            arranged[second_column(name)] = tk.only(tokens[name], both)
    return arranged


def _kinds(tokens: pa.Array) -> NDArray[np.int8]:
    """What each value is to MongoDB. All that is stored as text counts as text."""
    kinds = tk.kinds(tokens)
    if (nested := kinds >= tk.OBJECT).any():
        kinds[nested] = tk.TEXT
        for kind, pattern in _WRAPPERS:
            kinds[tk.mask(pc.match_substring_regex(tokens, pattern))] = kind
    return kinds


def _unfit(tokens: pa.Array, known: TypedColumn | None) -> tk.Mask:
    """The values that a column cannot hold. Messages cannot be loaded again, so a column keeps its type."""
    kinds, wanted = _kinds(tokens), _KIND_OF_TYPE.get(known.type.kind) if known else None
    unfit = np.zeros(len(tokens), bool)
    if known and wanted and known.state != "declared":
        unfit = (kinds != wanted) & (kinds != tk.NOTHING)
        if known.type.kind == "DECIMAL":
            unfit &= ~tk.mask(pc.starts_with(tokens, '{"$numberDecimal":'))
        if known.type == DOUBLE:
            unfit |= numbers.rounded_by_double(_whole_numbers(tokens, kinds == tk.NUMBER))
    if wanted == _DATE or (not known and (kinds[kinds != tk.NOTHING] == _DATE).all()):
        ms = _whole_numbers(tokens, kinds == _DATE).cast(pa.float64()).fill_null(0).to_numpy()
        unfit |= (ms < _FIRST_MS) | (ms > _LAST_MS)
    return unfit


def _whole_numbers(tokens: pa.Array, which: tk.Mask) -> pa.Array:
    """The digits of those tokens that are integers or milliseconds, in whatever wrappers."""
    found = pc.extract_regex(tk.only(tokens, which), r'^(?:\{"\$(?:date|numberLong)":)*"?(?P<n>-?\d+)"?\}*$')
    return pc.struct_field(found, "n")


class Bson(Parser):
    """A column for each top-level field. The key is `_id`."""

    name = "debezium-bson"
    dialect: Dialect = _Documents()

    def parse(self, records: Records, known: Collection[Origin]) -> Parsed:
        """The changes of some messages."""
        parsed, looked_up = Parsed(), set[Origin]()  # the collections whose updates come with documents
        # An update that names no document, and the source's time by which a delete must explain it.
        awaited: dict[Origin, tuple[int, int]] = {}
        for row, found in json_messages(records, _DECODE, self.name, parsed):
            if found is None:
                if (orphan := orphaned(records, row, known, parsed)) and (key := _from_key(orphan[1])):
                    _add(parsed, row, orphan[0], "d", key, SourceInfo())
                continue
            event = found.payload or found
            where = event.source or _Where()
            origin = (where.db or "", "", where.collection or "")
            source = SourceInfo(ts_ms=where.ts_ms, name=where.name, snapshot=where.snapshot, ord=where.ord)
            if event.op not in ("c", "r", "u", "d"):
                if reason := why_no_change(records.values[row], self.name):
                    parsed.bad.append(Bad(row, reason))
                continue
            if event.op == "d":
                awaited.pop(origin, None)
            elif origin in awaited and (where.ts_ms or 0) > awaited[origin][1]:
                _add(parsed, awaited.pop(origin)[0], origin, "u", None, source)
            if event.op != "d" and (event.op != "u" or event.after or event.patch):
                if event.description != tk.NULL:
                    looked_up.add(origin)
                _add(parsed, row, origin, event.op, event.after, source)
            elif (
                event.op == "d" or origin not in looked_up
            ):  # else the document is gone, and a delete follows
                key = _from_key(records.keys[row] or b"") if records.keys else None
                if (document := key or event.before or event.filter) or event.op == "d":
                    _add(parsed, row, origin, event.op, document, source, incomplete=event.op == "u")
                else:
                    awaited.setdefault(origin, (row, (event.ts_ms or where.ts_ms or 0) + _SKEW_MS))
        parsed.warnings += [(origin, _NO_DOCUMENT) for origin in awaited]
        return parsed


def _add(
    parsed: Parsed,
    row: int,
    origin: Origin,
    op: str,
    document: str | None,
    source: SourceInfo,
    *,
    incomplete: bool = False,
) -> None:
    if document is None:
        reason = "the change has no document. Set the connector's capture.mode=change_streams_update_full"
        if op == "d":
            reason = (
                "the delete does not say which document it is of. Read it from Kafka, whose keys do, or "
                "set the connector's capture.mode=change_streams_update_full_with_pre_image"
            )
        parsed.bad.append(Bad(row, reason, origin))
        return
    try:
        image = Raw(msgspec.json.format(document.encode(), indent=-1))
    except (ValueError, RecursionError) as error:
        reason = tk.TOO_DEEP if isinstance(error, RecursionError) else f"the document is not JSON ({error})"
        parsed.bad.append(Bad(row, reason, origin))
        return
    before, after = (image, tk.NULL) if op == "d" else (tk.NULL, image)
    parsed.add(row, origin, Message(op, before, after, source, key=[_ID], incomplete=incomplete))


def _from_key(key: bytes) -> str | None:
    """A message's key is as `{"id": "{\\"$oid\\": \\"...\\"}"}`."""
    try:
        return f'{{"{_ID}":{msgspec.json.decode((members(key) or {})["id"], type=str)}}}'
    except (KeyError, ValueError):
        return None


def _identities(tokens: pa.Array, known: TypedColumn | None) -> Spelled:
    """Integers while all are. Otherwise text in which ids of different types never meet."""
    whole = pc.replace_substring_regex(tokens, r'^\{"\$number(?:Long|Int)":"(-?\d+)"\}$', r"\1")
    others = tk.mask(pc.invert(pc.match_substring_regex(whole, r"^-?(0|[1-9]\d*)$")))
    if known is None or known.state == "guess":
        texts = others.any() or (known is not None and known.type == STRING)
        known = replace(known or TypedColumn(_ID, BIGINT, textual=True), type=STRING if texts else BIGINT)
    if known.type.kind not in TEXTS:
        tk.refuse(
            tokens, others, f"is no integer, but `_id` is {known.type}. Declare it as STRING in a new table"
        )
        return Spelled(whole, None, known)
    ids = pc.replace_substring_regex(tokens, r'^\{"\$oid":("[0-9a-f]{24}")\}$', r"\1")
    rest = tk.mask(pc.equal(ids, tokens))
    return Spelled(
        pc.coalesce(tk.each(tk.only(tokens, rest), _identity, pa.string(), "is no id"), ids), None, known
    )


def _identity(token: str) -> str:
    value = _relaxed(json.loads(token))
    if (
        isinstance(value, float) and value.is_integer() and abs(value) < 2**63
    ):  # MongoDB holds 1 and 1.0 to be one id
        value = int(value)
    if isinstance(value, int) and not isinstance(value, bool):
        value = {"$numberLong": str(value)}
    plain = isinstance(value, str) and not _LIKE_OTHERS.match(value)
    if not isinstance(value, str | dict):
        value = {"$numberDouble": repr(value)} if isinstance(value, float) else {"$literal": value}
    return _dumps(value if plain else _dumps(value))


def _unwrapped(token: str) -> str:
    """The token that stands for an object or an array."""
    value = _relaxed(json.loads(token))
    match value:
        case {"$oid": str(text)} | {"$numberDecimal": str(text)} | {"$numberDouble": str(text)}:
            return _dumps(text if len(value) == 1 else value)
        case {"$date": dict() | str() as when}:
            moment = when if isinstance(when, str) else _iso(int(when["$numberLong"]))
            return _dumps(moment or value)
        case {"$binary": {"base64": str(text), "subType": "04"}}:
            return _dumps(str(uuid.UUID(bytes=base64.b64decode(text, validate=True))))
        case {"$binary": {"base64": str(text)}}:
            return _dumps(text)
    return _dumps(value)


def _relaxed(value: Any) -> Any:
    """Relaxed Extended JSON, from the canonical or the legacy form."""
    if isinstance(value, list):
        return list(map(_relaxed, value))
    match value:
        case {"$numberLong": str(text)} | {"$numberInt": str(text)} if len(value) == 1:
            return int(text)
        case {"$numberDouble": str(text)} if text not in ("NaN", "Infinity", "-Infinity"):
            return float(text)
        case {"$date": when}:
            return _date(_relaxed(when))
        case {"$binary": str(text), "$type": str(kind)}:
            return {"$binary": {"base64": text, "subType": kind.zfill(2).lower()}}
        case {"$regex": str(pattern), "$options": str(options)}:
            return {"$regularExpression": {"pattern": pattern, "options": options}}
        case dict():
            return {name: _relaxed(member) for name, member in value.items()}
    return value


def _date(when: object) -> dict[str, Any]:
    if isinstance(when, str):
        moment = datetime.fromisoformat(when)
        when = (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // _MS
    if not isinstance(when, int):
        raise ValueError(when)
    return {"$date": (when >= 0 and _iso(when)) or {"$numberLong": str(int(when))}}


def _iso(ms: int) -> str | None:
    try:
        moment = _EPOCH + ms * _MS
    except OverflowError:
        return None
    return moment.isoformat(timespec="milliseconds" if ms % 1000 else "seconds").replace("+00:00", "Z")


def _dumps(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
