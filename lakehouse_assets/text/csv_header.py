"""Finding a CSV file's header, and cutting the bytes below it into records, which may span lines."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lakehouse_assets.text import dms, lines
from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.csv_style import CsvStyle

_DELIMITERS = ",;\t|"
_END = rb"(?:\r\n?|\n)"
_BLANK_LINES = rb"(?:[ \t,;|]*+%b)*+" % _END
_EXCEL_HINT = rb'(?:%b"?sep=(?P<sign>[^\w"\r\n\x80-\xff])"?[,;\t]*%b)?' % (_BLANK_LINES, _END)
_FIRST_RECORD = re.compile(rb'\s*?((?=[^\r\n])(?:"[^"]*"|[^\r\n])*+)')
_IN_QUOTES = re.compile(rb'"[^"]*"')


class Header(NamedTuple):
    """The record that names the columns. A `verbatim` file is a database's, and escapes no formula."""

    delimiter: str
    line: bytes
    verbatim: bool = False

    @classmethod
    def of(cls, columns: Sequence[str], delimiter: str, encoding: str, *, verbatim: bool = False) -> "Header":
        """The header that some names stand for."""
        names = ('"' + name.replace('"', '""') + '"' for name in columns)
        return cls(delimiter, delimiter.join(names).encode(encoding, "replace"), verbatim)

    @property
    def width(self) -> int:
        """How many fields a record has."""
        return field_count(self.line, self.delimiter)

    @property
    def padded(self) -> bool:
        """Whether the file puts a space after each separator."""
        sign, bare = self.delimiter.encode(), _IN_QUOTES.sub(b'""', self.line)
        return self.delimiter != " " and 0 < bare.count(sign) == bare.count(sign + b" ")

    def records(self, data: bytes) -> tuple[list[bytes], tk.Ints]:
        """The records that end in some data, as `lines.split` gives lines, and the offset of each.

        One more offset follows, where the rest begins.
        """
        records = lines.split(data)[:-1]
        offsets = _offsets(records)
        if b'"' in data:
            quotes = np.flatnonzero(np.frombuffer(data, np.uint8) == ord('"'))
            if (quotes.searchsorted(offsets) % 2).any():  # some line may end within quotes
                found = _record_pattern(self).findall(data)
                records = [record for record, rest in found if not rest]
                offsets = _offsets(records)
        return records, offsets


def find_header(data: bytes, style: CsvStyle, path: str) -> tuple[Header, int] | None:
    """A file's header and the offset of its rows, or None if its first lines do not reach that far.

    Above it may stand a byte order mark, the lines to skip, blank ones, and Excel's `sep=` line.
    """
    blank = b"" if style.columns else _BLANK_LINES  # without a header, bare separators are a row
    above = re.match(
        rb"(?:%b)?+(?:[^\r\n]*+%b){%d}%b%b" % (lines.BOM, _END, style.skip, _EXCEL_HINT, blank), data
    )
    if not (above and (first := _FIRST_RECORD.match(data, above.end()))):
        return None
    hint, is_dms = (above["sign"] or b"").decode(), dms.position(path) > 0
    delimiter = style.delimiter or hint or likely_delimiter(first[1], len(style.columns))
    if style.columns:
        names = dms.columns_of(style.columns, field_count(first[1], delimiter)) if is_dms else style.columns
        return Header.of(names, delimiter, style.encoding, verbatim=is_dms), above.end()
    if dms.lacks_header(path, first[1][:2].decode("latin-1")):
        raise tk.BadTable(
            0,
            "the file has no header. Give the source table's columns as the source option "
            "csv.columns=COL,COL, or have DMS write them with the endpoint setting AddColumnName",
        )
    header = Header(delimiter, first[1], is_dms)
    record = _record_pattern(header).match(data, above.end())
    if not record or record[2]:
        return None
    return header._replace(line=record[1].rstrip(b"\r")), record.end()


def likely_delimiter(record: bytes, fields: int = 0) -> str:
    """The separator that gives a record so many fields, or else the most."""
    counts = {sign: field_count(record, sign) for sign in _DELIMITERS}
    return max(counts, key=lambda sign: (counts[sign] == fields, counts[sign]))


def field_count(record: bytes, delimiter: str) -> int:
    """How many fields a record has."""
    return _IN_QUOTES.sub(b"", record).count(delimiter.encode()) + 1


def _record_pattern(header: Header) -> re.Pattern[bytes]:
    """It matches a record, or else all the rest."""
    sign, space = re.escape(header.delimiter.encode()), b" *+" * header.padded
    field = rb'(?:%b"(?:[^"]++|"")*+"|(?!%b"))[^%b\r\n]*+' % (space, space, sign)
    return re.compile(rb"(%b(?:%b%b)*+(?:\r(?=\n))?)[\r\n]|(.+)" % (field, sign, field), re.DOTALL)


def _offsets(records: Sequence[bytes]) -> tk.Ints:
    return np.concatenate([[0], (np.fromiter(map(len, records), np.int64, len(records)) + 1).cumsum()])
