"""A column's default, in a table that a sync writes."""

import pytest

from lakehouse_assets.cdc import TableSpec, sync
from tests.support.tables import contents


@pytest.mark.parametrize(
    ("name", "text", "want"),
    [
        ("1.jsonl", '{"id": 1}\n', ["new"]),
        ("1.jsonl", '{"id": 1}\n{"id": 2, "s": null}\n{"id": 3, "S": "x"}\n', ["new", None, "x"]),
        ("1.csv", "id\n1\n", ["new"]),
        ("1.csv", "id,s\n1,\n2,x\n", [None, "x"]),
    ],
)
def test_only_a_message_that_lacks_the_column_takes_it(catalog, tmp_path, name, text, want):
    table = catalog.create_table("ods.t", "id BIGINT, s STRING DEFAULT 'new'", primary_key=["id"])
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).write_text(text)
    assert sync(catalog, tmp_path / "in", "ods", {"t": TableSpec(primary_key="id")})["t"].error is None
    assert [s for _, s in contents(table)] == want
