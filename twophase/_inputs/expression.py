"""One factor of a formula: a column's name, or Python code over columns."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any

from twophase._inputs.transforms import REMEMBERED

_BACKTICKED = re.compile(r"""("[^"]*"|'[^']*')|`([^`]*)`""")
_HANDLES_MISSING = re.compile(r"\b(fillna|isna|isnull|notna|notnull|isnan|nan_to_num)\b")
_ALIAS = "_column_"
_CALLED = "_called_"
# Calls whose result depends on which other rows are present.
_SUMMARIES = re.compile(r"(nan)?(mean|median|std|var|min|max|sum)|average|sd|iqr")
_QUANTILES = re.compile(r"(nan)?(quantile|percentile)")
_STANDINGS = re.compile(r"qcut|rank|rankdata|zscore")


@dataclass(frozen=True)
class Expression:
    """A factor's text, and whether that is the name of a column rather than code."""

    text: str
    is_name: bool

    @cached_property
    def _analysis(self) -> _Analysis:
        return _analyse(self.text)

    @property
    def values(self) -> tuple[str, ...]:
        """The names that the expression reads."""
        return (self.text,) if self.is_name else tuple(self._analysis.values.values())

    @property
    def functions(self) -> tuple[str, ...]:
        """The names that it calls. They are apart from values, since a column may be ``center``."""
        return () if self.is_name else self._analysis.functions

    @property
    def handles_missing(self) -> bool:
        """Whether the code deals with missing values itself."""
        return not self.is_name and bool(_HANDLES_MISSING.search(self.text))

    def is_call_of(self, function: str) -> bool:
        """Say whether the whole expression is a call of the named function."""
        return not self.is_name and self._analysis.outermost == function

    def arguments(self) -> dict[int | str, Expression]:
        """Return the arguments of the outermost call, by position or keyword."""
        return self._analysis.arguments

    def evaluate(self, values: dict[str, Any], functions: dict[str, Any]) -> Any:
        """Run the code, given what its ``values`` and ``functions`` stand for."""
        analysis = self._analysis
        scope = {alias: values[name] for alias, name in analysis.values.items()}
        scope |= {_CALLED + name: functions[name] for name in analysis.functions}
        scope |= {name: functions[name] for name in REMEMBERED}
        return eval(analysis.code, scope)


@dataclass(frozen=True)
class _Analysis:
    code: CodeType
    values: dict[str, str]
    functions: tuple[str, ...]
    outermost: str | None
    arguments: dict[int | str, Expression]


@lru_cache(maxsize=1024)
def _analyse(text: str) -> _Analysis:
    quoted: list[str] = []

    def alias(name: str) -> str:
        quoted.append(name)
        return f"{_ALIAS}{len(quoted) - 1}"

    def real_name(name: str) -> str:
        return quoted[int(name.removeprefix(_ALIAS))] if name.startswith(_ALIAS) else name

    def as_expression(node: ast.expr) -> Expression:
        if isinstance(node, ast.Name):
            return Expression(real_name(node.id), is_name=True)
        code = re.sub(rf"{_ALIAS}\d+", lambda found: f"`{real_name(found[0])}`", ast.unparse(node))
        return Expression(code, is_name=False)

    class ReplaceQ(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            match node:
                case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
                    return ast.Name(alias(name), ast.Load())
            return self.generic_visit(node)

    source = _BACKTICKED.sub(lambda found: found[1] or alias(found[2]), text)
    tree = ast.fix_missing_locations(ReplaceQ().visit(ast.parse(source, mode="eval")))
    outermost, arguments = None, dict[int | str, Expression]()
    if isinstance(tree.body, ast.Call) and isinstance(tree.body.func, ast.Name):
        outermost = tree.body.func.id
        arguments.update(enumerate(map(as_expression, tree.body.args)))
        arguments.update({str(k.arg): as_expression(k.value) for k in tree.body.keywords})
    nodes = list(ast.walk(tree))
    if any(isinstance(node, ast.BitXor) for node in nodes):
        raise ValueError(f"In {text}, write a power as ** rather than ^.")
    called = [n.func for n in nodes if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)]
    names = [node for node in nodes if isinstance(node, ast.Name) and node not in called]
    local = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    values = {node.id: real_name(node.id) for node in names if node.id not in local}
    functions = tuple(dict.fromkeys(node.id for node in called))
    for node in called:
        node.id = _CALLED + node.id
    tree = ast.fix_missing_locations(_RememberOtherRows().visit(tree))
    return _Analysis(compile(tree, "<formula>", "eval"), values, functions, outermost, arguments)


class _RememberOtherRows(ast.NodeTransformer):
    """Wraps calls such as ``x.std()``, so that a prediction does not take them from its own rows."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, (ast.Lambda, ast.ListComp, ast.GeneratorExp)):  # these run many times
            return node
        self.generic_visit(node)
        if not isinstance(node, ast.Call) or any(k.arg == "axis" for k in node.keywords):
            return node
        name = getattr(node.func, "attr", getattr(node.func, "id", "")).removeprefix(_CALLED)
        bins = [*node.args[1:2], *(k.value for k in node.keywords if k.arg == "bins")]
        if _SUMMARIES.fullmatch(name):
            wrapper = "_summary"
        elif _QUANTILES.fullmatch(name):
            wrapper = "_quantiles"
        elif _STANDINGS.fullmatch(name) or (
            name == "cut" and any(isinstance(given, ast.Constant) for given in bins)
        ):
            wrapper = "_standing"
        else:
            return node
        return ast.Call(ast.Name(wrapper, ast.Load()), [node], [])
