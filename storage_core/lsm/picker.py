"""Choosing what to compact in one bucket. Pure functions of metadata."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from storage_core.blob.row_ids import follows
from storage_core.format.entries import DataFile
from storage_core.format.options import Options
from storage_core.format.schema import TableSchema
from storage_core.lsm.bucket import Bucket, Run, in_write_order, sorted_runs
from storage_core.lsm.writer import is_small, target_size
from storage_core.merge.engines import engine_for
from storage_core.merge.retractions import remembers_retractions

_MANY_WRITES = 100
_TINY_SHARE = 512  # of a full file


@dataclass(frozen=True)
class Pick:
    """Files to merge into one run at `level`. `whole` says that no older data lies beneath them.

    `lowered` are older files that leave level 0 unread, each with its new level, to make room for that run.
    """

    files: tuple[DataFile, ...]
    level: int
    whole: bool
    lowered: tuple[tuple[DataFile, int], ...] = ()


def top_level(bucket: Bucket, options: Options) -> int:
    """The level of the oldest data."""
    return max((options.num_levels or options.run_trigger + 1) - 1, *(file.level for file in bucket.files), 1)


def sheds_retractions(file: DataFile, level: int, schema: TableSchema) -> bool:
    """Whether a merge into the oldest data, at this level, would drop or blank some of a file's records."""
    return bool(file.retractions) and not (file.level == level and remembers_retractions(schema))


def pick(bucket: Bucket, schema: TableSchema, *, full: bool) -> Pick | None:
    """Paimon's universal compaction. A table that looks up always empties level 0."""
    runs = sorted_runs(bucket.files, schema)
    levels = [run[0].level for run in runs]
    top = top_level(bucket, schema.options)
    if full:
        sheds = any(sheds_retractions(file, top, schema) for file in bucket.files)
        settled = levels == [top] and not bucket.vectors and not sheds
        count = 0 if settled else len(runs)
    else:
        sizes = [sum(file.size for file in run) for run in runs]
        forced = levels.count(0) if schema.options.looks_up else 0
        due = _runs_to_merge(sizes, schema.options)
        count = _with_tiny(sizes, due, schema) if due else forced and _grown(sizes, forced, schema.options)
    if not count:
        return None
    retractions = any(file.retractions for file in bucket.files)
    if not schema.options.looks_up and not engine_for(schema).associative(retractions=retractions):
        count = len(runs)  # merging only the newest runs would change the rows
    levels = _lowered(runs, count, top, schema.options)
    while count < len(runs) and levels[count] <= 1:  # the output must fit between level 0 and the next run
        count += 1
    whole = count == len(runs)
    left = zip(runs[count:], levels[count:], strict=True)
    return Pick(
        tuple(file for run in runs[:count] for file in run),
        top if whole else levels[count] - 1,
        whole,
        tuple((file, level) for run, level in left for file in run if file.level != level),
    )


def _lowered(runs: Sequence[Run], count: int, top: int, options: Options) -> list[int]:
    """The runs' levels once those in level 0 that are not among the `count` newest have sunk as they can.

    Paimon merges those too, so that a few small writes rewrite the whole of a large first one.
    """
    levels, free = [run[0].level for run in runs], top
    if options.looks_up or options.changelog_producer == "full-compaction":  # levels say what is yet to do
        return levels
    for index in reversed(range(count, len(runs))):
        if not levels[index]:
            if free <= 1 or any(file.retractions != 0 for file in runs[index]):
                break
            levels[index] = free
        free = levels[index] - 1
    return levels


def _runs_to_merge(sizes: Sequence[int], options: Options) -> int:
    """How many of the runs, given newest first, are due to be merged."""
    trigger = options.run_trigger
    if len(sizes) < max(trigger, 2):
        return 0
    if sum(sizes[:-1]) * 100 > options.max_amplification * sizes[-1]:
        return len(sizes)
    if (count := _grown(sizes, 1, options)) > 1:
        return count
    if len(sizes) == trigger:
        return 0
    return _grown(sizes, _spaced(sizes[:-1], len(sizes) - trigger + 1, trigger), options)


def _spaced(newer: Sequence[int], count: int, trigger: int) -> int:
    """Take in more of the runs above the oldest, so that their sizes stay a constant factor apart.

    Paimon waits until two are equal. After many small writes, each then rewrites the same growing run, and a
    byte is written hundreds of times. Before that its rule rewrites less, and stands.
    """
    writes = sum(newer) / max(newer[0], 1)
    factor = writes ** (1 / trigger) if writes >= _MANY_WRITES else 0
    while count < len(newer) and newer[count] <= factor * sum(newer[:count]):
        count += 1
    return count


def _with_tiny(sizes: Sequence[int], count: int, schema: TableSchema) -> int:
    """Take in more runs, but the oldest, while that costs less than a commit.

    Paimon would leave the bucket at its trigger, so that nearly every small write compacts.
    """
    while count < len(sizes) - 1 and sum(sizes[: count + 1]) <= target_size(schema) // _TINY_SHARE:
        count += 1
    return count


def _grown(sizes: Sequence[int], count: int, options: Options) -> int:
    while count < len(sizes) and sizes[count] * 100 <= sum(sizes[:count]) * (100 + options.size_ratio):
        count += 1
    return count


def pick_small_files(bucket: Bucket, schema: TableSchema, *, full: bool) -> list[tuple[DataFile, ...]]:
    """Stretches of a keyless table's files to join. Only neighbours join, so that rows keep their order."""
    files = in_write_order(bucket.files)
    if full and schema.options.clustering_columns:
        clustered = len({file.name.rpartition("-")[0] for file in files}) == 1 and files[0].source
        return [] if clustered and not bucket.vectors else [tuple(files)]
    stretches = []
    for wanted, group in groupby(files, key=lambda f: is_small(f, schema) or f.name in bucket.vectors):
        stretch = tuple(group)
        if not wanted:
            continue
        if full:
            due = len(stretch) > 1 or stretch[0].name in bucket.vectors
        else:
            stretch = _without_large_head(stretch)
            due = len(stretch) >= schema.options.min_file_count
        for part in _by_row_ids(stretch) if due else ():
            stretches += _in_bins(part, target_size(schema), bucket)
    return stretches


def _by_row_ids(files: Sequence[DataFile]) -> list[list[DataFile]]:
    """Where rows have ids, only files with consecutive ones can be joined."""
    parts = [[files[0]]]
    for earlier, later in pairwise(files):
        if later.first_row_id is not None and not follows(earlier, later):
            parts.append([])
        parts[-1].append(later)
    return parts


def _in_bins(files: Sequence[DataFile], size: int, bucket: Bucket) -> list[tuple[DataFile, ...]]:
    bins: list[list[DataFile]] = [[]]
    room = size
    for file in files:
        if room <= 0:
            bins, room = [*bins, []], size
        bins[-1].append(file)
        room -= file.size
    return [tuple(group) for group in bins if len(group) > 1 or group[0].name in bucket.vectors]


def _without_large_head(files: tuple[DataFile, ...]) -> tuple[DataFile, ...]:
    """Leave a file alone while it outweighs all after it: each row is then rewritten only a few times."""
    start, rest = 0, sum(file.size for file in files)
    while start < len(files) - 1 and files[start].size > (rest := rest - files[start].size):
        start += 1
    return files[start:]
