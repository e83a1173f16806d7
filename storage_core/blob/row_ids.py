"""In a table with no key, blob files are manifest entries of their own, tied to data files by row ids.

Everything between reading the manifests and writing them sees a data file that has its `blobs` with it.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from storage_core.blob.files import SUFFIX
from storage_core.errors import Unsupported
from storage_core.format.entries import DataFile, Entry
from storage_core.format.schema_files import SchemaFiles


def folded(entries: Sequence[Entry], schemas: SchemaFiles) -> list[Entry]:
    """The data files, each with its blob files. Rows that lie in several versions at once are refused."""
    tracked = sorted(
        (e for e in entries if e.file.first_row_id is not None), key=lambda e: _ids(e.file).start
    )
    data = [entry for entry in tracked if not entry.file.name.endswith(SUFFIX)]
    starts, blobs = [_ids(entry.file).start for entry in data], defaultdict(list)
    for entry in tracked:
        if entry.file.name.endswith(SUFFIX):
            blobs[bisect_right(starts, _ids(entry.file).start) - 1].append(entry.file)
    whole = [replace(e, file=replace(e.file, blobs=tuple(blobs[i]))) for i, e in enumerate(data)]
    overlap = any(_ids(a.file).stop > _ids(b.file).start for a, b in pairwise(data))
    if overlap or -1 in blobs or not all(_is_whole(entry.file, schemas) for entry in whole):
        raise Unsupported(
            "some columns of stored rows were updated in files of their own (data-evolution). "
            "Compact the table, blobs too, with Paimon's own engines."
        )
    return [*whole, *(entry for entry in entries if entry.file.first_row_id is None)]


def unfolded(
    added: Sequence[Entry], removed: Sequence[Entry], next_row_id: int, snapshot_id: int
) -> tuple[list[Entry], list[Entry], int]:
    """The entries that a commit adds and removes, and the next free row id. New files get theirs here."""
    numbered = []
    for entry in added:
        file = entry.file
        if file.first_row_id is None:
            blobs, rows = [], Counter[object]()
            for blob in file.blobs:
                blobs.append(_numbered(blob, next_row_id + rows[blob.write_columns], snapshot_id))
                rows[blob.write_columns] += blob.rows
            file = replace(_numbered(file, next_row_id, snapshot_id), blobs=tuple(blobs))
        next_row_id = max(next_row_id, _ids(file).stop)
        numbered.append(replace(entry, file=file))
    new, old = list(_apart(numbered)), list(_apart(removed))
    kept = {entry.identity for entry in new} & {entry.identity for entry in old}
    return [e for e in new if e.identity not in kept], [e for e in old if e.identity not in kept], next_row_id


def follows(earlier: DataFile, later: DataFile) -> bool:
    """Whether two data files can become one that keeps their row ids, and so their blob files."""
    return _ids(earlier).stop == _ids(later).start and _columns(earlier) == _columns(later)


def _ids(file: DataFile) -> range:
    return range(file.first_row_id or 0, (file.first_row_id or 0) + file.rows)


def _columns(file: DataFile) -> set[object]:
    return {blob.write_columns for blob in file.blobs}


def _numbered(file: DataFile, first_row_id: int, sequence: int) -> DataFile:
    return replace(file, first_row_id=first_row_id, min_sequence=sequence, max_sequence=sequence)


def _apart(entries: Sequence[Entry]) -> Iterator[Entry]:
    for entry in entries:
        yield from (replace(entry, file=file) for file in (replace(entry.file, blobs=()), *entry.file.blobs))


def _is_whole(file: DataFile, schemas: SchemaFiles) -> bool:
    """Whether it has all plain columns, and the blob files of each column cover its rows exactly once."""
    written = schemas.get(file.schema_id)
    if file.write_columns is not None and not set(written.by_name) <= {
        *file.write_columns,
        *written.blob_columns,
    }:
        return False
    reached: dict[int, int] = {}
    for blob in file.blobs:
        column = column_id(blob, schemas)
        if blob.external_path or _ids(blob).start != reached.get(column, _ids(file).start):
            return False
        reached[column] = _ids(blob).stop
    return set(reached.values()) <= {_ids(file).stop}


def column_id(blob: DataFile, schemas: SchemaFiles) -> int:
    """The column whose values a blob file holds."""
    return schemas.get(blob.schema_id).field((blob.write_columns or ("",))[0]).id
