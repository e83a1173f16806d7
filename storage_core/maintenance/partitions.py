"""Dropping old partitions, and marking partitions as complete."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from storage_core import ambient
from storage_core.errors import NotFound
from storage_core.expr.filters import Where
from storage_core.format.entries import Entry
from storage_core.format.options import Options
from storage_core.format.partitions import describe, partition_folder, python_values
from storage_core.format.schema import TableSchema
from storage_core.format.snapshot import to_millis
from storage_core.history.commit import Change, Commit, commit
from storage_core.history.history import History
from storage_core.history.view import View
from storage_core.read.scan import buckets_where, partition_filter

log = logging.getLogger("storage_core")


def expire_partitions(
    history: History, *, dry_run: bool, overrides: Mapping[str, str] | None = None
) -> Commit:
    """Drop the partitions older than the table's 'partition.expiration-time', in one commit.

    `overrides` take the place of the table's options, for this call alone.
    """

    def build(view: View) -> Change | None:
        cutoff, old = old_partitions(view, overrides)
        removed = [entry for entries in old.values() for entry in entries]
        change = Change("OVERWRITE", removed=removed, changes_rows=True, expiry_cutoff_ms=cutoff)
        return replace(change, indexes_removed=view.indexes(old)) if old else None

    if not dry_run:
        return commit(history, build)
    view = history.current()
    return (build(view) or Change("OVERWRITE")).summary(view.snapshot, committed=False)


def old_partitions(
    view: View, overrides: Mapping[str, str] | None = None
) -> tuple[int, dict[bytes, list[Entry]]]:
    """The cut-off of partition expiry, and the files of each partition that lies before it."""
    schema = replace(view.schema, options=Options({**view.schema.options.raw, **(overrides or {})}))
    if (age := schema.options.partition_expiry) is None or not schema.partition_by:
        return 0, {}
    entries: dict[bytes, list[Entry]] = defaultdict(list)
    for entry in view.entries():
        entries[entry.partition].append(entry)
    cutoff = ambient.now_ms() - to_millis(age)
    times = {partition: _time_ms(schema, group) for partition, group in entries.items()}
    return cutoff, {p: entries[p] for p, time in times.items() if time is not None and time < cutoff}


def mark_done(view: View, where: Where) -> list[str]:
    """Put a _SUCCESS file, in Paimon's form, in the folder of each chosen partition. Returns their paths."""
    partitions = sorted({b.partition for b in buckets_where(view, partition_filter(where, view.schema))})
    if not partitions:
        raise NotFound(f"no partition with files matches {where!r}.")
    now, paths = ambient.now_ms(), []
    for partition in partitions:
        path = f"{view.layout.root}/{partition_folder(partition, view.schema)}_SUCCESS"
        created = now
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            created = json.loads(view.layout.store.read(path))["creationTime"]
        view.layout.store.put(path, json.dumps({"creationTime": created, "modificationTime": now}).encode())
        paths.append(path)
    return paths


def _time_ms(schema: TableSchema, entries: list[Entry]) -> int | None:
    """When a partition's time began, or when it was last written. One that tells no time never expires."""
    options, partition = schema.options, entries[0].partition
    if options.partition_expiry_by == "update-time":
        times = [entry.file.created_ms for entry in entries]
        return None if None in times else max(filter(None, times), default=None)
    values = dict(zip(schema.partition_by, python_values(partition, schema), strict=True))
    names = "|".join(map(re.escape, sorted(values, key=len, reverse=True)))
    pattern = options.partition_time_pattern or f"${schema.partition_by[0]}"
    text = re.sub(rf"\$({names})", lambda match: str(values[match[1]]), pattern)
    try:
        moment = _parse(text, options.partition_time_format)
    except ValueError:
        log.warning("The partition %s tells no time (%r), so it is kept.", describe(partition, schema), text)
        return None
    return to_millis(moment if moment.tzinfo else moment.replace(tzinfo=options.tag_zone))


def _parse(text: str, directives: str | None) -> datetime:
    if directives is not None:
        moment = datetime.strptime(text, directives)  # noqa: DTZ007 - the caller gives the zone
        return moment.replace(year=2000 + moment.year % 100) if "%y" in directives else moment
    padded = re.sub(r"(?<![\d.])\d(?!\d)", r"0\g<0>", text)
    if not re.match(r"\d{4}-\d\d-\d\d", padded):
        raise ValueError(text)
    return datetime.fromisoformat(padded)
