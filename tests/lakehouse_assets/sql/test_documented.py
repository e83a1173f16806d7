import re
from pathlib import Path

import pytest

from lakehouse_assets.sql.calls import signatures

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("page", ["README.md", "docs/reference/sql.md", "docs/guides/materialized-tables.md"])
def test_the_sql_runs_and_gives_what_it_shows(sql, page):
    """A statement that is followed by `-- value` must give that value."""
    blocks = "".join(re.findall(r"^```sql\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL))
    statements = re.findall(r"([^;]+);(?:  -- (.*))?", blocks)
    assert any(shown for _, shown in statements)
    for statement, shown in statements:
        found = sql(statement)
        assert not shown or [str(value) for (value,) in found] == [shown]


def test_every_procedure_and_argument_is_documented():
    text = "".join(
        (ROOT / "docs" / page).read_text() for page in ("reference/sql.md", "guides/materialized-tables.md")
    )
    names = {word for pair in signatures().items() for word in re.findall(r"\w+", " ".join(pair))}
    assert names - set(re.findall(r"\w+", text)) == set()
