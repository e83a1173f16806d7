"""The same random commits, given to Java Paimon and to us, end in the same rows whoever reads them.

Java's own result is wrong for a retraction that meets no row, or others of its key in one commit, and after a
removal. In `merge_map_with_keytime` a null row deletes an entry, so the same goes for it. Java is given none
of those, and `test_splits.py` covers them.
"""

import random

import pytest

from storage_core import Catalog
from tests.support import merge_tables
from tests.support.seeds import seeds


def definition(rng, define):
    table = define(rng)
    # Which keys Java lets in under a limit depends on the order of a hash map.
    for name in table.columns:
        if f"fields.{name}.nested-key" in table.options:
            table.options.pop(f"fields.{name}.count-limit", None)
    if rng.random() < 0.3:
        table.options["sequence.field"] = table.add(rng.choice(merge_tables.ORDERED))
        table.options["sequence.field.sort-order"] = rng.choice(["ascending", "descending"])
    return table


@pytest.mark.parametrize("seed", seeds(3))
@pytest.mark.parametrize("define", [merge_tables.aggregation, merge_tables.partial_update])
def test_random_commits(define, seed, java, tmp_path):
    rng = random.Random(seed)
    table = definition(rng, define)
    # Neither side may compact by itself: some results depend on when that happens.
    options = table.options | {"bucket": "1", "num-sorted-run.compaction-trigger": "50"}
    catalog = Catalog(tmp_path)
    ours = catalog.create_table("d.ours", table.text, primary_key=["id"], options=options)
    theirs = java.create_table(tmp_path, "d.theirs", table.text, primary_key=["id"], options=options)

    def rows(reader):
        return sorted(map(table.comparable, reader.read().to_pylist()))

    def records(keys, kinds):
        return merge_tables.to_arrow([(rng.choice(kinds), table.row(rng, key)) for key in keys], ours.schema)

    additions = ["+I", "+U"]
    unmet = "sequence.field" in options and define is merge_tables.partial_update  # it may sort first
    removing = any("remove" in key for key in options)
    kinds = additions if unmet else [kind for kind in table.kinds if kind != "-D" or not removing]
    repeats = 0 if "merge_map_with_keytime" in options.values() else 30
    for commits in (3, 2):
        batches = [records([*range(40), *rng.choices(range(40), k=repeats)], additions)]
        batches += [records(rng.sample(range(40), 30), kinds) for _ in range(commits)]
        for batch in batches:
            for writer in (ours, theirs):
                writer.write(batch)
        want = rows(theirs)
        assert rows(ours) == want, table
        assert rows(catalog.table("d.theirs")) == want, table
        assert rows(java.table(tmp_path, "d.ours")) == want, table
        for writer in (ours, theirs):
            writer.compact(full=True)

    ours.write(records(rng.choices(range(40), k=150), kinds))
    assert rows(java.table(tmp_path, "d.ours")) == rows(ours), table
    ours.write(records(rng.choices(range(40), k=150), table.kinds))
    ours.compact(full=True)
    assert rows(java.table(tmp_path, "d.ours")) == rows(ours), table
