"""A topic written in transactions, each of which also stores a note of how far the writer has come.

The note is the metadata of a consumer group's offset, the one thing besides messages that a transaction can
hold. A newer writer of the same name fences this one off.
"""

import re
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lakehouse_assets.clients.address import Address
from lakehouse_assets.clients.kafka import Cluster
from lakehouse_assets.clients.kafka_settings import client_settings, timeout_of
from lakehouse_assets.publish.messages import Message
from storage_core.errors import CommitConflict, InvalidInput, LakehouseError, Unavailable

_PRODUCER = {
    "partitioner": "murmur2_random",  # as in Java, so that a key goes where Debezium would send it
    "compression.type": "lz4",  # every message repeats its schema
    "linger.ms": 20,
    "queue.buffering.max.kbytes": 65_536,
}
_FENCED = ("_FENCED", "PRODUCER_FENCED", "INVALID_PRODUCER_EPOCH")
_FORBIDDEN = ("TOPIC", "GROUP", "TRANSACTIONAL_ID", "CLUSTER")


class Topic:
    """The topic that an address names, for the writer of one table."""

    def __init__(self, address: Address, table: str) -> None:
        if address.kind != "kafka" or not re.fullmatch(r"[\w.-]{1,249}", address.path, re.ASCII):
            raise InvalidInput(f"{address} is not one topic. Write it as kafka://host:9092/topic.")
        self.address, self.name = address, address.path
        settings = client_settings(address, ["timeout"])
        self._id = str(settings.pop("transactional.id", f"lakehouse.{table}.{self.name}"))
        self._group = str(settings.pop("group.id", self._id))
        self._cluster = Cluster(address, settings | {"group.id": self._group}, timeout_of(address))
        self._settings = _PRODUCER | settings | {"transactional.id": self._id}
        self._library, self._timeout = self._cluster.library, self._cluster.timeout
        self._producer: Any = None
        self._membership: Any = None
        self._failed: list[Any] = []
        self._began: float | None = None

    @property
    def open_seconds(self) -> float:
        """For how long messages have waited for a commit."""
        return 0.0 if self._began is None else time.monotonic() - self._began

    def identity(self) -> tuple[int, int]:
        """What tells the cluster from others, and the topic from an earlier one of its name."""
        own = self._cluster.describe([self.name])[self.name][1] or 0
        with self._cluster.consumer() as consumer:
            cluster = consumer.list_topics(self.name, self._timeout).cluster_id
        return zlib.crc32(f"{cluster}/{self.name}".encode()), own

    def claim(self) -> str | None:
        """Fence off earlier writers, abort what they left open, and give the last note."""
        self._producer = self._cluster.made(self._library.Producer, self._settings)
        with self._cluster.consumer() as consumer, self._errors():
            self._producer.init_transactions(self._timeout)
            self._membership = consumer.consumer_group_metadata()
            (stored,) = consumer.committed([self._library.TopicPartition(self.name, 0)], self._timeout)
            if stored.error:
                raise self._failure(stored.error)
        return str(stored.metadata) if stored.offset >= 0 else None

    def send(self, messages: Iterable[Message]) -> int:
        """Add messages to the transaction, and count those with a value."""
        count, produce, failed = 0, self._producer.produce, self._failed.append

        def delivered(error: Any, _: Any) -> None:
            if error:
                failed(error)

        with self._errors():
            self._begin()
            for key, value in messages:
                while True:
                    try:
                        produce(self.name, value, key, on_delivery=delivered)
                        break
                    except BufferError:
                        self._producer.poll(0.05)
                count += value is not None
            self._producer.poll(0)
        return count

    def commit(self, note: str) -> None:
        """Show what was sent to readers, together with the note."""
        with self._errors():
            self._begin()
            offset = self._library.TopicPartition(self.name, 0, 0, note)
            self._producer.send_offsets_to_transaction([offset], self._membership, self._timeout)
            self._producer.commit_transaction(self._timeout)
            self._began = None

    def close(self) -> None:
        """Abort an open transaction, which would hold up readers until it timed out, and disconnect."""
        if self._began is not None:
            with suppress(self._library.KafkaException):
                self._producer.abort_transaction(min(self._timeout, 5))
        self._producer = self._began = None
        self._cluster.close()

    def _begin(self) -> None:
        if self._began is None:
            self._producer.begin_transaction()
            self._began = time.monotonic()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except self._library.KafkaException as raised:
            error = raised.args[0]
            raise self._failure(self._failed[0] if self._failed and not error.fatal() else error) from None

    def _failure(self, error: Any) -> LakehouseError:
        name, text = error.name(), self.address.scrub(error.str())
        if name in _FENCED or (name == "_FATAL" and "fenced" in text):
            return CommitConflict(f"{self.address}: another publisher of this table has taken over.")
        if name.removesuffix("_AUTHORIZATION_FAILED") in _FORBIDDEN:
            return InvalidInput(
                f"{self.address}: {text}. The user needs Write and Read on the topic, Read on the group "
                f"{self._group}, and Write on the transactional id {self._id}."
            )
        if name in ("MSG_SIZE_TOO_LARGE", "RECORD_LIST_TOO_LARGE"):
            return InvalidInput(
                f"{self.address}: a row is too large for a message. Raise the option message.max.bytes and "
                "the topic's max.message.bytes, or publish fewer columns."
            )
        if name == "INVALID_RECORD":
            return InvalidInput(
                f"{self.address}: {text}. A compacted topic needs a table with a primary key."
            )
        if name == "_TIMED_OUT":
            return Unavailable(f"{self.address}: the brokers did not answer in time. Publish again.")
        return self._cluster.failure(error, self.name)
