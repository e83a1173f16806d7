"""The kinds of data frame that users' functions take and return."""

import typing
from typing import Any, Literal

import pyarrow as pa

from storage_core import InvalidInput

Kind = Literal["spark", "arrow", "pandas", "polars", "lazy polars", "table"]

KINDS = "a Spark DataFrame, a pyarrow.Table, or a pandas or Polars DataFrame"

# By package and class name, so that no library is imported just to be asked about.
_CLASSES: dict[tuple[str, str], Kind] = {
    ("pyspark", "DataFrame"): "spark",
    ("pyarrow", "Table"): "arrow",
    ("pandas", "DataFrame"): "pandas",
    ("polars", "DataFrame"): "polars",
    ("polars", "LazyFrame"): "lazy polars",
}


def kind_of(annotation: Any) -> Kind | None:
    """The kind that a class or a type annotation names, if any."""
    for base in getattr(typing.get_origin(annotation) or annotation, "__mro__", ()):
        if kind := _CLASSES.get((base.__module__.partition(".")[0], base.__name__)):
            return kind
    return None


def is_spark(value: object) -> bool:
    return kind_of(type(value)) == "spark"


def from_arrow(rows: pa.Table, kind: Kind) -> Any:
    """Rows as any kind but Spark's."""
    if kind == "arrow":
        return rows
    if kind == "pandas":
        import pandas as pd

        # NumPy would turn a column of integers with a null into floats, which round large ones.
        exact = {
            getattr(pa, f"int{bits}")(): pd.api.types.pandas_dtype(f"Int{bits}") for bits in (8, 16, 32, 64)
        }
        return rows.to_pandas(types_mapper=exact.get)
    import polars as pl

    return pl.DataFrame(rows).lazy() if kind == "lazy polars" else pl.DataFrame(rows)


def to_arrow(owner: str, value: Any) -> pa.Table:
    """Any kind but Spark's as an Arrow table."""
    kind = kind_of(type(value))
    if kind is None and not isinstance(value, pa.RecordBatch | pa.RecordBatchReader):
        raise InvalidInput(f"{owner}: the function returned {type(value).__name__}, but must return {KINDS}.")
    if kind == "lazy polars":
        value = value.collect()
    try:
        if kind == "pandas":
            # A named index, as a groupby leaves, holds columns.
            named = [name for name in value.index.names if name is not None]
            return pa.Table.from_pandas(value.reset_index(named) if named else value, preserve_index=False)
        if kind in ("polars", "lazy polars"):
            return value.to_arrow()
        return value if kind == "arrow" else pa.table(value)
    except (pa.ArrowInvalid, pa.ArrowTypeError, ValueError) as error:
        why = "; ".join(map(str, error.args))
        raise InvalidInput(f"{owner}: the result cannot be read as columns of one type each: {why}") from None
