"""Tables and their keys, from information_schema."""

from collections import defaultdict

from lakehouse_assets.cdc.mysql_dialect.types import column_of
from lakehouse_assets.cdc.sources.database import SourceColumn, SourceTable
from lakehouse_assets.cdc.sources.mysql.columns import as_digits, described
from lakehouse_assets.cdc.sources.mysql.connection import Control
from lakehouse_assets.cdc.sources.mysql.foreign_keys import with_foreign_keys
from lakehouse_assets.cdc.sources.mysql.preflight import logs_cascades
from lakehouse_assets.cdc.spec import Origin

SYSTEM = ("information_schema", "mysql", "mysql_innodb_cluster_metadata", "performance_schema", "sys")


def _scope(database: str) -> tuple[str, object]:
    return ("table_schema = %s", database) if database else ("table_schema NOT IN %s", SYSTEM)


def tables(control: Control, database: str) -> list[SourceTable]:
    """The tables of a database, or of all. A column of unknown type is named in the table's `detail`."""
    scope, argument = _scope(database)
    # Names are joined here, since the server would compare those of some views without regard to case.
    stored = control.query(
        f"SELECT table_schema, table_name FROM information_schema.tables "
        f"WHERE {scope} AND table_type = 'BASE TABLE'",
        argument,
    )
    columns: dict[Origin, list[SourceColumn]] = defaultdict(list)
    detail: dict[Origin, dict[str, str]] = defaultdict(dict)
    for schema, table, _, name, kind in sorted(
        control.query(
            "SELECT table_schema, table_name, ordinal_position, column_name, "
            f"CONVERT(column_type USING utf8mb4) FROM information_schema.columns WHERE {scope}",
            argument,
        )
    ):
        if column := column_of(name, kind):
            columns[schema, "", table].append(described(column))
        else:
            detail[schema, "", table]["unknown"] = f"{name} {kind}"
    keys = {origin: tuple(name for name, _ in it) for origin, it in key_parts(control, database).items()}
    found = [
        SourceTable(
            origin,
            as_digits(columns[origin], keys.get(origin, ())),  # a key cannot be null where it does not fit
            keys.get(origin, ()),
            detail=detail[origin],
        )
        for schema, table in sorted(stored)
        if columns[origin := (schema, "", table)]
    ]
    return found if logs_cascades(control) else with_foreign_keys(control, found)


def key_parts(control: Control, database: str, table: str = "") -> dict[Origin, list[tuple[str, bool]]]:
    """Each table's key columns, and whether the index holds them whole.

    Without a primary key, a unique index of columns that allow no nulls serves, as it does for InnoDB.
    """
    scope, argument = _scope(database)
    indexes: dict[tuple[Origin, bool, str], list[tuple[str, bool]]] = defaultdict(list)
    unfit = set()
    rows = control.query(
        "SELECT table_schema, table_name, index_name, seq_in_index, column_name, sub_part, nullable "
        f"FROM information_schema.statistics WHERE {scope} AND non_unique = 0"
        + " AND table_name = %s"
        * bool(table),
        *filter(None, (argument, table)),
    )
    for schema, name, index, _, column, prefix, nullable in sorted(rows, key=lambda row: row[:4]):
        which = ((schema, "", name), index == "PRIMARY", index)
        indexes[which].append((column, prefix is None))
        if nullable or column is None:
            unfit.add(which)
    preferred_last = sorted(sorted(indexes.keys() - unfit, reverse=True), key=lambda which: which[1])
    return {which[0]: indexes[which] for which in preferred_last}
