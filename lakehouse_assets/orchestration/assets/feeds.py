"""The asset of a table that several feeds fill."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dagster as dg

from lakehouse_assets.common import fields
from lakehouse_assets.orchestration import specs
from lakehouse_assets.orchestration.assets.multi_asset import assets_definition
from lakehouse_assets.orchestration.steps import report
from lakehouse_assets.orchestration.steps.derived_table import Derived
from storage_core import NotFound


@dataclass(frozen=True)
class Joined:
    """The table as a whole. Its step writes nothing; it puts the feeds ahead of the table's readers."""

    table: str


def joined_table(feeds: Sequence[tuple[Derived, dg.AssetSpec]]) -> dg.AssetsDefinition:
    """One asset downstream of all the feeds of a table."""
    (first, first_spec), name = feeds[0], feeds[0][0].target.table
    for other, _ in feeds:
        clashing = [
            key
            for key, value in other.target.options.items()
            if first.target.options.get(key, value) != value
        ]
        differing = [
            f for f in ("primary_key", "partition_by") if getattr(other.target, f) != getattr(first.target, f)
        ]
        if differing or clashing:
            between = f"differs between the feeds {first.target.feed!r} and {other.target.feed!r}."
            raise fields.wrong(name, (differing or clashing)[0], between)

    def compute(context: dg.AssetExecutionContext) -> Iterator[Any]:
        lakehouse = context.resources.lakehouse
        if not lakehouse.catalog().has_table(name):
            raise NotFound(f"{name} does not exist yet. Materialize one of its feeds first.")
        table = lakehouse.table(name)
        yield dg.MaterializeResult(
            data_version=report.data_version(table), metadata=report.state(lakehouse, table)
        )

    options = specs.AssetOptions(group_name=first_spec.group_name, owners=first_spec.owners)
    key = dg.AssetKey(first_spec.key.path[:-1])
    spec = specs.table_spec(
        key,
        {"table": name, "primary_key": list(first.target.primary_key)},
        options,
        engine=None,
        deps=[spec.key for _, spec in feeds],
        description=f"Filled by the feeds {', '.join(str(feed.target.feed) for feed, _ in feeds)}.",
        code_version="1",
    )
    with specs.declaring(name):
        return assets_definition(compute, Joined(name), [spec], options, name=key.to_python_identifier())
