"""Answers SQL with DuckDB or chdb. It runs in an environment of its own: DuckDB's extensions lag behind it.

A request is a line of JSON with the text. The reply is a line with an error or the seconds that the query
took, and then the rows are in the file that the second argument names.
"""

import json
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


if __name__ == "__main__":
    engine = {"duckdb": duckdb_engine, "chdb": chdb_engine}[sys.argv[1]]()
    for line in sys.stdin:
        try:
            started = time.perf_counter()
            rows = engine(json.loads(line))
            reply = {"seconds": time.perf_counter() - started}
            with pa.ipc.new_stream(sys.argv[2], rows.schema) as writer:
                writer.write_table(rows)
        except Exception as error:  # noqa: BLE001
            reply = {"error": str(error)}
        print(json.dumps(reply), flush=True)  # noqa: T201
