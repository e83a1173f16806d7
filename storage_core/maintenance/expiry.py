"""Expiring old snapshots, and the files that only they need."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial

from storage_core import ambient
from storage_core.errors import InvalidInput, SnapshotExpired
from storage_core.format.layout import Layout
from storage_core.format.options import Options
from storage_core.format.snapshot import Snapshot, to_millis
from storage_core.history.carried import carried_at
from storage_core.history.consumers import (
    PIN,
    PROGRESS_CONSUMER,
    all_consumers,
    lease_has_ended,
    write_consumer,
)
from storage_core.history.expiry_marker import marker_above, write_marker
from storage_core.history.history import History
from storage_core.history.snapshots import descends
from storage_core.iceberg.cleanup import clean_up
from storage_core.iceberg.publish import move_on
from storage_core.iceberg.versions import CONSUMER as ICEBERG_CONSUMER
from storage_core.maintenance.references import PlannedBranch, References, in_use

_ATTEMPTS = 8


@dataclass(frozen=True, kw_only=True)
class Cleanup:
    """What maintenance deleted, or would in a dry run: the ids of `snapshots`, and other `files` by path."""

    snapshot: Snapshot | None
    snapshots: Sequence[int] = ()
    files: Sequence[str] = ()


def oldest_to_keep(times_ms: Sequence[int], now_ms: int, *, least: int, most: int, age: timedelta) -> int:
    """The index of the first snapshot that stays. A snapshot's age counts from when the next replaced it."""
    young = next((i for i, time in enumerate(times_ms[1:]) if time > now_ms - to_millis(age)), len(times_ms))
    return max(min(young, len(times_ms) - least), len(times_ms) - most, 0)


@dataclass(frozen=True)
class PlannedChanges:
    """For a dry run, what will come before the real one: consumers moved, commits made, tags changed."""

    consumers: Mapping[str, int] = field(default_factory=dict)
    commits: int = 0
    tags: PlannedBranch = field(default_factory=PlannedBranch)


def retention(
    options: Options, retain_last: int | None, older_than: timedelta | None
) -> tuple[int, int, timedelta]:
    """The fewest and the most snapshots to keep, and how long: by the arguments, or else the options."""
    if retain_last is None and older_than is None:
        return options.min_snapshots, options.max_snapshots, options.snapshot_retention
    if retain_last is not None and (type(retain_last) is not int or retain_last < 1):
        raise InvalidInput(f"retain_last must be 1 or more, not {retain_last!r}: the latest always stays.")
    check_age(older_than)
    return retain_last or Options.min_snapshots.given(options) or 1, sys.maxsize, older_than or timedelta(0)


def expire_snapshots(
    history: History,
    retain_last: int | None,
    older_than: timedelta | None,
    *,
    dry_run: bool,
    overrides: Mapping[str, str] | None = None,
    changes: PlannedChanges | None = None,
) -> Cleanup:
    """Expire by the arguments or, if there are none, by the table's options under the `overrides`."""
    assert dry_run or changes is None
    for _ in range(_ATTEMPTS):
        options = Options({**history.current().schema.options.raw, **(overrides or {})})
        kept = retention(options, retain_last, older_than)
        try:
            return _expire(history, options, changes or PlannedChanges(), kept, dry_run=dry_run)
        except SnapshotExpired as error:  # another expiry is ahead of this one
            last = error
    raise last


def check_age(older_than: object) -> None:
    """Refuse an age that is not one."""
    if older_than is not None and not (isinstance(older_than, timedelta) and older_than >= timedelta(0)):
        raise InvalidInput(f"older_than takes a timedelta of zero or more, not {older_than!r}.")


def _expire(
    history: History,
    options: Options,
    changes: PlannedChanges,
    kept: tuple[int, int, timedelta],
    *,
    dry_run: bool,
) -> Cleanup:
    layout, (least, most, age) = history.layout, kept
    snapshots = history.snapshots.all()
    if not snapshots:
        return Cleanup(snapshot=None)
    times = [to_millis(snapshot.time) for snapshot in snapshots]
    times += [max(ambient.now_ms(), times[-1])] * changes.commits
    # A writer's clock that runs ahead must not age the snapshots before its own.
    now = ambient.now_ms() if age else times[-1]
    first_kept = min(
        snapshots[0].id + oldest_to_keep(times, now, least=least, most=most, age=age), snapshots[-1].id
    )
    if not dry_run:
        move_on(history, first_kept)
    view_files, view_holds = clean_up(history, dry_run=dry_run)
    moved = {**changes.consumers, **({ICEBERG_CONSUMER: view_holds} if view_holds else {})}
    held = partial(_held, layout, options, moved)
    carried = carried_at(layout, snapshots[-1])
    first_kept = min(first_kept, carried.carrier or first_kept, held(drop=not dry_run) or first_kept)
    if first_kept <= snapshots[0].id:
        return Cleanup(snapshot=snapshots[-1], files=view_files)
    expired = [snapshot for snapshot in snapshots if snapshot.id < first_kept]
    theirs = _files_of(history, expired)
    if not dry_run:
        # Only the first can be a stray, and only if its successor does not say what it was built on.
        write_marker(layout, snapshots[len(expired)], expired[not descends(snapshots[1], snapshots[0]) :])
        # A pin that is gone by the time it is read has left a consumer, which the second look finds.
        for _ in range(2):
            first_kept = min(first_kept, held(drop=True) or first_kept)
        expired = [snapshot for snapshot in expired if snapshot.id < first_kept]
    needed = in_use(layout, replace(changes.tags, branch=layout.branch, first_kept=first_kept))
    files = sorted(path for name, path in theirs.items() if name not in needed)
    if not dry_run and expired:
        if carried.precious:
            write_consumer(layout, PROGRESS_CONSUMER, carried.carrier)
        history.snapshots.hint("EARLIEST", first_kept)
        # Snapshots go first, and one by one from the oldest. If we die in between, only orphans are left.
        for snapshot_id in layout.numbered("snapshot"):
            if snapshot_id < first_kept:
                layout.store.delete(layout.path("snapshot", snapshot_id))
        layout.store.delete_all(files)
    ids = [snapshot.id for snapshot in expired]
    return Cleanup(snapshot=snapshots[-1], snapshots=ids, files=sorted([*files, *view_files]))


def _files_of(history: History, snapshots: Sequence[Snapshot]) -> dict[str, str]:
    """What these snapshots need. Files that another expiry has reached are left to it, or as orphans."""
    references = References()
    try:
        references.add_line(history, snapshots)
    except SnapshotExpired:
        first_kept = marker_above(history.layout, snapshots[0].id)
        if first_kept is None:
            raise
        references.add_line(history, [snapshot for snapshot in snapshots if snapshot.id >= first_kept.id])
    return references.paths


def _held(layout: Layout, options: Options, moved: Mapping[str, int], *, drop: bool) -> int | None:
    """The oldest snapshot that a consumer or a pin still needs. With `drop`, those that ran out go."""
    stale = set()
    if options.consumer_expiry is not None:
        cutoff = ambient.now_ms() - to_millis(options.consumer_expiry)
        stale = {f.path for f in layout.store.walk(f"{layout.home}/consumer") if f.modified_ms < cutoff}
    held = []
    for name, position in all_consumers(layout).items():
        path = layout.path("consumer", name)
        if name == PROGRESS_CONSUMER:
            continue
        if name in moved:
            held.append(moved[name])
        elif not (lease_has_ended(name) if name.startswith(PIN) else path in stale):
            held.append(max(position, 1))
        elif drop:
            layout.store.delete(path)
    return min(held, default=None)
