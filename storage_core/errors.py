"""Errors, classed by the caller's next move."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class LakehouseError(Exception):
    """The base of every error that is raised on purpose."""


class InvalidInput(LakehouseError):
    """The data or an argument is wrong. Nothing was committed; correct it and call again."""


class NotFound(LakehouseError):
    """A table, snapshot, tag, branch or source does not exist."""


class SnapshotExpired(NotFound):
    """The snapshot existed, but expiry has removed it. Start again from a later one."""


class AlreadyExists(LakehouseError):
    """The name is taken."""


class Unsupported(LakehouseError):
    """The table or the request needs a feature that this implementation lacks."""


class CommitConflict(LakehouseError):
    """Another commit invalidated this one. Nothing was committed; read again and redo the work."""


class CommitUnknown(LakehouseError):
    """The commit may have succeeded. Look at the table, or retry with the same `commit_id`."""


class Fenced(LakehouseError):
    """Another writer has taken over the log, and will flush all that this one acknowledged. Stop writing."""


class Corrupt(LakehouseError):
    """A stored file is missing or damaged. Retrying will not help."""


class Unavailable(LakehouseError):
    """The store failed or refused a request. Nothing was committed; retrying may help."""


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence to end a message with: the nearest known name, or the first few."""
    names = list(known)
    by_folded = {name.casefold(): name for name in names}
    if near := difflib.get_close_matches(wrong.casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[near[0]]!r}?"
    if not names:
        return "There are none."
    return f"Known: {', '.join(names[:12])}{', ...' if len(names) > 12 else ''}."


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Begin the message of any of our errors with its subject, such as the table's name."""
    try:
        yield
    except LakehouseError as error:
        if not str(error).startswith(f"{subject}: "):
            error.args = (f"{subject}: {error}", *error.args[1:])
        raise
