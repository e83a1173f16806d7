"""Damaged messages give our errors, and nothing else."""

import random
from collections import Counter

import pytest

from lakehouse_assets.cdc.sources.database import Reading, Rows, SourceColumn
from lakehouse_assets.cdc.sources.postgresql import pgoutput
from lakehouse_assets.cdc.sources.postgresql.positions import Place
from storage_core import LakehouseError
from tests.support.seeds import seeds

TYPES = {
    16: "BOOLEAN",
    17: "BYTES",
    23: "INT",
    701: "DOUBLE",
    1001: "ARRAY<BYTES>",
    1009: "ARRAY<STRING>",
    1184: "TIMESTAMP(6) WITH LOCAL TIME ZONE",
    1700: "DECIMAL(9, 2)",
}


def decode(messages, oid):
    def column_of(name, kind, _):
        return SourceColumn(name, TYPES.get(kind, "STRING"))

    events = pgoutput.events(messages, {oid: ("d", "s", "t")}, column_of, Place(0))
    decoded = [event.decoder(event.items, Reading()) for event in events if isinstance(event, Rows)]
    for it in decoded:
        it.rows.validate(full=True)
    return decoded


def damaged(message, rng):
    at, data = rng.randrange(len(message)), bytearray(message)
    match rng.randrange(5):
        case 0:
            del data[at:]
        case 1:
            data[at] = rng.choice([*b'\0\xff\x7f\x80tnuKON{}",\\', rng.randrange(256)])
        case 2:
            data[at] ^= 1 << rng.randrange(8)
        case 3:
            data[at:at] = rng.randbytes(rng.randint(1, 4))
        case 4:
            data[at : at + 4] = rng.choice([b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b""])
    return bytes(data)


@pytest.mark.parametrize("seed", seeds(1))
def test_fuzzing_a_real_servers_messages(pg, seed):
    pg("""CREATE TABLE t (id int PRIMARY KEY, a bool, b bytea, f float8, bs bytea[], ts text[],
                          at timestamptz, d numeric(9, 2), big text);
          ALTER TABLE t ALTER big SET STORAGE EXTERNAL; CREATE PUBLICATION p FOR TABLE t""")
    pg.admin("SELECT pg_create_logical_replication_slot('fuzz', 'pgoutput')")
    pg("""INSERT INTO t VALUES (1, true, 'ab', 1.5, '{a,NULL}', '{"a,b",c}', 'infinity', 7.9,
                                repeat('x', 2100));
          UPDATE t SET id = 2; UPDATE t SET big = 'é'; DELETE FROM t; TRUNCATE t""")
    options = "'proto_version', '1', 'publication_names', 'p'"
    changes = f"pg_logical_slot_get_binary_changes('fuzz', NULL, NULL, {options})"
    messages = [data for (data,) in pg.admin(f"SELECT data FROM {changes}")]
    oid = pg("SELECT 't'::regclass::oid")[0][0]
    (whole,) = decode(messages, oid)
    assert whole.rows["id"].to_pylist() == [1, 1, 2, 2, 2]
    assert whole.unchanged["big"].tolist() == [False, False, True, False, False]

    rng, outcomes = random.Random(seed), Counter()
    for _ in range(1500):
        changed = list(messages)
        at = rng.randrange(len(changed))
        if rng.random() < 0.05:
            changed.insert(rng.randrange(len(changed)), changed.pop(at))
        else:
            changed[at] = damaged(changed[at], rng)
        try:
            decode(changed, oid)
            outcomes["read"] += 1
        except LakehouseError as error:
            outcomes[type(error).__name__] += 1
    assert set(outcomes) == {"read", "Corrupt", "InvalidInput"}
