"""ORC data files."""

from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import orc

from storage_core.datafiles.codec import BlockFilter, FileWriter
from storage_core.errors import InvalidInput, Unsupported
from storage_core.format.options import Options
from storage_core.types.datatypes import TIMESTAMPS, Field, Type, arrow_schema
from storage_core.types.leaves import map_leaves

# The writer holds one stripe in memory.
STRIPE_BYTES = 16 << 20
# A block is sized by its stored bytes, since a file does not say how large it is once decoded.
BLOCK_STORED_BYTES = 1 << 20
BLOCK_ROWS = 65_536

_COMPRESSION = {"none": "uncompressed", "gzip": "zlib"}
_UNITS = {"ms": "millisecond", "us": "microsecond", "ns": "nanosecond"}
_TIMESTAMP_RANGE = "timestamps outside the years 1678 to 2261, which Arrow cannot read from ORC"


def check(fields: Sequence[Field], options: Options) -> None:
    """Refuse columns that Java cannot keep in ORC."""
    del options
    for field in fields:
        if any(kind.kind == "VECTOR" for kind in field.type.walk()):
            raise InvalidInput(f"column {field.name!r}: ORC cannot hold a VECTOR. Use an ARRAY, or Parquet.")


class _Writer:
    def __init__(self, writer: orc.ORCWriter, fields: Sequence[Field]) -> None:
        self._writer = writer
        self._fields = fields

    def write(self, rows: pa.Table) -> None:
        columns = {f.name: map_leaves(rows[f.name], f.type, partial(_to_orc, f.name)) for f in self._fields}
        self._writer.write(pa.table(columns))

    def close(self) -> None:
        self._writer.close()


def open_writer(
    sink: pa.NativeFile, fields: Sequence[Field], options: Options, sorted_by: Sequence[str]
) -> FileWriter:
    """Start a file. Arrow offers two zstd levels for ORC: 1, and 3 for any higher setting."""
    del sorted_by  # ORC picks an encoding for each run of values
    check(fields, options)
    compression = options.compression or "zstd"
    file = orc.ORCWriter(
        sink,
        stripe_size=STRIPE_BYTES,
        compression=_COMPRESSION.get(compression, compression),
        # With "speed", LZ4 does not compress at all.
        compression_strategy="speed" if (compression, options.zstd_level) == ("zstd", 1) else "compression",
        dictionary_key_size_threshold=0.8,
    )
    writer = _Writer(file, fields)
    writer.write(arrow_schema(fields).empty_table())  # Arrow takes the file's schema from the first write
    return writer


def read(
    source: pa.NativeFile,
    fields: Sequence[Field],
    wanted: Sequence[Field],
    options: Options,
    keep: BlockFilter | None,
) -> Iterator[tuple[int, pa.Table]]:
    """Every row, in blocks. Arrow does not expose ORC's statistics, so nothing is skipped."""
    del fields, options, keep
    file = orc.ORCFile(source)
    rows = min(max(file.nrows * BLOCK_STORED_BYTES // max(file.content_length, 1), 1), BLOCK_ROWS)
    names = [field.name for field in wanted]
    # Arrow takes a dot for a path into a ROW, so a column named with one cannot be picked out.
    columns = None if any("." in name for name in names) else names
    position = 0
    try:
        for batch in file.iter_batches(rows, columns=columns):
            yield position, pa.table({f.name: map_leaves(batch[f.name], f.type, _from_orc) for f in wanted})
            position += batch.num_rows
    except pa.ArrowInvalid as error:
        if "out of range for nanosecond" not in str(error):
            raise
        raise Unsupported(
            f"the file has {_TIMESTAMP_RANGE}. Leave the column out, or have Java rewrite it as Parquet."
        ) from None


def _to_orc(column: str, values: pa.Array, kind: Type) -> pa.Array:
    """Values as ORC stores them. Those that would not come back the same are refused."""
    if kind.kind == "TIME":
        return values.cast(pa.int32())
    if kind.kind == "CHAR" and pc.any(pc.ends_with(values, " ")).as_py():
        raise InvalidInput(
            f"column {column!r} has a value that ends in a space, which ORC drops from a CHAR. "
            "Trim it, or use VARCHAR."
        )
    if kind.kind in TIMESTAMPS:
        _check_timestamps(column, values.view(pa.timestamp(kind.unit)))
    return values


def _check_timestamps(column: str, moments: pa.Array) -> None:
    years = pc.year(moments)
    early = moments.filter(pc.less(years, 1970))
    if pc.any(pc.or_(pc.less(years, 1678), pc.greater(years, 2261))).as_py():
        problem = _TIMESTAMP_RANGE
    elif early != pc.floor_temporal(early, unit="millisecond"):
        # Arrow stores these with a negative fraction, on which Paimon's Java reader fails.
        problem = "timestamps before 1970 that are finer than a millisecond, which Java cannot read from ORC"
    else:
        return
    raise InvalidInput(f"column {column!r} has {problem}. Set 'file.format' to 'parquet'.")


def _from_orc(values: pa.Array, kind: Type) -> pa.Array:
    if kind.kind == "CHAR":
        return pc.utf8_rtrim(values, " ")
    if kind.kind in TIMESTAMPS:
        # ORC keeps whatever digits Java was given, even beyond the column's precision.
        return pc.floor_temporal(values.view(pa.timestamp("ns")), unit=_UNITS[kind.unit]).cast(kind.arrow)
    return values.cast(kind.arrow)
