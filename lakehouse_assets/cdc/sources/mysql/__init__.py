"""MySQL as a source: chunks of its tables, then its binary log."""

from lakehouse_assets import extras
from lakehouse_assets.cdc.sources.database import Database
from lakehouse_assets.clients.address import Address


def connect(address: Address, reader: str) -> Database:
    """The source at a mysql:// address. MySQL keeps nothing for a reader, so its name is not needed."""
    extras.require("mysql")
    from lakehouse_assets.cdc.sources.mysql.database import MySQL

    return MySQL(address)
