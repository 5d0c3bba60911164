"""The check of a linear model's errors, which the sieve and imputation take to be normal.

A marker's mean at an outcome follows the residuals' *score*, minus the slope of their log density.
For normal errors that is a straight line, so a sample of extremes speaks for the outcomes in between.
For others the cohort cannot tell what the curve is: skewed errors that are added to the marker's
effect, errors that multiply it, and a ceiling all look alike, and bend it differently. So a fit
that would rest on the curve is refused.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.special import chdtrc

from twophase._numerics.arrays import Bools, Floats
from twophase.designs.chance import BEYOND_CHANCE
from twophase.diagnostics.findings import DOUBTFUL, Finding

_FAR_OFF = 0.1  # a share of the effect
_LEVELS = np.array([0.002, 0.02, 0.08, 0.2, 0.4, 0.6, 0.8, 0.92, 0.98, 0.998])
_FEWEST_BEYOND = 5.0
_NARROWEST = 0.05  # between knots, in standard deviations, since outcomes may be tied


def check_errors(
    residuals: Floats,
    measured: Bools,
    errors: Callable[[], tuple[Floats, Floats]],
    *,
    uses_unmeasured: bool,
) -> Finding:
    """Judge whether the errors have a shape that may distort an effect.

    The ``residuals`` hold the marker's part. ``errors`` gives values without it, and their weights.
    A fit ``uses_unmeasured`` if their outcomes count towards the marker's effect. Skewness can then
    pass for an effect in any sample, and otherwise only in one that depends on the outcome.
    """
    harmless = Finding("errors", "The shape of the outcome's errors does no harm.")
    if measured.all():
        return harmless
    selection = _selection_pvalue(residuals, measured)
    if selection >= DOUBTFUL and not uses_unmeasured:
        return harmless
    values, weights = errors()
    change, excess = _distortion((residuals - residuals.mean()) / residuals.std(), measured)
    by_selection = selection < DOUBTFUL and change > _FAR_OFF
    # The marker's part lowers the excess information by the cube of this share.
    share = residuals.var() * weights.sum() / (weights @ values**2)
    pull = min(excess, 1) * (1 - measured.mean()) / (3 * share**3)
    in_any_sample = uses_unmeasured and pull > _FAR_OFF
    if not (by_selection or in_any_sample):
        return harmless
    pvalue = max(0.0 if in_any_sample else selection, _normality_pvalue(values, weights))
    if pvalue >= DOUBTFUL:
        return harmless
    remedy = (
        "weighting if the design has weights" if by_selection else "MultipleImputation or weighting"
    )
    message = (
        "The outcome's errors are not normal. This fit takes them as normal, which in this sample "
        "can put the effect far off. Transform the outcome (its logarithm or its normal scores often "
        f"serve), choose another family, or use {remedy}."
    )
    return Finding("errors", message, is_concern=True, pvalue=pvalue)


def unless_refused(finding: Finding) -> Finding:
    """Raise the message of ``check_errors`` if its evidence is beyond chance."""
    if finding.pvalue < BEYOND_CHANCE:
        raise ValueError(finding.message)
    return finding


def _distortion(standard: Floats, measured: Bools) -> tuple[float, float]:
    """Return the most that an effect may change, and the residuals' information beyond a normal's.

    The score is a broken line, fitted by least squares (Cox, 1985). Its slope on the residual is 1 in
    the cohort, and the change is how far that among the measured is from 1, plus two errors.
    """
    edge = _FEWEST_BEYOND / len(standard)
    knots = np.quantile(standard, np.clip(_LEVELS, edge, 1 - edge), method="inverted_cdf")
    apart = _NARROWEST * np.arange(len(knots))
    knots = np.maximum.accumulate(knots - apart) + apart
    lines = np.array([np.interp(standard, knots, unit) for unit in np.eye(len(knots))])
    inside = np.diff(standard < knots[:, None], axis=0) / np.diff(knots)[:, None]
    slopes = -np.diff(inside, axis=0, prepend=0, append=0)
    bread = np.linalg.inv(lines @ lines.T + 1e-3 * np.eye(len(knots)))
    scores = slopes.sum(axis=1) @ bread @ lines
    own = (standard - standard[measured].mean()) * measured
    contrast = own / (own @ own) - standard / len(standard)
    influence = lines @ contrast @ bread @ (slopes - lines * scores) + contrast * (
        scores - standard
    )
    change = abs(scores @ contrast) + 2 * influence.std() * len(standard) ** 0.5
    # A slope is an average of the local ones. Where the measured weigh those much as the cohort
    # does, as with a few gaps, no curve matters: not even the spike that a ceiling gives the score.
    order = np.argsort(standard)
    reweighting = np.abs(np.cumsum(contrast[order]))[:-1] @ np.diff(standard[order])
    return float(min(change, 2 * reweighting)), float(scores.var() - 1)


def _normality_pvalue(errors: Floats, weights: Floats) -> float:
    """Test the skewness and kurtosis of some errors, as Jarque and Bera do."""
    count = weights.sum()
    centred = errors - errors @ weights / count
    squares = centred**2 * count / (centred**2 @ weights)
    skewness = (squares * np.sqrt(squares) * np.sign(centred)) @ weights / count
    kurtosis = squares**2 @ weights / count - 3
    return float(chdtrc(2, count * (skewness**2 / 6 + kurtosis**2 / 24)))


def _selection_pvalue(errors: Floats, measured: Bools) -> float:
    """Test whether being measured is related to the rank of the error, or to its distance from the middle."""
    ranks = np.argsort(np.argsort(errors)) / len(errors) - 0.5
    links = np.corrcoef(measured, [ranks, np.abs(ranks)])[0, 1:]
    return float(chdtrc(2, len(errors) * links @ links))
