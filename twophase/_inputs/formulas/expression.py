"""One factor of a formula: a column's name, or code over columns, taken apart call by call."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any

_BACKTICKED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")
_PYTHONS_MISSING = re.compile(r"\b(fillna|isna|isnull|notna|notnull|isnan|nan_to_num)\b")
_ALIAS = "_quoted_"
CALLED = "_called_"
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt"}
_COMPARISONS[ast.GtE] = "ge"
_LOGIC = {ast.BitAnd: "_both", ast.BitOr: "_either"}
_REPEATED = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_CATEGORIES = ("C", "factor", "as.factor", "ordered", "relevel")
_VECTORS_OF_R = ("c", "seq", "quantile", ":")


@dataclass(frozen=True)
class Expression:
    """A factor.

    Attributes
    ----------
    text : its label, or the name of its column.
    code : what it computes, in Python with backticks around any name that Python cannot read.
    r_style : whether its operators are R's, which in a formula of format version 1 they are not.
    """

    text: str
    is_name: bool
    code: str = field(default="", compare=False)
    r_style: bool = field(default=True, compare=False)

    @cached_property
    def program(self) -> Program:
        """The code, ready to run."""
        return _compile(self.code, self.r_style)

    @property
    def values(self) -> tuple[str, ...]:
        """The names that the expression reads."""
        return (self.text,) if self.is_name else tuple(self.program.values.values())

    @property
    def own_values(self) -> tuple[str, ...]:
        """The names that it reads in a row for that row's value."""
        return tuple(n for n in self.values if self.is_name or n not in self.program.selectors)

    @property
    def functions(self) -> tuple[str, ...]:
        """The names that it calls. They are apart from values, since a column may be ``center``."""
        return () if self.is_name else tuple(self.program.functions.values())

    @property
    def handles_missing(self) -> bool:
        """Whether the code deals with missing values itself."""
        return "is.na" in self.functions or bool(_PYTHONS_MISSING.search(self.code))

    @property
    def categorized(self) -> str | None:
        """The column that the expression takes as categories, as ``C(x)`` takes x, or None."""
        if self.is_name or self.program.outermost not in _CATEGORIES or 0 not in self.arguments():
            return None
        inner = self.arguments()[0]
        return inner.text if inner.is_name else inner.categorized

    def is_call_of(self, function: str) -> bool:
        """Say whether the whole expression is a call of the named function."""
        return not self.is_name and self.program.outermost == function

    def arguments(self) -> dict[int | str, Expression]:
        """Return the arguments of the outermost call, by position or keyword."""
        return self.program.arguments


Guard = tuple[Expression, bool]  # a condition, and the value of it that makes an operand needless


@dataclass(frozen=True)
class Piece:
    """Compiled code in which a name stands for the result of each of its ``calls``."""

    code: CodeType
    calls: dict[str, Call]


@dataclass(frozen=True)
class Call:
    """One call in an expression. They are numbered in the order in which they finish.

    Attributes
    ----------
    name : that of the function or method.
    parts : what gives the function, its arguments and its keywords.
    values, functions : the names that are read and called anywhere in it.
    """

    number: int
    name: str
    text: str
    keywords: list[str | None]
    parts: Piece
    values: frozenset[str]
    functions: frozenset[str]


@dataclass(frozen=True)
class Program:
    """An expression's code. ``values`` and ``functions`` give the name behind each identifier.

    Attributes
    ----------
    is_plain : whether it has only names, constants, operators and calls.
    guards : for each name that some rows may do without, the guards of each place where it stands.
    selectors : the names that only pick rows for a summary, as ``case`` does in ``sd(x[case == 0])``.
    """

    body: Piece
    calls: list[Call]
    values: dict[str, str]
    functions: dict[str, str]
    is_plain: bool
    guards: dict[str, list[list[Guard]]]
    selectors: frozenset[str]
    outermost: str | None
    arguments: dict[int | str, Expression]


def _tree(code: str) -> ast.expr:
    """Parse code, with an identifier that spells out each name in backticks or in ``Q()``."""

    def alias(name: str) -> str:
        return _ALIAS + name.encode().hex()

    class ReplaceQ(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            match node:
                case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
                    return ast.Name(alias(name), ast.Load())
            return self.generic_visit(node)

    source = _BACKTICKED.sub(lambda found: found[1] or alias(found[2]), code)
    return ReplaceQ().visit(ast.parse(source.strip(), mode="eval")).body


def _real_name(identifier: str) -> str:
    name = identifier.removeprefix(CALLED)
    return bytes.fromhex(name.removeprefix(_ALIAS)).decode() if name.startswith(_ALIAS) else name


def _written(node: ast.expr) -> str:
    return re.sub(rf"{_ALIAS}\w*", lambda found: f"`{_real_name(found[0])}`", ast.unparse(node))


def canonical(code: str) -> str:
    """Write code in a form that does not depend on its spaces, quotes and spare brackets."""
    return _written(_tree(code))


@lru_cache(maxsize=1024)
def _compile(code: str, r_style: bool) -> Program:
    def as_expression(node: ast.expr) -> Expression:
        if isinstance(node, ast.Name):
            return Expression(_real_name(node.id), is_name=True)
        return Expression(_written(node), False, _written(node), r_style)

    tree = _tree(code)
    outermost, arguments = None, dict[int | str, Expression]()
    if isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name):
        outermost = _real_name(tree.func.id)
        arguments.update(enumerate(map(as_expression, tree.args)))
        arguments.update({str(k.arg): as_expression(k.value) for k in tree.keywords})
    places: dict[str, list[list[Guard]]] = {}
    selecting: dict[str, list[bool]] = {}
    for name, conditions, selects in _places(tree, [], False):
        places.setdefault(name, []).append([(as_expression(c), value) for c, value in conditions])
        selecting.setdefault(name, []).append(selects)
    guards = {name: own for name, own in places.items() if r_style and all(own)}
    selectors = frozenset(name for name, own in selecting.items() if r_style and all(own))
    nodes = list(ast.walk(tree))
    called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    local = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    values, functions, is_plain = {}, {}, True
    for node in nodes:
        match node:
            case ast.Name() if id(node) in called:
                node.id = CALLED + node.id
                functions[node.id] = _real_name(node.id)
            case ast.Name() if node.id not in local:
                values[node.id] = _real_name(node.id)
            case ast.Subscript(value=ast.Call(func=ast.Name(id=name))) if (
                r_style and _real_name(name) in _VECTORS_OF_R
            ):
                raise ValueError(
                    f"In {canonical(code)}, R would count from 1 and Python from 0. Write out the "
                    "value that is wanted."
                )
        is_access = isinstance(node, (ast.Subscript, ast.Attribute)) and id(node) not in called
        is_plain &= not (is_access or isinstance(node, _REPEATED))
    splitter = _Splitter(values, r_style, strict=not _PYTHONS_MISSING.search(code))
    body = splitter.piece(tree)
    return Program(
        body, splitter.calls, values, functions, is_plain, guards, selectors, outermost, arguments
    )


def _places(
    node: ast.AST, guards: list[tuple[ast.expr, bool]], selects: bool
) -> Iterator[tuple[str, list[tuple[ast.expr, bool]], bool]]:
    """Yield each name that is read, the guards around it, and whether it is there to pick rows."""
    match node:
        case ast.Name():
            yield _real_name(node.id), guards, selects
        case ast.Call(func=ast.Name(id="ifelse"), args=[test, yes, no]):
            yield from _places(test, guards, selects)
            yield from _places(yes, [*guards, (test, False)], selects)
            yield from _places(no, [*guards, (test, True)], selects)
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr() as op, right):
            for one, other in ((left, right), (right, left)):
                yield from _places(one, [*guards, (other, isinstance(op, ast.BitOr))], selects)
        case ast.Subscript(value, ast.Compare() | ast.BinOp(op=ast.BitAnd() | ast.BitOr()) as rows):
            yield from _places(value, guards, selects)
            yield from _places(rows, guards, True)
        case _:
            for child in ast.iter_child_nodes(node):
                if not (
                    isinstance(node, ast.Call)
                    and child is node.func
                    and isinstance(child, ast.Name)
                ):
                    yield from _places(child, guards, selects)


class _Splitter(ast.NodeTransformer):
    """Takes the calls out of code, and puts R's operators in the place of Python's."""

    def __init__(self, values: dict[str, str], r_style: bool, strict: bool) -> None:
        self.values, self.r_style, self.strict = values, r_style, strict
        self.calls: list[Call] = []
        self._own: dict[str, Call] = {}

    def piece(self, node: ast.expr) -> Piece:
        outer, self._own = self._own, {}
        tree = self.visit(node)
        tree = ast.Expression(_Operators(self.strict).visit(tree) if self.r_style else tree)
        own, self._own = self._own, outer
        return Piece(compile(ast.fix_missing_locations(tree), "<formula>", "eval"), own)

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _REPEATED):  # their calls run many times, and remember nothing
            return node
        if not isinstance(node, ast.Call):
            return self.generic_visit(node)
        names = [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]
        values = frozenset(self.values[name] for name in names if name in self.values)
        functions = frozenset(_real_name(name) for name in names if name.startswith(CALLED))
        name = _real_name(ast.unparse(node.func).rpartition(".")[2])
        text = _written(node).replace(CALLED, "")
        named = [k.arg for k in node.keywords]
        keys = [None if key is None else ast.Constant(key) for key in named]
        keywords = ast.Dict([*keys], [k.value for k in node.keywords])
        arguments = ast.Tuple(node.args, ast.Load())
        parts = self.piece(ast.Tuple([node.func, arguments, keywords], ast.Load()))
        self.calls.append(Call(len(self.calls), name, text, named, parts, values, functions))
        self._own[f"_result_{len(self.calls)}"] = self.calls[-1]
        return ast.Name(f"_result_{len(self.calls)}", ast.Load())


class _Operators(ast.NodeTransformer):
    """Replaces operators by calls of the functions in ``OPERATORS``."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict

    def visit(self, node: ast.AST) -> Any:
        match self.generic_visit(node):
            case ast.BinOp(left, op, right) if type(op) in _LOGIC:
                return _call(_LOGIC[type(op)], left, right)
            case ast.BinOp(left, op, right):
                return ast.BinOp(_call("_number", left), op, _call("_number", right))
            case ast.UnaryOp(ast.Invert(), operand):
                return _call("_negation", operand)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as op, operand):
                return ast.UnaryOp(op, _call("_number", operand))
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
                name, strict = ast.Constant(_COMPARISONS[type(op)]), ast.Constant(self.strict)
                return _call("_compare", name, left, right, strict)
        return node


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])
