"""Row events of one table as Arrow rows, many events at a time."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from lakehouse_assets.cdc.sources.database import Decoded, Reading
from lakehouse_assets.cdc.sources.mysql import binlog
from lakehouse_assets.cdc.sources.mysql.cells import Cells
from lakehouse_assets.cdc.sources.mysql.charsets import Charsets, utf8
from lakehouse_assets.cdc.sources.mysql.columns import described
from lakehouse_assets.cdc.sources.mysql.cursor import decoding
from lakehouse_assets.cdc.sources.mysql.dates import date_values
from lakehouse_assets.cdc.sources.mysql.images import column_cells, completed, differ, row_starts
from lakehouse_assets.cdc.sources.mysql.table_map import Logged
from lakehouse_assets.cdc.sources.mysql.values import date_parts, values, wide_decimals
from storage_core.format.schema import DELETE, INSERT, UPDATE_AFTER, UPDATE_BEFORE


class RowDecoder:
    """The decoder for one layout of a table. Its items are an event's type and its row images."""

    def __init__(self, table: str, columns: Sequence[Logged], charsets: Charsets) -> None:
        self._table, self._charsets = table, charsets
        self._logged = [
            replace(it, column=replace(it.column, labels=charsets.texts(it.labels, it.collation)))
            if it.labels
            else it
            for it in columns
        ]
        self.columns = tuple(described(logged.column) for logged in self._logged)
        self._all = (1 << len(columns)) - 1

    def images(self, kind: int, body: bytes) -> bytes | None:
        """The images in a row event, or None if they lack some columns."""
        at = 8 if kind < 30 else 8 + (body[8] | body[9] << 8)
        at += 1 if body[at] < 251 else 3
        size = (len(self._logged) + 7) // 8
        for _ in range(1 if kind in binlog.WRITES or kind in binlog.DELETES else 2):
            if int.from_bytes(body[at : (at := at + size)], "little") & self._all != self._all:
                return None
        return completed(self._logged, body[at:]) if kind == binlog.PARTIAL_UPDATE else body[at:]

    def changes(self, images: bytes, names: Sequence[str]) -> bool:
        """Whether any of an event's updates changes one of these columns."""
        chosen = [at for at, column in enumerate(self.columns) if column.name in names]
        return len(chosen) < len(names) or differ(self._logged, images, chosen)

    def __call__(self, items: Sequence[tuple[int, bytes]], reading: Reading, /) -> Decoded:
        """The rows."""
        with decoding(lambda: f"A change to {self._table}"):
            data = b"".join([images for _, images in items])
            starts = row_starts(self._logged, data)
            sizes = np.array([len(images) for _, images in items], np.int64)
            item = np.searchsorted(sizes.cumsum(), starts, side="right")
            types = np.array([kind for kind, _ in items])[item]
            inserted, deleted = np.isin(types, binlog.WRITES), np.isin(types, binlog.DELETES)
            first = (~inserted & ~deleted).cumsum() % 2 == 1
            kinds = np.select([inserted, deleted, first], [INSERT, DELETE, UPDATE_BEFORE], UPDATE_AFTER)
            arrays: dict[str, pa.Array] = {}
            for logged, cells in zip(self._logged, column_cells(self._logged, data, starts), strict=True):
                if reading.reads(logged.column.name):
                    arrays |= self._values(logged, cells, reading)
            return Decoded(pa.table(arrays), kinds.astype(np.int8), item.astype(np.int64))

    def split(self, item: tuple[int, bytes], /) -> Sequence[tuple[int, bytes]]:
        """An event for each of an event's rows. An update has two images."""
        kind, images = item
        with decoding(lambda: f"A change to {self._table}"):
            starts = row_starts(self._logged, images).tolist()
        step = 1 if kind in binlog.WRITES or kind in binlog.DELETES else 2
        return [(kind, images[start:end]) for start, end in pairwise([*starts[::step], len(images)])]

    def _values(self, logged: Logged, cells: Cells, reading: Reading) -> dict[str, pa.Array]:
        column = logged.column
        if column.kind in ("date", "datetime", "timestamp"):
            return date_values(column, cells, date_parts(logged, cells), reading)
        if column.kind == "text":
            return utf8(self._charsets.recoded(cells.binary(), logged.collation), column.name)
        if column.is_wide:
            return wide_decimals(column, values(logged, cells), reading)
        return {column.name: values(logged, cells)}
