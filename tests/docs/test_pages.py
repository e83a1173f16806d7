import re

import pytest

from storage_core.format.options import Options
from tests.support import options_page
from tests.support.pages import MANUAL, PAGES, ROOT


def test_the_options_page_is_what_the_declarations_give():
    assert options_page.PAGE.read_text() == options_page.page()


def test_every_declared_option_is_read_somewhere():
    packages = (ROOT / "storage_core", ROOT / "lakehouse_assets")
    source = "\n".join(path.read_text() for package in packages for path in package.rglob("*.py"))
    names = [name for name, setting in vars(Options).items() if setting in Options.declared()]
    for_other_engines = {
        "vectors_merge_on_read",
        "orc_legacy_zone",
        "lookup_wait",
        "force_compact",
        "stop_trigger",
    }
    assert {name for name in names if not re.search(rf"\.{name}\b", source)} <= for_other_engines


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}, anchor


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    paths = [page.relative_to(index.parent) for page in MANUAL if page != index]
    assert [path for path in paths if f"({path})" not in index.read_text()] == []


def test_the_files_that_the_architecture_names_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    named = re.findall(r"`((?:storage_core|lakehouse_assets)/[\w/.]*)`", page)
    assert len(named) > 30
    assert [name for name in named if not (ROOT / name).exists()] == []
