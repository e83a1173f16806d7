"""Writing files that hold variants, and telling which stored files are shredded as the table now wants."""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from storage_core.datafiles import parquet
from storage_core.datafiles.parquet_leaves import Leaves
from storage_core.datafiles.paths import Path
from storage_core.datafiles.read_paths import often_read
from storage_core.format.layout import Layout
from storage_core.format.options import Options
from storage_core.format.schema import TableSchema
from storage_core.format.shredding_option import shapes_of
from storage_core.types.datatypes import VARIANT, Field, Type
from storage_core.types.nested import item_types, with_fields, with_items
from storage_core.types.values import contiguous
from storage_core.variant_codec.buffers import pieces
from storage_core.variant_codec.shapes import Sampling, Steps, sampled, with_paths
from storage_core.variant_codec.shredder import TYPED, shredded, stored_type

# A footer's list of what its writer tried to shred, so that what cannot be shredded is not tried for ever.
_TRIED = "lakehouse.shredding.v1"


@dataclass(frozen=True)
class ShreddingSpec:
    """How one column is to be shredded: in a given shape or else a sampled one, and at these paths too."""

    shape: Type
    sampling: Sampling | None
    paths: frozenset[Steps]

    def shape_for(self, sample: pa.Array) -> Type:
        """The shape of a file that begins with such values."""
        shape = sampled(sample, self.sampling) if self.sampling else self.shape
        return with_paths(shape, sorted(self.paths, key=str), sample) if self.paths else shape


def shredding_specs(layout: Layout, schema: TableSchema) -> dict[int, ShreddingSpec]:
    """By id, the columns that are to be shredded."""
    options, columns = schema.options, [field for field in schema.fields if field.type.kind == "VARIANT"]
    if not columns:
        return {}
    shapes, paths = shapes_of(schema), often_read(layout, schema)
    sampling = Sampling(options.shredding_width, options.shredding_depth, options.shredding_share)
    found = {
        field.id: ShreddingSpec(
            shapes.get(field.name, VARIANT),
            sampling if options.infer_shredding and field.name not in shapes else None,
            paths.get(field.id, frozenset()),
        )
        for field in columns
    }
    return {
        column: spec for column, spec in found.items() if spec != ShreddingSpec(VARIANT, None, frozenset())
    }


def is_shredded_as(leaves: Leaves, written: TableSchema, wanted: Mapping[int, ShreddingSpec]) -> bool:
    """Whether rewriting a file of this schema would shred nothing more."""
    tried = (leaves.metadata.metadata or {}).get(_TRIED.encode(), b"").decode(errors="replace").split()
    for field in written.fields:
        if (spec := wanted.get(field.id)) is None:
            continue
        whole = Path(field.name, (), VARIANT, (), VARIANT)
        if spec.sampling and _mark(field.id, ()) not in tried and TYPED not in leaves.source(whole).children:
            return False
        if any(
            _mark(field.id, s) not in tried and not leaves.reach(replace(whole, steps=s))[1]
            for s in spec.paths
        ):
            return False
        for steps, kind in _ends(spec.shape, ()):
            node, arrived = leaves.reach(replace(whole, steps=steps))
            typed = node.children.get(TYPED)
            if not arrived or (kind != VARIANT and (typed is None or typed.type != kind.arrow)):
                return False
    return True


def _ends(shape: Type, steps: Steps) -> Iterator[tuple[Steps, Type]]:
    for field in shape.fields:
        yield from _ends(field.type, (*steps, field.name))
    for item in shape.items:
        yield from _ends(item, (*steps, 0))
    if not shape.nested:
        yield steps, shape


def _mark(column: int, steps: Steps) -> str:
    """A path's mark. That of no steps stands for sampling."""
    return f"{zlib.crc32(json.dumps([column, *steps]).encode()):08x}"


class VariantWriter:
    """Writes a Parquet file whose columns are chosen when its first rows are seen."""

    def __init__(
        self,
        sink: pa.NativeFile,
        fields: Sequence[Field],
        options: Options,
        sorted_by: Sequence[str],
        wanted: Mapping[int, ShreddingSpec],
    ) -> None:
        self._sink, self._fields, self._options, self._sorted_by = sink, fields, options, sorted_by
        self._wanted = wanted
        self._shapes: dict[int, Type] = {}
        self._writer: parquet.Writer | None = None

    def write(self, rows: pa.Table) -> None:
        """Append rows."""
        self._writer = self._writer or self._open(rows)
        columns = [self._column(rows[field.name], field) for field in self._fields]
        self._writer.write(pa.table(columns, names=rows.column_names))

    def close(self) -> None:
        """Finish the file."""
        if self._writer is not None:
            self._writer.close()

    def _open(self, rows: pa.Table) -> parquet.Writer:
        marks = []
        for field in self._fields:
            if spec := self._wanted.get(field.id):
                values = rows[field.name].drop_null()
                count = min(len(values), self._options.shredding_sample) if spec.sampling or spec.paths else 0
                sample = values.take(np.linspace(0, len(values) - 1, count).astype(np.int64))
                self._shapes[field.id] = spec.shape_for(contiguous(sample))
                marks += [_mark(field.id, steps) for steps in (*spec.paths, *([()] if spec.sampling else []))]
        stored = [replace(f, type=_stored(f.type, self._shapes.get(f.id, VARIANT))) for f in self._fields]
        writer = parquet.open_writer(self._sink, stored, self._options, self._sorted_by)
        if marks:
            writer.note(_TRIED, " ".join(sorted(marks)))
        return writer

    def _column(self, column: pa.ChunkedArray, field: Field) -> pa.Array | pa.ChunkedArray:
        if field.type.kind == "VARIANT":
            return pa.chunked_array(
                [shredded(piece, self._shapes.get(field.id, VARIANT)) for _, piece in pieces(column)]
            )
        return _unshredded(contiguous(column), field.type) if field.type.holds("VARIANT") else column


def _stored(kind: Type, shape: Type = VARIANT) -> Type:
    if kind.kind == "VARIANT":
        return replace(stored_type(shape), nullable=kind.nullable)
    fields = tuple(replace(field, type=_stored(field.type)) for field in kind.fields)
    return replace(kind, fields=fields, items=tuple(map(_stored, kind.items)))


def _unshredded(values: pa.Array, kind: Type) -> pa.Array:
    """Variants inside other types are stored whole."""
    if kind.kind == "VARIANT":
        return shredded(values, VARIANT)
    if not kind.holds("VARIANT"):
        return values
    if kind.kind == "ROW":
        return with_fields(
            values, [_unshredded(values.field(f.name), f.type) for f in kind.fields], _stored(kind)
        )
    return with_items(values, lambda items, index: _unshredded(items, item_types(kind)[index]), _stored(kind))
