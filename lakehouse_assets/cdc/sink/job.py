"""The checked arguments of one sync, which its runner and the sink share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lakehouse_assets.cdc.plugins import Source
from lakehouse_assets.cdc.sources.messages import Input
from lakehouse_assets.cdc.sources.registry import open_messages
from lakehouse_assets.cdc.spec import Routes, TableSpec
from lakehouse_assets.clients.address import DATABASES, Address
from storage_core import Catalog
from storage_core.errors import InvalidInput, suggest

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

    def open_input(self) -> Input:
        """The source, if it is one of messages."""
        return open_messages(self.source, self.format, self.own, self.catalog.warehouse)

    def stored_tables(self) -> list[str]:
        """The tables that `database` holds now, whoever has written them."""
        return [name.partition(".")[2] for name in self.catalog.tables(self.database)]

    def check_reload(self, known: Collection[str]) -> None:
        """Refuse to reload a table that is not among those which this sync can write."""
        for name in self.reload:
            if name not in known:
                raise InvalidInput(f"There is no table {name!r} to reload. {suggest(name, known)}")
