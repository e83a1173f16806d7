"""Where a table's files lie."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from storage_core.errors import Corrupt, InvalidInput, LakehouseError, Unavailable, Unsupported
from storage_core.files.store import Store
from storage_core.format.entries import DataFile, IndexFile, Place
from storage_core.format.partitions import partition_folder
from storage_core.format.schema import TableSchema
from storage_core.format.snapshot import Snapshot

T = TypeVar("T")

MAX_NAME_BYTES = 200
GIVE_UP = (
    "If only the newest or the oldest snapshots are affected, you can give those up: stop all writers, "
    "and delete their files and LATEST in the snapshot folder."
)


class MissingFile(Corrupt):
    """A file that metadata names is gone. Whoever knows the snapshot may find that it has expired."""


class Declined(Unavailable):
    """A request that certainly had no effect, and never will."""


class Committer(Protocol):
    """A server that creates snapshot files on its clients' behalf."""

    def commit(self, layout: "Layout", first: TableSchema, base: Snapshot | None, snapshot: Snapshot) -> bool:
        """Whether the snapshot follows `base` in the table that began with the schema `first`.

        It may be asked again. After `Unavailable`, unless that is `Declined`, the snapshot may yet appear.
        """


@dataclass(frozen=True)
class Layout:
    """One branch of one table. Manifests and data are shared by all branches."""

    store: Store
    root: str
    name: str
    branch: str | None = None
    committer: Committer | None = None

    def on(self, branch: str | None) -> "Layout":
        """The same table on another branch. None and "main" are the table itself."""
        return replace(self, branch=None if branch in (None, "main") else check_name("branch", branch))

    @property
    def repeats_commits(self) -> bool:
        """Whether a request to create a snapshot may be sent twice, or take effect after it has failed."""
        return self.store.repeats_requests or self.committer is not None

    @property
    def home(self) -> str:
        """The folder of this branch's own metadata."""
        return self.root if self.branch is None else f"{self.root}/branch/branch-{self.branch}"

    def path(self, kind: str, name: int | str) -> str:
        """A "schema", "snapshot", "tag" or "consumer" of this branch."""
        return f"{self.home}/{kind}/{kind}-{name}"

    def listed(self, kind: str) -> list[str]:
        """The names of this branch's files of one such kind."""
        names = self.store.names(f"{self.home}/{kind}")
        return sorted(name.removeprefix(f"{kind}-") for name in names if name.startswith(f"{kind}-"))

    def numbered(self, kind: str) -> list[int]:
        """The ids of this branch's schemas or snapshots, ascending."""
        return sorted(int(name) for name in self.listed(kind) if name.isdecimal())

    def manifest(self, name: str) -> str:
        """A manifest, manifest list or index manifest."""
        return f"{self.root}/manifest/{name}"

    def data_root(self, schema: TableSchema) -> str:
        """The folder that holds the partitions or buckets."""
        below = schema.options.raw.get("data-file.path-directory")
        return f"{self.root}/{below.strip('/')}" if below else self.root

    def bucket_folder(self, schema: TableSchema, place: Place) -> str:
        """The folder of one LSM tree."""
        partition, bucket = place
        base = self.data_root(schema)
        return f"{base}/{partition_folder(partition, schema)}bucket-{'postpone' if bucket == -2 else bucket}"

    def data(self, schema: TableSchema, place: Place, file: DataFile) -> str:
        """A data or changelog file."""
        return self._external(file.external_path) or f"{self.bucket_folder(schema, place)}/{file.name}"

    def index(self, schema: TableSchema, file: IndexFile) -> str:
        """An index file."""
        beside = schema.options.index_beside_data
        folder = self.bucket_folder(schema, file.place) if beside else f"{self.root}/index"
        return self._external(file.external_path) or f"{folder}/{file.name}"

    def load(self, path: str, decode: Callable[[bytes], T], size: int | None = None) -> T:
        """Read and decode a metadata file, which may be absent."""
        data = self.store.read(path)
        if size is not None and len(data) != size:
            raise self.damaged(path, f"it has {len(data)} bytes where {size} were written")
        try:
            return decode(data)
        except LakehouseError:
            raise
        except Exception as error:  # decoders fail on damaged bytes in ways of their own
            raise self.damaged(path, f"{type(error).__name__}: {error}") from error

    def require(self, path: str, decode: Callable[[bytes], T], size: int | None = None) -> T:
        """Read and decode a file that other metadata names."""
        try:
            return self.load(path, decode, size)
        except FileNotFoundError:
            raise self.missing(path) from None

    def write(self, path: str, data: bytes) -> None:
        """Store a small file under a fresh name."""
        self.store.put_fresh({path: data})

    def damaged(self, path: str, why: str) -> Corrupt:
        """The error for a file that cannot be trusted."""
        return Corrupt(f"{path} is damaged: {why}. {self._way_out(path)}")

    def missing(self, path: str) -> MissingFile:
        """The error for a file that should be there."""
        return MissingFile(f"{path} is missing. {self._way_out(path)}")

    def _way_out(self, path: str) -> str:
        folder = path.split("/")[-2]
        if folder in ("manifest", "snapshot"):  # a rollback is a commit, and would have to read it
            return f"Restore the file. {GIVE_UP}"
        if folder in ("schema", "tag", "consumer", "floor"):
            return "Restore the file."
        return "Restore the file, or roll back to an earlier snapshot."

    def _external(self, uri: str | None) -> str | None:
        if uri is None:
            return None
        path = re.sub(r"^file:(//)?", "", uri)
        if _scheme(path) != _scheme(self.root):
            raise Unsupported(f"{uri} lies on another kind of store (data-file.external-paths).")
        return path


def _scheme(path: str) -> str:
    return path.partition("://")[0] if "://" in path else ""


def check_name(what: str, name: object) -> str:
    """A name that is safe as one part of a path, on every store."""
    if (
        not isinstance(name, str)
        or not name.strip()
        or name.startswith(".")
        or re.search(r"[\x00-\x1f\x7f/\\\ud800-\udfff]", name)
        or len(name.encode()) > MAX_NAME_BYTES
    ):
        raise InvalidInput(
            f"{str(name)[:80]!r} cannot name a {what}. Use up to {MAX_NAME_BYTES} bytes of text "
            "with no slash, no control character and no dot at the start."
        )
    return name
