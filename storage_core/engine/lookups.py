"""Finding rows by key, for joins and indexes. Most programs start without it."""

from storage_core.lookup.finder import Finder, check_cache
from storage_core.lookup.probe import Matches, firsts, match, together
from storage_core.lookup.routes import Routes

__all__ = ["Finder", "Matches", "Routes", "check_cache", "firsts", "match", "together"]
