"""The expression of a computed column: columns, text, whole numbers, casts and `functions`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from storage_core.errors import InvalidInput
from storage_core.expr.functions import Function, values_of
from storage_core.expr.predicate import Column, Constant, Operand
from storage_core.expr.sql_text import identifier

MAX_LENGTH = 4096
MAX_NESTING = 16

# Functions without arguments, whose values the caller supplies for each row.
TIME = "source_time"
ORIGIN = ("source_database", "source_schema", "source_table")


@dataclass(frozen=True, init=False, repr=False)
class Expression:
    """A parsed expression, with the `columns` and the `source_*` functions that it uses. It is picklable."""

    text: str
    columns: tuple[str, ...]
    metadata: tuple[str, ...]
    _root: Operand

    def __init__(self, text: str) -> None:
        if not isinstance(text, str) or not text.strip() or len(text) > MAX_LENGTH:
            raise InvalidInput(f"give SQL of up to {MAX_LENGTH:,} characters, such as 'to_date(created_at)'.")
        root, columns, metadata = _parse(text)
        vars(self).update(text=text, columns=columns, metadata=metadata, _root=root)
        self.evaluate(dict.fromkeys(columns, pa.nulls(0)), dict.fromkeys(metadata, pa.nulls(0)), 0)

    def __repr__(self) -> str:
        return repr(self.text)

    @property
    def timed(self) -> bool:
        """Whether the value depends on when the change was made."""
        return TIME in self.metadata

    def evaluate(
        self, columns: Mapping[str, pa.Array], metadata: Mapping[str, pa.Array], count: int
    ) -> pa.Array:
        """The values. One that cannot be computed raises `pyarrow.ArrowInvalid`."""
        # Columns go by their quoted names, so that none is taken for metadata.
        inputs = {identifier(name): values for name, values in columns.items()} | dict(metadata)
        return values_of(self._root, pa.table(inputs or {"": pa.nulls(count)}))


def _parse(text: str) -> tuple[Operand, tuple[str, ...], tuple[str, ...]]:
    from sqlglot import errors, exp  # slow to import

    from storage_core.expr import syntax

    columns: dict[str, None] = {}
    metadata: dict[str, None] = {}

    def operand(node: Any, depth: int) -> Operand:
        if depth > MAX_NESTING:
            raise RecursionError
        match node:
            case exp.Paren():
                return operand(node.this, depth + 1)
            case exp.Column() if not node.table:
                columns[node.name] = None
                return Column(identifier(node.name))
            case exp.Anonymous() if node.name in (*ORIGIN, TIME) and not node.expressions:
                metadata[node.name] = None
                return Column(node.name)
            case exp.Literal() if node.is_string:
                return Constant(pa.scalar(str(node.this)))
            case exp.Cast():
                return Function("cast", (operand(node.this, depth + 1), node.to.sql("spark")))
        if (number := syntax.whole_number(node)) is not None:
            return Constant(pa.scalar(number))
        if function := syntax.call(node, lambda argument: operand(argument, depth + 1)):
            return function
        raise InvalidInput(
            f"{node.sql('spark')} is not supported. Use columns, text, whole numbers, CAST, ||, DIV and the "
            "listed functions, or derive another table from this one."
        )

    try:
        trees = syntax.parse(text, {*syntax.NAMED, *ORIGIN, TIME}, MAX_NESTING, only=True)
        if len(trees) != 1:
            raise InvalidInput(f"{text!r} must be one expression.")
        return operand(trees[0], 0), tuple(columns), tuple(metadata)
    except errors.SqlglotError:
        raise InvalidInput(f"{text!r} is not valid SQL.") from None
    except RecursionError:
        raise InvalidInput(f"an expression may nest at most {MAX_NESTING} deep.") from None
