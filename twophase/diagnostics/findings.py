"""What a check of an assumption found."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from twophase._support.warnings import TwoPhaseWarning, warn

DOUBTFUL = 1e-3  # a p-value below this is a concern


@dataclass(frozen=True)
class Finding:
    """The result of one check. It is a concern if it casts doubt on the estimates."""

    check: str
    message: str
    is_concern: bool = False
    pvalue: float = np.nan

    @classmethod
    def of_test(
        cls, check: str, pvalue: float, doubt: str, otherwise: str, tests: int = 1
    ) -> Finding:
        """Judge the smallest p-value of some ``tests``, by Bonferroni's rule."""
        pvalue = min(float(pvalue) * tests, 1.0)
        return cls(check, doubt if pvalue < DOUBTFUL else otherwise, pvalue < DOUBTFUL, pvalue)

    def report(self, category: type[TwoPhaseWarning]) -> list[str]:
        """Warn of a concern, and return its line for the summary."""
        return [warn(category, self.message)] if self.is_concern else []
