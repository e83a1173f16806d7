"""Snapshot and tag files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from storage_core.errors import Unsupported

BATCH_IDENTIFIER = 2**63 - 1


class ListFile(NamedTuple):
    """A manifest list that a snapshot names."""

    name: str
    size: int | None


@dataclass(frozen=True, repr=False)
class Snapshot:
    """One committed version of a table."""

    _document: Mapping[str, Any] = field(hash=False)
    _corrected_ms: int | None = field(default=None, compare=False)  # where its writer's clock was ahead

    def __repr__(self) -> str:
        return f"Snapshot(id={self.id}, kind={self.kind!r}, time={self.time.isoformat()!r})"

    @property
    def id(self) -> int:
        """Its number. The first is 1, and each commit adds one."""
        return int(self._document["id"])

    @property
    def uuid(self) -> str:
        """What tells it from a snapshot of another table, or one that was rolled back, with the same id."""
        return str(self._document.get("uuid") or self._document["deltaManifestList"])

    @property
    def kind(self) -> str:
        """APPEND, OVERWRITE, COMPACT or ANALYZE."""
        return str(self._document.get("commitKind", "APPEND"))

    @property
    def time(self) -> datetime:
        """When it was committed, in UTC."""
        return from_millis(self._corrected_ms or recorded_ms(self))

    @property
    def schema_id(self) -> int:
        """The schema that was current when it was committed."""
        return int(self._document.get("schemaId", 0))

    @property
    def watermark(self) -> int | None:
        """The highest event time, in epoch milliseconds, that a writer has declared complete."""
        watermark = self._document.get("watermark")
        return None if watermark in (None, -(2**63)) else int(watermark)

    @property
    def total_records(self) -> int:
        """Records in live files. With a primary key that counts superseded rows too; see `Table.count`."""
        return int(self._document.get("totalRecordCount") or 0)

    @property
    def delta_records(self) -> int:
        """Records in the files it added, less those in the files it removed."""
        return int(self._document.get("deltaRecordCount") or 0)


@dataclass(frozen=True)
class Tag:
    """A name that keeps a snapshot readable after expiry. With a `retention` the tag itself runs out.

    A `manual` tag was made by `create_tag`, and is not counted among the automatic ones whatever its name.
    """

    name: str
    snapshot: Snapshot
    created: datetime | None = None
    retention: timedelta | None = None
    manual: bool = False


def document(snapshot: Snapshot) -> Mapping[str, Any]:
    """The snapshot file's keys, which are not part of the public interface."""
    return snapshot._document


def recorded_ms(snapshot: Snapshot) -> int:
    """The time that its writer gave a snapshot."""
    return int(document(snapshot).get("timeMillis", 0))


def no_later_than(snapshot: Snapshot, millis: int) -> Snapshot:
    """The same snapshot, with a `time` that is not after this one."""
    return snapshot if to_millis(snapshot.time) <= millis else Snapshot(document(snapshot), millis)


def properties(snapshot: Snapshot) -> Mapping[str, str]:
    """The snapshot's free-form properties."""
    return document(snapshot).get("properties") or {}


def list_file(snapshot: Snapshot, which: str) -> ListFile | None:
    """The snapshot's "base", "delta" or "changelog" manifest list."""
    name = document(snapshot).get(f"{which}ManifestList")
    return ListFile(name, document(snapshot).get(f"{which}ManifestListSize")) if name else None


def encode_snapshot(snapshot: Snapshot) -> bytes:
    """A snapshot file."""
    return json.dumps(document(snapshot), separators=(",\n", ": ")).encode()  # `indent` is five times slower


def decode_snapshot(data: bytes) -> Snapshot:
    """Parse a snapshot or tag file."""
    keys = json.loads(data)
    if (version := keys.get("version") or 1) > 3:
        raise Unsupported(f"snapshots of version {version} are newer than this release reads.")
    for required, kind in (("id", int), ("baseManifestList", str), ("deltaManifestList", str)):
        if not isinstance(keys.get(required), kind):
            raise ValueError(f"it has no {required}")
    return Snapshot({key: value for key, value in keys.items() if not key.startswith("tag")})


def encode_tag(tag: Tag) -> bytes:
    """A tag file. Java keeps the creation time without a zone; ours is UTC."""
    keys = dict(document(tag.snapshot)) | ({"tagManual": True} if tag.manual else {})
    if tag.created and tag.retention is not None:
        keys["tagCreateTime"] = [*tag.created.timetuple()[:6], tag.created.microsecond * 1000]
        keys["tagTimeRetained"] = tag.retention.total_seconds()
    return json.dumps(keys, indent=2).encode()


def decode_tag(name: str, data: bytes) -> Tag:
    """Parse a tag file."""
    keys = json.loads(data)
    created = retention = None
    if parts := keys.get("tagCreateTime"):
        year, month, day, hour, minute, second, nanos = [*parts, 0, 0][:7]
        created = datetime(year, month, day, hour, minute, second, nanos // 1000, UTC)
    if (seconds := keys.get("tagTimeRetained")) is not None:
        retention = timedelta(seconds=seconds)
    return Tag(name, decode_snapshot(data), created, retention, bool(keys.get("tagManual")))


def from_millis(millis: int) -> datetime:
    """Epoch milliseconds as a UTC time."""
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=millis)


def to_millis(span: datetime | timedelta) -> int:
    """A zoned time as epoch milliseconds, or a duration in milliseconds."""
    return (span - from_millis(0) if isinstance(span, datetime) else span) // timedelta(milliseconds=1)
