"""Writes through Spark whose effect depends on the rows that the table holds."""

import pytest

from lakehouse_assets.spark import read, write
from storage_core import InvalidInput
from tests.support.tables import contents, data


def test_defaults_removals_and_totals(spark, catalog):
    options = {"merge-engine": "aggregation", "aggregation.remove-record-on-delete": True, "bucket": 2}
    options["fields.n.aggregate-function"] = "sum"
    table = catalog.create_table(
        "d.t", "k INT, n INT, s STRING DEFAULT 'new'", primary_key=["k"], options=options
    )
    table.write(data(k=[1, 2], n=[2**31 - 2, 5], s=["paid"] * 2))
    rows = "VALUES (1, 1, '+I'), (2, 5, '-D'), (2, 1, '+I'), (3, 1, '+I') AS v (k, n, _row_kind)"
    df = spark.sql(f"SELECT * FROM {rows}").repartition(1)
    write(df, table)
    with pytest.raises(InvalidInput, match="overflows INT"):
        write(df, table)
    assert contents(table) == [(1, 2**31 - 1, "paid"), (2, 1, "new"), (3, 1, "new")]


def test_a_tombstone_beside_deletion_vectors_is_no_row(spark, catalog):
    options = {"sequence.field": "v", "deletion-vectors.enabled": True}
    table = catalog.create_table("d.t", "k INT, v INT", primary_key=["k"], options=options)
    table.write(data(k=[1, 2], v=[3, 1], _row_kind=["-D", "+I"]))
    table.compact(full=True)
    table.write(data(k=[1], v=[2]))
    assert [tuple(row) for row in read(spark, table).collect()] == [(2, 1)]
