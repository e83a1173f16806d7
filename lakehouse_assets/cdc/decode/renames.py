"""Columns that the source has renamed, in messages that do not have the table's name for them."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.shapes import Shape

FOR_EVER = 2**63 - 1


class Rename(NamedTuple):
    """What is called `old` in changes made `until` some time, in ms, is the column `new`."""

    old: str
    new: str
    until: int


def final_name(name: str, renames: Sequence[Rename]) -> str:
    """The table's name for a column that is sure not to have been made again, as a key's is."""
    for rename in renames:
        name = rename.new if name.casefold() == rename.old.casefold() else name
    return name


def apply(
    renames: Sequence[Rename], tokens: dict[str, pa.Array], shapes: dict[str, Shape], times: tk.Ints
) -> dict[str, str]:
    """Rename within `tokens` and `shapes`, and return what the messages call each new name."""
    called: dict[str, str] = {}
    for rename in renames:
        spelled = {name.casefold(): name for name in tokens}
        old, new = spelled.get(rename.old.casefold()), spelled.get(rename.new.casefold(), rename.new)
        due = times <= rename.until
        if old is None or not due.any() or new in shapes:  # with both names, the old one is a new column
            continue
        moved, left = tk.only(tokens[old], due), tk.only(tokens[old], ~due)
        tokens[new] = pc.coalesce(tokens[new], moved) if new in tokens else moved
        tokens[old], called[new] = left, called.get(old, old)
        if old in shapes:
            shapes[new] = shapes[old]
        if left.null_count == len(left):
            del tokens[old]
            shapes.pop(old, None)
    return called
