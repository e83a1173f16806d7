"""The Table: its upkeep, and the parts that it inherits."""

from datetime import timedelta
from functools import partial

from storage_core.compact import compaction
from storage_core.compact.reshred import plan_reshredding
from storage_core.datafiles.variant_files import wishes
from storage_core.history.commit import Commit, summed
from storage_core.history.snapshots import LostSnapshot
from storage_core.history.view import View
from storage_core.iceberg.publish import publish_version
from storage_core.lsm.bucket import Bucket
from storage_core.maintenance import (
    deletion,
    expiry,
    hash_indexes,
    orphans,
    partitions,
    tag_policy,
    verification,
)
from storage_core.read.scan import buckets_where, partition_filter
from storage_core.table.base import changing, named
from storage_core.table.buffering import Buffering
from storage_core.table.reading import Reading
from storage_core.table.showing import Showing
from storage_core.table.versions import Versions
from storage_core.table.writing import Writing
from storage_core.tasks import Runner, on_threads
from storage_core.write.rescale import rescale
from storage_core.write.widen import finish_widening


class Table(Reading, Writing, Buffering, Versions, Showing):
    """A table, from `Catalog.table` or `Catalog.create_table`. It follows the latest snapshot and schema.

    It is picklable, and safe to use from many threads and processes at once. A `runner` spreads heavy work
    over other machines; by default it runs on this process's threads.
    """

    @changing
    def compact(
        self,
        *,
        full: bool = False,
        where: str | None = None,
        runner: Runner | None = None,
        dry_run: bool = False,
    ) -> Commit:
        """Merge the files of buckets that are due, or with `full` of all. `where` chooses partitions.

        What is rewritten is shredded anew, and a `full` compaction ends with a `reshred` of the rest.
        It also builds damaged hash indexes again.
        """
        choose = partial(_buckets, where)
        if dry_run:
            view = self._history.current()
            tasks = compaction.plan_compaction(view, choose(view), full=full)
            return compaction.dry_run(view, [*tasks, *(plan_reshredding(view, choose(view)) if full else ())])
        finish_widening(self._history, runner or on_threads)
        if full:
            hash_indexes.rebuild_damaged(self._history)
        done = compaction.compact(self._history, choose, full=full, runner=runner or on_threads)
        schema = self._history.schemas.last_seen
        if full and schema and wishes(self._history.layout, schema):
            return summed(done, self.reshred(where=where, runner=runner))
        return done

    @changing
    def reshred(
        self, *, where: str | None = None, runner: Runner | None = None, dry_run: bool = False
    ) -> Commit:
        """Rewrite the files whose variants are not shredded as the options, and recorded reads, now ask."""
        if dry_run:
            view = self._history.current()
            return compaction.dry_run(view, plan_reshredding(view, _buckets(where, view)))
        return compaction.reshred(self._history, partial(_buckets, where), runner or on_threads)

    @changing
    def rescale(self, buckets: int, *, where: str | None = None, runner: Runner | None = None) -> Commit:
        """Give the table, or the partitions that `where` chooses, another number of fixed buckets."""
        return rescale(self._history, buckets, where, runner or on_threads)

    @named
    def expire_snapshots(
        self, *, retain_last: int | None = None, older_than: timedelta | None = None, dry_run: bool = False
    ) -> expiry.Cleanup:
        """Delete old snapshots and the files that nothing else needs.

        A snapshot goes once it is outside the last `retain_last` and was replaced more than `older_than` ago.
        With neither, the table's `snapshot.*` options decide. Tags, branches, consumers and pins hold.
        """
        return expiry.expire_snapshots(self._history, retain_last, older_than, dry_run=dry_run)

    @named
    def remove_orphan_files(
        self, *, older_than: timedelta | None = None, dry_run: bool = False
    ) -> expiry.Cleanup:
        """Delete files that nothing refers to and that are older than `older_than`, by default 3 days."""
        return orphans.remove_orphan_files(self._history, older_than, dry_run=dry_run)

    @changing
    def maintain_tags(self, *, dry_run: bool = False) -> tag_policy.TagChanges:
        """Create the automatic tag that is due by the `tag.*` options, and delete tags that have run out."""
        return tag_policy.maintain_tags(
            self._history, self._history.current().schema.options, dry_run=dry_run
        )

    @changing
    def expire_partitions(self, *, dry_run: bool = False) -> Commit:
        """Drop the partitions that are older than the option `partition.expiration-time`, if it is set."""
        return partitions.expire_partitions(self._history, dry_run=dry_run)

    @changing
    def expire_rows(self, *, runner: Runner | None = None, dry_run: bool = False) -> Commit:
        """Delete the rows that are older than the option `record-level.expire-time`, if it is set."""
        return deletion.expire_rows(self._history, runner or on_threads, dry_run=dry_run)

    @named
    def verify(
        self, *, snapshot: int | None = None, tag: str | None = None, runner: Runner | None = None
    ) -> verification.Verification:
        """Read every file of a snapshot, by default the latest, and report whatever is not as recorded."""
        try:
            view = self._history.at(snapshot=snapshot, tag=tag)
        except LostSnapshot as lost:
            return verification.Verification(snapshot=lost.kept, problems=[str(lost)])
        return verification.verify(view, runner or on_threads)

    @named
    def to_iceberg(
        self, snapshot: int | None = None, tag: str | None = None, *, runner: Runner | None = None
    ) -> str:
        """Publish a version, by default the latest, as an Iceberg table. Returns the path of its metadata."""
        return publish_version(self._history, snapshot, tag, runner or on_threads).path

    @named
    def mark_done(self, where: str) -> list[str]:
        """Put a _SUCCESS file in each partition that `where` chooses, for schedulers that wait for one."""
        return partitions.mark_done(self._history.current(), where)


def _buckets(where: str | None, view: View) -> list[Bucket]:
    return buckets_where(view, partition_filter(where, view.schema))
