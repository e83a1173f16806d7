"""Committing a log's batches exactly once.

Each commit moves a `Progress` that names its last batch. That is a compare-and-set, so a replay, a retry
after a lost reply and a fenced owner's late flush all find out what is committed.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

from storage_core.errors import CommitConflict, Fenced
from storage_core.history.carried import Progress
from storage_core.history.commit import Commit, summed
from storage_core.history.history import History
from storage_core.history.view import View
from storage_core.iceberg.publish import keep_current
from storage_core.read.key_groups import by_partition
from storage_core.tasks import on_threads
from storage_core.wal.frames import Batch
from storage_core.wal.log import Log
from storage_core.wal.records import OtherTable, commits
from storage_core.write.committer import commit_write
from storage_core.write.plan import WritePlan, plan_write
from storage_core.write.stager import Stager

_CONFLICTS = 5


@dataclass(frozen=True)
class Mark:
    """How much of a log a snapshot holds, which owner put it there, and the caller's position by then."""

    batch: int = 0
    owner: str = ""
    position: str | None = None


def mark_at(view: View, log_id: str) -> tuple[Mark, str | None]:
    """The log's mark, and the text that stores it."""
    with view.guarded():
        text = view.carried().progress(_name(log_id))
    return Mark(**json.loads(text or "{}")), text


def last_position(batches: Sequence[Batch], otherwise: str | None) -> str | None:
    """The latest position that any of the batches carries."""
    return next((batch.position for batch in reversed(batches) if batch.position is not None), otherwise)


class Flusher:
    """Flushes for one owner. `finish` is what any write does after its commit."""

    def __init__(self, history: History, log: Log, finish: Callable[[WritePlan, Commit], Commit]) -> None:
        self._history, self._log, self._finish = history, log, finish
        self._inherited = log.last

    def lacking(self, mark: Mark, flushed: int, batches: Sequence[Batch]) -> tuple[int, Sequence[Batch]]:
        """Of the batches after number `flushed`, those that a snapshot lacks, and the number before them.

        A mark below `flushed` means a rollback, whose work is not undone.
        """
        if mark.batch > self._inherited and mark.owner != self._log.owner:
            raise Fenced(f"another writer is flushing the log {self._log.folder}, or a copy of it.")
        return max(mark.batch, flushed), batches[max(mark.batch - flushed, 0) :]

    def flush(self, flushed: int, batches: Sequence[Batch]) -> Commit:
        """Commit whatever the table lacks of the batches after number `flushed`."""
        total, conflicts = Commit(snapshot=None), 0
        while True:
            plan = plan_write(self._history)
            mark, text = mark_at(plan.view, self._log.id)
            number, rest = self.lacking(mark, flushed, batches)
            total = replace(total, snapshot=plan.view.snapshot)
            try:
                for count, records in commits(plan.view, rest):
                    self._log.check_owner()
                    number += count
                    mark = Mark(number, self._log.owner, last_position(rest[:count], mark.position))
                    step = Progress(_name(self._log.id), json.dumps(asdict(mark)), text)
                    again = plan_write(self._history, progress=[step])
                    if again.schema.id != plan.schema.id:
                        break
                    staged = Stager(again.view, again.sequence)([records] if records.num_rows else [])
                    staged.rows = {
                        p: records.num_rows if at is None else len(at)
                        for p, at in by_partition(records, plan.schema)
                    }
                    result = commit_write(self._history, again, [staged], on_threads)
                    total, text, rest = summed(total, self._finish(again, result)), step.value, rest[count:]
                else:
                    keep_current(self._history)
                    return total
            except CommitConflict as error:
                conflicts += 1
                if isinstance(error, OtherTable) or conflicts > _CONFLICTS:
                    raise


def _name(log_id: str) -> str:
    return f"wal.{log_id}"
