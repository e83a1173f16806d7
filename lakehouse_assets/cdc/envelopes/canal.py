"""Canal's flat JSON messages, in which every value is text and `mysqlType` says what it means."""

import base64
import re
from collections.abc import Collection
from functools import lru_cache, partial

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Raw

from lakehouse_assets.cdc.decode.messages import Dialect, Long, Message, Source
from lakehouse_assets.cdc.envelopes import ddl
from lakehouse_assets.cdc.envelopes.parser import Bad, Parsed, Parser, json_messages, mistaken
from lakehouse_assets.cdc.envelopes.pieces import Records
from lakehouse_assets.cdc.spec import Origin
from lakehouse_assets.text import cells
from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.columns import Spelled, TypedColumn
from lakehouse_assets.text.shapes import MAX_DIGITS, Shape
from storage_core.types.datatypes import BYTES, FLOATS, INTEGERS, STRING, Type

_OPS = {"INSERT": "c", "INIT": "c", "UPDATE": "u", "DELETE": "d"}
_PASSED = ("QUERY", "GTID", "XACOMMIT", "XAROLLBACK", "MHEARTBEAT", "TIDB_WATERMARK")
_LABELS = re.compile(r"'((?:[^']|'')*+)'")
_DEFINITION = re.compile(r"(\w+)\s*(?:\(\s*([0-9]{1,9})\s*(?:,\s*([0-9]{1,9})\s*)?\))?")
_INTEGER_BITS = {"bool": 8, "boolean": 8, "tinyint": 8, "smallint": 16, "year": 16, "mediumint": 24}
_INTEGER_BITS |= {"int": 32, "integer": 32, "bigint": 64, "serial": 65}
_UNSIGNED_64 = Type("DECIMAL", size=20)
_OTHERS = {"float": Type("FLOAT"), "double": Type("DOUBLE"), "real": Type("DOUBLE"), "date": Type("DATE")}
_BINARY = re.compile(r"\w*(binary|blob|point|linestring|polygon|collection)|geometry")


class _Rows(msgspec.Struct, gc=False, rename="camel"):
    type: str
    database: str | None = None
    table: str | None = None
    es: Long | None = None
    ts: Long | None = None  # when Canal read it
    gtid: str | None = None
    is_ddl: bool = False
    data: list[Raw] | None = None
    old: list[Raw] | None = None
    mysql_type: Raw = tk.NULL
    pk_names: list[str] | None = None
    sql: str | None = None


_DECODE = msgspec.json.Decoder(_Rows | None).decode


class _MySQLText(Dialect):
    typed = True

    def shapes(self, schema: bytes) -> dict[str, Shape]:
        return _shapes(schema)

    def respell(
        self, schema: bytes, name: str, tokens: pa.Array, shape: Shape | None, known: TypedColumn | None
    ) -> Spelled:
        is_text = tk.kinds(tokens) == tk.TEXT
        if shape is None or not is_text.any():
            return Spelled(tokens, shape, known)
        kind, definition = shape.type.kind, _definitions(schema)[name]
        values = tk.unquoted(tk.only(tokens, is_text))
        if kind in (*INTEGERS, *FLOATS, "DECIMAL", "BOOLEAN"):
            values = pc.replace_substring_regex(values, r"^0+(\d)", r"\1")  # ZEROFILL, and the year 0000
            values = tk.only(values, tk.mask(pc.match_substring_regex(values, cells.NUMBER)))
        elif shape.type == BYTES:
            values = cells.quoted(tk.each(values, _base64, pa.string(), "is not binary data in ISO 8859-1"))
        elif definition[:4].lower() in ("enum", "set(") and (labels := _LABELS.findall(definition)):
            spell = _label if definition[0] in "eE" else _labels
            values = cells.quoted(tk.each(values, partial(spell, labels), pa.string(), "has no label"))
        else:
            return Spelled(tokens, shape, known)
        return Spelled(pc.coalesce(values, tokens), shape, known)


class Canal(Parser):
    """One message holds the rows of one statement. `old` holds only the columns that changed."""

    name = "canal-json"
    dialect: Dialect = _MySQLText()

    def parse(self, records: Records, known: Collection[Origin]) -> Parsed:
        """The changes of some messages."""
        parsed = Parsed()
        for row, found in json_messages(records, _DECODE, self.name, parsed):
            if found is None:
                continue
            origin = (found.database or "", "", found.table or "")
            # It is the set of all transactions so far, even while that has only one.
            source = Source(ts_ms=found.es, gtid=found.gtid and found.gtid + "," * (":" in found.gtid))
            if found.type == "TRUNCATE" and ddl.truncates_table(found.sql):
                parsed.add(row, origin, Message("t", source=source))
            elif found.is_ddl or found.type in _PASSED:
                time = max(found.es or 0, found.ts or 0)
                ddl.note(parsed, row, origin, found.sql if found.is_ddl else None, time)
            elif (op := _OPS.get(found.type)) is None:
                reason = f"the type {found.type[:30]!r} is not one of Canal's INSERT, UPDATE and DELETE"
                parsed.bad.append(Bad(row, mistaken(records.values[row], self.name) or reason))
            elif (images := found.old if op == "d" and found.data is None else found.data) is None:
                parsed.bad.append(Bad(row, "the message has no `data`", origin))
            elif op == "u" and found.old and len(found.old) != len(images):
                parsed.bad.append(Bad(row, "`old` and `data` differ in length", origin))
            else:
                olds = images if op == "d" else (op == "u" and found.old) or [tk.NULL] * len(images)
                for old, image in zip(olds, images, strict=True):
                    message = Message(
                        op, old, image, source, found.mysql_type, key=found.pk_names, ts_ms=found.ts
                    )
                    parsed.add(row, origin, message)
        return parsed


@lru_cache(maxsize=1024)
def _definitions(schema: bytes) -> dict[str, str]:
    return msgspec.json.decode(schema, type=dict[str, str] | None) or {}


@lru_cache(maxsize=1024)
def _shapes(schema: bytes) -> dict[str, Shape]:
    kinds = {name: definition.lower() for name, definition in _definitions(schema).items()}
    return {name: Shape(_type(it), "json" if it == "json" else "plain") for name, it in kinds.items()}


def _type(definition: str) -> Type:
    """As from MySQL itself, except where Canal, or a tool that imitates it, tells less."""
    if not (found := _DEFINITION.match(definition)):
        return STRING
    word, size, scale = found[1], int(found[2]) if found[2] else None, int(found[3] or 0)
    if word in _INTEGER_BITS:
        bits = _INTEGER_BITS[word] + ("unsigned" in definition or "zerofill" in definition)
        return next((Type(it) for at, it in enumerate(INTEGERS) if bits <= 8 << at), _UNSIGNED_64)
    if word == "bit":
        return Type("BOOLEAN") if size == 1 else Type("BIGINT") if size and size < 64 else _UNSIGNED_64
    if word in ("decimal", "numeric", "dec", "fixed") and size and scale <= size <= MAX_DIGITS:
        return Type("DECIMAL", size=size, scale=scale)
    if word in ("datetime", "timestamp"):  # the latter is in Canal's own time zone, which it does not name
        return Type("TIMESTAMP", size=6 if size is None else min(size, 6))
    return BYTES if _BINARY.fullmatch(word) else _OTHERS.get(word, STRING)


def _base64(text: str) -> str:
    return base64.b64encode(text.encode("latin-1")).decode()


def _label(labels: list[str], text: str) -> str:
    """An ENUM comes as its index, counted from 1."""
    if not text.isdecimal():
        return text
    if int(text) > len(labels):
        raise ValueError(text)
    return labels[int(text) - 1].replace("''", "'") if int(text) else ""


def _labels(labels: list[str], text: str) -> str:
    """A SET comes as a mask of bits, in a signed integer."""
    if not text.removeprefix("-").isdecimal():
        return text
    bits = int(text) % 2**64
    if bits >> len(labels):
        raise ValueError(text)
    return ",".join(label.replace("''", "'") for at, label in enumerate(labels) if bits >> at & 1)
