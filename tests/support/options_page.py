"""Makes docs/reference/options.md from the declarations. Run it with `python -m` after changing one."""

from pathlib import Path

from storage_core.format import option_values
from storage_core.format.options import Option, Options

PAGE = Path(__file__).parents[2] / "docs/reference/options.md"

_HEAD = """# Table options

Options go to `create_table(options=...)` and `alter(options=...)`, as text, numbers, booleans or timedeltas.
The names and defaults are Paimon's. Sizes are powers of 1024.

- An option that is not listed here is refused, with the nearest name. So is one that would have no effect on
  the table, such as `merge-engine` without a primary key.
- Other keys that begin with `lakehouse.` are notes: they are stored and change nothing.
- On a table from another engine, other options are kept and ignored, unless they change what the files mean.
  [Compatibility](../compatibility.md) lists those.
- An option marked *fixed* cannot change once the table has been written. `bucket` can change only from one
  positive count to another. `changelog-producer` cannot change to or from `lookup`, unless the table
  looks keys up anyway.

This page is generated from `storage_core/format/options.py` by `python -m tests.support.options_page`.

| Option | Default | Values | Meaning |
|---|---|---|---|
"""


def row(setting):
    default = setting.default if isinstance(setting, Option) else ""
    values = "" if setting.parse is option_values.text else setting.parse.__doc__.rstrip(".")
    shown = f"`{default.encode('unicode_escape').decode()}`".replace("\\\\", "\\") if default else ""
    fixed = " *Fixed.*" if setting.fixed else ""
    return f"| `{setting.key}` | {shown} | {values.removeprefix('One of ')} | {setting.doc}{fixed} |\n"


def page():
    return _HEAD + "".join(map(row, Options.declared()))


if __name__ == "__main__":
    PAGE.write_text(page())
