"""Rows of delimited text. Quoting is RFC 4180's; a quote inside an unquoted field is just a character."""

import codecs
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from msgspec import Raw

from lakehouse_assets.cdc.decode.messages import Message
from lakehouse_assets.cdc.envelopes import plain
from lakehouse_assets.cdc.envelopes.parser import BOM, Bad, Parsed, Parser
from lakehouse_assets.cdc.envelopes.pieces import MAX_MESSAGE_BYTES, TOO_LONG, Records
from lakehouse_assets.cdc.spec import Origin
from lakehouse_assets.text import cells as texts
from lakehouse_assets.text import formulas
from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.columns import Spelled, TypedColumn
from lakehouse_assets.text.shapes import Shape
from storage_core.errors import InvalidInput

OPTIONS = tuple(
    f"csv.{name}" for name in ("columns", "decimal", "delimiter", "encoding", "null", "skip", "thousands")
)
DELIMITERS = ",;\t|"
DAY_NUMBERS = "may hold a spreadsheet's day numbers. If so, format it as dates there, and save it again."

_QUOTED = r'"(?:[^"]|"")*"'
# What a schema begins with: for a file that we may have exported, and for one whose text is a database's.
_CSV, _VERBATIM = _TAGS = (b"csv", b"raw")
_TITLE = "If a title stands above the header, pass over it with the source option csv.skip=LINES"


@dataclass(frozen=True)
class Style:
    """The source's `csv.*` options."""

    delimiter: str = ""  # found from the header
    columns: tuple[str, ...] = ()  # for rows that have no header
    null: str = ""
    skip: int = 0
    encoding: str = "utf-8"
    figures: texts.Figures = field(default_factory=lambda: texts.Figures(doubtful=True))

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Style":
        """The style that some options give, checked."""
        given = {name[4:]: value for name, value in options.items() if name in OPTIONS}
        listed = given.pop("columns", ())
        text = {name: str(value) for name, value in given.items()}
        delimiter = {"tab": "\t", "\\t": "\t"}.get(it := text.get("delimiter", ""), it)
        decimal, thousands = text.get("decimal", "."), text.get("thousands", "")
        encoding, skip = text.get("encoding", "utf-8"), text.get("skip", "0")
        for name, valid, wanted in (
            ("delimiter", re.fullmatch(r'[^"\r\n\0\w\x80-\U0010ffff]?', delimiter), "one ASCII sign, or tab"),
            ("decimal", decimal in (".", ","), ". or ,"),
            (
                "thousands",
                thousands in {"", ".", ",", "'", " "} - {decimal},
                "not the decimal sign, but . , ' or a space",
            ),
            ("skip", re.fullmatch("[0-9]{1,4}", skip), "a number of lines"),
            ("encoding", _extends_ascii(encoding), "UTF-8, or of one byte a character, such as cp1252"),
        ):
            if not valid:
                raise InvalidInput(f"The option csv.{name} is {wanted}; {text[name]!r} is not.")
        columns = tuple(str(it).strip() for it in (listed.split(",") if isinstance(listed, str) else listed))
        figures = texts.Figures(decimal, thousands, doubtful=not given.keys() & {"decimal", "thousands"})
        return cls(delimiter, columns, text.get("null", ""), int(skip), codecs.lookup(encoding).name, figures)

    def header(self, line: bytes, delimiter: str = "") -> "Header":
        """The header that a line is, or that the options stand for."""
        if self.columns:
            delimiter = self.delimiter or delimiter or ","
            names = ('"' + name.replace('"', '""') + '"' for name in self.columns)
            return Header(delimiter, delimiter.join(names).encode(self.encoding, "replace"))
        line = line.removeprefix(BOM).rstrip(b"\r")
        return Header(self.delimiter or delimiter or likely_delimiter(line), line)


class Header(NamedTuple):
    """The line that names the columns."""

    delimiter: str
    line: bytes

    def packed(self, *, verbatim: bool = False) -> bytes:
        """As the schema of a message."""
        return (_VERBATIM if verbatim else _CSV) + self.delimiter.encode() + self.line


def likely_delimiter(line: bytes) -> str:
    """The separator that a line has most of, outside quotes."""
    bare = re.sub(rb'"[^"]*"', b"", line)
    return max(DELIMITERS, key=lambda sign: bare.count(sign.encode()))


def _extends_ascii(encoding: str) -> bool:
    try:
        name = codecs.lookup(encoding).name
    except (LookupError, ValueError):
        return False
    return bool(re.fullmatch(r"utf-8|ascii|iso8859-\d+|cp(125\d|437|85\d|866)|mac-\w+|koi8-\w", name))


@dataclass(frozen=True)
class _Cells(plain.Rows):
    style: Style

    def split(self, schema: bytes, images: Sequence[Any], key: Sequence[str]) -> dict[str, pa.Array]:
        if not schema.startswith(_TAGS):
            return super().split(schema, images, key)
        names, padded = _names(schema, self.style.encoding)
        delimiter = chr(schema[3])
        lines = _lines(images, self.style.encoding, delimiter, padded=padded)
        counts = field_counts(lines, delimiter)
        if (wrong := counts != len(names)).any():
            row = int(wrong.argmax())
            titled = len(names) == 1 or (wrong.all() and len(wrong) > 1)
            advice = _TITLE if titled else "Quote the values that hold the separator, and give every field"
            raise (tk.BadTable if len(names) == 1 else tk.BadRow)(
                row, f"the row has {counts[row]} fields, and the header has {len(names)}. {advice}"
            )
        cells = split_cells(lines, delimiter, len(names), self.style.null, verbatim=schema[:3] == _VERBATIM)
        return {name: texts.quoted(it) for name, it in named_columns(names, cells, _TITLE).items()}

    def respell(
        self, schema: bytes, name: str, tokens: pa.Array, shape: Shape | None, known: TypedColumn | None
    ) -> Spelled:
        if not schema.startswith(_TAGS):
            return super().respell(schema, name, tokens, shape, known)
        figures = self.style.figures if schema[3:4] == b";" else replace(self.style.figures, doubtful=False)
        spelled = texts.respell(name, tokens, known, figures)
        is_new = not (known and (known.stored or known.state == "declared"))
        if is_new and are_day_numbers(name, spelled.tokens):
            return spelled._replace(warning=f"Column {name!r} became a number, but {DAY_NUMBERS}")
        return spelled


class Csv(Parser):
    """A file's records, or messages of one record each."""

    name = "csv"

    def __init__(self, style: Style) -> None:
        self.style, self.dialect = style, _Cells(style)

    def parse(self, records: Records, known: Collection[Origin]) -> Parsed:
        """The changes of some records. Blank ones, and repeats of the header, are passed over."""
        if not (records.header or self.style.columns):
            raise InvalidInput("CSV messages have no header. Name their columns with the option csv.columns.")
        header = records.header or self.style.header(b"").packed()
        parsed, origin, at, schema = Parsed(), records.origin, plain.sources(records), Raw(header)
        blank, names = b' \t\r\n"' + header[3:4], header[4:]
        for row, value in enumerate(records.values):
            line = value.rstrip(b"\r\n")
            if not value:
                plain.tombstone(parsed, records, row, at[row])
            elif len(line) > MAX_MESSAGE_BYTES:
                parsed.bad.append(Bad(row, TOO_LONG, origin))
            elif line.strip(blank) and line.removeprefix(BOM) != names and line != b"\x1a":
                parsed.add(row, origin, Message("c", tk.NULL, Raw(line), at[row], schema))
        return parsed


@lru_cache(maxsize=1024)
def _names(schema: bytes, encoding: str) -> tuple[list[str], bool]:
    """The columns' names, and whether the file puts a space after each separator."""
    delimiter, line = chr(schema[3]), schema[4:]
    padded = is_padded(line, delimiter)
    try:
        lines = _lines([line], encoding, delimiter, padded=padded)
        if (count := int(field_counts(lines, delimiter)[0])) > tk.MAX_COLUMNS:
            raise tk.BadRow(0, f"a table may have at most {tk.MAX_COLUMNS} columns")
        names = [(cells[0].as_py() or "").strip() for cells in split_cells(lines, delimiter, count, "")]
    except tk.BadRow as bad:
        raise tk.BadTable(0, f"in the header above, {bad.reason}") from None
    seen: set[str] = set()
    for name in filter(None, names):
        if name.casefold() in seen:
            raise tk.BadTable(0, f"the header above names the column {name!r} twice. Rename one")
        seen.add(name.casefold())
    return names, padded


def _lines(images: Sequence[Any], encoding: str, delimiter: str, *, padded: bool) -> pa.Array:
    decoded: list[str] = []
    try:
        decoded.extend(str(image, encoding) for image in images)
    except UnicodeDecodeError as error:
        raise tk.BadRow(
            len(decoded),
            f"this is not {encoding.upper()} (at byte {error.start}). Save the file as UTF-8, or give "
            "the source option csv.encoding, such as cp1252",
        ) from None
    lines = pa.array(decoded, pa.string())
    return unpadded(lines, delimiter) if padded else lines


def is_padded(header: bytes, delimiter: str) -> bool:
    """Whether a file with this header puts a space after each separator."""
    sign = delimiter.encode()
    return delimiter != " " and 0 < header.count(sign) == header.count(sign + b" ")


def unpadded(lines: pa.Array, delimiter: str) -> pa.Array:
    """The lines without the spaces that begin their fields."""
    sign = _sign(delimiter)
    return pc.replace_substring_regex(lines, rf" *({_QUOTED}|[^{sign}]*)({sign}|$)", r"\1\2")


def field_counts(lines: pa.Array, delimiter: str) -> tk.Ints:
    """How many fields each line has. Arrow's reader would take bad quoting without a word."""
    sign = _sign(delimiter)
    if tk.may_hold(lines, [b'"', b"\r", b"\n"]):
        cell = rf'(?:{_QUOTED}|[^"{sign}\r\n][^{sign}\r\n]*|)'
        wrong = ~tk.mask(pc.match_substring_regex(lines, rf"^{cell}(?:{sign}{cell})*$"))
        if wrong.any():
            row = int(wrong.argmax())
            if "\r" in re.sub(r'"[^"]*"', "", lines[row].as_py()):
                raise tk.BadRow(row, "lines must end in LF or CRLF, not in CR alone")
            raise tk.BadRow(
                row, 'the quoting is broken. A quoted value ends at the separator, and writes " as ""'
            )
        lines = pc.replace_substring_regex(lines, rf"(^|{sign}){_QUOTED}", r"\1")
    return np.asarray(pc.count_substring(lines, delimiter), np.int64) + 1


def are_day_numbers(name: str, cells: pa.Array) -> bool:
    """Whether a column looks like dates that a spreadsheet has saved as numbers, from 1954 to 2064."""
    if not re.search(r"date|day|time|[_ ](at|on)$", name, re.IGNORECASE):
        return False
    return bool(pc.all(pc.match_substring_regex(cells, r"^[2-5]\d{4}(\.\d+)?$")).as_py())


def index_name(names: Collection[str]) -> str:
    """The name for a first column that has none, which is how pandas writes its index."""
    name, taken = "index", set(map(str.casefold, names))
    while name in taken:
        name += "_"
    return name


def named_columns(names: Sequence[str], columns: Sequence[pa.Array], advice: str) -> dict[str, pa.Array]:
    """The columns by name. One that has none is left out if it is empty, and else must be the first."""
    found = {}
    for at, (name, cells) in enumerate(zip(names, columns, strict=True)):
        if name:
            found[name] = cells
        elif (filled := tk.mask(pc.not_equal(pc.utf8_trim_whitespace(cells), ""))).any():
            if at:
                reason = f"field {at + 1} has a value, but no name in the header. Name it. {advice}"
                raise tk.BadTable(int(filled.argmax()), reason)
            found[index_name(names)] = cells
    return found


def split_cells(
    lines: pa.Array,
    delimiter: str,
    count: int,
    null: str,
    *,
    quoted_null: bool = True,
    verbatim: bool = False,
) -> list[pa.Array]:
    """The columns of lines that have `count` fields. `null` in quotes is text, unless `quoted_null`.

    Formulas lose the apostrophe that an export gave them, unless `verbatim`.
    """
    # An empty first field keeps Arrow from passing over a byte order mark or a blank line.
    ended = pc.binary_join_element_wise(delimiter, lines, "\n", "")
    data = ended.buffers()[2][: pc.sum(pc.binary_length(ended)).as_py()]
    names = [str(at) for at in range(count + 1)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[null],
            strings_can_be_null=True,
            quoted_strings_can_be_null=quoted_null,
        ),
    )
    columns = [column.combine_chunks() for column in table.columns[1:]]
    if verbatim or not tk.may_hold(lines, [b"\"'"]):
        return columns
    sign = _sign(delimiter)
    marks = pc.replace_substring_regex(lines, rf'(?:(")(?:[^"]|"")*"|[^{sign}]*)({sign}|$)', r"\1\2")
    quotes = pc.split_pattern(marks, delimiter)
    return [
        formulas.restored(it, pc.equal(pc.list_element(quotes, at), '"')) for at, it in enumerate(columns)
    ]


def _sign(delimiter: str) -> str:
    return f"\\x{ord(delimiter):02x}"
