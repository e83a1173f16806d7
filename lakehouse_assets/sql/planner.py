"""A query with its tables looked up and narrowed. Nothing here needs Spark."""

import datetime as dt
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from lakehouse_assets.sql.conditions import both
from lakehouse_assets.sql.cursor import Cursor
from lakehouse_assets.sql.path_pushdown import Narrowed, narrow_to_paths
from lakehouse_assets.sql.paths import in_sparks_words
from lakehouse_assets.sql.pushdown import Need, narrow
from lakehouse_assets.sql.references import Reference, find_references, without_shorthand
from lakehouse_assets.sql.sources import Reads, Source
from lakehouse_assets.sql.tokens import Token, Tokens, compose, quoted
from storage_core import Unsupported

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

Given = Mapping[str, "Source | DataFrame"]


@dataclass(frozen=True)
class Plan:
    """`tokens` name each of the `inputs` once. `foreign` are the names that are left to Spark."""

    tokens: Tokens
    inputs: Given
    foreign: tuple[Reference, ...]

    def needs(self, reads: Reads) -> dict[str, Need]:
        """What has to be read of each table."""
        tables = {k: s.fields for k, s in self.inputs.items() if isinstance(s, Source) and not s.system}
        return self._of_sources(narrow(self.tokens, tables, _zone(reads)))

    def narrowed(self, reads: Reads) -> Narrowed | None:
        """The same with only the paths that it takes into nested columns, if it takes any."""
        tables = {
            k: s.fields for k, s in self.inputs.items() if isinstance(s, Source) and not (s.system or s.since)
        }
        if not any(field.type.kind in ("ROW", "VARIANT") for fields in tables.values() for field in fields):
            return None
        alone = not self.foreign and len(tables) == len(self.inputs)
        found = narrow_to_paths(self.tokens, tables, _zone(reads), alone=alone)
        return found and replace(found, needs=self._of_sources(found.needs))

    def _of_sources(self, found: Mapping[str, Need]) -> dict[str, Need]:
        needs = {}
        for key, source in self.inputs.items():
            if isinstance(source, Source):
                need = found.get(key, Need())
                # Changes are compared in the columns that are read, so all must be.
                needs[key] = Need() if source.since else replace(need, where=both(need.where, source.where))
        return needs


def _zone(reads: Reads) -> dt.tzinfo | None:
    # With that setting a literal's type is not what it seems to be.
    usual = (reads.session.setting("spark.sql.timestampType") or "").upper() != "TIMESTAMP_NTZ"
    return reads.session.zone if usual else None


def plan_query(reads: Reads, query: Tokens, given: Given | None = None) -> Plan:
    """Look up a query's tables. Names in `given` stand for what they map to."""
    tokens = without_shorthand(query)
    rest = Cursor(tokens)
    rest.until("INSERT INTO", "INSERT OVERWRITE")
    if not rest.done:
        raise Unsupported(f"an INSERT{rest.peek().place} is a statement of its own, and begins with INSERT.")
    inputs: dict[str, Source | DataFrame] = {}
    foreign = []
    edits: list[tuple[int, int, Tokens]] = []
    qualified = set()
    for reference in find_references(tokens):
        known = (given or {}).get(".".join(reference.name))
        if (found := reads.resolve(reference) if known is None else known) is None:
            foreign.append(reference)
            continue
        key = f"lakehouse_input_{len(inputs)}"
        inputs[key] = found
        edits.append((reference.start, reference.end, [Token("word", key, key.upper())]))
        if reference.alias_at is not None:
            edits.append((reference.alias_at, reference.alias_at, compose("AS ?", [quoted(reference.alias)])))
            name = found.name.split(".", 1) if isinstance(found, Source) else ()
            qualified.add(tuple(part.lower() for part in name))
    for start, end, replacement in reversed(edits):
        tokens[start:end] = replacement
    tables = {key: each.fields for key, each in inputs.items() if isinstance(each, Source)}
    alone = not foreign and len(tables) == len(inputs)
    return Plan(
        in_sparks_words(without_databases(tokens, qualified), tables, alone=alone), inputs, tuple(foreign)
    )


def without_databases(tokens: Tokens, tables: set[tuple[str, ...]], start: int = 0) -> list[Token]:
    """`database.table.column` as `table.column`, since the table now goes by an alias."""
    result = list(tokens[:start])
    for token in tokens[start:]:
        last = result[-3:]
        follows_pair = token.key == "." and len(last) == 3 and last[1].key == "."
        if follows_pair and tuple((part.name or "").lower() for part in last[::2]) in tables:
            result[-3:] = [replace(last[2], lead=last[0].lead)]
        result.append(token)
    return result
