"""Cells laid out as a table for people to read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TextIO

from lakehouse_assets.cli.output import visible

if TYPE_CHECKING:
    from rich.text import Text

_MAX_CELL = 60
_GAP = "  "
_STYLES = {
    "failed": "bold red",
    "damaged": "bold red",
    "differs": "bold red",
    "due": "yellow",
    "behind": "yellow",
}


@dataclass(frozen=True)
class GridColumn:
    """A cell that is None is shown as NULL. A `free` column's cells are never cut."""

    name: str
    cells: Sequence[str | None]
    numeric: bool = False
    free: bool = False


def print_grid(columns: Sequence[GridColumn], stream: TextIO) -> None:
    """Print a table. One that is wider than the terminal comes in parts, each with the first column."""
    from rich.cells import cell_len
    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream)

    def laid_out(column: GridColumn) -> list[Text]:
        texts = [visible(column.name), *("NULL" if it is None else visible(it) for it in column.cells)]
        texts = [it if column.free or len(it) <= _MAX_CELL else it[: _MAX_CELL - 3] + "..." for it in texts]
        width, marks = max(map(cell_len, texts)), _STYLES if column.name == "status" else {}
        styles = ["bold", *("dim" if it is None else marks.get(it, "") for it in column.cells)]
        pads = (" " * (width - cell_len(text)) for text in texts)
        cells = [
            Text(pad + text if column.numeric else text + pad, style)
            for text, pad, style in zip(texts, pads, styles, strict=True)
        ]
        return [cells[0], Text(("-" if console.options.ascii_only else "─") * width, "dim"), *cells[1:]]

    lines = []
    limit = console.width if stream.isatty() else None
    for part in _parts(list(map(laid_out, columns)), limit):
        names, rule, *rows = map(Text(_GAP).join, zip(*part, strict=True))
        lines += [names, rule[:limit], *rows, Text()]
    for line in lines:
        line.rstrip()
    with console.capture() as printed:  # Rich itself would exit with 1 on a broken pipe
        console.print(Text("\n").join(lines[:-1]), soft_wrap=True)
    stream.write(printed.get())
    stream.flush()


def _parts(columns: list[list["Text"]], limit: int | None) -> Iterator[list[list["Text"]]]:
    part = columns[:1]
    for column in columns[1:]:
        width = sum(it[0].cell_len + len(_GAP) for it in part) + column[0].cell_len
        if limit and len(part) > 1 and width > limit:
            yield part
            part = columns[:1]
        part.append(column)
    yield part
