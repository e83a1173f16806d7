"""Seeded random histories against a dict, and damaged messages against the error contract."""

import random

import pytest

from lakehouse_assets.cdc import TableSpec
from tests.support.changes import UNSENT, message
from tests.support.seeds import seeds

LAYOUTS = {
    "plain": TableSpec(primary_key="id"),
    "fixed": TableSpec(primary_key=["day", "id"], partition_by="day", options={"bucket": "2"}),
    "moving": TableSpec(primary_key="id", partition_by="day"),
}


def history(rng, count, *, unsent, truncates):
    """The lines that a database would emit, and its tables afterwards."""
    model, lines = {name: {} for name in LAYOUTS}, []
    for position in range(1, count + 1):
        name = rng.choice(list(LAYOUTS))
        rows, key, dice = model[name], rng.randrange(12), rng.random()
        new = {"id": key, "day": rng.choice("abc"), "n": position, "text": f"text {position}"}
        if position > count // 2:
            new |= {"n": position + 0.5, "added": position}
        if truncates and dice < 0.02:
            rows.clear()
            lines.append(message("t", table=name, pos=position))
        elif key not in rows:
            rows[key] = new
            lines.append(message("c", new, table=name, pos=position))
        elif dice < 0.25:
            lines += [message("d", before=rows.pop(key), table=name, pos=position), "null"]
        else:
            old = rows.pop(key)
            if dice < 0.45:
                new["id"] = rng.choice([other for other in range(13) if other not in rows])
            kept = unsent and rng.random() < 0.5
            rows[new["id"]] = new | {"text": old["text"]} if kept else new
            lines.append(message("u", new | {"text": UNSENT} if kept else new, old, table=name, pos=position))
    return lines, model


def deliver(feed, rng, lines, **options):
    """Spread the lines over new, growing and compressed files, and sync now and then."""
    number, suffix = 0, ""
    while lines:
        size = rng.randint(1, 25)
        if rng.random() < 0.7:
            number, suffix = number + 1, rng.choice(["", ".gz"])
        feed.add(*lines[:size], name=f"{number}.jsonl{suffix}")
        lines = lines[size:]
        if rng.random() < 0.4:
            only = rng.sample(list(LAYOUTS), rng.randint(1, 3))
            feed.sync(only=only, batch_bytes=rng.choice([5000, None]), **options)
    feed.sync(**options)


def check(feed, model):
    for name, rows in model.items():
        got = [
            {column: value for column, value in row.items() if value is not None} for row in feed.rows(name)
        ]
        assert sorted(got, key=lambda row: row["id"]) == [rows[key] for key in sorted(rows)], name
        assert feed.table(name).verify().ok
    assert not feed.poll()


@pytest.mark.parametrize("seed", seeds(3))
def test_a_connector_that_restarts_and_repeats_itself(feed, seed):
    rng = random.Random(seed)
    lines, model = history(rng, 160, unsent=True, truncates=True)
    delivered = []
    for at, line in enumerate(lines):
        delivered.append(line)
        if rng.random() < 0.03:
            delivered += lines[max(at - rng.randint(0, 20), 0) : at + 1]
    feed.tables = LAYOUTS
    deliver(feed, rng, delivered)
    check(feed, model)


@pytest.mark.parametrize("seed", seeds(3))
def test_messages_in_any_order_and_some_twice(feed, seed):
    rng = random.Random(seed)
    lines, model = history(rng, 120, unsent=False, truncates=False)
    lines += rng.sample(lines, 20)
    rng.shuffle(lines)
    feed.tables = LAYOUTS
    deliver(feed, rng, lines)
    check(feed, model)
