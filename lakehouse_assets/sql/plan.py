"""A query whose tables have been looked up, and what it needs of each. Nothing here needs Spark."""

import datetime as dt
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from lakehouse_assets.sql.path_pushdown import Narrowed, narrow_to_paths
from lakehouse_assets.sql.pushdown import Need, narrow
from lakehouse_assets.sql.references import Reference
from lakehouse_assets.sql.sources import Reads, TableSource
from lakehouse_assets.sql.tokens import Tokens
from storage_core.expr.filters import all_of

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

Given = Mapping[str, "TableSource | DataFrame"]


@dataclass(frozen=True)
class Plan:
    """`tokens` name each of the `inputs` once. `foreign` are the names that are left to Spark."""

    tokens: Tokens
    inputs: Given
    foreign: tuple[Reference, ...]

    def needs(self, reads: Reads) -> dict[str, Need]:
        """What has to be read of each table."""
        tables = {k: s.fields for k, s in self.inputs.items() if isinstance(s, TableSource) and not s.system}
        return self._of_sources(narrow(self.tokens, tables, _zone(reads)))

    def narrowed(self, reads: Reads) -> Narrowed | None:
        """The same with only the paths that it takes into nested columns, if it takes any."""
        tables = {
            k: s.fields
            for k, s in self.inputs.items()
            if isinstance(s, TableSource) and not (s.system or s.since)
        }
        if not any(field.type.kind in ("ROW", "VARIANT") for fields in tables.values() for field in fields):
            return None
        alone = not self.foreign and len(tables) == len(self.inputs)
        found = narrow_to_paths(self.tokens, tables, _zone(reads), alone=alone)
        return found and replace(found, needs=self._of_sources(found.needs))

    def _of_sources(self, found: Mapping[str, Need]) -> dict[str, Need]:
        needs = {}
        for key, source in self.inputs.items():
            if isinstance(source, TableSource):
                need = found.get(key, Need())
                # Changes are compared in the columns that are read, so all must be.
                needs[key] = (
                    Need() if source.since else replace(need, where=all_of([need.where, source.where]))
                )
        return needs


def _zone(reads: Reads) -> dt.tzinfo | None:
    # With that setting a literal's type is not what it seems to be.
    usual = (reads.session.setting("spark.sql.timestampType") or "").upper() != "TIMESTAMP_NTZ"
    return reads.session.zone if usual else None
