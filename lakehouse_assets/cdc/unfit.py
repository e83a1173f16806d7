"""Values that their column cannot hold, such as NaN in a decimal or a date past the year 9999.

Such a value is null in its column, and the source's text for it goes in a string column beside it. That
column is added when it is first needed, and is renamed, dropped and excluded with the one that it belongs to.
"""

_SUFFIX = "__text"


def text_column(column: str) -> str:
    """The name of the column that holds the source's text for what `column` cannot hold."""
    return column + _SUFFIX


def owner_of(column: str) -> str:
    """The column whose text `column` holds. Any other name is returned as it is."""
    return column.removesuffix(_SUFFIX) or column
