"""The binary log's events as a replica receives them: framed, checksummed and perhaps compressed."""

import secrets
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple
from uuid import uuid4

import pyarrow as pa

from lakehouse_assets.cdc.sources.database import PositionLost
from lakehouse_assets.cdc.sources.mysql.connection import Connection
from lakehouse_assets.cdc.sources.mysql.cursor import Cursor
from lakehouse_assets.cdc.sources.mysql.gtids import Gtids, Writer
from storage_core.errors import Corrupt, Unavailable, Unsupported

QUERY, XID, LOAD_QUERY, TABLE_MAP, INCIDENT, HEARTBEAT = 2, 16, 18, 19, 26, 27
GTID, ANONYMOUS_GTID, XA_PREPARE, TAGGED_GTID = 33, 34, 38, 42
WRITES, UPDATES, DELETES, PARTIAL_UPDATE = (23, 30), (24, 31), (25, 32), 39
ROWS = frozenset((*WRITES, *UPDATES, *DELETES, PARTIAL_UPDATE))

_ROTATE, _FORMAT, _PAYLOAD, _NEW_HEARTBEAT = 4, 15, 40, 41
_GIVEN = ROWS | {QUERY, XID, LOAD_QUERY, TABLE_MAP, INCIDENT, GTID, ANONYMOUS_GTID, XA_PREPARE, TAGGED_GTID}
_WITHOUT_EFFECT = {3, 5, 9, 11, 13, 14, 17, 28, 29, 35, 36, 37}
_IGNORABLE = 0x80
_DUMP, _DUMP_GTID, _NON_BLOCK = 0x12, 0x1E, 1
_HEADER = struct.Struct("<IB4xIIH")  # time, type, size, the next event's offset, flags

RawEvent = tuple[int, bytes]  # type and body


class Head(NamedTuple):
    """A transaction's GTID, the time of its commit on the server that wrote it, and its bytes in the log."""

    writer: Writer
    number: int
    micros: int
    size: int


class Binlog:
    """One reading of the log. `file`, `offset` and `size` are those of the latest event, which ends there.

    Unless it `waits` for more, the end of the log raises `Unavailable`.
    """

    def __init__(self, connection: Connection, *, waits: bool = True) -> None:
        self._connection, self._flags = connection, 0 if waits else _NON_BLOCK
        self.file, self.offset, self.size = "", 0, 0
        self.created: dict[str, int] = {}  # each file's time, in seconds

    def after(self, gtids: Gtids) -> Iterator[RawEvent]:
        """Every transaction but these, for ever."""
        wanted = gtids.encoded()
        request = struct.pack("<HIIQI", self._flags, _server_id(), 0, 4, len(wanted))
        return self._events(_DUMP_GTID, request + wanted)

    def at(self, file: str, offset: int = 4) -> Iterator[RawEvent]:
        """Everything from a place, for ever."""
        return self._events(_DUMP, struct.pack("<IHI", offset, self._flags, _server_id()) + file.encode())

    def _events(self, command: int, request: bytes) -> Iterator[RawEvent]:
        # A server drops an earlier reader with the same uuid or, lacking one, the same server id. Ours is
        # fresh each time, so that we displace neither another sync nor a real replica.
        for old, new, value in (
            ("master_binlog_checksum", "source_binlog_checksum", "NONE"),
            ("master_heartbeat_period", "source_heartbeat_period", 100_000_000),
            ("slave_uuid", "replica_uuid", str(uuid4())),
        ):
            self._connection.query(f"SET @{old} = %s, @{new} = %s", value, value)
        checksum = 0
        for packets in self._connection.packets(command, request):
            for packet in packets:
                if packet[0]:
                    raise Unavailable("the server ended the binary log, as it does when it shuts down.")
                seconds, kind, size, offset, flags = _HEADER.unpack_from(packet, 1)
                if kind == _FORMAT:  # each file says whether it has checksums
                    checksum, self.created[self.file] = 4 * (packet[-5] == 1), seconds
                    continue
                # The checksum of any bytes followed by their own checksum is this constant.
                if size != len(packet) - 1 or (checksum and zlib.crc32(memoryview(packet)[1:]) != 0x2144DF1C):
                    raise Corrupt(
                        f"the event after {self.file}:{self.offset} is damaged. Check it with mysqlbinlog."
                    )
                self.offset, self.size = offset or self.offset, size
                body = packet[20 : size + 1 - checksum]
                if kind in _GIVEN:
                    yield kind, body
                elif kind == _ROTATE:
                    self.offset, self.file = int.from_bytes(body[:8], "little"), body[8:].decode()
                else:
                    yield from self._others(kind, flags, body)

    def _others(self, kind: int, flags: int, body: bytes) -> Iterator[RawEvent]:
        if kind in (HEARTBEAT, _NEW_HEARTBEAT):
            yield HEARTBEAT, b""
        elif kind == _PAYLOAD:
            try:
                yield from self._unpacked(body)
            except OSError as error:  # as Arrow reports bad zstd
                raise ValueError(error) from None
        elif kind not in _WITHOUT_EFFECT and not flags & _IGNORABLE:
            raise Unsupported(
                f"the event that ends at {self.file}:{self.offset} has the unknown type {kind}."
            )

    def _unpacked(self, body: bytes) -> Iterator[RawEvent]:
        cursor, fields = Cursor(body), {}
        while tag := cursor.packed():
            fields[tag] = Cursor(cursor.counted()).packed()
        stream = pa.BufferReader(memoryview(body)[cursor.at :])
        if fields[2] == 0:
            stream = pa.CompressedInputStream(stream, "zstd")
        while header := stream.read(_HEADER.size):
            _, kind, size, _, flags = _HEADER.unpack(header)
            inner = stream.read(max(size - _HEADER.size, 0))
            if len(inner) != size - _HEADER.size or kind == _PAYLOAD:
                raise ValueError("a compressed transaction is incomplete")
            yield from [(kind, inner)] if kind in _GIVEN else self._others(kind, flags, inner)


def head_of(kind: int, body: bytes) -> Head:
    """Read a GTID event."""
    if kind == GTID:
        original = 49 if body[48] & 0x80 else 42  # a replica's own time comes first
        micros = int.from_bytes(body[original : original + 7], "little")
        size = Cursor(body, original + 7).packed()
        return Head((body[1:17], ""), int.from_bytes(body[17:25], "little"), micros, size)
    if kind == ANONYMOUS_GTID:
        raise PositionLost("the log has a transaction without a GTID, so gtid_mode was not always ON.")
    # A version, a size and a count, and then each field after its number: flags, uuid, number and tag.
    cursor = Cursor(body)
    numbers = [cursor.varint() for _ in range(26)]
    if (numbers[3], numbers[5], numbers[22], numbers[24]) != (0, 1, 2, 3):
        raise ValueError("a tagged GTID has unknown fields")
    writer, fields = (bytes(numbers[6:22]), cursor.take(numbers[25]).decode()), {}
    while 8 not in fields:  # 6 is the time, 7 the first server's if that differs, and 8 the size
        field = cursor.varint()
        fields[field] = cursor.varint()
    return Head(writer, numbers[23] >> 1, fields.get(7, fields[6]), fields[8])


def _server_id() -> int:
    return 2**31 + secrets.randbits(31)
