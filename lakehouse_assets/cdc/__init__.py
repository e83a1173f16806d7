"""Change data capture: a source's changes applied to tables, each exactly once."""

from lakehouse_assets.cdc.api import follow, poll, preflight, publish, reconcile, remove, sync
from lakehouse_assets.cdc.plugins import Change, Format, Record, Source
from lakehouse_assets.cdc.results import Comparison, Finding, News, TableResult
from lakehouse_assets.cdc.spec import Discover, TableSpec
from lakehouse_assets.publish.publisher import Published

__all__ = [
    "Change",
    "Comparison",
    "Discover",
    "Finding",
    "Format",
    "News",
    "Published",
    "Record",
    "Source",
    "TableResult",
    "TableSpec",
    "follow",
    "poll",
    "preflight",
    "publish",
    "reconcile",
    "remove",
    "sync",
]
