"""Which input columns each column of a query's result is computed from."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.lineage import lineage
from sqlglot.optimizer.qualify import qualify

from lakehouse_assets.sql.materialized.stored import MaterializedQuery
from lakehouse_assets.sql.pushdown import parse


def column_lineage(
    stored: MaterializedQuery, columns: Mapping[str, Sequence[str]] | None = None
) -> dict[str, list[tuple[str, str]]]:
    """By result column in lower case, (table, column) pairs.

    Without the inputs' `columns`, a star says nothing, and nor does a bare name in a join.
    """
    tree = parse(stored.tokens)
    tables = {name.lower(): name for name in stored.inputs}
    schema: dict[str, Any] = {}
    for name, names in (columns or {}).items():
        database, _, table = name.partition(".")
        schema.setdefault(database, {})[table] = dict.fromkeys(names, "unknown")
    if not isinstance(tree, exp.Query):
        return {}
    # No result column comes from these clauses, and their names cannot be resolved without the columns.
    for clause in list(tree.find_all(exp.Group, exp.Having, exp.Where)):
        clause.pop()
    for select in tree.find_all(exp.Select) if columns is None else ():
        _qualify_alone(select)
    found = {}
    try:
        terms: dict[str, Any] = {"schema": schema, "dialect": "databricks"}
        tree = qualify(tree, db=stored.database, validate_qualify_columns=False, identify=False, **terms)
        for output in set(tree.named_selects) - {"*"}:
            leaves = [
                (
                    f"{node.expression.db}.{node.expression.name}",
                    exp.to_column(node.name, dialect="databricks").name,
                )
                for node in lineage(exp.column(output), tree, **terms).walk()
                if isinstance(node.expression, exp.Table)
            ]
            found[output] = sorted(
                {
                    (tables[t], _spelled(c, (columns or {}).get(tables[t], ())))
                    for t, c in leaves
                    if t in tables and c != "*"
                }
            )
    except (SqlglotError, RecursionError):
        return {}
    return {name: found[name] for name in sorted(found) if found[name]}


def _qualify_alone(select: Any) -> None:
    """A bare name is a column of a select's only table, unless an earlier result column has that name."""
    if not select.args.get("from_") or select.args.get("joins") or select.args.get("laterals"):
        return
    table, earlier = select.args["from_"].this.alias_or_name, set()
    for item in select.expressions if table else ():
        for column in item.find_all(exp.Column):
            if not column.table and column.parent_select is select and column.name.lower() not in earlier:
                column.set("table", exp.to_identifier(table))
        earlier.add(item.alias.lower())


def _spelled(name: str, known: Sequence[str]) -> str:
    return next((each for each in known if each.lower() == name), name)
