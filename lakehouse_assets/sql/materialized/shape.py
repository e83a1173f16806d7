"""The outline of a query that can be refreshed incrementally: a union of selects over joined tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from lakehouse_assets.sql.cursor import Cursor
from lakehouse_assets.sql.pushdown import find_field
from lakehouse_assets.sql.references import SET_OPERATORS, read_alias
from lakehouse_assets.sql.sources import TableSource
from lakehouse_assets.sql.tokens import (
    Token,
    Tokens,
    compose,
    conjuncts,
    dotted,
    joined,
    quoted,
    split,
    top_level,
)
from storage_core.types.datatypes import Field

_JOINS = {
    **dict.fromkeys((",", "JOIN", "INNER JOIN", "CROSS JOIN"), "JOIN"),
    **dict.fromkeys(("LEFT JOIN", "LEFT OUTER JOIN"), "LEFT JOIN"),
    **dict.fromkeys(("SEMI JOIN", "LEFT SEMI JOIN"), "LEFT SEMI JOIN"),
    **dict.fromkeys(("ANTI JOIN", "LEFT ANTI JOIN"), "LEFT ANTI JOIN"),
}
_OBSTACLES = {
    "OVER": "a window function",
    **dict.fromkeys(("ROLLUP", "CUBE", "GROUPING SETS"), "grouping sets"),
    **dict.fromkeys(("RIGHT JOIN", "RIGHT OUTER"), "a right join"),
    **dict.fromkeys(("FULL JOIN", "FULL OUTER"), "a full join"),
    "NATURAL": "a natural join",
    "LATERAL": "a lateral view or join",
    "PIVOT (": "a pivot",
    "UNPIVOT": "an unpivot",
    "COLLATE": "a collation",
    "| >": "pipe syntax",
}
_ENDS = ("ORDER BY", "SORT BY", "CLUSTER BY", "DISTRIBUTE BY")

# A column of one of a select's relations, by that relation's position.
Origin = tuple[int, Field]


class NeedsFull(Exception):
    """The refresh has to be a full one. The message says why."""


@dataclass(frozen=True)
class Relation:
    """`key` names it among the plan's inputs. `criteria` is its ON or USING clause."""

    key: str
    source: TableSource
    alias: str
    join: str = ""
    criteria: Tokens = ()

    @property
    def tokens(self) -> list[Token]:
        return compose(f"{self.join} {self.key} AS ? ?", [quoted(self.alias)], self.criteria)

    @property
    def visible(self) -> bool:
        """Whether its columns can be used after its own join."""
        return "SEMI" not in self.join and "ANTI" not in self.join


@dataclass(frozen=True)
class Link:
    """Two columns that are equal wherever both relations have a part in a result row."""

    earlier: Origin
    later: Origin
    in_where: bool


@dataclass(frozen=True)
class Select:
    """Each of its rows, or each row that goes into a group, comes from one row of the first relation."""

    head: Tokens
    items: Sequence[Tokens]
    relations: Sequence[Relation]
    where: Tokens
    grouping: Tokens

    @property
    def tables(self) -> list[Token]:
        return [token for relation in self.relations for token in relation.tokens]

    @property
    def without_having(self) -> list[Token]:
        where = compose("WHERE ?", self.where) if self.where else []
        return compose(
            "? ? FROM ? ? ?", self.head, joined(self.items, ","), self.tables, where, self.grouping
        )

    def origin(self, tokens: Tokens, upto: int | None = None) -> Origin | None:
        """The column that the tokens name, if they are no more than that. `upto` is the join they are in."""
        *qualifier, name = dotted(tokens) or [""]
        found = [
            (at, field)
            for at, relation in enumerate(self.relations[: None if upto is None else upto + 1])
            if (relation.visible or at == upto)
            and [q.lower() for q in qualifier] in ([], [relation.alias.lower()])
            if (field := find_field(relation.source.fields, name))
        ]
        return found[0] if found else None  # Of several, only USING lets the name stand, for the first.

    def outputs(self) -> list[tuple[Tokens, Origin | None]] | None:
        """Each result column's expression and, for a plain column, its origin. None if stars hide them."""
        found: list[tuple[Tokens, Origin | None]] = []
        for item in self.items:
            keys = [token.key for token in item]
            if keys[-1] == "*":
                if len(item) == 1 and any(
                    r.criteria and r.criteria[0].key == "USING" for r in self.relations
                ):
                    return None
                owner = [name.lower() for name in dotted(item[:-2]) or []]
                found += [
                    (item, (at, field))
                    for at, relation in enumerate(self.relations)
                    if relation.visible and owner in ([], [relation.alias.lower()])
                    for field in relation.source.fields
                ]
            else:
                aliased = item[-1].name and dotted(item[:-1])  # unlike DATE '2025-01-31'
                bare = item[:-2] if keys[-2:-1] == ["AS"] else item[:-1] if aliased else item
                found.append((item, self.origin(bare)))
        return found

    def links(self) -> list[Link]:
        found = []
        for at, relation in enumerate(self.relations):
            if relation.criteria and relation.criteria[0].key == "USING":
                for name in Cursor(relation.criteria, 1).names():
                    earlier, own = self.origin([quoted(name)], at), find_field(relation.source.fields, name)
                    found += [Link(earlier, (at, own), False)] if earlier and own and earlier[0] < at else []
            else:
                found += [link for link in self._equalities(relation.criteria[1:], at) if link.later[0] == at]
        return [*found, *self._equalities(self.where, None)]

    def _equalities(self, condition: Tokens, upto: int | None) -> list[Link]:
        found = []
        for part in conjuncts(condition):
            sides = [self.origin(side, upto) for side in split(part, "=")]
            if len(sides) == 2 and sides[0] and sides[1] and sides[0][0] != sides[1][0]:
                earlier, later = sorted((sides[0], sides[1]), key=lambda origin: origin[0])
                found.append(Link(earlier, later, upto is None))
        return found


def outline(tokens: Tokens, inputs: Mapping[str, TableSource]) -> list[Select]:
    """The selects of a planned query, or `NeedsFull`."""
    for cursor in (Cursor(tokens, at) for at in range(len(tokens))):
        if cursor.peek(-1).key != "." and (obstacle := cursor.sees(*_OBSTACLES)):
            raise NeedsFull(f"the query has {_OBSTACLES[obstacle]}")
    selects = _union(tokens, inputs)
    if inputs.keys() - {relation.key for select in selects for relation in select.relations}:
        raise NeedsFull("the query has a subquery")  # such as IN (FROM t), which needs no SELECT
    return selects


def _union(tokens: Tokens, inputs: Mapping[str, TableSource]) -> list[Select]:
    if tokens[0].key == "WITH":
        raise NeedsFull("the query has a WITH clause")
    outer = [token.key for _, token in top_level(tokens)]
    if any(key in ("LIMIT", "OFFSET") and before not in (".", "AS") for before, key in pairwise(outer)):
        raise NeedsFull("the query has a LIMIT")
    cursor, selects = Cursor(Cursor(tokens).until(*_ENDS)), []
    while True:
        part = cursor.until("UNION")
        if [token.key for _, token in top_level(part)] == ["(", ")"]:
            selects += _union(part[1:-1], inputs)
        else:
            selects.append(_select(Cursor(part), inputs))
        if not cursor.take("UNION ALL", "UNION DISTINCT", "UNION"):
            return selects


def _select(cursor: Cursor, inputs: Mapping[str, TableSource]) -> Select:
    tokens = cursor.tokens
    for at, token in top_level(tokens):
        if token.key in SET_OPERATORS and tokens[at - 1].key not in ("*", "."):
            raise NeedsFull(f"the query has an {token.key}")
    if not cursor.take("SELECT") or any(token.key == "SELECT" for token in tokens[1:]):
        raise NeedsFull("the query has a subquery")
    while cursor.peek().kind == "hint":
        cursor.next()
    cursor.take("DISTINCT", "ALL")
    head, start = tokens[: cursor.at], cursor.at
    cursor.until("FROM")
    while cursor.peek(-1).key == "DISTINCT" and cursor.take("FROM"):  # IS DISTINCT FROM
        cursor.until("FROM")
    items = split(tokens[start : cursor.at])
    if not cursor.take("FROM"):
        raise NeedsFull("a part of the query reads no table")
    relations = _relations(Cursor(cursor.until("WHERE", "GROUP BY", "HAVING")), inputs)
    where = cursor.until("GROUP BY", "HAVING") if cursor.take("WHERE") else ()
    return Select(head, items, relations, where, cursor.until("HAVING"))


def _relations(cursor: Cursor, inputs: Mapping[str, TableSource]) -> list[Relation]:
    relations: list[Relation] = []
    while not cursor.done:
        join = _JOINS.get(cursor.take(*_JOINS) or "", "")
        key = cursor.next().text
        if key not in inputs or bool(join) != bool(relations):
            raise NeedsFull("the query's FROM has more than tables and their joins")
        alias, criteria = read_alias(cursor) or key, cursor.until(*_JOINS)
        if criteria and criteria[0].key not in ("ON", "USING"):
            raise NeedsFull(f"the query renames or reshapes the columns of {alias}")
        relations.append(Relation(key, inputs[key], alias, join, criteria))
    return relations
