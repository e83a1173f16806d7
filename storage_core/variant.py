"""Making and reading the values of VARIANT columns, with no JVM."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import pyarrow as pa

from storage_core.datafiles.paths import cast_target, split_path
from storage_core.errors import InvalidInput
from storage_core.read.projection import refuse_misfits
from storage_core.types.datatypes import VARIANT, VARIANT_ARROW, is_variant
from storage_core.variant_codec import decoder, encoder
from storage_core.variant_codec.binary import Malformed
from storage_core.variant_codec.buffers import pieces
from storage_core.variant_codec.extraction import extracted
from storage_core.write.variants import as_variants, parsed

__all__ = ["TYPE", "from_python", "get", "parse_json", "to_json", "to_python"]

T = TypeVar("T")

# What a VARIANT column is in Arrow: the struct of `value` and `metadata` that Spark uses too.
TYPE: pa.DataType = VARIANT_ARROW

_ROWS_AT_ONCE = 8192


def parse_json(
    texts: pa.Array | pa.ChunkedArray | Iterable[str | None], *, strict: bool = True
) -> pa.ChunkedArray:
    """A variant for each JSON text. One that is malformed is an error, or null unless `strict`."""
    try:
        if isinstance(texts, str | bytes):
            raise TypeError("it is one text")
        given = texts if isinstance(texts, pa.Array | pa.ChunkedArray) else pa.array(texts, pa.large_string())
        column = given.cast(pa.large_string())
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InvalidInput(f"`parse_json` takes a list or an Arrow array of texts: {error}.") from None
    return parsed(column, "", 0, strict=strict)


def from_python(values: Iterable[Any]) -> pa.ChunkedArray:
    """A variant for each dict, list, str, number, bool, Decimal, bytes, date, datetime or UUID.

    None is JSON's null inside a dict or a list, and SQL's null by itself.
    """
    if isinstance(values, str | bytes | dict):
        raise InvalidInput(
            f"`from_python` takes a list with a value for each row, not a {type(values).__name__}."
        )
    listed, chunks = list(values), []
    for start in range(0, len(listed), _ROWS_AT_ONCE):
        chunk, refusals = encoder.from_python(listed[start : start + _ROWS_AT_ONCE])
        if refusals:
            raise InvalidInput(f"row {start + min(refusals)} cannot be a variant: {refusals[min(refusals)]}.")
        chunks.append(chunk)
    return pa.chunked_array(chunks, TYPE)


def to_json(variants: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Each variant as JSON text, with its keys in order. SQL's null stays null, and JSON's is "null"."""
    return pa.chunked_array(
        _each(variants, lambda piece: decoder.to_json(piece).cast(pa.string())), pa.string()
    )


def to_python(variants: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Each variant as dicts, lists and scalars. Fractions are Decimals, and both kinds of null are None."""
    return [value for part in _each(variants, decoder.to_python) for value in part]


def get(
    variants: pa.Array | pa.ChunkedArray, path: str, *, cast: str | None = None, strict: bool = True
) -> pa.ChunkedArray:
    """The values at a path such as "$.tags[0]", as Spark's `variant_get` gives them in UTC.

    `cast` is a type such as "bigint". A value that does not convert is an error, or null unless `strict`.
    """
    steps, inline, _ = split_path(path if isinstance(path, str) and path.startswith("$") else f"$.{path}")
    if inline is not None or steps[0] != "$":
        raise InvalidInput(f"{path!r} is no path such as '$.tags[0]'. A type goes in `cast`.")
    kind = VARIANT if cast is None else cast_target(cast)

    def at_path(piece: pa.Array) -> pa.Array:
        found = extracted(piece, steps[1:], kind)
        if strict and kind != VARIANT:
            refuse_misfits(
                found, extracted(piece, steps[1:], kind, misfits=True), path, kind, "Pass strict=False"
            )
        return found.combine_chunks()

    return pa.chunked_array(_each(variants, at_path), kind.arrow)


def _each(variants: pa.Array | pa.ChunkedArray, work: Callable[[pa.Array], T]) -> list[T]:
    if not isinstance(variants, pa.Array | pa.ChunkedArray) or not is_variant(variants.type, tagged=False):
        given = getattr(variants, "type", type(variants).__name__)
        raise InvalidInput(f"expected an Arrow column of variants, not {given}. Use `parse_json` on text.")
    done = []
    for start, piece in pieces(variants):
        try:
            done.append(work(as_variants(piece)))
        except Malformed as error:
            raise InvalidInput(
                f"{'' if error.row is None else f'row {start + error.row}: '}{error}."
            ) from None
    return done
