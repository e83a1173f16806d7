"""Columns that the source has dropped. A row keeps its value there until the source changes that row.

Reloads and repairs write rows that the source has not changed, so they take these values from the table.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pyarrow as pa

from lakehouse_assets.cdc.spec import TableSpec, excludes
from storage_core import Table
from storage_core.engine import definition
from storage_core.engine.rows import find_keys
from storage_core.format.schema import TableSchema


@dataclass(frozen=True)
class DroppedValues:
    """Where those values are stored. Picklable."""

    table: Table
    names: Mapping[str, str]  # each column's name there, by its name in the rows that are written

    @classmethod
    def of(
        cls, table: Table, written: TableSchema, ids: Iterable[int], spec: TableSpec
    ) -> "DroppedValues | None":
        """Those of some fields, for rows in the schema `written`. None if there are none to keep."""
        if not (ids := set(ids)) or not written.primary_key:
            return None
        stored = {field.id: field.name for field in definition(table).fields if field.id in ids}
        names = {it.name: stored[it.id] for it in written.fields if it.id in stored}
        names = {name: old for name, old in names.items() if not excludes(spec, old)}
        return cls(table, names) if names else None

    def added_to(self, rows: pa.Table) -> pa.Table:
        """Some rows from the source, with the values that the table has for their keys."""
        key = self.table.primary_key
        found = self.table.lookup(rows.select(key), columns=[*key, *self.names.values()])
        at = find_keys(rows.select(key).columns, [found[name].cast(rows[name].type) for name in key])
        rows = rows.drop_columns([name for name in self.names if name in rows.column_names])
        for name, stored in self.names.items():
            rows = rows.append_column(name, found[stored].take(pa.array(at, mask=at < 0)))
        return rows
