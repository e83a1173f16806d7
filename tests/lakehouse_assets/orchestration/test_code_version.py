"""A table's code version follows the project's code that its function uses, and nothing else."""

import importlib
import itertools
import os
import sys
import time
import uuid
from dataclasses import dataclass
from datetime import UTC, date, datetime

import dagster as dg
import pytest

import lakehouse_assets as lh
from lakehouse_assets.orchestration.steps.derived_table import HELPERS
from tests.support.project import frame

SENSOR = "lakehouse_refresh_sensor"
FILES = {
    "__init__": "",
    "defs": """
import time
import pyarrow as pa
import lakehouse_assets as lh
import shop_code.sums
from . import rates as tariffs
from .starred import *

STARTED = time.time_ns()
LIMITS = {}
LIMITS["top"] = 100
rows = "a global that a parameter hides"

def near(n):
    return n if n < LIMITS["top"] or not STARTED else near(n - 1)

def unused():
    return "unused"

def declare(**more):
    def inner():
        return 0 * 11

    @lh.table(key="dwd.t", ins={"rows": "ods.t"}, engine="threads", owners=["a@example.org"], **more)
    def t(rows):
        from .lazy import Extra
        value = shop_code.sums.total(near(rows.num_rows)) * tariffs.RATE
        value += Extra().amount() + star() + inner()
        return pa.table({"v": [value]})

    return t
""",
    "sums": "from .rates import base\n\ndef total(n):\n    return n + base()  # a remark\n"
    "def other():\n    return 7\n",
    "rates": "RATE = 2\n\ndef base():\n    return 10\n",
    "lazy": "class Extra:\n    def amount(self):\n        return 0\n",
    "starred": "def star():\n    return 0\n",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "shop_code").mkdir()
    times = itertools.count(1)

    def forget():
        for name in [name for name in sys.modules if name.startswith("shop_code")]:
            del sys.modules[name]

    def load(file=None, old="", new="", **declared):
        forget()
        for name, text in FILES.items():
            assert name != file or old in text
            path = tmp_path / "shop_code" / f"{name}.py"
            path.write_text(text.replace(old, new) if name == file else text)
            os.utime(path, (next(times),) * 2)
        importlib.invalidate_caches()
        return importlib.import_module("shop_code.defs").declare(**declared)

    yield load
    forget()


def version(assets):
    return assets.get_asset_spec().code_version


@pytest.mark.parametrize(
    ("file", "old", "new", "noticed"),
    [
        ("defs", "n - 1", "n - 2", True),
        ("defs", "= 100", "= 99", True),
        ("defs", "0 * 11", "0 * 12", True),
        ("sums", "n + base", "n - base", True),
        ("rates", "10", "11", True),
        ("rates", "RATE = 2", "RATE = 3", True),
        ("lazy", "return 0", "return 1", True),
        ("starred", "return 0", "return 1", True),
        ("defs", '"unused"', '"idle"', False),
        ("defs", "a global", "some global", False),
        ("defs", "a@example", "b@example", False),
        ("sums", "a remark", "another", False),
        ("sums", "return 7", "return 8", False),
    ],
)
def test_a_change_counts_if_the_function_uses_it(load, file, old, new, noticed):
    assert (version(load(file, old, new)) != version(load())) == noticed


def test_it_does_not_depend_on_what_has_been_imported(load):
    before = version(load())
    importlib.import_module("shop_code.lazy")

    assert version(sys.modules["shop_code.defs"].declare()) == before


def test_a_version_without_helpers_from_an_earlier_release_stands_until_one_changes(project, load):
    project.create("ods.t", "id INT", {"id": [1]})
    earlier = version(load()).partition(HELPERS)[0]
    project.define(load(code_version=earlier)).settle(SENSOR)

    assert project.define(load()).settle(SENSOR) == []
    assert project.rows("dwd.t") == [(22,)]
    assert len(project.define(load("rates", "10", "11")).settle(SENSOR)) == 1
    assert project.rows("dwd.t") == [(24,)]


@dataclass
class Settings:
    rate: object


def by_argument(rate, owner="a@example.org"):
    started, token = time.time_ns(), uuid.uuid4().hex

    @lh.table(key="dwd.t", engine="threads", owners=[owner])
    def t():
        return frame(v=[str(rate)], at=[started], token=[token])

    return t


def by_derived_value(rate):
    doubled = str(rate) * 2
    return lh.table(key="dwd.t", engine="threads")(lambda: frame(v=[doubled]))


def by_returned_function(rate):
    def make(value):
        return lambda: frame(v=[str(value)])

    return lh.table(key="dwd.t", engine="threads")(make(rate))


@pytest.mark.parametrize("factory", [by_argument, by_derived_value, by_returned_function])
def test_a_factorys_arguments_count(factory):
    rates = [2, 3, "2", None, {"eu": [2]}, {"eu": [3]}, {"eu"}, Settings(2), Settings(3), date(2025, 1, 1)]
    rates += [lambda: 2]
    rates += [lambda: 3]

    versions = [version(factory(rate)) for rate in rates]

    assert len(set(versions)) == len(rates)
    assert [version(factory(rate)) for rate in rates] == versions


def test_what_differs_between_processes_or_is_not_used_does_not_count():
    assert version(by_argument(2)) == version(by_argument(2, owner="b@example.org"))
    assert version(by_argument(object())) == version(by_argument(object()))
    assert version(by_argument([os.environ, dg.EnvVar("A")])) == version(
        by_argument([object(), dg.EnvVar.int("B")])
    )
    first, second = (datetime(2025, 1, 1, microsecond=n, tzinfo=UTC) for n in (1, 2))
    assert version(by_argument(first)) == version(by_argument(second))
