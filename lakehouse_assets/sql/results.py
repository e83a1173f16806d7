"""What statements return."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import pyarrow as pa

from storage_core import Commit
from storage_core.types.datatypes import arrow_schema
from storage_core.types.parser import parse_columns

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# A query gives a DataFrame that has not run yet. All else is done, and gives what it has to tell.
Result: TypeAlias = "pa.Table | DataFrame"

NOTHING = pa.table({})


def rows(columns: str, values: Iterable[Sequence[Any]]) -> pa.Table:
    """A result whose columns are declared as in "name STRING, size BIGINT"."""
    schema = arrow_schema(parse_columns(columns))
    return pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in values], schema)


def snapshot_of(commit: Commit) -> int | None:
    return commit.snapshot.id if commit.snapshot else None


def changed(
    snapshot: int | None, *, inserted: int = 0, updated: int = 0, deleted: int | None = 0
) -> pa.Table:
    """The result of a change of rows. Rows that go with their partitions are not counted."""
    columns = "snapshot_id BIGINT, inserted BIGINT, updated BIGINT, deleted BIGINT"
    return rows(columns, [(snapshot or None, inserted, updated, deleted)])
