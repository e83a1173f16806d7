"""Automatic tags, one for each period, and the retention of tags."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo

from storage_core import ambient
from storage_core.errors import AlreadyExists, SnapshotExpired
from storage_core.format.layout import Layout
from storage_core.format.options import Options
from storage_core.format.snapshot import Snapshot, Tag, from_millis, to_millis
from storage_core.history.carried import UNFINISHED, carried_at, data_version
from storage_core.history.clock import TOLERANCE_MS, corrected_in, store_time_ms
from storage_core.history.history import History
from storage_core.history.tags import create_tag

_HOURS = {"daily": 24, "two-hours": 2, "hourly": 1}


@dataclass(frozen=True, kw_only=True)
class TagChanges:
    """The names of the tags that were created and deleted, or would be in a dry run."""

    snapshot: Snapshot | None
    created: Sequence[str] = ()
    deleted: Sequence[str] = ()


def last_period(moment: datetime, options: Options, zone: ZoneInfo) -> tuple[str, datetime]:
    """The name and the end of the last period, by the wall clock, that was over at a moment."""
    hours, local = _HOURS[options.tag_period], moment.astimezone(zone)
    end = local.replace(hour=local.hour // hours * hours, minute=0, second=0, microsecond=0, fold=0)
    inside = (end.astimezone(UTC) - timedelta(milliseconds=1)).astimezone(zone)
    return inside.replace(hour=inside.hour // hours * hours).strftime(_pattern(options)), end.astimezone(UTC)


def maintain_tags(
    history: History, options: Options, *, dry_run: bool, only_if_due: bool = False
) -> TagChanges:
    """Tag the last period that has ended, and delete the tags that have run out.

    With `only_if_due`, nothing more is looked at once that period is found to have its tag.
    """
    layout, latest, now = history.layout, history.snapshots.latest(), from_millis(ambient.now_ms())
    due = _due(latest, now, options)
    if latest is None or (only_if_due and due is None):
        return TagChanges(snapshot=latest)
    after_fast_clock = corrected_in(latest) >= max(latest.id - 1, 1)  # its compaction may have followed
    if only_if_due and due and not after_fast_clock and layout.store.exists(layout.path("tag", due[0])):
        return TagChanges(snapshot=latest)
    tags, created = history.tags(), []
    automatic = sorted(tag.name for tag in tags if _is_automatic(tag, options))
    premature = [name for name in automatic if due and name > due[0] and _is_premature(layout, name, options)]
    automatic = [name for name in automatic if name not in premature]
    if due and due[0] > max(automatic, default="") and all(tag.name != due[0] for tag in tags):
        with suppress(AlreadyExists, SnapshotExpired):  # another process has made it, or will next time
            if snapshot := _snapshot_for(history, latest, due[1], options):
                if not dry_run:
                    create_tag(history, due[0], snapshot, options.tag_retention, manual=False)
                created.append(due[0])
    surplus = [*automatic, *created][: -options.max_tags] if options.max_tags else []
    outdated = [*surplus, *(tag.name for tag in tags if has_run_out(tag, now))]
    # A writer's clock may be anything, so it deletes nothing on its word alone.
    if only_if_due and outdated and to_millis(now) > store_time_ms(layout) + TOLERANCE_MS:
        outdated = []
    deleted = sorted({*premature, *outdated})
    for name in () if dry_run else deleted:
        layout.store.delete(layout.path("tag", name))
    return TagChanges(snapshot=latest, created=created, deleted=deleted)


def due_snapshot(history: History, options: Options) -> Snapshot | None:
    """What the automatic tag of the last period would name."""
    latest = history.snapshots.latest()
    due = _due(latest, from_millis(ambient.now_ms()), options)
    return _snapshot_for(history, latest, due[1], options) if latest and due else None


def has_run_out(tag: Tag, now: datetime) -> bool:
    """Whether a tag's retention has ended."""
    return tag.created is not None and tag.retention is not None and tag.created + tag.retention <= now


def _is_premature(layout: Layout, name: str, options: Options) -> bool:
    """Whether a fast clock made a tag: its period had not ended when the store got its file."""
    if options.tag_creation == "process-time":
        with suppress(FileNotFoundError):
            written = from_millis(layout.store.modified_ms(layout.path("tag", name)) + TOLERANCE_MS)
            return name > last_period(written, options, options.tag_zone)[0]
    return False


def _due(latest: Snapshot | None, now: datetime, options: Options) -> tuple[str, datetime] | None:
    """The last period that is over, and the time on the policy's clock from which it was."""
    if latest is None or options.tag_creation == "none":
        return None
    if options.tag_creation == "process-time":
        clock, zone = now, options.tag_zone
    elif latest.watermark is not None and 0 <= latest.watermark < to_millis(datetime(9999, 1, 1, tzinfo=UTC)):
        clock, zone = from_millis(latest.watermark), options.watermark_zone
    else:
        return None
    name, end = last_period(clock - options.tag_delay, options, zone)
    return name, end + options.tag_delay


def _snapshot_for(history: History, latest: Snapshot, over: datetime, options: Options) -> Snapshot | None:
    """The table as it stood when the period was over, or as soon after that as it had been loaded."""

    def is_loaded(snapshot: Snapshot) -> bool:
        unfinished = carried_at(history.layout, snapshot).progress(UNFINISHED)
        return not unfinished and data_version(history.layout, snapshot) is not None

    if is_loaded(first := _at_end(history, latest, over, options)):
        return first
    return next(filter(is_loaded, history.snapshots.all(since=first.id)), None) if is_loaded(latest) else None


def _at_end(history: History, latest: Snapshot, over: datetime, options: Options) -> Snapshot:
    if options.tag_creation == "process-time":
        return history.snapshots.as_of(over) or history.snapshots.get(history.snapshots.earliest_id() or 1)
    past = takewhile(lambda s: (s.watermark or 0) >= to_millis(over), history.snapshots.back_from(latest))
    first, *later = reversed(list(past) or [latest])
    return [first, *takewhile(lambda s: s.kind == "COMPACT", later)][-1]  # other engines skip level 0


def _pattern(options: Options) -> str:
    day = "%Y-%m-%d" if options.tag_name_format == "with_dashes" else "%Y%m%d"
    return day if options.tag_period == "daily" else f"{day} %H"


def _is_automatic(tag: Tag, options: Options) -> bool:
    try:
        start = datetime.strptime(tag.name, _pattern(options)).replace(tzinfo=UTC)
    except ValueError:
        return False
    return options.tag_creation != "none" and not tag.manual and start.strftime(_pattern(options)) == tag.name
