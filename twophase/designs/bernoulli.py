"""Independent sampling with known probabilities."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column
from twophase._numerics.arrays import Bools, Floats
from twophase._support.messages import check_count, counted, some
from twophase._support.parallel import Seed
from twophase._support.warnings import WeightWarning, warn
from twophase.designs.base import MAX_COHORT, Design
from twophase.designs.cohort import Cohort, CohortReader
from twophase.protocols.selection import Selection

_SURPRISING = 4.0  # standard errors between the sum of the weights and the cohort's size
_ROUNDING = 1e-9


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
        valid = (inclusion <= 1 + _ROUNDING) & np.where(is_sampled, inclusion > 0, inclusion >= 0)
        invalid = ~valid & (is_sampled | ~np.isnan(inclusion))
        if invalid.any():
            raise ValueError(
                f"{name!r} must be a probability, above 0 for a sampled subject, but is "
                f"{some(inclusion[invalid])} for {cohort.subjects.describe(invalid)}. If these "
                "are weights, give them to Bernoulli as weights=."
            )
        passed_over = ~is_sampled & (inclusion >= 1)
        if passed_over.any():
            raise ValueError(
                f"{name!r} makes selection certain for {cohort.subjects.describe(passed_over)} "
                "whom the data has as not sampled. If they were selected and have no result, mark "
                "them as sampled and use design.adjust_for_nonresponse. If the value is only a "
                f"filler, leave {name!r} empty outside the sample."
            )
        super().__init__(
            cohort,
            is_sampled,
            np.minimum(inclusion, 1.0),
            selected_on=selected_on,
            outcome_names=outcome_names,
        )

    def _set_cohort_size(self, declared: int | None) -> None:
        """Take the size as declared, or else from the data, and check declared weights against it."""
        listed = len(self.subjects)
        if declared is not None:
            self.cohort_size = check_count("cohort_size", declared, limit=MAX_COHORT)
            if declared < listed:
                raise ValueError(
                    f"cohort_size is {declared:,}, smaller than the {counted(listed, 'subject')} "
                    "that the data holds."
                )
        elif self.is_sampled.all():
            self.cohort_size = min(round(self.sample_weights.sum()), MAX_COHORT)
            if self.cohort_size > listed:
                self.notes.append(
                    "The data holds only sampled subjects, so the cohort's size is estimated by "
                    "the sum of the weights."
                )
            return
        self._compare_weights_with_cohort()

    def _compare_weights_with_cohort(self) -> None:
        """Warn of weights that do not add up to the cohort. A drawn sample can only be unlucky."""
        if (self.inclusion == 0).any():
            return
        weights = self.sample_weights
        total, size = weights.sum(), self.cohort_size
        variance = weights @ (weights - 1)
        if size == len(self.subjects) and not np.isnan(self.inclusion).any():
            variance = (1 / self.inclusion - 1).sum()  # the sample can miss the rare, large weights
        if abs(total - size) > max(_SURPRISING * np.sqrt(variance), 0.02 * size):
            message = (
                f"The weights sum to {total:,.0f}, far from the {size:,} subjects of the cohort. "
                "Check that they come from the probabilities that the sample was drawn with."
            )
            self.notes.append(warn(WeightWarning, message))

    def phase_two(self, influence: Floats) -> Floats:
        """Apply (1 - p) / p^2 to each subject."""
        weights = self.sample_weights
        return (weights * (weights - 1))[:, None] * influence

    def both_phases(self, influence: Floats) -> Floats:
        """Apply 1 / p^2 to each subject: the two phases add up to the usual sandwich."""
        return self.sample_weights[:, None] ** 2 * influence


class Bernoulli(IndependentDesign, tag="Bernoulli design"):
    """Each subject sampled independently, with a known probability.

    Parameters
    ----------
    data : DataFrame
        The cohort, or only its sampled rows.
    sampled : str or Series
        Whether the subject was sampled. With ``weights``, the default is that all were.
    probability : str, Series or float, optional
        The subject's probability of being sampled. It may be empty for unsampled subjects.
    weights : str, Series or float, optional
        In place of ``probability``, its inverse: how many of the cohort a sampled subject stands
        for. It may be empty, or 0, for unsampled subjects. Weights below 1 are refused, and so
        are normalised ones, since they do not say how much of the variance is due to sampling.
    cohort_size : int, optional
        The size of the cohort, if the data does not hold all of it. The default is the number of
        subjects in the data or, if they are all sampled, the sum of the weights.
    id : str, optional
        The column of subjects' ids. The default is the index.

    Examples
    --------
    >>> trial = pd.DataFrame({"measured": [1, 1, 1, 0], "wt": [1.0, 1.0, 2.0, None]})
    >>> Bernoulli(trial, "measured", weights="wt")
    <independent (Bernoulli) sample: 3 of 4 subjects>
    """

    def __init__(
        self,
        data: pd.DataFrame,
        sampled: Column | None = None,
        probability: Column | float | None = None,
        *,
        weights: Column | float | None = None,
        cohort_size: int | None = None,
        id: Column | None = None,
    ) -> None:
        reader = CohortReader(data, id)
        is_sampled = reader.indicator(
            np.ones(len(data), bool) if sampled is None else sampled, "sampled"
        )
        if sampled is None and probability is not None:
            raise TypeError("Give sampled=, which says who was sampled.")
        if probability is not None and weights is None:
            inclusion = _read_numbers(reader, probability, "probability")
        elif weights is not None and probability is None:
            inclusion = _invert_weights(reader, weights, is_sampled)
        else:
            raise TypeError("Give probability= or weights=, and not both.")
        self._set_up(reader, is_sampled, inclusion)
        self._set_cohort_size(cohort_size)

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
        inclusion = _read_numbers(reader, probability, "probability")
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
        is_column = "probability" in reader.names or "weights" in reader.names
        super().__init__(
            reader.cohort,
            is_sampled,
            inclusion,
            name=reader.names.get("weights", name),
            selected_on={name: inclusion} if is_column else None,
        )

    def _declare(self, known: Selection) -> Selection:
        return replace(known, baseline={}, outcome_dependent=known.baseline)

    @property
    def description(self) -> str:
        """The design in a few words."""
        return "independent (Bernoulli) sample"


def _read_numbers(reader: CohortReader, spec: Column | float, role: str) -> Floats:
    if isinstance(spec, (Real, float)):
        return np.full(len(reader.subjects), float(spec))
    return reader.numbers(spec, role)


def _invert_weights(reader: CohortReader, spec: Column | float, is_sampled: Bools) -> Floats:
    """Return the probabilities, which are missing where an unsampled subject has no weight."""
    weights = _read_numbers(reader, spec, "weights")
    name, describe = reader.names.get("weights", "weights"), reader.subjects.describe
    absent = np.isnan(weights) | (weights == 0)
    if (absent & is_sampled).any():
        raise ValueError(
            f"{name!r} is missing or 0 for the sampled {describe(absent & is_sampled)}. Everyone "
            "who is marked as sampled needs a weight."
        )
    if np.isinf(weights).any():
        raise ValueError(
            f"{name!r} is infinite for {describe(np.isinf(weights))}. If they had no chance of "
            "selection, give probability=, with 0 for them."
        )
    small = ~absent & (weights < 1 - _ROUNDING)
    if small.any():
        raise ValueError(
            f"{name!r} is below 1 ({some(np.unique(weights[small]))}) for {describe(small)}, but a "
            "sampling weight is one over a probability. Give probabilities as probability=. Put "
            "normalised weights back on their own scale, on which a subject who was certain to be "
            "sampled has 1. For calibrated weights, give the original ones and use "
            "design.calibrate. Outside the sample, leave the weight empty."
        )
    return 1 / np.where(absent, np.nan, weights)
