"""The designs that ``compare_designs`` tries, each sized to a budget."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq

from twophase._inputs.columns import Groups
from twophase._numerics.arrays import Floats, Ints
from twophase._support.parallel import draw_entropy, replicate_rng
from twophase._support.warnings import TwoPhaseWarning, WeightWarning
from twophase.designs.base import Design
from twophase.designs.case_cohort import CaseCohort
from twophase.designs.case_control import CaseControl
from twophase.designs.cells import allocate
from twophase.designs.goodness_of_fit import GoodnessOfFit
from twophase.designs.nested.design import NestedCaseControl
from twophase.designs.residual_extremes import ResidualExtremes
from twophase.designs.response_pattern import PATTERNS, ResponsePattern
from twophase.designs.stratified import Stratified
from twophase.planning.allocation import neyman_sizes, stratum_variances
from twophase.planning.marker import MarkerGivenCohort

Sampler = Callable[..., Design]  # called with rng=

SMALLEST_BUDGET = 30
_FEWEST_CONTROLS = 20
_MOST_CONTROLS_PER_CASE = 30
_PILOT_FITS = 5
_ASSAYS_PER_STRATUM = 25


class BuiltInDesigns:
    """Makes each built-in design for one cohort. Each method takes a budget and returns a ``Sampler``."""

    def __init__(self, markers: MarkerGivenCohort, term: str, rng: np.random.Generator) -> None:
        self.markers, self.model, self.term = markers, markers.model, term
        self.entropy = draw_entropy(rng)
        self.size, self.cases = len(self.model.subjects), int(self.model.is_case.sum())
        *self.times, self.event = self.model.outcome_arguments

    def samplers(self) -> dict[str, tuple[Callable[[int], Sampler], tuple[str, ...]]]:
        """Return, by name, each design for this outcome and the estimators that are valid for it."""
        modelled = ("sieve", "imputation")
        weighted = ("weighted", "raked", *modelled)
        if self.model.kind == "longitudinal":
            by_pattern = ("ACML", "weighted", "imputation")
            return {
                "random": (self.random, ("weighted", "imputation")),
                "patterns 1:1:1": (partial(self.patterns, (1, 1, 1)), by_pattern),
                "patterns 1:4:1": (partial(self.patterns, (1, 4, 1)), by_pattern),
                "patterns 1:14:1": (partial(self.patterns, (1, 14, 1)), by_pattern),
                "optimal allocation": (self.optimal_patterns, by_pattern),
            }
        matched = ("conditional", *weighted) if self.model.can_match else weighted
        survival = {
            "case-cohort": (self.case_cohort, weighted),
            "nested case-control": (self.nested, matched),
        }
        return {
            "random": (self.random, weighted),
            "case-control": (self.case_control, weighted),
            **(survival if self.model.kind == "survival" else {}),
            "optimal allocation": (self.optimal_strata, ("weighted", "raked")),
            "goodness-of-fit": (self.goodness_of_fit, weighted),
            "extreme residuals": (self.extremes, modelled),
        }

    def smallest_budget(self, name: str) -> int:
        """Return the fewest assays that a design can be drawn with."""
        needed = self.cases + _FEWEST_CONTROLS if name == "case-cohort" else SMALLEST_BUDGET
        return max(needed, SMALLEST_BUDGET)

    def _draw(self, draw: Sampler, *arguments: Any, **options: Any) -> Sampler:
        return partial(draw, self.model.data, *arguments, id=self.model.id, **options)

    def random(self, budget: int) -> Sampler:
        """Take a simple random sample."""
        return self._draw(Stratified.draw, budget)

    def case_cohort(self, budget: int) -> Sampler:
        """Take every case, and a subcohort whose non-cases are expected to take the rest."""
        return self._draw(
            CaseCohort.draw, self.event, fraction=(budget - self.cases) / (self.size - self.cases)
        )

    def _halves(self, budget: int) -> dict[str, Any]:
        """Share the budget equally between cases and non-cases, as far as there are enough."""
        controls, cases = allocate(
            budget, np.ones(2), np.array([self.size - self.cases, self.cases])
        )
        return {"cases": int(cases), "controls_per_case": controls / cases}

    def case_control(self, budget: int) -> Sampler:
        """Take cases and non-cases at random."""
        return self._draw(CaseControl.draw, self.event, **self._halves(budget))

    def goodness_of_fit(self, budget: int) -> Sampler:
        """Take cases and non-cases, favouring those whom the cheap covariates predict worst."""
        follow_up = dict(zip(("time", "entry"), reversed(self.times), strict=False))
        options = follow_up | self._halves(budget)
        return self._draw(
            GoodnessOfFit.draw, self.event, self.model.working_fit, fixed_size=True, **options
        )

    def extremes(self, budget: int) -> Sampler:
        """Take the two tails of the working model's residuals, in narrow bands of its risk."""
        return self._draw(ResidualExtremes.draw, self.model.working_fit, budget)

    def nested(self, budget: int) -> Sampler:
        """Take one control each for some cases or, if that leaves assays, more for every case."""
        subjects = self.model.subjects
        *entry, time = self.times
        luck = subjects.uniforms(replicate_rng(self.entropy, 0))

        match = self.model.strata if self.model.can_match else None
        draw = partial(self._draw, NestedCaseControl.draw, time, self.event, *entry, match=match)

        def draw_with(ratio: float) -> Sampler:
            if ratio <= 1:
                return draw(cases=max(2, round(ratio * self.cases)))
            return draw(controls_per_case=subjects.expand(np.floor(ratio + luck), 1.0, "controls"))

        def excess(ratio: float) -> float:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", WeightWarning)  # these draws are only for sizing
                return float(draw_with(ratio)(rng=self.entropy).inclusion.sum()) - budget

        low, high = 0.0, 1.0
        while excess(high) < 0:
            if high >= _MOST_CONTROLS_PER_CASE:
                return draw_with(high)
            low, high = high, 2 * high
        return draw_with(brentq(excess, low, high, xtol=0.5 / self.cases))

    @cached_property
    def _influence(self) -> Floats:
        """The full cohort's influence values for the term, a column for each of some markers."""
        model, columns = self.model, []
        for number in range(_PILOT_FITS):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", TwoPhaseWarning)  # the full cohort's row has them
                fit = model.build(self.markers(replicate_rng(self.entropy, 1 + number))).fit()
            if np.isfinite(fit.bse[self.term]):
                columns.append(model.by_id(fit.influence[self.term]))
        if not columns:
            raise ValueError(f"Even the full cohort gives no finite estimate of {self.term!r}.")
        return np.column_stack(columns)

    def _neyman(self, budget: int, strata: Groups) -> Ints:
        variances = stratum_variances(self._influence, np.ones(self.size), strata)
        return neyman_sizes(budget, np.sqrt(variances.mean(axis=1)), strata.counts())

    def optimal_strata(self, budget: int) -> Sampler:
        """Take Neyman's sizes, over case status, thirds of the residuals and the expected marker."""
        is_case, expected = self.model.is_case, self.markers.expected
        codes = is_case.astype(np.intp)
        if budget >= 6 * _ASSAYS_PER_STRATUM:
            ranks = pd.Series(self.model.residuals).round(9).groupby(is_case).rank(pct=True)
            codes = 3 * codes + np.digitize(ranks, [1 / 3, 2 / 3])
        if budget >= 2 * (codes.max() + 1) * _ASSAYS_PER_STRATUM and np.ptp(expected) > 0:
            codes = 2 * codes + (expected > expected.mean())
        labels, codes = np.unique(codes, return_inverse=True)
        sizes = self._neyman(budget, Groups(codes, labels.tolist(), ["stratum"]))
        strata = self.model.subjects.expand(codes, -1, "stratum")
        return self._draw(Stratified.draw, dict(enumerate(sizes.tolist())), strata)

    @cached_property
    def _patterns(self) -> Groups:
        responses = self.model.by_subject(self.model.response)
        always = responses == self.model.row_counts
        return Groups((responses > 0).astype(np.intp) + always, list(PATTERNS), ["pattern"])

    def _of_patterns(self, sizes: Ints) -> Sampler:
        chances = np.where(sizes > 0, sizes / np.maximum(self._patterns.counts(), 1), 1.0)
        return self._draw(ResponsePattern.draw, outcome=self.event, probabilities=tuple(chances))

    def patterns(self, ratio: tuple[int, int, int], budget: int) -> Sampler:
        """Take the patterns none, some and all in a ratio, as far as there are enough of each."""
        return self._of_patterns(
            allocate(budget, np.array(ratio, np.float64), self._patterns.counts())
        )

    def optimal_patterns(self, budget: int) -> Sampler:
        """Take Neyman's sizes for the three patterns."""
        return self._of_patterns(self._neyman(budget, self._patterns))
