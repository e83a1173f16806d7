"""Changing how many fixed buckets partitions have."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from storage_core import ambient
from storage_core.compact.compaction import owes_changelog, pay_changelog
from storage_core.errors import CommitConflict, CommitUnknown, InvalidInput, SnapshotExpired
from storage_core.expr.filters import Where
from storage_core.format.entries import numbered
from storage_core.format.options import Options
from storage_core.history.alter import Alteration, alter
from storage_core.history.commit import Change, Commit, Origin, commit
from storage_core.history.features import check_writable
from storage_core.history.history import History
from storage_core.history.view import View
from storage_core.lsm.bucket import Bucket
from storage_core.lsm.reader import BucketReader
from storage_core.read.scan import buckets_where, partition_filter, splits_of
from storage_core.read.splits import SplitReader
from storage_core.tasks import Runner
from storage_core.write.plan import TASK_BITS
from storage_core.write.rebase import lifted
from storage_core.write.stager import Staged, Stager

_ATTEMPTS = 5


def rescale(history: History, buckets: int, where: Where | None, runner: Runner) -> Commit:
    """Rewrite partitions into `buckets` buckets in one commit. Without `where`, new ones follow suit."""
    schema = check_writable(history.current().schema)
    if schema.bucket_mode != "fixed":
        raise InvalidInput("only a table with fixed buckets can be rescaled; this one's 'bucket' is -1.")
    if isinstance(buckets, bool) or not isinstance(buckets, int) or not 0 < buckets < 2**31:
        raise InvalidInput(f"the bucket count must be a positive whole number, not {buckets!r}.")
    predicate = partition_filter(where, schema)
    if where is None:
        alter(history, Alteration(options={"bucket": buckets}))

    def choose(view: View) -> list[Bucket]:
        return [bucket for bucket in buckets_where(view, predicate) if bucket.total_buckets != buckets]

    for _ in range(_ATTEMPTS):
        pay_changelog(history, choose, runner)
        try:
            return _attempt(history, choose, buckets, runner)
        except (CommitConflict, SnapshotExpired):
            continue
    raise CommitConflict(
        f"writers changed the partitions during each of {_ATTEMPTS} attempts to rescale them. "
        "The rows are intact. Pause the writers, or rescale fewer partitions at a time with `where`."
    )


def _attempt(history: History, choose: Callable[[View], list[Bucket]], count: int, runner: Runner) -> Commit:
    started, view = ambient.now_ms(), history.current()
    old: dict[bytes, list[Bucket]] = defaultdict(list)
    for bucket in choose(view):
        old[bucket.partition].append(bucket)
    if not old:
        return Commit(snapshot=view.snapshot)
    if owes_changelog(view, (bucket for group in old.values() for bucket in group)):
        raise CommitConflict("a partition was written to just before it was to be rescaled.")
    removed = [entry for group in old.values() for bucket in group for entry in bucket.entries()]
    target = replace(
        view, schema=replace(view.schema, options=Options(view.schema.options.raw | {"bucket": str(count)}))
    )
    sequence = max(started << TASK_BITS, *(entry.file.max_sequence + 1 for entry in removed))
    staged = runner(
        [partial(_rewrite, Stager(target, sequence, overwrite=True), group) for group in old.values()]
    )
    added = [entry for part in staged for entry in part.data]
    if not view.schema.primary_key:
        files = numbered([entry.file for entry in added], 0)
        added = [replace(entry, file=file) for entry, file in zip(added, files, strict=True)]

    def build(now: View) -> Change:
        if now.buckets(old) != view.buckets(old):
            raise CommitConflict("a partition changed while it was being rescaled.")
        indexes = [index for index in now.indexes() if index.partition in old]
        return Change("OVERWRITE", added=lifted(added, now), removed=removed, indexes_removed=indexes)

    try:
        return commit(history, build, origin=Origin(view.id, started))
    except CommitUnknown:
        raise
    except Exception:
        Staged(data=added).discard(view.files)
        raise


def _rewrite(stager: Stager, buckets: Sequence[Bucket]) -> Staged:
    view = stager.view
    if view.schema.primary_key:
        blocks = (block for bucket in buckets for block in BucketReader(view.files, bucket).records())
    else:
        reader = SplitReader(view, tuple(view.schema.by_name), None)
        blocks = (block for b in buckets for split in splits_of(view, b) for block in reader.stored(split))
    return replace(stager, stored=True)(block for block in blocks if block.num_rows)
