"""Finding, building and refreshing the copy of one bucket.

Nothing here can fail a lookup: where there is no copy, the caller reads the table's files.
"""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from weakref import WeakValueDictionary

import pyarrow as pa

from storage_core import ambient
from storage_core.datafiles.parquet import ROW_GROUP_ROWS
from storage_core.errors import LakehouseError, NotFound
from storage_core.files.cache import MAPPED, BoundedCache, lookup_folder
from storage_core.files.store import Store
from storage_core.format.layout import MissingFile
from storage_core.format.schema import INSERT, TableSchema
from storage_core.history.view import View
from storage_core.lookup.advance import Advance, as_records, plan_advance, state_of
from storage_core.lookup.probe import firsts
from storage_core.lookup.segment import Damaged, Segment, Shape, State, TooLarge, write_segment
from storage_core.lookup.stack import Stack
from storage_core.lsm.bucket import Bucket
from storage_core.lsm.reader import BucketReader

_log = logging.getLogger(__name__)

# Snapshot id, digest of the bucket's files, and a name of its own. The last digit is the layout's version.
_SEGMENT = re.compile(r"(\d+)\.([0-9a-f]{40})\.[0-9a-f-]{36}\.rows1")

# Costs are counted in rows decoded. Opening files costs so many, and copying a row so many times one.
_FIXED_COST, _COPY_COST = 10_000, 4
_LARGEST_ADVANCE_BYTES = 32 << 20
_SMALL_ROWS = 4096
_VERSIONS_KEPT = 3
_WAIT_SECONDS = 120
_TOUCH_MS = 60_000
_SWEEP_MS = 600_000
_LEAST_WEIGHT = 1 << 20  # a process may have only so many mappings

_segments: WeakValueDictionary[Path, Segment] = WeakValueDictionary()
_swept_ms: dict[str, int] = {}


@dataclass
class _Account:
    """What this process has spent on one bucket for want of a copy."""

    spent: int = 0
    too_large_for: int = 0


_ACCOUNTS = BoundedCache(8 << 20)
_ACCOUNTS.lock_for_fork()


def digest(*parts: object) -> str:
    """A name for some texts, bytes and numbers."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


class Copy:
    """The cache of one bucket of a view. `family` names the table, its schema and the shape."""

    def __init__(self, view: View, bucket: Bucket, shape: Shape, family: str) -> None:
        self.view, self.bucket, self.shape = view, bucket, shape
        self.subfolder = digest(family, *bucket.place)
        self.written = 0
        self._key = view.layout.home, self.subfolder
        self._touched_ms = 0
        self._failed = False

    @cached_property
    def state(self) -> State:
        """What the copy must equal."""
        return state_of(self.view, self.bucket)

    def mapped(self) -> Stack | None:
        """The copy, if this process has it open."""
        stack: Stack | None = MAPPED.find(self._key)
        if stack is None or stack.state.files != self.state.files:
            return None
        if (now := ambient.now_ms()) - self._touched_ms > _TOUCH_MS:
            try:
                os.utime(stack.segments[0].path)
            except OSError:  # it was evicted, and its space is free only once no process maps it
                MAPPED.forget(self._key)
                return None
            self._touched_ms = now
        return stack

    def obtain(self, keys: int, *, eager: bool) -> Stack | None:
        """The copy, for a lookup of so many keys.

        Unless `eager`, it is made only once lookups without it have cost about as much as making it does. So
        a single lookup never copies a bucket, and many cost a small multiple of what they must.
        """
        cache = lookup_folder()
        if stack := self.mapped():
            cache.hits += 1
            return stack
        cache.misses += 1
        account = _ACCOUNTS.get(self.subfolder, _Account, lambda _: 0)
        if cache.capacity <= max(account.too_large_for, self.bucket.size):
            return None
        account.spent += self._probe_cost(keys)
        try:
            stack = self._stored() or self._make(None if eager and not self._failed else account.spent)
        except TooLarge:
            account.too_large_for = cache.capacity
            _warn(
                f"a bucket of {self.view.layout.name} does not fit the bound, or half the free disk. "
                "Raise LAKEHOUSE_CACHE_LOOKUP_MB, or ask for fewer columns"
            )
        except Damaged:
            self.discard()
        except (FileNotFoundError, LakehouseError):  # evicted, or a fault that other keys may be clear of
            pass
        except OSError as error:
            _warn(f"{cache.folder}: {error.strerror or error}. Set LAKEHOUSE_CACHE_LOOKUP_FOLDER")
        else:
            return self._keep(stack, account)
        self._failed, account.spent = True, 0
        return None

    def _keep(self, stack: Stack | None, account: _Account) -> Stack | None:
        if stack:
            account.spent = 0
            MAPPED.forget(self._key)
            MAPPED.put(self._key, stack, max(stack.size, _LEAST_WEIGHT))
            with suppress(OSError):
                os.utime(stack.segments[0].path)
        return stack

    def discard(self) -> None:
        """Throw away a damaged copy."""
        _log.warning("A damaged lookup cache of %s is thrown away.", self.view.layout.name)
        MAPPED.forget(self._key)
        shutil.rmtree(lookup_folder().folder / self.subfolder, ignore_errors=True)

    @cached_property
    def _version(self) -> str:
        return digest(*self.state.files)

    def _probe_cost(self, keys: int) -> int:
        return min(self._rows, keys * ROW_GROUP_ROWS) + _FIXED_COST

    @property
    def _rows(self) -> int:
        return sum(file.rows for file in self.bucket.files)

    def _listed(self) -> list[re.Match[str]]:
        return [
            found for name in lookup_folder().names(self.subfolder) if (found := _SEGMENT.fullmatch(name))
        ]

    def _segment(self, name: str) -> Segment:
        path = lookup_folder().folder / self.subfolder / name
        if (segment := _segments.get(path)) is None:
            segment = _segments[path] = Segment(path, self.shape)
        return segment

    def _open(self, names: Iterable[str]) -> Stack | None:
        """The first of these stacks that is still complete."""
        for name in names:
            with suppress(FileNotFoundError, Damaged):
                top = self._segment(name)
                stack = Stack([top, *map(self._segment, top.below)])
                if all(segment.path.exists() for segment in stack.segments):
                    return stack
        return None

    def _stored(self) -> Stack | None:
        return self._open(found[0] for found in self._listed() if found[2] == self._version)

    def _make(self, budget: int | None) -> Stack | None:
        if budget is not None and budget < self._cost(self._plan()):
            return None
        layout = self.view.layout
        owner = f"{layout.path('schema', self.view.schema.id)} {self.view.schema.time_ms}"
        if ambient.now_ms() - _swept_ms.get(owner, 0) > _SWEEP_MS:
            _swept_ms[owner] = ambient.now_ms()
            _discard_dropped(layout.store)
        with lookup_folder().holding(
            self.subfolder, owner, seconds=0 if budget else _WAIT_SECONDS
        ) as subfolder:
            if (stack := self._stored()) or subfolder is None:
                return stack
            if plan := self._plan():
                with suppress(MissingFile, NotFound):  # the files that were written have expired since
                    stack = self._advance(subfolder, *plan)
            if stack is None:
                rows = BucketReader(self.view.files, self.bucket).rows(self.shape.schema.names[:-1])
                stack = self._write(subfolder, (as_records(part, INSERT) for part in rows), [])
            self._prune(subfolder, stack)
            lookup_folder().added(stack.segments[0].size)
            return stack

    def _plan(self) -> tuple[Stack, Advance] | None:
        """An earlier copy and the way on from it, unless starting afresh is better."""
        earlier = sorted((f for f in self._listed() if int(f[1]) < self.view.id), key=lambda f: -int(f[1]))
        stack = self._open(found[0] for found in earlier)
        if stack is None or (advance := plan_advance(self.view, self.bucket, stack.state)) is None:
            return None
        *changes, base = stack.segments
        if advance.rows + sum(segment.rows for segment in changes) > max(base.rows // 2, _SMALL_ROWS):
            return None
        return (stack, advance) if sum(f.size for f in advance.written) <= _LARGEST_ADVANCE_BYTES else None

    def _cost(self, plan: tuple[Stack, Advance] | None) -> int:
        if plan is None:
            return _COPY_COST * (self._rows + _FIXED_COST)
        rows = plan[1].rows
        return _COPY_COST * (rows + _FIXED_COST) + (0 if plan[1].whole else self._probe_cost(rows))

    def _advance(self, subfolder: Path, stack: Stack, advance: Advance) -> Stack:
        count, schema = stack.to_fold(advance.rows), self.shape.schema
        records: Iterable[pa.Table] = advance.records(schema.names[:-1])
        if count:
            older = (part for segment in stack.segments[:count] for part in segment.records())
            parts = [pa.Table.from_arrays(part.columns, schema=schema) for part in (*records, *older)]
            rows = pa.concat_tables([schema.empty_table(), *parts])
            records = [rows.filter(firsts([rows[name] for name in self.shape.key]))]
        return self._write(subfolder, records, list(stack.segments[count:]))

    def _write(self, subfolder: Path, records: Iterable[pa.Table], below: list[Segment]) -> Stack:
        name = f"{self.view.id}.{self._version}.{ambient.new_id()}.rows1"
        names, limit = [segment.path.name for segment in below], lookup_folder().room()
        write_segment(subfolder / name, self.shape, records, self.state, names, limit=limit)
        stack = Stack([self._segment(name), *below])
        self.written += stack.segments[0].size
        return stack

    def _prune(self, subfolder: Path, stack: Stack) -> None:
        """The versions last used stay for readers at other snapshots, if they take little room."""
        kept = {segment.path.name: segment.size for segment in stack.segments}
        others = [found[0] for found in self._listed() if found[0] not in kept]
        others.sort(key=lambda name: -(subfolder / name).stat().st_mtime_ns)
        for name in others[: _VERSIONS_KEPT - 1]:
            if other := self._open([name]):
                both = kept | {segment.path.name: segment.size for segment in other.segments}
                if sum(both.values()) - stack.size <= lookup_folder().capacity // 64:
                    kept = both
        for name in lookup_folder().names(self.subfolder):
            if name not in kept:  # also the draft of a process that was killed
                (subfolder / name).unlink(missing_ok=True)


def _discard_dropped(store: Store) -> None:
    """Throw away the copies of a warehouse's tables that another machine or engine dropped."""

    @cache
    def is_gone(owner: str) -> bool:
        path, _, time_ms = owner.rpartition(" ")
        try:
            return path.startswith(f"{store.root}/") and TableSchema.from_json(
                store.read(path)
            ).time_ms != int(time_ms)
        except FileNotFoundError:
            return True
        except (LakehouseError, KeyError, ValueError):
            return False

    lookup_folder().discard(is_gone)


@cache
def _warn(why: str) -> None:
    _log.warning("Lookups read the table's files, as their cache cannot be used: %s.", why)
