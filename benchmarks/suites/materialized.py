"""A left join of 10 million orders with 100,000 customers, with the orders' key as its primary key, in a
warm local Spark session. The changed rows are chosen at random. The refreshed rows must equal the rebuilt
ones.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.harness.data import digest
from lakehouse_assets.spark.session import local_session
from lakehouse_assets.sql import run as run_sql
from storage_core import Catalog

JOIN = """CREATE MATERIALIZED TABLE db.wide (PRIMARY KEY (id)) WITH (bucket = 4) AS
    SELECT o.*, c.name, c.country FROM db.orders o LEFT JOIN db.customers c ON o.customer = c.id"""
CASES = {
    "0.1% of the orders": ["orders"],
    "0.1% of the customers": ["customers"],
    "0.1% of both": ["orders", "customers"],
}


def run(bench):
    bench.uses("pyspark")
    rows = bench.rows
    local_session(config={"spark.sql.shuffle.partitions": "4"})
    catalog, chance, people = Catalog(bench.folder()), np.random.default_rng(0), rows // 100

    def text(prefix, kinds, count):
        return pc.binary_join_element_wise(
            prefix, pa.array(chance.integers(kinds, size=count)).cast(pa.string()), "-"
        )

    def orders(ids):
        numbers = {"customer": people, "amount": 10**5, "placed": 10**9}
        columns = {name: chance.integers(top, size=len(ids)) for name, top in numbers.items()}
        return pa.table({"id": ids, **columns, "status": text("status", 5, len(ids))})

    def customers(ids):
        return pa.table(
            {"id": ids, "name": text("name", 10**9, len(ids)), "country": text("land", 50, len(ids))}
        )

    def refresh(lap):
        for case, changed in CASES.items():
            for name in changed:
                make, count = inputs[name]
                catalog.table(f"db.{name}").write(
                    make(chance.choice(count, max(count // 1000, 1), replace=False))
                )
            with lap.timed(case):
                (done,) = run_sql(catalog, "ALTER MATERIALIZED TABLE db.wide REFRESH").to_pylist()
            assert done["refresh"] == "incremental", done
        refreshed = digest(catalog.table("db.wide").batches())
        with lap.timed("rebuild"):
            run_sql(catalog, "ALTER MATERIALIZED TABLE db.wide REFRESH FULL")
        return digest(catalog.table("db.wide").batches()) == refreshed

    inputs = {"orders": (orders, rows), "customers": (customers, people)}
    for name, (make, count) in inputs.items():
        data = make(np.arange(count))
        catalog.create_table(f"db.{name}", data.schema, primary_key=["id"], options={"bucket": 4}).write(data)
    run_sql(catalog, JOIN)
    times = bench.race({"ours": refresh}, expected=True)
    for case in CASES:
        bench.record("refresh", case, times[case] | {"a rebuild": times["rebuild"]["ours"]})
