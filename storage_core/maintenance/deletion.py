"""Deleting rows by rewriting the files that hold them, which means the same under every merge engine."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from storage_core import ambient
from storage_core.compact.compaction import commit_results, owes_changelog, pay_changelog
from storage_core.compact.task import Rewritten, vectors_after
from storage_core.errors import CommitConflict, SnapshotExpired
from storage_core.expr.filters import (
    Group,
    Term,
    Where,
    bind,
)
from storage_core.expr.predicate import Predicate, passes
from storage_core.format.entries import DataFile, numbered
from storage_core.format.schema import SEQUENCE, TableSchema
from storage_core.format.snapshot import from_millis, to_millis
from storage_core.history.commit import Change, Commit, Origin, summed
from storage_core.history.features import check_writable
from storage_core.history.history import History
from storage_core.history.view import View
from storage_core.lsm.bucket import Bucket
from storage_core.lsm.picker import top_level
from storage_core.lsm.reader import BucketReader, constant
from storage_core.lsm.writer import RunWriter
from storage_core.merge.engine import kinds_of, retracts
from storage_core.read.scan import buckets_where, splits_of
from storage_core.read.splits import SplitReader
from storage_core.tasks import Runner
from storage_core.types.arrays import mask_of
from storage_core.types.datatypes import TIMESTAMPS

_ATTEMPTS = 4


def expire_rows(
    history: History, runner: Runner, *, dry_run: bool, dropped: Collection[bytes] = ()
) -> Commit:
    """Delete the rows older than the table's 'record-level.expire-time'. A row with no time stays.

    For a dry run, `dropped` are the partitions that will be gone by then.
    """
    view = history.current()
    options = check_writable(view.schema).options
    if options.row_expiry is None or options.row_time_field is None:
        return Commit(snapshot=view.snapshot)
    cutoff_ms = ambient.now_ms() - to_millis(options.row_expiry)
    where = _older_than(view.schema, options.row_time_field, cutoff_ms)
    total = Commit(snapshot=view.snapshot)
    for _ in range(_ATTEMPTS):
        try:
            done, outdated = _delete(history, where, cutoff_ms, runner, dropped, dry_run=dry_run)
        except SnapshotExpired:
            continue
        total = summed(total, done)
        if not outdated:
            return total
    raise CommitConflict(
        f"writers changed some buckets during each of {_ATTEMPTS} attempts to expire their rows; "
        f"{total.rows} rows of other buckets were deleted. Run it again when the table is quieter."
    )


def _older_than(schema: TableSchema, name: str, cutoff_ms: int) -> Where:
    kind = schema.field(name).type.kind
    if kind in TIMESTAMPS:
        moment = from_millis(cutoff_ms)
        return Term(name, "<", moment if kind == "TIMESTAMP_LTZ" else moment.replace(tzinfo=None))
    # As in Java, a number of 13 digits or more is milliseconds, and a smaller one seconds.
    in_millis = Group(True, (Term(name, ">=", 10**12), Term(name, "<", cutoff_ms)))
    return Group(False, (Term(name, "<", cutoff_ms // 1000), in_millis))


def _delete(
    history: History,
    where: Where,
    cutoff_ms: int,
    runner: Runner,
    dropped: Collection[bytes],
    *,
    dry_run: bool,
) -> tuple[Commit, bool]:
    def choose(view: View) -> list[Bucket]:
        predicate = bind(where, view.schema)
        kept = (b for b in buckets_where(view, predicate) if b.partition not in dropped)
        return [b for b in kept if any(splits_of(view, b, predicate))]

    if not dry_run:
        pay_changelog(history, choose, runner)
    started, view = ambient.now_ms(), history.current()
    predicate = bind(where, view.schema)
    chosen = choose(view)
    ready = [bucket for bucket in chosen if dry_run or not owes_changelog(view, [bucket])]
    tasks = [_Delete(view, bucket, predicate, dry_run) for bucket in ready]
    results = [result for result in (runner(tasks) if tasks else []) if result[1]]
    refused: list[Rewritten] = []
    if dry_run:
        removed = [entry for result, _ in results for entry in result.bucket.entries(result.removed)]
        done = Change("OVERWRITE", removed=removed).summary(view.snapshot, committed=False)
    else:
        done, refused = commit_results(
            history, view, [r for r, _ in results], Origin(view.id, started), expiry_cutoff_ms=cutoff_ms
        )
    deleted = sum(rows for result, rows in results if result not in refused)
    return replace(done, rows=deleted), bool(refused) or len(ready) < len(chosen)


@dataclass(frozen=True)
class _Delete:
    """Rewrites the splits of one bucket that hold rows to delete, and counts those rows."""

    view: View
    bucket: Bucket
    predicate: Predicate
    dry_run: bool

    def __call__(self) -> tuple[Rewritten, int]:
        view, bucket, schema = self.view, self.bucket, self.view.schema
        finder = SplitReader(view, tuple(self.predicate.columns), self.predicate)
        counts = {s: sum(map(len, finder.read(s))) for s in splits_of(view, bucket, self.predicate)}
        hit = [split for split, count in counts.items() if count]
        # With a key the bucket becomes one run, so that no older record of a deleted row comes back.
        removed = bucket.files if hit and schema.primary_key else [f for split in hit for f in split.files]
        if self.dry_run or not hit:
            return Rewritten(bucket, removed, []), sum(counts.values())
        reader = BucketReader(view.files, bucket)
        with view.guarded():
            added = self._one_run(reader) if schema.primary_key else self._each_file(reader, removed)
            vectors = vectors_after(reader, {file.name for file in removed}, {})
        return Rewritten(bucket, removed, added, vectors=vectors), sum(counts.values())

    def _one_run(self, reader: BucketReader) -> list[DataFile]:
        schema = self.view.schema
        level, sequence = (
            top_level(self.bucket, schema.options),
            max(f.max_sequence for f in self.bucket.files),
        )
        with RunWriter(self.view.files, self.bucket.place, level=level, compacting=True) as writer:
            for block in reader.records():
                gone = mask_of(passes(self.predicate, block))
                if not self.predicate.columns <= set(schema.options.sequence_field):
                    gone = gone & ~retracts(kinds_of(block))  # a tombstone tells no other time
                records = block.filter(~gone)
                writer.write(records.append_column(SEQUENCE, constant(sequence, len(records), np.int64)))
        return writer.written

    def _each_file(self, reader: BucketReader, files: Sequence[DataFile]) -> list[DataFile]:
        added: list[DataFile] = []
        with RunWriter(self.view.files, self.bucket.place, compacting=True) as writer:
            for file in files:
                for rows in reader.blocks(file, list(self.view.schema.by_name)):
                    writer.write(self._survivors(rows))
                writer.end_file()
                added += numbered(writer.written[len(added) :], file.min_sequence)
        return added

    def _survivors(self, rows: pa.Table) -> pa.Table:
        return rows.filter(pc.invert(passes(self.predicate, rows)))
