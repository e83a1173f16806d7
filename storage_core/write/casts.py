"""Casting a caller's column to a table's type, only where no value changes."""

import pyarrow as pa
import pyarrow.compute as pc

from storage_core.errors import InvalidInput, suggest
from storage_core.merge.arrays import filled
from storage_core.types.datatypes import (
    BINARIES,
    FLOATS,
    INTEGERS,
    MAX_LENGTH,
    TEXTS,
    TIMESTAMPS,
    Field,
    Type,
    is_any_binary,
    is_any_list,
    is_any_text,
)
from storage_core.types.nested import item_types, with_fields, with_items
from storage_core.write.variants import cast_variants


def cast_column(values: pa.Array, kind: Type, name: str, first_row: int | None = None) -> pa.Array:
    """The same values as `kind`. Nulls inside nested values are checked; the column's own are not."""
    if pa.types.is_dictionary(values.type):
        dictionary = values.dictionary
        plain = dictionary.cast(pa.string()) if dictionary.type == pa.string_view() else dictionary
        values = plain.take(values.indices)
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    if pa.types.is_null(values.type):
        return pa.nulls(len(values), kind.arrow)
    try:
        if kind.kind == "VARIANT":
            return cast_variants(values, name, first_row)
        if kind.nested:
            return _nested(values, kind, name)
        if not _compatible(values.type, kind):
            # Readers of CSV and pandas guess a type for a column that has no value at all.
            return _all_null_or_refused(values, kind, name)
        return _within_length(_scalar(values, kind), kind, name)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InvalidInput(
            f"column {name!r} is {kind}, which cannot hold every {values.type} given ({error}). "
            "Round or cast the values, or widen the column."
        ) from None


def match_names(given: list[str], fields: tuple[Field, ...], inside: str = "") -> dict[str, str]:
    """For each field that is given, the name that it is given under. Letter case need not match."""
    exact = {field.name for field in fields}
    folded = {field.name.lower(): field.name for field in fields}
    matched: dict[str, str] = {}
    for name in given:
        own = name if name in exact else folded.get(name.lower())
        if own is None:
            raise InvalidInput(
                f"there is no column {inside + name!r}. {suggest(name, folded.values())} "
                "To add columns, call `evolve` or `alter` first."
            )
        if own in matched:
            raise InvalidInput(f"column {inside + own!r} is given twice, as {matched[own]!r} and {name!r}.")
        matched[own] = name
    return matched


def require_values(values: pa.Array, name: str, role: str = "is NOT NULL", allowed: int = 0) -> pa.Array:
    """The values, unless more than `allowed` are null."""
    if values.null_count > allowed:
        raise InvalidInput(
            f"column {name!r} {role}, but is null or missing in {values.null_count - allowed} of the rows. "
            "Give them a value, or leave them out."
        )
    return values


def _compatible(given: pa.DataType, kind: Type) -> bool:
    types = pa.types
    if kind.kind in (*INTEGERS, *FLOATS, "DECIMAL"):
        return bool(types.is_integer(given) or types.is_floating(given) or types.is_decimal(given))
    if kind.kind in TIMESTAMPS:
        return bool(types.is_timestamp(given) and (given.tz is None) == (kind.kind == "TIMESTAMP"))
    if kind.kind == "DATE":
        return bool(types.is_date(given) or (types.is_timestamp(given) and given.tz is None))
    if kind.kind in (*TEXTS, *BINARIES, "BLOB"):
        return is_any_text(given) if kind.kind in TEXTS else is_any_binary(given)
    return bool(types.is_time(given) if kind.kind == "TIME" else types.is_boolean(given))


def _all_null_or_refused(values: pa.Array, kind: Type, name: str) -> pa.Array:
    if len(values) and values.null_count == len(values):
        return pa.nulls(len(values), kind.arrow)
    if not len(values) and pa.types.is_floating(values.type):  # pandas' type for an empty list
        return pa.nulls(0, kind.arrow)
    advice = "Cast it first."
    if pa.types.is_timestamp(values.type) and kind.kind in TIMESTAMPS:
        advice = "Convert it to local time and drop the zone." if values.type.tz else "Give it a time zone."
    raise InvalidInput(f"column {name!r} is {kind}, but the data has {values.type}. {advice}")


def _scalar(values: pa.Array, kind: Type) -> pa.Array:
    given, target, types = values.type, kind.arrow, pa.types
    if given == target:
        return values
    if kind.kind == "DECIMAL" and types.is_integer(given):
        values = values.cast(pa.decimal256(20 + kind.scale, kind.scale))
    if kind.kind == "DECIMAL" and types.is_floating(given):
        values = values.cast(pa.string())  # the shortest digits that spell the float, which is what was meant
    if kind.kind in FLOATS and types.is_decimal(given):
        values = values.cast(pa.string())
    result = values.cast(target)
    if kind.kind == "FLOAT" and types.is_floating(given):  # Python has no other float to give, so round
        lost = pc.and_(pc.is_inf(result), pc.is_finite(values))
    elif kind.kind == "DATE" and types.is_timestamp(given):
        lost = pc.not_equal(result.cast(given), values)
    elif kind.kind in FLOATS and types.is_decimal(given):
        lost = pc.not_equal(result.cast(pa.string()).cast(given), values.cast(given))
    else:
        return result
    if pc.any(lost).as_py():
        raise pa.ArrowInvalid(f"{values.filter(lost)[0]} would change")
    return result


def _within_length(values: pa.Array, kind: Type, name: str) -> pa.Array:
    if (kind.kind in TEXTS or kind.kind in BINARIES) and kind.size < MAX_LENGTH:
        longest = pc.max((pc.utf8_length if kind.kind in TEXTS else pc.binary_length)(values)).as_py() or 0
        if longest > kind.size:
            raise InvalidInput(
                f"column {name!r} is {kind}, but a value has length {longest}. Widen the column."
            )
    return values


def _nested(values: pa.Array, kind: Type, name: str) -> pa.Array:
    given = values.type
    if kind.kind == "ROW" and pa.types.is_struct(given):
        return _row(values, kind, name)
    if kind.kind in ("MAP", "MULTISET") and not pa.types.is_map(given):
        # Polars and Python's lists of pairs have no map type.
        if not (
            is_any_list(given) and pa.types.is_struct(given.value_type) and given.value_type.num_fields == 2
        ):
            return _all_null_or_refused(values, kind, name)
    elif kind.kind == "ROW" or (kind.kind in ("ARRAY", "VECTOR") and not is_any_list(given)):
        return _all_null_or_refused(values, kind, name)
    if kind.kind == "VECTOR" and pc.any(pc.not_equal(pc.list_value_length(values), kind.size)).as_py():
        raise InvalidInput(f"column {name!r} is {kind}, but a value has another length.")
    parts = (".element",) if kind.kind in ("ARRAY", "VECTOR") else (".key", ".value")

    def item(items: pa.Array, index: int) -> pa.Array:
        inner = item_types(kind)[index]
        cast = cast_column(items, inner, name + parts[index])
        return (
            cast if inner.nullable and parts[index] != ".key" else require_values(cast, name + parts[index])
        )

    return with_items(values, item, kind)


def _row(values: pa.Array, kind: Type, name: str) -> pa.Array:
    names = [field.name for field in values.type]
    given, children = (
        match_names(names, kind.fields, f"{name}."),
        dict(zip(names, values.flatten(), strict=True)),
    )
    cast = []
    for field in kind.fields:
        child = children[given[field.name]] if field.name in given else pa.nulls(len(values))
        child = cast_column(child, field.type, f"{name}.{field.name}")
        if not field.type.nullable:
            child = filled(
                require_values(child, f"{name}.{field.name}", allowed=values.null_count), field.type
            )
        cast.append(child)
    return with_fields(values, cast, kind)
