"""Having the server send tables' changes, without changing what its applications can do."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lakehouse_assets.cdc.sources.database import SourceTable, Wanted
from lakehouse_assets.cdc.sources.postgresql.catalog import Catalog, detail_of, identity_of
from lakehouse_assets.cdc.sources.postgresql.connection import Queries, name
from lakehouse_assets.cdc.sources.postgresql.replication import DUPLICATE

log = logging.getLogger("lakehouse_assets")

_MISSING = ("42P01", "42704")  # the sync notices by itself if a table has been dropped
_WRITERS = """
    SELECT DISTINCT virtualtransaction AS transaction, pid FROM pg_locks
    WHERE locktype = 'relation' AND granted AND relation = ANY(%s::oid[])
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND mode IN ('RowExclusiveLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')"""


@dataclass(frozen=True)
class Publications:
    """Those that a sync reads. Unless they are `ours`, someone else has made them and they are left alone.

    Ours are two, because a table without a replica identity refuses updates once those are published.
    """

    query: Queries
    names: tuple[str, ...]
    ours: bool

    @property
    def settings(self) -> str:
        """What a publication should be made with."""
        stored = ", publish_generated_columns = stored" if self.query.version >= 18 else ""
        return f"publish_via_partition_root = true{stored}"

    def add(self, wanted: Sequence[Wanted], catalog: Catalog) -> None:
        """Put each table in the one of ours that suits it, and so too those that hold its rows."""
        if not self.ours:
            return
        whole, inserts = self.names
        existing = self._existing()
        for own, more in ((whole, ""), (inserts, ", publish = 'insert, truncate'")):
            if own not in existing:
                self.query(f"CREATE PUBLICATION {name(own)} WITH ({self.settings}{more})", ignoring=DUPLICATE)
        published, families = catalog.published(), {family[0].oid: family for family in catalog.families()}
        for table, *_ in wanted:
            for member, right in self._places(table, families.get(detail_of(table).oid, []), published):
                has = {it.name for it in published[member.oid]}
                for own in sorted(self.names, key=lambda it: it != right):
                    if (own in has) != (own == right):
                        self.query(
                            f"ALTER PUBLICATION {name(own)} {'DROP' if own in has else 'ADD'} "
                            f"TABLE ONLY {name(member.schema, member.name)}",
                            ignoring=(*DUPLICATE, *_MISSING),
                        )

    def _places(
        self, table: SourceTable, family: list[Any], published: dict[int, list[Any]]
    ) -> Iterator[tuple[Any, str | None]]:
        """The publication for each table of a family, if any."""
        whole, inserts = self.names
        if not (family and detail_of(table).partitioned):
            yield from ((it, inserts if identity_of(it) == () else whole) for it in family)
            return
        root = family[0]
        has_primary_key = table.key and not table.deferrable and root.identity != "i"
        if table.identity == ():
            yield root, inserts
        elif has_primary_key or any(it.name == whole for it in published[root.oid]):
            yield root, whole
        else:
            # Published with its table, a later partition would refuse updates for lack of an identity.
            yield from ((it, whole if it.relkind == "r" else None) for it in family)

    def drop(self) -> list[str]:
        """Remove ours, and name them."""
        found = self._existing() if self.ours else []
        for own in found:
            self.query(f"DROP PUBLICATION IF EXISTS {name(own)}")
        return found

    def _existing(self) -> list[str]:
        rows = self.query(
            "SELECT pubname FROM pg_publication WHERE pubname = ANY(%s) ORDER BY 1", list(self.names)
        )
        return [row.pubname for row in rows]


def outwait_writers(query: Queries, wanted: Sequence[Wanted]) -> None:
    """Wait for the transactions that are writing to some tables now. It holds none of them up.

    What they wrote before the table was published is not sent, and a commit is logged before it shows.
    """
    details = [detail_of(it.table) for it in wanted]
    oids = [oid for detail in details for oid in (detail.oid, *detail.files)]
    writers, tell_at = set(query(_WRITERS, oids)), time.monotonic() + 5
    while writers:
        time.sleep(0.02)
        writers &= set(query(_WRITERS, oids))
        if writers and time.monotonic() > tell_at:
            tell_at += 60
            pids = ", ".join(str(writer.pid or "(prepared)") for writer in writers)
            log.warning("%s: the load waits for the open transactions of pid %s.", query.server.address, pids)
