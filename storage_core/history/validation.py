"""What a schema that we create or alter must satisfy."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from storage_core.errors import InvalidInput, suggest
from storage_core.format.literals import default_of
from storage_core.format.options import Options, Setting
from storage_core.format.schema import KEY_PREFIX, KIND, ROW_KIND, SEQUENCE, TableSchema
from storage_core.format.shredding_option import check_shapes, parse_shapes, spell_shapes
from storage_core.format.snapshot import to_millis
from storage_core.history.features import check_readable, check_writable
from storage_core.types.datatypes import BINARIES, TEXTS, TIMESTAMPS, Field

_RESERVED = (ROW_KIND, SEQUENCE, KIND, "_LEVEL", "_ROW_ID", "rowkind")
_RESERVED_PREFIXES = (KEY_PREFIX, "_lakehouse_")

_KEYED_ONLY = re.compile(
    r"merge-engine|sequence\..*|rowkind\.field|(.*\.)?ignore-(delete|update-before)|partial-update\..*"
    r"|aggregation\..*|changelog-.*|force-lookup|lookup-wait|dynamic-bucket\..*|data-file\.thin-mode"
    r"|num-sorted-run\..*|num-levels|compaction\.(max-size-amplification-percent|size-ratio)"
    r"|fields\..*(?<!\.stats-mode)"
)
_OF_AUTOMATIC_TAGS = re.compile(r"tag\.(creation-|period-|num-retained)")
# An option that does nothing unless another is set.
_NEEDS = {
    "sequence.field.sort-order": "sequence.field",
    "deletion-vectors.bitmap64": "deletion-vectors.enabled",
    "deletion-vectors.merge-on-read": "deletion-vectors.enabled",
    "changelog-producer.row-deduplicate-ignore-fields": "changelog-producer.row-deduplicate",
    "record-level.expire-time": "record-level.time-field",
    "record-level.time-field": "record-level.expire-time",
}


def option_texts(options: Mapping[str, object]) -> dict[str, str]:
    """Options as the schema file holds them. Each must be one that we honour, with a value that parses."""
    texts = {}
    for key, value in options.items():
        if isinstance(value, timedelta):
            texts[key] = f"{to_millis(value)} ms"
        elif isinstance(value, str | int | float):
            texts[key] = str(value).lower() if isinstance(value, bool) else str(value)
        else:
            raise InvalidInput(f"option {key!r} is {value!r}. Give text, a number, a bool or a timedelta.")
        if setting := check_known(str(key)):
            setting.parsed(key, texts[key])
        if setting is Options.shredding_schema and not texts[key].lstrip().startswith("{"):
            texts[key] = spell_shapes(parse_shapes(texts[key]))
    return texts


def check_known(key: str) -> Setting[Any] | None:
    """An option's declaration. Keys that begin with "lakehouse." are mere notes, and have none."""
    if found := Options.find(key):
        return found[0]
    if key.startswith("lakehouse."):
        return None
    column = key.split(".")[1] if key.startswith("fields.") else "<column>"
    known = [setting.key.replace("<column>", column) for setting in Options.declared()]
    raise InvalidInput(f"option {key!r} is unknown or not supported. {suggest(key, known)}")


def check_schema(schema: TableSchema, changed: Iterable[str]) -> None:
    """Refuse a schema that cannot work. Only the `changed` options are held to having an effect."""
    _check_blobs(schema)
    check_writable(check_readable(schema))
    _check_names(schema.fields)
    for field in schema.fields:
        for row in (kind for kind in field.type.walk() if kind.kind == "ROW"):
            _check_names(row.fields)
        if field.name in _RESERVED or field.name.startswith(_RESERVED_PREFIXES):
            raise InvalidInput(f"the column name {field.name!r} is reserved. Choose another.")
        if field.default is not None:
            default_of(field)
    _check_keys(schema)
    _check_buckets(schema)
    _check_named_columns(schema)
    _check_combinations(schema)
    check_shapes(schema)
    for key in changed:
        if (reason := _why_ignored(key, schema)) and not _is_default(key, schema.options):
            raise InvalidInput(f"option {key!r} has no effect {reason}. Leave it out.")


def _check_names(fields: Sequence[Field]) -> None:
    if not fields:
        raise InvalidInput("a table or ROW needs at least one column.")
    seen: dict[str, str] = {}
    for field in fields:
        if not field.name.strip():
            raise InvalidInput("a column has a blank name.")
        if (twin := seen.get(field.name.lower())) is not None:
            raise InvalidInput(
                f"the columns {twin!r} and {field.name!r} are one name to Spark and to ORC. Rename one."
            )
        seen[field.name.lower()] = field.name


def _check_columns(schema: TableSchema, names: Sequence[str], role: str) -> None:
    for name in names:
        if name not in schema.by_name:
            raise InvalidInput(f"{role} names {name!r}, which is no column. {suggest(name, schema.by_name)}")
        if not schema.by_name[name].type.ordered:
            raise InvalidInput(f"{role} cannot use {name!r}: {schema.by_name[name].type} has no order.")
    if len(set(names)) < len(names):
        raise InvalidInput(f"{role} names a column twice: {', '.join(names)}.")


def _check_keys(schema: TableSchema) -> None:
    _check_columns(schema, schema.primary_key, "primary_key")
    _check_columns(schema, schema.partition_by, "partition_by")
    if schema.primary_key and not schema.key:
        raise InvalidInput("the primary key needs a column that is not in partition_by.")
    for field in schema.select(schema.partition_by):
        if field.type.kind in BINARIES:
            raise InvalidInput(f"partition_by cannot use {field.name!r}: bytes make no folder name.")


def _check_blobs(schema: TableSchema) -> None:
    """Paimon's rules."""
    options, keyed = schema.options, bool(schema.primary_key)
    tracked = bool(schema.blob_columns) and not keyed
    if options.data_evolution != tracked or (tracked and not options.row_tracking):
        raise InvalidInput(
            "'data-evolution.enabled' and 'row-tracking.enabled' are on exactly where a table has a BLOB "
            "and no primary key, from its creation. So such a table keeps at least one BLOB, and no other "
            "table without a key can gain one."
        )
    if len(schema.blob_columns) == len(schema.fields) > 0:
        raise InvalidInput("a table needs a column that is no BLOB, such as a name or an id.")
    if tracked and options.bucket != -1:
        raise InvalidInput("a table with a BLOB and no primary key has no buckets. Leave 'bucket' out.")
    if schema.blob_columns and (options.merge_engine, options.changelog_producer) != ("deduplicate", "none"):
        raise InvalidInput(
            "a table with a BLOB takes no other 'merge-engine' or 'changelog-producer' than the default."
        )


def _check_buckets(schema: TableSchema) -> None:
    options, key = schema.options, schema.options.bucket_key
    if options.bucket == 0 or (options.bucket == -2 and not schema.primary_key):
        raise InvalidInput(f"option 'bucket' is {options.bucket}, but must be -1 or a positive count.")
    if options.max_buckets == 0 or options.max_buckets > 32767:
        raise InvalidInput("option 'dynamic-bucket.max-buckets' must be -1, or from 1 to 32767.")
    _check_columns(schema, key, "option 'bucket-key'")
    if schema.bucket_mode != "fixed":
        if key or options.bucket_function != "default":
            raise InvalidInput("'bucket-key' and 'bucket-function.type' need a positive 'bucket'.")
        return
    if not schema.bucket_key:
        raise InvalidInput("a table with buckets and no primary key needs the option 'bucket-key'.")
    if set(key) & set(schema.partition_by) or (schema.primary_key and not set(key) <= set(schema.key)):
        raise InvalidInput("'bucket-key' must be part of the primary key, and hold no partition column.")
    if schema.primary_key and not set(schema.partition_by) <= set(schema.primary_key):
        raise InvalidInput(
            "with fixed buckets the primary key must include every partition column. "
            "Add them to it, or leave 'bucket' out so that rows can move between partitions."
        )
    kinds = [kind.kind for kind in schema.types(schema.bucket_key)]
    if options.bucket_function == "mod" and kinds not in (["INT"], ["BIGINT"]):
        raise InvalidInput("the bucket function 'mod' needs a bucket key of one INT or BIGINT.")


def _check_named_columns(schema: TableSchema) -> None:
    options = schema.options
    _check_columns(schema, options.sequence_field, "option 'sequence.field'")
    _check_columns(schema, options.clustering_columns, "option 'clustering.columns'")
    schema.select(options.changelog_ignored)
    if pattern := options.partition_time_pattern:
        parts = pattern.split("$")[1:]
        if not parts or not all(part.startswith(schema.partition_by) for part in parts):
            raise InvalidInput(
                f"option 'partition.timestamp-pattern' is {pattern!r}, but must name partition columns."
            )
    for key, name, kinds in (
        ("rowkind.field", options.rowkind_field, TEXTS),
        ("record-level.time-field", options.row_time_field, (*TIMESTAMPS, "INT", "BIGINT")),
    ):
        if name is not None and schema.field(name).type.kind not in kinds:
            raise InvalidInput(
                f"option {key!r} needs a column of type {' or '.join(kinds)}; {name!r} is not."
            )
    for key in options.raw:
        if (found := Options.find(key)) and found[1]:
            for name in found[1].split(","):
                if name.strip() not in schema.by_name:
                    raise InvalidInput(f"option {key!r} names no column. {suggest(name, schema.by_name)}")


def _check_combinations(schema: TableSchema) -> None:
    options = schema.options
    if schema.primary_key and options.file_format == "csv":
        raise InvalidInput("CSV files cannot hold a table with a primary key. Use parquet, orc or avro.")
    if options.sequence_field and schema.bucket_mode == "cross-partition":
        raise InvalidInput("'sequence.field' needs a primary key that includes every partition column.")
    if options.deletion_vectors and options.changelog_producer == "full-compaction":
        raise InvalidInput("deletion vectors go with the changelog producers none, input and lookup.")
    if options.looks_up and options.changelog_producer == "full-compaction":
        raise InvalidInput("the 'full-compaction' producer does not go with lookups. Use 'lookup'.")
    if options.changelog_producer == "lookup" and options.full_compaction_commits:
        raise InvalidInput("'full-compaction.delta-commits' does not go with the 'lookup' producer.")
    if options.min_snapshots > options.max_snapshots:
        raise InvalidInput(
            f"'snapshot.num-retained.min' ({options.min_snapshots}) exceeds 'snapshot.num-retained.max'."
        )


def _is_default(key: str, options: Options) -> bool:
    found = Options.find(key)
    return found is not None and found[0].given(options, found[1]) == found[0].effective(Options({}))


def _why_ignored(key: str, schema: TableSchema) -> str | None:
    options = schema.options
    needed = _NEEDS.get(key)
    reasons = {
        "without a primary key": not schema.primary_key and _KEYED_ONLY.fullmatch(key),
        "with a primary key": schema.primary_key and key in ("compaction.min.file-num", "clustering.columns"),
        "with fixed buckets": options.bucket > 0 and key.startswith(("dynamic-bucket.", "clustering.")),
        "without partitions": not schema.partition_by and key.startswith("partition."),
        f"without {needed!r}": needed and options.raw.get(needed, "false").lower() == "false",
        "without a BLOB column": key.startswith("blob.") and not schema.blob_columns,
        "without a VARIANT column": key.startswith(("variant.", "lakehouse.variant."))
        and all(field.type.kind != "VARIANT" for field in schema.fields),
        "without 'variant.inferShreddingSchema'": key.startswith("variant.shredding.")
        and not (options.infer_shredding or (options.shred_after_reads and key.endswith("Row"))),
        "without 'tag.automatic-creation'": _OF_AUTOMATIC_TAGS.match(key) and options.tag_creation == "none",
        "unless tags follow the watermark": key == Options.watermark_zone.key
        and options.tag_creation != "watermark",
        "with this file format": key.startswith("csv.") and options.file_format != "csv",
        "with this compression": key == Options.zstd_level.key
        and (options.compression or options.file_format) not in ("zstd", "parquet", "orc", "avro"),
        "with this changelog producer": key.startswith("changelog-producer.")
        and options.changelog_producer in ("none", "input"),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
