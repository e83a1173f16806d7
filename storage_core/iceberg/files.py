"""The Parquet files of one bucket's view: the table's own, converted copies, merged rows and deletes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from storage_core import ambient
from storage_core.datafiles.codec import suffix_of
from storage_core.datafiles.data_files import DataFiles
from storage_core.datafiles.parquet import ROW_GROUP_ROWS
from storage_core.errors import Unavailable
from storage_core.format.binary_row import EMPTY_ROW
from storage_core.format.entries import DataFile
from storage_core.format.index_files import Positions
from storage_core.format.stats import Stats, StatsCollector
from storage_core.iceberg.manifests import DATA, DELETES, Item, Source
from storage_core.iceberg.schema import FIELD_ID, IcebergSchema, Json, field_ids, promotes
from storage_core.lsm.bucket import Bucket

_PATH_ID, _POSITION_ID = 2147483546, 2147483545
_DELETES = pa.schema(
    [
        pa.field("file_path", pa.dictionary(pa.int32(), pa.string()), False, {FIELD_ID: str(_PATH_ID)}),
        pa.field("pos", pa.int64(), False, {FIELD_ID: str(_POSITION_ID)}),
    ]
)
_DELETE_ENCODINGS = {"use_dictionary": ["file_path"], "column_encoding": {"pos": "DELTA_BINARY_PACKED"}}


def vector_of(bucket: Bucket, file: DataFile) -> str:
    """What changes whenever a file's deletion vector does."""
    return bucket.vectors[file.name][0].name if file.name in bucket.vectors else ""


def name_of(item: Item) -> str | None:
    """The name of the table's file that an entry stands for, if any."""
    return None if item.source.path is None else (item.source.path or item.path).rpartition("/")[2]


def stored_file(item: Item) -> DataFile:
    """As much of that file's description as reading it takes."""
    source, path = item.source, item.source.path or item.path
    blank = _blank(path.rpartition("/")[2], item.rows, source.schema_id)
    return replace(blank, size=source.size, external_path=path)


@dataclass(frozen=True)
class BucketFiles:
    """Reads and writes them. The paths of new files begin with `stem`."""

    files: DataFiles
    schema: IcebergSchema
    bucket: Bucket
    stem: str

    def data(self, file: DataFile) -> Item:
        """The entry of a data file. One that readers would misread is copied, row for row."""
        place, path = self.bucket.place, self.files.path(self.bucket.place, file)
        source = Source(*place, "", file.size, file.schema_id, file.level, vector_of(self.bucket, file))
        statistics = self.schema.statistics(self.files.bounds(file), file.rows)
        if self._is_readable(file):
            return Item(self._entry(DATA, path, file.rows, file.size) | statistics, source)
        blocks = (block for _, block in self.files.read(place, file, self.schema.arrow.names))
        copy = self._write(DATA, "copy", self.schema.arrow, blocks)
        return Item(
            copy | statistics, Source(*place, path, file.size, file.schema_id, file.level, source.vector)
        )

    def merged(self, blocks: Iterable[pa.Table]) -> list[Item]:
        """A file of rows that no stored record equals, unless there are none."""
        table = self.schema.table
        columns = table.select(self.schema.arrow.names)
        collector = StatsCollector(columns, table.key, table.options)

        def counted() -> Iterator[pa.Table]:
            for block in filter(len, blocks):
                collector.add(block)
                yield block.select(self.schema.arrow.names)

        if (first := next(rest := counted(), None)) is None:
            return []
        entry = self._write(DATA, "merged", self.schema.arrow, chain([first], rest))
        stats, names = collector.value_stats()
        described = replace(
            _blank("", entry["record_count"], table.id),
            key_stats=collector.key_stats(),
            value_stats=stats,
            stats_columns=tuple(field.name for field in columns) if names is None else names,
        )
        statistics = self.schema.statistics(self.files.bounds(described), described.rows)
        return [Item(entry | statistics, Source(*self.bucket.place))]

    def deletes(self, target: Item, positions: Positions) -> Item:
        """A file that deletes these ascending positions of one file of rows."""

        def blocks() -> Iterator[pa.Table]:
            for start in range(0, len(positions), 8 * ROW_GROUP_ROWS):
                part = positions[start : start + 8 * ROW_GROUP_ROWS]
                paths = pa.DictionaryArray.from_arrays(np.zeros(len(part), np.int32), [target.path])
                yield pa.table([paths, part], schema=_DELETES)

        path = [{"key": _PATH_ID, "value": target.path.encode()}]
        entry = self._write(DELETES, "deletes", _DELETES, blocks(), **_DELETE_ENCODINGS)
        aimed = {"referenced_data_file": target.path, "lower_bounds": path, "upper_bounds": path}
        return Item(entry | aimed, Source(*self.bucket.place))

    def positions(self, deletes: Sequence[Item]) -> Positions:
        """What some delete files of one target hold, ascending."""
        parts = [self._read(item, ["pos"])["pos"].to_numpy() for item in deletes]
        return np.sort(np.concatenate([np.empty(0, np.int64), *parts]), kind="stable")

    def keys(self, merged: Item) -> pa.Table:
        """The keys in a file of merged rows."""
        key = self.schema.table.key
        return self._read(merged, key).cast(self.files.empty(key).schema)

    def _is_readable(self, file: DataFile) -> bool:
        """Readers find columns by the ids in the footer. PyIceberg refuses a file for one odd column."""
        written = IcebergSchema(self.files.schemas.get(file.schema_id))
        # A TIME is stored in milliseconds, and the parts of a VARIANT have the ids of other columns.
        odd = any(field.type.holds(kind) for field in written.table.fields for kind in ("TIME", "VARIANT"))
        if odd or suffix_of(file.name) != "parquet" or not promotes(written.json, self.schema.json):
            return False
        stored = self.files.leaves(self.bucket.place, file).metadata.schema.to_arrow_schema()
        ids = {field.name: list(field_ids(field)) for field in stored}
        return all(ids.get(field.name) == list(field_ids(field)) for field in written.arrow)

    def _entry(self, content: int, path: str, rows: int, size: int) -> Json:
        return {
            "content": content,
            "file_path": path,
            "file_format": "PARQUET",
            "partition": self.schema.partition(self.bucket.partition),
            "record_count": rows,
            "file_size_in_bytes": size,
        }

    def _read(self, item: Item, columns: Sequence[str]) -> pa.Table:
        layout = self.files.layout
        try:
            with layout.store.open_cached(item.path, item.file["file_size_in_bytes"]) as source:
                return pq.ParquetFile(source, page_checksum_verification=True).read(
                    columns, use_threads=False
                )
        except (OSError, pa.ArrowInvalid) as error:
            raise layout.damaged(item.path, str(error)) from error

    def _write(
        self, content: int, kind: str, schema: pa.Schema, blocks: Iterable[pa.Table], **more: Any
    ) -> Json:
        path, rows = f"{self.stem}{kind}-{ambient.new_id()}.parquet", 0
        more |= {"store_schema": False, "store_decimal_as_integer": True, "write_page_checksum": True}
        try:
            with self.files.layout.store.writer(path) as sink:
                with pq.ParquetWriter(sink, schema, compression="zstd", **more) as writer:
                    for block in blocks:
                        writer.write_table(block.cast(schema))
                        rows += block.num_rows
                size = sink.tell()
        except OSError as error:
            raise Unavailable(f"Cannot write {path}: {error}.") from error
        return self._entry(content, path, rows, size)


def _blank(name: str, rows: int, schema_id: int) -> DataFile:
    return DataFile(name, 0, rows, EMPTY_ROW, EMPTY_ROW, Stats(), Stats(), 0, 0, schema_id, 0)
