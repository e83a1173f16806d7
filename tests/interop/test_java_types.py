"""Every type, as a value, a key, a partition and a statistic, in both directions."""

import json
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from storage_core.expr.sql_text import literal
from tests.support.java import JavaPaimon
from tests.support.java_values import arrow_type, paimon_type
from tests.support.samples import SCALARS, exact, format_options, samples_for, wide


def column_of(sql):
    return pa.array(SCALARS[sql], arrow_type(paimon_type(sql)))


@pytest.mark.parametrize(
    ("file_format", "compression"),
    [
        *[(name, kind) for name in ("parquet", "orc") for kind in ("zstd", "lz4")],
        ("avro", "zstd"),
        ("avro", "snappy"),
        ("csv", "none"),
    ],
)
def test_every_type_in_every_format(share, file_format, compression):
    columns, rows = wide(samples_for(file_format))
    options = {"file.format": file_format, "file.compression": compression}
    table = share(columns, options=options)
    table.ours.write(rows)
    table.agree(rows)
    table.java.write(rows)
    table.agree(pa.concat_tables([rows, rows]))
    ours = share(columns, name="db.ours", creator="ours", options=options).java.row_type
    # Our fields are numbered from 1, and Java's from 0.
    assert json.loads(json.dumps(ours), object_hook=_numbered_from_zero) == table.java.row_type


def _numbered_from_zero(part):
    return part | {"id": part["id"] - 1} if "id" in part else part


@pytest.mark.parametrize("file_format", ["parquet", "orc", "avro"])
def test_every_type_survives_merging_and_compaction(share, file_format):
    columns, rows = wide(samples_for(file_format))
    table = share(columns, primary_key=["id"], options={"bucket": "1", "file.format": file_format})
    for writer, compactor in [(table.ours, table.java), (table.java, table.ours)]:
        compactor.write(rows.select(["id"]))
        writer.write(rows)
        compactor.compact(full=True)
        table.agree(rows)


@pytest.mark.parametrize("sql", SCALARS)
def test_both_put_a_key_in_the_same_bucket_and_order(share, sql):
    table = share(f"key {sql}, side STRING", primary_key=["key"], options={"bucket": "2"})
    keys = column_of(sql)
    for side in ("java", "ours", "java"):
        rows = pa.table({"key": keys, "side": [side] * len(keys)})
        getattr(table, side).write(rows)
        table.agree(rows)


@pytest.mark.parametrize(
    ("sql", "legacy"),
    [(sql, "true") for sql in SCALARS if not sql.startswith(("BINARY", "BYTES"))]
    + [(sql, "false") for sql in SCALARS if sql.startswith(("DATE", "TIME", "DOUBLE", "DECIMAL(38"))],
)
def test_both_name_a_partition_alike(share, warehouse, sql, legacy):
    table = share(f"id BIGINT, part {sql}", partition_by=["part"], options={"partition.legacy-name": legacy})
    parts = column_of(sql)
    rows = pa.table({"id": range(len(parts) + 1), "part": pa.concat_arrays([parts, pa.nulls(1, parts.type)])})
    table.java.write(rows)
    folders = set(warehouse.rglob("part=*"))
    table.ours.write(rows)
    assert set(warehouse.rglob("part=*")) == folders
    table.agree(pa.concat_tables([rows, rows]))
    table.java.compact()  # which pairs two files only if their partitions are the same bytes
    assert table.ours.system("files").num_rows == rows.num_rows


@pytest.mark.parametrize("file_format", ["parquet", "orc"])
def test_java_prunes_by_our_statistics_and_loses_no_row(share, file_format):
    samples = {sql: values for sql, values in samples_for(file_format).items() if sql in SCALARS}
    if file_format == "orc":  # Java's filters miss dates before October 1582, in its own ORC files too
        samples["DATE"] = [day for day in samples["DATE"] if day.year > 1582]
    columns, rows = wide(samples)
    table = share(columns, options={"file.format": file_format, "write-only": "true"})
    for start in range(0, rows.num_rows, 2):
        table.ours.write(rows.slice(start, 2))
    for name in rows.column_names:
        for value in rows[name].drop_null():
            if expected := rows.filter(pc.equal(rows[name], value))["id"].to_pylist():
                found = table.java.read(filters=[(name, "=", value.as_py())])
                assert sorted(found["id"].to_pylist()) == expected, (name, value)


@pytest.mark.parametrize("file_format", ["parquet", "orc", "avro"])
def test_we_prune_by_javas_statistics_and_lose_no_row(share, file_format):
    columns, rows = wide(samples_for(file_format))
    table = share(columns, options={"file.format": file_format, "write-only": "true"})
    for start in range(0, rows.num_rows, 2):
        table.java.write(rows.slice(start, 2))
    for name in [field.name for field in rows.schema if not pa.types.is_nested(field.type)]:
        for value in rows[name].drop_null():
            if expected := rows.filter(pc.equal(rows[name], value))["id"].to_pylist():
                found = table.ours.read(columns=["id"], where=f"{name} = {literal(value.as_py())}")
                assert sorted(found["id"].to_pylist()) == expected, (name, value)


@pytest.mark.parametrize("file_format", ["parquet", "orc", "avro", "csv"])
def test_java_reads_our_timestamps_around_the_epoch(share, file_format):
    table = share("at TIMESTAMP(6)", options=format_options(file_format))
    micros = [-1, -999, -1000, -1001, -500_000, -999_999, -1_000_000, -1_000_001, -1_500_000, 0, 1]
    if file_format == "orc":
        micros = [value for value in micros if value % 1000 == 0]
    rows = pa.table({"at": pa.array(micros, pa.timestamp("us"))})
    table.ours.write(rows)
    table.agree(rows)


@pytest.mark.parametrize("file_format", ["parquet", "avro", "csv"])
def test_the_first_and_last_timestamps_pass_both_ways(share, file_format):
    table = share("at TIMESTAMP(6)", options=format_options(file_format))
    rows = pa.table({"at": [datetime(1, 1, 1), datetime(9999, 12, 31, 23, 59, 59, 999999)]})
    table.ours.write(rows)
    table.java.write(rows)
    table.agree(pa.concat_tables([rows, rows]))


@pytest.mark.java
def test_a_jvm_outside_utc_shares_our_timestamps(catalog, warehouse, tmp_path_factory):
    moment = datetime(2024, 7, 1, 12)
    rows = pa.table({"wall": [moment], "instant": [moment.replace(tzinfo=UTC)]})
    with JavaPaimon(tmp_path_factory.mktemp("java"), time_zone="America/New_York") as java:
        for file_format in ("parquet", "avro", "orc"):
            options = {"file.format": file_format, "orc.timestamp-ltz.legacy.type": "false"}
            ours = catalog.create_table(f"db.{file_format}", rows.schema, options=options)
            theirs = java.table(warehouse, ours.name)
            ours.write(rows)
            theirs.write(rows)
            assert exact(ours.read()) == exact(theirs.read()) == exact(rows) * 2, file_format


@pytest.mark.parametrize(
    "dialect",
    [
        {"csv.null-literal": r"\N"},
        {"csv.null-literal": "NULL", "csv.include-header": "true", "csv.line-delimiter": "\r\n"},
        {"csv.null-literal": "-", "csv.field-delimiter": "\t", "csv.line-delimiter": "|~"},
        {"csv.null-literal": "-", "csv.quote-character": "'", "csv.escape-character": "^"},
    ],
    ids=["backslash null", "header", "delimiters", "quotes"],
)
def test_csv_dialects(share, dialect):
    options = format_options("csv") | dialect
    texts = ["\ufeffa", "", " ", "\t", '"', '""', "'", ",", '",', "a\\b", "C:\\", "^", 'ab"cd"ef', None]
    rows = pa.table({"a": texts, "b": texts[::-1]})
    table = share("a STRING, b STRING", options=options)
    table.ours.write(rows)
    table.agree(rows)

    # Java's own reader loses the escape characters that its writer leaves bare; ours does not.
    table.java.overwrite(rows)
    assert exact(table.ours.read()) == exact(rows)


@pytest.mark.parametrize("compression", ["gzip", "bzip2"])
def test_we_read_compressed_csv(share, compression):
    table = share("id BIGINT", options={"file.format": "csv", "file.compression": compression})
    table.java.write([{"id": 1}, {"id": None}])
    table.agree(pa.table({"id": [1, None]}))
