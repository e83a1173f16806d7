"""What an asset's partitions were computed from. It is committed with the rows, as the table's progress."""

from collections.abc import Sequence

import msgspec

from lakehouse_assets.common.positions import Seen
from storage_core import Corrupt, Table, Unsupported

WHOLE = ""  # The only key of an asset without partitions.

_VERSION = 1
_KEPT_KEYS = 2_000
_KEPT_RUNS = 100


class Write(msgspec.Struct, frozen=True):
    keys: tuple[str, ...]
    inputs: dict[str, Seen]
    code: str | None = None


class Ledger(msgspec.Struct, frozen=True):
    """The last write of each recently written partition, oldest first, and the latest runs that wrote."""

    version: int = _VERSION
    writes: tuple[Write, ...] = ()
    runs: tuple[str, ...] = ()
    forgot: bool = False  # Whether older partitions were dropped, so that absence does not mean unwritten.
    count: int = 0  # How many writes there have been.

    @classmethod
    def parse(cls, owner: str, text: str | None) -> "Ledger":
        try:
            if text is None:
                return cls()
            if msgspec.json.decode(text, type=_Versioned).version > _VERSION:
                raise Unsupported(
                    f"{owner} was last written by a newer release of lakehouse-assets. Upgrade."
                )
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise Corrupt(f"{owner}: the record of its inputs cannot be read: {error}.") from None

    @classmethod
    def of(cls, table: Table | None, feed: str | None) -> "Ledger":
        return cls.parse(table.name, table.progress(progress_name(feed))) if table else cls()

    def by_key(self) -> dict[str, Write]:
        return {key: write for write in self.writes for key in write.keys}

    def since(self, count: int) -> Sequence[Write]:
        """At least the writes that came after the first `count`, as far as they still stand."""
        return self.writes[count - self.count :] if count < self.count else ()

    def after(self, write: Write, run: str | None) -> "Ledger":
        """This ledger with one more write. It stays bounded, but never forgets that write."""
        replaced = set(write.keys)
        kept, room = [write], _KEPT_KEYS - len(write.keys)
        for old in reversed(self.writes):
            keys = tuple(key for key in old.keys if key not in replaced)
            if keys and room > 0:
                kept.append(Write(keys[-room:], old.inputs, old.code))
            room -= len(keys)
        forgot = self.forgot or sum(len(one.keys) for one in kept) < _KEPT_KEYS - room
        runs = (*self.runs, run)[-_KEPT_RUNS:] if run else self.runs
        return Ledger(_VERSION, tuple(reversed(kept)), runs, forgot, self.count + 1)

    def overtakes(self, earlier: "Ledger", write: Write, changes_of: Sequence[str]) -> bool:
        """Whether something written since `earlier` makes `write` wrong to commit.

        It does if it saw a newer input, or if it consumed changes that `write` has also read.
        """
        before, now = earlier.by_key(), self.by_key()
        for key in write.keys:
            if key not in now or (key in before and before[key].inputs == now[key].inputs):
                continue
            theirs = now[key].inputs
            if changes_of or any(
                theirs.get(n, Seen()).snapshot > s.snapshot for n, s in write.inputs.items()
            ):
                return True
        return False

    def text(self) -> str:
        return msgspec.json.encode(self).decode()


class _Versioned(msgspec.Struct):
    version: int


def progress_name(feed: str | None) -> str:
    return f"asset.{feed}" if feed else "asset"
