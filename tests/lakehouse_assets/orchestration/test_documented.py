"""The documentation's Python examples are declarations that load together."""

import re
from pathlib import Path

import dagster as dg
import polars as pl

import lakehouse_assets as lh

DOCS = Path(lh.__file__).parents[1] / "docs/guides"


def examples(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_examples_load():
    names = {"pl": pl}
    for example in (
        examples("dagster.md")[0],
        *examples("dagster-tables.md"),
        *examples("dagster-automation.md"),
    ):
        exec(compile(example, "example", "exec"), names)  # noqa: S102

    more = lh.definitions(
        [
            names[name]
            for name in ("daily_revenue", "recent_orders", "payments", "profile", "spend", "order_log")
        ],
        name="more",
    )
    defs = dg.Definitions.merge(names["defs"], more)

    dg.Definitions.validate_loadable(defs)
    documented = (DOCS / "dagster-automation.md").read_text()
    for sensor in names["defs"].sensors:
        assert f"`{sensor.name.replace('shop', '<sync>').replace('upkeep', '<maintenance>')}`" in documented
