"""What a server or a table lacks for logical replication, each with the statement that mends it."""

from collections.abc import Iterator, Sequence
from typing import Any

from lakehouse_assets.cdc.results import Finding
from lakehouse_assets.cdc.sources.database import Wanted
from lakehouse_assets.cdc.sources.postgresql.catalog import Catalog, detail_of, filter_of, identity_of
from lakehouse_assets.cdc.sources.postgresql.connection import Queries, name
from lakehouse_assets.cdc.sources.postgresql.publications import Publications
from lakehouse_assets.cdc.sources.postgresql.replication import Slot
from lakehouse_assets.cdc.spec import Origin

OLDEST_VERSION = 14

_SERVER = """
    SELECT current_user AS user, current_setting('wal_level') AS level, pg_is_in_recovery() AS standby,
           rolsuper OR rolreplication OR EXISTS (
               SELECT FROM pg_roles r WHERE r.rolname = 'rds_replication' AND pg_has_role(r.oid, 'MEMBER')
           ) AS replicates,
           current_setting('max_replication_slots')::int AS slots,
           (SELECT count(*) FROM pg_replication_slots) AS slots_used,
           current_setting('max_wal_senders')::int AS senders,
           current_setting('max_slot_wal_keep_size') = '-1' AS unbounded,
           ARRAY(SELECT pubname::text FROM pg_publication) AS publications
    FROM pg_roles WHERE rolname = current_user"""
_TABLES = """
    SELECT c.oid, current_user AS user, pg_has_role(c.relowner, 'USAGE') AS owns,
           has_database_privilege(current_database(), 'CREATE') AS creates,
           has_schema_privilege(c.relnamespace, 'USAGE') AS enters,
           has_any_column_privilege(c.oid, 'SELECT') AS selects, row_security_active(c.oid) AS hidden,
           ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
                 AND NOT attisdropped ORDER BY attnum) AS columns,
           EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v') AS virtual
    FROM pg_class c WHERE c.oid = ANY(%s::oid[])"""


def of_server(query: Queries, slot: Slot, publications: Publications) -> Iterator[Finding]:
    """The findings that concern every table."""
    if query.version < OLDEST_VERSION:
        yield Finding(
            f"The server is PostgreSQL {query.version}.", f"Upgrade it to {OLDEST_VERSION} or later."
        )
        return
    (server,) = query(_SERVER)
    if server.standby:
        yield Finding("The server is a standby.", "Give the primary's address, or all hosts: host1,host2.")
        return
    restart = "-- and restart the server"
    if server.level != "logical":
        yield Finding(f"wal_level is {server.level}.", f"ALTER SYSTEM SET wal_level = logical; {restart}")
    if not server.replicates:
        yield Finding(
            f"The user {server.user} may not replicate.", f"ALTER ROLE {name(server.user)} REPLICATION;"
        )
    if not server.senders:
        yield Finding("max_wal_senders is 0.", f"ALTER SYSTEM SET max_wal_senders = 10; {restart}")
    status = slot.status()
    if status is None and server.slots_used >= server.slots:
        yield Finding(
            f"All {server.slots} replication slots are taken.",
            f"ALTER SYSTEM SET max_replication_slots = {server.slots + 10}; {restart}",
        )
    if status and not status.suits:
        yield Finding(
            f"The replication slot {slot.name} is for another database or plugin.",
            "Name another with ?slot=NAME in the URL.",
        )
    for missing in (
        it for it in publications.names if not publications.ours and it not in server.publications
    ):
        yield Finding(
            f"There is no publication {missing}.",
            f"CREATE PUBLICATION {name(missing)} FOR TABLE ... WITH ({publications.settings});",
        )
    if server.unbounded:
        yield Finding(
            "If the sync stops running altogether, its slot keeps the server's log without limit.",
            "ALTER SYSTEM SET max_slot_wal_keep_size = '50GB'; SELECT pg_reload_conf();",
            fatal=False,
        )


def of_tables(
    query: Queries, catalog: Catalog, publications: Publications, wanted: Sequence[Wanted]
) -> dict[Origin, list[Finding]]:
    """The findings of each table that has any."""
    everyone, published = {family[0].oid: family for family in catalog.families()}, catalog.published()
    families = [(it, everyone[oid]) for it in wanted if (oid := detail_of(it.table).oid) in everyone]
    facts = {row.oid: row for row in query(_TABLES, [it.oid for _, family in families for it in family])}
    findings = {
        it.table.origin: [
            *_readable(it, facts[family[0].oid]),
            *_logged(it, family, facts, published),
            *_publishable(it, family, facts, published, publications),
        ]
        for it, family in families
        if all(member.oid in facts for member in family)
    }
    return {origin: own for origin, own in findings.items() if own}


def _readable(wanted: Wanted, facts: Any) -> Iterator[Finding]:
    table = wanted.table
    shown, sql, user = ".".join(table.origin[1:]), name(*table.origin[1:]), name(facts.user)
    if not facts.enters:
        yield Finding(
            f"{facts.user} may not use the schema of {shown}.",
            f"GRANT USAGE ON SCHEMA {name(table.origin[1])} TO {user};",
        )
    if not facts.selects:
        yield Finding(f"{facts.user} may not read {shown}.", f"GRANT SELECT ON {sql} TO {user};")
    if facts.hidden:
        yield Finding(f"Row security hides rows of {shown} from the load.", f"ALTER ROLE {user} BYPASSRLS;")
    names = {column.name for column in table.columns}
    if unlogged := [column for column in facts.columns if column not in names]:
        yield Finding(
            f"The log leaves out these columns of {shown}, and so does the table: {', '.join(unlogged)}.",
            "Add them to the publication's column list. For a generated column, declare a computed one.",
            fatal=any(column in table.key for column in unlogged),
        )


def _logged(
    wanted: Wanted, family: list[Any], facts: dict[int, Any], published: dict[int, list[Any]]
) -> Iterator[Finding]:
    """What keeps the log from holding enough of the changes in the tables that hold a table's rows."""
    table, root = wanted.table, family[0]
    leaves = [it for it in family if it.relkind != "p"] or [root]
    for leaf in (it for it in leaves if not it.logged):
        if leaf.relkind == "f":
            yield Finding(
                f"{_shown(root)} has rows in the foreign table {_shown(leaf)}, whose changes cannot be read.",
                f"ALTER TABLE {_sql(root)} DETACH PARTITION {_sql(leaf)};"
                if root.relkind == "p"
                else f"ALTER FOREIGN TABLE {_sql(leaf)} NO INHERIT {_sql(root)};",
            )
        else:
            yield Finding(
                f"{_shown(leaf)} is unlogged, so its changes cannot be read.",
                f"ALTER TABLE {_sql(leaf)} SET LOGGED;",
            )
    by_key = bool(table.key) and not table.deferrable

    def suffices(logged: Sequence[str] | None) -> bool:
        return logged is None or (
            bool(logged) if wanted.append_only or not table.key else set(table.key) <= set(logged)
        )

    if lacking := [it for it in leaves if it.relkind != "f" and not suffices(identity_of(it))]:
        fix = " ".join(_identity_for(it, table.key if by_key else None, facts[it.oid]) for it in lacking)
        if wanted.append_only:
            problem = f"An update or a delete in {_shown(root)} would go unnoticed."
            yield Finding(problem, f"{fix} -- and reload the table", fatal=False)
        else:
            needs = "its key" if by_key else "whole rows"
            cause = (
                ""
                if by_key
                else f", since {'its key is deferrable' if table.key else 'it has no primary key'}"
            )
            others = "" if lacking == [root] else f" from {', '.join(map(_shown, lacking[:5]))}"
            flag = f"--append-only {wanted.name}"
            hint = "" if table.key else f" If rows are only ever added, declare append_only ({flag})."
            yield Finding(f"To mirror {_shown(root)}, the log needs {needs}{others}{cause}.{hint}", fix)
    for leaf in leaves:
        if (
            leaf.identity == "f"
            and facts[leaf.oid].virtual
            and not (published[root.oid] or published[leaf.oid])
        ):
            yield Finding(
                f"{_shown(leaf)} has a virtual column and REPLICA IDENTITY FULL. "
                "Published, it would refuse updates.",
                _identity_for(leaf, table.key if by_key else None, facts[leaf.oid]),
            )


def _identity_for(leaf: Any, key: Sequence[str] | None, facts: Any) -> str:
    """The statement that has a table log a key, or else whole rows."""
    if key and not leaf.deferrable and leaf.identity != "i" and set(key) <= set(leaf.key or ()):
        return f"ALTER TABLE {_sql(leaf)} REPLICA IDENTITY DEFAULT;"
    if facts.virtual:  # it cannot log whole rows
        return (
            f"ALTER TABLE {_sql(leaf)} REPLICA IDENTITY USING INDEX <a unique index that is not deferrable>;"
        )
    return f"ALTER TABLE {_sql(leaf)} REPLICA IDENTITY FULL;"


def _publishable(
    wanted: Wanted,
    family: list[Any],
    facts: dict[int, Any],
    published: dict[int, list[Any]],
    publications: Publications,
) -> Iterator[Finding]:
    root, first = family[0], name(publications.names[0])
    members = [root] if root.relkind == "p" else family
    if publications.ours:
        if root.relkind == "p" and detail_of(wanted.table).children:
            members = [it for it in family if it.relkind == "r"]
        own = [facts[it.oid] for it in members if not published[it.oid]]
        if not all(it.owns and it.creates for it in own):
            inserts = (
                ", publish = 'insert, truncate'" if wanted.append_only and wanted.table.identity == () else ""
            )
            yield Finding(
                f"{own[0].user} cannot publish {_shown(root)}, which takes its owner, "
                "with CREATE on the database.",
                f"CREATE PUBLICATION lakehouse FOR TABLE {_sql(root)} "
                f"WITH ({publications.settings}{inserts}); "
                "-- listing every table, and add ?publication=lakehouse to the URL",
            )
        return
    for member in members:
        if not (senders := published[member.oid]):
            via_root = f"ALTER PUBLICATION {first} SET (publish_via_partition_root = true); "
            yield Finding(
                f"The publication {' or '.join(publications.names)} does not send {_shown(member)} "
                "under that name.",
                f"{via_root if root.relkind == 'p' else ''}"
                f"ALTER PUBLICATION {first} ADD TABLE ONLY {_sql(member)};",
            )
        elif not any(it.inserts and it.truncates and (it.changes or wanted.append_only) for it in senders):
            yield Finding(
                f"The publication {senders[0].name} leaves out some kinds of change to {_shown(member)}.",
                f"ALTER PUBLICATION {name(senders[0].name)} "
                "SET (publish = 'insert, update, delete, truncate');",
            )
        elif published[root.oid] and filter_of(senders) != filter_of(published[root.oid]):
            yield Finding(
                f"{_shown(member)} has another row filter than {_shown(root)}, which has its rows.",
                "Give both the same WHERE in the publication.",
            )


def _shown(relation: Any) -> str:
    return f"{relation.schema}.{relation.name}"


def _sql(relation: Any) -> str:
    return name(relation.schema, relation.name)
