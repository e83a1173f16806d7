"""The properties that a statement may not give a table."""

from collections.abc import Iterable

from lakehouse_assets.index.definition import COLUMNS, OF
from storage_core import InvalidInput

MATERIALIZED = "lakehouse.materialized."


def check_settable(keys: Iterable[str]) -> None:
    """Refuse the properties that define a materialized table or an index."""
    for key in keys:
        if key.lower().startswith(MATERIALIZED):
            raise InvalidInput(
                f"the property {key!r} is not set directly. Use CREATE or ALTER MATERIALIZED TABLE, with "
                "AS SELECT, FRESHNESS or REFRESH_MODE."
            )
        if key in (OF, COLUMNS):
            raise InvalidInput(f"the property {key!r} is not set directly. Declare the index anew.")
