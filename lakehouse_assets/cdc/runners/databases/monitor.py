"""Looking at a database without syncing it: its news, its fitness, and taking a sync away."""

import time
from collections.abc import Sequence
from contextlib import closing

from lakehouse_assets.cdc.results import Finding, News, moment
from lakehouse_assets.cdc.runners.databases.session import Session, reopen, session_of
from lakehouse_assets.cdc.sink import reloads
from lakehouse_assets.cdc.sink.databases.keys import check_keys
from lakehouse_assets.cdc.sink.databases.mirror import Mirror, MustReload
from lakehouse_assets.cdc.sink.databases.state import Feed
from lakehouse_assets.cdc.sink.job import Job
from lakehouse_assets.cdc.sources.database import (
    Boundary,
    Busy,
    Diverged,
    Position,
    PositionLost,
    Rows,
    Wanted,
)
from lakehouse_assets.cdc.spec import Origin
from storage_core.errors import LakehouseError

# A table without changes counts as news once the source keeps this much log for it, so that a sync moves it.
IDLE_BYTES = 64 << 20
_LOOK_SECONDS = 3.0


def poll(job: Job) -> News:
    """Which tables a sync would have work for. It looks into the log for a few seconds at most."""
    with session_of(job) as session:
        database, mirrors = session.database, _mirrors(session)
        end = database.position()
        behind: set[str] = set()
        errors: dict[str, LakehouseError] = {}
        quiet, losses = [], session.losses(filter(session.is_ours, mirrors))
        for mirror in mirrors:
            try:
                if _needs_sync(session, mirror, losses.get(mirror)):
                    behind.add(mirror.name)
                elif mirror.streams:
                    quiet.append(mirror)
            except (LakehouseError, MustReload) as error:
                behind.add(mirror.name)
                if isinstance(error, LakehouseError):
                    mirror.stop(error)
                    errors[mirror.name] = mirror.result.error or error
        times = _changed(session, quiet, end)
        behind |= times.keys()
        retained = database.retained_bytes()
        lowest = min((it.holds for it in mirrors if it.holds and it.name in behind), default=None)
        return News(
            tables=tuple(mirror.name for mirror in mirrors if mirror.name in behind),
            bytes=(database.retained_bytes(lowest) or 0) if lowest else 0,
            since={name: at for name, ms in times.items() if (at := moment(ms))},
            errors=errors,
            retained_bytes=retained,
        )


def _needs_sync(session: Session, mirror: Mirror, loss: PositionLost | None) -> bool:
    """Whether a table needs a sync whatever the log holds."""
    if mirror.result.error:
        raise mirror.result.error
    if session.unbegun(mirror):
        return True
    if not (mirror.state and mirror.holds):
        return False
    if not mirror.settled:
        return True
    if isinstance(loss, Diverged):
        return True
    if loss:
        raise PositionLost(f"{loss} To go on, {mirror.how_to_reload}.")
    if any(session.differs(it.table, session.tables.get(it.table.origin)) for it in mirror.state.feeds):
        return True
    return (session.database.retained_bytes(mirror.holds) or 0) >= min(
        IDLE_BYTES, session.settings.max_retained
    )


def _changed(session: Session, mirrors: Sequence[Mirror], end: Position) -> dict[str, int]:
    """The tables with changes before `end`, and the time of the first. If time runs out, all may have."""
    feeds: dict[Origin, list[tuple[str, Feed]]] = {}
    for mirror in mirrors:
        for feed in mirror.state.feeds if mirror.state else ():
            if feed.position < end:
                feeds.setdefault(feed.table.origin, []).append((mirror.name, feed))
    if not feeds:
        return {}
    names = {name for own in feeds.values() for name, _ in own}
    start = min(feed.position for own in feeds.values() for _, feed in own)
    found: dict[str, int] = {}
    deadline = time.monotonic() + _LOOK_SECONDS
    try:
        with closing(session.database.log([own[0][1].table for own in feeds.values()], start)) as events:
            for event in events:
                if isinstance(event, Boundary):
                    if event.position >= end:
                        return found
                else:
                    for name, feed in feeds.get(event.origin, ()):
                        if event.at > feed.position:
                            found.setdefault(name, event.time_ms if isinstance(event, Rows) else 0)
                if len(found) == len(names) or time.monotonic() > deadline:
                    break
    except Busy:  # a sync is at it
        return {}
    except PositionLost:
        pass
    return dict.fromkeys(names, 0) | found


def preflight(job: Job) -> list[Finding]:
    """Everything that would keep the server or a table from being mirrored. It changes nothing."""
    with session_of(job) as session:
        findings, wanted = session.database.check_server(), []
        mirrors = _mirrors(session)
        losses = session.losses(filter(session.is_ours, mirrors))
        for mirror in mirrors:
            try:
                if mirror.result.error:
                    raise mirror.result.error
                check_keys(mirror, session.unbegun(mirror))
                if loss := losses.get(mirror):
                    raise loss
            except (MustReload, Diverged) as reason:
                problem = f"{mirror.full_name} will be loaded again, because {str(reason).rstrip('.')}."
                findings.append(Finding(problem, "", False))
            except PositionLost as error:
                findings.append(Finding(f"{mirror.full_name}: {error}", f"To go on, {mirror.how_to_reload}."))
            except LakehouseError as error:
                problem, stop, fix = str(error).removeprefix(f"{mirror.full_name}: ").partition(". ")
                findings.append(Finding(f"{mirror.full_name}: {problem}{stop.strip()}", fix))
                continue
            wanted += [Wanted(it, mirror.spec.append_only, mirror.name) for it in session.sources(mirror)]
        by_table = session.database.check_tables(wanted) if wanted else {}
        return list(dict.fromkeys([*findings, *(finding for own in by_table.values() for finding in own)]))


def remove(job: Job) -> list[str]:
    """Drop what the sync has made at the source. The tables keep their rows, until a sync loads them."""
    with session_of(job) as session:
        removed = session.database.remove()
        for mirror in session.readers() if removed else ():
            if mirror.main and mirror.begun:
                mirror.mark("its sync had been removed")
                reloads.drop_branches(mirror.main)
        return removed


def _mirrors(session: Session) -> list[Mirror]:
    session.survey()
    mirrors = list(session.mirrors.values())
    reopen([mirror for mirror in mirrors if mirror.stale])
    return mirrors
