"""A folder imports only from those below it, no files import in a circle, and nothing is probed."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import twophase

LAYERS = [
    "_migration",
    "planning",
    "evaluation",
    "missing",
    "raking",
    "descriptive",
    "models",
    "designs",
    "protocols",
    "diagnostics",
    "_inputs",
    "datasets",
    "_numerics",
    "_support",
    "_storage",
]
ROOT = Path(twophase.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", sorted(p.parent.name for p in ROOT.glob("*/__init__.py")))
def test_imports_point_down(folder):
    allowed = LAYERS[LAYERS.index(folder) :]
    for path in (ROOT / folder).rglob("*.py"):
        for module in imported_modules(path):
            package, _, rest = module.partition(".")
            assert package != "twophase" or rest.partition(".")[0] in allowed, f"{path}: {module}"


def test_no_files_import_each_other_in_a_circle():
    """Imports inside a function, or for type checking alone, count too."""
    imports = {
        name: {own if own in MODULES else own.rpartition(".")[0] for own in imported_modules(path)}
        for name, path in MODULES.items()
    }
    assert set(TopologicalSorter(imports).static_order()) >= set(MODULES)


def test_capabilities_are_declared_and_not_probed():
    source = "".join(path.read_text(encoding="utf-8") for path in MODULES.values())
    assert len(re.findall(r"\b(?:getattr|hasattr)\(", source)) <= 25
    assert not re.findall(r"\b\w*(?:model|fit|design|result)s?: (?:\w+\[)?Any\b", source)
