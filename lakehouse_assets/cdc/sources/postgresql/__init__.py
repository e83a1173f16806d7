"""PostgreSQL as a source, through logical replication and its built-in plugin pgoutput."""

from lakehouse_assets.cdc.sources.database import Database
from lakehouse_assets.clients.address import Address
from lakehouse_assets.common import extras


def connect(address: Address, reader: str) -> Database:
    """The database at an address. Nothing is opened yet."""
    extras.require("postgresql")
    from lakehouse_assets.cdc.sources.postgresql.database import PostgreSQL

    return PostgreSQL(address, reader)
