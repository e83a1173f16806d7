"""Whether a cluster's history holds a position, told from change streams alone: `read` allows no more."""

from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import islice
from typing import Any

from pymongo.client_session import ClientSession

from lakehouse_assets.cdc.sources.database import Diverged, PositionLost
from lakehouse_assets.cdc.sources.mongodb.connection import Document, translating
from lakehouse_assets.cdc.sources.mongodb.positions import Change, Place, number_of, timestamp_of
from lakehouse_assets.cdc.spec import Origin
from lakehouse_assets.clients.address import Address
from storage_core.errors import Unavailable

_SECOND = 1 << 32
_CHANGES_AT_ONCE = 100
_RESTORED = "as after a restore from a backup"


class History:
    """The history of the URL's databases, as the server has it now."""

    def __init__(self, address: Address, session: ClientSession) -> None:
        self._address, self._session = address, session
        # The session's later reads wait for this moment, also on a secondary.
        hello = session.client.admin.command("hello", session=session)
        self.now = number_of(hello["operationTime"])
        self.server = f"{hello['topologyVersion']['processId']}{hello.get('electionId', '')}"
        self._sharded = hello.get("msg") == "isdbgrid"

    def confirm(self, place: Place) -> None:
        """Make sure that a stream which has just been opened continues the history of a place."""
        now = History(self._address, self._session)
        if now.server != self.server and not self._sharded:  # any of several routers may answer
            raise Unavailable(f"{self._address} has restarted, or has elected another primary.")
        now.check(place)

    def changes(
        self, start: int, pipeline: list[Document], **options: Any
    ) -> Generator[Document | int, None, None]:
        """The changes from a time on, for ever. Whenever there is none, the time that has been read to."""
        client, path = self._session.client, self._address.path
        # A stream that starts later than now would report that later time as reached, before it has come.
        begin: Document = {"start_at_operation_time": timestamp_of(start)}
        with translating(self._address):
            while True:
                scope = client[path] if path else client
                with scope.watch(pipeline, session=self._session, **begin, **options) as stream:
                    while stream.alive:
                        if (change := stream.try_next()) is None:
                            # The token begins with that time. Other shards may still have changes of it.
                            token = (stream.resume_token or {}).get("_data", "")
                            yield int(token[2:18] or "0", 16) - self._sharded
                        elif change["operationType"] != "invalidate":
                            yield change
                    begin = {"start_after": stream.resume_token}  # dropping the database ends its stream

    def check(self, place: Place) -> None:
        """Raise `Diverged` unless this history has a position's time and its last change."""
        if place.time > self.now:
            raise Diverged(f"{self._address} has not reached {timestamp_of(place.time)}, {_RESTORED}")
        last = place.last
        if last and (last.wall or place.server != self.server) and self.lacks(last):
            time = timestamp_of(last.time)
            raise Diverged(f"{self._address} no longer has the history that it had at {time}, {_RESTORED}")

    def lacks(self, change: Change) -> bool:
        """Whether the oplog reaches back to a change's time, and does not have it."""
        if not 0 < change.time <= self.now:
            return change.time > 0
        try:
            with closing(self._between(change.time, change.time, [])) as changes:
                return change not in changes
        except PositionLost:  # a backup from before the change would have an oplog from before it too
            return False

    def check_past(self, place: Place, origins: Iterable[Origin]) -> None:
        """Raise `Diverged` if these collections changed between a position's last change and its time."""
        if place.last is None or place.server == self.server:
            return
        found = self.last_change(place.last.time + 1, place.time, [matching(origins)])
        if found and found.wall:
            time = timestamp_of(found.time)
            raise Diverged(f"{self._address} has a change at {time} that it did not have, {_RESTORED}")

    def last_change(self, start: int, end: int, pipeline: list[Document]) -> Change | None:
        """The last change between two times. Streams only run forwards, so this steps back, then bisects."""
        last, low, high, step = None, start, end + 1, _SECOND
        # Each look may scan the oplog to its end, so the oplog's start is found only roughly.
        while low < high and not (last and not last.wall and 8 * (high - low) < end - high):
            at = (low + high) // 2 if last else max(low, high - step)
            try:
                with closing(self._between(at, high - 1, pipeline)) as changes:
                    found = list(islice(changes, _CHANGES_AT_ONCE))
            except PositionLost:
                last, low = Change(at), at + 1
                continue
            if not found:
                high, step = at, 4 * step
            elif len(found) < _CHANGES_AT_ONCE:
                return found[-1]
            else:
                last, low = found[-1], found[-1].time + 1
        return last

    def _between(self, start: int, end: int, pipeline: list[Document]) -> Generator[Change, None, None]:
        pipeline = [*pipeline, {"$project": dict.fromkeys(("operationType", "clusterTime", "wallTime"), 1)}]
        options = {"batch_size": 1 if start == end else _CHANGES_AT_ONCE, "max_await_time_ms": 5}
        with closing(self.changes(start, pipeline, **options)) as changes:
            for change in changes:
                if isinstance(change, int):
                    if change >= end:
                        return
                elif (found := change_of(change)).time > end:
                    return
                else:
                    yield found


def change_of(change: Document) -> Change:
    """The times of a change stream's event."""
    return Change(number_of(change["clusterTime"]), int(change["wallTime"]))


def matching(origins: Iterable[Origin]) -> Document:
    """The stage that lets only some collections' events through, and the one that ends a stream."""
    names: dict[str, list[str]] = {}
    for database, _, collection in sorted(origins):
        names.setdefault(database, []).append(collection)
    wanted = [
        {f"{side}.db": database, f"{side}.coll": {"$in": collections}}
        for database, collections in names.items()
        for side in ("ns", "to")
    ]
    return {"$match": {"$or": [*wanted, {"operationType": "invalidate"}]}}
