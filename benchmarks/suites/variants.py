"""A million JSON payloads of 50 fields, shredded by sampling. Queries sum one field, and include their
planning. `parse_json` and `to_json` run on one thread. The `ROW` lies in files that need merging.
"""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lakehouse_assets.spark import write
from lakehouse_assets.spark.session import local_session
from lakehouse_assets.sql import execute
from storage_core import Catalog, variant
from tests.support.counting import bytes_read

FIELDS = [
    f"pmod(xxhash64(id, {n}), {10 ** (2 + n % 6)})"
    if n % 5 < 3
    else f"concat('text-', pmod(hash(id, {n}), {10 ** (1 + n % 4)}))"
    for n in range(50)
]
INFER = {"variant.inferShreddingSchema": True}


def nested_bytes(bench, catalog):
    rng = np.random.default_rng(0)
    groups = [
        pa.StructArray.from_arrays(list(rng.integers(0, 10**6, (20, 50_000))), [f"f{n}" for n in range(20)])
        for _ in range(10)
    ]
    rows = pa.table(
        {"id": range(50_000), "r": pa.StructArray.from_arrays(groups, [f"g{n}" for n in range(10)])}
    )
    table = catalog.create_table("b.nested", rows.schema, primary_key=["id"], options={"bucket": 1})
    table.write(rows)
    table.write(rows[::10])
    with bytes_read() as whole:
        table.read()
    with bytes_read() as part:
        table.read(columns=["r.g1.f2", "r.g7.f9"])
    sizes = {"ours": sum(part.values()) / 10**6, "all leaves": sum(whole.values()) / 10**6}
    bench.report("Bytes read for 2 of a `ROW`'s 200 leaves", "", sizes, unit="MB")


def timing(action, lap):
    with lap.timed("time"):
        return action()


def run(bench):
    bench.uses("pyspark")
    catalog, rows = Catalog(bench.folder()), bench.scaled(1_000_000)
    nested_bytes(bench, catalog)
    settings = {
        "spark.sql.parquet.compression.codec": "zstd",
        "spark.hadoop.parquet.compression.codec.zstd.level": "1",
    }
    spark = local_session(config=settings)
    payload = "named_struct(" + ", ".join(f"'f{n}', {field}" for n, field in enumerate(FIELDS)) + ")"
    texts = spark.range(rows).selectExpr("id", f"{FIELDS[7]} AS f7", f"to_json({payload}) AS payload")
    write(texts, plain := catalog.create_table("b.plain", "id BIGINT, f7 BIGINT, payload STRING"))
    parsed = execute(
        spark, catalog, "SELECT id, parse_json(payload) AS payload FROM b.plain"
    ).localCheckpoint()

    def create(catalog):
        write(parsed, table := catalog.create_table("b.t", "id BIGINT, payload VARIANT", options=INFER))
        return table

    def ours(lap):
        return timing(partial(create, Catalog(lap.folder)), lap).count()

    def theirs(lap):
        timing(partial(parsed.write.parquet, str(lap.folder / "spark")), lap)
        files = [pq.ParquetFile(path) for path in lap.folder.rglob("*.parquet")]
        assert "typed_value" in str(files[0].schema)
        return sum(file.metadata.num_rows for file in files)

    times = bench.race({"ours": ours, "Spark's own shredded Parquet": theirs}, expected=rows)
    bench.report("Variants: writing through Spark", "", times["time"])
    create(catalog)

    def query(text):
        return partial(timing, lambda: execute(spark, catalog, text).collect()[0][0])

    queries = {
        "ours": query("SELECT sum(payload.f7::bigint) FROM b.t"),
        "a plain column": query("SELECT sum(f7) FROM b.plain"),
        "JSON text": query("SELECT sum(get_json_object(payload, '$.f7')::bigint) FROM b.plain"),
    }
    times = bench.race(queries, expected=pc.sum(plain.read(columns=["f7"])[0]).as_py())
    bench.report("Variants: one field in SQL", "", times["time"])
    some = plain.read(columns=["payload"], where="id < 20000")[0]
    for function, values in ((variant.parse_json, some), (variant.to_json, variant.parse_json(some))):
        convert = partial(timing, lambda function=function, values=values: len(function(values)))
        seconds = bench.race({"ours": convert}, expected=len(some))["time"]["ours"]
        bench.report(
            "Variants: one payload",
            f"`{function.__name__}`",
            {"ours": seconds / len(some) * 10**6},
            unit="µs",
        )
