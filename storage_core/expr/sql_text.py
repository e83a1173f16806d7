"""Names and values as SQL text, for Spark and for people, whatever characters a user put in them."""

import math
from datetime import date, datetime, time
from decimal import Decimal

from storage_core.datafiles.paths import Path
from storage_core.errors import InvalidInput
from storage_core.types.datatypes import BYTES, VARIANT, Type


def identifier(name: str) -> str:
    """A column name, quoted."""
    return "`" + name.replace("`", "``") + "`"


def path_sql(path: Path) -> str:
    """A path into a column, with its cast if it has one."""
    text = ".".join(map(identifier, (path.column, *path.members)))
    text += "".join(f"[{literal(step)}]" for step in path.steps)
    return f"CAST({text} AS {cast_sql(path.type)})" if path.in_variant and path.type != VARIANT else text


def cast_sql(kind: Type) -> str:
    """A type as the target of a variant's cast."""
    return "binary" if kind == BYTES else str(kind).lower()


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
