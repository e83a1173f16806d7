"""Connections to a cluster, and its failures as our errors."""

import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, TypeVar

from lakehouse_assets.clients.address import Address
from lakehouse_assets.common import extras
from storage_core.errors import InvalidInput, LakehouseError, NotFound, Unavailable

T = TypeVar("T")
Partition = tuple[str, int]

_READER = {
    "fetch.wait.max.ms": 20,  # a fetch that waits for news holds up the next piece's first
    "fetch.queue.backoff.ms": 5,
    "queued.max.messages.kbytes": 8192,  # what is fetched beyond a piece is wasted
    "fetch.max.bytes": 8 * 2**20,
    "check.crcs": True,
}
_ALWAYS = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
}
_DOWN_SECONDS = 2.0  # a cluster that refuses every connection for so long is not waited for


class Cluster:
    """An admin client and a pool of consumers, made when first needed. A pickled one connects anew."""

    def __init__(self, address: Address, settings: Mapping[str, Any], timeout: float) -> None:
        self.address, self.settings, self.timeout = address, settings, timeout
        self.library = extras.require("kafka")
        self._lock = threading.Lock()
        self._admin: Any = None
        self._idle: list[Any] = []
        self._troubles: list[Any] = []  # what the clients reported since the last success

    def __reduce__(self) -> tuple[Any, ...]:
        return Cluster, (self.address, self.settings, self.timeout)

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect."""
        consumers, self._idle, self._admin = getattr(self, "_idle", []), [], None
        for consumer in consumers:
            consumer.close()

    def topics(self) -> list[str]:
        """The topics that the user may see."""
        return list(self._asking(lambda admin: admin.list_topics(timeout=self.timeout).topics))

    def describe(self, topics: Sequence[str]) -> dict[str, tuple[list[int], int | None]]:
        """Each topic's partitions, and a checksum of its id if the brokers have ids."""

        def ask(admin: Any) -> dict[str, tuple[list[int], int | None]]:
            found = {}
            names = self.library.TopicCollection(list(topics))
            for name, future in admin.describe_topics(names, request_timeout=self.timeout).items():
                topic = self._result(future, name)
                halves = (
                    topic.topic_id.get_most_significant_bits(),
                    topic.topic_id.get_least_significant_bits(),
                )
                identity = zlib.crc32(repr(halves).encode()) if any(halves) else None
                found[name] = sorted(partition.id for partition in topic.partitions), identity
            return found

        return self._asking(ask) if topics else {}

    def offsets(self, partitions: Sequence[Partition], which: str | int) -> dict[Partition, tuple[int, int]]:
        """The "earliest" or "latest" offsets, or the first from a time on, each with its time. -1 is none."""
        specs = import_module("confluent_kafka.admin").OffsetSpec
        spec = getattr(specs, which)() if isinstance(which, str) else specs.for_timestamp(which)
        level = self.library.IsolationLevel[
            str(self.settings.get("isolation.level", "read_committed")).upper()
        ]

        def ask(admin: Any) -> dict[Partition, tuple[int, int]]:
            asked = {self.library.TopicPartition(*partition): spec for partition in partitions}
            futures = admin.list_offsets(asked, isolation_level=level, request_timeout=self.timeout)
            found = {(it.topic, it.partition): self._result(own, it.topic) for it, own in futures.items()}
            return {partition: (it.offset, it.timestamp) for partition, it in found.items()}

        return self._asking(ask) if partitions else {}

    def commit(self, offsets: Mapping[Partition, int]) -> None:
        """Store offsets under the settings' `group.id`."""
        listed = [self.library.TopicPartition(*partition, offset) for partition, offset in offsets.items()]
        group = [self.library.ConsumerGroupTopicPartitions(self.settings["group.id"], listed)]

        def ask(admin: Any) -> None:
            for future in admin.alter_consumer_group_offsets(group, request_timeout=self.timeout).values():
                for partition in self._result(future, "").topic_partitions:
                    if partition.error:
                        raise self.failure(partition.error, partition.topic)

        self._asking(ask)

    @contextmanager
    def consumer(self) -> Iterator[Any]:
        """A consumer without partitions, for one thread. It joins no group."""
        with self._lock:
            consumer = self._idle.pop() if self._idle else None
        if consumer is None:
            settings = {"group.id": "lakehouse-assets", **_READER, **self.settings, **_ALWAYS}
            consumer = self.made(self.library.Consumer, settings)
        try:
            yield consumer
        except self.library.KafkaException as error:
            raise self.failure(error.args[0]) from None
        finally:
            with suppress(self.library.KafkaException):
                consumer.unassign()
                with self._lock:
                    self._idle.append(consumer)

    def failure(self, error: Any, topic: str = "") -> LakehouseError:
        """Our error for one of the client's, classed by what the caller should do."""
        name, text = error.name(), self.address.scrub(error.str())
        if name == "TOPIC_AUTHORIZATION_FAILED":
            return InvalidInput(
                f"{self.address}: the user may not read the topic {topic}. Grant it: kafka-acls.sh --add "
                f"--allow-principal User:NAME --operation Read --topic {topic or 'TOPIC'}"
            )
        if name in ("UNKNOWN_TOPIC_OR_PART", "_UNKNOWN_TOPIC", "_UNKNOWN_PARTITION"):
            return NotFound(f"{self.address}: there is no topic {topic}. Check its name, or create it.")
        if name in ("_AUTHENTICATION", "SASL_AUTHENTICATION_FAILED"):
            advice = "Check the user, the password and sasl.mechanism"
            return InvalidInput(f"{self.address}: the login was refused ({text}). {advice}.")
        if name == "_SSL":
            advice = "Check ssl.ca.location, the host's name, and that this port speaks TLS"
            return InvalidInput(f"{self.address}: TLS failed ({text}). {advice}.")
        return Unavailable(f"{self.address}: {text}. Try again.")

    def silence(self) -> LakehouseError:
        """The error for a cluster that does not answer, with the likeliest cause that was reported."""
        causes = [it for it in self._troubles if it.name() != "_ALL_BROKERS_DOWN"]
        if refusal := next((it for it in causes if it.name() in ("_AUTHENTICATION", "_SSL")), None):
            return self.failure(refusal)
        cause = f" ({self.address.scrub(causes[-1].str())})" if causes else ""
        return Unavailable(
            f"{self.address}: the brokers do not answer{cause}. Check the address, the listeners that they "
            "advertise, and whether they need TLS or SASL (security.protocol)."
        )

    def _asking(self, ask: Callable[[Any], T]) -> T:
        """An answer, asked for again while partitions change their leaders."""
        deadline = time.monotonic() + self.timeout
        self._troubles.clear()
        while True:
            try:
                return ask(self._connected())
            except self.library.KafkaException as error:
                self._admin = None
                raise self.failure(error.args[0]) from None
            except _Moving as moving:
                if time.monotonic() > deadline:
                    raise self.failure(*moving.args) from None
                time.sleep(0.1)

    def _connected(self) -> Any:
        if self._admin is None:
            self._admin = self.made(import_module("confluent_kafka.admin").AdminClient, self.settings)
            self._result(self._admin.describe_cluster(request_timeout=self.timeout), "")
        return self._admin

    def made(self, kind: Callable[[dict[str, Any]], Any], settings: Mapping[str, Any]) -> Any:
        """A client whose troubles `silence` can tell of."""
        troubles = self._troubles

        def note(error: Any) -> None:
            troubles[:] = [*troubles[-20:], error]

        try:
            return kind({**settings, "error_cb": note})
        except (self.library.KafkaException, TypeError, ValueError) as error:
            text = error.args[0].str() if isinstance(error, self.library.KafkaException) else error
            raise InvalidInput(f"{self.address}: {self.address.scrub(text)}. Mend the option.") from None

    def _result(self, future: Future[Any], topic: str) -> Any:
        started = time.monotonic()
        while not wait([future], 0.05).done:
            self._admin.poll(0)
            names, waited = {it.name() for it in self._troubles}, time.monotonic() - started
            down = "_ALL_BROKERS_DOWN" in names and waited > _DOWN_SECONDS
            if down or names & {"_AUTHENTICATION", "_SSL"} or waited > self.timeout + 1:
                self._admin = None
                raise self.silence()
        try:
            return future.result()
        except self.library.KafkaException as raised:
            error = raised.args[0]
        if error.name() in ("_TIMED_OUT", "_TRANSPORT"):
            self._admin = None
            raise self.silence()
        if error.name() in ("NOT_LEADER_FOR_PARTITION", "LEADER_NOT_AVAILABLE", "OFFSET_NOT_AVAILABLE"):
            raise _Moving(error, topic)
        raise self.failure(error, topic)


class _Moving(Exception):
    """A partition is between two leaders."""
