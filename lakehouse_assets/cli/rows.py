"""Printing the rows of a table or a query, spelled as an export spells them."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from lakehouse_assets.cli.grid import GridColumn, print_grid
from lakehouse_assets.cli.output import Format, complain

if TYPE_CHECKING:
    import pyarrow as pa


def print_rows(
    names: Sequence[str],
    blocks: "Iterable[pa.RecordBatch | pa.Table]",
    output: Format,
    *,
    limit: int | None = None,
    usual: int | None = None,
) -> None:
    """CSV and JSON are streamed. Without a `limit`, a table stops after the `usual` number of rows."""
    from lakehouse_assets.text import output as text_output

    pieces = (piece for block in blocks for piece in text_output.pieces(block))
    if output == Format.TABLE:
        capped = limit is None and usual is not None
        _print_table(
            names, list(_first(pieces, usual + 1 if capped and usual else limit)), usual if capped else None
        )
        return
    sys.stdout.flush()
    write, spell = (
        sys.stdout.buffer.write,
        text_output.json_lines if output == Format.JSON else text_output.csv_lines,
    )
    if output == Format.CSV:
        write(text_output.csv_header(names))
    for piece in _first(pieces, limit):
        write(spell(piece, names))
    sys.stdout.flush()


def _first(pieces: "Iterator[pa.RecordBatch]", limit: int | None) -> "Iterator[pa.RecordBatch]":
    while limit != 0 and (piece := next(pieces, None)) is not None:
        yield piece.slice(0, limit)
        limit = None if limit is None else max(limit - len(piece), 0)


def _print_table(names: Sequence[str], pieces: "list[pa.RecordBatch]", most: int | None) -> None:
    from pyarrow import types

    from lakehouse_assets.text.output import texts

    def column(at: int, name: str) -> GridColumn:
        cells = [cell for piece in pieces for cell in texts(piece.column(at)).to_pylist()]
        tests = (types.is_integer, types.is_floating, types.is_decimal)
        return GridColumn(
            name, cells[:most], any(test(it.column(at).type) for it in pieces[:1] for test in tests)
        )

    print_grid([column(at, name) for at, name in enumerate(names)], sys.stdout)
    if most is not None and sum(map(len, pieces)) > most:
        complain(f"These are the first {most} rows. For more, give --limit or --output csv.")
