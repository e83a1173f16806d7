"""Joining a Spark DataFrame to a table by looking its keys up. Importing this starts no JVM."""

from lakehouse_assets.joins.planner import lookup_join

__all__ = ["lookup_join"]
