"""The protocol's schema changes. Those of one request apply in their order, and make one schema or none."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

import msgspec

from storage_core.catalog.server.calls import Answer, Call, Message
from storage_core.catalog.server.definitions import Nested, is_for_engines, type_of, with_options
from storage_core.catalog.server.replies import concerning
from storage_core.errors import AlreadyExists, InvalidInput, NotFound, Unsupported, suggest
from storage_core.format.schema import TableSchema
from storage_core.history.alter import Alteration, altered, publish_schema
from storage_core.history.view import View
from storage_core.types.datatypes import Field

_Path = Annotated[list[str], msgspec.Meta(min_length=1)]


class _Move(Message, frozen=True):
    field_name: str
    type: Literal["FIRST", "AFTER", "BEFORE", "LAST"]
    reference_field_name: str | None = None


class _Change(Message, frozen=True, tag_field="action", tag=lambda name: name[1].lower() + name[2:]):
    pass


class _SetOption(_Change, frozen=True):
    key: str
    value: str


class _RemoveOption(_Change, frozen=True):
    key: str


class _UpdateComment(_Change, frozen=True):
    comment: str | None = None


class _OfColumn(_Change, frozen=True):
    field_names: _Path


class _AddColumn(_OfColumn, frozen=True):
    data_type: str | Nested
    comment: str | None = None
    move: _Move | None = None


class _RenameColumn(_OfColumn, frozen=True):
    new_name: str


class _DropColumn(_OfColumn, frozen=True):
    pass


class _UpdateColumnComment(_OfColumn, frozen=True):
    new_comment: str | None = None


class _UpdateColumnType(_OfColumn, frozen=True):
    new_data_type: str | Nested
    keep_nullability: bool = False


class _UpdateColumnNullability(_OfColumn, frozen=True):
    new_nullability: bool


class _UpdateColumnPosition(_Change, frozen=True):
    move: _Move


class _UpdateColumnDefaultValue(_Change, frozen=True):
    pass


class _DropPrimaryKey(_Change, frozen=True):
    pass


class _Alter(Message, frozen=True):
    changes: Annotated[
        list[
            _SetOption
            | _RemoveOption
            | _UpdateComment
            | _AddColumn
            | _RenameColumn
            | _DropColumn
            | _UpdateColumnComment
            | _UpdateColumnType
            | _UpdateColumnNullability
            | _UpdateColumnPosition
            | _UpdateColumnDefaultValue
            | _DropPrimaryKey
        ],
        msgspec.Meta(max_length=1000),
    ]


def alter_table(call: Call) -> Answer:
    history, request = call.history(), call.body(_Alter)

    def build(view: View) -> TableSchema:
        for change in request.changes:
            view = replace(view, schema=_after(view, change))
        return view.schema

    publish_schema(history, build)
    return {}


def _after(view: View, change: _Change) -> TableSchema:
    schema, options = view.schema, view.schema.options.raw
    match change:
        case _SetOption(key, value) if is_for_engines(key):
            return with_options(schema, options | {key: value})
        case _SetOption(key, value):
            return altered(view, Alteration(options={key: value}))
        case _RemoveOption(key) if key.startswith("data-file.path") and key in options:
            raise InvalidInput(f"option {key!r} says where the stored files lie, so it cannot be removed.")
        case _RemoveOption(key):
            return altered(view, Alteration(options={key: None})) if key in options else schema
        case _UpdateComment(comment):
            return replace(schema, comment=comment)
        case _UpdateColumnPosition(move):
            return _moved(view, [], move)
        case _AddColumn():
            return _added(view, change)
        case _OfColumn(names):
            if isinstance(change, _RenameColumn):
                _check_free(schema, names[:-1], change.new_name)
            return altered(view, _of_column(change, _dotted(schema, names), _field(schema, names)))
    raise Unsupported("a column's default and a table's primary key cannot change. Copy it to a new table.")


def _added(view: View, change: _AddColumn) -> TableSchema:
    *parent, name = change.field_names
    _check_free(view.schema, parent, name)
    if "." in name:
        raise InvalidInput(f"cannot add {name!r}: the name of an added column holds no dot.")
    field = Field(-1, name, type_of(change.data_type, len(parent)), change.comment)
    schema = altered(view, Alteration(add={_dotted(view.schema, change.field_names): field}))
    return _moved(replace(view, schema=schema), parent, change.move) if change.move else schema


def _of_column(change: _OfColumn, path: str, field: Field) -> Alteration:
    match change:
        case _RenameColumn():
            return Alteration(rename={path: change.new_name})
        case _UpdateColumnComment():
            return Alteration(comments={path: change.new_comment or ""})
        case _UpdateColumnType():
            kind = type_of(change.new_data_type)
            kind = replace(kind, nullable=field.type.nullable) if change.keep_nullability else kind
        case _UpdateColumnNullability():
            kind = replace(field.type, nullable=change.new_nullability)
        case _:
            return Alteration(drop=[path])
    return Alteration(widen={} if kind == field.type else {path: replace(field, type=kind)})


def _moved(view: View, parent: Sequence[str], move: _Move) -> TableSchema:
    schema, name = view.schema, move.field_name
    _field(schema, [*parent, name])
    others = [field.name for field in _children(schema, parent) if field.name != name]
    at = 0 if move.type == "FIRST" else len(others)
    if move.type in ("AFTER", "BEFORE"):
        if (beside := _field(schema, [*parent, move.reference_field_name or ""]).name) == name:
            raise InvalidInput(f"column {name!r} cannot go beside itself.")
        at = others.index(beside) + (move.type == "AFTER")
    return altered(view, Alteration(order=[_dotted(schema, [*parent, n]) for n in (*others[:at], name)]))


def _field(schema: TableSchema, names: Sequence[str]) -> Field:
    found, siblings = None, schema.fields
    for name in names:
        if (found := next((field for field in siblings if field.name == name), None)) is None:
            with concerning("COLUMN", ".".join(names)):
                raise NotFound(f"there is no column {name!r}. {suggest(name, (f.name for f in siblings))}")
        siblings = _inside(found)
    assert found is not None
    return found


def _inside(field: Field) -> tuple[Field, ...]:
    kind = field.type
    step = "value" if kind.kind == "MAP" else "element"
    return (Field(-1, step, kind.items[-1]),) if kind.items else kind.fields


def _children(schema: TableSchema, parent: Sequence[str]) -> tuple[Field, ...]:
    return _inside(_field(schema, parent)) if parent else schema.fields


def _check_free(schema: TableSchema, parent: Sequence[str], name: str) -> None:
    if any(field.name == name for field in _children(schema, parent)):
        with concerning("COLUMN", ".".join([*parent, name])):
            raise AlreadyExists(f"column {name!r} already exists.")


def _dotted(schema: TableSchema, names: Sequence[str]) -> str:
    """A path as `Alteration` takes it, where a name that holds dots goes before a nested field."""
    for depth in range(len(names) - 1):
        rest = ".".join(names[depth:])
        siblings = (field.name for field in _children(schema, names[:depth]) if field.name != names[depth])
        if twin := next((name for name in siblings if f"{rest}.".startswith(f"{name}.")), None):
            raise InvalidInput(f"the path {rest!r} could also mean the column {twin!r}. Rename that first.")
    return ".".join(names)
