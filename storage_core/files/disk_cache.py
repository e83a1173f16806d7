"""Blocks in a local folder that several processes share."""

import fcntl
import hashlib
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path

from storage_core import ambient
from storage_core.files.locks import locked

# Only files named so are ever counted or deleted. The digit is the version of their layout.
_OURS = re.compile(r"([0-9a-f]{12}-)?[0-9a-f]{40}(\.[0-9a-f-]{36})?\.block1")
_TABLE_ROOT = re.compile(r".*\.db/[^/]+(?=/)")
_PAGE_BYTES = 4096


class DiskCache:
    """Each block is a file: a CRC-32 of its key and bytes, then the bytes. It appears by rename, unsynced.

    A damaged, vanished or unwritable block is a miss. The processes keep one running total, under a lock.
    """

    def __init__(self, folder: Path, capacity: int) -> None:
        self.folder, self.capacity = folder, capacity
        self.hits = self.misses = 0
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._admit(None)

    @property
    def size(self) -> int:
        """The bytes in the folder, whoever put them there."""
        return sum(size for _, size, _ in self._blocks())

    def find(self, key: str) -> bytes | None:
        """A block, if it is there and sound."""
        path = self._path(key)
        with suppress(OSError):
            with path.open("rb") as file:
                checksum, data = file.read(4), file.read()
            if checksum == _checksum(key, data):
                os.utime(path)
                self.hits += 1
                return data
        self.misses += 1
        return None

    def put(self, key: str, data: bytes) -> None:
        """Store a block, and delete the least recently used to make room."""
        if _on_disk(len(data) + 4) <= self.capacity:
            with suppress(OSError):
                self._admit((self._path(key), _checksum(key, data) + data))

    def clear(self, root: str | None = None) -> None:
        """Delete every block, or those of the table in one folder."""
        mark = "" if root is None else _digest(root)[:12]
        for _, _, path in self._blocks():
            if path.name.startswith(mark):
                path.unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        root = found[0] if (found := _TABLE_ROOT.match(key)) else ""
        return self.folder / f"{_digest(root)[:12]}-{_digest(key)}.block1"

    def _admit(self, block: tuple[Path, bytes] | None) -> None:
        """The total is raised first and only a recount lowers it, so a crash cannot leave it too low."""
        needed = _on_disk(len(block[1])) if block else 0
        ledger = os.open(self.folder / "lakehouse-cache.total", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if not locked(ledger, seconds=0.2):  # a process that hangs there must not hold up reads
                return
            stored = os.pread(ledger, 8, 0)
            total = int.from_bytes(stored, "big")
            if block is None or len(stored) < 8 or total + needed > self.capacity:
                total = self._trim(self.capacity * 9 // 10 - needed if block else self.capacity)
            os.pwrite(ledger, (total + needed).to_bytes(8, "big"), 0)
            if block:
                draft = block[0].with_suffix(f".{ambient.new_id()}.block1")
                draft.write_bytes(block[1])
                draft.replace(block[0])
        finally:
            fcntl.flock(ledger, fcntl.LOCK_UN)  # closing alone would leave it to a child forked meanwhile
            os.close(ledger)

    def _trim(self, limit: int) -> int:
        blocks = sorted(self._blocks())
        total = sum(size for _, size, _ in blocks)
        for _, size, path in blocks:
            if total > limit or path.name[12] != "-":  # one that names no table would outlast a drop
                path.unlink(missing_ok=True)
                total -= size
        return total

    def _blocks(self) -> list[tuple[int, int, Path]]:
        found = []
        with suppress(FileNotFoundError), os.scandir(self.folder) as entries:
            for entry in entries:
                if _OURS.fullmatch(entry.name):
                    with suppress(FileNotFoundError):
                        stat = entry.stat()
                        found.append((stat.st_mtime_ns, _on_disk(stat.st_size), Path(entry.path)))
        return found


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:40]


def _on_disk(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES


def _checksum(key: str, data: bytes) -> bytes:
    return zlib.crc32(data, zlib.crc32(key.encode(errors="replace"))).to_bytes(4, "big")
