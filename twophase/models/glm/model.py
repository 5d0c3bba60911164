"""Generalized linear models: their data, their weights and their fit."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import gammaln
from statsmodels.genmod import families

from twophase._inputs.columns import Column
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.terms import Covariates, Terms
from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.glm import (
    QuasiLikelihood,
    QuasiLikelihoodAt,
    is_linear,
    is_log_linear,
    is_logistic,
)
from twophase._support.messages import check_choice, counted
from twophase.designs.base import Design, Replicate
from twophase.designs.population import population_of
from twophase.designs.sample import Sample
from twophase.models.arrays import ArrayInput
from twophase.models.base import Model
from twophase.models.glm.family import GLMFamily
from twophase.models.glm.outcome_likelihood import GLMOutcomeLikelihood
from twophase.models.glm.results import GLMResults
from twophase.models.glm.solution import GLMSolution
from twophase.models.glm.standardized import Standardized
from twophase.models.labels import read_params

ESTIMATORS = {
    "weighted": "weighted, with small-sample corrections",
    "ipw": "inverse probability weighting",
    "offset": "logistic, offset by the sampling fractions",
}


class GLM(Model, tag="GLM"):
    """A generalized linear model, for a full cohort or a two-phase sample.

    The mean of a row's outcome is ``link.inverse(x @ params + offset)``. Most users want
    ``from_formula``.

    Parameters
    ----------
    endog : array_like
        The outcome.
    exog : array_like
        The covariates. As in statsmodels, no constant is added.
    offset : array_like, optional
        Added to the linear predictor, such as the log of person-time.
    family, design, estimator, id
        As in ``from_formula``. Rows are matched to the design by ``id``, or else by index. Plain
        arrays must follow the rows of the design's data, or its sampled rows.
    """

    title = "Generalized linear model"
    _results_class = GLMResults
    _data_names = ("offset",)
    kind: GLMFamily

    def __init__(
        self,
        endog: ArrayLike,
        exog: ArrayLike,
        family: families.Family | str | None = None,
        *,
        offset: ArrayLike | None = None,
        design: Design | None = None,
        estimator: str = "weighted",
        id: ArrayLike | None = None,
    ) -> None:
        given = ArrayInput(endog, exog, design, id, offset=offset)
        sample, outcome = given.sample, given.columns["endog"]
        if not (sample.one_row_each or _allows_several_rows(design, id)):
            raise ValueError(
                f"id has {counted(len(sample.rows) - len(sample.present), 'repeated value')}, and "
                "the design has one row a subject. Remove rows that a merge has doubled."
            )
        self._set_up(
            outcome,
            given.covariates(),
            sample,
            GLMFamily.read(family),
            estimator,
            outcome=str(outcome.name),
            names=given.names,
            labelled=given.labelled,
        )

    @classmethod
    def from_formula(
        cls,
        formula: str | Formula,
        data: pd.DataFrame,
        design: Design | None = None,
        *,
        family: families.Family | str | None = None,
        estimator: str = "weighted",
        id: Column | None = None,
        subset: Column | None = None,
    ) -> Self:
        """Make the model from a formula and a frame.

        Parameters
        ----------
        formula : str
            ``"y ~ ..."``. The right-hand side may have ``offset(x)``.
        data : DataFrame
            The cohort, or its sampled rows. Unsampled rows may be empty. A subject may have
            several rows only if the design was declared on several, or with ``id`` and no design.
        design : design, optional
            How the measured subjects were chosen. None means that everyone was measured.
        family : statsmodels family or {"gaussian", "binomial", "poisson", "gamma"}
            The default is the Gaussian. A binomial outcome is an indicator.
        estimator : {"weighted", "ipw", "offset"}
            ``"weighted"`` works under any design that has weights, and is corrected for small
            samples. ``"ipw"`` is the textbook weighted fit, as R's survey gives it. ``"offset"`` is
            for logistic models of the outcome that the sample was drawn on. It is more efficient,
            and relies on the model being right within every sampling stratum. Its coefficients and
            risks are the cohort's, those of the matched variables included.
        id : str or Series, optional
            The subject of each row, where subjects have several. The default is the design's.
        subset : str or Series, optional
            An indicator of the rows to analyse. The variance still follows the whole design.
        """
        formula = Formula.read(formula, data).about(population_of(data, design, id))
        kind = GLMFamily.read(family)
        several_rows = _allows_several_rows(design, id)
        sample = Sample.select(data, design, id=id, subset=subset, several_rows=several_rows)
        sample, rows = sample.complete_rows(data, formula)
        outcome = formula.response(rows)
        terms, covariates = Terms.learn(formula, rows)
        model = cls.__new__(cls)
        model._set_up(
            outcome,
            covariates,
            sample,
            kind,
            estimator,
            outcome=formula.outcome,
            names=terms.names,
            terms=terms,
            frame=data,
            options={"family": kind, "estimator": estimator, "id": id, "subset": subset},
        )
        return model

    def _set_up(
        self,
        response: pd.Series,
        covariates: Covariates,
        sample: Sample,
        kind: GLMFamily,
        estimator: str,
        **labels: Any,
    ) -> None:
        check_choice("estimator", estimator, ESTIMATORS)
        if not labels["names"]:
            raise ValueError("The model has no terms; it needs an intercept at least.")
        self.kind, self.estimator = kind, estimator
        self.offset, self.has_offset = covariates.offset, covariates.offset is not None
        self.clustered = not sample.one_row_each
        self._attach(kind.read_outcome(response), covariates.exog, sample, **labels)
        self.likelihood  # noqa: B018 (refuses a design that the estimator cannot use)
        sample.require_valid_weights(estimator, self.endog, covariates)

    @property
    def family(self) -> families.Family:
        """The family, as statsmodels has it."""
        return self.kind.family

    @cached_property
    def _fractions(self) -> Floats:
        """Each row's chance of being sampled as a control and as a case, n-by-2."""
        who, sample = "estimator='offset'", self.sample
        if not is_logistic(self.family):
            raise ValueError(
                f"{who} is for the binomial family with the logit link. Use estimator='weighted'."
            )
        if sample.design is None:
            raise ValueError(f"{who} needs a design, such as CaseControl; with none, leave it out.")
        if self.clustered:
            raise ValueError(f"{who} takes one row a subject. Use estimator='weighted'.")
        return sample.design.require_outcome_fractions(who, sample.subjects, self.endog == 1)

    @cached_property
    def emphasis(self) -> Floats | float:
        """What each row counts for in the cohort's estimating equation.

        The offset fit weights a row by its sampling fraction, which cancels its design weight.
        """
        if self.estimator != "offset":
            return 1.0
        return np.where(self.endog == 1, self._fractions[:, 1], self._fractions[:, 0])

    @cached_property
    def row_weights(self) -> Floats:
        """The number of the cohort's rows that each analysed row stands for."""
        return self.sample.weights[self.sample.subjects]

    @cached_property
    def standardized(self) -> Standardized:
        """The model on the scale that it is fitted on."""
        offset = self.offset
        if self.estimator == "offset":
            log_ratio = np.log(self._fractions[:, 1] / self._fractions[:, 0])
            offset = log_ratio if offset is None else offset + log_ratio
        weights = self.row_weights * self.emphasis
        return Standardized.build(self.kind, self.endog, self.exog, weights, offset)

    @property
    def likelihood(self) -> QuasiLikelihood:
        """The objective, in the standardized coefficients."""
        return self.standardized.likelihood

    def predict(
        self, params: ArrayLike, exog: ArrayLike | None = None, which: str = "mean"
    ) -> Floats:
        """Return the ``"mean"`` or ``"linear"`` predictor; only the fitted rows have an offset."""
        check_choice("which", which, ("mean", "linear"))
        eta = super().predict(params, exog)
        if exog is None and self.offset is not None:
            eta += self.offset
        return eta if which == "linear" else self.kind.mean(eta)

    def dispersion(self, eta: Floats, lost: int = 0) -> float:
        """Return Pearson's estimate of the dispersion, less ``lost`` degrees of freedom, or 1."""
        if not self.kind.has_scale:
            return 1.0
        mean, size = self.kind.mean(eta), len(eta)
        if size <= lost:
            raise ValueError(
                f"{counted(size, 'row')} cannot give {lost} coefficients and a variance."
            )
        squares = (self.endog - mean) ** 2 / self.family.variance(mean)
        return float(squares @ self.row_weights / self.row_weights.sum() * size / (size - lost))

    def _at(self, params: ArrayLike) -> tuple[QuasiLikelihoodAt, float]:
        """Return the objective, and what turns its derivatives into the log-likelihood's."""
        at = self.likelihood(self.standardized.from_params @ read_params(params, self.param_names))
        return at, self.standardized.dispersion / self._likelihood_scale(at.eta)

    def _likelihood_scale(self, eta: Floats) -> float:
        """Return the dispersion in the log-likelihood, as statsmodels chooses it."""
        return self.dispersion(eta, 0 if is_linear(self.family) else len(self.param_names))

    def loglike_at(self, at: QuasiLikelihoodAt) -> float:
        """Return the log-likelihood at a point of the objective."""
        if self.kind.name == "Binomial":
            return at.value
        if is_log_linear(self.family):
            some = np.flatnonzero((self.endog != 0) & (self.endog != 1))
            return at.value - float(gammaln(self.endog[some] + 1) @ self.row_weights[some])
        with np.errstate(all="ignore"):
            if is_linear(self.family):
                total = self.row_weights.sum()
                variance = -2 * at.value * self.standardized.dispersion / total
                return float(-total / 2 * (np.log(2 * np.pi * variance) + 1))
            rows = self.family.loglike_obs(
                self.endog, self.kind.mean(at.eta), scale=self._likelihood_scale(at.eta)
            )
        return float(np.sum(rows * self.row_weights))

    def loglike(self, params: ArrayLike) -> float:
        """Return the log-likelihood, weighted under a design; a dispersion is estimated."""
        return self.loglike_at(self._at(params)[0])

    def score(self, params: ArrayLike) -> Floats:
        """Return the gradient of ``loglike``, at a fixed dispersion."""
        return self.score_obs(params).sum(axis=0)

    def score_obs(self, params: ArrayLike) -> Floats:
        """Return each analysed row's weighted contribution to the score."""
        at, factor = self._at(params)
        return self.exog * (factor * at.row_scores * at.likelihood.weights)[:, None]

    def hessian(self, params: ArrayLike) -> Floats:
        """Return the Hessian of ``loglike``, at a fixed dispersion."""
        at, factor = self._at(params)
        change = self.standardized.from_params
        return -factor * change.T @ at.information @ change

    def fit_constrained(self, constraints: Any) -> None:
        """Refuse: write a constraint into the formula instead."""
        raise ValueError(
            "fit_constrained is not available. Fix a coefficient with offset(2 * x), make two equal "
            "with I(x + z), or test a constraint with wald_test."
        )

    def _maximize(self, start: Floats | None, maxiter: int) -> GLMSolution:
        standardized = self.standardized
        information = standardized.null_information
        self._refuse_collinear(information, information.diagonal().max(), "constant")
        maximum = standardized.maximize(self.likelihood, start, maxiter)
        solution = GLMSolution(self, standardized.to_params @ maximum.params, maximum.at)
        solution.found_by(maximum).diverging = standardized.diverging(maximum)
        solution.notes += self._assumptions()
        if self.is_corrected:
            solution.correct()
        return solution

    def _assumptions(self) -> list[str]:
        if self.estimator != "offset" or self.design is None or not self.design.selected_on:
            return []
        known = self.param_names if self.terms is None else self.terms.formula.columns
        outside = [
            name for name in self.design.selected_on if name not in known and name != self.outcome
        ]
        if not outside:
            return []
        return [
            f"Sampling depended on {', '.join(outside)}, which the offset fit assumes to be "
            "independent of the outcome given the model's terms. Weighting does not assume this."
        ]

    def _solution_at(self, params: Floats) -> GLMSolution:
        return GLMSolution(self, params, self._at(params)[0])

    def _refit(self, replicate: Replicate, start: Floats) -> tuple[Floats, Bools]:
        standardized = self.standardized
        weights = replicate.weights[self.sample.subjects] * self.emphasis / standardized.dispersion
        maximum = standardized.maximize(replace(self.likelihood, weights=weights), start)
        failed = standardized.diverging(maximum)
        return standardized.to_params @ maximum.params, failed | (not maximum.converged)

    def _default_cov_type(self) -> str:
        return "robust" if self.clustered and self.is_likelihood else super()._default_cov_type()

    def _candidates(self, decoders: Any) -> GLMOutcomeLikelihood:
        return GLMOutcomeLikelihood(self, decoders)

    def _facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"Family": self.kind.description}
        if self.kind.name == "Binomial":
            facts["Events"] = int(self.endog.sum())
        if self.design is not None:
            facts["Estimator"] = ESTIMATORS[self.estimator]
        return facts


def _allows_several_rows(design: Any, id: Any) -> bool:
    """Say whether a subject's repeated rows are meant, and are not the work of a bad merge."""
    return not design.subjects.one_row_each if isinstance(design, Design) else id is not None
