"""Logging at intervals during a long step, so that sensors can tell a busy run from a dead one."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from logging import Logger

EVERY = timedelta(seconds=30)


@contextmanager
def logging_progress(log: Logger, doing: str) -> Iterator[None]:
    """Log progress regularly. Sensors take a run that has stopped logging for dead."""
    done, started = threading.Event(), time.monotonic()

    def report() -> None:
        while not done.wait(EVERY.total_seconds()):
            log.info("%s: %d s so far%s", doing, time.monotonic() - started, _spark_progress())

    threading.Thread(target=report, name="lakehouse-progress", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _spark_progress() -> str:
    """The step may be importing Spark, starting it or losing it just now, and reports that itself."""
    context = getattr(
        getattr(sys.modules.get("pyspark"), "SparkContext", None), "_active_spark_context", None
    )
    stages = []
    if context is not None:
        with suppress(Exception):
            tracker = context.statusTracker()
            stages = [info for stage in tracker.getActiveStageIds() if (info := tracker.getStageInfo(stage))]
    return "".join(
        f"; Spark stage {s.stageId} has done {s.numCompletedTasks} of {s.numTasks} tasks" for s in stages
    )
