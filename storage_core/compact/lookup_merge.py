"""What a compaction does besides merging: looking up older rows, marking them, and producing a changelog."""

from collections import defaultdict

import numpy as np
import pyarrow as pa

from storage_core.datafiles.data_files import DataFiles
from storage_core.format.entries import DataFile
from storage_core.format.index_files import Positions
from storage_core.format.schema import KIND, SEQUENCE
from storage_core.lsm.bucket import Bucket, key_range
from storage_core.lsm.picker import Pick
from storage_core.lsm.reader import FILE, LEVEL, ROW_NUMBER, BucketReader, constant
from storage_core.lsm.writer import RunWriter
from storage_core.merge.diff import diff_by_key
from storage_core.merge.engine import without_retractions
from storage_core.merge.key_order import find_keys, group_starts, sort_order
from storage_core.read.key_groups import sorted_distinct
from storage_core.types.values import Row, contiguous


class Folder:
    """Merges the windows of one compaction. `superseded` collects rows for the deletion vectors."""

    def __init__(self, files: DataFiles, bucket: Bucket, pick: Pick, changelog: RunWriter) -> None:
        self.superseded: dict[str, list[Positions]] = defaultdict(list)
        self._schema, self._options = files.schema, files.schema.options
        picked = {file.name for file in pick.files}
        older = bucket.only(file for file in bucket.files if file.name not in picked)
        self._beneath = BucketReader(files, older, exact=True)
        self._level, self._changelog = pick.level, changelog
        self._sequence = max(file.max_sequence for file in pick.files)
        self._logs_top = pick.whole and self._options.changelog_producer == "full-compaction"

    @property
    def compares(self) -> bool:
        """Whether it holds records against others, and so needs their plain values."""
        return self._options.looks_up or self._logs_top

    def must_read(self, file: DataFile, keys: tuple[Row, Row]) -> bool:
        """Whether a file that overlaps no other picked one has to pass through `merge` all the same."""
        if self._options.looks_up and file.level == 0:
            ranges = (key_range(older, self._schema) for older in self._beneath.bucket.files)
            overlaps = any(first <= keys[1] and keys[0] <= last for first, last in ranges)
            return overlaps or self._options.changelog_producer == "lookup"
        return self._logs_top and file.level != self._level

    def merge(self, window: pa.Table, *, in_order: bool) -> pa.Table:
        """One record for each key of a window, which has every column, SEQUENCE, KIND and LEVEL."""
        levels = contiguous(window[LEVEL]).to_numpy()
        if self._options.looks_up and not levels.all():
            return self._fold(window, levels == 0)
        merged = self._beneath.merge(window, in_order=in_order)
        if self._logs_top:
            top = levels == self._level
            self._log(window.filter(top), merged, window.filter(~top))
        return merged

    def _fold(self, window: pa.Table, fresh: np.ndarray) -> pa.Table:
        key = self._schema.key
        keys, known = sorted_distinct(window.filter(fresh), key), window.filter(~fresh)
        first_row = self._options.merge_engine == "first-row"
        logs = self._options.changelog_producer == "lookup"
        replaces = self._options.merge_engine == "deduplicate" and not self._options.sequence_field
        keys_only = first_row or (replaces and not logs)
        columns = [*key, KIND] if keys_only else [name for name in window.column_names if name != LEVEL]
        older = self._nearest(self._beneath.probe(keys.filter(~self._among(keys, known)), columns))
        if self._options.deletion_vectors:
            self._mark(older)
        if first_row:  # the levels above 0 are read unmerged, so a key that they hold is left out
            window, keys = (rows.filter(~self._among(rows, older)) for rows in (window, keys))
        elif not keys_only:
            older = older.select(window.column_names).cast(window.schema)
            window, known = pa.concat_tables([older, window]), pa.concat_tables([older, known])
        merged = self._beneath.merge(window) if window.num_rows else window
        if logs:
            self._log(
                self._nearest(known), merged, keys.filter(~self._among(keys, known)) if first_row else keys
            )
        return merged

    def _nearest(self, records: pa.Table) -> pa.Table:
        """Of each key's records above level 0, the one in the lowest level."""
        key = [records[name] for name in self._schema.key]
        order = sort_order([*key, records[LEVEL]])
        return records.take(order[group_starts(key, order)])

    def _among(self, rows: pa.Table, others: pa.Table) -> np.ndarray:
        key = self._schema.key
        return find_keys([rows[name] for name in key], [others[name] for name in key]) >= 0

    def _mark(self, older: pa.Table) -> None:
        numbers, rows = contiguous(older[FILE]).to_numpy(), contiguous(older[ROW_NUMBER]).to_numpy()
        for number in np.unique(numbers):
            self.superseded[self._beneath.bucket.files[number].name].append(rows[numbers == number])

    def _log(self, before: pa.Table, after: pa.Table, touched: pa.Table) -> None:
        old, new = (
            without_retractions(rows.filter(self._among(rows, touched))).select(list(self._schema.by_name))
            for rows in (before, after)
        )
        changes = diff_by_key(
            old,
            new,
            self._schema.key,
            keep_equal=not self._options.changelog_deduplicate,
            ignore=self._options.changelog_ignored,
        )
        self._changelog.write(
            changes.append_column(SEQUENCE, constant(self._sequence, len(changes), np.int64))
        )
