"""Catching a misspelt name in `exclude_columns` before the column that it was meant to keep out is stored."""

import difflib
import re
from collections.abc import Collection, Iterable

from lakehouse_assets.cdc.spec import TableSpec, excludes
from storage_core.errors import InvalidInput, suggest

# The similarity from which a name counts as a misspelling: "pasword" has 0.93 with "password".
_NEAR = 0.75


def matched(spec: TableSpec, columns: Iterable[str]) -> set[str]:
    """The literal exclusions that name one of some source columns, in lower case."""
    return {name.casefold() for name in _literals(spec)} & {name.casefold() for name in columns}


def unmatched(spec: TableSpec, ever: Collection[str]) -> list[str]:
    """The literal exclusions other than some that have matched."""
    return [name for name in _literals(spec) if name.casefold() not in ever]


def check(spec: TableSpec, columns: Collection[str], ever: Collection[str], *, has_schema: bool) -> None:
    """Refuse a literal exclusion that matches none of `columns`, and is not among those that `ever` matched.

    A source with no schema may bring the column later, so there only a name that nearly matches is refused.
    """
    kept = {_letters(name): name for name in columns if not excludes(spec, name)}
    for name in unmatched(spec, matched(spec, columns).union(ever)):
        if "." in name and (outer := kept.get(_letters(name.partition(".")[0]))):
            raise InvalidInput(
                f"exclude_columns names {name!r}, but only whole columns can be excluded, so nothing is "
                f"stored. Exclude {outer!r}."
            )
        near = difflib.get_close_matches(_letters(name), kept, n=1, cutoff=_NEAR)
        near = near or [it for it in kept if _short_slip(_letters(name), it)]
        if near or has_schema:
            hint = f"Did you mean {kept[near[0]]!r}?" if near else suggest(name, kept.values())
            pattern = f"{name[:-1]}[{name[-1]}]"
            raise InvalidInput(
                f"exclude_columns names {name!r}, but the source has no such column, so nothing is stored. "
                f"{hint} If the column is yet to come, write it as the pattern {pattern!r}."
            )


def _short_slip(name: str, column: str) -> bool:
    """Whether two names of three letters are one slip apart, as "snn" and "ssn", which `_NEAR` misses."""
    return (
        len(name) == len(column) == 3
        and name[0] == column[0]
        and (name[1] == column[1] or name[2] == column[2] or name[1:] == column[:0:-1])
    )


def _literals(spec: TableSpec) -> list[str]:
    return [name for name in spec.exclude_columns if not re.search(r"[*?\[]", name)]


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
