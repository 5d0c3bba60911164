"""The marginalized model's likelihood at candidate covariates, for imputation."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from twophase._inputs.formula import Formula
from twophase._numerics.arrays import Floats
from twophase._numerics.candidates import Derivatives, dense_parts
from twophase._numerics.marginalized.likelihood import Likelihood
from twophase._numerics.quadrature import Quadrature
from twophase.models.candidates import (
    CandidateLikelihood,
    Decoders,
    Values,
    columns_without,
    standard_basis,
)

_LARGEST_RISE = 1.0  # of log sigma in a draw: near sigma = 0 its normal approximation is useless


class MarginalizedCandidates(CandidateLikelihood):
    """Each subject's log P(responses), with a likelihood of the whole cohort for each candidate."""

    def __init__(self, model: Any, decoders: Decoders) -> None:
        super().__init__(model, decoders)
        self._bases = [standard_basis(matrix) for matrix in model.regressors.matrices]
        self.basis = block_diag(*self._bases)
        self.order = np.arange(len(self.basis))
        self._grid = Quadrature(model.grid_level - 1)
        self.response, self.degrees = self.subject_means(model.endog), model.sample.count
        self.covariates = {}
        matrices = model.exog, model.exog_transition, model.exog_latent
        for terms, matrix in zip([model.terms, *model.dependence_terms], matrices, strict=True):
            for place in () if terms is None else columns_without(terms, decoders):
                self.covariates.setdefault(terms.names[place], self.subject_means(matrix[:, place]))
        if model.offset is not None:
            self.covariates["the offset"] = self.subject_means(model.offset)

    @property
    def formulas(self) -> list[Formula]:
        """The formulas of the mean and of the dependence."""
        parts = [self.model.terms, *self.model.dependence_terms]
        return [terms.formula for terms in parts if terms is not None]

    def start(self, params: Floats) -> Floats:
        """Return the standardized coefficients."""
        return np.asarray(np.linalg.solve(self.basis, params))

    def _model_at(self, values: Values, candidate: int) -> Any:
        model, sample = self.model, self.model.sample
        subjects = np.zeros(len(sample.index), dtype=np.intp)
        subjects[sample.rows] = sample.subjects
        columns = {n: self.decoders[n](own[candidate, subjects]) for n, own in values.items()}
        return model.with_covariates(model.frame.assign(**columns))

    def completed(self, values: Values) -> Any:
        """Return the model with its terms rebuilt."""
        return self._model_at(values, 0)

    def prepare(self, values: Values) -> list[Likelihood]:
        """Return the cohort's likelihood at each candidate."""
        likelihoods = []
        for candidate in range(len(next(iter(values.values())))):
            own = self._model_at(values, candidate).regressors
            mean, transition, latent = (
                (basis.T @ matrix.T).T
                for basis, matrix in zip(self._bases, own.matrices, strict=True)
            )
            standard = replace(own, mean=mean, transition=transition, latent=latent)
            likelihoods.append(Likelihood(self.model.likelihood.response, standard))
        return likelihoods

    def loglike(self, candidates: list[Likelihood], params: Floats) -> Floats:
        """Return each candidate's log-likelihood."""
        return np.array([c.evaluate(params, self._grid).contributions.loglike for c in candidates])

    def derivatives(self, candidates: list[Likelihood], params: Floats) -> Derivatives:
        """Return each candidate's log-likelihood with its derivatives."""
        points = [(own, own.evaluate(params, self._grid)) for own in candidates]
        scores = np.stack([own.subject_scores(at.derivatives).T for own, at in points], axis=1)

        def information(weights: Floats) -> Floats:
            matrix = np.zeros((len(params), len(params)))
            for number, (own, at) in enumerate(points):
                weighted = Likelihood(own.response, own.regressors, weights[number])
                weighted.series = own.series
                point = replace(at, score=scores[:, number] @ weights[number])
                matrix += weighted.information(point)
            return matrix

        loglike = np.array([at.contributions.loglike for _, at in points])
        return Derivatives(loglike, dense_parts(scores), information)

    def perturb(self, params: Floats, deviation: Floats) -> Floats:
        """Return a draw in which sigma has not run away."""
        drawn, latent = params + deviation, self.model.regressors.parts[2]
        drawn[latent] = params[latent] + np.clip(deviation[latent], -_LARGEST_RISE, _LARGEST_RISE)
        return drawn
