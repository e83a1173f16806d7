"""Whatever happens to a table, real readers of its view get the rows of `read`."""

import random
from contextlib import suppress
from datetime import timedelta

import pytest

from storage_core import InvalidInput
from storage_core.iceberg import snapshots, task
from tests.support import merge_tables
from tests.support.iceberg import assert_same, assert_shows, opened
from tests.support.seeds import seeds

# Functions whose results do not depend on the order of a set, nor overflow.
FUNCTIONS = ("max", "min", "bool_or", "last_value", "last_non_null_value", "first_value", "listagg", "sum")
ENGINES = {
    "deduplicate": merge_tables.deduplicate,
    "first-row": merge_tables.first_row,
    "partial-update": lambda rng: merge_tables.partial_update(rng, FUNCTIONS),
    "aggregation": lambda rng: merge_tables.aggregation(rng, FUNCTIONS),
    "append": lambda rng: merge_tables.Definition(merge_tables.deduplicate(rng).columns, {}, ["+I"]),
}
CASES = [
    (engine, buckets)
    for engine in ENGINES
    for buckets in ("fixed", "dynamic", "cross-partition")
    if (engine, buckets) != ("append", "cross-partition")
]
WIDER = {"INT": ["BIGINT", "DOUBLE", "DECIMAL(20, 2)"], "FLOAT": ["DOUBLE"], "TIMESTAMP(3)": ["TIMESTAMP(6)"]}


class Life:
    """A random table, and the things that may happen to it."""

    def __init__(self, catalog, rng, engine, buckets):
        self.rng, self.definition, self.extras = rng, ENGINES[engine](rng), {}
        self.keyed, self.fixed, self.crosses = engine != "append", buckets == "fixed", buckets[0] == "c"
        options = self.definition.options | {"num-sorted-run.compaction-trigger": 4} if self.keyed else {}
        partitioned = self.crosses or rng.random() < 0.4
        key = ["id", "tenant"][: rng.choice([1, 1, 2])] + ["part"] * (partitioned and not self.crosses)
        if self.fixed:
            options |= {"bucket": rng.choice([1, 2])} | ({} if self.keyed else {"bucket-key": "id"})
        elif self.keyed:
            options["dynamic-bucket.target-row-num"] = 25
        chances = {"write-only": 0.3, "data-file.thin-mode": 0.2 * self.keyed}
        chances["deletion-vectors.enabled"] = 0.3 * (engine not in ("first-row", "append"))
        options |= {name: True for name, chance in chances.items() if rng.random() < chance}
        if engine == "deduplicate" and not self.crosses and rng.random() < 0.4:
            options["sequence.field"] = "version"
        if self.keyed and rng.random() < 0.2:
            options["changelog-producer"] = "lookup"
        self.table = catalog.create_table(
            "db.t",
            f"{self.definition.text}, tenant STRING, part INT, version INT",
            primary_key=key if self.keyed else [],
            partition_by=["part"] * partitioned,
            options=options,
        )
        self.write(range(60), ["+I"])

    def write(self, keys=None, kinds=None):
        rng, records = self.rng, []
        for key in keys or rng.choices(range(66), k=rng.choice([1, 3, 6, 50])):
            row = self.definition.row(rng, key) | {"tenant": "ab"[key % 2], "version": rng.randrange(4)}
            row["part"] = rng.randrange(2) if self.crosses else key // 40
            for name, kind in self.extras.items():
                row[name] = merge_tables.random_value(rng, merge_tables.arrow_type(kind))
            records.append((rng.choice(kinds or self.definition.kinds), row))
        rows = merge_tables.to_arrow(records, self.table.schema)
        self.table.write(rows if self.keyed else rows.drop_columns("_row_kind"))

    def alter(self):
        rng, free = self.rng, sorted({"x", "y", "z"} - set(self.extras))
        action, name = rng.choice(["drop", "rename", "widen", "widen", "add"]), rng.choice(["x", "y", "z"])
        if name in free:
            self.extras[name] = rng.choice([*WIDER, "ROW<a INT>"])
            self.table.alter(add={name: self.extras[name]}, order=[name])
            self.write()
        elif action == "drop":
            self.table.alter(drop=[name])
            del self.extras[name]
        elif action == "rename" and free:
            self.table.alter(rename={name: free[0]})
            self.extras[free[0]] = self.extras.pop(name)
        elif self.extras[name] in WIDER:
            self.extras[name] = rng.choice(WIDER[self.extras[name]])
            self.table.alter(widen={name: self.extras[name]})

    def compact(self):
        self.table.compact(full=self.rng.random() < 0.5)

    def roll_back(self):
        self.table.rollback(self.rng.choice(self.table.snapshots()[-4:]).id)

    def rescale(self):
        if self.fixed:
            self.table.rescale(self.rng.choice([1, 2, 3]))

    def tag(self):
        if (tags := self.table.tags()) and self.rng.random() < 0.5:
            self.table.delete_tag(tags[0].name)
        else:
            snapshot = self.rng.choice(self.table.snapshots()).id
            self.table.create_tag(f"t{snapshot}", snapshot=snapshot)

    def clean_up(self):
        self.table.remove_orphan_files(older_than=timedelta(0))
        self.table.expire_snapshots(retain_last=2)


@pytest.mark.parametrize("seed", seeds(len(CASES)))
def test_the_view_equals_the_table_after_every_change(catalog, duck, monkeypatch, caplog, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(snapshots, "MANIFEST_ENTRIES", rng.choice([4, 1024]))
    monkeypatch.setattr(task, "_PROBED_AT_ONCE", rng.choice([2, 1000]))
    life = Life(catalog, rng, *CASES[seed % len(CASES)])
    table = life.table
    steps = [life.write] * 10 + [life.alter] * 4 + [life.compact, life.roll_back] * 2
    for step in [life.write, *rng.choices([*steps, life.rescale, life.tag, life.clean_up], k=14)]:
        with suppress(InvalidInput):  # such as a retraction that the engine cannot take
            step()
        if rng.random() < 0.9:
            path, expected = table.to_iceberg(), table.read()
            assert_same(duck.scan(path), expected, f"DuckDB, after {step.__name__}")
    view = opened(path := table.to_iceberg())
    assert_shows(path, table.read())
    summary = view.current_snapshot().summary
    assert int(summary["total-records"]) - int(summary["total-position-deletes"]) == table.count()
    assert_same(duck.scan(path, "version > 1 AND id < 45"), table.read(where="version > 1 AND id < 45"))
    for tag in table.tags():
        assert_shows(table.to_iceberg(tag=tag.name), table.read(tag=tag.name))
        if ref := view.refs().get(tag.name):
            assert_same(
                view.scan(snapshot_id=ref.snapshot_id).to_arrow(), table.read(tag=tag.name), "pyiceberg"
            )
    assert "made anew" not in caplog.text
