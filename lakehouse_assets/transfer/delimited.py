"""Reading a CSV file. Unlike a sync's, it is complete, may have any line ends, and tells `""` from null."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.cdc.envelopes import csv
from lakehouse_assets.text import dms
from lakehouse_assets.text import tokens as tk
from lakehouse_assets.transfer.blocks import Block, Warn, located
from lakehouse_assets.transfer.charset import MAX_ROW_BYTES, chunks, line_ends
from lakehouse_assets.transfer.files import Source
from storage_core.errors import InvalidInput

_END = r"(?:\r\n?|\n|\Z)"
_BLANK_LINES = re.compile(r"(?:[ \t,;|]*+(?:\r\n?|\n))*+")
_EXCEL_HINT = re.compile(rf'"?sep=([^\w"\r\n\x80-\U0010ffff])"?[,;\t]*{_END}')
_FIRST_RECORD = re.compile(r'(?:"[^"]*"|[^\r\n])*+')
_TOTAL = re.compile(r'[ ,;\t|"]*((grand |sub)?totals?|sum):?[ "]*[,;\t|]', re.IGNORECASE)
_TITLE = "If lines stand above the header, pass over them with --skip LINES"


def read_csv(file: Source, style: csv.Style, encoding: str | None, warn: Warn) -> Iterator[Block]:
    """The file's rows. There is a block even if it has none, which names the columns."""
    stretches = chunks(file, encoding, ending="\n")
    text, position = next(stretches, ("", 0))
    start, delimiter = _start(text, style)
    if not text[start:].strip():
        raise InvalidInput(f"{file.name} is empty{' below the skipped lines' * bool(style.skip)}.")
    first = _matched(_FIRST_RECORD, text, start)
    if "\0" in first and not style.columns:
        raise InvalidInput(f"{file.name} is not CSV in UTF-8. If it is text, give its --encoding.")
    if not style.columns and dms.lacks_header(file.name, first):
        raise InvalidInput(f"{file.name} has no header. Give the source table's columns as --header COL,COL.")
    sure = bool(delimiter)
    delimiter = delimiter or csv.likely_delimiter(first.encode())
    padded = csv.is_padded(re.sub(r'"[^"]*"', '""', first).encode(), delimiter)
    rows = _Rows(file.name, style, delimiter, padded, sure, warn)
    stretches = chain([(text[start:], position)], stretches)
    for records, lines, position in _records(stretches, 1 + line_ends(text, 0, start), rows):
        yield rows.block(records, lines, position)
    rows.finish()


def _start(text: str, style: csv.Style) -> tuple[int, str]:
    """Where the header is, and the separator if it has been given."""
    start = len(_matched(re.compile(rf"(?:[^\r\n]*+{_END}){{{style.skip}}}"), text, 0))
    start += len(_matched(_BLANK_LINES, text, start))
    if hint := _EXCEL_HINT.match(text, start):
        return hint.end() + len(_matched(_BLANK_LINES, text, hint.end())), style.delimiter or hint[1]
    return start, style.delimiter


def _matched(pattern: re.Pattern[str], text: str, start: int) -> str:
    found = pattern.match(text, start)
    return found[0] if found else ""


def _records(
    stretches: Iterator[tuple[str, int]], line: int, rows: "_Rows"
) -> Iterator[tuple[pa.Array, tk.Ints, int]]:
    """Whole records without their line ends, and the line on which each begins."""
    sign, space = re.escape(rows.delimiter), " *+" * rows.padded
    field = rf'(?:{space}"(?:[^"]++|"")*+"|(?!{space}"))[^{sign}\r\n]*+'
    framed = re.compile(rf"({field}(?:{sign}{field})*+)(?:\r\n?|\n)|(.+)", re.DOTALL)
    rest, position = "", 0
    for stretch in chain(stretches, [None]):
        text, position = (rest + stretch[0], stretch[1]) if stretch else (rest and rest + "\n", position)
        cut = max(text.rfind("\n"), text.rfind("\r")) + 1
        whole = text[:cut].replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text[:cut]
        records, rest = pa.array(whole.split("\n")[:-1], pa.string()), text[cut:]
        spans = np.ones(len(records), np.int64)
        if '"' in whole and (np.asarray(pc.count_substring(records, '"')) % 2).any():
            found = framed.findall(text)
            rest = found.pop()[1] if found[-1][1] else ""
            records = pa.array([record for record, _ in found], pa.string())
            spans = np.asarray(pc.count_substring_regex(records, "\r\n?|\n"), np.int64) + 1
        if len(records):
            yield records, line + spans.cumsum() - spans, position
            line += int(spans.sum())
        if rest and stretch is None:
            raise InvalidInput(f"{rows.file}, line {line}: a quote opens in this row, and is never closed.")
        if len(rest) > MAX_ROW_BYTES:
            raise InvalidInput(
                f"{rows.file}, line {line}: a row may have at most {MAX_ROW_BYTES >> 20} MiB. "
                "Close any quote that it leaves open, or use Parquet."
            )


@dataclass
class _Rows:
    """Turns records into columns. The first record is the header, unless the style has the names."""

    file: str
    style: csv.Style
    delimiter: str
    padded: bool
    sure: bool  # of the separator
    warn: Warn
    names: list[str] | None = None
    header: str | None = None
    last: tuple[str, int] = ("", 0)
    passed: int = 0
    first_passed: int = 0

    def block(self, records: pa.Array, lines: tk.Ints, position: int) -> Block:
        if self.padded:
            records = csv.unpadded(records, self.delimiter)
        begins = self.names is None
        if self.names is None and self.style.columns:
            given = self.style.columns
            if dms.position(self.file):
                with located(partial(self._place, lines)):
                    given = dms.columns_of(given, csv.field_counts(records[:1], self.delimiter)[0])
            self.names = self._checked(list(given), "--header")
        elif self.names is None:
            self.names = self._named(records[:1], lines)
            self.header, records, lines = records[0].as_py(), records[1:], lines[1:]
        records, lines = self._filled(records, lines)
        place = partial(self._place, lines)
        with located(place):
            if begins and len(self.names) == 1 and not self.sure:
                _check_single(records[:100])
            columns = self._columns(records, self.names)
        if len(records):
            self.last = records[-1].as_py(), int(lines[-1])
        figures = self.style.figures if self.delimiter == ";" else replace(self.style.figures, doubtful=False)
        index = None if self.names[0] else csv.index_name(self.names)
        return Block(self.file, "text", columns, len(records), place, position, figures=figures, index=index)

    def finish(self) -> None:
        if self.passed:
            self.warn(
                f"{self.file}, line {self.first_passed}: rows that are empty or repeat the header were "
                f"passed over: {self.passed:,}."
            )
        if _TOTAL.match(self.last[0]):
            self.warn(
                f"{self.file}, line {self.last[1]}: this looks like a row of totals, but is taken as data."
            )

    def _place(self, lines: tk.Ints, row: int) -> str:
        return f"{self.file}, line {lines[row]}"

    def _named(self, header: pa.Array, lines: tk.Ints) -> list[str]:
        with located(partial(self._place, lines)):
            count = int(csv.field_counts(header, self.delimiter)[0])
            if count > tk.MAX_COLUMNS:
                raise tk.BadRow(0, f"a table may have at most {tk.MAX_COLUMNS} columns")
        names = [(it[0].as_py() or "").strip() for it in csv.split_cells(header, self.delimiter, count, "")]
        if number := next((name for name in names if re.fullmatch(r"-?[\d.-]*\d", name)), None):
            self.warn(
                f"{self._place(lines, 0)}: {number!r} is taken as a column's name. If the file has no "
                "header, give --header COL,COL."
            )
        return self._checked(names, self._place(lines, 0))

    def _checked(self, names: list[str], place: str) -> list[str]:
        folded = [name.casefold() for name in names]
        if twice := [name for at, name in enumerate(names) if name and folded[at] in folded[:at]]:
            advice = "" if self.style.columns else f"{_TITLE}. If there is none, give --header COL,COL."
            raise InvalidInput(f"{place}: two columns are named {twice[0]!r}. Rename one. {advice}".strip())
        return names

    def _filled(self, records: pa.Array, lines: tk.Ints) -> tuple[pa.Array, tk.Ints]:
        """The records that hold anything. A blank line goes unremarked, unless it could be a row of null."""
        empty = tk.mask(pc.equal(pc.ascii_trim(records, f" \t\x1a{self.delimiter}"), ""))
        if self.header and not self.header.startswith('"'):
            empty = empty | tk.mask(pc.equal(records, self.header))
        if not empty.any():
            return records, lines
        remarkable = empty & (
            len(self.names or ()) == 1 or tk.mask(pc.match_substring(records, self.delimiter))
        )
        if remarkable.any():
            self.first_passed = self.first_passed or int(lines[remarkable.argmax()])
            self.passed += int(remarkable.sum())
        return records.filter(~empty), lines[~empty]

    def _columns(self, records: pa.Array, names: list[str]) -> dict[str, pa.Array]:
        if not len(records):
            return {name: records for name in names if name}
        counts = csv.field_counts(records, self.delimiter)
        if (wrong := counts != len(names)).any():
            row = int(wrong.argmax())
            titled = len(names) == 1 or (wrong.mean() > 0.5 and len(wrong) > 1)
            advice = _TITLE if titled else "Quote the values that hold the separator, and give every field"
            raise tk.BadRow(
                row, f"the row has {counts[row]} fields, and the header has {len(names)}. {advice}"
            )
        null, verbatim = self.style.null, dms.position(self.file) > 0
        split = csv.split_cells(
            records, self.delimiter, len(names), null, quoted_null=False, verbatim=verbatim
        )
        return csv.named_columns(names, split, _TITLE)


def _check_single(records: pa.Array) -> None:
    """A title has no separator, and would make one column of a file that has another than the comma."""
    split = tk.mask(pc.match_substring_regex(records, r'^[^"]*[;\t|]|"[;\t|]"'))
    if split.sum() * 2 > len(split):
        raise tk.BadRow(
            int(split.argmax()),
            f"the rows have separators, and the header has none. {_TITLE}. "
            "If there is only one column, give its --delimiter",
        )
