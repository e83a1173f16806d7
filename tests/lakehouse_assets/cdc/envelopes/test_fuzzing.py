"""Damaged messages of every format give valid rows or a typed error, and nothing else."""

import json
import random

import pytest

from lakehouse_assets.cdc import Record, TableSpec
from lakehouse_assets.cdc.api import make_job
from lakehouse_assets.cdc.sink.messages.read_task import KnownSchema, ReadTask
from lakehouse_assets.cdc.sink.messages.target import declared_layout
from lakehouse_assets.cdc.sources.ledger import Ledger
from storage_core.errors import LakehouseError
from tests.support.changes import UNSENT, Number, canal, decimal, logical, maxwell, message, mongo
from tests.support.seeds import seeds

ROUNDS = 150

ODD_VALUES = [
    *(None, True, 0, -1, 2**63, -(2**63), 10**50, 1.5, "", "x", "é", "NaN", "AxY=", "infinity", UNSENT),
    *(
        [],
        [None],
        [[1, 2]],
        [[None, 1]],
        {},
        {"": 1},
        {"scale": 10**9, "value": "AQ=="},
        "struct",
        "array",
        "map",
    ),
    *("d", "t", "u", "0000-00-00", "99999999999", Number("1e999999999999999999999"), Number("-0.0e-400")),
]
FIELDS = {
    "id": "int32",
    "text": "string",
    "money": decimal(2, 10),
    "any": logical("struct", "io.debezium.data.VariableScaleDecimal"),
    "day": logical("int32", "io.debezium.time.Date"),
    "at": logical("int64", "io.debezium.time.MicroTimestamp"),
    "zoned": logical("string", "io.debezium.time.ZonedTimestamp"),
    "clock": logical("int64", "io.debezium.time.MicroTime"),
    "list": {"type": "array", "items": {"type": "float"}},
    "map": {"type": "map", "keys": {"type": "string"}, "values": {"type": "bytes"}},
    "row": {"type": "struct", "fields": [{"field": "x", "type": "boolean"}]},
}
ROW = {
    "id": 1,
    "text": "a\\é",
    "money": "AxY=",
    "any": {"scale": 1, "value": "AQ=="},
    "day": 19000,
    "at": 1_700_000_000_000_000,
    "zoned": "2024-01-01T00:00:00Z",
    "clock": 1000,
    "list": [1.5],
    "map": {"k": "AQ=="},
    "row": {"x": True},
}
DECLARED = {
    "any": "DECIMAL(9, 2)",
    "day": "DATE",
    "at": "TIMESTAMP(9)",
    "clock": "TIME(3)",
    "list": "ARRAY<DOUBLE>",
}


ODD_VALUES += [
    *(
        "decimal(0,9)",
        "enum('",
        "set('a')",
        "bit(99)",
        "datetime(9)",
        "blob",
        "²",
        "\n",
        "TRUNCATE",
        "DELETE",
    ),
    *({"$date": "x"}, {"$date": 2**70}, {"$date": None}, {"$numberLong": "x"}, {"$numberDouble": "1e999"}),
    *(
        {"$binary": "!", "$type": "4"},
        {"$oid": 1},
        {"$date": {"$numberLong": []}},
        "ALTER TABLE t CHANGE id x",
    ),
]
ODD_BYTES = [b"", b"\xff", b'"', b"\\", b"\\ud800", b"\n", b"\r", b"9", b"e", b",", b"\0", b" ", b"[" * 3000]
MYSQL = {
    "text": ("a\\é", "varchar(9)"),
    "money": ("7.90", "decimal(9,2)"),
    "day": ("2024-01-31", "date"),
    "at": ("2024-01-31 08:00:00", "datetime(3)"),
    "raw": ("\xff", "blob"),
    "one": ("1", "enum('a','b')"),
    "some": ("3", "set('a','b')"),
    "bit": ("1", "bit(1)"),
}
DOCUMENT = {
    "_id": {"$oid": "0" * 24},
    "id": {"$numberLong": "1"},
    "at": {"$date": 1},
    "raw": {"$binary": "AQ==", "$type": "00"},
    "list": [{"$numberDouble": "1.5"}],
}
HEADER = b"id,text,any,day,at,list,ok"


def with_odd_value(rng, document):
    document = json.loads(document)
    slots, pending = [], [document]
    while pending:
        node = pending.pop()
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            slots.append((node, key))
            pending += [node[key]] if isinstance(node[key], dict | list) else []
    node, key = rng.choice(slots)
    inner = isinstance(node[key], str) and node[key].startswith('{"')
    node[key] = with_odd_value(rng, node[key]) if inner and rng.random() < 0.9 else rng.choice(ODD_VALUES)
    text = json.dumps(document, default=lambda number: f"<<{number.text}>>")
    return text.replace('"<<', "").replace('>>"', "")


def damaged(rng, line):
    if line.startswith("{") and rng.random() < 0.7:
        return with_odd_value(rng, line).encode()
    if not line.startswith("{") and rng.random() < 0.5:
        cells = line.split(",")
        cells[rng.randrange(len(cells))] = str(rng.choice(ODD_VALUES))
        return ",".join(cells).encode()
    data = bytearray(line.encode())
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.randint(0, 2)] = rng.choice(ODD_BYTES)
    return bytes(data)


def sample(rng, name):
    row, types = {"id": 1} | {k: v[0] for k, v in MYSQL.items()}, {k: v[1] for k, v in MYSQL.items()}
    match name:
        case "debezium-json":
            return message(rng.choice("cud"), ROW, ROW | {"id": 2}, pos=7, fields=rng.choice([FIELDS, None]))
        case "canal-json":
            return canal(rng.choice(["UPDATE", "DELETE"]), row, row, old=[{"id": 2}, {}], types=types)
        case "maxwell-json":
            kind = rng.choice(["update", "delete", "table-alter"])
            return maxwell(kind, ROW, old={"id": 2}, position="bin.1:4", sql="ALTER TABLE t CHANGE a b INT")
        case "debezium-bson":
            return mongo(rng.choice("cud"), DOCUMENT, DOCUMENT)
        case "json":
            return json.dumps(rng.choice([ROW, {"schema": {"type": "struct", "fields": []}, "payload": ROW}]))
    return '1,"a ""b""",1.5,2024-01-31,2024-01-31 08:00:00,[1],true'


class Keyed:
    name = "shop.t"

    def __init__(self, records):
        self.records = records

    def partitions(self):
        return {"0": range(2 * len(self.records))}

    def read(self, partition, start, stop):
        return [Record(2 * at, *it) for at, it in enumerate(self.records) if start <= 2 * at < stop]


def attempt(rng, catalog, path, name):
    """Decode a few messages. Returns whether any was refused."""
    line, options = sample(rng, name), {}
    lines = [line.encode(), damaged(rng, line), damaged(rng, line)][: rng.randint(2, 3)]
    rng.shuffle(lines)
    if rng.random() < 0.5:
        header = [damaged(rng, HEADER.decode()) if rng.random() < 0.2 else HEADER] * (name == "csv")
        path.write_bytes(b"\n".join(header + lines))
        source = path
    else:
        keys = ['{"id": 1}', '{"id": "1"}', '{"schema": {"fields": []}, "payload": {"id": 1}}', "1"]
        source = Keyed([(it, damaged(rng, rng.choice(keys))) for it in (*lines, None)])
        options = {"csv.columns": HEADER.decode()} if name == "csv" else {}
    spec = TableSpec(primary_key="id", columns=rng.choice([None, DECLARED]))
    given = name if name == "csv" or rng.random() < 0.8 else None
    job = make_job(catalog, source, "ods", {"t": spec}, format=given, source_options=options)
    opened = job.open_input()
    pieces = opened.plan(opened.listing(), Ledger(), job.routes, 2**20, print)[0]
    wanted = {"t": KnownSchema(declared_layout(spec))}
    result = ReadTask(opened, pieces, job.routes, wanted, rejecting=rng.random() < 0.3)()
    errors = [it for it in (result.error, *(share.error for share in result.shares.values())) if it]
    for error in errors:
        assert isinstance(error, LakehouseError)
        assert str(error).startswith((f"{path}, line ", "shop.t, partition 0, offset ", f"{path} is "))
    for share in result.shares.values():
        for part in share.parts:
            part.events.validate(full=True)
    return bool(errors)


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize(
    "name", ["debezium-json", "canal-json", "maxwell-json", "debezium-bson", "json", "csv"]
)
def test_damaged_messages_give_valid_rows_or_a_typed_error(catalog, tmp_path, name, seed):
    rng = random.Random(seed)
    refused = sum(attempt(rng, catalog, tmp_path / "fuzz", name) for _ in range(ROUNDS))
    assert ROUNDS / 10 < refused < ROUNDS * 9 / 10
