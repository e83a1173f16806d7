"""The records in a piece of a CSV file, which may still be growing. Only its start tells where they begin."""

import zlib
from collections.abc import Iterator

from lakehouse_assets.cdc.envelopes import csv
from lakehouse_assets.cdc.envelopes.pieces import MAX_MESSAGE_BYTES, WHOLE_FILE, Piece, Probe, Reader, Records
from lakehouse_assets.cdc.sources.files import lines
from lakehouse_assets.text.csv_header import Header, field_count, find_header
from lakehouse_assets.text.csv_style import CsvStyle
from lakehouse_assets.text.lines import ended, split
from lakehouse_assets.text.tokens import BadRow
from storage_core.errors import InvalidInput
from storage_core.files.store import Store

_HEADER_BYTES = 2**12  # a first guess


def records(store: Store, reader: Reader, style: CsvStyle, *, lenient: bool) -> Iterator[Records]:
    """The records that begin in a piece, which starts where one does."""
    piece = reader.piece
    if (found := _header(store, reader, style)) is None:
        reader.finished = True
        return
    header, first = found
    inner, rest = Reader(piece._replace(start=max(piece.start, first), stop=WHOLE_FILE)), b""

    def half_written(line: bytes) -> bool:
        return bool(line.strip(b" \r\x1a")) and field_count(rest + line, header.delimiter) < header.width

    for start, more, end in lines.whole_lines(store, inner, lenient=lenient, half_written=half_written):
        data, base = rest + more, start - len(rest)
        values, offsets = header.records(ended(data))
        count = min(int((base + offsets).searchsorted(max(piece.stop, first + 1))), len(values))
        taken, rest = data[: offsets[count]], data[offsets[count] :]
        if count:
            yield Records(values[:count], base + offsets[:count], piece.table, csv.packed(header))
            last = taken[-lines.PROBE_BYTES :]
            reader.end, reader.tail = end - len(rest), Probe(len(last), zlib.crc32(last))
        if count < len(values):
            return
        if len(rest) > MAX_MESSAGE_BYTES:
            raise InvalidInput(
                f"{lines.place(store, piece.file, base + len(taken))}: a quote opens here, and is not closed "
                f"within {MAX_MESSAGE_BYTES >> 20} MiB. Close it."
            )
    reader.finished, reader.waiting = True, inner.waiting or bool(rest)


def _header(store: Store, reader: Reader, style: CsvStyle) -> tuple[Header, int] | None:
    """The header and the offset after it, if the file has got that far. The reader notes its first line."""
    file, size = reader.piece.file, _HEADER_BYTES
    while True:
        start = Reader(Piece(file, 0, size))
        data = b"".join(it for _, it, _ in lines.whole_lines(store, start, half_written=lambda line: False))
        reader.head = lines.checksum(split(data)[0]) if data else None
        try:
            found = find_header(ended(data), style, file.path)
        except BadRow as bad:
            raise InvalidInput(f"{file.path}: {bad.reason}.") from None
        if found or start.finished:
            reader.waiting = not found and b'"' in data
            return found
        if size > MAX_MESSAGE_BYTES:
            raise InvalidInput(f"{file.path}: its header does not end. Close any quote that it leaves open.")
        size *= 4
