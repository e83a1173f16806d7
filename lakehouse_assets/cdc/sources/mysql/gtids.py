"""Sets of global transaction ids, which name a place in the log on every server of a cluster."""

import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from uuid import UUID

Writer = tuple[bytes, str]  # a server's uuid, and a tag or ""


class Gtids:
    """For each writer, the bounds of half-open intervals of transaction numbers, in order."""

    def __init__(self, text: str = "") -> None:
        self._bounds: dict[Writer, list[int]] = {}
        for entry in filter(None, "".join(text.split()).split(",")):
            server, *parts = entry.split(":")
            tag = ""
            for part in parts:
                if not part[0].isdigit():
                    tag = part
                    continue
                first, _, last = part.partition("-")
                bounds = self._bounds.setdefault((UUID(server).bytes, tag), [])
                bounds += [int(first), int(last or first) + 1]

    def __str__(self) -> str:
        return ",".join([_entry(writer, *bounds) for writer, bounds in sorted(self._bounds.items())])

    def __contains__(self, transaction: tuple[Writer, int]) -> bool:
        return bisect_right(self._bounds.get(transaction[0], []), transaction[1]) % 2 == 1

    def __le__(self, other: "Gtids") -> bool:
        for writer, bounds in self._bounds.items():
            theirs = other._bounds.get(writer, [])
            for start, end in _spans(bounds):
                at = bisect_right(theirs, start)
                if at % 2 == 0 or theirs[at] < end:
                    return False
        return True

    def count(self) -> int:
        """How many transactions there are."""
        return sum(end - start for bounds in self._bounds.values() for start, end in _spans(bounds))

    def servers(self) -> set[str]:
        """The uuids of the servers that wrote them."""
        return {_name((server, "")) for server, _ in self._bounds}

    def lasts(self, *, beyond: "Gtids") -> "Gtids":
        """The last transaction of each writer, unless `beyond` has it."""
        lasts = ((writer, bounds[-1] - 1) for writer, bounds in self._bounds.items())
        return Gtids(",".join(spelled(*it) for it in lasts if it not in beyond))

    def without(self, some: "Gtids") -> "Gtids":
        """These transactions less some of them."""
        rest = Gtids()
        for writer, bounds in self._bounds.items():
            if left := sorted({*bounds} ^ {*some._bounds.get(writer, ())}):
                rest._bounds[writer] = left
        return rest

    def add(self, writer: Writer, number: int) -> bool:
        """Add a transaction, and tell whether it is new."""
        bounds = self._bounds.setdefault(writer, [])
        at = bisect_right(bounds, number)
        if at % 2:
            return False
        follows = at > 0 and bounds[at - 1] == number
        precedes = at < len(bounds) and bounds[at] == number + 1
        bounds[at - follows : at + precedes] = [number, number + 1][follows : 2 - precedes]
        return True

    def encoded(self) -> bytes:
        """The set as a replica sends it. Servers before 8.3 know only the form without tags."""
        tagged = any(tag for _, tag in self._bounds)
        count = len(self._bounds)
        parts = [struct.pack("<Q", 1 << 56 | count << 8 | 1 if tagged else count)]
        for (server, tag), bounds in sorted(self._bounds.items()):
            label = bytes([len(tag) << 1]) + tag.encode() if tagged else b""
            parts += [server, label, struct.pack(f"<{len(bounds) + 1}Q", len(bounds) // 2, *bounds)]
        return b"".join(parts)


def spelled(writer: Writer, number: int) -> str:
    """One transaction's GTID."""
    return f"{_name(writer)}:{number}"


def _spans(bounds: Sequence[int]) -> Iterator[tuple[int, int]]:
    return zip(bounds[::2], bounds[1::2], strict=True)


@lru_cache(maxsize=1024)  # a set is written out after each transaction, which changes one entry
def _entry(writer: Writer, *bounds: int) -> str:
    spans = [f"{start}-{end - 1}" if end - start > 1 else str(start) for start, end in _spans(bounds)]
    return ":".join([_name(writer), *spans])


@lru_cache(maxsize=1024)
def _name(writer: Writer) -> str:
    return f"{UUID(bytes=writer[0])}:{writer[1]}".rstrip(":")
