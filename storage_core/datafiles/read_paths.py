"""The record of which paths into variants are read, for tables that ask for one.

It is one small file that readers replace as a whole. Of two racing updates one is lost, and made again by the
next read. It holds no value from any row or filter, and nothing that goes wrong with it fails a read.
"""

import json
import logging
from collections.abc import Iterable

from storage_core import ambient
from storage_core.datafiles.paths import Path
from storage_core.format.layout import Layout
from storage_core.format.schema import TableSchema
from storage_core.variant_codec.shapes import MAX_STEPS, Steps, can_name_a_column

log = logging.getLogger("storage_core")

MAX_PATHS = 256
MAX_PATH_LENGTH = 512
KEPT_DAYS = 30

# By column id and steps: the day of the last read, and the reads, counted only as far as matters.
_Record = dict[tuple[int, Steps], tuple[int, int]]


def record(layout: Layout, schema: TableSchema, paths: Iterable[Path]) -> None:
    """Count one read of these paths. Once a path has enough reads, this writes at most once a day."""
    enough = schema.options.shred_after_reads
    read = {
        (schema.by_name[path.column].id, steps)
        for path in (paths if enough else ())
        if path.in_variant
        and not path.members
        and _can_shred(steps := tuple(s if isinstance(s, str) else 0 for s in path.steps))
    }
    if not read or enough is None:
        return
    try:
        before = _load(layout)
        after = before | {key: (_today(), min(before.get(key, (0, 0))[1] + 1, enough)) for key in read}
        after = dict(sorted(after.items(), key=lambda item: (-item[1][1], -item[1][0]))[:MAX_PATHS])
        if after != before:
            listed = [{"column": c, "steps": s, "day": day, "reads": n} for (c, s), (day, n) in after.items()]
            layout.store.put(
                _file(layout), json.dumps({"version": 1, "paths": listed}).encode(), durable=False
            )
    except Exception as error:  # noqa: BLE001 - readers may have no right to write
        log.debug("%s: the paths of a read were not recorded: %s", layout.name, error)


def often_read(layout: Layout, schema: TableSchema) -> dict[int, frozenset[Steps]]:
    """By column id, the paths that have earned a column. None have if the record cannot be read."""
    if (enough := schema.options.shred_after_reads) is None:
        return {}
    try:
        earned = [key for key, (_, reads) in _load(layout).items() if reads >= enough]
    except Exception as error:  # noqa: BLE001 - the rows are right however they are shredded
        log.warning("%s: the record of read paths was not used: %s", layout.name, error)
        return {}
    return {column: frozenset(steps for own, steps in earned if own == column) for column, _ in earned}


def _can_shred(steps: Steps) -> bool:
    named = all(can_name_a_column(step) if isinstance(step, str) else step == 0 for step in steps)
    return named and 0 < len(steps) <= MAX_STEPS and len(str(steps)) <= MAX_PATH_LENGTH


def _load(layout: Layout) -> _Record:
    """A damaged record counts as empty, and is replaced. One of a later version is an error, and stays."""
    try:
        document = json.loads(layout.store.read(_file(layout)))
        if document["version"] != 1:
            raise NotImplementedError(f"it is of version {document['version']}")
        found = {
            (int(p["column"]), tuple(p["steps"])): (int(p["day"]), int(p["reads"])) for p in document["paths"]
        }
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}
    return {key: use for key, use in found.items() if use[0] > _today() - KEPT_DAYS and _can_shred(key[1])}


def _file(layout: Layout) -> str:
    return f"{layout.root}/lakehouse/read-paths"


def _today() -> int:
    return ambient.now_ms() // 86_400_000
