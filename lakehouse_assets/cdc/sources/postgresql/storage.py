"""What a table's files and row headers tell of changes that the log does not carry."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from lakehouse_assets.cdc.sources.postgresql.connection import Queries

_SAMPLED_ROWS = 10_000
_UNREADABLE = ("42501", "42P01")  # by this user, or it has been dropped just now
# Attaching a table updates all its columns, and one that is created as a partition keeps their first version.
_PARTITION = """
    SELECT c.oid, c.relfilenode <> c.oid AS rewritten, pg_relation_size(c.oid) = 0 AS empty,
           made.xmin = i.xmin AS attached_at_once, made.xmin::text AS creator,
           EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0
                   AND a.xmin = made.xmin AND a.cmin = made.cmin) AS born
    FROM pg_class c JOIN pg_inherits i ON i.inhrelid = c.oid
    JOIN pg_attribute made ON made.attrelid = c.oid AND made.attname = 'ctid'
    WHERE c.oid IN (SELECT relid FROM pg_partition_ancestors(%s::oid))"""
# The age of a transaction before the last look at the catalog, and before the table got its present file.
_AGE = """
    SELECT greatest(age(c.xmin), least(
        (SELECT age(catalog_xmin) FROM pg_replication_slots WHERE slot_name = %s),
        (SELECT min(age(known)) FROM unnest(%s::xid[]) known WHERE age(known) > 0))) AS age
    FROM pg_class c WHERE c.oid = %s::oid"""


@dataclass(frozen=True)
class Storage:
    """Each answer is False where there is doubt."""

    query: Queries
    slot: str

    def began_empty(self, partition: int, first_writer: str | None, known: Collection[int]) -> bool:
        """Whether the log has all rows of a new partition, below new or `known` ones.

        `first_writer` is the transaction of its first change in the log.
        """
        levels = {it.oid: it for it in self.query(_PARTITION, partition) if it.oid not in known}
        if (own := levels.pop(partition, None)) is None or own.rewritten:
            return False
        if own.empty:
            return True
        if not (own.attached_at_once and all(it.attached_at_once and it.born for it in levels.values())):
            return False
        return own.born or (
            first_writer not in (None, own.creator)
            and self._has_row(partition, f"WHERE ctid = '(0,1)' AND xmin::text = '{first_writer}'")
        )

    def kept_rows(self, table: int, known_transactions: Iterable[str]) -> bool:
        """Whether a table's new file is a copy of the old, as after VACUUM FULL.

        Only then does it hold old rows: TRUNCATE leaves none, and ALTER TABLE writes each as a new one.
        """
        return any(
            self._has_row(table, f"LIMIT {_SAMPLED_ROWS}", f"age(xmin) > {limit.age}")
            for limit in self.query(_AGE, self.slot, list(known_transactions), table)
        )

    def _has_row(self, table: int, among: str, condition: str = "true") -> bool:
        (found,) = self.query("SELECT %s::oid::regclass::text AS name", table)
        if found.name.isdigit():
            return False
        rows = f"SELECT xmin FROM ONLY {found.name} {among}"
        statement = f"SELECT 1 AS one FROM ({rows}) rows WHERE {condition} LIMIT 1"
        return bool(self.query(statement, ignoring=_UNREADABLE))
