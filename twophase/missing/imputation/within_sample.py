"""Imputation among the sampled alone: the model that values are drawn from.

A weighted, case-cohort or conditional fit gives no likelihood for a subject. So the same terms are
put in a model of the sampled subjects as a cohort of their own, which gives one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache

import numpy as np
import pandas as pd

from twophase._inputs.formulas.memory import Represented
from twophase._inputs.formulas.terms import Covariates
from twophase._inputs.rows import Rows
from twophase._inputs.times import FollowUp
from twophase._numerics.arrays import Floats, Ints, group_representatives
from twophase.designs.base import Design
from twophase.designs.population import SampledCohort
from twophase.designs.sample import Sample
from twophase.models.base import Model
from twophase.models.conditional_logit.data import ConditionalData
from twophase.models.cox.model import CoxPH

_RARE = 100.0  # a control's weight, where the sets do not say how rare the outcome is


def subject_codes(sample: Sample) -> Ints:
    """Return each analysed row's subject, numbered among those who have rows."""
    if sample.design is None:
        return sample.subjects
    if sample.one_row_each:
        return np.arange(len(sample.rows))
    return np.searchsorted(sample.present, sample.subjects)


def as_cohort(model: Model) -> Model:
    """Return a model with the same rows and terms and no design, whose subjects have given weights."""
    sample, design, codes = model.sample, model.design, subject_codes(model.sample)
    subjects = sample.subjects[group_representatives(codes, len(sample.present))]

    def weighted(weights: Floats) -> Sample:
        ids = sample.ids.take(subjects)
        return Sample(None, sample.index, sample.rows, codes, ids, given_weights=weights)

    if not isinstance(model, ConditionalData):
        if design is None:
            return model
        return model._replace(_sample=weighted(sample.weights[subjects]), estimator="ipw")
    is_case, follow_up = model.endog == 1, model.follow_up
    if follow_up is None or design is None or not design.has_weights:
        # With every event at one time, cases differ from controls by the odds ratios alone.
        weights = np.where(np.bincount(codes, is_case) > 0, 1.0, _RARE)
        follow_up = follow_up or FollowUp(None, np.ones(len(is_case)), is_case)
    else:
        weights = design.sample_weights[subjects]
    cohort = CoxPH.of_sample(weighted(weights), follow_up, Covariates(model.exog, model.offset))
    return cohort._replace(terms=model.terms, frame=model.frame, param_names=model.param_names)


def matched_sets(model: Model) -> Ints | None:
    """Return each row's set, where no design says what the sets were matched on."""
    if not isinstance(model, ConditionalData) or model.design is not None:
        return None
    matched = model.matched
    sets = len(matched.sizes) + np.arange(len(model.endog))
    sets[matched.rows] = np.arange(len(matched.sizes)).repeat(matched.sizes)
    return sets


class FilledSample(SampledCohort):
    """A sample whose ``imputed`` columns hold stand-ins, so that ``fitted`` must describe them."""

    def __init__(
        self,
        data: pd.DataFrame,
        design: Design,
        imputed: Collection[str],
        fitted: Callable[[], Represented],
    ) -> None:
        super().__init__(data, design)
        self.imputed, self.fitted = set(imputed), cache(fitted)

    def whole(self, rows: Rows, names: Collection[str]) -> Represented | None:
        """Return the whole cohort, for other columns that it has."""
        return super().whole(rows, names) if self.imputed.isdisjoint(names) else None

    def weighted(self, rows: Rows, names: Collection[str]) -> Represented:
        """Return the sample with its weights, completed if need be."""
        return super().weighted(rows, names) if self.imputed.isdisjoint(names) else self.fitted()
