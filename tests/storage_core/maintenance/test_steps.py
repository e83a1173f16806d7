from pathlib import Path

import pyarrow as pa
import pytest

from storage_core.engine import maintenance_of
from storage_core.iceberg import versions


def test_a_dry_run_of_expiry_counts_on_the_policy_and_on_idle_readers_moving(catalog):
    table = catalog.create_table("d.t", "id INT", primary_key=["id"], options={"write-only": True})
    for _ in range(2):
        table.write(pa.table({"id": [1]}))
    table.set_consumer("reader.d.derived", 2)
    table.compact(full=True)
    policy = {"snapshot.num-retained.min": "1", "snapshot.num-retained.max": "1"}
    before = {path: path.read_bytes() for path in Path(table.location).rglob("*") if path.is_file()}

    planned = maintenance_of(table, policy, dry_run=True).expire()
    assert {path: path.read_bytes() for path in Path(table.location).rglob("*") if path.is_file()} == before
    assert (planned.snapshots_expired, planned.held_back_by) == (2, ())
    assert maintenance_of(table, policy).expire() == planned
    assert table.consumers() == {"reader.d.derived": 3}


@pytest.mark.parametrize("step", ["partitions", "rows", "compact"])
def test_each_step_that_commits_leaves_the_iceberg_view_current(catalog, step):
    rules = {
        "partitions": {"partition.expiration-time": "1 d"},
        "rows": {"record-level.expire-time": "1 d", "record-level.time-field": "at"},
    }
    table = catalog.create_table(
        "d.t",
        "id INT, day STRING, at INT",
        primary_key=["id", "day"],
        partition_by=["day"],
        options={"lakehouse.iceberg": True, "write-only": True, **rules.get(step, {})},
    )
    for _ in range(2):
        table.write(pa.table({"id": [1], "day": ["2001-01-01"], "at": [1]}))
    steps = maintenance_of(table)
    if step == "compact":
        steps.compact(full=True)
    else:
        steps.expire(only=[step])
    assert versions.newest(table._history.layout).table_snapshot == table.latest_snapshot().id == 3
