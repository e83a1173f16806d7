"""Random rows, DDL, restores and restarts, after which every mirror equals its source or is stopped."""

import itertools
import signal
from contextlib import closing

import psycopg
import pytest

from lakehouse_assets.cdc.changes.unfit import text_column
from tests.support.postgresql import Shop, running_server
from tests.support.random_source import RandomSource, drive
from tests.support.seeds import seeds

COLUMNS = "k int NOT NULL, n int, amount numeric, code char(4), day date"
SETUP = f"""
    CREATE TABLE keyed (id int PRIMARY KEY, {COLUMNS});
    CREATE TABLE keyless (id int, {COLUMNS}); ALTER TABLE keyless REPLICA IDENTITY FULL;
    CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE, {COLUMNS});
    ALTER TABLE deferred REPLICA IDENTITY FULL;
    CREATE TABLE parts (id int, {COLUMNS}, PRIMARY KEY (id, k)) PARTITION BY LIST (k);
    CREATE TABLE rest PARTITION OF parts DEFAULT;
    CREATE TABLE parent (id int PRIMARY KEY, {COLUMNS});
    CREATE TABLE child (PRIMARY KEY (id)) INHERITS (parent)"""
TABLES = ["keyed", "keyless", "deferred", "parts", "parent", "child"]
UNFIT = {"amount": ["NaN", "Infinity", "1" + "0" * 30], "day": ["infinity", "12345-01-01"]}


class RandomPostgreSQL(RandomSource):
    def __init__(self, pg, seed):
        super().__init__(seed)
        self.pg, self.url, self.numbers = pg, pg.url(), itertools.count(1)
        pg(SETUP)
        for table in TABLES * 2:
            self.insert(table)
        self.back_up()

    def steps(self):
        rows = {self.insert: 12, self.update: 10, self.delete: 4, self.truncate: 1}
        ddl = {self.alter: 5, self.partition: 4, self.vacuum: 1, self.publication_gap: 1}
        return rows | ddl | {self.restart: 1, self.back_up: 1, self.restore: 1}

    def source_rows(self):
        return {table: self._rows(table) for table in TABLES}

    def _rows(self, table):
        selected = []
        for name in self._columns(table):
            if unfit := UNFIT.get(name):
                is_unfit = f"{name}::text IN ({', '.join(map(repr, unfit))})"
                selected.append(f"CASE WHEN NOT {is_unfit} THEN {name} END AS {name}")
                selected.append(f"CASE WHEN {is_unfit} THEN {name}::text END AS {text_column(name)}")
            else:
                selected.append("code::text" if name == "code" else name)
        return self.pg.source_rows(table, ", ".join(selected))

    def _columns(self, table):
        return [
            it.name for it in self.pg.admin.connection.execute(f"SELECT * FROM {table} LIMIT 0").description
        ]

    def _run(self, *transactions):
        for statements in transactions:
            try:
                self.pg(statements)
            except psycopg.errors.UniqueViolation:
                return f"refused: {statements}"
        return " | ".join(transactions)

    def _value(self, column):
        fit = {"amount": ["1.50", "-7", "0.001"], "day": ["2024-02-29"], "code": ["a", "b c ", ""]}
        texts = fit.get(column, [str(self.rng.randrange(9))]) * 2 + UNFIT.get(column, [])
        return self.rng.choice(["NULL", *map(repr, texts)])

    def _some(self):
        return f"WHERE id % 3 = {self.rng.randrange(3)}"

    def insert(self, table=None):
        table = table or self.rng.choice(TABLES)
        values = ", ".join(map(self._value, ["n", "amount", "code", "day"]))
        rows = [f"({next(self.numbers)}, {self.rng.randrange(4)}, {values})" for _ in range(3)]
        return self._run(f"INSERT INTO {table} VALUES {', '.join(rows * (2 if table == 'keyless' else 1))}")

    def update(self):
        table = self.rng.choice(TABLES)
        column = self.rng.choice(self._columns(table)[2:])
        moves = "id = (SELECT min(id) + max(id) FROM deferred) - id" if table == "deferred" else "id = -id"
        change = self.rng.choice([f"{column} = {self._value(column)}", "k = (k + 1) % 4", moves])
        return self._run(f"UPDATE {table} SET {change} {self.rng.choice(['', self._some()])}")

    def delete(self):
        table = self.rng.choice(TABLES)
        which = self.rng.choice([self._some(), f"WHERE ctid = (SELECT min(ctid) FROM {table})"])
        return self._run(f"DELETE FROM {table} {which}")

    def truncate(self):
        return self._run(f"TRUNCATE {self.rng.choice([*TABLES, 'rest'])}")

    def vacuum(self):
        return self._run("VACUUM FULL " + ", ".join(self.rng.sample(TABLES, 3)))

    def alter(self):
        table, new = self.rng.choice(TABLES[:-1]), f"c{next(self.numbers)}"
        changes = [f"ADD {new} int", f"ADD {new} int DEFAULT 7", "ALTER n TYPE bigint USING n + 1"]
        for old in self._columns(table)[6:7]:
            changes += [f"DROP {old}", f"RENAME {old} TO {new}", f"ALTER {old} TYPE int USING id"]
        return self._run(f"ALTER TABLE {table} {self.rng.choice(changes)}")

    def partition(self):
        name = f"p{(k := self.rng.randrange(3))}"
        attach = f"ALTER TABLE parts ATTACH PARTITION {name} FOR VALUES IN ({k})"
        if self.pg(f"SELECT to_regclass('{name}')") != [(None,)]:
            edited = f"ALTER TABLE parts DETACH PARTITION {name}; UPDATE {name} SET n = 0; {attach}"
            return self._run(self.rng.choice([f"DROP TABLE {name}", f"TRUNCATE {name}", edited]))
        moved = f"DELETE FROM rest WHERE k = {k}"
        filled = f"WITH moved AS ({moved} RETURNING *) INSERT INTO {name} SELECT * FROM moved"
        if self.rng.random() < 0.5:
            return self._run(f"CREATE TABLE {name} (LIKE parts INCLUDING ALL); {filled}; {attach}")
        made = f"{moved}; CREATE TABLE {name} PARTITION OF parts FOR VALUES IN ({k})"
        brief = [f"DROP TABLE {name}"] * self.rng.randrange(2)
        return self._run(made, f"INSERT INTO parts VALUES ({next(self.numbers)}, {k})", *brief)

    def publication_gap(self):
        for (name,) in self.pg("SELECT pubname FROM pg_publication WHERE pubupdate"):
            self.pg.admin(f"ALTER PUBLICATION {name} SET (publish = 'insert')")
            self.update()
            self.pg.admin(f"ALTER PUBLICATION {name} SET (publish = 'insert, update, delete, truncate')")

    def restart(self):
        self.pg.server.restart(how := self.rng.choice([signal.SIGINT, signal.SIGQUIT]))
        self.pg.reconnect()
        return how.name

    def back_up(self):
        self.pg.server.back_up()
        self.pg.reconnect()

    def restore(self):
        self.pg.server.restore()
        self.pg.reconnect()
        told = self.insert()
        if self.rng.random() < 0.7:  # the log grows past the tables' positions before a sync looks
            self.pg("SELECT pg_logical_emit_message(true, 'noise', repeat('x', 3000000))")
        return told


@pytest.mark.postgresql
@pytest.mark.parametrize("seed", seeds(1))
def test_every_mirror_equals_its_source_or_is_stopped(catalog, seed):
    with running_server() as server, closing(Shop(server, catalog)) as pg:
        drive(catalog, RandomPostgreSQL(pg, seed), most_stopped=0.1)
