"""The branch in which a table is filled afresh, so that readers keep the old rows until all is there."""

from contextlib import suppress

from storage_core import Commit, Table, ambient
from storage_core.errors import LakehouseError

BEFORE_RESTORE = "before-source-restore"

_BRANCH = "lakehouse-reload-"


def branch_off(main: Table) -> tuple[str, Table]:
    """A new branch that holds what the table holds, and its name."""
    name = _BRANCH + ambient.new_id()[:8]
    return name, main.create_branch(name)


def publish(main: Table, branch: str, *, force: bool = True) -> Commit:
    """Give the table the branch's rows, columns and progress in one commit, and delete the branch.

    It is a `CommitConflict` if the table was altered meanwhile or, without `force`, if it got other rows.
    """
    commit = main.fast_forward(branch, force=force)
    drop_branches(main, only=branch)
    return commit


def keep_rows(main: Table, label: str = BEFORE_RESTORE) -> str | None:
    """Tag the rows that a reload is about to replace, if there are any, and give the tag's name."""
    if (snapshot := main.latest_snapshot()) is None:
        return None
    return main.create_tag(f"{label}-{snapshot.id}", snapshot=snapshot.id).name


def drop_branches(main: Table, *, but: str | None = None, only: str | None = None) -> None:
    """Delete the branches of reloads that have ended. One that stays only takes up room."""
    for name in [only] if only else main.branches():
        if name.startswith(_BRANCH) and name != but:
            with suppress(LakehouseError):
                main.delete_branch(name)
