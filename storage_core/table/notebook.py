"""A table as a notebook shows it."""

from collections.abc import Iterable, Sequence
from html import escape

from storage_core.history.view import View

_SHOWN_COLUMNS = 200


def summary_html(view: View) -> str:
    """A summary from metadata alone, so that showing a table never reads it."""
    schema, snapshot, entries = view.schema, view.snapshot, view.entries()
    facts = [
        ("Comment", schema.comment),
        ("Branch", view.layout.branch),
        (
            "Snapshot",
            f"{snapshot.id}, of {snapshot.time:%Y-%m-%d %H:%M:%S} UTC" if snapshot else "none yet",
        ),
        ("Stored records", f"{sum(entry.file.rows for entry in entries):,}"),
        ("Files", f"{len(entries):,}, of {sum(entry.file.size for entry in entries):,} bytes"),
        ("Partitions", schema.partition_by and f"{len({entry.partition for entry in entries}):,}"),
        ("Options", ", ".join(f"{key}={value}" for key, value in schema.options.raw.items())),
    ]
    roles = (("primary key", schema.primary_key), ("partition", schema.partition_by))
    columns: list[Sequence[object]] = [
        (f.name, f.type, ", ".join(role for role, names in roles if f.name in names), f.description or "")
        for f in schema.fields[:_SHOWN_COLUMNS]
    ]
    if more := len(schema.fields) - len(columns):
        columns.append([f"and {more} more"])
    return f"<b>{escape(view.layout.name)}</b>{_grid(fact for fact in facts if fact[1])}{_grid(columns)}"


def _grid(rows: Iterable[Sequence[object]]) -> str:
    cells = ("".join(f'<td style="text-align:left">{escape(str(cell))}</td>' for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"
