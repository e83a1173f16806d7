"""Tables as Spark DataFrames, on classic Spark and Spark Connect. Importing this starts no JVM."""

from lakehouse_assets.spark.names import register_tables
from lakehouse_assets.spark.reader import read, read_changes
from lakehouse_assets.spark.stream_sink import register_format, write_stream
from lakehouse_assets.spark.writer import compact, write

__all__ = ["compact", "read", "read_changes", "register_format", "register_tables", "write", "write_stream"]
