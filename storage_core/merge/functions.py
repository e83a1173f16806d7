"""Paimon's aggregate functions by name."""

from storage_core.errors import InvalidInput, Unsupported, suggest
from storage_core.format.options import Options
from storage_core.merge.arithmetic import Product, Sum
from storage_core.merge.gathers import Collect, MergeMap, MergeMapByTime, NestedPartialUpdate, NestedUpdate
from storage_core.merge.picks import Extreme, FirstNonNull, FirstValue, LastNonNull, LastValue
from storage_core.merge.steps import Aggregate
from storage_core.merge.stepwise import Bitmap32, ListAgg
from storage_core.types.datatypes import Field

LAST_VALUE = "last_value"
LAST_NON_NULL = "last_non_null_value"

FUNCTIONS: dict[str, type[Aggregate]] = {
    "sum": Sum,
    "product": Product,
    "max": Extreme,
    "min": Extreme,
    "bool_and": Extreme,
    "bool_or": Extreme,
    LAST_VALUE: LastValue,
    LAST_NON_NULL: LastNonNull,
    "first_value": FirstValue,
    "first_non_null_value": FirstNonNull,
    "listagg": ListAgg,
    "collect": Collect,
    "merge_map": MergeMap,
    "merge_map_with_keytime": MergeMapByTime,
    "nested_update": NestedUpdate,
    "nested_partial_update": NestedPartialUpdate,
    "rbm32": Bitmap32,
    "first_not_null_value": FirstNonNull,
}

# Their values are the serialized objects of Java libraries.
_UNSUPPORTED = ("hll_sketch", "theta_sketch", "rbm64")


def chosen_function(options: Options, column: str) -> str | None:
    """The function that the options give a column, if any."""
    own = Options.aggregate_function.given(options, column)
    return options.default_aggregate if own is None else own


def function_named(name: str, place: str) -> type[Aggregate]:
    """A function, or an error that begins with `place`."""
    if name in _UNSUPPORTED:
        raise Unsupported(
            f"{place}: the aggregate {name} is not supported. To count distinct values, use rbm32 or "
            "collect with 'distinct'."
        )
    if name not in FUNCTIONS:
        raise InvalidInput(f"{place}: there is no aggregate {name!r}. {suggest(name, FUNCTIONS)}")
    return FUNCTIONS[name]


def aggregate_for(name: str, field: Field, options: Options) -> Aggregate:
    """A function, set up for one column."""
    return function_named(name, f"column {field.name!r}")(name, field, options)
