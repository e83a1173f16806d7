"""`maintenance`: how tables are looked after, and which ones."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from zoneinfo import ZoneInfo

import dagster as dg

from lakehouse_assets import fields
from lakehouse_assets.cdc.sink.messages.offsets import HEAD
from lakehouse_assets.orchestration.assets.specs import check_cron
from lakehouse_assets.upkeep.policy import COMPACT_AT, Tags, matches, policy_options
from storage_core import Catalog, Corrupt, InvalidInput, NotFound, Table
from storage_core.errors import suggest


@dataclass(frozen=True, kw_only=True)
class Maintenance:
    """What `maintenance` declares. `definitions` makes its jobs, sensors and schedule."""

    name: str
    tables: tuple[str, ...] | None
    keep_snapshots: timedelta | None
    orphans_after: timedelta | None
    tags: Tags | None
    compact_at: int | None
    cron: str
    timezone: str | None
    engine: fields.Engine


def maintenance(
    name: str,
    *,
    tables: fields.Names | None = None,
    keep_snapshots: fields.Duration | None = None,
    orphans_after: fields.Duration | None = None,
    tags: Tags | None = None,
    compact_at: int | None = None,
    cron: str = "0 3 * * *",
    timezone: str | None = None,
    engine: fields.Engine = "auto",
) -> Maintenance:
    """Declare compaction, tags and expiry, as the jobs `<name>_compact`, `<name>_tag` and `<name>_expire`.

    Args:
        tables: Names, or patterns such as 'ods.*'. By default, the tables declared beside it.
        keep_snapshots: How far back time travel reaches. Tags and unfinished readers keep theirs for longer.
            By default each table's own 'snapshot.time-retained', which is 7 days unless set.
        orphans_after: The age at which a file that no commit names is deleted, by default 3 days. No write
            may take longer.
        compact_at: The sorted runs, or without a primary key the small files, at which a bucket is compacted
            completely. By default each table's own compaction options decide.
        cron: When expiry runs.
        timezone: Of `cron`, and of the tags' periods. By default UTC, or for tags a table's own.
    """
    fields.identifier("maintenance", "name", name)
    chosen = None if tables is None else fields.names(name, "tables", tables)
    if chosen == ():
        raise fields.wrong(name, "tables", "is empty. Leave it out to cover the tables declared beside it.")
    for pattern in chosen or ():
        fields.table_name(name, "tables", pattern)
    if not isinstance(tags, Tags | None):
        raise fields.wrong(name, "tags", f"must be an lh.Tags, not {type(tags).__name__}.")
    try:
        ZoneInfo("UTC" if timezone is None else timezone)
    except (KeyError, OSError, TypeError, ValueError):
        raise fields.wrong(
            name, "timezone", f"must be a time zone such as 'Europe/Berlin', not {timezone!r}."
        ) from None
    check_cron(name, "cron", cron)
    return Maintenance(
        name=name,
        tables=chosen,
        keep_snapshots=None
        if keep_snapshots is None
        else fields.duration(name, "keep_snapshots", keep_snapshots),
        orphans_after=None
        if orphans_after is None
        else fields.duration(name, "orphans_after", orphans_after),
        tags=tags,
        compact_at=None if compact_at is None else fields.count(name, "compact_at", compact_at, least=2),
        cron=cron,
        timezone=timezone,
        engine=fields.engine(name, engine),
    )


@dataclass(frozen=True)
class Scope:
    """A policy among the definitions that it was declared beside."""

    policy: Maintenance
    declared: tuple[str, ...]
    taken: tuple[str, ...]  # The patterns of the policies that come first.
    keys: Mapping[str, dg.AssetKey]
    checked: Collection[str]  # The tables that have a `small_files` check.
    own_options: Mapping[str, Collection[str]]
    discovering: Mapping[str, Collection[str]]  # Databases that syncs add tables to, with their options.

    def tables(self, catalog: Catalog, only: Collection[str] = ()) -> list[str]:
        """The names of the existing tables that the policy covers, or of those among `only`."""
        patterns = self.policy.tables
        if patterns is None:
            names = [*self.declared, *self._discovered(catalog)]
        else:
            wild = any(set(pattern) & set("*?[") for pattern in patterns)
            names = [name for name in catalog.tables() if matches(name, patterns)] if wild else list(patterns)
        names = [name for name in names if not matches(name, self.taken)]
        for name in set(only) - set(names):
            raise InvalidInput(
                f"{self.policy.name} does not cover the table {name!r}. {suggest(name, names)}"
            )
        return [name for name in names if (not only or name in only) and catalog.has_table(name)]

    def _discovered(self, catalog: Catalog) -> Iterator[str]:
        """Only a sync's position tells its tables from others that share their database."""
        for database in self.discovering:
            for name in catalog.tables(database):
                with suppress(NotFound, Corrupt):  # The sync itself reports a table that it cannot read.
                    if name not in self.keys and catalog.table(name).progress(HEAD):
                        yield name

    def unmatched(self, catalog: Catalog) -> dict[str, str]:
        """The names and patterns that fit no table, stored or declared, each with what to say of it."""
        doubtful = [p for p in self.policy.tables or () if not any(matches(name, [p]) for name in self.keys)]
        known = [*self.keys, *catalog.tables()] if doubtful else []
        return {
            pattern: f"there is no such table. {suggest(pattern, known)}"
            for pattern in doubtful
            if not any(matches(name, [pattern]) for name in known)
        }

    def options(self, table: Table) -> dict[str, str | None]:
        """The policy as table options, which other engines follow too. A table's own declaration wins."""
        policy = self.policy
        options: dict[str, str | None] = {COMPACT_AT: None}
        options |= policy_options(
            table,
            keep_snapshots=policy.keep_snapshots,
            tags=policy.tags,
            compact_at=policy.compact_at,
            timezone=policy.timezone,
        )
        own = self.own_options.get(table.name, self.discovering.get(table.name.partition(".")[0], ()))
        return {key: value for key, value in options.items() if key not in own}
