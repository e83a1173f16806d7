"""What keeps the rows of a materialized table or a lookup index those of its inputs, in every interface."""

from collections.abc import Iterable

from storage_core.errors import InvalidInput, Unsupported
from storage_core.format.options import Options
from storage_core.format.schema import TableSchema

QUERY_OPTION = "lakehouse.materialized.query"
# The progress in which a refresh records its inputs' snapshots.
PROGRESS = "materialized"
# The same two for a lookup index.
INDEX_OPTION, INDEX_PROGRESS = "lakehouse.index-of", "index"

_OVERRULING = (
    *(Options.merge_engine, Options.sequence_field, Options.rowkind_field, Options.ignore_delete),
    *(Options.partition_expiry, Options.row_expiry),
)
_REFUSAL = "it is a materialized table, whose rows and columns come from its query."


def check_write(schema: TableSchema, progress: Iterable[str] = ()) -> None:
    """Refuse any write into such a table but a refresh, which is known by the progress it moves."""
    if QUERY_OPTION in schema.options.raw and PROGRESS not in progress:
        raise Unsupported(f"{_REFUSAL} Change its inputs and refresh it, or write to another table.")
    if (source := schema.options.raw.get(INDEX_OPTION)) and INDEX_PROGRESS not in progress:
        raise Unsupported(f"it is a lookup index, whose rows come from {source}. Change that table.")


def check_alteration(old: TableSchema, new: TableSchema) -> None:
    """Refuse to give a table that stays materialized other columns, or options that would change its rows."""
    if QUERY_OPTION in old.options.raw and QUERY_OPTION in new.options.raw:
        check_rows_stay(Options(dict(new.options.raw.items() - old.options.raw.items())))
        if {(it.name, str(it.type)) for it in old.fields} != {(it.name, str(it.type)) for it in new.fields}:
            raise Unsupported(
                f"{_REFUSAL} Change that with ALTER MATERIALIZED TABLE ... AS SELECT, or use another table."
            )


def check_rows_stay(options: Options) -> None:
    """Refuse options under which a materialized table would not hold just its query's rows."""
    if odd := [each.key for each in _OVERRULING if each.effective(options) != each.effective(Options({}))]:
        raise InvalidInput(
            f"it is a materialized table, whose rows are just its query's, so it cannot have the option "
            f"{odd[0]!r}."
        )
