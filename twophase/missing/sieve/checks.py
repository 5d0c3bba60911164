"""What the data say against a fit with the default sieve: a refusal, or findings."""

from __future__ import annotations

import numpy as np

from twophase._numerics.arrays import Bools
from twophase._numerics.sieve.growth import GrownSieve, TermFactors
from twophase._support.messages import some
from twophase.diagnostics.findings import Finding
from twophase.missing.conditioning import check_selection
from twophase.missing.sieve.conditions import Conditions

MISFIT = "terms of the model"
_MOST_CONFOUNDING = 2 / 3  # intervals covered 91% at 0.77 and 0.90
_MOST_SHIFT = 1.0  # in standard errors


def judge(
    grown: GrownSieve, conditions: Conditions, marker: str, is_costly: Bools
) -> list[Finding]:
    """Refuse a fit that needs a declaration from the user, and otherwise return what was found."""
    if grown.confounding > _MOST_CONFOUNDING:
        raise ValueError(
            f"Measured subjects with high and low outcomes hardly overlap in "
            f"{some(conditions.names)}, which explain {grown.confounding:.0%} of the variance of "
            f"their residuals, so the effect of {marker} would rest on extrapolation. List in "
            "independent= the variables that are known to be unrelated to it, or give a sieve=. "
            "To avoid this, draw the sample within bands of risk, as ResidualExtremes.draw does "
            "from a fitted model."
        )
    findings = [
        check_selection(name, pvalue, marker, "sieve", "in auxiliary=", "auxiliary=[]")
        for name, pvalue in zip(conditions.outcome_dependent, grown.selection_pvalues, strict=True)
        if grown.fit.converged
    ]
    if grown.misfit is None:
        return [
            *findings,
            Finding(MISFIT, "The outcome shows no curve or product that the model lacks."),
        ]
    shifts = np.abs(grown.misfit.errors) / np.sqrt(grown.fit.covariance.diagonal())
    shift = shifts[is_costly].max()
    size = "less than 0.1" if shift < 0.1 else f"about {shift:.1f}"
    terms = dict.fromkeys(_describe(each, conditions.sources) for each in grown.misfit_factors)
    matters = not shift <= _MOST_SHIFT
    message = (
        f"The outcome depends on terms that the model lacks ({'; '.join(terms)}; "
        f"p = {grown.misfit.pvalue:.1g}). They move the effect of {marker} {size} standard errors "
        "from what the full cohort would give."
    )
    advice = " Add them to the formula (a curve as bs(z, df=4)), or report a weighted fit."
    return [*findings, Finding(MISFIT, message + advice * matters, matters, grown.misfit.pvalue)]


def _describe(factors: TermFactors, sources: list[str]) -> str:
    names = [sources[row] for row in factors]
    if not names:
        return f"curves or products of {', '.join(dict.fromkeys(sources))}"
    if len(names) == 2 and names[0] == names[1]:
        return f"a curve in {names[0]}"
    return ":".join(names)
