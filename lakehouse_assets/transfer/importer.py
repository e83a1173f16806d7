"""Some files' rows into a table, in one commit. The table is made if need be."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.cdc.changes import order
from lakehouse_assets.cdc.envelopes.placed import NONE
from lakehouse_assets.cdc.sink import exclusions
from lakehouse_assets.cdc.spec import TableSpec, excludes
from lakehouse_assets.text import cells, dms, hive
from lakehouse_assets.text import tokens as tk
from lakehouse_assets.text.csv_style import CsvStyle
from lakehouse_assets.transfer.blocks import Block, Warn, located, located_in
from lakehouse_assets.transfer.casts import cast, unnamed
from lakehouse_assets.transfer.files import InputFile, Watcher
from lakehouse_assets.transfer.inference import guess_fields
from lakehouse_assets.transfer.parquet import read_parquet
from lakehouse_assets.transfer.readers import read_csv, read_json
from storage_core import (
    AlreadyExists,
    Catalog,
    Commit,
    CommitConflict,
    CommitUnknown,
    InvalidInput,
    LakehouseError,
    Table,
)
from storage_core.engine import commit_write, definition, plan_write
from storage_core.engine.reads import partition_filter
from storage_core.engine.rows import conformed, find_keys
from storage_core.engine.schemas import new_schema
from storage_core.errors import about, suggest
from storage_core.format.options import Options
from storage_core.format.schema import ROW_KIND, TableSchema
from storage_core.types.datatypes import STRING, Field, Type

_DELETED = "__deleted"


@dataclass(frozen=True)
class Declaration:
    """What a new table is made with, and what an existing one must already have."""

    primary_key: Sequence[str] = ()
    partition_by: Sequence[str] = ()
    types: Mapping[str, Type] = field(default_factory=dict)
    options: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Imported:
    """`commit` is None for a dry run. `replayed` says that the commit's id had been reached before."""

    schema: TableSchema
    created: bool
    rows: int = 0
    commit: Commit | None = None
    replayed: bool = False


@dataclass
class Inputs:
    """Files, and how they are written."""

    files: Sequence[InputFile]
    style: CsvStyle
    encoding: str
    excluded: Sequence[str]
    warn: Warn
    watch: Watcher
    operation: str | None = None  # the declared column of operations
    rows: int = 0

    def blocks(self, doing: str, *, for_types: bool = False, whole: bool = True) -> Iterator[Block]:
        """Every file from its start. Parquet states its types, so `for_types` reads none of its rows.

        Exclusions are checked only if these files are the `whole` import.
        """
        total, done = sum(file.size for file in self.files), 0
        unwanted = TableSpec(exclude_columns=sorted({name.casefold() for name in self.excluded if name}))
        seen: set[str] = set()
        for file in self.files:
            for read in self._read(file, for_types=for_types):
                block = _with_folders(self._with_deletions(self._with_row_kinds(read)), file.folders)
                seen.update(block.columns)
                kept = {name: it for name, it in block.columns.items() if not excludes(unwanted, name)}
                yield replace(block, columns=kept)
                self.watch(doing, done + block.position, total)
            done += file.size
        if seen and whole:
            exclusions.check(
                unwanted, seen, (), has_schema=all(it.kind.format != "json" for it in self.files)
            )

    def batches(self, schema: TableSchema, doing: str, *, overwrite: bool) -> Iterator[pa.RecordBatch]:
        """The rows in the table's types."""
        fields = _by_loose_name(schema.fields) | {ROW_KIND: Field(-1, ROW_KIND, STRING)}
        given: set[str] = set()
        for block in self.blocks(doing):
            columns, lacking = self._columns(block, schema, fields)
            given.update(columns)
            self.rows += block.rows
            # A column takes its default only in a batch that lacks it.
            cuts = {int(at) + 1 for rows in lacking.values() for at in np.flatnonzero(np.diff(rows))}
            for start, end in pairwise(sorted({0, block.rows, *cuts})):
                left_out = [name for name, rows in lacking.items() if rows[start]]
                some = {name: it[start:end] for name, it in columns.items() if name not in left_out}
                yield pa.record_batch(some or {ROW_KIND: pa.repeat("+I", end - start)})
        if overwrite and not given:
            raise InvalidInput(
                "the files are empty, as after a failed export. To empty the table, TRUNCATE it."
            )
        if not self.rows:
            self.warn("The files hold no rows.")
        elif absent := [
            it.name
            for it in schema.fields
            if it.name not in given and it.type.kind != "VARIANT" and it.default is None
        ]:
            self.warn(f"No file has these columns, so they get no value: {', '.join(absent)}.")

    def check_updates(self, schema: TableSchema, stored: Table | None) -> None:
        """Refuse an update of DMS's whose row is neither stored nor in the files, since it changed a key."""
        key = list(schema.primary_key)
        changes = [it for it in self.files if dms.position(it.name) > dms.FULL_LOAD]
        others = [it for it in self.files if dms.position(it.name) <= dms.FULL_LOAD]
        if self.operation or not (key and changes):
            return
        stored = stored if stored and stored.latest_snapshot() else None
        if not (stored or any(dms.position(it.name) for it in others)):
            return
        if not (parts := list(self._keys(changes, schema))):
            return
        events = pa.concat_tables(parts)
        rows, numbers = order.grouped(events, key)
        first, kinds = np.diff(numbers, prepend=-1) != 0, events[ROW_KIND].take(rows)
        # A row that is deleted while the load runs has changes, and is not in the load.
        live = tk.mask(pc.not_equal(kinds, "-D"))[np.roll(first, -1)]
        lacking = events.take(np.sort(rows[first][tk.mask(pc.equal(kinds, "+U"))[first] & live]))
        wanted = lacking.select(key)
        found = [stored.lookup(wanted, columns=key).cast(wanted.schema)] if stored and len(wanted) else []
        for known in chain(found, self._keys(others, schema)):
            if not len(lacking):
                return
            lacking = lacking.filter(find_keys(lacking.select(key).columns, known.select(key).columns) < 0)
        if len(lacking):
            row = ", ".join(f"{name}={lacking[name][0]}" for name in key)
            raise InvalidInput(
                f"{lacking[order.FILE][0]}: this updates a row that the table lacks ({row}). If an earlier "
                "file is missing, import it too. If the update changed the row's key, DMS does not name the "
                f"old one: give --operation-column {dms.OP}, which takes every update as it is, and delete "
                "the old row with SQL."
            )

    def _keys(self, files: Sequence[InputFile], schema: TableSchema) -> Iterator[pa.Table]:
        """The key, the kind and the file of each row of some of the files."""
        some, fields = replace(self, files=files, warn=lambda _: None), _by_loose_name(schema.fields)
        fields[ROW_KIND] = Field(-1, ROW_KIND, STRING)
        for block in some.blocks("Checking the updates", whole=False):
            columns = some._columns(block, schema, fields)[0]
            if block.rows and columns.keys() >= {*schema.primary_key}:
                kinds = columns.get(ROW_KIND, pa.repeat("+I", block.rows))
                marks = {ROW_KIND: kinds, order.FILE: pa.repeat(block.file, block.rows).dictionary_encode()}
                yield pa.table({name: columns[name] for name in schema.primary_key} | marks)

    def _read(self, file: InputFile, *, for_types: bool) -> Iterator[Block]:
        if file.kind.format == "csv":
            return read_csv(file, self.style, self.encoding, self.warn)
        if file.kind.format == "json":
            return read_json(file, self.encoding)
        return islice(read_parquet(file), 1 if for_types else None)

    def _with_row_kinds(self, block: Block) -> Block:
        position = dms.position(block.file)
        name = self.operation or (dms.OP if position else "__op")
        if name == NONE or (name not in block.columns and (not self.operation or position == dms.FULL_LOAD)):
            return block
        columns = dict(block.columns)
        if name not in columns:
            raise InvalidInput(
                f"{block.file} lacks the --operation-column {name!r}. {suggest(name, columns)}"
            )
        with located(block.place):
            given = tk.unquoted(columns.pop(name)) if block.objects else columns.pop(name).cast(pa.string())
            at = pc.index_in(dms.operations(name, given).fill_null("c"), pa.array(["c", "u", "d"]))
        kinds = pa.array(["+I", "+U", "-D"]).take(at)
        columns[ROW_KIND] = cells.quoted(kinds) if block.objects else kinds
        return replace(block, columns=columns, operation=name)

    def _with_deletions(self, block: Block) -> Block:
        """Flattened Debezium marks a deleted row in a column of its own, with or without an operation."""
        if self.operation == NONE or _DELETED not in block.columns:
            return block
        columns = dict(block.columns)
        marks = pc.ascii_trim(columns.pop(_DELETED).cast(pa.string()), '"')
        with located(block.place):
            wrong = tk.mask(pc.invert(pc.match_substring_regex(marks, "^(true|false)$", ignore_case=True)))
            tk.refuse(marks, wrong, f"in {_DELETED} is neither true nor false")
        delete, insert = ('"-D"', '"+I"') if block.objects else ("-D", "+I")
        deleted = pa.array(tk.mask(pc.equal(pc.ascii_lower(marks), "true")))
        columns[ROW_KIND] = pc.if_else(deleted, delete, columns.get(ROW_KIND, insert))
        return replace(block, columns=columns, operation=block.operation or _DELETED)

    def _columns(
        self, block: Block, schema: TableSchema, fields: Mapping[str, Field]
    ) -> tuple[dict[str, pa.Array], dict[str, tk.Mask]]:
        """The cast columns, and for those that have a default, the rows of JSON that do not name them."""
        columns: dict[str, pa.Array] = {}
        lacking: dict[str, tk.Mask] = {}
        for name, values in block.columns.items():
            own = schema.by_name.get(name) or fields.get(name.casefold()) or fields.get(_loose(name))
            if own is None and name == block.index and pc.all(pc.ascii_is_decimal(values)).as_py():
                self.warn("The first column has no name and holds row numbers, so it was left out.")
                continue
            if own is None or own.name in columns:
                first = block.place(int(tk.mask(values.is_valid()).argmax())) if block.objects else block.file
                problem = (
                    f"the table has no column {name!r}. {suggest(name, schema.by_name)} Leave it out with "
                    f"--exclude-columns {shlex.quote(name.replace(',', '?'))}, or add it with ALTER TABLE."
                    if own is None
                    else f"the column {own.name!r} is spelled in two ways. Keep to one."
                )
                raise InvalidInput(f"{first}: {problem}")
            with located_in(block, name):
                columns[own.name] = cast(block.of(name), name, own.type, self.style.dates)
            if own.default is not None and block.of(name).spelling == "json":
                lacking[own.name] = unnamed(block, name)
        keyless = block.operation and not schema.primary_key
        if keyless and (changes := tk.mask(pc.not_equal(columns[ROW_KIND], "+I"))).any():
            raise InvalidInput(
                f"{block.place(int(changes.argmax()))}: {block.operation!r} says that a row was updated or "
                "deleted, which takes a table with a --primary-key. To keep every change as a row of its "
                "own, give --operation-column none."
            )
        for own in schema.fields if block.rows else ():
            if own.type.nullable or (own.default is not None and own.name not in columns):
                continue
            if own.name in schema.primary_key or ROW_KIND not in columns:  # a delete needs only its key
                nulls = tk.mask(columns.get(own.name, pa.nulls(1)).is_null()) & ~lacking.get(
                    own.name, np.False_
                )
                role = "is part of the primary key" if own.name in schema.primary_key else "is NOT NULL"
                if nulls.any():
                    place = block.place(int(nulls.argmax()))
                    raise InvalidInput(f"{place}: column {own.name!r} {role}, but has no value.")
        return columns, lacking


def _with_folders(block: Block, folders: hive.Folders) -> Block:
    """The block with the columns of its file's path. What the rows say themselves counts first."""
    columns, spelled, added = dict(block.columns), {_loose(name): name for name in block.columns}, []
    for folder, value in folders.items():
        if (name := spelled.get(_loose(folder))) is None:
            # Of Parquet, only a block without rows is read for the types.
            columns[folder] = pa.repeat(pa.scalar(value, pa.string()), block.rows or 1)
            added.append(folder)
        elif block.spelling == "json":
            columns[name] = hive.filled(columns[name], value)
    return replace(block, columns=columns, folders=added)


def _loose(name: str) -> str:
    """A header says "Order ID" for order_id."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _by_loose_name(fields: Sequence[Field]) -> dict[str, Field]:
    """By each name in lower case, and by its loose spelling unless two columns share that."""
    shared = Counter(_loose(it.name) for it in fields)
    loose = {_loose(it.name): it for it in fields if shared[_loose(it.name)] == 1}
    return loose | {it.name.casefold(): it for it in fields}


def import_rows(
    catalog: Catalog,
    name: str,
    inputs: Inputs,
    declared: Declaration,
    *,
    overwrite: bool,
    where: str | None,
    commit_id: tuple[str, int] | None,
    dry_run: bool,
) -> Imported:
    """Add the rows, or with `overwrite` put them in place of the table's or of the partitions of `where`."""
    table = catalog.table(name) if catalog.has_table(name) else None
    created = table is None
    with about(name):
        schema = _checked(definition(table), declared) if table else _guessed(inputs, declared)
        if dry_run:
            partition_filter(where, schema)
            if table and plan_write(table, commit_id=commit_id).replayed:
                return Imported(schema, created, replayed=True)
            inputs.check_updates(schema, None if overwrite else table)
            for _ in conformed(inputs.batches(schema, "Checking", overwrite=overwrite), schema):
                pass
            return Imported(schema, created, inputs.rows)
    try:  # around the creation too, since an interrupt may come when the table is there but not returned
        try:
            table = table or catalog.create_table(
                name,
                schema.fields,
                primary_key=schema.primary_key,
                partition_by=schema.partition_by,
                options=declared.options,
            )
        except AlreadyExists:  # another import came first
            created = False
            table = catalog.table(name)
            with about(name):
                _checked(definition(table), declared)
        return replace(_write(table, inputs, overwrite, where, commit_id), created=created)
    except CommitUnknown:
        raise
    except BaseException:
        with suppress(LakehouseError):
            if created and catalog.table(name).latest_snapshot() is None:
                catalog.drop_table(name)
        raise


def _write(
    table: Table, inputs: Inputs, overwrite: bool, where: str | None, commit_id: tuple[str, int] | None
) -> Imported:
    plan = plan_write(table, overwrite=overwrite, where=where, commit_id=commit_id)
    if not plan.replayed:
        inputs.check_updates(plan.schema, None if overwrite else table)
    staged = (
        [] if plan.replayed else [plan.run(inputs.batches(plan.schema, "Importing", overwrite=overwrite))]
    )
    inputs.watch("Committing", 0, None)
    try:
        commit = commit_write(table, plan, staged)
    except CommitConflict:
        plan.abort(staged)
        raise
    if not commit.committed:
        plan.abort(staged)
    replayed = plan.replayed or bool(commit_id and inputs.rows and not commit.committed)
    return Imported(plan.schema, False, 0 if replayed else inputs.rows, commit, replayed)


def _guessed(inputs: Inputs, declared: Declaration) -> TableSchema:
    fields = guess_fields(
        lambda: inputs.blocks("Finding the types", for_types=True),
        declared.types,
        inputs.style.dates,
        inputs.warn,
    )
    if not fields:
        raise InvalidInput("the files are empty, so there are no columns to make a table of.")
    spelled = {it.name.casefold(): it.name for it in fields}
    key, partitions = (
        [spelled.get(name.casefold(), name) for name in names]
        for names in (declared.primary_key, declared.partition_by)
    )
    return new_schema(fields, key, partitions, declared.options, None)


def _checked(schema: TableSchema, declared: Declaration) -> TableSchema:
    """The same command may run again, so flags that agree with the table are in order."""

    def refuse(flag: str, has: object) -> InvalidInput:
        return InvalidInput(f"the table exists, and has {has}. Leave {flag} out, or import into a new table.")

    for flag, what, given, own in (
        ("--primary-key", "primary key", declared.primary_key, schema.primary_key),
        ("--partition-by", "partition columns", declared.partition_by, schema.partition_by),
    ):
        if given and list(map(str.casefold, given)) != list(map(str.casefold, own)):
            raise refuse(flag, f"the {what} {','.join(own)}" if own else f"no {what}")
    types = {it.name.casefold(): replace(it.type, nullable=True) for it in schema.fields}
    for name, kind in declared.types.items():
        found = types.get(name.casefold())
        if str(found) != str(replace(kind, nullable=True)):
            raise refuse("--column", f"{name} as {found}" if found else f"no column {name}")
    for key, value in Options(dict(declared.options)).raw.items():
        if schema.options.raw.get(key) != value:
            raise refuse(
                "--option", f"{key}={schema.options.raw[key]}" if key in schema.options.raw else f"no {key}"
            )
    return schema
