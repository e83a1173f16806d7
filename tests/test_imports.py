"""No module imports itself by way of others."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("lakehouse_assets", "pyspark_lakehouse", "storage_core")
    for path in (ROOT / package).rglob("*.py")
}


def imported(node):
    """The modules that some code imports when it runs, inside functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            submodule = f"{node.module}.{alias.name}"
            yield submodule if submodule in MODULES else node.module
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


def test_there_is_no_import_circle():
    graph = {name: set(imported(ast.parse(path.read_bytes()))) - {name} for name, path in MODULES.items()}
    assert "storage_core.history.history" in graph["storage_core.table.table"]
    TopologicalSorter(graph).prepare()  # its error names the modules of a circle
