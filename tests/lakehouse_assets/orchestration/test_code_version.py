"""A table's code version follows the project's code that its function uses, and nothing else."""

import importlib
import itertools
import os
import sys

import pytest

from lakehouse_assets.orchestration.steps.derive import HELPERS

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
