"""Values that their column cannot hold, such as NaN in a decimal or a date past the year 9999.

Such a value is null in its column, and the source's text for it goes in a string column beside it. That
column is added when it is first needed, and is renamed, dropped and excluded with the one that it belongs to.
"""

from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from storage_core.types.datatypes import Type

_SUFFIX = "__text"
_WIDE_SCALE = 18  # what a wider decimal keeps of its fraction, even at the cost of whole digits


def text_column(column: str) -> str:
    """The name of the column that holds the source's text for what `column` cannot hold."""
    return column + _SUFFIX


def owner_of(column: str) -> str:
    """The column whose text `column` holds. Any other name is returned as it is."""
    return column.removesuffix(_SUFFIX) or column


def with_text(column: str, values: pa.Array, texts: pa.Array) -> dict[str, pa.Array]:
    """A column, and its text column if some of the source's `texts` have become null in `values`."""
    if values.null_count == texts.null_count:
        return {column: values}
    return {column: values, text_column(column): pc.if_else(values.is_null(), texts, None)}


def decimal_type(precision: int, scale: int) -> Type:
    """The type for a source's decimal, which may have more than our 38 digits."""
    return Type(
        "DECIMAL", size=min(precision, 38), scale=min(scale, max(38 - precision + scale, _WIDE_SCALE))
    )


def decimals(texts: pa.Array, kind: Type) -> pa.Array:
    """Decimals from their digits. One that would be rounded, is too large or is no number is null."""
    if _longest(texts) + kind.scale <= 38:  # else Arrow may overflow unnoticed
        with suppress(pa.ArrowInvalid):
            return texts.cast(kind.arrow)
    whole, fraction = kind.size - kind.scale, kind.scale
    fits = pc.match_substring_regex(texts, rf"^-?(0|\d{{0,{whole}}})(\.\d{{0,{fraction}}}0*)?$")
    if _longest(texts := pc.if_else(fits, texts, None)) > 38:
        texts = pc.replace_substring_regex(texts, rf"(\.\d{{{max(fraction, 1)}}})0+$", r"\1")
    return texts.cast(kind.arrow)


def _longest(texts: pa.Array) -> int:
    return pc.max(pc.binary_length(texts)).as_py() or 0
