"""The AWS credential chain, with temporary credentials that MinIO's STS limits to the documented policy."""

import json
import logging
import os
import re
import traceback
from datetime import UTC, datetime, timedelta
from pathlib import Path

import botocore.session
import pyarrow as pa
import pytest

from storage_core import Catalog, Unavailable
from tests.support.s3_proxy import error

ROW = pa.table({"id": [1]})


@pytest.fixture(autouse=True)
def _no_outside_credentials(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("BOTO_CONFIG", str(tmp_path / "boto"))


@pytest.fixture
def bucket(minio, proxy, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.storage_options["endpoint_url"])
    return minio.new_bucket()


@pytest.fixture
def issue(minio, bucket):
    """Makes credentials with the policy of docs/concepts/storage.md, for the prefix "warehouse"."""
    page = (Path(__file__).parents[3] / "docs/concepts/storage.md").read_text()
    policy = re.search(r"```json\n(.*?)```", page, re.DOTALL)[1].replace(
        "my-bucket", bucket.removeprefix("s3://")
    )
    sts = botocore.session.Session().create_client(
        "sts",
        region_name="us-east-1",
        endpoint_url=minio.endpoint,
        aws_access_key_id=minio.storage_options["key"],
        aws_secret_access_key=minio.storage_options["secret"],
    )
    role = {"RoleArn": "arn:minio:iam:::role/unused", "RoleSessionName": "test", "DurationSeconds": 900}
    return lambda: sts.assume_role(**role, Policy=policy)["Credentials"]


def reject(proxy, credentials):
    """MinIO issues no token for less than 15 minutes, so the proxy gives S3's answer to an expired one."""
    proxy.meddle = lambda request: (
        error(400, "ExpiredToken", f"The token {credentials['SessionToken']} has expired.")
        if request.headers.get("x-amz-security-token") == credentials["SessionToken"]
        else None
    )


def export(monkeypatch, credentials):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", credentials["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", credentials["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", credentials["SessionToken"])


def test_the_least_policy_allows_a_whole_life_on_one_prefix(bucket, issue, minio, monkeypatch):
    export(monkeypatch, issue())
    catalog = Catalog(f"{bucket}/warehouse")
    table = catalog.create_table("d.t", "id BIGINT", primary_key=["id"])
    for n in range(3):
        table.write(pa.table({"id": [n]}), commit_id=("test", n))
    table.create_tag("three")
    table.compact(full=True)
    table.rollback(2)
    table.alter(add={"v": "INT"})
    assert table.expire_snapshots(retain_last=1).snapshots
    table.remove_orphan_files()
    with catalog._store.writer(f"{table.location}/large") as sink:
        sink.write(bytes(17 << 20))
    assert (catalog.tables(), table.count(), table.count(tag="three")) == (["d.t"], 2, 3)
    catalog.drop_table("d.t")
    assert minio.fs.find(bucket) == []
    for outside in (bucket, f"{bucket}/warehouse2"):
        with pytest.raises(Unavailable, match="AccessDenied"):
            Catalog(outside).create_table("d.t", "id BIGINT")


def test_a_token_that_runs_out_is_renewed_by_its_provider(bucket, issue, proxy, tmp_path):
    def provide(credentials, lasting):
        expiry = (datetime.now(UTC) + lasting).isoformat()
        (tmp_path / "issued").write_text(json.dumps(credentials | {"Version": 1, "Expiration": expiry}))

    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path / 'issued'}\n")
    provide(old := issue(), timedelta(minutes=2))
    table = Catalog(f"{bucket}/warehouse").create_table("d.t", "id BIGINT")
    provide(new := issue(), timedelta(hours=1))
    tokens = set()
    proxy.meddle = lambda request: tokens.add(request.headers["x-amz-security-token"])
    table.write(ROW)
    assert tokens == {new["SessionToken"]} != {old["SessionToken"]}


@pytest.mark.parametrize("source", ["file", "environment"])
def test_a_token_that_is_replaced_mid_write_is_found(bucket, issue, proxy, tmp_path, monkeypatch, source):
    def provide(given):
        if source == "environment":
            return export(monkeypatch, given)
        return (tmp_path / "credentials").write_text(
            f"[default]\naws_access_key_id={given['AccessKeyId']}\n"
            f"aws_secret_access_key={given['SecretAccessKey']}\naws_session_token={given['SessionToken']}\n"
        )

    def batches():
        yield from ROW.to_batches()
        provide(issue())
        reject(proxy, old)
        yield from ROW.to_batches()

    provide(old := issue())
    table = Catalog(f"{bucket}/warehouse").create_table("d.t", "id BIGINT")
    table.write(pa.RecordBatchReader.from_batches(ROW.schema, batches()))
    assert table.count() == 2


def test_secrets_show_nowhere(bucket, issue, minio, proxy, caplog):
    caplog.set_level(logging.INFO)
    given = issue()
    options = {
        "key": given["AccessKeyId"],
        "secret": given["SecretAccessKey"],
        "token": given["SessionToken"],
    }
    catalog = Catalog(f"{bucket}/warehouse", storage_options=options)
    table = catalog.create_table("d.t", "id BIGINT")
    shown = [catalog, table, table.write(ROW), table._history.current(), vars(catalog._store)]
    reject(proxy, given)
    with pytest.raises(Unavailable, match=r"ExpiredToken.*Give valid credentials") as caught:
        table.read()
    stored = [minio.fs.cat_file(path) for path in minio.fs.find(bucket)]
    text = repr([shown, stored, traceback.format_exception(caught.value), caplog.text])
    assert [name for name, secret in options.items() if secret in text] == []


def test_no_credentials_is_one_clear_error(bucket, proxy):
    with proxy.counting() as made, pytest.raises(Unavailable, match="AWS credential chain"):
        Catalog(bucket).tables()
    assert made == []
