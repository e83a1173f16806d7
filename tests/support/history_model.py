"""A table as a dictionary from each key to its records, with no files, buckets or levels."""

from dataclasses import dataclass

from tests.support import merge_model
from tests.support.merge_model import RETRACTIONS, Refused, rank
from tests.support.merge_tables import Definition


@dataclass(frozen=True)
class Entry:
    """One key: its row, if it has one, and every list of records that compactions can have left of it."""

    row: dict | None
    forms: tuple
    part: str


@dataclass
class Model:
    """`definition` has a column `part`, which may be in `key` and may partition the table."""

    definition: Definition
    key: list
    partitioned: bool
    entries: dict

    @property
    def rows(self):
        return {key: entry.row for key, entry in self.entries.items() if entry.row is not None}

    def write(self, records):
        """Apply and return the records, less those of keys whose row would depend on compaction times."""
        options, by_key = self.definition.options, {}
        for kind, row in records:
            ignored = ("-U", "-D") if options.get("ignore-delete") == "true" else ()
            if kind not in ignored:
                by_key.setdefault(self.key_of(row), []).append((kind, row))
        schema = self.definition.schema.arrow
        updates = {key: self._updated(self.entries.get(key), batch, schema) for key, batch in by_key.items()}
        self.entries = self.entries | {key: entry for key, entry in updates.items() if entry}
        return [record for record in records if updates.get(self.key_of(record[1]), True)]

    def key_of(self, row):
        return tuple(row[name] for name in self.key)

    def _updated(self, entry, batch, schema):
        engine = self.definition.options.get("merge-engine")
        if self.partitioned and "part" not in self.key and engine in ("partial-update", "aggregation"):
            # A key stays in its first partition. Whether that is remembered after its row has gone is open.
            part = entry.part if entry else batch[0][1]["part"]
            gone = (entry and entry.row is None) or any(kind in RETRACTIONS for kind, _ in batch[:-1])
            if gone and any(row["part"] != part for _, row in batch):
                return None
            batch = [(kind, row | {"part": part}) for kind, row in batch]
        try:
            record = self._merged(batch, schema)
            # A write merges its additions, but keeps apart the retractions that must reach older records.
            retractions = sum(kind in RETRACTIONS for kind, _ in batch)
            if retractions and len(batch) > 2 and self._minds_late_records:
                return None
            stored = batch if retractions else [record]
            forms = [(*form, *stored) for form in (entry.forms if entry else [()])]
            merged = [self._merged(form, schema) for form in forms]
        except Refused:
            return None
        rows = [None if kind in RETRACTIONS else row for kind, row in merged]
        if len({row and self.definition.comparable(row) for row in rows}) > 1:
            return None
        compacted = {repr(result): (result,) for result in merged}.values()
        dropped = [()] if rows[0] is None else []
        return Entry(rows[0], (*forms, *compacted, *dropped), (rows[0] or record[1])["part"])

    @property
    def _minds_late_records(self):
        options = self.definition.options
        functions = {value for key, value in options.items() if key.endswith(".aggregate-function")}
        engine, ordered = (
            options.get("merge-engine"),
            functions - {"sum", "max", "min", "bool_and", "bool_or"},
        )
        folds = engine in ("partial-update", "aggregation")
        return (folds and "sequence.field" in options) or (engine == "partial-update" and ordered)

    def _merged(self, records, schema):
        options = self.definition.options
        if version := options.get("sequence.field"):
            descending = options.get("sequence.field.sort-order") == "descending"
            records = sorted(
                records, key=lambda r: rank(r[1][version] and r[1][version] * (-1) ** descending)
            )
        fixed = {*self.key, *(["part"] if self.partitioned else [])}
        return merge_model.merge(records, schema, fixed, options)

    def add_column(self, kind):
        name = self.definition.add(kind)
        self.fill()
        return name

    def fill(self):
        """Give every record the columns that were added after it."""
        blank = dict.fromkeys(self.definition.columns)
        self.entries = {
            key: Entry(
                entry.row and blank | entry.row,
                tuple(tuple((kind, blank | row) for kind, row in form) for form in entry.forms),
                entry.part,
            )
            for key, entry in self.entries.items()
        }
