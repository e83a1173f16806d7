"""The MySQL statements that Canal and Maxwell pass on. Added and widened columns show in the rows."""

import re

from lakehouse_assets.cdc.decode.renames import Rename
from lakehouse_assets.cdc.envelopes.parser import Bad, Parsed
from lakehouse_assets.cdc.spec import Origin

_MAX_LENGTH = 2**16
_NOISE = re.compile(
    r"(`[^`]*+`)|'(?:[^'\\]|\\.)*+'?|\"(?:[^\"\\]|\\.)*+\"?|/\*.*?(?:\*/|\Z)|(?:-- |#)[^\n]*", re.DOTALL
)
_NAME = r"((?:`[^`]*+`)++|[\w$]++)"
_RENAMED = re.compile(
    rf"`[^`]*+`|\bRENAME\s+COLUMN\s*{_NAME}\s*TO\s*{_NAME}|\bCHANGE\b(?:\s+COLUMN\b)?(?:\s+IF\s+EXISTS\b)?\s*{_NAME}\s*{_NAME}",
    re.IGNORECASE,
)
_UNSEEN = {
    r"^\s*DROP\s+TABLE\b": "dropped the table, whose rows are kept here",
    r"^\s*RENAME\s+TABLE\b|\bRENAME\s+(TO|AS)\b": "renamed a table, whose rows stay under the old name",
}
_ALTERING_ROWS = {
    r"\b(DROP|TRUNCATE|EXCHANGE)\s+PARTITION\b": "removed a partition, whose rows the table still has",
    r"^\s*CREATE\s+TABLE\b(?!\s+IF\s)": "made the table again, and this one still has the old rows",
    r"^\s*ALTER\b.*?\bADD\b(?:[^,()]|\([^()]*+\)){0,200}?\bDEFAULT\s++(?!NULL)": (
        "added a column with a default, which would be null here in older rows"
    ),
}


def note(parsed: Parsed, row: int, origin: Origin, statement: str | None, time: int) -> None:
    """Take note of what a statement did that no row shows. `time` is no earlier than any row before it."""
    sql = _NOISE.sub(
        lambda found: found[1] or " ? " * (found[0][0] in "'\"") or " ", (statement or "")[:_MAX_LENGTH]
    )
    for found in _RENAMED.finditer(sql) if re.match(r"\s*ALTER\b", sql, re.IGNORECASE) else ():
        names = [name[1:-1].replace("``", "`") if name[0] == "`" else name for name in found.groups() if name]
        if names and names[0].casefold() != names[1].casefold():
            parsed.renames.append((origin, Rename(names[0], names[1], time)))
    bare = re.sub(r"`[^`]*+`", " x ", sql)
    for pattern, effect in _UNSEEN.items():
        if re.search(pattern, bare, re.IGNORECASE):
            parsed.warnings.append((origin, f"The source has {effect}."))
    for pattern, effect in _ALTERING_ROWS.items():
        if re.search(pattern, bare, re.IGNORECASE | re.DOTALL):
            parsed.unsent.append(Bad(row, f"the source has {effect}", origin))


def truncates_table(statement: str | None) -> bool:
    """Whether a TRUNCATE is of the whole table, and not of some partitions."""
    return not re.search(r"\bTRUNCATE\s+PARTITION\b", statement or "", re.IGNORECASE)
