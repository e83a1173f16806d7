"""What a table's function asks for."""

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

import dagster as dg

from lakehouse_assets.common import fields
from lakehouse_assets.orchestration.declarations import In
from lakehouse_assets.orchestration.resource import RESOURCE_KEY
from lakehouse_assets.orchestration.steps import frames
from storage_core import Table
from storage_core.errors import suggest


def parameters_of(
    name: str, function: Callable[..., Any], inputs: Mapping[str, In], engine: str
) -> tuple[dict[str, frames.Kind], dict[str, str]]:
    """The kind of each input, and what the other parameters take."""
    parameters = inspect.signature(function).parameters
    for parameter in inputs.keys() - parameters.keys():
        raise fields.wrong(
            name,
            "ins",
            f"names {parameter!r}, which the function does not take. {suggest(parameter, parameters)}",
        )
    kinds: dict[str, frames.Kind] = {}
    extras = {}
    for parameter, declared in parameters.items():
        annotation = _resolved(name, function, declared) if parameter not in ("context", "spark") else None
        if parameter in inputs and annotation is Table:
            _check_whole(name, parameter, inputs[parameter])
            kinds[parameter] = "table"
        elif parameter in inputs:
            kind = frames.kind_of(annotation)
            if kind is None and annotation not in (None, Any):
                raise fields.wrong(
                    name,
                    parameter,
                    f"is annotated {annotation!r}, but must be {frames.KINDS}, or a storage_core.Table.",
                )
            kinds[parameter] = kind or ("arrow" if engine == "threads" else "spark")
        elif parameter in ("context", "spark"):
            extras[parameter] = parameter
        elif parameter == RESOURCE_KEY or _is_resource(annotation):
            extras[parameter] = "resource"
        elif declared.default is inspect.Parameter.empty:
            raise fields.wrong(name, "ins", f"has no table for the function's parameter {parameter!r}.")
    if engine == "threads" and "spark" in (*kinds.values(), *extras.values()):
        raise fields.wrong(
            name,
            "engine",
            "is 'threads', but the function takes Spark's frames or session. Say 'spark' or 'auto'.",
        )
    return kinds, extras


def _check_whole(name: str, parameter: str, one: In) -> None:
    for argument in ("window", "columns", "where", "changes"):
        if getattr(one, argument):
            raise fields.wrong(
                name, parameter, f"takes the whole Table, so `{argument}` cannot apply. Leave that out."
            )


def _resolved(name: str, function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """One annotation by itself, so that a name imported only for type checkers elsewhere does no harm."""
    if parameter.annotation is inspect.Parameter.empty:
        return None

    def holder() -> None: ...

    holder.__annotations__ = {"it": parameter.annotation}
    try:
        return typing.get_type_hints(
            holder, getattr(inspect.unwrap(function), "__globals__", {}), include_extras=True
        )["it"]
    except NameError as error:
        raise fields.wrong(
            name, parameter.name, f"has an annotation that must be importable at run time: {error}."
        ) from None


def _is_resource(annotation: Any) -> bool:
    marks = getattr(annotation, "__metadata__", None)
    if marks and marks == typing.cast("Any", dg.ResourceParam[object]).__metadata__:
        return True
    return isinstance(annotation, type) and issubclass(annotation, dg.ConfigurableResource)
