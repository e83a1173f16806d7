"""Debezium messages for tests, and a folder of them that feeds a catalog."""

import gzip
import itertools
import json

from lakehouse_assets.cdc import TableSpec, poll, sync

EPOCH_MS = 1_700_000_000_000
UNSENT = "__debezium_unavailable_value"
SKIP = {"lost": "skip"}


def message(op, after=None, before=None, *, table="t", pos=None, fields=None, **source):
    """One line. `pos` is a MySQL binlog position; `fields` adds a schema envelope.

    A value `Number("1.50")` is written digit for digit.
    """
    where = {"file": "bin.000001", "pos": pos, "server_id": 1} if pos else {}
    origin = {"db": "shop", "table": table, "ts_ms": EPOCH_MS, **where, **source}
    body = {"before": before, "after": after, "source": origin, "op": op}
    if fields:
        columns = [{"field": name, **schema(kind)} for name, kind in fields.items()]
        images = [{"type": "struct", "field": image, "fields": columns} for image in ("before", "after")]
        body = {"schema": {"type": "struct", "fields": images}, "payload": body}
    text = json.dumps(body, default=lambda number: f"<<{number.text}>>", ensure_ascii=False)
    return text.replace('"<<', "").replace('>>"', "")


def postgres(op, row, *, lsn, commit=None, tx=None, at=0, **source):
    """A change under PostgreSQL's default replica identity. `commit` ends the transaction before its own."""
    sequence = json.dumps([commit and str(commit), str(lsn)])
    source |= {"lsn": lsn, "sequence": sequence, "txId": tx, "ts_ms": EPOCH_MS + at * 1000}
    return message(op, *((None, row) if op == "d" else (row, None)), **source)


class Number:
    def __init__(self, text):
        self.text = text

    def __repr__(self):
        return self.text


def schema(kind):
    return {"type": kind} if isinstance(kind, str) else kind


def logical(kind, name, **parameters):
    return {"type": kind, "name": name, "parameters": parameters}


def decimal(scale, precision=None):
    more = {"connect.decimal.precision": str(precision)} if precision else {}
    return logical("bytes", "org.apache.kafka.connect.data.Decimal", scale=str(scale), **more)


def insert(key, table="t", pos=None, **values):
    return message("c", {"id": key, **values}, table=table, pos=pos)


def update(key, table="t", pos=None, **values):
    return message("u", {"id": key, **values}, table=table, pos=pos)


def delete(key, table="t", pos=None):
    return message("d", before={"id": key}, table=table, pos=pos)


class Feed:
    """A source folder, and the tables `ods.*` that it feeds. By default there is one, `t`, keyed by `id`."""

    def __init__(self, catalog, folder):
        self.catalog, self.folder = catalog, folder
        self.tables = {"t": TableSpec(primary_key="id")}
        self._numbers = itertools.count(1)
        folder.mkdir()

    def declare(self, *names, **spec):
        self.tables = dict.fromkeys(names or ["t"], TableSpec(**{"primary_key": "id", **spec}))

    def add(self, *lines, name=None):
        path = self.folder / (name or f"{next(self._numbers)}.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        data = "".join(line + "\n" for line in lines).encode()
        with path.open("ab") as file:
            file.write(gzip.compress(data) if path.suffix == ".gz" else data)
        return path

    def attempt(self, **options):
        return sync(self.catalog, self.folder, "ods", self.tables, **options)

    def sync(self, *lines, **options):
        """Add the lines as a new file, and sync without an error."""
        if lines:
            self.add(*lines)
        results = self.attempt(**options)
        for result in results.values():
            if result.error:
                raise result.error
        return results

    def error(self, *lines, table="t", **options):
        """Add the lines, and return the table's error, having checked that nothing was committed."""
        if lines:
            self.add(*lines)
        before = self.snapshot(table)
        error = self.attempt(**options)[table].error
        assert error is not None
        assert self.snapshot(table) == before
        return str(error)

    def poll(self):
        return poll(self.catalog, self.folder, "ods", self.tables)

    def table(self, name="t"):
        return self.catalog.table(f"ods.{name}")

    def snapshot(self, name="t"):
        latest = self.catalog.has_table(f"ods.{name}") and self.table(name).latest_snapshot()
        return latest.id if latest else None

    def rows(self, name="t"):
        table = self.table(name)
        return table.read().sort_by([(key, "ascending") for key in table.primary_key]).to_pylist()

    def values(self, column="v", name="t"):
        rows = self.rows(name)
        found = {row["id"]: row.get(column) for row in rows}
        assert len(found) == len(rows)
        return found


def canal(kind, *rows, old=None, types=None, table="t", key=("id",), sql="", at=EPOCH_MS):
    """One message of Canal's, which writes every value as text. Columns are INT unless `types` says."""

    def texts(some):
        return [{name: None if it is None else str(it) for name, it in row.items()} for row in some]

    body = {"data": texts(rows) if rows else None, "database": "shop", "es": at, "isDdl": bool(sql)}
    body["mysqlType"] = {name: "int" for row in rows for name in row} | (types or {}) if rows else None
    body |= {"old": old and texts(old), "pkNames": key if rows else None, "sql": sql, "table": table}
    return json.dumps(body | {"ts": at, "type": kind})


def maxwell(kind, row=None, *, table="t", **more):
    body = {"database": "shop", "table": table, "type": kind, "ts": EPOCH_MS // 1000}
    return json.dumps(body | ({} if row is None else {"data": row}) | more)


def mongo(op, after=None, before=None, *, table="t", **more):
    """One message of Debezium's connector for MongoDB."""
    documents = {"before": before and json.dumps(before), "after": after and json.dumps(after)}
    source = {"connector": "mongodb", "db": "shop", "collection": table, "ts_ms": EPOCH_MS}
    return json.dumps(documents | {"source": source, "op": op} | more)
