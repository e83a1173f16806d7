"""A source of the user's own."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC

import numpy as np

from lakehouse_assets.cdc.envelopes.choice import Formats
from lakehouse_assets.cdc.envelopes.pieces import Piece, Reader, Records
from lakehouse_assets.cdc.plugins import Record, Source
from lakehouse_assets.cdc.sources.partitions import Bounds, PartitionedInput
from storage_core.engine.versions import to_millis
from storage_core.errors import InvalidInput, LakehouseError, Unavailable

_LOT_BYTES, _LOT_MESSAGES = 2**20, 10_000


class PluggedSource(PartitionedInput):
    """Holds the source to its contract, since a breach would lose messages or double them."""

    kind = "own"

    def __init__(self, own: Source, formats: Formats) -> None:
        if not (isinstance(own.name, str) and re.fullmatch(r"[\w.-]{1,249}", own.name)):
            raise InvalidInput(f"A source's name has letters, digits, _, . and -, unlike {own.name!r}.")
        super().__init__(formats)
        self.own, self.root = own, own.name

    def find_bounds(self) -> dict[str, Bounds]:
        """Each partition's offsets, by path."""
        with self._calling("partitions()"):
            found = dict(self.own.partitions())
        for name, span in found.items():
            if not (
                isinstance(name, str) and isinstance(span, range) and 0 <= span.start <= span.stop < 2**62
            ):
                raise InvalidInput(
                    f"{self.root}: partitions() must map names to ranges of offsets from 0 to 2**62, "
                    f"not {name!r} to {span!r}."
                )
        return {f"{self.root}/{name}": Bounds(span.start, span.stop) for name, span in found.items()}

    def fetch(self, readers: Sequence[Reader]) -> Iterator[tuple[int, Records]]:
        """One piece after another."""
        for at, reader in enumerate(readers):
            piece = reader.piece
            name = piece.file.path.partition("/")[2]
            with self._calling(f"read({name!r}, {piece.start}, {piece.stop})"):
                given = self.own.read(name, piece.start, piece.stop) if piece.start < piece.stop else ()
                yield from ((at, records) for records in self._lots(given, piece))

    def _lots(self, given: Iterable[Record], piece: Piece) -> Iterator[Records]:
        lot: list[Record] = []
        size, last, follows = 0, piece.start - 1, None
        for record in given:
            if not isinstance(record, Record) or not last < record.offset < piece.stop:
                raise InvalidInput(
                    f"{self.root}: read must give Record objects whose offsets rise from {piece.start} and "
                    f"stay below {piece.stop}. What came after offset {last} is not one."
                )
            lot.append(record)
            size, last = size + len(record.value or b""), record.offset
            if size >= _LOT_BYTES or len(lot) >= _LOT_MESSAGES:
                yield self._records(lot, piece, follows)
                lot, size, follows = [], 0, record
        if lot:
            yield self._records(lot, piece, follows)

    def _records(self, lot: list[Record], piece: Piece, follows: Record | None) -> Records:
        if follows is None and not lot[0].value and lot[0].offset > self.bounds[piece.file.path].first:
            name, offset = (
                piece.file.path.partition("/")[2],
                lot[0].offset,
            )  # a tombstone may follow its delete
            follows = next(iter(self.own.read(name, offset - 1, offset)), None)
        times = [it.time and to_millis(it.time.astimezone(UTC)) for it in lot]
        return Records(
            [_bytes(it.value) or b"" for it in lot],
            np.array([it.offset for it in lot], np.int64),
            piece.table,
            keys=[_bytes(it.key) for it in lot],
            times=np.array([max(time or 0, 0) for time in times], np.int64),
            topic=self.root,
            follows=(_bytes(follows.key), _bytes(follows.value) or b"") if follows else (None, b""),
        )

    @contextmanager
    def _calling(self, call: str) -> Iterator[None]:
        try:
            yield
        except LakehouseError:
            raise
        except Exception as error:
            kind = Unavailable if isinstance(error, OSError) else InvalidInput
            raise kind(f"{self.root}: {call} failed with {error!r}.") from error


def _bytes(value: bytes | str | None) -> bytes | None:
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    return None if value is None else memoryview(value).tobytes()
