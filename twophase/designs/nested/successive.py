"""The variance and the perturbation of a sample in which a control serves once."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from twophase._numerics.arrays import Floats
from twophase._numerics.eligibility import Eligibility
from twophase._numerics.successive_sampling import Displacement
from twophase.designs.nested.samuelsen import NEGLIGIBLE, SamuelsenSample


class SuccessiveSample(SamuelsenSample):
    """The sampled subjects' dependence on each other, where each pool depletes the later ones."""

    @cached_property
    def _displacement(self) -> Displacement:
        turns = self.sets.turns(self.eligibility, self.sample)
        return Displacement(turns, self.sets.depletion.shares, 1 / self.inclusion)

    def _saved_by_pools(self, influence: Floats) -> Floats:
        displacement = self._displacement
        unused, scale = displacement.unused, ((1 - self.outright) / self.inclusion)[:, None]
        alone = unused * (1 - unused) / self.inclusion - displacement.own_part
        values = scale * influence
        return scale * (alone[:, None] * values - displacement.variance(values))

    @cached_property
    def _cohort_eligibility(self) -> Eligibility:
        return self.sets.rules.eligibility(self.sets.leaders)

    @cached_property
    def _elasticities(self) -> Floats:
        """How closely each subject's chance of being a control follows the numbers drawn."""
        displacement = self._displacement
        response = displacement.response(displacement.drawn[:, None])[:, 0]
        return np.minimum(response / np.maximum(1 - displacement.unused, NEGLIGIBLE), 1.0)

    def perturbed_weights(self, multipliers: Floats, rng: np.random.Generator) -> Floats:
        """Return the weights of a cohort in which each subject counts as often as its multiplier.

        Each pool's draws and size are counted again, and the probabilities follow them. Which pool
        took each subject is imputed, so the sets need not be known. An independent factor gives
        back the variance that a multiplier loses by being in its own weight's denominator.
        """
        sets, displacement, own = self.sets, self._displacement, multipliers[self.sample]
        chances = 1 - displacement.unused
        surely_drawn = self.outright < 1
        surely_drawn[self.case_places] = False
        pools = displacement.pools_reached(
            rng.random(len(own)) * np.where(surely_drawn, chances, 1)
        )
        drawn, count = pools >= 0, len(sets.drawn)
        sizes = sets.rules.count_eligible(
            self._cohort_eligibility, sets.cases, sets.case_pools, multipliers
        )
        growth = np.maximum(sizes, NEGLIGIBLE) / np.maximum(sets.available, 1)
        draws = [np.bincount(pools[drawn], each, count) for each in (own[drawn], None)]
        after, before = displacement.response(np.column_stack([draws[0] / growth, draws[1]])).T
        moved = (before > 0) & (after > 0)
        chances[moved] *= (after[moved] / before[moved]) ** self._elasticities[moved]
        outright = self._perturbed_outright(multipliers)
        lost = np.maximum(displacement.own_part * (1 - self.outright) ** 2, NEGLIGIBLE)
        factors = np.where(self.inclusion < 1, rng.gamma(1 / lost, lost), 1.0)
        return own * factors / (outright + (1 - outright) * chances)
