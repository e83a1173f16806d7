"""The state of a table's Iceberg view, for reports."""

from storage_core.iceberg.publish import lag

__all__ = ["lag"]
