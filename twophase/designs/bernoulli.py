"""Independent sampling with known probabilities."""

from __future__ import annotations

from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column
from twophase._numerics.arrays import Bools, Floats
from twophase._support.messages import some
from twophase._support.parallel import Seed
from twophase._support.warnings import WeightWarning, warn
from twophase.designs.base import MAX_COHORT, Design
from twophase.designs.cohort import Cohort, CohortReader

_SURPRISING = 4.0  # standard errors between the sum of the weights and the cohort's size


class IndependentDesign(Design):
    """A design in which each subject is sampled, or not, independently of the others."""

    def __init__(
        self,
        cohort: Cohort,
        is_sampled: Bools,
        inclusion: Floats,
        *,
        name: str = "probability",
        selected_on: dict[str, Any] | None = None,
        outcome_names: tuple[str, ...] = (),
    ) -> None:
        """``inclusion``, called ``name`` in messages, may be missing for unsampled subjects."""
        valid = (inclusion <= 1 + 1e-9) & np.where(is_sampled, inclusion > 0, inclusion >= 0)
        invalid = ~valid & (is_sampled | ~np.isnan(inclusion))
        if invalid.any():
            raise ValueError(
                f"{name!r} must be a probability, above 0 for a sampled subject, but is "
                f"{some(inclusion[invalid])} for {cohort.subjects.describe(invalid)}. If these "
                "are weights, give their inverses."
            )
        super().__init__(
            cohort,
            is_sampled,
            np.minimum(inclusion, 1.0),
            selected_on=selected_on,
            outcome_names=outcome_names,
        )

    def _compare_weights_with_cohort(self) -> None:
        """Check declared probabilities. A drawn sample can only be unlucky."""
        weights = self.sample_weights
        total, size = weights.sum(), self.cohort_size
        variance = weights @ (weights - 1)
        if self.is_sampled.all():
            if total - size > np.sqrt(variance):
                self.cohort_size = min(round(total), MAX_COHORT)
                self.notes.append(
                    "The data holds only sampled subjects, so the cohort's size is estimated by "
                    "the sum of the weights."
                )
            return
        if (self.inclusion == 0).any():
            return
        if not np.isnan(self.inclusion).any():  # the sample can miss the rare, large weights
            variance = (1 / self.inclusion - 1).sum()
        if abs(total - size) > max(_SURPRISING * np.sqrt(variance), 0.02 * size):
            message = (
                f"The weights sum to {total:,.0f}, far from the {size:,} subjects in the data. "
                "Check that the probabilities are those that the sample was drawn with."
            )
            self.notes.append(warn(WeightWarning, message))

    def phase_two(self, influence: Floats) -> Floats:
        """Apply (1 - p) / p^2 to each subject."""
        weights = self.sample_weights
        return (weights * (weights - 1))[:, None] * influence

    def both_phases(self, influence: Floats) -> Floats:
        """Apply 1 / p^2 to each subject: the two phases add up to the usual sandwich."""
        return self.sample_weights[:, None] ** 2 * influence


class Bernoulli(IndependentDesign):
    """Each subject sampled independently, with a known probability.

    Parameters
    ----------
    data : DataFrame
        The cohort, or only its sampled rows.
    sampled : str or Series
        Whether the subject was sampled.
    probability : str, Series or float
        The subject's probability of being sampled. It may be empty for unsampled subjects.
    id : str, optional
        The column of subjects' ids. The default is the index.
    """

    def __init__(
        self,
        data: pd.DataFrame,
        sampled: Column,
        probability: Column | float,
        *,
        id: Column | None = None,
    ) -> None:
        reader = CohortReader(data, id)
        inclusion = _read_probability(reader, probability)
        self._set_up(reader, reader.indicator(sampled, "sampled"), inclusion)
        self._compare_weights_with_cohort()

    @classmethod
    def draw(
        cls,
        data: pd.DataFrame,
        probability: Column | float,
        *,
        id: Column | None = None,
        rng: Seed = None,
    ) -> Self:
        """Draw a sample from the cohort. The same seed draws the same ids in any order of rows."""
        reader = CohortReader(data, id)
        inclusion = _read_probability(reader, probability)
        if np.isnan(inclusion).any():
            who = reader.subjects.describe(np.isnan(inclusion))
            raise ValueError(
                f"{reader.names.get('probability', 'probability')!r} is missing for {who}."
            )
        design = cls.__new__(cls)
        uniforms = reader.subjects.uniforms(np.random.default_rng(rng))
        design._set_up(reader, uniforms < inclusion, inclusion)
        return design

    def _set_up(self, reader: CohortReader, is_sampled: Bools, inclusion: Floats) -> None:
        name = reader.names.get("probability", "probability")
        selected_on = {name: inclusion} if reader.names.get("probability") else None
        super().__init__(reader.cohort, is_sampled, inclusion, name=name, selected_on=selected_on)

    @property
    def description(self) -> str:
        """The design in a few words."""
        return "independent (Bernoulli) sample"


def _read_probability(reader: CohortReader, probability: Column | float) -> Floats:
    if isinstance(probability, (Real, float)):
        return np.full(len(reader.subjects), float(probability))
    return reader.numbers(probability, "probability")
