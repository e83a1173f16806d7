"""Mirroring a database: a full load, then its log. `protocol` is what each kind of database provides."""

from lakehouse_assets.cdc.databases.follower import follow
from lakehouse_assets.cdc.databases.monitor import poll, preflight, remove
from lakehouse_assets.cdc.databases.runner import sync
from lakehouse_assets.cdc.reconciliation.source_rows import source_of

__all__ = ["follow", "poll", "preflight", "remove", "source_of", "sync"]
