"""The three jobs of a maintenance policy. They report observations, which trigger nothing downstream."""

from collections.abc import Callable, Iterator
from typing import Any

import dagster as dg
from pydantic import Field

from lakehouse_assets.common import fields
from lakehouse_assets.orchestration.maintenance.policy import Scope
from lakehouse_assets.orchestration.resource import RESOURCE_KEY
from lakehouse_assets.orchestration.steps import checks, report
from lakehouse_assets.orchestration.steps.progress_log import logging_progress
from lakehouse_assets.orchestration.steps.redaction import redacted, redacting
from lakehouse_assets.spark import engines
from storage_core import LakehouseError
from storage_core.engine import Compacted, Expired, Maintenance, Tagged, maintenance_of

_MOST_LISTED = 100


class MaintenanceConfig(dg.Config):
    dry_run: bool = Field(default=False, description="Report what would be done, and change nothing.")
    tables: list[str] = Field(default=[], description="Only these tables. Empty: all that the policy covers.")


class CompactConfig(MaintenanceConfig):
    full: bool = Field(default=False, description="Compact every bucket completely, whether due or not.")


Step = Callable[[Maintenance, Scope, Any], Compacted | Tagged]


def op_name(job: str) -> str:
    return f"{job}_tables"


def step_job(
    scope: Scope, verb: str, description: str, step: Step, config: type[MaintenanceConfig]
) -> dg.JobDefinition:
    name = f"{scope.policy.name}_{verb}"

    def each_table(context: dg.OpExecutionContext, config: Any) -> Iterator[Any]:
        yield from _each_table(context, scope, step, config)

    each_table.__annotations__["config"] = config
    op = dg.op(
        name=op_name(name),
        description=description,
        required_resource_keys={RESOURCE_KEY},
        out=dg.Out(dg.Nothing),
    )(each_table)

    @dg.job(name=name, description=description, executor_def=dg.in_process_executor)
    def job() -> None:
        op()

    return job


def _each_table(
    context: dg.OpExecutionContext, scope: Scope, step: Step, config: MaintenanceConfig
) -> Iterator[Any]:
    lakehouse = context.resources.lakehouse
    catalog, errors, lines = lakehouse.catalog(), [], []
    engine = engines.by_size(scope.policy.engine, lambda: lakehouse.spark_session)
    names = scope.tables(catalog, config.tables)
    for pattern, reason in scope.unmatched(catalog).items():
        context.log.warning("%s: %s", pattern, reason)
    for name in names:
        try:
            with logging_progress(context.log, f"Working on {name}"):
                table = catalog.table(name)
                steps = maintenance_of(table, scope.options(table), dry_run=config.dry_run, engine=engine)
                outcome = dict(vars(step(steps, scope, config)))
        except LakehouseError as error:  # The other tables still get their turn.
            context.log.error("%s", redacted(lakehouse, str(error)))
            errors.append(error)
            continue
        if (paths := outcome.pop("deleted_paths", ())) and config.dry_run:
            context.log.info("Dry run of %s would delete: %s", name, _listed(paths))
        done = {what: _listed(it) if isinstance(it, tuple) else it for what, it in outcome.items() if it}
        if not done:
            continue
        summary = ", ".join(f"{what.replace('_', ' ')}: {value}" for what, value in done.items())
        context.log.info("%s%s: %s", "Dry run of " if config.dry_run else "", name, summary)
        lines += [(name, what, value) for what, value in done.items()]
        if not config.dry_run and name in scope.keys:
            yield dg.AssetObservation(scope.keys[name], description=summary, metadata=done)
        if not config.dry_run and step is compact and name in scope.checked:
            yield report.evaluation(scope.keys[name], checks.small_files(table))
    with redacting(lakehouse):
        report.raise_all(errors)
    context.log.info(
        "Looked at %s; %d needed something.",
        fields.some(len(names), "table"),
        len({line[0] for line in lines}),
    )
    metadata: report.Metadata = {
        "dry_run": config.dry_run,
        "report": report.markdown_table(["table", "what", "value"], lines),
    }
    yield dg.Output(None, metadata=metadata)


def _listed(names: tuple[str, ...]) -> str:
    """The event log is no place for a hundred thousand paths."""
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def compact(steps: Maintenance, _: Scope, config: CompactConfig) -> Compacted:
    return steps.compact(full=config.full)


def tag(steps: Maintenance, *_: object) -> Tagged:
    return steps.tag()


def expire(steps: Maintenance, scope: Scope, _: MaintenanceConfig) -> Expired:
    return steps.expire(orphans_after=scope.policy.orphans_after)
