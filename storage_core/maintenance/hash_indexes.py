"""Building a dynamic bucket's hash index again from its keys."""

from contextlib import suppress

import numpy as np

from storage_core import ambient
from storage_core.errors import Corrupt, SnapshotExpired
from storage_core.files.cache import METADATA
from storage_core.format.entries import HASH_INDEX, IndexFile
from storage_core.format.index_files import read_hashes, write_hashes
from storage_core.format.key_hash import hash_keys
from storage_core.history.commit import Change, Origin, commit
from storage_core.history.history import History
from storage_core.history.view import View


def rebuild_damaged(history: History) -> None:
    """Replace the hash indexes that are damaged or missing. One that a writer has replaced is left to it."""
    started, view = ambient.now_ms(), history.current()
    with suppress(SnapshotExpired), view.guarded():
        damaged = [index for index in view.indexes() if index.kind == HASH_INDEX and _is_damaged(view, index)]
        rebuilt = {index: _rebuilt(view, index) for index in damaged}

        def build(now: View) -> Change | None:
            live = [index for index in now.indexes() if index in rebuilt]
            change = Change("COMPACT", indexes_added=[rebuilt[index] for index in live], indexes_removed=live)
            return change if live else None

        if rebuilt:
            commit(history, build, origin=Origin(view.id, started))


def _is_damaged(view: View, index: IndexFile) -> bool:
    METADATA.forget(view.layout.index(view.schema, index))
    try:
        read_hashes(view.layout, view.schema, index)
    except Corrupt:
        return True
    return False


def _rebuilt(view: View, index: IndexFile) -> IndexFile:
    hashes = [np.empty(0, np.int32)]
    for entry in view.entries([index.partition]):
        if entry.place == index.place:
            blocks = view.files.read(entry.place, entry.file, view.schema.bucket_key)
            hashes += (hash_keys(block, view.schema) for _, block in blocks)
    return write_hashes(view.layout, view.schema, index.place, np.unique(np.concatenate(hashes)))
