"""From descriptors to bytes."""

import io
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, cast

import pyarrow as pa

from storage_core.blob.files import (
    HEAD,
    REFERENCES_SUFFIX,
    SUFFIX,
    BlobStream,
    Descriptor,
    decode_references,
    descriptors,
    read_index,
    value_of,
)
from storage_core.errors import InvalidInput, Unavailable, Unsupported
from storage_core.files.cache import METADATA
from storage_core.format.entries import DataFile, Place
from storage_core.format.layout import Layout
from storage_core.format.schema import TableSchema

# The most that `read` returns as one value of an Arrow array.
MAX_VALUE_BYTES = 2**31 - 2
CHUNK_BYTES = 1 << 20

_BLOCK_BYTES = 32 << 20
_GAP_BYTES = 64 << 10


@dataclass(frozen=True)
class Blobs:
    """A table's blob files."""

    layout: Layout
    schema: TableSchema

    def path(self, uri: str) -> str:
        """Where a file lies now. Descriptors hold absolute addresses, but a table may have been moved.

        So only the partition, the bucket and the name count, and nothing outside the table is ever opened.
        """
        parts = uri.split("/")[-len(self.schema.partition_by) - 2 :]
        if {"", ".", ".."} & set(parts) or not (
            parts[-1].endswith(SUFFIX) and parts[-2:][0].startswith("bucket-")
        ):
            raise Unsupported(f"the blob {uri[:200]!r} lies outside the table's buckets.")
        return "/".join([self.layout.data_root(self.schema), *parts])

    def beside(self, place: Place, files: Sequence[DataFile]) -> pa.Array:
        """The descriptors of all rows of some blob files."""
        found = []
        for file in files:
            path = self.layout.data(self.schema, place, file)
            with self._reading(path), self.layout.store.open(path, file.size) as source:
                found += (own := read_index(source, path, file.size))
                if len(own) != file.rows:
                    raise ValueError(f"it has {len(own)} rows where {file.rows} were written")
        return pa.array(found, pa.binary())

    def referenced(self, place: Place, file: DataFile) -> list[str]:
        """The blob files that a data file with descriptors needs."""
        folder = self.layout.bucket_folder(self.schema, place)
        names = [name for name in file.extra_files if name.endswith(REFERENCES_SUFFIX)]
        path = f"{folder}/{names[0] if names else file.name + REFERENCES_SUFFIX}"
        load = partial(self.layout.require, path, decode_references)
        return list(map(self.path, METADATA.get(path, load, lambda uris: 64 + 256 * len(uris))))

    def open(self, value: Descriptor) -> BinaryIO:
        """One value as a file."""
        path = self.path(value.uri)
        with self._reading(path):
            stream = BlobStream(
                self.layout.store.open(path, value.end), value, partial(self.layout.damaged, path)
            )
        return cast(BinaryIO, io.BufferedReader(stream, min(max(value.length, 1), CHUNK_BYTES)))

    def chunks(self, value: Descriptor) -> Iterator[bytes]:
        """One value, a little at a time."""
        with self.open(value) as stream:
            yield from iter(partial(stream.read, CHUNK_BYTES), b"")

    def resolved(self, rows: pa.Table) -> Iterator[pa.Table]:
        """The rows with bytes in place of descriptors, in blocks of some megabytes. At least one."""
        names = [name for name in self.schema.blob_columns if name in rows.column_names]
        if not names:
            yield rows
            return
        values = {name: descriptors(rows[name]) for name in names}
        starts, size = [0], 0
        for number, row in enumerate(zip(*values.values(), strict=True)):
            own = sum(value.length for value in row if value)
            if size and size + own > _BLOCK_BYTES:
                starts, size = [*starts, number], 0
            size += own
        for start, stop in zip(starts, [*starts[1:], rows.num_rows], strict=True):
            block = rows.slice(start, stop - start)
            for name in names:
                column = self._bytes(values[name][start:stop], name)
                block = block.set_column(block.column_names.index(name), block.field(name), column)
            yield block

    def _bytes(self, values: Sequence[Descriptor | None], name: str) -> pa.Array:
        """Values that lie near each other are fetched together."""
        stretches: dict[str, list[list[Descriptor]]] = defaultdict(list)
        for value in sorted(set(filter(None, values))):
            if value.length > MAX_VALUE_BYTES:
                raise InvalidInput(
                    f"column {name!r} has a blob of {value.length} bytes, more than an Arrow value holds. "
                    f"Read '{name}.reference', and give that to `open_blob`."
                )
            own = stretches[value.uri]
            if not own or value.offset > min(own[-1][-1].end + _GAP_BYTES, own[-1][0].offset + _BLOCK_BYTES):
                own.append([])
            own[-1].append(value)
        found: dict[Descriptor | None, memoryview | None] = {None: None}
        for uri, own in stretches.items():
            path = self.path(uri)
            with self._reading(path), self.layout.store.open(path, own[-1][-1].end) as source:
                for near in own:
                    start = near[0].offset - HEAD
                    data = memoryview(source.read_at(near[-1].end - start, start))
                    found |= {
                        v: value_of(data[v.offset - HEAD - start : v.end - start], v.length) for v in near
                    }
        return pa.array([found[value] for value in values], pa.binary())

    @contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise self.layout.missing(path) from None
        except (ValueError, struct.error) as error:
            raise self.layout.damaged(path, str(error)) from None
        except OSError as error:
            if error.errno:
                raise Unavailable(f"Cannot read {path}: {error}.") from error
            raise self.layout.damaged(path, str(error)) from None
