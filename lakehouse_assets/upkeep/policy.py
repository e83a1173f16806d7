"""A policy of upkeep. It is stored as table options, which writers and other engines follow too."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import Literal

from lakehouse_assets import fields
from storage_core import Table
from storage_core.format.options import STORED_DEFAULTS, Options

COMPACT_AT = "lakehouse.compact-at"

# An option whose value is None is removed.
PolicyOptions = Mapping[str, str | None]

_PERIODS = {"hour": "hourly", "day": "daily"}
_KEEP_TAGS = 30


@dataclass(frozen=True, kw_only=True)
class Tags:
    """A tag for each period, named after it. The newest `keep` stay; tags made by hand are never touched.

    What is left out stays as a table has it. One with no automatic tags yet gets daily ones, and keeps 30.

    Args:
        delay: How long after a period's end its tag waits for late rows.
    """

    every: Literal["hour", "day"] | None = None
    keep: int | None = None
    delay: fields.Duration | None = None

    def __post_init__(self) -> None:
        if self.every is not None:
            fields.choice("Tags", "every", self.every, _PERIODS)
        if self.keep is not None:
            fields.count("Tags", "keep", self.keep, least=1)
        if self.delay is not None:
            fields.duration("Tags", "delay", self.delay)


def policy_options(
    table: Table,
    *,
    keep_snapshots: timedelta | None = None,
    tags: Tags | None = None,
    compact_at: int | None = None,
    timezone: str | None = None,
) -> dict[str, str]:
    """The options for those parts of a policy that are given. A default fills only what the table lacks."""
    stored, defaults = Options(table.options), dict(STORED_DEFAULTS)
    given: dict[str, object] = {
        Options.snapshot_retention.key: None if keep_snapshots is None else fields.spell(keep_snapshots),
        COMPACT_AT: compact_at,
    }
    if tags is not None:
        delay = None if tags.delay is None else fields.spell(fields.duration("Tags", "delay", tags.delay))
        given |= {
            Options.tag_period.key: tags.every and _PERIODS[tags.every],
            Options.tag_delay.key: delay,
            Options.max_tags.key: tags.keep,
            Options.tag_zone.key: timezone,
        }
        defaults[Options.tag_zone.key] = Options.tag_zone.default  # Java would take its machine's
        if stored.tag_creation == "none":
            given[Options.tag_creation.key] = "process-time"
            defaults[Options.max_tags.key] = str(_KEEP_TAGS)
    lacking = {key: value for key, value in defaults.items() if key not in stored.raw}
    return lacking | {key: str(value) for key, value in given.items() if value is not None}


def unstored(table: Table, options: PolicyOptions | None) -> dict[str, str | None]:
    """Those of a policy's options that the table does not have yet."""
    stored = table.options if options else {}
    return {key: value for key, value in (options or {}).items() if stored.get(key) != value}


def overlaid(table: Table, options: PolicyOptions | None) -> dict[str, str]:
    """The table's options as they are under a policy."""
    return {key: value for key, value in {**table.options, **(options or {})}.items() if value is not None}


def matches(name: str, patterns: Collection[str]) -> bool:
    """Whether a table is one of some names, or fits one of some patterns such as 'ods.*'."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
