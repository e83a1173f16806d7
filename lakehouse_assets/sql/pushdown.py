"""Which columns and rows of each table a query can do without, worked out from its syntax tree.

Whatever is not understood is read in full: a mistake here may cost time, and must never cost a row.
"""

import datetime as dt
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import sqlglot
from sqlglot import exp

from lakehouse_assets.sql.conditions import OPAQUE, Condition, Translator, every, some
from lakehouse_assets.sql.tokens import Token, Tokens, render, string_value
from storage_core.expr.filters import Where
from storage_core.expr.sql_text import literal
from storage_core.types.datatypes import Field

_MAX_TOKENS = 50_000
_MAX_DEPTH = 12
_UNCERTAIN = re.compile(r"""^[rR"]|\\|.''.""", re.DOTALL)
_PASSING_CLAUSES = {"expressions", "from_", "where", "with_", "hint"}


@dataclass(frozen=True)
class Need:
    """What a query needs of a table. None is every column, or every row."""

    columns: tuple[str, ...] | None = None
    where: Where | None = None


def parse(tokens: Tokens) -> Any:
    """The syntax tree, for looking at and never for running. None if sqlglot cannot be relied on for it."""
    unknown_names = any(token.key == "IDENTIFIER" or "${" in token.text for token in tokens)
    pipes = any(a.key + b.key in ("|>", "${") for a, b in pairwise(tokens))
    if len(tokens) > _MAX_TOKENS or unknown_names or pipes:
        return None
    text = "".join(token.lead + _readable(token) for token in tokens if token.kind != "hint")
    logging.getLogger("sqlglot").addHandler(_QUIET)
    try:
        # Spark's dialect, plus the paths into variants that Spark has had since version 4.
        return sqlglot.parse_one(text, read="databricks")
    except Exception:  # noqa: BLE001 - on odd arguments, its builders of functions raise what they like
        return None


_QUIET = logging.NullHandler()


def narrow(tokens: Tokens, tables: Mapping[str, Sequence[Field]], zone: dt.tzinfo | None) -> dict[str, Need]:
    """The need of each table, which the query names exactly once."""
    needs = dict.fromkeys(tables, Need())
    tree = parse(tokens) if tables else None
    if tree is None:
        return needs
    for node in tree.find_all(exp.Table):
        if node.name in tables and not node.db:
            fields = tables[node.name]
            try:
                use = _use(node, fields, zone, 0)
            except RecursionError:
                continue
            named = mentioned(tokens, use.aliases)
            columns = None if use.whole else tuple(f.name for f in fields if f.name.lower() in named)
            needs[node.name] = Need(columns, use.rows.where if use.rows else None)
    return needs


def exact_filter(
    condition: Tokens, alias: str, fields: Sequence[Field], zone: dt.tzinfo | None
) -> Where | None:
    """A filter that means just what a condition on one table does, if there is one."""
    tree = parse(condition)

    def field_of(column: exp.Column) -> Field | None:
        return find_field(fields, column.name) if column.table.lower() in ("", alias.lower()) else None

    found = tree and Translator(lambda column: None if column.db else field_of(column), zone).translate(tree)
    return found.where if found and found.exact else None


def find_field(fields: Sequence[Field], name: str) -> Field | None:
    """The one field of this name, in any letter case."""
    found = [field for field in fields if field.name.lower() == name.lower()]
    return found[0] if len(found) == 1 else None


def mentioned(tokens: Tokens, aliases: frozenset[str]) -> set[str]:
    """In lower case, each name that stands alone or after one of the aliases."""
    names = set()
    for at, token in enumerate(tokens):
        name = string_value(token) if token.text[0] == '"' else token.name
        qualifier = tokens[at - 2].name if at > 1 and tokens[at - 1].key == "." else None
        if name and (qualifier is None or qualifier.lower() in aliases):
            names.add(name.lower())
    return names


@dataclass(frozen=True)
class _Use:
    """`whole`: columns count that are never named. `aliases`: what the table's columns go under."""

    whole: bool = True
    rows: Condition | None = None
    aliases: frozenset[str] = frozenset()


def _use(node: Any, fields: Sequence[Field], zone: dt.tzinfo | None, depth: int) -> _Use:
    """How the SELECT that has `node` in its FROM uses it. The node has the table's columns, as they are."""
    select = node.parent.parent if isinstance(node.parent, exp.From | exp.Join) else None
    if not isinstance(select, exp.Select) or depth > _MAX_DEPTH or node.alias_column_names:
        return _Use()
    joins = select.args.get("joins") or []
    relations = [select.args["from_"].this, *(join.this for join in joins)]
    reshaped = ("pivots", "sample", "joins")
    if any(part.args.get(key) for part in (*relations, *joins) for key in reshaped) or select.args.get(
        "pivots"
    ):
        return _Use()
    if any(lateral.args.get("pivots") for lateral in select.args.get("laterals") or ()):
        return _Use()
    alias = node.alias_or_name.lower()
    position = next(at for at, relation in enumerate(relations) if relation is node)
    rows = every(list(_conditions(select, joins, position, alias, fields, zone)))
    whole = any(join.method for join in joins) or any(_covers(star, select, alias) for star in _stars(select))
    if whole and (outer := [_use(user, fields, zone, depth + 1) for user in _passed_on_to(select)]):
        return _Use(
            any(use.whole for use in outer),
            every([rows, some([use.rows for use in outer])]),
            frozenset([alias]).union(*(use.aliases for use in outer)),
        )
    return _Use(whole, rows, frozenset([alias]))


def _conditions(
    select: Any,
    joins: Sequence[Any],
    position: int,
    alias: str,
    fields: Sequence[Field],
    zone: dt.tzinfo | None,
) -> Iterator[Condition | None]:
    """What the WHERE and the ONs demand of the relation at `position`."""
    own = joins[position - 1] if position else None
    keeps_right = any(join.side in ("RIGHT", "FULL") for join in joins)
    shared = {name.name.lower() for join in joins for name in join.args.get("using") or ()}
    natural = any(join.method for join in joins)

    def field_of(column: exp.Column) -> Field | None:
        if column.db or column.table.lower() not in ("", alias):
            return None
        # A column that USING has merged may be the other table's.
        merged = not column.table and (natural or column.name.lower() in shared)
        return None if merged and (position or keeps_right) else find_field(fields, column.name)

    if own and own.args.get("on") and own.side not in ("RIGHT", "FULL"):
        yield Translator(field_of, zone).translate(own.args["on"])
    if own and own.kind in ("SEMI", "ANTI"):
        return  # its columns go no further
    later = Translator(field_of, zone, padded=keeps_right or bool(own and own.side))
    if where := select.args.get("where"):
        yield later.translate(where.this)
    for join in joins[position:]:
        if join.args.get("on") and not (keeps_right or join.side or join.kind == "ANTI"):
            yield later.translate(join.args["on"])


def _stars(select: Any) -> Iterator[Any]:
    """The stars that stand for columns."""
    for star in select.find_all(exp.Star):
        if not isinstance(star.parent, exp.Count):
            yield star


def _covers(star: Any, select: Any, alias: str) -> bool:
    if isinstance(star.parent, exp.Column | exp.Dot):
        return bool(star.parent.text("table").lower() == alias)
    owner = star.parent_select
    if owner is select:
        return not (isinstance(select.parent, exp.Exists) and star.parent is select and _is_simple(select))
    return not owner.args.get("from_")


def _is_simple(select: Any) -> bool:
    return {key for key, value in select.args.items() if value} <= _PASSING_CLAUSES


def _passed_on_to(select: Any) -> list[Any]:
    """Where a `SELECT * FROM one table` is itself read from. Nowhere, if it is more than that."""
    stars = list(_stars(select))
    only_star = len(stars) == len(select.expressions) == 1 and select.expressions[0] is stars[0]
    if not (only_star and _is_simple(select)) or any(stars[0].args.values()):
        return []
    holder = select.parent
    if isinstance(holder, exp.Subquery):
        return [] if any(holder.args.get(key) for key in ("order", "limit", "offset")) else [holder]
    if not isinstance(holder, exp.CTE) or holder.alias_column_names:
        return []
    name, root = holder.alias.lower(), select.root()
    if sum(other.alias.lower() == name for other in root.find_all(exp.CTE)) > 1:
        return []
    return [table for table in root.find_all(exp.Table) if table.name.lower() == name and not table.db]


def _readable(token: Token) -> str:
    if token.kind == "value" and isinstance(token.value, str):
        return literal(token.value)
    return f"'{OPAQUE}'" if token.kind == "string" and _UNCERTAIN.search(token.text) else render([token])
