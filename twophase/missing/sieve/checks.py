"""What the data say against a fit with the default sieve: a refusal, a warning or a note."""

from __future__ import annotations

import numpy as np

from twophase._numerics.arrays import Bools
from twophase._numerics.sieve.growth import GrownSieve, TermFactors
from twophase._support.messages import some
from twophase._support.warnings import SieveWarning, warn
from twophase.missing.sieve.conditions import Conditions

_MOST_CONFOUNDING = 2 / 3  # intervals covered 91% at 0.77 and 0.90
_MOST_SHIFT = 1.0  # in standard errors
_REFUSED_PVALUE = 1e-6
_DOUBTFUL_PVALUE = 1e-3


def judge(grown: GrownSieve, conditions: Conditions, marker: str, is_costly: Bools) -> list[str]:
    """Refuse a fit that cannot be trusted, and otherwise return lines for its summary."""
    if grown.confounding > _MOST_CONFOUNDING:
        raise ValueError(
            f"Measured subjects with high and low outcomes hardly overlap in "
            f"{some(conditions.names)}, which explain {grown.confounding:.0%} of the variance of "
            f"their residuals, so the effect of {marker} would rest on extrapolation. List in "
            "independent= the variables that are known to be unrelated to it, or give a sieve=. "
            "To avoid this, draw the sample within bands of risk, as ResidualExtremes.draw does "
            "from a fitted model."
        )
    notes = [
        _doubt(variable, pvalue, marker)
        for variable, pvalue in zip(
            conditions.outcome_dependent, grown.selection_pvalues, strict=True
        )
        if grown.fit.converged and pvalue < _DOUBTFUL_PVALUE
    ]
    if grown.misfit is not None:
        shifts = np.abs(grown.misfit.errors) / np.sqrt(grown.fit.covariance.diagonal())
        shift = shifts[is_costly].max()
        size = "less than 0.1" if shift < 0.1 else f"about {shift:.1f}"
        terms = dict.fromkeys(_describe(each, conditions.sources) for each in grown.misfit_factors)
        finding = (
            f"The outcome depends on terms that the model lacks ({'; '.join(terms)}; "
            f"p = {grown.misfit.pvalue:.1g}). They move the effect of {marker} {size} "
            "standard errors from what the full cohort would give."
        )
        if not shift <= _MOST_SHIFT:
            raise ValueError(
                f"{finding} Add them to the formula (a curve as bs(z, df=4)), give a sieve=, or "
                "use a weighted estimator."
            )
        notes.append(finding)
    return notes


def _doubt(variable: str, pvalue: float, marker: str) -> str:
    message = (
        f"Selection used {variable}, which still predicts {marker} given the outcome and the sieve "
        f"(p = {pvalue:.1g}). It seems to depend on a variable that the model leaves out, and that "
        "biases the fit. Name the variables behind it in auxiliary=; if there are no others, pass "
        "auxiliary=[] and check the model."
    )
    if pvalue < _REFUSED_PVALUE:
        raise ValueError(message)
    return warn(SieveWarning, message)


def _describe(factors: TermFactors, sources: list[str]) -> str:
    names = [sources[row] for row in factors]
    if not names:
        return f"curves or products of {', '.join(dict.fromkeys(sources))}"
    if len(names) == 2 and names[0] == names[1]:
        return f"a curve in {names[0]}"
    return ":".join(names)
