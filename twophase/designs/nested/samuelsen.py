"""Samuelsen's inclusion probabilities, their variance operator, and their perturbation.

A pool that gives m of its n subjects passes over one of them with probability 1 - m / n, and over
two with that squared times 1 - m / ((n - 1)(n - m)). The pools are drawn independently.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from twophase._numerics.arrays import Floats, Ints
from twophase._numerics.eligibility import Eligibility
from twophase.designs.nested.sets import SampledRiskSets

NEGLIGIBLE = 1e-12  # what rounding can leave of an empty sum


def pool_hazards(drawn: Ints, available: Ints) -> Floats:
    """Return -log(1 - m / n); 0 for a pool that was taken whole."""
    return -np.log1p(-drawn * (drawn < available) / np.maximum(available, 1))


def control_hazards(sets: SampledRiskSets, eligibility: Eligibility) -> Floats:
    """Return minus the log of each subject's probability of never being drawn as a control."""
    if not sets.rules.reuse:
        with np.errstate(divide="ignore"):
            return np.abs(np.log(sets.depletion.unused))
    whole = (sets.drawn == sets.available) & (sets.drawn > 0)
    by_pool = np.array([pool_hazards(sets.drawn, sets.available), whole])
    sums = eligibility.integrals(by_pool)
    sums[:, sets.cases] -= by_pool[:, sets.case_pools]
    sums *= sets.rules.may_serve
    return np.where(sums[1] > 0.5, np.inf, np.maximum(sums[0], 0.0))


def inclusion_probabilities(hazards: Floats, outright: Floats) -> Floats:
    """Combine the chance of being a control with that of being chosen ``outright``, as a case is."""
    return outright - (1 - outright) * np.expm1(-hazards)


def _repulsion(drawn: Ints, available: Ints) -> Floats:
    return drawn * (drawn < available) / np.maximum((available - 1.0) * (available - drawn), 1)


class SamuelsenSample:
    """The sampled subjects' dependence on each other. Arrays have a value for each of them."""

    def __init__(
        self, sets: SampledRiskSets, sample: Ints, hazards: Floats, outright: Floats
    ) -> None:
        self.sets, self.sample = sets, sample
        self.hazards, self.outright = hazards[sample], outright[sample]
        self.inclusion = inclusion_probabilities(self.hazards, self.outright)
        self.eligibility = sets.rules.eligibility(sets.leaders, sample)
        self.case_places = np.searchsorted(sample, sets.cases)
        self.raffled = (self.outright > 0) & (self.outright < 1)
        self.may_serve = sets.rules.may_serve[sample]

    @cached_property
    def _repulsions(self) -> tuple[Floats, Floats]:
        """The coefficient of each pool, and each subject's sum of them."""
        pools = _repulsion(self.sets.drawn, self.sets.available)
        return pools, self._integrals(pools)

    @cached_property
    def _factors(self) -> Floats:
        """Independent sampling's variance for a unit of influence."""
        return (1 - self.inclusion) / self.inclusion**2

    def _integrals(self, by_pool: Floats) -> Floats:
        """Sum over the pools that could have drawn each subject, which a case's own could not."""
        sums = self.eligibility.integrals(by_pool)
        sums[..., self.case_places] -= by_pool[..., self.sets.case_pools]
        return sums * self.may_serve

    def phase_two(self, influence: Floats) -> Floats:
        """Apply independent sampling's variance, less what a fixed number from each pool saves."""
        scaled = self._factors[:, None] * influence
        variance = scaled - self._saved_by_pools(influence)
        if self.raffled.any():  # a random choice of cases is one more pool
            cases = _repulsion(np.array(len(self.sets.cases)), self.sets.rules.is_case.sum())
            others = self.raffled @ scaled - scaled
            variance -= cases * (self._factors * self.raffled)[:, None] * others
        return variance

    def _saved_by_pools(self, influence: Floats) -> Floats:
        pools, own = self._repulsions
        scaled = self._factors * self.may_serve * influence.T
        totals = self.eligibility.totals(scaled)
        if self.raffled.any():
            np.subtract.at(totals.T, self.sets.case_pools, scaled.T[self.case_places])
        return (self._factors * (self._integrals(pools * totals) - own * scaled)).T

    def _perturbed_outright(self, multipliers: Floats) -> Floats:
        """Count again the fraction of the cases that were chosen at random."""
        if not self.raffled.any():
            return self.outright
        share = multipliers[self.sets.cases].sum() / multipliers[self.sets.rules.is_case].sum()
        return np.where(self.raffled, share, self.outright)

    def perturbed_weights(self, multipliers: Floats, rng: np.random.Generator) -> Floats:
        """Return Cai and Zheng's perturbed weights, given a multiplier for each of the cohort.

        Each draw of a control has a multiplier, and the probabilities are recomputed from their
        sums. A subject who owes its place to one draw shares that draw's multiplier. For any other
        subject its own counts as one more draw, which keeps the weight bounded.

        A multiplier is thus in the weight's denominator too, and cancels where a subject has few
        pools. An independent factor gives the lost variance back.
        """
        sets, own = self.sets, multipliers[self.sample]
        places, pools, other_draws = self._sole_draws(rng)
        count = len(sets.drawn)
        perturbed = np.bincount(pools, own[places], count) + rng.gamma(other_draws)
        plain = np.bincount(pools, minlength=count) + other_draws
        by_pool = pool_hazards(sets.drawn, sets.available)
        per_draw = by_pool / np.maximum(sets.drawn, 1)
        after, before, squares = self._integrals(per_draw * np.array([perturbed, plain, by_pool]))
        one_draw = np.maximum(squares, 0.0) / np.maximum(self.hazards, NEGLIGIBLE)
        one_draw[places] = 0.0
        after, before = after + one_draw * own, before + one_draw
        one_draw[places] = per_draw[pools]

        by_chance = (self.inclusion < 1) & (before > NEGLIGIBLE) & (after > 0)
        hazards = self.hazards.copy()
        scale = hazards[by_chance] / before[by_chance]
        hazards[by_chance] = scale * after[by_chance]
        weights = own / inclusion_probabilities(hazards, self._perturbed_outright(multipliers))
        odds_against = 1 / self.inclusion[by_chance] - 1
        lost = np.maximum(scale * one_draw[by_chance] * odds_against, NEGLIGIBLE)
        weights[by_chance] *= rng.gamma(1 / lost, lost)
        return weights

    def _sole_draws(self, rng: np.random.Generator) -> tuple[Ints, Ints, Floats]:
        """Return the subjects sampled by one draw alone, its pool, and each pool's other draws."""
        sets = self.sets
        if sets.controls is not None and sets.control_sets is not None:
            times_sampled = np.bincount(
                np.searchsorted(self.sample, np.append(sets.controls, sets.cases)),
                minlength=len(self.sample),
            )
            places = np.searchsorted(self.sample, sets.controls)
            sole = (times_sampled[places] == 1) & (self.inclusion[places] < 1)
            pools = sets.rules.pools_of(sets.control_sets, sets.controls)[sole]
            return places[sole], pools, 1.0 * sets.drawn - np.bincount(pools, None, len(sets.drawn))
        # The sets are not known, so these draws are imputed from their distribution.
        odds = np.expm1(pool_hazards(sets.drawn, sets.available))
        passed_over = np.exp(-self.hazards) * (self.outright < 1) * self.may_serve
        passed_over[self.case_places] = 0.0
        chances = passed_over / np.maximum(-np.expm1(-self.hazards), 1e-300)
        pools = self.eligibility.choose_pools(odds, rng)
        sole = rng.random(len(pools)) < chances * self.eligibility.integrals(odds)
        expected = odds * self.eligibility.totals(chances)
        return np.flatnonzero(sole), pools[sole], np.maximum(sets.drawn - expected, 0.0)
