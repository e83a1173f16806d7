"""Choosing a table's merge engine, and refusing merge options that are wrong or would do nothing."""

from collections.abc import Iterator
from typing import Any

from storage_core.errors import InvalidInput, suggest
from storage_core.format.options import Option, Options, Setting
from storage_core.format.schema import TableSchema
from storage_core.merge.aggregation import Aggregation, Folding
from storage_core.merge.arithmetic import Arithmetic
from storage_core.merge.engine import Deduplicate, Engine, FirstRow
from storage_core.merge.functions import FUNCTIONS, function_named
from storage_core.merge.partial import PartialUpdate
from storage_core.merge.steps import Aggregate
from storage_core.types.datatypes import TEXTS, Field

_FOLDING = ("partial-update", "aggregation")
_ANY = ("deduplicate", "first-row", *_FOLDING)
_OF_AN_AGGREGATE: tuple[Setting[Any], ...] = (
    Options.aggregate_function,
    Options.ignore_retract,
    Options.distinct,
    Options.list_delimiter,
    Options.nested_key,
    Options.nested_sequence,
    Options.nested_null_keys,
    Options.count_limit,
    Options.ts_field,
)
# The engines that read each option.
_READERS: dict[str, tuple[str, ...]] = {
    Options.merge_engine.key: _ANY,
    Options.sequence_field.key: _ANY,
    Options.sequence_order.key: _ANY,
    Options.partial_remove_on_delete.key: ("partial-update",),
    Options.partial_remove_on_group.key: ("partial-update",),
    Options.sequence_group.key: ("partial-update",),
    Options.aggregation_remove_on_delete.key: ("aggregation",),
    Options.default_aggregate.key: _FOLDING,
    **{setting.key: _FOLDING for setting in _OF_AN_AGGREGATE},
}


def engine_for(schema: TableSchema) -> Engine:
    """The engine of a primary-key table. Raises if the table's merge options are wrong or unsupported."""
    _check_ordering(schema)
    match schema.options.merge_engine:
        case "first-row":
            _check_first_row(schema.options)
            return FirstRow()
        case "partial-update":
            return PartialUpdate(schema)
        case "aggregation":
            return Aggregation(schema)
    return Deduplicate()


def arithmetic_of(engine: Engine | Folding) -> list[Arithmetic]:
    """Its sums and products."""
    aggregates = engine.aggregates.values() if isinstance(engine, Folding) else ()
    return [aggregate for aggregate in aggregates if isinstance(aggregate, Arithmetic)]


def keeps_whole_rows(schema: TableSchema) -> bool:
    """Whether each of the table's rows is one of its stored records."""
    return schema.options.merge_engine not in _FOLDING


def check_merge_options(schema: TableSchema) -> None:
    """Refuse, in a new or altered table with or without a key, the merge options that would do nothing."""
    options = schema.options
    aggregates = _configurable(engine_for(schema)) if schema.primary_key else {}
    for key, setting, column in _merge_options(options):
        readers = _READERS[setting.key]
        if not schema.primary_key:
            raise _idle(key, "without a primary key")
        if options.merge_engine not in readers:
            raise _idle(key, f"unless 'merge-engine' is {' or '.join(readers)}")
        if setting in _OF_AN_AGGREGATE:
            _column(schema, column, key)
            _check_read_by(aggregates.get(column), key, setting)
    if options.default_aggregate is not None:
        function_named(options.default_aggregate, f"option {Options.default_aggregate.key!r}")
    if options.sequence_order == "descending" and not options.sequence_field:
        raise _idle(Options.sequence_order.key, "without 'sequence.field'")
    if options.aggregation_remove_on_delete and options.ignore_delete:
        raise _idle(Options.aggregation_remove_on_delete.key, "while 'ignore-delete' discards every -D row")


def _merge_options(options: Options) -> Iterator[tuple[str, Setting[Any], str]]:
    """The key, declaration and column of each merge option that is set to something but its default."""
    for key, value in options.raw.items():
        setting, column = Options.find(key) or (None, "")
        if setting is None or setting.key not in _READERS:
            continue
        if not isinstance(setting, Option) or setting.parsed(key, value) != setting.parse(setting.default):
            yield key, setting, column


def _configurable(engine: Engine) -> dict[str, Aggregate]:
    """The aggregates that were built from their column's options."""
    if isinstance(engine, PartialUpdate):
        chosen = [*engine.ungrouped, *(name for group in engine.groups for name in group.aggregated)]
        return {name: engine.aggregates[name] for name in chosen}
    return engine.aggregates if isinstance(engine, Aggregation) else {}


def _check_read_by(aggregate: Aggregate | None, key: str, setting: Setting[Any]) -> None:
    if aggregate is None:
        raise _idle(key, "on a column that is not aggregated, such as a key or a group's sequence")
    if setting is Options.aggregate_function:
        return
    if setting is Options.ignore_retract:
        if not aggregate.ignores_retractions:
            raise _idle(key, "outside a sequence group, where retractions change nothing")
        return
    word = key.rpartition(".")[2]
    if word not in aggregate.settings:
        users = " or ".join(name for name, function in FUNCTIONS.items() if word in function.settings)
        raise _idle(key, f"with the aggregate {aggregate.name}; it belongs to {users}")


def _idle(key: str, circumstance: str) -> InvalidInput:
    return InvalidInput(f"option {key!r} has no effect {circumstance}. Remove it.")


def _column(schema: TableSchema, name: str, key: str) -> Field:
    if name not in schema.by_name:
        raise InvalidInput(f"option {key!r}: there is no column {name!r}. {suggest(name, schema.by_name)}")
    return schema.by_name[name]


def _check_ordering(schema: TableSchema) -> None:
    options, key = schema.options, Options.sequence_field.key
    for name in options.sequence_field:
        kind = _column(schema, name, key).type
        if not kind.ordered:
            raise InvalidInput(f"option {key!r}: column {name!r} is {kind}, whose values have no order.")
        if options.sequence_field.count(name) > 1:
            raise InvalidInput(f"option {key!r} names {name!r} twice.")
        if Options.aggregate_function.given(options, name) is not None:
            raise InvalidInput(f"column {name!r} is in {key!r}, so it cannot have an aggregate.")
    if options.sequence_field and schema.bucket_mode == "cross-partition":
        raise InvalidInput(
            f"option {key!r} cannot order rows across partitions. Put the partition columns in the key."
        )
    if (name_of_kind := options.rowkind_field) is not None:
        kind = _column(schema, name_of_kind, Options.rowkind_field.key).type
        if kind.kind not in TEXTS:
            raise InvalidInput(
                f"option 'rowkind.field': column {name_of_kind!r} is {kind}, but must be text."
            )


def _check_first_row(options: Options) -> None:
    for key, given, reason in (
        ("sequence.field", options.sequence_field, "the first row written wins"),
        ("deletion-vectors.enabled", options.deletion_vectors, "no row is ever superseded"),
        (
            "changelog-producer",
            options.changelog_producer not in ("none", "lookup"),
            "only 'lookup' can tell which rows are new",
        ),
    ):
        if given:
            raise InvalidInput(f"option {key!r} does not go with the first-row engine: {reason}.")
