"""What surrounds our code in an executor's Python worker."""

import gc
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import pyarrow as pa
from pyspark import cloudpickle
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from lakehouse_assets.common import build
from lakehouse_assets.spark.failures import labelled
from lakehouse_assets.spark.package_archive import ship

Step = Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]

_SPARKS_ARCHIVES = re.compile(r"/(pyspark\.zip|(py4j|lakehouse-assets)-[^/]*\.zip|spark-core[^/]*\.jar)")


def map_in_arrow(df: DataFrame, step: Step, schema: StructType | str) -> DataFrame:
    """`df.mapInArrow` for a step that uses our code. It runs in `task_scope`, on executors that are fit to.

    The step is unpickled only after that check, since another version may lack the classes that it holds.
    """
    ship(df.sparkSession)
    driver, packed = tuple(build.here()), cloudpickle.dumps(step)  # type: ignore[no-untyped-call]

    def checked(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from lakehouse_assets.common.build import require

        require(*driver)
        from lakehouse_assets.spark.worker import task_scope  # noqa: PLW0406 - only once it is known to fit

        with task_scope():
            yield from pickle.loads(packed)(batches)  # noqa: S301 - as Spark does with this very function

    checked.__name__ = step.__name__  # which is what a plan shows
    return df.mapInArrow(checked, schema)


@contextmanager
def task_scope() -> Iterator[None]:
    """Run one task: its errors can be recovered on the driver, and the worker's next task starts quickly.

    PySpark invalidates the import caches before every task. Before Python 3.13, each of a dozen importers
    for Spark's own archives then parses its archive's index again, which takes longer than a small write.
    Those archives never change, and Python makes an importer anew when it needs one.

    After every task PySpark also collects garbage, which holds a core for tens of milliseconds only to walk
    the imported modules. So what has outlived the first task is set aside.
    """
    try:
        with labelled():
            yield
    finally:
        for path in filter(_SPARKS_ARCHIVES.search, list(sys.path_importer_cache)):
            sys.path_importer_cache.pop(path, None)
        _set_modules_aside()


@cache
def _set_modules_aside() -> None:
    gc.collect()
    gc.freeze()
