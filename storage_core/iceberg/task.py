"""Bringing one bucket's view up to date.

A key's row depends on its own records alone. So between any two versions of a bucket, be it after a write, a
compaction or a rollback, only the keys in the files that came or went need another look.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from storage_core.datafiles.codec import BlockFilter
from storage_core.format.entries import DataFile
from storage_core.format.index_files import Positions
from storage_core.format.schema import INSERT, KIND, SEQUENCE
from storage_core.history.view import View
from storage_core.iceberg.files import BucketFiles, name_of, stored_file, vector_of
from storage_core.iceberg.manifests import DELETES, Item
from storage_core.iceberg.schema import IcebergSchema
from storage_core.lsm.bucket import Bucket, key_range, sorted_runs
from storage_core.lsm.reader import FILE, LEVEL, ROW_NUMBER, BucketReader, constant, may_hold_keys
from storage_core.lsm.windows import key_span
from storage_core.merge.engine import kinds_of, retracts
from storage_core.merge.engines import keeps_whole_rows
from storage_core.merge.key_order import Indices, find_keys, group_starts, key_at, sort_order
from storage_core.read.scan import splits_of
from storage_core.types.values import contiguous

# The most delete files of one data file, and the most files of merged rows in one bucket.
MAX_DELETE_FILES = 4
MAX_MERGED_FILES = 4
# With more changed keys than this, the bucket is merged as a stream, which bounds memory.
MAX_PROBED_KEYS = 1_000_000
_PROBED_AT_ONCE = 65_536

_NONE: Positions = np.empty(0, np.int64)
_IN_WINDOW = "_lakehouse_in_window"


def is_current(bucket: Bucket, before: Iterable[Item]) -> bool:
    """Whether some entries are the view of this very bucket."""
    listed = {(name, item.source.level, item.source.vector) for item in before if (name := name_of(item))}
    return listed == {(file.name, file.level, vector_of(bucket, file)) for file in bucket.files}


@dataclass(frozen=True)
class Task:
    """Gives a bucket's entries, reusing what still holds of those `before`. Picklable."""

    view: View
    schema: IcebergSchema
    bucket: Bucket
    before: Sequence[Item]
    stem: str

    def __call__(self) -> list[Item]:
        with self.view.guarded():
            return _Update(self).run()


class _Update:
    def __init__(self, task: Task) -> None:
        self.view, self.bucket, self.key = task.view, task.bucket, task.view.schema.key
        self.files = BucketFiles(task.view.files, task.schema, task.bucket, task.stem)
        self.reader = BucketReader(task.view.files, task.bucket)
        self.folds = bool(self.key) and not keeps_whole_rows(task.view.schema)
        self.listed: dict[str, Item] = {}
        self.merged: list[Item] = []
        self.deletes: dict[str, list[Item]] = defaultdict(list)
        for item in task.before:
            if item.file["content"] == DELETES:
                self.deletes[item.file["referenced_data_file"]].append(item)
            elif name := name_of(item):
                self.listed[name] = item
            else:
                self.merged.append(item)
        self.numbers = {file.name: number for number, file in enumerate(task.bucket.files)}
        # By the number of a file: the records that were looked at, and those of them that are no rows.
        self.seen: dict[int, list[Positions]] = defaultdict(list)
        self.dead: dict[int, list[Positions]] = defaultdict(list)

    def run(self) -> list[Item]:
        files = self.bucket.files
        new = [file for file in files if file.name not in self.listed]
        fresh = dict(
            zip((f.name for f in new), self.view.layout.store.each(self.files.data, new), strict=True)
        )
        merging = [split for split in splits_of(self.view, self.bucket) if split.needs_merge]
        kept = self.merged if len(self.merged) < MAX_MERGED_FILES else []
        keys = self._changed_keys(kept) if merging else None
        if keys is None:
            windows = (window for split in merging for window in self._windows(split.files))
            items = self.files.merged(self._resolve(window, in_order=False) for window in windows)
        else:
            items = self.files.merged(self._probe(keys))
            items += (item for old in kept for item in self._without(old, keys))
        for number, file in enumerate(files):
            item = fresh.get(file.name) or self.listed[file.name]
            source = msgspec.structs.replace(
                item.source, level=file.level, vector=vector_of(self.bucket, file)
            )
            items.append(item._replace(source=source))
            if keys is not None and number not in self.seen:
                items += self.deletes[item.path]
                continue
            old = self.files.positions(self.deletes[item.path])
            holding = self.reader.deleted(file) if keys is None else _minus(old, _sorted(self.seen[number]))
            items += self._masks(item, old, _sorted([holding, *self.dead[number]]))
        return items

    def _changed_keys(self, kept: Sequence[Item]) -> pa.Table | None:
        """The keys to look at, sorted, unless it is better to look at all."""
        if self.bucket.vectors or any(item.source.vector for item in self.listed.values()):
            return None
        by_level = self.folds and self.view.schema.options.looks_up
        changed = [
            file
            for file in self.bucket.files
            if file.name not in self.listed
            or (by_level and self.listed[file.name].source.level != file.level)
        ]
        changed += (stored_file(item) for name, item in self.listed.items() if name not in self.numbers)
        rewritten = [] if kept else self.merged
        count = sum(file.rows for file in changed) + sum(item.rows for item in rewritten)
        if count > min(MAX_PROBED_KEYS, sum(file.rows for file in self.bucket.files) // 2):
            return None
        blocks = (b for file in changed for _, b in self.view.files.read(self.bucket.place, file, self.key))
        keys = pa.concat_tables([self.view.files.empty(self.key), *blocks, *map(self.files.keys, rewritten)])
        if not keys.num_rows:
            return keys
        order = sort_order(keys.columns, runs=True)
        return keys.take(order[group_starts(keys.columns, order)]).combine_chunks()

    @property
    def _columns(self) -> list[str]:
        return self.reader.merge_columns(self.files.schema.arrow.names if self.folds else ())

    def _windows(self, files: Sequence[DataFile]) -> Iterator[pa.Table]:
        return _Numbered(self.view.files, self.bucket).windows(files, [*self._columns, ROW_NUMBER])

    def _probe(self, keys: pa.Table) -> Iterator[pa.Table]:
        """Resolve the records of some keys."""
        files = [file for run in sorted_runs(self.bucket.files, self.view.schema)[::-1] for file in run]
        in_order = self.reader.in_order(files)
        step = _PROBED_AT_ONCE if self.folds else MAX_PROBED_KEYS  # whole rows are wider than keys
        for start in range(0, keys.num_rows, step):
            some = keys.slice(start, step)
            if found := [hits for file in files for hits in self._records(file, some, in_order=in_order)]:
                yield self._resolve(pa.concat_tables(found), in_order=in_order)

    def _records(self, file: DataFile, keys: pa.Table, *, in_order: bool) -> Iterator[pa.Table]:
        """A file's records of some keys. A column that the manifest makes needless is not read."""
        wanted = key_span(keys, self.key, *key_range(file, self.view.schema))
        if not wanted.num_rows:
            return
        names = [*self._columns, *([] if in_order else [SEQUENCE])]
        stored = [name for name in names if name != KIND or file.retractions != 0]
        parts, places = [], []
        for position, block in self.view.files.read(
            self.bucket.place, file, stored, may_hold_keys(wanted, self.key[0])
        ):
            parts.append(block.take(at := _found(block, wanted, self.key)))
            places.append(at + position)
        if count := sum(map(len, places)):
            hits, number = pa.concat_tables(parts), self.numbers[file.name]
            self.seen[number].append(np.concatenate(places))
            columns = {
                name: hits[name] if name in stored else constant(INSERT, count, np.int8) for name in names
            }
            columns |= {LEVEL: constant(file.level, count, np.int32), FILE: constant(number, count, np.int32)}
            yield pa.table(columns | {ROW_NUMBER: self.seen[number][-1]})

    def _resolve(self, records: pa.Table, *, in_order: bool) -> pa.Table:
        """Note which of these records are no rows, and return the rows that are none of the records."""
        order, starts = self.reader.by_key(records, in_order=in_order)
        carried = records if self.folds else records.select([KIND])
        merged = self.reader.engine.merge(
            carried.append_column(_IN_WINDOW, pa.arange(0, len(records))), order, starts
        )
        is_row = ~retracts(kinds_of(merged))
        folded = (np.diff(starts, append=len(order)) > 1) & self.folds
        dead = np.ones(len(records), np.bool_)
        dead[contiguous(merged[_IN_WINDOW]).to_numpy()[is_row & ~folded]] = False
        owners, positions = (contiguous(records[name]).to_numpy()[dead] for name in (FILE, ROW_NUMBER))
        for number in np.flatnonzero(np.bincount(owners)).tolist():
            self.dead[number].append(positions[owners == number])
        return merged.filter(is_row & folded)

    def _without(self, merged: Item, keys: pa.Table) -> list[Item]:
        """An earlier file of merged rows, less those of some keys."""
        old = self.files.positions(self.deletes[merged.path])
        dead = np.union1d(old, _found(self.files.keys(merged), keys, self.key))
        return [] if len(dead) == merged.rows else [merged, *self._masks(merged, old, dead)]

    def _masks(self, target: Item, old: Positions, dead: Positions) -> list[Item]:
        """Delete files that hold each dead position once, since readers count rows by subtracting them."""
        earlier, more = self.deletes[target.path], _minus(dead, old)
        if len(old) + len(more) > len(dead) or (len(more) and len(earlier) >= MAX_DELETE_FILES):
            earlier, more = [], dead
        return [*earlier, self.files.deletes(target, more)] if len(more) else earlier


class _Numbered(BucketReader):
    """Its records say which file they are in."""

    def blocks(
        self, file: DataFile, columns: Sequence[str], keep: BlockFilter | None = None
    ) -> Iterator[pa.Table]:
        number = [each.name for each in self.bucket.files].index(file.name)
        for block in super().blocks(file, columns, keep):
            yield block.append_column(FILE, constant(number, block.num_rows, np.int32))


def _found(rows: pa.Table, keys: pa.Table, key: Sequence[str]) -> Indices:
    """Where the rows of some keys are. Both are sorted, and neither has a key twice."""
    # Arrow orders floats unlike Java, and cannot search decimals.
    if len(key) == 1 and not (pa.types.is_floating(keys[0].type) or pa.types.is_decimal(keys[0].type)):
        column, wanted = contiguous(rows[key[0]]), contiguous(keys[0])
        start, stop = (
            pc.search_sorted(wanted, column[i], side).as_py() for i, side in ((0, "left"), (-1, "right"))
        )
        at = pc.search_sorted(column, wanted[start:stop])
        found: Indices = at.filter(pc.equal(column.take(at), wanted[start:stop])).to_numpy().astype(np.int64)
        return found
    near = key_span(keys, key, key_at(rows, key, 0), key_at(rows, key, rows.num_rows - 1))
    return np.flatnonzero(find_keys([rows[name] for name in key], near.columns) >= 0) if len(near) else _NONE


def _sorted(parts: Sequence[Positions]) -> Positions:
    return np.sort(np.concatenate([_NONE, *parts]), kind="stable")


def _minus(positions: Positions, others: Positions) -> Positions:
    return positions[~np.isin(positions, others, assume_unique=True)] if len(others) else positions
