"""What a caller gives for a VARIANT column, as variants."""

import pyarrow as pa
import pyarrow.compute as pc

from storage_core.errors import InvalidInput
from storage_core.types.datatypes import CHECKED_VARIANT, VARIANT_ARROW, is_any_text, is_variant
from storage_core.types.values import contiguous
from storage_core.variant_codec import decoder, encoder
from storage_core.variant_codec.binary import Malformed
from storage_core.variant_codec.buffers import pieces


def cast_variants(values: pa.Array, name: str, first_row: int | None) -> pa.Array:
    """JSON text parsed, or encoded variants checked. Errors count rows from `first_row`, if it is known."""
    subject = f"column {name!r}: "
    if is_any_text(values.type):
        return contiguous(parsed(values.cast(pa.large_string()), subject, first_row, strict=True))
    if not is_variant(values.type, tagged=False):
        if values.null_count == len(values) > 0:
            return pa.nulls(len(values), VARIANT_ARROW)
        raise InvalidInput(
            f"column {name!r} is VARIANT, but the data has {values.type}. Give JSON text, or the result of "
            "storage_core.variant.from_python; in Spark, of parse_json or to_variant_object."
        )
    variants = as_variants(values)
    for start, piece in () if values.type.equals(CHECKED_VARIANT, check_metadata=True) else pieces(variants):
        try:
            decoder.check(piece)
        except Malformed as error:
            row = None if first_row is None or error.row is None else first_row + start + error.row
            raise InvalidInput(f"{subject}{'' if row is None else f'in row {row}, '}{error}.") from None
    return variants


def as_variants(values: pa.Array) -> pa.Array:
    """A struct of `value` and `metadata`, in any order and binary layout, in our own."""
    children = [pc.struct_field(values, field.name).cast(pa.binary()) for field in VARIANT_ARROW]
    nulls = values.is_null() if values.null_count else None
    return pa.StructArray.from_arrays(children, fields=list(VARIANT_ARROW), mask=nulls)


def parsed(
    texts: pa.Array | pa.ChunkedArray, subject: str, first_row: int | None, *, strict: bool
) -> pa.ChunkedArray:
    """A variant for each JSON text. One that is refused is an error if `strict`, and else null."""
    chunks = []
    for start, piece in pieces(texts):
        chunk, refusals = encoder.from_json(piece)
        if refusals and strict:
            row = min(refusals)
            beginning = piece[row].as_buffer()[:40].to_pybytes().decode(errors="replace")
            which = "a value" if first_row is None else f"row {first_row + start + row}"
            raise InvalidInput(
                f"{subject}{which}, which begins {beginning!r}, is not JSON that a variant holds: "
                f"{refusals[row]}. Mend it, or make it null with variant.parse_json(texts, strict=False)."
            )
        chunks.append(chunk)
    return pa.chunked_array(chunks, VARIANT_ARROW)
