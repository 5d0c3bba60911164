"""Predictions with their intervals, under the names that statsmodels gives them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from twophase._numerics.arrays import Floats
from twophase._numerics.degrees import critical_value
from twophase._support.messages import check_alpha
from twophase.models.glm.family import GLMFamily


@dataclass(frozen=True)
class Prediction:
    """Predicted means, or linear predictors where ``kind`` is None.

    Intervals are for the mean, not for a new outcome. They are made on the scale of the link, so a
    logistic model's stay between 0 and 1. ``df`` holds their degrees of freedom.
    """

    row_labels: pd.Index
    linear: Floats
    linear_se: Floats
    df: Floats
    kind: GLMFamily | None

    @property
    def predicted(self) -> Floats:
        """The predictions."""
        return self.linear if self.kind is None else self.kind.mean(self.linear)

    @property
    def se(self) -> Floats:
        """Their standard errors, by the delta method."""
        return self.linear_se * (1.0 if self.kind is None else np.abs(self.kind.slope(self.linear)))

    predicted_mean = predicted
    se_mean = se

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return the lower and upper limits, n-by-2."""
        margin = critical_value(check_alpha(alpha), self.df) * self.linear_se
        limits = np.column_stack([self.linear - margin, self.linear + margin])
        return limits if self.kind is None else np.sort(self.kind.mean(limits), axis=1)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return ``mean``, ``mean_se``, ``mean_ci_lower`` and ``mean_ci_upper`` for each row."""
        columns = ["mean", "mean_se", "mean_ci_lower", "mean_ci_upper"]
        table = np.column_stack([self.predicted, self.se, self.conf_int(alpha)])
        return pd.DataFrame(table, self.row_labels, columns)
