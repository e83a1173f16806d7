"""The log's encoding of each type, as Arrow arrays."""

from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.cdc.changes import unfit
from lakehouse_assets.cdc.mysql_dialect.types import MAX_DIGITS, MySQLColumn
from lakehouse_assets.cdc.sources.database import Reading
from lakehouse_assets.cdc.sources.mysql import dates
from lakehouse_assets.cdc.sources.mysql.binary_json import digit_groups, json_text
from lakehouse_assets.cdc.sources.mysql.cells import (
    Cells,
    Matrix,
    Numbers,
    big_endian,
    digits,
    little_endian,
    texts,
)
from lakehouse_assets.cdc.sources.mysql.table_map import Logged, decimal_bytes
from storage_core.types.datatypes import FLOATS, TEXTS


def values(logged: Logged, cells: Cells) -> pa.Array:
    """The values of a column that holds neither dates nor text."""
    column, width = logged.column, logged.width
    match column.kind:
        case "integer" if not column.unsigned:
            spare = 64 - 8 * width
            numbers = little_endian(cells.matrix(width)) << spare >> spare
            return cells.array(numbers).cast(column.type.arrow)
        case "integer" | "bit":
            numbers = (big_endian if column.kind == "bit" else little_endian)(cells.matrix(width))
            return cells.array(numbers.view(np.uint64)).cast(column.type.arrow)
        case "float" | "double":
            return cells.array(cells.matrix(width).view(f"<f{width}").ravel())
        case "year":
            years = cells.matrix(1).ravel().astype(np.int16)
            return cells.array(np.where(years, years + 1900, years))
        case "decimal":
            return _decimals(column, cells, width)
        case "time":
            return _times(column, cells, width)
        case "enum" | "set":
            return _labels(column, cells, width)
        case "json":
            documents = cells.binary().dictionary_encode()  # an update mostly repeats the document
            written = [json_text(document) for document in documents.dictionary.to_pylist()]
            return pa.array(written, pa.string()).take(documents.indices)
        case "vector":
            return vectors(cells)
    if not column.size:
        return cells.binary()
    # The log leaves out the zeros that pad a BINARY.
    padding = pc.binary_repeat(b"\0", pa.array(np.maximum(column.size - (cells.ends - cells.starts), 0)))
    return pc.binary_join_element_wise(cells.binary(), padding, b"")


def wide_decimals(column: MySQLColumn, texts: pa.Array, reading: Reading) -> dict[str, pa.Array]:
    """The values of a decimal with more digits than a table's can have, in the type that the table has."""
    held = reading.types.get(column.name, column.type)
    if held.kind in TEXTS:
        return {column.name: texts}
    if held.kind in FLOATS:
        return {column.name: texts.cast(held.arrow)}
    return unfit.with_text(
        column.name, unfit.decimals(texts, held if held.kind == "DECIMAL" else column.type), texts
    )


def vectors(cells: Cells) -> pa.Array:
    """Lists of the floats that lie side by side in each cell."""
    _, bounds, data = cells.binary().buffers()
    offsets = np.frombuffer(bounds, np.int32, len(cells.null) + 1) // 4
    floats = pa.array(np.frombuffer(data or b"", "<f4", offsets[-1]))
    kind = MySQLColumn("", "vector").type.arrow
    return pa.ListArray.from_arrays(offsets, floats, type=kind, mask=pa.array(cells.null))


def date_parts(logged: Logged, cells: Cells) -> dates.Parts:
    """The parts of a DATE, DATETIME or TIMESTAMP."""
    matrix = cells.matrix(logged.width)
    if logged.column.kind == "date":
        packed = little_endian(matrix)
        return dates.Parts(packed >> 9, packed >> 5 & 15, packed & 31, packed * 0, packed * 0)
    whole = 4 if logged.column.kind == "timestamp" else 5
    packed = big_endian(matrix[:, :whole])
    micros = big_endian(matrix[:, whole:]) * 100 ** (3 - (logged.width - whole))
    if logged.column.kind == "timestamp":
        return dates.parts_of_epoch(packed, micros)
    year, month = np.divmod(packed >> 22 & 0x1FFFF, 13)
    return dates.Parts(year, month, packed >> 17 & 31, _seconds(packed & 0x1FFFF), micros)


def _seconds(packed: Numbers) -> Numbers:
    seconds: Numbers = (packed >> 12) * 3600 + (packed >> 6 & 63) * 60 + (packed & 63)
    return seconds


def _signs(negative: np.ndarray[tuple[int, ...], np.dtype[np.bool_]]) -> Matrix:
    return np.where(negative, ord("-"), ord("+")).astype(np.uint8)[:, None]


def _times(column: MySQLColumn, cells: Cells, width: int) -> pa.Array:
    signed = big_endian(cells.matrix(width)) - (1 << (8 * width - 1))
    packed, fraction = np.divmod(np.abs(signed), 1 << 8 * (width - 3))
    seconds = _seconds(packed)
    rest = dates.after_hours(column, seconds, fraction * 100 ** (6 - width))
    text = texts([_signs(signed < 0), digits(seconds // 3600, 3), *rest], cells.null)
    return pc.replace_substring_regex(text, r"^(?:\+|(-))0?(\d\d)", r"\1\2")


def _decimals(column: MySQLColumn, cells: Cells, width: int) -> pa.Array:
    matrix = cells.matrix(width)
    negative = matrix[:, 0] < 0x80
    matrix[:, 0] ^= 0x80
    matrix[negative] ^= 0xFF
    counts = digit_groups(column.size, column.scale)
    spans = pairwise(accumulate(map(decimal_bytes, counts), initial=0))
    words = [(big_endian(matrix[:, a:b]), count) for (a, b), count in zip(spans, counts, strict=True)]
    if column.size <= 18:
        unscaled = np.zeros(len(matrix), np.int64)
        for word, count in words:
            unscaled = unscaled * 10**count + word
        return (
            cells.array(np.where(negative, -unscaled, unscaled))
            .cast(pa.decimal128(19))
            .view(column.type.arrow)
        )
    written = np.hstack([digits(word, count) for word, count in words])
    point = column.size - column.scale
    fraction: list[Matrix | str] = [".", written[:, point:]] if column.scale else []
    text = texts([_signs(negative), "0", written[:, :point], *fraction], cells.null)
    if column.size <= MAX_DIGITS:
        return text.cast(column.type.arrow)
    return pc.replace_substring_regex(text, r"^(?:\+|(-))0*(\d)", r"\1\2")


def _labels(column: MySQLColumn, cells: Cells, width: int) -> pa.Array:
    labels, numbers = column.labels, cells.array(little_endian(cells.matrix(width)))
    if column.kind == "enum":
        return pa.array(["", *labels]).take(numbers)  # 0 is what a session that is not strict makes of a typo
    sets = numbers.dictionary_encode()
    joined = [
        ",".join(label for bit, label in enumerate(labels) if members >> bit & 1).lstrip(",")
        for members in sets.dictionary.to_pylist()
    ]
    return pa.array(joined, pa.string()).take(sets.indices)
