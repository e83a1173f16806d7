"""The option `variant.shreddingSchema`: a ROW with a field for each column, which is that column's shape."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from storage_core.errors import InvalidInput, LakehouseError, suggest
from storage_core.format.options import Options
from storage_core.format.schema import TableSchema, parse_type_json, type_json
from storage_core.types.datatypes import FLOATS, INTEGERS, STRING, Field, Type, numbered
from storage_core.types.parser import parse_columns
from storage_core.variant_codec.shapes import MAX_STEPS, can_name_a_column

KEY = Options.shredding_schema.key
# Those that Paimon's readers take.
_LEAVES = ("BOOLEAN", *INTEGERS, *FLOATS, "DECIMAL", "VARIANT")


def parse_shapes(text: str) -> tuple[Field, ...]:
    """The fields of Paimon's JSON, or of SQL such as `payload ROW<id BIGINT>`."""
    try:
        if not text.lstrip().startswith("{"):
            return parse_columns(text)
        row = parse_type_json(json.loads(text, object_hook=_with_id))
    except LakehouseError as error:
        raise InvalidInput(f"option {KEY!r}: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        row = None
    if row is None or row.kind != "ROW":
        raise InvalidInput(
            f"option {KEY!r} is neither Paimon's JSON of a ROW nor like 'payload ROW<id BIGINT>'."
        )
    return row.fields


def spell_shapes(fields: Sequence[Field]) -> str:
    """The JSON, which is all that Paimon's writers read."""
    ids = count()
    return json.dumps(type_json(Type("ROW", fields=tuple(numbered(field, ids.__next__) for field in fields))))


def shapes_of(schema: TableSchema) -> dict[str, Type]:
    """The shape of each column that the option names."""
    text = schema.options.shredding_schema
    return {field.name: _checked(field.type, field.name, 0) for field in parse_shapes(text)} if text else {}


def check_shapes(schema: TableSchema) -> None:
    """Refuse an option that names anything but VARIANT columns."""
    variants = [field.name for field in schema.fields if field.type.kind == "VARIANT"]
    for name in shapes_of(schema):
        if name not in variants:
            raise InvalidInput(
                f"option {KEY!r} names {name!r}, which is no VARIANT column. {suggest(name, variants)}"
            )


def shapes_after(text: str, old: str, new: str | None) -> str:
    """The option once a column has been renamed, or dropped if `new` is None. Empty if nothing is left."""
    fields = parse_shapes(text)
    if all(field.name != old for field in fields):
        return text
    kept = [replace(f, name=new or "") if f.name == old else f for f in fields if f.name != old or new]
    return spell_shapes(kept) if kept else ""


def _with_id(document: dict[str, Any]) -> dict[str, Any]:
    return {"id": -1} | document


def _checked(shape: Type, place: str, depth: int) -> Type:
    names = [field.name for field in shape.fields]
    if depth > MAX_STEPS:
        problem = f"is more than {MAX_STEPS} deep"
    elif shape.kind == "VARCHAR":
        return STRING
    elif shape.kind not in (*_LEAVES, "ROW", "ARRAY"):
        problem = f"is {shape}; use BOOLEAN, a number, STRING, VARIANT, ROW or ARRAY"
    elif shape.kind == "ROW" and not (
        0 < len(set(names)) == len(names) and all(map(can_name_a_column, names))
    ):
        problem = "needs keys that differ, are not blank, and have up to 256 printable characters"
    else:
        fields = (Field(-1, f.name, _checked(f.type, f"{place}.{f.name}", depth + 1)) for f in shape.fields)
        items = (_checked(item, f"{place}[]", depth + 1) for item in shape.items)
        return replace(shape, nullable=True, fields=tuple(fields), items=tuple(items))
    raise InvalidInput(f"option {KEY!r}: {place} {problem}.")
