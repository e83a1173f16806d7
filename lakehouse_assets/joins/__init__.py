"""Joining a Spark DataFrame to a table by looking its keys up, instead of scanning the table.

`planner` builds the Spark plan, `partitioner` sends each fact to its key's bucket, and `probe` looks the
keys up on the executors. All tasks read one snapshot. Importing this starts no JVM.
"""

from lakehouse_assets.joins.planner import lookup_join

__all__ = ["lookup_join"]
