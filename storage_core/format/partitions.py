"""Partition values: their bytes in manifests, and their folders."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from storage_core.errors import InvalidInput
from storage_core.format.binary_row import decode_row, per_milli
from storage_core.format.schema import TableSchema
from storage_core.types.datatypes import BINARIES, FLOATS, TIMESTAMPS, Type, is_any_text
from storage_core.types.values import Row, java_float, to_array, to_python

_ESCAPED = re.compile(r"""[\x00-\x1f\x7f"#%'*/:=?\\{}\[\]^]""")
# Java's idea of white space, which leaves out the no-break spaces.
_BLANK = re.compile(r"[^\S\x85\xa0\u2007\u202f]*")
_MAX_FOLDER_BYTES = 255


@lru_cache(maxsize=16_384)
def partition_values(partition: bytes, schema: TableSchema) -> Row:
    """A partition's values, in stored form."""
    return decode_row(partition, schema.types(schema.partition_by))


def python_values(partition: bytes, schema: TableSchema) -> Row:
    """A partition's values, as users see them."""
    return to_python(partition_values(partition, schema), schema.types(schema.partition_by))


def partition_table(partitions: Sequence[bytes], schema: TableSchema) -> pa.Table:
    """One row for each partition."""
    rows = [partition_values(partition, schema) for partition in partitions]
    fields = enumerate(schema.select(schema.partition_by))
    return pa.table({field.name: to_array((row[i] for row in rows), field.type) for i, field in fields})


def describe(partition: bytes, schema: TableSchema) -> str:
    """A partition as a message names it."""
    values = zip(schema.partition_by, python_values(partition, schema), strict=True)
    return "/".join(f"{name}={'NULL' if value is None else value}" for name, value in values)


@lru_cache(maxsize=4096)
def partition_folder(partition: bytes, schema: TableSchema) -> str:
    """The partition's path below the table, with a slash at its end unless it is empty."""
    parts = []
    fields = schema.select(schema.partition_by)
    for field, value in zip(fields, partition_values(partition, schema), strict=True):
        text = "" if value is None else _spell(value, field.type, schema.options.legacy_partition_names)
        shown = schema.options.default_partition if _BLANK.fullmatch(text) else text
        parts.append(f"{_escape(field.name)}={_escape(shown)}/")
    return "".join(parts)


def is_overlong(partition: bytes, schema: TableSchema) -> bool:
    """Whether one of the partition's folders has a name that file systems refuse."""
    return max(map(len, partition_folder(partition, schema).encode().split(b"/"))) > _MAX_FOLDER_BYTES


def overlong_row(rows: pa.Table, partition_by: Sequence[str]) -> tuple[int, str] | None:
    """A row whose partition value is too long for a folder's name, and the reason to give for it."""
    for name in partition_by:
        if name not in rows.column_names or not is_any_text(rows[name].type):
            continue
        room, sizes = _MAX_FOLDER_BYTES - len(_escape(name).encode()) - 1, pc.binary_length(rows[name])
        for value in pc.unique(rows[name].filter(pc.greater(sizes, room // 3))).to_pylist():
            if (size := len(_escape(value).encode())) > room and not _BLANK.fullmatch(value):
                return pc.index(rows[name], value).as_py(), (
                    f"column {name!r}: a partition value takes {size} bytes in its folder's name, which has "
                    f"room for {room}. Shorten the value, or partition by another column"
                )
    return None


def check_folders(rows: pa.Table, partition_by: Sequence[str]) -> None:
    """Refuse rows whose partition can have no folder."""
    if found := overlong_row(rows, partition_by):
        raise InvalidInput(f"{found[1]}.")


def _escape(text: str) -> str:
    return _ESCAPED.sub(lambda match: f"%{ord(match[0]):02X}", text)


def _spell(value: Any, kind: Type, legacy: bool) -> str:
    if kind.kind == "BOOLEAN":
        return "true" if value else "false"
    if kind.kind == "DECIMAL":
        return format(value, "f")
    if kind.kind in FLOATS:
        return java_float(value, single=kind.kind == "FLOAT")
    if kind.kind in BINARIES:
        return str(value.decode(errors="replace"))
    if kind.kind in TIMESTAMPS:
        seconds, nanos = divmod(value * (1_000_000 // per_milli(kind)), 10**9)
        whole, fraction = str(np.datetime64(seconds, "s")), f"{nanos:09}"
        if not legacy:
            return whole.replace("T", " ") + _fraction(fraction, kind.size)
        digits = -(-len(fraction.rstrip("0")) // 3) * 3
        return f"{whole}.{fraction[:digits]}" if nanos else whole.removesuffix(":00")
    if kind.kind == "DATE" and not legacy:
        return str(np.datetime64(value, "D"))
    if kind.kind == "TIME" and not legacy:
        clock = str(np.datetime64(value // 1000, "s"))[11:]
        millis = f"{value % 1000:03}"
        return f"{clock}.{(millis.rstrip('0') or '0')[: kind.size]}" if kind.size else clock
    return str(value)


def _fraction(digits: str, precision: int) -> str:
    return f".{digits[:precision]}" if precision else ""
