"""The format's batch reader. It plans in a process beside the driver, and reads on executors."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa
from pyspark.sql.datasource import DataSourceReader, InputPartition

from lakehouse_assets.common import build
from lakehouse_assets.spark.bin_pack import in_turn, pack_splits
from lakehouse_assets.spark.format.selection import Selection
from lakehouse_assets.spark.frames import RowTask, as_declared
from lakehouse_assets.spark.worker import task_scope
from storage_core.engine.reads import Split, SplitReader, plan_between, plan_view_scan
from storage_core.engine.versions import View, view_as_of, view_at, view_of
from storage_core.errors import InvalidInput, about

# A data source cannot ask how many cores there are.
_TASKS = 64

STARTS = ("after", "afterTag", "since")


class BatchReader(DataSourceReader):
    """It takes no pushed filters: PySpark 4.1 would apply them to the DataFrame's later actions too."""

    def __init__(self, chosen: Selection) -> None:
        options, self._chosen = chosen.options, chosen
        with about(chosen.table.name):
            known = ["columns", "snapshot", "tag", "timestamp", "changes"]
            if chosen.changes:
                options.only([*known, *STARTS], "a read of changes")
            else:
                options.only([*known, "where"], "a read")

    def partitions(self) -> list[InputPartition]:
        chosen = self._chosen
        with about(chosen.table.name), chosen.view.guarded():
            if not chosen.changes:
                scan = plan_view_scan(chosen.view, chosen.columns, chosen.options.text("where"))
                return as_partitions(scan_tasks(scan.reader, scan.splits))
            if (start := start_of(chosen)) is None:
                raise InvalidInput("say where the changes begin: the option after, afterTag or since.")
            return as_partitions(plan_between(chosen.table, start, chosen.view, chosen.columns).tasks)

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        return batches_of(partition, self._chosen)


def start_of(chosen: Selection) -> View | None:
    """The version after which the options ask for changes, if they name one."""
    options, table = chosen.options, chosen.table
    after, tag, since = options.number("after", least=0), options.text("afterTag"), options.text("since")
    if sum(choice is not None for choice in (after, tag, since)) > 1:
        raise InvalidInput("give at most one of the options after, afterTag and since.")
    if since is None:
        version = tag if after is None else after
        return None if version is None else view_at(table, version)
    return view_of(table) if since.lower() == "now" else view_as_of(table, since)


def scan_tasks(reader: SplitReader, splits: Sequence[Split]) -> list[RowTask]:
    if not reader.view.schema.primary_key and reader.view.schema.bucket_mode == "fixed":
        return [partial(reader.read, split) for split in splits]  # a queue's rows keep their order
    return [
        partial(in_turn, [partial(reader.read, s) for s in group]) for group in pack_splits(splits, _TASKS)
    ]


def as_partitions(tasks: Sequence[RowTask]) -> list[InputPartition]:
    share = min(math.ceil(len(tasks) / _TASKS), _TASKS) or 1
    return [InputPartition(tasks[at : at + share]) for at in range(0, len(tasks), share)]


def batches_of(partition: InputPartition | None, chosen: Selection) -> Iterator[pa.RecordBatch]:
    build.require(*chosen.driver)
    # If there are no partitions, Spark asks for None, or in 4.3 for one that holds None.
    tasks = partition.value if partition else None
    with task_scope():
        for rows in in_turn(tasks or ()):
            yield from as_declared(rows, chosen.schema)
