"""MySQL's binary JSON, written as the very text that a SELECT gives."""

import base64
import json
import re
import struct
from decimal import Decimal
from typing import Any

from lakehouse_assets.cdc.sources.mysql.cursor import Cursor
from lakehouse_assets.cdc.sources.mysql.table_map import decimal_bytes

MAX_DEPTH = 101  # the server allows 100
TEXT = b"\xff"  # no type of MySQL's: it marks a document that we have already written as text

Node = dict[str, Any] | list[Any] | str  # a leaf is its JSON text

_quoted = json.JSONEncoder(ensure_ascii=False).encode
_INTEGERS = {5: "<h", 6: "<H", 7: "<i", 8: "<I", 9: "<q", 10: "<Q"}
_LITERALS = ("null", "true", "false")
_STEP = re.compile(r'\.("(?:[^"\\]|\\.)*"|[^.\[]+)|\[(last)?\s*(-?\s*\d+)?\]')
_REPLACE, _INSERT, _REMOVE = range(3)


def json_text(data: bytes) -> str:
    """A document's text."""
    return data[1:].decode() if data[:1] == TEXT else _written(_document(data))


def patched(before: bytes, edits: bytes) -> bytes:
    """A document after the edits that `binlog_row_value_options=PARTIAL_JSON` logs in its place."""
    root, cursor = [_document(before)], Cursor(edits)
    while cursor:
        operation = cursor.number(1)
        holder: Any = root
        place: Any = 0
        for name, last, index in _STEP.findall(cursor.counted().decode()):
            holder = holder[place]
            if not isinstance(holder, dict if name else list):
                raise ValueError("a JSON edit does not fit its document")
            if name:
                place = json.loads(name) if name[0] == '"' else name
            else:
                place = max(int(index.replace(" ", "") or 0) + (len(holder) - 1 if last else 0), 0)
        if operation == _REMOVE:
            del holder[place]
        elif operation == _INSERT and isinstance(holder, list):
            holder.insert(place, _document(cursor.counted()))
        else:
            holder[place] = _document(cursor.counted())
            if isinstance(holder, dict) and operation == _INSERT:
                for key in sorted(holder, key=lambda key: (len(key.encode()), key.encode())):
                    holder[key] = holder.pop(key)
    return TEXT + _written(root[0]).encode()


def _written(node: Node) -> str:
    if isinstance(node, str):
        return node
    if isinstance(node, list):
        return f"[{', '.join(map(_written, node))}]"
    return "{" + ", ".join([f"{_quoted(key)}: {_written(value)}" for key, value in node.items()]) + "}"


def _document(data: bytes) -> Node:
    # A NOT NULL column that was given no value is empty, and reads as null.
    return _value(data, data[0], 1, 0) if data else "null"


def _value(data: bytes, kind: int, at: int, depth: int) -> Node:
    if kind == 12:
        return _quoted(_sized(data, at).decode())
    if kind < 4:
        return _container(data, kind, at, depth)
    if kind in _INTEGERS:
        return str(struct.unpack_from(_INTEGERS[kind], data, at)[0])
    if kind == 4:
        return _LITERALS[data[at]]
    if kind == 11:
        return _double(struct.unpack_from("<d", data, at)[0])
    if kind == 15:
        return _opaque(data[at], _sized(data, at + 1))
    raise ValueError(f"JSON has no type {kind}")


def _container(data: bytes, kind: int, start: int, depth: int) -> Node:
    if depth > MAX_DEPTH:
        raise ValueError("JSON nests too deeply")
    code, width = ("I", 4) if kind & 1 else ("H", 2)
    (count,) = struct.unpack_from(f"<{code}", data, start)
    at = start + 2 * width
    keys = []
    if kind < 2:
        entries = struct.iter_unpack(f"<{code}H", data[at : (at := at + count * (width + 2))])
        keys = [data[start + offset : start + offset + size].decode() for offset, size in entries]
    values = []
    for inner, offset in struct.iter_unpack(f"<B{code}", data[at : at + count * (width + 1)]):
        inlined = 4 <= inner <= (8 if kind & 1 else 6)
        values.append(_value(data, inner, at + 1 if inlined else start + offset, depth + 1))
        at += width + 1
    if len(values) < count:
        raise ValueError("JSON ends too early")
    return dict(zip(keys, values, strict=True)) if kind < 2 else values


def _sized(data: bytes, at: int) -> bytes:
    size = 0
    for shift in range(0, 35, 7):
        size |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            break
    return data[at : at + size]


def _double(number: float) -> str:
    """The shortest digits, as in Python, but MySQL has its own idea of when to use an exponent."""
    text = repr(number)
    if "e" not in text and (abs(number) < 1e15 or not text.endswith(".0")):
        return text
    exact = Decimal(text).normalize()
    return f"{exact:f}" if -15 <= exact.adjusted() < 0 else f"{exact:e}".replace("+", "")


def _opaque(code: int, data: bytes) -> str:
    if code == 246:
        return _decimal(data[0], data[1], data[2:])
    if code not in (7, 10, 11, 12):
        return _quoted(f"base64:type{code}:{base64.encodebytes(data).decode().rstrip()}")
    (packed,) = struct.unpack("<q", data)
    whole, micros = divmod(abs(packed), 1 << 24)
    rest = f"{whole >> 6 & 63:02}:{whole & 63:02}.{micros:06}"
    if code == 11:
        return f'"{"-" * (packed < 0)}{whole >> 12:02}:{rest}"'
    year, month = divmod(whole >> 22, 13)
    date = f"{year:04}-{month:02}-{whole >> 17 & 31:02}"
    return f'"{date}"' if code == 10 else f'"{date} {whole >> 12 & 31:02}:{rest}"'


def digit_groups(size: int, scale: int) -> list[int]:
    """How many digits each big-endian word of a binary decimal holds."""
    whole = size - scale
    return [count for count in (whole % 9, *[9] * (whole // 9 + scale // 9), scale % 9) if count]


def _decimal(size: int, scale: int, data: bytes) -> str:
    negative = data[0] < 0x80
    cursor = Cursor(bytes(byte ^ (0xFF * negative) for byte in (data[0] ^ 0x80, *data[1:])))
    text = "".join(
        f"{int.from_bytes(cursor.take(decimal_bytes(count))):0{count}}" for count in digit_groups(size, scale)
    )
    whole, fraction = text[: size - scale].lstrip("0") or "0", text[size - scale :]
    return f"{'-' * negative}{whole}{'.' * bool(scale)}{fraction}"
