"""The three jobs of a maintenance policy. They report observations, which trigger nothing downstream."""

from collections.abc import Callable, Iterator
from typing import Any

import dagster as dg
from pydantic import Field

from lakehouse_assets import fields
from lakehouse_assets.orchestration.resource import RESOURCE_KEY, Lakehouse
from lakehouse_assets.orchestration.steps import checks, report
from lakehouse_assets.orchestration.steps.pulse import pulse
from lakehouse_assets.orchestration.steps.redaction import redacted, redacting
from lakehouse_assets.orchestration.upkeep.policy import Scope
from lakehouse_assets.upkeep import chores
from storage_core import LakehouseError, Table

_MOST_LISTED = 100


class UpkeepConfig(dg.Config):
    dry_run: bool = Field(default=False, description="Report what would be done, and change nothing.")
    tables: list[str] = Field(default=[], description="Only these tables. Empty: all that the policy covers.")


class CompactConfig(UpkeepConfig):
    full: bool = Field(default=False, description="Compact every bucket completely, whether due or not.")


Chore = Callable[[Scope, Lakehouse, Table, Any], chores.Compacted | chores.Tagged]


def op_name(job: str) -> str:
    return f"{job}_tables"


def upkeep_job(
    scope: Scope, verb: str, description: str, chore: Chore, config: type[UpkeepConfig]
) -> dg.JobDefinition:
    name = f"{scope.policy.name}_{verb}"

    def each_table(context: dg.OpExecutionContext, config: Any) -> Iterator[Any]:
        yield from _each_table(context, scope, chore, config)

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
    context: dg.OpExecutionContext, scope: Scope, chore: Chore, config: UpkeepConfig
) -> Iterator[Any]:
    lakehouse = context.resources.lakehouse
    catalog, errors, lines = lakehouse.catalog(), [], []
    names = scope.tables(catalog, config.tables)
    for pattern, reason in scope.unmatched(catalog).items():
        context.log.warning("%s: %s", pattern, reason)
    for name in names:
        try:
            with pulse(context.log, f"Working on {name}"):
                table = catalog.table(name)
                outcome = dict(vars(chore(scope, lakehouse, table, config)))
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
        if not config.dry_run and chore is compact and name in scope.checked:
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


def compact(scope: Scope, lakehouse: Lakehouse, table: Table, config: CompactConfig) -> chores.Compacted:
    return chores.compact(
        table,
        options=scope.options(table),
        full=config.full,
        dry_run=config.dry_run,
        engine=scope.policy.engine,
        spark=lambda: lakehouse.spark_session,
    )


def tag(scope: Scope, _: Lakehouse, table: Table, config: UpkeepConfig) -> chores.Tagged:
    return chores.tag(table, options=scope.options(table), dry_run=config.dry_run)


def expire(scope: Scope, lakehouse: Lakehouse, table: Table, config: UpkeepConfig) -> chores.Expired:
    return chores.expire(
        table,
        options=scope.options(table),
        orphans_after=scope.policy.orphans_after,
        dry_run=config.dry_run,
        engine=scope.policy.engine,
        spark=lambda: lakehouse.spark_session,
    )
