"""Canal's flat JSON messages, in which every value is text and `mysqlType` says what it means."""

import base64
from collections.abc import Collection, Sequence
from functools import lru_cache, partial

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Raw

from lakehouse_assets.cdc.decode.messages import Dialect, Long, Message, SourceInfo
from lakehouse_assets.cdc.envelopes import ddl
from lakehouse_assets.cdc.envelopes.parser import Bad, Parsed, Parser, json_messages, mistaken
from lakehouse_assets.cdc.envelopes.pieces import Records
from lakehouse_assets.cdc.mysql_dialect.types import MySQLColumn, column_of
from lakehouse_assets.cdc.spec import Origin
from lakehouse_assets.text import cells
from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.columns import Spelled, TypedColumn
from lakehouse_assets.text.shapes import Shape
from storage_core.types.datatypes import BYTES, FLOATS, INTEGERS, STRING, Type

_OPS = {"INSERT": "c", "INIT": "c", "UPDATE": "u", "DELETE": "d"}
_PASSED = ("QUERY", "GTID", "XACOMMIT", "XAROLLBACK", "MHEARTBEAT", "TIDB_WATERMARK")
_ANY_BITS = Type("DECIMAL", size=20)
_WIDER_BIT = f"does not fit a BIT of length 1. Declare the column as {_ANY_BITS}, and reload the table"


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
        if shape is None:
            return Spelled(tokens, shape, known)
        kind, column = shape.type.kind, _columns(schema)[name]
        values = tk.unquoted(tk.only(tokens, tk.kinds(tokens) == tk.TEXT))
        if kind in (*INTEGERS, *FLOATS, "DECIMAL", "BOOLEAN"):
            values = pc.replace_substring_regex(values, r"^0+(\d)", r"\1")  # ZEROFILL, and the year 0000
            values = tk.only(values, tk.mask(pc.match_substring_regex(values, cells.NUMBER)))
            if known and _keeps(known.type, shape.type, _definitions(schema)[name], values):
                shape = Shape(known.type)
            elif kind == "BOOLEAN" and not (known and known.state == "declared"):
                tk.refuse(tokens, tk.mask(pc.match_substring_regex(values, r"[2-9]|..")), _WIDER_BIT)
        elif shape.type == BYTES:
            values = cells.quoted(tk.each(values, _base64, pa.string(), "is not binary data in ISO 8859-1"))
        elif column and column.labels:
            spell = _label if column.kind == "enum" else _labels
            values = cells.quoted(tk.each(values, partial(spell, column.labels), pa.string(), "has no label"))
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
            source = SourceInfo(ts_ms=found.es, gtid=found.gtid and found.gtid + "," * (":" in found.gtid))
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
def _columns(schema: bytes) -> dict[str, MySQLColumn | None]:
    return {name: column_of(name, definition) for name, definition in _definitions(schema).items()}


@lru_cache(maxsize=1024)
def _shapes(schema: bytes) -> dict[str, Shape]:
    return {name: _shape(it, "(" in _definitions(schema)[name]) for name, it in _columns(schema).items()}


def _shape(column: MySQLColumn | None, sized: bool) -> Shape:
    """The binary log's type, except where Canal tells less. Tools that imitate it leave sizes out."""
    if column is None or column.kind == "vector":
        return Shape(STRING)
    if column.kind == "decimal" and (column.is_wide or not sized or column.scale > column.size):
        return Shape(STRING)
    if column.kind in ("datetime", "timestamp"):  # the latter is in Canal's time zone, which it does not name
        return Shape(Type("TIMESTAMP", size=min(column.size, 6) if sized else 6))
    return Shape(column.type, "json" if column.kind == "json" else "plain")


def _keeps(stored: Type, wanted: Type, definition: str, numbers: pa.Array) -> bool:
    """Whether a column keeps the type that the release 0.1.0 gave to a bare `bit` or a `float(30)`.

    The latter does for as long as a FLOAT gives each number back as it is written.
    """
    if (stored.kind, wanted.kind) != ("FLOAT", "DOUBLE") or not definition.lower().startswith("float"):
        return wanted.kind == "BOOLEAN" and stored == _ANY_BITS
    exact = numbers.cast(pa.float64())
    return bool(exact.cast(pa.float32()).cast(pa.string()).cast(pa.float64()).equals(exact))


def _base64(text: str) -> str:
    return base64.b64encode(text.encode("latin-1")).decode()


def _label(labels: Sequence[str], text: str) -> str:
    """An ENUM comes as its index, counted from 1."""
    if not text.isdecimal():
        return text
    if int(text) > len(labels):
        raise ValueError(text)
    return labels[int(text) - 1] if int(text) else ""


def _labels(labels: Sequence[str], text: str) -> str:
    """A SET comes as a mask of bits, in a signed integer."""
    if not text.removeprefix("-").isdecimal():
        return text
    bits = int(text) % 2**64
    if bits >> len(labels):
        raise ValueError(text)
    return ",".join(label for at, label in enumerate(labels) if bits >> at & 1)
