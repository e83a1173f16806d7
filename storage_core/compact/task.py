"""Running one bucket's compaction."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from storage_core.compact.lookup_merge import Folder
from storage_core.datafiles.data_files import DataFiles
from storage_core.errors import LakehouseError, about
from storage_core.format.entries import DELETION_VECTORS, DataFile, IndexFile, numbered
from storage_core.format.index_files import Positions, write_vectors
from storage_core.format.schema import KIND, SEQUENCE
from storage_core.lsm.bucket import Bucket, key_range, sections
from storage_core.lsm.picker import Pick, sheds_retractions
from storage_core.lsm.reader import LEVEL, BucketReader
from storage_core.lsm.sorter import Sorter
from storage_core.lsm.writer import RunWriter, is_small
from storage_core.merge.retractions import with_tombstones


@dataclass(frozen=True)
class Rewritten:
    """What a task made of `bucket`. `vectors` replaces the bucket's deletion vectors, unless it is None."""

    bucket: Bucket
    removed: Sequence[DataFile]
    added: Sequence[DataFile]
    changelog: Sequence[DataFile] = ()
    vectors: Sequence[IndexFile] | None = None

    def discard(self, files: DataFiles) -> None:
        """Delete what the task wrote. Whatever is left behind is an orphan, and harmless."""
        moved = {file.name for file in self.removed}
        with suppress(LakehouseError):
            for file in (*self.added, *self.changelog):
                if file.name not in moved:
                    files.discard(self.bucket.place, file)
            for index in self.vectors or ():
                files.layout.store.delete(files.layout.index(files.schema, index))


@dataclass(frozen=True)
class MergeRuns:
    """Merges the picked runs of a primary-key bucket into one."""

    files: DataFiles
    bucket: Bucket
    pick: Pick

    @property
    def inputs(self) -> Sequence[DataFile]:
        """The files that it replaces."""
        return [*self.pick.files, *(file for file, _ in self.pick.lowered)]

    def __call__(self) -> Rewritten:
        schema, pick, place = self.files.schema, self.pick, self.bucket.place
        reader = BucketReader(self.files, self.bucket)
        columns = [*schema.by_name, KIND, SEQUENCE, LEVEL]
        moved = []
        with (
            about(self.files.layout.name),
            RunWriter(self.files, place, level=pick.level, compacting=True) as output,
            RunWriter(self.files, place, changelog=True) as changelog,
        ):
            folder = Folder(self.files, self.bucket, pick, changelog)
            groups = sections(pick.files, schema)
            for section in groups:
                if self._can_move(section, folder, alone=len(groups) == 1):
                    output.end_file()
                    moved.append(section[0])
                    continue
                in_order = reader.in_order(section)
                for window in (reader if folder.compares else reader.coding()).windows(section, columns):
                    merged = folder.merge(window, in_order=in_order)
                    output.write(with_tombstones(merged, schema, reader.engine) if self._is_final else merged)
        stay = {file.name for file in moved if file.level == pick.level}
        promoted = [replace(file, level=pick.level) for file in moved if file.name not in stay]
        rewritten = {file.name for file in pick.files} - {file.name for file in moved}
        return Rewritten(
            self.bucket,
            removed=[file for file in self.inputs if file.name not in stay],
            added=[*(replace(file, level=level) for file, level in pick.lowered), *promoted, *output.written],
            changelog=changelog.written,
            vectors=vectors_after(reader, rewritten, folder.superseded),
        )

    @property
    def _is_final(self) -> bool:
        """Whether no older record of a merged key is left to count."""
        return self.pick.whole or self.files.schema.options.deletion_vectors

    def _can_move(self, section: Sequence[DataFile], folder: Folder, *, alone: bool) -> bool:
        """Whether a file can change level as it is."""
        file, schema = section[0], self.files.schema
        return (
            len(section) == 1
            and (alone or not is_small(file, schema))
            and not (self._is_final and sheds_retractions(file, self.pick.level, schema))
            and file.name not in self.bucket.vectors
            and not folder.must_read(file, key_range(file, schema))
        )


@dataclass(frozen=True)
class JoinFiles:
    """Joins each stretch of a keyless bucket's files, sorting them if the table is clustered."""

    files: DataFiles
    bucket: Bucket
    stretches: Sequence[Sequence[DataFile]]

    @property
    def inputs(self) -> Sequence[DataFile]:
        """The files that it replaces."""
        return [file for stretch in self.stretches for file in stretch]

    def __call__(self) -> Rewritten:
        reader = BucketReader(self.files, self.bucket)
        if self.files.schema.options.data_evolution:
            return Rewritten(self.bucket, self.inputs, [beside_blobs(reader, s) for s in self.stretches])
        added: list[DataFile] = []
        with (
            about(self.files.layout.name),
            RunWriter(self.files, self.bucket.place, compacting=True) as output,
        ):
            for stretch in self.stretches:
                for block in self._blocks(reader, stretch):
                    output.write(block)
                output.end_file()
                added += numbered(output.written[len(added) :], stretch[0].min_sequence)
        gone = {file.name for file in self.inputs}
        return Rewritten(self.bucket, self.inputs, added, vectors=vectors_after(reader, gone, {}))

    def _blocks(self, reader: BucketReader, stretch: Sequence[DataFile]) -> Iterator[pa.Table]:
        schema = self.files.schema
        order = () if schema.bucket_mode == "fixed" else schema.options.clustering_columns
        reader = reader if order else reader.coding()
        blocks = (block for file in stretch for block in reader.blocks(file, list(schema.by_name)))
        if not order:
            yield from blocks
            return
        with Sorter(schema.options.write_buffer_size, lambda _: [(self.bucket.place, None)], order) as sorter:
            for block in blocks:
                sorter.add(block)
            for rows in sorter.finish().values():
                yield from rows()


def beside_blobs(reader: BucketReader, stretch: Sequence[DataFile]) -> DataFile:
    """Files of consecutive row ids written again as one. Their blob files stay as they are."""
    files, schema = reader.files, reader.schema
    columns = [name for name in schema.by_name if name not in schema.blob_columns]
    with (
        about(files.layout.name),
        RunWriter(files, reader.bucket.place, compacting=True, keeps_blobs=True) as output,
    ):
        for block in (block for file in stretch for block in reader.blocks(file, columns)):
            output.write(block)
    return replace(
        output.written[0],
        min_sequence=min(file.min_sequence for file in stretch),
        max_sequence=max(file.max_sequence for file in stretch),
        first_row_id=stretch[0].first_row_id,
        blobs=tuple(blob for file in stretch for blob in file.blobs),
    )


def vectors_after(
    reader: BucketReader, gone: set[str], marked: dict[str, list[Positions]]
) -> list[IndexFile] | None:
    """Store the bucket's deletion vectors without some files and with more marks. None if nothing changes."""
    bucket = reader.bucket
    if not marked and not gone & bucket.vectors.keys():
        return None
    vectors = {
        file.name: np.concatenate([reader.deleted(file), *marked.get(file.name, ())])
        for file in bucket.files
        if file.name not in gone and (file.name in marked or file.name in bucket.vectors)
    }
    return [write_vectors(reader.files.layout, reader.schema, bucket.place, vectors)] if vectors else []


def still_applies(result: Rewritten, now: Bucket | None, *, keyed: bool) -> bool:
    """Whether the bucket has only gained newer files since the task was planned."""
    then = result.bucket
    return (
        now is not None
        and set(result.removed) <= set(now.files)
        and set(now.indexes_of(DELETION_VECTORS)) == set(then.indexes_of(DELETION_VECTORS))
        and (not keyed or {f for f in now.files if f.level} == {f for f in then.files if f.level})
    )
