"""A warehouse's tables by name in plain `spark.sql`."""

import pytest

from lakehouse_assets.spark import register_tables
from storage_core import AlreadyExists
from tests.support.tables import contents, data


@pytest.fixture
def shop(spark):
    yield
    spark.sql("DROP DATABASE IF EXISTS by_name CASCADE")


def test_queries_by_name_follow_the_tables(spark, catalog, shop):
    orders = catalog.create_table("by_name.Orders", "id INT, status STRING", primary_key=["id"])
    catalog.create_table("by_name.gone", "id INT")
    orders.write(data(id=[1, 2], status=["new", "new"]))

    def query():
        return sorted(map(tuple, spark.sql("SELECT * FROM by_name.orders").collect()))

    assert register_tables(spark, catalog) == ["by_name.Orders", "by_name.gone"]
    assert query() == contents(orders)
    orders.write(data(id=[1], status=["paid"]))
    assert query() == [(1, "paid"), (2, "new")]
    orders.alter(add={"note": "STRING"})
    with pytest.raises(Exception, match="Call register_tables again"):
        query()
    catalog.drop_table("by_name.gone")
    register_tables(spark, catalog)
    spark.sql("INSERT INTO by_name.orders VALUES (2, 'sent', 'late')")
    assert query() == contents(orders) == [(1, "paid", None), (2, "sent", "late")]
    assert not spark.catalog.tableExists("by_name.gone")
    spark.sql("DROP TABLE by_name.orders")
    assert orders.count() == 2


def test_a_table_of_sparks_own_is_not_replaced(spark, catalog, shop):
    catalog.create_table("by_name.t", "id INT")
    spark.sql("CREATE DATABASE by_name")
    spark.sql("CREATE TABLE by_name.t (x INT) USING parquet")
    with pytest.raises(AlreadyExists, match=r"another table by_name\.t"):
        register_tables(spark, catalog)
    assert spark.table("by_name.t").columns == ["x"]
