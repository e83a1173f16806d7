"""A file, a folder or an s3:// prefix as a source of messages."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from lakehouse_assets.cdc.envelopes import choice
from lakehouse_assets.cdc.envelopes.choice import Formats
from lakehouse_assets.cdc.envelopes.pieces import Piece, Reader, Records
from lakehouse_assets.cdc.sources.files import csv_records, lines, planner
from lakehouse_assets.cdc.sources.files.lister import is_under, list_files, natural
from lakehouse_assets.cdc.sources.ledger import Entry, Ledger
from lakehouse_assets.cdc.sources.messages import Input, Listing, Plan
from lakehouse_assets.cdc.spec import Routes
from lakehouse_assets.text import dms, hive
from storage_core.errors import InvalidInput, Unsupported
from storage_core.files.store import FileInfo, Store

_CSV = re.compile(r"\.[ctp]sv(\.gz|\.gzip)?$", re.IGNORECASE)
_NUMBERING = re.compile(r"([-_ ]+(part)?\(?\d[\dTZ:]*\)?)+$")
_SAMPLE_BYTES = 2**16
_SAMPLED_FILES = 20


@dataclass
class Files(Input):
    """`store.root` is the file or the folder."""

    store: Store
    formats: Formats
    ratio: int = planner.GZIP_RATIO

    kind = "files"
    mutable = True

    def __post_init__(self) -> None:
        self.root = self.store.root

    def listing(self) -> Listing:
        """The files, less hidden and unfinished ones."""
        return list_files(self.store)

    def covers(self, path: str) -> bool:
        """Whether a path lies in the source."""
        return is_under(path, self.root)

    def unread(self, ledger: Ledger, listing: Listing) -> list[FileInfo]:
        """The files that are new, have changed, or were read in part."""
        return ledger.unread(listing)

    def size_to_read(self, file: FileInfo, ledger: Ledger) -> int:
        """Roughly how many bytes of messages are unread."""
        return planner.size_to_read(file, ledger)

    def plan(
        self, listing: Listing, ledger: Ledger, routes: Routes, budget: int, warn: Callable[[str], None]
    ) -> Plan:
        """First the files already begun, then the rest by name."""
        unread = sorted(
            ledger.unread(listing), key=lambda it: (it.path not in ledger.files, natural(it.path))
        )
        usual = cache(lambda: self._usual_format(unread, ledger))
        sole = cache(lambda: self._sole_table(listing, ledger, routes))

        def rest(file: FileInfo) -> Piece:
            entry = ledger.files.get(file.path) or Entry(0, 0)
            known = entry.format if entry.end else ""
            name = self.formats.given or known or ("csv" if _CSV.search(file.path) else usual())
            table = (entry.table or sole() or self._table(file.path)) if name in choice.NAMELESS else ""
            return Piece(file, entry.end, format=name, table=table)

        return planner.plan(map(rest, unread), budget, self.ratio)

    def learn(self, readers: Sequence[Reader]) -> None:
        """Guess higher after a gzip file held more than was guessed."""
        if readers[-1].cut_short:
            self.ratio = min(self.ratio * 4, 1024)

    def applied(self, path: str, entry: Entry, start: int, since_ms: int, listing: Listing) -> Piece | None:
        """What was read of a file, which may be one that an earlier sync was given."""
        if (file := listing.get(path)) is None:
            file = FileInfo(path, entry.size, entry.modified_ms)
            if ("://" in path) != ("://" in self.root) or not self.store.exists(path):
                return None
            if lines.probe(self.store, file, entry.end, entry.tail.size) != entry.tail:
                return None
        return Piece(file, start, entry.end, format=entry.format, table=entry.table)

    def records(self, readers: list[Reader], *, lenient: bool, cut: bool) -> Iterator[tuple[int, Records]]:
        """The lines of one piece after another."""
        for at, reader in enumerate(readers):
            piece = reader.piece
            if piece.format == "csv":
                own = csv_records.records(self.store, reader, self.formats.style, lenient=lenient)
            else:
                blocks = lines.blocks(self.store, reader, lenient=lenient)
                own = (Records(block, offsets, piece.table) for block, offsets in blocks)
            folders, position = hive.folder_columns(piece.file.path, self.root), dms.position(piece.file.path)
            yield from ((at, replace(records, folders=folders, position=position)) for records in own)
            if cut and planner.is_sequential(piece) and not reader.finished:
                reader.cut_short = True
                del readers[at + 1 :]

    def place(self, file: FileInfo, offset: int) -> str:
        """The file and the line."""
        return lines.place(self.store, file, offset)

    def address(self, file: FileInfo, offset: int) -> tuple[str, str]:
        """The file and the byte."""
        return file.path, f"byte {offset}"

    def summary(self, ledger: Ledger) -> str:
        """How much of how many files."""
        return f"{ledger.bytes_read:,} bytes of {len(ledger.files):,} file{'s' * (len(ledger.files) != 1)}"

    def _usual_format(self, unread: Sequence[FileInfo], ledger: Ledger) -> str:
        """That of the files read so far, so that one odd file is an error and not a change of format."""
        for path, entry in reversed(ledger.files.items()):
            if entry.format and entry.end and self.covers(path) and not _CSV.search(path):
                return entry.format
        for file in [it for it in unread if it.size and not _CSV.search(it.path)][:_SAMPLED_FILES]:
            with suppress(InvalidInput, Unsupported):  # reading the file will say why
                blocks = lines.blocks(self.store, Reader(Piece(file, 0, _SAMPLE_BYTES)), lenient=True)
                sample = [line for block, _ in blocks for line in block if line.strip()][: choice.SAMPLE]
                if found := choice.detect(sample) or ("csv" if choice.looks_like_csv(sample) else ""):
                    return found
        return ""

    def _table(self, path: str) -> str:
        """The folder below the root that a file is in, or else its name without numbering."""
        if dms.position(path) and (name := dms.table_of(path, self.root)):
            return name
        first, inside, _ = path.removeprefix(self.root).lstrip("/").partition("/")
        if inside and not re.match(r"\d|[^=]+=", first):
            return first
        stem = path.rpartition("/")[2].partition(".")[0]
        return _NUMBERING.sub("", stem) or stem

    def _sole_table(self, listing: Listing, ledger: Ledger, routes: Routes) -> str:
        """The only declared table takes every file, unless some bear its name. A decision stays."""
        name = next(iter(routes.targets(("", "", ""))), "")
        if not name or routes.spec(name).source:
            return ""

        def bears_name(path: str) -> bool:
            return self._table(path).rpartition(".")[2].casefold() == name.casefold()

        read = {path: it for path, it in ledger.files.items() if it.table and self.covers(path)}
        if any(it.table == name and not bears_name(path) for path, it in read.items()):
            return name
        return "" if any(map(bears_name, (*listing, *read))) else name
