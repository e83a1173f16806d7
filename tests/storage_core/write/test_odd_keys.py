"""Keys and partition values at the edges: NaN, signed zero, long text and far dates."""

import numpy as np
import pyarrow as pa
import pytest

from storage_core import InvalidInput
from tests.support.tables import contents, data, data_files

NANS = {
    "DOUBLE": np.array([0x7FF8 << 48, 0xFFF8 << 48, (0x7FF8 << 48) + 7], np.uint64).view(np.float64),
    "FLOAT": np.array([0x7FC0 << 16, 0xFFC0 << 16, (0x7FC0 << 16) + 7], np.uint32).view(np.float32),
}
LAYOUTS = {
    "partition": {"primary_key": ["p", "k"], "partition_by": ["p"]},
    "cross-partition": {"primary_key": ["k"], "partition_by": ["p"]},
    "fixed buckets": {"primary_key": ["p", "k"], "options": {"bucket": 16}},
    "dynamic buckets": {"primary_key": ["p", "k"], "options": {"dynamic-bucket.target-row-num": 1}},
}


@pytest.mark.parametrize("kind", NANS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_nan_is_one_value(catalog, kind, layout):
    table = catalog.create_table("d.t", f"p {kind}, k INT, v INT", **LAYOUTS[layout])
    for v in range(3):
        table.write(data(p=NANS[kind][v : v + 1], k=[1], v=[v]))
        assert contents(table, columns=["k", "v"]) == [(1, v)]
    assert table.lookup(data(p=NANS[kind][1:2], k=[1]))["v"].to_pylist() == [2]
    assert table.verify().ok
    table.write(data(p=NANS[kind][1:2], k=[1], _row_kind=["-D"]))
    assert table.count() == 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_zero_keeps_one_row(catalog, layout):
    table = catalog.create_table("d.t", "p DOUBLE, k INT, v INT", **LAYOUTS[layout])
    for v, zeros in enumerate(([0.0, -0.0], [-0.0, 0.0], [-0.0])):
        table.write(data(p=zeros, k=[1] * len(zeros), v=[v] * len(zeros)))
    want = {"-0.0": 2} | ({} if layout == "cross-partition" else {"0.0": 1})
    assert sorted((str(p), v) for p, _, v in contents(table)) == sorted(want.items())


@pytest.mark.parametrize(("longest", "more"), [("x" * 253, "x"), ("é" * 126, "é"), ("/" * 84, "/")])
def test_a_partition_value_too_long_for_a_folder_is_refused(catalog, tmp_path, longest, more):
    table = catalog.create_table("d.t", "p STRING, k INT", partition_by=["p"])
    rows = data(p=["a", longest + more], k=[1, 2])
    with table.buffered_writer(log=tmp_path / "log") as writer:
        for write in (table.write, table.overwrite, writer.write):
            with pytest.raises(InvalidInput, match=r"column 'p'.*room for 253"):
                write(rows)
        assert not data_files(table)
        writer.write(data(p=[longest, " " * 300], k=[1, 2]))
    assert contents(table) == [(" " * 300, 2), (longest, 1)]


@pytest.mark.parametrize(
    ("kind", "ends"),
    [
        ("DATE", pa.array([-(2**31), 2**31 - 1], pa.date32())),
        ("TIMESTAMP(3)", pa.array([-(2**62), 2**62], pa.timestamp("ms"))),
        ("TIMESTAMP_LTZ(6)", pa.array([-(2**62), 2**62], pa.timestamp("us", "UTC"))),
    ],
)
def test_system_tables_take_far_dates(catalog, kind, ends):
    table = catalog.create_table(
        "d.t", f"p {kind}, k {kind}, v {kind}", primary_key=["k"], partition_by=["p"]
    )
    table.write(data(p=ends, k=ends, v=ends))
    assert sorted(table.system("files")["min_key"].to_pylist()) == [f"[{end.value}]" for end in ends]
    for name in ("partitions", "buckets", "audit_log"):
        assert table.system(name).num_rows == 2
    assert table.count(where="v > '2000-01-01'") == 1
    assert table.verify().ok
    with pytest.raises(InvalidInput, match="lives in"):
        table.overwrite(data(p=ends[1:], k=ends[:1]), where="p > '2000-01-01'")
