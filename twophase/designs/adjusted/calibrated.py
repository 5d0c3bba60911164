"""Weights raked so that the sample reproduces the cohort's totals of cheap variables."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from twophase._numerics.arrays import Floats, group_sums, weighted_gram
from twophase._numerics.newton import solve_information
from twophase._numerics.raking import independent_columns, raking_factors
from twophase._numerics.scaling import standardize
from twophase._support.warnings import WeightWarning, warn
from twophase.designs.adjusted.base import AdjustedDesign
from twophase.designs.adjusted.subject_reader import SubjectReader, refuse_placeholder
from twophase.designs.alignment import align_cohort
from twophase.designs.base import ADJUSTMENTS, Design
from twophase.designs.reach import Analysis

_COSTLY = 0.5  # the share of the effective sample size below which calibration gives a warning
_MOST_LEVERAGE = 0.9
_ROUNDING = 1e-7  # influence values add up to 0, and should be shown so
_RIDGE = 1e-10  # an auxiliary may be constant within cells
_ADVICE = "Remove it from the auxiliaries, merge sparse categories, or use fewer auxiliaries."


class UnmetTotalsError(ValueError):
    """No positive weights reproduce the cohort's totals."""


def calibrate(design: Design, formula: str, data: pd.DataFrame) -> Calibrated:
    """Calibrate a design on the terms of a formula."""
    align_cohort(design, data, "Calibration")
    reader = SubjectReader(design, data, np.ones(design.cohort_size, dtype=bool))
    auxiliaries, names, columns = reader.matrix(formula, "the whole cohort")
    for name in columns:
        advice = "Calibrate only on variables that are known for the whole cohort."
        refuse_placeholder(design, reader.column(name, "formula"), reader.members, advice)
    return Calibrated(design, auxiliaries, names, formula.strip().removeprefix("~").strip())


class Calibrated(AdjustedDesign, tag="calibrated design"):
    """A design whose weights reproduce the cohort's totals. ``design.calibrate`` makes one.

    Attributes
    ----------
    names : list of str
        The auxiliaries, less any that the others determine.
    auxiliaries : ndarray
        Their values, with a column for each subject of the cohort.
    factors : ndarray
        What each sampled subject's weight was multiplied by.
    """

    auxiliaries: Floats
    names: list[str]
    label: str

    def __init__(self, parent: Design, auxiliaries: Floats, names: list[str], label: str) -> None:
        """``auxiliaries`` is q-by-N. Calibrating again keeps the earlier totals as well."""
        parent.require_weights()
        if isinstance(parent, Calibrated):
            auxiliaries = np.vstack([parent.auxiliaries, auxiliaries])
            names, label = [*parent.names, *names], f"{parent.label} and {label}"
            parent = parent.parent
        super().__init__(parent, parent.is_sampled, parent.inclusion)
        if "Intercept" not in names[:1]:
            auxiliaries = np.vstack([np.ones(auxiliaries.shape[1]), auxiliaries])
            names = ["Intercept", *names]
        scaled = _standardized(auxiliaries)
        kept = independent_columns(scaled @ scaled.T)
        self.auxiliaries, self.names = auxiliaries[kept], [names[place] for place in kept]
        self.label = label
        self._scaled = scaled[kept]
        self.factors = self._rake()
        share = self.effective_sample_size / parent.effective_sample_size
        if share < _COSTLY:
            message = (
                f"Calibration multiplied weights by {self.factors.min():.2g} to "
                f"{self.factors.max():.3g}, and left {share:.0%} of the effective sample size. "
                "Standard errors may be too small; use fewer or less skewed auxiliaries."
            )
            self.notes.append(warn(WeightWarning, message))

    def require_reach(self, analysis: Analysis) -> None:
        """Judge an analysis as the parent does, so that a fit that is allowed can be raked."""
        self.parent.require_reach(analysis)

    @cached_property
    def _scaled(self) -> Floats:
        return _standardized(self.auxiliaries)

    @cached_property
    def _x(self) -> Floats:
        """The sampled subjects' standardized auxiliaries."""
        return self._scaled.take(self.sample, axis=1)

    def _rake(self) -> Floats:
        x, weights = self._x, self.parent.sample_weights
        informative = independent_columns(x @ x.T)
        if len(informative) < len(x):
            name = self.names[np.setdiff1d(np.arange(len(x)), informative)[0]]
            raise UnmetTotalsError(
                f"Calibration cannot be met: among the {self.sample_size:,} sampled subjects, but "
                f"not in the cohort, {name!r} is constant or follows from the other auxiliaries. "
                + _ADVICE
            )
        factors, culprit = raking_factors(x, weights, self._scaled.sum(axis=1))
        if culprit is not None:
            values = self.auxiliaries[culprit]
            sampled = values[self.sample]
            raise UnmetTotalsError(
                "Calibration cannot be met: no positive weights reproduce all the cohort's totals. "
                f"The hardest is {self.names[culprit]!r}, whose mean is {values.mean():.4g} in the "
                f"cohort and which runs from {sampled.min():.4g} to {sampled.max():.4g} in the "
                f"sample. {_ADVICE}"
            )
        return factors

    @cached_property
    def sample_weights(self) -> Floats:
        """The sampled subjects' calibrated weights."""
        return self.parent.sample_weights * self.factors

    @cached_property
    def _slopes(self) -> Floats:
        """The q-by-n matrix that gives the weighted regression of any values on the auxiliaries."""
        weights = self.sample_weights
        return solve_information(weighted_gram(self._x, weights), self._x * weights)

    @cached_property
    def _leverage(self) -> Floats:
        """Each subject's leverage, less that of its cell's mean, which the parent allows for."""
        weights, x, cells = self.sample_weights, self._x, self.selection.cells
        codes = np.zeros(len(weights), np.intp) if cells is None else cells.codes[self.sample]
        count = codes.max() + 1
        totals = group_sums(codes, weights, count)[codes]
        x = x - group_sums(codes, (x * weights).T, count).T[:, codes] / totals
        gram = weighted_gram(x, weights) + _RIDGE * weights.sum() * np.eye(len(x))
        return np.einsum("ij,ij->j", x, solve_information(gram, x)) * weights

    def phase_two(self, influence: Floats) -> Floats:
        """Apply the parent's variance to what the auxiliaries leave unexplained.

        A residual is taken as if its subject had been left out of the regression. Plain ones
        understate the variance when auxiliaries are as skewed as influence values are.
        """
        factors = (self.factors / (1 - np.minimum(self._leverage, _MOST_LEVERAGE)))[:, None]
        residuals = influence - self._x.T @ (self._slopes @ influence)
        applied = factors * self.parent.phase_two(factors * residuals)
        return applied - self._slopes.T @ (self._x @ applied)

    def _adjust(self, multiplicity: Floats, weights: Floats) -> Floats:
        factors, culprit = raking_factors(self._x, weights, self._scaled @ multiplicity)
        # A resampled cohort's totals may be out of reach. Fixed factors then err towards variance.
        return weights * (factors if culprit is None else self.factors)

    @property
    def description(self) -> str:
        """The design in a few words."""
        return f"{self.parent.description}, calibrated"

    def _own_facts(self) -> dict[str, Any]:
        return super()._own_facts() | {
            "Calibrated on": self.label,
            "Calibration factors": f"{self.factors.min():.3f} to {self.factors.max():.3f}",
        }

    def _own_tables(self) -> list[pd.DataFrame]:
        sampled = self.auxiliaries[:, self.sample]
        totals = {
            "cohort total": self.auxiliaries.sum(axis=1),
            "before": sampled @ self.parent.sample_weights,
            "after": sampled @ self.sample_weights,
        }
        table = pd.DataFrame(totals, pd.Index(self.names, name="auxiliary"))
        rounding = _ROUNDING * np.abs(self.auxiliaries).sum(axis=1, keepdims=True)
        table = table.mask(table.abs() < rounding, 0.0)
        return [*super()._own_tables(), table]


def _standardized(auxiliaries: Floats) -> Floats:
    scaled, _ = standardize(auxiliaries)
    scaled[0] = 1.0
    return scaled


ADJUSTMENTS["calibration"] = calibrate
