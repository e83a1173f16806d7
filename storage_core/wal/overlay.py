"""A table as it will be once the buffered batches are flushed.

They go through the ordinary write path into files that exist only in memory, and are read by the ordinary
read path. So every merge engine and bucket mode works here with no code of its own.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pyarrow as pa

from storage_core import ambient
from storage_core.datafiles.codec import BlockFilter
from storage_core.files.store import FileInfo, Store
from storage_core.format.entries import Entry, IndexFile
from storage_core.format.schema_files import SchemaFiles
from storage_core.history.commit import Origin
from storage_core.history.partition_filter import Choice
from storage_core.history.view import View
from storage_core.tasks import on_threads
from storage_core.wal.frames import Batch
from storage_core.wal.records import commits
from storage_core.write.plan import WritePlan
from storage_core.write.rebase import PendingWrite
from storage_core.write.stager import Stager


@dataclass(frozen=True)
class Overlaid(View):
    """A snapshot and some more files."""

    added: tuple[Entry, ...] = ()
    index_files: tuple[IndexFile, ...] = ()
    sequence: int = 0

    @classmethod
    def on(cls, view: View) -> "Overlaid":
        """A view with nothing on it yet."""
        schemas = SchemaFiles(replace(view.layout, store=_MemoryOver(view.layout.store)))
        highest = max((entry.file.max_sequence for entry in view.entries()), default=0)
        return cls(schemas, view.schema, view.snapshot, None, (), tuple(view.indexes()), highest + 1)

    def after(self, batches: Sequence[Batch], *, checks_totals: bool = False) -> "Overlaid":
        """This view with more batches on it. With `checks_totals`, a sum that overflows is refused."""
        view = self
        for _, records in commits(self, batches):
            view = view._with(records, checks_totals) if records.num_rows else view
        return view

    def entries(
        self, partitions: Collection[bytes] | None = None, keep: BlockFilter | None = None
    ) -> list[Entry]:
        """The stored files, then ours."""
        choice = Choice(self.schema, partitions, keep)
        return [*super().entries(partitions, keep), *(e for e in self.added if choice.wants(e.partition))]

    def indexes(
        self, partitions: Collection[bytes] | None = None, keep: BlockFilter | None = None
    ) -> list[IndexFile]:
        """The index files, with our keys in them."""
        choice = Choice(self.schema, partitions, keep)
        return [index for index in self.index_files if choice.wants(index.partition)]

    def _with(self, records: pa.Table, checks_totals: bool) -> "Overlaid":
        origin = Origin(self.id, ambient.now_ms())
        plan = WritePlan(self, origin, self.sequence, False, False, None, None, None, (), None)
        staged = Stager(self, self.sequence)([records])
        change = PendingWrite(plan, [staged], on_threads, checks_totals=checks_totals)(self)
        if change is None:
            return self
        kept = [index for index in self.index_files if index not in change.indexes_removed]
        return replace(
            self,
            added=(*self.added, *change.added),
            index_files=(*kept, *change.indexes_added),
            sequence=max([self.sequence, *(entry.file.max_sequence for entry in change.added)]) + 1,
        )


class _MemoryOver(Store):
    """Keeps new files in memory, and reads all others from a store that it never changes."""

    def __init__(self, below: Store) -> None:
        self.root, self._below = below.root, below
        self._files: dict[str, bytes] = {}

    def read(self, path: str) -> bytes:
        return self._files[path] if path in self._files else self._below.read(path)

    def exists(self, path: str) -> bool:
        return path in self._files or self._below.exists(path)

    def open(self, path: str, size: int) -> pa.NativeFile:
        return pa.BufferReader(self._files[path]) if path in self._files else self._below.open(path, size)

    def open_cached(self, path: str, size: int) -> pa.NativeFile:
        return self.open(path, size) if path in self._files else self._below.open_cached(path, size)

    def put(self, path: str, data: bytes, *, durable: bool = True) -> None:
        self._files[path] = data

    @contextmanager
    def writer(self, path: str) -> Iterator[pa.NativeFile]:
        sink = pa.BufferOutputStream()
        yield sink
        self._files[path] = sink.getvalue().to_pybytes()

    def delete(self, path: str) -> None:
        self._files.pop(path, None)

    def names(self, folder: str) -> list[str]:
        return self._below.names(folder)

    def walk(self, folder: str) -> Iterator[FileInfo]:
        return self._below.walk(folder)

    def create(self, path: str, data: bytes) -> None:
        raise AssertionError("an overlay commits nothing")

    def copy(self, source: str, target: str) -> None:
        raise AssertionError("an overlay restores nothing")

    def delete_tree(self, folder: str) -> None:
        raise AssertionError("an overlay drops nothing")
