"""`lakehouse iceberg`."""

from lakehouse_assets.cli import arguments
from lakehouse_assets.cli.arguments import AtSnapshot, AtTag, Output, TableName, Warehouse, existing
from lakehouse_assets.cli.output import Format, say
from lakehouse_assets.cli.report import report


def iceberg(
    name: TableName,
    *,
    warehouse: Warehouse,
    snapshot: AtSnapshot = None,
    tag: AtTag = None,
    output: Output = Format.TABLE,
) -> None:
    """Publish a table as an Iceberg table, and print the path of its metadata.

    The data files stay as they are. Iceberg's readers take that path, or the table's folder.

    Examples:
      lakehouse iceberg shop.orders
      lakehouse iceberg shop.orders --tag 2025-01-31
    """
    arguments.version(snapshot, tag, None)
    path = existing(warehouse).table(name).to_iceberg(snapshot, tag)
    if output == Format.TABLE:
        say(path)
    else:
        report(("table", "metadata_location"), [{"table": name, "metadata_location": path}], output)
