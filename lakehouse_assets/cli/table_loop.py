"""Running one command on many tables, with a line of report for each. A table that fails stops no other."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import tee
from typing import TextIO, cast

from lakehouse_assets.cli import consent
from lakehouse_assets.cli.exit_status import DAMAGED, exit_with_gravest, status_of
from lakehouse_assets.cli.output import Format, complain
from lakehouse_assets.cli.progress import Meter, working
from lakehouse_assets.cli.report import Record, report
from storage_core.errors import LakehouseError

_PATHS, _THROUGH, _MOST_LISTED = "deleted_paths", "expired_through_snapshot", 20


@dataclass(frozen=True)
class TableLoop:
    """A command's work on each table in turn.

    `work` takes a table's name, whether this is a dry run, and a meter. Its record has a "status".
    `details` are further fields. A dry run prints the snapshots and files that would go below its table.
    """

    doing: str
    fields: Sequence[str]
    work: Callable[[str, bool, Meter], Record]
    details: Sequence[str] = ()

    def run(self, tables: Sequence[str], output: Format, *, dry_run: bool, ask: bool = False) -> None:
        """Report on each table, and exit by the gravest failure. `ask` shows a dry run first."""
        if ask and tables:
            self._report(self._records(tables, [], dry_run=True), Format.TABLE, sys.stderr)
            consent.ask("Go ahead? What is deleted cannot be brought back.")
        failures: list[int] = []
        self._report(self._records(tables, failures, dry_run=dry_run), output, sys.stdout)
        if not tables:
            complain("warning: there is no table to do this for.")
        exit_with_gravest(failures)

    def _report(self, records: Iterator[Record], output: Format, stream: TextIO) -> None:
        fields = ("table", "status", *self.fields, "error", *self.details)
        if output != Format.TABLE:
            report(fields, records, output, stream=stream)
            return
        records, again = tee(records)
        report(
            [field for field in fields if field not in (_PATHS, _THROUGH)],
            records,
            output,
            sparse=True,
            stream=stream,
        )
        for record in (it for it in again if it["status"] == "due"):
            if through := record.get(_THROUGH):
                stream.write(f"would expire the snapshots of {record['table']} up to {through}\n")
            paths = cast("Sequence[str]", record.get(_PATHS, ()))
            stream.writelines(f"would delete {path}\n" for path in paths[:_MOST_LISTED])
            if len(paths) > _MOST_LISTED:
                stream.write(f"and {len(paths) - _MOST_LISTED:,} more, which --dry-run --output json lists\n")

    def _records(self, tables: Sequence[str], failures: list[int], *, dry_run: bool) -> Iterator[Record]:
        for number, name in enumerate(tables, 1):
            among = f" ({number} of {len(tables)})" * (len(tables) > 1)
            try:
                with working(f"{'Looking at' if dry_run else self.doing} {name}{among}") as meter:
                    record = self.work(name, dry_run, meter)
            except LakehouseError as error:
                complain(f"error: {error}")
                failures.append(status_of(error))
                record = {"status": "damaged" if failures[-1] == DAMAGED else "failed", "error": str(error)}
            else:
                failures += [DAMAGED] * (record["status"] == "damaged")
            yield {"table": name, **record}


def outcome(changes: bool, dry_run: bool) -> str:
    """The status of a table that did not fail."""
    return "unchanged" if not changes else "due" if dry_run else "updated"
