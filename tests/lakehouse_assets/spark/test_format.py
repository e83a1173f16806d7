"""`spark.read`, `df.write` and Structured Streaming, on Spark."""

from contextlib import nullcontext
from pathlib import Path

import pyarrow as pa
import pytest

from lakehouse_assets.spark import register_format, write_stream
from lakehouse_assets.spark.format.stream_reader import ADMISSION
from storage_core import Catalog, InvalidInput
from tests.support import rust
from tests.support.spark import plan_of

WRAPPER = "spark.sql.streaming.triggerAvailableNowWrapper.enabled"
SUMS = {"merge-engine": "aggregation", "fields.v.aggregate-function": "sum"}


def pairs(rows):
    return sorted(zip(rows["k"].to_pylist(), rows["v"].to_pylist(), strict=True))


def put(table, kind="+I", **rows):
    table.write(pa.table({"k": list(rows), "v": list(rows.values()), "_row_kind": [kind] * len(rows)}))


def keyed(catalog, name, **options):
    return catalog.create_table(name, "k STRING, v BIGINT", primary_key=["k"], options=options)


def run(writer, checkpoint):
    query = writer.option("checkpointLocation", str(checkpoint)).trigger(availableNow=True).start()
    query.awaitTermination()


def forget_the_last_commit(checkpoint):
    """As if Spark had died between the table's commit and its own."""
    last = max(int(path.name) for path in (checkpoint / "commits").glob("[0-9]*"))
    for name in (f"{last}", f".{last}.crc", f"{last}.crc", f".{last}.crc.crc"):
        (checkpoint / "commits" / name).unlink(missing_ok=True)


def test_reading_by_name_or_location_with_no_registration(spark, catalog):
    table = keyed(catalog, "db.t")
    put(table, a=1, b=2)
    put(table, a=3, c=4)

    def load(**options):
        return spark.read.format("lakehouse").options(warehouse=catalog.warehouse, **options).load("db.t")

    whole = spark.read.format("lakehouse").load(table.location)
    put(table, d=5)
    assert [whole.count(), whole.where("v > 2").count(), whole.count()] == [3, 2, 3]
    assert load(snapshot=1, columns="v", where="k = 'a'").toArrow().to_pylist() == [{"v": 1}]
    assert load(where="k = 'nobody'").count() == 0
    changes = load(changes=True, after=1, snapshot=2)
    assert sorted(map(tuple, changes.collect())) == [("a", 1, "-U"), ("a", 3, "+U"), ("c", 4, "+I")]
    with pytest.raises(Exception, match=r"db\.t: a read takes no option 'versionasof'\. Use snapshot"):
        load(versionAsOf=1).count()


@pytest.mark.parametrize("bucket", ["2", "-1"])
def test_a_later_partition_wins_and_a_refused_row_commits_nothing(spark, catalog, bucket):
    table = keyed(catalog, "db.t", bucket=bucket)
    rows = spark.range(0, 1000, 1, 3).selectExpr("string(id % 10) AS k", "id AS v")
    rows.write.format("lakehouse").mode("append").save(table.location)
    expected = [(str(k), 990 + k) for k in range(10)]
    assert pairs(table.read()) == pairs(rust.read(catalog.warehouse, "db.t")) == expected
    assert table.verify().problems == []

    broken = rows.selectExpr("IF(v = 999, NULL, k) AS k", "v")
    with pytest.raises(Exception, match=r"db\.t: column 'k' is part of the primary key"):
        broken.write.format("lakehouse").mode("overwrite").save(table.location)
    assert pairs(table.read()) == expected
    assert not any(Path(catalog.warehouse).glob("_scratch/*/*"))


def test_overwriting_one_partition_and_ordering_by_position(spark, catalog):
    table = catalog.create_table(
        "db.t", "k STRING, v BIGINT", primary_key=["k"], partition_by=[], options={"bucket": "1"}
    )
    rows = spark.range(0, 10, 1, 2).selectExpr("'a' AS k", "id AS v", "-id AS _lakehouse_position")
    rows.write.format("lakehouse").mode("append").save(table.location)
    assert pairs(table.read()) == [("a", 0)]

    days = catalog.create_table("db.days", "k STRING, v BIGINT", partition_by=["k"])
    put(days, a=1, b=2)
    rows = spark.sql("SELECT 'a' AS k, 9L AS v")
    rows.write.format("lakehouse").mode("overwrite").option("where", "k = 'a'").save(days.location)
    assert pairs(days.read()) == [("a", 9), ("b", 2)]


def test_a_registered_catalog_keeps_its_secret(spark, minio):
    catalog = Catalog(minio.new_bucket(), storage_options=minio.storage_options)
    table = keyed(catalog, "db.t")
    register_format(spark, "lake", catalog)
    spark.sql("SELECT 'a' AS k, 1L AS v").write.format("lake").mode("append").save("db.t")
    df = spark.read.format("lake").load("db.t")
    assert pairs(df.toArrow()) == pairs(table.read()) == [("a", 1)]
    assert minio.storage_options["secret"] not in plan_of(df)


def test_a_stream_of_changes_mirrors_a_table(spark, catalog, tmp_path):
    source, mirror = keyed(catalog, "db.t", bucket="2"), keyed(catalog, "db.mirror")
    put(source, a=1, b=2)
    changes = spark.readStream.format("lakehouse").options(changes=True, consumer="mirror")
    writer = changes.load(source.location).writeStream.format("lakehouse").option("path", mirror.location)
    run(writer, tmp_path / "checkpoint")
    assert pairs(mirror.read()) == [("a", 1), ("b", 2)]
    put(source, a=3, c=4)
    put(source, "-D", b=0)
    source.expire_snapshots(retain_last=1)
    run(writer, tmp_path / "checkpoint")
    assert pairs(mirror.read()) == [("a", 3), ("c", 4)]


def test_a_replayed_batch_lands_once_and_a_new_checkpoint_is_a_new_writer(spark, catalog, tmp_path):
    source, sums = keyed(catalog, "db.t"), keyed(catalog, "db.sums", bucket="1", **SUMS)
    put(source, a=1)
    stream = spark.readStream.format("lakehouse").load(source.location)
    writer = stream.writeStream.format("lakehouse").option("path", sums.location)
    run(writer, tmp_path / "first")
    forget_the_last_commit(tmp_path / "first")
    run(writer, tmp_path / "first")
    assert pairs(sums.read()) == [("a", 1)]
    assert len(list(Path(sums.location).rglob("data-*"))) == 1
    run(writer, tmp_path / "second")
    assert pairs(sums.read()) == [("a", 2)]


def test_a_limit_holds_across_a_restart(spark, catalog, tmp_path):
    source, seen = catalog.create_table("db.t", "k STRING, v BIGINT"), []
    stream = spark.readStream.format("lakehouse").options(after=0, maxSnapshotsPerTrigger=1)
    stream = stream.option("trigger", "processingTime")
    for values in ((1, 2), (3, 4)):
        for value in values:
            put(source, a=value)
        writer = stream.load(source.location).writeStream.option("checkpointLocation", str(tmp_path / "c"))
        query = writer.foreachBatch(lambda batch, _: seen.append([row.v for row in batch.collect()])).start()
        query.processAllAvailable()
        query.stop()
    assert seen == [[1], [2], [3], [4]]


def test_available_now_keeps_to_a_limit_or_refuses_it(spark, catalog, tmp_path):
    source, seen = catalog.create_table("db.t", "k STRING, v BIGINT"), []
    for value in (1, 2):
        put(source, a=value)

    def take(batch, _):
        seen.append([row.v for row in batch.collect()])
        put(source, a=9)

    stream = spark.readStream.format("lakehouse").options(after=0, maxSnapshotsPerTrigger=1)
    writer = stream.load(source.location).writeStream.foreachBatch(take)
    refusal = pytest.raises(Exception, match="could leave rows behind")
    with nullcontext() if ADMISSION else refusal:
        run(writer, tmp_path / "checkpoint")
    assert seen == ([[1], [2]] if ADMISSION else [])


def test_write_stream_keeps_a_running_total_through_a_replay(spark, catalog, tmp_path):
    source, totals = catalog.create_table("db.t", "k STRING, v BIGINT"), keyed(catalog, "db.totals")
    put(source, a=1, b=2)
    summed = spark.readStream.format("lakehouse").load(source.location).groupBy("k").sum("v").toDF("k", "v")
    writer = write_stream(summed, totals).outputMode("update")
    run(writer, tmp_path / "checkpoint")
    forget_the_last_commit(tmp_path / "checkpoint")
    put(source, a=10)
    # One run replays the unfinished batch and takes the new one. PySpark 4.1 needs telling.
    spark.conf.set(WRAPPER, not ADMISSION)
    try:
        run(writer, tmp_path / "checkpoint")
    finally:
        spark.conf.unset(WRAPPER)
    assert pairs(totals.read()) == [("a", 11), ("b", 2)]
    assert len(totals.snapshots()) == 2
    with pytest.raises(InvalidInput, match="takes a streaming DataFrame"):
        write_stream(spark.range(1), totals)


def test_write_stream_refuses_to_add_complete_results(spark, catalog):
    table = catalog.create_table("d.totals", "count BIGINT")
    totals = spark.readStream.format("rate").load().groupBy().count()

    with pytest.raises(InvalidInput, match="Pass overwrite=True"):
        write_stream(totals, table).queryName("totals").outputMode("complete")
    with pytest.raises(InvalidInput, match="Pass overwrite=True"):
        write_stream(totals, table).start(outputMode="Complete")
    write_stream(totals, table, overwrite=True).outputMode("complete")
