"""Results pooled over the imputations."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import pandas as pd

from twophase._numerics.arrays import Floats
from twophase._support.messages import check_count
from twophase.diagnostics.findings import Finding
from twophase.missing.imputation.convergence import Convergence
from twophase.missing.imputation.data import ImputationData
from twophase.missing.pooling.hazards import RubinHazards
from twophase.missing.pooling.results import RubinResults
from twophase.missing.pooling.rubin import Pooled
from twophase.models.results import Results
from twophase.models.survival.hazard_fit import HazardFit
from twophase.models.wrapper import ResultsWrapper
from twophase.protocols.estimator import Solution

MAX_COMPLETED_CELLS = 200_000_000


class PooledResults(RubinResults, tag="pooled fit"):
    """The estimates of ``MultipleImputation``, pooled by Rubin's rules.

    Tests and intervals use the t and F distributions, with each hypothesis's own degrees of freedom.

    Attributes
    ----------
    imputations : int
        Their number.
    convergence : Convergence
        How the chain of draws settled, with a plot. It is None in a fit of format version 1.
    """

    model: ImputationData
    convergence: Convergence | None

    def __init__(
        self,
        model: ImputationData,
        solution: Solution,
        pooled: Pooled,
        analysis: Results,
        imputed: dict[str, Floats],
        convergence: Convergence,
    ) -> None:
        super().__init__(model, solution, pooled, analysis)
        self.imputed, self.convergence = imputed, convergence

    def fit_options(self, rng: np.random.Generator) -> dict[str, Any]:
        """Return what ``fit`` needs to give estimates like these from other rows."""
        return {"imputations": self.imputations, "rng": rng}

    def _values(self, number: int) -> dict[str, Floats]:
        self.model.sample  # noqa: B018 (refuses once the data is removed)
        return self.model.cohort.completed_values(self.imputed, number)

    def completed_columns(self, number: int) -> dict[str, Any]:
        """Return the imputed columns of one completed data set."""
        return self.model.cohort.columns(self._values(number))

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
            model = self.model.completed(values)
            model.frame = self.model.cohort.fill(self.model.frame, values)
            yield model.fit(self.pooled.estimates[number], cov_type=self.cov_type)

    def _or_measured(self, exog: Any) -> Any:
        if exog is not None:
            return exog
        self.model.sample  # noqa: B018 (refuses once the data is removed)
        cohort = self.model.cohort
        return cohort.fill(self.model.frame, {own.name: own.values for own in cohort.variables})

    def _own_checks(self) -> tuple[list[Finding], list[pd.DataFrame]]:
        findings, tables = self.model.findings(), [self.imputation_frame()]
        if self.convergence is not None and len(self.convergence.burn_in):
            findings.append(self.convergence.finding)
            tables.append(self.convergence.to_frame())
        return findings, tables

    def _drop_subjects(self) -> None:
        self.imputed = {}


class PooledCoxPHResults(PooledResults, RubinHazards, tag="pooled Cox fit"):  # type: ignore[misc]
    """Pooled results of a model with a baseline. Risks are pooled on the log cumulative hazard."""

    def completed_fits(self) -> Iterator[HazardFit]:
        """Yield the fit to each completed data set."""
        for number, params in enumerate(self.pooled.estimates):
            model = self.model.completed(self._values(number))
            solution = model.solve(params) if model.is_corrected else model.solution_at(params)
            covariance = solution.covariance(self.cov_type)
            yield cast(HazardFit, model._results_class(model, solution, covariance, self.cov_type))
