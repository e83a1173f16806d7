"""A warehouse's tables in Spark's own catalog, so that plain `spark.sql` finds them by name."""

import hashlib
from collections.abc import Sequence
from typing import Any, ClassVar

from pyspark.sql import SparkSession
from pyspark.sql.types import StructType

from lakehouse_assets.spark.package_archive import ship
from lakehouse_assets.spark.types import to_spark_schema
from pyspark_lakehouse import DefaultSource
from storage_core import AlreadyExists, Catalog, InvalidInput
from storage_core.errors import about
from storage_core.expr.sql_text import identifier

_FORMAT = "lakehouse_by_name_"


class _NamedSource(DefaultSource):
    """The format of one table. Spark does not hand a table's stored options to a Python source."""

    table: ClassVar[str]

    def __init__(self, options: Any) -> None:
        super().__init__({**options, "path": self.table})

    def reader(self, schema: StructType) -> Any:
        if schema.simpleString() != self.schema().simpleString():
            raise InvalidInput(f"{self.table}: its columns have changed. Call register_tables again.")
        return super().reader(schema)


def register_tables(
    spark: SparkSession, catalog: Catalog, databases: Sequence[str] | None = None
) -> list[str]:
    """Make the tables of a catalog, or of some of its databases, known to `spark.sql`. Returns their names.

    Each query reads the latest snapshot. Call it again after a table or a column has come or gone.
    """
    if not isinstance(catalog, Catalog):
        raise InvalidInput(f"register_tables takes a Catalog, not a {type(catalog).__name__}.")
    known = catalog.databases()
    chosen = known if databases is None else [databases] if isinstance(databases, str) else databases
    if absent := set(chosen) - set(known):
        raise InvalidInput(f"there is no database {min(absent)!r} in {catalog.warehouse}.")
    ship(spark)
    return [name for database in chosen for name in _register(spark, catalog, database)]


def _register(spark: SparkSession, catalog: Catalog, database: str) -> list[str]:
    """Replace this catalog's tables in one database. Dropping one touches no file of the warehouse."""
    names, prefix = catalog.tables(database), f"spark_catalog.{identifier(database)}"
    tables = {name.partition(".")[2].lower(): name for name in names}
    if len(tables) < len(names):
        raise InvalidInput(
            f"two tables in {database} differ only in letter case, which Spark ignores. Rename one."
        )
    stem = _FORMAT + _mark(catalog.warehouse)
    spark.sql(f"CREATE DATABASE IF NOT EXISTS {prefix}")
    listed = [
        row for row in spark.sql(f"SHOW TABLE EXTENDED IN {prefix} LIKE '*'").collect() if not row.isTemporary
    ]
    ours = {row.tableName for row in listed if f"\nProvider: {stem}" in row.information}
    if taken := {row.tableName for row in listed} & tables.keys() - ours:
        raise AlreadyExists(
            f"Spark already has another table {database}.{min(taken)}. Drop or rename it there, or leave the "
            "database out with `databases`."
        )
    for table in ours:
        spark.sql(f"DROP TABLE {prefix}.{identifier(table)}")
    for table, name in tables.items():
        with about(name):
            schema = to_spark_schema(catalog.table(name).schema)
        source = _source(catalog, name, stem + _mark(name))
        spark.dataSource.register(source)
        spark.catalog.createTable(f"{prefix}.{identifier(table)}", source=source.name(), schema=schema)
    return names


def _source(catalog: Catalog, table: str, name: str) -> type[_NamedSource]:
    members = {"catalog": catalog, "table": table, "name": classmethod(lambda _: name)}
    return type("NamedSource", (_NamedSource,), members)


def _mark(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
