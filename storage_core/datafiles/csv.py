"""CSV data files, in Paimon's dialect.

Java's writer and reader disagree: it escapes only quotes, yet drops every escape character that it reads.
So we write only what Java's reader gives back unchanged, and we read the value that Java's writer was given:
a bare field is literal, and within quotes the escape character covers a quote or itself.
"""

import base64
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from storage_core.datafiles.codec import BlockFilter, FileWriter
from storage_core.errors import Corrupt, InvalidInput
from storage_core.format.options import Options
from storage_core.types.datatypes import BINARIES, FLOATS, TIMESTAMPS, Field, Type
from storage_core.types.values import contiguous

BLOCK_BYTES = 4 << 20

# No UTF-8 text holds this byte, so it can stand for a line delimiter of any length.
_ROW_END = 0xFF
_COMPRESSED = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd"),
    "bz2": re.compile(rb"BZh[1-9]1AY&SY"),
}


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quote: str
    escape: str
    line_end: str
    null: str

    @classmethod
    def of(cls, options: Options) -> "_Dialect":
        marks = (options.csv_delimiter, options.csv_quote, options.csv_escape)
        if not all(len(mark) == 1 and "\0" < mark < "\x80" for mark in marks) or len(set(marks)) < 3:
            raise InvalidInput(
                "'csv.field-delimiter', 'csv.quote-character' and 'csv.escape-character' must be three "
                f"different ASCII characters, but are {', '.join(map(repr, marks))}."
            )
        dialect = cls(*marks, options.csv_line_end, options.csv_null)
        if not dialect.line_end or set(dialect.line_end) & set(marks):
            raise InvalidInput(
                f"'csv.line-delimiter' is {dialect.line_end!r}, but must be some text without the field "
                "delimiter, the quote and the escape character."
            )
        if set(dialect.null) & set(dialect.breaks):
            raise InvalidInput(
                f"'csv.null-literal' is {dialect.null!r}, which would end the row. Pick another."
            )
        return dialect

    @property
    def breaks(self) -> str:
        """The characters that Java may take for the end of a row, even within quotes."""
        return "\r\n" if self.line_end in ("\n", "\r", "\r\n") else self.line_end[0]


def check(fields: Sequence[Field], options: Options) -> None:
    """Refuse nested columns, compression, and delimiters that cannot be told apart."""
    dialect = _Dialect.of(options)
    if options.compression not in (None, "none"):
        raise InvalidInput("CSV files are written uncompressed. Set 'file.compression' to 'none'.")
    for field in fields:
        if field.type.nested:
            raise InvalidInput(f"column {field.name!r}: CSV cannot hold {field.type}. Use Parquet.")
        if options.csv_header and set(field.name) & set(dialect.breaks):
            raise InvalidInput(f"column {field.name!r}: the name would end the CSV header. Rename it.")


class _Writer:
    def __init__(self, sink: pa.NativeFile, fields: Sequence[Field], dialect: _Dialect) -> None:
        self._sink = sink
        self._fields = fields
        self._dialect = dialect

    def write(self, rows: pa.Table) -> None:
        step = max(rows.num_rows * BLOCK_BYTES // max(rows.nbytes, 1), 1)
        for start in range(0, rows.num_rows, step):
            block = rows.slice(start, step)
            self.write_lines([self._text(contiguous(block[field.name]), field) for field in self._fields])

    def write_lines(self, columns: Sequence[pa.Array]) -> None:
        dialect = self._dialect
        cells = [self._quoted(column) for column in columns]
        lines = pc.binary_join_element_wise(*cells, dialect.delimiter)
        text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), dialect.line_end)[0]
        self._sink.write(text.as_buffer())
        self._sink.write(dialect.line_end.encode())

    def close(self) -> None:
        """Every row is already in the sink."""

    def _text(self, values: pa.Array, field: Field) -> pa.Array:
        dialect = self._dialect
        text = _spell(values, field.type)
        if pc.any(pc.equal(text, dialect.null)).as_py():
            raise InvalidInput(
                f"column {field.name!r} has the value {dialect.null!r}, which CSV would read back as null. "
                "Create the table with another 'csv.null-literal', or use Parquet."
            )
        if pc.any(pc.match_substring_regex(text, f"[{_codes(dialect.breaks)}]")).as_py():
            raise InvalidInput(
                f"column {field.name!r} has a value with a character of {dialect.breaks!r}, which would end "
                "the CSV row. Create the table with another 'csv.line-delimiter', or use Parquet."
            )
        return text.fill_null(dialect.null)

    def _quoted(self, text: pa.Array) -> pa.Array:
        """Java skips a byte order mark and takes a blank line for nulls, so those need quotes too."""
        quote, escape = self._dialect.quote, self._dialect.escape
        blank = r"^[\s\pZ\x0b\x1c-\x1f]" + ("*$" if self._dialect.null else "+$")
        special = _codes(self._dialect.delimiter + quote + escape + "\ufeff")
        needs_quotes = pc.match_substring_regex(text, f"[{special}]|{blank}")
        if not needs_quotes.true_count:
            return text
        escaped = pc.replace_substring(pc.replace_substring(text, escape, escape * 2), quote, escape + quote)
        return pc.if_else(needs_quotes, pc.binary_join_element_wise(quote, escaped, quote, ""), text)


def open_writer(
    sink: pa.NativeFile, fields: Sequence[Field], options: Options, sorted_by: Sequence[str]
) -> FileWriter:
    """Start an uncompressed file."""
    del sorted_by
    check(fields, options)
    writer = _Writer(sink, fields, _Dialect.of(options))
    if options.csv_header:
        writer.write_lines([pa.array([field.name]) for field in fields])
    return writer


def read(
    source: pa.NativeFile,
    fields: Sequence[Field],
    wanted: Sequence[Field],
    options: Options,
    keep: BlockFilter | None,
) -> Iterator[tuple[int, pa.Table]]:
    """Every row, in blocks. A malformed row is an error, where Java by default reads it as nulls."""
    del keep
    dialect = _Dialect.of(options)
    head = source.read_at(min(10, source.size()), 0)
    stream = source.get_stream(0, source.size())
    if compression := next((name for name, magic in _COMPRESSED.items() if magic.match(head)), None):
        stream = pa.CompressedInputStream(stream, compression)
    columns = {field.name: index for index, field in enumerate(fields)}
    skip = int(options.csv_header)
    position, data = 0, b""
    while more := stream.read(max(BLOCK_BYTES, len(data))):
        data += more
        starts, ends = _cells(data, len(fields), dialect, position - skip)
        if not len(ends):
            continue
        block = {}
        for field in wanted:
            index = columns[field.name]
            block[field.name] = _column(data, starts[skip:, index], ends[skip:, index], field, dialect)
        data = data[ends[-1, -1] + len(dialect.line_end.encode()) :]
        yield position, pa.table(block)
        position, skip = position + len(ends) - skip, 0
    if data:
        raise Corrupt(f"CSV row {position + 1} is cut short or has an unclosed quote.")


def _cells(
    data: bytes, width: int, dialect: _Dialect, rows_before: int
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Where the fields of each complete row start and end, as two arrays of rows by columns."""
    line_end, escape = dialect.line_end.encode(), dialect.escape.encode()
    # Replacements keep every position, and run from left to right as a parser would.
    masked = data.replace(escape * 2, b"\0\0").replace(escape + dialect.quote.encode(), b"\0\0")
    chars = np.frombuffer(masked.replace(line_end, bytes([_ROW_END]).ljust(len(line_end), b"\0")), np.uint8)
    ends = np.flatnonzero((chars == ord(dialect.delimiter)) | (chars == _ROW_END))
    quotes = np.flatnonzero(chars == ord(dialect.quote))
    ends = ends[np.searchsorted(quotes, ends) % 2 == 0]
    widths = np.diff(np.flatnonzero(chars[ends] == _ROW_END), prepend=-1)
    if len(wrong := np.flatnonzero(widths != width)):
        raise Corrupt(f"CSV row {rows_before + wrong[0] + 1} has {widths[wrong[0]]} fields, not {width}.")
    ends = ends[: len(widths) * width]
    starts = np.append(0, ends + np.where(chars[ends] == _ROW_END, len(line_end), 1))[:-1]
    return starts.reshape(-1, width), ends.reshape(-1, width)


def _column(
    data: bytes, starts: NDArray[np.intp], ends: NDArray[np.intp], field: Field, dialect: _Dialect
) -> pa.Array:
    quoted = np.frombuffer(data, np.uint8)[starts] == ord(dialect.quote)
    # Every other element of this array is a field; those between are the rest of the text.
    offsets = np.append(np.column_stack([starts + quoted, ends - quoted]), len(data)).astype(np.int64)
    pieces = pa.Array.from_buffers(
        pa.large_binary(), len(offsets) - 1, [None, *map(pa.py_buffer, (offsets, data))]
    )
    try:
        text = pieces.take(np.arange(0, len(pieces), 2)).cast(pa.string())
        if quoted.any() and dialect.escape.encode() in data:
            pair = f"{_codes(dialect.escape)}([{_codes(dialect.escape + dialect.quote)}])"
            text = pc.if_else(quoted, pc.replace_substring_regex(text, pair, r"\1"), text)
        return _parse(pc.if_else(pc.equal(text, dialect.null), None, text), field.type)
    except ValueError as error:
        raise Corrupt(f"column {field.name!r} has CSV text that is not {field.type}: {error}") from None


def _spell(values: pa.Array, kind: Type) -> pa.Array:
    if kind.kind in BINARIES:
        encoded = [value and base64.b64encode(value) for value in values.to_pylist()]
        return pa.array(encoded, pa.string())
    if kind.kind in TIMESTAMPS:
        values = values.view(pa.timestamp(kind.unit))
    text = values.cast(pa.string())
    if kind.kind in FLOATS:
        return pc.replace_substring(pc.replace_substring(text, "inf", "Infinity"), "nan", "NaN")
    return text


def _parse(text: pa.Array, kind: Type) -> pa.Array:
    if kind.kind in BINARIES:
        decoded = [value and base64.b64decode(value, validate=True) for value in text.to_pylist()]
        return pa.array(decoded, pa.binary())
    if kind.kind == "TIME":
        return pc.binary_join_element_wise("1970-01-01", text, " ").cast(pa.timestamp("ms")).cast(kind.arrow)
    if kind.kind in TIMESTAMPS:
        return text.cast(pa.timestamp(kind.unit)).view(kind.arrow)
    return text.cast(kind.arrow)


def _codes(characters: str) -> str:
    """Characters as a regular expression spells them literally."""
    return "".join(f"\\x{{{ord(character):x}}}" for character in characters)
