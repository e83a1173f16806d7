"""Printing what a command found or did: one record for each thing, with the same fields in every record."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import TextIO

from lakehouse_assets.cli.grid import GridColumn, print_grid
from lakehouse_assets.cli.output import Format

Record = Mapping[str, object]

# People have read these on standard error.
_REMARKS = ("error", "problems", "warnings")


def report(
    fields: Sequence[str],
    records: Iterable[Record],
    output: Format,
    *,
    header: bool = True,
    sparse: bool = False,
    stream: TextIO | None = None,
) -> None:
    """CSV and JSON print each record as it comes. A `sparse` table leaves out its empty columns."""
    stream = stream or sys.stdout
    if output == Format.TABLE:
        gathered: list[Record] = []
        try:
            gathered.extend(records)
        except KeyboardInterrupt:
            _print_table(fields, gathered, stream, sparse=sparse)
            raise
        _print_table(fields, gathered, stream, sparse=sparse)
        return
    if output == Format.CSV and header:
        stream.write(_csv(fields, fields))
    for record in records:
        values = {field: _plain(record.get(field)) for field in fields}
        if output == Format.JSON:
            stream.write(_json(values) + "\n")
        else:
            stream.write(_csv(fields, values.values()))
        stream.flush()


def byte_size(size: float) -> str:
    """As "512 B" or "1.5 MiB"."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.1f} {'KMGTP'[power - 1]}iB" if power else f"{size:.0f} B"


def _plain(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    return value.total_seconds() if isinstance(value, timedelta) else value


def _csv(fields: Sequence[str], values: Iterable[object]) -> str:
    import pyarrow as pa

    from lakehouse_assets.text.output import csv_lines

    texts = [it or None if isinstance(it, str | None) else _json(it) for it in values]
    row = pa.record_batch([pa.array([text], pa.string()) for text in texts], names=list(fields))
    return csv_lines(row, [""] * len(fields)).decode()


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _print_table(fields: Sequence[str], records: list[Record], stream: TextIO, *, sparse: bool) -> None:
    columns = [
        GridColumn(
            field,
            [_readable(field, record.get(field)) for record in records],
            numeric=any(type(record.get(field)) in (int, float, timedelta) for record in records),
            free=True,
        )
        for field in fields
        if field not in _REMARKS and not (sparse and records and not any(it.get(field) for it in records))
    ]
    print_grid(columns, stream)


def _readable(field: str, value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else ""
        case int() if "bytes" in field:
            return byte_size(value)
        case int():
            return str(value) if "snapshot" in field.split("_") else f"{value:,}"
        case datetime():
            return f"{value.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
        case timedelta():
            return str(timedelta(seconds=round(value.total_seconds())))
        case list() | tuple():
            return ", ".join(map(str, value))
        case dict():
            return _json(value)
    return str(value)
