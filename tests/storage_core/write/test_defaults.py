"""A default fills only a new row that does not name its column."""

import random
from pathlib import Path

import pyarrow as pa
import pytest

from storage_core import InvalidInput, engine
from tests.support.seeds import seeds
from tests.support.tables import contents, data

PARTS = {"merge-engine": "partial-update"}
REMOVING = PARTS | {"partial-update.remove-record-on-delete": True}
LAYOUTS = [
    {"options": REMOVING},
    {"options": REMOVING | {"bucket": 2, "changelog-producer": "input"}},
    {"options": REMOVING | {"deletion-vectors.enabled": True}},
    {"options": REMOVING, "partition_by": ["p"]},
    {"options": {"merge-engine": "aggregation", "aggregation.remove-record-on-delete": True}},
]


def create(catalog, columns, options):
    return catalog.create_table("d.t", f"k INT, {columns}", primary_key=["k"], options=options)


@pytest.mark.parametrize("options", [{}, PARTS, {"merge-engine": "first-row"}])
def test_an_explicit_null_stays_null(catalog, options):
    table = create(catalog, "s STRING DEFAULT 'new', n INT NOT NULL DEFAULT 1", options)
    table.write(data(k=[1], s=[None]))
    table.write(data(k=[2]))
    with pytest.raises(InvalidInput, match="'n' is NOT NULL"):
        table.write(data(k=[3], n=[None]))
    assert contents(table) == [(1, None, 1), (2, "new", 1)]


@pytest.mark.parametrize("seed", seeds(10))
def test_random_writes_that_name_some_columns(catalog, tmp_path, seed):
    rng, defaults, want = random.Random(seed), {"p": 0, "a": -1, "b": -2}, {}
    columns = "k INT, p INT DEFAULT 0, a INT DEFAULT -1, b INT NOT NULL DEFAULT -2"
    table = catalog.create_table("d.t", columns, primary_key=["k"], **LAYOUTS[seed % 5])

    def batch():
        names = [name for name in "ab" if rng.random() < 0.5]
        values = {"a": [None, 1, 2, 3], "b": [1, 2, 3]}
        return [
            {"k": rng.randrange(12), "_row_kind": rng.choice(["+I", "+I", "-D"])}
            | {name: rng.choice(values[name]) for name in names}
            for _ in range(8)
        ]

    def apply(records):
        for record in records:
            given = {name: value for name, value in record.items() if name != "_row_kind"}
            if record["_row_kind"] == "-D":
                want.pop(given["k"], None)
            elif given["k"] in want:
                want[given["k"]] |= {name: value for name, value in given.items() if value is not None}
            else:
                want[given["k"]] = {"k": None} | defaults | given

    def check(rows):
        assert sorted(rows.to_pylist(), key=lambda row: row["k"]) == [want[k] for k in sorted(want)]

    for _ in range(2):
        first, second, plan = batch(), batch(), engine.plan_write(table)
        staged = plan.run([pa.Table.from_pylist(second)])
        table.write(pa.Table.from_pylist(first))  # which wins the race
        engine.commit_write(table, plan, [staged])
        apply(first + second)
        check(table.read())
    with table.buffered_writer(log=tmp_path / "log") as writer:
        for _ in range(4):
            records = [record | {"_row_kind": "+I"} if seed % 2 else record for record in batch()]
            writer.write(pa.Table.from_pylist(records))
            apply(records)
        check(writer.read())
    check(table.read())
    if table.options.get("changelog-producer") is None:
        assert not list(Path(table.location).rglob("changelog-*"))


@pytest.mark.parametrize("required", ["", "NOT NULL"])
def test_an_aggregate_takes_its_default_once(catalog, required):
    functions = {"n": "sum", "m": "product", "s": "listagg", "low": "min"}
    columns = "n INT {0} DEFAULT 10, m INT {0} DEFAULT 2, s STRING {0} DEFAULT 'a', low INT {0} DEFAULT 1"
    options = {f"fields.{name}.aggregate-function": function for name, function in functions.items()}
    table = create(catalog, columns.format(required), {"merge-engine": "aggregation"} | options)
    table.write(data(k=[1], n=[5], m=[5], s=["x"], low=[5]))
    for _ in range(2):
        table.write(data(k=[1, 2, 2]))
    assert contents(table) == [(1, 5, 5, "x", 5), (2, 10, 2, "a", 1)]


def test_a_group_takes_its_default_when_it_is_first_written(catalog):
    table = create(catalog, "g INT, s STRING DEFAULT 'new', x INT", PARTS | {"fields.g.sequence-group": "s"})
    table.write(data(k=[1], g=[1], s=["paid"]))
    table.write(data(k=[1, 2], x=[5, 5]))
    assert contents(table) == [(1, 1, "paid", 5), (2, None, None, 5)]
    table.write(data(k=[2], g=[1]))
    assert contents(table)[1] == (2, 1, "new", 5)


def test_a_stale_delete_makes_no_row_new(catalog):
    table = create(catalog, "v INT, s STRING DEFAULT 'new'", REMOVING | {"sequence.field": "v"})
    table.write(data(k=[1, 2], v=[5, 5], s=["paid"] * 2))
    table.write(data(k=[1, 1, 2, 2], v=[2, 6, 6, 7], _row_kind=["-D", "+I"] * 2))
    assert contents(table) == [(1, 6, "paid"), (2, 7, "new")]


def test_two_tasks_that_have_one_new_key_give_it_one_default(catalog):
    options = {"merge-engine": "aggregation", "fields.n.aggregate-function": "sum", "bucket": 1}
    table = create(catalog, "n INT DEFAULT 10", options)
    plan = engine.plan_write(table)
    engine.commit_write(table, plan, [plan.run([data(k=[1])], task=task, tasks=2) for task in range(2)])
    assert contents(table) == [(1, 10)]
