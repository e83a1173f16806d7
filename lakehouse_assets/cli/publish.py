"""The `publish` command."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from lakehouse_assets.cli import arguments
from lakehouse_assets.cli.arguments import Follow, Interval, Output, TableName, Warehouse, repeated
from lakehouse_assets.cli.output import Format, complain
from lakehouse_assets.cli.progress import working
from lakehouse_assets.cli.report import report
from storage_core.errors import Unavailable

if TYPE_CHECKING:
    from lakehouse_assets.cdc import Published
    from lakehouse_assets.publish.publisher import Publisher

_RETRY_SECONDS = 5.0
_FIELDS = ("table", "topic", "messages", "snapshot", "warnings")


def publish(
    name: TableName,
    topic: Annotated[
        str, typer.Argument(envvar="LAKEHOUSE_TOPIC", help="kafka://host:port/topic.", show_default=False)
    ],
    *,
    warehouse: Warehouse,
    columns: Annotated[str | None, typer.Option(metavar="COL,COL", help="Only these, and the key.")] = None,
    schemas: Annotated[bool, typer.Option(help="Whether each message carries its schema.")] = True,
    topic_option: Annotated[list[str] | None, repeated("KEY=VALUE", "A setting of Kafka's client.")] = None,
    follow: Follow = False,
    interval: Interval = None,
    output: Output = Format.TABLE,
) -> None:
    """Send a table's changes to a Kafka topic, exactly once.

    The messages are Debezium's JSON: first the table's rows, then each commit's changes.

    Examples:
      lakehouse publish dws.revenue kafka://broker:9092/revenue
      lakehouse publish dws.revenue kafka://broker:9092/revenue --no-schemas --follow
    """
    pause, options = arguments.pause(interval, follow=follow), arguments.pairs(topic_option, "--topic-option")

    from lakehouse_assets.clients.address import parse
    from lakehouse_assets.publish.publisher import Publisher

    address, table = parse(topic, options), arguments.existing(warehouse).table(name)
    connect = partial(Publisher, table, address, columns=arguments.names(columns), schemas=schemas)
    header = True
    for sent in _following(connect, pause.total_seconds()) if follow else [_once(connect, name)]:
        for warning in sent.warnings:
            complain(f"warning: {name}: {warning}")
        if sent.messages or not follow:
            values = (name, str(address), sent.messages, sent.snapshot, sent.warnings)
            report(_FIELDS, [dict(zip(_FIELDS, values, strict=True))], output, header=header)
            header = False


def _once(connect: "Callable[[], Publisher]", name: str) -> "Published":
    with working(f"Publishing {name}"), closing(connect()) as publisher:
        return publisher.catch_up()


def _following(connect: "Callable[[], Publisher]", seconds: float) -> "Iterator[Published]":
    """For ever. While Kafka or the store is away, the reason is said once."""
    told = ""
    while True:
        try:
            with closing(connect()) as publisher:
                while True:
                    yield publisher.catch_up()
                    told = ""
                    time.sleep(seconds)
        except Unavailable as error:
            if told != str(error):
                complain(f"error: {(told := str(error))}")
            time.sleep(_RETRY_SECONDS)
