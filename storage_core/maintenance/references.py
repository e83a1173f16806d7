"""Every file that some snapshots need. Any error in reading them stops the caller before it deletes."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from storage_core.errors import SnapshotExpired, Unsupported
from storage_core.format.entries import Entry
from storage_core.format.layout import Layout, MissingFile
from storage_core.format.snapshot import Snapshot, document, list_file, properties
from storage_core.history.branches import beginning, branch_folders, is_whole
from storage_core.history.carried import Carried
from storage_core.history.history import History
from storage_core.history.manifests import load_entries, load_index_blocks, load_list
from storage_core.history.view import View

_ATTEMPTS = 8


@dataclass(frozen=True)
class PlannedBranch:
    """A branch as maintenance is about to leave it: from snapshot `first_kept` on, and with other tags."""

    branch: str | None = None
    first_kept: int = 0
    tagged: Sequence[Snapshot] = ()
    tags_deleted: Collection[str] = ()


class References:
    """Paths by file name. Names are unique, and safer to go by: engines may spell a folder differently."""

    def __init__(self) -> None:
        self.paths: dict[str, str] = {}
        self._index_blocks: set[bytes] = set()

    def add_line(self, history: History, snapshots: Sequence[Snapshot], tag: str | None = None) -> None:
        """Take in consecutive snapshots, oldest first."""

        def add(snapshot: Snapshot) -> None:
            view = View(history.schemas, history.schemas.get(snapshot.schema_id), snapshot, tag)
            with view.guarded():
                self._add_metadata(view, snapshot)
                if snapshot is snapshots[0]:
                    self._add_entries(view, view.entries())
                else:
                    self._add_entries(view, load_entries(view.layout, snapshot, "delta"))
                # A changelog expires with its snapshot, even where a tag or a branch has copied that.
                copied = history.layout.branch is not None and snapshot is snapshots[0]
                if tag is None:
                    with suppress(*[MissingFile] * copied):
                        self._add_list(view.layout, snapshot, "changelog")
                        self._add_entries(view, load_entries(view.layout, snapshot, "changelog"))

        history.layout.store.each(add, snapshots)

    def add_beginning(self, main: History, snapshot: Snapshot) -> None:
        """Take in the snapshot that a branch is being made from. If files have gone, its maker gives up."""
        with suppress(MissingFile, SnapshotExpired):
            self.add_line(main, [snapshot])

    def _add_metadata(self, view: View, snapshot: Snapshot) -> None:
        layout = view.layout
        self._add_list(layout, snapshot, "base")
        self._add_list(layout, snapshot, "delta")
        self._add(Carried(layout, snapshot.id, properties(snapshot)).side_files())
        if statistics := document(snapshot).get("statistics"):
            self._add([f"{layout.root}/statistics/{statistics}"])
        if name := document(snapshot).get("indexManifest"):
            self._add([layout.manifest(name)])
        for block in load_index_blocks(layout, snapshot):
            if block.data not in self._index_blocks:  # most are copies of the last snapshot's
                self._add(layout.index(view.schema, index) for index in block.items)
                self._index_blocks.add(block.data)

    def _add_list(self, layout: Layout, snapshot: Snapshot, which: str) -> None:
        if file := list_file(snapshot, which):
            self._add(
                layout.manifest(name) for name in (file.name, *(m.name for m in load_list(layout, file)))
            )

    def _add_entries(self, view: View, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if not entry.removes and (entry.file.extra_files or entry.file.name not in self.paths):
                path = view.files.path(entry.place, entry.file)
                self._add([path, *(f"{path.rpartition('/')[0]}/{name}" for name in entry.file.extra_files)])
                if view.schema.primary_key and view.schemas.get(entry.file.schema_id).blob_columns:
                    self._add(view.files.blobs.referenced(entry.place, entry.file))

    def _add(self, paths: Iterable[str]) -> None:
        self.paths.update({path.rpartition("/")[2]: path for path in paths})


def in_use(layout: Layout, planned: PlannedBranch | None = None) -> dict[str, str]:
    """What all branches and tags need, now or under a `planned` state.

    The order matters. A tag is written under a pin, and a branch's marker is written before its source is
    checked. So whatever has gone by the time we look had been copied to a place where we look later.
    """
    if layout.store.names(f"{layout.root}/changelog"):
        raise Unsupported("the table keeps its changelog apart from its snapshots (changelog.num-retained).")
    for _ in range(_ATTEMPTS - 1):
        try:
            return _in_use(layout, planned)
        except SnapshotExpired:  # another expiry ran, or a tag or branch was deleted, as we read
            continue
    return _in_use(layout, planned)


def _in_use(layout: Layout, planned: PlannedBranch | None) -> dict[str, str]:
    references = References()

    def add(branch: str | None) -> None:
        history = History(layout.on(branch))
        ahead = planned if planned and planned.branch == branch else PlannedBranch()
        references.add_line(history, history.snapshots.all(since=ahead.first_kept))
        for tag in history.tags():
            if tag.name not in ahead.tags_deleted:
                references.add_line(history, [tag.snapshot], tag.name)
        for snapshot in ahead.tagged:
            references.add_line(history, [snapshot], "to be made")

    add(None)
    for name in branch_folders(layout):
        branch = layout.on(name)
        if first := beginning(branch):
            references.add_beginning(History(layout.on(None)), first)
        try:
            if is_whole(branch):
                add(name)
        except MissingFile:
            if is_whole(branch):
                raise
    return references.paths
