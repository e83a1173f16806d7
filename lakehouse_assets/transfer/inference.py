"""The columns of a new table, from every value in the files."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.text import cells, columns, numbers
from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.columns import DATES, Spelled, TypedColumn
from lakehouse_assets.text.dates import DateStyle
from lakehouse_assets.transfer.blocks import Block, Warn, located_in
from storage_core.errors import InvalidInput, suggest
from storage_core.format.schema import ROW_KIND
from storage_core.types.datatypes import STRING, VARIANT, Field, Type

_KINDS = {"BOOLEAN": tk.BOOLEAN, **dict.fromkeys(("VARCHAR", *DATES), tk.TEXT)}


def guess_fields(
    blocks: Callable[[], Iterator[Block]], declared: Mapping[str, Type], dates: DateStyle, warn: Warn
) -> tuple[Field, ...]:
    """The columns in the order of their first appearance. `blocks` reads the files from their start."""
    guesses: dict[str, _Guess] = {}
    types = {name.casefold(): kind for name, kind in declared.items()}
    again = True
    while again:
        again = False
        for block in blocks():
            for name, values in block.columns.items():
                guess = guesses.setdefault(name.casefold(), _Guess(name, dates, warn))
                if name.casefold() not in types and name != ROW_KIND:
                    with located_in(block, name):
                        again |= guess.take(block.of(name), name, values)
    for name in declared:
        if name.casefold() not in guesses:
            known = suggest(name, (guess.name for guess in guesses.values()))
            raise InvalidInput(f"--column names {name!r}, which no file has. {known}")
    guesses.pop(ROW_KIND, None)
    return tuple(
        Field(-1, it.name, types[key]) if key in types else it.field() for key, it in guesses.items()
    )


@dataclass
class _Guess:
    name: str
    dates: DateStyle
    warn: Warn
    known: TypedColumn | None = None
    described: Field | None = None
    disguised: bool | None = None  # whether every value looks like one of another type. None before any

    def take(self, block: Block, name: str, values: pa.Array) -> bool:
        """Widen the guess. True if values that were seen earlier must be looked at again."""
        before = self.known
        if block.spelling == "arrow":
            self._typed(block, name, values.type)
            return False
        if block.spelling == "json":
            self._json(values)
        else:
            style = block.numbers or cells.NumberStyle()
            self._widen(cells.respell(name, cells.quoted(values), self.known, style, self.dates))
        if self.disguised is not False and values.null_count < len(values):
            self.disguised = self._is_disguised(block, values)
        # A DOUBLE does not hold every BIGINT, nor does a DECIMAL every DOUBLE.
        kinds = {it.type.kind for it in (before, self.known) if it}
        return kinds in ({"BIGINT", "DOUBLE"}, {"DECIMAL", "DOUBLE"})

    def field(self) -> Field:
        if self.known is None or self.known.weak:
            self.warn(f"Column {self.name!r} has no values, and became a STRING. --column declares a type.")
            return Field(-1, self.name, STRING)
        kind = self.known.type
        if self.disguised and kind == STRING:
            self.warn(
                f"Column {self.name!r} became a STRING, since its numbers are in quotes. "
                "--column declares a type."
            )
        elif self.disguised:
            self.warn(f"Column {self.name!r} became a {kind}, but {cells.DAY_NUMBERS}")
        if kind.kind == "TIMESTAMP" and self.dates.zone:
            kind = replace(kind, kind="TIMESTAMP_LTZ")
        return Field(-1, self.name, kind, self.described.description if self.described else None)

    def _widen(self, spelled: Spelled) -> None:
        self.known = columns.choose(self.name, spelled.tokens, None, spelled.known)
        if spelled.warning:
            self.warn(spelled.warning)

    def _is_disguised(self, block: Block, values: pa.Array) -> bool:
        if block.spelling != "json":
            return cells.are_day_numbers(self.name, values)
        return bool(pc.all(pc.match_substring_regex(values, f'^"{cells.NUMBER[1:-1]}"$')).as_py())

    def _typed(self, block: Block, name: str, arrow: pa.DataType) -> None:
        if pa.types.is_null(arrow):
            return
        field = next((it for it in block.fields if it.name == name), None)
        if field is None:
            raise tk.BadRow(0, f"no column type holds {arrow}. Leave it out with --exclude-columns")
        given = replace(field.type, nullable=True)
        kind = columns.common(self.known.type, given) if self.known else given
        if kind is None:
            raise tk.BadRow(
                0, f"it is {given} here, and not in an earlier file. Declare the column as STRING"
            )
        self.known, self.described = TypedColumn(name, kind), self.described or field

    def _json(self, tokens: pa.Array) -> None:
        kinds = tk.kinds(tokens)
        if (kinds >= tk.OBJECT).any() or (self.known and self.known.type == VARIANT):
            self.known = TypedColumn(self.name, VARIANT)
            return
        if (kinds == tk.NUMBER).any() or (self.known and self.known.type.kind not in _KINDS):
            kinds[tk.mask(pc.is_in(tokens, numbers.NOT_FINITE))] = tk.NUMBER
        if not kinds.any():
            return
        first = int(kinds[(kinds != tk.NOTHING).argmax()])
        usual = _KINDS.get(self.known.type.kind, tk.NUMBER) if self.known and not self.known.weak else first
        if (odd := (kinds != usual) & (kinds != tk.NOTHING)).any():
            tk.refuse(
                tokens,
                odd,
                f"is {tk.KIND_NAMES[kinds[odd.argmax()]]}, but an earlier value is {tk.KIND_NAMES[usual]}. "
                "Mend it, or declare the column as STRING or VARIANT",
            )
        known = None if self.known and self.known.weak else self.known
        if usual == tk.TEXT:
            if dated := cells.as_dates(self.name, tokens, tk.unquoted(tokens), known, self.dates):
                self._widen(dated)
                return
            known = None if known and known.textual else known  # the earlier values were dates
        self._widen(Spelled(tokens, None, known))
