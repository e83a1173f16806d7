"""The view's metadata files, laid out as Iceberg's Hadoop catalog expects them.

`metadata/vN.metadata.json` is created only if absent, so racing publishers form one line. All other files lie
in `iceberg/`, and begin with the version that they were written for, or with `s` and a table's snapshot.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from storage_core.errors import Corrupt
from storage_core.format.layout import Layout
from storage_core.iceberg.schema import Json
from storage_core.iceberg.snapshots import TABLE_SNAPSHOT, Published

VERSION_FILE = re.compile(r"v(\d+)\.metadata\.json")
LEFT_OUT, TAGS_LEFT_OUT = "lakehouse.columns-left-out", "lakehouse.tags-left-out"
# Keeps every engine's expiry from the snapshots that retained versions show.
CONSUMER = "lakehouse-iceberg"
# How long the first version may take.
LEASE = timedelta(hours=6)


@dataclass(frozen=True)
class Version:
    """A metadata file. Its `metadata` is empty if it is damaged, or somebody else's."""

    number: int
    path: str
    metadata: Json

    @property
    def published(self) -> dict[int, Published]:
        """Its snapshots, by id."""
        schemas = {schema["schema-id"]: schema for schema in self.metadata.get("schemas", ())}
        return {
            s["snapshot-id"]: Published(s, schemas[s["schema-id"]])
            for s in self.metadata.get("snapshots", ())
        }

    @property
    def current(self) -> Published | None:
        """The snapshot that readers get."""
        return self.published.get(self.metadata.get("current-snapshot-id", 0))

    @property
    def table_snapshot(self) -> int:
        """The id of the table's snapshot that it shows."""
        return int(current.snapshot["summary"][TABLE_SNAPSHOT]) if (current := self.current) else 0

    @property
    def left_out(self) -> dict[str, str]:
        """The columns that the view lacks, with their types."""
        return dict(json.loads(self.metadata.get("properties", {}).get(LEFT_OUT, "{}")))


def version_path(layout: Layout, number: int) -> str:
    """Where a version lies."""
    return f"{layout.home}/metadata/v{number}.metadata.json"


def read_version(layout: Layout, number: int, path: str | None = None) -> Version:
    """A version that exists, or a metadata file outside the line."""

    def decode(data: bytes) -> Json:
        metadata = dict(json.loads(data))
        return metadata if all(TABLE_SNAPSHOT in s["summary"] for s in metadata["snapshots"]) else {}

    path = path or version_path(layout, number)
    try:
        return Version(number, path, layout.load(path, decode))
    except Corrupt:
        return Version(number, path, {})


def last_listed(layout: Layout) -> int:
    """The highest version in the folder, or 0."""
    names = layout.store.names(f"{layout.home}/metadata")
    return max((int(found[1]) for name in names if (found := VERSION_FILE.fullmatch(name))), default=0)


def newest(layout: Layout, *, mend_hint: bool = False) -> Version | None:
    """The newest version, if the table has a view."""
    hinted = 0
    with suppress(FileNotFoundError, ValueError):
        hinted = int(layout.store.read(_hint(layout)))
    number = hinted or last_listed(layout)
    while number:
        while layout.store.exists(version_path(layout, number + 1)):
            number += 1
        with suppress(FileNotFoundError):
            version = read_version(layout, number)
            if mend_hint and number != hinted:
                write_hint(layout, number)
            return version
        number = last_listed(layout)
    return None


def create_version(layout: Layout, number: int, metadata: Json) -> Version | None:
    """Add a version to the line. None if another publisher came first."""
    path = version_path(layout, number)
    try:
        layout.store.create(path, json.dumps(metadata).encode())
    except FileExistsError:
        return None
    # Versions are deleted from the oldest on, so a publisher that stalled may find its number free again.
    if not layout.store.exists(version_path(layout, number - 1)) and last_listed(layout) > number:
        layout.store.delete(path)
        return None
    write_hint(layout, number)
    return Version(number, path, metadata)


def write_hint(layout: Layout, number: int) -> None:
    """Point readers at a version. Whoever writes last has also seen the last version."""
    while True:
        layout.store.put(_hint(layout), str(number).encode(), durable=False)
        if not layout.store.exists(version_path(layout, number + 1)):
            return
        number += 1


def _hint(layout: Layout) -> str:
    return f"{layout.home}/metadata/version-hint.text"
