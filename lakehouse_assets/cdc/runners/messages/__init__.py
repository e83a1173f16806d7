"""Running the sync of files, topics or a source of the user's own, one batch of messages at a time."""

from lakehouse_assets.cdc.runners.messages.monitor import poll, preflight
from lakehouse_assets.cdc.runners.messages.runner import follow, sync

__all__ = ["follow", "poll", "preflight", "sync"]
