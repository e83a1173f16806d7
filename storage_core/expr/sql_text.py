"""Names and values as SQL text, for building a `where` from anything a user gave."""

import math
from datetime import date, datetime, time
from decimal import Decimal

from storage_core.errors import InvalidInput


def identifier(name: str) -> str:
    """A column name, quoted."""
    return "`" + name.replace("`", "``") + "`"


def literal(value: object) -> str:
    """A value, spelled so that it reads back as the same value."""
    match value:
        case None:
            return "NULL"
        case bool():
            return "TRUE" if value else "FALSE"
        case float() if not math.isfinite(value):
            return f"CAST('{value}' AS DOUBLE)"
        case int() | float() | Decimal():
            return str(value)
        case str():
            return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"
        case bytes():
            return f"X'{value.hex()}'"
        case datetime():
            return f"TIMESTAMP '{value.isoformat(sep=' ')}'"
        case date():
            return f"DATE '{value.isoformat()}'"
        case time():
            return f"'{value.isoformat()}'"
    raise InvalidInput(f"a {type(value).__name__} cannot be written in a filter.")
