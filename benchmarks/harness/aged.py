"""Tables that take thousands of commits to make. They are kept with the data sets, and can be resumed."""

import hashlib
import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import storage_core

_MANIFESTS = ("history/tiers.py", "history/manifest_writer.py", "format/manifest.py")


@contextmanager
def aging(bench, name, *modules):
    """A catalog to build in. Nothing is synced meanwhile, as nothing is timed.

    It starts empty again after a change in how manifests are laid out, or in one of some more `modules`.
    """
    source = b"".join(
        Path(storage_core.__file__).parent.joinpath(file).read_bytes() for file in (*_MANIFESTS, *modules)
    )
    folder = (
        bench.folder() if bench.quick else bench.cache / f"{name}-{hashlib.sha256(source).hexdigest()[:8]}"
    )
    with patch.object(os, "fsync", lambda descriptor: None):
        yield storage_core.Catalog(folder)
