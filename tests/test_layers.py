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


def test_only_lists_of_plugins_are_imported_by_name():
    """Such an import could close a circle that the test above does not see."""
    by_name = re.compile(r"import_module\(f?\"\.")
    found = {
        x.relative_to(ROOT).as_posix() for x in SOURCES if by_name.search(x.read_text("utf-8"))
    }
    assert found == {"targets/__init__.py", "cli/main.py"}


VENDORS = re.compile(
    r"rknn|rockchip|sophgo|sophon|tpu.?mlir|bmodel|cvimodel|\b(rk|rv|bm|cv)\d{3}", re.I
)


def words_of_code(file):
    """Its names and strings, without comments, docstrings and the help of flags."""
    tree = ast.parse(file.read_text(encoding="utf-8"))
    nodes = list(ast.walk(tree))
    prose = {x.value for x in nodes if isinstance(x, ast.Expr)}
    prose |= {x.value for x in nodes if isinstance(x, ast.keyword) and x.arg == "help"}
    for node in nodes:
        if node not in prose:
            yield from (value for _, value in ast.iter_fields(node) if isinstance(value, str))


def test_no_vendor_is_named_outside_its_folder():
    signatures = ROOT / "frontend/foreign.py"
    files = [x for x in SOURCES if ROOT / "targets" not in x.parents and x != signatures]
    assert not [(x.name, word) for x in files for word in words_of_code(x) if VENDORS.search(word)]
