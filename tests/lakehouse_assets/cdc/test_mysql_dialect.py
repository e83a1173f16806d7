"""MySQL's types and DDL mean the same in Canal's and Maxwell's messages as in the binary log."""

import pytest

from tests.support.changes import EPOCH_MS, canal, maxwell

LATER = EPOCH_MS + 5000


@pytest.mark.parametrize(
    ("sql", "names"),
    [
        ('ALTER TABLE "t" CHANGE "a" "x y" INT', ["x y", "b"]),
        ("ALTER TABLE t /*!80003 RENAME COLUMN a TO x */", ["x", "b"]),
        ("ALTER TABLE t CHANGE a prix€ INT AFTER b", ["prix€", "b"]),
        ("ALTER ONLINE TABLE shop.t NOWAIT RENAME COLUMN IF EXISTS a TO x", ["x", "b"]),
        ("ALTER TABLE t CHANGE t.a t.x INT", ["x", "b"]),
        ("ALTER TABLE t RENAME COLUMN a TO b, RENAME COLUMN b TO c", ["b", "c"]),
        ("ALTER TABLE t COMMENT '" + "x" * 70_000 + "', CHANGE a x INT", ["x", "b"]),
        ("ALTER TABLE shop.change ADD a2 INT UNIQUE KEY, RENAME INDEX a TO x", ["a", "b"]),
        ("ALTER EVENT e DO ALTER TABLE t CHANGE a x INT", ["a", "b"]),
    ],
    ids=lambda value: str(value)[:50],
)
@pytest.mark.parametrize("tool", ["canal", "maxwell"])
def test_a_rename_is_followed_however_it_is_written(feed, tool, sql, names):
    old, new = {"id": 1, "a": 1, "b": 2}, {"id": 2, **dict(zip(names, (3, 4), strict=True))}
    if tool == "canal":
        messages = canal("INSERT", old), canal("ALTER", sql=sql), canal("INSERT", new, at=LATER)
    else:
        messages = maxwell("insert", old), maxwell("table-alter", sql=sql), maxwell("insert", new, ts=LATER)
    feed.sync(messages[0])
    feed.sync(*messages[1:])
    assert feed.rows() == [{"id": 1, **dict(zip(names, (1, 2), strict=True))}, new]


@pytest.mark.parametrize("column", ["c INT NOT NULL", "(c INT, d INT DEFAULT 1)", "c INT AS (id + 1) STORED"])
def test_a_new_column_with_values_in_old_rows_stops_the_table(feed, column):
    feed.sync(canal("INSERT", {"id": 1}))
    assert "null here in older rows" in feed.error(canal("ALTER", sql=f"ALTER TABLE t ADD {column}"))


def test_a_table_that_is_renamed_without_the_word_to_is_told_of(feed):
    feed.sync(canal("INSERT", {"id": 1}))
    assert "renamed a table" in feed.sync(canal("ALTER", sql="ALTER TABLE t RENAME u"))["t"].warnings[0]


def row(key, flag, ratio):
    return canal(
        "INSERT", {"id": key, "flag": flag, "ratio": ratio}, types={"flag": "bit", "ratio": "float(30)"}
    )


def kinds(feed):
    return [str(field.type) for field in feed.table().schema][1:]


def test_bit_and_a_wide_float_have_the_types_that_mysql_gives_them(feed):
    feed.sync(row(1, 1, 0.123456789012))
    assert (kinds(feed), feed.rows()) == (
        ["bool", "double"],
        [{"id": 1, "flag": True, "ratio": 0.123456789012}],
    )


def test_a_longer_bit_whose_length_is_left_out_can_be_declared(feed):
    feed.sync(row(1, 1, 0))
    assert "Declare the column as DECIMAL(20, 0), and reload" in feed.error(row(2, 5, 0))
    feed.declare(columns={"flag": "DECIMAL(20, 0)"})
    feed.sync(reload=["t"])
    assert feed.values("flag") == {1: 1, 2: 5}


def test_columns_of_the_types_that_0_1_0_chose_stay_until_a_value_needs_more(feed):
    feed.sync(
        canal("INSERT", {"id": 1, "flag": 1, "ratio": 0.5}, types={"flag": "bit(64)", "ratio": "float"})
    )
    feed.sync(row(2, 5, 0.1), row(3, None, None))
    feed.sync(row(4, None, None))
    assert (kinds(feed), feed.values("flag")) == (
        ["decimal128(20, 0)", "float"],
        {1: 1, 2: 5, 3: None, 4: None},
    )
    feed.sync(row(5, 0, 0.123456789012))
    assert (kinds(feed)[1], feed.values("ratio")[5]) == ("double", 0.123456789012)
