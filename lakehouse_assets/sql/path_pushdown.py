"""Reading only the paths that a query takes into VARIANT and ROW columns.

Each path becomes a column of the scan. A cast one becomes two: the values that convert, and the others, which
the query's own cast is then given. So it fails, or gives null, on just the rows where it would have.
"""

import datetime as dt
from collections.abc import Mapping
from dataclasses import dataclass, replace

from lakehouse_assets.sql.paths import Tables, Use, edited, uses
from lakehouse_assets.sql.pushdown import Need, narrow
from lakehouse_assets.sql.tokens import Token, Tokens, compose, quoted
from storage_core.engine.paths import Path
from storage_core.expr.filters import with_paths
from storage_core.expr.sql_text import cast_sql
from storage_core.types.datatypes import STRING, VARIANT, Field


@dataclass(frozen=True)
class Narrowed:
    """The query to run, what it needs of each table, and each table's further columns by their names."""

    tokens: Tokens
    needs: Mapping[str, Need]
    paths: Mapping[str, Mapping[str, Path]]

    def shown(self, key: str) -> Need:
        """A table's need, with its paths among the columns."""
        need = self.needs[key]
        paths = (name for name, path in self.paths.get(key, {}).items() if not path.misfits)
        return need if need.columns is None else replace(need, columns=(*need.columns, *paths))


def narrow_to_paths(
    tokens: Tokens, tables: Tables, zone: dt.tzinfo | None, *, alone: bool
) -> Narrowed | None:
    """None if the query takes no path. Unless the tables are `alone` in it, a name may be another's."""
    found = list(uses(tokens, tables))
    taken = {field.name.lower() for fields in tables.values() for field in fields}
    found = [use for use in found if _name(use.path).lower() not in taken]
    if not found:
        return None
    paths = {key: {_name(use.path): use.path for use in found if key in use.tables} for key in tables}

    def field(name: str, path: Path) -> Field:
        zoned = path.in_variant and path.type == STRING and zone is not dt.UTC  # how an instant prints
        return Field(-1, name, VARIANT if zoned else path.type)

    widened = {
        key: [*fields, *(field(*item) for item in paths[key].items())] for key, fields in tables.items()
    }
    needs = narrow(edited(tokens, [(use, _as_filtered(use)) for use in found], named=False), widened, zone)

    def is_read_whole(use: Use) -> bool:
        columns = [needs[key].columns for key in use.tables]
        return not (alone or use.certain) or any(
            names is None or use.path.column in names for names in columns
        )

    whole = {(key, use.path.column) for use in found if is_read_whole(use) for key in use.tables}
    pushed = [use for use in found if not any((key, use.path.column) in whole for key in use.tables)]
    result, further = {}, {}
    for key, need in needs.items():
        own = [use for use in pushed if key in use.tables]
        further[key] = {_name(path): path for use in own for path in (use.path, _misfits(use)) if path}
        also = {use.path.column for use in found if key in use.tables and use not in pushed}
        names = (
            None
            if need.columns is None
            else tuple(f.name for f in tables[key] if f.name in {*need.columns, *also})
        )
        result[key] = Need(names, need.where and with_paths(need.where, paths[key]))
    return Narrowed(edited(tokens, [(use, _value(use)) for use in pushed]), result, further)


def _name(path: Path) -> str:
    steps = "".join(
        f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{step!a}]"
        for step in (*path.members, *path.steps)
    )
    cast = f"::{cast_sql(path.type)}" if path.in_variant and path.type != VARIANT else ""
    return f"{path.column}{steps}{cast}{' (others)' * path.misfits}"


def _misfits(use: Use) -> Path | None:
    return replace(use.path, misfits=True) if use.cast and use.path.type != VARIANT else None


def _column(use: Use, path: Path) -> list[Token]:
    return [*use.qualifier, replace(quoted(_name(path)), lead="")]


def _as_filtered(use: Use) -> list[Token]:
    """A cast that is left to Spark stays in sight, since it makes nulls that the path does not have."""
    return _column(use, use.path) if _misfits(use) else _value(use)


def _value(use: Use) -> list[Token]:
    own = _column(use, use.path)
    if use.cast is None:
        return own
    template, kind = use.cast
    if (misfits := _misfits(use)) is None:
        return compose(template, own, kind)
    others = _column(use, misfits)
    return compose("IF(? IS NULL, ?, ?)", others, own, compose(template, others, kind))
