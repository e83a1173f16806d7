"""Writing the metadata files of one attempt to commit."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import TypeVar

from storage_core import ambient
from storage_core.errors import LakehouseError
from storage_core.files.cache import METADATA
from storage_core.format import manifest as encoding
from storage_core.format.entries import Entry, IndexFile, ManifestFile
from storage_core.format.layout import Layout
from storage_core.format.manifest import Block
from storage_core.format.manifest_records import INDEX_MANIFEST, MANIFEST, MANIFEST_LIST, Kind
from storage_core.format.partitions import partition_values
from storage_core.format.schema import TableSchema
from storage_core.format.snapshot import ListFile
from storage_core.format.stats import stats_of_rows
from storage_core.history.manifests import entries_in, items_of, remember, replay
from storage_core.history.partition_filter import Rank, rank
from storage_core.history.tiers import first_to_merge, full_size

T = TypeVar("T")
Placed = TypeVar("Placed", Entry, IndexFile)

_BLOCK_ITEMS = 32


class ManifestWriter:
    """Gathers an attempt's files, stores them all at once, and can take them back."""

    def __init__(self, layout: Layout, schema: TableSchema) -> None:
        self._layout, self._schema = layout, schema
        self._compression = schema.options.manifest_compression
        self._stem = ambient.new_id()
        self._files: dict[str, bytes] = {}

    def manifests(self, entries: Iterable[Entry]) -> list[ManifestFile]:
        """A run of manifests. Neighbouring partitions share one, so that its statistics are narrow."""
        full = full_size(self._schema.options)
        ordered = sorted(entries, key=lambda entry: (self._rank(entry), not entry.removes))
        return [self._manifest(ordered[at : at + full]) for at in range(0, len(ordered), full)]

    def merged(self, manifests: Sequence[ManifestFile]) -> Sequence[ManifestFile]:
        """The same files in fewer manifests, once small ones or cancelled entries have piled up."""
        first = first_to_merge(manifests, self._schema)
        entries = replay(entries_in(self._layout, manifests[first:]))
        return [*manifests[:first], *self.manifests(entries.values())]

    def listing(self, manifests: Sequence[ManifestFile]) -> ListFile:
        """A manifest list."""
        blocks = [Block.of(MANIFEST_LIST, tuple(manifests), self._compression)] if manifests else []
        return self._add("manifest-list", MANIFEST_LIST, blocks)

    def index_manifest(
        self, before: Sequence[Block[IndexFile]], added: Collection[IndexFile], removed: Collection[IndexFile]
    ) -> str | None:
        """The next index manifest, if any file is left. Blocks in which nothing changes are copied."""
        firsts = [rank(b.span[0], self._schema) for b in before if b.span and b.fits(self._compression)]
        groups = [[block] for block in before] if firsts else [list(before)]
        arrivals: dict[int, list[IndexFile]] = defaultdict(list)
        gone = set(removed)

        def place(file: IndexFile) -> int:
            return max(bisect_right(firsts, self._rank(file)) - 1, 0)

        for file in added:
            arrivals[place(file)].append(file)
        changed, blocks = {*arrivals, *map(place, gone)}, []
        for at, group in enumerate(groups):
            if at in changed:
                files = [*(file for file in items_of(group) if file not in gone), *arrivals[at]]
                blocks += self._blocks(INDEX_MANIFEST, sorted(files, key=self._rank))
            else:
                blocks += group
        return self._add("index-manifest", INDEX_MANIFEST, blocks).name if blocks else None

    def side_file(self, path: str, data: bytes) -> None:
        """Any other file that only this attempt's snapshot would name."""
        self._files[path] = data

    def store(self) -> None:
        """Make all the files durable."""
        self._layout.store.put_fresh(self._files)

    def discard(self) -> None:
        """Delete what was written. Whatever is left behind is an orphan, and harmless."""
        for path in self._files:
            METADATA.forget(path)
        with suppress(LakehouseError):
            self._layout.store.delete_all(list(self._files))

    def _rank(self, item: Entry | IndexFile) -> Rank:
        return rank(item.partition, self._schema)

    def _blocks(self, kind: Kind[Placed], ordered: Sequence[Placed]) -> list[Block[Placed]]:
        """No partition is split. The last block takes in a short rest, so a block splits only at double."""
        parts: list[list[Placed]] = [[]]
        left = len(ordered)
        for _, group in groupby(ordered, key=self._rank):
            if min(len(parts[-1]), left) >= _BLOCK_ITEMS:
                parts.append([])
            items = list(group)
            parts[-1] += items
            left -= len(items)
        return [Block.of(kind, p, self._compression, (p[0].partition, p[-1].partition)) for p in parts if p]

    def _manifest(self, entries: Sequence[Entry]) -> ManifestFile:
        file = self._add("manifest", MANIFEST, self._blocks(MANIFEST, entries))
        partitions = (partition_values(entry.partition, self._schema) for entry in entries)
        removed = sum(entry.removes for entry in entries)
        buckets, levels = [entry.bucket for entry in entries], [entry.file.level for entry in entries]
        return ManifestFile(
            file.name,
            len(self._files[self._layout.manifest(file.name)]),
            len(entries) - removed,
            removed,
            stats_of_rows(partitions, self._schema.types(self._schema.partition_by)),
            max(entry.file.schema_id for entry in entries),
            min(buckets),
            max(buckets),
            min(levels),
            max(levels),
        )

    def _add(self, prefix: str, kind: Kind[T], blocks: Sequence[Block[T]]) -> ListFile:
        name = f"{prefix}-{self._stem}-{len(self._files)}"
        path = self._layout.manifest(name)
        self._files[path] = encoding.encode(kind, blocks, self._compression)
        remember(path, blocks)
        return ListFile(name, len(self._files[path]))
