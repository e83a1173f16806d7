"""Answers SQL with DuckDB, chdb or Iceberg's Spark runtime, each of which needs a process of its own.

A request is a line of JSON with the text. The reply is a line with an error or the seconds that the query
took, and then the rows are in the file that the second argument names.
"""

import json
import os
import sys
import sysconfig
import time
from pathlib import Path

import pyarrow as pa


def duckdb_engine():
    import duckdb

    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    for name in ("avro", "httpfs", "iceberg"):
        (file,) = Path(sysconfig.get_path("purelib"), f"duckdb_extension_{name}").rglob("*.duckdb_extension")
        connection.execute(f"LOAD '{file}'")
    connection.execute("SET TimeZone = 'UTC'")
    return lambda sql: connection.execute(sql).to_arrow_table()


def chdb_engine():
    from chdb.session import Session

    session = Session()

    def query(sql):
        data = session.query(sql, "ArrowStream").bytes()
        return pa.ipc.open_stream(data).read_all() if data else pa.table({})

    return query


def spark_engine():
    from pyspark.sql import SparkSession

    tools = Path(__file__).parents[2] / ".tools"
    settings = {
        "spark.driver.extraClassPath": os.pathsep.join(
            f"{tools}/{it}/*" for it in ("iceberg-spark", "hadoop-aws")
        ),
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
        "spark.sql.session.timeZone": "UTC",
        "spark.driver.memory": "3g",
        "spark.sql.shuffle.partitions": "4",
        "spark.ui.enabled": "false",
    }
    spark = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()

    def query(sql):
        if sql.startswith("LOAD "):  # no SQL names a table by its folder
            return spark.read.format("iceberg").load(sql[5:]).toArrow()
        return spark.sql(sql).toArrow()

    return query


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever an engine prints is no reply
    engine = {"duckdb": duckdb_engine, "chdb": chdb_engine, "spark": spark_engine}[sys.argv[1]]()
    for line in sys.stdin:
        try:
            started = time.perf_counter()
            rows = engine(json.loads(line))
            reply = {"seconds": time.perf_counter() - started}
            with pa.ipc.new_stream(sys.argv[2], rows.schema) as writer:
                writer.write_table(rows)
        except Exception as error:  # noqa: BLE001
            reply = {"error": str(error)}
        print(json.dumps(reply), file=replies, flush=True)
    os._exit(0)  # chdb would wait for its threads
