"""Paths into columns: fields of a ROW, keys and elements of a VARIANT, and facts about a BLOB."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from storage_core.blob.files import descriptors
from storage_core.errors import InvalidInput, suggest
from storage_core.types.datatypes import BYTES, FLOATS, INTEGERS, STRING, VARIANT, Field, Type
from storage_core.types.parser import parse_type
from storage_core.variant_codec.extraction import Step, extracted

MAX_LENGTH = 4096

_NAME = r"`(?P<ticked>(?:[^`]|``)*)`|(?P<bare>[^.:\[`?]+)"
_FIRST = re.compile(_NAME)
_NEXT = re.compile(
    rf"[.:](?:{_NAME})"
    r"""|:?\[(?:(?P<index>[0-9]{1,9})|'(?P<single>(?:[^']|'')*)'|"(?P<double>(?:[^"]|"")*)")\]"""
)
_CAST = re.compile(r"(\??)::(.+)", re.DOTALL)
_TARGETS = ("BOOLEAN", *INTEGERS, *FLOATS, "DECIMAL", "DATE", "VARIANT")
_OF_BLOBS = {"reference": BYTES, "length": Type("BIGINT")}


@dataclass(frozen=True)
class Path:
    """The `members` of ROWs from `column` down to a value of type `source`, then any `steps` in that variant.

    Values come as `type`. Those that do not convert are null; the path with `misfits` has them, as variants.
    """

    column: str
    members: tuple[str, ...]
    source: Type
    steps: tuple[Step, ...]
    type: Type
    misfits: bool = False

    @property
    def in_variant(self) -> bool:
        """Whether it ends in a variant."""
        return self.source.kind == "VARIANT"

    @cached_property
    def field(self) -> Field:
        """Its values as a column, under a name that no table's column has."""
        name = f"_lakehouse_{(self.column, self.members, self.steps, str(self.type), self.misfits)}"
        return Field(-1, name, VARIANT if self.misfits else self.type)

    def within(self, column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        """Its values in the column, of which it needs only the leaves on its way."""
        if self.source.kind == "BLOB" and self.steps == ("length",):
            return pa.array([value and value.length for value in descriptors(column)], pa.int64())
        for name in self.members:
            column = pc.struct_field(column, column.type.get_field_index(name))
        return extracted(column, self.steps, self.type, misfits=self.misfits) if self.in_variant else column

    def paired(self, fields: Sequence[Field], others: Sequence[Field]) -> "Path | None":
        """The same path among `others`, another version of `fields`. None if they lack it."""
        names, kind = [], self.source
        for name in (self.column, *self.members):
            own = next(field for field in fields if field.name == name)
            if (other := next((field for field in others if field.id == own.id), None)) is None:
                return None
            names.append(other.name)
            fields, others, kind = own.type.fields, other.type.fields, replace(other.type, nullable=True)
        result = self.type if self.in_variant or self.steps else kind
        return replace(self, column=names[0], members=tuple(names[1:]), source=kind, type=result)


def split_path(text: str) -> tuple[list[Step], Type | None, bool]:
    """The steps of text such as `payload.tags[0]::int`, the type that it casts to, and whether it must."""
    steps: list[Step] = []
    at = 0
    while len(text) <= MAX_LENGTH and (found := (_NEXT if steps else _FIRST).match(text, at)):
        how = str(found.lastgroup)
        quote = {"ticked": "`", "single": "'", "double": '"'}.get(how, "")
        steps.append(int(found[how]) if how == "index" else found[how].replace(quote * 2, quote))
        at = found.end()
    if steps and at == len(text):
        return steps, None, False
    if not steps or not (cast := _CAST.fullmatch(text, at)):
        raise InvalidInput(
            f"{text[:200]!r} is no column, and no path of up to {MAX_LENGTH} characters such as "
            f"a.b[0]['c d'] or a.b::bigint: it goes wrong after {text[:at][-40:]!r}."
        )
    return steps, cast_target(cast[2]), not cast[1]


def cast_target(text: str) -> Type:
    """A type that a variant can be cast to. As in Spark, a bare TIMESTAMP is an instant."""
    kind = parse_type("TIMESTAMP_LTZ" if text.strip().upper() == "TIMESTAMP" else text)
    moments = (Type("TIMESTAMP", size=6), Type("TIMESTAMP_LTZ", size=6))
    if kind.nullable and (kind.kind in _TARGETS or kind in (STRING, BYTES, *moments)):
        return kind
    raise InvalidInput(
        f"a variant cannot be cast to {kind}. Use BOOLEAN, a number, STRING, BINARY, DATE, TIMESTAMP or "
        "TIMESTAMP_NTZ, or leave the cast out."
    )


def resolve(fields: Sequence[Field], steps: Sequence[Step], cast: Type | None = None) -> Path:
    """The path of these steps. A variant's keys go by their exact case; the names before them need not.

    An error's message goes on from words such as "the filter names".
    """
    spelled = "".join(f".{step}" if isinstance(step, str) else f"[{step}]" for step in steps)[1:200]
    names: list[str] = []
    kind = Type("ROW", fields=tuple(fields))
    for step in steps:
        if kind.kind == "VARIANT":
            break
        if kind.kind == "BLOB":
            if len(steps) > 2 or cast or step not in _OF_BLOBS:
                raise InvalidInput(f"{spelled!r}, but a BLOB has only a .length and a .reference.")
            return Path(names[0], (), kind, (step,), _OF_BLOBS[str(step)])
        if kind.kind != "ROW" or not isinstance(step, str):
            raise InvalidInput(
                f"{spelled!r}, which is no column: {'.'.join(names)!r} is {kind}. A path goes by name "
                "into a ROW, and by key or index into a VARIANT."
            )
        matches = [f for f in kind.fields if f.name == step] or [
            f for f in kind.fields if f.name.lower() == step.lower()
        ]
        if len(matches) != 1:
            raise InvalidInput(
                f"{spelled!r}, which is no column. {suggest(step, (f.name for f in kind.fields))}"
            )
        names.append(matches[0].name)
        kind = replace(matches[0].type, nullable=True)
    if cast is not None and kind != VARIANT:
        raise InvalidInput(f"{spelled!r}, a {kind}, but only a variant's values are cast. Cast the result.")
    return Path(names[0], tuple(names[1:]), kind, tuple(steps[len(names) :]), cast or kind)


def narrowed(field: Field, paths: Sequence[Path]) -> Field:
    """A column reduced to some paths. It is null where the column is, so it merges as the column would."""
    return replace(field, type=Type("ROW", field.type.nullable, fields=tuple(path.field for path in paths)))
