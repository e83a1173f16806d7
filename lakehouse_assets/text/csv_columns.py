"""CSV records as columns of text, split by `pyarrow.csv`.

Quoting is RFC 4180's, and a quote inside an unquoted field is just a character.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lakehouse_assets.text import formulas
from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.csv_header import Header, field_count
from lakehouse_assets.text.csv_style import CsvStyle
from lakehouse_assets.text.lines import BOM

_QUOTED = r'"(?:[^"]|"")*"'
_TITLE = "If lines stand above the header, pass over them with the source option csv.skip=LINES"


def decoded(records: Sequence[Any], encoding: str) -> pa.Array:
    """The text of some records' bytes."""
    texts: list[str] = []
    try:
        texts.extend(str(record, encoding) for record in records)
    except UnicodeDecodeError as error:
        raise tk.BadRow(
            len(texts),
            f"this is not {encoding.upper()} (at byte {error.start}). Save the file as UTF-8, or give "
            "the source option csv.encoding, such as cp1252",
        ) from None
    return pa.array(texts, pa.string())


@lru_cache(maxsize=1024)
def names_of(header: Header, encoding: str) -> list[str]:
    """A header's names, of which some may be empty."""
    try:
        if b"\0" in header.line:
            raise tk.BadRow(0, f"this is not CSV in {encoding.upper()}. Save the file as UTF-8")
        line = _unpadded(decoded([header.line], encoding), header)
        if (count := int(_field_counts(line, header.delimiter)[0])) > tk.MAX_COLUMNS:
            raise tk.BadRow(0, f"a table may have at most {tk.MAX_COLUMNS} columns")
    except tk.BadRow as bad:
        raise tk.BadTable(0, f"in the header, {bad.reason}") from None
    names = [(cells[0].as_py() or "").strip() for cells in _split(line, header, count, "", quoted_null=True)]
    seen: set[str] = set()
    for name in filter(None, names):
        if name.casefold() in seen:
            raise tk.BadTable(
                0,
                f"the header names the column {name!r} twice. Rename one. {_TITLE}. "
                "If there is no header, give the source option csv.columns=COL,COL",
            )
        seen.add(name.casefold())
    return names


def columns_of(
    records: pa.Array, header: Header, style: CsvStyle, *, quoted_null: bool
) -> dict[str, pa.Array]:
    """The records' cells by column. The text for null is null within quotes too, if `quoted_null`."""
    names = names_of(header, style.encoding)
    if not len(records):
        return dict.fromkeys(filter(None, names), records)
    if len(names) == 1 and not (style.delimiter or style.columns):
        _check_single_column(records[:100])
    records = _unpadded(records, header)
    counts = _field_counts(records, header.delimiter)
    if (wrong := counts != len(names)).any():
        row = int(wrong.argmax())
        titled = len(names) == 1 or (wrong.mean() > 0.5 and len(wrong) > 1)
        advice = _TITLE if titled else "Quote the values that hold the separator, and give every field"
        raise (tk.BadTable if len(names) == 1 else tk.BadRow)(
            row, f"the row has {counts[row]} fields, and the header has {len(names)}. {advice}"
        )
    found = {}
    split = _split(records, header, len(names), style.null or "", quoted_null=quoted_null)
    for at, (name, cells) in enumerate(zip(names, split, strict=True)):
        if name:
            found[name] = cells
        elif (filled := tk.mask(pc.not_equal(pc.utf8_trim_whitespace(cells), ""))).any():
            if at:
                reason = f"field {at + 1} has a value, but no name in the header. Name it. {_TITLE}"
                raise tk.BadTable(int(filled.argmax()), reason)
            found[index_name(names)] = cells
    return found


def index_name(names: Collection[str]) -> str:
    """The name for a first column that has none, which is how pandas writes its index."""
    name, taken = "index", set(map(str.casefold, names))
    while name in taken:
        name += "_"
    return name


def why_no_row(record: bytes, header: Header, style: CsvStyle) -> str | None:
    """Of a record that repeats the header or has no value: None if it is a row all the same, or a warning.

    The warning is empty for a blank line, which lacks the fields of a row.
    """
    if record.removeprefix(BOM) == header.line:
        return "rows that repeat the header were passed over"
    if record == b"\x1a" or field_count(record, header.delimiter) != header.width:
        return ""
    if style.null == "":
        return None
    return (
        "rows without any value were passed over. If they are rows of nulls, and not a spreadsheet's blank "
        "ones, keep them with the source option csv.null=''"
    )


def _check_single_column(records: pa.Array) -> None:
    """A title has no separator, and would make one column of a file that has another than the comma."""
    split = tk.mask(pc.match_substring_regex(records, r'^[^"]*[;\t|]|"[;\t|]"'))
    if split.sum() * 2 > len(split):
        raise tk.BadTable(
            int(split.argmax()),
            f"the rows have separators, and the header has none. {_TITLE}. "
            "If there is only one column, give the source option csv.delimiter=,",
        )


def _unpadded(records: pa.Array, header: Header) -> pa.Array:
    """The records without the spaces that begin their fields, if the header has such spaces."""
    if not header.padded:
        return records
    sign = _sign(header.delimiter)
    return pc.replace_substring_regex(records, rf" *({_QUOTED}|[^{sign}]*)({sign}|$)", r"\1\2")


def _field_counts(records: pa.Array, delimiter: str) -> tk.Ints:
    """How many fields each record has. Arrow's reader would take bad quoting without a word."""
    sign = _sign(delimiter)
    if tk.may_hold(records, [b'"', b"\r", b"\n"]):
        cell = rf'(?:{_QUOTED}|[^"{sign}\r\n][^{sign}\r\n]*|)'
        wrong = ~tk.mask(pc.match_substring_regex(records, rf"^{cell}(?:{sign}{cell})*$"))
        if wrong.any():
            reason = 'the quoting is broken. A quoted value ends at the separator, and writes " as ""'
            raise tk.BadRow(int(wrong.argmax()), reason)
        records = pc.replace_substring_regex(records, rf"(^|{sign}){_QUOTED}", r"\1")
    return np.asarray(pc.count_substring(records, delimiter), np.int64) + 1


def _split(records: pa.Array, header: Header, count: int, null: str, *, quoted_null: bool) -> list[pa.Array]:
    """The columns of records that have `count` fields. Formulas lose the apostrophe of an export."""
    # An empty first field keeps Arrow from passing over a byte order mark or a blank line.
    ended = pc.binary_join_element_wise(header.delimiter, records, "\n", "")
    data = ended.buffers()[2][: pc.sum(pc.binary_length(ended)).as_py()]
    names = [str(at) for at in range(count + 1)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[null],
            strings_can_be_null=True,
            quoted_strings_can_be_null=quoted_null,
        ),
    )
    columns = [column.combine_chunks() for column in table.columns[1:]]
    if header.verbatim or not tk.may_hold(records, [b"\"'"]):
        return columns
    sign = _sign(header.delimiter)
    marks = pc.replace_substring_regex(records, rf'(?:(")(?:[^"]|"")*"|[^{sign}]*)({sign}|$)', r"\1\2")
    quotes = pc.split_pattern(marks, header.delimiter)
    return [
        formulas.restored(it, pc.equal(pc.list_element(quotes, at), '"')) for at, it in enumerate(columns)
    ]


def _sign(delimiter: str) -> str:
    return f"\\x{ord(delimiter):02x}"
