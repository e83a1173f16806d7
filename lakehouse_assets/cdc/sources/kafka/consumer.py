"""Reading stretches of partitions, every committed message of each or an error."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lakehouse_assets.cdc.envelopes.pieces import Piece, Records
from lakehouse_assets.clients.kafka import Cluster, Partition
from storage_core.errors import Unavailable

_LOT = 4096
# The client looks for its group although it joins none, and may be refused that.
_HARMLESS = ("GROUP_AUTHORIZATION_FAILED", "COORDINATOR_NOT_AVAILABLE", "NOT_COORDINATOR")


def partition_of(path: str) -> Partition:
    """The topic and the number in a partition's path."""
    topic, _, number = path.partition("/")
    return topic, int(number)


def fetch(cluster: Cluster, pieces: Sequence[Piece], firsts: Sequence[int]) -> Iterator[tuple[int, Records]]:
    """Lots of messages with their piece's index. `firsts` are the offsets at which the partitions begin."""
    todo = {partition_of(it.file.path): at for at, it in enumerate(pieces) if it.start < it.stop}
    if not todo:
        return
    # The message before a piece is read too: a tombstone means more unless that one is its delete.
    begins = [
        max(piece.start - 1, min(first, piece.start)) for piece, first in zip(pieces, firsts, strict=True)
    ]
    follows: list[Any] = [None] * len(pieces)
    place = cluster.library.TopicPartition
    with cluster.consumer() as consumer:
        consumer.incremental_assign([place(*partition, begins[at]) for partition, at in todo.items()])
        while todo:
            lots, ends = _next_lots(cluster, consumer)
            done = {it for it, end in ends.items() if it in todo and end >= pieces[todo[it]].stop}
            for partition, messages in lots.items():
                if (at := todo.get(partition)) is None:
                    continue
                piece = pieces[at]
                offsets = np.fromiter((message.offset() for message in messages), np.int64, len(messages))
                if (follows[at] is not None and offsets[0] <= follows[at].offset()) or (
                    np.diff(offsets) <= 0
                ).any():
                    raise Unavailable(f"{piece.file.path} went back while it was read. Run the sync again.")
                low, high = offsets.searchsorted([piece.start, piece.stop])
                if low < high:
                    before = messages[low - 1] if low else follows[at]
                    yield at, _records(messages[low:high], offsets[low:high], piece, partition[0], before)
                follows[at] = messages[-1]
                if offsets[-1] >= piece.stop - 1:
                    done.add(partition)
            if done:
                consumer.incremental_unassign([place(*partition) for partition in done])
                todo = {partition: at for partition, at in todo.items() if partition not in done}


def _next_lots(cluster: Cluster, consumer: Any) -> tuple[dict[Partition, list[Any]], dict[Partition, int]]:
    """Some messages by partition, and the ends that were reached. Not every offset holds a message."""
    deadline = time.monotonic() + cluster.timeout
    lots: dict[Partition, list[Any]] = defaultdict(list)
    ends: dict[Partition, int] = {}
    while not (lots or ends):
        if time.monotonic() > deadline:
            raise cluster.silence()
        first = consumer.poll(0.2)
        for message in () if first is None else (first, *consumer.consume(_LOT, 0)):
            if (error := message.error()) is None:
                lots[message.topic(), message.partition()].append(message)
            elif error.name() == "_PARTITION_EOF":
                ends[message.topic(), message.partition()] = message.offset()
            elif error.name() == "_AUTO_OFFSET_RESET":
                raise Unavailable(
                    f"{message.topic()}/{message.partition()} lost messages while it was read. "
                    "Run the sync again, to learn whether they were needed."
                )
            elif error.name() not in _HARMLESS:
                raise cluster.failure(error, message.topic() or "")
    return lots, ends


def _records(messages: list[Any], offsets: Any, piece: Piece, topic: str, before: Any) -> Records:
    times = np.fromiter((message.timestamp()[1] for message in messages), np.int64, len(messages))
    return Records(
        [message.value() or b"" for message in messages],
        offsets,
        piece.table,
        keys=[message.key() for message in messages],
        times=np.maximum(times, 0),
        topic=topic,
        follows=(None, b"") if before is None else (before.key(), before.value() or b""),
    )
