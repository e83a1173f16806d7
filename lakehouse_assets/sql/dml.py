"""Running UPDATE, DELETE and MERGE: from metadata where that is enough, and otherwise as a Spark job."""

import pyarrow as pa

from lakehouse_assets.sql.insert import emptied
from lakehouse_assets.sql.merge import Merge
from lakehouse_assets.sql.pushdown import exact_filter
from lakehouse_assets.sql.session import Session
from lakehouse_assets.sql.targets import Target, attempts
from storage_core.errors import about


def change(session: Session, statement: Merge) -> pa.Table:
    """Run the statement, again if another writer gets in its way."""

    def attempt(target: Target) -> pa.Table:
        with about(target.table.name):
            if (dropped := _drop_partitions(statement, target)) is not None:
                return dropped
            for clause in statement.clauses:  # before Spark is started for nothing
                if clause.values is not None:
                    statement.assignments(clause, target.schema.fields, ())
        from lakehouse_assets.sql.merge_job import apply

        return apply(statement, target)

    return attempts(session, statement.table, attempt)


def _drop_partitions(statement: Merge, target: Target) -> pa.Table | None:
    """A DELETE of whole partitions reads no row, unless a changelog has to hold them."""
    schema = target.schema
    if (
        statement.source
        or statement.clauses[0].action != "DELETE"
        or schema.options.changelog_producer != "none"
    ):
        return None
    if not statement.on:
        return emptied(target, None)
    fields, zone = schema.select(schema.partition_by), target.reads.session.zone
    where = exact_filter(statement.on, statement.alias, fields, zone) if fields else None
    return emptied(target, where) if where else None
