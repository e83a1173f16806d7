"""What the MySQL statements that Canal and Maxwell pass on mean for a table that is fed by messages.

Added and widened columns show in the rows, so they need nothing here.
"""

from collections.abc import Sequence

from lakehouse_assets.cdc.decode.renames import Rename
from lakehouse_assets.cdc.envelopes.parser import Bad, Parsed
from lakehouse_assets.cdc.mysql_dialect.ddl import Clause, read_ddl
from lakehouse_assets.cdc.mysql_dialect.tokens import tokens
from lakehouse_assets.cdc.spec import Origin

_WARNINGS = {
    "drop table": "dropped the table, whose rows are kept here",
    "rename table": "renamed a table, whose rows stay under the old name",
}
_CHANGED_ROWS = {
    "remove partition": "removed a partition, whose rows the table still has",
    "create table": "made the table again, and this one still has the old rows",
    "fill column": "added a column with a default, which would be null here in older rows",
}


def note(parsed: Parsed, row: int, origin: Origin, statement: str | None, time: int) -> None:
    """Take note of what a statement did that no row shows. `time` is no earlier than any row before it."""
    ddl = read_ddl(tokens(statement or ""))
    parsed.renames += [(origin, Rename(it.name, it.new_name, time)) for it in _renames(ddl.clauses)]
    actions = {ddl.action, *("fill column" if it.fills_old_rows else it.action for it in ddl.clauses)}
    for action in sorted(actions):
        if action in _WARNINGS:
            parsed.warnings.append((origin, f"The source has {_WARNINGS[action]}."))
        if action in _CHANGED_ROWS:
            parsed.unlogged.append(Bad(row, f"the source has {_CHANGED_ROWS[action]}", origin))


def truncates_table(statement: str | None) -> bool:
    """Whether a TRUNCATE is of the whole table, and not of some partitions."""
    return read_ddl(tokens(statement or "")).action != "alter table"


def _renames(clauses: Sequence[Clause]) -> list[Clause]:
    """A statement's renames happen at once. In this order each name is given up before it is taken again."""
    renames = (it for it in clauses if it.new_name and it.name.casefold() != it.new_name.casefold())
    waiting = {it.name.casefold(): it for it in renames}
    ordered: list[Clause] = []
    for first in list(waiting):
        name, chain = first, []
        while clause := waiting.pop(name, None):
            chain.append(clause)
            name = clause.new_name.casefold()
        ordered += reversed(chain)
    return ordered
