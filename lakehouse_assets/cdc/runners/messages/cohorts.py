"""Tables that read together, and how they part when files that they have read change."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import msgspec

from lakehouse_assets.cdc.sink.job import Job
from lakehouse_assets.cdc.sink.messages.target import MessageTarget
from lakehouse_assets.cdc.sources.files import changed
from lakehouse_assets.cdc.sources.files.source import Files
from lakehouse_assets.cdc.sources.ledger import Entry, Ledger, Mark
from lakehouse_assets.cdc.sources.messages import Listing
from storage_core.errors import LakehouseError
from storage_core.tasks import on_threads


@dataclass
class Cohort:
    """Tables that stand at the same place, and so read together. One cohort also looks out for new tables."""

    ledger: Ledger
    members: list[MessageTarget]
    discovering: bool = False


def settled(
    cohort: Cohort, source: Files, listing: Listing, job: Job, stop: Callable[[Cohort, LakehouseError], None]
) -> Iterator[Cohort]:
    """The cohort with its ledger true to the listing. Tables that go on from different places part."""
    ledger, members = cohort.ledger, {member.name: member for member in cohort.members}
    try:
        before = changed.predecessors(source.store, ledger, listing)
        if not before:
            yield cohort
            return
        marks = {member.name: member.marks(list(before.values())) for member in cohort.members}
        if cohort.discovering:
            marks[""] = dict.fromkeys(before.values(), Mark())
        tasks = [
            partial(
                changed.resume,
                *(source, listing[path], ledger.files[old], job.routes),
                {name: own[old] for name, own in marks.items()},
                rejecting=job.rejects is not None,
            )
            for path, old in before.items()
        ]
        resumed = dict(zip(before, on_threads(tasks), strict=True))
    except LakehouseError as error:
        stop(cohort, error)
        return

    parted: dict[tuple[Entry, ...], Cohort] = {}
    for name, own in marks.items():
        alone = Cohort(ledger, [members[name]]) if name else Cohort(ledger, [], discovering=True)
        outcomes = [resumption.entries[name] for resumption in resumed.values()]
        if failure := next((it for it in outcomes if isinstance(it, LakehouseError)), None):
            stop(alone, failure)
            continue
        entries = {path: it for path, it in zip(resumed, outcomes, strict=True) if isinstance(it, Entry)}
        if (place := tuple(entries.values())) not in parted:
            skipped = (o for p, it in resumed.items() for o, at in it.origins.items() if at < entries[p].end)
            parted[place] = Cohort(ledger.updated(dict.fromkeys(before.values()) | entries, skipped), [])
        parted[place].members += alone.members
        parted[place].discovering |= alone.discovering
        for member in alone.members:
            member.moved_marks |= dict.fromkeys(before.values())
            for path, old in before.items():
                mark = resumed[path].marks.get(name, own[old])
                member.moved_marks[path] = _carried(mark, entries[path], shifted=resumed[path].shifted)
    yield from parted.values()


def _carried(mark: Mark, entry: Entry, *, shifted: bool) -> Mark | None:
    if shifted and mark.steps:
        return msgspec.structs.replace(mark, steps=((entry.end, mark.position),))
    return mark if mark.count else None
