"""What a read returns: columns, and paths into them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from storage_core.datafiles.paths import Path, resolve, split_path
from storage_core.errors import InvalidInput
from storage_core.format.schema import TableSchema
from storage_core.types.datatypes import Type
from storage_core.types.values import contiguous
from storage_core.variant_codec.decoder import to_json


@dataclass(frozen=True)
class Picked:
    """A path in a projection. If it is `strict`, a value that does not convert fails the read."""

    path: Path
    strict: bool

    @property
    def misfits(self) -> Path | None:
        """The path of the values that would."""
        total = self.path.type.kind == "VARIANT"
        return replace(self.path, misfits=True) if self.strict and not total else None


def projection(
    schema: TableSchema, columns: Sequence[str] | None
) -> tuple[tuple[str, ...], dict[str, Picked]]:
    """The result's names, and those of them that are paths. A column's own name is never taken for a path."""
    if columns is None:
        return tuple(schema.by_name), {}
    names, picked = (columns,) if isinstance(columns, str) else tuple(columns), {}
    for name in names:
        if name in schema.by_name or not isinstance(name, str) or not set(name) & set(".:["):
            schema.field(name)
            continue
        steps, cast, strict = split_path(name)
        try:
            path = resolve(schema.fields, steps, cast)
        except InvalidInput as error:
            raise InvalidInput(f"`columns` names {error}") from None
        if not (path.members or path.steps or path.in_variant):
            schema.field(name)
        picked[name] = Picked(path, strict)
    if len(set(names)) < len(names):
        raise InvalidInput(f"`columns` names a column twice: {', '.join(names)}.")
    return names, picked


def refuse_misfits(
    values: pa.ChunkedArray, misfits: pa.ChunkedArray, name: str, kind: Type, remedy: str
) -> None:
    """Fail on the first value that did not convert."""
    if misfits.null_count < len(misfits) and len(wrong := misfits.filter(values.is_null()).drop_null()):
        value = to_json(contiguous(wrong[:1]))[0].as_py()[:80]
        raise InvalidInput(
            f"{name} has the value {value}, which is no {kind}. {remedy} to read such values as null."
        )
