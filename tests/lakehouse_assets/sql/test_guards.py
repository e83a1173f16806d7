"""Ways to lose rows that show before Spark is needed."""

import pyarrow as pa
import pytest

from lakehouse_assets import index
from lakehouse_assets.sql.materialized.stored import MaterializedQuery
from lakehouse_assets.sql.planner import plan_query
from lakehouse_assets.sql.session import Session
from lakehouse_assets.sql.sources import Reads
from lakehouse_assets.sql.tokens import lex
from storage_core import InvalidInput, Unsupported
from storage_core.format.materialized import QUERY_OPTION


@pytest.mark.parametrize(
    ("condition", "scanned"),
    [
        ("try_variant_get(v, '$.a', 'date') IS NULL", [0, 1, 2, 3]),
        ("variant_get(v, '$.a', 'timestamp') IS NULL AND id < 3", [0, 1, 2]),
        ("NOT try_variant_get(v, '$.a', 'array<int>') IS NOT NULL", [0, 1, 2, 3]),
        ("try_variant_get(v, '$.a', 'string') IS NULL", [0, 3]),
        ("v.a IS NULL", [3]),
    ],
)
def test_a_scan_keeps_the_rows_that_a_cast_makes_null(catalog, condition, scanned):
    table = catalog.create_table("db.t", "id INT, v VARIANT")
    table.write(pa.table({"id": range(4), "v": ['{"a": null}', '{"a": "x"}', '{"a": "2024-01-01"}', "{}"]}))
    reads = Reads(Session(catalog))
    (need,) = plan_query(reads, lex(f"SELECT id FROM db.t WHERE {condition}")).narrowed(reads).needs.values()
    assert (need.columns, table.read(where=need.where)["id"].to_pylist()) == (("id",), scanned)


def test_drop_materialized_table_spares_other_tables(meta, catalog):
    catalog.create_table("db.t", "id INT")
    catalog.create_table("db.m", "id INT", primary_key=["id"], options={QUERY_OPTION: "SELECT id FROM db.t"})
    for how in ("", "IF EXISTS"):
        with pytest.raises(InvalidInput, match=r"db\.t is not a materialized table"):
            meta(f"DROP MATERIALIZED TABLE {how} db.t")
    meta("DROP MATERIALIZED TABLE db.m; DROP MATERIALIZED TABLE IF EXISTS db.m")
    assert catalog.tables() == ["db.t"]


@pytest.mark.parametrize(
    ("value", "volatile"),
    [
        ("DATE 'yesterday'", "'yesterday'"),
        ("CAST(' NOW' AS TIMESTAMP)", "' NOW'"),
        ("TIMESTAMP 'today Europe/Oslo'", "'today Europe/Oslo'"),
        ("DATE 'epoch'", None),
        ("'now playing'", None),
    ],
)
def test_a_literal_that_reads_the_clock_forces_full_refreshes(value, volatile):
    assert MaterializedQuery(f"SELECT id FROM t WHERE seen > {value}").volatile == volatile


def test_a_table_is_renamed_unless_another_reads_it_by_name(meta, catalog):
    table = catalog.create_table("db.t", "id INT", primary_key="id")
    table.write(pa.table({"id": [1]}))
    meta("ALTER TABLE db.t RENAME TO u; ALTER TABLE DB.U RENAME TO other.v")
    assert (catalog.tables(), catalog.table("other.v").count()) == (["other.v"], 1)
    index.refresh(catalog, index.Index("db.i", "other.v", "id"))
    for name, message in (("other.v", r"db\.i reads it"), ("db.i", "keeps its name")):
        with pytest.raises(Unsupported, match=message):
            meta(f"ALTER TABLE {name} RENAME TO w")
