"""The results of estimating equations."""

from __future__ import annotations

from typing import Any

import numpy as np

from twophase._numerics.arrays import Ints
from twophase.models.profiles import Profiles
from twophase.models.results import NotValidError, Results


class EquationResults(Results, tag="equation fit"):
    """A fit of ``EstimatingEquation``, with the members of ``Results`` that need no likelihood."""

    def fit_options(self, rng: np.random.Generator) -> dict[str, Any]:
        """Return a start at which the equations are known to be finite."""
        return {"start_params": self.params}

    def profiles(
        self, newdata: Any, *, extrapolate: bool = False, among: Ints | None = None
    ) -> Profiles:
        """Read rows to predict for, if the model has a formula."""
        if self.model.terms is None:
            self.model.predict(self.params)  # refuses
        return super().profiles(newdata, extrapolate=extrapolate, among=among)

    def _require_likelihood(self, what: str) -> None:
        raise NotValidError(
            f"{what} is not valid for estimating equations, which have no likelihood. Use wald_test."
        )
