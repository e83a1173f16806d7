"""Executors that differ from the driver: in our code, in their libraries, or in what their disks hold."""

import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

from lakehouse_assets import cdc
from lakehouse_assets.common import build
from lakehouse_assets.spark import read, write
from lakehouse_assets.spark.actions import session_settings
from lakehouse_assets.spark.file_urls import HADOOP_AWS, hadoop_urls
from lakehouse_assets.spark.frames import to_arrow
from lakehouse_assets.spark.package_archive import SHIP, _archive
from lakehouse_assets.spark.runner import spark_runner
from lakehouse_assets.spark.session import setting
from storage_core import Catalog, InvalidInput, Unavailable
from storage_core.files.locations import open_store

# Each process finds its own working folder here, as each machine finds its own disk under one path.
OWN_DISK = "/proc/self/cwd"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def complaint_of_executor(path, driver):
    """What a Python with `path` ahead of its installed packages says to a driver's build."""
    code = f"from lakehouse_assets.common.build import require; require(*{tuple(driver)!r})"
    done = subprocess.run(
        [sys.executable, "-P", "-c", code],
        env={"PYTHONPATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    return done.stderr.strip().rpartition("\n")[2]


def test_the_archive_and_a_copy_are_the_same_build_until_a_line_differs(tmp_path):
    archive = _archive()[1]
    assert complaint_of_executor(archive, build.here()) == ""
    shutil.unpack_archive(archive, tmp_path)
    assert complaint_of_executor(tmp_path, build.here()) == ""
    with Path(tmp_path, "storage_core/lsm/picker.py").open("a") as file:
        file.write("LIMIT = 1\n")
    complaint = complaint_of_executor(tmp_path, build.here())
    assert f"from {tmp_path}/lakehouse_assets, but the driver runs {build.here()}." in complaint


def test_the_lowest_versions_are_those_declared():
    lowest = dict(build.here().lowest)
    declared = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    assert "0" not in lowest.values()
    assert f'"pyarrow>={lowest["pyarrow"]}"' in declared


@pytest.mark.parametrize(
    ("differences", "complaint"),
    [
        (
            {"version": "9.0", "digest": "f" * 64, "host": "elsewhere"},
            r"runs lakehouse-assets [\d.]+ \(build \w{8}\) from .* the driver runs 9.0 \(build f{8}\)",
        ),
        (
            {"lowest": (("numpy", "1"), ("pyarrow", "999.1"), ("absent", "2"))},
            r"has pyarrow [\d.]+ and no absent\. .* pip install 'pyarrow>=999\.1' 'absent>=2'$",
        ),
    ],
)
def test_an_unfit_executor_is_named_and_writes_nothing(spark, catalog, monkeypatch, differences, complaint):
    table = catalog.create_table("db.t", "id BIGINT")
    driver = build.here()._replace(**differences)
    monkeypatch.setattr(build, "here", lambda: driver)
    with pytest.raises(Unavailable, match=f"^Unfit Spark executor: .*{complaint}"):
        write(spark.range(3), table)
    assert not list(Path(table.location).rglob("data-*"))


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("pythonExec", "/no/python", "cannot run /no/python. Name the executors' Python"),
        ("pythonVer", "3.9", r"run Python 3\.\d+, but the driver runs Python 3\.9\. Name"),
    ],
)
def test_a_missing_or_different_python_is_named(spark, monkeypatch, name, value, complaint):
    monkeypatch.setattr(spark.sparkContext, name, value)
    with pytest.raises(Unavailable, match=f"^Spark's executors {complaint}"):
        spark_runner(spark)([int])


def test_a_missing_module_is_named(spark):
    with pytest.raises(Unavailable, match=r"^Spark's executors cannot import my_helpers\. Install it"):
        spark_runner(spark)([lambda: __import__("my_helpers")])


def test_a_setting_is_true_or_false(spark):
    with (
        session_settings(spark, {SHIP: "yes"}),
        pytest.raises(InvalidInput, match="true or false, not 'yes'"),
    ):
        setting(spark, SHIP, default=True)


def test_spark_gets_files_on_s3_only_if_asked_and_only_whole_ones(spark, minio):
    store = open_store(bucket := minio.new_bucket(), minio.storage_options)
    for name, size in {"whole": 3, "emptied": 0, "_hidden": 3}.items():
        store.put(f"{bucket}/dt=a%3Ab/{name}.parquet", b"x" * size)
    sizes = {f"{bucket}/dt=a%3Ab/{name}.parquet": 3 for name in ("whole", "emptied", "_hidden", "gone")}
    assert hadoop_urls(spark, store, sizes) == {}
    with session_settings(spark, {HADOOP_AWS: "true"}):
        (url,) = hadoop_urls(spark, store, sizes).values()
    assert url == f"s3a://{bucket.removeprefix('s3://')}/dt=a%3Ab/whole.parquet"


def test_asking_for_hadoop_aws_without_its_jars_is_named(spark, minio):
    catalog = Catalog(minio.new_bucket(), storage_options=minio.storage_options)
    table = catalog.create_table("db.t", "id BIGINT")
    table.write(pa.table({"id": [1]}))
    with session_settings(spark, {HADOOP_AWS: "true"}), pytest.raises(Unavailable, match="has no hadoop-aws"):
        read(spark, table)
    assert to_arrow(read(spark, table))["id"].to_pylist() == [1]


@on_linux
def test_a_folder_that_executors_lack_is_refused(spark, catalog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = Catalog(f"{OWN_DISK}/drivers-own").create_table("db.t", "id BIGINT", primary_key=["id"])
    table.write(pa.table({"id": [1]}))
    table.write(pa.table({"id": [1]}))
    with pytest.raises(Unavailable, match=r"drivers-own is not there for a task on .* give an s3:// URL"):
        write(spark.range(3), table)
    with pytest.raises(Unavailable, match="drivers-own is not there"):
        to_arrow(read(spark, table))
    assert table.read()["id"].to_pylist() == [1]

    (tmp_path / "messages").mkdir()
    (tmp_path / "messages/t.jsonl").write_text('{"id": 1}\n')
    tables = {"t": cdc.TableSpec(primary_key="id")}
    results = cdc.sync(catalog, f"{OWN_DISK}/messages", "ods", tables, engine="spark", spark=lambda: spark)
    assert "messages is not there for a task" in str(results["t"].error)


@on_linux
def test_files_that_executors_wrote_to_their_own_disk_are_not_committed(spark, tmp_path, monkeypatch):
    for machine in ("driver", "executor"):
        (tmp_path / machine / "warehouse").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "driver")
    table = Catalog(f"{OWN_DISK}/warehouse").create_table("db.t", "id BIGINT")
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\ncd "{tmp_path}/executor" && exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(spark.sparkContext, "pythonExec", str(python))
    monkeypatch.setitem(spark.sparkContext.environment, "PYTHONPATH", str(Path(__file__).parents[3]))
    with pytest.raises(Unavailable, match="but the driver does not see it, so nothing was committed"):
        write(spark.range(3, numPartitions=1), table)
    assert list(tmp_path.glob("executor/warehouse/db.db/t/*/data-*"))
    assert table.latest_snapshot() is None
