"""The Variant binary encoding of Parquet and Spark, version 1, applied to a whole column at a time.

Every offset is checked before it is followed, and a value reads the same however it is shredded.
"""
