"""Choosing the store behind a path or a URL. A new kind of store is added here."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from storage_core.errors import InvalidInput
from storage_core.files.local import LocalStore
from storage_core.files.store import Store, is_url

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://([^/]*)(.*)", re.DOTALL)
# Azure spells its locations as container@account.
_AT_NAMES_A_CONTAINER = ("abfs", "abfss", "wasb", "wasbs")
_SECRET_QUERY = re.compile(r"\?.*=", re.DOTALL)


def open_store(location: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> Store:
    """The store behind a path or an fsspec URL. Its `root` is the location, made absolute."""
    text = os.fspath(location)
    if not text.strip():
        raise InvalidInput("The location is empty. Give a folder or a URL such as s3://bucket/prefix.")
    if text.startswith("file:"):
        text = unquote(re.sub(r"^file:(//(localhost)?(?=/))?", "", text))
        if text.startswith("//"):
            raise InvalidInput("The file:// URL names a host. Write file:///folder, with three slashes.")
    elif is_url(text):
        return _open_remote(text, storage_options or {})
    if storage_options:
        raise InvalidInput(
            f"{text} is a local folder, which takes no storage_options (got {', '.join(storage_options)}). "
            "Remove them, or give a URL."
        )
    return LocalStore(text)


def _open_remote(url: str, storage_options: Mapping[str, Any]) -> Store:
    """S3, or any other fsspec file system for reading only. No request is made yet.

    A store's root shows in messages and metadata, so a URL that may hold a secret is refused, unquoted.
    """
    if (parts := _URL.fullmatch(url.strip())) is None:
        raise InvalidInput(
            "The location is not a folder or a plain URL such as s3://bucket/prefix. Give a URL as text, "
            "since a pathlib.Path drops one of its slashes, and begin a folder that looks like one with ./"
        )
    scheme, authority, path = parts[1].lower(), parts[2], parts[3].rstrip("/")
    user = authority.rpartition("@")[0]
    if (
        (user and (":" in user or scheme not in _AT_NAMES_A_CONTAINER))
        or (":" in authority and "@" in path)  # a secret key may hold a slash
        or _SECRET_QUERY.search(authority + path)
    ):
        raise InvalidInput(
            f"The {scheme}:// URL holds credentials or a query, which would show in logs. "
            "Give them as storage_options, or in the environment."
        )
    if not isinstance(storage_options, Mapping):
        raise InvalidInput(f"storage_options is a dict, not a {type(storage_options).__name__}.")
    if scheme not in ("s3", "s3a"):
        from storage_core.files.read_only import ReadOnlyStore

        return ReadOnlyStore(f"{scheme}://{authority}{path}", storage_options)
    if not re.fullmatch(r"[\w.-]+", authority, re.ASCII):
        raise InvalidInput(
            "The s3:// URL does not start with a bucket's name. Write s3://bucket/prefix, "
            "and give a server's address as storage_options={'endpoint_url': ...}."
        )
    if {"", ".", ".."} & set(path.split("/")[1:]):
        raise InvalidInput(
            f"s3://{authority}{path} has an empty, '.' or '..' part. Write the prefix plainly."
        )
    from storage_core.files.s3 import S3Store

    return S3Store(f"s3://{authority}{path}", storage_options)
