"""Deleting the versions of a view that were replaced long ago, and the files that only they need.

A version reuses only files of the one before it. So the oldest that stays, and the numbers in the files'
names, tell what all later ones need, even those that are being written.
"""

import re
from collections.abc import Iterable
from datetime import timedelta
from typing import NamedTuple

from storage_core import ambient
from storage_core.format.layout import Layout, MissingFile
from storage_core.format.snapshot import to_millis
from storage_core.history.consumers import read_consumer, write_consumer
from storage_core.history.history import History
from storage_core.iceberg import manifests
from storage_core.iceberg.versions import CONSUMER, LEASE, VERSION_FILE, Version, read_version, write_hint

_FILE = re.compile(r"(?:v(\d+)|s?(\d+))-.*[0-9a-f]{12}\.(avro|parquet|metadata\.json)")


class Cleaned(NamedTuple):
    """What was deleted, and the oldest of the table's snapshots that the view still needs."""

    files: list[str]
    holds: int | None


def clean_up(history: History, older_than: timedelta | None = None, *, dry_run: bool = False) -> Cleaned:
    """Delete what no version needs that was current within the table's retention, or within `older_than`."""
    layout, store = history.layout, history.layout.store
    found = list(store.walk(f"{layout.home}/iceberg"))
    files = {f.path: m for f in found if (m := _FILE.fullmatch(_name(f.path)))}
    if not files:
        return Cleaned([], None)
    age = history.current().schema.options.iceberg_retention
    cutoff = ambient.now_ms() - to_millis(age if older_than is None else min(age, older_than))
    listing = store.walk(f"{layout.home}/metadata")
    line = dict(sorted((int(m[1]), f) for f in listing if (m := VERSION_FILE.fullmatch(_name(f.path)))))
    oldest = max((n for n, file in line.items() if file.modified_ms <= cutoff), default=min(line, default=0))
    kept = {*layout.numbered("snapshot"), *(tag.snapshot.id for tag in history.tags())}
    earlier = [path for path, m in files.items() if m[3] == "metadata.json" and int(m[2]) in kept]
    try:
        ends = [read_version(layout, number) for number in (oldest, max(line))] if line else []
        needed = _needed(layout, [*ends[:1], *(read_version(layout, 0, path) for path in earlier)])
    except (FileNotFoundError, MissingFile):  # another clean-up is ahead of this one
        return Cleaned([], None)
    if not all(version.metadata for version in ends):  # what a damaged version needs is not known
        return Cleaned([], None)
    abandoned = not line and max(f.modified_ms for f in found) < ambient.now_ms() - to_millis(LEASE)
    unused = [
        path
        for path, m in files.items()
        if _name(path) not in needed and (int(m[1]) <= oldest or abandoned if m[1] else int(m[2]) not in kept)
    ]
    retired = [file.path for number, file in line.items() if number < oldest]
    holds = max(min(version.table_snapshot for version in ends), 1) if ends else None
    if not dry_run:
        if retired:
            write_hint(layout, max(line))
        for path in [*retired, *(path for path in unused if path.endswith(".json"))]:
            store.delete(path)
        store.delete_all(unused)
        if holds is not None and holds != read_consumer(layout, CONSUMER):
            write_consumer(layout, CONSUMER, holds)
        elif abandoned:
            store.delete(layout.path("consumer", CONSUMER))
    return Cleaned(sorted([*retired, *unused]), holds)


def _needed(layout: Layout, versions: Iterable[Version]) -> set[str]:
    """Names of files. A version from before the table's folder was moved or copied needs none."""
    lists = {
        each.snapshot["manifest-list"]
        for version in versions
        if version.metadata.get("location") == layout.home
        for each in version.published.values()
    }
    lines = {line["manifest_path"]: line for path in lists for line in manifests.read_list(layout, path)}
    items = (item.path for line in lines.values() for item in manifests.read_manifest(layout, line))
    return set(map(_name, (*lists, *lines, *items)))


def _name(path: str) -> str:
    return path.rpartition("/")[2]
