"""Bad messages in a table of their own."""

import random

import pytest

from lakehouse_assets.cdc import TableSpec
from lakehouse_assets.cdc.sink import rejects, target
from lakehouse_assets.cdc.sink.rejects import Reject, record
from storage_core.errors import InvalidInput, Unavailable
from tests.support.changes import canal, insert, message, update
from tests.support.seeds import seeds


def test_a_reject_is_recorded_once_with_its_exact_bytes(catalog):
    text, binary = Reject("ods.t", "f", "1", "why", "é".encode()), Reject("", "f", "2", "why", b"\xff")
    assert record(catalog, "ods.rejects", [text, text]) == 1
    assert record(catalog, "ods.rejects", [text, binary, text._replace(message=None)]) == 2
    rows = catalog.table("ods.rejects").read().to_pylist()
    assert {(row["message"], row["message_bytes"]) for row in rows} == {
        ("é", None),
        ("\ufffd", b"\xff"),
        (None, None),
    }


def test_another_table_is_never_taken_for_the_rejects(catalog):
    catalog.create_table("ods.orders", "id INT", primary_key=["id"])
    with pytest.raises(InvalidInput, match="not a rejects table"):
        record(catalog, "ods.orders", [Reject("", "f", "1", "why", b"")])


def rejected(feed):
    rows = feed.catalog.table("ods.rejects").read().to_pylist()
    return sorted(rows, key=lambda row: (row["source"], int(row["place"].split()[1])))


def test_bad_messages_are_set_aside_with_their_reasons(feed):
    feed.declare("t", "u")
    huge = insert(9, v="@").replace("@", "x" * (2**24 + 10**5))
    bad = {"{oops": "not valid JSON", insert(2, v="two"): "is text", insert(None): "is null", huge: "16 MiB"}
    path = feed.add(insert(1, v=1), *bad, insert(1, "u"), insert(3, v=3))
    results = feed.sync(rejects="rejects")

    assert feed.values() == {1: 1, 3: 3}
    assert [(it.rows, it.rejected) for it in results.values()] == [(2, 4), (1, 2)]
    for row, (line, reason), table in zip(
        rejected(feed), bad.items(), ["", "ods.t", "ods.t", ""], strict=True
    ):
        assert (row["table_name"], row["source"], row["message"]) == (table, str(path), line[: 2**20])
        assert reason in row["reason"]
        assert path.read_bytes().startswith(line.encode(), int(row["place"].removeprefix("byte ")))

    feed.add(insert(4, v=4), name=path.name)
    assert feed.sync()["t"].rows == 1, "what was rejected stays passed"
    assert not feed.poll()


def test_a_crash_before_the_commit_doubles_no_reject(feed, monkeypatch):
    def crash(*arguments, **options):
        raise KeyboardInterrupt

    feed.add(insert(1, v=1), "{oops", insert(2, v="two"))
    monkeypatch.setattr(target, "commit_write", crash)
    with pytest.raises(KeyboardInterrupt):
        feed.attempt(rejects="rejects")
    monkeypatch.undo()
    assert len(rejected(feed)) == 2
    feed.sync(rejects="rejects", batch_bytes=200)
    assert (feed.values(), len(rejected(feed))) == ({1: 1}, 2)


def test_no_offset_passes_a_reject_that_could_not_be_recorded(feed, monkeypatch):
    def down(*arguments):
        raise Unavailable("the store is down.")

    feed.sync(insert(1, v=1))
    monkeypatch.setattr(rejects, "open_table", down)
    assert "is down" in feed.error(insert(2, v="two"), insert(3, v=3), rejects="rejects")


@pytest.mark.parametrize(
    ("spec", "line", "reason"),
    [
        ({}, insert(1), "do not name the primary key"),
        ({"primary_key": "no"}, insert(1), "lacks the key column"),
        ({"source": "old"}, message("c", {"id": "a"}, fields={"id": "string"}, table="old"), "be widened"),
    ],
)
def test_a_fault_of_the_table_still_stops_it(feed, spec, line, reason):
    if "source" in spec:
        feed.catalog.create_table("ods.t", "id INT", primary_key=["id"])
    feed.tables = {"t": TableSpec(**spec)}
    assert reason in feed.error(line, rejects="rejects")
    assert not feed.catalog.has_table("ods.rejects")


def test_a_message_of_several_rows_is_rejected_whole(feed):
    feed.sync(canal("INSERT", {"id": 1}), canal("INSERT", {"id": 2}, {"id": "x"}), rejects="rejects")
    assert (list(feed.values()), len(rejected(feed))) == ([1], 1)


def test_excluded_columns_do_not_reach_the_rejects(feed):
    feed.declare(exclude_columns="ssn")
    feed.sync(insert(1, ssn="secret"), insert(None, ssn="secret"), '{"ssn": "secret"', rejects="rejects")
    assert len(rejected(feed)) == 2
    assert "secret" not in str(rejected(feed))


def test_a_late_message_revives_no_rejected_one(feed):
    feed.sync(insert(1, pos=10, v="a"), "{oops", update(1, pos=30, v=5), insert(2, pos=40), rejects="rejects")
    feed.sync(update(1, pos=20, v="b"), rejects="rejects")
    assert feed.values() == {1: "b", 2: None}


@pytest.mark.parametrize("seed", seeds(4))
def test_exactly_the_bad_ones_are_rejected_however_the_batches_fall(feed, seed):
    rng, share = random.Random(seed), [0.02, 0.3, 0.9, 0.1][seed % 4]
    lines, want, bad = [insert(0, v=0)], {0: 0}, []
    for n in range(1, 300):
        if rng.random() < share:
            bad.append(rng.choice([insert(n, v=f"x{n}"), insert(None, v=n), f"{{{n}", insert(n, v=[n])]))
            lines.append(bad[-1])
        else:
            want[n % 50] = n
            lines.append(update(n % 50, v=n))
    feed.sync(*lines, rejects="rejects", batch_bytes=rng.choice([9000, 60_000]))
    assert feed.values() == want
    assert [row["message"] for row in rejected(feed)] == bad


@pytest.mark.parametrize("columns", [{"card": "DATE"}, {}], ids=["mistyped", "uncomputable"])
def test_an_excluded_value_that_a_computed_column_trips_over_is_not_shown(feed, columns):
    feed.declare(exclude_columns="card", columns=columns, computed={"day": "to_date(card)"})
    feed.sync(insert(1, card="2024-01-01"))

    error = feed.error(insert(2, card="4111222233334444"))
    feed.sync(rejects="rejects")

    (reject,) = rejected(feed)
    assert "card" in error
    assert "card" in reject["reason"]
    assert "4111" not in error.rpartition(".jsonl")[2] + reject["reason"]
    assert reject["message"] is None
