"""A folder imports only from those above it, and no modules import each other in a circle."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
LAYERS = re.findall(r"^\| `(\w+)/` \|", PAGE, re.MULTILINE)
SOURCES = [file for layer in LAYERS for file in sorted((ROOT / layer).rglob("*.py"))]


def imported(file):
    """The project's files that a file imports, at any depth in it, and also for types alone."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            base = file.parents[max(node.level - 1, 0)].joinpath(*(node.module or "").split("."))
            choices = [(base / alias.name, base) for alias in node.names]
        else:
            choices = (
                [(file.parent / x.name,) for x in node.names] if type(node) is ast.Import else []
            )
        is_ours = getattr(node, "level", 0) or file.parent.name == "bench"
        for paths in choices if is_ours else ():
            files = (x for path in paths for x in (path.with_suffix(".py"), path / "__init__.py"))
            yield from [x for x in files if x.is_file()][:1]


def test_the_manual_lists_every_folder():
    folders = {path.parent.name for path in ROOT.glob("*/__init__.py")}
    assert folders == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_folder_imports_only_from_those_above_it(layer):
    below = {ROOT / name for name in LAYERS[LAYERS.index(layer) + 1 :]}
    files = set((ROOT / layer).rglob("*.py"))
    assert not [(a, b) for a in files for b in imported(a) if below.intersection(b.parents)]


def test_no_modules_import_each_other():
    files = [*SOURCES, *ROOT.glob("bench/*.py")]
    graph = {file: set(imported(file)) - {file} for file in files}
    assert sum(map(len, graph.values())) > len(files)
    TopologicalSorter(graph).prepare()
