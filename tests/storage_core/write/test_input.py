import datetime as dt
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from storage_core import InvalidInput
from tests.support.tables import contents, data, data_files


@pytest.fixture
def table(catalog):
    return catalog.create_table(
        "shop.orders",
        "id BIGINT, n INT, price DECIMAL(6, 2), code VARCHAR(3), at TIMESTAMP(3), ratio FLOAT, "
        "place ROW<city STRING NOT NULL, zip INT>, xs ARRAY<INT NOT NULL>",
        primary_key=["id"],
        options={"bucket": 2},
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"id": [1, None]}, "'id' is part of the primary key, but is null or missing in 1"),
        ({"n": [1]}, "'id' is part of the primary key, but the data has no such column"),
        ({"id": [1], "prise": [1]}, "no column 'prise'. Did you mean 'price'"),
        ({"id": [1], "n": [1], "N": [2]}, "'n' is given twice"),
        ({"id": ["1"]}, "'id' is BIGINT NOT NULL, but the data has string"),
        ({"id": [1], "n": [True]}, "'n' is INT, but the data has bool"),
        ({"id": [1], "n": [2**31]}, "'n' is INT, which cannot hold"),
        ({"id": [1], "n": [1.5]}, "'n' is INT, which cannot hold"),
        ({"id": [1], "n": [float("nan")]}, "'n' is INT, which cannot hold"),
        ({"id": [1], "price": [1.005]}, "'price' is DECIMAL"),
        ({"id": [1], "price": [10000]}, "'price' is DECIMAL"),
        ({"id": [1], "price": [10000.5]}, "'price' is DECIMAL"),
        ({"id": [1], "price": [Decimal("10000.00")]}, "'price' is DECIMAL"),
        ({"id": [1], "ratio": [1e300]}, "'ratio' is FLOAT"),
        ({"id": [1], "code": ["abcd"]}, "a value has length 4"),
        ({"id": [1], "code": [7]}, "'code' is VARCHAR"),
        ({"id": [1], "at": [dt.datetime(2024, 1, 1, 0, 0, 0, 1)]}, "'at' is TIMESTAMP"),
        ({"id": [1], "at": [dt.datetime(2024, 1, 1, tzinfo=dt.UTC)]}, "drop the zone"),
        ({"id": [1], "place": [{"zip": 1}]}, "'place.city' is NOT NULL"),
        ({"id": [1], "place": [{"city": "x", "zipp": 1}]}, "no column 'place.zipp'"),
        ({"id": [1], "xs": [[1, None]]}, "'xs.element' is NOT NULL"),
        ({"id": [1], "xs": [3]}, "'xs' is ARRAY"),
        ({"id": [1], "_row_kind": ["delete"]}, "holds 'delete', but a row's kind is one of"),
        ({"id": [1], "_row_kind": [None]}, "holds None"),
    ],
)
def test_bad_input_names_table_and_column_and_commits_nothing(table, rows, message):
    with pytest.raises(InvalidInput, match=r"^shop\.orders: ") as raised:
        table.write(pa.table(rows))
    assert message in str(raised.value)
    assert (table.latest_snapshot(), data_files(table)) == (None, [])


@pytest.mark.parametrize("key", [[], ["id"]])
def test_a_late_bad_batch_leaves_no_file(catalog, key):
    table = catalog.create_table("d.t", "id INT", primary_key=key, options={"target-file-size": "64 kb"})
    good, bad = pa.record_batch({"id": pa.arange(0, 2_500_000)}), pa.record_batch({"id": [2**40]})
    with pytest.raises(InvalidInput, match="cannot hold"):
        table.write(pa.RecordBatchReader.from_batches(good.schema, [good, bad]))
    assert (table.latest_snapshot(), data_files(table)) == (None, [])


def test_values_that_fit_are_cast(table):
    table.write(
        data(ID=[1.0], n=[Decimal(3)], price=[19.99], ratio=[0.5], at=[dt.datetime(2024, 1, 1)], code=[None])
    )
    table.write(data(id=[2], price=[7], place=[{"zip": 9, "city": "Ulm"}], xs=[[1]]))
    assert contents(table) == [
        (1, 3, Decimal("19.99"), None, dt.datetime(2024, 1, 1), 0.5, None, None),
        (2, None, Decimal("7.00"), None, None, None, {"city": "Ulm", "zip": 9}, [1]),
    ]


def test_pandas_and_polars_frames(table):
    table.write(
        pd.DataFrame({"id": [1, 2], "n": [5, None], "code": pd.Categorical(["a", None])}).set_index("id")
    )
    table.write(pd.DataFrame({"id": [9, 3], "at": pd.to_datetime(["2024-01-01", None])}).iloc[[1]])
    table.write(pl.DataFrame({"id": [4], "code": ["b"], "xs": [[1, 2]]}))
    table.write(pl.DataFrame({"id": [5], "code": pl.Series(["c"], dtype=pl.Categorical)}))
    assert contents(table, columns=["id", "n", "code", "xs"]) == [
        (1, 5, "a", None),
        (2, None, None, None),
        (3, None, None, None),
        (4, None, "b", [1, 2]),
        (5, None, "c", None),
    ]
    with pytest.raises(InvalidInput, match="column n"):
        table.write(pd.DataFrame({"id": [1, 2], "n": [1, "two"]}))
    with pytest.raises(InvalidInput, match="a list is not a frame of rows"):
        table.write([{"id": 1}])


def test_no_rows_make_no_snapshot(table):
    for empty in (table.schema.empty_table(), pd.DataFrame({"id": [], "code": []}), pa.table({})):
        assert not table.write(empty).committed
    assert table.latest_snapshot() is None


def test_a_delete_needs_only_its_key(catalog):
    table = catalog.create_table(
        "d.t", "id INT, name STRING NOT NULL, r ROW<a INT NOT NULL> NOT NULL", primary_key=["id"]
    )
    table.write(data(id=[1, 2], name=["a", "b"], r=[{"a": 1}] * 2))
    table.write(data(id=[1], _row_kind=["-D"]))
    assert contents(table) == [(2, "b", {"a": 1})]
    with pytest.raises(InvalidInput, match="'name' is NOT NULL"):
        table.write(data(id=[3]))


def test_defaults_fill_absent_columns(catalog):
    table = catalog.create_table("d.t", "id INT, s STRING DEFAULT 'it''s', d DATE DEFAULT DATE '2024-01-02'")
    table.write(data(id=[1, 3], s=["x", None]))
    table.write(data(id=[2]))
    assert contents(table) == [
        (1, "x", dt.date(2024, 1, 2)),
        (2, "it's", dt.date(2024, 1, 2)),
        (3, None, dt.date(2024, 1, 2)),
    ]


def test_a_table_with_no_key_takes_no_deletes(catalog):
    with pytest.raises(InvalidInput, match="no primary key cannot take -U or -D"):
        catalog.create_table("d.t", "id INT").write(data(id=[1], _row_kind=["-D"]))


@pytest.mark.parametrize(
    ("kind", "far"),
    [
        ("DATE", pa.array([3_000_000], pa.date32())),
        ("TIMESTAMP(6)", pa.array([-(2**62)], pa.timestamp("us"))),
    ],
)
def test_a_partition_beyond_python_s_years_does_not_fail_a_write_that_landed(catalog, kind, far):
    options = {"partition.expiration-time": "1 d"}
    table = catalog.create_table("d.t", f"id INT, p {kind}", partition_by=["p"], options=options)
    assert table.write(data(id=[1], p=far)).partition_rows == {(far[0].value,): 1}
    assert not table.expire_partitions().committed
    assert table.read()["p"].combine_chunks() == far
    assert table.verify().ok
