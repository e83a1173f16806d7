"""What a table's files and row headers tell of changes that the log does not carry."""

from collections.abc import Iterable
from dataclasses import dataclass

from lakehouse_assets.cdc.postgresql.connection import Queries

_SAMPLED_ROWS = 10_000
_UNREADABLE = ("42501", "42P01")  # by this user, or it has been dropped just now
# Attaching a table updates all its columns, and one that is created as a partition keeps their first version.
_PARTITION = """
    SELECT c.relfilenode <> c.oid AS rewritten, pg_relation_size(c.oid) = 0 AS empty,
           made.xmin = i.xmin AS attached_at_once, made.xmin::text AS creator,
           EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0
                   AND a.xmin = made.xmin AND a.cmin = made.cmin) AS born
    FROM pg_class c JOIN pg_inherits i ON i.inhrelid = c.oid
    JOIN pg_attribute made ON made.attrelid = c.oid AND made.attname = 'ctid'
    WHERE c.oid = %s::oid"""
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

    def began_empty(self, partition: int, first_writer: str | None) -> bool:
        """Whether the log has all rows of a new partition. `first_writer` is the transaction of its first."""
        for facts in self.query(_PARTITION, partition):
            if facts.rewritten:
                return False
            if facts.empty or (facts.attached_at_once and facts.born):
                return True
            if facts.attached_at_once and first_writer not in (None, facts.creator):
                return self._has_row(partition, f"WHERE ctid = '(0,1)' AND xmin::text = '{first_writer}'")
        return False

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
