"""The merge rules on Python values, one record at a time. It shares no code with the product.

A record is `(kind, row)`, with the row a dictionary. Maps are lists of pairs, as Arrow gives them.
"""

import math
from decimal import ROUND_HALF_UP, Context, Decimal, Inexact

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

RETRACTIONS = ("-U", "-D")
_WIDE = Context(prec=300)
_EXACT = Context(prec=300, traps=[Inexact])


class Refused(Exception):
    """These records cannot be merged."""


def rank(value):
    """A sort key: null first, -0.0 before 0.0, NaN last."""
    if value is None:
        return (0,)
    if isinstance(value, float):
        return (2,) if math.isnan(value) else (1, value, math.copysign(1, value))
    return (1, value)


def _listed(text):
    return text.split(",") if text else []


class Function:
    """One column's aggregate, for one key."""

    def __init__(self, name, field, options):
        self.name, self.type, self.chosen = name, field.type, False
        prefix = f"fields.{field.name}."
        self.options = {key.removeprefix(prefix): v for key, v in options.items() if key.startswith(prefix)}
        self.distinct = self.options.get("distinct") == "true"
        self.deaf = self.options.get("ignore-retract") == "true"
        self.key = _listed(self.options.get("nested-key"))

    def add_older(self, held, value):
        return self.add(held, value) if self.name == "collect" and not self.deaf else self.add(value, held)

    def add(self, held, value):
        if self.name == "last_value":
            return value
        if self.name.startswith("first_"):
            if self.chosen or (value is None and self.name != "first_value"):
                return held
            self.chosen = True
            return value
        if self.name == "listagg":
            return self._join(held, value)
        if self.name.startswith("nested_"):
            return held if value is None else self._nest(held, value)
        if self.name == "collect" and self.distinct and (held, value) != (None, None):
            return list({repr(item): item for item in (held or []) + (value or [])}.values())
        if held is None or value is None:
            return value if held is None else held
        return {
            "last_non_null_value": lambda: value,
            "sum": lambda: self._number(_WIDE.add, lambda a, b: a + b, held, value),
            "product": lambda: self._number(_WIDE.multiply, lambda a, b: a * b, held, value),
            "max": lambda: max(held, value, key=rank),
            "min": lambda: min(held, value, key=rank),
            "bool_and": lambda: held and value,
            "bool_or": lambda: held or value,
            "collect": lambda: held + value,
            "merge_map": lambda: list(dict(held + value).items()),
            "merge_map_with_keytime": lambda: self._by_time(dict(held), value),
            "rbm32": lambda: BitMap.union(*map(BitMap.deserialize, (held, value))).serialize(),
        }[self.name]()

    def retract(self, held, value):
        if self.deaf:
            return held
        if self.name not in RETRACTING:
            raise Refused(self.name)
        if self.name == "last_value" or (self.name == "last_non_null_value" and value is not None):
            return None
        if value is None or (held is None and self.name != "sum"):
            return held
        if self.name == "sum":
            zero = -0.0 if isinstance(value, float) else type(value)(0)
            return self._number(_WIDE.subtract, lambda a, b: a - b, zero if held is None else held, value)
        if self.name == "product":
            if value == 0 and not isinstance(value, float):
                raise Refused("division by zero")
            return self._number(_EXACT.divide, _divide, held, value)
        if self.name == "merge_map":
            return [pair for pair in held if pair[0] not in dict(value)]
        if self.name == "collect":
            kept = list(held)
            for item in value:
                if item in kept:
                    kept.remove(item)
            return kept
        if not self.key:
            return [row for row in held if row is not None and row not in value]
        gone = dict(self._keyed(value))
        return [row for key, row in dict(self._keyed(held)).items() if key not in gone]

    def _number(self, of_decimals, of_others, held, value):
        if isinstance(value, float):
            kind = self.type.to_pandas_dtype()
            with np.errstate(all="ignore"):
                return float(of_others(kind(held), kind(value)))
        if isinstance(value, Decimal):
            try:
                exact = of_decimals(held, value)
            except Inexact:
                raise Refused("no finite expansion") from None
            result = exact.quantize(Decimal(1).scaleb(-self.type.scale), ROUND_HALF_UP, _WIDE)
            fits = self.name == "sum" or _fits(result, self.type)  # a sum is checked at its end
            result = result or result.copy_abs()
        else:
            result = of_others(held, value)
            fits = -(2 ** (self.type.bit_width - 1)) <= result < 2 ** (self.type.bit_width - 1)
        if not fits:
            raise Refused("overflow")
        return result

    def _join(self, held, value):
        if not (value or "").strip():
            return held
        if not (held or "").strip():
            return value
        delimiter = self.options.get("list-agg-delimiter", ",")
        if not self.distinct:
            return held + delimiter + value
        for token in value.split(delimiter):
            if token.strip() and token not in held.split(delimiter):
                held += delimiter + token
        return held

    def _by_time(self, entries, value):
        time = self.options.get("ts-field", self.type.item_type[-1].name)
        for key, row in value:
            if row is None:
                entries.pop(key, None)
            elif rank(row[time]) > rank((entries.get(key) or {}).get(time)):
                entries[key] = row
        return list(entries.items())

    def _keyed(self, rows):
        strategy = self.options.get("nested-key-null-strategy", "merge")
        for row in filter(None, rows):
            key = tuple(row[name] for name in self.key)
            if None in key and strategy == "error":
                raise Refused("null key")
            if None not in key or strategy == "merge":
                yield key, row

    def _nest(self, held, value):
        limit = int(self.options.get("count-limit", 2**31))
        if not self.key:
            room = limit - len(held or [])
            if held is not None and room <= 0:
                return held
            return [*filter(None, held or []), *list(filter(None, value))[:room]]
        order, rows = _listed(self.options.get("nested-sequence-field")), {}
        for source, most in ((held or [], math.inf), (value, limit)):
            for key, row in self._keyed(source):
                if key not in rows:
                    if len(rows) < most:
                        rows[key] = row
                elif self.name == "nested_partial_update":
                    rows[key] = rows[key] | {name: v for name, v in row.items() if v is not None}
                elif [rank(row[name]) for name in order] >= [rank(rows[key][name]) for name in order]:
                    rows[key] = row
        return list(rows.values())


RETRACTING = ("sum", "product", "last_value", "last_non_null_value", "collect", "merge_map", "nested_update")


def _fits(value, kind):
    return not isinstance(value, Decimal) or value.copy_abs() < 10 ** (kind.precision - kind.scale)


def _divide(a, b):
    return int(_WIDE.divide_int(a, b)) if isinstance(a, int) else a / b


def merge(records, schema: pa.Schema, fixed, options):
    """One key's records, oldest first, as one record. `fixed` are the key and partition columns."""
    engine = options.get("merge-engine", "deduplicate")
    if len(records) == 1 or engine == "deduplicate":
        return records[-1]
    if engine == "first-row":
        return records[0]
    if options.get("aggregation.remove-record-on-delete") == "true":
        removals = [at for at, (kind, _) in enumerate(records) if kind == "-D"]
        records = records[max(removals, default=-1) + 1 :] or records[-1:]
        if len(records) == 1:
            return records[0]
    fields = [field for field in schema if field.name not in fixed]
    fold = _aggregate if engine == "aggregation" else _update
    alive, row = fold(records, fields, options)
    if not all(_fits(row[field.name], field.type) for field in fields):
        raise Refused("overflow")
    return "+I" if alive else "-D", row | {name: records[-1][1][name] for name in fixed}


def _function(field, options, default=None):
    default = options.get("fields.default-aggregate-function", default)
    name = options.get(f"fields.{field.name}.aggregate-function", default)
    return name and Function(name, field, options)


def _aggregate(records, fields, options):
    functions = {field.name: _function(field, options, "last_non_null_value") for field in fields}
    for name in _listed(options.get("sequence.field")):
        functions[name].name = "last_value"
    held = dict.fromkeys(functions)
    for kind, row in records:
        for name, function in functions.items():
            step = function.retract if kind in RETRACTIONS else function.add
            held[name] = step(held[name], row[name])
    return True, held


def _update(records, fields, options):
    groups = [
        (_listed(key.split(".")[1]), _listed(columns))
        for key, columns in options.items()
        if key.endswith(".sequence-group")
    ]
    grouped = {name for sequence, columns in groups for name in sequence + columns}
    functions = {field.name: _function(field, options) for field in fields}
    removing = set(_listed(options.get("partial-update.remove-record-on-sequence-group")))
    removes = options.get("partial-update.remove-record-on-delete") == "true"
    ignores = options.get("ignore-delete") == "true"
    versions = {
        *(name for sequence, _ in groups for name in sequence),
        *_listed(options.get("sequence.field")),
    }
    held, inserted = dict.fromkeys(functions), False
    for kind, row in records:
        retracts = kind in RETRACTIONS
        if retracts and ignores:
            continue
        if retracts and not (groups or removes):
            raise Refused("a retraction")
        spoken = [
            (sequence, columns, [rank(row[s]) for s in sequence] >= [rank(held[s]) for s in sequence])
            for sequence, columns in groups
            if any(row[name] is not None for name in sequence)
        ]
        if kind == "-D" and (removes or any(current and removing & set(s) for s, _, current in spoken)):
            held, inserted = {name: row[name] if name in versions else None for name in functions}, False
            functions = {field.name: _function(field, options) for field in fields}
            continue
        if not (retracts or inserted):
            held |= dict.fromkeys(versions - grouped)
        for sequence, columns, current in spoken:
            if current:
                held |= {name: row[name] for name in sequence}
            for name in columns if inserted or not retracts else ():
                if function := functions[name]:
                    step = function.retract if retracts else function.add if current else function.add_older
                    held[name] = step(held[name], row[name])
                elif current:
                    held[name] = None if retracts else row[name]
        if not retracts:
            inserted = True
            held |= {name: row[name] for name in functions if name not in grouped and row[name] is not None}
    return inserted, held
