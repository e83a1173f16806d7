"""Lookup indexes: tables that lead from the values of some columns to another table's primary keys.

An index is committed with the snapshot of its source that it reflects. A search makes up for what has
changed since, so an index that lags is slower but never wrong.
"""

from lakehouse_assets.index.builder import Refresh, lag, refresh
from lakehouse_assets.index.definition import Index
from lakehouse_assets.index.search import lookup

__all__ = ["Index", "Refresh", "lag", "lookup", "refresh"]
