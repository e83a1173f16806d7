"""Arrow cannot search decimals, which a merge of files with several blocks would ask of it."""

import pyarrow as pa

from storage_core.datafiles.parquet import ROW_GROUP_ROWS


def test_files_of_several_blocks_are_merged_by_a_decimal_key(catalog):
    table = catalog.create_table(
        "db.t", "id DECIMAL(20, 0), n INT", primary_key=["id"], options={"bucket": 1}
    )
    count = 2 * ROW_GROUP_ROWS + 2
    for step in (1, 2):
        ids = pa.arange(0, count, step).cast(pa.decimal128(20, 0))
        table.write(pa.table({"id": ids, "n": pa.repeat(step, len(ids))}))
    assert table.read().sort_by("id")["n"].to_pylist() == [2, 1] * (count // 2)
    table.compact(full=True)
    assert table.count() == count
