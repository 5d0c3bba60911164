"""What a check of an assumption found."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from twophase._support.warnings import TwoPhaseWarning, warn


@dataclass(frozen=True)
class Finding:
    """The result of one check. It is a concern if it casts doubt on the estimates."""

    check: str
    message: str
    is_concern: bool = False
    pvalue: float = np.nan

    def report(self, category: type[TwoPhaseWarning]) -> list[str]:
        """Warn of a concern, and return its line for the summary."""
        return [warn(category, self.message)] if self.is_concern else []
