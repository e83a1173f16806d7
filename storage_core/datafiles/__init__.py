"""Reads and writes data files in Parquet, ORC, Avro and CSV. `codec` says what a format must provide.

Columns are matched by field id, so a file can be read in any later schema.
"""
