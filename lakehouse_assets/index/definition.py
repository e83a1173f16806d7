"""What an index is, and what it stores about itself.

It is an ordinary table whose primary key is the indexed columns followed by the source's key. A row with a
null in an indexed column has no entry: a key cannot hold one, and a null equals nothing that is looked up.

An index gets other columns by a schema with another key, and then a commit. Its definition is that of the
schema which the last commit's `Reflected` names, so for lookups the commit alone makes the change.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import msgspec

from lakehouse_assets.common.positions import Seen
from storage_core import Corrupt, InvalidInput, Table, Unsupported
from storage_core.engine.schemas import INDEX_OPTION, INDEX_PROGRESS, key_ids, latest_schema
from storage_core.engine.versions import View, view_of
from storage_core.errors import about
from storage_core.format.schema import TableSchema
from storage_core.types.datatypes import Field

PROGRESS = INDEX_PROGRESS
OF, COLUMNS = INDEX_OPTION, "lakehouse.index-columns"

_VERSION = 1


@dataclass(frozen=True)
class Index:
    """The table `name`, which indexes `columns` of the table `source`."""

    name: str
    source: str
    columns: tuple[str, ...]

    def __post_init__(self) -> None:
        names = (self.columns,) if isinstance(self.columns, str) else tuple(self.columns)
        object.__setattr__(self, "columns", names)
        if not names or len(set(names)) < len(names):
            raise InvalidInput(f"{self.name}: name at least one column to index, and each only once.")


def defined_by(name: str, schema: TableSchema) -> Index:
    """The index that one schema of the table `name` describes."""
    options = schema.options.raw
    if OF not in options:
        raise InvalidInput(f"{name} is a table of its own, not a lookup index. Use another name.")
    return Index(name, options[OF], tuple(json.loads(options[COLUMNS])))


def as_built(table: Table) -> tuple[View, "Reflected | None"]:
    """An index's latest snapshot in the schema that its entries were made for, and what they reflect."""
    view = view_of(table)
    reflected = Reflected.parse(table.name, view.carried().progress(PROGRESS))
    if reflected and key_ids(then := view.schemas.get(reflected.schema)) != key_ids(view.schema):
        view = replace(view, schema=then)
    return view, reflected


def stored_index(table: Table) -> Index:
    """The index that a table holds."""
    with suppress(Corrupt):
        return defined_by(table.name, as_built(table)[0].schema)
    return defined_by(table.name, latest_schema(table))


def entry_fields(index: Index, source: TableSchema) -> tuple[Field, ...]:
    """The index's columns, as one version of the source's schema has them."""
    with about(index.name):
        if not source.primary_key:
            raise InvalidInput(f"{index.source} has no primary key for an index to lead to.")
        found = source.select(dict.fromkeys([*index.columns, *source.primary_key]))
        for field in found:
            if not field.type.ordered:
                raise InvalidInput(f"column {field.name!r} is {field.type}, which has no order to index by.")
    return found


class Reflected(msgspec.Struct, frozen=True):
    """The state of the source that an index's snapshot reflects. It is committed with the entries."""

    seen: Seen
    # Ids and types, because dropping, renaming or widening a column changes its values without a commit.
    columns: tuple[tuple[int, str], ...]
    schema: int  # of the index's own table
    writes: int  # how often that table's rows have changed, this commit included
    version: int

    @classmethod
    def of(cls, seen: Seen, fields: tuple[Field, ...], schema: int, writes: int) -> Self:
        return cls(seen, tuple((field.id, str(field.type)) for field in fields), schema, writes, _VERSION)

    @classmethod
    def parse(cls, name: str, text: str | None) -> Self | None:
        if text is None:
            return None
        try:
            if json.loads(text)["version"] > _VERSION:
                raise Unsupported(f"{name} was built by a newer release of lakehouse-assets. Upgrade.")
            return msgspec.json.decode(text, type=cls)
        except (ValueError, KeyError, TypeError, msgspec.DecodeError) as error:
            raise Corrupt(f"{name}: the record of what it reflects cannot be read: {error}.") from None

    def has_columns(self, fields: tuple[Field, ...]) -> bool:
        return self.columns == self.of(self.seen, fields, self.schema, self.writes).columns

    def is_intact(self, own: View) -> bool:
        """Whether nothing but refreshes has changed the rows of the index's table."""
        carried = own.carried()
        # Other engines' commits are not counted, but they do move the version.
        return (carried.writes, carried.data_version) == (self.writes, own.data_version())

    def text(self) -> str:
        return msgspec.json.encode(self).decode()
