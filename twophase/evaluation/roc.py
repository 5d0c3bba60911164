"""ROC curves: binary, time-dependent, of a combination, and adjusted for covariates."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column, Columns, Groups, as_list
from twophase._numerics.arrays import Floats
from twophase._numerics.measures.placements import Placements
from twophase._numerics.measures.status import Status
from twophase._storage.stored import Stored
from twophase._support.messages import counted
from twophase._support.report import Report
from twophase.designs.base import Design
from twophase.evaluation import estimators
from twophase.evaluation.arguments import as_score, as_strata, read_shares, read_study
from twophase.evaluation.plots import roc_plot
from twophase.evaluation.results import Measure, label, tabulate
from twophase.evaluation.study import EvaluatedStudy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID = 201
_FEW_CONTROLS = 10


def place(status: Status, score: Floats, groups: Groups | None) -> Placements:
    """Place each score among the controls of its group, and refuse cases that have none."""
    if groups is None:
        return Placements(status, score)
    placements = Placements(status, score, groups.codes)
    alone = (placements.cases > 0) & (placements.group_controls <= 0)
    if alone.any():
        raise ValueError(
            f"There is no control to compare with the {counted(alone.sum(), 'case')} in "
            f"{groups.describe(groups.counts(alone) > 0)}. Use fewer, wider groups."
        )
    return placements


@dataclass(frozen=True, eq=False, repr=False)
class ROCCurve(Stored, tag="ROC curve"):
    """The cohort's ROC curve of a score, with ``auc``, ``tpr(f)``, ``curve`` and ``plot()``."""

    study: EvaluatedStudy
    name: str
    score: Floats
    at: float | None
    groups: Groups | None = None

    def __repr__(self) -> str:
        return str(self.summary())

    @cached_property
    def _placements(self) -> Placements:
        self.study.require_cases(self.at)
        return place(self.study.status(self.at), self.score, self.groups)

    @cached_property
    def auc(self) -> Measure:
        """The area under the curve: how often a case has a higher score than a control."""
        area = self._placements.area(unbiased=self.at is None)
        return self.study.score_measure(label("auc", self.at), area)

    def tpr(self, fpr: float) -> Measure:
        """Return ROC(f): the share of cases detected when a share ``fpr`` of controls is positive."""
        (rate,) = read_shares(float(fpr), "fpr")
        name = label(f"tpr({rate:g})", self.at)
        return self.study.score_measure(name, self._placements.height(rate))

    @property
    def curve(self) -> pd.DataFrame:
        """``fpr`` and ``tpr`` when scores from each ``threshold`` up are positive.

        A curve that is adjusted or cross-validated has a threshold for each group, and is given on
        a grid of ``fpr`` instead.
        """
        if self.groups is None:
            threshold, fpr, tpr = self._placements.corners(self.score)
            return pd.DataFrame({"threshold": threshold, "fpr": fpr, "tpr": tpr})
        grid = np.linspace(0, 1, _GRID)
        heights = self._placements.heights(grid)
        return pd.DataFrame({"fpr": np.append(0.0, grid), "tpr": np.append(0.0, heights)})

    def summary(self, fpr: Any = (0.05, 0.1, 0.2), alpha: float = 0.05) -> Report:
        """Return the area, and the true-positive rate at each of ``fpr``."""
        table = tabulate([self.auc, *map(self.tpr, read_shares(fpr, "fpr"))], alpha)
        facts = {"Score": self.name}
        if self.groups is not None:
            facts["Compared within"] = ", ".join(self.groups.names)
        return self.study.heading(facts).report("ROC curve", [table], alpha)

    def plot(self, ax: Axes | None = None, *, label: Any = None) -> Axes:
        """Draw the curve. Pass the same ``ax`` again to add another."""
        return roc_plot(self.curve, self.name if label is None else label, self.auc.estimate, ax)


def roc(
    data: pd.DataFrame,
    outcome: Column | None = None,
    score: Columns | None = None,
    design: Design | None = None,
    *,
    adjust: Columns | None = None,
    time: Column | None = None,
    event: Column | None = None,
    at: float | None = None,
    entry: Column | None = None,
    start: float | None = None,
    censoring: str = "km",
    id: Column | None = None,
    subset: Column | None = None,
) -> ROCCurve:
    """Estimate the ROC curve that the whole cohort would have shown.

    The weights undo matching, by giving the controls the distribution of the cohort's.

    Parameters
    ----------
    data, design, entry, id, subset
        As in ``concordance``.
    outcome : str or Series
        Whether the subject is a case.
    score : str or Series, or a list of them
        A higher score means a higher risk. For a binary outcome, the columns in a list are combined
        by a weighted logistic regression.
    adjust : str, Series or list of them, optional
        Groups, such as the matching strata, for the covariate-adjusted curve: each case is compared
        with the controls of its own group. Cut a continuous covariate into bands.
    time, event, at
        In place of ``outcome``: the cases have an event by ``at``, and the controls have none.
    start, censoring
        As in ``brier_score``.
    """
    scores = as_list(score)
    if not scores:
        raise TypeError("Give score=, the marker or predictor.")
    study, columns = read_study(
        data,
        [*(("score", spec) for spec in scores), *(("adjust", spec) for spec in as_list(adjust))],
        design,
        outcome=outcome,
        time=time,
        event=event,
        entry=entry,
        start=start,
        censoring=censoring,
        id=id,
        subset=subset,
    )
    name = " + ".join(str(column.name) for column in columns[: len(scores)])
    values = np.array([as_score(column) for column in columns[: len(scores)]])
    combined = values[0] if len(values) == 1 else _combine(study, values, name)
    study.require_one_prediction(combined, repr(name))
    groups = as_strata(columns[len(scores) :])
    curve = ROCCurve(study, name, combined, study.read_time(at), groups)
    placements = curve._placements
    if groups is not None:
        controls = groups.counts(placements.controls > 0)[groups.codes]
        thin = (placements.cases @ (controls < _FEW_CONTROLS)) / placements.cases.sum()
        if thin > 0.1:
            study.notes.append(
                f"{thin:.0%} of the cases have fewer than {_FEW_CONTROLS} controls in their group. "
                "The area is valid, but rates at a small fpr are too high; use wider groups."
            )
    return curve


def _combine(study: EvaluatedStudy, scores: Floats, name: str) -> Floats:
    if study.follow_up is not None:
        raise ValueError("To combine scores for a survival outcome, fit CoxPH and use evaluate.")
    found = estimators.logistic_combination(study, scores)
    if found is None:
        raise ValueError(
            f"{name} cannot be combined: the columns are collinear, or separate cases from controls."
        )
    study.notes.append(
        "The combination was fitted to these data, so its curve is optimistic. To remove that, fit "
        "a GLM and use evaluate with cv=."
    )
    return found
