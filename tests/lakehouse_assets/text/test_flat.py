"""The quick way to split JSON objects gives what a parser gives, or declines."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lakehouse_assets.text import flat, tokens

NAMES = ["a", "b", "a_long_name_é"]
TEXTS = st.lists(st.sampled_from([*',": {}\\a', '"b":', ',"b":', ', "b": ']), max_size=4).map("".join)
SCALARS = st.none() | st.booleans() | st.integers(-9, 99) | TEXTS
VALUES = SCALARS | st.dictionaries(st.sampled_from(NAMES), SCALARS, max_size=2) | st.lists(TEXTS, max_size=2)
STYLES = st.sampled_from([(",", ":"), (", ", ": "), (" ,", ":"), (",  ", ":"), (",", ":  "), (",\t", " :")])
OBJECTS = st.one_of(
    st.tuples(st.fixed_dictionaries(dict.fromkeys(NAMES, SCALARS)), st.just((",", ":"))),
    st.tuples(st.fixed_dictionaries(dict.fromkeys(NAMES, VALUES)), STYLES),
    st.tuples(st.dictionaries(st.sampled_from([*NAMES, "c"]), VALUES), STYLES),
)


def written(row, separators):
    return json.dumps(row, separators=separators, ensure_ascii=False).encode()


def rows_of(columns):
    values = ([token and json.loads(token) for token in column.to_pylist()] for column in columns.values())
    return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]


@settings(max_examples=400, deadline=None)
@given(st.lists(OBJECTS, min_size=1, max_size=3))
def test_whatever_is_split_is_split_rightly(objects):
    found = flat.split([written(*it) for it in objects], NAMES)
    if found is not None:
        assert rows_of(found) == [row for row, _ in objects]
        assert all(it == it.strip() for column in found.values() for it in column.drop_null().to_pylist())


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_rows_as_connectors_write_them_are_split(separators):
    rows = [{"a": n, "b": None if n % 3 else f'Main St, {n},b "q"', "a_long_name_é": n > 4} for n in range(9)]
    assert rows_of(flat.split([written(row, separators) for row in rows], NAMES)) == rows


@pytest.mark.parametrize(
    "odd",
    [
        b'{"a":{"x":1,"b":2}}',
        b'{"a":1, "c":3,"b":2}',
        b'{"a":1,"b":2,  "c":3}',
        b'{"a":1,"b":2,"b":3}',
        b'{"b":2,"a":1}',
        b'{"a":"x,","b":2}',
        b'{"a":1,"b":2 }',
        b"{}",
    ],
)
def test_one_odd_row_among_many_is_read_as_a_parser_reads_it(odd):
    objects = [b'{"a":1,"b":2}'] * 500 + [odd]
    found = rows_of(tokens.columns(objects))
    assert [{name: it for name, it in row.items() if it} for row in found] == list(map(json.loads, objects))
