"""What lies behind a `Catalog`: its store, and whether a server keeps it."""

from storage_core.catalog.catalog import catalog_of, store_of
from storage_core.catalog.names import is_server

__all__ = ["catalog_of", "is_server", "store_of"]
