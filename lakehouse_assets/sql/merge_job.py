"""Carrying out a merge on Spark.

Each kind of clause is one query, in which names mean what the standard says: NOT MATCHED sees only the
source, and BY SOURCE only the target. Their rows are checked as a whole before anything is written. Where the
last record of a key is its row, they are then written as changes. Any other table has the partitions that
they touch rewritten, which means the same under every merge engine.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import reduce

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as sf

from lakehouse_assets.spark.frames import to_arrow
from lakehouse_assets.sql import results
from lakehouse_assets.sql.assignment import Value, default_sql, spark_type, updated
from lakehouse_assets.sql.conditions import MAX_LISTED, covering, is_listable
from lakehouse_assets.sql.insert import is_default, partitions_filter
from lakehouse_assets.sql.merge import Merge, Path, When
from lakehouse_assets.sql.parameters import spark_literal
from lakehouse_assets.sql.planner import frame
from lakehouse_assets.sql.pushdown import Need, find_field, mentioned
from lakehouse_assets.sql.queries import ROW_NUMBER, computed_once, rows_of, source_frame
from lakehouse_assets.sql.sources import TableSource
from lakehouse_assets.sql.targets import Target
from lakehouse_assets.sql.tokens import Tokens, compose, conjuncts, dotted, joined, quoted, split
from storage_core.engine import POSITION
from storage_core.errors import InvalidInput, about
from storage_core.expr.filters import Where
from storage_core.expr.sql_text import identifier
from storage_core.format.schema import ROW_KIND
from storage_core.types.datatypes import INTEGERS, Field

_FROM: dict[When, str] = {
    "MATCHED": "lakehouse_target AS ? JOIN lakehouse_source AS ? ON ?",
    "NOT MATCHED BY SOURCE": "lakehouse_target AS ? LEFT ANTI JOIN lakehouse_source AS ? ON ?",
    "NOT MATCHED": "lakehouse_source AS ? LEFT ANTI JOIN lakehouse_target AS ? ON ?",
}


def apply(statement: Merge, target: Target) -> pa.Table:
    """One attempt at the statement."""
    with ExitStack() as scope:
        source = _source(statement, target, scope) if statement.source else None
        with about(target.table.name):
            return _Run(statement, target, source, scope).run()


def _source(statement: Merge, target: Target, scope: ExitStack) -> DataFrame:
    """The source is computed once, so that all clauses see the same rows even if it is random."""
    df = frame(target.reads, compose("? SELECT * FROM ?", statement.definitions, statement.source))
    parts = [statement.on, *(clause.condition for clause in statement.clauses)]
    parts += [value for clause in statement.clauses for _, value in clause.values or ()]
    used = joined(parts, ",")
    named = mentioned(used, frozenset([statement.source_alias.lower()]))
    wanted = [name for name in df.columns if name.lower() in named]
    starred = any(clause.values is None for clause in statement.clauses) or any(t.key == "*" for t in used)
    if (
        wanted
        and not starred
        and named & {name.lower() for name in df.columns} >= _qualified(statement, used)
    ):
        df = df.select(*map(identifier, wanted))
    return computed_once(df, scope)


def _union(parts: Sequence[DataFrame]) -> DataFrame:
    return reduce(lambda left, right: left.union(right), parts)


def _qualified(statement: Merge, tokens: Tokens) -> set[str]:
    """The names that follow the source's alias. If one is misspelt, Spark needs all columns to say so."""
    triples = zip(tokens, tokens[1:], tokens[2:], strict=False)
    alias = statement.source_alias.lower()
    return {(c.name or "").lower() for a, b, c in triples if b.key == "." and (a.name or "").lower() == alias}


@dataclass(frozen=True)
class _Run:
    """Changes have `action`, `matched`, `refusal`, ROW_NUMBER, and old_n and new_n for field n."""

    statement: Merge
    target: Target
    source: DataFrame | None
    scope: ExitStack

    @property
    def fields(self) -> tuple[Field, ...]:
        """The columns that changes carry."""
        schema, options = self.target.schema, self.target.schema.options
        deletes = all(clause.action == "DELETE" for clause in self.statement.clauses)
        if deletes and options.changelog_producer == "none":
            needed = {*schema.primary_key, *schema.partition_by, *options.sequence_field}
            return tuple(field for field in schema.fields if field.name in needed)
        return schema.fields

    @property
    def upserts(self) -> bool:
        """Whether writing a row or its deletion has just that effect."""
        schema, options = self.target.schema, self.target.schema.options
        overruled = options.ignore_delete or options.rowkind_field
        return bool(schema.primary_key) and options.merge_engine == "deduplicate" and not overruled

    def run(self) -> pa.Table:
        whole = TableSource(self.target.view, numbered=not self.target.schema.primary_key)
        joinable = replace(whole, where=self._source_keys())
        parts = [
            self._changes(when, whole if when == "NOT MATCHED BY SOURCE" else joinable)
            for when in _FROM
            if self.statement.of(when)
        ]
        changes = computed_once(_union(parts), self.scope)
        counts = self._checked(changes)
        if not counts:
            return results.changed(self.target.view.id)
        if self.upserts:
            commit = self.target.commit(self._records(changes))
        elif counts.keys() == {"INSERT"}:
            commit = self.target.commit(self._rows(changes.where("action = 'INSERT'"), "new"))
        else:
            where = self._partitions(changes)
            rows, counts = self._rewritten(changes, counts, where)
            commit = self.target.commit(rows, overwrite=True, where=where)
        return results.changed(
            results.snapshot_of(commit),
            inserted=counts["INSERT"],
            updated=counts["UPDATE"],
            deleted=counts["DELETE"],
        )

    def _changes(self, when: When, table: TableSource | DataFrame) -> DataFrame:
        statement, clauses = self.statement, self.statement.of(when)
        offered = self.source.columns if self.source else []
        sets = [statement.assignments(clause, self.target.schema.fields, offered) for clause in clauses]
        raw = self._raw(when, table, sets)
        types = {field.name: field.dataType for field in raw.schema}
        values: list[dict[Path, Value]] = [
            {path: (f"lakehouse_{n}_{m}", types[f"lakehouse_{n}_{m}"]) for m, path in enumerate(paths)}
            for n, paths in enumerate(sets)
        ]
        columns = []
        for field in self.fields:
            old = default_sql(field) if when == "NOT MATCHED" else f"lakehouse_old_{field.id}"
            for given, each in zip(sets, values, strict=True):
                if is_default(given.get((field.name,), ())):
                    each[(field.name,)] = default_sql(field), spark_type(field.type)
            inside = [{p[1:]: v for p, v in each.items() if p[0] == field.name} for each in values]
            cases = [
                f"WHEN {n} THEN {updated(old, field.type, field.name, each)}"
                for n, each in enumerate(inside)
                if each
            ]
            new = f"CASE lakehouse_clause {' '.join(cases)} ELSE {old} END" if cases else old
            columns += [f"{old} AS old_{field.id}", f"{new} AS new_{field.id}"]
        actions = " ".join(f"WHEN {n} THEN '{clause.action}'" for n, clause in enumerate(clauses))
        df = raw.selectExpr(
            f"CASE lakehouse_clause {actions} END AS action",
            f"{when == 'MATCHED' and self.source is not None} AS matched",
            f"{ROW_NUMBER if ROW_NUMBER in types else 'CAST(NULL AS BIGINT)'} AS {ROW_NUMBER}",
            *columns,
        )
        df = df.where("matched OR action IS NOT NULL").selectExpr("*", f"{self._refusal()} AS refusal")
        return df.drop(*(f"old_{field.id}" for field in self.fields if not self._keeps_old(field)))

    def _raw(
        self, when: When, table: TableSource | DataFrame, sets: Sequence[Mapping[Path, Tokens]]
    ) -> DataFrame:
        """Which clause applies to each row, the row, and that clause's values in whatever types they have."""
        statement, clauses = self.statement, self.statement.of(when)
        alias, other = [quoted(statement.alias)], [quoted(statement.source_alias or "none")]
        conditions = [clause.condition or compose("true") for clause in clauses]
        cases = joined((compose(f"WHEN (?) THEN {n}", each) for n, each in enumerate(conditions)), "")
        items = [compose("CASE ? END AS lakehouse_clause", cases)]
        items += [
            compose(
                f"CASE WHEN lakehouse_clause = {n} THEN (?) END AS lakehouse_{n}_{m}",
                compose("NULL") if is_default(value) else value,
            )
            for n, paths in enumerate(sets)
            for m, value in enumerate(paths.values())
        ]
        if when != "NOT MATCHED":
            items += [compose(f"?.? AS lakehouse_old_{f.id}", alias, [quoted(f.name)]) for f in self.fields]
            items += [] if self.target.schema.primary_key else [compose(f"?.{ROW_NUMBER}", alias)]
        if self.source is None:
            relation = compose("lakehouse_target AS ? WHERE (?)", alias, statement.on or compose("true"))
        else:
            sides = (other, alias) if when == "NOT MATCHED" else (alias, other)
            relation = compose(_FROM[when], *sides, statement.on)
        if when == "NOT MATCHED BY SOURCE":  # which spares files that no clause applies to
            relation = compose("? WHERE (?)", relation, joined(conditions, ") OR ("))
        given = {"lakehouse_target": table} | ({"lakehouse_source": self.source} if self.source else {})
        query = compose("? SELECT ? FROM ?", statement.definitions, joined(items, ","), relation)
        return frame(self.target.reads, query, given)

    def _keeps_old(self, field: Field) -> bool:
        schema = self.target.schema
        return field.name in schema.partition_by or schema.options.changelog_producer == "input"

    def _refusal(self) -> str:
        """Why an update would not have the effect that it seems to have."""
        schema, options = self.target.schema, self.target.schema.options
        reasons = {
            f"NOT old_{field.id} <=> new_{field.id}": f"an update cannot change {field.name!r}, which is "
            "part of the primary key. Delete the row and insert a new one."
            for field in schema.select(schema.primary_key)
        }
        if self.upserts and options.sequence_field:
            old, new = (f"struct({', '.join(self._ranks(side))})" for side in ("old", "new"))
            reasons[f"{new} < {old}"] = (
                f"an update would set back {', '.join(options.sequence_field)}, the table's "
                "'sequence.field', and so would be ignored. Leave such rows out with a condition."
            )
        cases = [
            f"WHEN action = 'UPDATE' AND {test} THEN {spark_literal(why)}" for test, why in reasons.items()
        ]
        return f"CASE {' '.join(cases)} END" if cases else "CAST(NULL AS STRING)"

    def _ranks(self, side: str) -> list[str]:
        """What orders one side's sequence against the other's. Null is lowest in either direction."""
        schema = self.target.schema
        falling = schema.options.sequence_order == "descending"
        ranked = {"old": "new", "new": "old"}[side] if falling else side
        ids = [field.id for field in schema.select(schema.options.sequence_field)]
        return [text for n in ids for text in (f"{side}_{n} IS NOT NULL AS a{n}", f"{ranked}_{n} AS b{n}")]

    def _checked(self, changes: DataFrame) -> Counter[str]:
        """How many rows each action has, unless the statement is to be refused."""
        schema = self.target.schema
        identity = [f"new_{field.id}" for field in schema.select(schema.primary_key)] or [ROW_NUMBER]
        groups = rows_of(changes.groupBy("action", "refusal", "matched").count())
        if refusals := sorted(group.refusal for group in groups if group.refusal):
            raise InvalidInput(refusals[0])
        if sum(group["count"] for group in groups if group.matched) > 1:
            repeated = changes.where("matched").groupBy(*identity).count().where("count > 1").limit(1)
            for *values, count in rows_of(repeated):
                key = ", ".join(
                    f"{name} = {value}" for name, value in zip(schema.primary_key, values, strict=False)
                )
                row = f"the row with {key}" if key else "one row"
                raise InvalidInput(
                    f"{count} rows of the MERGE's source match {row}, "
                    "so its outcome would be arbitrary. Nothing was committed. Reduce the source to one row "
                    "for each, as with GROUP BY or row_number(), or make the ON condition stricter."
                )
        counts: Counter[str] = Counter()
        for group in groups:
            counts.update({group.action: group["count"]} if group.action else {})
        return counts

    def _rows(self, changes: DataFrame, side: str, *more: str) -> DataFrame:
        return changes.selectExpr(*(f"{side}_{f.id} AS {identifier(f.name)}" for f in self.fields), *more)

    def _records(self, changes: DataFrame) -> DataFrame:
        kind = f"CASE action WHEN 'INSERT' THEN '+I' WHEN 'UPDATE' THEN '+U' ELSE '-D' END AS {ROW_KIND}"
        order = f"CASE action WHEN 'INSERT' THEN 2L ELSE 1L END AS {POSITION}"
        records = self._rows(changes.where("action IS NOT NULL"), "new", kind, order)
        if self.target.schema.options.changelog_producer != "input":
            return records
        return records.union(self._rows(changes.where("action = 'UPDATE'"), "old", "'-U'", "0L"))

    def _partitions(self, changes: DataFrame) -> Where | None:
        fields = self.target.schema.select(self.target.schema.partition_by)
        if not fields:
            return None
        # An overwrite of some partitions could leave a key that is inserted in another one too.
        if self.target.schema.bucket_mode == "cross-partition":
            return None
        left, entered = (
            changes.where(f"action != '{never}'").select(*(f"{side}_{field.id}" for field in fields))
            for side, never in (("old", "INSERT"), ("new", "DELETE"))
        )
        return partitions_filter(to_arrow(left.union(entered).distinct()), fields)

    def _rewritten(
        self, found: DataFrame, counts: Counter[str], where: Where | None
    ) -> tuple[DataFrame, Counter[str]]:
        """All rows that the partitions are to hold."""
        schema, spark = self.target.schema, found.sparkSession
        source = TableSource(self.target.view, numbered=not schema.primary_key)
        self.target.reads.note(source, where)
        stored, changes = source_frame(spark, source, Need(None, where)), found
        if schema.primary_key:
            identity = {field.name: f"new_{field.id}" for field in schema.select(schema.primary_key)}
        else:
            # Rows with no key have a number only for as long as Spark holds them, so they are matched again.
            stored, identity = computed_once(stored, self.scope), {ROW_NUMBER: ROW_NUMBER}
            again = [self._changes(w, stored) for w in _FROM if w != "NOT MATCHED" and self.statement.of(w)]
            changes = _union([*again, found.where("action = 'INSERT'")])
            changes = computed_once(changes, self.scope)
        gone = changes.where("action != 'INSERT'").alias("gone")
        same = " AND ".join(f"kept.{identifier(name)} = gone.{column}" for name, column in identity.items())
        kept = stored.alias("kept").join(gone, sf.expr(same), "left_anti")
        rows = kept.select(*(identifier(field.name) for field in schema.fields))
        if self.fields == schema.fields:
            rows = rows.union(self._rows(changes.where("action != 'DELETE'"), "new"))
        return rows, counts if changes is found else self._checked(changes)

    def _source_keys(self) -> Where | None:
        """A filter for the target's rows that can match, from the values that the source has."""
        if self.source is None:
            return None
        pairs = [pair for part in conjuncts(self.statement.on) if (pair := self._equated(part))]
        if not pairs:
            return None
        keys = self.source.select(*(identifier(name) for _, name in pairs))
        keys = keys.toDF(*(f"k{n}" for n in range(len(pairs)))).where(
            " AND ".join(f"k{n} IS NOT NULL" for n in range(len(pairs)))
        )
        values = to_arrow(keys.distinct().limit(MAX_LISTED + 1))
        complete = values.num_rows <= MAX_LISTED
        if not complete:
            ends = [sf.array(sf.min(name), sf.max(name)) for name in keys.columns]
            values = pa.table(
                [c.combine_chunks().flatten() for c in to_arrow(keys.agg(*ends)).columns], keys.columns
            )
        return covering(zip((field for field, _ in pairs), values.columns, strict=True), complete=complete)

    def _equated(self, condition: Tokens) -> tuple[Field, str] | None:
        """The target's column and the source's, if the condition says that they are equal."""
        assert self.source is not None
        sides = [dotted(side) or [] for side in split(condition, "=")]
        named = {side[0].lower(): side[1] for side in sides if len(side) == 2}
        ours, theirs = (
            named.get(alias.lower()) for alias in (self.statement.alias, self.statement.source_alias)
        )
        field = find_field(self.target.schema.fields, ours) if ours and len(sides) == 2 else None
        others = [other for other in self.source.schema if other.name.lower() == (theirs or "").lower()]
        if field is None or len(others) != 1 or not is_listable(field):
            return None
        whole = field.type.kind in INTEGERS and others[0].dataType.simpleString().upper() in INTEGERS
        return (field, others[0].name) if whole or others[0].dataType == spark_type(field.type) else None
