"""Finding the rows of a result that its inputs' changes can affect, and recomputing those.

1. A select's result is the sum of what each row of its first table contributes. Those rows are affected
   that changed themselves, or that reach a changed row of another table. Following the joins in order, the
   first changed row is reached through unchanged ones, so today's tables are enough to find them.
2. The query over just those rows, once with the other tables as they were and once as they are, yields every
   value of the grain whose rows may differ.
3. The query, narrowed to those values, yields the rows that replace the stored ones.

No aggregate is ever undone, so any of them is right under deletes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.functions import expr

from lakehouse_assets.spark.frames import from_arrow, to_arrow
from lakehouse_assets.spark.types import to_spark_rows
from lakehouse_assets.sql.assignment import spark_type
from lakehouse_assets.sql.conditions import covering
from lakehouse_assets.sql.materialized.grain import (
    HASH_LENGTH,
    Grain,
    has_key_of,
    hash_sql,
    no_rows,
    with_row_key,
)
from lakehouse_assets.sql.materialized.shape import NeedsFull, Origin, Select
from lakehouse_assets.sql.planner import frame
from lakehouse_assets.sql.sources import ROW_KEY, Reads, TableSource
from lakehouse_assets.sql.tokens import Tokens, compose, joined, quoted
from storage_core import Table
from storage_core.engine.reads import plan_between
from storage_core.engine.versions import View, view_of
from storage_core.expr.sql_text import identifier
from storage_core.format.schema import ROW_KIND
from storage_core.tasks import on_threads
from storage_core.types.datatypes import INTEGERS, Field

# Changes, affected rows and their replacements are each held in the driver's memory, up to these limits.
MAX_ROWS = 1_000_000
MAX_BYTES = 256 * 2**20
# Beyond this share of a table, and this many rows, a full refresh is cheaper.
LARGE_SHARE = 0.25
ALWAYS_SMALL = 10_000

Given = dict[str, TableSource | DataFrame]


@dataclass(frozen=True)
class Delta:
    """`rows` replace the stored rows of their keys, and the stored rows of the keys in `gone` are deleted."""

    rows: pa.Table
    gone: pa.Table


@dataclass(frozen=True)
class Incremental:
    """`before` has the earlier view of each table that has changed. `columns` are those in use."""

    reads: Reads
    query: Tokens
    selects: Sequence[Select]
    grain: Grain
    before: Mapping[str, View]
    columns: Mapping[str, Sequence[str]]
    stored: Table

    @property
    def spark(self) -> SparkSession:
        return self.reads.session.spark

    def delta(self) -> Delta | None:
        """None if no row of the result is affected."""
        affected = [self._affected(select) for select in self.selects]
        if not any(rows.num_rows for rows in affected):
            return None
        first, origins = self.selects[0], self.grain.origins[0]
        direct = len(self.selects) == 1 and all(origin and origin[0] == 0 for origin in origins)
        if direct:
            values = to_spark_rows(affected[0].select([origin[1].name for origin in origins if origin]))
        else:
            values = self._grain_of(affected)
        values = _distinct(values.rename_columns(self.grain.names), self.grain.names)
        if not values.num_rows:
            return None
        if len(self.selects) == 1 and has_key_of(first.relations[0].source, origins):
            # The affected rows are all that those values can come from, so their table is not read again.
            current = affected[0].filter(pc.starts_with(affected[0][ROW_KIND], "+"))
            key = first.relations[0].source.view.schema.primary_key
            df = frame(self.reads, self.query, self._around(first, _distinct(current, key)))
            return self._replacing(df if direct else self._only(df, values), values)
        return self._replacing(
            self._only(frame(self.reads, self.query, self._narrowed(values)), values), values
        )

    @cached_property
    def _changes(self) -> dict[str, pa.Table]:
        views = {r.source.name: r.source.view for select in self.selects for r in select.relations}
        return {name: _changes(old, views[name], self.columns[name]) for name, old in self.before.items()}

    def _affected(self, select: Select) -> pa.Table:
        """Rows of the first table: both images of those that changed, and those that reach a change."""
        first = select.relations[0].source
        names = self.columns[first.name]
        schema = pa.schema(
            [*(first.view.schema.arrow.field(name) for name in names), (ROW_KIND, pa.string())]
        )
        parts = [to_spark_rows(self._changes.get(first.name, schema.empty_table()))]
        for at, relation in enumerate(select.relations):
            if at and (changes := self._changes.get(relation.source.name)):
                rows = _bounded(
                    self._reaching(select, at, changes), first.view, f"{relation.source.name}'s changes reach"
                )
                parts.append(
                    rows.append_column(ROW_KIND, pa.repeat("+I", rows.num_rows)).cast(parts[0].schema)
                )
        return pa.concat_tables(parts)

    def _reaching(self, select: Select, at: int, changes: pa.Table) -> DataFrame:
        """The rows of the first table that are joined with one of these rows of the table at `at`."""
        relations, changed = select.relations, select.relations[at]
        links = [link for link in select.links() if link.later[0] <= at]
        given: Given = {
            relation.key: _matching(
                relation.source,
                changes,
                [(k.earlier[1], k.later[1]) for k in links if (k.earlier[0], k.later[0]) == (n, at)],
            )
            for n, relation in enumerate(relations[:at])
        }
        given[changed.key] = self._frame(changes).hint("broadcast")

        def column(origin: Origin) -> Tokens:
            return compose("?.?", [quoted(relations[origin[0]].alias)], [quoted(origin[1].name)])

        criteria = changed.criteria
        if not criteria or criteria[0].key == "ON":
            equal = [compose("? = ?", column(k.earlier), column(k.later)) for k in links if k.in_where]
            criteria = compose("ON (?)", joined([criteria[1:] or compose("true"), *equal], ") AND ("))
        first = relations[0]
        columns = [
            column((0, first.source.view.schema.field(name))) for name in self.columns[first.source.name]
        ]
        tables = [*relations[:at], replace(changed, join="LEFT SEMI JOIN", criteria=criteria)]
        query = compose(
            "SELECT ? FROM ?", joined(columns, ","), joined((table.tokens for table in tables), "")
        )
        return frame(self.reads, query, given)

    def _grain_of(self, affected: Sequence[pa.Table]) -> pa.Table:
        """The values of the grain that the affected rows gave, or give now."""
        query = compose("(?)", joined((select.without_having for select in self.selects), ") UNION ALL ("))
        now: Given = {}
        for select, rows in zip(self.selects, affected, strict=True):
            idle = {} if rows.num_rows else {r.key: no_rows(self.spark, r.source) for r in select.relations}
            now |= idle or self._around(select, rows)
        earlier = {
            key: replace(each, view=self.before[each.name])
            for key, each in now.items()
            if isinstance(each, TableSource) and self._changes.get(each.name)
        }
        df = self._grain_columns(frame(self.reads, query, now))
        if earlier:
            df = df.union(self._grain_columns(frame(self.reads, query, now | earlier)))
        return _bounded(df.distinct(), view_of(self.stored), "the changes affect")

    def _around(self, select: Select, rows: pa.Table) -> Given:
        """These rows in place of the first table, and of the others only what they can be joined with."""
        given: Given = {select.relations[0].key: self._frame(rows)}
        for at, relation in list(enumerate(select.relations))[1:]:
            pairs = [
                (k.later[1], k.earlier[1]) for k in select.links() if (k.earlier[0], k.later[0]) == (0, at)
            ]
            given[relation.key] = _matching(relation.source, rows, pairs)
        return given

    def _narrowed(self, values: pa.Table) -> Given:
        """Of each table, only rows that can have a part in those values of the grain."""
        given: Given = {}
        for select, origins in zip(self.selects, self.grain.origins, strict=True):
            for at, relation in enumerate(select.relations):
                # Leaving rows out of a left join's right side would give more rows that are null there.
                columns = [
                    (origin[1], column)
                    for origin, column in zip(origins, values.columns, strict=True)
                    if origin and origin[0] == at and not (relation.join == "LEFT JOIN" and column.null_count)
                ]
                given[relation.key] = replace(relation.source, where=covering(columns))
        return given

    def _only(self, df: DataFrame, values: pa.Table) -> DataFrame:
        wanted = from_arrow(self.spark, values).hint("broadcast").alias("wanted")
        same = " AND ".join(f"result.{name} <=> wanted.{name}" for name in map(identifier, self.grain.names))
        return df.alias("result").join(wanted, expr(same), "left_semi")

    def _replacing(self, df: DataFrame, values: pa.Table) -> Delta:
        view = view_of(self.stored)
        key = list(view.schema.primary_key)
        rows = _bounded(with_row_key(df, self.grain) if key == [ROW_KEY] else df, view, "the changes affect")
        if key == [ROW_KEY]:
            hashes = to_arrow(from_arrow(self.spark, values).selectExpr(hash_sql(self.grain.fields)))[0]
            held = pa.chunked_array(self._row_keys(hashes.combine_chunks()), pa.string())
            return Delta(rows, pa.table({ROW_KEY: held.filter(pc.invert(pc.is_in(held, rows[ROW_KEY])))}))
        keys = rows.select(key)
        absent = (
            values.drop_null()
            .cast(pa.schema(f.with_nullable(True) for f in keys.schema))
            .join(keys, key, join_type="left anti")
        )
        return Delta(rows, self.stored.lookup(absent, columns=key))

    def _row_keys(self, hashes: pa.Array) -> Iterator[pa.Array]:
        """The stored keys that begin with one of the hashes."""
        for batch in self.stored.batches(columns=[ROW_KEY]):
            yield batch[0].filter(pc.is_in(pc.utf8_slice_codeunits(batch[0], 0, HASH_LENGTH), hashes))

    def _grain_columns(self, df: DataFrame) -> DataFrame:
        return df.toDF(*(f"c{at}" for at in range(len(df.columns)))).select(
            *(f"c{at}" for at in self.grain.positions)
        )

    def _frame(self, rows: pa.Table) -> DataFrame:
        return from_arrow(self.spark, rows.drop_columns(ROW_KIND))


def _limit(view: View) -> int:
    records = view.snapshot.total_records if view.snapshot else 0
    return min(max(ALWAYS_SMALL, int(records * LARGE_SHARE)), MAX_ROWS)


def _changes(old: View, new: View, columns: Sequence[str]) -> pa.Table:
    plan = plan_between(TableSource(new).table, old, new, columns)
    blocks = [plan.schema.empty_table()]

    def gather(number: int) -> None:
        for block in plan.tasks[number]():
            blocks.append(block)
            if sum(map(len, blocks)) > 2 * _limit(new) or sum(each.nbytes for each in blocks) > MAX_BYTES:
                raise NeedsFull(f"a large part of {new.layout.name} has changed")

    on_threads([partial(gather, number) for number in range(len(plan.tasks))])
    return pa.concat_tables(blocks)


def _bounded(df: DataFrame, view: View, what: str) -> pa.Table:
    rows = to_arrow(df.limit(_limit(view) + 1))
    if rows.num_rows > _limit(view):
        raise NeedsFull(f"{what} more than {_limit(view):,} rows of {view.name}")
    return rows


def _matching(source: TableSource, rows: pa.Table, pairs: Sequence[tuple[Field, Field]]) -> TableSource:
    """The source, less rows whose value in the first column of a pair is not among `rows`' in the second."""
    alike = [
        (own, rows[other.name].drop_null())
        for own, other in pairs
        if own.type.kind == other.type.kind != "TIME" or {own.type.kind, other.type.kind} <= set(INTEGERS)
        if own.type.kind in INTEGERS or spark_type(own.type) == spark_type(other.type)
    ]
    return replace(source, where=covering(alike))


def _distinct(rows: pa.Table, columns: Sequence[str]) -> pa.Table:
    """One row for each combination of values in the columns."""
    names = [f"c{at}" for at in range(len(columns))]
    numbered = pa.table([*(rows[name] for name in columns), np.arange(rows.num_rows)], names=[*names, "at"])
    return rows.take(numbered.group_by(names).aggregate([("at", "min")])["at_min"])
