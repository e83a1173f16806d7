"""MySQL as a source: chunks of its tables, then its binary log.

A value is the same whether it comes from a SELECT or from the log. Whatever may have changed rows without
logging them makes a table stale, so that it is loaded again. Types and DDL are read by `cdc.mysql_dialect`.
"""

from lakehouse_assets.cdc.sources.database import Database
from lakehouse_assets.clients.address import Address
from lakehouse_assets.common import extras


def connect(address: Address, reader: str) -> Database:
    """The source at a mysql:// address. MySQL keeps nothing for a reader, so its name is not needed."""
    extras.require("mysql")
    from lakehouse_assets.cdc.sources.mysql.database import MySQL

    return MySQL(address)
