"""`lakehouse import` and `export`: rows between a table and CSV, JSON or Parquet files.

An import is one commit or none, and an export's file appears whole or not at all. Both stream, a block at a
time. Text is read by `lakehouse_assets.text`. Nothing here is a public interface.
"""
