"""Rows by SELECT, with the very values that the log gives."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from lakehouse_assets.cdc.mysql_dialect.tokens import quoted
from lakehouse_assets.cdc.mysql_dialect.types import MySQLColumn
from lakehouse_assets.cdc.sources.database import Reading, SourceTable
from lakehouse_assets.cdc.sources.mysql.cells import Cells, gather, little_endian
from lakehouse_assets.cdc.sources.mysql.charsets import utf8
from lakehouse_assets.cdc.sources.mysql.columns import columns_of
from lakehouse_assets.cdc.sources.mysql.connection import QUERY, Connection
from lakehouse_assets.cdc.sources.mysql.dates import date_values, parts_of_text
from lakehouse_assets.cdc.sources.mysql.values import vectors, wide_decimals

BATCH_BYTES = 8 << 20
_NULL = 251
_LENGTH_BYTES = np.array([0] * 252 + [2, 3, 8, 0])  # that follow a cell's first byte
# As text, a FLOAT has only six digits, a DOUBLE(8,2) is rounded, a BIT is bytes, and ZEROFILL adds zeros.
_EXPRESSIONS = {
    "float": "{} * 1e0",
    "double": "{} * 1e0",
    "bit": "CAST({} AS UNSIGNED)",
    "decimal": "CAST({} AS DECIMAL({column.size}, {column.scale}))",
}


def select(
    connection: Connection, table: SourceTable, condition: str, reading: Reading
) -> Iterator[pa.Table]:
    """The rows that meet a condition, in at least one batch."""
    columns = [column for column in columns_of(table) if reading.reads(column.name)]
    listed = ", ".join(_EXPRESSIONS.get(it.kind, "{}").format(quoted(it.name), column=it) for it in columns)
    sql = f"SELECT {listed} FROM {quoted(*table.origin)} WHERE {condition}"
    heading, size = len(columns) + 2, 0  # their number, each one's description, and an end mark
    rows: list[bytes] = []
    for packets in connection.packets(QUERY, sql.encode()):
        rows += packets[heading:]
        heading = max(heading - len(packets), 0)
        size += sum(map(len, packets))
        if rows and rows[-1][0] == 0xFE and len(rows[-1]) < 9:
            yield _decoded(columns, rows[:-1], reading)
            return
        if size >= BATCH_BYTES:
            yield _decoded(columns, rows, reading)
            rows, size = [], 0


def _decoded(columns: Sequence[MySQLColumn], rows: list[bytes], reading: Reading) -> pa.Table:
    data = np.frombuffer(b"".join([*rows, b"\0"]), np.uint8)
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    at = lengths.cumsum() - lengths
    arrays: dict[str, pa.Array] = {}
    for column in columns:
        first = data[at]
        sizes, extra = first.astype(np.int64) * (first < _NULL), _LENGTH_BYTES[first]
        for width in np.unique(extra[extra > 0]):
            sizes[extra == width] = little_endian(gather(data, at[extra == width] + 1, width))
        starts = at + 1 + extra
        at = starts + sizes
        arrays |= _values(column, Cells(data, starts, at, first == _NULL), reading)
    return pa.table(arrays)


def _values(column: MySQLColumn, cells: Cells, reading: Reading) -> dict[str, pa.Array]:
    match column.kind:
        case "date" | "datetime" | "timestamp":
            return date_values(column, cells, parts_of_text(column, cells), reading)
        case "text" | "enum" | "set" | "json":
            return utf8(cells.binary(), column.name)
        case "decimal" if column.is_wide:
            return wide_decimals(column, cells.binary().view(pa.string()), reading)
        case "bytes":
            found = cells.binary()
        case "vector":
            found = vectors(cells)
        case "float":
            found = cells.binary().view(pa.string()).cast(pa.float64()).cast(pa.float32())
        case _:
            found = cells.binary().view(pa.string()).cast(column.type.arrow)
    return {column.name: found}
