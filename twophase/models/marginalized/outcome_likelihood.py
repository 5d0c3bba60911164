"""The marginalized model's likelihood at candidate covariates, for imputation."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.linalg import block_diag

from twophase._inputs.formulas.formula import Formula
from twophase._numerics.arrays import Bools, Floats, Ints, group_representatives, group_sums
from twophase._numerics.candidate_scores import Derivatives, dense_parts
from twophase._numerics.marginalized.estimation import estimate
from twophase._numerics.marginalized.likelihood import Likelihood, Regressors
from twophase._numerics.quadrature import Quadrature
from twophase.models.marginalized.data import MarginalizedData
from twophase.models.outcome_likelihood import columns_without, standard_basis
from twophase.protocols.outcome_likelihood import Decoders, Draw, OutcomeLikelihood, Refit, Values

_LARGEST_RISE = 1.0  # of log sigma in a draw: near sigma = 0 its normal approximation is useless


@dataclass(frozen=True)
class Distinct:
    """Series of visits that all differ, and which of them each candidate is (J-by-n).

    A measured subject's candidates are one series, and with discrete covariates many subjects
    share theirs.
    """

    likelihood: Likelihood
    index: Ints


class MarginalizedOutcomeLikelihood(OutcomeLikelihood[MarginalizedData]):
    """Each subject's log P(responses)."""

    def __init__(self, model: MarginalizedData, decoders: Decoders, to_impute: bool) -> None:
        super().__init__(model, decoders)
        self._bases = [standard_basis(matrix) for matrix in model.regressors.matrices]
        self.basis = block_diag(*self._bases)
        self.order = np.arange(len(self.basis))
        self._grid = Quadrature(model.grid_level - to_impute)
        self.response, self.degrees = model.sample.subject_means(model.endog), model.sample.count
        self.covariates = {}
        matrices = model.exog, model.exog_transition, model.exog_latent
        self.is_cheap = np.zeros(len(self.basis), dtype=bool)
        formulas = [model.terms, *model.dependence_terms]
        for terms, matrix, part in zip(formulas, matrices, model.regressors.parts, strict=True):
            if terms is None:
                continue
            for place in columns_without(terms, decoders):
                self.is_cheap[part.start + place] = True
                self.covariates.setdefault(
                    terms.names[place], model.sample.subject_means(matrix[:, place])
                )
        if model.offset is not None:
            self.covariates["the offset"] = model.sample.subject_means(model.offset)

    @property
    def formulas(self) -> list[Formula]:
        """The formulas of the mean and of the dependence."""
        parts = [self.model.terms, *self.model.dependence_terms]
        return [terms.formula for terms in parts if terms is not None]

    def start(self, params: Floats) -> Floats:
        """Return the standardized coefficients."""
        return np.asarray(np.linalg.solve(self.basis, params))

    def _model_at(self, values: Values, candidate: int) -> MarginalizedData:
        model, sample = self.model, self.model.sample
        subjects = np.zeros(len(sample.index), dtype=np.intp)
        subjects[sample.rows] = sample.subjects
        columns = {n: self.decoders[n](own[candidate, subjects]) for n, own in values.items()}
        return model.with_covariates(model.frame.assign(**columns))

    def completed(self, values: Values) -> MarginalizedData:
        """Return the model with its terms rebuilt."""
        return self._model_at(values, 0)

    def prepare(self, values: Values) -> Distinct:
        """Return the distinct series among every subject's candidates."""
        count = len(next(iter(values.values())))
        each = [self._model_at(values, candidate).regressors for candidate in range(count)]
        mean, transition, latent = (
            np.hstack([basis.T @ own.matrices[part].T for own in each]).T
            for part, basis in enumerate(self._bases)
        )
        offset, visits = np.tile(each[0].offset, count), np.tile(each[0].visits, count)
        response = np.tile(self.model.likelihood.response, count)
        stacked = Likelihood(response, Regressors(mean, transition, latent, offset, visits))
        index, keys = pd.factorize(_fingerprints(stacked))
        first = np.zeros(len(visits), dtype=bool)
        first[group_representatives(index, len(keys))] = True
        return Distinct(_among(stacked, first), index.reshape(count, -1))

    def loglike(self, candidates: Distinct, params: Floats) -> Floats:
        """Return each candidate's log-likelihood."""
        at = candidates.likelihood.evaluate(params, self._grid)
        return at.contributions.loglike[candidates.index]

    def derivatives(self, candidates: Distinct, params: Floats) -> Derivatives:
        """Return each candidate's log-likelihood with its derivatives."""
        own, index = candidates.likelihood, candidates.index
        at = own.evaluate(params, self._grid)
        scores = own.subject_scores(at.derivatives).T

        def information(weights: Floats) -> Floats:
            totals = group_sums(index.ravel(), weights.ravel(), len(own.weights))
            weighted = Likelihood(own.response, own.regressors, totals)
            weighted.series = own.series
            return weighted.information(replace(at, score=scores @ totals))

        parts = dense_parts(scores.take(index, axis=1))
        return Derivatives(at.contributions.loglike[index], parts, information)

    def refit(self, draw: Draw, cov_type: str) -> Refit:
        """Fit each distinct series once, weighted by the number of subjects who have it."""
        if draw.chosen is None:
            candidates = self.prepare(draw.values)
            index = candidates.index
        else:
            candidates = draw.candidates
            index = np.take_along_axis(candidates.index, draw.chosen, 0)
        counts = np.bincount(index[0], minlength=len(candidates.likelihood.weights))
        likelihood = _among(candidates.likelihood, counts > 0, counts)
        found = estimate(likelihood, draw.params, level=self.model.grid_level)
        if found.diverging.sum() > 1:  # centring may have spread a separation to the intercept
            return super().refit(draw, cov_type)
        covariance = found.covariance
        if cov_type == "robust":
            covariance = (found.influence.T * likelihood.weights) @ found.influence
        return Refit(
            self.basis @ found.params,
            self.basis @ covariance @ self.basis.T,
            found.diverging | found.unidentified,
            found.converged,
        )

    def perturb(self, params: Floats, deviation: Floats) -> Floats:
        """Return a draw in which sigma has not run away."""
        drawn, latent = params + deviation, self.model.regressors.parts[2]
        drawn[latent] = params[latent] + np.clip(deviation[latent], -_LARGEST_RISE, _LARGEST_RISE)
        return drawn


def _fingerprints(likelihood: Likelihood) -> NDArray[np.complex128]:
    """Return two arbitrary projections of each series, which only equal series have in common."""
    regressors = likelihood.regressors
    starts = np.cumsum(regressors.visits) - regressors.visits
    places = np.arange(len(regressors.offset)) - np.repeat(starts, regressors.visits)
    arbitrary = np.random.default_rng(0)
    rows = np.ones((2, len(places)))
    for matrix in (*regressors.matrices, regressors.offset[:, None], likelihood.response[:, None]):
        rows += arbitrary.random((2, matrix.shape[1])) @ matrix.T
    rows *= arbitrary.random((2, regressors.visits.max())).take(places, axis=1)
    real, imaginary = np.add.reduceat(rows, starts, axis=1)
    return np.asarray(real + 1j * imaginary)


def _among(likelihood: Likelihood, kept: Bools, counts: Ints | None = None) -> Likelihood:
    """Return the likelihood of some series, each of which stands for ``counts`` subjects."""
    own = likelihood.regressors
    rows = np.flatnonzero(np.repeat(kept, own.visits))
    mean, transition, latent = (matrix.T.take(rows, axis=1).T for matrix in own.matrices)
    regressors = Regressors(mean, transition, latent, own.offset[rows], own.visits[kept])
    weights = None if counts is None else counts[kept].astype(np.float64)
    return Likelihood(likelihood.response[rows], regressors, weights)
