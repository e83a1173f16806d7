"""What every part of the Table facade shares."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

import pyarrow as pa

from storage_core.errors import about
from storage_core.history.history import History
from storage_core.iceberg.publish import keep_current

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound="TableBase")


def named(method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """Make a method's errors begin with the table's name."""

    @wraps(method)
    def call(self: S, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with about(self.name):
            return method(self, *args, **kwargs)

    return call


def changing(method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """The same for a method after which the Iceberg view may have to be published."""

    @wraps(method)
    def call(self: S, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with about(self.name):
            result = method(self, *args, **kwargs)
        if not kwargs.get("dry_run"):
            keep_current(self._history)
        return result

    return call


class TableBase:
    """A table's name and its current definition."""

    def __init__(self, history: History) -> None:
        self._history = history

    def __repr__(self) -> str:
        branch = self._history.layout.branch
        return f"Table({self.name!r}{'' if branch is None else f', branch={branch!r}'})"

    @property
    def name(self) -> str:
        """As "database.table"."""
        return self._history.layout.name

    @property
    def location(self) -> str:
        """The table's folder, as a path or URL."""
        return self._history.layout.root

    @property
    @named
    def schema(self) -> pa.Schema:
        """The columns."""
        return self._history.current().schema.arrow

    @property
    @named
    def primary_key(self) -> list[str]:
        """The primary key's columns; none for an append table."""
        return list(self._history.current().schema.primary_key)

    @property
    @named
    def partition_by(self) -> list[str]:
        """The partition columns."""
        return list(self._history.current().schema.partition_by)

    @property
    @named
    def options(self) -> dict[str, str]:
        """The options that were set."""
        return dict(self._history.current().schema.options.raw)

    @property
    @named
    def comment(self) -> str | None:
        """What the table is said to hold."""
        return self._history.current().schema.comment
