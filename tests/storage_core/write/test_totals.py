"""Sums and products that outgrow their column."""

import logging
from decimal import Decimal

import pyarrow as pa
import pytest

from storage_core import InvalidInput, engine
from storage_core.write.rebase import PendingWrite
from tests.support.tables import contents, data, data_files, files_opened

BIG = 2_000_000_000
ENGINES = {
    "aggregation": {"merge-engine": "aggregation"},
    "group": {"merge-engine": "partial-update", "fields.g.sequence-group": "n"},
    "vectors": {"merge-engine": "aggregation", "deletion-vectors.enabled": True},
    "no statistics": {"merge-engine": "aggregation", "metadata.stats-mode": "none"},
}
# A value that overflows when it comes twice, a type that holds the result, and that result.
CASES = [
    ("sum", "INT", BIG, "BIGINT", 2 * BIG),
    ("sum", "BIGINT", -(2**62) - 1, "DECIMAL(38, 0)", -(2**63) - 2),
    ("sum", "DECIMAL(4, 1)", Decimal("500.0"), "DECIMAL(5, 1)", 1000),
    ("product", "INT", 50_000, "BIGINT", 2_500_000_000),
    ("product", "DECIMAL(4, 1)", Decimal("40.0"), "DECIMAL(5, 1)", 1600),
]


def create(catalog, function="sum", kind="INT", options=ENGINES["aggregation"]):
    options = options | {"fields.n.aggregate-function": function}
    return catalog.create_table("d.t", f"k INT, g INT, n {kind}", primary_key=["k"], options=options)


def rows(n, k=1):
    return data(k=[k], g=[1], n=[n])


def totals(table):
    return contents(table, columns=["k", "n"])


@pytest.mark.parametrize(("function", "kind", "value", "wider", "result"), CASES)
@pytest.mark.parametrize("options", ENGINES)
def test_a_write_that_would_overflow_is_refused(catalog, options, function, kind, value, wider, result):
    table = create(catalog, function, kind, ENGINES[options])
    table.write(rows(value))
    table.write(rows(value, k=2))
    before = data_files(table)
    with pytest.raises(InvalidInput, match=f"column 'n': the aggregate {function} overflows.*Widen"):
        table.write(rows(value))
    assert (totals(table), data_files(table)) == ([(1, value), (2, value)], before)
    table.alter(widen={"n": wider})
    table.write(rows(value))
    assert totals(table) == [(1, result), (2, value)]


def test_of_two_racing_writers_the_second_is_refused(catalog):
    table = create(catalog)
    plan = engine.plan_write(table)
    staged = plan.run([rows(BIG)])
    table.write(rows(BIG))
    with pytest.raises(InvalidInput, match="overflows"):
        engine.commit_write(table, plan, [staged])
    assert totals(table) == [(1, BIG)]


def test_totals_far_from_the_limit_cost_no_read(catalog, monkeypatch):
    table = create(catalog)
    table.write(rows(5))
    opened = files_opened(monkeypatch)
    table.write(rows(7))
    assert not opened


@pytest.mark.parametrize(("function", "kind", "value", "wider", "result"), CASES)
@pytest.mark.parametrize("way_out", ["widen", "overwrite"])
def test_an_overflow_that_another_writer_stored_is_null_until_it_is_mended(
    catalog, monkeypatch, caplog, way_out, function, kind, value, wider, result
):
    table = create(catalog, function, kind)
    with monkeypatch.context() as unchecked:
        unchecked.setattr(PendingWrite, "_check_totals", lambda *_: None)
        table.write(pa.concat_tables([rows(value), rows(value, k=2)]))
        table.write(rows(value))
    table.write(rows(value, k=3))
    with caplog.at_level(logging.WARNING):
        assert totals(table) == [(1, None), (2, value), (3, value)]
    assert "d.t: column 'n'" in caplog.text
    assert table.lookup(data(k=[1]), cache=True)["n"].to_pylist() == [None]
    for storing in (lambda: table.compact(full=True), lambda: table.write(rows(1))):
        with pytest.raises(InvalidInput, match="overflows"):
            storing()
    table.alter(widen={"n": wider}) if way_out == "widen" else table.overwrite(rows(value))
    table.compact(full=True)
    assert table.lookup(data(k=[1]), cache=True)["n"].to_pylist() == [result if way_out == "widen" else value]


def test_newer_values_that_overflow_only_among_themselves_are_compacted(catalog):
    options = ENGINES["aggregation"] | {"write-only": True, "num-sorted-run.compaction-trigger": 2}
    table = create(catalog, options=options)
    table.write(data(k=range(50_000), n=range(-BIG, 50_000 - BIG)))
    table.compact(full=True)
    for _ in range(2):
        table.write(rows(BIG, k=0))
    assert table.compact().committed
    assert totals(table)[0] == (0, BIG)


def test_the_log_acknowledges_no_batch_that_would_overflow(catalog, tmp_path):
    table = create(catalog)
    table.write(rows(BIG))
    with table.buffered_writer(log=tmp_path / "log") as writer:
        writer.write(rows(BIG, k=2))
        for k in (1, 2):
            with pytest.raises(InvalidInput, match="overflows"):
                writer.write(rows(BIG, k=k))
        writer.flush()
        writer.write(rows(1))
    assert totals(table) == [(1, BIG + 1), (2, BIG)]
