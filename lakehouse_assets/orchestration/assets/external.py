"""Tables that something else writes."""

from collections.abc import Mapping, Sequence

import dagster as dg

from lakehouse_assets.common import fields
from lakehouse_assets.orchestration import specs


def external_table(
    name: str,
    *,
    key_prefix: fields.Names | None = None,
    group_name: str | None = None,
    description: str | None = None,
    owners: Sequence[str] | None = None,
    tags: Mapping[str, str] | None = None,
) -> dg.AssetSpec:
    """A table that another engine writes. A sensor reports its commits, so dependants are triggered."""
    fields.table_name("external_table", "name", name)
    options = specs.AssetOptions(key_prefix=key_prefix, group_name=group_name, owners=owners, tags=tags)
    with specs.declaring(name):
        spec = specs.table_spec(
            specs.key_of(name, options),
            {"table": name},
            options,
            engine=None,
            description=description or "Written outside Dagster.",
        )
        return spec.with_io_manager_key(specs.IO_MANAGER_KEY)
