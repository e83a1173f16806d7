"""Decoded changes that wait for their transaction's end, in memory or in a temporary file."""

import tempfile
from collections.abc import Iterator
from typing import IO

import pyarrow as pa

from storage_core.errors import Unavailable

_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4")


class Pending:
    """Blocks of rows in the order of their arrival. Their columns may differ."""

    def __init__(self) -> None:
        self.bytes = 0  # in memory
        self._blocks: list[pa.Table] = []
        self._spilled: list[tuple[int, int]] = []
        self._file: IO[bytes] | None = None

    def add(self, block: pa.Table) -> None:
        """Take another."""
        self._blocks.append(block)
        self.bytes += block.nbytes

    def spill(self) -> None:
        """Move what is in memory to a file that has no name, so that a kill leaves nothing behind."""
        try:
            for block in self._blocks:
                self._file = self._file or tempfile.TemporaryFile(suffix="-lakehouse")  # noqa: SIM115
                sink = pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, block.schema, options=_OPTIONS) as writer:
                    writer.write_table(block)
                self._spilled.append((self._file.seek(0, 2), self._file.write(sink.getvalue())))
        except OSError as error:
            raise Unavailable(
                f"cannot spill changes to {tempfile.gettempdir()}: {error}. Point TMPDIR at a disk with room."
            ) from error
        self._blocks, self.bytes = [], 0

    def __iter__(self) -> Iterator[pa.Table]:
        for start, size in self._spilled:
            assert self._file is not None
            self._file.seek(start)
            yield pa.ipc.open_stream(self._file.read(size)).read_all()
        yield from self._blocks

    def close(self) -> None:
        """Drop them all."""
        if self._file:
            self._file.close()
        self.bytes, self._blocks, self._spilled, self._file = 0, [], [], None
