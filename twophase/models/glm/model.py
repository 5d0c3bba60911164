"""Generalized linear models: their data, their weights and their fit."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self

import pandas as pd
from numpy.typing import ArrayLike
from statsmodels.genmod import families

from twophase._inputs.columns import Column
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.terms import Covariates, Terms
from twophase._numerics.arrays import Bools, Floats
from twophase._support.messages import check_choice, counted
from twophase.designs.base import Design
from twophase.designs.population import population_of
from twophase.designs.sample import Sample, allows_several_rows
from twophase.models.arrays import ArrayInput
from twophase.models.glm.data import GLMData
from twophase.models.glm.family import GLMFamily
from twophase.models.glm.outcome_likelihood import GLMOutcomeLikelihood
from twophase.models.glm.results import GLMResults
from twophase.models.glm.solution import GLMSolution
from twophase.protocols.estimator import MAXITER, Replicate
from twophase.protocols.outcome_likelihood import Decoders

ESTIMATORS = {
    "weighted": "weighted, with small-sample corrections",
    "ipw": "inverse probability weighting",
    "offset": "logistic, offset by the sampling fractions",
}


class GLM(GLMData, tag="GLM"):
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
        if not (sample.one_row_each or allows_several_rows(design, id)):
            raise ValueError(
                f"id has {counted(len(sample.rows) - len(sample.present), 'repeated value')}, and "
                "the design has one row a subject. Remove rows that a merge has doubled."
            )
        kind = GLMFamily.read(family)
        self._set_up(
            kind.read_outcome(outcome),
            given.covariates(),
            sample,
            kind,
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
        several_rows = allows_several_rows(design, id)
        sample = Sample.select(data, design, id=id, subset=subset, several_rows=several_rows)
        sample, rows = sample.complete_rows(data, formula)
        outcome = formula.response(rows)
        terms, covariates = Terms.learn(formula, rows)
        model = cls.__new__(cls)
        model._set_up(
            kind.read_outcome(outcome),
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

    @classmethod
    def of_sample(
        cls, sample: Sample, y: Floats, covariates: Covariates, family: str, estimator: str = "ipw"
    ) -> Self:
        """Make the model of rows that have been read already, as a step in another analysis."""
        model, names = cls.__new__(cls), [f"x{j}" for j in range(covariates.exog.shape[1])]
        kind = GLMFamily.read(family)
        model._set_up(y, covariates, sample, kind, estimator, outcome="y", names=names)
        return model

    def _set_up(
        self,
        response: Floats,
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
        self._attach(response, covariates.exog, sample, **labels)
        self.likelihood  # noqa: B018 (refuses a design that the estimator cannot use)
        sample.require_valid_weights(estimator, self.endog, covariates)

    def fit_constrained(self, constraints: Any) -> None:
        """Refuse: write a constraint into the formula instead."""
        raise ValueError(
            "fit_constrained is not available. Fix a coefficient with offset(2 * x), make two equal "
            "with I(x + z), or test a constraint with wald_test."
        )

    def solve(self, start: Floats | None = None, maxiter: int = MAXITER) -> GLMSolution:
        """Find the estimates."""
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

    def solution_at(self, params: Floats) -> GLMSolution:
        """Describe the model at known estimates."""
        return GLMSolution(self, params, self._at(params)[0])

    def refit(self, replicate: Replicate, start: Floats | None) -> tuple[Floats, Bools]:
        """Return the estimates under other weights, and which of them were not found."""
        standardized = self.standardized
        weights = replicate.weights[self.sample.subjects] * self.emphasis / standardized.dispersion
        maximum = standardized.maximize(replace(self.likelihood, weights=weights), start)
        failed = standardized.diverging(maximum)
        return standardized.to_params @ maximum.params, failed | (not maximum.converged)

    def _default_cov_type(self) -> str:
        return "robust" if self.clustered and self.is_likelihood else super()._default_cov_type()

    def outcome_likelihood(
        self, decoders: Decoders, to_impute: bool = True
    ) -> GLMOutcomeLikelihood:
        """Return the whole cohort's likelihood, as a function of some columns."""
        return GLMOutcomeLikelihood(self, decoders)

    def _facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"Family": self.kind.description}
        if self.kind.name == "Binomial":
            facts["Events"] = int(self.endog.sum())
        if self.design is not None:
            facts["Estimator"] = ESTIMATORS[self.estimator]
        return facts
