"""Folders named `key=value`, in which Hive, Spark and Arrow keep a column of the files below."""

import re
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.text import cells
from lakehouse_assets.text import tokens as tk

Folders = dict[str, str | None]

_NULLS = ("__HIVE_DEFAULT_PARTITION__", "__DEFAULT_PARTITION__")  # the second is Paimon's
_FOLDER = re.compile(r"([^=]+)=(.*)", re.DOTALL)


def folder_columns(path: str, root: str) -> Folders:
    """What an absolute path says of a file's rows. `root` is the folder that was named, or the file.

    Every such folder below the root counts. From the root upwards they count until one has another name.
    """
    folders = [_FOLDER.fullmatch(name) for name in path.split("/")[:-1]]
    first = min(len(root.rstrip("/").split("/")), len(folders)) if path.startswith(root) else len(folders)
    while first and folders[first - 1]:
        first -= 1
    pairs = [
        (_unescaped(it[1]), None if it[2] in _NULLS else _unescaped(it[2])) for it in folders[first:] if it
    ]
    return dict({name.casefold(): (name, value) for name, value in pairs}.values())


def filled(tokens: pa.Array, value: str | None) -> pa.Array:
    """The tokens of a JSON member that a folder names too, with the folder's value for rows that lack it."""
    if value is None or not tokens.null_count:
        return tokens
    kinds, token = tk.kinds(tokens), cells.quoted(pa.array([value]))
    if ((kinds == tk.NUMBER) | (kinds == tk.BOOLEAN)).any() and re.match(
        f"{cells.NUMBER}|(true|false)$", value
    ):
        token = pa.array([value])
    return pc.coalesce(tokens, token[0])


def _unescaped(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        return text
