"""Fields of documents whose names differ only in letter case, which a table's columns cannot."""

import re
import zlib

from lakehouse_assets.cdc.changes.unfit import owner_of, text_column

_SUFFIX = re.compile(r"(.+)__[0-9a-f]{4}", re.DOTALL)


def second_column(field: str) -> str:
    """The column for a field whose name another spelling has taken. It depends on that field's name alone."""
    if (owner := owner_of(field)) != field:
        return text_column(second_column(owner))
    return f"{field}__{zlib.crc32(field.encode()) & 0xFFFF:04x}"


def field_of(column: str) -> str:
    """The reverse, for a column that is not one of texts. Any other name is returned as it is."""
    found = _SUFFIX.fullmatch(column)
    return found[1] if found and second_column(found[1]) == column else column
