"""What calibrated and nonresponse-adjusted designs share: a parent whose weights they change."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from twophase._numerics.arrays import Bools, Floats, Ints
from twophase.designs.base import Design
from twophase.designs.reach import Reach
from twophase.diagnostics.findings import Finding
from twophase.protocols.estimator import Replicate
from twophase.protocols.selection import Selection


class AdjustedDesign(Design):
    """Another design, with other weights.

    Attributes
    ----------
    parent : Design
        The design before this adjustment.
    """

    def __init__(self, parent: Design, is_sampled: Bools, inclusion: Floats) -> None:
        super().__init__(
            parent.cohort,
            is_sampled,
            inclusion,
            cohort_size=parent.cohort_size,
            selected_on=dict(parent.selected_on),
            outcome_names=parent.outcome_names,
        )
        self.parent = parent
        self.notes = list(parent.notes)

    def _declare(self, known: Selection) -> Selection:
        drawn = self.parent.selection
        baseline = {n: v for n, v in known.baseline.items() if n not in drawn.outcome_dependent}
        return replace(drawn, baseline=baseline, pattern_probabilities=None)

    @property
    def baseline_strata(self) -> Ints | None:
        """The sampling strata of the original draw."""
        return self.parent.baseline_strata

    @property
    def unadjusted(self) -> Design:
        """The design that the sample was drawn by."""
        return self.parent.unadjusted

    @abstractmethod
    def _adjust(self, multiplicity: Floats, weights: Floats) -> Floats:
        """Repeat the adjustment in a resampled cohort, given the parent's weights there."""

    def replicate(self, rng: np.random.Generator) -> Replicate:
        """Draw the parent's replicate, and adjust it afresh."""
        drawn = self.parent.replicate(rng)
        return Replicate(drawn.multiplicity, self._adjust(drawn.multiplicity, drawn.weights))

    def reweight(self, multiplicity: Floats) -> Floats:
        """Recompute the parent's weights in a resampled cohort, and adjust them afresh."""
        return self._adjust(multiplicity, self.parent.reweight(multiplicity))

    def require_weights(self) -> None:
        """Allow weighting: the parent was checked when it was adjusted."""

    @property
    def reach(self) -> Reach | None:
        """The parent's: an adjustment does not measure those whom it could not reach."""
        return self.parent.reach

    def require_outcome_fractions(self, who: str, members: Ints, is_case: Bools) -> Floats:
        """Return the fractions of the original draw; the adjustment stays in the weights."""
        return self.parent.require_outcome_fractions(who, self._in_parent(members), is_case)

    def _in_parent(self, members: Ints) -> Ints:
        return np.searchsorted(self.parent.sample, self.sample[members])

    def _own_columns(self) -> dict[str, Any]:
        return self.parent._own_columns()

    def _own_facts(self) -> dict[str, Any]:
        return self.parent._own_facts()

    def _own_tables(self) -> list[pd.DataFrame]:
        return self.parent._own_tables()

    def _check_own_rules(self, values: pd.DataFrame) -> list[Finding]:
        return self.parent._check_own_rules(values)

    def report_columns(self, data: pd.DataFrame, names: list[str]) -> list[str]:
        """Warn as the parent does."""
        return self.parent.report_columns(data, names)
