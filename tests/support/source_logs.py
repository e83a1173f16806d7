"""A database source without the sync around it: what its load gives, and what its log says."""

import importlib
from contextlib import closing

import pyarrow as pa

from lakehouse_assets.cdc.sources.database import Boundary, Reading, Rows
from lakehouse_assets.clients.address import parse

KINDS = ("+I", "-U", "+U", "-D")


def opened(url):
    address = parse(url)
    return closing(
        importlib.import_module(f"lakehouse_assets.cdc.sources.{address.kind}").connect(address, "test")
    )


class Watcher:
    """Notes the tables and the position now. Each reading goes on, afresh, from where the last one ended."""

    def __init__(self, url):
        self.url, self.reading = url, Reading()
        with opened(url) as source:
            self.tables, self.position = source.tables(), source.position()

    def events(self):
        found = []
        with opened(self.url) as source, closing(source.log(self.tables, self.position)) as log:
            end = source.position()
            while self.position < end:
                event = next(log)
                if isinstance(event, Boundary):
                    assert event.position >= self.position
                    assert all(it.at <= event.position for it in found)
                    self.position = event.position
                else:
                    assert event.at > self.position
                    found.append(event)
        return found

    def decoded(self):
        """The changes of the one table, whose columns have stayed."""
        events = self.events()
        assert all(isinstance(event, Rows) for event in events), events
        return (
            events[0].decoder([item for event in events for item in event.items], self.reading)
            if events
            else None
        )

    def changes(self):
        if (decoded := self.decoded()) is None:
            return []
        return [
            (KINDS[kind], *row.values())
            for kind, row in zip(decoded.kinds, decoded.rows.to_pylist(), strict=True)
        ]


def loaded(url, name="t", rows=1000, reading=None):
    with opened(url) as source:
        (table,) = (table for table in source.tables() if table.origin[2] == name)
        batches = [
            it
            for chunk in source.chunks(table, rows)
            for it in source.read(table, chunk, reading or Reading())
        ]
        return pa.concat_tables(batches, promote_options="default")
