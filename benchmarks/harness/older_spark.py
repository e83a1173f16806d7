"""A second process, which runs SQL on the Spark in .tools/older-spark with the jars beside it."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".tools/older-spark"


def start(settings):
    """Gives Spark's version."""
    return _process().submit(_start, settings).result()


def sql(*statements):
    """Gives the rows of the last."""
    return _process().submit(_sql, statements).result()


@cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _start(settings):
    sys.path.insert(0, str(FOLDER))
    from pyspark.sql import SparkSession

    settings |= {"spark.driver.extraClassPath": f"{FOLDER}/*"}
    spark = SparkSession.builder.config(map=settings).getOrCreate()
    assert (FOLDER / f"pyspark-{spark.version}.dist-info").exists()
    return spark.version


def _sql(statements):
    from pyspark.sql import SparkSession

    try:
        return [list(map(tuple, SparkSession.active().sql(text).collect())) for text in statements][-1]
    except Exception as error:  # noqa: BLE001 - Java's errors cannot be pickled
        raise RuntimeError(str(error)) from None
