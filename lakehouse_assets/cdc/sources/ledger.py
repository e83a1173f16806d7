"""What has been read of which files or partitions.

A `Ledger` is the same for all tables that read the same files, so they share one in memory, and a sensor
compares it with a listing once. `Marks` are one table's own: they describe its messages in each file.
"""

import base64
import hashlib
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import isqrt
from operator import mul
from typing import TypeVar

import msgspec

from lakehouse_assets.cdc.envelopes.pieces import Probe, Reader
from lakehouse_assets.cdc.spec import Origin
from storage_core.files.store import FileInfo

T = TypeVar("T")

REMEMBERED_AFTER_DELETION = 10_000


class Entry(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A file as it was listed, and how far it has been read."""

    size: int
    modified_ms: int
    end: int = 0
    finished: bool = False
    head: int | None = None
    tail: Probe = Probe()
    format: str = ""
    table: str = ""  # that of rows which name none
    origins: tuple[Origin, ...] = ()  # as a piece's

    def matches(self, file: FileInfo) -> bool:
        """Whether the file looks untouched."""
        return self.size == file.size and self.modified_ms == file.modified_ms


class Mark(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One table's messages in one file: how many, two checksums, and how far they go in the source's log.

    `steps` pairs offsets with the highest `epochs.linear` before each, sparser towards the file's start.
    """

    count: int = 0
    total: int = 0
    weighted: int = 0
    time: int = 0
    steps: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, checksums: Sequence[int], *, time: int = 0) -> "Mark":
        """The mark of some messages."""
        weighted = sum(map(mul, checksums, range(len(checksums))))
        return cls(len(checksums), sum(checksums) % 2**32, weighted % 2**32, time)

    @property
    def position(self) -> int:
        """The highest position."""
        return self.steps[-1][1] if self.steps else 0

    def __add__(self, later: "Mark") -> "Mark":
        steps = [*self.steps, *((end, max(high, self.position)) for end, high in later.steps)]
        oldest_by_distance = {(steps[-1][0] - end).bit_length(): (end, high) for end, high in reversed(steps)}
        if later.steps:
            oldest_by_distance[0] = steps[-1]
        return Mark(
            self.count + later.count,
            (self.total + later.total) % 2**32,
            (self.weighted + later.weighted + self.count * later.total) % 2**32,
            max(self.time, later.time),
            tuple(sorted(oldest_by_distance.values())),
        )

    def same_messages(self, other: "Mark") -> bool:
        """Whether both describe the same messages in the same order."""
        return (self.count, self.total, self.weighted) == (other.count, other.total, other.weighted)

    def start_after(self, position: int) -> int:
        """An offset before which no message has a higher position."""
        return max((end for end, high in self.steps if high <= position), default=0)


class Contents(msgspec.Struct, frozen=True):
    """Files by path, and the source tables seen in them. A null entry cancels an earlier one."""

    files: dict[str, Entry | None] = {}
    origins: list[Origin] = []


@dataclass(frozen=True, eq=False)
class Ledger:
    """A large part that is stored seldom, and the changes since, which every commit stores."""

    base: Contents = field(default_factory=Contents)
    base_text: str = ""
    recent: Contents = field(default_factory=Contents)

    @cached_property
    def base_digest(self) -> str:
        """What the changes name their base by."""
        return digest(self.base_text)

    @cached_property
    def files(self) -> dict[str, Entry]:
        """Every remembered file."""
        return overlaid(self.base.files, self.recent.files)

    @cached_property
    def origins(self) -> frozenset[Origin]:
        """The source tables that have messages in what was read."""
        return frozenset((*self.base.origins, *self.recent.origins))

    @cached_property
    def bytes_read(self) -> int:
        """The size of what was read."""
        return sum(entry.end for entry in self.files.values())

    def unread(self, listing: Mapping[str, FileInfo]) -> list[FileInfo]:
        """The files that are new, have changed, or were read in part."""
        known = self.files.get
        return [
            file
            for path, file in listing.items()
            if (entry := known(path)) is None or not (entry.finished and entry.matches(file))
        ]

    def updated(self, files: Mapping[str, Entry | None], origins: Iterable[Origin]) -> "Ledger":
        """The ledger with some more changes."""
        new = sorted(set(origins) - self.origins)
        recent = Contents({**self.recent.files, **files}, [*self.recent.origins, *new])
        return Ledger(self.base, self.base_text, recent)

    def bounded(self, is_deleted: Callable[[str], bool]) -> "Ledger":
        """The ledger, with its changes folded into a new base once they are many."""
        if len(self.recent.files) + len(self.recent.origins) <= max(16, isqrt(len(self.base.files))):
            return self
        files: dict[str, Entry | None] = dict(self.files)
        deleted = list(filter(is_deleted, files))
        deleted.sort(key=lambda path: self.files[path].modified_ms, reverse=True)
        for path in deleted[REMEMBERED_AFTER_DELETION:]:
            del files[path]
        base = Contents(files, sorted(self.origins))
        return Ledger(base, pack(base))


def entries_after(ledger: Ledger, readers: Iterable[Reader]) -> dict[str, Entry]:
    """The new entries of the files that some readers went through, in order."""
    entries: dict[str, Entry] = {}
    for reader in readers:
        file, piece = reader.piece.file, reader.piece
        entry = entries.get(file.path) or ledger.files.get(file.path) or Entry(file.size, file.modified_ms)
        entries[file.path] = msgspec.structs.replace(
            entry,
            end=entry.end if reader.end is None else reader.end,
            finished=entry.finished or reader.finished,
            head=entry.head if reader.head is None else reader.head,
            tail=entry.tail if reader.end is None else reader.tail,
            format=piece.format or entry.format,
            table=piece.table or entry.table,
            origins=tuple(dict.fromkeys((*entry.origins, *reader.origins)))[:2],
        )
    return entries


def overlaid(base: Mapping[str, T | None], changes: Mapping[str, T | None]) -> dict[str, T]:
    """Both mappings as one, less what is cancelled."""
    return {path: value for path, value in {**base, **changes}.items() if value is not None}


def pack(value: object) -> str:
    """Compressed JSON, as text."""
    return base64.b64encode(zlib.compress(msgspec.json.encode(value), 3)).decode()


def unpack(text: str, kind: type[T]) -> T:
    """The inverse of `pack`."""
    return msgspec.json.decode(zlib.decompress(base64.b64decode(text)), type=kind)


def digest(text: str) -> str:
    """A short name for some text. Empty text has the empty name."""
    return text and hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
