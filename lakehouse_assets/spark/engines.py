"""Who runs a plan's tasks: Spark's executors, or this process's threads."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from lakehouse_assets.common import fields
from storage_core.errors import Unavailable
from storage_core.tasks import Runner, on_threads

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

Used = Literal["spark", "threads"]
Sessions = Callable[[], "SparkSession"]

# Threads get through about this much in the time that a JVM needs to start and run its first job.
AUTO_BYTES = 256 * 2**20


def choose(engine: str, *, large: bool, spark: Sessions | None, doing: str) -> tuple[Used, Runner]:
    """The engine for some work, and its runner. `spark` is called only if Spark is chosen.

    "spark" starts a local session if none is offered. "auto" takes Spark for `large` work if one is offered,
    and stays on threads if that fails for want of Java.
    """
    if fields.engine(doing, engine) == "threads" or (engine == "auto" and not (large and spark)):
        return "threads", on_threads

    from lakehouse_assets.spark.runner import spark_runner
    from lakehouse_assets.spark.session import has_java, local_session

    try:
        session = (spark or local_session)()
    except Unavailable:
        if engine == "spark" or has_java():
            raise
        return "threads", on_threads
    return "spark", spark_runner(session, description=doing)


def by_size(
    engine: str, spark: Sessions | None, threads: Runner = on_threads
) -> Callable[[int, str], tuple[Used, Runner]]:
    """`choose` for work whose size is known only later. The result takes its bytes and its description."""

    def chosen(size: int, doing: str) -> tuple[Used, Runner]:
        used, runner = choose(engine, large=size >= AUTO_BYTES, spark=spark, doing=doing)
        return used, runner if used == "spark" else threads

    return chosen
