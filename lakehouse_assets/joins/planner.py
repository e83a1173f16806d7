"""A lookup join as steps of a Spark plan."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as st

from lakehouse_assets.index.builder import has_its_files
from lakehouse_assets.index.definition import stored_index
from lakehouse_assets.index.entries import Entries, Unusable, entries_at
from lakehouse_assets.joins import arguments
from lakehouse_assets.joins.arguments import Names
from lakehouse_assets.joins.partitioner import placed
from lakehouse_assets.joins.probe import Keys, Probe, Searchable
from lakehouse_assets.spark import read
from lakehouse_assets.spark.types import to_spark_schema
from lakehouse_assets.spark.worker import map_in_arrow
from storage_core import InvalidInput, NotFound, Table
from storage_core.engine.catalogs import catalog_of
from storage_core.engine.lookups import Finder
from storage_core.engine.versions import View, view_of
from storage_core.errors import about
from storage_core.types.datatypes import FLOATS

_log = logging.getLogger(__name__)

# A round of lookups gives about this many stored bytes, in at least and at most so many rows.
_ROUND_BYTES, _FEWEST_ROWS, _MOST_ROWS = 8 * 2**20, 256, 131_072


def lookup_join(
    facts: DataFrame,
    table: Table,
    *,
    on: Names,
    how: str = "inner",
    columns: Names | None = None,
    index: str | None = None,
    snapshot: int | None = None,
    tag: str | None = None,
    timestamp: datetime | str | None = None,
    shuffle: bool | None = None,
) -> DataFrame:
    """The facts with the columns of their rows in a primary-key table, which is not scanned.

    The result stays on the snapshot that is chosen now: the latest, or by `snapshot`, `tag` or `timestamp`.

    Args:
        on: The table's primary key, or the columns of `index`. A dict leads from the facts' names to those.
        how: "inner" or "left".
        columns: The table's columns to add, by default all but `on`. A dict gives them new names.
        index: The name of a lookup index of the table. If it cannot be used, Spark joins the whole table.
        shuffle: Whether to shuffle the facts by the table's buckets. By default, unless the table is small.
    """
    if not isinstance(table, Table) or not isinstance(facts, DataFrame):
        raise InvalidInput(
            "lookup_join takes a Spark DataFrame and a storage_core.Table, such as catalog.table('db.name'). "
            "In an asset, annotate the parameter with that class."
        )
    with about(table.name):
        if facts.isStreaming:
            raise InvalidInput("a stream is joined batch by batch: call `lookup_join` in foreachBatch.")
        if not isinstance(shuffle, bool | None):
            raise InvalidInput(f"`shuffle` is True, False or None, not {shuffle!r}.")
        view = view_of(table, snapshot=snapshot, tag=tag, timestamp=timestamp)
        given, schema = facts.schema, view.schema
        if not schema.primary_key:
            raise InvalidInput("the table has no primary key to look up. Join to `read(spark, table)`.")
        joined = arguments.join_columns(on, given.names, schema)
        added = arguments.added_columns(columns, given.names, schema, joined)
        frame = _Frame.of(facts, given, joined, view, left=arguments.is_left(how), shuffle=shuffle)
        names = [*given.names, *added.values()]
        try:
            entries = _entries(table, view, list(joined), index)
            if any(kind.kind in FLOATS for kind in schema.types([*joined, *schema.primary_key])):
                raise Unusable("Spark takes floats for equal that the table tells apart")
        except Unusable as why:
            _log.warning("%s is joined whole, as %s cannot be used: %s.", table.name, index or "its key", why)
            whole = partial(read, facts.sparkSession, table, snapshot=snapshot, tag=tag, timestamp=timestamp)
            rows = whole(columns=list(dict.fromkeys([*joined, *added])))
            return frame.joined_to(rows, list(added)).toDF(*names)
        if entries is not None:
            frame = frame.looked_up(entries.view, lambda: entries, schema.primary_key)
        by_key = partial(frame.looked_up, view, partial(Finder, view, list(added)), list(added))
        # Renaming costs a step of planning and a copy of each row, but the JVM's Arrow takes no name twice.
        return by_key(names).df if len(set(names)) == len(names) else by_key().df.toDF(*names)


def _entries(table: Table, view: View, on: list[str], name: str | None) -> Entries | None:
    """None for a join by primary key."""
    if name is None:
        if set(on) != set(view.schema.primary_key):
            raise InvalidInput(
                f"`on` names {on}, but the primary key is {list(view.schema.primary_key)}. Join on that, or "
                "give an `index` of these columns."
            )
        return None
    try:
        own = catalog_of(table).table(name)
        index = stored_index(own)
        if index.source != table.name:
            raise InvalidInput(f"{name} is an index of {index.source}. Give one of this table.")
        if set(index.columns) != set(on):
            raise Unusable(f"it is an index of {list(index.columns)}, not of {on}")
        entries = entries_at(index, own, table, view)
        if not has_its_files(entries.view):
            raise Unusable("some of its files are missing or cut short")
    except NotFound as error:
        raise Unusable(str(error).rstrip(".")) from None
    return entries


@dataclass(frozen=True)
class _Frame:
    """The facts' `kept` columns, then others. `keys` says which hold the values for the next lookup.

    Columns are named by position, so that users' names stay out of SQL.
    """

    df: DataFrame
    fields: Sequence[st.StructField]
    kept: int
    keys: Mapping[str, int]
    left: bool
    shuffle: bool | None

    @classmethod
    def of(
        cls,
        facts: DataFrame,
        given: st.StructType,
        on: Mapping[str, int],
        view: View,
        *,
        left: bool,
        shuffle: bool | None,
    ) -> "_Frame":
        fields = _numbered(given.fields)
        df, keys, casts = facts.toDF(*(field.name for field in fields)), dict(on), []
        for name, at in on.items():
            if (sql := arguments.key_sql(f"c{at}", given[at], view.schema.field(name))) != f"c{at}":
                keys[name] = len(fields)
                casts.append(f"{sql} AS c{len(fields)}")
                fields = _numbered([*fields, *to_spark_schema(view.files.empty([name]).schema)])
        return cls(df.selectExpr("*", *casts) if casts else df, fields, len(given), keys, left, shuffle)

    def looked_up(
        self, view: View, source: Callable[[], Searchable], columns: Sequence[str], names: Sequence[str] = ()
    ) -> "_Frame":
        """The facts with some columns of their matches: the keys of the next lookup, or the final `names`."""
        fields = _numbered(
            [*self.fields[: self.kept], *to_spark_schema(view.files.empty(columns).schema)], names
        )
        keys = Keys(tuple(self.keys.values()), view.files.empty(list(self.keys)).schema)
        buckets = view.buckets()
        files = [file for bucket in buckets.values() for file in bucket.files]
        rows = _ROUND_BYTES * sum(file.rows for file in files) // max(sum(file.size for file in files), 1)
        probe = Probe(
            keys,
            [field.name for field in fields],
            columns,
            self.left,
            min(max(rows, _FEWEST_ROWS), _MOST_ROWS),
        )
        name = view.name

        def lakehouse_lookup(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            with about(name):
                yield from probe(source(), batches)

        df = placed(self.df, self.fields, keys, view, buckets, shuffle=self.shuffle)
        found = {column: self.kept + n for n, column in enumerate(columns)}
        return replace(
            self, df=map_in_arrow(df, lakehouse_lookup, st.StructType(fields)), fields=fields, keys=found
        )

    def joined_to(self, rows: DataFrame, columns: Sequence[str]) -> DataFrame:
        """The same by an ordinary join."""
        names = {name: f"t{n}" for n, name in enumerate(rows.columns)}
        rows = rows.toDF(*names.values())
        equal = [self.df[f"c{at}"] == rows[names[name]] for name, at in self.keys.items()]
        return self.df.join(rows, equal, "left" if self.left else "inner").select(
            *(field.name for field in self.fields[: self.kept]), *(names[name] for name in columns)
        )


def _numbered(fields: Sequence[st.StructField], names: Sequence[str] = ()) -> list[st.StructField]:
    return [
        st.StructField(names[n] if names else f"c{n}", field.dataType, True, field.metadata)
        for n, field in enumerate(fields)
    ]
