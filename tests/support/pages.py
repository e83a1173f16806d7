"""The manual's examples, for the tests that run them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md", *MANUAL]


def blocks(page, language):
    """The code blocks of a page, which is named from the project's root."""
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert found, f"{page} has no {language} block"
    return found


def replaced(code, replacements):
    """An example with a test's addresses in place of its own."""
    for old, new in replacements.items():
        assert old in code, f"the example no longer has {old}"
        code = code.replace(old, str(new))
    return code


def run(code, **names):
    """Run Python, and give its variables. A line that ends in `# -> value` must give that value."""
    checked = re.sub(r"^( *)(.+?)  # -> (.+)$", r"\1assert (\2) == \3", code, flags=re.MULTILINE)
    exec(compile(checked, "example", "exec"), names)  # noqa: S102
    return names
