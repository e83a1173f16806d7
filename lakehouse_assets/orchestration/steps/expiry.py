"""What an input has lost to the expiry of rows and partitions, which is no change for readers to follow."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

import msgspec

from lakehouse_assets.common.positions import Seen
from storage_core import Snapshot, Table
from storage_core.engine import definition
from storage_core.engine.versions import changed_data, is_ours, last_row_expiry, snapshots_between, view_of

# On a sensor's run: the inputs' last expiries when it was launched.
EXPIRY_TAG = "lakehouse/expiries"
# On a user's run: overwrite partitions although rows that they were built from have expired.
REPLACE_TAG = "lakehouse/replace_expired"

_LOOK_BACK = 200  # snapshots. Of earlier expiries only the cut-off is taken.


class Expired(msgspec.Struct, frozen=True, array_like=True):
    """An input's expiries, as far as `checked`."""

    checked: Seen = Seen()
    snapshot: int = 0  # The last of them.
    until: float = 0.0  # Partitions that begin before this time may have lost rows.
    versions: tuple[
        str | None, ...
    ] = ()  # The data versions from which only expiry led to that of `checked`.
    # The partitions without a time that an expiry has closed, and its snapshot.
    closed: dict[str, int] = {}


def examine(
    source: Table,
    head: Seen,
    known: Expired | None = None,
    reached: Callable[[int], float | None] = lambda _: None,
    closes: Callable[[int | None], Collection[str]] = lambda _: (),
) -> Expired | None:
    """None if the table has never expired rows and is not set to.

    `reached` gives the end of the last partition that lost rows in a snapshot, if that can be told.
    `closes` gives the partitions without a time that a snapshot closed, or with None, that older ones did.
    """
    if not head.snapshot or (known and known.checked == head):
        return known
    view = view_of(source)
    options = view.schema.options
    age = min((it for it in (options.partition_expiry, options.row_expiry) if it is not None), default=None)
    if age is None and not known and not _last(source, head.snapshot)[0]:
        return None
    if known is None or known.checked.snapshot >= head.snapshot:
        known = Expired()
    start, version, versions = known.checked.snapshot, known.checked.data_version, known.versions
    lowest = max(start + 1, head.snapshot - _LOOK_BACK)
    commits = snapshots_between(source, lowest, head.snapshot)
    found, closed = [(known.snapshot, known.until)], dict(known.closed)
    if (first := commits[0]).id > start + 1:
        version, versions = None, ()
        if start < (last := _last(source, first.id))[0] < first.id:
            found.append(last)
            closed |= dict.fromkeys(closes(None), last[0])
        if age is not None:
            found.append((first.id - 1, (first.time - age).timestamp()))
    for commit in commits:
        snapshot, cutoff = _last(source, commit.id)
        if snapshot == commit.id:
            versions = (*versions, version)
            found.append((snapshot, cutoff if (end := reached(snapshot)) is None else end))
        elif changed_data(commit):
            versions = ()
        if snapshot != commit.id and age is not None and _may_expire(commit):
            found.append((commit.id, (commit.time - age).timestamp()))
        if found[-1][0] == commit.id:
            closed |= dict.fromkeys(closes(commit.id), commit.id)
        version = replace(view, snapshot=commit).data_version()
    return Expired(head, max(at for at, _ in found), max(until for _, until in found), versions, closed)


def between_expiries(source: Table, start: int, end: int) -> Iterator[tuple[int, int]]:
    """The stretches of snapshots from `start` to `end` that hold no expiry. Raises if one is gone."""
    while end > start:
        expiry = _last(source, end)[0]
        if expiry < end:
            yield max(expiry, start), end
        end = expiry - 1


def goes_by(source: Table, columns: Collection[str]) -> bool:
    """Whether one of these columns holds the time by which the table's rows or partitions expire."""
    schema = definition(source)
    options, times = schema.options, list[str | None]()
    if options.row_expiry is not None:
        times.append(options.row_time_field)
    if options.partition_expiry is not None and options.partition_expiry_by != "update-time":
        pattern = options.partition_time_pattern
        times += (
            [it for it in schema.partition_by if f"${it}" in pattern] if pattern else schema.partition_by[:1]
        )
    return any(name in columns for name in times)


def last_expiries(inputs: Mapping[str, tuple[Table, Seen]]) -> str:
    """Text that changes when one of the inputs expires rows."""
    return " ".join(str(_last(table, seen.snapshot)[0]) for _, (table, seen) in sorted(inputs.items()))


def _last(source: Table, snapshot: int) -> tuple[int, float]:
    """The last expiry up to a snapshot, and the time before which it took rows."""
    if not snapshot:
        return 0, 0.0
    expiry, cutoff_ms = last_row_expiry(source, snapshot)
    return expiry, cutoff_ms / 1000


def _may_expire(commit: Snapshot) -> bool:
    """Other engines and earlier releases do not mark an expiry. Java drops rows in its compactions."""
    foreign = not is_ours(commit)
    return commit.delta_records < 0 and (commit.kind == "OVERWRITE" or (foreign and commit.kind == "COMPACT"))
