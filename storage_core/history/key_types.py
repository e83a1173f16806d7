"""Manifest entries that were written before a key or partition column was widened."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from storage_core.datafiles.evolution import evolved
from storage_core.format.binary_row import decode_row, encode_row
from storage_core.format.entries import DELETION_VECTORS, Entry, IndexFile
from storage_core.format.layout import Layout
from storage_core.format.schema import TableSchema
from storage_core.types.datatypes import BINARIES, TEXTS, Field
from storage_core.types.values import stored, to_array


def placing_columns(schema: TableSchema) -> tuple[str, ...]:
    """The columns that decide where a row lies."""
    return tuple(dict.fromkeys([*schema.partition_by, *schema.primary_key, *schema.bucket_key]))


@lru_cache(maxsize=1024)
def retyped(old: TableSchema, new: TableSchema) -> frozenset[str]:
    """Those of them that two schemas of one key encode, and so hash, differently. Lengths do not count."""
    before, after = (schema.select(placing_columns(schema)) for schema in (old, new))
    if [field.id for field in before] != [field.id for field in after]:  # a lookup index was redefined
        return frozenset()
    return frozenset(
        b.name
        for a, b in zip(before, after, strict=True)
        if replace(a.type, nullable=b.type.nullable) != b.type
        and not any(a.type.kind in kinds and b.type.kind in kinds for kinds in (TEXTS, BINARIES))
    )


def widened_entry(entry: Entry, layout: Layout, old: TableSchema, new: TableSchema) -> Entry:
    """An entry with its partition and keys in the new types. It keeps its bucket and its path."""
    low, high = (
        _row(key, old.select(old.key), new.select(new.key))
        for key in (entry.file.min_key, entry.file.max_key)
    )
    path = layout.data(old, entry.place, entry.file)
    file = replace(entry.file, min_key=low, max_key=high, external_path=path)
    return replace(entry, partition=_partition(entry.partition, old, new), file=file)


def widened_vectors(
    indexes: Sequence[IndexFile], layout: Layout, old: TableSchema, new: TableSchema
) -> list[IndexFile]:
    """The same for deletion vectors. Hashes of the old types say nothing of the new."""
    return [
        replace(
            index, partition=_partition(index.partition, old, new), external_path=layout.index(old, index)
        )
        for index in indexes
        if index.kind == DELETION_VECTORS
    ]


@lru_cache(maxsize=4096)
def _partition(partition: bytes, old: TableSchema, new: TableSchema) -> bytes:
    return _row(partition, old.select(old.partition_by), new.select(new.partition_by))


def _row(data: bytes, old: Sequence[Field], new: Sequence[Field]) -> bytes:
    if not new:
        return data
    values = [
        stored(evolved(to_array([value], a.type), a.type, b.type, b.name)[0])
        for value, a, b in zip(decode_row(data, [field.type for field in old]), old, new, strict=True)
    ]
    return encode_row(values, [field.type for field in new])
