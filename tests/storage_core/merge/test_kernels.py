"""The grouped kernels against a model that takes one record at a time."""

import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from storage_core.errors import InvalidInput
from storage_core.format.schema import KIND, KIND_NAMES, SEQUENCE
from storage_core.merge.engines import engine_for
from storage_core.merge.key_order import group_starts, sort_order
from tests.support import merge_model, merge_tables
from tests.support.merge_tables import Definition
from tests.support.seeds import seeds

ENGINES = [merge_tables.aggregation, merge_tables.partial_update]


def stored(table, records):
    """Records as engines get them: sliced and in two chunks, so that offsets matter."""
    records = [*records[:1], *records]
    rows = pa.Table.from_pylist([row for _, row in records], table.schema.arrow)
    rows = rows.append_column(SEQUENCE, pa.array(range(-1, len(records) - 1), pa.int64()))
    rows = rows.append_column(KIND, pa.array([KIND_NAMES.index(kind) for kind, _ in records], pa.int8()))
    return pa.concat_tables([rows[1:3], rows[3:]]) if len(records) % 2 else rows[1:]


def merged(table, records, columns=None):
    engine, rows = engine_for(table.schema), stored(table, records)
    if columns is not None:
        rows = rows.select([*{"id", *columns, *engine.also_needs(columns)}, SEQUENCE, KIND])
    order = sort_order([rows["id"]])
    result = engine.merge(rows, order, group_starts([rows["id"]], order))
    result.validate(full=True)
    assert result.schema == rows.schema
    last = {row["id"]: position for position, (_, row) in enumerate(records)}
    assert result[SEQUENCE].to_pylist() == [last[key] for key in sorted(last)]
    values = result.select(["id", *columns] if columns is not None else list(table.columns)).to_pylist()
    return [(KIND_NAMES[kind], row) for kind, row in zip(result[KIND].to_pylist(), values, strict=True)]


def modelled(table, records):
    by_key, schema = {}, table.schema.arrow
    for record in records:
        by_key.setdefault(record[1]["id"], []).append(record)
    return [merge_model.merge(by_key[key], schema, ["id"], table.options) for key in sorted(by_key)]


def random_records(rng, table, keys, count):
    return [(rng.choice(table.kinds), table.row(rng, rng.randrange(keys))) for _ in range(count)]


def spelled(table, records):
    return [(kind, table.comparable(row)) for kind, row in records]


@pytest.mark.parametrize("define", ENGINES)
def test_random_tables_match_the_model(define):
    for seed in seeds(200):
        rng = random.Random(seed)
        table = define(rng)
        records = random_records(
            rng, table, *rng.choice([(30, 80), (30, 80), (4, 40), (1, 2), (3, 1), (1, 0)])
        )
        if define is merge_tables.partial_update and "remove" not in str(table.options) and seed % 4 == 0:
            table.options["ignore-delete"] = "true"  # as in files that were written before it was set
        want = modelled(table, records)
        assert spelled(table, merged(table, records)) == spelled(table, want), (seed, table)

        columns = rng.sample(list(table.columns)[1:], rng.randrange(3))
        want = [(kind, {name: row[name] for name in ("id", *columns)}) for kind, row in want]
        assert spelled(table, merged(table, records, columns)) == spelled(table, want), (seed, table)


@pytest.mark.parametrize("define", ENGINES)
def test_what_is_called_associative_can_be_merged_in_parts(define):
    checked = 0
    for seed in seeds(200):
        rng = random.Random(seed)
        table = define(rng, ["sum", *rng.sample(list(merge_tables.FUNCTIONS), 2)])
        # Floats round differently in another grouping, which is accepted.
        table.columns = {n: "BIGINT" if k in ("FLOAT", "DOUBLE") else k for n, k in table.columns.items()}
        older = random_records(rng, table, 10, 20)
        if seed % 2:
            table.kinds = ["+I", "+U"]
        if seed % 3 == 0:
            last = list(table.columns)[-1]
            table.options |= (
                {f"fields.{last}.ignore-retract": "true"} if "remove" not in str(table.options) else {}
            )
        newer = random_records(rng, table, 10, 30)
        if engine_for(table.schema).associative(retractions="-D" in table.kinds):
            checked += 1
            whole, parts = modelled(table, older + newer), modelled(table, older + modelled(table, newer))
            visible = [[r for r in records if r[0] not in ("-U", "-D")] for records in (whole, parts)]
            rows = [[table.comparable(row) for _, row in records] for records in visible]
            assert rows[0] == rows[1], (seed, table)
    assert checked > 20


def one_column(function, kind):
    options = {"merge-engine": "aggregation", "fields.v.aggregate-function": function}
    return Definition({"id": "INT", "v": kind}, options)


@pytest.mark.parametrize("function", ["sum", "product"])
@pytest.mark.parametrize(
    "kind", ["TINYINT", "SMALLINT", "INT", "BIGINT", "DECIMAL(4, 1)", "DECIMAL(38, 0)", "DECIMAL(38, 20)"]
)
def test_arithmetic_fails_exactly_where_the_model_does(function, kind):
    table, rng, outcomes = one_column(function, kind), random.Random(kind), set()
    arrow = table.schema.arrow.field("v").type
    decimal = pa.types.is_decimal(arrow)
    top = 10**arrow.precision - 1 if decimal else 2 ** (arrow.bit_width - 1) - 1
    values = [0, 1, -1, 2, 3, -5, top, -top, top // 2, top // 2 + 1, int(top**0.5), -int(top**0.5) - 1]
    values = [Decimal(f"{v}e-{arrow.scale}") for v in values] if decimal else [*values, -top - 1]
    for _ in range(100):
        records = [
            (rng.choice(["+I", "+I", "-U"]), {"id": rng.randrange(2), "v": rng.choice(values)})
            for _ in range(5)
        ]
        try:
            want = modelled(table, records)
        except merge_model.Refused:
            outcomes.add("refused")
            with pytest.raises(InvalidInput, match=f"column 'v': the aggregate {function}"):
                merged(table, records)
        else:
            outcomes.add("merged")
            assert merged(table, records) == want, records
    assert outcomes == {"refused", "merged"}


@pytest.mark.parametrize(("function", "want"), [("max", ["nan", "0.0"]), ("min", ["-inf", "-0.0"])])
def test_floats_order_as_in_java(function, want):
    values = [(1, np.inf), (1, np.nan), (1, -np.inf), (2, 0.0), (2, -0.0), (2, 0.0)]
    rows = merged(one_column(function, "FLOAT"), [("+I", {"id": key, "v": v}) for key, v in values])
    assert [repr(row["v"]) for _, row in rows] == want


def test_a_hot_key_keeps_its_newest_version():
    options = {"merge-engine": "partial-update", "fields.s.sequence-group": "v,n"}
    options["fields.n.aggregate-function"] = "sum"
    table = Definition({"id": "INT", "s": "BIGINT", "v": "INT", "n": "INT"}, options)
    versions = [9000, *random.Random(1).sample(range(9000), 5000)]
    records = [("+I", {"id": 1, "s": s, "v": -s, "n": 1}) for s in versions]
    assert merged(table, records) == [("+I", {"id": 1, "s": 9000, "v": -9000, "n": 5001})]
