"""MySQL's columns in the table definitions that a sync stores."""

from collections.abc import Collection, Sequence

import msgspec

from lakehouse_assets.cdc.mysql_dialect.types import MySQLColumn, column_of
from lakehouse_assets.cdc.sources import database
from storage_core.types.datatypes import STRING


def described(column: MySQLColumn) -> database.SourceColumn:
    """The column as the sync stores it."""
    return database.SourceColumn(column.name, str(column.type), column.spelling)


def columns_of(table: database.SourceTable) -> list[MySQLColumn]:
    """The columns of a stored definition."""
    return [found for column in table.columns if (found := column_of(column.name, column.native))]


def as_digits(
    columns: Sequence[database.SourceColumn], names: Collection[str]
) -> tuple[database.SourceColumn, ...]:
    """The columns, in which those of these names are text if they are decimals too wide for a table."""

    def is_wide(column: database.SourceColumn) -> bool:
        return (own := column_of(column.name, column.native)) is not None and own.is_wide

    return tuple(
        msgspec.structs.replace(it, type=str(STRING)) if it.name in names and is_wide(it) else it
        for it in columns
    )
