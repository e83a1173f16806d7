"""Spark's errors as ours."""

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from storage_core import InvalidInput, LakehouseError, NotFound, Unavailable, Unsupported

_CONDITION = re.compile(r"\[([A-Z][A-Z0-9_.]+)\] ((?:(?!\n\tat ).){1,2000}?)\s*SQLSTATE: (\w{5})", re.DOTALL)
# By the class of the SQLSTATE: cardinality, data, constraints, syntax and names, raise_error, features.
_KINDS: dict[str, type[LakehouseError]] = {
    **dict.fromkeys(("21", "22", "23", "42", "P0"), InvalidInput),
    "0A": Unsupported,
}
_OUR_NAMES = re.compile(r"`?_pyspark_(?:connect_temp_view_)?\w+`?\.?")


@contextmanager
def reported() -> Iterator[None]:
    """Raise Spark's errors as ours, without importing Spark if nothing else has."""
    try:
        yield
    except LakehouseError:
        raise
    except Exception as failure:
        if "pyspark" in sys.modules and (error := as_lakehouse_error(failure)):
            raise error from None
        raise


@contextmanager
def unlogged() -> Iterator[None]:
    """Keep PySpark from logging this thread's errors with their stacks, where an error is only an answer."""
    from pyspark.logger import PySparkLogger

    logger, thread = PySparkLogger.getLogger("SQLQueryContextLogger"), threading.get_ident()

    def of_another_thread(_: object) -> bool:
        return threading.get_ident() != thread

    logger.addFilter(of_another_thread)
    try:
        yield
    finally:
        logger.removeFilter(of_another_thread)


def as_lakehouse_error(failure: Exception) -> LakehouseError | None:
    """Our error for one of Spark's: its message, without the plan and the stack."""
    from pyspark.errors import AnalysisException

    from lakehouse_assets.spark.failures import is_spark_failure, recover

    if not is_spark_failure(failure):
        return None
    if own := recover(failure):
        return own
    text = str(failure)
    for name, message, state in _CONDITION.findall(text):
        if kind := NotFound if name.endswith("NOT_FOUND") and state[:2] == "42" else _KINDS.get(state[:2]):
            code = "" if name == "USER_RAISED_EXCEPTION" else f" [{name}]"
            return kind(" ".join(_OUR_NAMES.sub("", message).split()) + code)
    first = text.strip().partition("\n\tat ")[0].partition(";\n")[0][:2000]
    return (
        InvalidInput(first)
        if isinstance(failure, AnalysisException)
        else Unavailable(f"Spark failed: {first}")
    )
