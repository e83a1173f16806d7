"""What a data file format provides. Each is a module, named by the files' suffix."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, cast

import pyarrow as pa

from storage_core.errors import Unsupported
from storage_core.format.options import Options
from storage_core.types.datatypes import Field
from storage_core.types.values import Bounds

# The bounds, over some rows, of a column given by its name or of a `Path`.
Known = Callable[[Any], Bounds]
# Says from what is known of a block of rows whether it is worth reading.
BlockFilter = Callable[[Known], bool]


class FileWriter(Protocol):
    """Writes one file."""

    def write(self, rows: pa.Table) -> None:
        """Append rows whose columns are the file's fields, in order and of their Arrow types."""

    def close(self) -> None:
        """Finish the file, and leave the sink open."""


class Codec(Protocol):
    """A file format."""

    def check(self, fields: Sequence[Field], options: Options) -> None:
        """Refuse columns and options that files of this format cannot hold."""

    def open_writer(
        self, sink: pa.NativeFile, fields: Sequence[Field], options: Options, sorted_by: Sequence[str]
    ) -> FileWriter:
        """Start a file. `sorted_by` is a hint for choosing encodings."""

    def read(
        self,
        source: pa.NativeFile,
        fields: Sequence[Field],
        wanted: Sequence[Field],
        options: Options,
        keep: BlockFilter | None,
    ) -> Iterator[tuple[int, pa.Table]]:
        """Blocks of a few megabytes, in order, each with the position of its first row in the file.

        `fields` are the columns of the schema that the file was written with; `wanted` is not empty. Blocks
        hold the wanted columns by name, in types that cast to the fields' own. It need not skip by `keep`.
        """


def codec(suffix: str) -> Codec:
    """The format of files with this suffix."""
    if suffix not in ("parquet", "orc", "avro", "csv"):
        raise Unsupported(f"the file format {suffix!r} is not supported; Parquet, ORC, Avro and CSV are.")
    return cast(Codec, importlib.import_module(f"storage_core.datafiles.{suffix}"))


def suffix_of(name: str) -> str:
    """The format named in a data file's name. Text formats may add their compression after it."""
    parts = name.split(".")
    if len(parts) < 3 or parts[-2] not in ("csv", "json"):
        return parts[-1]
    return parts[-2] if parts[-1] in ("gz", "bz2", "zst") else ".".join(parts[-2:])
