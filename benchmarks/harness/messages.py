"""Debezium messages for the suites that ingest them."""

import random

from lakehouse_assets.cdc import sync
from tests.support.changes import message


def ingest(catalog, source, database, tables, **options):
    for result in sync(catalog, source, database, tables, **options).values():
        if result.error:
            raise result.error


def write_backlog(path, count):
    """Rows of 19 columns: four in five are inserts, the rest updates with their `before`."""
    rng = random.Random(0)
    with path.open("w") as file:
        for at in range(count):
            row = {"id": at} | {f"number_{n}": rng.randrange(2400) for n in range(13)}
            row |= {f"text_{n}": f"N{rng.randrange(4000)}" for n in range(5)}
            old = row | {"id": rng.randrange(at)} if at % 5 == 4 else None
            file.write(message("u" if old else "c", old or row, old, pos=at + 1) + "\n")
