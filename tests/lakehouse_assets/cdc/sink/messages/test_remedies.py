"""Values that need care, reloads, exclusions, and the ways out that their errors name."""

import datetime as dt
import json
from contextlib import closing
from decimal import Decimal

import pytest

from lakehouse_assets.cdc import Discover, TableSpec, follow
from lakehouse_assets.cdc.runners.messages import runner
from lakehouse_assets.cdc.sink import target
from tests.support.changes import SKIP, Number, canal, decimal, insert, logical, maxwell, message

DATE, MICROS = (logical("int64", f"io.debezium.time.{it}") for it in ("Date", "MicroTimestamp"))
ZONED = logical("string", "io.debezium.time.ZonedTimestamp")


def typed(key, value, kind, name="v"):
    return message("c", {"id": key, name: value}, fields=kind and {"id": "int32", name: kind})


@pytest.mark.parametrize(
    ("schema", "declared", "good", "unfit", "text"),
    [
        (None, "DECIMAL(10, 2)", "7.90", "NAN", "NaN"),
        (None, "DECIMAL(10, 2)", "7.90", "NEGATIVE_INFINITY", "-Infinity"),
        (None, "DECIMAL(10, 2)", "7.90", "9" * 40, "9" * 40),
        (None, "DATE", "2024-01-01", "+12024-01-01", "+12024-01-01"),
        (None, "DATE", 1, 2_932_897, "10000-01-01"),
        (None, None, 1, 10**38 + 1, str(10**38 + 1)),
        (None, None, 0.5, Number("1234567890.1234567890123"), "1234567890.1234567890123"),
        (None, None, 0.5, Number("1e999"), "1e999"),
        (decimal(0), None, 1, 2**128 + 1, str(2**128 + 1)),
        (None, None, {"scale": 2, "value": "AxY="}, {"scale": 20, "value": "AQ=="}, "0." + "0" * 19 + "1"),
        (DATE, None, 1, -2_147_472_692, "infinity"),
        (MICROS, None, 1, 9_223_372_036_825_200_000, "infinity"),
        (MICROS, None, 1, 253_402_300_800_000_000, "10000-01-01T00:00:00.000000"),
        (ZONED, None, "2024-01-01T00:00:00Z", "-infinity", "-infinity"),
        ({"type": "array", "items": ZONED}, None, ["2024-01-01T00:00:00Z"], ["infinity"], '["infinity"]'),
    ],
)
def test_what_a_column_cannot_hold_is_null_with_its_text_beside_it(feed, schema, declared, good, unfit, text):
    feed.declare(columns=declared and {"v": declared})
    feed.sync(typed(1, good, schema))
    held = feed.values()[1]
    assert "'v__text'" in feed.sync(typed(2, unfit, schema), typed(3, good, schema))["t"].warnings[0]
    assert [(it["v"], it["v__text"]) for it in feed.rows()] == [(held, None), (None, text), (held, None)]
    feed.sync(typed(2, good, schema))
    assert feed.rows()[1] == {"id": 2, "v": held, "v__text": None}


def test_a_decimal_that_tells_its_scale_is_a_number(feed):
    feed.sync(insert(1, v={"scale": 2, "value": "AxY="}))
    assert feed.values() == {1: Decimal("7.9")}


@pytest.mark.parametrize(
    ("name", "sent", "declared", "want"),
    [
        ("v", "AxY=", "DECIMAL(10, 2)", Decimal("7.90")),
        ("unit_price", "AeJA", "DECIMAL(10, 2)", Decimal("1234.56")),
        ("v", "AxY=", "BYTES", b"\x03\x16"),
        ("order_date", 20089, "DATE", dt.date(2025, 1, 1)),
        ("order_date", 20089, "BIGINT", 20089),
        ("createdAt", 1_735_689_600_000, "TIMESTAMP(3)", dt.datetime(2025, 1, 1)),
        ("paid_at", 1_735_689_600_000_000, "TIMESTAMP(6)", dt.datetime(2025, 1, 1)),
    ],
)
def test_debeziums_encodings_without_a_schema_must_be_declared(feed, name, sent, declared, want):
    error = feed.error(insert(1, **{name: sent}), rejects="rejects")
    assert declared.removesuffix("(10, 2)") in error
    feed.declare(columns={name: declared})
    if "DECIMAL" in declared:
        assert "decimals=base64" in error
        assert "decimals=base64" in feed.error()
    feed.sync(source_options={"decimals": "base64"})
    assert feed.values(name) == {1: want}


def test_plain_values_are_not_taken_for_encodings(feed):
    row = {
        "day": 31,
        "date_key": 20089,
        "time_ms": 1_735_689_600_000,
        "n": 20089,
        "code": "AeJA",
        "tax": "none",
    }
    feed.sync(insert(1, **row))
    assert feed.rows() == [{"id": 1, **row}]


@pytest.mark.parametrize(
    ("declared", "good", "bad", "kept"),
    [("DECIMAL(10, 2)", "7.90", "twelve", "7.90"), ("TIME(3)", "08:00:00", "noon", "08:00:00.000")],
)
def test_the_advice_to_declare_string_keeps_the_stored_values(feed, declared, good, bad, kept):
    feed.declare(columns={"v": declared})
    feed.sync(insert(1, v=good, last=1))
    (feed.folder / "1.jsonl").unlink()
    error = feed.error(insert(2, v=bad))
    assert "STRING" in error
    assert "base64" not in error
    feed.declare(columns={"v": "STRING"})
    assert "changed v from" in feed.sync()["t"].schema_changes[0]
    assert feed.values() == {1: kept, 2: bad}
    assert (feed.table().schema.names, feed.table().branches()) == (["id", "v", "last"], [])
    assert len(feed.table().read(snapshot=1)) == 1
    assert not feed.poll()


def test_a_source_that_changes_a_type_is_followed_as_text(feed):
    feed.sync(typed(1, 5, "int32"))
    assert "declare the column as STRING" in feed.error(typed(2, "five", "string"))
    feed.declare(columns={"v": "STRING"})
    feed.sync()
    assert feed.values() == {1: "5", 2: "five"}


def test_a_key_of_another_type_needs_a_new_table(feed):
    feed.sync(message("c", {"id": 1}, fields={"id": "int32"}))
    assert "drop the table first" in feed.error(message("c", {"id": "a"}, fields={"id": "string"}))
    feed.catalog.drop_table("ods.t")
    feed.declare(columns={"id": "STRING"})
    feed.sync()
    assert feed.rows() == [{"id": "1"}, {"id": "a"}]


def test_a_wider_decimal_takes_what_did_not_fit(feed):
    feed.declare(columns={"v": "DECIMAL(3, 2)"})
    feed.sync(insert(1, v="7.90"))
    assert "declare a wider DECIMAL" in feed.error(insert(2, v="17.90"))
    feed.declare(columns={"v": "DECIMAL(4, 2)"})
    feed.sync()
    assert feed.values() == {1: Decimal("7.90"), 2: Decimal("17.90")}


def test_a_reload_gives_a_column_any_declared_type(feed):
    feed.sync(insert(1, v=1))
    feed.declare(columns={"v": "DATE"})
    assert "--reload" in feed.error()
    feed.sync(reload="t")
    assert feed.values() == {1: dt.date(1970, 1, 2)}


@pytest.mark.parametrize("schema", [True, False])
def test_a_key_is_widened_with_its_tags(feed, schema):
    feed.catalog.create_table("ods.t", "id INT, v STRING", primary_key=["id"], options={"bucket": "4"})
    feed.sync(*(insert(n, v="old") for n in range(8)))
    feed.table().create_tag("narrow")
    fields = {"id": "int64", "v": "string"} if schema else None
    feed.sync(*(message("u", {"id": n, "v": "new"}, fields=fields) for n in (*range(8), 2**40)))
    assert feed.values() == dict.fromkeys((*range(8), 2**40), "new")
    assert len(feed.table().read(tag="narrow")) == 8
    assert not feed.poll()


def test_a_partition_value_that_is_too_long_is_a_bad_message(feed):
    feed.declare(partition_by="day")
    assert feed.sync(insert(1, day="x" * 300), insert(2, day="mon"), rejects="rejects")["t"].rejected == 1
    assert list(feed.values()) == [2]


def test_a_table_that_ignores_deletes_outlasts_a_truncate(feed):
    feed.declare(options={"ignore-delete": True})
    feed.sync(insert(1, pos=1))
    feed.sync(insert(2, pos=2), message("t", pos=3), insert(3, pos=4))
    assert list(feed.values()) == [1, 2, 3]


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("ALTER TABLE t ADD c DECIMAL(5, 2) NOT NULL DEFAULT 7", "with a default"),
        ("ALTER TABLE t TRUNCATE PARTITION p0", "removed a partition"),
        ("CREATE TABLE t (id INT)", "made the table again"),
    ],
)
def test_a_statement_that_changes_rows_without_messages_stops_the_table(feed, sql, reason):
    feed.sync(canal("ALTER", sql=sql), canal("INSERT", {"id": 1}))
    assert reason in feed.error(canal("ALTER", sql=sql), canal("INSERT", {"id": 2}), rejects="rejects")
    assert reason in feed.sync(source_options=SKIP)["t"].warnings[0]
    assert list(feed.values()) == [1, 2]


def test_a_reload_that_fails_changes_nothing(feed):
    feed.declare("t", "u")
    feed.sync(insert(1, v=1), insert(1, "u"))
    before = feed.table().data_version(), feed.table().schema
    path = feed.add(insert(2, v=2, more=1), insert(2, "u"), insert(3, v="three"))
    result = feed.attempt(reload=["t", "u"], batch_bytes=150)["t"]
    assert (result.rows, result.commit, "as it was" in str(result.error)) == (0, None, True)
    assert (feed.table().data_version(), feed.table().schema, feed.table().branches()) == (*before, [])
    assert (feed.values(), list(feed.values(name="u"))) == ({1: 1}, [1, 2])
    path.write_text(path.read_text().replace('"three"', "3"))
    feed.sync()
    assert feed.values() == {1: 1, 2: 2, 3: 3}


def test_a_table_that_refuses_its_reload_stops_alone(feed):
    feed.declare("t", "u")
    feed.sync(insert(1), insert(1, "u"))
    feed.tables["t"] = TableSpec(columns={"id": "STRING"})
    results = feed.attempt(reload=["t", "u"])
    assert ("part of a key" in str(results["t"].error), results["u"].rows) == (True, 1)
    assert (feed.rows(), feed.table().branches()) == ([{"id": 1}], [])


def test_readers_keep_the_rows_during_a_reload_and_after_its_crash(feed, monkeypatch):
    def crash(*arguments, **options):
        assert feed.values() == {1: 1}
        raise KeyboardInterrupt

    feed.sync(insert(1, v=1))
    monkeypatch.setattr(target, "commit_write", crash)
    with pytest.raises(KeyboardInterrupt):
        feed.attempt(reload="t")
    assert (feed.values(), feed.table().branches()) == ({1: 1}, [])


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("t.jsonl", insert(1, password="hunter2")),
        ("t.jsonl", maxwell("insert", {"id": None, "password": "hunter2"})),
        ("t.csv", "id,password\n1,hunter2"),
    ],
)
def test_a_misspelt_exclusion_stops_the_table_before_anything_is_stored(feed, name, line):
    feed.declare(exclude_columns="pasword")
    feed.add(line, name=name)
    error = feed.error(rejects="rejects")
    assert "Did you mean 'password'?" in error
    assert ("hunter2" in error, feed.catalog.tables()) == (False, [])
    feed.declare(exclude_columns="password")
    feed.sync(rejects="rejects")
    assert all("hunter2" not in str(feed.catalog.table(it).read()) for it in feed.catalog.tables())


@pytest.mark.parametrize(
    ("wrong", "meant"), [("snn", "ssn"), ("sns", "ssn"), ("cvc", "cvv"), ("user.password", "user")]
)
def test_a_slip_in_a_short_exclusion_or_a_path_into_a_column_stops_the_table(feed, wrong, meant):
    feed.declare(exclude_columns=wrong)
    assert repr(meant) in feed.error(json.dumps({"id": 1, meant: {"password": "hunter2"}}))
    feed.declare(exclude_columns=meant)
    feed.sync()
    assert feed.rows() == [{"id": 1}]


@pytest.mark.parametrize(
    "line",
    [lambda row: message("c", row), lambda row: canal("INSERT", row), lambda row: maxwell("insert", row)],
)
def test_a_column_that_messages_no_longer_have_is_reported_once(feed, line):
    feed.declare(columns={"later": "INT"})
    assert not any("dropped" in it for it in feed.sync(line({"id": 1, "v": 1}))["t"].schema_changes)
    assert feed.sync(line({"id": 2, "v": None}))["t"].schema_changes == ()
    assert feed.sync(line({"id": 3}))["t"].schema_changes == ("dropped v at the source",)
    assert feed.sync(line({"id": 4}))["t"].schema_changes == ()


def test_with_a_schema_an_exclusion_must_have_matched_in_some_table(feed):
    feed.tables, like = {}, Discover(like=TableSpec(exclude_columns="ssn"))
    assert "no such column" in feed.error(canal("INSERT", {"id": 1, "tax": 1}), discover=like)
    feed.sync(canal("INSERT", {"id": 1, "ssn": 1}, table="people"), discover=like)
    feed.sync(canal("INSERT", {"id": 2}, table="people"), canal("INSERT", {"id": 2}), discover=like)
    assert (feed.rows("people"), list(feed.values())) == ([{"id": 1}, {"id": 2}], [1, 2])


def test_without_a_schema_an_excluded_column_may_come_later(feed):
    feed.declare(exclude_columns="ssn")
    feed.sync(insert(1))
    feed.sync(insert(2, ssn="secret"))
    assert feed.rows() == [{"id": 1}, {"id": 2}]


def test_a_formats_own_reason_does_not_show_an_excluded_value(feed):
    class Strict:
        def decode(self, record):
            raise ValueError(record.value.decode())

    feed.declare(exclude_columns="ssn")
    assert "secret" not in feed.error(json.dumps({"ssn": "secret"}), format=Strict())
    feed.sync(format=Strict(), rejects="rejects")
    assert "secret" not in str(feed.catalog.table("ods.rejects").read().to_pylist())


def test_each_failing_table_has_its_own_pause(feed, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(
        runner, "time", type("Clock", (), {"monotonic": lambda: now[0], "sleep": lambda _: None})
    )
    feed.declare("t", "u")
    feed.add(insert(1, v=1), insert(2, v="two"), insert(1, "u", v=1))
    with closing(follow(feed.catalog, feed.folder, "ods", feed.tables)) as rounds:
        for _ in range(8):
            now[0] += 100
            assert next(rounds)["t"].error
        path = feed.add(insert(2, "u", v="two"))
        assert next(rounds)["u"].error
        path.write_text(insert(2, "u", v=2) + "\n")
        results = next(rounds)
        assert (list(results), results["u"].rows) == (["u"], 1)
