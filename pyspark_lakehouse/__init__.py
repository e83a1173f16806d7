"""The Spark format "lakehouse". Spark registers it by itself, because of this package's name.

Every Spark application in this environment imports the package, so all else is imported on first use.
"""

from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from pyspark.sql import datasource as ds
from pyspark.sql.types import StructType

if TYPE_CHECKING:
    from lakehouse_assets.spark.format.selection import Selection
    from storage_core import Catalog

__all__: list[str] = []


class DefaultSource(ds.DataSource):
    """Spark pickles an instance once it has the schema, and makes each reader from a copy."""

    catalog: ClassVar["Catalog | None"] = None

    @classmethod
    def name(cls) -> str:
        return "lakehouse"

    @cached_property
    def _selection(self) -> "Selection":
        from lakehouse_assets.spark.format.selection import select

        return select(self.options, self.catalog)

    def schema(self) -> StructType:
        return self._selection.spark_schema

    def reader(self, schema: StructType) -> ds.DataSourceReader:
        from lakehouse_assets.spark.format.batch_reader import BatchReader

        return BatchReader(self._selection.declared_as(schema))

    def streamReader(self, schema: StructType) -> ds.DataSourceStreamReader:  # noqa: N802
        from lakehouse_assets.spark.format.stream_reader import StreamReader

        return StreamReader(self._selection.declared_as(schema))

    def writer(self, schema: StructType, overwrite: bool) -> ds.DataSourceWriter:
        from lakehouse_assets.spark.format.writers import BatchWriter, sink

        return BatchWriter(sink(self.options, self.catalog, schema, overwrite=overwrite, streaming=False))

    def streamWriter(self, schema: StructType, overwrite: bool) -> ds.DataSourceStreamWriter:  # noqa: N802
        from lakehouse_assets.spark.format.writers import StreamWriter, sink

        return StreamWriter(sink(self.options, self.catalog, schema, overwrite=overwrite, streaming=True))
