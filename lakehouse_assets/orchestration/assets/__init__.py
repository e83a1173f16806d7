"""The builders that declare tables as assets: `cdc_sync`, `table`, `materialized_table` and the others.

A builder checks its arguments at once, and touches neither the warehouse nor a source.
"""
