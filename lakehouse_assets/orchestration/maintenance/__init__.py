"""`storage_core.maintenance` under Dagster: which tables a policy covers, its jobs, and when they run.

Compaction, tags and expiry are jobs, not assets, so materializing an asset never deletes anything.
"""
