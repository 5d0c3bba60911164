"""A folder of the package imports only from itself and from the folders below it."""

import ast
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
