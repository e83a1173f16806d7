"""The Table's snapshots, tags, branches and consumers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Self

from storage_core.errors import InvalidInput, about
from storage_core.format.snapshot import Snapshot, Tag
from storage_core.history import branches, consumers, tags
from storage_core.history.carried import carried_at, data_version
from storage_core.history.commit import Commit
from storage_core.history.restore import give_up_lost, restore
from storage_core.history.view import View
from storage_core.table.base import TableBase, changing, named
from storage_core.tasks import on_threads
from storage_core.write.committer import settle
from storage_core.write.widen import rewritten


@dataclass(frozen=True)
class Pin:
    """The snapshot that a lease keeps readable."""

    snapshot: Snapshot | None


class Versions(TableBase):
    """Snapshot ids only ever rise: going back is a new commit."""

    @named
    def snapshots(self) -> list[Snapshot]:
        """Every snapshot that is kept, oldest first."""
        return self._history.snapshots.all()

    @named
    def latest_snapshot(self) -> Snapshot | None:
        """The newest snapshot, or None for a table never written."""
        return self._history.snapshots.latest()

    @named
    def snapshot(self, snapshot_id: int) -> Snapshot:
        """One snapshot."""
        return self._history.snapshots.get(snapshot_id)

    @named
    def data_version(self, *, snapshot: int | None = None) -> str | None:
        """A token that changes whenever rows may have, and not through compaction. None before any rows."""
        view = self._history.at(snapshot=snapshot)
        return data_version(view.layout, view.snapshot)

    @named
    def progress(self, name: str, *, snapshot: int | None = None) -> str | None:
        """The value that a `Progress` of this name last committed."""
        view = self._history.at(snapshot=snapshot)
        with view.guarded():
            return carried_at(view.layout, view.snapshot).progress(name)

    @changing
    def rollback(self, to: int | str) -> Commit:
        """Commit the rows and progress of an earlier snapshot or a tag. The schema stays as it is.

        It is also the way on for a table whose newest snapshot is lost.
        """
        return self._rollback(self._history.version(to))

    @named
    def tags(self) -> list[Tag]:
        """Every tag, oldest snapshot first."""
        return self._history.tags()

    @changing
    def create_tag(
        self, name: str, *, snapshot: int | None = None, retention: timedelta | None = None
    ) -> Tag:
        """Keep a snapshot, by default the latest, readable under a name: for good, or for `retention`."""
        if retention is not None:
            _check_duration("retention", retention)
        options = self._history.current().schema.options
        found = self._history.at(snapshot=snapshot).snapshot
        return tags.create_tag(self._history, name, found, retention or options.tag_retention, manual=True)

    @changing
    def delete_tag(self, name: str) -> Tag:
        """Remove a tag. `remove_orphan_files` reclaims the files that only it kept."""
        return tags.delete_tag(self._history, name)

    @named
    def branches(self) -> list[str]:
        """The names of the branches other than main."""
        return branches.branch_names(self._history.layout)

    @named
    def create_branch(self, name: str, *, snapshot: int | None = None, tag: str | None = None) -> Self:
        """Begin a branch from a snapshot or a tag, by default from the table as it is, and return it."""
        return type(self)(
            branches.create_branch(self._history, name, self._history.at(snapshot=snapshot, tag=tag))
        )

    @changing
    def fast_forward(self, branch: str, *, force: bool = False) -> Commit:
        """Commit a branch's rows, progress and schema. If main has changed too, only `force` drops that."""
        return self._settled(partial(branches.fast_forward, self._history, branch, rewritten, force=force))

    @named
    def delete_branch(self, name: str) -> None:
        """Remove a branch. `remove_orphan_files` reclaims the files that only it held."""
        branches.delete_branch(self._history, name)

    @named
    def consumers(self) -> dict[str, int]:
        """Each consumer's next snapshot."""
        return consumers.user_consumers(self._history.layout)

    @named
    def set_consumer(self, name: str, next_snapshot: int) -> None:
        """Create or move a consumer. Expiry keeps its next snapshot and all later ones."""
        consumers.move_consumer(self._history.layout, name, next_snapshot)

    @named
    def delete_consumer(self, name: str) -> None:
        """Remove a consumer."""
        consumers.delete_consumer(self._history.layout, name)

    @contextmanager
    def pin(self, *, snapshot: int | None = None, lease: timedelta = timedelta(hours=6)) -> Iterator[Pin]:
        """Keep a snapshot, by default the latest, from expiring in a `with` block, for at most `lease`."""
        with about(self.name):
            _check_duration("lease", lease)
            found, name = consumers.pin(self._history.layout, snapshot, lease)
        try:
            yield Pin(found)
        finally:
            consumers.unpin(self._history.layout, name)

    def _rollback(self, target: View, check: Callable[[View], None] | None = None) -> Commit:
        give_up_lost(self._history)
        return self._settled(partial(restore, self._history, target, check, rewrite=rewritten))

    def _settled(self, restoring: Callable[[], Commit]) -> Commit:
        """A version may have been taken between a write and the compaction that shows it to other engines."""
        view = self._history.current()  # read first: no error may follow the commit
        return settle(self._history, view, restoring(), (), on_threads)


def _check_duration(name: str, value: object) -> None:
    if not (isinstance(value, timedelta) and value > timedelta(0)):
        raise InvalidInput(f"{name} takes a positive timedelta, not {value!r}.")
