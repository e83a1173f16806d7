"""Random definitions of primary-key tables, and random records for them."""

import datetime as dt
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache

import pyarrow as pa
from pyroaring import BitMap

from storage_core.format.options import Options
from storage_core.format.schema import TableSchema
from storage_core.types.datatypes import Field
from storage_core.types.parser import parse_type
from tests.support.merge_model import RETRACTING

LINES = "ARRAY<ROW<line INT, item STRING, ver INT>>"
TIMED = "MAP<INT, ROW<ver STRING, item STRING>>"
NUMBERS = ["INT", "BIGINT", "FLOAT", "DOUBLE", "DECIMAL(18, 2)", "DECIMAL(38, 10)"]
ORDERED = [*NUMBERS, "TINYINT", "STRING", "BYTES", "DATE", "TIMESTAMP(6)"]
ANY = [*ORDERED, "BOOLEAN", "ARRAY<INT>", "MAP<INT, STRING>", LINES]

_NULL_KEYS = [{}, {"nested-key-null-strategy": "ignore"}]
# For each function: the types it takes, and lists of alternative options, one from each of which is set.
FUNCTIONS = {
    "sum": (NUMBERS, []),
    "product": (NUMBERS, []),
    "max": (ORDERED, []),
    "min": (ORDERED, []),
    "bool_and": (["BOOLEAN"], []),
    "bool_or": (["BOOLEAN"], []),
    "last_value": (ANY, []),
    "last_non_null_value": (ANY, []),
    "first_value": (ANY, []),
    "first_non_null_value": (ANY, []),
    "first_not_null_value": (["INT"], []),
    "listagg": (["STRING"], [[{}, {"distinct": "true"}], [{}, {"list-agg-delimiter": "->"}]]),
    "collect": (["ARRAY<INT>", "ARRAY<STRING>"], [[{}, {"distinct": "true"}]]),
    "merge_map": (["MAP<INT, STRING>"], []),
    "merge_map_with_keytime": ([TIMED], [[{}, {"ts-field": "ver"}]]),
    "nested_update": (
        [LINES],
        [
            [
                {},
                {"nested-key": "line"},
                {"nested-key": "line,item", "nested-key-null-strategy": "ignore"},
                {"nested-key": "line", "nested-sequence-field": "ver"},
                {"nested-key": "line", "nested-sequence-field": "item,ver"},
            ],
            [{}, {}, {"count-limit": "2"}],
        ],
    ),
    "nested_partial_update": ([LINES], [[{"nested-key": "line"}], _NULL_KEYS]),
    "rbm32": (["BYTES"], []),
}


@cache
def arrow_type(text):
    return parse_type(text).arrow


@dataclass
class Definition:
    """A table with the key `id`. `kinds` are those that its engine takes, the likelier ones repeated."""

    columns: dict = field(default_factory=lambda: {"id": "INT"})
    options: dict = field(default_factory=dict)
    kinds: list = field(default_factory=lambda: ["+I", "+I", "+U", "+U", "-U", "-D"])

    @property
    def text(self):
        return ", ".join(f"{name} {kind}" for name, kind in self.columns.items())

    @property
    def schema(self):
        fields = tuple(
            Field(i, name, parse_type(kind)) for i, (name, kind) in enumerate(self.columns.items())
        )
        return TableSchema(0, fields, len(fields), (), ("id",), Options(self.options))

    def add(self, kind):
        name = f"c{len(self.columns)}"
        self.columns[name] = kind
        return name

    def add_aggregated(self, rng, function, *, retracted, may_ignore=True):
        types, settings = FUNCTIONS[function]
        name = self.add(rng.choice(types))
        chosen = {"aggregate-function": function}
        for alternatives in settings:
            chosen |= rng.choice(alternatives)
        if may_ignore and (rng.random() < 0.2 or (retracted and function not in RETRACTING)):
            chosen["ignore-retract"] = "true"
        self.options |= {f"fields.{name}.{key}": value for key, value in chosen.items()}
        return name

    def row(self, rng, key):
        return {"id": key} | {
            name: self._value(rng, name, arrow_type(kind))
            for name, kind in self.columns.items()
            if name != "id"
        }

    def _value(self, rng, name, kind):
        function = self.options.get(f"fields.{name}.aggregate-function")
        value = random_value(rng, kind)
        if value is not None and function == "rbm32":
            return BitMap(rng.sample([0, 1, 2, 70000, 2**32 - 1], rng.randrange(3))).serialize()
        if value is not None and function == "product":  # factors that can always be retracted
            factor = rng.choice([1, -1, 2, -2] if isinstance(value, int) else [1, -2, 0.5, 1.25])
            return pa.scalar(type(value)(factor), kind).as_py()
        return value

    def comparable(self, row):
        """The row as text, with whatever Paimon leaves unordered sorted."""

        def spelled(name, value):
            options = {key.rpartition(".")[2]: v for key, v in self.options.items() if f".{name}." in key}
            if value is not None and options.get("aggregate-function") == "rbm32":
                value = list(BitMap.deserialize(value))
            unordered = {"distinct", "nested-key"} & set(options) or self.columns.get(name, "")[:3] == "MAP"
            return sorted(map(repr, value)) if unordered and isinstance(value, list) else value

        return repr({name: spelled(name, value) for name, value in sorted(row.items())})


def random_value(rng, kind, nulls=0.25):
    """Few enough different values that equal ones meet."""
    if rng.random() < nulls:
        return None
    types = pa.types
    if types.is_map(kind):
        return [(key, random_value(rng, kind.item_type)) for key in rng.sample(range(4), rng.randrange(3))]
    if types.is_list(kind):
        return [random_value(rng, kind.value_type, 0.1) for _ in range(rng.randrange(4))]
    if types.is_struct(kind):
        return {child.name: random_value(rng, child.type) for child in kind}
    small = rng.randrange(-2, 3)
    if types.is_floating(kind):
        return pa.scalar(rng.choice([small, small / 10, small * 1e9, -0.0]), kind).as_py()
    if types.is_decimal(kind):
        return Decimal(f"{small * rng.choice([1, 10 ** (kind.precision - 4)])}e-{kind.scale}")
    if types.is_timestamp(kind):
        return dt.datetime(2024, 1, 1) + dt.timedelta(microseconds=small * 1500)
    if types.is_date(kind):
        return dt.date(1970, 1, 1) + dt.timedelta(small)
    if types.is_string(kind):
        return rng.choice(["a", "b", "é", "a,b,,b", "c->a", "", " \t"])
    if types.is_binary(kind):
        return [b"", b"\0", b"\xff", b"a", b"ab"][small]
    return small > 0 if types.is_boolean(kind) else small


def aggregation(rng, functions=tuple(FUNCTIONS)):
    table = Definition(options={"merge-engine": "aggregation"})
    mode = rng.choice(["adds", "retracts", "retracts", "removes", "removes and retracts"])
    if mode.startswith("removes"):
        table.options["aggregation.remove-record-on-delete"] = "true"
    if not mode.endswith("retracts"):
        table.kinds = ["+I", "+I", "+U"] + ["-D"] * (mode == "removes")
    if mode == "removes and retracts":
        functions = [name for name in functions if name in RETRACTING]
    for function in rng.choices(functions, k=5):
        table.add_aggregated(rng, function, retracted=mode == "retracts", may_ignore="removes" not in mode)
    table.add(rng.choice(ANY))
    return table


def partial_update(rng, functions=tuple(FUNCTIONS)):
    table = Definition(options={"merge-engine": "partial-update"})
    table.add(rng.choice(ANY))
    mode = rng.choice(["plain", "removes", "groups", "groups", "adding groups", "removing groups"])
    if mode in ("plain", "adding groups"):
        table.kinds = ["+I", "+U"]
    if mode == "removes":
        table.options["partial-update.remove-record-on-delete"] = "true"
    sequences = []
    for _ in range(rng.randint(1, 3) if "groups" in mode else 0):
        members = [table.add(rng.choice(ANY))]
        sequences.append([table.add(rng.choice(ORDERED)) for _ in range(rng.choice([1, 1, 2]))])
        chosen = rng.choices(functions, k=rng.randrange(3))
        members += [table.add_aggregated(rng, name, retracted="-D" in table.kinds) for name in chosen]
        table.options[f"fields.{','.join(sequences[-1])}.sequence-group"] = ",".join(members)
    if mode == "removing groups":
        chosen = rng.sample(sequences, rng.randint(1, len(sequences)))
        table.options["partial-update.remove-record-on-sequence-group"] = ",".join(map(rng.choice, chosen))
    table.add(rng.choice(ANY))
    return table


def deduplicate(rng):
    table = Definition()
    for kind in rng.choices(ANY, k=3):
        table.add(kind)
    return table


def first_row(rng):
    return Definition(deduplicate(rng).columns, {"merge-engine": "first-row"}, ["+I", "+U"])


def to_arrow(records, schema):
    """Records as `Table.write` takes them."""
    rows = pa.Table.from_pylist([row for _, row in records], schema)
    return rows.append_column("_row_kind", pa.array([kind for kind, _ in records], pa.string()))
