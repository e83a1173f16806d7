"""Sharing the parts of a read among tasks."""

import heapq
import math
from collections.abc import Iterator, Sequence

import pyarrow as pa

from lakehouse_assets.spark.frames import RowTask
from storage_core.engine.reads import Split

# Below the first size, starting a task costs more than sharing the work saves.
_MIN_TASK_BYTES = 4 * 2**20
_MAX_TASK_BYTES = 128 * 2**20
_OPEN_COST_BYTES = 64 * 2**10


def pack_splits(splits: Sequence[Split], cores: int) -> list[list[Split]]:
    """Splits in groups of like size: enough to fill the cores, and none tiny. A split is never cut."""
    weights = [split.size + _OPEN_COST_BYTES * len(split.files) for split in splits]
    total = sum(weights)
    wanted = max(min(cores, total // _MIN_TASK_BYTES), math.ceil(total / _MAX_TASK_BYTES))
    groups: list[list[Split]] = [[] for _ in range(min(wanted, len(splits)))]
    lightest = [(0, number) for number in range(len(groups))]
    for weight, split in sorted(zip(weights, splits, strict=True), key=lambda pair: -pair[0]):
        load, number = lightest[0]
        groups[number].append(split)
        heapq.heapreplace(lightest, (load + weight, number))
    return groups


def in_turn(tasks: Sequence[RowTask]) -> Iterator[pa.Table | pa.RecordBatch]:
    """What the tasks yield, one after the other."""
    for task in tasks:
        yield from task()
