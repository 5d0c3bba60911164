"""Results pooled over the imputations."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, cast

import numpy as np
import pandas as pd

from twophase._inputs.formulas.terms import Covariates
from twophase._inputs.rows import Rows
from twophase._numerics.arrays import Floats
from twophase._numerics.intervals import Intervals
from twophase._support.messages import check_count
from twophase.diagnostics.findings import Finding
from twophase.missing.imputation.data import ImputationData
from twophase.missing.pooling import Pooled
from twophase.models.cox.solution import CoxSolution
from twophase.models.glm.prediction import Prediction
from twophase.models.results import NotValidError, Results
from twophase.models.survival.baseline import Baseline
from twophase.models.survival.request import RiskRequest
from twophase.models.survival.results import SurvivalResults
from twophase.models.wrapper import ResultsWrapper
from twophase.protocols.estimator import Solution

MAX_COMPLETED_CELLS = 200_000_000


class PooledResults(Results, tag="pooled fit"):
    """The estimates of ``MultipleImputation``, pooled by Rubin's rules.

    Tests and intervals use the t and F distributions, with each hypothesis's own degrees of freedom.

    Attributes
    ----------
    imputations : int
        Their number.
    """

    model: ImputationData
    has_influence = False

    def __init__(
        self,
        model: ImputationData,
        solution: Solution,
        pooled: Pooled,
        analysis: Results,
        imputed: dict[str, Floats],
    ) -> None:
        """``analysis`` is the model's own kind of results, with the pooled estimates and no data."""
        super().__init__(model, solution, pooled.total, analysis.cov_type)
        self.pooled, self.analysis, self.imputed = pooled, analysis, imputed
        self.imputations = len(pooled.estimates)
        self.use_t, self.df_resid = True, int(pooled.degrees)

    @property
    def ratio_name(self) -> str | None:  # type: ignore[override]
        """What the exponential of a coefficient is, if it is anything."""
        return self.analysis.ratio_name

    @cached_property
    def degrees(self) -> Pooled:  # type: ignore[override]
        """Gives each contrast its Barnard-Rubin degrees of freedom."""
        return self.pooled

    @property
    def fmi(self) -> pd.Series:
        """Each term's fraction of missing information."""
        return self._by_term(self.pooled.missing_information(), "fmi")

    @property
    def mcse(self) -> pd.Series:
        """Each estimate's Monte Carlo error: its standard deviation over other values of ``rng``."""
        return self._by_term(np.sqrt(self.pooled.between.diagonal() / self.imputations), "mcse")

    @property
    def estimates(self) -> pd.DataFrame:
        """The estimates from each completed data set."""
        numbers = pd.RangeIndex(self.imputations, name="imputation")
        return pd.DataFrame(self.pooled.estimates, numbers, self.model.param_names, copy=True)

    def fit_options(self, rng: np.random.Generator) -> dict[str, Any]:
        """Return what ``fit`` needs to give estimates like these from other rows."""
        return {"imputations": self.imputations, "rng": rng}

    def _values(self, number: int) -> dict[str, Floats]:
        self.model.sample  # noqa: B018 (refuses once the data is removed)
        return self.model.cohort.completed_values(self.imputed, number)

    def completed(self, number: int) -> pd.DataFrame:
        """Return the data with one imputation filled in, numbered from 0.

        Rows that were not analysed have no value of the imputed variables.
        """
        if check_count("number", number, 0) >= self.imputations:
            raise ValueError(
                f"The imputations are numbered 0 to {self.imputations - 1}; got {number}."
            )
        values = self._values(int(number))
        return self.model.cohort.fill(self.model.frame, values)

    def completed_long(self, name: str = "imputation") -> pd.DataFrame:
        """Return every completed data set, one below another, numbered in the column ``name``."""
        first = self.completed(0)
        if name in first.columns:
            raise ValueError(f"The data already has a column {name!r}; give another name=.")
        cells = (first.size + len(first)) * self.imputations
        if cells > MAX_COMPLETED_CELLS:
            raise ValueError(
                f"The completed data sets have {cells:,} cells; the limit is "
                f"{MAX_COMPLETED_CELLS:,}. Take them one at a time, with completed()."
            )
        return pd.concat(self.completed(n).assign(**{name: n}) for n in range(self.imputations))

    def fits(self) -> Iterator[ResultsWrapper]:
        """Yield the analysis model's own results on each completed data set, for diagnostics."""
        for number in range(self.imputations):
            values = self._values(number)
            model = self.model.likelihood.completed(values)
            model.frame = self.model.cohort.fill(self.model.frame, values)
            yield model.fit(self.pooled.estimates[number], cov_type=self.cov_type)

    def _require_likelihood(self, what: str) -> None:
        raise NotValidError(
            f"{what} is not valid for pooled estimates. Compare models with wald_test or "
            "wald_test_terms."
        )

    @property
    def influence(self) -> pd.DataFrame:
        """Not available: imputed subjects are not independent of the measured ones."""
        raise NotValidError(
            "Pooled estimates have no influence values; each of fits() has its own."
        )

    @property
    def term_positions(self) -> dict[str, list[int]]:
        """The positions in ``params`` of each term's coefficients."""
        return self.analysis.term_positions

    def _new_covariates(self, rows: Rows, extrapolate: bool) -> Covariates:
        return self.analysis._new_covariates(rows, extrapolate)

    def _or_measured(self, exog: Any) -> Any:
        if exog is not None:
            return exog
        self.model.sample  # noqa: B018 (refuses once the data is removed)
        cohort = self.model.cohort
        return cohort.fill(self.model.frame, {own.name: own.values for own in cohort.variables})

    def predict(self, exog: Any = None, **options: Any) -> pd.Series:
        """Predict as the analysis model does, at the pooled estimates.

        The default ``exog`` is the data, in which an unmeasured subject gives NaN.
        """
        return self.analysis.predict(self._or_measured(exog), **options)

    def get_prediction(self, exog: Any = None, **options: Any) -> Prediction:
        """Return predictions with normal intervals from the pooled covariance."""
        return self.analysis.get_prediction(self._or_measured(exog), **options)

    def _variance_name(self) -> str:
        return f"Rubin's rules on {self.imputations:,} imputations; {super()._variance_name()}"

    def _own_checks(self) -> tuple[list[Finding], list[pd.DataFrame]]:
        return self.model.findings(), [self.imputation_frame()]

    def imputation_frame(self) -> pd.DataFrame:
        """Return each term's degrees of freedom, missing information and Monte Carlo error."""
        return pd.concat([self.df, self.fmi, self.mcse], axis=1)

    def _summary_tables(self, alpha: float) -> list[pd.DataFrame]:
        labels = ["df", "missing information", "Monte Carlo error"]
        return [self.summary_frame(alpha), self.imputation_frame().set_axis(labels, axis=1)]

    def _drop_subjects(self) -> None:
        self.imputed = {}


class PooledCoxPHResults(PooledResults, SurvivalResults, tag="pooled Cox fit"):
    """Pooled results of a Cox model. Risks are pooled on the log cumulative hazard."""

    ratio_name = "hazard ratio"

    def get_prediction(self, exog: Any = None, **options: Any) -> NoReturn:
        """Refuse: a Cox model's predictions with intervals are risks."""
        raise NotValidError("For a Cox model, use absolute_risk.")

    @cached_property
    def _center(self) -> Floats:
        return self.analysis.baseline.center

    def _solutions(self) -> Iterator[CoxSolution]:
        self.model.sample  # noqa: B018 (refuses once the data is removed)
        for number, params in enumerate(self.pooled.estimates):
            model = self.model.likelihood.completed(self._values(number))
            yield cast(CoxSolution, model.solution_at(params))

    def _log_factor(self, solution: CoxSolution) -> float:
        """Return what moves one imputation's log hazard to the common centre, at a shift of 0."""
        return float(
            (self._center - solution.model.scaling.center) @ solution.params - solution.at.shift
        )

    def _fit_baseline(self) -> Baseline:
        total = np.zeros(len(self.analysis.baseline.jumps))
        for solution in self._solutions():
            at = solution.at
            total += np.log(at.sets.sum_events(at.jumps)) + self._log_factor(solution)
        log_jumps = total / self.imputations
        shift = -float(log_jumps.mean())
        return replace(self.analysis.baseline, jumps=np.exp(log_jumps + shift), shift=shift)

    def _window_moments(self, windows: Intervals) -> tuple[Floats, Floats]:
        count, estimates = self.imputations, self.pooled.estimates
        logs = np.empty((count, len(windows.first)))
        variance, covariance = np.zeros(logs.shape[1]), np.zeros((logs.shape[1], len(self.params)))
        for own, solution in zip(logs, self._solutions(), strict=True):
            within = solution.covariance(self.cov_type)
            of_hazard, with_params = solution.window_moments(windows, self.cov_type, within)
            move = self._center - solution.model.scaling.center
            variance += of_hazard + 2 * with_params @ move + move @ within @ move
            covariance += with_params + move @ within
            jumps = solution.at.sets.sum_events(solution.at.jumps)
            own[:] = np.log(windows.integrals(jumps, exact=windows.subtracts))
            own += self._log_factor(solution)
        logs -= logs.mean(axis=0)
        factor = (1 + 1 / count) / (count - 1)
        return (
            variance / count + factor * (logs**2).sum(axis=0),
            covariance / count + factor * logs.T @ (estimates - self.params),
        )

    def _risk_degrees(self, request: RiskRequest) -> Floats | float:
        return float(self.pooled.by_parameter.min())
