"""From a job's source to the code that reads its messages."""

from typing import Any

from lakehouse_assets.cdc.envelopes.choice import Formats
from lakehouse_assets.cdc.sink.job import Job
from lakehouse_assets.cdc.sources.files.lister import is_under
from lakehouse_assets.cdc.sources.files.source import Files
from lakehouse_assets.cdc.sources.kafka.source import Topics
from lakehouse_assets.cdc.sources.messages import Input
from lakehouse_assets.cdc.sources.plugged import Plugged
from storage_core.errors import InvalidInput
from storage_core.files.store import open_store


def open_input(job: Job) -> Input:
    """The job's source, with its options checked. Nothing is connected to yet."""
    options = dict(job.source.options)
    lost, decimals = _choice(options, "lost", "fail", "skip"), _choice(options, "decimals", "text", "base64")
    source = _open(job, options)
    source.skips_lost, source.base64_decimals = lost == "skip", decimals == "base64"
    return source


def _open(job: Job, options: dict[str, Any]) -> Input:
    if job.own is not None:
        return Plugged(job.own, Formats.of(job.format, options, alone=True))
    formats = Formats.of(job.format, options)
    if job.source.kind == "kafka":
        return Topics(job.source, formats)
    store = open_store(job.source.path, {k: v for k, v in options.items() if k not in Formats.OPTIONS})
    if is_under(job.catalog.warehouse, store.root):
        raise InvalidInput(f"The warehouse lies within the source {store.root}. Move one of them.")
    return Files(store, formats)


def _choice(options: dict[str, Any], name: str, default: str, other: str) -> str:
    if (given := options.pop(name, default)) not in (default, other):
        raise InvalidInput(f"The source option {name} is {default} or {other}, not {given!r}.")
    return str(given)
