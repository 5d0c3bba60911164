"""The default weighting: in its own risk set, a case has the weight that it would have had otherwise.

A case of weight 1 among non-cases of weight 20 is all but missing from its own risk set, which
overstates every coefficient once the sets are small.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from twophase._inputs.columns import Groups
from twophase._inputs.times import FollowUp
from twophase._numerics.arrays import Bools, Floats, Ints, group_sums, weighted_gram
from twophase._numerics.newton import solve_information
from twophase._numerics.partial_likelihood import PartialLikelihood
from twophase._numerics.small_sample import TINY
from twophase.models.cox.weighting import Weighting
from twophase.protocols.estimator import Replicate

_SAME = 1e-9  # log weights that differ by less are equal
_RIDGE = 1e-8  # a covariate may be constant among the non-cases


class OwnWeighting(Weighting):
    """The design's weights, but for each event's in its own risk set.

    Attributes
    ----------
    as_non_case : the weight to expect of each row, knowing only that it is not a case's.
    """

    def __init__(self, follow_up: FollowUp, strata: Groups | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.as_non_case = self._expected_weights(follow_up, strata)

    def cohort_likelihood(self, replicate: Replicate | None = None) -> PartialLikelihood:
        """Return the estimate of the cohort's likelihood."""
        events, weights = self.risk_sets.events, self.row_weights
        own = self.as_non_case[events]
        if replicate is not None:
            weights = replicate.weights[self.subjects]
            own = weights[events] * (own / self.row_weights[events])
        alone = not np.array_equal(own, weights[events])
        return self._likelihood(weights, self.efron, own_weights=own, alone=alone)

    def _expected_weights(self, follow_up: FollowUp, strata: Groups | None) -> Floats:
        """Predict the non-cases' weights from the sampling strata, the model's, and its covariates.

        Only what is known at baseline may be used: a weight that depends on the length of
        follow-up is averaged over the cohort's person-time.
        """
        sample, order, weights = self.sample, self.risk_sets.order, self.row_weights
        assert sample.design is not None
        non_case = np.ones(len(weights), dtype=bool)
        non_case[self.risk_sets.events] = False
        if not sample.one_row_each:
            non_case = (np.bincount(self.subjects, ~non_case) == 0)[self.subjects]
        known = weights.compress(non_case)
        if not len(known):
            return weights
        if known.min() == known.max():
            return np.full(len(weights), known[0])
        time = (follow_up.exit - (0.0 if follow_up.entry is None else follow_up.entry))[
            order
        ] + TINY
        counts = non_case * time / sample.by_subject(time, self.subjects)[self.subjects]
        mass = non_case * time * weights
        mass /= mass.sum()
        logs = np.log(weights)
        fitted = np.full(len(logs), mass @ logs)
        sampling = sample.design.baseline_strata
        groupings = [
            None if sampling is None else sampling[sample.design.sample[self.subjects]],
            None if strata is None else strata.codes[order],
        ]
        for groups in groupings:
            if groups is not None and not _explained(logs - fitted, counts > 0):
                fitted += _group_effects(logs - fitted, groups, mass, counts)
        if not _explained(logs - fitted, counts > 0):
            x = self.x - (self.x @ mass)[:, None]
            gram = weighted_gram(x, mass) + _RIDGE * np.eye(len(x))
            fitted += solve_information(gram, x @ (mass * (logs - fitted))) @ x
        expected = np.exp(fitted.clip(*np.log([known.min(), known.max()])))
        return np.asarray(expected * (mass @ (weights / expected)))


def _explained(residuals: Floats, among: Bools) -> bool:
    return bool(np.abs(residuals[among]).max() < _SAME)


def _group_effects(values: Floats, groups: Ints, mass: Floats, counts: Floats) -> Floats:
    """Return each row's group mean, shrunk as a random effect is. ``counts`` adds up to subjects."""
    count = groups.max() + 1
    sizes, sums, masses, weighted = (
        group_sums(groups, each, count) for each in (counts, counts * values, mass, mass * values)
    )
    total, filled = sizes.sum(), np.count_nonzero(sizes)
    if filled < 2:
        return np.zeros(len(values))
    means = sums / (sizes + TINY)
    within = counts @ (values - means[groups]) ** 2 / max(total - filled, 1.0)
    between = sizes @ (means - sums.sum() / total) ** 2 - (filled - 1) * within
    signal = sizes * max(between, 0.0) / (total - sizes @ sizes / total)
    return np.asarray((weighted / (masses + TINY) * signal / (signal + within + TINY))[groups])
