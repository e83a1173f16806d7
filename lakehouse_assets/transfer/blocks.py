"""What the reader of each format hands over: a stretch of a file, whose values are not yet cast."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import pyarrow as pa

from storage_core.errors import InvalidInput
from storage_core.format.types import Field

if TYPE_CHECKING:
    from lakehouse_assets.cdc.decode.texts import Figures

Warn = Callable[[str], None]

# The decoders are those of change capture, whose advice is in the terms of a source of messages.
_REWORDED = {
    "the source options csv.decimal and csv.thousands": "--decimal and --thousands",
    "csv.decimal, csv.thousands, csv.null": "--decimal, --thousands, --null",
    "Mend the message": "Mend it",
    "Send the value": "Write the value",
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
    figures: "Figures | None" = None  # how CSV writes numbers
    objects: Sequence[bytes] = ()  # JSON's rows
    fields: Sequence[Field] = ()  # the types that Parquet's columns had in a table
    folders: Collection[str] = ()  # the columns that come from the file's path, and hold text
    index: str | None = None  # the name that was given to a first column without one
    operation: str | None = None  # the column that has become `_row_kind`

    def of(self, name: str) -> "Block":
        """The block as it describes one of its columns."""
        if name not in self.folders:
            return self
        return replace(self, spelling="text", figures=None, place=lambda _: f"the folder of {self.file}")


@contextmanager
def located(place: Callable[[int], str], column: str | None = None) -> Iterator[None]:
    """Report a bad row by its file and line."""
    from lakehouse_assets.cdc.decode.tokens import BadRow

    try:
        yield
    except BadRow as bad:
        reason = bad.reason.partition(". If it is a decimal in base64")[0]
        for theirs, ours in _REWORDED.items():
            reason = reason.replace(theirs, ours)
        if column is not None:
            if "declare the column" in reason.lower() and "--column" not in reason:
                reason += f" (--column {column}=TYPE)"
            reason = f"column {column!r}: {reason}"
        raise InvalidInput(f"{place(bad.row)}: {reason}.") from None
