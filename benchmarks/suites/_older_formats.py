"""Paimon's connector and Hudi, whose builds are for Spark 4.0. They get SQL in a process that runs it."""

import re
import sys
from itertools import count

from benchmarks.harness.older_spark import FOLDER, sql, start
from benchmarks.suites._spark import BUCKETS, SETTINGS, Format, scanned, summing
from lakehouse_assets.spark.session import _LOCAL_CONFIG
from lakehouse_assets.spark.types import to_spark_schema

_SETTINGS = SETTINGS | {
    "spark.sql.extensions": "org.apache.paimon.spark.extensions.PaimonSparkSessionExtensions,"
    "org.apache.spark.sql.hudi.HoodieSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.hudi.catalog.HoodieCatalog",
    "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    "spark.kryo.registrator": "org.apache.spark.HoodieSparkKryoRegistrar",
    "spark.paimon.write.use-v2-write": "true",  # a sixth quicker than its other writer
}
_numbers = count()


def start_older_spark(bench):
    if not (FOLDER / "fetched").exists():
        sys.exit(f".tools/{FOLDER.name} is missing: run the benchmarks with `make bench`.")
    version = start(_LOCAL_CONFIG | _SETTINGS | {"spark.sql.warehouse.dir": str(bench.folder())})
    for name in ("Paimon", "Hudi"):
        [jar] = FOLDER.glob(f"{name.lower()}-spark*.jar")
        bench.versions[name] = f"{re.search(r'-([0-9.]+)[.]jar', jar.name)[1]} on Spark {version}"


class OlderPeer(Format):
    def __init__(self, spark, data, folder):
        super().__init__(spark, data, folder)
        self.columns = ", ".join(
            f"{f.name} {f.dataType.simpleString()}" for f in to_spark_schema(data.schema)
        )

    def create(self, clauses, properties):
        pairs = ", ".join(f"'{key}' = '{value}'" for key, value in properties.items())
        sql(f"CREATE TABLE {self.name} ({self.columns}) {clauses} TBLPROPERTIES ({pairs})")

    def upsert(self, path):
        sql(
            f"CREATE OR REPLACE TEMP VIEW changes ({self.columns}) USING parquet OPTIONS (path '{path}')",
            f"INSERT INTO {self.name} SELECT * FROM changes",
        )

    def compact(self):
        """Each write has done what was due."""

    def scan(self):
        return self._summed(scanned(to_spark_schema(self.data.schema)))

    def checksum(self):
        return self._summed(self.data.schema.names)

    def _summed(self, values):
        return sql(f"SELECT {', '.join(summing(values))} FROM {self.name}")[0]


class Paimon(OlderPeer):
    def __init__(self, spark, data, folder, options=None):
        super().__init__(spark, data, folder)
        self.catalog, self.options = f"paimon{next(_numbers)}", options or {}
        self.name = f"{self.catalog}.db.t"
        sql(
            f"SET spark.sql.catalog.{self.catalog} = org.apache.paimon.spark.SparkCatalog",
            f"SET spark.sql.catalog.{self.catalog}.warehouse = {self.folder}",
        )

    def load(self):
        sql(f"CREATE DATABASE {self.catalog}.db")
        self.create("", {"primary-key": ",".join(self.data.key), "bucket": BUCKETS} | self.options)
        self.upsert(self.data.path)

    def tag(self, name):
        self._call("create_tag", f"tag => '{name}'")

    def expire(self):
        self._call("expire_snapshots", "retain_max => 1, retain_min => 1, max_deletes => 1000")

    def _call(self, procedure, arguments):
        sql(f"CALL {self.catalog}.sys.{procedure}(table => 'db.t', {arguments})")


class Hudi(OlderPeer):
    def __init__(self, spark, data, folder, *, kind, options=None):
        super().__init__(spark, data, folder)
        self.name = f"hudi{next(_numbers)}"
        self.options = {
            "type": kind,
            "primaryKey": ",".join(data.key),
            # A key's hash gives its file, so a write looks nothing up and needs no metadata table.
            "hoodie.index.type": "BUCKET",
            "hoodie.bucket.index.num.buckets": BUCKETS,
            "hoodie.metadata.enable": "false",
            "hoodie.embed.timeline.server": "false",  # it would listen beyond loopback
            "hoodie.parquet.compression.codec": "zstd",
            "hoodie.compact.inline": "false",
            "hoodie.log.compaction.inline": str(kind == "mor").lower(),
            "hoodie.log.compaction.blocks.threshold": 10,
        } | (options or {})

    def load(self):
        self.create(f"USING hudi LOCATION '{self.folder}'", self.options)
        sql("SET hoodie.spark.sql.insert.into.operation = bulk_insert")
        self.upsert(self.data.path)
        sql("SET hoodie.spark.sql.insert.into.operation = upsert")

    def tag(self, name):
        """Every version lies in the log files until the loaded files are rewritten."""

    def expire(self):
        """So nothing can go."""
