"""The measures of a pooled fit whose own sample has gaps: on each completed sample, and then pooled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from twophase.evaluation.results import Measures
from twophase.missing.imputation.results import PooledResults
from twophase.missing.pooling.rubin import Pooled
from twophase.models.results import Results
from twophase.protocols.outcome_likelihood import Refit

Filled = dict[str, Any]  # the imputed columns of one completed data set
M = TypeVar("M", bound=Measures)
_MOST_COMPLETED = 20
_MOST_IMPUTED = 0.5  # past this share, the measures would mostly reflect the imputation model


def completed_columns(*fits: Results) -> list[Filled]:
    """Return the columns of each completed data set, or no columns once if the sample has no gaps."""
    gappy = [fit for fit in fits if isinstance(fit, PooledResults) and _has_gaps(fit)]
    if not gappy:
        return [{}]
    return [
        {name: own for fit in gappy for name, own in fit.completed_columns(number).items()}
        for number in range(min(_MOST_COMPLETED, *(fit.imputations for fit in gappy)))
    ]


def _has_gaps(fit: PooledResults) -> bool:
    model, design = fit.model, fit.design
    cohort = model.cohort
    judged = (
        np.ones(len(cohort.numbers), dtype=bool)
        if design is None
        else design.is_sampled[cohort.numbers]
    )
    used = model.require_formula().formula.columns
    variables = [own for own in cohort.variables if own.name in used]
    if max(1 - own.measured[judged].mean() for own in variables) > _MOST_IMPUTED:
        if design is None:
            return False  # refused later, for the lack of a design
        raise ValueError(
            "A variable of this fit is imputed for over half of the sample, so the measures would "
            "mostly reflect the imputations. Give complete data= to judge it on."
        )
    return not all(own.known[judged].all() for own in variables)


def pooled_measures(each: Sequence[M]) -> M:
    """Return the first results, with the estimates and errors of them all by Rubin's rules."""
    first, count = each[0], len(each)
    if count == 1:
        return first
    note = (
        f"The sample has gaps, so the measures are pooled over {count} completed samples by Rubin's "
        "rules. Curves and predictions are those of the first."
    )
    heading, measures = replace(first.heading, notes=[*first.notes, note]), {}
    for name, measure in first.measures.items():
        own = [results[name] for results in each]
        fits = [
            Refit(np.array([m.estimate]), np.array([[m.bse**2]]), np.zeros(1, bool), True, m.df)
            for m in own
        ]
        pooled = Pooled.of(fits, len(measure.influence))
        measures[name] = replace(
            measure,
            estimate=float(pooled.estimates.mean()),
            bse=float(np.sqrt(pooled.total.item())),
            influence=np.mean([m.influence for m in own], axis=0),
            heading=heading,
            df=float(pooled.by_parameter.item()),
        )
    return first._replace(measures=measures, heading=heading)
