"""Checks of an imputation model against the measured subjects."""

from __future__ import annotations

import numpy as np
from scipy import stats

from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.candidates import Linear, normalize
from twophase._numerics.scaling import standardize
from twophase._support.warnings import ImputationWarning, warn
from twophase.imputation.joint import Joint
from twophase.imputation.markers import Continuous
from twophase.imputation.predictors import ImputationPredictors
from twophase.imputation.scores import Location, nodes_per_variable
from twophase.imputation.variables import ImputedVariable

_REFUSED_PVALUE = 1e-6
_DOUBTFUL_PVALUE = 1e-3
_SKEWED = 0.75


def given_outcome(predictors: ImputationPredictors, response: Floats) -> Linear:
    """Return the predictors with the outcome, on which the measured subjects can be fitted alone."""
    return Linear(np.vstack([predictors.values, standardize(response[None])[0]]))


def doubt_normality(variable: ImputedVariable, linear: Linear) -> list[str]:
    """Warn if a continuous variable's residuals are clearly skewed on its scale."""
    if variable.labels is not None or variable.below.any():
        return []
    residuals = Continuous(variable, len(linear)).fit_measured(linear)[2]
    residuals = residuals - residuals.mean()
    skewness = np.mean(residuals**3) / np.mean(residuals**2) ** 1.5
    if abs(skewness) < max(_SKEWED, 5 * np.sqrt(6 / len(residuals))):
        return []
    message = (
        f"{variable.name!r} is imputed as normal on {'the log' if variable.scale == 'log' else 'its own'} "
        f"scale, where its residuals have a skewness of {skewness:.1f}. That can bias the estimates. "
        "Transform it, give detection_limit= if small values were replaced, or use a sieve fit or "
        "weighting, which assume no shape."
    )
    return [warn(ImputationWarning, message)]


def doubt_selection(joint: Joint, predictors: ImputationPredictors) -> list[str]:
    """Test whether a suspect predicts the measured values, given the outcome and the predictors.

    It does so only if selection used some variable that the imputation model lacks.
    """
    notes = []
    known = given_outcome(predictors, joint.outcome.response).fixed
    for name, measured, residuals, variances in _surprises(joint) if predictors.suspects else ():
        for suspect, values in predictors.suspects.items():
            pvalue = _score_test(values[:, measured], known[:, measured], residuals, variances)
            message = (
                f"Selection used {suspect}, which still predicts {name!r} given the outcome and the "
                f"imputation model (p = {pvalue:.1g}). It seems to depend on a variable that is left "
                "out, and that biases the fit. Name the variables behind it in impute=; if there "
                "are no others, pass check_selection=False."
            )
            if pvalue < _REFUSED_PVALUE:
                raise ValueError(message)
            if pvalue < _DOUBTFUL_PVALUE:
                notes.append(warn(ImputationWarning, message))
    return notes


def _surprises(joint: Joint) -> list[tuple[str, Bools, Floats, Floats]]:
    """Return how the measured values differ from what would have been imputed, with the variance."""
    markers = joint.markers
    hidden = markers.unmeasured()
    location = Location.standard(markers.continuous, markers.cells, len(joint.ranks))
    count = nodes_per_variable(markers.continuous, smooth=markers.continuous > 1)
    nodes = joint.nodes(hidden, location, joint.params, count)
    own, theirs = np.split(joint.params, [joint.split])
    loglike = joint.outcome.loglike(nodes.prepared, own) + hidden.loglike(nodes.placed, theirs)
    weights = normalize(loglike + nodes.log_base)[0]
    surprises = []
    for link, candidates in zip(markers.chain, nodes.placed.working, strict=True):
        measured, seen = link.variable.measured, link.working
        if isinstance(link, Continuous):
            candidates, seen = np.maximum(candidates, link.limit), np.fmax(seen, link.limit)
        for possible, actual in zip(link.features(candidates), link.features(seen), strict=True):
            mean = (weights * possible).sum(axis=0)
            variance = (weights * (possible - mean) ** 2).sum(axis=0)
            surprises.append(
                (link.variable.name, measured, (actual - mean)[measured], variance[measured])
            )
    return surprises


def _score_test(added: Floats, known: Floats, residuals: Floats, variances: Floats) -> float:
    root = np.sqrt(variances)
    added = standardize(added)[0]
    added = added - np.linalg.lstsq((known * root).T, (added * root).T)[0].T @ known
    spread = np.maximum(variances, (variances + residuals**2) / 2)
    values, vectors = np.linalg.eigh((added * spread) @ added.T)
    new = values > 1e-6 * spread.sum()
    statistic = ((added @ residuals @ vectors[:, new]) ** 2 / values[new]).sum()
    return float(stats.chi2.sf(statistic, new.sum())) if new.any() else 1.0
