"""A wide [scan](#spark_scans) of a compacted table on MinIO, which runs on the same cores. Without
`hadoop-aws`, Arrow reads the files in Python workers. With it, Spark's own scan does.
"""

from functools import partial

from benchmarks.suites._spark import BUCKETS, parquet, scan, session, streamed
from lakehouse_assets.spark import read
from lakehouse_assets.spark.actions import session_settings
from storage_core import Catalog
from tests.support.minio import serving

CASE = "`orders`"


def timed_scan(spark, table, lap, *, with_jar):
    with session_settings(spark, {"spark.lakehouse.hadoop-aws": str(with_jar)}), lap.timed("scan"):
        df = read(spark, table)
        answer = scan(df)
    assert bool(df.inputFiles()) == with_jar
    return answer


def run(bench):
    if not bench.wants(CASE):
        return
    data = bench.dataset("orders")
    with serving(bench.folder()) as minio:
        access = minio.storage_options
        s3a = {
            "endpoint": minio.endpoint,
            "endpoint.region": "us-east-1",
            "path.style.access": "true",
            "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
            "access.key": access["key"],
            "secret.key": access["secret"],
            "input.stream.type": "classic",  # Hadoop's default
        }
        spark = session(bench, {f"spark.hadoop.fs.s3a.{k}": v for k, v in s3a.items()}, jars="hadoop-aws")
        table = Catalog(minio.new_bucket(), storage_options=access).create_table(
            "db.t", data.schema, primary_key=data.key, options={"bucket": str(BUCKETS)}
        )
        table.write(streamed(data.path))
        contenders = {
            "ours": partial(timed_scan, spark, table, with_jar=False),
            "with `hadoop-aws`": partial(timed_scan, spark, table, with_jar=True),
        }
        bench.record("minio-scan", CASE, bench.race(contenders, expected=scan(parquet(spark, data)))["scan"])
