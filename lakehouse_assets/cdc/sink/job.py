"""What the front door hands to an engine: a call's arguments, checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lakehouse_assets.cdc.plugins import Source
from lakehouse_assets.cdc.spec import Routes, TableSpec
from lakehouse_assets.clients.address import DATABASES, Address
from storage_core import Catalog

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass(frozen=True)
class Job:
    """One sync. Tables go by their names within `database`."""

    catalog: Catalog
    source: Address
    database: str
    specs: Mapping[str, TableSpec]
    routes: Routes
    selected: tuple[str, ...]  # the declared tables to bring up to date
    format: Any = None
    engine: str = "auto"
    spark: Callable[[], "SparkSession"] | None = None
    batch_bytes: int | None = None
    rejects: str | None = None  # the full name of the table for bad messages, if they are not to stop a table
    reload: tuple[str, ...] = ()  # tables to load afresh
    own: Source | None = None  # the user's object, if the address's kind is "own"

    @property
    def is_database(self) -> bool:
        """Whether the source is a database, and not messages."""
        return self.source.kind in DATABASES
