"""The tables in which gh-ost and pt-online-schema-change rebuild another, known by the names they get.

Such a copy has all the columns of its original, also the excluded ones.
"""

import logging
import re
from collections.abc import Callable
from functools import lru_cache

log = logging.getLogger("lakehouse_assets")

_GHOST = re.compile(r"_.+_gh[ock]", re.DOTALL)
_EITHER = re.compile(r"_(.+?)_(?:(?:\d{14}_)?del|new|old)", re.DOTALL)
_LONGEST = 64  # both tools cut a name to this, and with it the original's name or the suffix


def is_copy(name: str, may_be_original: Callable[[str], bool]) -> bool:
    """Whether a table is one. A name that a person might choose too counts only if it has an original."""
    if _GHOST.fullmatch(name) or (name.startswith("_") and len(name) == _LONGEST):
        return True
    if not (found := _EITHER.fullmatch(name)):
        return False
    added = len(found[1]) - len(found[1].lstrip("_"))  # underscores, until the name was free
    return any(may_be_original(found[1][at:]) for at in range(added + 1))


@lru_cache(maxsize=1024)
def report(table: str) -> None:
    """Say, once in a process, that a table is left out."""
    log.warning(
        "%s is left out: it is named like a working copy of gh-ost or pt-online-schema-change. "
        "To take it, declare it, or name it in full in include.",
        table,
    )
