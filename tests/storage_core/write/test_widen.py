"""Widening a key: the rows, the history and the progress stay, whatever interrupts it."""

from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from storage_core import CommitConflict, InvalidInput, Progress, Unavailable
from storage_core.engine import commit_write, definition, plan_write, widen_key
from storage_core.types.parser import parse_type
from storage_core.write import widen
from tests.simulation.memory import CHANGES
from tests.simulation.script import SNAPSHOT, Script, rows
from tests.simulation.shortcuts import quick_formats
from tests.simulation.test_faults import attempt
from tests.simulation.world import Crash, Weather, World
from tests.support.tables import contents, data, tuples

BIGINT = {"k": parse_type("BIGINT")}
KEYS = list(range(-6, 6))
DYNAMIC = {"bucket": -1, "dynamic-bucket.target-row-num": 4}
LAYOUTS = {
    "fixed": (["k"], [], {"bucket": 4}),
    "dynamic": (["k"], [], DYNAMIC),
    "vectors": (["k"], [], {"bucket": 3, "deletion-vectors.enabled": True, "changelog-producer": "lookup"}),
    "partitioned": (["p", "k"], ["p"], DYNAMIC),
    "cross-partition": (["k"], ["p"], DYNAMIC),
}
BOTH = {**BIGINT, "p": parse_type("DECIMAL(22, 2)")}


def records(keys, v, kind="+I"):
    keys = list(keys)
    return data(k=keys, p=[-(k % 2) for k in keys], v=[v] * len(keys), _row_kind=[kind] * len(keys))


def expected(values):
    return [(k, -(k % 2), v) for k, v in sorted(values.items())]


@pytest.fixture(params=LAYOUTS)
def table(request, catalog):
    key, partition_by, options = LAYOUTS[request.param]
    table = catalog.create_table(
        "d.t", "k INT, p INT, v INT", primary_key=key, partition_by=partition_by, options=options
    )
    table.write(records([*KEYS, 50], 0), progress=[Progress("log", "1", None)])
    table.create_tag("first")
    table.write(pa.concat_tables([records([-1], 1), records([50], 0, "-D")]), commit_id=("w", 1))
    table.create_tag("second")
    return table


BEFORE = dict.fromkeys(KEYS, 0) | {-1: 1}


def interrupt(table, types, monkeypatch):
    """Stop between the schema and the commit."""

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(widen, "_commit", stop)
        widen_key(table, types)


@pytest.mark.parametrize("finished", [True, False])
def test_rows_history_and_progress_stay_and_no_key_gets_two_rows(table, finished, monkeypatch):
    ids, start = [field.id for field in definition(table).fields], table.latest_snapshot().id
    table.set_consumer("c", start + 1)
    widen_key(table, BOTH) if finished else interrupt(table, BOTH, monkeypatch)

    assert table.schema.field("k") == pa.field("k", pa.int64(), nullable=False)
    assert [field.id for field in definition(table).fields] == ids
    assert contents(table) == expected(BEFORE)
    assert [table.count(where=f"k = {k} AND p = {-(k % 2)}") for k in KEYS] == [1] * len(KEYS)
    assert table.lookup(records(KEYS, 0).select(table.primary_key), cache=True).num_rows == len(KEYS)
    assert table.progress("log") == "1"
    assert table.changes("second").num_rows == 0
    assert table.verify().ok

    table.write(records([-5, -4, -3, -2, 2**40], 2))
    assert not table.write(records([7], 7), commit_id=("w", 1)).committed
    assert contents(table) == expected(BEFORE | dict.fromkeys([-5, -4, -3, -2, 2**40], 2))
    assert table.verify().ok
    since = [(k, v, kind) for k in (-5, -4, -3, -2) for v, kind in ((0, "-U"), (2, "+U"))] + [
        (2**40, 2, "+I")
    ]
    followed = [u.read() for u in table.follow(consumer="c", wait=timedelta(0), columns=["k", "v"])]
    assert [sorted(tuples(rows)) for rows in followed] == [since]

    table.expire_snapshots(retain_last=1)
    table.remove_orphan_files(older_than=timedelta(0))
    assert contents(table, tag="first") == expected(dict.fromkeys([*KEYS, 50], 0))
    earlier = [(-1, 0, "-U"), (-1, 1, "+U"), (50, 0, "-D")]
    assert sorted(tuples(table.changes("first", columns=["k", "v"]))) == sorted(since + earlier)


def test_a_rollback_to_narrow_keys_places_them_anew(table):
    widen_key(table, BOTH)
    table.write(records([2**40], 2), progress=[Progress("log", "2", "1")])
    table.rollback("second")
    table.write(records(KEYS, 3))
    assert contents(table) == expected(dict.fromkeys(KEYS, 3))
    assert table.progress("log") == "1"
    assert table.verify().ok


@pytest.mark.parametrize("widened", ["main", "branch"])
def test_a_branch_and_main_meet_again_when_one_was_widened(table, widened):
    branch = table.create_branch("b")
    widen_key(branch if widened == "branch" else table, BOTH)
    branch.write(records([-3], 5))
    assert contents(table) == expected(BEFORE)
    table.fast_forward("b")
    table.write(records([-4, 2**40], 6))
    assert contents(table) == expected(BEFORE | {-3: 5, -4: 6, 2**40: 6})
    assert table.verify().ok


def test_a_write_that_was_staged_with_narrow_keys_is_refused(table):
    plan = plan_write(table)
    staged = plan.run([records(KEYS, 9)])
    widen_key(table, BIGINT)
    with pytest.raises(CommitConflict, match="Write again"):
        commit_write(table, plan, [staged])
    assert contents(table) == expected(BEFORE)


def test_the_stored_changelog_reads_across_it(catalog):
    table = catalog.create_table(
        "d.t", "k INT, p INT, v INT", primary_key=["p", "k"], partition_by=["p"],
        options={"changelog-producer": "lookup"},
    )  # fmt: skip
    table.write(records([-1], 0))
    widen_key(table, BOTH)
    table.write(records([-1], 1))
    assert tuples(table.changelog(0)) == [(-1, -1, 0, "+I"), (-1, -1, 0, "-U"), (-1, -1, 1, "+U")]


def test_a_table_with_no_key_keeps_its_repeated_rows(catalog):
    options = {"bucket": 4, "bucket-key": "k"}
    table = catalog.create_table("d.t", "k INT, p INT, v INT", partition_by=["p"], options=options)
    table.write(records(KEYS * 2, 0))
    widen_key(table, BOTH)
    table.write(records([-1], 1))
    assert [table.count(where=f"k = {k} AND v = 0") for k in KEYS] == [2] * len(KEYS)
    assert tuples(table.changes(1)) == [(-1, -1, 1, "+I")]


def test_only_exact_widenings_are_taken_and_a_length_needs_no_rewrite(catalog):
    table = catalog.create_table("d.t", "k BIGINT, s VARCHAR(2)", primary_key=["k", "s"])
    table.write(data(k=[1], s=["ab"]))
    for kind in ("INT", "DOUBLE", "STRING"):
        with pytest.raises(InvalidInput, match="no widening"):
            widen_key(table, {"k": parse_type(kind)})
    widen_key(table, {**BIGINT, "s": parse_type("VARCHAR(9)")})
    widen_key(table, {**BIGINT, "s": parse_type("VARCHAR(9)")})
    assert (table.latest_snapshot().id, definition(table).id) == (1, 1)


def test_a_table_that_never_held_a_row_takes_any_key(catalog):
    table = catalog.create_table("d.t", "k STRING", primary_key=["k"])
    table.write(data(k=pa.array([], pa.string())), progress=[Progress("log", "1", None)])
    widen_key(table, BIGINT)
    table.write(data(k=[-1]))
    assert (contents(table), table.progress("log")) == ([(-1,)], "1")


@pytest.mark.parametrize(
    ("old", "new", "values"),
    [
        ("INT", "BIGINT", [-3, -2, -1, 5]),
        ("DECIMAL(9, 1)", "DECIMAL(25, 3)", [Decimal(n) / 2 for n in (-3, -2, -1, 5)]),
        ("TIMESTAMP(0)", "TIMESTAMP(6)", [datetime(year, 1, 1) for year in (1950, 1960, 2020, 2021)]),
    ],
)
@pytest.mark.parametrize("partitioned", [False, True])
def test_java_reads_and_writes_the_widened_table(catalog, java, old, new, values, partitioned):
    table = catalog.create_table(
        "d.t", f"k {old}, p {old}, v INT", primary_key=["p", "k"], partition_by=["p"] * partitioned,
        options={"bucket": 3} | ({"partition.legacy-name": False} if partitioned else {}),
    )  # fmt: skip

    def having(v):
        return [{"k": k, "p": p, "v": v} for k in values for p in values[:2]]

    table.write(pa.Table.from_pylist(having(0)))
    table.create_tag("narrow")
    widen_key(table, dict.fromkeys("kp", parse_type(new)))
    theirs = java.table(catalog.warehouse, "d.t")
    assert sorted(tuples(theirs.read())) == sorted(tuple(row.values()) for row in having(0))
    theirs.write(having(1))
    theirs.expire_snapshots(retain_last=1)
    assert contents(theirs) == contents(table) == sorted(tuple(row.values()) for row in having(1))
    assert theirs.read(filters=[("k", "=", values[0]), ("p", "=", values[1])])["v"].to_pylist() == [1]
    assert contents(table, tag="narrow") == sorted(tuple(row.values()) for row in having(0))


@pytest.fixture
def script():
    with World(0, Weather(remote=True)).installed(*quick_formats()) as world:
        script = Script(world)
        sums = {"merge-engine": "aggregation", "fields.v.aggregate-function": "sum"}
        script.create(DYNAMIC | sums).write(rows(-2, -1, v=1))
        yield script


def test_after_a_failure_at_any_step_the_next_write_finds_each_key(script):
    def call(table):
        widen_key(table, BIGINT)

    start = dict(script.store.files)
    for number, (operation, path) in enumerate(attempt(script, start, call)):
        for fault in ("before", "after", "crash") if operation in CHANGES else ():
            with suppress(Unavailable, Crash):
                attempt(script, start, call, number, fault)
            assert script.read() == [(-2, 1), (-1, 1)], (fault, path)
            script.table().write(rows(-1, v=1))
            assert script.read() == [(-2, 1), (-1, 2)], (fault, path)
            assert script.table().verify().ok


@pytest.mark.parametrize("moment", [r"/schema-1$", SNAPSHOT])
@pytest.mark.parametrize("rival", ["write", "alter", "widen"])
def test_a_rival_loses_nothing(script, moment, rival):
    def race():
        other = script.table()
        other.alter(add={"x": "INT"}) if rival == "alter" else rival == "widen" and widen_key(other, BIGINT)
        other.write(rows(-1, v=1))

    script.before("create", moment, race)
    widen_key(script.table(), BIGINT)
    script.table().write(rows(-2, -1, v=1))
    assert not script.waiting
    assert script.read() == [(-2, 2), (-1, 3)]
    assert script.table().schema.field("k").type == pa.int64()
    assert ("x" in script.table().schema.names) == (rival == "alter")
    assert script.table().verify().ok


def test_blobs_and_deleted_keys_come_through(catalog):
    options = {"bucket": 4, "sequence.field": "v"}
    table = catalog.create_table("d.t", "k INT, v INT, b BLOB", primary_key=["k"], options=options)
    table.write(data(k=[-1, -2], v=[1, 1], b=[b"one", b"two"]))
    table.write(data(k=[-2], v=[3], _row_kind=["-D"]))
    widen_key(table, BIGINT)
    table.expire_snapshots(retain_last=1)
    table.write(data(k=[-2], v=[2]))
    assert contents(table) == [(-1, 1, b"one")]


def test_a_buffered_writer_goes_on_across_it(catalog, tmp_path):
    table = catalog.create_table("d.u", "k INT, v INT", primary_key=["k"], options={"bucket": 4})
    table.write(data(k=KEYS, v=KEYS))
    with table.buffered_writer(log=tmp_path / "log") as writer:
        writer.write(data(k=KEYS, v=[0] * len(KEYS)))
        widen_key(table, BIGINT)
        writer.write(data(k=[2**40], v=[0]))
    assert contents(table) == [(k, 0) for k in (*KEYS, 2**40)]
