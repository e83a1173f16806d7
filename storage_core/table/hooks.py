"""What surrounds a call on a table: its name in errors, and the tag and Iceberg view that a change owes."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from storage_core.errors import LakehouseError, about
from storage_core.history.commit import Commit
from storage_core.history.history import History
from storage_core.iceberg.publish import keep_current
from storage_core.maintenance.tag_policy import maintain_tags
from storage_core.write.plan import WritePlan

if TYPE_CHECKING:
    from storage_core.table.table import Table

log = logging.getLogger("storage_core")

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound="Table")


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


def after_write(history: History, plan: WritePlan, result: Commit) -> Commit:
    """Make the tag and the Iceberg view that a write owes. The rows are in, so a failure is only logged."""
    options = plan.schema.options
    if result.committed and not options.write_only and options.tag_creation != "none":
        try:
            maintain_tags(history, options, dry_run=False, only_if_due=True)
        except LakehouseError as error:
            log.warning(
                "%s: the write is committed, but its tag was not made: %s", history.layout.name, error
            )
    keep_current(history)
    return result
