"""Raking on the influence that each subject would have, with the expensive variables predicted."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from twophase._inputs.formulas.formula import Formula
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Bools, Floats, Ints, group_sums
from twophase._numerics.scaling import standardize
from twophase._support.messages import some
from twophase.designs.adjusted.calibrated import Calibrated, UnmetTotalsError
from twophase.designs.adjusted.subject_reader import refuse_placeholder
from twophase.designs.alignment import align_cohort
from twophase.designs.base import Design
from twophase.models.base import Model
from twophase.models.equations.base import EquationModel
from twophase.models.further_columns import read_formula_for, with_columns_of
from twophase.models.results import Results
from twophase.models.wrapper import ResultsWrapper
from twophase.protocols.estimator import Solution
from twophase.protocols.risk_model import unwrapped
from twophase.raking.predictions import CohortRows, Predicted, expected_model, predict, scenarios

_SUBJECTS_PER_AUXILIARY = 20


def rake(
    fit: ResultsWrapper, impute: str | Sequence[str] = (), *, data: pd.DataFrame | None = None
) -> ResultsWrapper:
    """Refit a weighted model with weights calibrated on what the whole cohort shows.

    The expensive variables are predicted for everyone, and the weights are raked to the totals of
    the model's influence values in that cohort. A poor prediction gains less, and biases nothing.
    The cheap covariates gain the most. Unless the sample is small, subjects who were sure to be
    measured keep their weight of 1.

    Parameters
    ----------
    fit : results
        A weighted fit by ``from_formula`` or ``EstimatingEquation``, on a frame that holds the whole cohort.
    impute : str or list of str
        For each expensive column, a formula that predicts it from variables known for everyone,
        such as ``"marker ~ surrogate + age + event"``. The regression is linear for a number, which
        may be transformed as in ``"np.log(marker) ~ ..."``, and logistic for a category.
    data : DataFrame, optional
        The cohort, where ``impute`` names columns that the fit lacks, as a reopened fit does.

    Returns
    -------
    results
        The same model under the calibrated design, which is its ``design`` attribute. A bootstrap
        is not repeated: ask for one with ``raked.model.fit("bootstrap")``.

    Examples
    --------
    >>> raked = tp.rake(fit, impute="unfavorable ~ local_unfavorable + age")  # doctest: +SKIP
    """
    results = _weighted_fit(fit)
    model = results.model if data is None else with_columns_of(results.model, data)
    cohort = _cohort_rows(model)
    texts = [impute] if isinstance(impute, str) else list(impute)
    formulas = [read_formula_for(model, text) for text in texts]
    _check_formulas(model, formulas)
    _refuse_placeholders(model, formulas, cohort)
    categories = {name for f in model.column_formula.parsed.factors if (name := f.categorized)}
    predictions = [predict(formula, cohort, categories) for formula in formulas]
    filled = cohort.fill({own.name: own.values for own in predictions})
    working = _on_everyone(model, cohort, filled)
    if isinstance(working, EquationModel):
        auxiliaries, names = _expected_values(results, working, cohort, predictions)
    else:
        working = expected_model(working, cohort, predictions)
        auxiliaries, names = _auxiliaries(_solution_near(results, working), working, cohort)
    label = "influence" + "".join(f", given {formula.text}" for formula in formulas)
    design = _calibrate(cohort.design, auxiliaries, names, label)
    start = None if results.withheld.any() else results.params
    return model.rebuild(design=design).fit(start_params=start)


def _calibrate(design: Design, auxiliaries: Floats, names: list[str], label: str) -> Design:
    """Rake within the finest partition of the cohort that the sample can bear.

    Raking everyone together lets the cases, whose influence is largest, absorb an error that was
    made among the controls. Measures such as the AUC then lose precision.
    """
    values = np.vstack([np.ones(design.cohort_size), auxiliaries])
    for parts in _partitions(design):
        fewest = min(members[design.sample].sum() for members in parts.values())
        if fewest >= _SUBJECTS_PER_AUXILIARY * len(values):
            within = np.vstack([values * members for members in parts.values()])
            labels = [f"{name}, {part}" for part in parts for name in ("subjects", *names)]
            with suppress(UnmetTotalsError):  # as when no sampled control has some rare category
                return Calibrated(design, within, labels, label)
    return Calibrated(design, auxiliaries, names, label)


def _partitions(design: Design) -> list[dict[str, Bools]]:
    """Return parts of the cohort that leave out those who were sure to be measured."""
    uncertain, drawn = design.inclusion != 1, design.unadjusted.inclusion
    # A probability that is known only in the sample must not decide the part.
    likely = drawn == 1 if np.isnan(drawn).any() else drawn > 0.5
    return [{"p <= 0.5": uncertain & ~likely, "p > 0.5": uncertain & likely}, {"p < 1": uncertain}]


def _weighted_fit(fit: object) -> Results:
    results = unwrapped(fit)
    if not isinstance(results, Results):
        raise TypeError(f"rake takes the results of a twophase model; got {type(fit).__name__}.")
    if results.design is None:
        raise ValueError("rake needs a fit with design=; a full cohort has nothing to gain.")
    if not results.model.can_be_raked:
        raise ValueError(
            "rake needs a weighted fit: CoxPH, GLM or MarginalizedTransition with "
            "estimator='weighted', or estimating equations."
        )
    if results.model.frame is None:
        raise ValueError("rake needs a model that was made by from_formula.")
    return results


def _cohort_rows(model: Model) -> CohortRows:
    assert model.design is not None
    found, numbers = align_cohort(model.design, model.frame, "Raking")
    return CohortRows(model.design, Rows(model.frame, found.rows), numbers[found.codes])


def _expensive(formulas: list[Formula]) -> list[str]:
    return [
        name
        for formula in formulas
        if formula.parsed.response is not None
        for name in formula.columns_of([formula.parsed.response])
    ]


def _check_formulas(model: Model, formulas: list[Formula]) -> None:
    """Refuse what would let a measurement, known only in the sample, into the auxiliaries."""
    own = model.column_formula
    factors = own.parsed.factors
    special = [f for f in factors if f.is_call_of("strata") or f.is_call_of("offset")]
    covariates = set(own.columns_of(factors)) - set(own.columns_of(special))
    expensive = _expensive(formulas)
    strangers = [name for name in expensive if name not in covariates or expensive.count(name) > 1]
    if strangers:
        raise ValueError(
            f"impute must give one formula for each expensive covariate of the model, outside "
            f"strata() and offset(); it has {some(strangers)}."
        )
    for formula in formulas:
        used = set(formula.columns_of(formula.parsed.factors))
        if used & set(expensive):
            raise ValueError(
                f"{formula.text!r} predicts from the expensive {some(used & set(expensive))}. Use "
                "only variables that are known for the whole cohort."
            )


def _refuse_placeholders(model: Model, formulas: list[Formula], cohort: CohortRows) -> None:
    """Refuse a column that is taken to be cheap, and holds a code such as 0 outside the sample."""
    every = (model.column_formula, *formulas)
    used = [name for formula in every for name in formula.columns]
    required = {name for formula in every for name in formula.required()}
    expensive = _expensive(formulas)
    for name in dict.fromkeys(name for name in used if name not in expensive):
        advice = f"If it is expensive, add a formula for it to impute=, such as '{name} ~ age'."
        column = cohort.rows.column(name, "formula")
        if name not in required or column.notna().all():  # the others are refused as missing
            refuse_placeholder(cohort.design, column, cohort.subjects, advice)
    subset = model.options.get("subset")
    if subset is not None:
        advice = (
            "Raking needs subset= to be known for the whole cohort. Rake the fit to everyone, and "
            "then fit the subgroup with design=raked.design."
        )
        column = cohort.rows.column(subset, "subset").rename("subset")
        refuse_placeholder(cohort.design, column, cohort.subjects, advice)


def _on_everyone(model: Model, cohort: CohortRows, filled: pd.DataFrame) -> Model:
    """Return the model as if everyone had been measured."""
    design, subjects = cohort.design, cohort.subjects
    rows = Rows(filled, cohort.rows.positions)
    for name, lacking in model.column_formula.missing(rows).items():
        unknown = np.bincount(subjects, ~lacking) == 0
        if unknown.any():
            raise ValueError(
                f"{name!r} is missing for {design.subjects.describe(unknown)}, and raking needs it "
                f"for the whole cohort. Add a formula for it to impute=, such as '{name} ~ age'."
            )
    several = not design.subjects.one_row_each or not model.sample.one_row_each
    own_id = model.options.get("id")
    id = design.subjects.id_name if own_id is None and several else own_id
    return model.rebuild(filled, design=None, id=id)


def _expected_values(
    fit: Results, working: EquationModel, cohort: CohortRows, predictions: list[Predicted]
) -> tuple[Floats, list[str]]:
    """Return everyone's expected values of the equations, which span their influence values."""
    with np.errstate(all="ignore"):
        rows = sum(
            chance[:, None] * working._replace(**working.matrices_of(data)).row_values(fit.params)
            for data, chance in scenarios(working, cohort, predictions)
        )
    rows = np.nan_to_num(rows, posinf=0.0, neginf=0.0)  # any function of cheap values is valid
    totals = group_sums(cohort.subjects_of(working.sample.rows), rows, cohort.design.cohort_size)
    return totals.T, [f"equation of {name}" for name in working.param_names]


def _solution_near(fit: Results, working: Model) -> Solution:
    """Return the cohort's model at the coefficients that best give the fit's linear predictor.

    Its own fit would be a poor guide: a marker that is predicted from the outcome gives the
    outcome away, to the point of separation.
    """
    if working.exog.shape[1] == len(working.param_names):  # or it has dependence parameters too
        sample = fit.model.sample
        places = np.empty(len(sample.index), dtype=np.intp)
        places[working.sample.rows] = np.arange(len(working.exog))
        x, scaling = standardize(working.exog[places[sample.rows]].T, center=False)
        x = np.vstack([x, np.ones((int(working.has_baseline), x.shape[1]))])
        root = np.sqrt(sample.weights[sample.subjects])
        slopes = np.linalg.lstsq((x * root).T, fit.model.exog @ fit.params * root)[0]
        with np.errstate(all="ignore"):
            solution = working.solution_at(slopes[: len(scaling.sd)] / scaling.sd)
        if np.isfinite(solution.llf):  # under some links a mean can be impossible
            return solution
    return working.solve()


def _auxiliaries(
    solution: Solution, working: Model, cohort: CohortRows
) -> tuple[Floats, list[str]]:
    """Return the q-by-N influence values of the cohort's model, and their names."""
    design, sample = cohort.design, working.sample
    of_rows = cohort.subjects_of(sample.rows)
    numbers: Ints = np.empty(sample.count, dtype=np.intp)
    numbers[sample.subjects] = of_rows
    finite = ~solution.diverging
    values = np.zeros((finite.sum(), design.cohort_size))
    values[:, numbers] = solution.influence.T[finite]
    names = [f"influence on {name}" for name in np.array(working.param_names)[finite]]
    further = solution.auxiliaries()
    totals = [group_sums(of_rows, own, design.cohort_size) for own in further.values()]
    return np.vstack([values, *totals]), [*names, *further]
