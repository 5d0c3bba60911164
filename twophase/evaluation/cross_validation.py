"""Cross-validation by subject: each is predicted by a model that has learnt nothing from them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from twophase._inputs.columns import as_indicator, get_column
from twophase._inputs.subjects import Subjects
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._support.messages import check_count, counted
from twophase._support.parallel import Seed, draw_entropy, replicate_rng
from twophase.designs.adjusted.base import AdjustedDesign
from twophase.designs.base import Design
from twophase.evaluation.arguments import is_missing
from twophase.evaluation.fits import Predictor, covariates_of, unwrap
from twophase.evaluation.study import EvaluatedStudy
from twophase.models.base import Model
from twophase.models.results import Results
from twophase.protocols.risk_model import Risks


@dataclass(frozen=True)
class Folds:
    """The fold of each of the design's subjects, and of each row of the frame (-1 for none).

    ``entropy`` seeds the fits that draw random numbers, and ``fits`` keeps those that were made.
    """

    count: int
    of_subject: Ints
    of_row: Ints
    entropy: int
    fits: dict[tuple[int, int], Results] = field(default_factory=dict)

    @classmethod
    def draw(cls, study: EvaluatedStudy, model: Model, count: int, rng: Seed) -> Folds:
        """Deal out the whole cohort, with the cases and the sample spread evenly."""
        count, sample, design = check_count("cv", count, 2), study.sample, study.sample.design
        if model.terms is None or "subset" not in model.options:
            raise ValueError(
                "cv= needs a model that was made by from_formula, and that takes subset=."
            )
        kinds = np.zeros(sample.count, dtype=np.intp)
        kinds[sample.subjects] = 1
        kinds[sample.subjects[study.event]] = 2
        cases = int((kinds == 2).sum())
        if count > cases // 2:
            raise ValueError(
                f"cv={count} is too many folds for {counted(cases, 'case')}: measures are taken "
                "within folds, so each needs several. Use 5 or 10."
            )
        of_row = np.full(len(sample.index), -1)
        if design is None:
            of_row[sample.rows] = sample.subjects
            subjects = Subjects(sample.index, sample.ids, of_row, None)
        else:
            found, numbers = design.cohort.locate(model.frame, design.is_sampled)
            of_row[found.rows] = numbers[found.codes]
            subjects, of_sampled = design.subjects, kinds
            kinds = np.zeros(len(subjects), dtype=np.intp)
            kinds[design.sample] = of_sampled
        generator = np.random.default_rng(rng)
        order = np.argsort(subjects.uniforms(generator) - kinds)
        of_subject = np.empty(len(order), dtype=np.intp)
        of_subject[order] = np.arange(len(order)) % count
        return cls(count, of_subject, np.append(of_subject, -1)[of_row], draw_entropy(generator))


class TrainingWeights(AdjustedDesign, tag="training design"):
    """A design whose calibration or response rates are learnt again without the held-out subjects."""

    def __init__(self, parent: Design, is_training: Bools, share: float) -> None:
        super().__init__(parent, parent.is_sampled, parent.inclusion)
        self.multiplicity = np.full(parent.cohort_size, share)
        self.multiplicity[: len(is_training)] = is_training

    @cached_property
    def sample_weights(self) -> Floats:
        """The weights in the training cohort."""
        return self.parent.reweight(self.multiplicity)

    def _adjust(self, multiplicity: Floats, weights: Floats) -> Floats:
        return self.parent.reweight(multiplicity * self.multiplicity)

    def phase_two(self, influence: Floats) -> Floats:
        """Apply the parent's variance; only the estimates of a training fit are used."""
        return self.parent.phase_two(influence)

    def phase_two_for_bias(self, influence: Floats) -> Floats:
        """Apply independent sampling's variance, since the parent's draws on the held-out subjects."""
        weights = self.sample_weights
        return (weights * np.maximum(weights - 1, 0.0))[:, None] * influence

    @property
    def description(self) -> str:
        """The design in a few words."""
        return self.parent.description


class HeldOut(Risks):
    """Predictions put together from a fit without each fold."""

    folds: Ints

    def __init__(self, folds: Ints, parts: list[Risks], whole: Risks) -> None:
        self.folds, self.parts = folds, parts
        self.strata, self.is_log_scale = whole.strata, whole.is_log_scale

    def _join(self, of_part: Callable[[Risks], Floats]) -> Floats:
        joined = np.empty(len(self.folds))
        for fold, part in enumerate(self.parts):
            joined[self.folds == fold] = of_part(part)
        return joined

    @cached_property
    def score(self) -> Floats:
        """The linear predictor, which is comparable only within a fold."""
        return self._join(lambda part: part.score)

    def linear(self, time: float | None) -> Floats:
        """Return the log cumulative hazard up to a time, or a binary model's linear predictor."""
        return self._join(lambda part: part.linear(time))

    def risk(self, time: float | None) -> Floats:
        """Return the predicted risks."""
        return self._join(lambda part: part.risk(time))


def cross_validate(study: EvaluatedStudy, whole: Predictor, folds: Folds) -> HeldOut:
    """Fit the model from its formula without each fold, and predict that fold."""
    model, rows = whole.results.model, study.sample.rows
    eligible, own_folds, parts = _own_subset(model) & (folds.of_row >= 0), folds.of_row[rows], []
    for fold in range(folds.count):
        changes: dict[str, Any] = {"subset": eligible & (folds.of_row != fold)}
        design = model.design
        if model.is_weighted and design and design.unadjusted is not design:
            share = 1 - 1 / folds.count
            changes["design"] = TrainingWeights(design, folds.of_subject != fold, share)
        options = whole.results.fit_options(replicate_rng(folds.entropy, fold))
        try:
            if (key := (id(whole.results), fold)) not in folds.fits:
                folds.fits[key] = unwrap(model.rebuild(**changes).fit(**options))
            results = folds.fits[key]
            covariates = covariates_of(results, whole.frame, rows[own_folds == fold])
        except ValueError as error:
            raise ValueError(
                f"Cross-validation failed without fold {fold + 1} of {folds.count}: {error} If a "
                "category or stratum is rare, merge it with another."
            ) from error
        if results.withheld.any() or not results.converged:
            study.notes.append(
                f"The fit without fold {fold + 1} has no finite, converged estimate."
            )
        parts.append(results.risks_of(covariates, whole.origin))
    return HeldOut(own_folds, parts, whole.risks)


def fold_overlap(whole: Predictor, folds: int, slope_error: float) -> float:
    """Return the factor on standard errors for each fold's also having trained the others' models.

    The variance grows by the share of the scores' variance that is estimation error. In units of
    the variance observed, each coefficient but one adds the calibration slope's variance to the
    error, and the signal is whatever is left.
    """
    coefficients = int((np.ptp(whole.covariates.exog, axis=0) > 0).sum())
    noise = max(coefficients - 1, 0) * folds / (folds - 1) * np.nan_to_num(slope_error) ** 2
    signal = max(1 - noise, 0.0)
    return float(np.sqrt(1 + noise / (signal + noise)))


def _own_subset(model: Model) -> Bools:
    """Flag the frame's rows that the model's own ``subset`` keeps; it may be empty for the unsampled."""
    kept = np.ones(len(model.frame), dtype=bool)
    if model.options["subset"] is not None:
        column = get_column(model.frame, model.options["subset"], "subset")
        kept = ~is_missing(column)
        kept[kept] = as_indicator(column[kept])
    return kept
