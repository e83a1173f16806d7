"""Cells: values that arrive as text whatever their type, as in CSV, a folder's name or a message's key.

This is the one place that guesses a column's type from them.
"""

import re
from dataclasses import dataclass, replace

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.columns import BIGINT, DATES, Spelled, TypedColumn, widest_date
from lakehouse_assets.text.dates import DateStyle
from storage_core.types.datatypes import FLOATS, INTEGERS, STRING, TEXTS, Type

NUMBER = r"^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$"
DAY_NUMBERS = "may hold a spreadsheet's day numbers. If so, format it as dates there, and save it again."

_BOOLEAN = Type("BOOLEAN")
_NUMERIC = (*INTEGERS, *FLOATS, "DECIMAL")
_SPACES = " \t\xa0\u202f"
# In a column that is not text, these can mean nothing else.
_MISSING = pa.array(["", "null", "none", "na", "n/a", "#n/a", "\\n"])
_NOT_FINITE = {"nan": '"NaN"', "inf": '"Infinity"', "infinity": '"Infinity"'}
_NOT_FINITE |= {"-inf": '"-Infinity"', "-infinity": '"-Infinity"'}
_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1"), "true")
_TRUTHS |= dict.fromkeys(("false", "f", "no", "n", "0"), "false")
_GROUPED = "^[-+]?(\\d{1,3}([ ,.'\u2019\xa0\u202f]\\d{3})+([.,]\\d+)?|\\d+,\\d+([eE][-+]?\\d+)?)$"
_DRESSED = r"^[-+(\x{2212}]?(\p{Sc} ?)?[-\x{2212}]?\p{Nd}[\p{Nd}.,\x{ff0e}]*( ?(\p{Sc}|%))?[-)]?$"
_SPREADSHEET = r"^(#[a-z/0]+[!?]|(grand |sub)?totals?:?|sum)$"
_STYLE = (
    "Say how numbers are written, with the source options csv.decimal and csv.thousands, "
    "or declare the column as STRING"
)


@dataclass(frozen=True)
class NumberStyle:
    """How numbers are written."""

    decimal: str = "."
    thousands: str = ""
    doubtful: bool = False  # nobody has said, and the file is of a kind that often has a decimal comma

    def plain(self, texts: pa.Array) -> pa.Array:
        """Numbers with a point and no groups. What is no number in this style stays none."""
        if (self.decimal, self.thousands) == (".", ""):
            return texts
        group = {" ": "[ \xa0\u202f]", "'": "['\u2019]"}.get(self.thousands) or re.escape(self.thousands)
        whole = rf"(\d*|\d{{1,3}}({group}\d{{3}})+)" if group else r"\d*"
        valid = pc.match_substring_regex(texts, rf"^[-+]?{whole}([{self.decimal}]\d+)?([eE][-+]?\d+)?$")
        bare = pc.replace_substring_regex(texts, group, "") if group else texts
        return pc.if_else(valid, pc.replace_substring(bare, self.decimal, "."), "?")


def quoted(texts: pa.Array) -> pa.Array:
    """String tokens for some texts. Only what `tokens.unquoted` would misread is escaped."""
    tokens = pc.binary_join_element_wise('"', texts, '"', "")
    if not tk.may_hold(texts, [b"\\"]):
        return tokens
    escaped = tk.mask(pc.match_substring(texts, "\\"))
    if not escaped.any():
        return tokens
    return pc.replace_with_mask(tokens, escaped, tk.from_raw(texts.filter(escaped).to_pylist()))


def respell(
    name: str, tokens: pa.Array, known: TypedColumn | None, style: NumberStyle, dates: DateStyle | None = None
) -> Spelled:
    """String tokens as those of the column's type.

    Without one they are numbers, booleans or, given `dates`, dates, if all of them are.
    """
    if tokens.null_count == len(tokens) or (known and known.type.kind in TEXTS and not known.weak):
        return Spelled(tokens, None, known)
    texts = pc.utf8_trim(tk.unquoted(tokens), _SPACES)
    folded = pc.ascii_lower(texts)
    present = ~tk.mask(pc.is_in(folded, _MISSING))
    texts, folded, given = (tk.only(it, present) for it in (texts, folded, tokens))
    if known and known.state != "guess":
        return Spelled(_converted(given, texts, folded, known, style, dates), None, known)
    if texts.null_count == len(texts):
        if known and not known.weak:
            return Spelled(given, None, known)
        return Spelled(tokens, None, known or TypedColumn(name, STRING, textual=True, weak=True))
    # 20250131 is a number, even if a format reads it.
    is_number = re.match(NUMBER, texts.drop_null()[0].as_py())
    if dates and not is_number and (dated := as_dates(name, tokens, texts, known, dates)):
        return dated
    kind, values, warning = _guessed(given, texts, folded, style)
    if known is None or known.weak:
        known = TypedColumn(known.name if known else name, kind, textual=True)
    elif not known.textual:
        return Spelled(_converted(given, texts, folded, known, style, dates), None, known)
    elif kind != (BIGINT if known.type.kind in _NUMERIC else known.type):
        known = replace(known, type=STRING)
    return Spelled(tokens if known.type == STRING else values, None, known, warning and warning.format(name))


def as_dates(
    name: str, tokens: pa.Array, texts: pa.Array, known: TypedColumn | None, dates: DateStyle
) -> Spelled | None:
    """The guess for string tokens if their texts are all dates, and the earlier ones were."""
    earlier = {known.type} if known and not known.weak else set()
    if known and earlier and not (known.textual and known.type.kind in DATES):
        return None
    if (iso := dates.recognized(texts)) is None:
        return None
    types, name = dates.types_of(iso) | earlier, known.name if known else name
    kind = widest_date(types)
    if kind.kind == "TIMESTAMP_LTZ" and not dates.zone and any(it.kind != kind.kind for it in types):
        warning = f"Column {name!r} became a STRING, since only some of its times have a zone."
        return Spelled(tokens, None, TypedColumn(name, STRING, textual=True), warning)
    return Spelled(quoted(dates.with_zones(iso, kind)), None, TypedColumn(name, kind, textual=True))


def are_day_numbers(name: str, cells: pa.Array) -> bool:
    """Whether a column looks like dates that a spreadsheet has saved as numbers, from 1954 to 2064."""
    if not re.search(r"date|day|time|[_ ](at|on)$", name, re.IGNORECASE):
        return False
    return bool(pc.all(pc.match_substring_regex(cells, r"^[2-5]\d{4}(\.\d+)?$")).as_py())


def _guessed(
    tokens: pa.Array, texts: pa.Array, folded: pa.Array, style: NumberStyle
) -> tuple[Type, pa.Array, str | None]:
    """The type, the tokens in it, and a warning with a place for the column's name."""
    if pc.all(pc.or_kleene(pc.equal(folded, "true"), pc.equal(folded, "false"))).as_py():
        return _BOOLEAN, folded, None
    numbers = _numbers(texts, folded, style, declared=False)
    others = tk.mask(pc.and_(numbers.is_null(), texts.is_valid()))
    some = bool((tk.kinds(numbers) == tk.NUMBER).any())  # "Nan" and "Inf" are also names
    if not others.any():
        _check_points(tokens, numbers, style)
        return (BIGINT, numbers, None) if some else (STRING, tokens, None)

    def all_like(pattern: str) -> bool:
        return bool(pc.all(pc.match_substring_regex(folded.filter(others), pattern)).as_py())

    row = int(others.argmax())
    if all_like(_GROUPED):
        raise tk.BadTable(row, f"{tk.shown(tokens, row)} looks like a number in another style. {_STYLE}")
    if all_like(r"^[0+]\d+$|^\d+(\.\d+){2,}$"):  # codes and versions
        return STRING, tokens, None
    if some and all_like(f"{_GROUPED}|{_DRESSED}|{_SPREADSHEET}"):
        raise tk.BadTable(
            row,
            f"{tk.shown(tokens, row)} stands among plain numbers. Save it as one, remove any row of totals, "
            "or declare the column's type",
        )
    if some or all_like(_DRESSED):
        value = tk.shown(tokens, row).replace("{", "{{").replace("}", "}}")
        return STRING, tokens, f"Column {{!r}} became a STRING, since {value} is not a plain number."
    return STRING, tokens, None


def _check_points(tokens: pa.Array, numbers: pa.Array, style: NumberStyle) -> None:
    if not (style.doubtful and (pointed := tk.mask(pc.match_substring(numbers, "."))).any()):
        return
    if pc.all(pc.match_substring_regex(numbers.filter(pointed), r"^-?[1-9]\d{0,2}\.\d{3}$")).as_py():
        row = int(pointed.argmax())
        raise tk.BadTable(row, f"{tk.shown(tokens, row)} may have a point for thousands. {_STYLE}")


def _converted(
    tokens: pa.Array,
    texts: pa.Array,
    folded: pa.Array,
    known: TypedColumn,
    style: NumberStyle,
    dates: DateStyle | None,
) -> pa.Array:
    """What does not convert stays text, which reading it then refuses by name."""
    if known.type.kind in _NUMERIC:
        numbers = _numbers(texts, folded, style, declared=known.state == "declared")
        wrong = tk.mask(pc.and_(numbers.is_null(), texts.is_valid()))
        advice = "Mend it, or say how values are written: csv.decimal, csv.thousands, csv.null"
        tk.refuse(tokens, wrong, f"is not a number, but the column is {known.type}. {advice}")
        if known.type.kind in INTEGERS:
            _check_points(tokens, numbers, style)
        return numbers
    if known.type == _BOOLEAN:
        return pc.coalesce(_translated(folded, _TRUTHS), tokens)
    if known.type.nested or known.type.kind == "VARIANT":
        return tk.each(texts, _compact, pa.string(), f"is not JSON, but the column is {known.type}")
    if dates and known.type.kind in DATES:
        return quoted(dates.with_zones(dates.in_iso(texts), known.type))
    return quoted(texts)


def _numbers(texts: pa.Array, folded: pa.Array, style: NumberStyle, *, declared: bool) -> pa.Array:
    """Number tokens, and null for the rest. 007 and +44 are codes, unless a declaration says otherwise."""
    plain = style.plain(texts)
    valid = pc.match_substring_regex(plain, NUMBER)
    if pc.all(valid).as_py():
        return plain
    plain = pc.replace_substring_regex(plain, r"^(-?)\.(\d)", r"\10.\2")
    if declared:
        plain = pc.replace_substring_regex(plain, r"^(?:\+|(-))?0*(\d)", r"\1\2")
    return pc.if_else(pc.match_substring_regex(plain, NUMBER), plain, _translated(folded, _NOT_FINITE))


def _translated(texts: pa.Array, words: dict[str, str]) -> pa.Array:
    return pa.array(words.values()).take(pc.index_in(texts, pa.array(words.keys())))


def _compact(text: str) -> str | None:
    try:
        compact = msgspec.json.format(text, indent=-1)
    except RecursionError:
        raise ValueError(text) from None
    return None if compact == "null" else compact
