"""Which partitions a sensor looks after, and how they are gathered into runs. No I/O on tables."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from itertools import product
from typing import Any

import dagster as dg
import msgspec

from lakehouse_assets.orchestration.partitions import dimensions
from lakehouse_assets.orchestration.steps.ledger import Write

ALL = timedelta.max  # as a reach

# More would only wait in Dagster's queue, which the next tick fills again.
_RUNS_PER_TICK = 25


def recent(
    definition: dg.PartitionsDefinition[Any],
    reach: timedelta | None,
    instance: dg.DagsterInstance,
    now: float,
) -> list[list[str]]:
    """The keys of each dimension.

    Of time, the last partition and those within `reach` of its end, or of `now` while it has not ended.
    """
    axes = []
    for part in dimensions(definition).values():
        if not isinstance(part, dg.TimeWindowPartitionsDefinition):
            axes.append(list(part.get_partition_keys(dynamic_partitions_store=instance)))
        elif (last := part.get_last_partition_window()) and (first := part.get_first_partition_window()):
            since = last.start.timestamp()
            if reach is not None:
                since = min(since, min(last.end.timestamp(), now) - reach.total_seconds())
            ends = (max(since, first.start.timestamp()), last.start.timestamp())
            span = dg.PartitionKeyRange(*map(part.get_partition_key_for_timestamp, ends))
            axes.append(list(part.get_partition_keys_in_range(span)))
        else:
            axes.append([])
    return axes


def cells(axes: Sequence[Sequence[str]]) -> list[str]:
    return ["|".join(parts) for parts in product(*axes)]


class Queue(msgspec.Struct, omit_defaults=True):
    """Takes due partitions in turn, so that one that always fails, or is always due, starves no other."""

    # Those launched and not written since, longest waiting first, each with a checksum of its last write.
    tried: dict[str, int] = {}

    def forget_written(self, due: Collection[str], written: Mapping[str, Write]) -> None:
        self.tried = {
            k: mark for k, mark in self.tried.items() if k in due and mark == _checksum(written.get(k))
        }

    def take(
        self,
        axes: Sequence[Sequence[str]],
        due: Collection[str],
        written: Mapping[str, Write],
        limit: int | None,
    ) -> list[list[str]]:
        """The partitions of each run to launch: all new work, and one retry, halved to isolate a bad one."""
        age = {key: place for place, key in enumerate(written)}
        new = (key for key in cells(axes) if key in due and key not in self.tried)
        fresh, runs = dict.fromkeys(sorted(new, key=lambda key: age.get(key, -1))), list[list[str]]()
        while fresh and len(runs) < _RUNS_PER_TICK:
            runs.append(block(axes, fresh, next(iter(fresh)), limit))
            for key in runs[-1]:
                del fresh[key]
        if self.tried:
            half = max(len(self.tried) // 2, 1)
            runs.append(block(axes, self.tried, next(iter(self.tried)), min(half, limit or half)))
        for key in (key for keys in runs for key in keys):
            self.tried.pop(key, None)
            self.tried[key] = _checksum(written.get(key))
        return runs


def _checksum(write: Write | None) -> int:
    return zlib.crc32(msgspec.json.encode((write.inputs, write.code))) if write else 0


def block(axes: Sequence[Sequence[str]], due: Collection[str], seed: str, limit: int | None) -> list[str]:
    """A range of due partitions around `seed`, first to last. A run can only cover a range."""
    parts = seed.split("|") if len(axes) > 1 else [seed]
    bounds = [[axis.index(part), axis.index(part) + 1] for axis, part in zip(axes, parts, strict=True)]
    chosen = [seed]
    for bound, (side, step) in product(bounds, [(0, -1), (1, 1)]):
        while bound[0] + min(step, 0) >= 0:
            bound[side] += step
            wider = cells([axis[low:high] for axis, (low, high) in zip(axes, bounds, strict=True)])
            if (
                len(wider) == len(chosen)
                or len(wider) > (limit or len(wider))
                or any(k not in due for k in wider)
            ):
                bound[side] -= step
                break
            chosen = wider
    return chosen
