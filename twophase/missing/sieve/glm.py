"""Logistic and linear regression by sieve maximum likelihood."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from statsmodels.genmod import families

from twophase._inputs.columns import Column, Columns
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.rows import Rows
from twophase._numerics.candidate_scores import normalize
from twophase._numerics.sieve.fit import SieveFit
from twophase._numerics.sieve.outcomes import Linear, Logistic
from twophase._numerics.small_sample import TINY
from twophase._support.messages import check_choice
from twophase._support.warnings import SieveWarning
from twophase.designs.base import Design
from twophase.diagnostics.findings import Finding
from twophase.missing.conditioning import Observed
from twophase.missing.linear_errors import check_errors, unless_refused
from twophase.missing.sieve.arrays import read_arrays
from twophase.missing.sieve.base import SieveModel, SieveSolution, WeightedModel
from twophase.missing.sieve.checks import MISFIT
from twophase.missing.sieve.results import SieveResults
from twophase.models.glm.family import GLMFamily
from twophase.models.glm.model import GLM
from twophase.models.glm.results import GLMResults

_POINTS, _SUBJECTS = 64, 5000  # enough to see the errors' shape


class SieveGLMResults(SieveResults, tag="sieve GLM fit"):
    """A logistic or linear model fitted by sieve maximum likelihood.

    Attributes
    ----------
    scale : float
        The residual variance of a linear model, by maximum likelihood; 1 for a logistic one.
    """

    get_prediction = GLMResults.get_prediction

    model: SieveGLM

    def __init__(self, model: SieveGLM, solution: SieveSolution, *arguments: Any) -> None:
        # A curve that the model lacks skews the errors too, and is then the cause to name.
        lacks_term = any(own.check == MISFIT and own.is_concern for own in solution.findings)
        if model.kind.has_scale and solution.converged and not lacks_term:
            solution.findings.append(own := unless_refused(_check_errors(solution.fit)))
            solution.notes += own.report(SieveWarning)
        super().__init__(model, solution, *arguments)
        self.scale = solution.fit.sigma**2
        self._restored()
        if model.kind.has_scale:
            self.notes.append(
                f"Residuals are assumed normal, with a constant variance estimated as {self.scale:.4g}. "
                "A weighted fit does not need that; where the design has weights, see "
                "compare_with_weighted()."
            )

    def _own_checks(self) -> tuple[list[Finding], list[pd.DataFrame]]:
        findings, tables = super()._own_checks()
        # A reopened fit lacks this check, and must list it in the same place.
        findings = [own for own in findings if own.check != "errors"]
        if self.model.kind.has_scale and self.converged:
            findings.append(_check_errors(self.solution.fit))
        return findings, tables

    @property
    def ratio_name(self) -> str | None:  # type: ignore[override]
        """What the exponential of a coefficient is, if it is anything."""
        return self.model.kind.ratio_name

    def predict(self, exog: Any = None, which: str = "mean") -> pd.Series:
        """Return the ``"mean"`` or the ``"linear"`` predictor; NaN for an unmeasured subject."""
        check_choice("which", which, ("mean", "linear"))
        eta = super().predict(exog)
        return (
            eta if which == "linear" else pd.Series(self.model.kind.mean(eta.to_numpy()), eta.index)
        )


class SieveGLM(SieveModel, tag="sieve GLM"):
    """Logistic or linear regression on a whole cohort, with some covariates measured on a sample.

    The method is ``SieveCoxPH``'s. Most users want ``from_formula``.

    Parameters
    ----------
    endog, offset, id : array_like
        As for ``GLM``, with a row for every subject of the cohort.
    exog : array_like
        The covariates, with any constant, and NaN where they were not measured.
    family : statsmodels family or str
        Binomial with the logit link, or Gaussian (the default) with the identity link.
    expensive, sieve, design
        As for ``SieveCoxPH``.
    """

    title = "Regression by sieve maximum likelihood"
    _results_class = SieveGLMResults
    kind: GLMFamily

    def __init__(
        self,
        endog: ArrayLike,
        exog: ArrayLike,
        family: Any = None,
        *,
        expensive: Any,
        sieve: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        design: Design | None = None,
        id: ArrayLike | None = None,
    ) -> None:
        self.kind = _read_family(family)
        given, vectors, labels = read_arrays(
            endog, exog, expensive, sieve, design, offset=offset, id=id
        )
        observed = Observed(self.kind.read_outcome(vectors["endog"]), None)
        self._set_up(given, observed, [labels["outcome"]], **labels)

    @classmethod
    def from_formula(
        cls,
        formula: str | Formula,
        data: pd.DataFrame,
        design: Design | None = None,
        *,
        expensive: str | list[str],
        family: Any = None,
        sieve: str | None = None,
        auxiliary: Columns | None = None,
        independent: str | list[str] | None = None,
        subset: Column | None = None,
    ) -> Self:
        """Make the model from a formula and the whole cohort.

        Parameters
        ----------
        formula : str
            As for ``GLM``. Expensive covariates may be in transforms and in interactions.
        family : statsmodels family or str
            Binomial with the logit link, or Gaussian (the default) with the identity link.
        data, design, expensive, sieve, auxiliary, independent, subset
            As for ``SieveCoxPH.from_formula``.
        """
        kind = _read_family(family)

        def read_outcome(model: Self, formula: Formula, rows: Rows) -> Observed:
            model.kind = kind
            return Observed(kind.read_outcome(formula.response(rows)), None)

        return cls._from_formula(
            formula,
            data,
            design,
            read_outcome,
            expensive=expensive,
            family=kind,
            sieve=sieve,
            auxiliary=auxiliary,
            independent=independent,
            subset=subset,
        )

    @property
    def family(self) -> families.Family:
        """The family, as statsmodels has it."""
        return self.kind.family

    def _outcome(self) -> Linear | Logistic:
        if self.kind.name == "Binomial":
            return Logistic(self.endog)
        if len(np.unique(self.endog)) <= 2:
            raise ValueError(
                f"{self.outcome!r} has two values, and the Gaussian family takes its residuals to "
                "be normal. Pass family='binomial'."
            )
        return Linear(self.endog)

    def _weighted(self) -> WeightedModel:
        return WeightedModel(
            partial(GLM.from_formula, family=self.kind), {"_y": self.endog}, "_y ~ 0"
        )

    def _facts(self) -> dict[str, Any]:
        return {"Family": self.kind.description} | super()._facts()


def _check_errors(fit: SieveFit) -> Finding:
    """Judge the errors that each subject may have, given the outcome and the cheap data."""
    likelihood = fit.sieve.likelihood
    state = likelihood.state(fit.maximum.params)
    point, counts = likelihood.problem.point, likelihood.pooled_masses(state)
    subjects = np.arange(0, len(point), -(-len(point) // _SUBJECTS))
    groups = np.array_split(np.arange(len(counts)), min(_POINTS, len(counts)))
    points = np.array([own[len(own) // 2] for own in groups])
    density, logs = likelihood.integrand(state, subjects, points)
    weights = normalize(logs + np.log([counts[own].sum() + TINY for own in groups])[:, None])[0]
    residuals, measured = (weights * density.score).sum(axis=0), point[subjects] >= 0
    return check_errors(
        residuals, measured, lambda: (density.score.ravel(), weights.ravel()), uses_unmeasured=True
    )


def _read_family(family: Any) -> GLMFamily:
    kind = GLMFamily.read(family)
    if (kind.name, kind.link) not in (("Binomial", "Logit"), ("Gaussian", "Identity")):
        raise ValueError(
            f"SieveGLM fits logistic and linear models, not the family {kind.description}. Use GLM "
            "with weights, or MultipleImputation."
        )
    return kind
