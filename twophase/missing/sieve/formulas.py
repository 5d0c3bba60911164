"""What the sieve models' ``from_formula`` is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from twophase._inputs.columns import Columns, as_list, get_column
from twophase._inputs.formulas.factors import Factor
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.memory import Represented
from twophase._inputs.formulas.terms import Covariates
from twophase._inputs.rows import Rows, any_missing
from twophase._numerics.arrays import Bools
from twophase._support.messages import some
from twophase.designs.base import Design
from twophase.designs.population import ModelledCohort
from twophase.missing.conditioning import Observed, Variable, as_variable
from twophase.missing.sieve.basis import read_sieve
from twophase.missing.sieve.members import Members, SplitColumns, require_measured, split_formula


@dataclass(frozen=True)
class SieveInput:
    """What either constructor has read, apart from the outcome."""

    members: Members
    columns: SplitColumns
    covariates: Covariates
    expensive: list[str]
    variables: list[Variable]
    auxiliary: list[Variable] | None
    independent: list[str]
    sieve: dict[str, Factor] | None
    sieve_sources: list[str]


def read_formula(
    formula: str | Formula,
    data: pd.DataFrame,
    design: Design | None,
    read_outcome: Callable[[Formula, Rows], Observed],
    intercept: bool,
    options: dict[str, Any],
    distribution: Callable[[Formula], Represented],
) -> tuple[SieveInput, Observed, list[str], dict[str, Any]]:
    """Return the input, the outcome and its columns' names, and the labels for the model.

    The sieve's formula is replaced in ``options`` by its parsed form, which can be saved.
    ``distribution`` gives the cohort's expensive covariates under the model of a formula.
    """
    formula = Formula.read(formula, data)
    expensive = _expensive_columns(options["expensive"], formula, data)
    sieve, auxiliary = options["sieve"], options["auxiliary"]
    if sieve is not None:
        if not isinstance(sieve, (str, Formula)):
            raise TypeError(
                f"sieve must be a formula, such as 'C(bins)'; got {type(sieve).__name__}."
            )
        sieve = options["sieve"] = Formula.read(sieve, data)
    outcome_columns = (
        formula.columns_of([formula.parsed.response]) if formula.parsed.response else []
    )
    further = [get_column(data, spec, "auxiliary") for spec in as_list(auxiliary)]
    conditioned = [*(sieve.columns if sieve else ()), *(column.name for column in further)]
    barred = [name for name in conditioned if name in (*expensive, *outcome_columns)]
    if barred:
        raise ValueError(
            f"The sieve cannot condition on {some(barred)}: it describes the expensive "
            "covariates given cheap ones, and never given the outcome."
        )
    bound, named = formula, [spec for spec in as_list(auxiliary) if isinstance(spec, str)]

    def cheap_gaps(rows: Rows) -> dict[str, Bools]:
        gaps = bound.missing(rows, without=expensive)
        return any_missing(gaps, rows.missing(named), sieve.missing(rows) if sieve else {})

    members, measured = Members.of_frame(data, design, options["subset"]).read(
        data, cheap_gaps, expensive
    )
    require_measured(measured, expensive)
    if design is not None:
        design.cohort.refuse_draw_flag(formula.required())
    rows = Rows(data, members.sample.rows)
    fitted = partial(distribution, formula)
    incomplete = [] if measured[members.is_sampled].all() else expensive
    formula = formula.about(ModelledCohort(data, design, expensive, incomplete, fitted))
    observed = read_outcome(formula, rows)
    terms, covariates, columns, variables = split_formula(
        formula, rows, measured, expensive, intercept
    )
    given = SieveInput(
        members,
        columns,
        covariates,
        expensive,
        variables,
        None if auxiliary is None else [as_variable(rows.column(c, "auxiliary")) for c in further],
        [str(name) for name in as_list(options["independent"])],
        None if sieve is None else read_sieve(sieve, rows),
        [] if sieve is None else sieve.columns,
    )
    labels = {"outcome": formula.outcome, "names": terms.names, "terms": terms, "frame": data}
    return given, observed, outcome_columns, labels


def _expensive_columns(expensive: Columns, formula: Formula, data: pd.DataFrame) -> list[str]:
    names = as_list(expensive)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError("expensive must be the name of a column, or a list of names.")
    covariates = formula.columns_of(formula.parsed.factors)
    for name in names:
        get_column(data, name, "expensive")
        if name not in covariates:
            raise ValueError(f"expensive lists {name!r}, which is not a covariate in the formula.")
    return list(dict.fromkeys(map(str, names)))
