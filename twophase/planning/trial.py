"""Pairs of a design and an estimator, tried on simulated markers at given budgets."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc, ndtri

from twophase._numerics.arrays import Floats
from twophase._support.warnings import ConvergenceWarning, ImputationWarning, SieveWarning
from twophase.designs.base import Design
from twophase.missing.imputation.model import MultipleImputation
from twophase.missing.sieve.base import SieveModel
from twophase.missing.sieve.cox import SieveCoxPH
from twophase.missing.sieve.glm import SieveGLM
from twophase.models.conditional_logit.model import ConditionalLogit
from twophase.models.wrapper import ResultsWrapper
from twophase.planning.built_in_designs import Sampler
from twophase.planning.marker import MarkerGivenCohort
from twophase.planning.performance import Figure, mean
from twophase.planning.planned_model import PlannedModel
from twophase.planning.power import PowerCurve, wald_power
from twophase.planning.simulate import simulate
from twophase.planning.simulation import Simulation
from twophase.raking.rake import rake

ESTIMATORS = ("weighted", "conditional", "sieve", "ACML", "raked", "imputation")
_ASSAYS, _LINEAR = "(assays)", "(first-order error)"
_FROM_THE_SAMPLE = ("weighted", "conditional", "ACML", "raked")  # the others have less bias
_TOO_NARROW = 1.35  # a mean squared standardized error at which 95% intervals cover 91%
_IMPUTATIONS = 20
_SURPRISING = 1e-3
_DOUBTS = (SieveWarning.__name__, ImputationWarning.__name__)


class Pair(NamedTuple):
    """A design and an estimator."""

    design: str
    estimator: str

    def __str__(self) -> str:
        return f"{self.design}, {self.estimator}"


FULL_COHORT = Pair("full cohort", "likelihood")


@dataclass(frozen=True)
class Figures:
    """How one pair did at one budget. It is ``unreliable`` if its estimator seems invalid here."""

    budget: int
    assays: float
    estimate: float
    se: Figure
    power: Figure
    curve: PowerCurve
    failed: int
    unreliable: bool
    notes: list[str]


@dataclass(frozen=True)
class Measured:
    """One replicate's cohort with everyone's marker, and the fit to it that the pairs share."""

    model: PlannedModel
    data: pd.DataFrame
    term: str

    @cached_property
    def fit(self) -> ResultsWrapper:
        """The full cohort's fit."""
        return self.model.build(self.data).fit()

    @cached_property
    def influence(self) -> Floats:
        """Each row's share of its subject's influence on the term."""
        model = self.model
        return (model.by_id(self.fit.influence[self.term]) / model.row_counts)[model.subjects.codes]


@dataclass(frozen=True)
class Analyst:
    """Fits the planned model by each estimator."""

    model: PlannedModel
    related: list[str]  # the columns that the marker is correlated with

    def __call__(
        self, draw: Sampler | None, estimator: str, everyone: Measured, rng: np.random.Generator
    ) -> dict[str, Any]:
        """Draw a sample, hide the marker outside it, and fit. No ``draw`` means everyone."""
        if draw is None:
            return {"": everyone.fit, _ASSAYS: len(self.model.subjects)}
        name, design = self.model.name, draw(rng=rng)
        cohort = everyone.data.assign(
            **{name: everyone.data[name].where(design.sampled.to_numpy())}
        )
        expected = float(design.inclusion.sum())  # steadier than a size that is left to chance
        assays = design.sample_size if np.isnan(expected) else expected
        found = {"": self._fit(estimator, cohort, design, rng), _ASSAYS: assays}
        if estimator in _FROM_THE_SAMPLE and design.has_weights:
            linear = float(design.weights.to_numpy() @ everyone.influence)
            found |= {_LINEAR: linear} if np.isfinite(linear) else {}
        return found

    def _fit(
        self, estimator: str, cohort: pd.DataFrame, design: Design, rng: np.random.Generator
    ) -> ResultsWrapper:
        model = self.model
        if estimator == "conditional":
            return ConditionalLogit.from_formula(model.matched_formula, cohort, design).fit()
        if estimator == "sieve":
            surrogates = [name for name in self.related if name not in model.formula.columns]
            sieve: type[SieveModel] = SieveCoxPH if model.kind == "survival" else SieveGLM
            options = {
                "expensive": model.name,
                "auxiliary": surrogates or None,
                **model.fixed_options,
            }
            return sieve.from_formula(model.formula, cohort, design, **options).fit()
        if estimator == "imputation":
            imputer = MultipleImputation.from_formula(
                model.formula,
                cohort,
                design,
                model=model.model_class,
                impute=self._imputation_formula(),
                id=model.id,
                **model.options,
            )
            return imputer.fit(imputations=_IMPUTATIONS, rng=rng, progress=False)
        chosen: dict[str, Any] = {}
        if model.kind == "longitudinal":
            chosen["estimator"] = "acml" if estimator == "ACML" else "weighted"
        fit = model.build(cohort, design, **chosen).fit()
        return rake(fit, impute=self._imputation_formula()) if estimator == "raked" else fit

    def _imputation_formula(self) -> str:
        """Regress the marker on what it is assumed to be related to."""
        related = (f"`{name}`" for name in self.related)
        return f"`{self.model.name}` ~ {' + '.join(['1', *related])}"


@dataclass(frozen=True)
class Trial:
    """Runs pairs on the same markers and random streams, so that differences are not noise."""

    markers: MarkerGivenCohort
    analyst: Analyst
    samplers: Mapping[str, Callable[[int], Sampler]]
    term: str
    alpha: float
    entropy: int
    n_jobs: int | None
    progress: bool | None

    @property
    def effect(self) -> float:
        """The assumed coefficient of the term."""
        return self.markers.model.effects[self.term]

    def run(self, budgets: Mapping[Pair, int], replicates: int) -> dict[Pair, Figures]:
        """Return each pair's figures, and the full cohort's."""
        sized = {(pair.design, budget) for pair, budget in budgets.items()}
        budgets = {
            FULL_COHORT: len(self.markers.model.subjects),
            **budgets,
        }  # first, for its warnings
        draws = {(name, budget): self.samplers[name](budget) for name, budget in sized}
        analyses = {
            str(pair): partial(self.analyst, draws.get((pair.design, budget)), pair.estimator)
            for pair, budget in budgets.items()
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # the comparison reports failures
            simulation = simulate(
                partial(_measure, self.markers, self.term),
                analyses,
                None,
                replicates,
                self.entropy,
                self.n_jobs,
                alpha=self.alpha,
                progress=self.progress,
            )
        return {pair: self._figures(simulation, pair, budget) for pair, budget in budgets.items()}

    def _figures(self, simulation: Simulation, pair: Pair, budget: int) -> Figures:
        name, nothing = str(pair), np.full((simulation.replicates, 4), np.nan)
        own, full, linear, assays = (
            simulation.readings.get((str(each), term), nothing)
            for each, term in [
                (pair, self.term),
                (FULL_COHORT, self.term),
                (pair, _LINEAR),
                (pair, _ASSAYS),
            ]
        )
        readings = np.column_stack([own, full[:, 0], linear[:, 0]])
        found = ~np.isnan(readings[:, 0])
        notes = [
            note
            for kind in ("failure", "warning")
            for note in simulation.describe_problems(kind)
            if note.startswith(f"{name!r} ")
        ]
        warned = simulation.warnings
        messages = warned["message"][warned["analysis"] == name]
        doubt = self._doubt(readings[found], messages)
        if doubt:
            notes.append(f"Do not rely on {name!r}: {doubt}.")
        return Figures(
            budget,
            mean(assays[found, 0])[0],
            mean(readings[found, 0])[0],
            mean(readings[found, 1]),
            wald_power(readings, self.effect),
            PowerCurve.of(readings, self.effect),
            int((~found).sum()),
            doubt is not None,
            notes,
        )

    def _doubt(self, readings: Floats, warned: Iterable[str]) -> str | None:
        """Give a reason to distrust a pair's intervals, if there is one."""
        estimate, se, lower, upper, full, _ = readings.T
        # With a surrogate the full cohort differs from the assumed effect, by its own luck.
        centre = mean(full[~np.isnan(full)])[0]
        # The sizes of the errors show intervals that are too narrow sooner than their misses do.
        squares = (2 * ndtri(self.alpha / 2) * (estimate - centre) / (upper - lower)) ** 2
        if squares.sum() > _TOO_NARROW * len(se) and chdtrc(len(se), squares.sum()) < _SURPRISING:
            return (
                f"its estimates lie {squares.mean() ** 0.5:.1f} times as far from the full cohort's "
                "as its intervals allow"
            )
        if 2 * sum(message.startswith(_DOUBTS) for message in warned) > max(len(se), 1):
            return "it warned about its own assumptions in most replicates"
        return None

    def standard_error_for(self, power: float) -> float:
        """Return the standard error at which the assumed effect is detected with some power."""
        return abs(self.effect) / float(ndtri(1 - self.alpha / 2) + ndtri(power))


def _measure(markers: MarkerGivenCohort, term: str, rng: np.random.Generator) -> Measured:
    return Measured(markers.model, markers(rng), term)
