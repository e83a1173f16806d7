import datetime as dt
import json
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

from lakehouse_assets.spark.actions import session_settings
from lakehouse_assets.spark.frames import from_arrow, to_arrow
from lakehouse_assets.spark.key_hash import binary_row_sql, bucket_sql, hash_sql
from storage_core.format.key_hash import hash_columns
from storage_core.types.parser import parse_type
from tests.support.samples import SCALARS, wide

VECTORS = json.loads((Path(__file__).parents[2] / "data/bucket-vectors.json").read_text())


def column(values, kind):
    parse = (
        Decimal if pa.types.is_decimal(kind)
        else dt.datetime.fromisoformat if pa.types.is_timestamp(kind)
        else dt.date.fromisoformat if pa.types.is_date(kind)
        else bytes.fromhex if pa.types.is_binary(kind)
        else lambda value: value
    )  # fmt: skip
    return pa.array([None if value is None else parse(value) for value in values], kind)


def frame(spark, columns):
    names = [f"c{i}" for i in range(len(columns))]
    return from_arrow(spark, pa.table(columns, names=names)), [
        (name, array.type) for name, array in zip(names, columns, strict=True)
    ]


def test_java_paimons_vectors(spark):
    groups = defaultdict(list)
    for vector in VECTORS:
        groups[tuple(vector["types"])].append(vector)
    got, want = [], []
    for types, vectors in groups.items():
        kinds = [parse_type(text).arrow for text in types]
        df, key = frame(spark, [column([v["values"][i] for v in vectors], k) for i, k in enumerate(kinds)])
        rows = df.selectExpr(f"lower(hex({binary_row_sql(key)}))", hash_sql(key), bucket_sql(key, 16))
        got += map(tuple, rows.collect())
        want += [(v["binary_row_hex"], v["hash"], v["bucket_of_16"]) for v in vectors]
    assert len(want) == 64
    assert got == want


@pytest.mark.parametrize("ansi", ["true", "false"])
def test_extreme_values_of_every_type_hash_as_in_the_core(spark, ansi):
    nines = Decimal("9" * 38)
    samples = SCALARS | {
        "TIMESTAMP(9)": [1_700_000_000_123_456_000, -1000],
        "DECIMAL(38, 0)": [nines, nines.copy_negate(), 2**64, -(2**64), 2**63, -(2**63) - 1, -129, -1],
        "DECIMAL(38, 38)": [Decimal("1E-38"), Decimal(f"-0.{nines}"), Decimal(0)],
        "DECIMAL(18, 18)": [Decimal("1E-18"), Decimal("-0." + "9" * 18)],
    }
    rows = wide(samples)[1].drop_columns("id")
    kinds = [parse_type(text) for text in samples]
    df, key = frame(spark, rows.columns)
    settings = {"spark.sql.ansi.enabled": ansi, "spark.sql.session.timeZone": "America/New_York"}
    with session_settings(spark, settings):
        # Spark would evaluate a local DataFrame without generating code for it.
        df = df.repartition(1) if ansi == "true" else df
        got = to_arrow(df.selectExpr(*(f"{hash_sql([part])} AS h{i}" for i, part in enumerate(key))))
    want = [hash_columns([values], [kind]).tolist() for values, kind in zip(rows.columns, kinds, strict=True)]
    assert dict(zip(samples, got.to_pydict().values(), strict=True)) == dict(zip(samples, want, strict=True))
