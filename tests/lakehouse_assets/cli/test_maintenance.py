"""The commands that a scheduler runs: what they do, what they report, and how they end."""

import os
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from lakehouse_assets import index
from storage_core import CommitUnknown, InvalidInput, Unavailable, ambient
from storage_core.engine import Maintenance

JSON = ("-o", "json")


def stored(tmp_path):
    return {path: path.read_bytes() for path in (tmp_path / "warehouse").rglob("*") if path.is_file()}


def test_compact_and_expire(cli, table):
    for flags, status, files in (["--dry-run"], "due", 3), ([], "updated", 3), ([], "unchanged", 0):
        (done,) = cli("compact", "db.t", "--full", *flags, *JSON).rows
        assert (done["status"], done["files_compacted"]) == (status, files)
    for flag, status in ("--dry-run", "due"), ("--yes", "updated"):
        (done,) = cli("expire", "db", "--retain-last", 1, flag, *JSON).rows
        assert (done["status"], done["snapshots_expired"]) == (status, 3)
    assert [snapshot.id for snapshot in table.snapshots()] == [4]
    assert table.read().to_pylist() == [{"id": 1, "v": "c"}]


def test_each_kind_of_expiry_can_run_alone(cli, catalog):
    options = {"partition.expiration-time": "30 d", "record-level.expire-time": "1 d"}
    options |= {
        "record-level.time-field": "at",
        "tag.automatic-creation": "process-time",
        "write-only": "true",
    }
    table = catalog.create_table("db.e", "day STRING, at BIGINT", partition_by=["day"], options=options)
    now = datetime.now(UTC)
    today = now.date().isoformat()
    table.write(pa.table({"day": ["2001-01-01", today, today], "at": [int(now.timestamp())] * 2 + [1]}))
    orphan = f"{table.location}/manifest/manifest-left"
    os.close(os.open(orphan, os.O_CREAT))

    def state():
        return table.count(), len(table.tags()), os.path.exists(orphan), table.snapshots()[0].id == 1  # noqa: PTH110

    for flags, after in (
        (["partitions"], (2, 0, True, True)),
        (["rows"], (1, 0, True, True)),
        (["tags"], (1, 1, True, True)),
        (["orphans", "--orphans-after", "0s"], (1, 1, False, True)),
        (["snapshots", "--retain-last", 1], (1, 1, False, False)),
    ):
        assert cli("expire", "--only", *flags, "--yes", *JSON).rows[0]["status"] == "updated"
        assert state() == after, flags


def test_maintain_stores_its_policy_and_follows_it(cli, table, tmp_path):
    policy = ["--keep-snapshots", "7d", "--compact-at", 3, "--tag-every", "day", "--keep-tags", 2, *JSON]
    before = stored(tmp_path)
    (planned,) = cli("maintain", *policy, "--dry-run").rows
    assert stored(tmp_path) == before
    (done,) = cli("maintain", *policy, "--yes").rows
    yesterday = (datetime.now(UTC) - timedelta(days=1)).date().isoformat()
    for record in planned, done:
        assert (record["files_compacted"], record["tags_created"]) == (3, [yesterday])
    assert (table.options["snapshot.time-retained"], table.options["tag.num-retained-max"]) == ("7d", "2")
    assert cli("maintain", *policy, "--yes").rows[0]["status"] == "unchanged"

    table.delete_tag(yesterday)
    assert cli("auto-tag", "--yes", *JSON).rows[0]["tags_created"] == [yesterday]


@pytest.mark.parametrize("command", ["expire", "maintain"])
def test_a_week_of_history_stays_unless_the_table_says_otherwise(cli, catalog, monkeypatch, command):
    own = {"db.a": {}, "db.b": {"snapshot.time-retained": "1 h"}, "db.c": {"snapshot.num-retained.max": 10}}
    for name, options in own.items():
        table = catalog.create_table(name, "i INT", options={"compaction.min.file-num": 99, **options})
        for i in range(12):
            table.write(pa.table({"i": [i]}))
    now = ambient.now_ms()
    for days, expired in (6, [0, 2, 2]), (8, [2, 0, 0]):
        monkeypatch.setattr(ambient, "now_ms", lambda days=days: now + days * 86_400_000)
        for flag in "--dry-run", "--yes":
            assert [it["snapshots_expired"] for it in cli(command, flag, *JSON).rows] == expired


DELETING = [
    ["expire", "--retain-last", "1"],
    ["maintain", "--compact-at", "2"],
    ["auto-tag"],
    ["rollback", "db.t", "--snapshot", "1"],
    ["tag", "db.t", "kept", "--delete"],
    ["import", "db.t", "rows.csv", "--overwrite"],
]


@pytest.mark.parametrize("command", DELETING, ids=lambda command: command[0])
def test_nothing_is_deleted_without_consent(cli, table, tmp_path, typing, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("id,v\n2,x\n")
    table.create_tag("kept")
    table.alter(options={"tag.automatic-creation": "process-time"})
    before = stored(tmp_path)

    unattended = cli(*command)
    assert (unattended.code, "--yes" in unattended.err) == (2, True)
    if "--dry-run" in unattended.err:
        assert cli(*command, "--dry-run", *JSON).rows[0]["status"] == "due"
    typing("", "y")
    declined = cli(*command)
    assert (declined.code, declined.out, "[y/N]" in declined.err) == (1, "", True)
    assert stored(tmp_path) == before
    assert cli(*command).code == 0
    assert stored(tmp_path) != before


def test_a_damaged_table_stops_no_other(cli, catalog, table, tmp_path):
    catalog.create_table("db.a", "i INT").write(pa.table({"i": [1]}))
    (tmp_path / "warehouse/db.db/a/schema/schema-0").write_text("{")
    run = cli("compact", "--full", *JSON)
    assert [(it["table"], it["status"]) for it in run.records] == [
        ("db.a", "damaged"),
        (table.name, "updated"),
    ]
    assert (run.code, "schema-0" in run.records[0]["error"], "schema-0" in run.err) == (4, True, True)
    assert [cli(command).code for command in ("tables", "verify", "reindex", "refresh")] == [4] * 4


@pytest.mark.parametrize(
    ("failures", "code"),
    [
        ([Unavailable("down"), Unavailable("down")], 75),
        ([Unavailable("down"), CommitUnknown("lost")], 5),
        ([Unavailable("down"), InvalidInput("wrong")], 1),
        ([Unavailable("down"), ZeroDivisionError()], 70),
        ([KeyboardInterrupt()], 130),
    ],
)
def test_the_status_asks_for_a_retry_only_if_that_can_mend_everything(
    cli, catalog, monkeypatch, failures, code
):
    def fail(*_, **__):
        raise failures.pop(0)

    for name in ("db.a", "db.b"):
        catalog.create_table(name, "i INT")
    monkeypatch.setattr(Maintenance, "compact", fail)
    assert cli("compact").code == code


def test_verify_names_a_missing_file(cli, table, tmp_path):
    (sound,) = cli("verify", table.name, *JSON).rows
    assert (sound["status"], sound["files"], sound["records"]) == ("sound", 3, 3)
    lost = max(tmp_path.rglob("data-*.parquet"), key=lambda path: path.stat().st_mtime_ns)
    lost.unlink()
    run = cli("verify", *JSON)
    assert (run.code, lost.name in run.records[0]["problems"][0], lost.name in run.err) == (4, True, True)
    assert cli("verify", "--snapshot", 1).code == 0


def test_rollback_says_what_it_would_undo(cli, table):
    table.write(pa.table({"id": [2, 3], "v": ["x", "y"]}))
    table.write(pa.table({"id": [1, 2, 4, 5, 6], "v": ["z"] * 5, "_row_kind": ["-D"] + ["+I"] * 4}))
    moment = table.snapshot(4).time.isoformat()
    (planned,) = cli("rollback", "db.t", "--timestamp", moment, "--dry-run", *JSON).rows
    counts = [planned[name] for name in ("to_snapshot", "rows_removed", "rows_restored", "rows_reverted")]
    assert counts == [4, 3, 1, 1]
    assert cli("rollback", "db.t", "--snapshot", 4, "--yes", *JSON).rows[0]["snapshot"] == 6
    assert table.read()["v"].to_pylist() == ["c", "x", "y"]


def test_reindex_makes_and_updates_indexes(cli, catalog, table):
    def reindex(*flags):
        return [(it["table"], it["status"], it["action"]) for it in cli("reindex", *flags, *JSON).rows]

    declared = ["idx.v", "--of", "db.t", "--columns", "v"]
    assert (reindex(*declared, "--dry-run"), catalog.tables()) == ([("idx.v", "due", None)], ["db.t"])
    assert reindex(*declared) == [("idx.v", "updated", "full")]
    assert reindex() == reindex("--dry-run") == [("idx.v", "unchanged", None)]
    table.write(pa.table({"id": [2], "v": ["d"]}))
    assert reindex("--dry-run") == [("idx.v", "due", None)]
    assert reindex("idx") == [("idx.v", "updated", "incremental")]
    assert catalog.table("idx.v").read().to_pydict() == {"v": ["c", "d"], "id": [1, 2]}
    assert index.lag(catalog, index.Index("idx.v", "db.t", ["v"])) is None
    assert [it["kind"] for it in cli("tables", *JSON).rows] == ["table", "index"]
    assert "computed from other tables" in cli("import", "idx.v", "rows.csv").err
    assert [cli("reindex", "db.t").code, cli("refresh", "db.t").code] == [1, 1]


def test_refresh_takes_each_table_after_its_inputs(spark, cli, catalog, table):
    def refresh(*flags):
        return [(it["table"], it["status"]) for it in cli("refresh", *flags, *JSON).rows]

    made = cli(
        "sql",
        "CREATE MATERIALIZED TABLE m.z (PRIMARY KEY (id)) FRESHNESS = INTERVAL '1' DAY AS SELECT * FROM db.t;"
        "CREATE MATERIALIZED TABLE m.a (PRIMARY KEY (id)) AS SELECT id, upper(v) AS v FROM m.z",
    )
    assert made.code == 0, made.err
    table.write(pa.table({"id": [1], "v": ["d"]}))
    assert refresh("--due") == [("m.z", "unchanged"), ("m.a", "unchanged")]
    assert refresh("--dry-run") == [("m.z", "due"), ("m.a", "due")]
    assert refresh() == [("m.z", "updated"), ("m.a", "updated")]
    assert catalog.table("m.a").read().to_pylist() == [{"id": 1, "v": "D"}]
