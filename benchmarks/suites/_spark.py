"""One Spark session for all contenders, and a scan whose answer tells whether the rows are right."""

import os
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql.types import StringType

from lakehouse_assets.spark.session import local_session
from lakehouse_assets.spark.types import to_spark_schema
from tests.support.tools import TOOLS

CORES = os.cpu_count()
BUCKETS = 2 * CORES
WARM_UP_ROWS = 400_000

SETTINGS = {
    "spark.master": f"local[{CORES}]",
    "spark.driver.memory": "8g",
    "spark.sql.shuffle.partitions": str(BUCKETS),
    "spark.sql.parquet.compression.codec": "zstd",
    "spark.hadoop.parquet.compression.codec.zstd.level": "1",
}


def session(bench, settings=None, *, jars=None):
    """`jars` names a folder of .tools to put on the class path."""
    bench.uses("pyspark")
    config = SETTINGS | {"spark.sql.warehouse.dir": str(bench.folder())} | (settings or {})
    if jars:
        if not (TOOLS / jars / "fetched").exists():
            sys.exit(f".tools/{jars} is missing: run the benchmarks with `make bench`.")
        config["spark.driver.extraClassPath"] = f"{TOOLS / jars}/*"
    return local_session(config=config)


def parquet(spark, data, path=None):
    """A data set's rows, or other files of its columns. Nobody is charged for inferring their schema."""
    return spark.read.schema(to_spark_schema(data.schema)).parquet(str(path or data.path))


def streamed(path):
    """A file's rows for `table.write`, which makes the same files as a write through Spark, and sooner."""
    file = pq.ParquetFile(path)
    return pa.RecordBatchReader.from_batches(file.schema_arrow, file.iter_batches())


def scan(df):
    return _summed(df, scanned(df.schema))


def scanned(schema):
    """Reads every value. Of a text only the length is hashed, so that hashing does not hide the reading."""
    return [f"octet_length({f.name})" if f.dataType == StringType() else f.name for f in schema]


def checksum(df):
    """Of every byte of every value."""
    return _summed(df, df.columns)


def small(bench, data):
    """The same kind of rows, for warming up."""
    return bench.dataset(data.name, min(WARM_UP_ROWS, bench.rows))


def summing(values):
    return "count(*)", f"sum(hash({', '.join(values)}))"


def _summed(df, values):
    return tuple(df.selectExpr(*summing(values)).collect()[0])


class Format:
    """A table of a data set's columns, in a folder of its own."""

    def __init__(self, spark, data, folder):
        self.spark, self.data, self.folder = spark, data, Path(folder)

    def size(self):
        """Without the checksum files that Hadoop writes only on a local disk."""
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return sum(path.stat().st_size for path in files if not path.match(".*.crc"))

    def scan(self):
        return scan(self.read())

    def checksum(self):
        return checksum(self.read())
