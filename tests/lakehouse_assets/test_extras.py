"""A library that is missing is named, with commands that install it."""

import sys
import tomllib
from pathlib import Path

import pytest

from lakehouse_assets import cdc
from lakehouse_assets.clients.address import DATABASES
from lakehouse_assets.common import extras
from storage_core import Unsupported

PROJECT = tomllib.loads((Path(extras.__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("extra", sorted({*extras.EXTRAS, *DATABASES, "kafka"}))
def test_a_missing_library_is_named_with_commands_that_install_it(extra, catalog, monkeypatch):
    (declared,) = PROJECT["optional-dependencies"][extra]
    advice = extras.how_to_install(extra)
    if extra in (*DATABASES, "kafka"):
        monkeypatch.setitem(sys.modules, extras.EXTRAS[extra][0], None)
        with pytest.raises(Unsupported) as caught:
            cdc.sync(catalog, f"{extra}://me@127.0.0.1:1/shop", "ods", {}, discover=True)
        advice = str(caught.value)

    assert f'pip install "{declared.partition(">")[0]}"' in advice
    assert f'pip install ".[{extra}]"' in advice
