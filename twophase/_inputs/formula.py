"""Formulas: parsed by formulaic, bound to a frame's columns, and evaluated on chosen rows."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode

from twophase._inputs import transforms
from twophase._inputs.columns import (
    as_groups,
    check_frame,
    get_column,
    has_column,
    refuse_numbers_as_text,
)
from twophase._inputs.expression import Expression
from twophase._inputs.rows import Rows
from twophase._inputs.times import FollowUp
from twophase._support.storage import Stored
from twophase._support.warnings import caller_frame

Term = tuple[Expression, ...]
Functions = Mapping[str, Callable[..., Any]]
_MAX_PRODUCTS = 100_000


@dataclass(frozen=True)
class Parsed:
    """A formula's response, its terms without the intercept, and each factor as it was typed."""

    response: Expression | None
    terms: tuple[Term, ...]
    has_intercept: bool
    typed: dict[str, str]


@lru_cache(maxsize=256)
def parse(text: str) -> Parsed:
    """Parse a formula."""
    try:
        transforms.check_width(_count_terms(DefaultFormulaParser().get_ast(text)) - 2)
        formula = formulaic.Formula(text)
    except (FormulaicError, SyntaxError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"Cannot read the formula {text!r}: {reason}") from error
    left, right = getattr(formula, "lhs", ()), getattr(formula, "rhs", formula)
    if isinstance(right, tuple) or sum(len(term.factors) for term in left) > 1:
        raise ValueError(f"The formula {text!r} must have one response and one right-hand side.")
    terms = [term.factors for term in right if term != "1"]
    factors = [factor for term in terms for factor in term]
    if any(factor.eval_method.value == "literal" for factor in factors):
        raise ValueError(f"In {text!r}, put arithmetic inside I(), as in I(2 * x).")
    return Parsed(
        response=_expression(left[0].factors[0]) if left else None,
        terms=tuple(tuple(map(_expression, term)) for term in terms),
        has_intercept=len(terms) < len(right),
        typed={factor.expr: _as_typed(factor, text) for factor in factors},
    )


def _expression(factor: Any) -> Expression:
    return Expression(factor.expr, is_name=factor.eval_method.value == "lookup")


def _as_typed(factor: Any, text: str) -> str:
    """Give a factor the double quotes that it was typed with, which formulaic replaces."""
    doubled = factor.expr.replace("'", '"')
    return doubled if "".join(doubled.split()) in "".join(text.split()) else factor.expr


def _count_terms(tree: Any) -> int:
    """Bound the number of terms, so that ``a*b*...*z`` is refused before it is expanded."""
    total, pending = 0, [tree]
    while pending:
        node = pending.pop()
        symbol = node.operator.symbol if isinstance(node, ASTNode) else None
        if symbol is None:
            total += 1
        elif symbol in ("*", ":"):
            first, second = map(_count_terms, node.args)
            total += first * second + (first + second) * (symbol == "*")
        elif symbol in ("**", "^") and str(node.args[1]).isdigit():
            base = _count_terms(node.args[0])
            power = min(int(str(node.args[1])), 64)
            distinct = sum(math.comb(base, order) for order in range(1, power + 1))
            if distinct <= transforms.MAX_COLUMNS and base**power > _MAX_PRODUCTS:
                raise ValueError(
                    f"A power in the formula passes the limit of {_MAX_PRODUCTS:,} products."
                )
            total += distinct
        else:
            pending.extend(node.args)
    return total


@dataclass(frozen=True, eq=False)
class Formula(Stored):
    """A formula, the columns that it reads, and the user's own functions and constants in it."""

    text: str
    columns: list[str]
    context: dict[str, Any]

    @classmethod
    def read(cls, formula: str | Formula, data: pd.DataFrame, known: Iterable[str] = ()) -> Formula:
        """Bind each name to a column, a built-in transform or the caller's own object.

        ``known`` names further functions, which the model supplies at each evaluation.
        """
        check_frame(data)
        if isinstance(formula, Formula):
            return formula
        if not isinstance(formula, str):
            raise TypeError(f"formula must be text; got {type(formula).__name__}.")
        parsed = parse(formula)
        supplied = {*transforms.PLAIN, *transforms.STATEFUL, *known}
        columns: dict[str, None] = {}
        context = {}
        for expression in _expressions(parsed):
            for name in expression.values:
                if expression.is_name or has_column(data, name):
                    columns[name] = None
                elif name not in supplied:
                    context[name] = _callers_object(name, data)
            for name in expression.functions:
                if name not in supplied:
                    context[name] = _callers_object(name, None)
            if not columns.keys() & expression.values:
                raise ValueError(f"{expression.text} in the formula uses no column of the data.")
        return cls(formula, list(columns), context)

    @property
    def parsed(self) -> Parsed:
        """The response and the terms."""
        return parse(self.text)

    @property
    def outcome(self) -> str:
        """The left-hand side."""
        return "" if self.parsed.response is None else self.parsed.response.text

    @property
    def has_entry(self) -> bool:
        """Whether the response is ``Surv(entry, exit, event)``."""
        return len(surv_arguments(self.parsed.response) or ()) == 3

    def required(self, *, response: bool = True) -> list[str]:
        """Return the columns that may not be missing, with or without the response's."""
        expressions = _expressions(self.parsed, response)
        names = {name for e in expressions if not e.handles_missing for name in e.values}
        return [name for name in self.columns if name in names]

    def columns_of(self, expressions: Iterable[Expression]) -> list[str]:
        """Return the columns that some factors read."""
        names = {name for expression in expressions for name in expression.values}
        return [name for name in self.columns if name in names]

    def response(self, rows: Rows) -> pd.Series:
        """Evaluate a response of one column."""
        response = self.parsed.response
        if response is None or response.is_call_of("Surv"):
            raise ValueError(f"The formula {self.text!r} needs one outcome column left of the ~.")
        return self.series(response, rows)

    def follow_up(self, rows: Rows) -> FollowUp:
        """Evaluate a response of the form ``Surv(time, event)`` or ``Surv(entry, exit, event)``."""
        arguments = surv_arguments(self.parsed.response)
        if arguments is None:
            raise ValueError(
                f"The formula {self.text!r} must start with Surv(time, event) or "
                "Surv(entry, exit, event)."
            )
        self._refuse_outcome_as_covariate(arguments[-2:])
        *entry, stop, event = (self.series(argument, rows) for argument in arguments)
        return FollowUp.read(entry[0] if entry else None, stop, event)

    def _refuse_outcome_as_covariate(self, outcome: list[Expression]) -> None:
        """Refuse ``x:log(time)``, which looks like a time-varying effect and leaks the outcome."""
        entry = (surv_arguments(self.parsed.response) or [])[:-2]
        covariates = {*self.columns_of(_expressions(self.parsed, response=False))}
        leaked = covariates.intersection(e.text for e in outcome if e.is_name)
        if leaked - {*self.columns_of(entry)}:
            raise ValueError(
                f"{min(leaked)!r} is on both sides of the formula, so a covariate would reveal the "
                "outcome. For an effect that changes with time, cut the rows with split_follow_up "
                "and use its period. If rows end at every event time, use a copy of the column."
            )

    def series(self, expression: Expression, rows: Rows) -> pd.Series:
        """Evaluate an expression that gives one column."""
        if expression.is_name:
            return rows.column(expression.text, "formula")
        return pd.Series(self.evaluate(expression, rows, []), rows.index, name=expression.text)

    def evaluate(
        self,
        expression: Expression,
        rows: Rows,
        states: list[dict[str, Any]],
        functions: Functions | None = None,
        extrapolate: bool = False,
    ) -> Any:
        """Evaluate code on some rows; its transforms learn into, or read from, ``states``."""
        scope = {**transforms.PLAIN, **transforms.stateful_functions(states, extrapolate)}
        scope |= {**self.context, **(functions or {})}
        columns = {name: rows.cleaned(name) for name in self.columns_of([expression])}
        try:
            with np.errstate(all="ignore"):  # values that are not finite are refused by name later
                return expression.evaluate(scope | columns, scope)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            for name, column in columns.items():
                if pd.api.types.is_string_dtype(column) and not expression.is_call_of("C"):
                    refuse_numbers_as_text(name, as_groups(column, allow_missing=True))
            raise ValueError(f"Cannot evaluate {expression.text}: {error}") from error


def surv_arguments(response: Expression | None) -> list[Expression] | None:
    """Return the arguments of a ``Surv`` response as [entry,] time, event; else None."""
    if response is None or not response.is_call_of("Surv"):
        return None
    arguments = response.arguments()
    order = ["entry", 0, 1, 2, "time", "time2", "exit", "event"]
    if len(arguments) not in (2, 3) or not set(arguments) <= set(order):
        return None
    return [arguments[key] for key in order if key in arguments]


def _expressions(parsed: Parsed, response: bool = True) -> list[Expression]:
    left = []
    if response and parsed.response is not None:
        is_surv = parsed.response.is_call_of("Surv")
        left = list(parsed.response.arguments().values()) if is_surv else [parsed.response]
    return left + [factor for term in parsed.terms for factor in term]


def _callers_object(name: str, data: pd.DataFrame | None) -> Any:
    """Find a function, or a constant where ``data`` has no such column, in the user's code."""
    frame, _ = caller_frame()
    for scope in (frame.f_locals, frame.f_globals, vars(builtins)):
        # A column from outside the frame would not follow the selection of rows.
        if name in scope and not _is_column(scope[name], data):
            return scope[name]
    if data is not None:
        get_column(data, name, "formula")
    raise ValueError(f"The formula calls {name}(), which is not defined here.")


def _is_column(value: Any, data: pd.DataFrame | None) -> bool:
    if isinstance(value, np.ndarray) and data is not None:
        return value.shape[:1] == (len(data),)
    return isinstance(value, (pd.Series, pd.DataFrame))
