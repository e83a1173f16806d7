"""The columns of a new table, from every value in the files."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.cdc.envelopes import csv
from lakehouse_assets.text import cells as texts
from lakehouse_assets.text import columns, numbers
from lakehouse_assets.text import tokens as tk
from lakehouse_assets.transfer import moments
from lakehouse_assets.transfer.blocks import Block, Warn, located_in
from lakehouse_assets.transfer.casts import given_texts
from storage_core.errors import InvalidInput, suggest
from storage_core.format.schema import ROW_KIND
from storage_core.types.datatypes import STRING, VARIANT, Field, Type

_KINDS = {"BOOLEAN": tk.BOOLEAN, "VARCHAR": tk.TEXT}
_STYLES = {
    "DATE": f"^{moments.DAY}$",
    "TIMESTAMP": f"^{moments.DAY}{moments.CLOCK}$",
    "TIMESTAMP_LTZ": f"^{moments.DAY}{moments.CLOCK}{moments.ZONE}$",
}


def guess_fields(
    blocks: Callable[[], Iterator[Block]], declared: Mapping[str, Type], dates: moments.Moments, warn: Warn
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
    dates: moments.Moments
    warn: Warn
    known: columns.TypedColumn | None = None
    described: Field | None = None
    styles: set[str] | None = dataclasses.field(
        default_factory=set
    )  # of its dates. None once any value is no date
    digits: int = 6
    foreign: str | None = None  # the first date in another style, and its place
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
            spelled = texts.respell(name, texts.quoted(values), self.known, block.figures or texts.Figures())
            self.known = columns.choose(name, spelled.tokens, None, spelled.known)
            if spelled.warning:
                self.warn(spelled.warning)
        if self.known and self.known.type != STRING:
            self.styles = None
        elif self.styles is not None and values.null_count < len(values):
            self._dated(given_texts(values) if block.spelling == "text" else tk.unquoted(values), block)
        if self.disguised is not False and values.null_count < len(values):
            self.disguised = self._is_disguised(block, values)
        # A DOUBLE does not hold every BIGINT, nor does a DECIMAL every DOUBLE.
        kinds = {it.type.kind for it in (before, self.known) if it}
        return kinds in ({"BIGINT", "DOUBLE"}, {"DECIMAL", "DOUBLE"})

    def field(self) -> Field:
        if self.known is None or self.known.weak:
            self.warn(f"Column {self.name!r} has no values, and became a STRING. --column declares a type.")
            return Field(-1, self.name, STRING)
        if self.styles is not None and self.foreign:
            raise InvalidInput(
                f"{self.foreign} is a date, but not in ISO 8601. {moments.ADVICE}, or keep it as text with "
                f"--column {self.name}=STRING."
            )
        kind = self.known.type
        if self.disguised and kind == STRING:
            self.warn(
                f"Column {self.name!r} became a STRING, since its numbers are in quotes. "
                "--column declares a type."
            )
        elif self.disguised:
            self.warn(f"Column {self.name!r} became a {kind}, but {csv.DAY_NUMBERS}")
        if self.styles == {"DATE"}:
            kind = Type("DATE")
        elif self.styles in ({"TIMESTAMP"}, {"DATE", "TIMESTAMP"}, {"TIMESTAMP_LTZ"}):
            kind = Type(max(self.styles or ()), size=self.digits)
        elif self.styles and self.dates.zone:
            kind = Type("TIMESTAMP_LTZ", size=self.digits)
        elif self.styles:
            self.warn(f"Column {self.name!r} became a STRING, since only some of its times have a zone.")
        if kind.kind == "TIMESTAMP" and self.dates.zone:
            kind = replace(kind, kind="TIMESTAMP_LTZ")
        return Field(-1, self.name, kind, self.described.description if self.described else None)

    def _is_disguised(self, block: Block, values: pa.Array) -> bool:
        if block.spelling != "json":
            return csv.are_day_numbers(self.name, values)
        return bool(pc.all(pc.match_substring_regex(values, f'^"{texts.NUMBER[1:-1]}"$')).as_py())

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
        self.known, self.described, self.styles = (
            columns.TypedColumn(name, kind),
            self.described or field,
            None,
        )

    def _json(self, tokens: pa.Array) -> None:
        kinds = tk.kinds(tokens)
        if (kinds >= tk.OBJECT).any() or (self.known and self.known.type == VARIANT):
            self.known = columns.TypedColumn(self.name, VARIANT)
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
        self.known = columns.choose(
            self.name, tokens, None, None if self.known and self.known.weak else self.known
        )

    def _dated(self, cells: pa.Array, block: Block) -> None:
        # Most text is no date, which its first value shows.
        for some in (cells.drop_null()[:1], cells):
            spelled = self.dates.in_iso(some)
            if not pc.all(pc.match_substring_regex(spelled, moments.ANY_STYLE), min_count=0).as_py():
                self.styles = None
                return
        left = tk.mask(spelled.is_valid())
        for style, pattern in _STYLES.items():
            if left.any() and (fits := tk.mask(pc.match_substring_regex(spelled, pattern))).any():
                self.styles, left = {*(self.styles or ()), style}, left & ~fits
        if pc.any(pc.match_substring_regex(spelled, r"\.\d{6}0*[1-9]")).as_py():
            self.digits = 9
        if left.any() and self.foreign is None:
            row = int(left.argmax())
            self.foreign = f"{block.place(row)}: column {self.name!r}: {tk.shown(cells, row)!r}"
