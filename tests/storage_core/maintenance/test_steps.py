from pathlib import Path

import pyarrow as pa

from storage_core.engine import maintenance_of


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
