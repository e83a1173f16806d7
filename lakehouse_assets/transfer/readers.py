"""A whole CSV or JSON file as blocks. `lakehouse_assets.text` does the reading, as it does for a sync."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.text import csv_columns, json_objects, lines
from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.csv_header import Header, find_header
from lakehouse_assets.text.csv_style import CsvStyle
from lakehouse_assets.transfer.blocks import Block, Warn, in_flags, located
from lakehouse_assets.transfer.files import InputFile, translated
from storage_core.errors import InvalidInput

CHUNK_BYTES = 4 << 20

_TOTAL = re.compile(r'[ ,;\t|"]*((grand |sub)?totals?|sum):?[ "]*[,;\t|]', re.IGNORECASE)


def read_json(file: InputFile, encoding: str) -> Iterator[Block]:
    """The file's rows."""
    scanner = json_objects.Scanner(file.name)
    for data, position, is_last in _chunks(file, encoding):
        objects, numbers = scanner.rows(data, last=is_last)
        if objects:
            place = partial(_place, file, numbers.__getitem__)
            with located(place):
                columns = tk.columns(objects)
                for tokens in columns.values():
                    tk.check_depth(tokens)
            yield Block(file.name, "json", columns, len(objects), place, position, objects=objects)


def read_csv(file: InputFile, style: CsvStyle, encoding: str, warn: Warn) -> Iterator[Block]:
    """The file's rows. There is a block even if it has none, which names the columns."""
    totals, counts, firsts = "", Counter[str](), dict[str, str]()
    for header, records, offsets, line_of, position in _records(file, style, encoding, warn):
        kept, passed = _rows_among(records, header, style)
        for warning, own in passed.items():
            counts[warning] += len(own)
            firsts.setdefault(warning, _place(file, partial(line_of, offsets), own[0]))
        place = partial(_place, file, partial(line_of, offsets[kept]))
        rows = records.take(kept) if len(kept) < len(records) else records
        with located(place):
            columns = csv_columns.columns_of(rows, header, style, quoted_null=False)
        if len(rows):
            totals = place(len(rows) - 1) if _TOTAL.match(rows[-1].as_py()) else ""
        names, numbers = csv_columns.names_of(header, style.encoding), style.numbers_beside(header.delimiter)
        index = None if names[0] else csv_columns.index_name(names)
        yield Block(file.name, "text", columns, len(rows), place, position, numbers=numbers, index=index)
    for warning, count in counts.items():
        warn(f"{firsts[warning]}: {in_flags(warning)} ({count:,} in all).")
    if totals:
        warn(f"{totals}: this looks like a row of totals, but is taken as data.")


def _chunks(file: InputFile, encoding: str) -> Iterator[tuple[bytes, int, bool]]:
    """The file in UTF-8, each chunk with the stored bytes read so far and whether it is the last."""
    with translated("read", file.name), file.open() as stored:
        stream = pa.CompressedInputStream(stored, file.kind.codec) if file.kind.codec else stored
        chunks = lines.in_utf8(file.name, iter(partial(stream.read, CHUNK_BYTES), b""), encoding)
        data = next(chunks, b"")
        for later in chunks:
            yield data, stored.tell(), False
            data = later
        yield data, file.size, True


def _records(
    file: InputFile, style: CsvStyle, encoding: str, warn: Warn
) -> Iterator[tuple[Header, pa.Array, tk.Ints, Callable[[tk.Ints, int], int], int]]:
    """Each chunk's whole records, with their header, offsets, a finder of lines, and the bytes read."""
    header, rest, line = None, b"", 1
    for more, position, is_last in _chunks(file, encoding):
        data = lines.ended(rest + more) if is_last else rest + more
        if header is None and (found := _header(file, data, style, warn)):
            header, start = found
            data, line = data[start:], line + lines.count(data[:start])
        rest = data
        if header:
            records, offsets = header.records(data)
            texts = pc.ascii_rtrim(pa.array(records, pa.binary()).view(pa.string()), "\r")
            yield header, texts, offsets, partial(_line, line, data), position
            rest, line = data[offsets[-1] :], _line(line, data, offsets, -1)
        if len(rest) > lines.MAX_ROW_BYTES:
            raise InvalidInput(
                f"{file.name}, line {line}: a row may have at most {lines.MAX_ROW_BYTES >> 20} MiB. "
                "Close any quote that it leaves open, or use Parquet."
            )
    if b'"' in rest:
        raise InvalidInput(f"{file.name}, line {line}: a quote opens in this row, and is never closed.")
    if header is None:
        raise InvalidInput(f"{file.name} is empty{' below the skipped lines' * bool(style.skip)}.")


def _header(file: InputFile, data: bytes, style: CsvStyle, warn: Warn) -> tuple[Header, int] | None:
    whole_lines = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
    with located(lambda _: file.name):
        found = find_header(whole_lines, style, file.name)
    if found is None:
        return None
    place = "--header" if style.columns else f"{file.name}, line {lines.count(data[: found[1]])}"
    if b"\0" in found[0].line:
        raise InvalidInput(f"{place}: this is not CSV in UTF-8. If it is text, give its --encoding.")
    with located(lambda _: place):
        names = csv_columns.names_of(found[0], style.encoding)
    numbers = [name for name in names if re.fullmatch(r"-?[\d.-]*\d", name)]
    if numbers and not style.columns:
        warn(
            f"{place}: {numbers[0]!r} is taken as a column's name. If the file has no header, give "
            "--header COL,COL."
        )
    return found


def _rows_among(records: pa.Array, header: Header, style: CsvStyle) -> tuple[tk.Ints, dict[str, list[int]]]:
    """Which records are rows, and for each warning, the others that it is about."""
    kept = tk.mask(pc.not_equal(pc.ascii_trim(records, f" \t\x1a{header.delimiter}"), "")).copy()
    if not header.line.startswith(b'"'):  # an export quotes a value that could be taken for the header
        kept &= ~tk.mask(
            pc.is_in(records, pa.array([header.line, lines.BOM + header.line]).view(pa.string()))
        )
    passed = defaultdict(list)
    for row in np.flatnonzero(~kept).tolist():
        warning = csv_columns.why_no_row(records[row].as_py().encode(), header, style)
        kept[row] = warning is None
        if warning:
            passed[warning].append(row)
    return np.flatnonzero(kept), passed


def _line(first: int, data: bytes, offsets: tk.Ints, row: int) -> int:
    return first + lines.count(data[: offsets[row]])


def _place(file: InputFile, line_of: Callable[[int], int], row: int) -> str:
    return f"{file.name}, line {line_of(row)}"
