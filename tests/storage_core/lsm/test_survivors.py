import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from storage_core.datafiles import parquet
from storage_core.engine import plan_scan


@pytest.mark.parametrize("key", [["k"], ["s"], ["s", "k"]], ids="+".join)
@pytest.mark.parametrize(
    "options",
    [{}, {"sequence.field": "version"}, {"merge-engine": "first-row"}, {"deletion-vectors.enabled": "true"}],
    ids=str,
)
def test_the_records_that_remain_are_the_rows(catalog, monkeypatch, key, options):
    monkeypatch.setattr(parquet, "ROW_GROUP_ROWS", 16)
    table = catalog.create_table(
        "db.t", "k INT, s STRING, version INT, turn INT", primary_key=key, options={"bucket": "2"} | options
    )
    rng, model = np.random.default_rng(0), {}
    first_wins = "merge-engine" in options
    for turn, count in enumerate([200, 20, 60, 60]):
        if turn == 2:
            table.alter(options={"write-only": "true"})
        keys, versions = rng.choice(250, count, replace=False).tolist(), rng.integers(3, size=count).tolist()
        kinds = rng.choice(["+I"] if first_wins else ["+I", "+U", "-D"], count).tolist()
        columns = [keys, [f"s{k}" for k in keys], versions, [turn] * count, kinds]
        table.write(pa.table(columns, names=[*table.schema.names, "_row_kind"]))
        for k, version, kind in zip(keys, versions, kinds, strict=True):
            rank = (version * ("sequence.field" in options), -turn if first_wins else turn)
            model[k] = max(model.get(k, ()), (rank, turn, kind))

    for where, least in [(None, 0), ("k >= 150", 150)]:
        scan, found = plan_scan(table, where=where), []
        assert any(split.needs_merge for split in scan.splits)
        for split in scan.splits:
            records, gone = [], {int(n) for numbers in scan.reader.superseded(split) for n in numbers}
            for file in split.files:
                gone.update((scan.reader.deleted(split, file) + len(records)).tolist())
                records += pq.read_table(scan.reader.path(split, file)).to_pylist()
            found += [(r["k"], r["turn"]) for n, r in enumerate(records) if n not in gone and r["k"] >= least]
        assert sorted(found) == [
            (k, turn) for k, (_, turn, kind) in sorted(model.items()) if kind != "-D" and k >= least
        ]
