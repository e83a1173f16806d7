"""What docs/concepts/merge-engines.md promises of whole tables."""

import re
from pathlib import Path

import pyarrow as pa
import pytest

from storage_core import InvalidInput

SUM = {"merge-engine": "aggregation", "fields.a.aggregate-function": "sum"}
REMOVING = {"merge-engine": "partial-update", "partial-update.remove-record-on-delete": "true"}


def create(catalog, options):
    return catalog.create_table("d.t", "id INT, a INT, b INT", primary_key=["id"], options=options)


def write(table, *records):
    rows = [{"id": 1, "a": a, "b": b, "_row_kind": kind} for kind, a, b in records]
    return table.write(pa.Table.from_pylist(rows))


def values(table):
    return [(row["a"], row["b"]) for row in table.read(where="id = 1").to_pylist()]


def test_the_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/concepts/merge-engines.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples), {})  # noqa: S102


@pytest.mark.parametrize(
    "options", [{"merge-engine": "partial-update"}, SUM | {"fields.b.aggregate-function": "max"}]
)
def test_a_refused_retraction_commits_nothing(catalog, options):
    table = create(catalog, options)
    before = write(table, ("+I", 1, 2)).snapshot
    with pytest.raises(InvalidInput, match="ignore-"):
        write(table, ("-D", 1, 2))
    assert (table.latest_snapshot().id, values(table)) == (before.id, [(1, 2)])


@pytest.mark.parametrize(
    ("options", "newer", "want"),
    [
        (REMOVING, [("-D", None, None), ("+I", None, 9)], (None, 9)),
        ({"merge-engine": "partial-update", "sequence.field": "b"}, [("+I", 7, 1), ("+I", None, 9)], (5, 9)),
    ],
)
def test_compacting_small_new_files_beside_a_large_old_one_keeps_the_rows(catalog, options, newer, want):
    table = create(catalog, options | {"write-only": "true", "num-sorted-run.compaction-trigger": "2"})
    table.write(pa.table({"id": range(50_000), "a": range(4, 50_004), "b": [5] * 50_000}))
    table.compact(full=True)
    for record in newer:
        write(table, record)
    assert values(table) == [want]
    assert table.compact().committed
    assert values(table) == [want]


@pytest.mark.parametrize(
    ("options", "steps", "want"),
    [
        ({"sequence.field": "b"}, [("-D", 0, 5), ("+I", 1, 4)], []),
        (REMOVING | {"sequence.field": "b"}, [("-D", 0, 5), ("+I", 1, 4)], []),
        (
            SUM | {"sequence.field": "b", "aggregation.remove-record-on-delete": "true"},
            [("-D", 0, 5), ("+I", 1, 4)],
            [],
        ),
        (SUM, [("-D", 3, None), ("+I", 5, None)], [(2, None)]),
        (REMOVING, [("-D", 3, 3), ("+I", None, 5)], [(None, 5)]),
    ],
)
@pytest.mark.parametrize("compact", [False, True])
def test_a_compaction_after_a_retraction_changes_no_later_row(catalog, options, steps, want, compact):
    table = create(catalog, options)
    write(table, steps[0])
    if compact:
        table.compact(full=True)
    write(table, steps[1])
    assert values(table) == want
