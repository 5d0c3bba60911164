"""The variance of an estimate that rests on several survival fits of one cohort."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from twophase._inputs.columns import has_column
from twophase._inputs.subjects import Subjects
from twophase._numerics.arrays import Floats, Ints, group_representatives, group_sums
from twophase._support.messages import counted, some
from twophase.models.base import Model
from twophase.models.survival.hazard_fit import HazardFit


class _Errors(NamedTuple):
    """All the fits' parts: influence values of the cohort and of the sample, and what is left."""

    cohort: Floats
    sampled: Floats | None
    variance: Floats
    covariance: Floats


class JointErrors:
    """Matches the subjects of fits for different causes, and refuses fits that are not that."""

    def __init__(self, fits: Sequence[HazardFit]) -> None:
        self.fits = fits
        for first, second in combinations(fits, 2):
            if first is second:
                raise ValueError("competing= must hold fits for other events, each of them once.")
        if all(fit.model._sample is not None for fit in fits):
            self._check_endpoints()

    def subject_count(self) -> int:
        """Return the number of subjects, over all the fits, that a variance sums over."""
        return sum(fit.model.sample.count for fit in self.fits)

    @cached_property
    def _numbering(self) -> tuple[list[Ints | None], pd.Index]:
        """Each fit's subjects as positions in one list of ids; None for sets with no cohort."""
        models = [fit.model for fit in self.fits]
        named = [m.design.subjects.id_name for m in models if m.design is not None]
        name = named[0] if named else next((n for m in models if (n := m.sample.ids.name)), None)
        ids = [_ids(model, name) for model in models]
        present = [own for own in ids if own is not None]
        if not present:
            return [None] * len(ids), pd.Index([])
        numbers, everyone = present[0].append(present[1:]).factorize()
        parts = iter(np.split(numbers, np.cumsum([len(own) for own in present])))
        return [None if own is None else next(parts) for own in ids], everyone

    def _check_endpoints(self) -> None:
        numbers, ids = self._numbering
        endings = []
        for fit, own in zip(self.fits, numbers, strict=True):
            follow_up, sample = fit.model.follow_up, fit.model.sample
            if (
                own is not None
                and follow_up is not None
                and len(follow_up.exit) == len(sample.rows)
            ):
                subjects, exits = own[sample.subjects], np.full(len(ids), -1.0)
                np.maximum.at(exits, subjects, follow_up.exit)
                endings.append((exits, np.bincount(subjects, follow_up.event, len(ids)) > 0))
        for (exits, events), (other_exits, other_events) in combinations(endings, 2):
            differ = (exits >= 0) & (other_exits >= 0) & ~np.isclose(exits, other_exits, 1e-6)
            for bad, problem in (
                (differ, "end follow-up at different times in two of the fits"),
                (events & other_events, "have the event of two of the fits"),
            ):
                if bad.any():
                    raise ValueError(
                        f"{counted(bad.sum(), 'subject')} ({some(ids[bad])}) {problem}. Competing "
                        "fits need the same subjects and time, which ends at the first event of "
                        "any kind, and an indicator for each kind."
                    )

    def moments(self, by_slot: Sequence[Floats]) -> tuple[Floats, Floats]:
        """Return the variance of m estimates, and their covariance with every fit's ``params``.

        ``by_slot`` holds their derivatives in each fit's log jumps, which are m-by-K.
        """
        errors = self._errors(by_slot, np.zeros((len(by_slot[0]), self._bounds[-1])))
        variance = errors.variance + np.einsum("ij,ij->j", errors.cohort, errors.cohort)
        if errors.sampled is not None:
            shared = self._apply_variance(errors.sampled) + 2 * self._overlap(errors.cohort)
            variance += np.einsum("ij,ij->j", errors.sampled, shared)
        return variance, self._with_params(errors)

    @cached_property
    def params_covariance(self) -> Floats:
        """The covariance of all the fits' coefficients, in the fits' order."""
        return self._with_params(self._params)

    @cached_property
    def _bounds(self) -> Ints:
        return np.cumsum([0, *(len(fit.baseline.center) for fit in self.fits)])

    @cached_property
    def _params(self) -> _Errors:
        size = self._bounds[-1]
        fixed = [np.zeros((size, len(fit.baseline.times))) for fit in self.fits]
        return self._errors(fixed, np.eye(size))

    @cached_property
    def _weighted(self) -> tuple[HazardFit, Ints]:
        """The first fit under a design, and its subjects."""
        pairs = zip(self.fits, self._numbering[0], strict=True)
        return next((fit, own) for fit, own in pairs if own is not None and _is_of_sample(fit))

    def _apply_variance(self, sampled: Floats) -> Floats:
        fit = self._weighted[0]
        return fit.model.sample.variance_operator(fit.cov_type)(sampled)

    def _overlap(self, cohort: Floats) -> Floats:
        """Apply phase one, which is all that the sample shares with a fit that has everyone."""
        fit, own = self._weighted
        return fit.model.sample.weights[:, None] * cohort[own]

    @cached_property
    def _variance_of_params(self) -> Floats:
        params = self._params
        assert params.sampled is not None
        return self._apply_variance(params.sampled) + self._overlap(params.cohort)

    def _with_params(self, errors: _Errors) -> Floats:
        covariance = errors.covariance + errors.cohort.T @ self._params.cohort
        if errors.sampled is not None and self._params.sampled is not None:
            covariance += errors.sampled.T @ self._variance_of_params
            covariance += self._overlap(errors.cohort).T @ self._params.sampled
        return covariance

    def _errors(self, by_slot: Sequence[Floats], by_params: Floats) -> _Errors:
        numbers, ids = self._numbering
        variance, covariance = np.zeros(len(by_params)), np.zeros_like(by_params)
        cohort, weighted, conditional = np.zeros((len(ids), len(variance))), [], False
        for i, (fit, own) in enumerate(zip(self.fits, numbers, strict=True)):
            columns = slice(*self._bounds[i : i + 2])
            part = fit._hazard_errors(by_slot[i], by_params[:, columns])
            if part.influence is None or own is None:
                variance, conditional = variance + part.variance, True
                covariance[:, columns] = part.covariance
            elif not _is_of_sample(fit):
                cohort += group_sums(own, part.influence, len(ids))
            else:
                weighted.append((fit.design, part.influence))
        if not weighted:
            return _Errors(cohort, None, variance, covariance)
        designs, influences = zip(*weighted, strict=True)
        if conditional or not all(designs[0].is_same(other) for other in designs):
            raise ValueError(
                "Intervals need CoxPH fits that share one design, or that use the full cohort; "
                "ConditionalLogit goes with full-cohort fits and with its own kind. Declare one "
                "design that samples the cases of every cause, or give intervals=False."
            )
        return _Errors(cohort, sum(influences[1:], influences[0]), variance, covariance)


def _is_of_sample(fit: HazardFit) -> bool:
    return fit.design is not None and fit.model.is_weighted


def _ids(model: Model, name: Any) -> pd.Index | None:
    """Return the ids of a model's subjects, from the column ``name`` where the model used none."""
    sample = model.sample
    if model.design is None and model.follow_up is None:
        return None
    if model.design is not None or sample.ids.name == name:
        return sample.ids
    rows = sample.rows[group_representatives(sample.subjects, sample.count)]
    if name is None:
        return sample.index.take(rows)
    if model.frame is None or not has_column(model.frame, name):
        raise ValueError(
            f"Competing fits must know their subjects alike; give each id={name!r}. A reopened fit "
            f"holds only the columns that it used: fit.model.rebuild(data, id={name!r}).fit()."
        )
    subjects = Subjects.read(model.frame, name)
    return subjects.ids.take(subjects.of_row[rows])
