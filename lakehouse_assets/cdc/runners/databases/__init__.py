"""Running the sync of a database: full loads, then one pass over its log for all tables."""

from lakehouse_assets.cdc.runners.databases.follower import follow
from lakehouse_assets.cdc.runners.databases.monitor import poll, preflight, remove
from lakehouse_assets.cdc.runners.databases.runner import sync

__all__ = ["follow", "poll", "preflight", "remove", "sync"]
