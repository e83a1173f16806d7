"""Reading a CSV file's records, which may span lines. Only its start tells where they begin."""

import re
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lakehouse_assets.cdc.envelopes.csv import Header, Style
from lakehouse_assets.cdc.envelopes.parser import BOM
from lakehouse_assets.cdc.envelopes.pieces import MAX_MESSAGE_BYTES, WHOLE_FILE, Piece, Probe, Reader, Records
from lakehouse_assets.cdc.sources.files import lines
from lakehouse_assets.text import dms
from storage_core.errors import InvalidInput
from storage_core.files.store import FileInfo, Store

_HEADER_LINES = 100
_QUOTED = re.compile(rb'(^|[,;\t|]) *"')
_EXCEL_HINT = re.compile(rb'"?sep=([^\w"\r\x80-\xff])"?[,;\t]*\r?')


def records(store: Store, reader: Reader, style: Style, *, lenient: bool) -> Iterator[Records]:
    """The records that begin in a piece, which starts where one does."""
    piece = reader.piece
    header, first, reader.head = _header(store, piece.file, style)
    if header is None:
        reader.finished = True
        return
    inner = Reader(piece._replace(start=max(piece.start, first), stop=WHOLE_FILE))
    framer = _Framer(store, piece.file, header.delimiter)
    fields, schema = (
        _fields(header.line, header.delimiter),
        header.packed(verbatim=dms.position(piece.file.path) > 0),
    )

    def half_written(line: bytes) -> bool:
        separators = sum(it.count(framer.sign) for it in (*framer.held, line))
        return bool(line.strip(b" \r\x1a")) and separators + 1 < fields

    for block, offsets in lines.blocks(store, inner, lenient=lenient, half_written=half_written):
        values, starts = framer.whole(block, offsets.tolist())
        ends = [*starts[1:], framer.start if framer.held else inner.end or 0]
        count = bisect_left(starts, max(piece.stop, first + 1))
        if count:
            yield Records(values[:count], np.array(starts[:count]), piece.table, schema)
            reader.end = ends[count - 1]
            last = (values[count - 1] + b"\n")[: reader.end - starts[count - 1]]
            known = b"\n".join([*values[max(count - 100, 0) : count - 1], last])[-lines.PROBE_BYTES :]
            reader.tail = inner.tail if reader.end == inner.end else Probe(len(known), zlib.crc32(known))
        if count < len(starts):
            return
    reader.finished, reader.waiting = True, inner.waiting or bool(framer.held)


def _header(store: Store, file: FileInfo, style: Style) -> tuple[Header | None, int, int | None]:
    """The header, the offset after it, and the checksum of the file's first line."""
    held: list[bytes] = []
    head, delimiter = None, ""
    for number, (line, offset) in enumerate(_first_lines(store, file)):
        bare = line if number else line.removeprefix(BOM)
        head = head if number else lines.checksum(line)
        if not held and b"\r" in re.sub(rb'"[^"]*"?', b"", bare).strip():
            raise InvalidInput(
                f"{file.path}, line {number + 1}: lines must end in LF or CRLF, not in CR alone."
            )
        if number < style.skip:
            continue
        if style.columns and dms.position(file.path):
            return _dms_header(store, file, style, offset), offset, head
        if style.columns:
            return style.header(b""), offset + len(line) - len(bare), head
        if not held and dms.lacks_header(file.path, bare[:2].decode("latin-1")):
            raise InvalidInput(
                f"{file.path} has no header. Give the source table's columns as the source option "
                "csv.columns, or have DMS write them with the endpoint setting AddColumnName."
            )
        if not held and (hint := _EXCEL_HINT.fullmatch(bare)):
            delimiter = hint[1].decode()
        elif held or bare.strip(b" \t\r,;|"):
            held.append(bare)
            whole = b"\n".join(held)
            if whole.count(b'"') % 2 == 0 or len(held) > _HEADER_LINES or not _QUOTED.search(whole):
                return style.header(whole, delimiter), offset + len(line) + 1, head
    return None, 0, head


def _dms_header(store: Store, file: FileInfo, style: Style, start: int) -> Header | None:
    """The given columns, with or without the operation, as the first record shows."""
    framer = _Framer(store, file, style.delimiter or ",")
    for line, offset in _first_lines(store, file):
        if offset >= start and (whole := framer.whole([line], [offset])[0]):
            columns = dms.columns_of(style.columns, _fields(whole[0], style.delimiter or ","))
            return replace(style, columns=columns).header(b"")
    return None


def _fields(record: bytes, delimiter: str) -> int:
    return re.sub(rb'"[^"]*"', b"", record).count(delimiter.encode()) + 1


def _first_lines(store: Store, file: FileInfo) -> Iterator[tuple[bytes, int]]:
    """Lines with their offsets, read a few at a time."""
    start: int | None = 0
    while start is not None:
        reader = Reader(Piece(file, start, start * 2 + 2**12))
        for block, offsets in lines.blocks(store, reader, half_written=lambda line: False):
            yield from zip(block, offsets.tolist(), strict=True)
        start = reader.end


class _Framer:
    """Joins the lines of a record whose quoted values hold line feeds."""

    def __init__(self, store: Store, file: FileInfo, delimiter: str) -> None:
        self.store, self.file, self.sign = store, file, delimiter.encode()
        self.held: list[bytes] = []
        self.start = 0
        sign = re.escape(self.sign)
        fields = rb'(?: *+"(?:[^"]|"")*+"%b|(?! *")[^%b]*+%b)*+ *+"(?:[^"]|"")*+' % (sign, sign, sign)
        self._open = re.compile(fields).fullmatch

    def whole(self, block: list[bytes], offsets: list[int]) -> tuple[list[bytes], list[int]]:
        """The records that end in these lines, and their offsets."""
        if not self.held and not any(line.count(b'"') % 2 for line in block):
            return block, offsets
        values, starts = [], []
        for line, offset in zip(block, offsets, strict=True):
            if not self.held:
                self.start = offset
            if self._open(b'"' + line) if self.held else line.count(b'"') % 2 and self._open(line):
                self.held.append(line)
                if offset - self.start > MAX_MESSAGE_BYTES:
                    raise InvalidInput(
                        f"{lines.place(self.store, self.file, self.start)}: a quote opens here, and is not "
                        f"closed within {MAX_MESSAGE_BYTES >> 20} MiB. Close it."
                    )
            else:
                values.append(b"\n".join([*self.held, line]))
                starts.append(self.start)
                self.held = []
        return values, starts
