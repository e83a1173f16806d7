"""Reading and writing a Parquet file that belongs to no table."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from lakehouse_assets.transfer.blocks import Block
from lakehouse_assets.transfer.files import InputFile, translated
from storage_core.engine.paths import METADATA, TYPED, VALUE, assembled
from storage_core.engine.reads import gathered
from storage_core.errors import InvalidInput
from storage_core.types.datatypes import Field, field_from_arrow, is_any_binary
from storage_core.types.parser import parse_type
from storage_core.types.values import contiguous

_GROUP_BYTES = 64 << 20
_BATCH_BYTES = 8 << 20
_BATCH_ROWS = 32_768
# Arrow has one type for STRING and VARCHAR(10), so the table's own goes beside it.
_TYPE = b"lakehouse.type"


def write_parquet(sink: pa.NativeFile, fields: Sequence[Field], batches: Iterable[pa.RecordBatch]) -> None:
    """Write rows of these columns, a row group at a time."""

    def described(field: Field) -> pa.Field:
        comment = {b"description": field.description} if field.description else {}
        return field.arrow.with_metadata({_TYPE: str(field.type), **comment})

    schema = pa.schema(map(described, fields))
    # Not closed after an error, so that what has gone into a pipe has no footer and cannot pass for whole.
    writer = pq.ParquetWriter(sink, schema, compression="zstd", write_page_checksum=True)
    try:
        for group in gathered((pa.Table.from_batches([batch]) for batch in batches), _GROUP_BYTES):
            writer.write_table(group)
    except BaseException:
        writer.is_open = False
        sink.close()
        raise
    writer.close()


def read_parquet(file: InputFile) -> Iterator[Block]:
    """The file's rows, after a block that has none."""
    try:
        with translated("read", file.name), file.open() as stored:
            opened = pq.ParquetFile(
                stored,
                pre_buffer=False,
                buffer_size=1 << 20,
                coerce_int96_timestamp_unit="us",
                page_checksum_verification=True,
            )
            yield from _blocks(file, opened)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InvalidInput(f"{file.name} cannot be read as Parquet: {str(error).rstrip('.')}.") from None


def _blocks(file: InputFile, opened: pq.ParquetFile) -> Iterator[Block]:
    schema, metadata = opened.schema_arrow, opened.metadata
    if len(set(schema.names)) < len(schema.names):
        raise InvalidInput(f"{file.name} has two columns of one name.")
    # Spark's default for a timestamp, which is in UTC but does not say so.
    instants = {
        it.path
        for it in map(opened.schema.column, range(metadata.num_columns))
        if it.physical_type == "INT96"
    }

    variants = {field.name for field in schema if _is_foreign_variant(field)}

    def plain(name: str, values: pa.Array) -> pa.Array:
        if name in variants:
            return contiguous(assembled(getattr(values, "storage", values)))
        return values.cast(pa.timestamp("us", "UTC")) if name in instants else values

    def columns(batch: pa.RecordBatch) -> dict[str, pa.Array]:
        return {name: plain(name, values) for name, values in zip(schema.names, batch.columns, strict=True)}

    def place(first: int, row: int) -> str:
        return f"{file.name}, row {first + row + 1}"

    empty = columns(pa.record_batch([pa.nulls(0, field.type) for field in schema], names=schema.names))
    fields = [_field(it.with_type(empty[it.name].type)) for it in schema]
    yield Block(file.name, "arrow", empty, 0, lambda _: file.name, 0, fields=[it for it in fields if it])
    size = sum(metadata.row_group(at).total_byte_size for at in range(metadata.num_row_groups))
    step, row = min(max(metadata.num_rows * _BATCH_BYTES // max(size, 1), 1), _BATCH_ROWS), 0
    for batch in opened.iter_batches(step, use_threads=False):
        position = file.size * (row + len(batch)) // metadata.num_rows
        yield Block(file.name, "arrow", columns(batch), len(batch), partial(place, row), position)
        row += len(batch)


def _is_foreign_variant(field: pa.Field) -> bool:
    """Arrow gives another program's variant as the struct that it is stored in, perhaps shredded."""
    kind = getattr(field.type, "storage_type", field.type)
    if not pa.types.is_struct(kind) or _TYPE in (field.metadata or {}):
        return False
    parts = {part.name: part.type for part in kind}
    encoded = all(is_any_binary(parts[name]) for name in parts.keys() - {TYPED})
    return encoded and {METADATA} < parts.keys() <= {METADATA, VALUE, TYPED}


def _field(given: pa.Field) -> Field | None:
    """The column that holds a file's values, if there is one."""
    try:
        field = field_from_arrow(given)
    except InvalidInput:
        return None
    with suppress(InvalidInput, KeyError, ValueError):
        own = parse_type((given.metadata or {})[_TYPE].decode())
        if own.arrow == field.type.arrow:  # another program may have changed the column, and kept the note
            return replace(field, type=replace(own, nullable=field.type.nullable))
    return field
