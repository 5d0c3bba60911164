"""The marginalized model's likelihood at candidate covariates, for imputation."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.linalg import block_diag

from twophase._inputs.formulas.terms import Terms
from twophase._numerics.arrays import Bools, Floats, Ints, group_representatives, group_sums
from twophase._numerics.candidate_scores import Derivatives, dense_parts
from twophase._numerics.marginalized.estimation import estimate
from twophase._numerics.marginalized.likelihood import Likelihood, Regressors
from twophase._numerics.quadrature import Quadrature
from twophase.models.marginalized.data import MarginalizedData
from twophase.models.outcome_likelihood import columns_without, standard_basis
from twophase.protocols.outcome_likelihood import Decoders, OutcomeLikelihood, Refit

_LARGEST_RISE = 1.0  # of log sigma in a draw: near sigma = 0 its normal approximation is useless


@dataclass(frozen=True)
class Distinct:
    """Series of visits that all differ, and which of them each candidate is (J-by-n).

    With discrete covariates many subjects share theirs.
    """

    likelihood: Likelihood
    index: Ints


class MarginalizedOutcomeLikelihood(OutcomeLikelihood[MarginalizedData]):
    """Each subject's log P(responses)."""

    is_divisible = False

    def __init__(self, model: MarginalizedData, decoders: Decoders, to_impute: bool) -> None:
        super().__init__(model, decoders)
        self._bases = [standard_basis(matrix) for matrix in model.regressors.matrices]
        self.basis = block_diag(*self._bases)
        self._grid = Quadrature(model.grid_level - to_impute)
        self.response, self.degrees = model.sample.subject_means(model.endog), model.sample.count
        self.covariates, self._frame = {}, model.frame
        matrices = model.exog, model.exog_transition, model.exog_latent
        for terms, matrix in zip([model.terms, *model.dependence_terms], matrices, strict=True):
            for place in columns_without(terms, decoders) if terms else ():
                means = model.sample.subject_means(matrix[:, place])
                self.covariates.setdefault(cast(Terms, terms).names[place], means)
        if model.offset is not None:
            self.covariates["the offset"] = model.sample.subject_means(model.offset)

    @property
    def terms(self) -> list[Terms]:
        """The terms of the mean and of the dependence."""
        return [terms for terms in (self.model.terms, *self.model.dependence_terms) if terms]

    def is_cheap(self, name: str) -> Bools:
        """Flag the parameters that multiply nothing made of an imputed variable."""
        model, flags = self.model, np.ones(len(self.basis), dtype=bool)
        formulas = [model.terms, *model.dependence_terms]
        for terms, part in zip(formulas, model.regressors.parts, strict=True):
            if terms is not None:
                flags[part] = np.isin(range(len(terms.names)), columns_without(terms, [name]))
        return flags

    def start(self, params: Floats) -> Floats:
        """Return the standardized coefficients."""
        return np.asarray(np.linalg.solve(self.basis, params))

    def holding(self, name: str, values: Floats, subjects: Ints) -> Self:
        """Return a copy in which some subjects have other values of a variable."""
        sample, other = self.model.sample, copy(self)
        places = np.full(sample.count, -1)
        places[subjects] = np.arange(len(subjects))
        owners, column = places[sample.subjects], self._frame[name].array.copy()
        filled = np.broadcast_to(values, len(subjects))[owners[owners >= 0]]
        column[sample.rows[owners >= 0]] = self.decoders[name](filled)
        other._frame = self._frame.assign(**{name: column})
        return other

    def completed(self) -> MarginalizedData:
        """Return the model with its terms rebuilt."""
        return self.model.with_covariates(self._frame)

    def prepare(self, name: str, values: Floats, subjects: Ints) -> Distinct:
        """Return the distinct series among the subjects' candidates."""
        each = [self.holding(name, own, subjects).completed().regressors for own in values]
        return self._distinct(each, subjects)

    def _distinct(self, each: list[Regressors], subjects: Ints) -> Distinct:
        count = len(each)
        mean, transition, latent = (
            np.hstack([basis.T @ own.matrices[part].T for own in each]).T
            for part, basis in enumerate(self._bases)
        )
        offset, visits = np.tile(each[0].offset, count), np.tile(each[0].visits, count)
        response = np.tile(self.model.likelihood.response, count)
        stacked = Likelihood(response, Regressors(mean, transition, latent, offset, visits))
        wanted = np.sort((subjects + len(self.response) * np.arange(count)[:, None]).ravel())
        index, keys = pd.factorize(_fingerprints(stacked)[wanted])
        first = np.zeros(len(visits), dtype=bool)
        first[wanted[group_representatives(index, len(keys))]] = True
        places = np.argsort(np.argsort(subjects))
        return Distinct(_among(stacked, first), index.reshape(count, -1)[:, places])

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

    def refit(self, params: Floats, cov_type: str) -> Refit:
        """Fit each distinct series once, weighted by the number of subjects who have it."""
        series = self._distinct([self.completed().regressors], np.arange(len(self.response)))
        own, counts = series.likelihood, np.bincount(series.index[0]).astype(np.float64)
        likelihood = Likelihood(own.response, own.regressors, counts)
        found = estimate(likelihood, params, level=self.model.grid_level)
        if found.diverging.sum() > 1:  # centring may have spread a separation to the intercept
            return super().refit(params, cov_type)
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


def _among(likelihood: Likelihood, kept: Bools) -> Likelihood:
    """Return the likelihood of some series."""
    own = likelihood.regressors
    rows = np.flatnonzero(np.repeat(kept, own.visits))
    mean, transition, latent = (matrix.T.take(rows, axis=1).T for matrix in own.matrices)
    regressors = Regressors(mean, transition, latent, own.offset[rows], own.visits[kept])
    return Likelihood(likelihood.response[rows], regressors)
