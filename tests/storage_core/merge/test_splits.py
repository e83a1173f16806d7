"""The rows depend on the records and their order, not on where writes end or when compactions come."""

import random
from itertools import pairwise

import pyarrow as pa
import pytest

from storage_core import engine
from tests.support import merge_model, merge_tables
from tests.support.seeds import seeds
from tests.support.tables import contents, data

IN_ANY_ORDER = ["sum", "product", "max", "bool_or", "rbm32"]
SETTINGS = [
    {},
    {"bucket": "2", "num-sorted-run.compaction-trigger": "2"},
    {"deletion-vectors.enabled": "true"},
    {"changelog-producer": "lookup"},
    {"changelog-producer": "full-compaction"},
    {"changelog-producer": "input", "write-only": "true", "bucket": "1"},
]
REMOVING = {"merge-engine": "partial-update", "partial-update.remove-record-on-delete": "true"}


def versioned(rng):
    table = merge_tables.deduplicate(rng)
    table.options["sequence.field"] = table.add("INT")
    return table


DEFINITIONS = {
    "versioned": versioned,
    "aggregation": merge_tables.aggregation,
    "partial-update": lambda rng: merge_tables.partial_update(rng, IN_ANY_ORDER),
}


def exact(table):
    """Without what rounds, or depends on how many rows there were at some time."""
    for name, kind in table.columns.items():
        function = table.options.get(f"fields.{name}.aggregate-function")
        if function == "product" or (function == "sum" and kind in ("FLOAT", "DOUBLE")):
            table.columns[name] = "BIGINT"
        if function == "first_value" and "-U" in table.kinds:  # which is null in a row that retractions made
            table.options[f"fields.{name}.aggregate-function"] = "first_non_null_value"
        table.options.pop(f"fields.{name}.count-limit", None)
    return table


def modelled(table, records):
    by_key, rows = {}, []
    for record in records:
        by_key.setdefault(record[1]["id"], []).append(record)
    for own in by_key.values():
        if version := table.options.get("sequence.field"):
            own.sort(key=lambda record: merge_model.rank(record[1][version]))
        kind, row = merge_model.merge(own, table.schema.arrow, ["id"], table.options)
        rows += [table.comparable(row)] * (kind not in merge_model.RETRACTIONS)
    return sorted(rows)


def spelled(table, rows):
    return sorted(map(table.comparable, rows.to_pylist()))


@pytest.mark.parametrize("seed", seeds(12))
@pytest.mark.parametrize("name", DEFINITIONS)
def test_any_split_with_any_compactions_gives_the_same_rows(catalog, name, seed):
    rng = random.Random(seed)
    table = exact(DEFINITIONS[name](rng))
    options = table.options | SETTINGS[seed % len(SETTINGS)]
    ours = catalog.create_table("d.t", table.text, primary_key=["id"], options=options)
    records = [(rng.choice(table.kinds), table.row(rng, rng.randrange(40))) for _ in range(240)]
    cuts = [0, *sorted(rng.sample(range(1, len(records)), 3)), len(records)]
    for start, stop in pairwise(cuts):
        ours.write(merge_tables.to_arrow(records[start:stop], ours.schema))
        if rng.random() < 0.6:
            ours.compact(full=rng.random() < 0.7)
        if "bucket" in options and rng.random() < 0.3:
            ours.rescale(rng.randint(1, 3))
        assert spelled(table, ours.read()) == modelled(table, records[:stop]), (table, cuts, stop)
    assert spelled(table, ours.lookup(data(id=range(40)), cache=seed % 2 == 0)) == modelled(table, records)
    assert ours.verify().ok
    if options.get("changelog-producer") in ("lookup", "full-compaction"):
        rows = {}
        for row in ours.changelog(0).to_pylist():
            rows[row["id"]] = table.comparable(row) if row.pop("_row_kind") in ("+I", "+U") else None
        assert sorted(filter(None, rows.values())) == modelled(table, records)


def test_a_hot_key_of_updates_takes_few_files(catalog):
    options = {"merge-engine": "aggregation", "fields.n.aggregate-function": "sum", "write-only": "true"}
    options["fields.m.aggregate-function"] = "merge_map"
    table = catalog.create_table(
        "d.t", "k INT, n INT, s STRING, m MAP<INT, INT>", primary_key=["k"], options=options
    )

    def record(kind, n):
        return {"k": 1, "n": n, "s": str(n), "m": [(n, n)], "_row_kind": kind}

    schema = table.schema.append(pa.field("_row_kind", pa.string()))
    table.write(pa.Table.from_pylist([record("+I", 0)], schema))
    updates = [each for n in range(2000) for each in (record("-U", n), record("+U", n + 1))]
    assert table.write(pa.Table.from_pylist(updates, schema)).files_added == 2
    assert contents(table) == [(1, 2000, "2000", [(2000, 2000)])]


def test_the_later_task_wins_over_every_run_of_the_earlier(catalog):
    options = REMOVING | {"bucket": 1}
    table = catalog.create_table("d.t", "k INT, a INT, b INT", primary_key=["k"], options=options)
    table.write(data(k=[1, 2], a=[0, 0], b=[0, 0]))
    plan = engine.plan_write(table)
    first = data(k=[1, 1, 2, 2], a=[None, 1, None, 1], _row_kind=["-D", "+I"] * 2)
    second = data(k=[1, 2], b=[None, 2], _row_kind=["-D", "+I"])
    staged = [plan.run([rows], task=task, tasks=2) for task, rows in enumerate((first, second))]
    engine.commit_write(table, plan, staged)
    assert contents(table) == [(2, 1, 2)]


@pytest.mark.parametrize("raced", [False, True])
def test_a_removed_row_begins_again_in_the_partition_that_it_names(catalog, raced):
    table = catalog.create_table(
        "d.t", "k INT, p INT, a INT, b INT DEFAULT 7", primary_key=["k"], partition_by=["p"], options=REMOVING
    )
    table.write(data(k=[1, 2], p=[5, 5], a=[0, 0], b=[0, 0]))
    plan = engine.plan_write(table)
    staged = plan.run([data(k=[1, 1, 2, 2], p=[5, 3, 5, 5], a=[1] * 4, _row_kind=["-D", "+I", "+I", "-D"])])
    if raced:
        table.write(data(k=[9], p=[9]))
    engine.commit_write(table, plan, [staged])
    assert contents(table, where="k < 9") == [(1, 3, 1, 7)]


def test_a_tombstone_keeps_no_values_and_outlasts_every_rewrite(catalog):
    options = {
        "sequence.field": "v",
        "bucket": 1,
        "record-level.expire-time": "1 d",
        "record-level.time-field": "at",
    }
    table = catalog.create_table(
        "d.t", "k INT, v INT, s STRING, at INT NOT NULL", primary_key=["k"], options=options
    )
    table.write(data(k=[1, 2], v=[3, 1], s=["secret", "old"], at=[2**31 - 1, 5], _row_kind=["-D", "+I"]))
    table.compact(full=True)
    assert table.system("audit_log").to_pylist()[0] == {"rowkind": "-D", "k": 1, "v": 3, "s": None, "at": 0}
    assert not table.compact(full=True).committed
    assert table.expire_rows().rows == 1
    table.rescale(2)
    table.write(data(k=[1], v=[2], at=[2**31 - 1]))
    assert table.count() == 0
    table.write(data(k=[1], v=[3], at=[2**31 - 1]))
    assert table.count() == 1


def test_an_aggregate_can_be_added_beside_a_kept_retraction(catalog):
    options = {"merge-engine": "aggregation", "fields.n.aggregate-function": "sum"}
    table = catalog.create_table("d.t", "k INT, n INT", primary_key=["k"], options=options)
    table.write(data(k=[1], n=[3], _row_kind=["-D"]))
    table.compact(full=True)
    table.alter(add={"top": "INT"}, options={"fields.top.aggregate-function": "max"})
    table.write(data(k=[1], n=[5], top=[1]))
    assert contents(table) == [(1, 2, 1)]


@pytest.mark.parametrize("settings", SETTINGS[1:4], ids=str)
def test_java_reads_runs_and_tombstones_as_we_do(catalog, java, tmp_path, settings):
    for name, options, want in (
        ("d.parts", REMOVING, [(1, 1, None, "new"), (2, 2, "late", None)]),
        ("d.versions", {"sequence.field": "v"}, [(1, 1, None, "new")]),
    ):
        table = catalog.create_table(
            name, "k INT, v INT, a STRING, b STRING", primary_key=["k"], options=options | settings
        )
        table.write(data(k=[1, 2], v=[1, 1], a=["old"] * 2, b=["old"] * 2))
        table.write(data(k=[2], v=[3], a=["old"], b=["old"], _row_kind=["-D"]))
        table.compact(full=True)
        table.write(
            data(
                k=[1, 1, 2],
                v=[1, 1, 2],
                a=["old", None, "late"],
                b=["old", "new", None],
                _row_kind=["-D", "+I", "+I"],
            )
        )
        assert contents(table) == contents(java.table(tmp_path / "warehouse", name)) == want
