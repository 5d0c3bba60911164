"""A marker that has not been measured yet: what is assumed of it, and draws of it for a cohort."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, log_expit, logit, softmax

from twophase._inputs.columns import Column, as_indicator, as_numbers, holds_numbers, refuse_dates
from twophase._numerics.arrays import Floats
from twophase._numerics.newton import Quadratic, maximize, solve_information
from twophase._support.messages import some
from twophase._support.parallel import Seed, draw_entropy, replicate_rng
from twophase.planning.planned_model import PlannedModel, plan_model

# A normal marker lives on this lattice, in SDs about its mean. Its moments are right to 1e-4.
_LATTICE = np.linspace(-4.5, 4.5, 37)
_WARM_UP_STEPS, _AVERAGED_STEPS = 6, 6


@dataclass(frozen=True)
class AssumedMarker:
    """What is assumed of a marker before any of it is measured.

    Parameters
    ----------
    name : str
        The marker's name in the formula, where it stands bare: alone, or in interactions.
    effect : float or mapping
        Its log hazard ratio or log odds ratio, per unit. A mapping gives one for each of the
        marker's terms; a term that it leaves out has none.
    prevalence : float, optional
        The share of the cohort who have a binary marker. Without it the marker is normal, given
        the cheap covariates, with mean 0.
    correlation : mapping, optional
        Its correlation with some columns of numbers or indicators, each averaged over a subject's
        rows. Given these, it is unrelated to the other columns. A column that is not in the model
        is a surrogate, which bears on the outcome through the marker alone.
    sd : float
        The standard deviation of a normal marker.
    """

    name: str
    effect: float | Mapping[str, float]
    prevalence: float | None = None
    correlation: Mapping[str, float] = field(default_factory=dict)
    sd: float = 1.0

    def __post_init__(self) -> None:
        if isinstance(self.effect, pd.Series):
            object.__setattr__(self, "effect", self.effect.to_dict())
        effects = list(self.effect.values()) if isinstance(self.effect, Mapping) else [self.effect]
        if not effects or not all(_between(-np.inf, x, np.inf) for x in effects):
            raise ValueError(
                f"effect must be a number, or map terms to numbers; got {self.effect!r}."
            )
        if self.prevalence is not None and not _between(0, self.prevalence, 1):
            raise ValueError(f"prevalence must be between 0 and 1; got {self.prevalence!r}.")
        if not _between(0, self.sd, np.inf) or (self.prevalence is not None and self.sd != 1):
            raise ValueError(
                f"sd must be above 0, and is not for a binary marker; got {self.sd!r}."
            )
        given = {} if self.correlation is None else self.correlation
        if not isinstance(given, (Mapping, pd.Series)) or not all(
            _between(-1, r, 1) for _, r in given.items()
        ):
            raise ValueError(
                f"correlation must map columns to numbers between -1 and 1; got {given!r}."
            )
        object.__setattr__(self, "correlation", dict(given))

    def __str__(self) -> str:
        kind = f"normal with SD {self.sd:g}"
        if self.prevalence is not None:
            kind = f"binary with prevalence {self.prevalence:g}"
        related = [f"correlation {r:g} with {name}" for name, r in self.correlation.items()]
        return ", ".join([kind, *related])

    def simulate(
        self,
        data: pd.DataFrame,
        formula: str,
        *,
        id: Column | None = None,
        visit: Column | None = None,
        options: Mapping[str, Any] | None = None,
        rng: Seed = None,
    ) -> pd.Series:
        """Draw the marker for a cohort, consistently with its outcomes, indexed like ``data``.

        The arguments are those of ``compare_designs``.
        """
        # A stream of its own, or a design drawn with the same seed would select on the marker.
        generator = replicate_rng(draw_entropy(rng), 0)
        model = plan_model(data, formula, self.name, self.effect, id, visit, options)
        values = np.full(len(data), np.nan)
        values[model.rows] = MarkerGivenCohort(self, model, generator)(generator)[self.name]
        return pd.Series(values, data.index, name=self.name)


def _between(low: float, value: Any, high: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and low < float(value) < high


class MarkerGivenCohort:
    """Each subject's distribution of the marker, given the cheap covariates and the outcome.

    It is proportional to p(x | z) p(y | x, z). The marker's coefficients are held at the assumed
    values, and the model's other parameters are fitted to the cohort by stochastic EM.

    Attributes
    ----------
    expected : each subject's mean marker given the cheap covariates alone.
    """

    def __init__(
        self, marker: AssumedMarker, model: PlannedModel, rng: np.random.Generator
    ) -> None:
        self.model = model
        covariates, correlations = _related_columns(marker, model)
        if marker.prevalence is None:
            self.expected, sd = _normal_mean(covariates, correlations, marker)
            self.centres, self.steps = self.expected, sd * _LATTICE
            prior = -(_LATTICE**2) / 2 + np.zeros((len(self.centres), 1))
        else:
            log_odds = _log_odds(covariates, correlations, marker.prevalence, marker)
            self.expected = expit(log_odds)
            self.centres, self.steps = np.zeros(len(log_odds)), np.array([0.0, 1.0])
            prior = np.column_stack([log_expit(-log_odds), log_expit(log_odds)])
        self.cumulative = softmax(prior, axis=1).cumsum(axis=1)
        if not model.slopes.any():
            return
        total = np.zeros_like(prior)
        for step in range(_WARM_UP_STEPS + _AVERAGED_STEPS):
            loglike = model.likelihood_of_marker(self.draw(rng))
            outcome = np.column_stack([loglike(self.centres + x) for x in self.steps])
            self.cumulative = softmax(prior + outcome, axis=1).cumsum(axis=1)
            total += self.cumulative * (step >= _WARM_UP_STEPS)
        self.cumulative = total / _AVERAGED_STEPS

    def draw(self, rng: np.random.Generator) -> Floats:
        """Draw a marker for each subject."""
        uniforms = self.model.subjects.uniforms(rng)
        return self.centres + self.steps[(uniforms[:, None] > self.cumulative[:, :-1]).sum(axis=1)]

    def __call__(self, rng: np.random.Generator) -> pd.DataFrame:
        """Return the cohort with a fresh draw of the marker."""
        return self.model.with_marker(self.draw(rng))


def _related_columns(marker: AssumedMarker, model: PlannedModel) -> tuple[Floats, Floats]:
    """Return the standardized columns that the marker is correlated with, and the correlations."""
    subjects, columns = model.subjects, []
    for name in marker.correlation:
        if name in model.outcome_columns:
            raise ValueError(f"correlation names the outcome, {name!r}; effect sets that relation.")
        column = subjects.column(model.data, name, "correlation")
        refuse_dates(column)
        values = as_numbers(column) if holds_numbers(column) else as_indicator(column).astype(float)
        means = model.by_subject(values) / model.row_counts
        if not 0 < np.ptp(means) < np.inf:
            raise ValueError(f"correlation names {name!r}, which is constant or infinite.")
        columns.append((means - means.mean()) / means.std())
    covariates = np.array(columns).reshape(len(columns), len(subjects)).T
    return covariates, np.array(list(marker.correlation.values()), dtype=np.float64)


def _impossible(marker: AssumedMarker) -> ValueError:
    kind = (
        "normal marker"
        if marker.prevalence is None
        else f"marker of prevalence {marker.prevalence:g}"
    )
    return ValueError(
        f"No {kind} can have those correlations with {some(marker.correlation)} in this cohort. "
        "Assume weaker ones."
    )


def _normal_mean(
    covariates: Floats, correlations: Floats, marker: AssumedMarker
) -> tuple[Floats, float]:
    slopes = solve_information(covariates.T @ covariates / len(covariates), correlations)
    explained = float(slopes @ correlations)
    if explained >= 1:
        raise _impossible(marker)
    return marker.sd * covariates @ slopes, marker.sd * (1 - explained) ** 0.5


def _log_odds(
    covariates: Floats, correlations: Floats, prevalence: float, marker: AssumedMarker
) -> Floats:
    """Return the logistic model's log odds that give the prevalence and the correlations."""
    x = np.column_stack([np.ones(len(covariates)), covariates])
    wanted = len(x) * np.append(prevalence, correlations * (prevalence * (1 - prevalence)) ** 0.5)

    def at(params: Floats) -> Quadratic:
        chances = expit(x @ params)
        value = wanted @ params + log_expit(-x @ params).sum()
        return Quadratic(value, wanted - chances @ x, (x.T * chances * (1 - chances)) @ x)

    found = maximize(at, np.append(logit(prevalence), np.zeros(len(correlations))), max_step=5.0)
    if not found.converged or found.diverging.any():
        raise _impossible(marker)
    return x @ found.params
