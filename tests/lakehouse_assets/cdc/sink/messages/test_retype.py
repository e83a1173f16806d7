"""Giving a stored column a type that its own cannot be widened to."""

import pytest

from tests.support.changes import insert


@pytest.mark.parametrize("column", ["v", "a.b"])
def test_a_column_declared_as_string_keeps_its_values_and_its_place(feed, column):
    feed.sync(insert(1, **{column: 5, "last": 1}))
    feed.declare(columns={column: "STRING"})
    feed.sync(insert(2, **{column: "five", "last": 2}))
    assert feed.values(column) == {1: "5", 2: "five"}
    assert feed.table().schema.names == ["id", column, "last"]
