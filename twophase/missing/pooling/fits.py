"""Rubin's rules for fits that the user made, one to each completed data set."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import numpy as np
from statsmodels.base.model import LikelihoodModelResults, LikelihoodResultsWrapper
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.genmod import generalized_linear_model as sm_glm

from twophase._numerics.arrays import Floats
from twophase._support.messages import some, without_levels
from twophase._support.warnings import ConvergenceWarning, warn
from twophase.designs.sample import Sample
from twophase.diagnostics.findings import Finding
from twophase.missing.pooling.hazards import RubinHazards
from twophase.missing.pooling.results import RubinResults, at_pooled
from twophase.missing.pooling.rubin import Pooled
from twophase.models.base import Model
from twophase.models.results import NotValidError, Results
from twophase.models.survival.hazard_fit import HazardFit
from twophase.models.wrapper import ResultsWrapper
from twophase.protocols.estimator import Solution
from twophase.protocols.outcome_likelihood import Refit
from twophase.protocols.risk_model import is_fit, unwrapped

_LEAST_OVERLAP = 0.7  # fits differ in size where a subset depends on an imputed variable


class GivenModel(Model, tag="model of given fits"):
    """What some fits have in common. It holds no data."""

    analysis_title: str
    given_facts: dict[str, Any]

    def __init__(self, fit: Results | LikelihoodModelResults, names: list[str]) -> None:
        size = _size(fit)
        self.analysis_title, self.given_facts = type(fit.model).__name__, {}
        outcome, terms = str(fit.model.endog_names), None
        if isinstance(fit, Results):
            self.analysis_title, self.given_facts = fit.model.title, fit.facts
            self.kind, self.has_offset = fit.model.kind, fit.model.has_offset
            outcome, terms = fit.model.outcome, fit.model.terms
        sample = Sample.of_weights(np.ones(size))
        self._attach(
            np.zeros(size), np.zeros((size, 0)), sample, outcome=outcome, names=names, terms=terms
        )

    @property
    def title(self) -> str:  # type: ignore[override]
        """The title of the summary."""
        return f"{self.analysis_title}, pooled"

    @property
    def is_likelihood(self) -> bool:
        """Always false: pooled estimates maximise nothing."""
        return False

    @property
    def _effect_names(self) -> list[str]:
        return self.param_names if self.terms is None else self.terms.names

    def solution_at(self, params: Floats) -> Solution:
        """Describe the model at known estimates."""
        return Solution(self, params, np.nan)

    def _facts(self) -> dict[str, Any]:
        return self.given_facts


class PooledFits(RubinResults, tag="pooled given fits"):
    """The results of ``pool``, with the tests, ``fmi``, ``mcse`` and predictions of ``PooledResults``.

    Examples
    --------
    >>> tp.pool(fits).summary()  # doctest: +SKIP
    """

    given: list[Results]
    obstacle: str | None  # to predictions
    positions: dict[str, list[int]]

    @property
    def term_positions(self) -> dict[str, list[int]]:
        """The positions in ``params`` of each term's coefficients."""
        return self.positions or super().term_positions

    def _predictor(self) -> Results:
        if self.obstacle is not None:
            raise NotValidError(self.obstacle)
        return super()._predictor()

    def _or_measured(self, exog: Any) -> Any:
        if exog is None:
            raise ValueError("Pooled fits have no one data set, so give the rows to predict for.")
        return exog

    def _far_rows(self) -> Finding:
        return Finding("far rows", "Each fit's own diagnose() looks for far rows.")

    def _drop_subjects(self) -> None:
        self.given = []


class PooledHazardFits(PooledFits, RubinHazards, tag="pooled given Cox fits"):  # type: ignore[misc]
    """The results of ``pool`` for fits that have a baseline hazard."""

    def completed_fits(self) -> Iterator[HazardFit]:
        """Yield the fit to each completed data set."""
        self.model.sample  # noqa: B018 (refuses once the data is removed)
        yield from cast(list[HazardFit], self.given)


def pool(fits: Iterable[ResultsWrapper | LikelihoodResultsWrapper]) -> ResultsWrapper:
    """Combine the fits of one model to several completed data sets, by Rubin's rules.

    Use it where the imputations were drawn elsewhere, or for another model of
    ``MultipleImputation``'s. It is not a meta-analysis: the fits must be of the same subjects.

    Parameters
    ----------
    fits : iterable of results
        Two or more fits, twophase's or statsmodels', with the same coefficients. Each one's own
        covariance is used, design-based or not.

    Returns
    -------
    PooledFits
        Estimates, tests and ``imputation_frame()``. Fits by twophase also give predictions and
        absolute risks.

    Examples
    --------
    >>> wilms = tp.datasets.wilms()
    >>> completed = [wilms.assign(age=wilms["age"].round(digits)) for digits in (0, 1, 2)]
    >>> fits = [tp.CoxPH.from_formula("Surv(time, event) ~ age", d).fit() for d in completed]
    >>> tp.pool(fits).imputations
    3
    """
    if is_fit(fits) or not isinstance(fits, Iterable) or isinstance(fits, (str, Mapping)):
        raise TypeError("pool takes a list of fits, one for each completed data set.")
    given = [cast(Any, unwrapped(fit)) for fit in fits]
    names = _common_names(given)
    refits, first = [_as_refit(fit) for fit in given], given[0]
    withheld = np.logical_or.reduce([own.withheld for own in refits])
    pooled = Pooled.of(refits, min(map(_complete_degrees, given)))
    analysis = at_pooled(first, pooled, withheld) if isinstance(first, Results) else None
    model = GivenModel(analysis or first, names)
    solution = Solution(model, pooled.estimates.mean(axis=0), np.nan)
    solution.diverging = withheld
    model._report_failures(solution)
    solution.converged = all(own.converged for own in refits)
    if not solution.converged:
        message = "Some of the fits did not converge; do not rely on these estimates."
        solution.notes.append(warn(ConvergenceWarning, message))
    if not isinstance(first, Results):
        results = PooledFits(model, solution, pooled, None)
        results.positions = _term_positions(names)
        results.given, results.obstacle = [], "Only twophase's own fits give pooled predictions."
        return results.wrapped()
    solution.notes += [note for note in first.notes if note not in solution.notes]
    kind = PooledHazardFits if isinstance(first, HazardFit) else PooledFits
    results = kind(model, solution, pooled, analysis)
    results.positions = {}
    results.given, results.obstacle = given * (kind is PooledHazardFits), None
    if differing := _learnt_apart(given):
        results.obstacle = (
            f"Each fit has its own centres, knots or cuts in {some(differing)}, so the pooled "
            "coefficients are approximate and give no predictions. Write the numbers into the formula."
        )
        results.notes.append(results.obstacle)
    return results.wrapped()


def _common_names(fits: list[object]) -> list[str]:
    """Return the coefficients' names, and refuse fits that are not of one model."""
    if len(fits) < 2:
        raise ValueError(f"pool needs two or more fits; got {len(fits)}.")
    described = []
    for number, fit in enumerate(fits):
        if not isinstance(fit, LikelihoodModelResults) or isinstance(fit, RubinResults):
            raise TypeError(
                "pool takes the results of fit() on completed data sets, twophase's or "
                f"statsmodels'; fit {number} is a {type(fit).__name__}."
            )
        model = fit.model
        own = {"model": type(model).__name__, "outcome": model.endog_names}
        own["coefficients"] = list(model.data.param_names)
        if isinstance(model, Model):
            own |= {"estimator": model.estimator, "family": model.kind and model.kind.description}
            own["formula"] = model.terms and sorted(
                f.text for f in model.terms.formula.parsed.factors
            )
            own["design"] = fit.facts.get("Design")
        elif model.endog is None:
            raise ValueError(f"Fit {number} has had its data removed. Pool before remove_data().")
        elif isinstance(model, sm_glm.GLM):
            own["family"] = type(model.family).__name__, type(model.family.link).__name__
        described.append(own)
        for key in (key for key in own if own[key] != described[0].get(key)):
            raise ValueError(
                f"The fits must be of one model, but differ in their {key}: fit 0 has "
                f"{described[0].get(key)!r}, and fit {number} has {own[key]!r}."
            )
    sizes = [_size(fit) for fit in fits]
    if min(sizes) < _LEAST_OVERLAP * max(sizes):
        raise ValueError(
            f"The fits have from {min(sizes):,} to {max(sizes):,} rows, so they are not of the same "
            "subjects. Rubin's rules are for completed copies of one data set, not for a meta-analysis."
        )
    return [str(name) for name in described[0]["coefficients"]]


def _term_positions(names: list[str]) -> dict[str, list[int]]:
    """Group a statsmodels fit's coefficients by term; their levels are in brackets."""
    positions: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        positions.setdefault(without_levels(name), []).append(place)
    return positions


def _size(fit: Results | LikelihoodModelResults) -> int:
    return int(fit.nobs) if isinstance(fit, Results) else len(fit.model.endog)


def _as_refit(fit: Results | LikelihoodModelResults) -> Refit:
    if isinstance(fit, Results):
        degrees = np.inf if fit.degrees is None else fit.degrees.by_parameter
        return Refit(fit.params, fit.covariance, fit.withheld, fit.converged, degrees)
    params, covariance = np.asarray(fit.params, float), np.asarray(fit.cov_params(), float)
    if params.ndim > 1 or covariance.shape != params.shape * 2:
        raise ValueError(
            f"pool needs one coefficient for each term, which {type(fit).__name__} lacks."
        )
    if not (np.isfinite(params).all() and np.isfinite(covariance).all()):
        raise ValueError("One of the fits has an estimate or a variance that is not finite.")
    stated = vars(fit).get("mle_retvals") or vars(fit)
    return Refit(
        params, covariance, np.zeros(len(params), bool), bool(stated.get("converged", True))
    )


def _complete_degrees(fit: Results | LikelihoodModelResults) -> float:
    if isinstance(fit, HazardFit):
        return float(fit.facts["Events"] - len(fit.params))
    if isinstance(fit, Results):
        return float(fit.facts["Subjects analysed"] - len(fit.params))
    if isinstance(fit.model, PHReg):
        return float(fit.model.status.sum() - len(fit.params))
    if fit.use_t:
        return float(vars(fit).get("df_resid_inference") or fit.df_resid)
    return float(len(fit.model.endog) - len(fit.params))


def _learnt_apart(fits: list[Results]) -> list[str]:
    """Return the factors that learnt other numbers from each data set."""
    states = [fit.model.terms.states for fit in fits if fit.model.terms is not None]
    return [
        text
        for text in (states[0] if states else ())
        if any(pickle.dumps(own.get(text)) != pickle.dumps(states[0][text]) for own in states[1:])
    ]
