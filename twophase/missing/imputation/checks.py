"""Checks of an imputation model against the measured subjects."""

from __future__ import annotations

import numpy as np
from scipy import stats

from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.candidate_scores import Linear, normalize
from twophase._numerics.scaling import standardize
from twophase.diagnostics.findings import DOUBTFUL, Finding
from twophase.missing.conditioning import check_selection
from twophase.missing.imputation.joint import Joint
from twophase.missing.imputation.markers import Continuous, link_of
from twophase.missing.imputation.predictors import ImputationPredictors
from twophase.missing.imputation.scores import Location, nodes_per_variable
from twophase.missing.imputation.variables import ImputedVariable

_SKEWED = 0.75
_TAILED = 1.5
_UNEVEN = 0.35  # the spread of the fitted variance, over its mean
_BENT = 6.63  # chi-squared at p = 0.01


def given_outcome(predictors: ImputationPredictors, response: Floats) -> Linear:
    """Return the predictors with the outcome, on which the measured subjects can be fitted alone."""
    return Linear(np.vstack([predictors.values, standardize(response[None])[0]]))


def with_curves(
    predictors: ImputationPredictors, response: Floats, variables: list[ImputedVariable]
) -> ImputationPredictors:
    """Let a predictor's effect bend, where the measured subjects show that it does.

    The added term is a hyperbola, which is straight far out and so extrapolates safely.
    """
    known, added = given_outcome(predictors, response).fixed, {}
    places = predictors.continuous
    curves = np.sqrt(0.25 + predictors.values[places] ** 2)
    for variable in variables:
        link = link_of(variable, len(known))
        among = known[:, variable.measured]
        seen = np.array(link.features(link.reported[variable.measured]))
        unexplained, beyond = (
            _residuals(own, among) for own in (seen, curves[:, variable.measured])
        )
        for place, curve, new in zip(places, curves, beyond, strict=True):
            scores = unexplained * new
            if new.std() > 1e-6 and (scores.sum(1) ** 2 > _BENT * (scores**2).sum(1)).any():
                added[predictors.columns[place]] = curve
    return predictors.with_curves(added) if added else predictors


def _residuals(values: Floats, known: Floats) -> Floats:
    return np.asarray(values - np.linalg.lstsq(known.T, values.T)[0].T @ known)


def _not_normal(residuals: Floats) -> str | None:
    """Describe a departure from normality that is both large and beyond chance."""
    standard = standardize(residuals[None])[0][0]
    squares, error = standard**2, np.sqrt(6 / len(standard))
    skewness, kurtosis = np.mean(squares * standard), np.mean(squares**2) - 3
    if abs(skewness) > max(_SKEWED, 5 * error):
        return f"a skewness of {skewness:.1f}"
    return f"an excess kurtosis of {kurtosis:.1f}" if kurtosis > max(_TAILED, 16 * error) else None


def _uneven_spread(residuals: Floats, predictors: Floats) -> str | None:
    squares = residuals**2 / np.mean(residuals**2)
    explained = (squares - _residuals(squares[None], predictors)[0]).var()
    pvalue = stats.chi2.sf(len(squares) * explained / squares.var(), max(len(predictors) - 1, 1))
    uneven = explained > _UNEVEN**2 and pvalue < DOUBTFUL / 10
    return "a spread that changes with the predictors" if uneven else None


def check_normality(variable: ImputedVariable, linear: Linear) -> list[Finding]:
    """Check that a continuous variable's residuals are about normal on its scale."""
    if variable.labels is not None or variable.below.any():
        return []
    residuals = Continuous(variable, len(linear)).fit_measured(linear)[2]
    fault = _not_normal(residuals) or _uneven_spread(residuals, linear.fixed[:-1, variable.known])
    check = f"shape of {variable.name}"
    if fault is None:
        return [Finding(check, f"{variable.name!r} is about {variable.shape}, as it is imputed.")]
    message = (
        f"{variable.name!r} is imputed as {variable.shape}, but its residuals have {fault}. That "
        "can bias the estimates. Transform it, give detection_limit= if small values were "
        "replaced, or use a sieve fit or weighting, which assume no shape."
    )
    return [Finding(check, message, is_concern=True)]


def check_errors(residuals: Floats, measured: Bools) -> Finding:
    """Check that a linear model's errors are normal, if selection was on the outcome."""
    fault = _not_normal(residuals)
    links = np.corrcoef(measured, [residuals, np.abs(residuals)])[0, 1:] if fault else np.zeros(1)
    if np.abs(links).max() * np.sqrt(len(residuals)) < 4:
        return Finding("errors", "The shape of the outcome's errors does no harm.")
    message = (
        f"The outcome's errors have {fault}. Imputation takes them as normal to reach the outcomes "
        "that were seldom sampled, so the estimates can be far off. Transform the outcome, choose "
        "another family, or use weighting if the design has weights."
    )
    return Finding("errors", message, is_concern=True)


def check_selection_variables(joint: Joint, predictors: ImputationPredictors) -> list[Finding]:
    """Test whether a selection variable predicts the measured values, given the outcome and the predictors.

    It does so only if selection used some variable that the imputation model lacks.
    """
    findings = []
    known = given_outcome(predictors, joint.outcome.response).fixed
    for name, measured, residuals, variances in (
        _surprises(joint) if predictors.outcome_dependent else ()
    ):
        for variable, values in predictors.outcome_dependent.items():
            pvalue = _score_test(values[:, measured], known[:, measured], residuals, variances)
            advice = "imputation model", "in impute=", "check_selection=False"
            findings.append(check_selection(variable, pvalue, repr(name), *advice))
    return findings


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
        measured, seen = link.variable.measured, link.reported
        if isinstance(link, Continuous):
            candidates = np.maximum(candidates, link.limit)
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
