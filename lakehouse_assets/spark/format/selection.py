"""What a reader's options choose, fixed when its DataFrame is made."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
from pyspark.sql.types import StructType

from lakehouse_assets.common import build
from lakehouse_assets.spark.format.options import Options
from lakehouse_assets.spark.types import to_spark_schema
from storage_core import Catalog, Table
from storage_core.engine.reads import change_schema, chosen_columns, plan_view_scan
from storage_core.engine.versions import View, view_of
from storage_core.errors import InvalidInput, about


@dataclass(frozen=True)
class Selection:
    """A batch reads `view`. A stream takes only its columns from there."""

    options: Options
    table: Table
    view: View
    columns: list[str] | None
    changes: bool
    schema: pa.Schema
    driver: tuple[object, ...]  # the build of the code that plans

    @property
    def spark_schema(self) -> StructType:
        return to_spark_schema(self.schema)

    def declared_as(self, schema: StructType) -> Self:
        """Refuse a schema that the user gave, unless it is the table's."""
        if schema.simpleString() != self.spark_schema.simpleString():
            raise InvalidInput(
                f"{self.table.name}: the columns are {self.spark_schema.simpleString()}. "
                "Leave out .schema(), and choose among them with the option columns."
            )
        return self


def select(given: Mapping[str, str], bound: Catalog | None) -> Selection:
    options = Options(dict(given))
    _, table = options.table(bound)
    with about(table.name):
        view = view_of(
            table,
            snapshot=options.number("snapshot", least=1),
            tag=options.text("tag"),
            timestamp=options.text("timestamp"),
        )
        columns, changes = options.names("columns"), options.flag("changes")
        if changes:
            schema = change_schema(view.schema, chosen_columns(view.schema, columns))
        else:
            schema = plan_view_scan(View(view.schemas, view.schema, None), columns).schema
    return Selection(options, table, view, columns, changes, schema, tuple(build.here()))
