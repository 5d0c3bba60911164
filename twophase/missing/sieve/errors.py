"""The check of a linear sieve fit's errors, which it takes to be normal."""

from __future__ import annotations

import numpy as np

from twophase._numerics.candidate_scores import normalize
from twophase._numerics.error_density import distortion, normality_pvalue, selection_pvalue
from twophase._numerics.sieve.fit import SieveFit
from twophase._numerics.small_sample import TINY
from twophase.designs.chance import BEYOND_CHANCE
from twophase.diagnostics.findings import DOUBTFUL, Finding

_POINTS, _SUBJECTS = 64, 5000
_HARMLESS, _FAR_OFF = 0.05, 0.1


def check_errors(fit: SieveFit) -> Finding:
    """Refuse errors whose shape distorts the effect, if selection on them is beyond chance too."""
    likelihood = fit.sieve.likelihood
    state = likelihood.state(fit.maximum.params)
    point, counts = likelihood.problem.point, likelihood.pooled_masses(state)
    subjects = np.arange(0, len(point), -(-len(point) // _SUBJECTS))
    groups = np.array_split(np.arange(len(counts)), min(_POINTS, len(counts)))
    points = np.array([own[len(own) // 2] for own in groups])
    density, logs = likelihood.integrand(state, subjects, points)
    weights = normalize(logs + np.log([counts[own].sum() + TINY for own in groups])[:, None])[0]
    residuals, measured = (weights * density.score).sum(axis=0), point[subjects] >= 0
    pvalue = max(
        normality_pvalue(density.score.ravel(), weights.ravel()),
        selection_pvalue(residuals, measured) if 0 < measured.mean() < 1 else 1.0,
    )
    share = residuals.var() * len(subjects) / np.vdot(weights, density.score**2)
    change = distortion(residuals, measured, share) if pvalue < DOUBTFUL else 0.0
    if change <= _HARMLESS:
        return Finding("errors", "The shape of the outcome's errors does no harm.")
    message = (
        "The measured were chosen on the outcome, whose errors are not normal. A sieve fit takes them "
        "as normal, which can put the effect far off. Use MultipleImputation, "
        "which estimates their distribution, or transform the outcome."
    )
    if pvalue < BEYOND_CHANCE and change > _FAR_OFF:
        raise ValueError(message)
    return Finding("errors", message, is_concern=True, pvalue=pvalue)
