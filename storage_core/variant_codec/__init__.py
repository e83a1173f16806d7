"""The Variant binary encoding of Parquet and Spark, version 1, worked on a whole column at a time."""
