"""MySQL's dates, which need not be on the calendar. The full load and the log share this conversion."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lakehouse_assets.cdc.changes import unfit
from lakehouse_assets.cdc.mysql_dialect.types import MySQLColumn
from lakehouse_assets.cdc.sources.database import Reading
from lakehouse_assets.cdc.sources.mysql.cells import Cells, Matrix, Numbers, digits, texts
from storage_core.types.datatypes import TEXTS


class Parts(NamedTuple):
    """The numbers that dates and times are written with."""

    year: Numbers
    month: Numbers
    day: Numbers
    seconds: Numbers  # since midnight
    micros: Numbers


def parts_of_text(column: MySQLColumn, cells: Cells) -> Parts:
    """The parts of `2024-01-31 08:00:00.123`, or of as much of it as the column has."""
    matrix = cells.matrix(20 + column.size).astype(np.int64) - ord("0")

    def number(start: int, count: int) -> Numbers:
        found: Numbers = matrix[:, start : start + count] @ 10 ** np.arange(count - 1, -1, -1)
        return found

    seconds = (number(11, 2) * 3600 + number(14, 2) * 60 + number(17, 2)) * (column.kind != "date")
    micros = number(20, column.size) * 10 ** (6 - column.size)
    return Parts(number(0, 4), number(5, 2), number(8, 2), seconds, micros)


def parts_of_epoch(seconds: Numbers, micros: Numbers) -> Parts:
    """The parts, in UTC, of a TIMESTAMP. Its zero stands for 0000-00-00."""
    days = (seconds // 86400).astype("M8[D]")
    months = days.astype("M8[M]")
    count, real = months.astype(np.int64), (seconds | micros) != 0
    day = (days - months).astype(np.int64) + 1
    return Parts((count // 12 + 1970) * real, (count % 12 + 1) * real, day * real, seconds % 86400, micros)


def date_values(column: MySQLColumn, cells: Cells, parts: Parts, reading: Reading) -> dict[str, pa.Array]:
    """The values of a date column: its text, if the table has it as a STRING."""
    wanted = reading.types.get(column.name)
    if wanted and wanted.kind in TEXTS:
        return {column.name: _written(column, cells, parts)}
    found = _moments(column, cells, parts)
    if found.null_count == cells.null.sum():
        return {column.name: found}
    return unfit.with_text(column.name, found, _written(column, cells, parts))


def _moments(column: MySQLColumn, cells: Cells, parts: Parts) -> pa.Array:
    """The dates or timestamps. One that the calendar lacks, such as 0000-00-00 or 2023-02-30, is null."""
    months = ((parts.year - 1970) * 12 + parts.month - 1).astype("M8[M]")
    days = months.astype("M8[D]").astype(np.int64) + parts.day - 1
    real = (parts.year > 0) & (parts.month > 0) & (days.astype("M8[D]").astype("M8[M]") == months)
    null = cells.null | ~real
    if column.kind == "date":
        return pa.array(days.astype(np.int32), mask=null).view(pa.date32())
    micros = (days * 86400 + parts.seconds) * 1_000_000 + parts.micros
    return pa.array(micros // (1000 if column.type.unit == "ms" else 1), mask=null).view(column.type.arrow)


def _written(column: MySQLColumn, cells: Cells, parts: Parts) -> pa.Array:
    """The text that MySQL shows, which also has room for what the calendar lacks."""
    pieces: list[Matrix | str] = [
        digits(parts.year, 4),
        "-",
        digits(parts.month, 2),
        "-",
        digits(parts.day, 2),
    ]
    if column.kind != "date":
        pieces += [" ", digits(parts.seconds // 3600, 2), *after_hours(column, parts.seconds, parts.micros)]
    return texts(pieces, cells.null)


def after_hours(column: MySQLColumn, seconds: Numbers, micros: Numbers) -> list[Matrix | str]:
    """The characters of `:59:59.999`, with the column's number of fraction digits."""
    pieces: list[Matrix | str] = [":", digits(seconds // 60 % 60, 2), ":", digits(seconds % 60, 2)]
    if column.size:
        pieces += [".", digits(micros // 10 ** (6 - column.size), column.size)]
    return pieces
