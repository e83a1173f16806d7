"""What the reader of each format hands over: a stretch of a file, whose values are not yet cast."""

import re
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import pyarrow as pa

from lakehouse_assets.text.cells import NumberStyle
from lakehouse_assets.text.csv_style import OPTIONS
from lakehouse_assets.text.tokens import BadRow
from storage_core.errors import InvalidInput
from storage_core.types.datatypes import Field

Warn = Callable[[str], None]

_OPTION = re.compile(rf"(?:the source options? )?({'|'.join(map(re.escape, OPTIONS))})(=?)")
# The reader's advice is in the terms of a sync's messages.
_REWORDED = {
    "Mend the message": "Mend it",
    "Send the value": "Write the value",
    r"\. If it is a decimal in base64.*": "",
    r", or make it null with variant\.parse_json.*": ")",
}


@dataclass(frozen=True)
class Block:
    """`columns` hold text for CSV, each value's own JSON for JSON, and Arrow's types for Parquet."""

    file: str
    spelling: Literal["text", "json", "arrow"]
    columns: dict[str, pa.Array]
    rows: int
    place: Callable[[int], str]  # of a row
    position: int  # about how many of the file's stored bytes have been read
    numbers: NumberStyle | None = None  # how CSV writes numbers
    objects: Sequence[bytes] = ()  # JSON's rows
    fields: Sequence[Field] = ()  # the types that Parquet's columns had in a table
    folders: Collection[str] = ()  # the columns that come from the file's path, and hold text
    index: str | None = None  # the name that was given to a first column without one
    operation: str | None = None  # the column that has become `_row_kind`

    def of(self, name: str) -> "Block":
        """The block as it describes one of its columns."""
        if name not in self.folders:
            return self
        return replace(self, spelling="text", numbers=None, place=lambda _: f"the folder of {self.file}")


def in_flags(text: str) -> str:
    """A message of the reader, with an import's flags in place of a sync's options."""
    for theirs, ours in _REWORDED.items():
        text = re.sub(theirs, ours, text)
    return _OPTION.sub(lambda it: f"--{it[1][4:].replace('columns', 'header')}{' ' * len(it[2])}", text)


@contextmanager
def located(place: Callable[[int], str], reword: Callable[[str], str] = str) -> Iterator[None]:
    """Report a bad row by its file and line."""
    try:
        yield
    except BadRow as bad:
        raise InvalidInput(f"{place(bad.row)}: {reword(in_flags(bad.reason))}.") from None


def located_in(block: Block, column: str) -> AbstractContextManager[None]:
    """The same for a value of one column, with only such advice as can be followed for it."""

    def reword(reason: str) -> str:
        if block.of(column).numbers is None:  # the flags are for the cells of a CSV file
            reason = re.sub(r"Say how numbers are written, with [^,]*, or d", "D", reason)
            reason = re.sub(r", or say how values are written: .*", "", reason)
        if re.search(r"\b[Dd]eclare ", reason):
            reason += f" (for a new table, with --column {shlex.quote(f'{column}=TYPE')})"
        return f"column {column!r}: {reason}"

    return located(block.of(column).place, reword)
