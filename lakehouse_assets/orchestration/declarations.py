"""The small values that declarations are made of."""

from dataclasses import KW_ONLY, dataclass

import dagster as dg
import sqlglot

from lakehouse_assets import cdc
from lakehouse_assets.common import fields
from lakehouse_assets.orchestration.partitions import Columns

# Aliases, not subclasses: they are pickled for executors, which must not have to import Dagster.
Table = cdc.TableSpec
Discover = cdc.Discover


@dataclass(frozen=True)
class In:
    """A table that an `@lh.table` function reads, as of one snapshot for the whole step.

    Args:
        table: 'database.table'.
        window: The column that places a row in a partition of the reading asset, which then gets only its
            partitions' rows. With several dimensions, a mapping from each to its column.
        columns: Read only these.
        where: Read only the rows for which this SQL is true.
        changes: Read the net changes since the asset last read the table, with a `_row_kind` column.
        repair: Any change of this table reruns every partition within `repair_late`, not only the last.
        partition_mapping: Which partitions of a partitioned upstream asset to read.
        key: The upstream asset's key, if it is declared elsewhere under a key other than the table's name.
    """

    table: str
    _: KW_ONLY
    window: Columns | None = None
    columns: fields.Names | None = None
    where: str | None = None
    changes: bool = False
    repair: bool = False
    partition_mapping: dg.PartitionMapping | None = None
    key: dg.AssetKey | fields.Names | None = None

    def __post_init__(self) -> None:
        owner = f"In({fields.table_name('In', 'table', self.table)!r})"
        if self.columns is not None and not fields.names(owner, "columns", self.columns):
            raise fields.wrong(owner, "columns", "is empty. Leave it out to read every column.")
        if self.window is not None:
            fields.columns(owner, "window", self.window)
        if not isinstance(self.where, str | None):
            raise fields.wrong(owner, "where", f"must be SQL text, not {type(self.where).__name__}.")
        if self.where and not _is_sql(self.where):
            raise fields.wrong(owner, "where", f"is not valid SQL: {self.where[:200]!r}.")
        fields.flag(owner, "changes", self.changes)
        fields.flag(owner, "repair", self.repair)
        if self.repair and (self.window is not None or self.partition_mapping is not None):
            raise fields.wrong(owner, "repair", "is for a table that is read whole. Others always repair.")
        if self.window is not None and self.partition_mapping is not None:
            raise fields.wrong(owner, "window", "and `partition_mapping` both choose the rows. Keep one.")
        if self.changes and (self.window or self.where or self.partition_mapping):
            raise fields.wrong(
                owner, "changes", "covers the whole table. Filter the changes in the function."
            )


def selected(one: In) -> list[str] | None:
    """The columns that an input reads, or None for all."""
    return None if one.columns is None else list(fields.names(one.table, "columns", one.columns))


def _is_sql(text: str) -> bool:
    try:
        sqlglot.parse(text, read="spark")
    except (sqlglot.errors.SqlglotError, RecursionError):
        return False
    return True
