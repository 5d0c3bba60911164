"""Formulas: bound to a frame's columns, and evaluated on chosen rows."""

from __future__ import annotations

import builtins
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import (
    as_groups,
    check_frame,
    get_column,
    has_column,
    refuse_numbers_as_text,
    truth_of,
)
from twophase._inputs.formulas.categories import category
from twophase._inputs.formulas.evaluation import Evaluation
from twophase._inputs.formulas.expression import Expression
from twophase._inputs.formulas.functions import BUILT_IN
from twophase._inputs.formulas.memory import OwnRows, Population, State
from twophase._inputs.formulas.operators import truth
from twophase._inputs.formulas.parsing import Parsed, parse
from twophase._inputs.formulas.probes import FAILURES, nearly_equal
from twophase._inputs.formulas.syntax import needs_quoting
from twophase._inputs.own_code import (
    OwnCode,
    changed_code,
    example_rows,
    has_rare_values,
    is_own_code,
)
from twophase._inputs.rows import Rows
from twophase._inputs.snapshot import snapshot
from twophase._inputs.times import FollowUp
from twophase._numerics.arrays import Bools
from twophase._storage.stored import Stored
from twophase._support.messages import some
from twophase._support.warnings import caller_frame

Functions = Mapping[str, Callable[..., Any]]
_JOIN_CONDITIONS = (
    "it takes a whole column for one true or false. Join conditions with & and |, as in "
    "1 < x & x < 3, and choose values with ifelse(), pmin() or pmax()"
)
_STRUCTURAL = ("strata", "offset")
# What is imported from these stands for the built-in function of the same name.
_SAME_MEANING = (math.__name__, "patsy", "formulaic")


@dataclass(frozen=True, eq=False)
class CodeCheck(Stored, tag="code check"):
    """What an expression with the user's own code gave on made-up rows, with what it had learnt."""

    rows: pd.DataFrame
    state: State
    values: np.ndarray | None


@dataclass(frozen=True, eq=False)
class Formula(Stored, tag="formula"):
    """A formula, the columns that it reads, and the user's own functions and constants in it.

    Attributes
    ----------
    r_style : whether its operators are R's; those of format version 1 are Python's.
    checks : by expression, what tells the user's code from another of the same name.
    population : whose centres and quantiles it is about to learn; by default the rows' own.
    """

    _transient = ("population",)
    text: str
    columns: list[str]
    context: dict[str, Any]
    r_style: bool = True
    checks: dict[str, CodeCheck] = field(default_factory=dict)
    population: Population | None = None

    @classmethod
    def read(cls, formula: str | Formula, data: pd.DataFrame, known: Iterable[str] = ()) -> Formula:
        """Bind each name to a column, the caller's own object, or a built-in one, in that order.

        ``known`` names further functions, which the model supplies at each evaluation.
        """
        check_frame(data)
        if isinstance(formula, Formula):
            return formula
        if not isinstance(formula, str):
            raise TypeError(f"formula must be text; got {type(formula).__name__}.")
        parsed = parse_for(formula, data)
        columns: dict[str, None] = {}
        context: dict[str, Any] = {}
        for expression in _expressions(parsed):
            for name in expression.values:
                if expression.is_name or has_column(data, name):
                    columns[name] = None
                else:
                    context |= _callers_object(name, data)
            for name in expression.functions:
                if name not in (*_STRUCTURAL, *known):
                    context |= _callers_object(name, None)
            if not columns.keys() & expression.values:
                raise ValueError(f"{expression.text} in the formula uses no column of the data.")
        return cls(formula, list(columns), context)

    def about(self, population: Population) -> Formula:
        """Return the formula with the cohort that it describes, unless it has one already."""
        return self if self.population else replace(self, population=population)

    @cached_property
    def parsed(self) -> Parsed:
        """The response and the terms."""
        return parse(self.text, tuple(filter(needs_quoting, self.columns)), self.r_style)

    @property
    def outcome(self) -> str:
        """The left-hand side."""
        return "" if self.parsed.response is None else self.parsed.response.text

    @property
    def is_survival(self) -> bool:
        """Whether the response is a call of ``Surv``."""
        return self.parsed.response is not None and self.parsed.response.is_call_of("Surv")

    @property
    def has_entry(self) -> bool:
        """Whether the response is ``Surv(entry, exit, event)``."""
        return len(surv_arguments(self.parsed.response) or ()) == 3

    def required(self, *, response: bool = True) -> list[str]:
        """Return the columns that may not be missing, with or without the response's."""
        expressions = _expressions(self.parsed, response)
        names = {name for e in expressions if not e.handles_missing for name in e.own_values}
        return [name for name in self.columns if name in names]

    def missing(
        self, rows: Rows, *, response: bool = True, without: Collection[str] = ()
    ) -> dict[str, Bools]:
        """Flag the rows that lack a required column, unless they do not need it.

        As in R, ``ifelse(smoker, packs, 0)`` does not need a non-smoker's packs.
        """
        gaps = rows.missing(n for n in self.required(response=response) if n not in without)
        expressions = [e for e in _expressions(self.parsed, response) if not e.handles_missing]
        for name in gaps:
            needs = [self._needs(e, name, rows) for e in expressions if name in e.own_values]
            gaps[name] = gaps[name] & np.logical_or.reduce(needs)
        return {name: flags for name, flags in gaps.items() if flags.any()}

    def _needs(self, expression: Expression, name: str, rows: Rows) -> Bools:
        """Flag the rows in which an expression's value rests on a column."""
        needed = np.zeros(len(rows), dtype=bool)
        for guards in [[]] if expression.is_name else expression.program.guards.get(name, [[]]):
            spared = np.zeros(len(rows), dtype=bool)
            for condition, value in guards:
                with suppress(ValueError):  # then the column is simply required
                    spared |= np.asarray(truth(self.series(condition, rows)) == value)
            needed |= ~spared
        return needed

    def columns_of(self, expressions: Iterable[Expression]) -> list[str]:
        """Return the columns that some factors read."""
        names = {name for expression in expressions for name in expression.values}
        return [name for name in self.columns if name in names]

    def response(self, rows: Rows) -> pd.Series:
        """Evaluate a response of one column."""
        response = self.parsed.response
        if response is None or response.is_call_of("Surv"):
            raise ValueError(f"The formula {self.text!r} needs one outcome column left of the ~.")
        values = self.series(response, rows)
        if (
            values.dtype == "category"
            and not response.is_name
            and truth_of(values.cat.categories[0])
        ):
            raise ValueError(
                f"R would take the first level of {response.text} as the failure, though its label "
                "says otherwise. Write the outcome as a condition, such as y == 0."
            )
        return values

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
        covariates = {name for factor in self.parsed.factors for name in factor.own_values}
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
        values = self.evaluate(expression, rows, {})
        if np.shape(values) != (len(rows),):
            raise ValueError(f"{expression.text} does not give one value for each row.")
        return pd.Series(values, name=expression.text).set_axis(rows.index)

    def evaluate(
        self,
        expression: Expression,
        rows: Rows,
        state: State,
        functions: Functions | None = None,
        extrapolate: bool = False,
    ) -> Any:
        """Evaluate code on some rows. It learns into an empty ``state``, and reads from any other."""
        if self._awaited(expression):
            self._find_own_code()
        evaluation = self._evaluation(expression, rows, state, functions or {}, extrapolate)
        columns = {name: rows.cleaned(name) for name in evaluation.names}
        try:
            with np.errstate(all="ignore"):  # values that are not finite are refused by name later
                if state:
                    return evaluation.repeat()
                values = evaluation.learn(self.population or OwnRows())
        except FAILURES as error:
            for name, column in columns.items():
                if pd.api.types.is_string_dtype(column) and name != expression.categorized:
                    refuse_numbers_as_text(name, as_groups(column, allow_missing=True))
            reason = _JOIN_CONDITIONS if "truth value" in str(error) else error
            raise ValueError(f"Cannot evaluate {expression.text}: {reason}") from error
        self._record_check(expression, rows, state)
        return values

    def _evaluation(
        self,
        expression: Expression,
        rows: Rows,
        state: State,
        supplied: Functions,
        extrapolate: bool,
    ) -> Evaluation:
        names = self.columns_of([expression])
        if state:  # what picked the rows of a summary is not needed again
            names = [n for n in names if n in expression.own_values or has_column(rows.data, n)]
        built_in = BUILT_IN if self.r_style else BUILT_IN | {"factor": category}
        own = {name: value for name, value in self.context.items() if callable(value)}
        values, callables = built_in | self.context, {**built_in, **own, **supplied}
        return Evaluation(expression, rows, names, values, callables, state, supplied, extrapolate)

    def _context_of(self, expression: Expression) -> dict[str, Any]:
        names = (*expression.values, *expression.functions) if self.context else ()
        return {name: own for name, own in self.context.items() if name in names}

    def _awaited(self, expression: Expression) -> list[str]:
        """Name the user's code in an expression that a reopened formula has yet to find."""
        return [n for n, own in self._context_of(expression).items() if isinstance(own, OwnCode)]

    def record_checks(self, rows: Rows, states: dict[str, State]) -> None:
        """Record what the user's own code gives, for a formula that has learnt already."""
        for expression in _expressions(self.parsed):
            self._record_check(expression, rows, states.get(expression.text, {}))

    def _record_check(self, expression: Expression, rows: Rows, state: State) -> None:
        is_due = any(map(is_own_code, self._context_of(expression).values()))
        if is_due and expression.text not in self.checks:
            examples = example_rows({n: rows.cleaned(n) for n in self.columns_of([expression])})
            values = self._try(expression, examples, state)
            self.checks[expression.text] = CodeCheck(examples, state, values)

    def _try(self, expression: Expression, rows: pd.DataFrame, state: State) -> np.ndarray | None:
        # A function that the model supplies takes only its own rows, and is not the user's.
        of_model = set(expression.functions) - {*self.context, *BUILT_IN}
        supplied = dict.fromkeys(of_model, np.asarray)
        with warnings.catch_warnings(action="ignore"):
            return self._evaluation(expression, Rows(rows), state, supplied, True).tried()

    def _find_own_code(self) -> None:
        """Take the user's code for a reopened formula, if it gives what it gave for the fit."""
        found = {n: own.find() for n, own in self.context.items() if isinstance(own, OwnCode)}
        for expression in _expressions(self.parsed):
            names, check = self._awaited(expression), self.checks.get(expression.text)
            if names and (check is None or check.values is None):
                hint = "" if check else " For a file of twophase 0.1.0, define it before opening."
                raise ValueError(
                    f"{some(names)} cannot be shown to be what this fit used. Fit the model again, "
                    f"with that term as a column if it is to be saved.{hint}"
                )
        replace(self, context=self.context | found).require_same_code()
        self.context.update(found)

    def require_same_code(self) -> None:
        """Refuse the user's code if it gives other values than it did, as when a global has changed."""
        for expression in _expressions(self.parsed) if self.checks else ():
            check = self.checks.get(expression.text)
            if check is None or check.values is None or self._awaited(expression):
                continue
            values = self._try(expression, check.rows, check.state)
            if values is None or not nearly_equal(values, check.values):
                names = [n for n, own in self._context_of(expression).items() if is_own_code(own)]
                raise changed_code(names, expression.text)

    def without_subjects(self, data: pd.DataFrame) -> Formula:
        """Return the formula with no value in its checks that only a few of the data's rows have."""
        checks = {}
        for text, check in self.checks.items():
            kept = ~has_rare_values(check.rows, Rows(data))
            values = None if check.values is None or not kept.any() else check.values[kept]
            checks[text] = CodeCheck(check.rows[kept].reset_index(drop=True), check.state, values)
        return replace(self, checks=checks)

    def _fields(self) -> dict[str, Any]:
        context = {n: OwnCode.of(n, v) if is_own_code(v) else v for n, v in self.context.items()}
        return super()._fields() | {"context": context}


def parse_for(text: str, data: pd.DataFrame) -> Parsed:
    """Parse a formula whose code may have a frame's dotted names."""
    names = [*data.columns.tolist(), *data.index.names]
    return parse(text, tuple(name for name in names if needs_quoting(name) and name in text))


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
    return left + parsed.factors


def _callers_object(name: str, data: pd.DataFrame | None) -> dict[str, Any]:
    """Find a function, or a constant that ``data`` lacks, by its name; a built-in one is left out."""
    frame, _ = caller_frame()
    for scope in (frame.f_locals, frame.f_globals, BUILT_IN, vars(builtins)):
        if name not in scope:
            continue
        value = scope[name]
        # A column from outside the frame would not follow the selection of rows.
        if _is_column(value, data) or (data is None and not callable(value)):
            continue
        package = str(getattr(value, "__module__", "")).partition(".")[0]
        if name in BUILT_IN and (value is BUILT_IN[name] or package in _SAME_MEANING):
            return {}
        return {name: snapshot(value)}
    if data is not None:
        get_column(data, name, "formula")
    raise ValueError(f"The formula calls {name}(), which is not defined here.")


def _is_column(value: Any, data: pd.DataFrame | None) -> bool:
    if isinstance(value, np.ndarray) and data is not None:
        return value.shape[:1] == (len(data),)
    return isinstance(value, (pd.Series, pd.DataFrame))
