"""Paths into VARIANT and ROW columns, as a query spells them."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from lakehouse_assets.sql.tokens import Token, Tokens, compose, quoted, render, split, string_value, top_level
from storage_core import InvalidInput
from storage_core.engine.paths import Path, Step, cast_target, resolve, split_path
from storage_core.expr.sql_text import literal
from storage_core.types.datatypes import VARIANT, Field, Type

Tables = Mapping[str, Sequence[Field]]

_ENDS_A_SELECT_LIST = (
    *("FROM", "WHERE", "GROUP", "HAVING", "ORDER", "LIMIT"),
    *("UNION", "INTERSECT", "MINUS", "LATERAL", "WINDOW"),
)
_NAMED_AS_WRITTEN = (
    *("SUM", "AVG", "MIN", "MAX", "COUNT"),
    *("VARIANT_GET", "TRY_VARIANT_GET", "CAST", "TRY_CAST"),
)


@dataclass(frozen=True)
class Use:
    """The tokens from `start` to `end`: a path into a column that each of `tables` has.

    The column's `qualifier` is `certain` if it is the one table's own alias. The tokens up to `inside` name
    the ROW's field or the variant. `cast` is the SQL that casts a `?` as the query does, and the type in it.
    """

    start: int
    qualifier: Tokens
    inside: int
    end: int
    tables: tuple[str, ...]
    certain: bool
    path: Path
    dotted: bool = False
    called: bool = False
    cast: tuple[str, Tokens] | None = None

    @property
    def name(self) -> str:
        """What Spark calls a result column that is just such a path."""
        names = (self.path.column, *self.path.members, *self.path.steps)
        return next(name for name in reversed(names) if isinstance(name, str))


def in_sparks_words(tokens: Tokens, tables: Tables, *, alone: bool) -> list[Token]:
    """The query with what Spark lacks spelled its way: JSON_STRING, and dots and brackets on variants.

    Unless the tables are `alone` in the query, a qualified name may be some other relation's column.
    """
    result = [
        replace(token, text="to_json", key="TO_JSON")
        if token.key == "JSON_STRING" and _key(tokens, at + 1) == "("
        else token
        for at, token in enumerate(tokens)
    ]
    defined = {(token.name or "").lower() for at, token in enumerate(tokens) if _key(tokens, at - 1) == "AS"}
    edits = []
    for use in references(result, tables):
        redefined = use.path.column.lower() in defined or (use.qualifier and not alone)
        if use.dotted and (use.certain or not redefined) and (text := _json_path(use.path.steps)):
            edits.append(
                (
                    use,
                    compose(
                        "variant_get(?, ?)", result[use.start : use.inside], [Token("string", literal(text))]
                    ),
                )
            )
    return edited(result, edits)


def uses(tokens: Tokens, tables: Tables) -> Iterator[Use]:
    """Each path, together with the `variant_get` and the cast that stand around it."""
    for use in references(tokens, tables):
        if not use.path.in_variant:
            yield use
            continue
        whole = _called(tokens, use) or use
        whole = _cast(tokens, whole) if whole.cast is None else whole
        if whole.path.members or whole.path.steps:
            yield whole


def references(tokens: Tokens, tables: Tables) -> Iterator[Use]:
    """Each mention of a variant or of a ROW's field, with the steps that follow it."""
    columns: dict[str, dict[str, Field]] = {}
    for key, fields in tables.items():
        for field in fields:
            columns.setdefault(field.name.lower(), {})[key] = field
    if not any(f.type.kind in ("ROW", "VARIANT") for found in columns.values() for f in found.values()):
        return
    aliases, bound = _aliases(tokens, tables), _lambda_variables(tokens)
    for start, token in enumerate(tokens):
        if token.name is None or start in bound or _key(tokens, start - 1) in (".", ":", "::", "AS"):
            continue
        name, second = token.name.lower(), _name(tokens, start + 2) if _key(tokens, start + 1) == "." else ""
        qualified = bool(second) and (name not in columns or (name in aliases and second in columns))
        having = columns.get(second if qualified else name, {})
        own = aliases.get(name, []) if qualified else []
        certain = len(own) == 1 and own[0] in having
        if having and not (len(own) == 1 and own[0] in tables and not certain):
            keys = tuple(own if certain else having)
            head = start + 2 * qualified
            found = [_reference(tokens, start, head, having[key]) for key in keys]
            if found[0] and all(each == found[0] for each in found):
                yield replace(found[0], tables=keys, certain=certain)


def edited(tokens: Tokens, edits: Sequence[tuple[Use, Tokens]], *, named: bool = True) -> list[Token]:
    """The tokens with some uses replaced. If `named`, result columns keep the names they would have had."""
    changes = [
        (use.start, use.end, [replace(new[0], lead=tokens[use.start].lead or " "), *new[1:]])
        for use, new in edits
    ]
    for start, end in _select_items(tokens) if edits and named else ():
        inner = [use for use, _ in edits if start <= use.start < end]
        outer = [token.key for _, token in top_level(tokens[start:end])] if inner else []
        cast = inner and _key(tokens, inner[0].end) == "::" and _type_end(tokens, inner[0].end) == end
        if inner and inner[0].start == start and (inner[0].end == end or cast) and not inner[0].called:
            changes.append((end, end, compose("AS ?", [quoted(inner[0].name)])))
        elif outer[1:3] == ["(", ")"] and outer[0] in _NAMED_AS_WRITTEN and (len(outer) == 3 or cast):
            changes.append((end, end, compose("AS ?", [quoted(render(tokens[start:end]))])))
    result = list(tokens)
    for start, end, new in sorted(changes, key=lambda change: change[:2], reverse=True):
        result[start:end] = new
    return result


def _key(tokens: Tokens, at: int) -> str:
    return tokens[at].key if 0 <= at < len(tokens) else ""


def _name(tokens: Tokens, at: int) -> str:
    return (tokens[at].name or "").lower() if at < len(tokens) else ""


def _text(tokens: Tokens, at: int) -> str | None:
    """A string literal, unless its meaning depends on the session's settings."""
    plain = at < len(tokens) and tokens[at].kind == "string" and re.fullmatch(r"'[^'\\]*'", tokens[at].text)
    return string_value(tokens[at]) if plain and "${" not in tokens[at].text else None


def _aliases(tokens: Tokens, tables: Collection[str]) -> dict[str, list[str]]:
    """Each name that may be a relation's, with the tables, or the closing brackets, that it follows."""
    found: dict[str, list[str]] = {}
    for at, token in enumerate(tokens):
        if token.text in tables or token.key == ")":
            found.setdefault(_name(tokens, at + 1 + (_key(tokens, at + 1) == "AS")), []).append(token.text)
    return found


def _lambda_variables(tokens: Tokens) -> set[int]:
    """Where a name is a parameter of a lambda around it, which hides any column or table of that name."""
    found: set[int] = set()
    for arrow in range(1, len(tokens) - 1):
        if (tokens[arrow].key, tokens[arrow + 1].key) != ("-", ">"):
            continue
        start = arrow - 1
        while tokens[arrow - 1].key == ")" and start and tokens[start].key != "(":
            start -= 1
        names = {_name(tokens, at) for at in range(start, arrow)} - {""}
        depth = 0
        for at in range(start, len(tokens)):
            depth += (tokens[at].key in ("(", "[")) - (tokens[at].key in (")", "]"))
            if depth < 0 or (not depth and tokens[at].key == ","):
                break
            if _name(tokens, at) in names:
                found.add(at)
    return found


def _reference(tokens: Tokens, start: int, head: int, column: Field) -> Use | None:
    kind, names, at = column.type, list[Step]([column.name]), head + 1
    while kind.kind == "ROW" and _key(tokens, at) == ".":
        matches = [field for field in kind.fields if field.name.lower() == _name(tokens, at + 1)]
        if len(matches) != 1:
            break
        kind, at = matches[0].type, at + 2
        names.append(matches[0].name)
    inside, dotted = at, kind.kind == "VARIANT" and _key(tokens, at) in (".", "[")
    if kind.kind == "VARIANT":
        if _key(tokens, at) == ":" and _key(tokens, at + 1) == "[":
            at += 1
        while (step := _step(tokens, at, first=at == inside)) is not None:
            names.append(step[0])
            at = step[1]
        if _key(tokens, at) in (".", "[", ":"):
            return None
    if _key(tokens, at) == "(" or (kind.kind != "VARIANT" and len(names) == 1):
        return None
    return Use(start, tokens[start:head], inside, at, (), False, resolve([column], names), dotted)


def _step(tokens: Tokens, at: int, *, first: bool) -> tuple[Step, int] | None:
    if (_key(tokens, at) == "." or (first and _key(tokens, at) == ":")) and _name(tokens, at + 1):
        return str(tokens[at + 1].name), at + 2
    if _key(tokens, at) != "[" or _key(tokens, at + 2) != "]":
        return None
    if re.fullmatch("[0-9]{1,9}", tokens[at + 1].text):
        return int(tokens[at + 1].text), at + 3
    return None if (key := _text(tokens, at + 1)) is None else (key, at + 3)


def _json_path(steps: Sequence[Step]) -> str | None:
    """None if Spark has no way to spell a key."""
    parts = ["$"]
    for step in steps:
        if isinstance(step, int) or re.fullmatch(r"\w+", step):
            parts.append(f"[{step}]" if isinstance(step, int) else f".{step}")
        elif quote := next((mark for mark in "\"'" if mark not in step), None):
            parts.append(f"[{quote}{step}{quote}]")
        else:
            return None
    return "".join(parts)


def _called(tokens: Tokens, use: Use) -> Use | None:
    """The use as the first argument of `variant_get`, with a path that we and Spark surely read alike."""
    function, text = _key(tokens, use.start - 2), _text(tokens, use.end + 1) or ""
    around = (_key(tokens, use.start - 3) == ".", _key(tokens, use.start - 1), _key(tokens, use.end))
    if function not in ("VARIANT_GET", "TRY_VARIANT_GET") or around != (False, "(", ","):
        return None
    if not re.fullmatch(r'\$(\.\w+|\[[0-9]{1,9}\]|\["[^"]*"\])*', text) or len(text) > 4096:
        return None
    path = replace(use.path, steps=(*use.path.steps, *split_path(text)[0][1:]))
    use, end = replace(use, start=use.start - 2, path=path, called=True), use.end + 2
    if _key(tokens, end) == ")":
        return replace(use, end=end + 1)
    if _key(tokens, end) != "," or _key(tokens, end + 2) != ")":
        return None
    cast = (f"{function}(?, '$', ?)", tokens[end + 1 : end + 2])
    return replace(use, end=end + 3, path=replace(path, type=_type(_text(tokens, end + 1) or "")), cast=cast)


def _cast(tokens: Tokens, use: Use) -> Use:
    function = _key(tokens, use.start - 2)
    if _key(tokens, use.end) == "::":
        function, start, end = "CAST", use.start, _type_end(tokens, use.end)
        last = end
    elif function in ("CAST", "TRY_CAST") and (_key(tokens, use.start - 1), _key(tokens, use.end)) == (
        "(",
        "AS",
    ):
        start, last = use.start - 2, _type_end(tokens, use.end)
        end = last + 1 if _key(tokens, last) == ")" else 0
    else:
        return use
    spelled = tokens[use.end + 1 : last]
    if not (end and last) or _key(tokens, last) == "COLLATE" or (kind := _type(render(spelled))) == VARIANT:
        return use
    return replace(
        use, start=start, end=end, path=replace(use.path, type=kind), cast=(f"{function}(? AS ?)", spelled)
    )


def _type_end(tokens: Tokens, at: int) -> int:
    """Where a scalar type ends that follows the `::` or AS here. 0 if there is none."""
    if _key(tokens, at) not in ("::", "AS") or at + 1 >= len(tokens):
        return 0
    if _key(tokens, at + 2) != "(":
        return at + 2
    return next((end + 1 for end in (at + 4, at + 6) if _key(tokens, end) == ")"), 0)


def _type(text: str) -> Type:
    """VARIANT for the types that are left to Spark: all that depend on its time zone, and nested ones."""
    try:
        kind = cast_target(text)
    except InvalidInput:
        return VARIANT
    return VARIANT if kind.kind in ("DATE", "TIMESTAMP", "TIMESTAMP_LTZ") else kind


def _select_items(tokens: Tokens) -> Iterator[tuple[int, int]]:
    for at in (
        at
        for at, token in enumerate(tokens)
        if token.key == "SELECT" and _key(tokens, at - 1) not in (".", ":")
    ):
        start = at + 1
        while start < len(tokens) and (
            tokens[start].kind == "hint" or tokens[start].key in ("DISTINCT", "ALL")
        ):
            start += 1
        end, depth = start, 0
        while (
            end < len(tokens) and depth + (step := (tokens[end].key == "(") - (tokens[end].key == ")")) >= 0
        ):
            if (
                not depth
                and tokens[end].key in _ENDS_A_SELECT_LIST
                and _key(tokens, end - 1) not in (".", ":")
            ):
                break
            end, depth = end + 1, depth + step
        for item in split(tokens[start:end]):
            yield start, start + len(item)
            start += len(item) + 1
