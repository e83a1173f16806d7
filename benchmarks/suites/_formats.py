"""Our table and the peers' behind one interface, each peer in the set-ups that its docs offer."""

import re
from datetime import timedelta
from functools import partial
from itertools import count

from benchmarks.suites._older_formats import Hudi, Paimon, start_older_spark
from benchmarks.suites._spark import BUCKETS, CORES, Format, parquet, session
from lakehouse_assets.spark import read, write
from lakehouse_assets.spark.actions import session_settings
from storage_core import Catalog
from tests.support.tools import TOOLS

_SETTINGS = {
    "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions,"
    "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    # Joins by hash, and bucket by bucket where a table has buckets.
    "spark.sql.join.preferSortMergeJoin": "false",
    "spark.sql.adaptive.maxShuffledHashJoinLocalMapThreshold": "64m",
    "spark.sql.sources.v2.bucketing.shuffle.enabled": "true",
    "spark.sql.requireAllClusterKeysForCoPartition": "false",
    "spark.sql.iceberg.planning.preserve-data-grouping": "true",
    # Delta reads its log in 50 tasks otherwise.
    "spark.databricks.delta.snapshotPartitions": str(CORES),
    # As Iceberg does by default. Delta's 5% would rewrite the table every ten upserts.
    "spark.databricks.delta.optimize.maxDeletedRowsRatio": "0.3",
}
# A peer's compaction joins the files that are below this share of the table.
_SMALL_SHARE = 0.02
_numbers = count()


def peer_session(bench):
    spark = session(bench, _SETTINGS, jars="spark-peers")
    start_older_spark(bench)
    for name in ("Iceberg", "Delta"):
        [jar] = (TOOLS / "spark-peers").glob(f"{name.lower()}-spark*.jar")
        bench.versions[name] = re.search(r"-([\d.]+)\.jar", jar.name)[1]
    return spark


class Ours(Format):
    def __init__(self, spark, data, folder, options=None):
        super().__init__(spark, data, folder)
        options = {"bucket": str(BUCKETS)} | (options or {})
        self.table = Catalog(folder).create_table("db.t", data.schema, primary_key=data.key, options=options)

    def load(self):
        self.upsert(self.data.path)

    def upsert(self, path):
        write(parquet(self.spark, self.data, path), self.table)

    def compact(self):
        """Each write has done what was due."""

    def read(self):
        return read(self.spark, self.table)

    def tag(self, name):
        self.table.create_tag(name)

    def expire(self):
        self.table.expire_snapshots(retain_last=1, older_than=timedelta(0))


class Peer(Format):
    def load(self):
        self.spark.sql(f"{self.creation} AS SELECT * FROM {{rows}}", rows=parquet(self.spark, self.data))
        self.small_bytes = max(int(self.size() * _SMALL_SHARE), 1)

    def upsert(self, path):
        same_key = " AND ".join(f"t.{name} = s.{name}" for name in self.data.key)
        parquet(self.spark, self.data, path).createOrReplaceTempView("changes")
        self.spark.sql(
            f"MERGE INTO {self.name} t USING changes s ON {same_key} "
            "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
        )

    def read(self):
        return self.spark.table(self.name)


class Iceberg(Peer):
    def __init__(self, spark, data, folder, *, mode, version, bucketed):
        super().__init__(spark, data, folder)
        self.catalog = f"iceberg{next(_numbers)}"
        self.name = f"{self.catalog}.db.t"
        settings = {"": "org.apache.iceberg.spark.SparkCatalog", ".type": "hadoop", ".warehouse": str(folder)}
        for key, value in settings.items():
            spark.conf.set(f"spark.sql.catalog.{self.catalog}{key}", value)
        buckets = f"PARTITIONED BY (bucket({BUCKETS}, {data.key[0]}))" if bucketed else ""
        self.creation = f"""
            CREATE TABLE {self.name} USING iceberg {buckets} TBLPROPERTIES (
                'format-version' = '{version}', 'write.merge.mode' = '{mode}',
                'write.merge.distribution-mode' = 'none', 'write.spark.fanout.enabled' = 'true',
                'write.parquet.compression-codec' = 'zstd', 'write.parquet.compression-level' = '1'
            )"""

    def compact(self):
        self._call("rewrite_data_files", f"options => map('min-file-size-bytes', '{self.small_bytes}')")

    def tag(self, name):
        self.spark.sql(f"ALTER TABLE {self.name} CREATE TAG {name}")

    def expire(self):
        self._call("expire_snapshots", "older_than => TIMESTAMP '9999-01-01', retain_last => 1")
        # What 'write.metadata.delete-after-commit.enabled' would have deleted on the way.
        versions = (self.folder / "db/t/metadata").glob("v*.metadata.json")
        for path in sorted(versions, key=lambda path: int(path.name[1:].partition(".")[0]))[:-1]:
            path.unlink()

    def _call(self, procedure, arguments):
        self.spark.sql(f"CALL {self.catalog}.system.{procedure}(table => 'db.t', {arguments})").collect()


class Delta(Peer):
    def __init__(self, spark, data, folder, *, vectors):
        super().__init__(spark, data, folder)
        self.name = f"delta.`{folder}`"
        properties = f"'delta.enableDeletionVectors' = '{vectors}'"
        self.creation = f"CREATE TABLE {self.name} USING delta TBLPROPERTIES ({properties})"

    def compact(self):
        limit = {"spark.databricks.delta.optimize.minFileSize": str(self.small_bytes)}
        with session_settings(self.spark, limit):
            self.spark.sql(f"OPTIMIZE {self.name}").collect()

    def tag(self, name):
        """Delta has no tags. It keeps a day's version by keeping all that are younger."""

    def expire(self):
        """So nothing may go."""


SET_UPS = {
    "Iceberg v2 copy-on-write": partial(Iceberg, mode="copy-on-write", version=2, bucketed=False),
    "Iceberg v2 merge-on-read": partial(Iceberg, mode="merge-on-read", version=2, bucketed=False),
    "Iceberg v3 merge-on-read": partial(Iceberg, mode="merge-on-read", version=3, bucketed=False),
    "Iceberg v2 merge-on-read in buckets": partial(Iceberg, mode="merge-on-read", version=2, bucketed=True),
    "Iceberg v3 merge-on-read in buckets": partial(Iceberg, mode="merge-on-read", version=3, bucketed=True),
    "Delta copy-on-write": partial(Delta, vectors="false"),
    "Delta merge-on-read": partial(Delta, vectors="true"),
    "Paimon copy-on-write": partial(Paimon, options={"full-compaction.delta-commits": 1}),
    "Paimon merge-on-read": Paimon,
    "Hudi copy-on-write": partial(Hudi, kind="cow"),
    "Hudi merge-on-read": partial(Hudi, kind="mor"),
    "Hudi merge-on-read with Parquet logs": partial(
        Hudi, kind="mor", options={"hoodie.logfile.data.block.format": "parquet"}
    ),
}
# The fastest of each, by the suite `spark_set_ups`.
PEERS = {
    "Iceberg": SET_UPS["Iceberg v3 merge-on-read in buckets"],
    "Delta": SET_UPS["Delta merge-on-read"],
    "Paimon": SET_UPS["Paimon merge-on-read"],
    "Hudi": SET_UPS["Hudi merge-on-read with Parquet logs"],
}
