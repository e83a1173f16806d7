"""Writing the blob files of one data file."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import pyarrow as pa

from storage_core import ambient
from storage_core.blob.files import (
    PACK_SUFFIX,
    REFERENCES_SUFFIX,
    SUFFIX,
    BlobWriter,
    Descriptor,
    descriptors,
    encode_references,
)
from storage_core.blob.reader import Blobs
from storage_core.blob.sources import INLINE, STREAMED, Streams
from storage_core.errors import InvalidInput, LakehouseError
from storage_core.format.entries import DataFile, Place
from storage_core.format.schema import KIND
from storage_core.types.datatypes import Field


class BlobOutput:
    """Takes the blobs out of the records of one data file, of which `blank` has the name."""

    def __init__(
        self, blobs: Blobs, place: Place, blank: DataFile, target_size: int, streams: Mapping[str, Streams]
    ) -> None:
        self._blobs, self._blank, self._target, self._streams = blobs, blank, target_size, streams
        self._folder = blobs.layout.bucket_folder(blobs.schema, place)
        self._keyed = bool(blobs.schema.primary_key)
        self._open: dict[str, tuple[str, BlobWriter, ExitStack]] = {}
        self._done: list[DataFile] = []
        self._referenced: set[str] = set()

    def stored(self, records: pa.Table) -> pa.Table:
        """The records with descriptors in place of new values."""
        gone = [kind & 1 for kind in records[KIND].to_pylist()] if self._keyed else [0] * records.num_rows
        for field in self._blobs.schema.select(self._blobs.schema.blob_columns):
            blank = None if field.type.nullable else INLINE  # a retraction needs only its key
            values = zip(gone, records[field.name], strict=True)
            column = pa.array([self._store(field, blank if g else v.as_py()) for g, v in values], pa.binary())
            self._referenced |= {value.uri for value in descriptors(column) if value}
            records = records.set_column(records.column_names.index(field.name), field.arrow, column)
        return records

    def close(self, file: DataFile) -> DataFile:
        """Finish the files, and tie them to the data file."""
        for name in list(self._open):
            self._end(name)
        if not self._keyed:
            return replace(file, blobs=tuple(self._done))
        references = file.name + REFERENCES_SUFFIX
        self._blobs.layout.write(f"{self._folder}/{references}", encode_references(self._referenced))
        return replace(file, extra_files=(references,), new_packs=tuple(pack.name for pack in self._done))

    def abandon(self, error: BaseException) -> None:
        """Delete what was written."""
        for _, _, stack in self._open.values():
            with suppress(Exception):  # the first error is the one to report
                stack.__exit__(type(error), error, None)
        with suppress(LakehouseError):
            for file in self._done:
                self._blobs.layout.store.delete(f"{self._folder}/{file.name}")

    def _store(self, field: Field, value: bytes | None) -> bytes | None:
        if self._keyed and value is not None and value[:1] not in (INLINE, STREAMED):
            return value  # it stays where it is, however often its row is compacted
        with self._chunks(field.name, value) as chunks:
            if chunks is None and not field.type.nullable:
                raise InvalidInput(f"column {field.name!r} is NOT NULL, but one of its blobs is None.")
            if chunks is None and self._keyed:
                return None
            name, writer = self._writer(field.name)
            descriptor = Descriptor(f"{self._folder}/{name}", *writer.add(chunks))
        if writer.size >= self._target:
            self._end(field.name)
        return None if chunks is None else descriptor.encode()

    @contextmanager
    def _chunks(self, column: str, value: bytes | None) -> Iterator[Iterable[bytes] | None]:
        if value is None or value.startswith(INLINE):
            yield None if value is None else [value[1:]]
        elif value.startswith(STREAMED):
            with self._streams[column].taken(int.from_bytes(value[1:], "little")) as chunks:
                yield chunks
        else:
            yield self._blobs.chunks(Descriptor.decode(value))

    def _writer(self, column: str) -> tuple[str, BlobWriter]:
        if column not in self._open:
            prefix, suffix = self._blobs.schema.options.data_prefix, PACK_SUFFIX if self._keyed else SUFFIX
            name, stack = f"{prefix}{ambient.new_id()}-0{suffix}", ExitStack()
            sink = stack.enter_context(self._blobs.layout.store.writer(f"{self._folder}/{name}"))
            self._open[column] = name, BlobWriter(sink), stack
        return self._open[column][:2]

    def _end(self, column: str) -> None:
        name, writer, stack = self._open.pop(column)
        with stack:
            writer.close()
        file = replace(
            self._blank, name=name, size=writer.size, rows=writer.rows, created_ms=ambient.now_ms()
        )
        self._done.append(replace(file, stats_columns=(), write_columns=(column,)))
