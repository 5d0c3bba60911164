"""Results that are pooled by Rubin's rules, wherever the completed data sets came from."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from twophase._numerics.arrays import Bools, Ints
from twophase.missing.pooling.rubin import Pooled
from twophase.models.base import Model
from twophase.models.glm.prediction import Prediction
from twophase.models.profiles import Profiles
from twophase.models.results import NotValidError, Results
from twophase.protocols.estimator import Solution
from twophase.protocols.risk_model import OutcomeKind


class RubinResults(Results):
    """Tests and intervals use the t and F distributions, with each hypothesis's own degrees of freedom."""

    has_influence = False

    def __init__(
        self, model: Model, solution: Solution, pooled: Pooled, analysis: Results | None
    ) -> None:
        """``analysis`` is the model's own kind of results, with the pooled estimates and no data."""
        super().__init__(
            model, solution, pooled.total, analysis.cov_type if analysis else "nonrobust"
        )
        self.pooled, self.analysis = pooled, analysis
        self.imputations = len(pooled.estimates)
        self.use_t, self.df_resid = True, int(pooled.degrees)

    @property
    def ratio_name(self) -> str | None:  # type: ignore[override]
        """What the exponential of a coefficient is, if it is anything."""
        return None if self.analysis is None else self.analysis.ratio_name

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

    def _require_likelihood(self, what: str) -> None:
        raise NotValidError(
            f"{what} is not valid for pooled estimates. Compare models with wald_test or "
            "wald_test_terms."
        )

    @property
    def influence(self) -> pd.DataFrame:
        """Not available: imputed subjects are not independent of the measured ones."""
        raise NotValidError(
            "Pooled estimates have no influence values; each completed fit has its own."
        )

    @property
    def term_positions(self) -> dict[str, list[int]]:
        """The positions in ``params`` of each term's coefficients."""
        return super().term_positions if self.analysis is None else self.analysis.term_positions

    def _variance_name(self) -> str:
        own = "the fits' own variances" if self.analysis is None else self.analysis._variance_name()
        return f"Rubin's rules on {self.imputations:,} imputations; {own}"

    def imputation_frame(self) -> pd.DataFrame:
        """Return each term's degrees of freedom, missing information and Monte Carlo error."""
        return pd.concat([self.df, self.fmi, self.mcse], axis=1)

    def _summary_tables(self, alpha: float) -> list[pd.DataFrame]:
        labels = ["df", "missing information", "Monte Carlo error"]
        return [self.summary_frame(alpha), self.imputation_frame().set_axis(labels, axis=1)]

    def _predictor(self) -> Results:
        """Return what makes the predictions."""
        assert self.analysis is not None
        return self.analysis

    def profiles(
        self, newdata: Any, *, extrapolate: bool = False, among: Ints | None = None
    ) -> Profiles:
        """Read rows to predict for, as the analysis model does."""
        return self._predictor().profiles(newdata, extrapolate=extrapolate, among=among)

    @property
    def outcome_kind(self) -> OutcomeKind | None:
        """What the analysis model gives a subject's risk of."""
        return None if self.analysis is None else self.analysis.outcome_kind

    def _or_measured(self, exog: Any) -> Any:
        raise NotImplementedError

    def predict(self, exog: Any = None, **options: Any) -> pd.Series:
        """Predict as the analysis model does, at the pooled estimates.

        After ``MultipleImputation`` the default ``exog`` is the data, in which a subject with a gap
        gives NaN.
        """
        return self._predictor().predict(self._or_measured(exog), **options)

    def get_prediction(self, exog: Any = None, **options: Any) -> Prediction:
        """Return predictions with normal intervals from the pooled covariance."""
        return self._predictor().get_prediction(self._or_measured(exog), **options)


def at_pooled(example: Results, pooled: Pooled, withheld: Bools) -> Results:
    """Return one completed data set's results without its data, and with the pooled estimates."""
    example._fields()  # so that the copy does not have to fit again
    own = example._replace()
    own.remove_data()
    return own._replace(
        params=pooled.estimates.mean(axis=0),
        covariance=pooled.total,
        withheld=withheld,
        degrees=None,
        _use_t=False,
    )
