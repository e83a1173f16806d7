"""What `lakehouse serve` needs to start the REST server. Importing it loads Starlette and Uvicorn."""

from storage_core.catalog.folder import Folder
from storage_core.catalog.rest.access import READ_TOKEN, find_token
from storage_core.catalog.server.guard import is_loopback
from storage_core.catalog.server.listener import Server, Settings

__all__ = ["READ_TOKEN", "Folder", "Server", "Settings", "find_token", "is_loopback"]
