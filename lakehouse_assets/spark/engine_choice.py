"""Where a piece of work runs: on Spark, or as the same tasks on this process's threads."""

from typing import Literal

from storage_core.errors import InvalidInput

Engine = Literal["spark", "threads", "auto"]

# Threads get through about this much in the time that a JVM needs to start and run its first job.
AUTO_BYTES = 256 * 2**20


def choose_engine(engine: str, size_bytes: int) -> Literal["spark", "threads"]:
    """Resolve an `engine` setting for work that reads `size_bytes` of files."""
    if engine == "spark" or (engine == "auto" and size_bytes >= AUTO_BYTES):
        return "spark"
    if engine in ("threads", "auto"):
        return "threads"
    raise InvalidInput(f"There is no engine {engine!r}. Use 'spark', 'threads' or 'auto'.")
