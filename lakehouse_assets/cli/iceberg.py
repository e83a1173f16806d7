"""`lakehouse iceberg`."""

from lakehouse_assets.cli import arguments
from lakehouse_assets.cli.arguments import AtSnapshot, AtTag, TableName, Warehouse, existing
from lakehouse_assets.cli.output import say


def iceberg(name: TableName, *, warehouse: Warehouse, snapshot: AtSnapshot = None, tag: AtTag = None) -> None:
    """Publish a table as an Iceberg table, and print the path of its metadata.

    The data files stay as they are. Iceberg's readers take that path, or the table's folder.

    Examples:
      lakehouse iceberg shop.orders
      lakehouse iceberg shop.orders --tag 2025-01-31
    """
    arguments.version(snapshot, tag, None)
    say(existing(warehouse).table(name).to_iceberg(snapshot, tag))
