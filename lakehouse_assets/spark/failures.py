"""Carrying a `LakehouseError` from an executor to the driver, where Spark delivers only traceback text."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException

from lakehouse_assets.common.build import UNFIT
from storage_core.errors import LakehouseError, Unavailable

_LABEL = re.compile(r"\[lakehouse-error ([A-Za-z0-9+/=]+)\]")
_CHOOSE_PYTHON = "Name the executors' Python with spark.pyspark.python, or with PYSPARK_PYTHON on the driver."
# What a failure may say of the executors' set-up, and what to make of it.
_SET_UP = {
    rf"RuntimeError: ({UNFIT}.*)": r"\1",
    r"No module named '(lakehouse_assets|storage_core)(\.common(\.build)?)?'": (
        "Spark's executors cannot import lakehouse-assets. Install the driver's version of it in their "
        "Python, or set spark.lakehouse.ship=true before Spark starts."
    ),
    r"No module named '([\w.]+)'": (
        rf"Spark's executors cannot import \1. Install it in their Python, or send it with addPyFile. "
        f"{_CHOOSE_PYTHON}"
    ),
    r"Python in worker has different version\D*([\d.]*\d) than that in driver\D*([\d.]*\d)": (
        rf"Spark's executors run Python \1, but the driver runs Python \2. {_CHOOSE_PYTHON}"
    ),
    r"Class org\.apache\.hadoop\.fs\.s3a\.S3AFileSystem not found": (
        "Spark has no hadoop-aws to read s3a:// with. Put it on the class path of the driver and the "
        "executors, or, if spark.lakehouse.hadoop-aws is what asked for it, turn that off."
    ),
    r'Cannot run program "([^"]*)"': rf"Spark's executors cannot run \1. {_CHOOSE_PYTHON}",
}


@contextmanager
def labelled() -> Iterator[None]:
    """On an executor: mark an escaping `LakehouseError`, so that `recover` can rebuild it."""
    try:
        yield
    except LakehouseError as error:
        label = json.dumps([[_name(kind) for kind in type(error).__mro__], str(error)])
        error.add_note(f"[lakehouse-error {base64.b64encode(label.encode()).decode()}]")
        raise


def is_spark_failure(failure: BaseException) -> bool:
    """Whether Spark raised this, or the connection to its JVM did."""
    return isinstance(failure, PySparkException | Py4JError)


def recover(failure: BaseException) -> LakehouseError | None:
    """On the driver: the `LakehouseError` behind a failed Spark job, if there is one."""
    if not is_spark_failure(failure):
        return None
    text = str(failure)
    if labels := _LABEL.findall(text):
        names, message = json.loads(base64.b64decode(labels[-1]))
        # Only classes that are already loaded qualify: nothing is imported or unpickled on a text's word.
        known = {_name(kind): kind for kind in _family(LakehouseError)}
        kind = next((known[name] for name in names if name in known), LakehouseError)
        error = kind.__new__(kind)
        error.args = (message,)
        return error
    for sign, message in _SET_UP.items():
        if found := re.search(sign, text):
            return Unavailable(found.expand(message))
    return None


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _family(kind: type[LakehouseError]) -> Iterator[type[LakehouseError]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)
