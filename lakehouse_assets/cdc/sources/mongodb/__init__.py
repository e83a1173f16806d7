"""MongoDB as a source: chunks of its collections, then a change stream."""

from lakehouse_assets.cdc.sources.database import Database
from lakehouse_assets.clients.address import Address
from lakehouse_assets.common import extras


def connect(address: Address, reader: str) -> Database:
    """The source at a mongodb:// address. MongoDB keeps nothing for a reader, so its name is not needed."""
    extras.require("mongodb")
    from lakehouse_assets.cdc.sources.mongodb.database import MongoDB

    return MongoDB(address)
