"""A conditional logistic model's matched sets and likelihood."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from twophase._inputs.times import FollowUp
from twophase._numerics.arrays import Floats, Ints, group_sums
from twophase._numerics.conditional import ConditionalLikelihood, ConditionalLikelihoodAt
from twophase._numerics.scaling import Scaling, standardize
from twophase.models.base import Model
from twophase.models.conditional_logit.aliquots import OtherAliquots
from twophase.models.conditional_logit.records import record_name
from twophase.models.conditional_logit.sets import MatchedRows
from twophase.models.labels import read_params


class ConditionalData(Model):
    """What the model holds, and its objective. ``ConditionalLogit`` reads it and fits it."""

    has_baseline = True
    matched: MatchedRows
    follow_up: FollowUp | None = None
    has_design: bool
    samples_risk_sets: bool
    lost_rows: bool

    other_aliquots: OtherAliquots | None = None

    failed_aliquots = 0

    aliquot_notes: tuple[str, ...] = ()

    @property
    def columns_used(self) -> list[Hashable]:
        """The model's columns, the records of their aliquots, and the baseline's matching strata."""
        names = super().columns_used
        return [*names, *map(record_name, names), *(self.strata.names if self.strata else ())]

    @property
    def is_likelihood(self) -> bool:
        """Whether the objective is a true likelihood, which a conditional one is."""
        return True

    @cached_property
    def member_offsets(self) -> Floats | None:
        """The members' values of the model's own offset."""
        if self.offset is None:
            return None
        offsets, others = self.offset[self.matched.rows], self.other_aliquots
        if others is not None:
            offsets[others.members] = others.offset
        return offsets

    def _fitted_covariates(self) -> tuple[Floats, Ints]:
        (x, rows), others = super()._fitted_covariates(), self.other_aliquots
        if others is None:
            return x, rows
        return np.vstack([x, others.exog]), np.append(rows, self.matched.rows[others.members])

    @cached_property
    def members(self) -> tuple[Floats, Scaling, Floats | None]:
        """The members' standardized covariates, the scaling, and their offsets with the weights."""
        self.sample  # noqa: B018 (refuses once the data is removed)
        x, rows, offset = (
            self._fitted_covariates()[0].T,
            self.matched.rows,
            self.matched.log_weights,
        )
        if self.member_offsets is not None:
            offset = self.member_offsets + (0.0 if offset is None else offset)
        if (others := self.other_aliquots) is not None:
            rows = rows.copy()
            rows[others.members] = len(self.exog) + np.arange(len(others.members))
        return *standardize(x, rows), offset

    @property
    def scaling(self) -> Scaling:
        """How the covariates are standardized for the kernels."""
        return self.members[1]

    @cached_property
    def likelihood(self) -> ConditionalLikelihood:
        """The likelihood of the standardized coefficients."""
        x, _, offset = self.members
        return ConditionalLikelihood(x, self.matched.sizes, self.matched.is_case, offset)

    @cached_property
    def _at_zero(self) -> ConditionalLikelihoodAt:
        return self.likelihood(np.zeros(len(self.param_names)))

    def _at(self, params: ArrayLike) -> ConditionalLikelihoodAt:
        return self.likelihood(read_params(params, self.param_names) * self.scaling.sd)

    def loglike(self, params: ArrayLike) -> float:
        """Return the conditional log-likelihood."""
        return self._at(params).value

    def score(self, params: ArrayLike) -> Floats:
        """Return the gradient of ``loglike``."""
        return self._at(params).score * self.scaling.sd

    def hessian(self, params: ArrayLike) -> Floats:
        """Return the Hessian of ``loglike``."""
        return -self._at(params).information * np.outer(self.scaling.sd, self.scaling.sd)

    def score_obs(self, params: ArrayLike) -> Floats:
        """Return each analysed row's contribution to the score, over all the sets that it is in."""
        moments, likelihood = self._at(params).moments, self.likelihood
        centers = np.repeat(moments.means / likelihood.cases, self.matched.sizes, axis=1)
        residuals = (likelihood.x - centers) * (likelihood.is_case - moments.fitted)
        return group_sums(self.matched.rows, residuals.T, len(self.endog)) * self.scaling.sd
