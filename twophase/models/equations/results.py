"""The results of estimating equations."""

from __future__ import annotations

from twophase.models.results import NotValidError, Results


class EquationResults(Results, tag="equation fit"):
    """A fit of ``EstimatingEquation``, with the members of ``Results`` that need no likelihood."""

    def _require_likelihood(self, what: str) -> None:
        raise NotValidError(
            f"{what} is not valid for estimating equations, which have no likelihood. Use wald_test."
        )
