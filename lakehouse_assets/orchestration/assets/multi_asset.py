"""Turning a declaration into Dagster's assets, and finding the declaration again from them."""

from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import Any

import dagster as dg

from lakehouse_assets.orchestration.io_manager import default_io_manager
from lakehouse_assets.orchestration.resource import RESOURCE_KEY
from lakehouse_assets.orchestration.specs import LOADER_KEY, AssetOptions
from lakehouse_assets.orchestration.steps.redaction import redacting


def assets_definition(
    compute: Callable[[dg.AssetExecutionContext], Iterator[Any]],
    declaration: object,
    specs: Iterable[dg.AssetSpec],
    options: AssetOptions,
    *,
    resource_keys: Iterable[str] = (),
    **more: Any,
) -> dg.AssetsDefinition:
    """Assets that `definitions` can recognise, and that ordinary assets can take as inputs."""

    @wraps(compute)
    def step(context: dg.AssetExecutionContext) -> Iterator[Any]:
        with redacting(context.resources.lakehouse):
            yield from compute(context)

    # The function survives every copy that Dagster makes of a definition.
    step.lakehouse_declaration = declaration  # type: ignore[attr-defined]
    return dg.multi_asset(
        specs=[spec.with_io_manager_key(LOADER_KEY) for spec in specs],
        resource_defs={LOADER_KEY: default_io_manager},
        required_resource_keys={RESOURCE_KEY, *resource_keys},
        retry_policy=options.get("retry_policy"),
        pool=options.get("pool"),
        op_tags=options.get("op_tags"),
        hooks=options.get("hooks"),
        **more,
    )(step)


def declaration_of(assets: dg.AssetsDefinition) -> object:
    """What a builder made these assets from, or None for ordinary assets."""
    if not assets.is_executable or not isinstance(assets.node_def, dg.OpDefinition):
        return None
    return getattr(getattr(assets.op.compute_fn, "decorated_fn", None), "lakehouse_declaration", None)
